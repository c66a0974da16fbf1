"""The notice that says whether a dataset matches the reference of its label transfer or imputation."""

from nichelens.dashboard.framework.elements import Notice, NoticeVariant
from nichelens.models.alignment.agreement import Agreement, AgreementLevel

AGREEMENT_VARIANTS: dict[AgreementLevel, NoticeVariant] = {
    "strong": "good",
    "weak": "warning",
    "inconclusive": "warning",
    "mismatch": "bad",
}


def render_agreement_notice(reference_name: str, agreement: Agreement, verdict: str | None = None) -> Notice:
    """Render `verdict`, by default the description of `agreement`, in the colour of its level."""
    text = f"Reference: {reference_name}. {verdict or agreement.describe()}"
    return Notice(text, variant=AGREEMENT_VARIANTS[agreement.level])
