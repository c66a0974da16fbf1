"""The stored outputs that all comparisons between conditions have in common."""

from dataclasses import dataclass
from typing import TypedDict

import numpy as np
import pandas as pd

from nichelens.data.core.outputs import Output, info_field, table_field
from nichelens.data.core.results import Result
from nichelens.models.analysis.comparison.result import Comparison
from nichelens.models.stats.design import Design, Hypothesis

VALUE_TABLE_KEY = "values"


@dataclass(frozen=True, kw_only=True)
class DesignOutput(Output):
    """The description of the design under which a result was computed.

    The stored keys, such as "question" for `hypothesis`, differ from the attribute names.

    Attributes
    ----------
    condition_names
        The compared conditions. The first is the reference.
    hypothesis
        What the p-values test.
    is_tested
        Whether the design allows p-values.
    pair_codes
        The pair of each unit, or None if the design is unpaired.
    label_column, condition_column
        The dataset's columns of cell types and of conditions that were used.
    """

    condition_names: list[str] = info_field("groups")
    hypothesis: Hypothesis = info_field("question")
    is_tested: bool = info_field("tested")
    pair_codes: list[int] | None = info_field("pair")
    label_column: str | None = info_field("label")
    condition_column: str | None = info_field("condition")


@dataclass(frozen=True, kw_only=True)
class ComparisonOutput(DesignOutput):
    """The tests of a comparison between conditions.

    Attributes
    ----------
    test_table
        One row per feature, as in `Comparison.table`, with the additional column `scale`.
    unit_table
        One row per unit, as in `Design.unit_table`.
    value_table
        One row per feature and unit, with the columns that name both and the column `value`. Units vary fastest.
    """

    test_table: pd.DataFrame = table_field("tests", is_main=True)
    unit_table: pd.DataFrame = table_field("replicates")
    value_table: pd.DataFrame = table_field(VALUE_TABLE_KEY)


class DesignFields(TypedDict):
    """The constructor arguments of `DesignOutput`."""

    condition_names: list[str]
    hypothesis: Hypothesis
    is_tested: bool
    pair_codes: list[int] | None
    label_column: str | None
    condition_column: str | None


class ComparisonFields(DesignFields):
    """The constructor arguments of `ComparisonOutput`."""

    test_table: pd.DataFrame
    unit_table: pd.DataFrame
    value_table: pd.DataFrame
    notes: list[str]


def build_value_table(comparison: Comparison, design: Design) -> pd.DataFrame:
    """Convert `comparison.values` to the long format of `ComparisonOutput.value_table`."""
    n_features, n_units = comparison.values.shape
    features = comparison.table.iloc[:, : comparison.table.columns.get_loc("effect")].astype("category")
    units = design.unit_table[["replicate", "condition"]].astype("category")
    columns = {
        **{name: column.array.repeat(n_units) for name, column in features.items()},
        **{
            name: pd.Categorical.from_codes(np.tile(column.cat.codes, n_features), dtype=column.dtype)
            for name, column in units.items()
        },
    }
    return pd.DataFrame({**columns, "value": comparison.values.ravel()}, copy=False)


def read_tests(result: Result) -> pd.DataFrame:
    """Read the test table of any comparison, with `log2_fold_change` in column names replaced by `effect`."""
    test_table = ComparisonOutput.from_result(result).test_table
    return test_table.rename(columns=lambda name: name.replace("log2_fold_change", "effect"))


def read_replicate_values(result: Result) -> np.ndarray:
    """Read the values of any comparison, with shape (n_features, n_units), without loading the name columns."""
    n_units = len(ComparisonOutput.from_result(result).unit_table)
    return result.table(VALUE_TABLE_KEY, ["value"])["value"].to_numpy().reshape(-1, n_units)


def rename_effect_columns(test_table: pd.DataFrame) -> pd.DataFrame:
    """Replace `effect` in column names by `log2_fold_change`, as in the stored table of pseudobulk DE."""
    return test_table.rename(columns=lambda name: name.replace("effect", "log2_fold_change"))
