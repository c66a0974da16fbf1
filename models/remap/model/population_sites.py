"""Map the cells of a rare population to the reference's cells of that population.

The network sees a few dozen cells among a million too seldom to learn where they lie, and maps them like the common
type that they resemble.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from nichelens.models.alignment.states import StateClustering
from nichelens.models.remap.inputs.query import MappingQuery
from nichelens.models.remap.model.posterior import Posterior, Sites
from nichelens.models.remap.model.tile_kernels import MIN_PROBABILITY

MAX_POPULATION_SIZE = 300  # reference cells; the network learns a larger population, and the gradients within it
MIN_STATE_SHARE = 0.5  # a common state of which a population has more counts as a part of it
SITE_WEIGHT = 0.2  # of a cell's displayed position in its point estimate, which keeps cells from coinciding


@dataclass(frozen=True, eq=False)
class PopulationSites:
    """Where the reference has each of its rare populations.

    Attributes
    ----------
    state_indices
        The expression state of each population. Shape (n_populations,).
    state_populations
        The population of each state, or -1. In a small reference, a population also forms common states, which are
        parts of it. Shape (n_states,).
    tile_probabilities
        The fraction of each population's cells in each tile. Shape (n_populations, n_tiles).
    centroids, radii
        The mean position (n_populations, n_axes) of each population, and its cells' root mean square distance from it.
    """

    state_indices: np.ndarray
    state_populations: np.ndarray
    tile_probabilities: np.ndarray
    centroids: np.ndarray
    radii: np.ndarray

    @classmethod
    def fit(cls, clustering: StateClustering, sites: Sites, n_tiles: int) -> PopulationSites | None:
        """Locate the populations of the reference's `clustering` among its `sites`. Return None if there are none."""
        populations = enumerate(clustering.cells.list_population_rows(), clustering.n_common_states)
        rows_by_state = {state: rows for state, rows in populations if len(rows) <= MAX_POPULATION_SIZE}
        if not rows_by_state:
            return None
        state_populations = np.full(len(clustering.states), -1)
        for index, (state, rows) in enumerate(rows_by_state.items()):
            is_part = clustering.compute_group_shares(rows, len(rows)) > MIN_STATE_SHARE
            state_populations[[state, *np.flatnonzero(is_part)]] = index
        members = list(map(sites.select_rows, rows_by_state.values()))
        tile_counts = np.stack([np.bincount(cells.tile_indices, minlength=n_tiles) for cells in members])
        return cls(
            state_indices=np.array(list(rows_by_state)),
            state_populations=state_populations,
            tile_probabilities=np.maximum(
                tile_counts / tile_counts.sum(axis=1, keepdims=True), MIN_PROBABILITY, dtype=np.float32
            ),
            centroids=np.stack([cells.positions.mean(axis=0) for cells in members]),
            radii=np.sqrt([cells.positions.var(axis=0).sum() for cells in members]),
        )

    def wrap_posterior_function(
        self, compute_posterior: Callable[[slice], Posterior], query: MappingQuery
    ) -> Callable[[slice], Posterior]:
        """Return a function of rows of `query` that replaces the posterior of the populations' cells.

        A cell belongs to a population if its own rare population in the query matches that one. Otherwise, as in a
        query with too few such cells to form one, its states must have a posterior probability above one half.
        """
        matched_indices, proportions = (
            self._match_cells(query),
            query.aligned_cells.alignment.reference_states.proportions,
        )
        is_part = self.state_populations[:, None] == np.arange(len(self.state_indices))
        part_proportions = (is_part * proportions[:, None]).astype(np.float32)

        def compute_rows(rows: slice) -> Posterior:
            posterior = compute_posterior(rows)
            probabilities, likelihoods = posterior.tile_probabilities, posterior.state_likelihoods
            weights = np.asarray(likelihoods @ part_proportions)
            is_probable = 2 * weights.max(axis=1) > np.asarray(likelihoods @ proportions.astype(np.float32))
            indices = np.where(is_probable & (matched_indices[rows] < 0), weights.argmax(axis=1), matched_indices[rows])
            if len(members := np.flatnonzero(indices >= 0)):
                probabilities[members] = self.tile_probabilities[indices[members]]
                is_own_state = self.state_indices[indices[members], None] == np.arange(len(proportions))
                likelihoods[members] = np.where(is_own_state, 1, MIN_PROBABILITY)
            return Posterior(probabilities, likelihoods, indices)

        return compute_rows

    def refine_positions(
        self, positions: np.ndarray, layout_positions: np.ndarray, population_indices: np.ndarray, max_radius: float
    ) -> np.ndarray:
        """Return the point estimates `positions`, with the cells of populations within `max_radius` at their centroid.

        Such a niche is smaller than the tiles, from whose centres the other point estimates are computed.
        """
        is_compact = (population_indices >= 0) & (self.radii[population_indices] < max_radius)
        targets = (1 - SITE_WEIGHT) * self.centroids[population_indices] + SITE_WEIGHT * layout_positions
        return np.where(is_compact[:, None], targets, positions)

    def compute_spread_factors(self, population_indices: np.ndarray, tile_spacing: float) -> np.ndarray:
        """Return the factor (n_cells,) on each cell's spread within its tiles. It is below 1 in a smaller niche."""
        factors = np.minimum(self.radii[population_indices] / tile_spacing, 1)
        return np.where(population_indices >= 0, factors, 1).astype(np.float32)

    def _match_cells(self, query: MappingQuery) -> np.ndarray:
        """Return the index of the population that each cell's rare population matches, or -1."""
        indices = np.full(len(query), -1, np.int32)
        population_rows = query.aligned_cells.cells.list_population_rows()
        for rows, state in zip(population_rows, query.population_match.candidate_indices, strict=True):
            indices[rows] = self.state_populations[state] if state >= 0 else -1
        return indices
