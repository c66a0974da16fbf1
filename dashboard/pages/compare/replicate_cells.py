"""Descriptions of the cells behind each replicate's value, and of the replicates that have no value."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from nichelens.dashboard.pages.compare.loading import LoadedComparison
from nichelens.data.core.dataset import Dataset
from nichelens.data.core.groups import compute_contingency_table, mask_groups, select_groups
from nichelens.data.runtime.errors import format_choices
from nichelens.data.runtime.formatting import format_count
from nichelens.models.stats.design import Design
from nichelens.models.tasks.common.comparison import DesignTask
from nichelens.models.tasks.compare_expression import CompareExpression
from nichelens.models.tasks.compare_regions import CompareDistances, CompareWithin, MaskedComparisonOutput
from nichelens.models.tasks.compare_spatial import CompareColocalization

MAX_NAMED_UNITS = 4  # in a caption
# By task name, the columns of the test table with the cell types that a row's values are computed from.
TYPE_COLUMNS = {
    CompareExpression.name: ("label",),
    CompareColocalization.name: ("a", "b"),
    CompareDistances.name: ("label",),
}
# By name of a task that compares only some cells, the reason why a unit has none of them.
EMPTY_UNIT_TEXTS = {CompareDistances.name: "no target in its sections", CompareWithin.name: "no cell in the area"}
TYPE_OPTIONS = "cell_type", "anchor"  # the options that limit all rows to the cells of one type


def describe_unit_cells(dataset: Dataset, design: Design, comparison: LoadedComparison, row: pd.Series) -> list[str]:
    """Return, for each unit, the number of cells from which its value in `row` was computed."""
    result = comparison.result
    names = [row[column] for column in TYPE_COLUMNS.get(result.task, ())]
    type_names = list(dict.fromkeys(filter(None, names or map(result.parameters.get, TYPE_OPTIONS))))
    units = design.units
    if result.task in EMPTY_UNIT_TEXTS:
        units = mask_groups(units, MaskedComparisonOutput.from_result(result).cell_mask)
    if not type_names:
        return [format_count(n_cells, "cell") for n_cells in units.sizes.tolist()]
    types = select_groups(dataset.get_labels(comparison.output.label_column), type_names)
    texts = [
        ", ".join(f"{format_count(count, 'cell')} of {name}" for name, count in zip(types.names, counts, strict=True))
        for counts in compute_contingency_table(units, types).tolist()
    ]
    if result.task not in EMPTY_UNIT_TEXTS:
        return texts
    return [text if size else EMPTY_UNIT_TEXTS[result.task] for text, size in zip(texts, units.sizes, strict=True)]


def describe_dropped_units(design: Design, values: np.ndarray, cell_texts: Sequence[str]) -> str | None:
    """Name the units that have no value, such as those with too few cells, or return None if there are none."""
    dropped_indices = np.flatnonzero(~np.isfinite(values)).tolist()
    texts = [f"{design.units.names[index]} ({cell_texts[index]})" for index in dropped_indices]
    omitted_count = len(texts) - MAX_NAMED_UNITS
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return f"left out, for lack of data: {', '.join(texts[:MAX_NAMED_UNITS])}{suffix}" if texts else None


def describe_unselected_replicates(dataset: Dataset, task: DesignTask) -> str | None:
    """Name the replicates of the compared conditions that have no selected cell, or return None if there are none."""
    if not task.selection:
        return None
    design, replicate_column = task.get_design(dataset), task.get_replicate_column(dataset)
    replicates = dataset.get_labels(replicate_column) if replicate_column else dataset.sections
    conditions = select_groups(dataset.get_labels(task.get_condition_column(dataset)), list(design.condition_names))
    is_compared = compute_contingency_table(replicates, conditions).any(axis=1)
    names = [name for name in np.array(replicates.names)[is_compared].tolist() if name not in design.replicate_names]
    return f"Left out, as none of their cells is selected: {format_choices(names)}." if names else None
