"""The loop of `row_sums.sum_linear_rows` for large matrices, compiled with numba. It copies no row."""

import numba
import numpy as np

from nichelens.models.stats.prefetching import prefetch_next_rows


@numba.njit(cache=True, nogil=True)
def add_weighted_rows(
    sums: np.ndarray,
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    cell_indices: np.ndarray,
    codes: np.ndarray,
    weights: np.ndarray,
    is_squared: bool,
) -> None:
    """Add row `cell_indices[i]` of a CSR matrix, or its square, times `weights[i]` to `sums[codes[i]]`."""
    for index in range(len(cell_indices)):
        prefetch_next_rows(indptr, indices, data, cell_indices, index)
        row_sums, weight, cell_index = sums[codes[index]], weights[index], cell_indices[index]
        # Unsigned indices spare numba's test for negative ones.
        for entry in range(np.uintp(indptr[cell_index]), np.uintp(indptr[cell_index + 1])):
            value = np.float64(data[entry])
            row_sums[np.uintp(indices[entry])] += weight * (value * value if is_squared else value)
