"""The task that profiles cell type fractions and gene expression along a line in one section."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.groups import Groups, mask_groups
from nichelens.data.core.layers import SparseLayer
from nichelens.data.core.layouts import Layout
from nichelens.data.core.outputs import info_field, table_field
from nichelens.data.core.results import CELL_TABLE
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.formatting import format_insufficient_count, format_number, pluralize
from nichelens.data.runtime.progress import Progress
from nichelens.models.analysis.expression.normalization import NormalizedLayer
from nichelens.models.analysis.spatial.profiles import (
    Band,
    BinnedProfile,
    compute_gene_profile,
    compute_label_profile,
    find_discriminant_band,
)
from nichelens.models.framework.options import option
from nichelens.models.framework.task import QueueName, TaskInput
from nichelens.models.tasks.common.label_task import LayoutTask, LayoutTaskOutput
from nichelens.models.tasks.common.options import layer_option
from nichelens.models.tasks.common.spatial_task import PREDICTED_LAYOUT_NOTE

DISTANCE_COLUMN = "distance_along_line"
MIN_BAND_CELLS = 10
DEFAULT_CELLS_PER_BIN = 25
MIN_DEFAULT_BINS, MAX_DEFAULT_BINS = 5, 40
DEFAULT_GENE_COUNT = 24
MAX_REQUEST_ENTRIES = 100_000_000  # stored expression values; larger datasets run as a background job


@dataclass(frozen=True, kw_only=True)
class LineProfileOutput(LayoutTaskOutput):
    """The output of `LineProfile`. Coordinates and lengths are in the section's own coordinates and `unit`.

    Attributes
    ----------
    profile_table
        One row per feature and bin. `kind` is "label" for a cell type's fraction and "gene" for mean log expression.
    cell_table
        Each cell's distance along the line; NaN outside the band.
    line
        The endpoints of the line, as [start_x, start_y, end_x, end_y].
    corners, length, width, n_cells
        The band's four corners, its size, and the number of cells in it.
    expression_label
        The axis label for the genes' values.
    """

    profile_table: pd.DataFrame = table_field("profile")
    cell_table: pd.DataFrame = table_field(CELL_TABLE)
    section: str = info_field("section")
    line: list[float] = info_field("line")
    corners: list[list[float]] = info_field("corners")
    length: float = info_field("length")
    width: float = info_field("width")
    n_cells: int = info_field("n_cells")
    expression_label: str = info_field("expression")


@dataclass(frozen=True, kw_only=True)
class LineProfile(LayoutTask):
    """Profile cell type fractions and gene expression along a line, such as cortical depth."""

    name, title = "profile", "Line profile"

    section: str | None = option(None, help="The section that contains the line. By default the largest.")
    line: tuple[float, float, float, float] | None = option(
        None, help="x and y of the start, then of the end. By default the direction that best separates the cell types."
    )
    width: float | None = option(
        None, help="The width of the band around the line. By default it depends on the cell density.", minimum=0
    )
    bins: int | None = option(
        None, help="The number of bins along the line. By default it depends on the cell count.", minimum=2, maximum=500
    )
    genes: tuple[str, ...] = option((), help="A gene to profile. By default the most variable ones.", refers_to="gene")
    layer: Literal["raw", "corrected"] = layer_option()

    def validate_dataset(self, dataset: Dataset) -> None:
        super().validate_dataset(dataset)
        self._get_layer(dataset)
        self.get_facet_index(dataset.layout(self.layout), dataset.get_selection(self.selection).mask)
        for gene in self.genes:
            dataset.get_gene_index(gene)
        if self.line and self.line[:2] == self.line[2:]:
            raise NichelensError(f"The line starts where it ends, at {self.line[:2]}. Draw a longer line.")

    def get_facet_index(self, layout: Layout, cell_mask: np.ndarray) -> int:
        """Return the index of `section` among the layout's facets; by default the one with most of `cell_mask`."""
        if self.section is None:
            return int(mask_groups(layout.facets, cell_mask).sizes.argmax())
        if self.section not in layout.facets.names:
            raise NichelensError(
                f"There is no section {self.section!r}. There are {format_choices(layout.facets.names)}."
            )
        return layout.facets.names.index(self.section)

    def get_inputs(self, dataset: Dataset) -> list[TaskInput | None]:
        layout, layer = dataset.layout(self.layout), self._get_layer(dataset)
        return [layout, layout.facets, layer, dataset.get_labels(self.label), dataset.get_selection(self.selection)]

    def get_queue_name(self, dataset: Dataset) -> QueueName:
        layer = self._get_layer(dataset)
        if self.get_dependencies(dataset) or (layer and layer.by_cell.nnz > MAX_REQUEST_ENTRIES):
            return "analysis"
        return "request"

    def describe_methods(self, dataset: Dataset) -> str:
        expression_text = f" and the mean log-normalised {self.layer} expression" if dataset.has_expression else ""
        return (
            f"Cells in a band around a line were projected on it ({dataset.layout(self.layout).kind} positions) and "
            f"divided into {self.bins or f'up to {MAX_DEFAULT_BINS}'} bins of equal length, in which the cell type "
            f"fractions{expression_text} were computed."
        )

    def run(self, dataset: Dataset, progress: Progress) -> LineProfileOutput:
        layout, labels = dataset.layout(self.layout), dataset.get_labels(self.label)
        selection_mask = dataset.get_selection(self.selection).mask
        facet_index = self.get_facet_index(layout, selection_mask)
        cell_mask = selection_mask & (layout.facets.codes == facet_index) & np.isfinite(layout.positions[:, 0])
        band = self._build_band(layout.positions[cell_mask], Groups(labels.codes[cell_mask], labels.names))
        distances = np.where(cell_mask, band.project_positions(layout.positions), np.nan)
        if (n_cells := int(np.isfinite(distances).sum())) < MIN_BAND_CELLS:
            (min_x, max_x), (min_y, max_y) = np.quantile(layout.positions[cell_mask, :2], [0, 1], axis=0).T
            raise NichelensError(
                f"{format_insufficient_count(n_cells, 'cell')} {pluralize(n_cells, 'lies', 'lie')} along this line, "
                f"but a profile needs {MIN_BAND_CELLS}. Draw it across the tissue (x {format_number(min_x, 5)} to "
                f"{format_number(max_x, 5)}, y {format_number(min_y, 5)} to {format_number(max_y, 5)}), or increase "
                "its width."
            )
        n_bins = self.bins or int(np.clip(n_cells // DEFAULT_CELLS_PER_BIN, MIN_DEFAULT_BINS, MAX_DEFAULT_BINS))
        bins, bin_centres = band.assign_bins(distances, n_bins), (np.arange(n_bins) + 0.5) * band.length / n_bins
        label_profile = compute_label_profile(bins, labels)
        present_type_indices = np.flatnonzero(np.nansum(label_profile.means, 0)).tolist()
        tables = [
            _build_profile_table("label", label_profile, np.array(labels.names), present_type_indices, bin_centres)
        ]
        notes, expression_label = list[str](), ""
        if layer := self._get_layer(dataset):
            expression = NormalizedLayer(layer, cell_mask)
            gene_table, notes = self._profile_genes(dataset, expression, bins, bin_centres)
            tables.append(gene_table)
            expression_label = f"{self.layer}, {expression.unit}"
        if layout.kind == "predicted":
            notes.append(PREDICTED_LAYOUT_NOTE)
        return LineProfileOutput(
            profile_table=pd.concat(tables),
            cell_table=pd.DataFrame({DISTANCE_COLUMN: distances.astype(np.float32)}),
            section=layout.facets.names[facet_index],
            line=[*band.start.tolist(), *band.end.tolist()],
            corners=band.corners.tolist(),
            length=band.length,
            width=band.width,
            n_cells=n_cells,
            expression_label=expression_label,
            layout_kind=layout.kind,
            unit=layout.unit,
            label_column=self.label or dataset.label_column,
            notes=notes,
        )

    def _get_layer(self, dataset: Dataset) -> SparseLayer | None:
        """Return the layer of the gene profiles, or None if the dataset has only cell types."""
        return dataset.sparse_layer(self.layer) if dataset.has_expression else None

    def _profile_genes(
        self, dataset: Dataset, expression: NormalizedLayer, bins: Groups, bin_centres: np.ndarray
    ) -> tuple[pd.DataFrame, list[str]]:
        """Return the genes' rows of the profile table, and notes on them."""
        profile, gene_names = compute_gene_profile(bins, expression), dataset.genes["name"].to_numpy()
        requested_indices = list(dict.fromkeys(map(dataset.get_gene_index, self.genes)))
        gene_indices = requested_indices or profile.select_variable_features(DEFAULT_GENE_COUNT)
        notes = expression.notes
        if unmeasured_names := [gene_names[index] for index in gene_indices if not profile.n_cells[:, index].any()]:
            notes.append(f"Not measured in this section: {format_choices(unmeasured_names)}.")
        return _build_profile_table("gene", profile, gene_names, gene_indices, bin_centres), notes

    def _build_band(self, positions: np.ndarray, labels: Groups) -> Band:
        if len(positions) < MIN_BAND_CELLS or not np.ptp(positions[:, :2], axis=0).any():
            raise NichelensError(
                f"A profile needs {MIN_BAND_CELLS} cells at different positions. Choose another section."
            )
        if self.line is None:
            return find_discriminant_band(positions, labels, self.width)
        return Band.from_endpoints(np.array(self.line[:2]), np.array(self.line[2:]), positions, self.width)


def _build_profile_table(
    kind: str, profile: BinnedProfile, feature_names: np.ndarray, feature_indices: list[int], bin_centres: np.ndarray
) -> pd.DataFrame:
    """Return one row per bin for each of `feature_indices`, which index `feature_names`."""
    levels = [[kind], feature_names[feature_indices], bin_centres]
    index = pd.MultiIndex.from_product(levels, names=["kind", "name", "distance"])
    arrays = {"value": profile.means, "standard_error": profile.standard_errors, "n_cells": profile.n_cells.astype(int)}
    return pd.DataFrame(
        {name: values[:, feature_indices].T.ravel() for name, values in arrays.items()}, index
    ).reset_index()
