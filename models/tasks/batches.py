"""The settings with which clusters, UMAP and pseudotime integrate batches, and their defaults for a dataset."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.groups import Groups, combine_groups
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_count, pluralize
from nichelens.models.analysis.embedding.strata import has_replicate_batches

INTEGRATE_TASK_NAME = "integrate"
BASELINE_TASK_NAMES = ("clusters", "umap")
MAX_BATCHES = 2000
MIN_MEAN_BATCH_SIZE = 5

BATCH_HELP = "The column of technical batches, such as libraries. By default the section, else the replicate."
KEEP_CONDITIONS_HELP = "Keep the differences between conditions. Otherwise they are removed like those between batches."


@dataclass(frozen=True)
class Integration:
    """Whether and how batches are integrated. The attributes are named like the options of the tasks.

    Attributes
    ----------
    integrate
        Whether batch effects are removed.
    batch
        The column of batches, or None if the dataset has no such column.
    keep_conditions
        Whether differences between conditions are protected.
    """

    integrate: bool = False
    batch: str | None = None
    keep_conditions: bool = True

    @classmethod
    def from_dataset(
        cls, dataset: Dataset, *, batch: str | None = None, keep_conditions: bool | None = None
    ) -> Integration:
        """Return the dataset's choice, with the arguments that are not None. It may be infeasible; see `find_obstacle`.

        Until `nichelens integrate` stores a choice, dissociated cells are integrated, unless they have clusters or a
        UMAP from a version without integration.
        """
        if choice := dataset.get_current_result(INTEGRATE_TASK_NAME):
            saved = cls(**choice.parameters)
        else:
            baselines = filter(None, map(dataset.get_current_result, BASELINE_TASK_NAMES))
            saved = cls(not dataset.is_spatial and all("integrate" in result.parameters for result in baselines))
        saved_column = dataset.columns.get(saved.batch or "")  # an edit may have removed it
        settings = replace(
            saved,
            batch=batch or (saved.batch if saved_column and saved_column.kind == "category" else None),
            keep_conditions=saved.keep_conditions if keep_conditions is None else keep_conditions,
        )
        return settings.with_default_batch(dataset)

    def with_default_batch(self, dataset: Dataset) -> Integration:
        """Return settings that name a batch column: their own, else the section or the replicate that is feasible."""
        if self.batch:
            return self
        candidates = [replace(self, batch=name) for name in (dataset.roles.section, dataset.roles.replicate) if name]
        feasible_candidates = (candidate for candidate in candidates if not candidate.find_obstacle(dataset))
        return next(feasible_candidates, candidates[0] if candidates else self)

    def get_batches(self, dataset: Dataset) -> Groups:
        """Return the batch of each cell. The cells with the code -1 are integrated as one more batch."""
        column = dataset.get_column(self.batch or "")
        if column.kind != "category":
            raise NichelensError(f"The batch column {column.name!r} holds {column.kind}s. Choose a categorical column.")
        return column.groups

    def find_obstacle(self, dataset: Dataset) -> str | None:
        """Return the reason why the batches of `dataset` cannot be integrated with these settings, if there is one."""
        if self.batch is None:
            return f"{dataset.name} has no section or replicate column. Name its batches with the option 'batch'."
        batches, conditions = self.get_batches(dataset), dataset.conditions if self.keep_conditions else None
        if not _can_compare_batches(batches, None):
            return (
                f"All cells have the same value in the batch column {self.batch!r}, so there is nothing to integrate."
            )
        if len(batches) > min(MAX_BATCHES, dataset.n_cells / MIN_MEAN_BATCH_SIZE):
            return (
                f"The batch column {self.batch!r} has {len(batches):,} values for {dataset.n_cells:,} cells. "
                f"Integration takes up to {MAX_BATCHES:,} batches, of {MIN_MEAN_BATCH_SIZE} or more cells on average."
            )
        if self.batch == dataset.label_column:
            return f"The batch column {self.batch!r} holds the cell types, which integration would merge."
        if not _can_compare_batches(batches, conditions):
            return (
                f"No two batches of {self.batch!r} share a condition of {dataset.roles.condition!r}. Batch and "
                "condition are confounded, so nothing can be removed safely. To merge the conditions anyway, choose "
                "'On, merge conditions' on the Train page, or use --no-keep-conditions."
            )
        return None

    def validate_dataset(self, dataset: Dataset) -> None:
        """Raise NichelensError if integration is on but cannot be done."""
        if self.integrate and (obstacle := self.find_obstacle(dataset)):
            raise NichelensError(obstacle)

    def to_effective(self, dataset: Dataset) -> Integration:
        """Return these settings if they integrate `dataset`, else the canonical form of no integration."""
        return self if self.integrate and not self.find_obstacle(dataset) else Integration()

    def list_caveats(self, dataset: Dataset) -> list[str]:
        """Return what a reader of an integrated result must know about the design."""
        caveats = []
        if dataset.conditions is None:
            caveats.append(
                f"The dataset has no condition role, so differences between the batches of {self.batch!r} count as "
                "technical. If they come from different conditions, set that role in the dataset's details."
            )
        elif not self.keep_conditions:
            caveats.append(f"Differences between the conditions of {dataset.roles.condition!r} were not protected.")
        if n_missing := int(dataset.n_cells - self.get_batches(dataset).sizes.sum()):
            caveats.append(
                f"{format_count(n_missing, 'cell')} {pluralize(n_missing, 'has', 'have')} no value in {self.batch!r} "
                f"and {pluralize(n_missing, 'counts', 'count')} as one more batch."
            )
        return caveats


def combine_conditions(partitions: Sequence[Groups], n_cells: int) -> np.ndarray:
    """Return the code of each cell's combination of groups, or -1 if it lacks a group in any of the `partitions`."""
    if not partitions:
        return np.zeros(n_cells, np.int32)
    is_known = np.all([partition.codes >= 0 for partition in partitions], axis=0)
    return np.where(is_known, combine_groups(*partitions), -1)


@lru_cache(maxsize=32)  # a page resolves the settings of several tasks on every render
def _can_compare_batches(batches: Groups, conditions: Groups | None) -> bool:
    return has_replicate_batches(
        batches.codes, np.zeros_like(batches.codes) if conditions is None else conditions.codes
    )
