"""False discovery rate control. In all arrays, NaN marks a feature that was not tested."""

from collections.abc import Mapping

import numpy as np


def compute_q_values(p_values: np.ndarray) -> np.ndarray:
    """Adjust p-values by the Benjamini-Hochberg procedure.

    Parameters
    ----------
    p_values
        One p-value per feature. NaN entries do not count as tests.

    Returns
    -------
    The q-values as float64, with NaN where `p_values` is NaN.
    """
    # Rounding can put a p-value just outside [0, 1].
    return compute_weighted_q_values(np.asarray(p_values, np.float64).clip(0, 1), np.ones(len(p_values)))


def compute_weighted_q_values(p_values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Adjust p-values by the weighted Benjamini-Hochberg procedure.

    Parameters
    ----------
    p_values
        One p-value per feature. NaN entries do not count as tests.
    weights
        One positive weight per feature. A test of weight 2 counts as two tests of weight 1.

    Returns
    -------
    The q-values, with NaN where `p_values` is NaN.
    """
    order = np.argsort(p_values)[: np.isfinite(p_values).sum()]
    scaled_p_values = p_values[order] * weights[order].sum() / weights[order].cumsum()
    q_values = np.full(len(p_values), np.nan)
    q_values[order] = np.minimum.accumulate(scaled_p_values[::-1])[::-1]
    return q_values


def adjust_across_families(q_values_by_family: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Adjust q-values for the number of families of tests.

    Families are selected by the Benjamini-Hochberg procedure on their smallest q-value. If r of m families are selected
    at the level alpha, their tests are significant at alpha * r / m.

    Parameters
    ----------
    q_values_by_family
        The q-values of each family, computed within that family.

    Returns
    -------
    The adjusted q-values, with the same keys and shapes.
    """
    family_minima = np.sort(
        [np.nanmin(q_values) for q_values in q_values_by_family.values() if np.isfinite(q_values).any()]
    )
    factors = len(family_minima) / np.arange(1, len(family_minima) + 1)

    def adjust_family(q_values: np.ndarray) -> np.ndarray:
        adjusted_q_values = (np.maximum(q_values[:, None], family_minima) * factors).min(axis=1, initial=1)
        return np.where(np.isnan(q_values), np.nan, adjusted_q_values)

    return {family: adjust_family(q_values) for family, q_values in q_values_by_family.items()}
