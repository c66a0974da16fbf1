"""The base class of the differential expression tasks that treat cells as independent observations."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.groups import Groups
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_count, pluralize
from nichelens.data.runtime.progress import Progress
from nichelens.models.analysis.expression.differential import (
    MIN_ASYMPTOTIC_DETECTIONS,
    DifferentialMethod,
    DifferentialStats,
    compare_groups_to_rest,
)
from nichelens.models.analysis.expression.normalization import NormalizedLayer, require_unscaled_values
from nichelens.models.framework.options import option
from nichelens.models.framework.task import QueueName, TaskInput
from nichelens.models.tasks.common.label_task import LabelTask
from nichelens.models.tasks.common.options import layer_option

# Approximate costs, which decide whether a test runs in the web process.
ENTRIES_PER_SECOND = {"t-test": 50_000_000, "wilcoxon": 20_000_000}  # stored expression values
ROWS_PER_SECOND = 300_000  # rows of the result table
MAX_REQUEST_SECONDS = 1.5
BYTES_PER_ROW = 350  # per group and gene: the sums and statistics, and two copies of the row in the table
CELL_LEVEL_NOTE = "Cells are the unit of this test, so it ranks genes and is no evidence about conditions."


@dataclass(frozen=True, kw_only=True)
class CellLevelTest(LabelTask):
    """A t-test or Wilcoxon test of every gene between groups of cells. A subclass defines `get_groups`."""

    method: DifferentialMethod = option("t-test", help="Welch's t-test or the Wilcoxon rank-sum test.")
    layer: Literal["raw", "corrected"] = layer_option()
    tie_correction: bool = option(True, help="Correct the Wilcoxon test for tied values.", advanced=True)

    def get_groups(self, dataset: Dataset) -> Groups:
        """Return the groups, each of which is tested against the others."""
        raise NotImplementedError

    def validate_dataset(self, dataset: Dataset) -> None:
        super().validate_dataset(dataset)
        require_unscaled_values(dataset.sparse_layer(self.layer))

    def get_inputs(self, dataset: Dataset) -> list[TaskInput | None]:
        return [dataset.sparse_layer(self.layer), self.get_groups(dataset)]

    def get_queue_name(self, dataset: Dataset) -> QueueName:
        if self.get_dependencies(dataset):
            return "analysis"
        is_fast = self.estimate_seconds(dataset, self.get_groups(dataset)) < MAX_REQUEST_SECONDS
        return "request" if is_fast else "analysis"

    def estimate_seconds(self, dataset: Dataset, groups: Groups) -> float:
        """Return the approximate CPU time of `run`."""
        fraction_read = groups.sizes.sum() / dataset.n_cells if self.method == "t-test" else 1
        test_seconds = fraction_read * dataset.sparse_layer().by_cell.nnz / ENTRIES_PER_SECOND[self.method]
        return test_seconds + len(groups) * dataset.n_genes / ROWS_PER_SECOND

    def estimate_memory_bytes(self, dataset: Dataset) -> int:
        n_groups = 2 if self.get_dependencies(dataset) else len(self.get_groups(dataset))
        return super().estimate_memory_bytes(dataset) + BYTES_PER_ROW * n_groups * dataset.n_genes

    def compute_statistics(
        self, dataset: Dataset, groups: Groups, progress: Progress
    ) -> tuple[DifferentialStats, list[str]]:
        """Test each of `groups` against the others, and return the statistics with notes for the user."""
        expression = NormalizedLayer(dataset.sparse_layer(self.layer), groups.codes >= 0)
        stats = compare_groups_to_rest(
            expression, groups, method=self.method, tie_correction=self.tie_correction, progress=progress
        )
        is_tested = np.isfinite(stats.score).any(axis=0)
        if not is_tested.any():
            raise NichelensError("No gene was measured in both groups. Choose groups whose gene panels overlap.")
        notes = expression.notes
        if not is_tested.all():
            notes.append(
                f"{format_count((~is_tested).sum(), 'gene')} {pluralize((~is_tested).sum(), 'was', 'were')} not "
                f"measured in both groups and {pluralize((~is_tested).sum(), 'is', 'are')} excluded."
            )
        return stats, notes

    def describe_test(self, dataset: Dataset) -> str:
        """Return the end of a methods sentence, starting with "by"."""
        tie_preposition = "with" if self.tie_correction else "without"
        test_name = (
            "Welch's t-test"
            if self.method == "t-test"
            else f"the Wilcoxon rank-sum test {tie_preposition} tie correction"
        )
        layer_name = "resolVI-corrected" if self.layer == "corrected" else "raw"
        counts_text = f"{layer_name} counts normalised to the median library size"
        values_text = counts_text if dataset.sparse_layer(self.layer).is_counts else "expression values"
        second_test_name = "a pooled-variance t-test" if self.method == "t-test" else "Welch's t-test"
        fraction_rule = (
            "A corrected count below 1 had the variance of one count with that probability."
            if self.method == "t-test"
            else "Corrected counts below 0.5 were ranked as zeros."
        )
        return (
            f"by {test_name} on log-transformed {values_text}, with cells as the unit and Benjamini-Hochberg "
            f"correction. For genes detected in fewer than {MIN_ASYMPTOTIC_DETECTIONS} cells of either group, the "
            f"p-value of {second_test_name} was used if it was larger."
            + (f" {fraction_rule}" if self.layer == "corrected" else "")
        )
