"""The display properties of each kind of comparison: row names, axis titles and the colours of cells."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import pandas as pd

from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.pages.compare import cell_encodings
from nichelens.data.core.results import Result


@dataclass(frozen=True, kw_only=True)
class ComparisonKind:
    """How the page displays the results of one task.

    Attributes
    ----------
    title
        The short name of the analysis, as on its tab.
    get_row_names
        Returns a unique name for each row of the test table. Links and pins select a row by this name.
    encode_cells
        Returns the colours of the tissue map for one row.
    effect_title, value_title
        The axis titles for effects, and for the values of single replicates.
    tick_format
        A d3 format for the values, if they are fractions.
    is_log_ratio
        Whether an effect is a log2 ratio, as opposed to a difference.
    """

    title: str
    get_row_names: Callable[[pd.DataFrame], pd.Series]
    encode_cells: Callable[[RequestContext, Result, pd.Series], cell_encodings.HighlightedEncoding]
    effect_title: str
    value_title: str
    tick_format: str = ""
    is_log_ratio: bool = True

    @property
    def effect_unit(self) -> str:
        """A short form of `effect_title`, to follow a number."""
        return "log2" if self.is_log_ratio else self.effect_title.split(" in ")[-1]


# By the task name without "compare-", which is also the name of its tab if it has its own
COMPARISON_KINDS = {
    "composition": ComparisonKind(
        title="Composition",
        get_row_names=lambda tests: tests["label"],
        encode_cells=cell_encodings.encode_composition_row,
        effect_title="log2 change in abundance",
        value_title="Fraction of cells",
        tick_format="~%",
    ),
    "expression": ComparisonKind(
        title="Pseudobulk DE",
        get_row_names=lambda tests: tests["gene"] + " in " + tests["label"],
        encode_cells=cell_encodings.encode_expression_row,
        effect_title="log2 fold change",
        value_title="Mean per cell",
    ),
    "colocalization": ComparisonKind(
        title="Colocalization",
        get_row_names=lambda tests: tests["a"] + " with " + tests["b"],
        encode_cells=cell_encodings.encode_colocalization_row,
        effect_title="Change in log2 enrichment",
        value_title="log2 observed / expected",
    ),
    "neighbourhood": ComparisonKind(
        title="Neighbourhood",
        get_row_names=lambda tests: tests["label"],
        encode_cells=cell_encodings.encode_neighbourhood_row,
        effect_title="log2 change in fraction of neighbours",
        value_title="Fraction of neighbours",
        tick_format="~%",
    ),
    "niches": ComparisonKind(
        title="Niches",
        get_row_names=lambda tests: tests["factor"],
        encode_cells=cell_encodings.encode_niche_row,
        effect_title="log2 change in loading",
        value_title="Mean loading",
        tick_format="~%",
    ),
    "distances": ComparisonKind(
        title="Distances",
        get_row_names=lambda tests: tests["label"],
        encode_cells=cell_encodings.encode_distance_row,
        effect_title="Change in proximity, in percentile points",
        value_title="Proximity percentile",
        is_log_ratio=False,
    ),
    "within": ComparisonKind(
        title="Composition within a region",
        get_row_names=lambda tests: tests["label"],
        encode_cells=cell_encodings.encode_within_row,
        effect_title="log2 change in abundance",
        value_title="Fraction of cells",
        tick_format="~%",
    ),
    "regions": ComparisonKind(
        title="Regions",
        get_row_names=lambda tests: tests["region"],
        encode_cells=cell_encodings.encode_region_row,
        effect_title="log2 odds ratio of lying inside",
        value_title="Fraction of cells",
        tick_format="~%",
    ),
    "domains": ComparisonKind(
        title="Domains",
        get_row_names=lambda tests: tests["domain"],
        encode_cells=cell_encodings.encode_domain_row,
        effect_title="log2 change in abundance",
        value_title="Fraction of cells",
        tick_format="~%",
    ),
    "ligand-receptor": ComparisonKind(
        title="Communication",
        get_row_names=lambda tests: tests["pair"],
        encode_cells=cell_encodings.encode_ligand_receptor_row,
        effect_title="Change in Moran's R",
        value_title="Moran's R",
        is_log_ratio=False,
    ),
    "milo": ComparisonKind(
        title="Milo",
        get_row_names=lambda tests: tests["label"] + " state " + (tests["neighbourhood"] + 1).astype(str),
        encode_cells=cell_encodings.encode_milo_row,
        effect_title="log2 change in abundance",
        value_title="Fraction of cells",
        tick_format=".2~%",
    ),
}


def get_comparison_kind(name: str, *, is_scaled: bool = False) -> ComparisonKind:
    """Return the kind `name`. If the expression values are scaled, the effects of genes are differences."""
    if name == "expression" and is_scaled:
        return replace(COMPARISON_KINDS[name], effect_title="Difference in scaled values", is_log_ratio=False)
    return COMPARISON_KINDS[name]
