"""Negative binomial tests on one count per feature and unit, after DESeq2 (Love et al. 2014)."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from nichelens.models.stats.design import Design, DesignMatrix
from nichelens.models.stats.dispersions import estimate_shrunk_dispersions
from nichelens.models.stats.estimates import Estimates, compute_wald_statistics
from nichelens.models.stats.least_squares import fit_least_squares
from nichelens.models.stats.matrix_stacks import invert_matrices, iter_feature_blocks
from nichelens.models.stats.negative_binomial import (
    compute_information_matrices,
    compute_likelihood_ratio,
    compute_pseudocounts,
    fit_regression,
)
from nichelens.models.stats.outliers import Outliers, find_outliers, fit_with_outliers

DEFAULT_DISPERSION = 0.05  # used if there are too few replicates to estimate a dispersion
MAX_DF_FACTOR = 4.0  # the largest increase in degrees of freedom for a feature whose variance is mainly Poisson
MIN_STATISTIC = 1e-4  # below this, the ratio of two test statistics is rounding error
ANSCOMBE_OFFSET = 3 / 8


def fit_count_model(counts: np.ndarray, size_factors: np.ndarray, design: Design) -> tuple[Estimates, np.ndarray]:
    """Fit a negative binomial model to each feature, with shrunk dispersions and outlier handling.

    Parameters
    ----------
    counts
        The counts, of shape (n_features, n_units), NaN where not measured.
    size_factors
        The relative library size of each unit.
    design
        The conditions and covariates of the units.

    Returns
    -------
    The effects as log2 fold changes, and the dispersion of each feature.
    """
    counts = np.asfortranarray(counts)  # NumPy is several times faster if its inner loops run along the features
    n_features, outliers = len(counts), _find_count_outliers(counts, size_factors, design)
    dispersions = np.full(2 * n_features, DEFAULT_DISPERSION)  # a feature with an outlier is fitted in two rows

    def fit_rows(row_counts: np.ndarray, _: np.ndarray) -> Estimates:
        estimates = Estimates.create_empty(len(row_counts), design)
        for rows, unit_mask, design_matrix in design.iter_matrices(np.isfinite(row_counts)):
            # Dispersions are estimated from all features with counts in these units, not only from `rows`.
            unit_counts = np.ascontiguousarray(row_counts.T[unit_mask])
            is_pooled = unit_counts.sum(axis=0) > 0  # False for a sum that is NaN
            pooled_rows, rows = np.flatnonzero(is_pooled), rows[is_pooled[rows]]
            block_counts, block_sizes = unit_counts.take(rows, axis=1).T, size_factors[unit_mask]
            if len(rows) and not design_matrix.untestable_reason:
                pooled_dispersions, prior_df = estimate_shrunk_dispersions(
                    unit_counts.take(pooled_rows, axis=1), block_sizes, design_matrix.values, pooled_rows < n_features
                )
                dispersions[rows] = pooled_dispersions[np.searchsorted(pooled_rows, rows)]
                # DESeq2 treats dispersions as known, which gives infinite degrees of freedom. Their uncertainty
                # matters in proportion to their part of the variance, so low counts get more degrees of freedom.
                excess = np.maximum(dispersions[rows], np.median(pooled_dispersions)) * block_counts.mean(axis=1)
                df_factor = np.minimum(1 + 1 / excess, MAX_DF_FACTOR) if prior_df else 1
                estimates.df[rows] = (design_matrix.residual_df + prior_df) * df_factor
            estimates.design_matrices[rows] = design_matrix
            estimates.effects[rows], estimates.covariance[rows] = estimate_log2_effects(
                block_counts, block_sizes, design_matrix, dispersions[rows]
            )
        return estimates

    return fit_with_outliers(fit_rows, counts, outliers), dispersions[:n_features]


def fit_log2_effects(
    counts: np.ndarray, size_factors: np.ndarray, design_matrix: DesignMatrix, dispersions: np.ndarray
) -> np.ndarray:
    """Return the effects of `estimate_log2_effects`, without the second fit that their covariance needs."""
    effects = np.empty((len(counts), design_matrix.n_effects))
    for rows, _, coefficients, _ in _iter_block_fits(counts, size_factors, design_matrix.values, dispersions):
        effects[rows] = coefficients[-design_matrix.n_effects :].T
    return effects / np.log(2)


def estimate_log2_effects(
    counts: np.ndarray, size_factors: np.ndarray, design_matrix: DesignMatrix, dispersions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Estimate the tested effects for known dispersions.

    Parameters
    ----------
    counts
        The counts, of shape (n_features, n_units), for the units of `design_matrix`, without NaN.
    size_factors
        The relative library size of each of these units.
    design_matrix
        The model to fit.
    dispersions
        The dispersion of each feature.

    Returns
    -------
    The log2 effects of shape (n_features, n_effects) and their covariance. The covariance is scaled so that the Wald
    statistic equals the likelihood ratio statistic, because the plain Wald test has no power if a condition has only
    zeros.
    """
    predictors, n_effects = design_matrix.values, design_matrix.n_effects
    effects, covariance = np.empty((len(counts), n_effects)), np.empty((len(counts), n_effects, n_effects))
    likelihood_ratio = np.empty(len(counts))
    for rows, block_counts, coefficients, means in _iter_block_fits(counts, size_factors, predictors, dispersions):
        block_dispersions = dispersions[rows]
        information = compute_information_matrices(predictors, means, block_dispersions)
        effects[rows] = coefficients[-n_effects:].T
        covariance[rows] = invert_matrices(information)[:, -n_effects:, -n_effects:]
        _, null_means = fit_regression(block_counts, size_factors, predictors[:, :-n_effects], block_dispersions)
        likelihood_ratio[rows] = compute_likelihood_ratio(block_counts, means, null_means, block_dispersions)
    scale = np.maximum(compute_wald_statistics(effects, covariance), MIN_STATISTIC)
    scale /= np.maximum(likelihood_ratio, MIN_STATISTIC)
    return effects / np.log(2), covariance * scale[:, None, None] / np.log(2) ** 2


def _iter_block_fits(
    counts: np.ndarray, size_factors: np.ndarray, predictors: np.ndarray, dispersions: np.ndarray
) -> Iterator[tuple[slice, np.ndarray, np.ndarray, np.ndarray]]:
    """Yield each block of features, its transposed counts with pseudo-counts, and its result of `fit_regression`."""
    pseudocounts = compute_pseudocounts(size_factors, predictors)[:, None]
    for rows in iter_feature_blocks(len(counts), predictors):
        block_counts = np.add(counts[rows].T, pseudocounts, order="C")
        yield rows, block_counts, *fit_regression(block_counts, size_factors, predictors, dispersions[rows])


def _find_count_outliers(counts: np.ndarray, size_factors: np.ndarray, design: Design) -> Outliers:
    """Find outliers after the variance-stabilising transformation for the median dispersion."""
    normalized_counts, is_observed = counts / size_factors, np.isfinite(counts)
    means = np.nansum(normalized_counts, axis=1) / np.maximum(is_observed.sum(axis=1), 1)
    variances = fit_least_squares(normalized_counts, np.ones_like(normalized_counts), design).residual_variance
    dispersion = DEFAULT_DISPERSION
    if (is_valid := np.isfinite(variances) & (means > 0)).any():
        moment_estimates = (variances[is_valid] - means[is_valid] * np.median(1 / size_factors)) / means[is_valid] ** 2
        dispersion = np.clip(np.median(moment_estimates), 0.01, 1)
    excess = dispersion * means[:, None]  # the variance beyond Poisson, relative to the Poisson variance
    weights = 4 * (1 + excess) / (1 / size_factors + excess) / dispersion
    transformed_counts = np.arcsinh(np.sqrt(dispersion * (counts + ANSCOMBE_OFFSET) / size_factors))
    outliers = find_outliers(transformed_counts, weights, 1 / (1 + excess[:, 0]), design)
    # The prediction is an extrapolation if the leverage is high, so it is limited to the observed range.
    clipped_values = np.clip(outliers.replacement_values, 0, np.nan_to_num(transformed_counts).max(axis=1))
    replacement_counts = (
        np.sinh(clipped_values) ** 2 / dispersion * size_factors[outliers.unit_indices] - ANSCOMBE_OFFSET
    )
    return replace(outliers, replacement_values=np.maximum(replacement_counts, 0))
