"""Decode tile probabilities in one coordinate system to point estimates and expected errors."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from nichelens.models.remap.model.mds import N_LANDMARKS, take_smacof_steps
from nichelens.models.remap.model.tile_probabilities import (
    accumulate_weights,
    compute_moments,
    compute_tile_probabilities,
    sample_columns,
)
from nichelens.models.remap.model.tiles import Tiles
from nichelens.models.stats.categorical import compute_credible_level
from nichelens.models.stats.distances import compute_distances, compute_squared_distances

N_LANDMARK_STEPS, N_POINT_STEPS = 10, 6  # of SMACOF
DISTANCE_RANK = 48
EXPECTED_DISTANCE_WEIGHT = 0.85  # weight in a target distance; the distance between posterior means has the rest
HALF_EXPANSION_VARIANCE = 0.1  # the posterior variance, relative to the tissue's, at which a cell moves half way
MEAN_SHIFT_BANDWIDTH = 0.5  # in posterior standard deviations
MIN_MEAN_SHIFT_BANDWIDTH = 3.0  # in tile spacings
MEAN_SHIFT_EXPONENT = 6  # the step size is the position's credible level to this power
MEAN_SHIFT_JITTER = 0.2  # the weight of one sampled tile in the step's target, which keeps cells from coinciding


@dataclass(frozen=True, eq=False)
class PositionEstimator:
    """Computes a point estimate from the posterior mean, with two corrections.

    1. The means of uncertain cells shrink towards the centre of the tissue. These cells are moved by SMACOF so that
       their distances to landmark cells match the expected distances.
    2. A mean can lie in an improbable region, such as between two modes. One mean-shift step then moves it towards
       nearby probable tiles.

    Attributes
    ----------
    landmark_means, landmarks
        The posterior means of the landmark cells, and their positions after correction 1. Shape (n_landmarks, n_axes).
    tile_landmark_distances
        The expected distance from each tile to each landmark cell, rescaled to the distances between means.
        Shape (n_tiles, n_landmarks).
    error_coefficients
        The factor and exponent in `expected_error = factor * rmse ** exponent`.
    """

    tiles: Tiles
    landmark_means: np.ndarray
    landmarks: np.ndarray
    tile_landmark_distances: np.ndarray
    error_coefficients: np.ndarray

    @classmethod
    def fit(
        cls, tiles: Tiles, probabilities: np.ndarray, true_positions: np.ndarray, rng: np.random.Generator
    ) -> PositionEstimator:
        """Fit to the `probabilities` (n_cells, n_tiles) and `true_positions` of held-out cells in random order."""
        landmark_probabilities = probabilities[:N_LANDMARKS]
        means = landmark_probabilities @ tiles.centres
        mean_distances = compute_distances(means, means)
        tile_distances = compute_distances(tiles.centres, tiles.centres) @ landmark_probabilities.T
        tile_distances *= mean_distances.mean() / max((landmark_probabilities @ tile_distances).mean(), 1e-30)
        target_distances = _blend_distances(landmark_probabilities @ tile_distances, mean_distances)
        np.fill_diagonal(target_distances, 0)
        landmarks = means
        for _ in range(N_LANDMARK_STEPS):
            landmarks = take_smacof_steps(landmarks, landmarks, target_distances)
        uncalibrated_estimator = cls(tiles, means, landmarks, tile_distances, error_coefficients=np.ones(2))
        positions, rmse = uncalibrated_estimator.estimate_positions(probabilities, rng)
        errors = np.linalg.norm(positions - true_positions, axis=1) + 1e-3 * tiles.spacing
        return replace(uncalibrated_estimator, error_coefficients=_fit_power_law(rmse, errors))

    def estimate_positions(self, probabilities: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return positions (n_cells, n_axes) and expected errors (n_cells,) for `probabilities` (n_cells, n_tiles)."""
        means, between_tile_variance = compute_moments(probabilities, self.tiles.centres)
        variance = between_tile_variance[:, None] + self.tiles.spacing**2 / 6  # plus that within a square tile
        positions = self._expand_uncertain_means(means, variance, probabilities)
        positions = self._shift_to_probable_tiles(positions, variance, probabilities, rng)
        rmse = np.sqrt(variance[:, 0] + ((positions - means) ** 2).sum(axis=1))
        factor, exponent = self.error_coefficients
        return positions, factor * rmse**exponent

    @cached_property
    def _distance_factors(self) -> tuple[np.ndarray, np.ndarray]:
        """A low-rank factorization of `tile_landmark_distances`, which vary smoothly with both positions."""
        left, singular_values, right = np.linalg.svd(self.tile_landmark_distances, full_matrices=False)
        return left[:, :DISTANCE_RANK] * singular_values[:DISTANCE_RANK], right[:DISTANCE_RANK]

    def _expand_uncertain_means(self, means: np.ndarray, variance: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        tile_factors, landmark_factors = self._distance_factors
        expected_distances = probabilities @ tile_factors @ landmark_factors
        target_distances = _blend_distances(expected_distances, compute_distances(means, self.landmark_means))
        expanded_means = take_smacof_steps(means, self.landmarks, target_distances, N_POINT_STEPS)
        tissue_variance = self.tiles.centres.var(axis=0).sum()
        return means + (expanded_means - means) * variance / (variance + HALF_EXPANSION_VARIANCE * tissue_variance)

    def _shift_to_probable_tiles(
        self, positions: np.ndarray, variance: np.ndarray, probabilities: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        centres, spacing = self.tiles.centres, self.tiles.spacing
        squared_distances = compute_squared_distances(positions, centres)
        kernel_scale = 2 * (MEAN_SHIFT_BANDWIDTH**2 * variance + (MIN_MEAN_SHIFT_BANDWIDTH * spacing) ** 2)
        kernel = compute_tile_probabilities(squared_distances / -kernel_scale.astype(np.float32))
        local_weights = kernel * probabilities
        sampled_tiles = np.asarray(sample_columns(accumulate_weights(local_weights), 1, rng)[0])
        sampled_positions = centres[sampled_tiles] + rng.normal(0, spacing / 3, positions.shape)
        local_means, _ = compute_moments(local_weights, centres)
        targets = (1 - MEAN_SHIFT_JITTER) * local_means + MEAN_SHIFT_JITTER * sampled_positions
        credible_levels = compute_credible_level(probabilities, squared_distances.argmin(axis=1))
        return positions + credible_levels[:, None] ** MEAN_SHIFT_EXPONENT * (targets - positions)


def _fit_power_law(rmse: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Return (factor, exponent) for `errors ~ factor * rmse ** exponent`, with a factor that matches the mean error."""
    covariance = np.cov(np.log(rmse), np.log(errors))
    exponent = np.clip(covariance[0, 1] / (covariance[0, 0] + 1e-9), 0.5, 1.2)
    return np.array([errors.mean() / (rmse**exponent).mean(), exponent])


def _blend_distances(expected_distances: np.ndarray, mean_distances: np.ndarray) -> np.ndarray:
    return EXPECTED_DISTANCE_WEIGHT * expected_distances + (1 - EXPECTED_DISTANCE_WEIGHT) * mean_distances
