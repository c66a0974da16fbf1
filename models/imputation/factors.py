"""Compress the predictions of all target genes into a few factors per cell and loadings per gene."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

from nichelens.models.imputation.output import MAX_FACTORS
from nichelens.models.imputation.regression import GeneRegression

MIN_RELATIVE_EIGENVALUE = 1e-6  # smaller ones are rounding errors of float32


@dataclass(frozen=True, eq=False)
class Factorization:
    """A low-rank approximation `projection @ loadings` of regression coefficients.

    Attributes
    ----------
    projection
        Maps the design to factors that have unit variance in the query. Shape (n_columns, n_factors).
    loadings
        Shape (n_factors, n_targets).
    retained_fraction
        The fraction of each target's predicted variance that the factors represent.
    """

    projection: np.ndarray
    loadings: np.ndarray
    retained_fraction: np.ndarray


def factorize_predictions(regression: GeneRegression, weights: np.ndarray, covariance: np.ndarray) -> Factorization:
    """Compute the principal components of the predictions of `weights` for a design with this `covariance`.

    Each gene is scaled by its total standard deviation, so the factors go to the genes that can be predicted.
    """
    eigenvalues, eigenvectors = linalg.eigh(covariance.astype(np.float64))
    is_retained = eigenvalues > MIN_RELATIVE_EIGENVALUE * eigenvalues[-1] + 1e-12
    axes, standard_deviations = eigenvectors[:, is_retained], np.sqrt(eigenvalues[is_retained])
    whitened_weights = (axes * standard_deviations).T.astype(np.float32) @ weights
    variance = np.einsum("ct,ct->t", whitened_weights, whitened_weights)
    scaled_weights = whitened_weights / np.sqrt(variance + regression.residual_variance + 1e-12)
    components = np.linalg.eigh(scaled_weights @ scaled_weights.T)[1][:, ::-1][:, : min(MAX_FACTORS, len(variance))]
    loadings = components.T @ whitened_weights
    return Factorization(
        projection=(axes / standard_deviations @ components).astype(np.float32),
        loadings=loadings,
        retained_fraction=np.einsum("ft,ft->t", loadings, loadings) / (variance + 1e-30),
    )
