"""The values that metadata columns have in each unit of a design, for tools outside Nichelens."""

import numpy as np
import pandas as pd

from nichelens.data.core.groups import Groups, compute_contingency_table


def find_unit_values(values: pd.Series, units: Groups) -> pd.Series | None:
    """Return each unit's value of a per-cell column, or None if it varies within a unit or is missing in all.

    As in the tests between conditions, cells without a value are ignored.
    """
    codes = pd.factorize(values)[0]
    cell_indices = np.flatnonzero((units.codes >= 0) & (codes >= 0))
    unit_codes, representatives = units.codes[cell_indices], np.full(len(units), -1)
    representatives[unit_codes] = cell_indices
    if not len(cell_indices) or (codes[representatives][unit_codes] != codes[cell_indices]).any():
        return None
    unit_values = values.iloc[representatives].reset_index(drop=True)
    if (representatives < 0).any():
        unit_values = unit_values.convert_dtypes().mask(representatives < 0)
    return unit_values.cat.remove_unused_categories() if unit_values.dtype == "category" else unit_values


def average_unit_values(name: str, values: Groups | np.ndarray, units: Groups) -> dict[str, pd.Series]:
    """Return the columns by which tests adjust for a covariate that varies within units: its mean, or its fractions."""
    if isinstance(values, Groups):
        counts = compute_contingency_table(units, values)
        fractions = counts / counts.sum(axis=1, keepdims=True)
        return {
            f"{name}_fraction_{level}": pd.Series(column)
            for level, column in zip(values.names, fractions.T, strict=True)
        }
    is_valid = (units.codes >= 0) & np.isfinite(values)
    return {f"{name}_mean": pd.Series(values[is_valid]).groupby(units.codes[is_valid]).mean()}
