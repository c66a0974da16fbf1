"""The task that computes diffusion pseudotime and ranks genes by their trend along it."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.outputs import Output, array_field, info_field, table_field
from nichelens.data.core.results import CELL_TABLE
from nichelens.data.core.selections import Selection
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_count, format_insufficient_count, pluralize
from nichelens.data.runtime.hashing import compute_digest
from nichelens.data.runtime.progress import Progress
from nichelens.models.analysis.embedding.pseudotime import (
    MAX_LANDMARKS,
    MIN_CELLS,
    GeneTrends,
    compute_diffusion_pseudotime,
    compute_gene_trends,
)
from nichelens.models.analysis.expression.normalization import NormalizedLayer, require_unscaled_values
from nichelens.models.framework.options import option
from nichelens.models.framework.task import TaskInput
from nichelens.models.tasks.common.label_task import get_value_mask
from nichelens.models.tasks.similarity import SOURCE_HELP, IntegratedTask, Source

PSEUDOTIME_COLUMN = "pseudotime"


@dataclass(frozen=True, kw_only=True)
class PseudotimeOutput(Output):
    """The pseudotime of each cell, and the trend of each gene. The stored keys call a bin a "stage".

    Attributes
    ----------
    gene_table
        One row per variable gene, sorted by `variance_explained`, with its `correlation` and its `peak` pseudotime.
    cell_table
        One row per cell, with `PSEUDOTIME_COLUMN` from 0 to 1. It is NaN for cells that were not ordered.
    bin_times
        The mean pseudotime of bins with equal numbers of cells, with shape (n_bins,).
    bin_means
        The mean log expression, with shape (n_bins, n_genes).
    root_cell_index
        The index of the cell at pseudotime 0.
    expression_unit
        The axis label of `bin_means`.
    """

    gene_table: pd.DataFrame = table_field("genes", is_main=True)
    cell_table: pd.DataFrame = table_field(CELL_TABLE)
    bin_times: np.ndarray = array_field("stage_times")
    bin_means: np.ndarray = array_field("stage_means")
    root_cell_index: int = info_field("root_cell")
    expression_unit: str = info_field("unit")


@dataclass(frozen=True, kw_only=True)
class Pseudotime(IntegratedTask):
    """Order cells by diffusion pseudotime from a root, and rank genes by how much they change along it."""

    name, title = "pseudotime", "Pseudotime"
    version = 2

    source: Source = option("expression", denoised_default="resolvi", help=SOURCE_HELP)
    label: str | None = option(None, help="The column of cell types. By default the dataset's.", refers_to="column")
    cell_type: tuple[str, ...] = option((), help="A cell type to order. By default all cells.")
    root_column: str | None = option(
        None, help="The column that defines the root population. By default the cell types.", refers_to="column"
    )
    root: tuple[str, ...] = option((), help="The value of that column that marks the root, such as the controls.")
    root_selection: str | None = option(None, help="A selection to use as the root population.", refers_to="selection")

    def get_cell_mask(self, dataset: Dataset) -> np.ndarray:
        """Return the (n_cells,) mask of the cells to order."""
        selection_mask = dataset.get_selection(self.selection).mask
        return (
            selection_mask & get_value_mask(dataset, self.label, self.cell_type) if self.cell_type else selection_mask
        )

    def get_root_mask(self, dataset: Dataset) -> np.ndarray:
        """Return the (n_cells,) mask of the root population."""
        if self.root_selection:
            return dataset.get_selection(self.root_selection).mask
        return get_value_mask(dataset, self.root_column or self.label, self.root)

    def list_protected_columns(self, dataset: Dataset) -> list[str]:
        """Add the root column, such as a time point: integration must not remove the change that is to be ordered."""
        columns = super().list_protected_columns(dataset)
        known_columns = (self.label or dataset.label_column, dataset.roles.condition)
        if self.keep_conditions and self.root_column and self.root_column not in known_columns:
            columns.append(self.root_column)
        return columns

    def validate_dataset(self, dataset: Dataset) -> None:
        super().validate_dataset(dataset)
        require_unscaled_values(dataset.sparse_layer())
        if bool(self.root) == bool(self.root_selection):
            raise NichelensError(
                "Choose the root population with exactly one of the options 'Root' and 'Root selection'."
            )
        is_root = self.get_root_mask(dataset)[self.get_cell_mask(dataset)]
        if len(is_root) < MIN_CELLS:
            raise NichelensError(f"Pseudotime needs at least {MIN_CELLS} cells, and there are {len(is_root)}.")
        if is_root.all() or not is_root.any():
            raise NichelensError(
                f"The root contains {'all' if is_root.any() else 'none'} of the {format_count(len(is_root), 'cell')} "
                "to order. Choose a root that contains some of them."
            )

    def get_inputs(self, dataset: Dataset) -> list[TaskInput | None]:
        # The inputs are the masks instead of their columns, so that renaming a label does not invalidate the result.
        masks = self.get_cell_mask(dataset), self.get_root_mask(dataset)
        trend_inputs = [self.get_layer(dataset)] if self.source == "corrected" else []
        return [*super().get_inputs(dataset), *trend_inputs, *(Selection(compute_digest(mask), mask) for mask in masks)]

    def describe_methods(self, dataset: Dataset) -> str:
        return (
            "Cells were ordered by diffusion pseudotime (Haghverdi et al. 2016) with scanpy, in "
            f"{self.representation_description}, on a random sample of up to {MAX_LANDMARKS:,} cells, from a root cell "
            f"at the far end of {' and '.join(self.root) or 'a selection'}.{self.describe_integration(dataset)} Genes "
            f"were ranked by the variance of their log {self.get_layer(dataset).name} expression that bins of "
            "pseudotime explain."
        )

    def run(self, dataset: Dataset, progress: Progress) -> PseudotimeOutput:
        cell_mask = self.get_cell_mask(dataset)
        cell_indices, points = self.compute_representation(dataset)
        root_mask = self.get_root_mask(dataset)[cell_indices]
        if len(cell_indices) < MIN_CELLS or not root_mask.any():
            raise NichelensError(
                f"{format_insufficient_count(len(cell_indices), 'cell')} "
                f"{pluralize(len(cell_indices), 'has', 'have')} any expression, {root_mask.sum()} of them in the "
                f"root. Pseudotime needs {MIN_CELLS}, with at least one in the root. Choose other cells."
            )
        graph_progress = progress.start_stage("Building the neighbour graph", 0.2, 0.9)
        dpt = compute_diffusion_pseudotime(points, root_mask, seed=self.seed, progress=graph_progress)
        pseudotime = np.full(dataset.n_cells, np.nan, np.float32)
        pseudotime[cell_indices] = dpt.pseudotime
        expression = NormalizedLayer(self.get_layer(dataset), cell_mask)
        trends = compute_gene_trends(expression, pseudotime)
        return PseudotimeOutput(
            gene_table=_build_gene_table(dataset.genes["name"], trends),
            cell_table=pd.DataFrame({PSEUDOTIME_COLUMN: pseudotime}),
            bin_times=trends.bin_times,
            bin_means=trends.bin_means.astype(np.float32),
            root_cell_index=int(cell_indices[dpt.root_index]),
            expression_unit=expression.unit,
            notes=_list_notes(dpt.pseudotime)
            + ([] if self.source_notes else expression.notes)
            + self.list_notes(dataset),
        )


def _build_gene_table(gene_names: pd.Series, trends: GeneTrends) -> pd.DataFrame:
    table = pd.DataFrame(
        {
            "gene": gene_names,
            "variance_explained": trends.variance_explained,
            "correlation": trends.correlation,
            "peak": trends.bin_times[np.nan_to_num(trends.bin_means, nan=-1).argmax(axis=0)],
        }
    )
    return table.dropna().sort_values("variance_explained", ascending=False, kind="stable")


def _list_notes(pseudotime: np.ndarray) -> list[str]:
    notes = ["Pseudotime orders cells by similarity of expression. It finds an order even if there is no trajectory."]
    if n_disconnected := np.isnan(pseudotime).sum():
        notes.append(
            f"{n_disconnected:,} of {format_count(len(pseudotime), 'cell')} "
            f"{pluralize(n_disconnected, 'has', 'have')} no path to the root and so no pseudotime."
        )
    if len(pseudotime) > MAX_LANDMARKS:
        notes.append(
            f"Pseudotime was computed on {MAX_LANDMARKS:,} sampled cells. Every other cell takes the mean of its "
            "nearest sampled cells."
        )
    return notes
