"""Operations on matrices with one row per cell, in blocks of rows that fit the CPU cache."""

from collections.abc import Callable, Iterator
from functools import reduce

import numpy as np

from nichelens.data.runtime.parallel import parallel_map

MAX_BLOCK_ENTRIES = 100_000
MAX_BLOCK_ROWS = 4096  # bounds the rounding error of a float32 sum
THREAD_BLOCK_ROWS = 8192  # long enough to amortize the hand-over between threads
N_PARTIAL_SUMS = 16  # fixed, so that the rounding errors do not depend on the number of threads


def iter_row_blocks(n_rows: int, n_columns: int) -> Iterator[slice]:
    block_size = min(MAX_BLOCK_ENTRIES // max(n_columns, 1) + 1, MAX_BLOCK_ROWS)
    return (slice(start, start + block_size) for start in range(0, n_rows, block_size))


def dot_columns(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the float64 dot product of each column of `left` with the same column of `right`."""
    sums = np.zeros(left.shape[1])
    for rows in iter_row_blocks(*left.shape):
        sums += np.einsum("ij,ij->j", left[rows], right[rows])
    return sums


def dot_column_pairs(
    left: np.ndarray, left_columns: np.ndarray, right: np.ndarray, right_columns: np.ndarray
) -> np.ndarray:
    """Return `left[:, left_columns[i]] @ right[:, right_columns[i]]` for each i, as float64."""
    sums = np.zeros(len(left_columns))
    for rows in iter_row_blocks(len(left), len(left_columns)):
        sums += np.vecdot(left[rows].T[left_columns], right[rows].T[right_columns])
    return sums


def compute_by_rows(function: Callable[[slice], np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """Return the float32 array of `shape` whose blocks of rows are the results of `function`, computed in threads."""
    output = np.empty(shape, np.float32)
    parallel_map(lambda rows: np.copyto(output[rows], function(rows)), _list_thread_blocks(shape[0]))
    return output


def sum_row_blocks(function: Callable[[slice], np.ndarray], n_rows: int) -> np.ndarray:
    """Return the float64 sum of the results of `function` over blocks of rows, computed in threads."""
    blocks = _list_thread_blocks(n_rows)

    def sum_part(index: int) -> np.ndarray:
        return reduce(np.add, (np.asarray(function(rows), np.float64) for rows in blocks[index::N_PARTIAL_SUMS]))

    return reduce(np.add, parallel_map(sum_part, range(min(len(blocks), N_PARTIAL_SUMS))))


def _list_thread_blocks(n_rows: int) -> list[slice]:
    return [slice(start, start + THREAD_BLOCK_ROWS) for start in range(0, max(n_rows, 1), THREAD_BLOCK_ROWS)]
