"""Tasks for the marker genes of every cell type, and for differential expression between two groups of cells."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.groups import Groups, mask_groups
from nichelens.data.core.outputs import Output, info_field, table_field
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.formatting import format_count, pluralize
from nichelens.data.runtime.progress import Progress
from nichelens.models.analysis.expression.differential import MIN_GROUP_CELLS
from nichelens.models.framework.task import TaskInput
from nichelens.models.tasks.common.cell_level_task import CELL_LEVEL_NOTE, CellLevelTest
from nichelens.models.tasks.common.spill_over_task import SpillOverTask
from nichelens.models.tasks.common.two_group_task import TwoGroupOutput, TwoGroupTask

MAX_LABELS = 2000  # a column with more values is unlikely to hold cell types
TEST_PROGRESS_FRACTION = 0.6  # the rest of the progress bar is for the spill-over flags


@dataclass(frozen=True, kw_only=True)
class FlaggedCellLevelTest(SpillOverTask, CellLevelTest):
    """A test between groups of cells whose table has the spill-over columns."""

    version = 2

    def get_inputs(self, dataset: Dataset) -> list[TaskInput | None]:
        return [*super().get_inputs(dataset), *self.get_spill_over_inputs(dataset)]

    def estimate_seconds(self, dataset: Dataset, groups: Groups) -> float:
        return super().estimate_seconds(dataset, groups) + self.estimate_spill_over_seconds(dataset, groups)

    def estimate_memory_bytes(self, dataset: Dataset) -> int:
        if self.get_dependencies(dataset):
            return super().estimate_memory_bytes(dataset)
        groups = self.get_groups(dataset)
        spill_over_bytes = self.estimate_spill_over_bytes(dataset, len(groups), int(groups.sizes.sum()))
        return super().estimate_memory_bytes(dataset) + spill_over_bytes

    def describe_test(self, dataset: Dataset) -> str:
        flag_text = self.describe_spill_over(dataset)
        if flag_text and self.layer == "corrected":
            flag_text += " Genes whose difference in raw counts the correction reversed were not called."
        return super().describe_test(dataset) + flag_text

    def compute_table(
        self, dataset: Dataset, groups: Groups, codes: list[int], progress: Progress
    ) -> tuple[pd.DataFrame, list[str]]:
        """Test each of the groups `codes` against all others, and return one table with notes for the user.

        The table has the column `label` unless `codes` has only one entry.
        """
        stage = progress.start_stage("Testing genes", 0, TEST_PROGRESS_FRACTION)
        stats, notes = self.compute_statistics(dataset, groups, stage)
        table = pd.concat({groups.names[code]: stats.to_table(code) for code in codes}, names=["label"])
        table = table.reset_index("label", drop=len(codes) == 1).reset_index(drop=True)
        table["gene"] = dataset.genes["name"].to_numpy()[table["gene"]]
        stage = progress.start_stage("Flagging spill-over", TEST_PROGRESS_FRACTION, 1)
        table, flag_notes = self.flag_spill_over(dataset, table, groups, stage, is_corrected=self.layer == "corrected")
        return table, [*notes, *flag_notes]


@dataclass(frozen=True, kw_only=True)
class MarkersOutput(Output):
    """The output of `Markers`.

    Attributes
    ----------
    marker_table
        One row per cell type (`label`) and gene, by decreasing score within each type. For segmented cells in
        tissue it has the spill-over columns.
    group_table
        The tested cell types (`label`) and their `n_cells`.
    """

    marker_table: pd.DataFrame = table_field("markers")
    group_table: pd.DataFrame = table_field("groups")


@dataclass(frozen=True, kw_only=True)
class Markers(FlaggedCellLevelTest):
    """Rank the genes of each cell type against all other labelled cells."""

    name, title = "markers", "Marker genes"

    def get_groups(self, dataset: Dataset) -> Groups:
        return mask_groups(dataset.get_labels(self.label), dataset.get_selection(self.selection).mask)

    def validate_dataset(self, dataset: Dataset) -> None:
        super().validate_dataset(dataset)
        if self.get_dependencies(dataset):
            return
        groups, column = self.get_groups(dataset), self.label or dataset.label_column
        if len(groups) > MAX_LABELS:
            raise NichelensError(
                f"Column {column!r} has {len(groups):,} values, but markers are limited to {MAX_LABELS:,} cell types. "
                "Choose another label column."
            )
        if (groups.sizes >= MIN_GROUP_CELLS).sum() < 2:
            raise NichelensError(
                f"Markers need two values of {column!r} with at least {MIN_GROUP_CELLS} cells each. "
                "Choose another column or a wider selection."
            )

    def describe_methods(self, dataset: Dataset) -> str:
        return f"Each cell type was compared with all other labelled cells {self.describe_test(dataset)}"

    def run(self, dataset: Dataset, progress: Progress) -> MarkersOutput:
        groups = self.get_groups(dataset)
        tested_codes = np.flatnonzero(groups.sizes >= MIN_GROUP_CELLS).tolist()
        table, notes = self.compute_table(dataset, groups, tested_codes, progress)
        sizes = zip(groups.names, groups.sizes, strict=True)
        if untested_names := [name for name, size in sizes if 0 < size < MIN_GROUP_CELLS]:
            notes.append(f"Too few cells to test: {format_choices(untested_names)}.")
        if n_unlabelled := dataset.get_selection(self.selection).mask.sum() - groups.sizes.sum():
            notes.append(
                f"{format_count(n_unlabelled, 'cell')} with no label {pluralize(n_unlabelled, 'is', 'are')} excluded."
            )
        return MarkersOutput(
            marker_table=table,
            group_table=pd.DataFrame(
                {"label": np.array(groups.names)[tested_codes], "n_cells": groups.sizes[tested_codes]}
            ),
            notes=[*notes, CELL_LEVEL_NOTE],
        )


@dataclass(frozen=True, kw_only=True)
class DifferentialOutput(TwoGroupOutput):
    """The output of `Differential`.

    Attributes
    ----------
    gene_table
        One row per tested gene, by decreasing score. For segmented cells in tissue it has the spill-over columns.
    group_sizes
        The number of cells in the group and in the reference.
    """

    gene_table: pd.DataFrame = table_field("genes")
    group_sizes: list[int] = info_field("n_cells")


@dataclass(frozen=True, kw_only=True)
class Differential(FlaggedCellLevelTest, TwoGroupTask):
    """Rank the genes that differ between two groups of cells. Fold changes are the group over the reference."""

    name, title = "differential", "Differential expression"

    def get_groups(self, dataset: Dataset) -> Groups:
        return self.get_compared_groups(dataset)

    def get_inputs(self, dataset: Dataset) -> list[TaskInput | None]:
        return [*super().get_inputs(dataset), dataset.conditions, dataset.replicates]

    def describe_methods(self, dataset: Dataset) -> str:
        groups = self.get_compared_groups(dataset)
        group, reference = (f"{name} (n = {size:,})" for name, size in zip(groups.names, groups.sizes, strict=True))
        contrast = f"{group} and {reference}{self.scope_suffix}"
        return f"Expression was compared between {contrast} {self.describe_test(dataset)}"

    def run(self, dataset: Dataset, progress: Progress) -> DifferentialOutput:
        groups = self.get_compared_groups(dataset)
        table, notes = self.compute_table(dataset, groups, [0], progress)
        return DifferentialOutput(
            gene_table=table,
            group_names=groups.names,
            group_sizes=groups.sizes.tolist(),
            notes=[*notes, *self.list_confounding_warnings(dataset), CELL_LEVEL_NOTE],
        )
