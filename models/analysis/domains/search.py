"""Search for the mixture with the best score, by random starts and by moves that split and merge components."""

from dataclasses import dataclass

import numpy as np

from nichelens.models.analysis.domains.mixture import MAX_ITERATIONS, TiedMixture
from nichelens.models.stats.distances import compute_squared_distances
from nichelens.models.stats.kmeans import fit_kmeans

MIN_FIT_CELLS, FIT_CELLS_PER_COMPONENT = 3000, 150
SPLIT_ITERATIONS = 8
POLISH_ITERATIONS = 10


@dataclass(frozen=True, eq=False)
class MixtureSearch:
    """Fits each candidate to a new sample of `points`, and scores it on all of them."""

    points: np.ndarray
    rng: np.random.Generator

    def find_best(
        self, n_components: int, *, n_starts: int, n_moves: int, smaller: TiedMixture | None = None
    ) -> TiedMixture:
        """Return the best mixture found. It has fewer than `n_components` only if few points are distinct.

        Parameters
        ----------
        n_starts
            The number of starts from k-means.
        n_moves
            The number of attempts to improve the best start by splitting one component and merging two.
        smaller
            A mixture with one component fewer, each of which is split to give one more start.
        """
        candidates = [self._start_from_kmeans(n_components) for _ in range(n_starts)]
        if smaller is not None:
            candidates += [self._split(smaller, component, MAX_ITERATIONS)[0] for component in range(len(smaller))]
        scores = [candidate.compute_score(self.points) for candidate in candidates]
        best_score, best = max(scores), candidates[int(np.argmax(scores))]
        for move in range(n_moves if len(best) > 1 else 0):
            candidate = self._split_and_merge(best, move % len(best))
            if (score := candidate.compute_score(self.points)) > best_score:
                best_score, best = score, candidate
        responsibilities = best.compute_responsibilities(self.points)
        return TiedMixture.from_responsibilities(self.points, responsibilities, POLISH_ITERATIONS)

    def _sample_points(self, n_components: int) -> np.ndarray:
        size = min(max(MIN_FIT_CELLS, FIT_CELLS_PER_COMPONENT * n_components), len(self.points))
        return self.points[self.rng.choice(len(self.points), size, replace=False)]

    def _start_from_kmeans(self, n_components: int) -> TiedMixture:
        sample = self._sample_points(n_components)
        codes = fit_kmeans(sample, n_components, self.rng)[1]
        responsibilities = np.eye(codes.max() + 1, dtype=np.float32)[:, codes]
        return TiedMixture.from_responsibilities(sample, responsibilities, MAX_ITERATIONS)

    def _split(self, mixture: TiedMixture, component: int, max_iterations: int) -> tuple[TiedMixture, np.ndarray]:
        """Return a mixture whose last component holds a part of `component`, and the sample that it was fitted to."""
        sample = self._sample_points(len(mixture))
        responsibilities = mixture.compute_responsibilities(sample)
        responsibilities = np.vstack([responsibilities, np.zeros(len(sample), np.float32)])
        if len(rows := np.flatnonzero(responsibilities.argmax(axis=0) == component)):
            moved_rows = rows[fit_kmeans(mixture.whiten(sample[rows]), 2, self.rng)[1] == 1]
            responsibilities[-1, moved_rows] = responsibilities[component, moved_rows]
            responsibilities[component, moved_rows] = 0
        return TiedMixture.from_responsibilities(sample, responsibilities, max_iterations), sample

    def _split_and_merge(self, mixture: TiedMixture, component: int) -> TiedMixture:
        larger, sample = self._split(mixture, component, SPLIT_ITERATIONS)
        costs = _estimate_merge_costs(larger)
        costs[component, -1] = costs[-1, component] = np.inf  # this merge would undo the split
        retained, removed = np.unravel_index(costs.argmin(), costs.shape)
        responsibilities = larger.compute_responsibilities(sample)
        responsibilities[retained] += responsibilities[removed]
        return TiedMixture.from_responsibilities(sample, np.delete(responsibilities, removed, axis=0), MAX_ITERATIONS)


def _estimate_merge_costs(mixture: TiedMixture) -> np.ndarray:
    """Return the log-likelihood that merging each pair of components would lose, if they did not overlap."""
    means, weights = mixture.whiten(mixture.means), mixture.weights
    totals = weights[:, None] + weights
    entropy_changes = weights * np.log(weights / totals)
    costs = np.log1p(weights[:, None] * weights / totals * compute_squared_distances(means, means)) / 2
    costs += entropy_changes + entropy_changes.T
    np.fill_diagonal(costs, np.inf)
    return costs
