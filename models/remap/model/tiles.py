"""Tiles: a k-means partition of the reference's positions. They are the classes that the network predicts."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy.spatial import KDTree

from nichelens.data.core.groups import Groups
from nichelens.data.runtime.parallel import N_THREADS
from nichelens.models.stats.kmeans import fit_kmeans

# A reference of up to BASE_CELL_COUNT cells gets BASE_TILE_COUNT tiles. The count then grows sublinearly.
BASE_TILE_COUNT, BASE_CELL_COUNT = 256, 5000
MAX_TILES = 1024
MIN_TILES_PER_SYSTEM = 4
MIN_CELLS_PER_TILE = 6
KMEANS_CELLS_PER_TILE = 30  # the size of the sample on which k-means is fitted
SOFT_LABEL_TILES = 12  # tiles with a non-zero weight in a cell's label
SOFT_LABEL_STD = 0.7  # in tile spacings


@dataclass(frozen=True, eq=False)
class Tiles:
    """The tiles of all coordinate systems of a reference.

    Attributes
    ----------
    centres
        Shape (n_tiles, n_axes), in the reference's unit.
    coordinate_system_indices
        The coordinate system of each tile. Shape (n_tiles,).
    spacing
        The median distance from a centre to the nearest other centre.
    """

    centres: np.ndarray
    coordinate_system_indices: np.ndarray
    spacing: float

    @classmethod
    def from_positions(cls, positions: np.ndarray, coordinate_systems: Groups, rng: np.random.Generator) -> Tiles:
        """Partition `positions` (n_cells, n_axes). Each system gets tiles in proportion to its number of cells."""
        n_cells, n_coordinate_systems = len(positions), len(coordinate_systems)
        scaled_count = BASE_TILE_COUNT * max(1, n_cells / BASE_CELL_COUNT) ** 0.35 * n_coordinate_systems**0.25
        target_count = min(scaled_count, MAX_TILES, n_cells / MIN_CELLS_PER_TILE)
        centres_by_system = []
        for cell_indices in coordinate_systems.iter_members():
            n_tiles = max(MIN_TILES_PER_SYSTEM, round(target_count * len(cell_indices) / n_cells))
            sample = positions[rng.permutation(cell_indices)[: KMEANS_CELLS_PER_TILE * n_tiles]]
            centres_by_system.append(fit_kmeans(sample, n_tiles, rng)[0])
        distances = np.concatenate([KDTree(centres).query(centres, 2)[0][:, 1] for centres in centres_by_system])
        spacing = float(np.median(distances[np.isfinite(distances)])) if np.isfinite(distances).any() else 1.0
        coordinate_system_indices = np.repeat(
            np.arange(n_coordinate_systems), [len(centres) for centres in centres_by_system]
        )
        return cls(np.vstack(centres_by_system), coordinate_system_indices, spacing)

    def __len__(self) -> int:
        return len(self.centres)

    @cached_property
    def indices_by_system(self) -> list[np.ndarray]:
        """The tile indices of each coordinate system."""
        return [
            np.flatnonzero(self.coordinate_system_indices == system)
            for system in range(self.coordinate_system_indices.max() + 1)
        ]

    @cached_property
    def relative_centres(self) -> np.ndarray:
        """The centres (n_tiles, n_axes), each relative to the centroid of its system's tiles."""
        centroids = np.stack([self.centres[indices].mean(axis=0) for indices in self.indices_by_system])
        return (self.centres - centroids[self.coordinate_system_indices]).astype(np.float32)

    @cached_property
    def system_radii(self) -> np.ndarray:
        """The root mean square distance (n_coordinate_systems,) of each system's tiles from their centroid."""
        return np.sqrt([self.relative_centres[indices].var(axis=0).sum() for indices in self.indices_by_system])

    @cached_property
    def system_order(self) -> np.ndarray:
        """The tile indices, sorted by coordinate system. Only stitching makes this differ from their own order."""
        return np.concatenate(self.indices_by_system)

    def sort_by_system(self, values: np.ndarray) -> np.ndarray:
        """Return `values` (n_cells, n_tiles) with their columns in `system_order`."""
        return values if (np.diff(self.system_order) == 1).all() else values.take(self.system_order, axis=1)

    def sum_by_system(self, values: np.ndarray, factors: np.ndarray | None = None) -> np.ndarray:
        """Sum `values` (n_cells, n_tiles) over the tiles of each system, giving (n_cells, n_coordinate_systems).

        With `factors` (n_tiles, n_factors), each column weights the sum, and the result gains that last axis.
        """
        values, bounds = self.sort_by_system(values), np.cumsum([0, *map(len, self.indices_by_system)])
        factors = np.ones(len(self), np.float32) if factors is None else factors[self.system_order]
        factors = np.asarray(factors, like=values)
        return np.stack([values[:, start:stop] @ factors[start:stop] for start, stop in pairwise(bounds)], axis=1)

    def assign_cells(self, positions: np.ndarray, coordinate_systems: Groups) -> np.ndarray:
        """Return the index of the tile that contains each of `positions` (n_cells, n_axes)."""
        assigned_tiles = np.empty(len(positions), np.int32)
        for tile_indices, cell_indices in zip(self.indices_by_system, coordinate_systems.iter_members(), strict=True):
            nearest_indices = KDTree(self.centres[tile_indices]).query(positions[cell_indices])[1]
            assigned_tiles[cell_indices] = tile_indices[nearest_indices]
        return assigned_tiles

    def compute_soft_labels(self, positions: np.ndarray, coordinate_systems: Groups) -> tuple[np.ndarray, np.ndarray]:
        """Return each cell's nearest tiles, nearest first, and Gaussian weights over them that sum to 1.

        Both arrays have the shape (n_cells, SOFT_LABEL_TILES).
        """
        label_tiles = np.empty((len(positions), SOFT_LABEL_TILES), np.int32)
        weights = np.empty(label_tiles.shape, np.float32)
        std = SOFT_LABEL_STD * self.spacing
        for tile_indices, cell_indices in zip(self.indices_by_system, coordinate_systems.iter_members(), strict=True):
            distances, nearest_indices = KDTree(self.centres[tile_indices]).query(
                positions[cell_indices], SOFT_LABEL_TILES, workers=N_THREADS
            )
            # In a system with fewer tiles, the missing neighbours have an infinite distance and thus zero weight.
            label_tiles[cell_indices] = tile_indices.take(nearest_indices, mode="clip")
            weights[cell_indices] = np.exp((distances[:, :1] ** 2 - distances**2) / (2 * std**2))
        weights[weights < 1e-4] = 0
        return label_tiles, weights / weights.sum(axis=1, keepdims=True)
