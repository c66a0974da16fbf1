"""The mixing prior: a softmax regression that predicts mixture weights from geometry and library sizes.

Along the source axis, the order is the cell itself, its `N_NEIGHBOURS` neighbours, ambient RNA and uniform noise.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy import optimize

from nichelens.models.resolvi.geometry import DISTANCE_DECAY, N_NEIGHBOURS
from nichelens.models.resolvi.subgraph import CellSubgraph
from nichelens.models.stats.arrays import sum_rows_by_group

# Slices of the source axis.
TRUE = slice(0, 1)
DIFFUSION = slice(1, 1 + N_NEIGHBOURS)
BACKGROUND = slice(1 + N_NEIGHBOURS, 3 + N_NEIGHBOURS)
N_SOURCES = BACKGROUND.stop

# The features of a source's log odds against the cell itself, with their default coefficients.
# Fits store their coefficients as an array in this order.
FEATURE_DEFAULTS = {
    "neighbour_intercept": -1.7,
    "distance": -DISTANCE_DECAY,
    "log_distance": 0.0,
    "exposure": 0.5,
    "neighbour_spacing": 0.0,
    "target_spacing": 0.0,
    "neighbour_density": -0.5,
    "ambient_intercept": -4.0,
    "noise_intercept": -4.0,
    "background_target_size": -0.7,
    "background_target_spacing": 0.0,
    "neighbour_size": 1.0,  # must be last, because `fit_coefficients` bounds the last coefficient
}
N_FEATURES = len(FEATURE_DEFAULTS)
DEFAULT_COEFFICIENTS = np.array(list(FEATURE_DEFAULTS.values()))
COEFFICIENT_PRECISION = 30.0  # inverse variance of the Gaussian prior that is centred on DEFAULT_COEFFICIENTS
SECTION_PSEUDOCOUNT = 500.0  # counts; damps the update of the section offsets
# Ambient RNA has the profile of the average cell, so without a bound it would absorb the cells' common genes.
AMBIENT_INDEX, MAX_AMBIENT_INTERCEPT = list(FEATURE_DEFAULTS).index("ambient_intercept"), -3.8
MAX_BACKGROUND_OFFSET = 0.5  # log odds by which a section's background may exceed that bound
MAX_LBFGS_EVALUATIONS = 5  # per call of `fit_coefficients`
# The likelihood cannot distinguish a cell from a neighbour in the same state, so the coefficients would drift at any
# sample size. Each count therefore adds a pseudo-count of this weight, distributed according to the default prior.
PSEUDOCOUNT_WEIGHT = 0.01


@dataclass(frozen=True, eq=False)
class MixtureFit:
    """The mixture of each cell of a subgraph. A rate is a source's weight times its expression of the entry's gene.

    Attributes
    ----------
    weights, source_counts
        The weight of each source, and the expected counts from it. Shape (n_targets, N_SOURCES).
    true_weights
        The weight of each entry's own cell. Like all rates, it has shape (n_entries,).
    true_rates, diffusion_rates, background_rates
        The rates of the cell itself, of all its neighbours, and of ambient RNA and noise.
    distinct_diffusion_rates, distinct_background_rates
        The parts from sources that express the gene clearly more than the cell.
    """

    weights: np.ndarray
    source_counts: np.ndarray
    true_weights: np.ndarray
    true_rates: np.ndarray
    diffusion_rates: np.ndarray
    background_rates: np.ndarray
    distinct_diffusion_rates: np.ndarray
    distinct_background_rates: np.ndarray

    @property
    def total_rates(self) -> np.ndarray:
        return self.true_rates + self.diffusion_rates + self.background_rates + np.float32(1e-20)

    @property
    def relative_contamination_rates(self) -> np.ndarray:
        """The rates of diffusion plus background, on the scale of the true expression."""
        return (self.diffusion_rates + self.background_rates) / self.true_weights


class MixingFeatures:
    """The inputs of the mixing prior for the target cells of a subgraph.

    Attributes
    ----------
    values
        The features. They are zero for the cell itself, the reference category.
        Shape (N_FEATURES, n_targets, N_SOURCES).
    fixed_logits
        The offsets that have no coefficient. They are -inf for masked neighbours. Shape (n_targets, N_SOURCES).
    section_codes
        The section of each cell. Shape (n_targets,).
    pseudocounts
        The pseudo-counts; see `PSEUDOCOUNT_WEIGHT`. Shape (n_targets, N_SOURCES).
    """

    def __init__(self, subgraph: CellSubgraph) -> None:
        data, target_cells, neighbour_cells = subgraph.data, subgraph.target_cells, subgraph.neighbour_cells
        geometry = data.geometry
        distances = geometry.distances[target_cells]
        target_size, target_spacing = (
            data.log_size_factors[target_cells, None],
            geometry.log_spacing[target_cells, None],
        )
        features = {
            "neighbour_intercept": (DIFFUSION, 1),
            "distance": (DIFFUSION, distances),
            "log_distance": (DIFFUSION, np.log(distances + 0.1)),
            "exposure": (DIFFUSION, geometry.exposure[target_cells]),
            "neighbour_spacing": (DIFFUSION, geometry.log_spacing[neighbour_cells]),
            "target_spacing": (DIFFUSION, target_spacing),
            "neighbour_density": (DIFFUSION, geometry.log_density[neighbour_cells]),
            "ambient_intercept": (BACKGROUND, np.array([1, 0])),
            "noise_intercept": (BACKGROUND, np.array([0, 1])),
            "background_target_size": (BACKGROUND, target_size),
            "background_target_spacing": (BACKGROUND, target_spacing),
            "neighbour_size": (DIFFUSION, data.log_size_factors[neighbour_cells]),
        }
        self.values = np.zeros((N_FEATURES, subgraph.n_targets, N_SOURCES), np.float32, like=subgraph.entry_counts)
        for index, name in enumerate(FEATURE_DEFAULTS):
            source_slice, feature_values = features[name]
            self.values[index, :, source_slice] = feature_values
        # The counts from a neighbour do not depend on the target's library size, so their odds are inverse to it.
        self.fixed_logits = np.zeros((subgraph.n_targets, N_SOURCES), np.float32, like=self.values)
        self.fixed_logits[:, DIFFUSION] = np.where(subgraph.neighbour_mask, -target_size, -np.inf)
        self.section_codes = data.section_codes[target_cells]

        default_weights = MixingPrior.from_coefficients(data.n_sections).predict_weights(self)
        default_weights[:, BACKGROUND] = 0
        total_pseudocounts = PSEUDOCOUNT_WEIGHT * subgraph.library_sizes[:, None]
        self.pseudocounts = total_pseudocounts * default_weights / default_weights.sum(axis=1, keepdims=True)


@dataclass(frozen=True, eq=False)
class MixingPrior:
    """The parameters of the softmax regression. The fitting methods return updated copies.

    Attributes
    ----------
    coefficients
        The coefficients in the order of `FEATURE_DEFAULTS`. Shape (N_FEATURES,).
    section_offsets
        The logit offsets of the true, diffusion and background sources. Shape (n_sections, 3).
    """

    coefficients: np.ndarray
    section_offsets: np.ndarray

    @classmethod
    def from_coefficients(cls, n_sections: int, coefficients: np.ndarray = DEFAULT_COEFFICIENTS) -> MixingPrior:
        """Create a prior whose section offsets are zero."""
        return cls(coefficients, np.zeros((n_sections, 3)))

    def predict_weights(self, features: MixingFeatures) -> np.ndarray:
        """Return the (n_targets, N_SOURCES) prior means of the mixture weights."""
        offsets = np.repeat(self.section_offsets, [1, N_NEIGHBOURS, 2], axis=1).astype(np.float32)
        logits = np.tensordot(self.coefficients.astype(np.float32), features.values, 1) + features.fixed_logits
        odds = np.exp(np.minimum(logits + offsets[features.section_codes], 20))
        return odds / odds.sum(axis=1, keepdims=True)

    def fit_coefficients(
        self, subgraph: CellSubgraph, features: MixingFeatures, evaluate_weights: Callable[[np.ndarray], MixtureFit]
    ) -> MixingPrior:
        """Take a few L-BFGS steps towards the maximum a posteriori coefficients.

        The likelihood treats transcripts as independent, so each cell's mixture weights are marginalised out.
        `evaluate_weights` is `SourceProfiles.fit_mixtures`.
        """
        flat_features = features.values.reshape(N_FEATURES, -1)
        library_sizes = subgraph.library_sizes[:, None]
        whitening = self._compute_whitening(features, library_sizes)

        def compute_loss_and_gradient(whitened_step: np.ndarray) -> tuple[float, np.ndarray]:
            candidate = replace(self, coefficients=self.coefficients + whitening @ whitened_step)
            weights, deviation = candidate.predict_weights(features), candidate.coefficients - DEFAULT_COEFFICIENTS
            fit = evaluate_weights(weights)
            residuals = fit.source_counts + features.pseudocounts - (1 + PSEUDOCOUNT_WEIGHT) * weights * library_sizes
            gradient = COEFFICIENT_PRECISION * deviation - np.asarray(flat_features @ residuals.ravel())
            log_likelihood = (subgraph.entry_counts * np.log(fit.total_rates)).sum(dtype=float)
            log_likelihood += (features.pseudocounts * np.log(weights + 1e-20)).sum(dtype=float)
            return COEFFICIENT_PRECISION * deviation @ deviation / 2 - log_likelihood, whitening.T @ gradient

        # Diffusion from a neighbour is at least proportional to its library size. Without this bound the coefficient
        # would learn that cells of one type have similar library sizes.
        lower_bound = (DEFAULT_COEFFICIENTS[-1] - self.coefficients[-1]) / whitening[-1, -1]
        solution = optimize.minimize(
            compute_loss_and_gradient,
            np.zeros(N_FEATURES),
            jac=True,
            method="L-BFGS-B",
            bounds=[(None, None)] * (N_FEATURES - 1) + [(lower_bound, None)],
            options={"maxfun": MAX_LBFGS_EVALUATIONS},
        )
        coefficients = self.coefficients + whitening @ solution.x
        coefficients[AMBIENT_INDEX] = min(coefficients[AMBIENT_INDEX], MAX_AMBIENT_INTERCEPT)
        return replace(self, coefficients=coefficients)

    def fit_section_offsets(
        self, subgraph: CellSubgraph, features: MixingFeatures, evaluate_weights: Callable[[np.ndarray], MixtureFit]
    ) -> MixingPrior:
        """Take one damped EM step on the section offsets, which model each section's level of contamination."""
        weights = self.predict_weights(features)
        posterior_counts = evaluate_weights(weights).source_counts + features.pseudocounts
        prior_counts = (1 + PSEUDOCOUNT_WEIGHT) * weights * subgraph.library_sizes[:, None]
        posterior_totals, prior_totals = (
            sum_rows_by_group(_sum_by_source_type(counts), features.section_codes, len(self.section_offsets))
            + SECTION_PSEUDOCOUNT
            for counts in (posterior_counts, prior_counts)
        )
        offsets = self.section_offsets + np.log(posterior_totals / prior_totals)
        offsets[:, 2] = np.minimum(offsets[:, 2], offsets[:, 0] + MAX_BACKGROUND_OFFSET)
        return replace(self, section_offsets=offsets)

    def _compute_whitening(self, features: MixingFeatures, library_sizes: np.ndarray) -> np.ndarray:
        """Return the (N_FEATURES, N_FEATURES) inverse Cholesky factor of the regularized Fisher information.

        It is upper triangular, so a bound on the last coefficient is a bound on the last whitened coordinate.
        """
        flat_features, weights = features.values.reshape(N_FEATURES, -1), self.predict_weights(features)
        feature_means = np.einsum("fcs,cs->fc", features.values, weights).astype(np.float64)
        second_moment = (flat_features * (weights * library_sizes).ravel()).astype(np.float64) @ flat_features.T
        information = np.asarray(second_moment - (feature_means * library_sizes.T) @ feature_means.T)
        return np.linalg.inv(np.linalg.cholesky(information + COEFFICIENT_PRECISION * np.eye(N_FEATURES))).T


def _sum_by_source_type(values: np.ndarray) -> np.ndarray:
    """Sum (n_cells, N_SOURCES) values to (n_cells, 3): true, diffusion and background."""
    return np.add.reduceat(values, [TRUE.start, DIFFUSION.start, BACKGROUND.start], axis=1)
