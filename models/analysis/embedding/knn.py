"""The k-nearest-neighbour graph of a sample of points, and the nearest sampled points of all others."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import sparse

from nichelens.data.core.groups import build_groups_from_codes
from nichelens.data.runtime.parallel import parallel_map
from nichelens.models.analysis.embedding.brute_force import BruteForceIndex
from nichelens.models.stats.sampling import subsample_indices

N_NEAREST_LANDMARKS = 5  # per point that is not a landmark
N_HUBS = 400  # landmarks that serve as the centroids of an inverted file index
N_HUBS_PER_LANDMARK = 10
MAX_QUERY_CHUNKS, MIN_CHUNK_QUERIES = 16, 256  # fixed, so that rounding errors do not depend on the number of threads


@dataclass(frozen=True)
class LandmarkGraph:
    """The kNN graph of a random sample of points, the landmarks, and the nearest landmarks of all other points.

    Attributes
    ----------
    landmark_indices, other_indices
        The row indices of the landmarks and of the other points, with shapes (n_landmarks,) and (n_others,).
    neighbours, distances
        Each landmark's nearest other landmarks, closest first, and their Euclidean distances. Both have
        shape (n_landmarks, n_neighbours).
    nearest_landmarks
        The nearest landmarks, with shape (n_others, N_NEAREST_LANDMARKS). Like `neighbours`, these index
        `landmark_indices`.
    """

    landmark_indices: np.ndarray
    neighbours: np.ndarray
    distances: np.ndarray
    other_indices: np.ndarray
    nearest_landmarks: np.ndarray

    @property
    def n_points(self) -> int:
        return len(self.landmark_indices) + len(self.other_indices)

    def to_adjacency(self, edge_weights: np.ndarray) -> sparse.csr_array:
        """Return the directed (n_landmarks, n_landmarks) graph. `edge_weights` has the shape of `neighbours`."""
        n_landmarks, n_neighbours = self.neighbours.shape
        indptr = np.arange(n_landmarks + 1) * n_neighbours
        return sparse.csr_array((edge_weights.ravel(), self.neighbours.ravel(), indptr), (n_landmarks, n_landmarks))


def build_landmark_graph(points: np.ndarray, *, n_neighbours: int, max_landmarks: int, seed: int) -> LandmarkGraph:
    """Build a graph of bounded size, so that the cost of graph methods is linear in the number of points.

    Parameters
    ----------
    points
        The coordinates, with shape (n_points, n_dimensions).
    n_neighbours
        The number of neighbours of each landmark, not counting itself.
    max_landmarks
        The sample size. If there are no more points than this, all of them are landmarks.
    seed
        The seed of the sample.
    """
    landmark_indices = subsample_indices(np.arange(len(points)), max_landmarks, seed)
    other_indices = np.delete(np.arange(len(points)), landmark_indices)
    landmarks = points[landmark_indices]
    neighbours = find_nearest_neighbours(landmarks, landmarks, n_neighbours + 1)
    # With duplicate points, a landmark can be at any rank in its own row or be missing from it.
    is_self = neighbours == np.arange(len(landmarks))[:, None]
    is_self[~is_self.any(axis=1), -1] = True
    neighbours = neighbours[~is_self].reshape(len(landmarks), -1)
    distances = np.empty(neighbours.shape, np.result_type(landmarks, np.float32))
    for rank, indices in enumerate(neighbours.T):  # all ranks at once would take gigabytes in 300 dimensions
        distances[:, rank] = np.linalg.norm(landmarks[indices] - landmarks, axis=1)
    order = np.argsort(distances, axis=1, kind="stable")
    neighbours, distances = np.take_along_axis(neighbours, order, axis=1), np.take_along_axis(distances, order, axis=1)
    nearest_landmarks = np.empty((0, N_NEAREST_LANDMARKS), int)
    if len(other_indices):
        nearest_landmarks = _find_nearest_landmarks(points, landmarks, neighbours)[other_indices]
    return LandmarkGraph(landmark_indices, neighbours, distances, other_indices, nearest_landmarks)


def find_nearest_neighbours(candidates: np.ndarray, queries: np.ndarray, n_neighbours: int) -> np.ndarray:
    """Return the (n_queries, n_neighbours) row indices of the nearest `candidates`, closest first, by exact search."""
    query_chunks = np.array_split(queries, min(MAX_QUERY_CHUNKS, -(-len(queries) // MIN_CHUNK_QUERIES)))
    find_neighbours = partial(BruteForceIndex(candidates).find_neighbours, n_neighbours=n_neighbours)
    return np.concatenate(parallel_map(find_neighbours, query_chunks))


def _find_nearest_landmarks(points: np.ndarray, landmarks: np.ndarray, landmark_neighbours: np.ndarray) -> np.ndarray:
    """Search approximately: each point is compared only with the landmarks around its nearest hub."""
    hub_indices = np.linspace(0, len(landmarks) - 1, min(N_HUBS, len(landmarks))).astype(int)
    hubs = landmarks[hub_indices]
    landmark_hubs = find_nearest_neighbours(hubs, landmarks, N_HUBS_PER_LANDMARK)
    points_by_hub = build_groups_from_codes(find_nearest_neighbours(hubs, points, 1)[:, 0], len(hubs))
    entries_by_hub = build_groups_from_codes(landmark_hubs.ravel(), len(hubs))
    nearest_landmarks = np.empty((len(points), N_NEAREST_LANDMARKS), np.int32)

    def search_hub(hub_index: int, entry_indices: np.ndarray, point_indices: np.ndarray) -> None:
        candidate_indices = np.union1d(entry_indices // landmark_hubs.shape[1], landmark_neighbours[hub_index])
        searcher = BruteForceIndex(landmarks[candidate_indices])
        nearest_landmarks[point_indices] = candidate_indices[
            searcher.find_neighbours(points.take(point_indices, axis=0), N_NEAREST_LANDMARKS)
        ]

    parallel_map(search_hub, hub_indices, entries_by_hub.iter_members(), points_by_hub.iter_members())
    return nearest_landmarks
