"""Helpers for NumPy code that also receives the GPU arrays of `nn.arrays`. This module does not import torch.

Such code creates arrays with `like=`, copies one to the device of another with `np.asarray(array, like=other)`, and
copies one to the host with `np.asarray(array)`.
"""

from typing import Any

import numpy as np
from scipy import sparse


def is_on_device(array: Any) -> bool:
    """Return whether the dense or sparse `array` is in the memory of an accelerator."""
    return hasattr(array, "block_scale")


def scale_block_size(size: int, like: Any) -> int:
    """Return the block size for the device of the array `like`, given the `size` that suits a CPU thread."""
    return size * like.block_scale if is_on_device(like) else size


def to_host_csr(matrix: Any) -> sparse.csr_array:
    """Return the CSR `matrix` in host memory, without a copy if it is there already."""
    if not is_on_device(matrix):
        return matrix
    return sparse.csr_array(tuple(map(np.asarray, (matrix.data, matrix.indices, matrix.indptr))), matrix.shape)


def replace_entries(matrix: sparse.csr_array, entries: np.ndarray) -> sparse.csr_array:
    """Return a matrix with the device and the sparsity pattern of the CSR `matrix`, and with (nnz,) `entries`."""
    return type(matrix)((entries, matrix.indices, matrix.indptr), matrix.shape)


def get_entry_indices(matrix: sparse.csr_array, rows: np.ndarray) -> np.ndarray:
    """Return the indices into `matrix.data` of the entries of `matrix[rows]`."""
    ends = matrix.indptr[rows + 1].astype(np.intp)
    lengths = ends - matrix.indptr[rows]
    return np.repeat(ends - lengths.cumsum(), lengths) + np.arange(lengths.sum(), like=ends)


def get_entry_rows(indptr: np.ndarray) -> np.ndarray:
    """Return the (nnz,) row index of each entry of a CSR matrix with the row pointers `indptr`."""
    return np.repeat(np.arange(len(indptr) - 1, like=indptr), np.diff(indptr))


def build_one_hot(codes: np.ndarray, n_groups: int) -> sparse.csr_array:
    """Return the (len(codes), n_groups) one-hot matrix, in 32-bit types so that products do not upcast the counts."""
    indptr = np.arange(len(codes) + 1, dtype=np.int32)
    return sparse.csr_array((np.ones(len(codes), np.float32), codes.astype(np.int32), indptr), (len(codes), n_groups))


def sum_rows_by_group(matrix: Any, codes: np.ndarray, n_groups: int) -> np.ndarray:
    """Return the (n_groups, n_columns) sums of the rows of a dense or CSR `matrix`, in host memory."""
    if is_on_device(matrix):
        blocks = matrix.iter_dense_blocks() if hasattr(matrix, "indptr") else [(slice(None), matrix)]
        groups = np.arange(n_groups)[:, None]
        return np.asarray(sum((groups == np.asarray(codes[rows], like=block)) @ block for rows, block in blocks))
    sums = build_one_hot(codes, n_groups).T.tocsr() @ matrix
    return sums.toarray() if sparse.issparse(sums) else sums
