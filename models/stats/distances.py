"""Euclidean distances between the rows of two matrices, and the scaling of rows for cosine similarities."""

import numpy as np


def compute_squared_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the float32 matrix (len(first), len(second)) of squared Euclidean distances between rows.

    Any leading axes index pairs of matrices.
    """
    origin = second.mean(axis=-2, keepdims=True)  # without centring, the expansion loses precision on large coordinates
    first, second = (first - origin).astype(np.float32), (second - origin).astype(np.float32)
    squared_distances = first @ (-2 * np.swapaxes(second, -1, -2))
    squared_distances += (first**2).sum(axis=-1, keepdims=True)
    squared_distances += (second**2).sum(axis=-1)[..., None, :]
    return np.maximum(squared_distances, 0, out=squared_distances)


def compute_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the float32 matrix (len(first), len(second)) of Euclidean distances between rows."""
    squared_distances = compute_squared_distances(first, second)
    return np.sqrt(squared_distances, out=squared_distances)


def normalize_rows(points: np.ndarray) -> np.ndarray:
    """Scale each row to unit length. A row of zeros stays zero."""
    return points / (np.linalg.norm(points, axis=1, keepdims=True) + np.float32(1e-9))
