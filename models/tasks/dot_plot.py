"""The task that summarizes a list of marker genes by group, as a dot plot shows them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.groups import Groups, mask_groups
from nichelens.data.core.layers import SparseLayer
from nichelens.data.core.marker_lists import Marker, MarkerList, parse_marker_list
from nichelens.data.core.outputs import Output, table_field
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.progress import Progress
from nichelens.models.analysis.expression.group_sums import compute_means_and_fractions
from nichelens.models.analysis.expression.normalization import NormalizedLayer, require_unscaled_values
from nichelens.models.framework.options import option
from nichelens.models.framework.task import TaskInput
from nichelens.models.tasks.common.label_task import LabelTask
from nichelens.models.tasks.common.options import layer_option

MAX_DOTS = 1_000_000


@dataclass(frozen=True, kw_only=True)
class DotPlotOutput(Output):
    """The output of `DotPlot`. `build_dot_table` describes the table."""

    dot_table: pd.DataFrame = table_field("dots")


@dataclass(frozen=True, kw_only=True)
class DotPlot(LabelTask):
    """Tabulate the mean expression and the fraction of expressing cells of your marker genes in each cell type."""

    name, title = "dot-plot", "Dot plot"

    genes: tuple[str, ...] = option(help="Genes separated by commas or lines, or sets such as 'T cell: CD3E, CD3D'.")
    layer: Literal["raw", "corrected"] = layer_option()

    def get_groups(self, dataset: Dataset) -> Groups:
        return mask_groups(dataset.get_labels(self.label), dataset.get_selection(self.selection).mask)

    def parse_genes(self, dataset: Dataset) -> MarkerList:
        return parse_marker_list("\n\n".join(self.genes), dataset.gene_lookup)

    def validate_dataset(self, dataset: Dataset) -> None:
        super().validate_dataset(dataset)
        require_unscaled_values(dataset.sparse_layer(self.layer))
        if not (marker_list := self.parse_genes(dataset)).markers:
            explanation = marker_list.describe_unknown_names(dataset.gene_lookup) or "The list is empty."
            raise NichelensError(f"The list has no gene of {dataset.name}. {explanation}")

    def get_inputs(self, dataset: Dataset) -> list[TaskInput | None]:
        return [dataset.sparse_layer(self.layer), self.get_groups(dataset)]

    def describe_methods(self, dataset: Dataset) -> str:
        layer_name = "resolVI-corrected" if self.layer == "corrected" else "raw"
        values = f"{layer_name} counts normalised to the median library size" if dataset.is_counts else "linear values"
        return f"Marker genes were summarised per group by the mean of {values} and the fraction of expressing cells."

    def run(self, dataset: Dataset, progress: Progress) -> DotPlotOutput:
        layer, marker_list = dataset.sparse_layer(self.layer), self.parse_genes(dataset)
        table = build_dot_table(layer, self.get_groups(dataset), marker_list.markers, dataset.gene_display_names)
        unknown_note = marker_list.describe_unknown_names(dataset.gene_lookup)
        notes = NormalizedLayer(layer, np.ones(dataset.n_cells, bool)).notes
        return DotPlotOutput(dot_table=table, notes=[*notes, *filter(None, [unknown_note])])


def build_dot_table(
    layer: SparseLayer, groups: Groups, markers: Sequence[Marker], gene_names: np.ndarray
) -> pd.DataFrame:
    """Return one row for each non-empty group and marker, ordered by group and then by marker.

    The columns are `label`, `n_cells`, `marker_set`, `gene`, `mean` (of normalized expression), `relative_mean` (the
    mean divided by the gene's highest one) and `share` (the fraction of expressing cells). The last three are NaN if
    no cell of the group measured the gene.
    """
    if len(groups) * len(markers) > MAX_DOTS:
        raise NichelensError(
            f"A dot plot can have {MAX_DOTS:,} dots, not {len(groups):,} groups by {len(markers)} genes."
        )
    gene_indices, has_cells = [marker.gene_index for marker in markers], groups.sizes > 0
    expression = NormalizedLayer(layer, groups.codes >= 0)
    means, fractions = compute_means_and_fractions(expression, groups, gene_indices)[:, has_cells]
    group_table = pd.DataFrame({"label": groups.names, "n_cells": groups.sizes})[has_cells]
    gene_table = pd.DataFrame({"marker_set": [marker.set_name for marker in markers], "gene": gene_names[gene_indices]})
    highest_means = np.nan_to_num(means).max(axis=0, initial=1e-12)
    return group_table.merge(gene_table, how="cross").assign(
        mean=means.ravel(), relative_mean=(means / highest_means).ravel(), share=fractions.ravel()
    )
