"""The description of each cell from which domains are found: spatial factors and cell states."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from nichelens.data.core.groups import Groups
from nichelens.data.runtime.errors import NichelensError
from nichelens.models.analysis.spatial.neighbours import build_mask
from nichelens.models.analysis.spatial.row_blocks import compute_by_rows, sum_row_blocks
from nichelens.models.stats.categorical import softmax
from nichelens.models.stats.distances import compute_squared_distances
from nichelens.models.stats.kmeans import fit_kmeans
from nichelens.models.stats.sampling import subsample_indices

N_BASE_FACTORS = 12
MIN_EXTRA_AUTOCORRELATION = 0.25  # of any further factor
MAX_FACTORS = 30
MIN_AUTOCORRELATION = 1e-3
MIN_RELATIVE_VARIANCE = 1e-5  # of an axis that is retained; below it, float32 rounding would be amplified
N_STATES = 30
MAX_STATE_FIT_CELLS = 10_000
STATE_TEMPERATURE = 0.15  # relative to the mean squared distance of a cell to its nearest centre


@dataclass(frozen=True, eq=False)
class CellFeatures:
    """Two descriptions of the cells of a graph. A cell that is not observed has a row of zeros in both.

    Attributes
    ----------
    factors
        Uncorrelated, centred combinations of the input whose variance is their spatial autocorrelation.
        Shape (n_cells, n_factors).
    states
        Each cell's membership in cell types or expression clusters. Shape (n_cells, n_states).
    is_observed
        Whether each cell has expression or a label.
    """

    factors: np.ndarray
    states: np.ndarray | sparse.csr_array
    is_observed: np.ndarray

    @classmethod
    def from_scores(cls, scores: np.ndarray, rows: np.ndarray, graph: sparse.csr_array, seed: int) -> CellFeatures:
        """Describe cells by their principal component `scores`, which belong to these ascending `rows` of `graph`."""
        values, is_observed = np.asarray(scores, np.float32), build_mask(rows, graph.shape[0])
        if not is_observed.all():
            values = np.zeros((graph.shape[0], scores.shape[1]), np.float32)
            values[rows] = scores
        factors = _compute_spatial_factors(values, is_observed, graph)
        sample = values[subsample_indices(rows, MAX_STATE_FIT_CELLS, seed)]
        centres = fit_kmeans(sample, N_STATES, np.random.default_rng(seed))[0].astype(np.float32)
        scale = STATE_TEMPERATURE * compute_squared_distances(sample, centres).min(axis=1).mean() + 1e-6
        states = compute_by_rows(
            lambda block: softmax(compute_squared_distances(values[block], centres) / np.float32(-scale)),
            (len(values), len(centres)),
        )
        states[~is_observed] = 0
        return cls(factors, states, is_observed)

    @classmethod
    def from_labels(cls, labels: Groups, graph: sparse.csr_array) -> CellFeatures:
        """Describe cells by their types. `labels` has one code for each row of `graph`."""
        states = labels.to_indicator_matrix()[np.flatnonzero(labels.sizes)].T.tocsr().astype(np.float32)
        is_observed = labels.codes >= 0
        return cls(_compute_spatial_factors(states, is_observed, graph), states, is_observed)


def _compute_spatial_factors(
    values: np.ndarray | sparse.csr_array, is_observed: np.ndarray, graph: sparse.csr_array
) -> np.ndarray:
    """Return the maximum autocorrelation factors of `values`, whose unobserved rows are zero."""
    weights = is_observed.astype(np.float32)
    n_observed = max(int(is_observed.sum()), 1)
    edge_weights = weights * (graph @ weights), weights * (weights @ graph)  # outgoing and incoming

    def sum_products(rows: slice) -> np.ndarray:
        """Return the products of a block's values with themselves, their neighbours' means, 1 and the edge weights."""
        block, lags = values[rows], graph[rows] @ values
        vectors = np.column_stack([weights[rows], edge_weights[0][rows] + edge_weights[1][rows]])
        return np.hstack([_to_dense(block.T @ other) for other in (block, lags, vectors)])

    n_columns = values.shape[1]
    squares, products, sums = np.hsplit(sum_row_blocks(sum_products, len(weights)), [n_columns, 2 * n_columns])
    mean = sums[:, 0] / n_observed
    covariance = squares / n_observed - np.outer(mean, mean)
    products = products - np.outer(sums[:, 1], mean)
    autocovariance = (products + products.T) / (2 * edge_weights[0].sum() + 1e-9) + np.outer(mean, mean)
    variances, axes = np.linalg.eigh(covariance)
    is_retained = variances > max(MIN_RELATIVE_VARIANCE * variances.max(initial=0), 1e-7)
    if not is_retained.any():
        raise NichelensError("These cells all have the same type or expression, so they cannot form domains.")
    whitening = axes[:, is_retained] / np.sqrt(variances[is_retained])
    autocorrelations, rotation = np.linalg.eigh(whitening.T @ autocovariance @ whitening)
    scales = np.sqrt(autocorrelations.clip(MIN_AUTOCORRELATION, 1))
    n_factors = np.clip((autocorrelations >= MIN_EXTRA_AUTOCORRELATION).sum(), N_BASE_FACTORS, MAX_FACTORS)
    loadings = (whitening @ rotation * scales)[:, ::-1][:, :n_factors].astype(np.float32)
    offsets = (mean @ loadings).astype(np.float32)
    return compute_by_rows(
        lambda rows: (values[rows] @ loadings - offsets) * weights[rows, None], (len(weights), loadings.shape[1])
    )


def _to_dense(matrix: np.ndarray | sparse.sparray) -> np.ndarray:
    return (matrix if isinstance(matrix, np.ndarray) else sparse.csr_array(matrix).toarray()).astype(np.float64)
