"""Contrasts of vectors with the weighted mean of the other vectors of their group."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nichelens.data.core.groups import build_groups_from_codes


@dataclass(frozen=True, eq=False)
class LeaveOneOut:
    """The contrast of each row with the weighted mean of the other rows of its group, in each column.

    Attributes
    ----------
    weights
        The weight of each value, with shape (n_rows, n_columns).
    group_codes
        The group of each row.
    """

    weights: np.ndarray
    group_codes: np.ndarray

    @cached_property
    def other_shares(self) -> np.ndarray:
        """The fraction of its group's weight that the other rows have. Near 0, there is nothing to compare with."""
        return np.maximum(1 - self.weights / self._total_weights, 1e-9)

    @cached_property
    def _total_weights(self) -> np.ndarray:
        return sum_by_code(self.weights, self.group_codes)[self.group_codes]

    def compute_differences(self, values: np.ndarray) -> np.ndarray:
        """Return the contrasts of `values`, which has the shape (n_rows, n_columns, n_pcs)."""
        shares = self.weights / self._total_weights
        group_means = sum_by_code(values * shares[:, :, None], self.group_codes)
        return (values - group_means[self.group_codes]) / self.other_shares[:, :, None]

    def compute_variances(self, variances: np.ndarray | float) -> np.ndarray:
        """Return the variances of the contrasts of independent values with these `variances`."""
        terms = (self.weights / self._total_weights) ** 2 * variances
        other_terms = np.maximum(sum_by_code(terms, self.group_codes)[self.group_codes] - terms, 0)
        return np.where(self.other_shares > 1e-6, variances + other_terms / self.other_shares**2, 1e9 * variances)


def sum_by_code(values: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Sum `values` along the first axis within each of the `codes`."""
    indicators = build_groups_from_codes(codes).to_indicator_matrix()
    return (indicators @ values.reshape(len(values), -1)).reshape(indicators.shape[0], *values.shape[1:])


def sum_squares(values: np.ndarray) -> np.ndarray:
    return np.einsum("...d,...d->...", values, values)
