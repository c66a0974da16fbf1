"""Align two platforms by matching their expression states.

Standardizing each gene in each dataset would confound the platform with the mix of cell types. Here, each gene gets a
slope and an offset that equate its mean and variance over the *matched* states. Matching and fitting alternate, so a
type that one side lacks loses its influence.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import svd

from nichelens.models.alignment.states import ExpressionStates
from nichelens.models.stats.categorical import softmax
from nichelens.models.stats.distances import normalize_rows

N_ITERATIONS = 10
MEAN_RATE = 0.5  # the mean of a gene's rate before log1p, which leaves the noise of rare genes unamplified
MATCH_TEMPERATURE = 0.07  # in units of cosine similarity
RECIPROCITY = 0.3  # the exponent of the reference state's preference for a query state, in the coupling
ORIGIN_WEIGHT = 0.15  # the weight of a pseudo-pair of states without expression, since zero is zero on any platform
SLOPE_SHRINKAGE = 0.1  # the mean variance of all genes that is added to each gene's, which bounds its slope
# The length of a constant coordinate, relative to the median state's length. Without it, noise would determine the
# direction of a state near the centre.
RELATIVE_PADDING = 0.3
FULL_WEIGHT_SIGNAL = 0.7  # the signal fraction from which a gene has its full weight
MIN_SIGNAL_RATIO = 0.2  # relative to that; a gene that one side does not vary may still mark a type of the other
MAX_DIMENSIONS = 25


@dataclass(frozen=True, eq=False)
class Translation:
    """Converts one platform's expression to features that are comparable between the platforms.

    Attributes
    ----------
    rate_scale
        Multiplies the fractions of the library size before log1p.
    slopes, offsets
        The affine map of each gene after log1p. It includes the centring and the gene's weight. Shape (n_genes,).
    """

    rate_scale: float
    slopes: np.ndarray
    offsets: np.ndarray

    def translate_rates(self, rates: np.ndarray) -> np.ndarray:
        """Return the features (n_rows, n_genes) of `rates`, which are counts divided by their library size."""
        features = rates * np.float32(self.rate_scale)
        features += 1  # NumPy vectorizes log, but not log1p
        np.log(features, out=features)
        features *= self.slopes
        features += self.offsets
        return features

    def compute_rates(self, features: np.ndarray) -> np.ndarray:
        """Return the rates that have these `features` on this platform, limited to the range from 0 to 1."""
        log_values = np.clip((features - self.offsets) / self.slopes, 0, np.log1p(self.rate_scale))
        return np.expm1(log_values) / np.float32(self.rate_scale)


@dataclass(frozen=True, eq=False)
class PlatformAlignment:
    """The translations of both platforms into one feature space, and the match of their states.

    Attributes
    ----------
    axes
        The principal axes of the states' features. Shape (n_genes, n_dimensions - 1).
    padding
        The constant last coordinate of a point before it is scaled to unit length.
    similarity
        The cosine similarity of each pair of states. Shape (n_query_states, n_reference_states).
    coupling
        The weight of each pair of states in the fit, with the shape of `similarity` and a sum of 1.
    """

    reference_states: ExpressionStates
    query_states: ExpressionStates
    reference_translation: Translation
    query_translation: Translation
    axes: np.ndarray
    padding: float
    similarity: np.ndarray
    coupling: np.ndarray

    @property
    def reference_state_features(self) -> np.ndarray:
        """The features (n_states, n_genes) of the reference's states."""
        return self.reference_translation.translate_rates(self.reference_states.rates)

    def project_features(self, features: np.ndarray) -> np.ndarray:
        """Return unit-length points (n_rows, n_dimensions), whose dot products are cosine similarities."""
        return pad_and_normalize(features @ self.axes, self.padding)

    def embed_reference_states(self, states: ExpressionStates) -> np.ndarray:
        """Return the points of `states`, which can be any groups of reference cells."""
        return self.project_features(self.reference_translation.translate_rates(states.rates))


def align_states(reference: ExpressionStates, query: ExpressionStates) -> PlatformAlignment:
    """Align two sets of states that have the same genes in the same order."""
    reference_scale, query_scale = (MEAN_RATE / (side.proportions @ side.rates).mean() for side in (reference, query))
    reference_values, query_values = np.log1p(reference.rates * reference_scale), np.log1p(query.rates * query_scale)
    deviations = reference_values - reference.proportions @ reference_values
    reference_std = np.sqrt(reference.proportions @ deviations**2)
    coupling = np.sqrt(np.outer(query.proportions, reference.proportions))
    coupling /= coupling.sum()
    reference_centre = coupling.sum(axis=0) @ reference_values
    signal_weights = _compute_signal_weights(reference) * _compute_signal_weights(query)
    for iteration in range(N_ITERATIONS + 1):
        slopes, offsets, residual_variance = _fit_gene_maps(reference_values, query_values, coupling)
        gene_scales = reference_std + reference_std.mean() + 1e-6
        if iteration:  # a gene on which matched states disagree, such as one with a failed probe, gets less weight
            gene_scales = np.sqrt(gene_scales * np.sqrt(residual_variance + residual_variance.mean() + 1e-12))
        gene_scales /= signal_weights
        centre = (coupling.sum(axis=0) @ reference_values + reference_centre) / 2
        reference_features = (reference_values - centre) / gene_scales
        query_features = (query_values * slopes + offsets - centre) / gene_scales
        padding = RELATIVE_PADDING * float(np.median(np.linalg.norm(reference_features, axis=1))) + 1e-6
        similarity = pad_and_normalize(query_features, padding) @ pad_and_normalize(reference_features, padding).T
        logits = similarity / MATCH_TEMPERATURE
        coupling = softmax(logits) * softmax(logits.T).T ** RECIPROCITY * query.proportions[:, None]
        coupling /= coupling.sum()
    axes = svd(np.vstack([reference_features, query_features]), full_matrices=False)[2][:MAX_DIMENSIONS].T
    return PlatformAlignment(
        reference_states=reference,
        query_states=query,
        reference_translation=Translation(float(reference_scale), 1 / gene_scales, -centre / gene_scales),
        query_translation=Translation(float(query_scale), slopes / gene_scales, (offsets - centre) / gene_scales),
        axes=axes,
        padding=padding,
        similarity=similarity,
        coupling=coupling,
    )


def _compute_signal_weights(states: ExpressionStates) -> np.ndarray | float:
    """Return weights below 1 for genes that vary little beyond noise, which are most genes of a wide panel."""
    if states.signal_fractions is None:
        return 1.0
    return np.sqrt(np.clip(states.signal_fractions / FULL_WEIGHT_SIGNAL, MIN_SIGNAL_RATIO, 1))


def _fit_gene_maps(
    reference_values: np.ndarray, query_values: np.ndarray, coupling: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each gene's slope and offset from the query's to the reference's values, and its residual variance."""
    weights = (1 - ORIGIN_WEIGHT) * coupling
    reference_mean, query_mean = weights.sum(axis=0) @ reference_values, weights.sum(axis=1) @ query_values
    reference_variance = weights.sum(axis=0) @ reference_values**2 - reference_mean**2
    query_variance = weights.sum(axis=1) @ query_values**2 - query_mean**2
    covariance = ((weights @ reference_values) * query_values).sum(axis=0) - reference_mean * query_mean
    slopes = np.sqrt(
        (reference_variance + SLOPE_SHRINKAGE * reference_variance.mean())
        / (query_variance + SLOPE_SHRINKAGE * query_variance.mean())
    )
    residual_variance = reference_variance + slopes**2 * query_variance - 2 * slopes * covariance
    return slopes, reference_mean - slopes * query_mean, np.maximum(residual_variance, 0)


def pad_and_normalize(points: np.ndarray, padding: float) -> np.ndarray:
    """Append the constant coordinate `padding` to each row, and scale it to unit length."""
    return normalize_rows(np.hstack([points, np.full((len(points), 1), padding, points.dtype)]))
