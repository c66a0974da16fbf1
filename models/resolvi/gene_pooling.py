"""Cluster the genes of a wide panel into pools of co-expressed genes, on whose summed counts the VAE is trained.

The sum of genes with proportional expression is as informative about a cell as the genes themselves. On thousands of
sparse genes the VAE would memorise each cell's counts, including its contamination, and training would be slower.
"""

import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import sparse, special

from nichelens.data.runtime.parallel import parallel_map
from nichelens.models.resolvi.memory import MAX_UNPOOLED_GENES, N_POOLS
from nichelens.models.resolvi.pooling_kernels import count_pools, sum_pools
from nichelens.models.resolvi.randomized_svd import compute_randomized_svd
from nichelens.models.resolvi.training_data import TrainingData
from nichelens.models.stats.arrays import build_one_hot, is_on_device, replace_entries
from nichelens.models.stats.sampling import subsample_indices

N_COMPONENTS = 50  # dimensions of the correspondence analysis
SIGNIFICANCE_LEVEL = 0.01  # p-value threshold of the chi-squared test that a gene varies between cells
MAX_SAMPLED_ENTRIES = 10_000_000  # non-zero counts in the sample of cells
MAX_RARE_POOLS = 64  # populations whose markers are pooled separately
CHUNK_SIZE = 20_000  # cells whose counts are pooled at a time


def assign_gene_pools(data: TrainingData, gene_indices: np.ndarray, seed: int) -> np.ndarray:
    """Return a pool index, from 0, for each of `gene_indices`. Up to `MAX_UNPOOLED_GENES` genes get one pool each."""
    if len(gene_indices) <= MAX_UNPOOLED_GENES:
        return np.arange(len(gene_indices))
    max_cells = MAX_SAMPLED_ENTRIES * len(data.nonempty_cells) // data.counts.nnz
    counts = data.counts[subsample_indices(data.nonempty_cells, max_cells, seed)]
    gene_embedding, gene_totals = _embed_genes(counts, seed)[gene_indices], counts.sum(axis=0)[gene_indices]
    panel_codes = _compute_panel_codes(data.n_measured_genes[:, gene_indices])
    cluster_indices = np.empty(len(gene_indices), int)
    for panel_code in range(panel_codes.max() + 1):
        is_in_panel = panel_codes == panel_code
        n_pools = -(-N_POOLS * is_in_panel.sum() // len(gene_indices))
        cluster_indices[is_in_panel] = cluster_kmeans(
            gene_embedding[is_in_panel], gene_totals[is_in_panel] + 1, n_pools, seed
        )
    return pd.factorize(panel_codes * N_POOLS + cluster_indices)[0]


def separate_rare_markers(data: TrainingData, gene_pools: np.ndarray) -> np.ndarray:
    """Return `gene_pools` with a new pool for the markers of each rare population.

    The sample on which the pools were found lacks such a population, so its markers would be diluted by other genes.
    """
    if not (is_pooled(gene_pools) and data.admixture):
        return gene_pools
    pool_ids, panel_codes = gene_pools.copy(), _compute_panel_codes(data.n_measured_genes)
    # A gene that marks several populations stays with the first, which is the most distinct.
    for index, markers in reversed(list(enumerate(data.admixture.rare_marker_indices[:MAX_RARE_POOLS]))):
        pool_ids[markers] = -1 - index - MAX_RARE_POOLS * panel_codes[markers]
    return pd.factorize(pool_ids)[0]


def is_pooled(gene_pools: np.ndarray) -> bool:
    """Return whether any pool has several genes. If none has, gene i is pool i."""
    return gene_pools.max() + 1 < len(gene_pools)


def sum_gene_pools(data: TrainingData, gene_pools: np.ndarray) -> TrainingData:
    """Return `data` with one column per pool, given the (n_genes,) pool index of each gene."""
    if not is_pooled(gene_pools):
        return data
    one_hot = build_one_hot(gene_pools, gene_pools.max() + 1)
    if is_on_device(data.counts):
        counts, cleaned_values = data.counts @ one_hot, (data.cleaned_counts @ one_hot).data
    else:
        counts, cleaned_values = _sum_pools_on_host(data, gene_pools)
    admixture = data.admixture and replace(data.admixture, label_free_values=cleaned_values)
    return replace(data, counts=counts, n_measured_genes=data.n_measured_genes @ one_hot, admixture=admixture)


def _sum_pools_on_host(data: TrainingData, gene_pools: np.ndarray) -> tuple[sparse.csr_array, np.ndarray]:
    """Return the pooled counts, and the pooled cleaned values that are aligned with their entries."""
    indptr, genes, n_cells = data.counts.indptr, data.counts.indices, data.counts.shape[0]
    chunks = [slice(start, start + CHUNK_SIZE + 1) for start in range(0, n_cells, CHUNK_SIZE)]
    pool_counts = parallel_map(lambda chunk: count_pools(indptr[chunk], genes, gene_pools), chunks)
    pooled_indptr = np.concatenate([[0], *pool_counts]).cumsum().astype(indptr.dtype)
    pools = data.allocate_array((int(pooled_indptr[-1]),), genes.dtype.type)

    def sum_values(values: np.ndarray) -> np.ndarray:
        sums = data.allocate_array(pools.shape)
        parallel_map(
            lambda chunk: sum_pools(indptr[chunk], genes, values, gene_pools, pooled_indptr[chunk], pools, sums), chunks
        )
        return sums

    counts = sparse.csr_array((sum_values(data.counts.data), pools, pooled_indptr), (n_cells, gene_pools.max() + 1))
    return counts, sum_values(data.cleaned_counts.data) if data.admixture else counts.data


def cluster_kmeans(points: np.ndarray, weights: np.ndarray, max_clusters: int, seed: int) -> np.ndarray:
    """Return consecutive cluster indices for (n_points, n_features) `points` from weighted k-means."""
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning
    from threadpoolctl import threadpool_limits

    # A random projection counts the distinct points without sorting whole rows.
    projection = (points * np.random.default_rng(seed).standard_normal(points.shape[1])).sum(axis=1)
    kmeans = KMeans(min(max_clusters, len(np.unique(projection))), n_init=1, max_iter=20, random_state=seed)
    # One thread fixes the order of summation. Nearly identical points give fewer clusters, which is acceptable.
    with threadpool_limits(1), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return np.unique(kmeans.fit_predict(points, sample_weight=weights), return_inverse=True)[1]


def _compute_panel_codes(is_measured: np.ndarray) -> np.ndarray:
    """Number the distinct columns of a (n_sections, n_genes) mask. Only genes with the same code can share a pool."""
    return np.unique(np.packbits(is_measured, axis=0), axis=1, return_inverse=True)[1].ravel()


def _embed_genes(counts: sparse.csr_array, seed: int) -> np.ndarray:
    """Return (n_genes, n_components) correspondence analysis coordinates, shrunk according to their Poisson noise."""
    cell_totals, gene_totals = counts.sum(axis=1), counts.sum(axis=0) + 1
    scales = np.repeat(cell_totals**-0.5, np.diff(counts.indptr)) * (gene_totals**-0.5)[counts.indices]
    scaled_counts, n_components = replace_entries(counts, counts.data * scales), min(N_COMPONENTS + 1, *counts.shape)
    singular_values, components = compute_randomized_svd(scaled_counts, n_components, seed)
    singular_values[0] = 0  # the trivial component, which is the mean expression
    total_count = gene_totals.sum()
    coordinates = components * singular_values * np.sqrt(total_count / gene_totals)[:, None]

    eigenvalues = singular_values**2
    noise_eigenvalue = np.sqrt(counts.shape).sum() ** 2 / total_count  # the largest that pure noise would give
    excess_eigenvalues = np.maximum(eigenvalues - noise_eigenvalue, 1e-3 * noise_eigenvalue)
    signal_variances = excess_eigenvalues * (gene_totals / gene_totals.mean())[:, None]
    # Genes with no significant variation are shrunk to the origin. Otherwise they would be pooled by their noise.
    is_signal = eigenvalues > noise_eigenvalue
    chi_squared = gene_totals * np.square(coordinates[:, is_signal]).sum(axis=1)
    critical_value = special.chdtri(max(is_signal.sum(), 1), SIGNIFICANCE_LEVEL)
    shrinkage = np.maximum(1 - critical_value / (chi_squared + 1e-9), 0)
    return coordinates * shrinkage[:, None] * signal_variances / (signal_variances + noise_eigenvalue)
