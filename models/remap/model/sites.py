"""Sample positions beside the cells of the reference, either independently or so that they form a plausible tissue."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.constants import golden_ratio
from scipy.spatial import KDTree

from nichelens.data.core.groups import Groups
from nichelens.models.remap.model.layout_assignment import SiteAssignment
from nichelens.models.remap.model.posterior import Posterior, Sites
from nichelens.models.remap.model.tile_probabilities import (
    accumulate_weights,
    compute_moments,
    find_quantiles,
    sample_columns,
)

SECTION_GAP = 0.1  # between sections that are displayed side by side, relative to the largest section


@dataclass(frozen=True, eq=False)
class PositionSampler:
    """Samples a tile, and then a position next to a reference cell of a similar expression state in that tile.

    Attributes
    ----------
    positions
        The reference cells' positions, sorted by tile and then by state. Shape (n_reference_cells, n_axes).
    cell_counts
        The number of reference cells of each tile and state. Shape (n_tiles, n_states).
    cell_spacing
        The median distance from a reference cell to its nearest neighbour.
    """

    positions: np.ndarray
    cell_counts: np.ndarray
    cell_spacing: float

    @classmethod
    def from_sites(cls, sites: Sites, n_tiles: int, n_states: int) -> PositionSampler:
        """Index the `sites` of the reference's cells."""
        positions = sites.positions
        bin_indices = np.ravel_multi_index((sites.tile_indices, sites.state_indices), (n_tiles, n_states))
        tree = KDTree(positions, leafsize=64, balanced_tree=False, compact_nodes=False)  # the fastest to build
        distances = tree.query(positions[:: math.ceil(len(positions) / 2000)], 2)[0][:, 1]
        cell_counts = np.bincount(bin_indices, minlength=n_tiles * n_states).reshape(n_tiles, n_states).astype(np.int32)
        return cls(positions[np.argsort(bin_indices, kind="stable")], cell_counts, float(np.median(distances)))

    @cached_property
    def _bin_offsets(self) -> np.ndarray:
        """The first row of `positions` for each tile and state. Shape (n_tiles, n_states)."""
        return (np.cumsum(self.cell_counts) - self.cell_counts.ravel()).reshape(self.cell_counts.shape)

    @cached_property
    def _tile_positions(self) -> np.ndarray:
        """The position of one cell in each tile. Unlike a tile's centre, it moves with `arrange_side_by_side`."""
        middle_rows = self._bin_offsets[:, 0] + self.cell_counts.sum(axis=1) // 2
        return self.positions.take(middle_rows, axis=0, mode="clip")

    @cached_property
    def _tile_order(self) -> np.ndarray:
        """The indices of the tiles that have cells, in spatial order."""
        tile_order = KDTree(self._tile_positions, leafsize=1).indices
        return tile_order[self.cell_counts.any(axis=1)[tile_order]]

    def sample_positions(self, posterior: Posterior, n_samples: int, rng: np.random.Generator) -> np.ndarray:
        """Return independent posterior samples of the shape (n_samples, n_cells, n_axes)."""
        tile_samples = self._tile_order[np.asarray(sample_columns(self._accumulate_tiles(posterior), n_samples, rng))]
        return np.stack([self._sample_sites(tile_indices, posterior, rng).positions for tile_indices in tile_samples])

    def sample_layout(self, posterior: Posterior, rng: np.random.Generator) -> Sites:
        """Return a site for each cell. Together they have the density and the anatomy of a tissue."""
        sites = self._sample_sites(self._sample_stratified_tiles(posterior, rng), posterior, rng)
        means, variances = compute_moments(posterior.tile_probabilities, self._tile_positions)
        scales = (2 * (variances + self.cell_spacing**2) + 1e-12).astype(np.float32)
        return SiteAssignment(sites, posterior, means, scales).exchange_sites(rng)

    def _accumulate_tiles(self, posterior: Posterior) -> np.ndarray:
        return accumulate_weights(posterior.tile_probabilities, self._tile_order)

    def _sample_stratified_tiles(self, posterior: Posterior, rng: np.random.Generator) -> np.ndarray:
        """Sample each cell's tile so that similar cells cover their common distribution without clumps or gaps.

        Cells in order of their state take quantiles from a low-discrepancy sequence, over tiles in spatial order.
        """
        cumulative_weights = self._accumulate_tiles(posterior)
        ranks = np.argsort(np.argsort(posterior.state_likelihoods.argmax(axis=1), kind="stable"))
        thresholds = ((rng.random() + ranks * golden_ratio) % 1)[:, None] * cumulative_weights[:, -1:]
        return self._tile_order[np.asarray(find_quantiles(cumulative_weights, thresholds))[:, 0]]

    def _sample_sites(self, tile_indices: np.ndarray, posterior: Posterior, rng: np.random.Generator) -> Sites:
        """Sample a site for each cell within its tile."""
        likelihoods = posterior.state_likelihoods
        state_weights = np.asarray(self.cell_counts, np.float32, like=likelihoods)[tile_indices] * likelihoods
        state_indices = np.asarray(sample_columns(accumulate_weights(state_weights), 1, rng)[0])
        within_bin_indices = rng.integers(self.cell_counts[tile_indices, state_indices])
        positions = self.positions[self._bin_offsets[tile_indices, state_indices] + within_bin_indices]
        return Sites(positions + rng.normal(0, self.cell_spacing / 2, positions.shape), tile_indices, state_indices)


def arrange_side_by_side(positions: np.ndarray, coordinate_systems: Groups) -> np.ndarray:
    """Translate each of the `coordinate_systems` to its own square of a grid, in the order of rows."""
    members = list(coordinate_systems.iter_members())
    pitch = (1 + SECTION_GAP) * np.max([np.ptp(positions[rows, :2], axis=0) for rows in members], axis=0)
    arranged_positions, n_columns = positions.copy(), math.ceil(math.sqrt(len(members)))
    for index, rows in enumerate(members):
        arranged_positions[rows, :2] += pitch * divmod(index, n_columns)[::-1] - positions[rows, :2].min(axis=0)
    return arranged_positions
