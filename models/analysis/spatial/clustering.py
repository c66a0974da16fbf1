"""k-means on neighbourhood features, fitted to a sample of cells and applied to all of them."""

import warnings

import numpy as np

from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_count, format_insufficient_count, pluralize
from nichelens.models.analysis.spatial.niches import MAX_FIT_CELLS
from nichelens.models.stats.blocks import split_into_blocks
from nichelens.models.stats.distances import compute_squared_distances
from nichelens.models.stats.sampling import subsample_indices

KMEANS_CODE_BYTES = 50_000_000  # of scikit-learn's modules


def cluster_kmeans(features: np.ndarray, n_clusters: int, seed: int) -> np.ndarray:
    """Return each row's k-means cluster, numbered by decreasing size. Duplicate rows can give fewer clusters."""
    centres = fit_centres(features[subsample_indices(np.arange(len(features)), MAX_FIT_CELLS, seed)], n_clusters, seed)
    codes = np.concatenate([assign_centres(block, centres) for block in split_into_blocks(features, MAX_FIT_CELLS)])
    return rank_by_size(np.bincount(codes))[codes]


def fit_centres(features: np.ndarray, n_clusters: int, seed: int) -> np.ndarray:
    """Return the distinct k-means centres of the rows of `features`."""
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    if len(features) < n_clusters:
        raise NichelensError(
            f"{format_insufficient_count(len(features), 'cell')} {pluralize(len(features), 'has', 'have')} a labelled "
            f"neighbour, which is too few for {format_count(n_clusters, 'cluster')}. Choose more cells or fewer "
            "clusters."
        )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model = KMeans(n_clusters, n_init=4, random_state=seed).fit(features)
    return model.cluster_centers_[np.unique(model.labels_)]


def assign_centres(features: np.ndarray, centres: np.ndarray) -> np.ndarray:
    return compute_squared_distances(features, centres).argmin(axis=1)


def rank_by_size(sizes: np.ndarray) -> np.ndarray:
    """Return each cluster's code in the order of decreasing `sizes`."""
    return np.argsort(np.argsort(-sizes, kind="stable")).astype(np.int32)
