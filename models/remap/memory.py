"""Estimate the peak allocated memory of a `locate` run from the sizes of its arrays. Does not import torch."""

from nichelens.models.alignment.expression import MAX_DENSE_ENTRIES, MAX_SAMPLE_CELLS
from nichelens.models.alignment.shared_genes import MAX_GENES
from nichelens.models.analysis.embedding.pca import estimate_pca_bytes
from nichelens.models.remap.model.prediction import TABLE_NEIGHBOURS, choose_sample_count, choose_table_count
from nichelens.models.remap.model.schedule import MAX_TRAINING_CELLS

BASE_BYTES = 550_000_000  # the interpreter with torch and numba, and each thread's block of tile probabilities
OBSERVED_CELL_BYTES = 200  # 30 principal components, indices and a position
SEARCH_CELL_BYTES = 300  # the 16 highest z-scores of the search for rare populations, by cell and by gene
# Soft labels, 100 spatial neighbours, principal components and the covariance.
TRAINING_CELL_BYTES = 96 + 400 + 160 + 256
MATCHER_CELL_BYTES = 80 + 240  # 20 spatial neighbours, and the niche scores
N_SAMPLE_COPIES = 4  # float32 temporaries while a sample of cells is standardized
POSITION_BYTES, TOP_TILE_BYTES, NEIGHBOUR_BYTES = 16, 48 * 4, 8


def estimate_locate_bytes(
    *, n_query_cells: int, n_query_genes: int, n_reference_cells: int, n_reference_genes: int, is_distance_based: bool
) -> int:
    """Return the peak over loading, training and prediction. `n_reference_cells` is 0 if a model is reused."""
    sizes = (n_query_cells, n_query_genes), (n_reference_cells, n_reference_genes)
    loading_bytes = sum(
        estimate_pca_bytes(min(n_cells, MAX_SAMPLE_CELLS), n_genes) + SEARCH_CELL_BYTES * n_cells
        for n_cells, n_genes in sizes
        if n_cells
    )
    n_genes = min(n_query_genes, n_reference_genes, MAX_GENES)
    n_training_cells = min(n_reference_cells, MAX_TRAINING_CELLS)
    n_dense_entries = n_training_cells * n_genes if n_training_cells * n_genes <= MAX_DENSE_ENTRIES else 0
    n_sample_entries = N_SAMPLE_COPIES * min(n_reference_cells, MAX_SAMPLE_CELLS) * n_genes
    training_bytes = TRAINING_CELL_BYTES * n_training_cells + MATCHER_CELL_BYTES * n_reference_cells
    training_bytes += 4 * (n_dense_entries + n_sample_entries)
    n_samples = choose_sample_count(n_query_cells)
    # A prediction is copied into the output, except for the neighbour tables, which are built there.
    output_cell_bytes = 2 * POSITION_BYTES * (2 + n_samples) + (
        NEIGHBOUR_BYTES * TABLE_NEIGHBOURS * choose_table_count(n_samples) if is_distance_based else 2 * TOP_TILE_BYTES
    )
    peak_bytes = max(loading_bytes, training_bytes, output_cell_bytes * n_query_cells)
    return BASE_BYTES + OBSERVED_CELL_BYTES * (n_query_cells + n_reference_cells) + peak_bytes
