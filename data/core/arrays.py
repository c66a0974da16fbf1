"""Reading and writing the immutable files of a dataset: expression values, genes, cell ids and coordinates."""

from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

from nichelens.data.core.gene_lookup import GeneLookup
from nichelens.data.core.imported_dataset import ImportedDataset
from nichelens.data.core.layers import GenePanels
from nichelens.data.core.transposition import select_index_dtype, write_by_gene
from nichelens.data.store.atomic_io import read_mapped_array
from nichelens.data.store.parquet import read_parquet, write_parquet


class DatasetArrays:
    """Lazy, memory-mapped access to the immutable files in a dataset's `directory`.

    The raw values are stored twice, in CSR and in CSC order, so that row and column access are both fast.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    @cached_property
    def genes(self) -> pd.DataFrame:
        return self._read_table("genes")

    @cached_property
    def gene_lookup(self) -> GeneLookup:
        return GeneLookup(self.genes)

    @cached_property
    def cell_ids(self) -> pd.Index:
        return pd.Index(self._read_table("cell_ids")["id"].rename(None))

    @cached_property
    def positions(self) -> np.ndarray:
        return self._read_array("positions")

    @cached_property
    def gene_panels(self) -> GenePanels:
        return GenePanels(self._read_array("gene_panels"), self._read_array("gene_panel_of_cell"))

    def read_embedding(self, index: int) -> np.ndarray:
        """Return the imported embedding at `index` in the manifest's list."""
        return self._read_array(f"embedding_{index}")

    def read_raw_matrices(self) -> tuple[sparse.csr_array, sparse.csc_array]:
        """Return the raw values, shape (n_cells, n_genes), in CSR and CSC format."""
        return self.build_matrices(self._read_array("by_cell_values"), self._read_array("by_gene_values"))

    def build_matrices(self, csr_data: np.ndarray, csc_data: np.ndarray) -> tuple[sparse.csr_array, sparse.csc_array]:
        """Return a CSR and a CSC matrix with the sparsity pattern of the raw values, without copying any array."""
        shape = len(self.gene_panels.cell_panel_indices), len(self.genes)
        read_array = self._read_array
        by_cell = sparse.csr_array((csr_data, read_array("by_cell_indices"), read_array("by_cell_indptr")), shape)
        by_gene = sparse.csc_array((csc_data, read_array("by_gene_indices"), read_array("by_gene_indptr")), shape)
        # The import guarantees this. Otherwise SciPy would scan the indices, or try to sort the read-only arrays.
        by_cell.has_canonical_format = by_gene.has_canonical_format = True
        return by_cell, by_gene

    def _read_array(self, name: str) -> np.ndarray:
        return read_mapped_array(self.directory / f"{name}.npy")

    def _read_table(self, name: str) -> pd.DataFrame:
        path = self.directory / f"{name}.parquet"
        return read_parquet(path)


@lru_cache(maxsize=32)
def open_arrays(directory: Path) -> DatasetArrays:
    """Return the arrays of the dataset in `directory`, which all of its snapshots in this process share."""
    return DatasetArrays(directory)


def write_arrays(directory: Path, imported: ImportedDataset) -> None:
    """Write the files that `DatasetArrays` reads into `directory`."""
    _write_raw_values(directory, imported.values)
    gene_panels = _build_gene_panels(imported)
    np.save(directory / "gene_panels.npy", gene_panels.is_measured)
    np.save(directory / "gene_panel_of_cell.npy", gene_panels.cell_panel_indices)
    if imported.positions is not None:
        np.save(directory / "positions.npy", np.ascontiguousarray(imported.positions, np.float64))
    for index, embedding in enumerate(imported.embeddings.values()):
        np.save(directory / f"embedding_{index}.npy", np.asarray(embedding, np.float32))
    write_parquet(directory / "genes.parquet", imported.genes, index=False)
    write_parquet(directory / "cell_ids.parquet", pd.DataFrame({"id": imported.cell_ids.astype(str)}), index=False)


def _write_raw_values(directory: Path, values: sparse.csr_array) -> None:
    by_cell = sparse.csr_array(values, dtype=np.float32)
    if not by_cell.has_canonical_format or not by_cell.data.all():
        by_cell = by_cell.copy()  # the next two calls work in place, and the matrix is the caller's
        by_cell.sum_duplicates()
        by_cell.eliminate_zeros()
    index_dtype = select_index_dtype(by_cell.nnz)
    np.save(directory / "by_cell_values.npy", by_cell.data)
    np.save(directory / "by_cell_indices.npy", by_cell.indices.astype(index_dtype, copy=False))
    np.save(directory / "by_cell_indptr.npy", by_cell.indptr.astype(index_dtype, copy=False))
    indptr = write_by_gene(by_cell, by_cell.data, directory / "by_gene_values.npy", directory / "by_gene_indices.npy")
    np.save(directory / "by_gene_indptr.npy", indptr)


def _build_gene_panels(imported: ImportedDataset) -> GenePanels:
    if imported.gene_panel_masks is None or imported.cell_panel_indices is None:
        n_cells, n_genes = imported.values.shape
        return GenePanels(np.ones((1, n_genes), bool), np.zeros(n_cells, np.int32))
    return GenePanels(imported.gene_panel_masks.astype(bool), imported.cell_panel_indices.astype(np.int32))
