"""The two inputs of the published REMAP networks: standardized expression and reduced neighbourhood covariance."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from nichelens.data.runtime.progress import Progress
from nichelens.models.alignment.expression import ExpressionMatrix
from nichelens.models.alignment.features import select_variable_genes
from nichelens.models.remap.inputs.covariance import compute_reduced_covariance, find_neighbour_indices
from nichelens.models.remap.inputs.reference import SpatialReference
from nichelens.models.remap.paper.envi import DISSOCIATED, SPATIAL, Envi, fit_envi
from nichelens.models.remap.paper.harmony import Harmony
from nichelens.models.stats.dense_pca import fit_pca

HIDDEN_SIZES, DROPOUT = (400, 200, 100), 0.05  # hyperparameters of the networks that read these features
MAX_FIT_CELLS = 6000  # per modality, for ENVI and Harmony; each spatial cell costs a matrix square root
N_NEIGHBOURS, N_COVARIANCE_GENES = 100, 100
COVARIANCE_VARIANCE_FRACTION, MAX_COVARIANCE_COMPONENTS = 0.98, 128
N_HARMONY_PCS = 30
TARGET_SUM = 1e4


@dataclass(frozen=True, eq=False)
class FeatureExtractor:
    """Converts counts to standardized expression and estimated covariance.

    Attributes
    ----------
    gene_mean, gene_std
        The statistics of the reference's log-normalized expression. Shape (n_genes,).
    reference_sample
        Standardized reference cells, with which Harmony integrates a query. Shape (n_sampled_cells, n_genes).
    covariance_mean, covariance_std
        The statistics of the reference's reduced covariance: a mean per component, and one overall scale.
    """

    gene_mean: np.ndarray
    gene_std: np.ndarray
    reference_sample: np.ndarray
    envi: Envi
    covariance_mean: np.ndarray
    covariance_std: float

    @classmethod
    def fit(
        cls,
        reference: SpatialReference,
        query: ExpressionMatrix,
        *,
        step_multiplier: float,
        rng: np.random.Generator,
        progress: Progress,
    ) -> tuple[FeatureExtractor, np.ndarray]:
        """Train ENVI. Return the extractor and the reference's measured covariance (n_cells, n_components)."""
        rows = rng.permutation(len(reference))[:MAX_FIT_CELLS]
        reference_counts = reference.expression.read_rows(rows)
        variable_gene_indices = select_variable_genes(reference_counts, N_COVARIANCE_GENES)
        blocks = reference.expression.select_genes(variable_gene_indices).iter_blocks()
        centred_expression = np.vstack([np.log1p(counts) for _, counts in blocks])
        centred_expression -= centred_expression.mean(axis=0, dtype=np.float64)
        k = min(N_NEIGHBOURS, len(reference) // 5)
        neighbour_indices = find_neighbour_indices(reference.positions, reference.coordinate_systems, k)
        covariance, covariance_axes = compute_reduced_covariance(
            centred_expression,
            neighbour_indices,
            max_components=MAX_COVARIANCE_COMPONENTS,
            variance_fraction=COVARIANCE_VARIANCE_FRACTION,
            rng=rng,
        )
        envi = fit_envi(
            reference_counts,
            query.sample_rows(rng, MAX_FIT_CELLS),
            centred_expression,
            neighbour_indices[rows],
            covariance_axes,
            step_multiplier=step_multiplier,
            rng=rng,
            progress=progress,
        )
        log_expression = _log_normalize(reference_counts)
        gene_mean, gene_std = log_expression.mean(axis=0), log_expression.std(axis=0)
        gene_std[gene_std < 1e-6] = np.inf  # a constant gene is standardized to zero
        covariance_mean = covariance.mean(axis=0)
        covariance_std = float((covariance - covariance_mean).std() + 1e-9)
        reference_sample = (log_expression - gene_mean) / gene_std
        extractor = cls(gene_mean, gene_std, reference_sample, envi, covariance_mean, covariance_std)
        return extractor, (covariance - covariance_mean) / covariance_std

    def standardize_expression(self, counts: np.ndarray) -> np.ndarray:
        """Return the z-scored log-normalized expression (n_cells, n_genes) of `counts`."""
        return (_log_normalize(counts) - self.gene_mean) / self.gene_std

    def estimate_covariance(self, counts: np.ndarray, modality: int = SPATIAL) -> np.ndarray:
        """Return ENVI's estimate of the standardized covariance (n_cells, n_components)."""
        return (self.envi.predict_covariance(counts, modality) - self.covariance_mean) / self.covariance_std

    def iter_query_features(
        self, query: ExpressionMatrix, rng: np.random.Generator
    ) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """Yield the rows, the Harmony-corrected expression and the estimated covariance of each block of `query`."""
        query_sample = self.standardize_expression(query.sample_rows(rng, MAX_FIT_CELLS))
        joint_sample = np.vstack([self.reference_sample, query_sample])
        mean, axes = joint_sample.mean(axis=0), fit_pca(joint_sample, N_HARMONY_PCS, rng)[0]
        harmony = Harmony.fit((self.reference_sample - mean) @ axes, (query_sample - mean) @ axes, rng)
        for rows, counts in query.iter_blocks():
            expression = self.standardize_expression(counts)
            expression -= harmony.compute_correction((expression - mean) @ axes) @ axes.T
            yield rows, expression, self.estimate_covariance(counts, DISSOCIATED)


def _log_normalize(counts: np.ndarray) -> np.ndarray:
    return np.log1p(counts * (TARGET_SUM / counts.sum(axis=1, keepdims=True)))
