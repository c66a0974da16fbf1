"""The gene-gene covariance of each cell's spatial neighbourhood, reduced by PCA."""

from collections.abc import Callable
from functools import partial

import numpy as np

from nichelens.data.core.groups import Groups
from nichelens.data.core.neighbours.search import find_nearest_neighbours
from nichelens.data.runtime.parallel import parallel_map
from nichelens.models.stats.arrays import is_on_device
from nichelens.models.stats.blocks import build_sparse_weights, split_into_blocks
from nichelens.models.stats.dense_pca import fit_pca

MAX_PCA_CELLS = 1500  # cells whose full covariance matrices are built to fit the PCA
CPU_BLOCK_ENTRIES, DEVICE_BLOCK_ENTRIES = 500_000, 8_000_000  # of temporary arrays, which on a CPU fit into its cache


def find_neighbour_indices(positions: np.ndarray, coordinate_systems: Groups, k: int) -> np.ndarray:
    """Return the indices (n_cells, k) of each cell's nearest neighbours within its coordinate system.

    If a system has too few cells, the row is padded with the cell's own index.
    """
    neighbour_indices = np.empty((len(positions), k), np.int32)
    for block in find_nearest_neighbours(positions, coordinate_systems, k):
        neighbour_indices[block.cells] = np.where(block.indices < 0, block.cells[:, None], block.indices)
    return neighbour_indices


def compute_covariance_matrices(centred: np.ndarray, neighbour_indices: np.ndarray) -> np.ndarray:
    """Return the covariance (n_rows, n_features, n_features) of `centred` over each row of `neighbour_indices`."""
    neighbour_values = centred[neighbour_indices]
    return neighbour_values.transpose(0, 2, 1) @ neighbour_values / neighbour_indices.shape[1]


def compute_reduced_covariance(
    centred: np.ndarray,
    neighbour_indices: np.ndarray,
    *,
    max_components: int,
    variance_fraction: float = 1.0,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Project the lower triangle of each cell's neighbourhood covariance matrix onto its principal axes.

    A neighbourhood's matrix is the mean of its cells' outer products. Each cell is therefore projected once and the
    projections are averaged, so the (n_cells, n_features, n_features) tensor is never built.

    Parameters
    ----------
    centred
        Expression minus its global mean. Shape (n_cells, n_features).
    neighbour_indices
        Shape (n_cells, k).
    max_components, variance_fraction
        The fewest components that explain `variance_fraction` of the variance are used, up to `max_components`.

    Returns
    -------
    scores
        Shape (n_cells, n_components).
    axes
        Shape (n_features * (n_features + 1) / 2, n_components).
    """
    n_cells = len(neighbour_indices)
    rows, columns = np.tril_indices(centred.shape[1])
    sampled_neighbours = neighbour_indices[rng.permutation(n_cells)[:MAX_PCA_CELLS]]
    sample = np.asarray(compute_covariance_matrices(centred, sampled_neighbours)[:, rows, columns])
    axes, variance = fit_pca(sample, max_components, rng)
    axes = axes[:, : np.searchsorted(np.cumsum(variance), variance_fraction * sample.var(axis=0).sum()) + 1]

    def project_products(block: np.ndarray) -> np.ndarray:
        features = block.T.copy()  # whole rows are gathered faster than columns
        return (features[rows] * features[columns]).T @ axes

    cell_scores = _map_blocks(project_products, centred, len(rows), is_on_device(centred))
    average = partial(average_over_neighbours, cell_scores)
    return _map_blocks(average, neighbour_indices, neighbour_indices.shape[1], is_on_device(centred)), axes


def average_over_neighbours(values: np.ndarray, neighbour_indices: np.ndarray, weight: float = 1.0) -> np.ndarray:
    """Return `weight` times the mean of `values` (n_cells, n_features) over each row of `neighbour_indices`."""
    if is_on_device(values):
        return weight * values[neighbour_indices].mean(axis=1)
    weights = np.full(neighbour_indices.shape, weight / neighbour_indices.shape[1], np.float32)
    return build_sparse_weights(neighbour_indices, weights, len(values)) @ values


def _map_blocks(
    function: Callable[[np.ndarray], np.ndarray], array: np.ndarray, entries_per_row: int, on_device: bool
) -> np.ndarray:
    """Stack the results of `function` on blocks of the rows of `array`, in threads unless it runs `on_device`."""
    blocks = split_into_blocks(array, (DEVICE_BLOCK_ENTRIES if on_device else CPU_BLOCK_ENTRIES) // entries_per_row)
    return np.vstack(list(map(function, blocks)) if on_device else parallel_map(function, blocks))
