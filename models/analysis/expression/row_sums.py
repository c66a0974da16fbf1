"""Sums of the rows of a memory-mapped expression matrix, read in blocks so that no copy of it is held."""

from collections.abc import Iterator

import numpy as np
from scipy import sparse

from nichelens.data.core.scales import LOG_BASES, ValueScale, to_linear
from nichelens.models.analysis.expression.normalization import iter_row_slices

MIN_COMPILED_ENTRIES = 20_000_000  # the stored values from which the compiled loop amortizes loading numba


def iter_row_blocks(matrix: sparse.csr_array, cell_indices: np.ndarray) -> Iterator[tuple[slice, sparse.csr_array]]:
    """Yield consecutive slices of `cell_indices`, each with a copy of its rows of `matrix`."""
    if len(cell_indices):
        for rows in iter_row_slices(matrix.indptr[cell_indices + 1] - matrix.indptr[cell_indices]):
            yield rows, matrix[cell_indices[rows]]


def add_entries_by_code(sums: np.ndarray, block: sparse.csr_array, entries: np.ndarray, codes: np.ndarray) -> None:
    """Add `entries`, which are aligned with `block.data`, to `sums` (n_codes, n_genes).

    `codes` holds the row of `sums` for each row of `block`, and must be ascending.
    """
    # The rows of one code form one row with duplicate columns, which `toarray` adds up.
    indptr = block.indptr[np.searchsorted(codes, np.arange(codes[0], codes[-1] + 2))]
    arrays = entries.astype(np.float64, copy=False), block.indices, indptr
    sums[codes[0] : codes[-1] + 1] += sparse.csr_array(arrays, (len(indptr) - 1, block.shape[1])).toarray()


def sum_linear_rows(
    matrix: sparse.csr_array,
    scale: ValueScale,
    cell_indices: np.ndarray,
    codes: np.ndarray,
    n_codes: int,
    weights: np.ndarray | None = None,
    *,
    is_squared: bool = False,
) -> np.ndarray:
    """Sum the expression of some cells by code, on a linear scale.

    Parameters
    ----------
    matrix, scale
        The expression values, of shape (n_cells, n_genes), and their scale.
    cell_indices
        The cells to sum. An ascending order is the fastest.
    codes
        The code of each of these cells, below `n_codes`.
    n_codes
        The number of sums.
    weights
        A factor for each of these cells. The default is 1.
    is_squared
        Whether to sum the squares of the values.

    Returns
    -------
    The sums, of shape (n_codes, n_genes).
    """
    sums = np.zeros((n_codes, matrix.shape[1]))
    if matrix.nnz >= MIN_COMPILED_ENTRIES and scale not in LOG_BASES:
        from nichelens.models.analysis.expression.row_sum_kernel import add_weighted_rows

        weights = np.ones(len(codes)) if weights is None else weights.astype(np.float64)
        arrays = matrix.indptr, matrix.indices, matrix.data, cell_indices.astype(np.intp), codes.astype(np.intp)
        add_weighted_rows(sums, *arrays, weights, is_squared)
        return sums
    order = np.argsort(codes, kind="stable")
    codes, weights = codes[order], None if weights is None else weights[order]
    for rows, block in iter_row_blocks(matrix, cell_indices[order]):
        entries = to_linear(block.data, scale).astype(np.float64)
        if is_squared:
            entries *= entries
        if weights is not None:
            entries *= np.repeat(weights[rows], np.diff(block.indptr))
        add_entries_by_code(sums, block, entries, codes[rows])
    return sums
