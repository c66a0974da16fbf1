"""The exposure of cells to the cell types around them, which is the covariate of the admixture model."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from nichelens.models.resolvi.admixture_kernels import compute_exposures
from nichelens.models.resolvi.cell_typing import CellTypeClassifier, TypeCandidates
from nichelens.models.resolvi.training_data import TrainingData
from nichelens.models.stats.arrays import replace_entries, sum_rows_by_group

EXPOSURE_DECAY = 1.3  # per length scale; slower than diffusion, because a cell's outline reaches far from its centroid
ADJACENCY_WEIGHT = 0.5  # coefficient of `NeighbourGeometry.exposure` in the log of a neighbour's weight
SIZE_EXPONENT = 0.25  # of the ratio of the neighbour's library size to the cell's
MEAN_EXPOSURE = 0.3  # the unit of exposure: with slopes of 1, this fraction of all counts comes from neighbours


@dataclass(frozen=True, eq=False)
class ExposedCells:
    """Cells with their counts, their candidate types and their exposure to the types around them.

    Attributes
    ----------
    counts
        The raw counts. Shape (n_targets, n_genes).
    metacells, probabilities
        The candidates; see `TypeCandidates`. Shape (n_targets, n_candidates).
    sources, exposures
        The surrounding types, and the counts that each contributes at a slope of 1. Shape (n_targets, N_SOURCE_SLOTS).
    """

    counts: sparse.csr_array
    metacells: np.ndarray
    probabilities: np.ndarray
    sources: np.ndarray
    exposures: np.ndarray

    def select_first_candidates(self) -> ExposedCells:
        """Return these cells with only their most probable candidate."""
        return replace(self, metacells=self.metacells[:, :1].copy(), probabilities=self.probabilities[:, :1].copy())

    def sum_by_source(self, values: np.ndarray, codes: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
        """Sum (n_targets, N_SOURCE_SLOTS) `values` by the cells' group `codes` and by source type."""
        flat_indices = codes[:, None] * shape[1] + self.sources
        return np.bincount(flat_indices.ravel(), values.ravel(), shape[0] * shape[1]).reshape(shape)

    def sum_counts(self, entry_weights: np.ndarray, codes: np.ndarray, n_groups: int) -> np.ndarray:
        """Return the (n_groups, n_genes) sums of the counts times (n_entries,) weights."""
        return sum_rows_by_group(replace_entries(self.counts, self.counts.data * entry_weights), codes, n_groups)


class TypeExposure:
    """Computes the exposure of any cells to the types around them, given the `candidates` of all cells."""

    def __init__(self, data: TrainingData, classifier: CellTypeClassifier, candidates: TypeCandidates) -> None:
        self.data, self.candidates, self.n_types = data, candidates, classifier.n_types
        total_weight = self._compute_weights(classifier.sampled_indices).sum()
        total_counts = data.library_sizes[classifier.sampled_indices].sum()
        self.scale = np.float32(MEAN_EXPOSURE * total_counts / (total_weight + 1))

    def select_cells(self, indices: np.ndarray) -> ExposedCells:
        candidates, weights = self.candidates, self.scale * self._compute_weights(indices)
        sources, exposures = compute_exposures(
            indices,
            self.data.geometry.neighbour_indices,
            weights,
            candidates.types,
            candidates.probabilities,
            self.n_types,
        )
        return ExposedCells(
            self.data.counts[indices],
            candidates.metacells[indices],
            candidates.probabilities[indices],
            sources,
            exposures,
        )

    def _compute_weights(self, indices: np.ndarray) -> np.ndarray:
        geometry, library_sizes = self.data.geometry, self.data.library_sizes
        neighbour_indices, sizes = geometry.neighbour_indices[indices], library_sizes[indices, None]
        kernel = np.exp(ADJACENCY_WEIGHT * geometry.exposure[indices] - EXPOSURE_DECAY * geometry.distances[indices])
        return kernel * (neighbour_indices >= 0) * sizes * (library_sizes[neighbour_indices] / sizes) ** SIZE_EXPONENT
