"""The task that finds spatially variable genes and groups them into modules."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
import pandas as pd

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.groups import Groups, build_groups_from_codes, combine_groups
from nichelens.data.core.outputs import array_field, info_field, table_field
from nichelens.data.core.results import CELL_TABLE
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_count
from nichelens.data.runtime.parallel import N_THREADS, parallel_map
from nichelens.data.runtime.progress import Progress
from nichelens.models.analysis.expression.normalization import CORRECTED_NOTE, score_gene_set
from nichelens.models.analysis.spatial.gene_modules import (
    BLOCK_GENES,
    FDR_THRESHOLD,
    MAX_CLUSTERED_GENES,
    GeneModuleStats,
    ResidualModel,
    build_edge_weights,
    find_modules,
    get_max_tested_cells,
    select_tested_cells,
    smooth_scores,
)
from nichelens.models.analysis.spatial.neighbours import MAX_NEIGHBOURS
from nichelens.models.analysis.spatial.niches import assign_top_factor
from nichelens.models.framework.options import option, seed_option
from nichelens.models.framework.task import QueueName, Task, TaskInput
from nichelens.models.tasks.common.options import layer_option
from nichelens.models.tasks.common.spatial_task import (
    NeighbourTask,
    SpatialOutput,
    get_sample_partitions,
    get_type_index,
    to_categorical,
)
from nichelens.models.tasks.common.summaries import compute_sample_means

MODULE_COLUMN = "gene_module"
MIN_TESTED_CELLS = 50
MAX_SCORED_MODULES = 40  # each adds a column to the dataset
MAX_GENES_IN_NAME = 3
MAX_REQUEST_ENTRIES = 2_000_000  # n_cells * n_genes; larger datasets run as a background job


def format_score_column(module_number: int) -> str:
    """Return the name of the column of cell scores for a module, numbered from 1."""
    return f"gene_module_{module_number}_score"


@dataclass(frozen=True, kw_only=True)
class GeneModulesOutput(SpatialOutput):
    """The output of `GeneModules`.

    Attributes
    ----------
    gene_table
        One row per gene, by decreasing autocorrelation. `module` is numbered from 1.
    sample_table
        One row per sample and `module`, with the mean `score`. None if there are no modules.
    cell_table
        Each cell's highest-scoring module and its score for each module. None if there are no modules.
    similarity, pair_z_scores
        The local correlation between `clustered_genes`, scaled to [-1, 1] and as z-scores.
    module_names
        The names of the scored modules, such as "1: Spp1, Cst7, Lpl".
    clustered_genes
        The names of the spatially variable genes, in dendrogram order.
    """

    gene_table: pd.DataFrame = table_field("genes")
    sample_table: pd.DataFrame | None = table_field("scores", default=None)
    cell_table: pd.DataFrame | None = table_field(CELL_TABLE, default=None)
    similarity: np.ndarray = array_field("similarity")
    pair_z_scores: np.ndarray = array_field("pair_z_scores")
    module_names: tuple[str, ...] = info_field("modules")
    clustered_genes: list[str] = info_field("clustered")
    layer: Literal["raw", "corrected"] = info_field("layer")


@dataclass(frozen=True, kw_only=True)
class GeneModules(NeighbourTask):
    """Find spatially variable genes, and group those with the same pattern into modules (Hotspot)."""

    name, title = "gene-modules", "Spatially variable genes"
    version = 2

    cell_type: str | None = option(None, help="Analyse only cells of this type, to find patterns within it.")
    layer: Literal["raw", "corrected"] = layer_option()
    neighbours: int = option(30, help="The number of nearest cells to use.", minimum=1, maximum=MAX_NEIGHBOURS)
    similarity: float = option(
        0.6,
        help="The minimum mean correlation of patterns in a module. Higher values give tighter modules.",
        minimum=0.05,
        maximum=0.99,
    )
    fewest_genes: int = option(
        3, label="Minimum module size", help="Discard modules with fewer genes.", minimum=2, advanced=True
    )
    seed: int = seed_option()

    def get_dependencies(self, dataset: Dataset) -> list[tuple[Task, Dataset]]:
        return super().get_dependencies(dataset) if self.cell_type else []

    def validate_dataset(self, dataset: Dataset) -> None:
        super().validate_dataset(dataset)
        dataset.sparse_layer(self.layer)

    def validate_labels(self, labels: Groups) -> None:
        if self.cell_type is not None:
            get_type_index(labels, self.cell_type)

    def get_inputs(self, dataset: Dataset) -> list[TaskInput | None]:
        labels = dataset.get_labels(self.label) if self.cell_type else None
        layout, layer = dataset.layout(self.layout), dataset.sparse_layer(self.layer)
        return [layout, layer, labels, dataset.get_selection(self.selection), *get_sample_partitions(dataset)]

    def get_queue_name(self, dataset: Dataset) -> QueueName:
        is_small = dataset.n_cells * dataset.n_genes <= MAX_REQUEST_ENTRIES
        return super().get_queue_name(dataset) if is_small else "analysis"

    def estimate_memory_bytes(self, dataset: Dataset) -> int:
        """Count the larger of two stages: testing genes on a sample of cells, and scoring modules in all cells."""
        layout, n_genes = dataset.layout(self.layout), dataset.n_genes
        n_tested = min(int(dataset.get_selection(self.selection).mask.sum()), get_max_tested_cells(n_genes, layout))
        # Each tested cell has sparse values, edges, and the dense residuals of the clustered genes and of each thread.
        entry_bytes = 8 * dataset.sparse_layer(self.layer).by_cell.nnz / dataset.n_cells
        edge_bytes = 10 * self.neighbours * layout.n_position_samples
        dense_bytes = 4 * (min(n_genes, MAX_CLUSTERED_GENES) + 2 * BLOCK_GENES * N_THREADS)
        test_bytes = n_tested * (entry_bytes + edge_bytes + max(entry_bytes, 2 * edge_bytes, dense_bytes))
        score_bytes = 14 * min(n_genes // self.fewest_genes, MAX_SCORED_MODULES) * dataset.n_cells
        return super().estimate_memory_bytes(dataset) + int(max(test_bytes, score_bytes))

    def describe_methods(self, dataset: Dataset) -> str:
        model = "a depth-adjusted negative binomial" if dataset.is_counts else "a normal"
        max_cells = get_max_tested_cells(dataset.n_genes, dataset.layout(self.layout))
        is_sampled = dataset.get_selection(self.selection).mask.sum() > max_cells
        sample_text = f", in random patches of tissue that hold up to about {max_cells:,} cells" if is_sampled else ""
        return (
            f"Genes were tested for spatial autocorrelation in {self.cell_type or 'all'} cells with Hotspot's "
            f"statistic (DeTomaso and Yosef 2021) among {self.describe_neighbourhood(dataset)}, on {self.layer} values "
            f"under {model} model of each section, with residuals centred and capped at unit variance{sample_text}. "
            f"Genes at FDR < {FDR_THRESHOLD} were grouped by average linkage of "
            f"their local correlations, cut at {self.similarity:g}, into modules of at least {self.fewest_genes} genes."
        )

    def run(self, dataset: Dataset, progress: Progress) -> GeneModulesOutput:
        layout, cell_mask = dataset.layout(self.layout), self._get_cell_mask(dataset)
        progress.start_stage("Finding neighbours", 0, 0.15)
        tested_indices = select_tested_cells(layout, cell_mask, dataset.n_genes, self.seed)
        stats = self._test_genes(dataset, tested_indices, progress.start_stage("Testing genes", 0.15, 0.75))
        gene_names = dataset.genes["name"].to_numpy()
        gene_table = _build_gene_table(stats, gene_names)
        modules = [rows.index.to_numpy() for _, rows in gene_table.groupby("module")][:MAX_SCORED_MODULES]
        module_names = tuple(
            f"{number}: {', '.join(gene_names[gene_indices[:MAX_GENES_IN_NAME]])}"
            for number, gene_indices in enumerate(modules, 1)
        )
        sample_table = cell_table = None
        if modules:
            stage = progress.start_stage("Scoring cells", 0.75, 1)
            scores = np.column_stack(parallel_map(partial(score_gene_set, dataset.sparse_layer(self.layer)), modules))
            scores = smooth_scores(layout, self.neighbourhood_spec, scores, cell_mask, stage)
            sample_table = compute_sample_means(
                dataset, scores, module_names, name_column="module", value_column="score"
            )
            score_columns = {format_score_column(index + 1): scores[:, index] for index in range(len(module_names))}
            cell_table = pd.DataFrame(
                {MODULE_COLUMN: to_categorical(assign_top_factor(scores, module_names))} | score_columns
            )
        is_subsampled = (cell_mask & np.isfinite(layout.positions[:, 0])).sum() > len(tested_indices)
        subsampling_note = (
            f"Genes were tested in random patches of {format_count(len(tested_indices), 'cell')}; all cells are scored."
        )
        is_truncated = stats.module_codes.max() >= MAX_SCORED_MODULES
        notes = self.collect_notes(
            dataset,
            subsampling_note if is_subsampled else None,
            None if modules else f"No {self.fewest_genes} genes share a spatial pattern in these cells.",
            f"Only the {MAX_SCORED_MODULES} strongest modules are scored." if is_truncated else None,
            CORRECTED_NOTE if self.layer == "corrected" else None,
        )
        return GeneModulesOutput(
            gene_table=gene_table,
            sample_table=sample_table,
            cell_table=cell_table,
            similarity=stats.similarity.astype(np.float32),
            pair_z_scores=stats.pair_z_scores,
            module_names=module_names,
            clustered_genes=gene_names[stats.clustered_genes].tolist(),
            layer=self.layer,
            notes=notes,
            **self.get_output_fields(dataset),
        )

    def _get_cell_mask(self, dataset: Dataset) -> np.ndarray:
        """Return the mask of the selected cells of `cell_type` that have any expression."""
        cell_mask = dataset.get_selection(self.selection).mask & (dataset.sparse_layer(self.layer).cell_totals != 0)
        if self.cell_type is None:
            return cell_mask
        labels = dataset.get_labels(self.label)
        return cell_mask & (labels.codes == get_type_index(labels, self.cell_type))

    def _test_genes(self, dataset: Dataset, cell_indices: np.ndarray, progress: Progress) -> GeneModuleStats:
        if len(cell_indices) < MIN_TESTED_CELLS:
            raise NichelensError(
                f"The test for spatially variable genes needs at least {MIN_TESTED_CELLS} cells with a position and "
                f"some expression, but there are {len(cell_indices)}. Choose another cell type or a wider selection."
            )
        layer = dataset.sparse_layer(self.layer)
        gene_panels = build_groups_from_codes(layer.gene_panels.cell_panel_indices)
        sample_codes = combine_groups(*get_sample_partitions(dataset), gene_panels)
        return find_modules(
            ResidualModel(
                layer.by_cell[cell_indices].tocsc(),
                build_groups_from_codes(sample_codes[cell_indices]),
                layer.is_counts,
            ),
            build_edge_weights(dataset.layout(self.layout), self.neighbourhood_spec, cell_indices),
            min_similarity=self.similarity,
            min_genes=self.fewest_genes,
            progress=progress,
        )


def _build_gene_table(stats: GeneModuleStats, gene_names: np.ndarray) -> pd.DataFrame:
    """Return one row per gene by decreasing autocorrelation, indexed by gene index."""
    columns = {
        "gene": gene_names,
        "module": pd.Series(stats.module_codes + 1, dtype="Int64").mask(stats.module_codes < 0),
        "autocorrelation": stats.autocorrelation,
        "z_score": stats.z_scores,
        "p_value": stats.p_values,
        "q_value": stats.q_values,
    }
    return pd.DataFrame(columns).sort_values("autocorrelation", ascending=False, kind="stable")
