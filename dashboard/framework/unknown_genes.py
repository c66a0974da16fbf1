"""Check the text of a gene input, so that a mistyped gene gives a notice with similar names and no empty tab."""

from dataclasses import dataclass

from nichelens.dashboard.framework.elements import Button, Notice
from nichelens.data.core.dataset import Dataset
from nichelens.data.core.gene_lookup import UnknownGeneError
from nichelens.data.runtime.errors import NichelensError

MAX_NOTICES = 3  # each one costs a search for similar names


@dataclass(frozen=True)
class CheckedGenes:
    """The genes of an input that the dataset measured, those that it did not, and notices about the latter."""

    known: list[str]
    unknown: list[str]
    notices: list[Notice]


def check_gene_text(dataset: Dataset, parameter: str, text: str, *, is_single: bool) -> CheckedGenes:
    """Check `text`, the value of the query `parameter`. Unless `is_single`, commas separate several genes."""
    lookup = dataset.gene_lookup
    names = [text] if is_single or lookup.list_indices(text) else list(filter(None, map(str.strip, text.split(","))))
    known = [name for name in names if len(lookup.list_indices(name)) == 1]
    unknown = [name for name in dict.fromkeys(names) if len(lookup.list_indices(name)) != 1]
    return CheckedGenes(
        known, unknown, [_render_notice(dataset, parameter, names, name) for name in unknown[:MAX_NOTICES]]
    )


def _render_notice(dataset: Dataset, parameter: str, names: list[str], unknown_name: str) -> Notice:
    """Return the reason why `unknown_name` cannot be used, with a button that substitutes each similar name."""
    try:
        dataset.get_gene_index(unknown_name)
    except NichelensError as error:
        message, close_names = str(error), error.close_names if isinstance(error, UnknownGeneError) else ()
    buttons = [
        Button(
            f"Use {close_name}",
            variant="link",
            changes={parameter: ", ".join(close_name if name == unknown_name else name for name in names)},
        )
        for close_name in close_names
    ]
    return Notice([f"{message} ", *buttons], variant="warning")
