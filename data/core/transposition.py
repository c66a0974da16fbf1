"""Out-of-core conversion of a matrix from CSR (by cell) to CSC (by gene) order.

Each block of cells is transposed in memory, and each gene's entries are written at their offset in the file. The memory
therefore depends on the block size only.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from nichelens.data.core.outputs import DeferredArray
from nichelens.data.runtime.parallel import parallel_map, prefetch_map
from nichelens.data.store.array_files import create_array_file

MIN_VALUES_PER_BLOCK = 2_000_000
MAX_VALUES_PER_BLOCK = 16_000_000
VALUES_PER_WRITE = 1024  # the mean number of entries per gene and block that amortizes a system call


def split_by_entries(indptr: np.ndarray, values_per_block: int) -> Iterator[tuple[int, int]]:
    """Yield the start and stop of consecutive row ranges that cover `indptr`, with about `values_per_block` entries."""
    starts = np.searchsorted(indptr, np.arange(values_per_block, indptr[-1], values_per_block, dtype=indptr.dtype))
    return pairwise(sorted({0, *starts.tolist(), len(indptr) - 1}))


def write_by_gene(
    by_cell: sparse.csr_array, values: np.ndarray, values_path: Path, indices_path: Path | None = None
) -> np.ndarray:
    """Write the arrays of the CSC form of a matrix as `.npy` files, and return its index pointer.

    Parameters
    ----------
    by_cell
        The sparsity pattern, of shape (n_cells, n_genes).
    values
        The entries, aligned with `by_cell.data`.
    values_path, indices_path
        The files for the reordered `values` and, unless None, for their cell indices.
    """
    n_genes, shape = by_cell.shape[1], (by_cell.nnz,)
    index_dtype = select_index_dtype(by_cell.nnz)
    indptr: np.ndarray = np.cumulative_sum(_count_entries_per_gene(by_cell), dtype=index_dtype, include_initial=True)
    offsets = indptr[:-1].astype(np.int64)

    def transpose_block(start: int, stop: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        entries = slice(by_cell.indptr[start], by_cell.indptr[stop])
        arrays = values[entries], by_cell.indices[entries], by_cell.indptr[start : stop + 1] - entries.start
        block = sparse.csr_array(arrays, (stop - start, n_genes)).tocsc()
        block.indices += start
        return block.data, block.indices, block.indptr

    values_per_block = min(max(VALUES_PER_WRITE * n_genes, MIN_VALUES_PER_BLOCK), MAX_VALUES_PER_BLOCK)
    blocks = prefetch_map(transpose_block, split_by_entries(by_cell.indptr, values_per_block))
    with ExitStack() as stack:
        values_file = stack.enter_context(create_array_file(values_path, values.dtype, shape))
        indices_file = indices_path and stack.enter_context(create_array_file(indices_path, index_dtype, shape))
        for block_values, cell_indices, block_indptr in blocks:
            for offset, (start, stop) in zip(offsets.tolist(), pairwise(block_indptr.tolist()), strict=True):
                if stop > start:
                    values_file.write_at(offset, block_values[start:stop])
                    if indices_file:
                        indices_file.write_at(offset, cell_indices[start:stop])
            offsets += np.diff(block_indptr)
    return indptr


def defer_by_gene_values(by_cell: sparse.csr_array, values: np.ndarray) -> Any:
    """Return the value for an `array_field` that stores `values`, aligned with `by_cell.data`, in CSC order."""
    return DeferredArray(partial(write_by_gene, by_cell, values))


def select_index_dtype(n_values: int) -> type:
    """Return the dtype of the indices and the index pointer of a sparse matrix with `n_values` entries."""
    return np.int32 if n_values < 2**31 else np.int64


def _count_entries_per_gene(by_cell: sparse.csr_array) -> np.ndarray:
    def count_block(start: int) -> np.ndarray:
        return np.bincount(by_cell.indices[start : start + MIN_VALUES_PER_BLOCK], minlength=by_cell.shape[1])

    block_counts = parallel_map(count_block, range(0, by_cell.nnz, MIN_VALUES_PER_BLOCK))
    return sum(block_counts, np.zeros(by_cell.shape[1], np.int64))
