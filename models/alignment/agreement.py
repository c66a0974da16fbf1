"""The agreement of a query with a reference, as results store it and pages describe it."""

from typing import Literal

import msgspec

from nichelens.data.runtime.formatting import format_count

type AgreementLevel = Literal["strong", "weak", "mismatch", "inconclusive"]

MIN_WEAK_SCORE, MIN_STRONG_SCORE = 0.15, 0.4
MIN_Z_SCORE = 2.5
MIN_GROUP_Z_SCORE = 2.0  # a group needs less evidence, since the whole query has passed
CONFIDENCE_Z_SCORE = 1.28  # a one-sided 90% confidence bound


class Agreement(msgspec.Struct, frozen=True, kw_only=True):
    """How well the matched reference states predict a query's held-out genes. See `validate_alignment`.

    Attributes
    ----------
    score
        The correlation over genes of observed and predicted expression, given the reference's mean expression,
        averaged over the query's cells. It is about 0 for unrelated tissues and 0.9 within one sample.
    null_std
        The standard deviation of `score` if the gene names are shuffled.
    n_genes
        The number of shared genes that were compared.
    """

    score: float = msgspec.field(name="score")
    null_std: float = msgspec.field(name="null_std")
    n_genes: int = msgspec.field(name="n_genes")

    @property
    def level(self) -> AgreementLevel:
        return _classify_score(self.score, self.null_std, MIN_Z_SCORE)

    def judge_group(self, mean_score: float) -> AgreementLevel:
        """Return the level of a group of cells, such as a type. No group passes unless the whole query does."""
        level = _classify_score(mean_score, (self.n_genes - 1) ** -0.5, MIN_GROUP_Z_SCORE)
        return level if level == "mismatch" or self.level in ("strong", "weak") else self.level

    def describe(self) -> str:
        """Return the verdict and its evidence, as a note for users."""
        evidence = (
            f"agreement on held-out genes {self.score:z.2f}, against 0 ± {self.null_std:.2f} by chance, "
            f"with {format_count(self.n_genes, 'gene')}"
        )
        match self.level:
            case "strong":
                return f"The two datasets match ({evidence})."
            case "weak":
                return f"The two datasets match only weakly ({evidence}). They may differ in region or cell types."
            case "mismatch":
                return f"The two datasets do not match ({evidence}). Choose a reference of the same tissue."
            case "inconclusive":
                return f"There are too few shared genes or cells to tell whether the datasets match ({evidence})."


def _classify_score(score: float, null_std: float, min_z_score: float) -> AgreementLevel:
    if score >= max(MIN_WEAK_SCORE, min_z_score * null_std):
        return "strong" if score >= MIN_STRONG_SCORE else "weak"
    margin = CONFIDENCE_Z_SCORE * null_std
    is_mismatch = score < max(MIN_WEAK_SCORE, margin) and score + margin < MIN_STRONG_SCORE
    return "mismatch" if is_mismatch else "inconclusive"
