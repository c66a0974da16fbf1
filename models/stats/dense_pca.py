"""Principal component analysis (PCA) of a dense matrix."""

import numpy as np
from scipy import linalg
from scipy.sparse.linalg import svds

MAX_GRAM_SIZE = 1500  # above this size, Lanczos iteration is faster than decomposing the Gram matrix
LANCZOS_TOLERANCE = 0.01


def fit_pca(points: np.ndarray, max_components: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Compute the leading principal axes of `points` (n_points, n_features).

    `rng` starts the Lanczos iteration, which is used only if both dimensions exceed `MAX_GRAM_SIZE`.

    Returns
    -------
    axes
        Orthonormal columns of the shape (n_features, n_components), in the dtype of `points`. `n_components` is
        `max_components`, or the smaller dimension of `points` if that is lower.
    variance
        The variance along each axis, in descending order. Shape (n_components,).
    """
    centred_points = points - points.mean(axis=0)
    gram_size, is_wide = min(points.shape), len(points) < points.shape[1]
    if gram_size > max(MAX_GRAM_SIZE, max_components) and centred_points.any():  # ARPACK rejects a zero matrix
        _, singular_values, axes = svds(centred_points, max_components, tol=LANCZOS_TOLERANCE, rng=rng)
        order = np.argsort(-singular_values)
        return axes[order].T, singular_values[order].astype(np.float64) ** 2 / len(points)
    gram = centred_points @ centred_points.T if is_wide else centred_points.T @ centred_points
    eigenvalues, eigenvectors = linalg.eigh(gram, subset_by_index=(max(gram_size - max_components, 0), gram_size - 1))
    axes = np.linalg.qr(centred_points.T @ eigenvectors[:, ::-1])[0] if is_wide else eigenvectors[:, ::-1]
    return np.ascontiguousarray(axes), np.maximum(eigenvalues[::-1], 0, dtype=np.float64) / len(points)
