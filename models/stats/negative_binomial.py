"""Negative binomial regression with a log link and known dispersions, vectorised over features.

Counts and means have shape (n_units, n_features), so that NumPy's inner loops run along the long axis. `predictors` has
shape (n_units, n_coefficients). The variance of a count is mean + dispersion * mean ** 2.
"""

import numpy as np

from nichelens.models.stats.matrix_stacks import compute_gram_matrices, solve_systems

MIN_MEAN = 0.5  # DESeq2's lower bound on a fitted count
RIDGE = 1e-10  # keeps information matrices invertible
MAX_ITERATIONS = 100
TOLERANCE = 1e-6  # the fit has converged when no log fitted mean changes by more than this
# The largest change in a log fitted mean per iteration. The log-likelihood's third derivative in it is bounded by the
# second, so every Newton step below 1.79 raises the likelihood.
MAX_STEP = 1.5


def compute_information_matrices(
    predictors: np.ndarray, means: np.ndarray, dispersions: np.ndarray | float
) -> np.ndarray:
    """Return the Fisher information matrix of each feature."""
    return compute_gram_matrices(predictors, means / (1 + means * dispersions), RIDGE)


def compute_pseudocounts(size_factors: np.ndarray, predictors: np.ndarray) -> np.ndarray:
    """Return half of each unit's leverage, which Firth's (1993) correction adds to Poisson counts.

    The pseudo-counts keep every estimate finite, even if a condition or a covariate level has only zeros. Unlike a
    bound or a penalty on the coefficients, they do not depend on how the design is coded.
    """
    return (np.linalg.qr(predictors * np.sqrt(size_factors)[:, None]).Q ** 2).sum(axis=1) / 2


def fit_regression(
    counts: np.ndarray, size_factors: np.ndarray, predictors: np.ndarray, dispersions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Maximize the likelihood of each feature by damped Newton steps.

    Parameters
    ----------
    counts
        The counts, which must all be positive, so add `compute_pseudocounts` first.
    size_factors
        The relative library size of each unit.
    predictors
        The design matrix, of shape (n_units, n_coefficients), of full rank.
    dispersions
        The dispersion of each feature.

    Returns
    -------
    The natural-log coefficients of shape (n_coefficients, n_features), and the fitted means.
    """
    size_factors, active_indices = size_factors[:, None], np.arange(counts.shape[1])
    initial_rates = (counts / size_factors + counts.sum(axis=0) / size_factors.sum()) / 2
    coefficients = np.linalg.pinv(predictors) @ np.log(initial_rates)
    for _ in range(MAX_ITERATIONS):
        active_counts, dispersion = counts.take(active_indices, axis=1), dispersions[active_indices]
        means = size_factors * np.exp(predictors @ coefficients.take(active_indices, axis=1))
        overdispersion = 1 + dispersion * means
        weights = means * (1 + dispersion * active_counts) / overdispersion**2  # the observed curvature
        score = predictors.T @ ((active_counts - means) / overdispersion)
        step = solve_systems(compute_gram_matrices(predictors, weights, RIDGE), score.T[:, :, None])[:, :, 0].T
        step_length = np.abs(predictors @ step).max(axis=0)
        coefficients[:, active_indices] += step / np.maximum(step_length / MAX_STEP, 1)
        if not len(active_indices := active_indices[step_length > TOLERANCE]):
            break
    return coefficients, size_factors * np.exp(predictors @ coefficients)


def compute_likelihood_ratio(
    counts: np.ndarray, means: np.ndarray, null_means: np.ndarray, dispersions: np.ndarray
) -> np.ndarray:
    """Return twice the log-likelihood ratio of `means` to `null_means` for each feature."""
    theta = 1 / dispersions
    terms = counts * np.log(means / null_means)
    terms -= (counts + theta) * np.log1p((means - null_means) / (theta + null_means))
    return 2 * terms.sum(axis=0)
