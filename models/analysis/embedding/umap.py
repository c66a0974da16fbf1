"""UMAP (McInnes et al. 2018) of a sample of landmark cells, with all other cells interpolated between landmarks."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from nichelens.data.runtime.parallel import parallel_map
from nichelens.data.runtime.progress import Progress
from nichelens.models.analysis.embedding.clustering import MAX_LANDMARKS
from nichelens.models.analysis.embedding.islands import insert_islands, is_island
from nichelens.models.analysis.embedding.knn import LandmarkGraph, build_landmark_graph
from nichelens.models.analysis.embedding.umap_optimizer import optimize_embedding

MAX_ISLAND_LANDMARKS = 500
N_NEIGHBOURS = 15  # including the cell itself, as in umap-learn
BLOCK_SIZE = 10_000  # cells that are interpolated at a time
MAX_INTERPOLATION_DISTANCE = 2.0  # embedding units; landmarks farther apart count as separate groups


def compute_umap(
    points: np.ndarray, *, seed: int, progress: Progress, max_landmarks: int = MAX_LANDMARKS
) -> np.ndarray:
    """Embed (n_cells, n_dimensions) `points` in two dimensions, and return (n_cells, 2) float32 coordinates."""
    graph = build_landmark_graph(points, n_neighbours=N_NEIGHBOURS - 1, max_landmarks=max_landmarks, seed=seed)
    return embed_graph(graph, points[graph.landmark_indices], seed=seed, progress=progress)


def embed_graph(graph: LandmarkGraph, landmark_points: np.ndarray, *, seed: int, progress: Progress) -> np.ndarray:
    """Return the (n_points, 2) float32 coordinates, from the first `N_NEIGHBOURS - 1` neighbours in `graph`."""
    ranks = np.s_[:, : N_NEIGHBOURS - 1]
    graph = replace(graph, neighbours=graph.neighbours[ranks].copy(), distances=graph.distances[ranks])
    embedding = _initialize_embedding(landmark_points, seed)
    optimize_embedding(embedding, _build_fuzzy_simplicial_set(graph), seed, progress)
    coordinates = np.empty((graph.n_points, 2), np.float32)
    coordinates[graph.landmark_indices] = embedding

    def interpolate_block(start: int) -> None:
        block = slice(start, start + BLOCK_SIZE)
        landmark_coordinates = embedding.view(np.complex64)[:, 0].take(graph.nearest_landmarks[block].T)
        coordinates.view(np.complex64)[graph.other_indices[block], 0] = _interpolate_coordinates(landmark_coordinates)

    parallel_map(interpolate_block, range(0, len(graph.other_indices), BLOCK_SIZE))
    return coordinates


def separate_rare_populations(
    coordinates: np.ndarray, rare_codes: np.ndarray, rare_points: np.ndarray, *, seed: int
) -> None:
    """Embed each rare population that forms no island by itself, and move it beside the cells that it resembles.

    Parameters
    ----------
    coordinates
        The embedding, with shape (n_cells, 2). It is modified in place.
    rare_codes
        The rare population of each cell, or -1.
    rare_points
        The representation of the cells whose code is not -1.
    seed
        The seed of each population's embedding.
    """
    rare_rows, islands = np.flatnonzero(rare_codes >= 0), []
    for code in range(rare_codes.max() + 1):
        if not is_island(coordinates, rare_codes == code):
            is_member = rare_codes[rare_rows] == code
            points = rare_points[is_member]
            layout = compute_umap(points, seed=seed, progress=Progress(), max_landmarks=MAX_ISLAND_LANDMARKS)
            islands.append((rare_rows[is_member], layout))
    insert_islands(coordinates, islands)


def _build_fuzzy_simplicial_set(graph: LandmarkGraph) -> sparse.csr_array:
    """Return UMAP's symmetric edge weights. Each point's bandwidth makes its outgoing weights sum to log2(k)."""
    target_sum = np.log2(graph.neighbours.shape[1] + 1)
    excess_distances = graph.distances - graph.distances[:, :1]
    bandwidths = excess_distances.mean(axis=1, keepdims=True) + 1e-12
    for step in 4 * 0.5 ** np.arange(16):  # bisection on the log bandwidth
        is_too_wide = np.exp(-excess_distances / bandwidths).sum(axis=1, keepdims=True) > target_sum
        bandwidths *= np.exp(np.where(is_too_wide, -step, step))
    directed_graph = graph.to_adjacency(np.exp(-excess_distances / bandwidths))
    return directed_graph + directed_graph.T - directed_graph * directed_graph.T


def _initialize_embedding(points: np.ndarray, seed: int) -> np.ndarray:
    """Return the first two principal components with jitter, so that the embedding retains global structure."""
    centred_points = points - points.mean(axis=0)
    scores = centred_points @ np.linalg.eigh(centred_points.T @ centred_points)[1][:, ::-1][:, :2]
    jitter = np.random.default_rng(seed).normal(0, 1e-2, (len(points), 2))
    return (scores * (10 / (np.abs(scores).max() or 1)) + jitter).astype(np.float32)


def _interpolate_coordinates(landmark_coordinates: np.ndarray) -> np.ndarray:
    """Average complex coordinates (n_landmarks, n_cells) over the landmarks near each cell's medoid landmark.

    A plain mean over landmarks from two separate groups would fall in the gap between them.
    """
    medoid_ranks = np.abs(landmark_coordinates[:, None] - landmark_coordinates).sum(axis=0).argmin(axis=0)
    medoids = np.take_along_axis(landmark_coordinates, medoid_ranks[None], axis=0)
    is_near_medoid = np.abs(landmark_coordinates - medoids) < MAX_INTERPOLATION_DISTANCE
    return (landmark_coordinates * is_near_medoid).sum(axis=0) / is_near_medoid.sum(axis=0, dtype=np.float32)
