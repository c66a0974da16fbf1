"""Search all cells and all genes for populations that are too small for a PCA, or for a sample of cells, to contain.

A seed is a few outlying cells that share highly expressed genes, or that lie together far from all common states. It
is grown by a linear discriminant, and accepted if it has markers and a gap separates it from the most similar cells.
"""

from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from typing import ClassVar, NamedTuple

import numpy as np
from scipy import sparse

from nichelens.data.core.scales import ValueScale
from nichelens.models.analysis.embedding.discriminant import THRESHOLDS, split_at_gap
from nichelens.models.analysis.embedding.marker_excess import StateModel, assign_states
from nichelens.models.analysis.embedding.rare_seeds import SEED_SIZE, find_isolated_seeds, find_marker_seeds
from nichelens.models.analysis.embedding.seed_scheduling import is_new_seed, map_new_seeds
from nichelens.models.stats.ranking import find_highest
from nichelens.models.stats.sampling import subsample_indices

MIN_SIZE, MAX_FRACTION = 10, 0.01  # the size of a population, in cells and as a fraction of all cells
MIN_SEARCH_CELLS = round(MIN_SIZE / MAX_FRACTION)
MAX_MARKER_SEEDS, MAX_ISOLATED_SEEDS = 300, 60
MAX_MARKERS, MIN_MARKER_Z_SCORE = 40, 1.0
# The Euclidean norm of the mean z-scores of the strong markers must reach the minimum.
STRONG_MARKER_Z_SCORE, MIN_MARKER_NORM = 2.0, 5.5
MIN_MARKER_SUM = 11.0  # of all markers' mean z-scores; one or two moderate genes can have a gap between their counts
MIN_ISOLATED_MARKER_NORM = 4.0  # of all markers; cells that are isolated only by their few counts stay below it
MAX_EXPLAINED_FRACTION = 0.85  # of the markers' excess, by any one common state
MAX_PROFILE_CELLS = 200  # the members from which the markers are selected
MIN_POOL_SIZE, POOL_FACTOR = 1000, 4  # the discriminant is fitted on the members and on the most similar other cells
MAX_ITERATIONS, STABLE_FRACTION = 8, 0.1  # the growth ends once no more than this fraction of members changes
MAX_MARKER_GAP_RATIO, MAX_ISOLATED_GAP_RATIO = 0.3, 0.15  # cells in the gap per member
MAX_BATCH_SCORE = 0.25  # the median marker score of the members' batches, relative to that of the members


@dataclass(frozen=True)
class RarePopulations:
    """Disjoint rare populations.

    Attributes
    ----------
    codes
        The population of each searched cell, or -1.
    marker_indices
        The marker genes of each population, strongest first.
    """

    codes: np.ndarray
    marker_indices: list[np.ndarray]


def find_rare_populations(
    values: sparse.csr_array,
    cell_indices: np.ndarray,
    gene_mask: np.ndarray,
    points: np.ndarray,
    *,
    value_scale: ValueScale,
    seed: int,
    batch_codes: np.ndarray | None = None,
) -> RarePopulations:
    """Find the populations of `MIN_SIZE` cells to `MAX_FRACTION` of the cells that have their own marker genes.

    Parameters
    ----------
    values, value_scale
        The expression, with shape (n_cells, n_genes), and its scale.
    cell_indices
        The rows to search.
    gene_mask
        The mask of the genes to consider, with shape (n_genes,).
    points
        A representation that resolves the common cell types, with shape (len(cell_indices), n_dimensions).
    seed
        The seed of the samples on which the common cell states are fitted.
    batch_codes
        The batch of each searched cell. If given, genes that are raised in a whole batch define no population.
    """
    populations = RarePopulations(np.full(len(cell_indices), -1, np.int32), [])
    if len(cell_indices) < MIN_SEARCH_CELLS:
        return populations
    state_codes, squared_state_distances = assign_states(points, seed)
    model = StateModel.fit(values, cell_indices, gene_mask, state_codes, value_scale=value_scale, seed=seed)
    excess = model.compute_excess(np.arange(len(cell_indices)))
    marker_seeds, excess_by_gene = find_marker_seeds(excess), excess.tocsc()
    del excess
    arguments = model, excess_by_gene, points, squared_state_distances, batch_codes, populations
    _MarkerSearch(*arguments).grow_seeds(marker_seeds)
    _IsolationSearch(*arguments).grow_seeds(find_isolated_seeds(points, squared_state_distances))
    return populations


class _Candidate(NamedTuple):
    """A stable group of cells with a gap, its markers and their weights, and the marker score of every cell."""

    members: np.ndarray
    markers: np.ndarray
    weights: np.ndarray
    scores: np.ndarray


class _Growth(NamedTuple):
    """The initial members and the examined cells of each step on one seed, and the result if there is one."""

    steps: list[tuple[np.ndarray, np.ndarray]]
    candidate: _Candidate | None = None


@dataclass(frozen=True, eq=False)
class _Search:
    """The growth of seeds into `populations`. A subclass defines which cells are similar and which markers suffice."""

    max_seeds: ClassVar[int]
    max_gap_ratio: ClassVar[float]

    model: StateModel
    excess: sparse.csc_array
    points: np.ndarray
    squared_state_distances: np.ndarray
    batch_codes: np.ndarray | None
    populations: RarePopulations

    def has_sufficient_markers(self, weights: np.ndarray) -> bool:
        """Return whether markers with these mean z-scores can define a population."""
        raise NotImplementedError

    def expand_seed(self, members: np.ndarray, marker_scores: np.ndarray) -> np.ndarray:
        """Return the cells that resemble a seed, so that the rest of its population is not taken for its background."""
        raise NotImplementedError

    def select_pool(self, members: np.ndarray, marker_scores: np.ndarray, size: int) -> np.ndarray:
        """Return about `size` cells that are most similar to `members`."""
        raise NotImplementedError

    def grow_seeds(self, seeds: np.ndarray) -> None:
        """Grow the first `max_seeds` of the (n_seeds, SEED_SIZE) `seeds` whose cells were not examined before."""
        is_visited = self.populations.codes >= 0
        with closing(map_new_seeds(partial(self._grow_seed, is_visited=is_visited), seeds, is_visited)) as growths:
            for growth in islice(growths, self.max_seeds):
                self._commit_growth(growth, is_visited)

    def _grow_seed(self, seed_rows: np.ndarray, is_visited: np.ndarray) -> _Growth:
        """Alternate between selecting markers and members, without modifying `populations` or `is_visited`.

        Earlier seeds may be committed meanwhile. They only add cells to both, so an early return remains valid.
        """
        members, max_size = np.sort(seed_rows), MAX_FRACTION * len(is_visited)
        steps: list[tuple[np.ndarray, np.ndarray]] = []
        is_stable, gap_ratio = False, np.inf
        for iteration in range(MAX_ITERATIONS + 1):
            if not is_new_seed(seed_rows, is_visited) or self._is_assigned(members):
                return _Growth(steps)
            markers, weights = self._select_markers(members)
            if not self.has_sufficient_markers(weights):
                return _Growth(steps)
            if is_stable or iteration == MAX_ITERATIONS:
                break
            scores = self.excess[:, markers] @ weights
            expanded_members = members if iteration else np.union1d(members, self.expand_seed(members, scores))
            steps.append((members, expanded_members))
            if len(expanded_members) > max_size:
                return _Growth(steps)
            new_members, gap_ratio = self._discriminate(expanded_members, markers, scores)
            steps.append((members, new_members))
            if not SEED_SIZE <= len(new_members) <= max_size:
                return _Growth(steps)
            members = new_members
            is_stable = len(np.setxor1d(members, expanded_members)) <= STABLE_FRACTION * len(members)
        has_gap = is_stable and gap_ratio <= self.max_gap_ratio
        return _Growth(steps, _Candidate(members, markers, weights, scores) if has_gap else None)

    def _commit_growth(self, growth: _Growth, is_visited: np.ndarray) -> None:
        """Set the examined cells in `is_visited`, and add the candidate to `populations` if it qualifies."""
        for members, examined_rows in growth.steps:
            if self._is_assigned(members):
                return
            is_visited[examined_rows] = True
        if growth.candidate is None or self._is_assigned(growth.candidate.members):
            return
        members, markers, weights, scores = growth.candidate
        members = members[self.populations.codes[members] < 0]
        if len(members) < MIN_SIZE or self._is_mixture(members, markers, weights):
            return
        if not self._is_batch_effect(members, scores):
            self.populations.codes[members] = len(self.populations.marker_indices)
            self.populations.marker_indices.append(markers)

    def _is_assigned(self, members: np.ndarray) -> bool:
        """Return whether most of `members` belong to accepted populations."""
        return bool((self.populations.codes[members] >= 0).mean() > 0.5)

    def _select_markers(self, members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the genes with the highest mean z-scores in `members`, and those means."""
        z_scores = self.model.compute_mean_z_scores(subsample_indices(members, MAX_PROFILE_CELLS, 0))
        markers = np.argsort(-z_scores, kind="stable")[:MAX_MARKERS]
        markers = markers[z_scores[markers] > max(MIN_MARKER_Z_SCORE, 0.2 * z_scores.max())]
        return markers, z_scores[markers]

    def _is_mixture(self, members: np.ndarray, markers: np.ndarray, weights: np.ndarray) -> bool:
        """Return whether one common state has most of the markers' excess, as it does for doublets and spill-over."""
        rows, state_means = subsample_indices(members, MAX_PROFILE_CELLS, 0), self.model.means[:, markers]
        baseline = state_means[self.model.state_codes[rows]].mean(axis=0)
        excess = np.maximum(self.model.read_genes(rows, markers).mean(axis=0) - baseline, 1e-6)
        explained_fractions = np.average(((state_means - baseline) / excess).clip(0, 1), axis=1, weights=weights**2)
        return bool(explained_fractions.max() > MAX_EXPLAINED_FRACTION)

    def _is_batch_effect(self, members: np.ndarray, scores: np.ndarray) -> bool:
        if self.batch_codes is None:
            return False
        batches, max_score = np.unique(self.batch_codes[members]), MAX_BATCH_SCORE * np.median(scores[members])
        all_batches, batch_sizes = self._batch_counts
        high_score_count = np.isin(self.batch_codes[np.flatnonzero(scores > max_score)], batches).sum()
        if 2 * high_score_count != (cell_count := batch_sizes[np.isin(all_batches, batches)].sum()):
            return bool(2 * high_score_count > cell_count)  # the median is slow, and only a tie needs it
        return bool(np.median(scores[np.isin(self.batch_codes, batches)]) > max_score)

    @cached_property
    def _batch_counts(self) -> tuple[np.ndarray, np.ndarray]:
        return np.unique(np.asarray(self.batch_codes), return_counts=True)

    def _discriminate(self, members: np.ndarray, markers: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, float]:
        """Separate `members` from the most similar other cells. Return the new ones and the gap ratio."""
        pool_size = min(max(MIN_POOL_SIZE, POOL_FACTOR * len(members)), len(scores) // 2)
        pool = np.union1d(self.select_pool(members, scores, pool_size), members)
        features = np.hstack([self.model.read_genes(pool, markers), self.points[pool]], dtype=float)
        is_member, gap_ratio = split_at_gap(features, np.isin(pool, members))
        return pool[is_member], gap_ratio


class _MarkerSearch(_Search):
    """A search for populations with strong markers, which the representation need not contain."""

    max_seeds, max_gap_ratio = MAX_MARKER_SEEDS, MAX_MARKER_GAP_RATIO

    def has_sufficient_markers(self, weights: np.ndarray) -> bool:
        strong_norm = np.linalg.norm(weights[weights > STRONG_MARKER_Z_SCORE])
        return bool(strong_norm >= MIN_MARKER_NORM and weights.sum() >= MIN_MARKER_SUM)

    def expand_seed(self, members: np.ndarray, marker_scores: np.ndarray) -> np.ndarray:
        return np.flatnonzero(marker_scores > THRESHOLDS[-1] * np.median(marker_scores[members]))

    def select_pool(self, members: np.ndarray, marker_scores: np.ndarray, size: int) -> np.ndarray:
        pool = find_highest(marker_scores, size, lower_bound=0)
        if len(pool) == size:
            return pool
        # The markers are exclusive, so the cells of the same states are the most similar ones.
        is_similar = np.isin(self.model.state_codes, self.model.state_codes[members])
        return np.append(pool, subsample_indices(np.flatnonzero(is_similar), size, 0))


class _IsolationSearch(_Search):
    """A search for populations that lie apart in the representation. They need weaker markers, but a clearer gap."""

    max_seeds, max_gap_ratio = MAX_ISOLATED_SEEDS, MAX_ISOLATED_GAP_RATIO

    def has_sufficient_markers(self, weights: np.ndarray) -> bool:
        return bool(np.linalg.norm(weights) >= MIN_ISOLATED_MARKER_NORM)

    def expand_seed(self, members: np.ndarray, marker_scores: np.ndarray) -> np.ndarray:
        return np.flatnonzero(self._compute_squared_distances(members) < self.squared_state_distances)

    def select_pool(self, members: np.ndarray, marker_scores: np.ndarray, size: int) -> np.ndarray:
        return find_highest(-self._compute_squared_distances(members), size)

    @cached_property
    def _squared_norms(self) -> np.ndarray:
        return np.einsum("ij,ij->i", self.points, self.points)

    def _compute_squared_distances(self, members: np.ndarray) -> np.ndarray:
        centre = self.points[members].mean(axis=0)
        squared_distances = self.points @ (-2 * centre)
        squared_distances += self._squared_norms
        squared_distances += centre @ centre
        return squared_distances
