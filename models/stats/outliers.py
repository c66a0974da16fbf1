"""Outlier detection that prevents a single replicate from making a feature significant.

Omitting an outlier can remove a finding but never creates one. Otherwise a feature with two stable levels, such as a
gene on the Y chromosome, would be significant whenever exactly one replicate had the other condition's level.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special

from nichelens.models.stats.design import Design
from nichelens.models.stats.distinct_values import map_distinct_values
from nichelens.models.stats.estimates import Estimates
from nichelens.models.stats.least_squares import fit_least_squares
from nichelens.models.stats.variance_prior import fit_variance_prior

# Thresholds for the Bonferroni-corrected p-value of a feature's largest studentized residual
OUTLIER_P_VALUE = 0.02  # below this, the feature is fitted with and without the unit
SUSPECT_P_VALUE = 0.2  # below this, the feature's variance is inflated
MAX_LEVERAGE = 1 - 1e-6  # a unit that the model fits exactly has no residual


@dataclass(frozen=True)
class Outliers:
    """At most one outlying unit per feature. Each array has one entry per feature.

    Attributes
    ----------
    unit_indices
        The index of the outlying unit, or -1.
    replacement_values
        The value that the other units predict for the outlying unit.
    variance_inflation
        The factor on the covariance of the fit in which the outlier, if there is one, is replaced.
    """

    unit_indices: np.ndarray
    replacement_values: np.ndarray
    variance_inflation: np.ndarray


def find_outliers(values: np.ndarray, weights: np.ndarray, min_variance: np.ndarray, design: Design) -> Outliers:
    """Test each feature's largest externally studentized residual.

    Parameters
    ----------
    values, weights
        The values and weights, of shape (n_features, n_units), as for `fit_least_squares`.
    min_variance
        Each feature's lower bound on the variance of its weighted residuals.
    design
        The conditions and covariates of the units.
    """
    fit = fit_least_squares(values, weights, design)
    leverage_complement = 1 - np.where(fit.leverage < MAX_LEVERAGE, fit.leverage, np.nan)
    squared_residuals = weights * fit.residuals**2 / leverage_complement
    variance, df = _estimate_leave_one_out_variance(squared_residuals, fit.residual_variance, fit.estimates.df)
    variance = np.maximum(variance, min_variance[:, None])

    unit_indices = _find_largest_residuals(values, squared_residuals)
    candidates = np.arange(len(values)), unit_indices
    statistic, df = (squared_residuals / variance)[candidates], df[candidates]
    n_units = np.isfinite(squared_residuals).sum(axis=1).clip(1)
    outlier_threshold, suspect_threshold = (
        map_distinct_values(special.stdtrit, df, p_value / 2 / n_units) ** 2
        for p_value in (OUTLIER_P_VALUE, SUSPECT_P_VALUE)
    )
    is_outlier, influence = statistic > outlier_threshold, (fit.effect_leverage / leverage_complement)[candidates]
    # An outlier is omitted from the effect, but counts towards the variance as a residual at `suspect_threshold`.
    outlier_inflation = (1 + influence) * (1 + suspect_threshold / df)
    # A suspected outlier stays in the fit, and the square of its influence on the effect is added to the variance.
    suspect_inflation = 1 + influence * statistic * (df + 1) / (df + statistic)
    return Outliers(
        np.where(is_outlier, unit_indices, -1),
        (values - fit.residuals / leverage_complement)[candidates],
        np.select([is_outlier, statistic > suspect_threshold], [outlier_inflation, suspect_inflation], 1),
    )


def fit_with_outliers(
    fit_rows: Callable[[np.ndarray, np.ndarray], Estimates], values: np.ndarray, outliers: Outliers
) -> Estimates:
    """Fit each feature that has an outlier with and without it, and return the less significant result.

    Parameters
    ----------
    fit_rows
        Fits the model, given rows of values and the feature index of each row. It must estimate its priors from the
        first `len(values)` rows only, in which outliers are replaced.
    values
        The values, of shape (n_features, n_units).
    outliers
        The outliers of `values`.
    """
    feature_indices, flagged_indices = np.arange(len(values)), np.flatnonzero(outliers.unit_indices >= 0)
    replaced_values, outlier_units = values.copy(), outliers.unit_indices[flagged_indices]
    replaced_values[flagged_indices, outlier_units] = outliers.replacement_values[flagged_indices]
    row_feature_indices = np.concatenate([feature_indices, flagged_indices])
    estimates = fit_rows(np.vstack([replaced_values, values[flagged_indices]]), row_feature_indices)
    estimates.covariance[feature_indices] *= outliers.variance_inflation[:, None, None]
    estimates.outlier_indices[...] = outliers.unit_indices[row_feature_indices]
    estimates.is_outlier_omitted[flagged_indices] = True

    original_rows = len(values) + np.arange(len(flagged_indices))
    original_p_values, replaced_p_values = (
        estimates.select_rows(rows).compute_p_values() for rows in (original_rows, flagged_indices)
    )
    should_use_original = original_p_values > replaced_p_values
    selected_rows = feature_indices.copy()
    selected_rows[flagged_indices] = np.where(should_use_original, original_rows, flagged_indices)
    return estimates.select_rows(selected_rows)


def _estimate_leave_one_out_variance(
    squared_residuals: np.ndarray, residual_variance: np.ndarray, residual_df: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the leave-one-out moderated variances (n_features, n_units) and their degrees of freedom."""
    residual_df = residual_df[:, None]
    remaining_squares = np.maximum(residual_df * residual_variance[:, None] - squared_residuals, 0)
    # The prior is also fitted without the unit, because the unit may be an outlier in most features.
    prior_df, prior_variance = np.zeros((2, squared_residuals.shape[1]))
    for unit_index, unit_squares in enumerate(remaining_squares.T):
        if (is_valid := np.isfinite(unit_squares) & (residual_df[:, 0] > 1)).any():
            remaining_df = residual_df[is_valid, 0] - 1
            prior_df[unit_index], prior_variance[unit_index] = fit_variance_prior(
                unit_squares[is_valid] / remaining_df, remaining_df
            )
    df = np.where(residual_df > 1, residual_df - 1 + prior_df, np.nan)
    return (prior_df * prior_variance + remaining_squares) / df, df


def _find_largest_residuals(values: np.ndarray, squared_residuals: np.ndarray) -> np.ndarray:
    """Return the index of each feature's unit with the largest residual.

    The two units of a pair, or of a condition with two replicates, have equal residuals. Such ties are broken by the
    distance from the feature's median.
    """
    is_largest = squared_residuals >= (1 - 1e-6) * np.nan_to_num(squared_residuals).max(axis=1, keepdims=True)
    unit_indices, tied_rows = is_largest.argmax(axis=1), np.flatnonzero(is_largest.sum(axis=1) > 1)
    distances = np.abs(values[tied_rows] - np.nanmedian(values[tied_rows], axis=1, keepdims=True))
    unit_indices[tied_rows] = np.where(is_largest[tied_rows], distances, -1).argmax(axis=1)
    return unit_indices
