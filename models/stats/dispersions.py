"""Negative binomial dispersions, estimated and shrunk as in DESeq2 (Love et al. 2014), vectorised over features.

The likelihood is evaluated once, on a grid of log dispersions that all features share. Both the maximum likelihood and
the shrunk estimates are interpolated from it. Counts and means have shape (n_units, n_features).
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import optimize, sparse, special

from nichelens.models.stats.matrix_stacks import compute_log_determinants, iter_feature_blocks
from nichelens.models.stats.negative_binomial import (
    MIN_MEAN,
    compute_information_matrices,
    compute_pseudocounts,
    fit_regression,
)
from nichelens.models.stats.variance_prior import compute_trigamma, solve_chi_square_df

MIN_DISPERSION = 1e-8
MIN_TREND_DISPERSION = 100 * MIN_DISPERSION  # a feature below this is Poisson, and is uninformative about the trend
MIN_TREND_FEATURES = 10
MAX_TREND_ITERATIONS = 50
MIN_PRIOR_VARIANCE = 0.25  # the minimum variance of log dispersions around the trend
MAX_PRIOR_DF = 10.0
OUTLIER_THRESHOLD = 2.0  # in standard deviations above the trend; such dispersions are not shrunk
MAX_GRID_STEP = 0.75  # in log dispersion
WINDOW_RADIUS = 3  # the grid points on each side of the best one through which a polynomial is fitted
N_SUBSTEPS = 8  # per grid step, at which that polynomial is evaluated
MIN_STIRLING_THETA = 100.0  # from here, Stirling's series is more precise than a difference of log-gammas


@dataclass(frozen=True)
class DispersionGrid:
    """The negative Cox-Reid adjusted log-likelihood of each feature, up to a constant.

    Attributes
    ----------
    log_dispersions
        The equally spaced grid. Its last `WINDOW_RADIUS` points lie above the largest valid dispersion.
    losses
        The values at the grid points, of shape (n_points, n_features).
    """

    log_dispersions: np.ndarray
    losses: np.ndarray

    def find_optima(self, penalties: np.ndarray | float = 0) -> np.ndarray:
        """Return the dispersion of each feature that minimizes `losses + penalties`."""
        grid, losses = self.log_dispersions, self.losses + penalties
        best_indices, feature_indices = losses[:-WINDOW_RADIUS].argmin(axis=0), np.arange(losses.shape[1])
        offsets = np.arange(-WINDOW_RADIUS, WINDOW_RADIUS + 1)
        windows = losses[np.maximum(best_indices, WINDOW_RADIUS)[:, None] + offsets, feature_indices[:, None]]
        fine_offsets = np.arange(-N_SUBSTEPS - 1, N_SUBSTEPS + 2) / N_SUBSTEPS
        interpolation = np.vander(fine_offsets, len(offsets)) @ np.linalg.inv(np.vander(offsets))
        fine_losses = (windows - windows[:, WINDOW_RADIUS, None]) @ interpolation.T
        fine_indices = fine_losses[:, 1:-1].argmin(axis=1) + 1
        left, centre, right = (fine_losses[feature_indices, fine_indices + shift] for shift in (-1, 0, 1))
        vertices = ((left - right) / np.maximum(2 * (left - 2 * centre + right), 1e-300)).clip(-1, 1)
        optima = grid[best_indices] + (fine_offsets[fine_indices] + vertices / N_SUBSTEPS) * (grid[1] - grid[0])
        # The likelihood is flat within rounding error at the lowest grid points.
        return np.exp(np.where(best_indices < WINDOW_RADIUS, grid[0], np.minimum(optima, grid[-1 - WINDOW_RADIUS])))


def estimate_shrunk_dispersions(
    counts: np.ndarray, size_factors: np.ndarray, predictors: np.ndarray, is_in_prior: np.ndarray
) -> tuple[np.ndarray, float]:
    """Estimate each feature's dispersion, and shrink it towards a mean-dispersion trend.

    Parameters
    ----------
    counts
        The counts, of shape (n_units, n_features).
    size_factors
        The relative library size of each unit.
    predictors
        The design matrix, of shape (n_units, n_coefficients), of full rank.
    is_in_prior
        A mask of the features from which the trend and the variance around it are estimated.

    Returns
    -------
    The dispersions, and the degrees of freedom of the prior. With too few features for a trend, the dispersions are not
    shrunk and the degrees of freedom are 0.
    """
    grid = compute_dispersion_grid(counts, _fit_means(counts, size_factors, predictors), predictors)
    ml_estimates = grid.find_optima()
    if (is_informative := is_in_prior & (ml_estimates >= MIN_TREND_DISPERSION)).sum() < MIN_TREND_FEATURES:
        return ml_estimates, 0.0
    base_means = (counts / size_factors[:, None]).mean(axis=0)
    log_trend = np.log(_fit_trend(base_means, np.where(is_in_prior, ml_estimates, 0)))
    residuals = np.log(ml_estimates) - log_trend
    absolute_deviations = np.abs(residuals[is_informative] - np.median(residuals[is_informative]))
    residual_std = np.median(absolute_deviations) / special.ndtri(0.75)
    sampling_variance = compute_trigamma((predictors.shape[0] - predictors.shape[1]) / 2)
    prior_variance = max(residual_std**2 - sampling_variance, MIN_PRIOR_VARIANCE)
    map_estimates = grid.find_optima((grid.log_dispersions[:, None] - log_trend) ** 2 / (2 * prior_variance))
    is_outlier = residuals > OUTLIER_THRESHOLD * residual_std
    return np.where(is_outlier, ml_estimates, map_estimates), solve_chi_square_df(prior_variance, MAX_PRIOR_DF)


def compute_dispersion_grid(counts: np.ndarray, means: np.ndarray, predictors: np.ndarray) -> DispersionGrid:
    """Evaluate the likelihood of each feature on a grid that covers all valid dispersions.

    Parameters
    ----------
    counts, means
        The observed counts and their fitted means. Shape (n_units, n_features).
    predictors
        The design matrix, of shape (n_units, n_coefficients), from which `means` were fitted.
    """
    log_range = np.log(_get_max_dispersion(len(predictors)) / MIN_DISPERSION)
    n_steps = int(np.ceil(log_range / MAX_GRID_STEP))
    log_dispersions = np.log(MIN_DISPERSION) + np.arange(n_steps + 1 + WINDOW_RADIUS) * log_range / n_steps
    dispersions, losses = np.exp(log_dispersions), np.empty((len(log_dispersions), counts.shape[1]))
    for features in iter_feature_blocks(counts.shape[1], predictors):
        block_counts, block_means = np.ascontiguousarray(counts[:, features]), np.ascontiguousarray(means[:, features])
        losses[:, features] = -_sum_gamma_terms(block_counts, 1 / dispersions)
        for row, dispersion in zip(losses[:, features], dispersions, strict=True):
            # `log1p` takes twice as long, and its precision would only matter below `MIN_TREND_DISPERSION`.
            row += np.einsum("uf,uf->f", block_counts + 1 / dispersion, np.log(1 + dispersion * block_means))
            row += compute_log_determinants(compute_information_matrices(predictors, block_means, dispersion)) / 2
    return DispersionGrid(log_dispersions, losses)


def _sum_gamma_terms(counts: np.ndarray, thetas: np.ndarray) -> np.ndarray:
    """Return the sum over units of log(Gamma(theta + y) / Gamma(theta) / theta^y), with shape (n_thetas, n_features).

    The term is computed once per distinct count y. `thetas` must be descending.
    """
    n_units, n_features = counts.shape
    codes, distinct_counts = pd.factorize(counts.T.ravel())
    values = distinct_counts[:, None]
    large, small = np.split(thetas, [np.count_nonzero(thetas >= MIN_STIRLING_THETA)])
    terms = np.hstack(
        [
            (large + values - 0.5) * np.log1p(values / large) - values + (1 / (large + values) - 1 / large) / 12,
            special.gammaln(small + values) - special.gammaln(small) - values * np.log(small),
        ]
    )
    indptr = np.arange(n_features + 1) * n_units
    return (sparse.csr_array((np.ones(len(codes)), codes, indptr), (n_features, len(terms))) @ terms).T


def _get_max_dispersion(n_units: int) -> float:
    return max(10, n_units)


def _fit_means(counts: np.ndarray, size_factors: np.ndarray, predictors: np.ndarray) -> np.ndarray:
    """Fit the expected counts: group means for a one-way design, otherwise a regression with moment dispersions."""
    rates = counts / size_factors[:, None]
    linear_fit = predictors @ (np.linalg.pinv(predictors) @ rates)
    if len(np.unique(predictors.round(9), axis=0)) == predictors.shape[1]:
        return np.maximum(size_factors[:, None] * linear_fit, MIN_MEAN)
    linear_fit, base_means = np.maximum(linear_fit, 1), rates.mean(axis=0)
    residual_df = predictors.shape[0] - predictors.shape[1]
    residual_estimates = (((rates - linear_fit) ** 2 - linear_fit) / linear_fit**2).sum(axis=0) / residual_df
    marginal_estimates = (rates.var(axis=0, ddof=1) - base_means * (1 / size_factors).mean()) / base_means**2
    dispersions = np.clip(
        np.minimum(residual_estimates, marginal_estimates), MIN_DISPERSION, _get_max_dispersion(len(predictors))
    )
    counts = counts + compute_pseudocounts(size_factors, predictors)[:, None]
    return np.hstack(
        [
            fit_regression(counts[:, features], size_factors, predictors, dispersions[features])[1]
            for features in iter_feature_blocks(len(dispersions), predictors)
        ]
    )


def _fit_trend(base_means: np.ndarray, dispersions: np.ndarray) -> np.ndarray:
    """Fit a + b / mean by a gamma regression without outliers. Fall back to a constant unless a and b are positive."""
    predictors = np.column_stack([np.ones(len(base_means)), 1 / base_means])
    trend = constant_trend = np.full(len(base_means), dispersions[dispersions >= MIN_TREND_DISPERSION].mean())
    for _ in range(MAX_TREND_ITERATIONS):
        ratios = dispersions / trend
        is_inlier = (ratios > 1e-4) & (ratios < 15)
        if is_inlier.sum() < MIN_TREND_FEATURES:
            return constant_trend
        coefficients, _ = optimize.nnls(predictors[is_inlier] / trend[is_inlier, None], ratios[is_inlier])
        previous_trend, trend = trend, predictors @ coefficients
        if np.allclose(trend, previous_trend, rtol=1e-4, atol=0):
            break
    return trend if coefficients.all() else constant_trend
