"""Decides what an export contains and estimates its memory, without importing anndata into the web process."""

from collections.abc import Iterator
from typing import Literal

import numpy as np
from scipy import sparse

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.layers import GenePanels, SparseLayer

FillValue = Literal["nan", "zero"]  # the exported value of a gene that is not on the cell's panel

MAX_DEFAULT_GENERATED_SIZE = 250_000_000  # entries (n_cells * n_genes), which take 1 GB
MAX_DEFAULT_NAN_COUNT = 250_000_000  # unmeasured entries, which take 2 GB in each sparse matrix

FLOAT32_BYTES = 4
SPARSE_ENTRY_BYTES = 8  # a value and its column index
# Bytes per cell, including the temporary copies that pandas makes.
CELL_ID_BYTES = 200
NUMERIC_COLUMN_BYTES = 30
TEXT_COLUMN_BYTES = 150


def get_raw_layer(dataset: Dataset) -> SparseLayer:
    """Return the raw layer, which has no columns if the dataset has no expression."""
    if dataset.has_expression:
        return dataset.sparse_layer()
    values = sparse.csr_array((dataset.n_cells, 0), dtype=np.float32)
    gene_panels = GenePanels(np.ones((1, 0), bool), np.zeros(dataset.n_cells, np.int32))
    return SparseLayer("raw", "none", dataset.scale, values, values.tocsc(), gene_panels)


def iter_cell_arrays(dataset: Dataset) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the `obsm` key and the array of each embedding that a current result provides."""
    for result in dataset.list_current_results():
        for obsm_key, stored_key in result.provides.embeddings.items():
            if result.has_item(stored_key):
                yield obsm_key, result.array(stored_key)


def should_include_generated(n_cells: int, n_genes: int, requested: bool | None) -> bool:
    """Return whether to export the dense generated layer. If `requested` is None, its size decides."""
    return n_cells * n_genes <= MAX_DEFAULT_GENERATED_SIZE if requested is None else requested


def count_nan_entries(dataset: Dataset, cells: np.ndarray | None, unmeasured: FillValue | None = None) -> int:
    """Return the number of NaN entries in each exported sparse matrix, which is 0 if unmeasured genes become zeros."""
    gene_panels = get_raw_layer(dataset).gene_panels
    panel_indices = gene_panels.cell_panel_indices if cells is None else gene_panels.cell_panel_indices[cells]
    nan_count = int((~gene_panels.is_measured).sum(axis=1)[panel_indices].sum())
    return nan_count if unmeasured == "nan" or (unmeasured is None and nan_count <= MAX_DEFAULT_NAN_COUNT) else 0


def estimate_export_bytes(
    dataset: Dataset, generated: bool | None, cells: np.ndarray | None, n_imputed_genes: int = 0
) -> int:
    """Return the memory that `write_h5ad` allocates with these arguments.

    Without `cells` and NaN entries, the raw and corrected matrices are written straight from their mapped files.
    """
    n_cells = dataset.n_cells if cells is None else len(cells)
    row_lengths = np.diff(get_raw_layer(dataset).by_cell.indptr)
    n_entries = int((row_lengths if cells is None else row_lengths[cells]).sum())
    nan_count = count_nan_entries(dataset, cells)
    subset_bytes = 0 if cells is None else SPARSE_ENTRY_BYTES * n_entries
    filled_bytes = SPARSE_ENTRY_BYTES * (n_entries + nan_count) if nan_count else 0
    total_bytes = subset_bytes + filled_bytes + estimate_annotation_bytes(dataset, n_cells)
    if dataset.get_layers_result():
        corrected_bytes = subset_bytes + filled_bytes
        residual_bytes = FLOAT32_BYTES * n_entries + filled_bytes
        total_bytes += corrected_bytes + residual_bytes
        if should_include_generated(n_cells, dataset.n_genes, generated):
            total_bytes += FLOAT32_BYTES * n_cells * dataset.n_genes
    return total_bytes + FLOAT32_BYTES * n_cells * n_imputed_genes


def estimate_annotation_bytes(dataset: Dataset, n_exported_cells: int) -> int:
    """Return the memory of `obs`, which is built for all cells before it is subset, and of `obsm`."""
    columns = dataset.columns.values()
    obs_row_bytes = sum(TEXT_COLUMN_BYTES if column.kind == "text" else NUMERIC_COLUMN_BYTES for column in columns)
    embeddings = [array for _, array in iter_cell_arrays(dataset)]
    embeddings += map(dataset.get_embedding, dataset.manifest.embedding_names)
    obsm_row_bytes = sum(array[:1].nbytes for array in embeddings)
    return dataset.n_cells * (CELL_ID_BYTES + obs_row_bytes) + n_exported_cells * obsm_row_bytes
