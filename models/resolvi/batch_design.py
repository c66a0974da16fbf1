"""The technical batches and covariates of a fit."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from nichelens.data.core.groups import Groups


@dataclass(frozen=True, eq=False)
class BatchDesign:
    """Technical covariates. A batch is one combination of a section, a condition and all categorical covariates.

    Attributes
    ----------
    batch_indices
        The batch of each cell. Shape (n_cells,).
    batch_sections
        The section code of each batch. Shape (n_batches,).
    design_matrix
        The one-hot encoding of the levels of all categorical covariates. Shape (n_batches, n_levels).
    batch_conditions
        The condition code of each batch. Batch effects average to zero within each condition. Shape (n_batches,).
    continuous_covariates
        The covariate values, with NaN for missing ones. Shape (n_cells, n_continuous).
    """

    batch_indices: np.ndarray
    batch_sections: np.ndarray
    design_matrix: np.ndarray
    batch_conditions: np.ndarray
    continuous_covariates: np.ndarray

    @classmethod
    def from_covariates(
        cls,
        sections: Groups,
        categorical_covariates: Sequence[Groups],
        continuous_covariates: Sequence[np.ndarray] = (),
        conditions: Groups | None = None,
    ) -> BatchDesign:
        n_cells = len(sections.codes)
        condition_codes = conditions.codes if conditions else np.zeros(n_cells, np.int32)
        # Batches are numbered by first appearance, so the fit does not depend on category names or their order.
        batch_indices = np.zeros(n_cells, np.int64)
        for codes in (sections.codes, condition_codes, *(covariate.codes for covariate in categorical_covariates)):
            batch_indices = pd.factorize(batch_indices * (int(codes.max()) + 2) + codes + 1)[0]
        first_cell_indices = np.unique(batch_indices, return_index=True)[1]
        level_codes = [pd.factorize(covariate.codes[first_cell_indices])[0] for covariate in categorical_covariates]
        one_hot_blocks = [np.eye(codes.max() + 1)[codes] for codes in level_codes]
        return cls(
            batch_indices=batch_indices.astype(np.int32),
            batch_sections=sections.codes[first_cell_indices],
            design_matrix=np.hstack([np.zeros((len(first_cell_indices), 0)), *one_hot_blocks], dtype=np.float32),
            batch_conditions=condition_codes[first_cell_indices],
            continuous_covariates=np.column_stack([np.zeros((n_cells, 0)), *continuous_covariates]).astype(np.float32),
        )

    def compute_contrasts(self) -> np.ndarray:
        """Return `design_matrix` centred within each condition, with batches weighted by their number of cells."""
        batch_sizes, contrasts = np.bincount(self.batch_indices), self.design_matrix.copy()
        for condition in np.unique(self.batch_conditions):
            batch_mask = self.batch_conditions == condition
            condition_mean = np.average(self.design_matrix[batch_mask], axis=0, weights=batch_sizes[batch_mask])
            contrasts[batch_mask] -= condition_mean.astype(np.float32)
        return contrasts
