"""Preprocessing of counts: log-normalization and scaling, PCA, and the selection of highly variable genes."""

from dataclasses import dataclass

import numpy as np

from nichelens.models.stats.dense_pca import fit_pca

# The weight of the mean standard deviation in each gene's scale. It keeps the noise of rare genes from being amplified.
SCALE_SHRINKAGE = 2.0
N_PCS = 20
OVERDISPERSION_THETA = 100  # inverse dispersion of the negative binomial model behind the Pearson residuals


@dataclass(frozen=True, eq=False)
class FeatureScaler:
    """Converts counts to standardized features: log-normalized expression, and log library size as the last column.

    Attributes
    ----------
    target_sum
        The library size to which each cell is normalized: the median of the training cells.
    mean, scale
        The offset and divisor of each feature. Shape (n_genes + 1,).
    """

    target_sum: float
    mean: np.ndarray
    scale: np.ndarray

    @classmethod
    def fit(cls, counts: np.ndarray) -> FeatureScaler:
        """Fit to `counts` (n_cells, n_genes)."""
        target_sum = max(float(np.median(counts.sum(axis=1))), 1.0)
        unscaled_features = cls(target_sum, np.zeros(1, np.float32), np.ones(1, np.float32)).transform(counts)
        std = unscaled_features.std(axis=0)
        scale = (std + SCALE_SHRINKAGE * std.mean() + 1e-6) / (1 + SCALE_SHRINKAGE)
        return cls(target_sum, unscaled_features.mean(axis=0), scale)

    def transform(self, counts: np.ndarray) -> np.ndarray:
        """Return the features (n_cells, n_genes + 1) of `counts` (n_cells, n_genes)."""
        library_sizes = np.maximum(counts.sum(axis=1, keepdims=True), np.float32(0.01 * self.target_sum))
        features = np.hstack([counts * (self.target_sum / library_sizes) + 1, library_sizes])
        np.log(features, out=features)
        features -= self.mean
        features /= self.scale
        return features


@dataclass(frozen=True, eq=False)
class ExpressionPca:
    """A PCA of the features of `scaler`, with `axes` (n_genes + 1, n_pcs) and their `variance` (n_pcs,)."""

    scaler: FeatureScaler
    axes: np.ndarray
    variance: np.ndarray

    @classmethod
    def fit(cls, counts: np.ndarray, rng: np.random.Generator) -> ExpressionPca:
        """Fit to `counts` (n_cells, n_genes)."""
        scaler = FeatureScaler.fit(counts)
        return cls(scaler, *fit_pca(scaler.transform(counts), N_PCS, rng))

    def transform(self, counts: np.ndarray) -> np.ndarray:
        """Return the PC scores (n_cells, n_pcs) of `counts`."""
        return self.scaler.transform(counts) @ self.axes

    def whiten_partially(self, scores: np.ndarray) -> np.ndarray:
        """Divide `scores` by the square root of their standard deviation, so that the first PCs do not dominate."""
        return scores / (self.variance.astype(np.float32) + 1e-6) ** 0.25


def select_variable_genes(counts: np.ndarray, n_top_genes: int) -> np.ndarray:
    """Return the sorted indices of the `n_top_genes` genes with the highest variance of clipped Pearson residuals."""
    expected_counts = np.outer(counts.sum(axis=1), counts.sum(axis=0) / max(counts.sum(), 1e-9)) + 1e-9
    residuals = (counts - expected_counts) / np.sqrt(expected_counts + expected_counts**2 / OVERDISPERSION_THETA)
    variance = np.minimum(residuals**2, len(counts) / 30).mean(axis=0)
    return np.sort(np.argsort(-variance, kind="stable")[:n_top_genes])
