"""The task that stores a dataset's choice of batch integration, and the report of what integration changes."""

from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.groups import MISSING_GROUP_NAME, Groups, compute_contingency_table
from nichelens.data.core.outputs import Output, table_field
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.progress import Progress
from nichelens.models.analysis.embedding.clustering import cluster_leiden
from nichelens.models.analysis.embedding.pca import MAX_COMPONENTS, MAX_INPUT_COMPONENTS
from nichelens.models.framework.options import option
from nichelens.models.framework.task import CommandGroup, QueueName, Task, TaskInput
from nichelens.models.stats.sampling import subsample_indices
from nichelens.models.tasks.batches import BATCH_HELP, INTEGRATE_TASK_NAME, KEEP_CONDITIONS_HELP, Integration
from nichelens.models.tasks.clusters import Clusters
from nichelens.models.tasks.similarity import IntegratedTask
from nichelens.models.tasks.umap import Umap

MAX_REPORT_CELLS = 20_000


@dataclass(frozen=True, kw_only=True)
class Integrate(Task):
    """Choose how a dataset's batches are integrated, and compute its UMAP and its clusters accordingly.

    The choice is the default of all later clusterings, UMAPs and pseudotimes. Expression values are not changed.
    """

    name, title = INTEGRATE_TASK_NAME, "Integration"
    command: ClassVar[CommandGroup] = "main"

    integrate: bool = option(True, help="Whether to remove the differences between batches.")
    batch: str | None = option(None, help=BATCH_HELP, refers_to="column")
    keep_conditions: bool = option(True, help=KEEP_CONDITIONS_HELP)

    def validate_dataset(self, dataset: Dataset) -> None:
        settings = Integration(**self.parameters).with_default_batch(dataset)
        settings.validate_dataset(dataset)
        if settings.batch:
            settings.get_batches(dataset)

    def get_inputs(self, dataset: Dataset) -> list[TaskInput | None]:
        return []  # so that the choice outlasts every edit of the dataset

    def get_identity(self, dataset: Dataset) -> list[Any]:
        return super().get_identity(dataset.unfiltered)

    def get_queue_name(self, dataset: Dataset) -> QueueName:
        return "request"

    def estimate_memory_bytes(self, dataset: Dataset) -> int:
        return 0

    def describe_methods(self, dataset: Dataset) -> str:
        return ""  # the results that follow from the choice describe it

    def run(self, dataset: Dataset, progress: Progress) -> Output:
        return Output()

    def get_follow_up_tasks(self, dataset: Dataset) -> list[Task]:
        settings = Integration(**self.parameters).with_default_batch(dataset).to_effective(dataset)
        return list_baseline_tasks(dataset, settings)


def list_baseline_tasks(dataset: Dataset, settings: Integration) -> list[Task]:
    """Return the tasks that a choice replaces: the UMAP, and the clusters if the dataset has any or lacks labels."""
    tasks: list[Task] = [create_baseline_task(Umap, dataset, settings)]
    if dataset.get_current_result(Clusters.name) or not dataset.label_column:
        tasks.append(create_baseline_task(Clusters, dataset, settings))
    return tasks


def create_baseline_task[T: IntegratedTask](task_class: type[T], dataset: Dataset, settings: Integration) -> T:
    """Return the task of the dataset's current UMAP or clusters, or a default one, with other integration settings."""
    current = dataset.get_current_result(task_class.name)
    return task_class(**(current.parameters if current else {}) | asdict(settings))


@dataclass(frozen=True, kw_only=True)
class IntegrationReportOutput(Output):
    """Measures of the nearest-neighbour graph before and after integration. Undefined ones are NaN.

    Attributes
    ----------
    measure_table
        The columns `measure`, `before` and `after`, with one row for each of `batch_mixing`, `label_agreement`,
        `neighbours_retained` and `condition_separation`.
    label_table
        One row per cell type, or per cluster if there are no types: `label`, `n_cells`, `largest_batch_fraction`, and
        `batch_mixing` and `condition_separation` with the suffixes `_before` and `_after`.
    batch_table
        One row per batch: `batch`, `n_cells`, `batch_mixing_before`, `batch_mixing_after` and `neighbours_retained`.
    """

    measure_table: pd.DataFrame = table_field("measures", is_main=True)
    label_table: pd.DataFrame = table_field("labels")
    batch_table: pd.DataFrame = table_field("batches")


@dataclass(frozen=True, kw_only=True)
class IntegrationReport(IntegratedTask):
    """Measure batch mixing and the retained structure before and after integration."""

    name, title = "integration-report", "Integration report"

    def resolve_defaults(self, dataset: Dataset) -> IntegrationReport:
        """Integrate by default, whatever the dataset's choice is."""
        return IntegratedTask.resolve_defaults(replace(self, integrate=self.integrate is not False), dataset)

    def validate_dataset(self, dataset: Dataset) -> None:
        super().validate_dataset(dataset)
        if not self.integrate:
            raise NichelensError("The report needs the option 'integrate', and cells of two batches of one condition.")

    def get_inputs(self, dataset: Dataset) -> list[TaskInput | None]:
        return [*super().get_inputs(dataset), dataset.conditions, _get_independent_labels(dataset)]

    def describe_methods(self, dataset: Dataset) -> str:
        return (
            f"Integration was assessed on the nearest neighbours of up to {MAX_REPORT_CELLS:,} cells."
            + self.describe_integration(dataset)
        )

    def run(self, dataset: Dataset, progress: Progress) -> IntegrationReportOutput:
        from nichelens.models.metrics.batch_mixing import NeighbourScores, compute_retention

        cell_indices, points = replace(self, integrate=False).compute_representation(dataset, MAX_INPUT_COMPONENTS)
        rows = subsample_indices(np.arange(len(cell_indices)), MAX_REPORT_CELLS, self.seed)
        progress.start_stage("Integrating batches", 0.2, 0.7)
        before, after = points[rows, :MAX_COMPONENTS], self.integrate_points(dataset, cell_indices, points, rows)
        progress.start_stage("Comparing neighbours", 0.7, 1)
        cell_indices, notes = cell_indices[rows], self.list_notes(dataset)
        batches = _sample_groups(self.integration.get_batches(dataset), cell_indices)
        condition_codes = (
            np.zeros(len(rows), int) if dataset.conditions is None else dataset.conditions.codes[cell_indices]
        )
        if known_labels := _get_independent_labels(dataset):
            labels = Groups(known_labels.codes[cell_indices], known_labels.names)
        else:
            codes = cluster_leiden(after, resolution=1, seed=self.seed)
            labels = Groups(codes, tuple(f"Cluster {code + 1}" for code in range(codes.max() + 1)))
            notes.append("The dataset has no cell types, so the measures use clusters of the integrated cells instead.")
        scores = {
            stage: NeighbourScores.from_points(points, labels.codes, batches.codes, condition_codes)
            for stage, points in {"before": before, "after": after}.items()
        }
        retention = compute_retention(before, after, batches.codes)
        measures = {
            "batch_mixing": [score.batch_mixing.compute_total() for score in scores.values()],
            "label_agreement": [score.label_agreement if known_labels else np.nan for score in scores.values()],
            "neighbours_retained": [1, retention.compute_total()],
            "condition_separation": [score.condition_separation.compute_total() for score in scores.values()],
        }
        label_table = pd.DataFrame({"label": labels.names, "n_cells": labels.sizes})
        largest_sizes = compute_contingency_table(labels, batches).max(axis=1)
        label_table["largest_batch_fraction"] = largest_sizes / np.maximum(labels.sizes, 1)
        batch_table = pd.DataFrame({"batch": batches.names, "n_cells": batches.sizes})
        for stage, score in scores.items():
            label_table[f"batch_mixing_{stage}"] = score.batch_mixing.compute_by_group(labels)
            label_table[f"condition_separation_{stage}"] = score.condition_separation.compute_by_group(labels)
            batch_table[f"batch_mixing_{stage}"] = score.batch_mixing.compute_by_group(batches)
        batch_table["neighbours_retained"] = retention.compute_by_group(batches)
        if len(rows) == MAX_REPORT_CELLS:
            notes.append(f"The measures and the numbers of cells refer to a sample of {MAX_REPORT_CELLS:,} cells.")
        return IntegrationReportOutput(
            measure_table=pd.DataFrame.from_dict(measures, "index", float, list(scores)).rename_axis("measure"),
            label_table=label_table[label_table["n_cells"] > 0],
            batch_table=batch_table[batch_table["n_cells"] > 0],
            notes=notes,
        )


def _get_independent_labels(dataset: Dataset) -> Groups | None:
    """Return the cell types, unless they are the clusters, which would favour the embedding that they came from."""
    name = dataset.label_column
    if name is None or name.startswith(Clusters.column) or not dataset.get_labels().sizes.any():
        return None
    return dataset.get_labels()


def _sample_groups(groups: Groups, cell_indices: np.ndarray) -> Groups:
    """Return the groups of some cells, with one more group for the cells that have none."""
    codes = groups.codes[cell_indices]
    return Groups(np.where(codes < 0, len(groups), codes), (*groups.names, MISSING_GROUP_NAME))
