"""Landmark multidimensional scaling (MDS), whose cost is linear in the number of points."""

from collections.abc import Callable
from dataclasses import dataclass

import numba
import numpy as np

from nichelens.data.runtime.parallel import parallel_map
from nichelens.models.remap.model.tile_kernels import FAST_MATH
from nichelens.models.stats.arrays import is_on_device
from nichelens.models.stats.blocks import split_into_blocks

N_LANDMARKS = 256
N_LANDMARK_STEPS, N_POINT_STEPS = 20, 8  # of SMACOF, which uses momentum only while the landmarks are fixed
MOMENTUM = 0.7
NORM_PADDING = 1 + 2e-6  # several times the rounding error of float32
BLOCK_SIZE = 2048  # points that are embedded at a time


def take_smacof_steps(
    points: np.ndarray, landmarks: np.ndarray, target_distances: np.ndarray, n_steps: int = 1
) -> np.ndarray:
    """Return `points` (n_points, n_axes) after `n_steps` of stress majorisation (SMACOF).

    The steps move their distances to `landmarks` towards `target_distances` (n_points, n_landmarks). Nesterov
    momentum more than halves the number of steps that this takes.
    """
    origin = landmarks.mean(axis=0)
    points, landmarks = (points - origin).astype(np.float32), (landmarks - origin).astype(np.float32)
    min_squared_distance = (1e-3 * float(target_distances.mean())) ** 2 + 1e-30
    build_step = _build_array_step if is_on_device(target_distances) or points.shape[1] > 3 else _build_compiled_step
    take_step, previous_points = build_step(landmarks, target_distances, min_squared_distance), points
    for step in range(n_steps):
        points, previous_points = take_step(points + (MOMENTUM if step > 1 else 0) * (points - previous_points)), points
    return origin + points


def _build_compiled_step(
    landmarks: np.ndarray, target_distances: np.ndarray, min_squared_distance: float
) -> Callable[[np.ndarray], np.ndarray]:
    coordinates, target_distances = np.zeros((3, len(landmarks)), np.float32), np.require(target_distances, "f4", "C")
    coordinates[: landmarks.shape[1]] = landmarks.T

    def take_step(points: np.ndarray) -> np.ndarray:
        padded_points = np.zeros((len(points), 3), np.float32)
        padded_points[:, : points.shape[1]] = points
        _move_points(padded_points, coordinates, target_distances, np.float32(min_squared_distance))
        return padded_points[:, : points.shape[1]]

    return take_step


@numba.njit(cache=True, nogil=True, fastmath=FAST_MATH, error_model="numpy")
def _move_points(
    points: np.ndarray, coordinates: np.ndarray, target_distances: np.ndarray, min_squared_distance: np.float32
) -> None:
    """Apply one step to `points` (n_points, 3) in place, given the `coordinates` (3, n_landmarks) of the landmarks."""
    n_landmarks = coordinates.shape[1]
    for row in range(len(points)):
        x, y, z = points[row, 0], points[row, 1], points[row, 2]
        sum_x = sum_y = sum_z = np.float32(0)
        for column in range(n_landmarks):
            dx, dy, dz = x - coordinates[0, column], y - coordinates[1, column], z - coordinates[2, column]
            ratio = target_distances[row, column] / np.sqrt(dx * dx + dy * dy + dz * dz + min_squared_distance)
            sum_x, sum_y, sum_z = sum_x + ratio * dx, sum_y + ratio * dy, sum_z + ratio * dz
        points[row, 0], points[row, 1], points[row, 2] = sum_x / n_landmarks, sum_y / n_landmarks, sum_z / n_landmarks


def _build_array_step(
    landmarks: np.ndarray, target_distances: np.ndarray, min_squared_distance: float
) -> Callable[[np.ndarray], np.ndarray]:
    # One matrix product gives the squared distances. The padding of the norms keeps them positive despite rounding.
    norms = NORM_PADDING * (landmarks**2).sum(axis=1) + min_squared_distance
    distance_factors = np.vstack([-2 * landmarks.T, np.full_like(norms, NORM_PADDING), norms])
    distance_factors = np.asarray(distance_factors, like=target_distances)
    sum_factors = np.asarray(np.insert(landmarks, 0, 1, axis=1) / len(landmarks), like=target_distances)
    ones = np.ones((len(target_distances), 1), np.float32, like=target_distances)

    def take_step(points: np.ndarray) -> np.ndarray:
        ratios = np.hstack([points, (points * points).sum(axis=1, keepdims=True), ones]) @ distance_factors
        sums = (target_distances / np.sqrt(ratios)) @ sum_factors
        return points * sums[:, :1] - sums[:, 1:]

    return take_step


@dataclass(frozen=True, eq=False)
class LandmarkMds:
    """Embeds a point by its distances to a fixed set of landmarks.

    Attributes
    ----------
    landmarks
        The embedded landmarks. Shape (n_landmarks, n_axes).
    mean_squared_distances
        The mean squared distance from each landmark to all landmarks. Shape (n_landmarks,).
    projection
        Maps centred squared distances to classical MDS coordinates. Shape (n_landmarks, n_axes).
    """

    landmarks: np.ndarray
    mean_squared_distances: np.ndarray
    projection: np.ndarray

    @classmethod
    def fit(cls, distances: np.ndarray, n_axes: int) -> LandmarkMds:
        """Embed the landmarks by classical MDS of their `distances` (n_landmarks, n_landmarks), refined by SMACOF."""
        distances = distances * (1 - np.eye(len(distances), dtype=np.float32))
        squared_distances = distances.astype(np.float64) ** 2
        double_centred = (
            squared_distances
            - squared_distances.mean(axis=0)
            - squared_distances.mean(axis=1, keepdims=True)
            + squared_distances.mean()
        )
        eigenvalues, eigenvectors = np.linalg.eigh(-double_centred / 2)
        eigenvalues, eigenvectors = eigenvalues[::-1][:n_axes], eigenvectors[:, ::-1][:, :n_axes]
        positive_indices = np.flatnonzero(eigenvalues > 1e-6 * eigenvalues[0])  # the rank may be below `n_axes`
        projection = np.zeros((len(squared_distances), n_axes))
        projection[:, positive_indices] = eigenvectors[:, positive_indices] / np.sqrt(eigenvalues[positive_indices])
        landmarks = (squared_distances.mean(axis=0) - squared_distances) @ projection / 2
        for _ in range(N_LANDMARK_STEPS):
            landmarks = take_smacof_steps(landmarks, landmarks, distances)
        return cls(landmarks, squared_distances.mean(axis=0), projection)

    def transform(self, landmark_distances: np.ndarray) -> np.ndarray:
        """Return the coordinates (n_points, n_axes) of points with `landmark_distances` (n_points, n_landmarks)."""
        coordinates = (self.mean_squared_distances - landmark_distances**2) @ self.projection / 2
        return take_smacof_steps(coordinates, self.landmarks, landmark_distances, N_POINT_STEPS)


def embed_with_mds(
    get_distances: Callable[[np.ndarray, np.ndarray], np.ndarray], n_points: int, n_axes: int, rng: np.random.Generator
) -> np.ndarray:
    """Return coordinates (n_points, n_axes) that approximate the given distances, using random landmarks.

    `get_distances(row_indices, column_indices)` must return that block of the distance matrix.
    """
    landmark_indices = rng.permutation(n_points)[:N_LANDMARKS]
    mds = LandmarkMds.fit(get_distances(landmark_indices, landmark_indices), n_axes)
    blocks = split_into_blocks(np.arange(n_points), BLOCK_SIZE)
    return np.vstack(parallel_map(lambda rows: mds.transform(get_distances(rows, landmark_indices)), blocks))
