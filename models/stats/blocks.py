"""Split arrays into blocks of rows, and build sparse matrices with equally long rows."""

import math

import numpy as np
from scipy import sparse


def split_into_blocks(array: np.ndarray, max_rows: int) -> list[np.ndarray]:
    """Split `array` along its first axis into nearly equal blocks of at most `max_rows` rows."""
    return np.array_split(array, math.ceil(len(array) / max_rows))


def build_sparse_weights(columns: np.ndarray, weights: np.ndarray, n_columns: int) -> sparse.csr_array:
    """Return the (n_rows, n_columns) matrix whose row i has `weights[i]` in `columns[i]`, both (n_rows, k)."""
    n_rows, row_length = columns.shape
    indptr = np.arange(n_rows + 1) * row_length
    return sparse.csr_array((weights.ravel(), columns.ravel(), indptr), (n_rows, n_columns))
