"""The task that profiles genes along the distance to a region or to a cell type."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
from scipy import special

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.groups import Groups, mask_groups
from nichelens.data.core.outputs import info_field, table_field
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.progress import Progress
from nichelens.models.analysis.expression.normalization import NormalizedLayer, require_unscaled_values
from nichelens.models.analysis.regions.profiles import (
    MAX_BLOCK_ENTRIES,
    MIN_BIN_CELLS,
    TARGET_BIN_COUNT,
    TARGET_TILE_COUNT,
    BinnedExpression,
    Gradients,
    Intervals,
)
from nichelens.models.framework.options import option
from nichelens.models.framework.task import QueueName, TaskInput
from nichelens.models.stats.multiple_testing import compute_q_values
from nichelens.models.tasks.common.label_task import get_value_mask
from nichelens.models.tasks.common.options import layer_option
from nichelens.models.tasks.common.profile_task import (
    MIN_INTERVAL_REPLICATES,
    ProfileOutput,
    ProfileTask,
    build_profile_table,
    group_tiles,
)
from nichelens.models.tasks.common.region_helpers import get_layout_fields
from nichelens.models.tasks.common.spill_over_task import SpillOverTask

MIN_TEST_REPLICATES = 6  # with fewer, tiles are used: thousands of genes need more degrees of freedom than a curve
EXTREME_QUANTILE = 0.05  # the nearest and the farthest cells, between which a fold change is given
MAX_REQUEST_ENTRIES = 10_000_000  # stored expression values


@dataclass(frozen=True, kw_only=True)
class DistanceGenesOutput(ProfileOutput):
    """The output of `DistanceGenes`.

    Attributes
    ----------
    gene_table
        One row per gene, by decreasing absolute `score`. A positive `log2_fold_change` means a higher expression
        nearer to the target, or deeper inside it. For segmented cells it has the spill-over columns.
    n_cells
        The number of profiled cells.
    distance_range
        The distances between which the fold changes are given.
    """

    gene_table: pd.DataFrame = table_field("genes", is_main=True)
    n_cells: int = info_field("n_cells")
    distance_range: list[float] = info_field("range")


@dataclass(frozen=True, kw_only=True)
class DistanceGenes(ProfileTask, SpillOverTask):
    """Rank the genes whose expression in one cell type changes with the distance to a region or a cell type."""

    name, title = "distance-genes", "Genes by distance"

    cell_type: str | None = option(
        None, help="The cell type whose genes are profiled. With all cells, genes also reflect the composition."
    )
    layer: Literal["raw", "corrected"] = layer_option()

    def validate_dataset(self, dataset: Dataset) -> None:
        require_unscaled_values(dataset.sparse_layer(self.layer))
        super().validate_dataset(dataset)
        if not self.get_dependencies(dataset):
            self.get_cell_mask(dataset)

    def get_inputs(self, dataset: Dataset) -> list[TaskInput | None]:
        layer = dataset.sparse_layer(self.layer)
        return [*super().get_inputs(dataset), layer, *self.get_spill_over_inputs(dataset)]

    def get_queue_name(self, dataset: Dataset) -> QueueName:
        return (
            super().get_queue_name(dataset) if dataset.sparse_layer().by_cell.nnz <= MAX_REQUEST_ENTRIES else "analysis"
        )

    def estimate_memory_bytes(self, dataset: Dataset) -> int:
        """Count the sparse sums by tile and bin, and the larger of their blocks and the spill-over model."""
        n_cells = dataset.n_cells if self.get_dependencies(dataset) else int(self.get_cell_mask(dataset).sum())
        n_tiles = max(TARGET_TILE_COUNT, len(dataset.sections))
        n_entries = dataset.sparse_layer(self.layer).by_cell.nnz * n_cells // dataset.n_cells
        sum_bytes = 12 * min(n_entries // 2, n_tiles * TARGET_BIN_COUNT * dataset.n_genes)
        block_bytes = sum_bytes + 20 * min(n_entries, 4 * MAX_BLOCK_ENTRIES)
        spill_over_bytes = self.estimate_spill_over_bytes(dataset, 2, n_cells)
        return super().estimate_memory_bytes(dataset) + sum_bytes + max(block_bytes, spill_over_bytes)

    def get_cell_mask(self, dataset: Dataset) -> np.ndarray:
        """Return the mask of the selected cells of `cell_type`."""
        mask = dataset.get_selection(self.selection).mask
        return mask & get_value_mask(dataset, self.label, (self.cell_type,)) if self.cell_type else mask

    def describe_methods(self, dataset: Dataset) -> str:
        return (
            f"{self.describe_distances(dataset)} In {self.cell_type or 'all'} cells, each gene's {self.layer} "
            "expression was regressed on that distance by a Poisson model with one intercept per tile of tissue and "
            "an offset for library size. Standard errors used the variance between replicates, or between tiles if "
            f"there were fewer than {MIN_TEST_REPLICATES}, and p-values were adjusted by the method of Benjamini and "
            f"Hochberg.{self.describe_spill_over(dataset)}"
        )

    def run(self, dataset: Dataset, progress: Progress) -> DistanceGenesOutput:
        bins, centres = self.build_bins(dataset, self.get_cell_mask(dataset))
        cell_mask, distances = bins.codes >= 0, self.get_distances(dataset)
        near, far = np.quantile(centres[bins.codes[cell_mask]], [EXTREME_QUANTILE, 1 - EXTREME_QUANTILE])
        if near == far:
            raise NichelensError(f"Nearly all of these cells have the same distance to {self.target_name}.")
        tiles, expression = (
            self.build_tiles(dataset, cell_mask),
            NormalizedLayer(dataset.sparse_layer(self.layer), cell_mask),
        )
        binned = BinnedExpression.from_cells(expression, tiles, bins, dataset.get_measured_genes_by_group(tiles))
        test_blocks, test_description = group_tiles(dataset, tiles, MIN_TEST_REPLICATES)
        gradients = binned.fit_gradients(((far - centres) / (far - near)).clip(0, 1), test_blocks)
        gene_names, unit = dataset.genes["name"].to_numpy(), expression.count_unit
        gene_table = _build_gene_table(gene_names, gradients, unit * binned.sums.sum(axis=0), binned)

        is_near = distances < distances[cell_mask].mean()
        halves = mask_groups(Groups((~is_near).astype(np.int32), ("near", "far")), cell_mask)
        gene_table, flag_notes = self.flag_spill_over(
            dataset, gene_table, halves, progress, is_corrected=self.layer == "corrected"
        )
        interval_blocks, block_description = group_tiles(dataset, tiles, MIN_INTERVAL_REPLICATES)
        means = binned.estimate_means(interval_blocks)
        profile_table = build_profile_table(
            pd.Index(gene_names, name="gene"),
            pd.Index(centres, name="distance"),
            "mean",
            Intervals(unit * means.values, unit * means.low, unit * means.high),
            np.broadcast_to(bins.sizes[:, None], means.values.shape),
        )
        is_listed = profile_table["gene"].isin(gene_table["gene"]) & (profile_table["n_cells"] >= MIN_BIN_CELLS)
        test_note = f"P-values use the variation between {test_description}."
        if test_description.endswith("of tissue"):
            test_note += " They describe these sections, and are no evidence about other individuals."
        return DistanceGenesOutput(
            gene_table=gene_table.sort_values("score", key=np.abs, ascending=False, kind="stable", ignore_index=True),
            profile_table=profile_table[is_listed],
            n_cells=int(cell_mask.sum()),
            distance_range=[float(near), float(far)],
            band_edges=list(self.get_edges(dataset)),
            block_description=block_description,
            notes=[*self.list_distance_notes(dataset), *expression.notes, *flag_notes, test_note],
            **get_layout_fields(dataset, self.label),
        )


def _build_gene_table(
    gene_names: Sequence[str] | np.ndarray, gradients: Gradients, sums: np.ndarray, binned: BinnedExpression
) -> pd.DataFrame:
    scores = gradients.effects / gradients.standard_errors
    p_values = 2 * special.stdtr(gradients.df, -np.abs(scores))
    margins = gradients.standard_errors * special.stdtrit(gradients.df, 0.975)
    columns = {
        "gene": gene_names,
        "log2_fold_change": gradients.effects,
        "ci_low": gradients.effects - margins,
        "ci_high": gradients.effects + margins,
        "score": scores,
        "p_value": p_values,
        "q_value": compute_q_values(p_values),
        "mean": sums / np.maximum(binned.sizes.sum(axis=1) @ binned.is_measured, 1e-12),
    }
    if (table := pd.DataFrame(columns).dropna(subset="score")).empty:
        raise NichelensError("No gene has enough counts in these cells for a profile. Choose more cells.")
    return table
