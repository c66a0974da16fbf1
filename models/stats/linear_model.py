"""Weighted linear models with empirical Bayes moderation of the variances, as in limma (Smyth 2004)."""

import numpy as np
from scipy import special

from nichelens.models.stats.design import Design
from nichelens.models.stats.distinct_values import map_distinct_values
from nichelens.models.stats.estimates import Estimates
from nichelens.models.stats.least_squares import fit_least_squares
from nichelens.models.stats.outliers import find_outliers, fit_with_outliers
from nichelens.models.stats.variance_prior import fit_variance_prior


def fit_moderated_linear_model(
    values: np.ndarray, design: Design, sampling_variance: np.ndarray | None = None
) -> Estimates:
    """Fit a linear model to each feature, with moderated variances and outlier handling.

    The variance of a value is modelled as its sampling variance plus a between-replicate variance that is common to all
    features, times one factor per feature. The factors are shrunk towards a common prior.

    Parameters
    ----------
    values
        The values, of shape (n_features, n_units), NaN where not observed.
    design
        The conditions and covariates of the units.
    sampling_variance
        The variance of each value that is due to finite counts, broadcastable to `values`. Zero by default.

    Returns
    -------
    The effects, on the scale of `values`.
    """
    n_features, is_observed = len(values), np.isfinite(values)
    sampling_variance = np.where(is_observed, 0.0 if sampling_variance is None else sampling_variance, 1.0)
    unweighted_fit = fit_least_squares(values, np.ones_like(sampling_variance), design)
    if not (is_tested := np.isfinite(unweighted_fit.residual_variance)).any():
        return unweighted_fit.estimates
    mean_sampling_variance = (sampling_variance * is_observed).sum(axis=1) / np.maximum(is_observed.sum(axis=1), 1)
    replicate_variance = _estimate_replicate_variance(
        unweighted_fit.residual_variance[is_tested],
        unweighted_fit.estimates.df[is_tested],
        mean_sampling_variance[is_tested],
    )
    weights = 1 / (replicate_variance + sampling_variance)
    # A residual variance below the sampling variance is an underestimate.
    min_variance = np.maximum(mean_sampling_variance / (replicate_variance + mean_sampling_variance), 1e-12)

    def fit_rows(row_values: np.ndarray, feature_indices: np.ndarray) -> Estimates:
        fit = fit_least_squares(row_values, weights[feature_indices], design)
        estimates, df = fit.estimates, fit.estimates.df.copy()
        prior_df, prior_variance = fit_variance_prior(
            fit.residual_variance[:n_features][is_tested], df[:n_features][is_tested]
        )
        moderated_variance = (prior_df * prior_variance + df * fit.residual_variance) / (prior_df + df)
        moderated_variance = np.maximum(moderated_variance, min_variance[feature_indices])
        estimates.covariance[...] *= np.nan_to_num(moderated_variance, nan=1)[:, None, None]
        estimates.df[...] += prior_df
        return estimates

    return fit_with_outliers(fit_rows, values, find_outliers(values, weights, min_variance, design))


def _estimate_replicate_variance(residual_variance: np.ndarray, df: np.ndarray, sampling_variance: np.ndarray) -> float:
    """Estimate the between-replicate variance as the median excess of the residual over the sampling variance."""
    chi_square_medians = map_distinct_values(lambda distinct_df: special.chdtri(distinct_df, 0.5) / distinct_df, df)
    excess_variance = np.median(residual_variance / chi_square_medians - sampling_variance)
    return float(max(excess_variance, 0.1 * np.median(sampling_variance), 1e-12))
