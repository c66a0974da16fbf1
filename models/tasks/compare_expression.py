"""Tasks for pseudobulk differential expression between conditions."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.groups import Groups, compute_contingency_table
from nichelens.data.core.outputs import Output, info_field, table_field
from nichelens.data.core.results import Result
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.parallel import N_THREADS
from nichelens.data.runtime.progress import Progress
from nichelens.models.analysis.comparison.pseudobulk import (
    MIN_TOTAL_COUNT,
    Pseudobulk,
    compute_pseudobulk,
    group_by_label_and_unit,
)
from nichelens.models.analysis.comparison.result import Comparison
from nichelens.models.analysis.comparison.spill_over import flag_comparison, group_by_label_and_condition
from nichelens.models.analysis.spill_over.columns import is_spill_over
from nichelens.models.framework.options import option
from nichelens.models.framework.task import QueueName, Task, TaskInput
from nichelens.models.tasks.common.comparison import COUNT_MODEL_DESCRIPTION, DesignTask
from nichelens.models.tasks.common.comparison_outputs import ComparisonOutput, rename_effect_columns
from nichelens.models.tasks.common.spatial_task import get_type_index
from nichelens.models.tasks.common.spill_over_task import SpillOverTask

MAX_REQUEST_ENTRIES = 50_000_000  # non-zero matrix entries that are summed in about half a second
MAX_REQUEST_SUMS = 150_000  # pseudobulk sums (n_types * n_units * n_genes) that are tested in about a second
MAX_REQUEST_SPILL_OVER_SECONDS = 1.5
BYTES_PER_VALUE = 24  # of a tested gene in one unit: the value, its sorted copy, and its codes in the value table
BYTES_PER_TEST = 600  # three copies of a row of the test table
BYTES_PER_FITTED_SUM = 200  # the working arrays of the cell type that a thread is testing


def select_cell_type(labels: Groups, type_name: str) -> Groups:
    """Return one group that holds the cells of the type `type_name`."""
    return Groups(np.where(labels.codes == get_type_index(labels, type_name), 0, -1), (type_name,))


def aggregate_pseudobulk(
    dataset: Dataset, labels: Groups, units: Groups, layer_name: Literal["raw", "corrected"] = "raw"
) -> Pseudobulk:
    """Sum a layer of `dataset` for each combination of a group in `labels` and a group in `units`."""
    layer = dataset.sparse_layer(layer_name)
    is_measured = dataset.get_measured_genes_by_group(group_by_label_and_unit(labels, units))
    return compute_pseudobulk(layer.by_cell, layer.scale, labels, units, is_measured)


@dataclass(frozen=True, kw_only=True)
class ExpressionComparisonOutput(ComparisonOutput):
    """The output of `CompareExpression`. The effect column of its `test_table` is named `log2_fold_change`.

    Attributes
    ----------
    is_scaled
        Whether the expression values are scaled, so that effects are differences instead of log2 fold changes.
    """

    is_scaled: bool = info_field("is_scaled", default=False)


@dataclass(frozen=True, kw_only=True)
class CompareExpression(SpillOverTask, DesignTask):
    """Test for differential expression between conditions in each cell type, on pseudobulk counts per replicate."""

    name, title = "compare-expression", "Pseudobulk DE"
    version, valid_earlier_versions = 6, (5,)
    effect_scale = "log2 fold change"
    tested_features = ("expression",)

    cell_type: str | None = option(None, help="Test only this cell type. By default all cell types.")
    fewest_cells: int = option(
        10,
        help="Exclude a replicate that has fewer cells of the tested type.",
        label="Minimum cells",
        minimum=1,
        advanced=True,
    )

    def validate_dataset(self, dataset: Dataset) -> None:
        dataset.require_expression()
        super().validate_dataset(dataset)
        if self.cell_type is not None and (self.label or dataset.label_column):
            get_type_index(dataset.get_labels(self.label), self.cell_type)

    def get_inputs(self, dataset: Dataset) -> list[TaskInput | None]:
        return [
            *super().get_inputs(dataset),
            dataset.get_layer(),
            dataset.get_current_result("denoise"),
            *self.get_spill_over_inputs(dataset),
        ]

    def get_queue_name(self, dataset: Dataset) -> QueueName:
        if self.get_dependencies(dataset):
            return "analysis"
        groups = group_by_label_and_condition(self._get_tested_types(dataset), self.get_design(dataset))
        is_fast = (
            self._count_sums(dataset) <= MAX_REQUEST_SUMS
            and dataset.sparse_layer().by_cell.nnz <= MAX_REQUEST_ENTRIES
            and self.estimate_spill_over_seconds(dataset, groups) <= MAX_REQUEST_SPILL_OVER_SECONDS
        )
        return "request" if is_fast else "analysis"

    def estimate_memory_bytes(self, dataset: Dataset) -> int:
        if self.get_dependencies(dataset):
            return super().estimate_memory_bytes(dataset)
        design, labels = self.get_design(dataset), self._get_tested_types(dataset)
        n_cells = compute_contingency_table(labels, design.units)
        # A type needs enough cells in two units. A tested gene has at least twice `MIN_TOTAL_COUNT` on average.
        type_sizes = n_cells.sum(axis=1)[(n_cells >= self.fewest_cells).sum(axis=1) >= 2]
        entries_per_cell = dataset.sparse_layer().by_cell.nnz / dataset.n_cells
        n_tests = np.minimum(type_sizes * entries_per_cell / (2 * MIN_TOTAL_COUNT), dataset.n_genes).sum()
        n_layers = 2 if dataset.get_current_result("denoise") else 1
        n_fitted_sums = min(N_THREADS, len(type_sizes)) * len(design) * dataset.n_genes
        test_bytes = 8 * n_layers * self._count_sums(dataset) + BYTES_PER_FITTED_SUM * n_fitted_sums
        n_groups = len(labels) * len(design.condition_names)
        flag_bytes = self.estimate_spill_over_bytes(dataset, n_groups, int(n_cells.sum()))
        table_bytes = n_tests * (BYTES_PER_TEST + BYTES_PER_VALUE * len(design))
        return super().estimate_memory_bytes(dataset) + int(table_bytes + max(test_bytes, flag_bytes))

    def describe_methods(self, dataset: Dataset) -> str:
        grouping = f"by replicate and cell type (pseudobulk), excluding groups of fewer than {self.fewest_cells} cells"
        if not dataset.is_counts:
            test_text = self.describe_test_model(dataset)
            return f"Expression was averaged {grouping}. {test_text}{self.describe_spill_over(dataset)}"
        sentences = [
            f"Raw counts were summed {grouping}.",
            self.describe_test_model(dataset, COUNT_MODEL_DESCRIPTION),
            "Fold changes were shrunk with a normal-mixture prior (Stephens 2017).",
        ]
        if dataset.get_current_result("denoise"):
            sentences.append(
                "A gene was flagged as probable spill-over if resolVI's correction removed over half of its change."
            )
        return " ".join(sentences) + self.describe_spill_over(dataset)

    def run(self, dataset: Dataset, progress: Progress) -> ExpressionComparisonOutput:
        comparison, type_totals = self._test_genes(dataset, progress.start_stage("Summing counts", 0, 0.7))
        notes, is_scaled = [], type_totals.scale == "scaled"
        if dataset.is_spatial and not is_scaled:
            stage = progress.start_stage("Flagging spill-over", 0.7, 1)
            comparison = self._flag_comparison(dataset, comparison, type_totals, stage)
            if self.hide_spill_over:
                notes += self.list_flag_notes(comparison.table)
                comparison = comparison.select_rows(np.flatnonzero(~is_spill_over(comparison.table)))
        fields = self.build_comparison_fields(dataset, comparison, notes, is_scaled=is_scaled)
        fields["test_table"] = rename_effect_columns(fields["test_table"])
        return ExpressionComparisonOutput(**fields, is_scaled=is_scaled)

    def _get_tested_types(self, dataset: Dataset) -> Groups:
        labels = dataset.get_labels(self.label)
        return labels if self.cell_type is None else select_cell_type(labels, self.cell_type)

    def _test_genes(self, dataset: Dataset, progress: Progress) -> tuple[Comparison, Pseudobulk]:
        """Return the tests, and the raw sums of each tested type over all units."""
        from nichelens.models.analysis.comparison.pseudobulk_de import compare_expression

        design, labels = self.get_design(dataset), self._get_tested_types(dataset)
        is_denoised = dataset.get_current_result("denoise") is not None
        raw_pseudobulk = aggregate_pseudobulk(dataset, labels, design.units)
        comparison = compare_expression(
            raw_pseudobulk,
            list(dataset.genes["name"]),
            design,
            is_spatial=dataset.is_spatial,
            corrected=aggregate_pseudobulk(dataset, labels, design.units, "corrected") if is_denoised else None,
            min_cells=self.fewest_cells,
            progress=progress.start_stage("Testing genes", 0.3, 1),
        )
        return comparison, raw_pseudobulk.pool_units()

    def _flag_comparison(
        self, dataset: Dataset, comparison: Comparison, type_totals: Pseudobulk, progress: Progress
    ) -> Comparison:
        design, labels = self.get_design(dataset), self._get_tested_types(dataset)
        flagger = self.build_flagger(dataset, group_by_label_and_condition(labels, design), progress)
        if self.cell_type is not None:  # any other type can be a source
            compared_cells = Groups(np.minimum(design.units.codes, 0), ("all",))
            type_totals = aggregate_pseudobulk(dataset, dataset.get_labels(self.label), compared_cells)
        return flag_comparison(comparison, flagger, labels.names, design, type_totals, pd.Index(dataset.genes["name"]))

    def _count_sums(self, dataset: Dataset) -> int:
        """Return the size of the pseudobulk array. Clusters that are not computed yet count as one cell type."""
        has_all_types = self.cell_type is None and not self.get_dependencies(dataset)
        n_types = len(dataset.get_labels(self.label)) if has_all_types else 1
        return n_types * len(self.get_design(dataset)) * dataset.n_genes


@dataclass(frozen=True, kw_only=True)
class ChangedGenesOutput(Output):
    """The output of `ChangedGenes`.

    Attributes
    ----------
    gene_table
        One cell type's rows of the pseudobulk DE table. Genes that are flagged as spill-over have a q-value of 1.
    """

    gene_table: pd.DataFrame = table_field("genes")


@dataclass(frozen=True, kw_only=True)
class ChangedGenes(Task):
    """Extract one cell type's genes from a pseudobulk DE result, as input for gene set enrichment."""

    name, title, command = "changed-genes", "Changed genes", None

    comparison: str = option(help="A result of compare-expression.", refers_to="result")
    cell_type: str = option(help="The cell type whose genes are extracted.")

    def get_source_result(self, dataset: Dataset) -> Result:
        """Return the pseudobulk DE result that the option `comparison` names."""
        result = dataset.library.get_result(self.comparison)
        if result is None or (result.task, result.metadata.dataset_id) != (CompareExpression.name, dataset.id):
            raise NichelensError(
                f"The comparison {self.comparison!r} is not a pseudobulk DE result of "
                f"{dataset.name}. Run that comparison first."
            )
        return result

    def get_queue_name(self, dataset: Dataset) -> QueueName:
        return "request"

    def get_inputs(self, dataset: Dataset) -> list[TaskInput | None]:
        return [self.get_source_result(dataset)]

    def describe_methods(self, dataset: Dataset) -> str:
        source_methods = self.get_source_result(dataset).task_methods
        return f"{source_methods} Genes flagged as spill-over did not count as changed."

    def run(self, dataset: Dataset, progress: Progress) -> ChangedGenesOutput:
        table = ExpressionComparisonOutput.from_result(self.get_source_result(dataset)).test_table
        table = table[table["label"] == self.cell_type]
        return ChangedGenesOutput(gene_table=table.assign(q_value=table["q_value"].mask(is_spill_over(table), 1.0)))
