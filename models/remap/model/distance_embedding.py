"""Decode tile probabilities over several coordinate systems to an embedding of the predicted pair distances."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from nichelens.models.remap.model.tile_probabilities import accumulate_weights, find_quantiles
from nichelens.models.remap.model.tiles import Tiles
from nichelens.models.stats.dense_pca import fit_pca

EMBEDDING_DIMENSIONS = 8


@dataclass(frozen=True, eq=False)
class DistanceEmbedding:
    """Embeds cells so that Euclidean distances approximate their predicted distances in the tissue.

    A cell has an expected position and a weight in every coordinate system. The distance between two cells is the
    weighted root mean square of their distances in all systems, plus a term that grows as their weights differ.

    Attributes
    ----------
    axes
        The principal axes of the concatenated coordinates. Shape (n_coordinate_systems * (n_axes + 1), n_dimensions).
    """

    tiles: Tiles
    axes: np.ndarray

    @classmethod
    def fit(cls, tiles: Tiles, probabilities: np.ndarray, rng: np.random.Generator) -> DistanceEmbedding:
        """Fit the axes to cells with tile `probabilities` (n_cells, n_tiles)."""
        system_weights, positions = _compute_expected_positions(tiles, probabilities)
        coordinates = _concatenate_coordinates(tiles, system_weights, positions)
        return cls(tiles, fit_pca(coordinates, EMBEDDING_DIMENSIONS, rng)[0])

    def embed_cells(
        self, probabilities: np.ndarray, n_samples: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Embed cells with tile `probabilities` (n_cells, n_tiles).

        Returns
        -------
        means
            The expected embedding. Shape (n_cells, n_dimensions).
        samples
            Posterior samples, for neighbour searches: the means of similar cells coincide, which would exaggerate
            their clustering. Shape (n_samples, n_cells, n_dimensions).
        """
        tiles = self.tiles
        system_weights, positions = _compute_expected_positions(tiles, probabilities)
        mean_coordinates = _concatenate_coordinates(tiles, system_weights, positions)
        means, samples = mean_coordinates @ self.axes, []
        for sampled_tiles in _sample_each_system(tiles, probabilities, n_samples, rng):
            jitter = np.float32(tiles.spacing / 3) * rng.standard_normal(positions.shape, np.float32)
            sampled_positions = np.asarray(tiles.relative_centres, like=positions)[sampled_tiles] + jitter
            offsets = _concatenate_coordinates(tiles, system_weights, sampled_positions) - mean_coordinates
            # Projection shortens the offsets when there are many systems, so their original norms are restored.
            projected_offsets = offsets @ self.axes
            norm_ratios = np.linalg.norm(offsets, axis=1) / (np.linalg.norm(projected_offsets, axis=1) + 1e-30)
            samples.append(means + norm_ratios[:, None] * projected_offsets)
        return means, np.stack(samples)


def _sample_each_system(
    tiles: Tiles, probabilities: np.ndarray, n_samples: int, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Yield `n_samples` arrays (n_cells, n_coordinate_systems) with one tile of each system for each cell."""
    sizes = np.bincount(tiles.coordinate_system_indices)
    last_columns = sizes.cumsum() - 1
    cumulative_weights = accumulate_weights(probabilities, tiles.system_order)
    upper_bounds = cumulative_weights[:, last_columns]
    system_weights = np.hstack([upper_bounds[:, :1], np.diff(upper_bounds)])
    for _ in range(n_samples):
        thresholds = upper_bounds - rng.random(upper_bounds.shape, np.float32) * system_weights
        # In a very improbable system, rounding can give a tile of the previous one.
        columns = np.maximum(find_quantiles(cumulative_weights, thresholds), last_columns - sizes + 1)
        yield np.asarray(tiles.system_order, like=columns)[columns]


def _compute_expected_positions(tiles: Tiles, probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each cell's weight and expected position in each coordinate system.

    The shapes are (n_cells, n_coordinate_systems) and (n_cells, n_coordinate_systems, n_axes).
    """
    sums = tiles.sum_by_system(probabilities, np.insert(tiles.relative_centres, 0, 1, axis=1))
    # The square root flattens the weights, because the classifier partly distinguishes systems by batch effects.
    weights = np.sqrt(sums[:, :, 0])
    return weights / weights.sum(axis=1, keepdims=True), sums[:, :, 1:] / sums[:, :, :1]


def _concatenate_coordinates(tiles: Tiles, system_weights: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return the weighted positions in all systems per cell: (n_cells, n_coordinate_systems * (n_axes + 1)).

    The extra coordinate of each system equals its radius, and separates cells that belong to different systems.
    """
    augmented_positions = np.dstack([positions, np.broadcast_to(tiles.system_radii, system_weights.shape)])
    return (np.sqrt(system_weights)[:, :, None] * augmented_positions).reshape(len(system_weights), -1)
