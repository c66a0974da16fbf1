"""The arrays of the cells that pass a filter.

The expression matrices are derived once and memory-mapped, so a filtered dataset is as fast as an imported one. Their
directory is a cache: it is written again if it is missing or corrupt. In a read-only library they are then held in
memory.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
from filelock import FileLock
from scipy import sparse

from nichelens.data.core.arrays import DatasetArrays, open_arrays
from nichelens.data.core.cell_masks import PassMask
from nichelens.data.core.gene_lookup import GeneLookup
from nichelens.data.core.layers import GenePanels
from nichelens.data.core.transposition import split_by_entries
from nichelens.data.runtime.hashing import is_digest
from nichelens.data.runtime.parallel import prefetch_map
from nichelens.data.store.array_files import write_blocks
from nichelens.data.store.atomic_io import find_corrupt_file, remove_directory, stage_directory
from nichelens.data.store.filesystem import list_directory, make_directory, path_exists
from nichelens.data.store.paths import DatasetPaths
from nichelens.data.store.permissions import apply_library_mode, find_read_only_library

MAX_CACHED_SUBSETS = 3  # per dataset; each is nearly as large as the dataset's own matrices
VALUES_PER_BLOCK = 1_000_000


class FilteredArrays(DatasetArrays):
    """The interface of `DatasetArrays` for the cells of the dataset in `dataset_directory` that pass `mask`."""

    def __init__(self, dataset_directory: Path, mask: PassMask) -> None:
        super().__init__(DatasetPaths(dataset_directory).subsets / mask.fingerprint)
        self._imported, self._mask = open_arrays(dataset_directory), mask
        self._unstored_arrays: dict[str, np.ndarray] = {}

    @cached_property
    def genes(self) -> pd.DataFrame:
        return self._imported.genes

    @cached_property
    def gene_lookup(self) -> GeneLookup:
        return self._imported.gene_lookup

    @cached_property
    def cell_ids(self) -> pd.Index:
        return self._imported.cell_ids[self._mask.indices]

    @cached_property
    def positions(self) -> np.ndarray:
        positions = self._imported.positions.take(self._mask.indices, axis=0)
        positions.flags.writeable = False
        return positions

    @cached_property
    def gene_panels(self) -> GenePanels:
        """The panels of the passing cells only, so that an excluded section's panel restricts no analysis."""
        panels = self._imported.gene_panels
        panel_indices = panels.cell_panel_indices[self._mask.indices]
        is_used = np.bincount(panel_indices, minlength=len(panels.is_measured)) > 0
        return GenePanels(panels.is_measured[is_used], (np.cumsum(is_used, dtype=np.int32) - 1)[panel_indices])

    def read_embedding(self, index: int) -> np.ndarray:
        return self._imported.read_embedding(index).take(self._mask.indices, axis=0)

    def read_raw_matrices(self) -> tuple[sparse.csr_array, sparse.csc_array]:
        self._store_matrices()
        return super().read_raw_matrices()

    def build_matrices(self, csr_data: np.ndarray, csc_data: np.ndarray) -> tuple[sparse.csr_array, sparse.csc_array]:
        self._store_matrices()
        return super().build_matrices(csr_data, csc_data)

    def _read_array(self, name: str) -> np.ndarray:
        return self._unstored_arrays[name] if self._unstored_arrays else super()._read_array(name)

    def _is_stored(self) -> bool:
        return path_exists(self.directory) and find_corrupt_file(self.directory) is None

    def _store_matrices(self) -> None:
        if self._unstored_arrays or self._is_stored():
            return
        parent = self.directory.parent
        if find_read_only_library(parent):
            arrays = {name: np.concatenate(list(blocks)) for name, _, _, blocks in self._iter_matrix_arrays()}
            for array in arrays.values():
                array.flags.writeable = False
            self._unstored_arrays = arrays
            return
        make_directory(parent)
        with FileLock(lock_path := parent / "write.lock"):
            apply_library_mode(lock_path)
            if self._is_stored():
                return
            remove_directory(self.directory)
            for directory in list_cached_subsets(parent)[MAX_CACHED_SUBSETS - 1 :]:
                remove_directory(directory)
            with stage_directory(self.directory) as staging_directory:
                for name, dtype, length, blocks in self._iter_matrix_arrays():
                    write_blocks(staging_directory / f"{name}.npy", blocks, dtype, (length,))

    def _iter_matrix_arrays(self) -> Iterator[tuple[str, np.dtype, int, Iterable[np.ndarray]]]:
        """Yield the name, the dtype, the length and the lazily computed blocks of each file."""
        by_cell, by_gene = self._imported.read_raw_matrices()
        is_passing, index_dtype = self._mask.is_passing, by_cell.indptr.dtype
        row_lengths, new_indices = np.diff(by_cell.indptr), np.cumsum(is_passing, dtype=index_dtype) - 1
        indptr = np.cumulative_sum(row_lengths[is_passing], dtype=index_dtype, include_initial=True)
        n_values = int(indptr[-1])

        def select_rows(array: np.ndarray, start: int, stop: int) -> np.ndarray:
            is_retained = np.repeat(is_passing[start:stop], row_lengths[start:stop])
            return array[by_cell.indptr[start] : by_cell.indptr[stop]][is_retained]

        def select_entries(array: np.ndarray, start: int, stop: int) -> np.ndarray:
            entries = slice(by_gene.indptr[start], by_gene.indptr[stop])
            return array[entries][is_passing.take(by_gene.indices[entries])]

        def count_entries(gene_index: int) -> int:
            entries = slice(*by_gene.indptr[gene_index : gene_index + 2])
            return int(np.count_nonzero(is_passing.take(by_gene.indices[entries])))

        row_ranges = list(split_by_entries(by_cell.indptr, VALUES_PER_BLOCK))
        gene_ranges = list(split_by_entries(by_gene.indptr, VALUES_PER_BLOCK))
        for name, array in ("by_cell_values", by_cell.data), ("by_cell_indices", by_cell.indices):
            yield name, array.dtype, n_values, prefetch_map(partial(select_rows, array), row_ranges)
        yield "by_cell_indptr", index_dtype, len(indptr), [indptr]
        blocks = prefetch_map(partial(select_entries, by_gene.data), gene_ranges)
        yield "by_gene_values", by_gene.dtype, n_values, blocks
        blocks = prefetch_map(partial(select_entries, by_gene.indices), gene_ranges)
        yield "by_gene_indices", index_dtype, n_values, map(new_indices.take, blocks)
        column_lengths = list(map(count_entries, range(by_gene.shape[1])))
        indptr = np.cumulative_sum(column_lengths, dtype=index_dtype, include_initial=True)
        yield "by_gene_indptr", index_dtype, len(indptr), [indptr]


def list_cached_subsets(directory: Path) -> list[Path]:
    """Return the entries of a dataset's directory of subsets, most recently written first."""
    modification_times = {}
    for path in list_directory(directory):
        with suppress(FileNotFoundError):
            if is_digest(path.name):
                modification_times[path] = path.stat().st_mtime_ns
    return sorted(modification_times, key=modification_times.__getitem__, reverse=True)


@lru_cache(maxsize=32)
def open_filtered_arrays(dataset_directory: Path, mask: PassMask | None) -> DatasetArrays:
    """Return the arrays of the cells that pass `mask`, or of all cells for None."""
    return open_arrays(dataset_directory) if mask is None else FilteredArrays(dataset_directory, mask)
