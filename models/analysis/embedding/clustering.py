"""Leiden clustering of cells, and cluster names made from marker genes."""

import ctypes
import threading
from typing import TYPE_CHECKING

import numpy as np
from scipy import sparse

from nichelens.data.core.groups import build_groups_from_codes
from nichelens.data.core.scales import ValueScale
from nichelens.models.analysis.embedding.pca import log_normalize
from nichelens.models.analysis.expression.normalization import compute_median_library_size

if TYPE_CHECKING:
    from nichelens.models.analysis.embedding.knn import LandmarkGraph

MAX_LANDMARKS = 40_000  # cells in the graph that is clustered
N_NEIGHBOURS = 15
MIN_CLUSTER_SIZE = 10  # landmarks; the members of a smaller cluster are reassigned
N_MARKERS_PER_NAME = 2
_C_GENERATOR_LOCK = threading.Lock()


def cluster_leiden(
    points: np.ndarray, *, resolution: float, seed: int, refine: bool = True, rare_codes: np.ndarray | None = None
) -> np.ndarray:
    """Apply `cluster_graph` to the graph of `points` (n_cells, n_dimensions). `seed` also selects the landmarks."""
    from nichelens.models.analysis.embedding.knn import build_landmark_graph

    graph = build_landmark_graph(points, n_neighbours=N_NEIGHBOURS, max_landmarks=MAX_LANDMARKS, seed=seed)
    return cluster_graph(graph, resolution=resolution, seed=seed, refine=refine, rare_codes=rare_codes)


def cluster_graph(
    graph: LandmarkGraph, *, resolution: float, seed: int, refine: bool = True, rare_codes: np.ndarray | None = None
) -> np.ndarray:
    """Cluster the landmarks, and assign all other cells by majority vote of their nearest landmarks.

    Parameters
    ----------
    graph
        The nearest neighbours of the cells.
    resolution
        The resolution of the modularity. Higher values give more clusters.
    seed
        The seed of the node order.
    refine
        Whether to run Leiden's refinement step. Without it this is the Louvain method, which is faster.
    rare_codes
        The rare population of each cell, or -1. Each population gets a cluster, whatever `resolution` is.

    Returns
    -------
    Cluster codes of shape (n_cells,), numbered from 0 in order of decreasing size.
    """
    from sknetwork.clustering import Leiden, Louvain

    adjacency = sparse.csr_matrix(graph.to_adjacency(np.ones(graph.neighbours.shape)))
    algorithm = (Leiden if refine else Louvain)(
        resolution=resolution, modularity="newman", shuffle_nodes=True, random_state=seed, return_probs=False
    )
    with _C_GENERATOR_LOCK:
        ctypes.CDLL(None).srand(seed + 1)  # the refinement step calls rand() of the C library, not `random_state`
        landmark_codes = algorithm.fit_predict(adjacency + adjacency.T)
    is_in_small_cluster = np.bincount(landmark_codes)[landmark_codes] < MIN_CLUSTER_SIZE
    landmark_codes[is_in_small_cluster] = _compute_row_modes(landmark_codes[graph.neighbours[is_in_small_cluster]])
    codes = np.empty(graph.n_points, np.int32)
    codes[graph.landmark_indices] = landmark_codes
    codes[graph.other_indices] = _compute_row_modes(landmark_codes[graph.nearest_landmarks])
    if rare_codes is not None:
        _separate_populations(codes, rare_codes)
    _, consecutive_codes, sizes = np.unique(codes, return_inverse=True, return_counts=True)
    size_ranks = np.argsort(np.argsort(-sizes, kind="stable"))
    return size_ranks[consecutive_codes]


def name_clusters_by_markers(
    values: sparse.csr_array, codes: np.ndarray, gene_names: list[str], *, scale: ValueScale
) -> list[str]:
    """Name each cluster after its top marker genes, such as "Gfap/Aqp4". A repeated name becomes "Gfap/Aqp4 (2)".

    `values` is (n_cells, n_genes) expression on `scale`, and `codes` holds the cluster of each row.
    """
    clusters = build_groups_from_codes(codes)
    log_values = log_normalize(values, scale, compute_median_library_size(values.sum(axis=1)))
    means = (clusters.to_indicator_matrix() @ log_values).toarray() / np.maximum(clusters.sizes, 1)[:, None]
    mean_differences = means - (means.sum(axis=0) - means) / max(len(means) - 1, 1)
    excess_means = means - means.min(axis=0)
    specificity = excess_means / (excess_means.sum(axis=0) + 1e-9)
    scores = mean_differences * np.sqrt(specificity)
    top_gene_indices = np.argsort(-scores, axis=1, kind="stable")[:, :N_MARKERS_PER_NAME]
    names = ["/".join(gene_names[gene_index] for gene_index in row) for row in top_gene_indices]
    return [
        f"{name} ({n_repeats + 1})" if (n_repeats := names[:index].count(name)) else name
        for index, name in enumerate(names)
    ]


def _separate_populations(codes: np.ndarray, rare_codes: np.ndarray) -> None:
    """Give each population a cluster in `codes`. One that it dominates already is completed instead of being split."""
    for rare_code in range(rare_codes.max() + 1):
        members, sizes = np.flatnonzero(rare_codes == rare_code), np.bincount(codes)
        member_counts = np.bincount(codes[members], minlength=len(sizes))
        is_dominated = 2 * member_counts > sizes
        own_code = (member_counts * is_dominated).argmax() if is_dominated.any() else len(sizes)
        codes[members[~is_dominated[codes[members]]]] = own_code


def _compute_row_modes(votes: np.ndarray) -> np.ndarray:
    """Return the most frequent value of each row. A tie goes to the value that comes first in the row."""
    vote_counts = (votes[:, :, None] == votes[:, None, :]).sum(axis=2)
    return votes[np.arange(len(votes)), vote_counts.argmax(axis=1)]
