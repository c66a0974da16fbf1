"""Harmony for a reference and a query, of which only the query is corrected."""

from dataclasses import dataclass

import numpy as np

from nichelens.models.analysis.embedding.harmony import HarmonyModel, estimate_ridge_effects

REFERENCE_CODE, QUERY_CODE = 0, 1


@dataclass(frozen=True, eq=False)
class Harmony:
    """A fit whose batch effects are the shifts from the reference to the query."""

    model: HarmonyModel

    @classmethod
    def fit(cls, reference_scores: np.ndarray, query_scores: np.ndarray, rng: np.random.Generator) -> Harmony:
        """Fit to the PC scores (n_cells, n_pcs) of both batches."""
        scores = np.vstack([reference_scores, query_scores])
        batch_codes = np.repeat([REFERENCE_CODE, QUERY_CODE], [len(reference_scores), len(query_scores)])

        def estimate_effects(membership: np.ndarray, _centres: np.ndarray, _is_last: bool) -> np.ndarray:
            effects = estimate_ridge_effects(scores, batch_codes, membership)
            return effects - effects[REFERENCE_CODE]

        return cls(HarmonyModel.fit(scores, batch_codes, estimate_effects, rng))

    def compute_correction(self, query_scores: np.ndarray) -> np.ndarray:
        """Return the batch effect (n_cells, n_pcs) to subtract from `query_scores`."""
        return self.model.compute_correction(query_scores, QUERY_CODE)
