"""Loading of a stored comparison for display, and selection of one of its rows."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pandas as pd

from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.pages.compare.kinds import ComparisonKind, get_comparison_kind
from nichelens.data.core.dataset import Dataset
from nichelens.data.core.group_colours import get_column_colours
from nichelens.data.core.palette import assign_colours
from nichelens.data.core.results import Result
from nichelens.data.runtime.errors import NichelensError
from nichelens.models.analysis.comparison.result import FDR_THRESHOLD
from nichelens.models.analysis.spill_over.columns import is_spill_over
from nichelens.models.tasks.common.comparison_outputs import (
    ComparisonOutput,
    DesignOutput,
    read_replicate_values,
    read_tests,
)
from nichelens.models.tasks.common.spatial_task import PREDICTED_LAYOUT_NOTE
from nichelens.models.tasks.compare_expression import CompareExpression, ExpressionComparisonOutput


@dataclass(frozen=True)
class LoadedComparison:
    """A comparison whose tables are in memory.

    Attributes
    ----------
    result, output
        The stored result and its typed view.
    tests
        The test table, with the additional column `name` that identifies a row in the URL. A row's index label is its
        row in `values`.
    values
        Features x units.
    units
        One row per unit, with its replicate, condition and cell count.
    """

    result: Result
    output: ComparisonOutput
    tests: pd.DataFrame
    values: np.ndarray
    units: pd.DataFrame

    @property
    def kind(self) -> ComparisonKind:
        """The display properties. An overview has none, because its rows are of several kinds."""
        return _get_result_kind(self.result)

    @property
    def layout_suffix(self) -> str:
        """The text that marks a title if the positions are predicted."""
        return " (predicted positions)" if PREDICTED_LAYOUT_NOTE in self.result.notes else ""

    @property
    def contrast_description(self) -> str:
        """The direction of the effects, for titles and captions."""
        names = self.output.condition_names
        if self.output.hypothesis == "trend":
            return f"from {names[0]} to {names[-1]}{self.layout_suffix}"
        return f"{names[1] if len(names) == 2 else 'largest change'} vs {names[0]}{self.layout_suffix}"

    def select_row(self, name: str | None, candidates: pd.DataFrame | None = None) -> pd.Series:
        """Return the row `name`, else the top significant row without a caveat, else the top row.

        `candidates` restricts the choice to some rows of `tests`. Rows without an effect are never selected.
        """
        tests = self.tests if candidates is None else candidates
        if (tests := tests[tests["effect"].notna()]).empty:
            raise NichelensError("Nothing has enough cells in every condition to be compared. Choose more cells.")
        if (is_match := tests["name"] == name).any():
            return tests[is_match].iloc[0]
        has_caveat = is_spill_over(tests) | tests.filter(["partners_apart"]).any(axis=1)
        is_significant = tests["q_value"] < FDR_THRESHOLD if self.output.is_tested else True
        return tests.iloc[(is_significant & ~has_caveat).argmax()]


@lru_cache(maxsize=8)
def load_comparison(result: Result) -> LoadedComparison:
    """Read the tables of a comparison. Recent ones are cached, because every click on a row needs them."""
    output, tests = ComparisonOutput.from_result(result), read_tests(result)
    row_names = tests["finding"] if "finding" in tests else _get_result_kind(result).get_row_names(tests)
    return LoadedComparison(
        result, output, tests.assign(name=row_names), read_replicate_values(result), output.unit_table
    )


def get_selected_row(
    context: RequestContext, comparison: LoadedComparison, candidates: pd.DataFrame | None = None
) -> pd.Series:
    """Return the row that the query parameter `pick` names, allowing for renamed cell types, or a default row."""
    name = context.controls.resolve_name(context.url_state.get_text("pick"), comparison.tests["name"].tolist())
    return comparison.select_row(name, candidates)


def get_condition_colours(dataset: Dataset, output: DesignOutput) -> dict[str, str]:
    if output.condition_column:
        return get_column_colours(dataset, output.condition_column)
    return assign_colours(output.condition_names)


def _get_result_kind(result: Result) -> ComparisonKind:
    is_scaled = result.task == CompareExpression.name and ExpressionComparisonOutput.from_result(result).is_scaled
    return get_comparison_kind(result.task.removeprefix("compare-"), is_scaled=is_scaled)
