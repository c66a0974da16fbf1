"""The sums of the neighbour benchmark over the cells of one target type, compiled with numba.

In both kernels, `neighbour_types` has one row per target cell, with the type codes of its neighbours or -1. The last
of the `n_bins` exposure bins holds all higher exposures.
"""

import numba
import numpy as np


@numba.njit(cache=True, nogil=True)
def sum_weights_by_exposure(weights: np.ndarray, neighbour_types: np.ndarray, n_types: int, n_bins: int) -> np.ndarray:
    """Return the (n_types, n_bins) sums of the target cells' `weights`, by their exposure to each type."""
    sums, exposures = np.zeros((n_types, n_bins)), np.zeros(n_types + 1, np.int64)  # the last is for code -1
    for row in range(len(weights)):
        for source in neighbour_types[row]:
            exposures[source] += 1
        for source in range(n_types):
            sums[source, min(exposures[source], n_bins - 1)] += weights[row]
            exposures[source] = 0
    return sums


@numba.njit(cache=True, nogil=True)
def sum_counts_by_exposure(
    indptr: np.ndarray,
    genes: np.ndarray,
    counts: np.ndarray,
    cell_indices: np.ndarray,
    neighbour_types: np.ndarray,
    gene_sources: np.ndarray,
    n_types: int,
    n_bins: int,
) -> np.ndarray:
    """Return the (n_genes, n_bins) sums of the CSR rows `cell_indices`, by the exposure to each gene's source type."""
    sums, bins = np.zeros((len(gene_sources), n_bins)), np.zeros(n_types + 1, np.int64)  # the last is for code -1
    for row, cell in enumerate(cell_indices):
        for source in neighbour_types[row]:
            bins[source] = min(bins[source] + 1, n_bins - 1)
        for entry in range(indptr[cell], indptr[cell + 1]):
            sums[genes[entry], bins[gene_sources[genes[entry]]]] += counts[entry]
        for source in neighbour_types[row]:
            bins[source] = 0
    return sums
