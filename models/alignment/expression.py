"""A lazy view of some cells and genes of an expression matrix."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from scipy import sparse

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.scales import ValueScale, to_linear
from nichelens.data.runtime.parallel import parallel_map
from nichelens.models.stats.arrays import is_on_device, scale_block_size

BLOCK_SIZE = 4096  # cells that are densified at a time
MAX_SAMPLE_CELLS = 10_000  # cells on which summary statistics are fitted
MAX_DENSE_ENTRIES = 50_000_000  # 200 MB of float32
MAX_SPARSE_DENSITY = 0.08  # above this, a dense product is faster than a sparse one
SCALE_CHECK_CELLS = 2000
BASELINE_QUANTILE = 0.02  # the quantile of a gene's z-scores that is taken as zero expression


@dataclass(frozen=True, eq=False)
class ExpressionMatrix:
    """A selection of rows and columns of a matrix, read as dense, non-negative float32 values on a linear scale.

    Attributes
    ----------
    values
        The underlying matrix, with one row per cell and one column per gene. It may be on a GPU.
    cell_indices
        The selected rows of `values`. Shape (n_cells,).
    gene_indices
        The selected columns of `values`, or None for all. -1 marks a missing gene, which reads as zero.
    scale
        The scale on which `values` are stored.
    baseline
        For z-scored values, the value of each selected gene that counts as zero. Shape (n_genes,).
    measured_mask
        The columns of `values` that all selected cells measured, whether selected or not. None means all.
    """

    values: sparse.csr_array | np.ndarray
    cell_indices: np.ndarray
    gene_indices: np.ndarray | None = None
    scale: ValueScale = "counts"
    baseline: np.ndarray | None = None
    measured_mask: np.ndarray | None = None

    @classmethod
    def from_sparse(
        cls,
        values: sparse.csr_array,
        cell_indices: np.ndarray | None = None,
        gene_indices: np.ndarray | None = None,
        *,
        scale: ValueScale = "counts",
    ) -> ExpressionMatrix:
        """Create a view of `values`. Fractional counts, such as resolVI-corrected ones, get the scale "linear"."""
        matrix = cls(values, np.arange(values.shape[0]) if cell_indices is None else cell_indices, gene_indices)
        sample = matrix.sample_rows(np.random.default_rng(0), SCALE_CHECK_CELLS)
        if scale == "counts":
            return matrix if (sample == np.rint(sample)).all() else replace(matrix, scale="linear")
        if scale == "scaled":
            baseline = np.quantile(sample, BASELINE_QUANTILE, axis=0).astype(np.float32)
            return replace(matrix, scale="scaled", baseline=baseline)
        return replace(matrix, scale=scale)

    @classmethod
    def from_dataset(
        cls,
        dataset: Dataset,
        cell_indices: np.ndarray,
        gene_indices: np.ndarray,
        layer_name: Literal["raw", "corrected"] = "raw",
    ) -> ExpressionMatrix:
        """Create a view of some cells and genes of a layer of `dataset`."""
        layer = dataset.sparse_layer(layer_name)
        matrix = cls.from_sparse(layer.by_cell, cell_indices, gene_indices, scale=layer.scale)
        return replace(matrix, measured_mask=dataset.get_measured_genes(cell_indices))

    def __len__(self) -> int:
        return len(self.cell_indices)

    @property
    def n_genes(self) -> int:
        return self.values.shape[1] if self.gene_indices is None else len(self.gene_indices)

    @property
    def block_size(self) -> int:
        """The number of cells that `read_block` should densify at a time."""
        return scale_block_size(BLOCK_SIZE, self.values)

    @property
    def linear_scale(self) -> ValueScale:
        """The scale of the values that `read_rows` returns."""
        return "counts" if self.scale == "counts" else "linear"

    @cached_property
    def _has_all_columns(self) -> bool:
        """Whether the view has the columns of `values` in their own order."""
        return self.gene_indices is None or np.array_equal(self.gene_indices, np.arange(self.values.shape[1]))

    @cached_property
    def _is_sparse(self) -> bool:
        """Whether blocks can be sparse, and their products are then faster."""
        if not isinstance(self.values, sparse.csr_array) or self.baseline is not None:
            return False
        has_missing_genes = self.gene_indices is not None and self.gene_indices.min(initial=0) < 0
        return not has_missing_genes and self.values.nnz < MAX_SPARSE_DENSITY * math.prod(self.values.shape)

    def read_log_rows(self, rows: np.ndarray | slice, factors: np.ndarray) -> np.ndarray | sparse.csr_array:
        """Return log1p of `read_rows` times each row's factor, as a sparse matrix if few of the values are stored."""
        if self._is_sparse:
            block = self.values[self.cell_indices[rows]]
            block = block if self._has_all_columns else block[:, self.gene_indices]
            entries = block.data = to_linear(block.data.astype(np.float32, copy=False), self.scale)
            entries *= np.repeat(factors, np.diff(block.indptr))
        else:
            entries = block = self.read_rows(rows)
            entries *= factors[:, None]
        entries += 1  # NumPy vectorizes log, but not log1p
        np.log(entries, out=entries)
        return block

    def read_rows(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return the linear-scale values (n_rows, n_genes) of `rows`, which index this view, in host memory."""
        return np.asarray(self.read_block(rows))

    def read_block(self, rows: np.ndarray | slice) -> np.ndarray:
        """Return the values of `read_rows` on the device of `values`."""
        block = self.values[self.cell_indices[rows]]
        if is_on_device(block):  # there, columns are selected faster from a dense block
            block = block.toarray()
        block = block if self._has_all_columns else block[:, self.gene_indices]
        dense = (block.toarray() if sparse.issparse(block) else block).astype(np.float32, copy=False)
        if self.gene_indices is not None and self.gene_indices.min(initial=0) < 0:
            dense[:, self.gene_indices < 0] = 0
        if self.baseline is not None:
            return np.maximum(dense - self.baseline, 0)
        return to_linear(dense, self.scale)

    def iter_blocks(self, start: int = 0, stop: int | None = None) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield the row slice and the values of each block of `BLOCK_SIZE` rows that begins in `start:stop`."""
        for block_start in range(0, len(self))[start:stop:BLOCK_SIZE]:
            rows = slice(block_start, block_start + BLOCK_SIZE)
            yield rows, self.read_rows(rows)

    def list_block_rows(self) -> list[slice]:
        """Partition the rows into blocks for `read_block`."""
        return [slice(start, start + self.block_size) for start in range(0, len(self), self.block_size)]

    def to_device(self, array: np.ndarray) -> np.ndarray:
        """Return the dense `array` on the device of `values`."""
        values: Any = self.values
        return np.asarray(array, like=values.data) if is_on_device(values) else array

    def sample_rows(self, rng: np.random.Generator, max_rows: int = MAX_SAMPLE_CELLS) -> np.ndarray:
        """Return the values of at most `max_rows` random rows, in random order."""
        return self.read_rows(rng.permutation(len(self))[:max_rows])

    def compute_library_sizes(self) -> np.ndarray:
        """Return each cell's sum over the selected genes."""
        if self.baseline is not None or isinstance(self.values, np.ndarray):
            return np.concatenate([block.sum(axis=1) for _, block in self.iter_blocks()])
        columns = np.arange(self.values.shape[1]) if self.gene_indices is None else self.gene_indices
        indicator = np.isin(np.arange(self.values.shape[1]), columns).astype(np.float32)

        def sum_block(rows: slice) -> np.ndarray:
            block = self.values[self.cell_indices[rows]]
            block.data = to_linear(block.data.astype(np.float32, copy=False), self.scale)
            return np.asarray(block @ indicator)

        return np.concatenate([np.empty(0, np.float32), *parallel_map(sum_block, self.list_block_rows())])

    def drop_empty_cells(self) -> ExpressionMatrix:
        """Return the cells that express at least one of the selected genes."""
        return self.select_rows(np.flatnonzero(self.compute_library_sizes() > 0))

    def select_rows(self, rows: np.ndarray) -> ExpressionMatrix:
        return replace(self, cell_indices=self.cell_indices[rows])

    def select_genes(self, columns: np.ndarray) -> ExpressionMatrix:
        gene_indices = columns if self.gene_indices is None else self.gene_indices[columns]
        baseline = None if self.baseline is None else self.baseline[columns]
        return replace(self, gene_indices=gene_indices, baseline=baseline)

    def to_memory(self) -> ExpressionMatrix:
        """Return a copy of the selection with fast random access to rows, or this view if a dense copy is too large."""
        values: Any = self.values
        if is_on_device(values):
            values = values.from_dense_blocks(map(self.read_block, self.list_block_rows()))
        elif len(self) * self.n_genes <= MAX_DENSE_ENTRIES:
            values = np.empty((len(self), self.n_genes), np.float32)
            for rows, block in self.iter_blocks():
                values[rows] = block
        else:
            return self
        return ExpressionMatrix(values, np.arange(len(self)), scale=self.linear_scale)
