"""The `annotate-report` task: the tables that describe a label transfer."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.groups import Groups, compute_contingency_table
from nichelens.data.core.outputs import Output, table_field
from nichelens.data.core.results import Result
from nichelens.data.runtime.progress import Progress
from nichelens.models.annotation.adoption import require_annotation
from nichelens.models.annotation.output import LABEL_COLUMN, AnnotateOutput, append_unassigned_group
from nichelens.models.framework.options import option
from nichelens.models.framework.task import Task, TaskInput
from nichelens.models.tasks.clusters import Clusters
from nichelens.models.tasks.common.label_provenance import is_transferred


@dataclass(frozen=True, kw_only=True)
class AnnotateReportOutput(Output):
    """The output of `AnnotateReport`: two tables of `AnnotateOutput`, and that of `compute_confusion`."""

    type_table: pd.DataFrame = table_field("types")
    marker_table: pd.DataFrame = table_field("markers")
    confusion_table: pd.DataFrame = table_field("confusion")


@dataclass(frozen=True, kw_only=True)
class AnnotateReport(Task):
    """Summarise the transferred types, their markers, and their confusion against existing labels or clusters."""

    name, title = "annotate-report", "Label transfer report"

    against: str | None = option(
        None,
        help="The column to compare with. By default the cell types, or the clusters if those were transferred.",
        refers_to="column",
    )

    def validate_dataset(self, dataset: Dataset) -> None:
        require_annotation(dataset)
        if self.against:
            dataset.get_labels(self.against)

    def get_dependencies(self, dataset: Dataset) -> list[tuple[Task, Dataset]]:
        return [] if self.against or find_existing_labels(dataset) else [(Clusters(), dataset)]

    def get_inputs(self, dataset: Dataset) -> list[TaskInput | None]:
        return [require_annotation(dataset), dataset.get_labels(self.against or find_existing_labels(dataset))]

    def describe_methods(self, dataset: Dataset) -> str:
        return f"Transferred labels were cross-tabulated with {self.against or find_existing_labels(dataset)!r}."

    def run(self, dataset: Dataset, progress: Progress) -> AnnotateReportOutput:
        result, groups = require_annotation(dataset), dataset.get_labels(self.against or find_existing_labels(dataset))
        output = AnnotateOutput.from_result(result)
        return AnnotateReportOutput(
            type_table=output.type_table,
            marker_table=output.marker_table,
            confusion_table=compute_confusion(result, groups),
            notes=output.notes,
        )


def find_existing_labels(dataset: Dataset) -> str | None:
    """Return the name of the cell type column unless it was transferred, else that of the clusters, else None."""
    if dataset.label_column and not is_transferred(dataset, dataset.label_column):
        return dataset.label_column
    columns = dataset.columns.items()
    return next(
        (name for name, column in columns if (column.source_task, column.kind) == (Clusters.name, "category")), None
    )


def compute_confusion(annotation: Result, groups: Groups) -> pd.DataFrame:
    """Return a row for each `group` and predicted `label` that overlap, with `n_cells` and the group's `share`."""
    labels = append_unassigned_group(annotation.get_column(LABEL_COLUMN).groups)
    counts = compute_contingency_table(groups, labels)
    rows, columns = np.nonzero(counts)
    return pd.DataFrame(
        {
            "group": np.array(groups.names, object)[rows],
            "label": np.array(labels.names, object)[columns],
            "n_cells": counts[rows, columns],
            "share": counts[rows, columns] / groups.sizes[rows],
        }
    )
