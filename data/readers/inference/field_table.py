"""The statistics of a count table's fields, and the subset of them that can still be expression."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from nichelens.data.readers.common.matrices import VALUES_PER_BLOCK, iter_row_blocks

EDGE_FIELD_COUNT = 100  # only this many fields at each end of the table are tested individually

DENSE_FRACTION = 0.9  # a dense field has at least this fraction of non-zero values


class _FieldStatistics(NamedTuple):
    """Per-field sums and counts of values."""

    total: np.ndarray
    n_nonzero: np.ndarray
    n_fractional: np.ndarray
    n_negative: np.ndarray


class FieldTable:
    """The fields of a table, for the rules of `FieldClassifier`.

    Parameters
    ----------
    values
        The table, of shape (n_fields, n_observations).
    names
        The field names. They may be empty if the fields are cells.
    is_candidate
        For each field, whether it can still be expression. The rules remove fields from a copy of this mask.
    """

    def __init__(self, values: sparse.csr_array, names: Sequence[str], is_candidate: np.ndarray) -> None:
        self.values, self.names, self.is_candidate = values, names, is_candidate.copy()
        self.observation_count = values.shape[1]

    def get_field(self, index: int) -> np.ndarray:
        """Return field `index` as a dense array, with non-finite values set to 0."""
        start, end = self.values.indptr[index : index + 2]
        field = np.zeros(self.observation_count)
        field[self.values.indices[start:end]] = np.nan_to_num(self.values.data[start:end], posinf=0, neginf=0)
        return field

    @cached_property
    def _statistics(self) -> _FieldStatistics:
        indptr = self.values.indptr
        sums = np.zeros((4, self.values.shape[0]))
        nonempty_rows = np.flatnonzero(np.diff(indptr))
        n_blocks = min(len(nonempty_rows), self.values.nnz // VALUES_PER_BLOCK + 1)
        for row_indices in np.array_split(nonempty_rows, n_blocks) if n_blocks else ():
            block_values, row_starts = (
                self.values.data[indptr[row_indices[0]] : indptr[row_indices[-1] + 1]],
                indptr[row_indices] - indptr[row_indices[0]],
            )
            block_values = (
                block_values if np.isfinite(block_values).all() else np.nan_to_num(block_values, posinf=0, neginf=0)
            )
            for statistic, terms in zip(
                sums,
                (block_values, block_values == 0, np.floor(block_values) < block_values, block_values < 0),
                strict=True,
            ):
                if terms.any():  # skips the last three for count data
                    statistic[row_indices] = np.add.reduceat(terms, row_starts, dtype=np.float64)
        total, n_stored_zeros, n_fractional, n_negative = sums
        return _FieldStatistics(total, np.diff(indptr) - n_stored_zeros, n_fractional, n_negative)

    @property
    def means(self) -> np.ndarray:
        return self._statistics.total / self.observation_count

    @cached_property
    def is_dense(self) -> np.ndarray:
        return self._statistics.n_nonzero >= DENSE_FRACTION * self.observation_count

    @cached_property
    def is_integer(self) -> np.ndarray:
        return (self._statistics.n_fractional == 0) & (self._statistics.n_nonzero > 0)

    @cached_property
    def is_fractional(self) -> np.ndarray:
        return self._statistics.n_fractional > self._statistics.n_nonzero / 2

    def _is_majority(self, mask: np.ndarray) -> bool:
        """Return whether `mask` holds for most of the candidates that have a non-zero value."""
        has_values = self.is_candidate & (self._statistics.n_nonzero > 0)
        return bool(2 * (mask & has_values).sum() > has_values.sum())

    def _get_edge_fields(self) -> np.ndarray:
        candidate_indices = np.flatnonzero(self.is_candidate)
        return np.union1d(candidate_indices[:EDGE_FIELD_COUNT], candidate_indices[-EDGE_FIELD_COUNT:])

    def _get_outer_runs(self, indices: Sequence[int] | np.ndarray) -> list[int]:
        """Return those of `indices` that no other candidate separates from an end of the table."""
        is_inner = self.is_candidate.copy()
        is_inner[np.asarray(indices, int)] = False
        inner_fields = np.flatnonzero(is_inner)
        return [index for index in indices if len(inner_fields) and not inner_fields[0] < index < inner_fields[-1]]

    def _get_dense_edge_fields(self) -> list[int]:
        return [index for index in self._get_edge_fields() if self.is_dense[index]]

    def _sum_candidates(self) -> tuple[np.ndarray, np.ndarray]:
        """Return, for each observation, the sum of the candidates' values and the number of non-zero ones."""
        totals, nonzero_counts = np.zeros((2, self.observation_count))
        start = 0
        for block in iter_row_blocks(self.values):
            is_counted = np.repeat(self.is_candidate[start : start + block.shape[0]], np.diff(block.indptr))
            observation_indices = block.indices[is_counted]
            totals += np.bincount(
                observation_indices, np.nan_to_num(block.data[is_counted], posinf=0, neginf=0), len(totals)
            )
            nonzero_counts += np.bincount(observation_indices, minlength=len(totals))
            start += block.shape[0]
        return totals, nonzero_counts
