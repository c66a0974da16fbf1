"""Exact k-nearest-neighbour search by matrix multiplication, for spaces with too many dimensions for a k-d tree."""

import numba
import numpy as np

CANDIDATE_BLOCK_SIZE = 1024
MAX_BLOCK_ENTRIES = 96 * CANDIDATE_BLOCK_SIZE  # scores that are computed at a time; they fit the CPU cache
GROUP_SIZE = 16  # consecutive candidates, which a query skips unless their minimum score is low enough
PADDING_SCORE = np.finfo(np.float32).max


class BruteForceIndex:
    """The candidates of an exact Euclidean search.

    For a query q, the score |c|²/2 - q·c ranks the candidates c as their distance does. It is one dot product of
    the augmented vectors (q, 1) and (-c, |c|²/2).
    """

    def __init__(self, candidates: np.ndarray) -> None:
        self._n_candidates, n_dimensions = candidates.shape
        self._centre = candidates.mean(axis=0, dtype=np.float64)  # centring limits float32 cancellation
        negated_candidates = np.subtract(self._centre, candidates, dtype=np.float32)
        augmented = np.zeros((-(-len(candidates) // GROUP_SIZE) * GROUP_SIZE, n_dimensions + 1), np.float32)
        augmented[: len(candidates), :-1], augmented[:, -1] = negated_candidates, PADDING_SCORE
        augmented[: len(candidates), -1] = np.einsum("ij,ij->i", negated_candidates, negated_candidates) / 2
        self._augmented_candidates = augmented

    def find_neighbours(self, queries: np.ndarray, n_neighbours: int) -> np.ndarray:
        """Return the (n_queries, n_neighbours) indices of the nearest candidates, by distance and then by index."""
        candidates = self._augmented_candidates
        neighbours = np.zeros((len(queries), min(n_neighbours, self._n_candidates)), np.int32)
        block_size = MAX_BLOCK_ENTRIES // min(len(candidates), CANDIDATE_BLOCK_SIZE)
        for query_start in range(0, len(queries), block_size):
            rows = slice(query_start, query_start + block_size)
            augmented_queries = np.ones((len(neighbours[rows]), candidates.shape[1]), np.float32)
            augmented_queries[:, :-1] = queries[rows] - self._centre
            best_scores = np.full(neighbours[rows].shape, np.inf, np.float32)
            for start in range(0, len(candidates), CANDIDATE_BLOCK_SIZE):
                scores = candidates[start : start + CANDIDATE_BLOCK_SIZE] @ augmented_queries.T
                _merge_scores(scores.reshape(-1, GROUP_SIZE, scores.shape[1]), start, best_scores, neighbours[rows])
        return neighbours


@numba.njit(cache=True, nogil=True)
def _merge_scores(scores: np.ndarray, offset: int, best_scores: np.ndarray, best_indices: np.ndarray) -> None:
    """Insertion-sort `scores` (n_groups, GROUP_SIZE, n_queries) into `best_scores` (n_queries, n_neighbours).

    `best_indices` receives the candidates' indices, which start at `offset`.
    """
    (n_groups, _, n_queries), last_rank = scores.shape, best_scores.shape[1] - 1
    minima = np.empty((n_groups, n_queries), np.float32)
    for group in range(n_groups):
        for query in range(n_queries):  # this loop is vectorized
            minimum = scores[group, 0, query]
            for member in range(1, GROUP_SIZE):
                minimum = min(minimum, scores[group, member, query])
            minima[group, query] = minimum
    bounds = np.full(n_queries, np.inf, np.float32)
    if offset == 0 and last_rank < n_groups:
        bounds = _select_rank(minima, last_rank)  # there are enough scores up to this bound
    for query in range(n_queries):
        bound = min(bounds[query], best_scores[query, last_rank])
        for group in range(n_groups):
            if minima[group, query] <= bound:
                for member in range(GROUP_SIZE):
                    score, rank = scores[group, member, query], last_rank
                    if score <= bound and score < best_scores[query, rank]:
                        while rank and best_scores[query, rank - 1] > score:
                            best_scores[query, rank] = best_scores[query, rank - 1]
                            best_indices[query, rank] = best_indices[query, rank - 1]
                            rank -= 1
                        best_scores[query, rank] = score
                        best_indices[query, rank] = offset + group * GROUP_SIZE + member
                        bound = min(bound, best_scores[query, last_rank])


@numba.njit
def _select_rank(values: np.ndarray, rank: int) -> np.ndarray:
    """Return `np.sort(values, axis=0)[rank]`, by an insertion sort that is vectorized across the columns."""
    lowest, pending = np.full((rank + 1, values.shape[1]), np.inf, np.float32), np.empty(values.shape[1], np.float32)
    for row in range(len(values)):
        for column in range(len(pending)):
            pending[column] = values[row, column]
        for index in range(min(row, rank) + 1):
            for column in range(len(pending)):
                first, second = lowest[index, column], pending[column]
                lowest[index, column], pending[column] = min(first, second), max(first, second)
    return lowest[rank]
