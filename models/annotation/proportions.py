"""Estimate the proportion of each reference type in each spot of a query."""

import numpy as np

from nichelens.data.core.groups import Groups
from nichelens.models.alignment.aligned_cells import AlignedCells
from nichelens.models.alignment.expression import ExpressionMatrix
from nichelens.models.annotation.labelled_cells import sum_by_type
from nichelens.models.stats.deconvolution import deconvolve_spots

MAX_FIT_SPOTS = 2000
PSEUDO_COUNT = 10  # in transcripts; it keeps profiles positive and the efficiencies of rare genes near 1
# Further rounds would let the efficiencies absorb a difference in the mix of types.
N_EFFICIENCY_ROUNDS = 2
ABUNDANCE_OFFSET = 0.2  # relative to the mean gene; it bounds the weight of a rare gene


def estimate_proportions(
    reference: ExpressionMatrix, labels: Groups, spots: AlignedCells, rng: np.random.Generator
) -> np.ndarray:
    """Return the fraction (n_spots, n_types) of each spot's transcripts that comes from each type.

    `labels` has the type of each cell of `reference`, which has the same genes as `spots`.
    """
    totals = sum_by_type(reference, labels)
    profiles = totals + PSEUDO_COUNT * (totals.sum(axis=0) / totals.sum() + 1e-6)
    sample = spots.cells.expression.sample_rows(rng, MAX_FIT_SPOTS)
    observed_totals = sample.sum(axis=0)
    # Under a Poisson likelihood, the platform effects of a few abundant genes would determine the fit.
    gene_weights = (observed_totals / observed_totals.mean() + np.float32(ABUNDANCE_OFFSET)) ** -0.5
    for _ in range(N_EFFICIENCY_ROUNDS):
        profiles /= profiles.sum(axis=1, keepdims=True)
        expected_totals = _count_transcripts(sample, profiles, gene_weights).sum(axis=0) @ profiles
        profiles *= (observed_totals + PSEUDO_COUNT) / (expected_totals + PSEUDO_COUNT)

    def estimate_block(rows: slice) -> np.ndarray:
        type_counts = _count_transcripts(spots.cells.expression.read_rows(rows), profiles, gene_weights)
        return type_counts / type_counts.sum(axis=1, keepdims=True)

    return spots.map_blocks(estimate_block)


def _count_transcripts(spot_counts: np.ndarray, profiles: np.ndarray, gene_weights: np.ndarray) -> np.ndarray:
    """Return the number (n_spots, n_types) of transcripts from each type, under a likelihood weighted by gene."""
    weighted_profiles = (profiles * gene_weights / profiles.sum(axis=1, keepdims=True)).astype(np.float32)
    mean_weights = weighted_profiles.sum(axis=1)
    weighted_profiles /= mean_weights[:, None]
    return (
        deconvolve_spots(spot_counts * gene_weights, weighted_profiles, fit_gene_efficiencies=False)[0] / mean_weights
    )
