"""k-means clustering with a NumPy random generator."""

import warnings

import numpy as np
from scipy.cluster.vq import kmeans2
from scipy.spatial.distance import cdist

KMEANS_ITERATIONS = 12


def fit_kmeans(points: np.ndarray, max_clusters: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Cluster `points` (n_points, n_features) into at most `max_clusters` non-empty clusters.

    Returns
    -------
    centres
        Shape (n_clusters, n_features).
    labels
        The cluster index of each point. Shape (n_points,).
    """
    points = np.asarray(points, np.float64)
    # A random projection counts the distinct points without sorting whole rows.
    n_clusters = min(max_clusters, len(np.unique(points @ rng.standard_normal(points.shape[1]))))
    initial_centres = _sample_initial_centres(points, n_clusters, rng)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "One of the clusters is empty")
        centres, labels = kmeans2(points, initial_centres, iter=KMEANS_ITERATIONS, minit="matrix")
    nonempty_clusters, labels = np.unique(labels, return_inverse=True)
    return centres[nonempty_clusters], labels


def _sample_initial_centres(points: np.ndarray, n_clusters: int, rng: np.random.Generator) -> np.ndarray:
    """Sample centres by k-means++. SciPy's takes quadratic time in `n_clusters`, and scikit-learn is slow to import."""
    indices, squared_distances = [int(rng.integers(len(points)))], np.full(len(points), np.inf)
    for _ in range(n_clusters - 1):
        np.minimum(squared_distances, cdist(points[indices[-1:]], points, "sqeuclidean")[0], out=squared_distances)
        cumulative_weights = squared_distances.cumsum()
        indices.append(int(np.searchsorted(cumulative_weights, rng.random() * cumulative_weights[-1])))
    return points[indices]
