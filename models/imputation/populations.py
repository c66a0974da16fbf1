"""Give each rare population of the query a factor of its own.

The regression's penalty and the truncated factorization both favour what many cells share, so they lose the genes of
a few dozen cells. The added factor moves the mean prediction of those cells to the population's expected expression.
"""

from dataclasses import dataclass

import numpy as np

from nichelens.models.alignment.aligned_cells import AlignedCells
from nichelens.models.alignment.expression import ExpressionMatrix
from nichelens.models.alignment.populations import match_populations
from nichelens.models.alignment.states import MAX_POPULATION_CELLS
from nichelens.models.imputation.regression import GeneRegression, read_log_normalized
from nichelens.models.stats.sampling import subsample_indices


@dataclass(frozen=True, eq=False)
class PopulationProfile:
    """The expected mean log-normalized `values` (n_targets,) of the cells `cell_indices` of the query's dataset."""

    cell_indices: np.ndarray
    values: np.ndarray


def predict_populations(
    reference: AlignedCells,
    query: AlignedCells,
    targets: ExpressionMatrix,
    regression: GeneRegression,
    weights: np.ndarray,
) -> list[PopulationProfile]:
    """Return the profile of each rare population of `query` that has a match in `reference`.

    It is the mean of the `targets` in the match if that is rare too, and otherwise the prediction with `weights`.
    """
    match, reference_rows = match_populations(query, reference.state_features), reference.cells.list_population_rows()
    profiles = []
    for rows, state_index in zip(query.cells.list_population_rows(), match.candidate_indices, strict=True):
        if state_index < 0:
            continue
        if (population_index := state_index - reference.clustering.n_common_states) >= 0:
            sample = subsample_indices(reference_rows[population_index], MAX_POPULATION_CELLS, 0)
            values = read_log_normalized(targets, reference.cells.library_sizes, sample).mean(axis=0)
        else:
            design = regression.build_design(query, subsample_indices(rows, MAX_POPULATION_CELLS, 0))
            values = regression.target_mean + design.mean(axis=0) @ weights
        profiles.append(PopulationProfile(query.cells.expression.cell_indices[rows], values))
    return profiles


def append_population_factors(
    profiles: list[PopulationProfile], cell_factors: np.ndarray, loadings: np.ndarray, gene_means: np.ndarray
) -> np.ndarray:
    """Fill the last `len(profiles)` columns of `cell_factors`, which are zero, and return the extended `loadings`.

    `loadings` has the shape (n_factors, n_targets), and `gene_means` has the shape (n_targets,).
    """
    residuals = []
    for column, profile in enumerate(profiles, len(loadings)):
        mean_factors = cell_factors[profile.cell_indices, : len(loadings)].mean(axis=0)
        residuals.append(profile.values - gene_means - mean_factors @ loadings)
        cell_factors[profile.cell_indices, column] = 1
    return np.vstack([loadings, *residuals], dtype=np.float32)
