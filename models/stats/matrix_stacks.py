"""Linear algebra on one small positive definite matrix per feature, with shape (n_features, size, size).

LAPACK spends most of its time on the call for a matrix with a few rows. Up to `MAX_ELIMINATION_SIZE` rows, each step
of Gaussian elimination is therefore applied to all features at once. Positive definite matrices need no pivoting.
"""

from collections.abc import Iterator

import numpy as np

MAX_ELIMINATION_SIZE = 10
MAX_BLOCK_ENTRIES = 100_000  # per array of a block of features, small enough for the CPU cache
MIN_BLOCK_FEATURES = 50


def iter_feature_blocks(n_features: int, predictors: np.ndarray) -> Iterator[slice]:
    """Split the features into slices that bound the memory of a regression on `predictors`."""
    n_units, n_coefficients = predictors.shape
    block_size = max(MAX_BLOCK_ENTRIES // max(n_units, n_coefficients**2), MIN_BLOCK_FEATURES)
    return (slice(start, start + block_size) for start in range(0, n_features, block_size))


def compute_gram_matrices(predictors: np.ndarray, weights: np.ndarray, ridge: float = 0) -> np.ndarray:
    """Return X^T W X + ridge * I for X = `predictors`, with each column of `weights` (n_units, n_features) as W."""
    n_units, size = predictors.shape
    if size > MAX_ELIMINATION_SIZE:
        return (predictors.T * weights.T[:, None, :]) @ predictors + ridge * np.eye(size)
    matrices = (predictors[:, :, None] * predictors[:, None, :]).reshape(n_units, size**2).T @ weights
    matrices[:: size + 1] += ridge
    return matrices.reshape(size, size, -1).T


def compute_quadratic_forms(predictors: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """Return x^T A x for each row x of `predictors` and each A of `matrices`, with shape (n_units, n_features)."""
    return np.einsum("ui,iuf->uf", predictors, predictors @ matrices.T)


def compute_log_determinants(matrices: np.ndarray) -> np.ndarray:
    """Return the natural logarithm of the determinant of each matrix."""
    if (size := matrices.shape[1]) > MAX_ELIMINATION_SIZE:
        return np.linalg.slogdet(matrices).logabsdet
    rows = matrices.T.copy()
    _eliminate_lower_triangle(rows)
    return np.log(np.abs(rows[range(size), range(size)])).sum(axis=0)


def solve_systems(matrices: np.ndarray, right_sides: np.ndarray) -> np.ndarray:
    """Return `np.linalg.solve(matrices, right_sides)`, for `right_sides` of shape (n_features, size, n_columns)."""
    if (size := matrices.shape[1]) > MAX_ELIMINATION_SIZE:
        return np.linalg.solve(matrices, right_sides)
    rows = np.empty((size, size + right_sides.shape[2], len(matrices)))
    rows[:, :size], rows[:, size:] = matrices.T, right_sides.transpose(1, 2, 0)
    _eliminate_lower_triangle(rows)
    solutions = rows[:, size:]
    for index in reversed(range(size)):
        solutions[index] /= rows[index, index]
        solutions[:index] -= rows[:index, index, None] * solutions[index]
    return solutions.transpose(2, 0, 1)


def invert_matrices(matrices: np.ndarray) -> np.ndarray:
    """Return the inverse of each matrix."""
    return solve_systems(matrices, np.broadcast_to(np.eye(matrices.shape[1]), matrices.shape))


def _eliminate_lower_triangle(rows: np.ndarray) -> None:
    """Reduce `rows` (size, n_columns, n_features) in place. Only the entries from the diagonal rightwards are valid."""
    for index in range(len(rows) - 1):
        factors = rows[index + 1 :, index, None] / rows[index, index]
        rows[index + 1 :, index + 1 :] -= factors * rows[index, index + 1 :]
