"""The task for model-based differential expression (lvm-DE) with a resolVI fit."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.outputs import info_field, table_field
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.formatting import format_count, pluralize
from nichelens.data.runtime.progress import Progress
from nichelens.models.analysis.posterior.matching import MatchedGroups, compute_log_importance_weights, match_groups
from nichelens.models.framework.options import option
from nichelens.models.framework.task import TaskInput
from nichelens.models.resolvi.output import FRACTION_COLUMNS, read_fit
from nichelens.models.tasks.common.cell_level_task import CELL_LEVEL_NOTE
from nichelens.models.tasks.common.posterior_test import PosteriorTestOutput, PosteriorTestTask
from nichelens.models.tasks.common.spill_over_task import SpillOverTask


@dataclass(frozen=True, kw_only=True)
class LvmDeOutput(PosteriorTestOutput):
    """The result of lvm-DE.

    Attributes
    ----------
    gene_table
        One row per tested gene, sorted by `q_value`; see `compute_change_probabilities` and
        `SpillOverTask.flag_spill_over` for the columns.
    common_sections
        The sections of the batches within which the groups were compared. It is empty if they share no batch.
    """

    gene_table: pd.DataFrame = table_field("genes", is_main=True)
    common_sections: list[str] = info_field("shared_sections")


@dataclass(frozen=True, kw_only=True)
class LvmDe(SpillOverTask, PosteriorTestTask):
    """Rank genes by differential expression between two groups of cells, using resolVI's posterior (lvm-DE)."""

    name, title = "lvm-de", "Model-based differential expression"
    version = 3

    weighted: bool = option(True, help="Use importance weights that favour well-segmented cells.", advanced=True)

    def estimate_memory_bytes(self, dataset: Dataset) -> int:
        test_bytes = 250_000_000 + 1000 * dataset.n_genes + 150 * dataset.n_cells
        if self.get_dependencies(dataset):
            return test_bytes
        n_compared_cells = int(self.get_compared_groups(dataset).sizes.sum())
        return test_bytes + self.estimate_spill_over_bytes(dataset, 2, n_compared_cells)

    def get_inputs(self, dataset: Dataset) -> list[TaskInput | None]:
        return [*super().get_inputs(dataset), *self.get_spill_over_inputs(dataset)]

    def describe_methods(self, dataset: Dataset) -> str:
        weighting = ", with importance weights that favour well-segmented cells" if self.weighted else ""
        return (
            "Differential expression was tested with Nichelens's variant of lvm-DE (Boyeau et al. 2023; Ergen and "
            "Yosef 2025), which compares each gene's fraction of resolVI's corrected counts within common batches"
            f"{weighting}. The probability of a change was estimated {self.describe_comparison(dataset)} A change "
            "had to appear in the raw counts too, and to exceed both the remaining leakage from neighbouring cells "
            f"and any shift common to most genes.{self.describe_spill_over(dataset)}"
        )

    def run(self, dataset: Dataset, progress: Progress) -> LvmDeOutput:
        table, matched = self.test_genes(dataset)
        groups, batch_section_names = self.get_compared_groups(dataset), read_fit(dataset).batch_section_names
        common_sections = list(dict.fromkeys(batch_section_names[batch] for batch in matched.common_batches))
        notes = [_describe_batches(dataset, matched, common_sections)]
        if n_excluded_genes := dataset.n_genes - len(table):
            notes.append(
                f"{format_count(n_excluded_genes, 'gene')} {pluralize(n_excluded_genes, 'was', 'were')} not measured "
                f"in all these cells and {pluralize(n_excluded_genes, 'is', 'are')} left out."
            )
        table, spill_over_notes = self.flag_spill_over(dataset, table.reset_index(drop=True), groups, progress)
        return LvmDeOutput(
            gene_table=table,
            common_sections=common_sections,
            group_names=groups.names,
            group_sizes=groups.sizes.tolist(),
            notes=[*notes, *spill_over_notes, CELL_LEVEL_NOTE, *self.list_confounding_warnings(dataset)],
        )

    def test_genes(self, dataset: Dataset) -> tuple[pd.DataFrame, MatchedGroups]:
        """Return the gene table without the spill-over columns, and the cells that were compared."""
        from nichelens.models.analysis.posterior.expression_change import CountMatrix, compare_expression

        fit, groups = read_fit(dataset), self.get_compared_groups(dataset)
        gene_mask = dataset.get_measured_genes_by_group(groups).all(axis=0)
        gene_indices = np.flatnonzero(gene_mask)
        if len(gene_indices) < 2:
            raise NichelensError(
                f"lvm-DE needs at least 2 genes that all these cells measured, and there are {len(gene_indices)}. "
                "Choose sections with overlapping gene panels."
            )
        corrected, raw = (
            CountMatrix(dataset.sparse_layer(name).by_cell, gene_indices) for name in ("corrected", "raw")
        )
        library_sizes = corrected.values @ gene_mask.astype(np.float32)
        indices_by_group = [indices[library_sizes[indices] > 0] for indices in groups.iter_members()]
        self.require_testable_cells(dataset, [len(indices) for indices in indices_by_group], "any true counts")
        log_weights = self.weighted * compute_log_importance_weights(
            fit.true_log_likelihood, dataset.sparse_layer().cell_totals, np.concatenate(indices_by_group)
        )
        matched = match_groups(
            indices_by_group, fit.batch_codes, fit.continuous_covariates, library_sizes, log_weights, self.seed
        )
        diffusion_fractions = fit.cell_table[FRACTION_COLUMNS["diffusion"]].to_numpy()
        diffusion_fraction = max(diffusion_fractions[cells.indices].mean() for cells in matched.cells_by_group)
        table = compare_expression(
            corrected,
            raw,
            matched.cells_by_group,
            dataset.layout("measured"),
            diffusion_fraction,
            self.least_change,
            self.seed,
        )
        table.insert(0, "gene", dataset.genes["name"].to_numpy()[gene_indices[table.index]])
        return table, matched


def _describe_batches(dataset: Dataset, matched: MatchedGroups, common_sections: list[str]) -> str:
    if not common_sections:
        return "The groups share no batch, or too few cells in one, so batch effects count as changes."
    sections = "all sections" if len(common_sections) == len(dataset.sections) else format_choices(common_sections)
    note = f"The groups were compared within the batches that they share, in {sections}."
    if matched.n_unmatched_cells:
        note += (
            f" {format_count(matched.n_unmatched_cells, 'cell')} {pluralize(matched.n_unmatched_cells, 'is', 'are')} "
            "left out, because the other group has no comparable cell."
        )
    return note
