"""Block-wise construction of CSR matrices, so that a dense matrix is never held in memory as a whole."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import numpy as np
from scipy import sparse

from nichelens.data.core.transposition import select_index_dtype
from nichelens.data.readers.common.limits import check_size_limits
from nichelens.data.store.scratch_arrays import ArrayBuffer, is_file_backed

ValueKind = Literal["counts", "expected counts", "scaled", "fractional", "normalised", "intensities"]

VALUES_PER_BLOCK = 4_000_000  # 16 MB of float32, which bounds the size of temporary arrays
# A stored matrix is classified from this many evenly spaced slices of this many values.
N_SAMPLED_SLICES = 16
VALUES_PER_SLICE = 20_000
# Conventional names of AnnData layers that hold raw counts.
COUNT_LAYERS = tuple(f"layers/{name}" for name in ("counts", "count", "raw_counts", "counts_raw", "raw"))


def stack_blocks(blocks: Iterable[np.ndarray | sparse.csr_array], n_columns: int) -> sparse.csr_array:
    """Stack dense or sparse blocks of rows, each with `n_columns` columns, into one float32 CSR matrix."""
    values, indices, row_length_blocks = ArrayBuffer(np.float32), ArrayBuffer(np.int32), [np.zeros(1, np.int64)]
    for block in blocks:
        if isinstance(block, np.ndarray):
            is_nonzero = block != 0
            flat_indices = np.flatnonzero(is_nonzero)
            row_starts = np.arange(len(block) + 1) * n_columns
            row_lengths = np.diff(np.searchsorted(flat_indices, row_starts))
            block_values, column_indices = (
                block.ravel()[flat_indices],
                flat_indices - np.repeat(row_starts[:-1], row_lengths),
            )
        else:
            block_values, column_indices, row_lengths = block.data, block.indices, np.diff(block.indptr)
        values.append(block_values)
        indices.append(column_indices)
        row_length_blocks.append(row_lengths)
    indptr = np.concatenate(row_length_blocks).cumsum()
    csr_arrays: tuple[np.ndarray, ...] = (
        values.to_array(),
        indices.to_array(),
        indptr.astype(select_index_dtype(indptr[-1])),
    )
    return sparse.csr_array(csr_arrays, (len(indptr) - 1, n_columns))


def iter_row_blocks(matrix: sparse.csr_array) -> Iterator[sparse.csr_array]:
    """Yield copies of consecutive rows of `matrix`, with about `VALUES_PER_BLOCK` non-zero values each."""
    return (matrix[rows] for rows in _iter_row_slices(matrix))


def select_rows(matrix: sparse.csr_array, row_mask: np.ndarray) -> sparse.csr_array:
    """Return `matrix[row_mask]`. The copy of a matrix that is too large for the memory is in temporary files too."""
    if not is_file_backed(matrix.data.nbytes):
        return matrix[row_mask]
    return stack_blocks((matrix[rows][row_mask[rows]] for rows in _iter_row_slices(matrix)), matrix.shape[1])


def select_columns_in_place(matrix: sparse.csr_array, column_mask: np.ndarray) -> sparse.csr_array:
    """Return `matrix[:, column_mask]`, reusing the buffers of `matrix`, which is invalid afterwards."""
    row_length_blocks, end = [np.zeros(1, matrix.indptr.dtype)], 0
    for block in iter_row_blocks(matrix):
        selected_block = block[:, column_mask]
        start, end = end, end + selected_block.nnz
        matrix.data[start:end], matrix.indices[start:end] = selected_block.data, selected_block.indices
        row_length_blocks.append(np.diff(selected_block.indptr))
    indptr = np.concatenate(row_length_blocks).cumsum(dtype=matrix.indptr.dtype)
    shape = matrix.shape[0], int(column_mask.sum())
    return sparse.csr_array((matrix.data[:end], matrix.indices[:end], indptr), shape)


def read_dense_matrix(array: Any, file_name: str, *, genes_in_rows: bool = False) -> sparse.csr_array:
    """Read a two-dimensional HDF5 or Zarr array as a CSR matrix of shape (n_cells, n_genes)."""
    n_rows, n_columns = array.shape
    check_size_limits(file_name, *(array.shape[::-1] if genes_in_rows else array.shape))
    rows_per_block = max(1, VALUES_PER_BLOCK // max(1, n_columns))
    if array.chunks and array.chunks[0] <= 16 * rows_per_block:  # round up, so that no chunk is decompressed twice
        rows_per_block = -(-rows_per_block // array.chunks[0]) * array.chunks[0]
    matrix = stack_blocks(
        (np.asarray(array[row : row + rows_per_block]) for row in range(0, n_rows, rows_per_block)), n_columns
    )
    return matrix.T.tocsr() if genes_in_rows else matrix


def read_compressed_matrix(
    group: Any, shape: tuple[int, int], file_name: str, *, is_csc: bool = False
) -> sparse.csr_array:
    """Read a matrix in CSR or CSC format as a CSR matrix.

    Parameters
    ----------
    group
        An HDF5 group, Zarr group or mapping with the arrays `data`, `indices` and `indptr`.
    shape
        Number of cells and number of genes.
    file_name
        Name of the input, for error messages.
    is_csc
        Whether the stored matrix is compressed by column, that is, by gene.

    Returns
    -------
    A float32 matrix of shape (n_cells, n_genes), without duplicate entries or explicit zeros.
    """
    n_values = group["data"].shape[0]
    check_size_limits(file_name, *shape, n_values, n_copies=is_csc + (not is_file_backed(4 * n_values)))
    index_dtype = select_index_dtype(n_values)
    arrays = (
        _copy_in_blocks(group["data"], np.float32),
        _copy_in_blocks(group["indices"], index_dtype),
        _copy_in_blocks(group["indptr"], index_dtype),
    )
    matrix = (sparse.csc_array if is_csc else sparse.csr_array)(arrays, shape)
    matrix.check_format()  # SciPy's compiled routines do not check that indices are in range
    matrix.sum_duplicates()
    if not matrix.data.all():  # it writes every entry, which would dirty all pages of a temporary file
        matrix.eliminate_zeros()
    return matrix.tocsr()


def select_default_matrix(matrices: dict[str, tuple[Any, int]]) -> str:
    """Select the count matrix with the most genes, or else a matrix without negative values.

    Parameters
    ----------
    matrices
        For each matrix name, its stored values (a dense array or a sparse matrix's `data`) and its number of genes.

    Returns
    -------
    The name of the selected matrix.
    """

    def rank_matrix(name: str) -> tuple[float, ...]:
        array, n_genes = matrices[name]
        entries = _sample_entries(array)
        kind = classify_values(entries) if entries.any() else "scaled"
        is_layer, is_named_counts = name.startswith("layers/"), name.lower() in COUNT_LAYERS
        is_mask = is_layer and not is_named_counts and not (entries > 1).any()
        if kind != "counts" or is_mask:
            return False, kind != "scaled", n_genes
        # If layers partition the molecules, as velocyto's do, prefer the layer with the largest total.
        total = np.nanmean(entries) * math.prod(array.shape) if is_layer else math.inf
        return True, True, n_genes, is_named_counts, total

    return max(matrices, key=rank_matrix) if len(matrices) > 1 else next(iter(matrices))


def _sample_entries(array: Any) -> np.ndarray:
    """Return the values of evenly spaced slices of a one- or two-dimensional array."""
    rows_per_slice = max(1, VALUES_PER_SLICE // max(1, math.prod(array.shape[1:])))
    starts = range(0, array.shape[0], max(rows_per_slice, array.shape[0] // N_SAMPLED_SLICES))
    return np.concatenate([np.zeros(0), *(np.ravel(array[start : start + rows_per_slice]) for start in starts)])


def classify_values(entries: np.ndarray) -> ValueKind:
    """Return "scaled" if any entry is negative, else "fractional" or "counts". NaN is ignored."""
    blocks = [entries[start : start + VALUES_PER_BLOCK] for start in range(0, len(entries), VALUES_PER_BLOCK)]
    if any((block < 0).any() for block in blocks):
        return "scaled"
    return "fractional" if any((np.floor(block) < block).any() for block in blocks) else "counts"


def _iter_row_slices(matrix: sparse.csr_array) -> Iterator[slice]:
    rows_per_block = max(1, VALUES_PER_BLOCK * matrix.shape[0] // max(1, matrix.nnz))
    return (slice(start, start + rows_per_block) for start in range(0, matrix.shape[0], rows_per_block))


def _copy_in_blocks(source: Any, dtype: type) -> np.ndarray:
    length = source.shape[0]
    starts = range(0, length, VALUES_PER_BLOCK)
    if is_file_backed(length * np.dtype(dtype).itemsize):
        buffer = ArrayBuffer(dtype, length)
        for start in starts:
            buffer.append(source[start : start + VALUES_PER_BLOCK])
        return buffer.to_array()
    array: np.ndarray = np.empty(length, dtype)  # unlike a bytearray, it gets huge pages
    for start in starts:
        array[start : start + VALUES_PER_BLOCK] = source[start : start + VALUES_PER_BLOCK]
    return array
