"""Find spatially variable genes and group them into modules, with Hotspot's statistics (DeTomaso and Yosef 2021)."""

from dataclasses import dataclass
from math import ceil

import numpy as np
from scipy import sparse
from scipy.special import ndtr

from nichelens.data.core.layouts import Layout
from nichelens.data.runtime.parallel import parallel_map
from nichelens.data.runtime.progress import Progress
from nichelens.models.analysis.spatial.neighbours import (
    NeighbourhoodSpec,
    build_mask,
    build_neighbour_graph,
    iter_neighbour_blocks,
    restrict_layout,
)
from nichelens.models.analysis.spatial.residuals import ResidualModel
from nichelens.models.analysis.spatial.row_blocks import dot_columns, iter_row_blocks, sum_row_blocks
from nichelens.models.stats.arrays import sum_rows_by_group
from nichelens.models.stats.multiple_testing import compute_q_values

MAX_TESTED_CELLS = 200_000  # bounds the memory of the neighbour graph
MAX_TESTED_ENTRIES = 1_000_000_000  # the limit on n_cells * n_genes, which bounds the time for large gene panels
MAX_CLUSTERED_GENES = 500
PATCH_CELLS = 2000  # cells per contiguous patch when the tissue is subsampled
BLOCK_GENES = 32  # genes per dense block of residuals
FDR_THRESHOLD = 0.05
MIN_AUTOCORRELATION = 0.01  # with many cells, negligible autocorrelation is still significant


@dataclass(frozen=True)
class GeneModuleStats:
    """The autocorrelation of every gene, and the modules of the spatially variable ones.

    Attributes
    ----------
    autocorrelation, z_scores, p_values, q_values
        Hotspot's statistic C for each gene, and its one-sided test; NaN for a constant gene.
    module_codes
        Each gene's module, or -1. Modules are numbered from 0 by decreasing total autocorrelation.
    clustered_genes
        Indices of the spatially variable genes, in dendrogram order.
    pair_z_scores
        The z-score of the local correlation of each pair of `clustered_genes`, as a square matrix.
    similarity
        The local correlation of each pair of `clustered_genes`, scaled to [-1, 1], as a square matrix.
    """

    autocorrelation: np.ndarray
    z_scores: np.ndarray
    p_values: np.ndarray
    q_values: np.ndarray
    module_codes: np.ndarray
    clustered_genes: np.ndarray
    pair_z_scores: np.ndarray
    similarity: np.ndarray


def get_max_tested_cells(n_genes: int, layout: Layout) -> int:
    # Position samples multiply the number of edges, so they lower the limit.
    return min(MAX_TESTED_CELLS, MAX_TESTED_ENTRIES // n_genes) // ceil(layout.n_position_samples / 2)


def select_tested_cells(layout: Layout, cell_mask: np.ndarray, n_genes: int, seed: int) -> np.ndarray:
    """Return the indices of the cells in `cell_mask` that have a position, subsampled in patches if too many.

    Nearby cells are adjacent in the result, which improves cache locality in sums over neighbours.
    """
    patches = [
        patch
        for block in restrict_layout(layout, cell_mask).iter_neighbours(1, query_mask=cell_mask)
        for patch in np.array_split(block.cells, ceil(len(block.cells) / PATCH_CELLS))
    ]
    remaining_capacity = get_max_tested_cells(n_genes, layout)
    selected_patches = [np.empty(0, np.intp)]
    for index in np.random.default_rng(seed).permutation(len(patches)):
        selected_patches.append(patches[index])
        remaining_capacity -= len(patches[index])
        if remaining_capacity <= 0:
            break
    return np.concatenate(selected_patches)


def build_edge_weights(layout: Layout, neighbourhood: NeighbourhoodSpec, cells: np.ndarray) -> sparse.csr_array:
    """Return the symmetric neighbour graph among `cells`, with weight 2 for mutual and 1 for one-sided neighbours."""
    cell_mask = build_mask(cells, len(layout.positions))
    graph = build_neighbour_graph(restrict_layout(layout, cell_mask), neighbourhood, query_mask=cell_mask)
    graph = graph[cells][:, cells]
    return (graph + graph.T).tocsr()


def find_modules(
    model: ResidualModel,
    weights: sparse.csr_array,
    *,
    min_similarity: float = 0.5,
    min_genes: int = 3,
    progress: Progress | None = None,
) -> GeneModuleStats:
    """Test each gene for spatial autocorrelation, and cluster the significant genes by their local correlation.

    Parameters
    ----------
    model
        The expression values and their null model.
    weights
        The symmetric neighbour graph, from `build_edge_weights`. Shape (n_cells, n_cells).
    min_similarity
        The correlation at which the average-linkage tree is cut. Higher values give tighter modules.
    min_genes
        Size of the smallest module.

    Returns
    -------
    Each gene's statistics and module.
    """
    from scipy.cluster import hierarchy

    progress = progress or Progress()
    autocorrelation, z_scores = _compute_autocorrelation(model, weights, progress.start_stage("Testing genes", 0, 0.5))
    p_values = ndtr(-z_scores)
    q_values = compute_q_values(p_values)
    variable_indices = np.flatnonzero((q_values < FDR_THRESHOLD) & (autocorrelation >= MIN_AUTOCORRELATION))
    gene_indices = variable_indices[np.argsort(-autocorrelation[variable_indices], kind="stable")[:MAX_CLUSTERED_GENES]]
    stage = progress.start_stage("Comparing genes", 0.5, 1)
    pair_z_scores, similarity = _compute_local_correlation(model, weights, gene_indices, stage)
    module_codes, order = np.full(len(z_scores), -1), np.arange(len(gene_indices))
    if len(gene_indices) > 1:
        upper_triangle = np.triu_indices(len(gene_indices), 1)
        is_significant = compute_q_values(2 * ndtr(-np.abs(pair_z_scores[upper_triangle]))) < FDR_THRESHOLD
        tree = hierarchy.linkage(1 - similarity[upper_triangle] * is_significant, "average", optimal_ordering=True)
        clusters, order = hierarchy.fcluster(tree, 1 - min_similarity, "distance"), hierarchy.leaves_list(tree)
        ranked_clusters = np.argsort(-np.bincount(clusters, autocorrelation[gene_indices]), kind="stable")
        for code, cluster in enumerate(ranked_clusters[np.bincount(clusters)[ranked_clusters] >= min_genes]):
            module_codes[gene_indices[clusters == cluster]] = code
    return GeneModuleStats(
        autocorrelation=autocorrelation,
        z_scores=z_scores,
        p_values=p_values,
        q_values=q_values,
        module_codes=module_codes,
        clustered_genes=gene_indices[order],
        pair_z_scores=pair_z_scores[np.ix_(order, order)],
        similarity=similarity[np.ix_(order, order)],
    )


def smooth_scores(
    layout: Layout, neighbourhood: NeighbourhoodSpec, scores: np.ndarray, cell_mask: np.ndarray, progress: Progress
) -> np.ndarray:
    """Average `scores` of shape (n_cells, n_modules) over each cell and its neighbours in `cell_mask`.

    A NaN score stays NaN and does not enter its neighbours' averages. Cells outside `cell_mask` get NaN.
    """
    is_valid = np.isfinite(scores) & cell_mask[:, None]
    # Unless gene panels differ, all modules are valid in the same cells, and one column of counts suffices.
    is_counted = is_valid[:, :1] if (is_valid == is_valid[:, :1]).all() else is_valid
    terms = np.hstack([scores, is_counted], dtype=np.float32)
    terms[:, : scores.shape[1]][~is_valid] = 0
    sums, layout = np.zeros_like(terms), restrict_layout(layout, cell_mask)
    for block in iter_neighbour_blocks(layout, neighbourhood, query_mask=cell_mask, progress=progress):
        is_neighbour = block.indices >= 0
        indptr = np.append(0, np.cumsum(is_neighbour.sum(axis=1))).astype(np.int32)
        entries = np.ones(is_neighbour.sum(), np.float32), block.indices[is_neighbour], indptr
        sums[block.cells] += terms[block.cells] + sparse.csr_array(entries, (len(is_neighbour), len(terms))) @ terms
    totals, counts = np.hsplit(sums, [scores.shape[1]])
    totals /= np.where(is_counted & (counts > 0), counts, np.float32(np.nan))
    return totals


def _compute_autocorrelation(
    model: ResidualModel, weights: sparse.csr_array, progress: Progress
) -> tuple[np.ndarray, np.ndarray]:
    """Return each gene's autocorrelation C and its z-score."""
    n_genes, indicator = model.values.shape[1], model.samples.to_indicator_matrix()
    degrees, count_genes = weights.sum(axis=1), progress.create_counter(n_genes)
    squared_weights = indicator @ weights.power(2) @ indicator.T  # shape (n_samples, n_samples)

    def sum_gene_block(gene_indices: np.ndarray) -> np.ndarray:
        residuals, is_variable = model.compute_residuals(gene_indices)
        weighted_squares = np.zeros(len(gene_indices))
        for rows in iter_row_blocks(*residuals.shape):
            weighted_squares += degrees[rows] @ np.square(residuals[rows])
        null_variance = (is_variable * (squared_weights @ is_variable)).sum(axis=0)
        count_genes(len(gene_indices))
        return np.array([dot_columns(residuals, weights @ residuals), weighted_squares, null_variance]) / 2

    statistic, max_statistic, variance = np.hstack(parallel_map(sum_gene_block, _split_into_blocks(np.arange(n_genes))))
    nan_if_constant = np.where((max_statistic > 0) & (variance > 0), 1, np.nan)
    return statistic / (max_statistic * nan_if_constant), statistic / np.sqrt(variance * nan_if_constant)


def _compute_local_correlation(
    model: ResidualModel, weights: sparse.csr_array, gene_indices: np.ndarray, progress: Progress
) -> tuple[np.ndarray, np.ndarray]:
    """Return the local correlation of each pair of `gene_indices`, as a z-score and scaled to [-1, 1]."""
    n_cells, n_genes, samples = weights.shape[0], len(gene_indices), model.samples
    residuals, is_variable = np.empty((n_cells, n_genes), np.float32), np.empty((len(samples), n_genes))
    count_cells = progress.create_counter(n_cells)

    def fill_columns(columns: np.ndarray) -> None:
        block = slice(columns[0], columns[-1] + 1)
        residuals[:, block], is_variable[:, block] = model.compute_residuals(gene_indices[block])

    def sum_lag_products(rows: slice) -> np.ndarray:
        lags = weights[rows] @ residuals
        count_cells(len(lags))
        return np.vstack([lags.T @ residuals[rows], sum_rows_by_group(lags**2, samples.codes[rows], len(samples))])

    if not n_genes:
        return np.zeros((0, 0)), np.zeros((0, 0))
    parallel_map(fill_columns, _split_into_blocks(np.arange(n_genes)))
    statistic, lag_squares = np.vsplit(sum_row_blocks(sum_lag_products, n_cells), [n_genes])
    variance = lag_squares.T @ is_variable
    statistic = (statistic + statistic.T) / 2
    norms = np.sqrt(np.diag(statistic))
    z_scores = statistic / np.sqrt(np.maximum(variance, variance.T).clip(1e-12))
    return z_scores, (statistic / np.outer(norms, norms)).clip(-1, 1)


def _split_into_blocks(indices: np.ndarray) -> list[np.ndarray]:
    return [indices[start : start + BLOCK_GENES] for start in range(0, len(indices), BLOCK_GENES)]
