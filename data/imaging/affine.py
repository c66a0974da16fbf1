"""Affine transforms of the plane, as 3 x 3 matrices that act on column vectors (x, y, 1). `a @ b` applies `b` first."""

import numpy as np

from nichelens.data.core.attachments import AffineCoefficients

type Bounds = tuple[float, float, float, float]  # minimum x, minimum y, maximum x, maximum y


def build_affine(scale: float | tuple[float, float] = 1.0, translation: tuple[float, float] = (0, 0)) -> np.ndarray:
    """Return the transform that first scales and then translates."""
    matrix = np.eye(3)
    matrix[[0, 1], [0, 1]], matrix[:2, 2] = scale, translation
    return matrix


def encode_affine(matrix: np.ndarray) -> AffineCoefficients:
    a, b, c, d, e, f = matrix[:2].ravel().tolist()
    return a, b, c, d, e, f


def decode_affine(coefficients: AffineCoefficients) -> np.ndarray:
    return np.array([*coefficients, 0.0, 0.0, 1.0]).reshape(3, 3)


def transform_points(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Transform n x 2 `points`."""
    return points @ matrix[:2, :2].T + matrix[:2, 2]


def transform_bounds(matrix: np.ndarray, bounds: Bounds) -> Bounds:
    """Return the bounding box of the transformed rectangle."""
    x0, y0, x1, y1 = bounds
    x, y = transform_points(matrix, np.array([[x0, y0], [x1, y0], [x0, y1], [x1, y1]])).T.tolist()
    return min(x), min(y), max(x), max(y)


def compute_scale(matrix: np.ndarray) -> float:
    """Return the geometric mean of the factors by which the transform stretches lengths."""
    return abs(float(matrix[0, 0] * matrix[1, 1] - matrix[0, 1] * matrix[1, 0])) ** 0.5
