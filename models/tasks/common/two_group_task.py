"""The base class of the tasks that compare a group of cells with a reference group."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.groups import Groups, compute_contingency_table
from nichelens.data.core.outputs import Output, info_field
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.formatting import format_count
from nichelens.models.analysis.expression.differential import MIN_GROUP_CELLS
from nichelens.models.framework.options import option
from nichelens.models.framework.task import Task
from nichelens.models.tasks.clusters import Clusters
from nichelens.models.tasks.common.label_task import LabelTask, get_value_mask

# Two groups are confounded if their distributions over replicates or conditions overlap by less than this fraction.
MIN_DISTRIBUTION_OVERLAP = 0.1
MAX_VALUES_IN_NAME = 3
# Stored notes are recognized by this suffix, so it must not change.
REPLICATE_TEST_ADVICE = "Test conditions by replicate, in Compare."


@dataclass(frozen=True, kw_only=True)
class TwoGroupOutput(Output):
    """The output of a `TwoGroupTask`.

    Attributes
    ----------
    group_names
        The names of the group and the reference. It is empty when the result of another kind of task is read.
    """

    group_names: tuple[str, ...] = info_field("names", default=())


@dataclass(frozen=True, kw_only=True)
class TwoGroupTask(LabelTask):
    """A task on a group of cells and a reference, each defined by values of a column or by a selection."""

    implied_parameters: ClassVar[Mapping[str, Any]] = {"cell_type": None}

    group: tuple[str, ...] = option((), help="A value of the label column whose cells form the group.")
    reference: tuple[str, ...] = option((), help="A value whose cells form the reference. By default all others.")
    group_selection: str | None = option(None, help="A selection to use as the group.", refers_to="selection")
    reference_selection: str | None = option(None, help="A selection to use as the reference.", refers_to="selection")
    cell_type: str | None = option(
        None, help="Restrict both groups to this cell type of the dataset, to compare it between bands or niches."
    )

    @property
    def scope_suffix(self) -> str:
        """The text that appends `cell_type` to the names of the groups, or "" if all cell types are compared."""
        return f" within {self.cell_type}" if self.cell_type else ""

    def get_dependencies(self, dataset: Dataset) -> list[tuple[Task, Dataset]]:
        if self.cell_type and not dataset.label_column:
            return [(Clusters(), dataset)]
        return super().get_dependencies(dataset) if self.group or self.reference else []

    def validate_dataset(self, dataset: Dataset) -> None:
        dataset.require_expression()
        super().validate_dataset(dataset)
        if bool(self.group) == bool(self.group_selection) or (self.reference and self.reference_selection):
            raise NichelensError(
                "Choose the group, and any reference, either by values of a column (group, reference) or by a "
                "selection (group_selection, reference_selection)."
            )
        if shared_values := sorted(set(self.group) & set(self.reference)):
            raise NichelensError(f"{format_choices(shared_values)} cannot be in both the group and the reference.")
        if not TwoGroupTask.get_dependencies(self, dataset):
            groups = self.get_compared_groups(dataset)
            for role, name, size in zip(["group", "reference"], groups.names, groups.sizes, strict=True):
                if size < MIN_GROUP_CELLS:
                    raise NichelensError(
                        f"The {role} ({name}{self.scope_suffix}) has {format_count(size, 'cell')} outside the other "
                        f"group, but a test needs {MIN_GROUP_CELLS}. Choose a larger {role}, or widen the selection."
                    )

    def get_compared_groups(self, dataset: Dataset) -> Groups:
        """Return the group as code 0 and the reference as code 1. A cell that belongs to both is in neither."""
        group_mask = self._get_cell_mask(dataset, self.group, self.group_selection)
        if self.reference or self.reference_selection:
            reference_mask = self._get_cell_mask(dataset, self.reference, self.reference_selection)
            reference_name = _join_values(self.reference) or (
                "other selection" if self.group_selection else "selection"
            )
        else:
            # Unlabelled cells are excluded from the reference, because they may be of the group's type.
            is_labelled = dataset.get_labels(self.label).codes >= 0 if self.group else np.True_
            reference_mask = ~group_mask & is_labelled
            reference_name = "other cells" if is_labelled.all() else "other labelled cells"
        is_compared = (group_mask != reference_mask) & dataset.get_selection(self.selection).mask
        if self.cell_type:
            is_compared &= get_value_mask(dataset, None, (self.cell_type,))
        codes = np.where(is_compared, reference_mask, -1).astype(np.int32)
        return Groups(codes, (_join_values(self.group) or "selection", reference_name))

    def list_confounding_warnings(self, dataset: Dataset) -> list[str]:
        """Return a warning if the two groups come from different conditions or replicates, else an empty list."""
        groups = self.get_compared_groups(dataset)
        for role, partition in ("conditions", dataset.conditions), ("replicates", dataset.replicates):
            if partition is not None and len(partition) > 1:
                counts = compute_contingency_table(groups, partition)
                overlap = (counts / groups.sizes[:, None]).min(axis=0).sum()
                if overlap < MIN_DISTRIBUTION_OVERLAP and counts.any(axis=1).all():
                    return [
                        f"These groups come from different {role}, so a test on cells overstates the evidence. "
                        f"{REPLICATE_TEST_ADVICE}"
                    ]
        return []

    def _get_cell_mask(self, dataset: Dataset, values: tuple[str, ...], selection: str | None) -> np.ndarray:
        return dataset.get_selection(selection).mask if selection else get_value_mask(dataset, self.label, values)


def _join_values(values: tuple[str, ...]) -> str:
    n_omitted = len(values) - MAX_VALUES_IN_NAME
    return " + ".join(values[:MAX_VALUES_IN_NAME]) + (f" + {n_omitted} more" if n_omitted > 0 else "")
