"""Weighted least squares, vectorised over features."""

from dataclasses import dataclass

import numpy as np

from nichelens.models.stats.design import Design
from nichelens.models.stats.estimates import Estimates
from nichelens.models.stats.matrix_stacks import (
    compute_gram_matrices,
    compute_quadratic_forms,
    invert_matrices,
    iter_feature_blocks,
    solve_systems,
)


@dataclass(frozen=True)
class LeastSquaresFit:
    """The result of `fit_least_squares`. A feature without a test has NaN in all but its effects and their covariance.

    Attributes
    ----------
    estimates
        The effects, with their covariance for a residual variance of 1.
    residual_variance
        The variance of each feature's weighted residuals.
    residuals
        The residuals, of shape (n_features, n_units), unweighted.
    leverage
        The diagonal of the hat matrix. Shape (n_features, n_units).
    effect_leverage
        The part of the leverage that the tested effects contribute. Shape (n_features, n_units).
    """

    estimates: Estimates
    residual_variance: np.ndarray
    residuals: np.ndarray
    leverage: np.ndarray
    effect_leverage: np.ndarray


def fit_least_squares(values: np.ndarray, weights: np.ndarray, design: Design) -> LeastSquaresFit:
    """Regress each feature on the design.

    Parameters
    ----------
    values
        The values, of shape (n_features, n_units). Each feature is fitted to the units in which it is not NaN.
    weights
        The weights, of shape (n_features, n_units), proportional to the inverse variance of each value.
    design
        The conditions and covariates of the units.
    """
    estimates, residual_variance = Estimates.create_empty(len(values), design), np.full(len(values), np.nan)
    residuals, leverage, effect_leverage = np.full((3, *values.T.shape), np.nan)
    for all_rows, unit_mask, design_matrix in design.iter_matrices(np.isfinite(values)):
        predictors, effect_columns = design_matrix.values, slice(-design_matrix.n_effects, None)
        estimates.design_matrices[all_rows] = design_matrix
        for block_slice in iter_feature_blocks(len(all_rows), predictors):
            rows = all_rows[block_slice]
            block = np.ix_(unit_mask, rows)
            responses, block_weights = values.T[block], weights.T[block]
            covariance = invert_matrices(compute_gram_matrices(predictors, block_weights))
            effect_covariance = covariance[:, effect_columns, effect_columns]
            coefficients = np.einsum("fij,jf->if", covariance, predictors.T @ (block_weights * responses))
            estimates.effects[rows], estimates.covariance[rows] = coefficients[effect_columns].T, effect_covariance
            if design_matrix.untestable_reason:
                continue
            estimates.df[rows] = design_matrix.residual_df
            residuals[block] = block_residuals = responses - predictors @ coefficients
            residual_variance[rows] = (block_weights * block_residuals**2).sum(axis=0) / design_matrix.residual_df
            leverage[block] = block_weights * compute_quadratic_forms(predictors, covariance)
            effect_rows = covariance[:, effect_columns]
            effect_part = np.einsum("fei,fej->fij", effect_rows, solve_systems(effect_covariance, effect_rows))
            effect_leverage[block] = block_weights * compute_quadratic_forms(predictors, effect_part)
    return LeastSquaresFit(estimates, residual_variance, residuals.T, leverage.T, effect_leverage.T)
