"""A CSR matrix on a torch device, with the part of `scipy.sparse.csr_array` that the models use."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from scipy import sparse

from nichelens.models.stats.arrays import get_entry_indices, get_entry_rows

MAX_BLOCK_ELEMENTS = 16_000_000  # of a block of rows that is densified for a product


class DeviceCsr:
    """A matrix without duplicate entries, from its `(data, indices, indptr)`, which are `DeviceArray`s.

    Products densify blocks of rows. On a GPU that is as fast as a sparse product, its sums have a fixed order, and it
    needs no sparse kernels, which MPS lacks.
    """

    __array_ufunc__ = None  # makes NumPy's operators defer to this class

    def __init__(self, arrays: tuple[Any, Any, Any], shape: tuple[int, int]) -> None:
        (self.data, self.indices, self.indptr), self.shape = arrays, shape

    @classmethod
    def from_dense_blocks(cls, blocks: Iterable[Any]) -> DeviceCsr:
        """Stack the non-zero elements of at least one dense block of rows."""
        parts = []
        for block in blocks:
            is_entry, n_columns = block != 0, block.shape[1]
            flat_indices = np.flatnonzero(is_entry)
            parts.append((block.ravel()[flat_indices], (flat_indices % n_columns).astype(np.int32), is_entry.sum(1)))
        data, indices, row_lengths = map(np.concatenate, zip(*parts, strict=True))
        return cls((data, indices, _build_indptr(row_lengths)), (len(row_lengths), n_columns))

    @property
    def nnz(self) -> int:
        return len(self.data)

    @property
    def block_scale(self) -> int:
        return self.data.block_scale

    def __getitem__(self, key: Any) -> DeviceCsr:
        """Select rows with `matrix[indices]`, or columns with `matrix[:, indices_or_mask]`."""
        if isinstance(key, tuple):
            return self.from_dense_blocks(block[key] for _, block in self.iter_dense_blocks())
        rows = np.asarray(key, like=self.data)
        entry_indices, indptr = get_entry_indices(self, rows), _build_indptr(self.indptr[rows + 1] - self.indptr[rows])
        return DeviceCsr((self.data[entry_indices], self.indices[entry_indices], indptr), (len(rows), self.shape[1]))

    def __matmul__(self, other: Any) -> Any:
        """Return a `DeviceCsr` if `other` is a SciPy matrix, and otherwise a dense array."""
        if sparse.issparse(other):
            factor = np.asarray(other.toarray(), like=self.data)
            return self.from_dense_blocks(block @ factor for _, block in self.iter_dense_blocks())
        factor = np.asarray(other, like=self.data)
        return np.concatenate([block @ factor for _, block in self.iter_dense_blocks()])

    def sum(self, axis: int) -> Any:
        if axis == 1:
            return np.add.reduceat(self.data, self.indptr[:-1])
        return sum(block.sum(axis=0) for _, block in self.iter_dense_blocks())

    def toarray(self) -> Any:
        dense = np.zeros(self.shape, self.data.dtype, like=self.data)
        dense[get_entry_rows(self.indptr), self.indices] = self.data
        return dense

    def iter_dense_blocks(self) -> Iterator[tuple[slice, Any]]:
        """Yield the row slice and the dense values of each block. A matrix without rows has one empty block."""
        n_rows, n_columns = self.shape
        block_size = max(MAX_BLOCK_ELEMENTS * self.block_scale // n_columns, 1)
        for start in range(0, max(n_rows, 1), block_size):
            indptr = self.indptr[start : start + block_size + 1]
            entries = slice(indptr[0], indptr[-1])
            block = DeviceCsr((self.data[entries], self.indices[entries], indptr), (len(indptr) - 1, n_columns))
            yield slice(start, start + block_size), block.toarray()


def _build_indptr(row_lengths: Any) -> Any:
    return np.concatenate([np.zeros(1, np.int64, like=row_lengths), row_lengths.cumsum()])
