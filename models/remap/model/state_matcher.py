"""Predict a cell's tile from the reference states that it matches after the platforms are aligned.

The tile classifier reads fine differences in expression, which do not carry over to another technology. The match of
denoised states is coarser, but does.
"""

from dataclasses import dataclass, replace
from itertools import batched

import numpy as np

from nichelens.data.runtime.parallel import parallel_map
from nichelens.models.alignment.aligned_cells import AlignedCells, align_query
from nichelens.models.alignment.cells import ObservedCells
from nichelens.models.alignment.matching import MATCH_TEMPERATURE
from nichelens.models.alignment.states import ExpressionStates, StateClustering
from nichelens.models.remap.inputs.covariance import average_over_neighbours, find_neighbour_indices
from nichelens.models.remap.inputs.reference import SpatialReference
from nichelens.models.remap.model.posterior import Posterior
from nichelens.models.stats.arrays import sum_rows_by_group
from nichelens.models.stats.categorical import softmax
from nichelens.models.stats.distances import normalize_rows

MAX_PENDING_BLOCKS = 32  # blocks of cells whose tile counts are in memory together
N_NICHE_NEIGHBOURS = 20
NICHE_WEIGHT = 2.0  # of the neighbours' mean scores, relative to the cell's own
# The library size at which niche states and expression states have equal weight. A few dozen transcripts show a cell's
# type, but not where within that type it belongs.
HALF_NICHE_LIBRARY_SIZE = 80.0
DENSITY_EXPONENT = 0.5  # how far the prior discounts a type's abundance, which dissociation changes
TYPE_BANDWIDTH = 0.15  # the difference in cosine similarity within which states count as one type


@dataclass(frozen=True, eq=False)
class StateMatcher:
    """The distribution of the reference's states over its tiles.

    Attributes
    ----------
    state_tiles
        The probability of each tile, given each expression state. Shape (n_states, n_tiles).
    niche_states, niche_tiles
        The same for clusters of cells that are alike in both their own and their neighbours' expression. Noise and
        spill-over shape these less, so their means tell layers and regions apart.
    """

    state_tiles: np.ndarray
    niche_states: ExpressionStates
    niche_tiles: np.ndarray

    @classmethod
    def fit(
        cls,
        reference: SpatialReference,
        clustering: StateClustering,
        tile_indices: np.ndarray,
        n_tiles: int,
        rng: np.random.Generator,
    ) -> StateMatcher:
        """Fit to the `clustering` and the `tile_indices` (n_cells,) of the cells of `reference`."""
        # Deconvolution across technologies is noisy, and a whole spot already describes a niche.
        spots = reference.spot_expression
        cells = clustering.without_populations().cells if spots is None else ObservedCells.from_expression(spots, rng)
        niches = StateClustering.fit(replace(cells, scores=_compute_niche_scores(cells, reference)), rng)
        state_tiles, niche_tiles = (_count_tiles(states, tile_indices, n_tiles) for states in (clustering, niches))
        return cls(state_tiles, niches.states, niche_tiles)

    def match_query(self, query: AlignedCells) -> MatchedQuery:
        """Align `query`, which is aligned to the expression states, to the niche states too."""
        return MatchedQuery(self, query, align_query(self.niche_states, query.clustering))


@dataclass(frozen=True, eq=False)
class MatchedQuery:
    """One query, aligned to the expression states and to the niche states of `matcher`."""

    matcher: StateMatcher
    by_state: AlignedCells
    by_niche: AlignedCells

    def compute_posterior(self, rows: slice) -> Posterior:
        state_probabilities, likelihoods = _match_states(self.by_state, rows)
        niche_probabilities, _ = _match_states(self.by_niche, rows)
        niche_weights = 1 / (1 + (HALF_NICHE_LIBRARY_SIZE / self.by_state.cells.library_sizes[rows, None]) ** 2)
        tile_probabilities = (1 - niche_weights) * (state_probabilities @ self.matcher.state_tiles)
        tile_probabilities += niche_weights * (niche_probabilities @ self.matcher.niche_tiles)
        return Posterior(tile_probabilities, likelihoods)


def _compute_niche_scores(cells: ObservedCells, reference: SpatialReference) -> np.ndarray:
    """Return each cell's own scores followed by its neighbours' mean scores, scaled to unit length."""
    scores = cells.expression.to_device(cells.scores)
    neighbours = find_neighbour_indices(reference.positions, reference.coordinate_systems, N_NICHE_NEIGHBOURS)
    niche_scores = np.empty((len(scores), 2 * scores.shape[1]), np.float32)

    def fill_block(rows: slice) -> None:
        neighbour_means = average_over_neighbours(scores, neighbours[rows], NICHE_WEIGHT)
        niche_scores[rows] = normalize_rows(np.hstack([scores[rows], neighbour_means]))

    parallel_map(fill_block, cells.expression.list_block_rows())
    return niche_scores


def _match_states(query: AlignedCells, rows: slice) -> tuple[np.ndarray, np.ndarray]:
    """Return the probabilities and the relative likelihoods (n_rows, n_states) of the reference's states."""
    states = query.alignment.reference_states
    state_points = query.alignment.embed_reference_states(states)
    abundance = np.exp((state_points @ state_points.T - 1) / TYPE_BANDWIDTH) @ states.proportions
    likelihoods = softmax(query.compute_points(rows) @ (state_points.T / np.float32(MATCH_TEMPERATURE)))
    weights = likelihoods * (states.proportions / abundance**DENSITY_EXPONENT)
    return weights / weights.sum(axis=1, keepdims=True), likelihoods


def _count_tiles(clustering: StateClustering, tile_indices: np.ndarray, n_tiles: int) -> np.ndarray:
    """Return the probabilities (n_states, n_tiles) of the tiles, given each state. All are positive."""

    def count_block(rows: slice) -> np.ndarray:
        return sum_rows_by_group(clustering.compute_block_memberships(rows), tile_indices[rows], n_tiles)

    counts = np.full((n_tiles, len(clustering.states)), 1e-6, np.float32)
    for blocks in batched(clustering.cells.expression.list_block_rows(), MAX_PENDING_BLOCKS, strict=False):
        counts += sum(parallel_map(count_block, blocks))
    return (counts / counts.sum(axis=0)).T
