"""Estimate the detection efficiency of each gene on the query's platform, relative to the reference's.

A ratio of gene means would confound the platform effect with differences in cell type composition. Instead, each query
cell is compared with the reference states that it resembles, and the query's state proportions are estimated jointly
with the efficiencies.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import rel_entr

from nichelens.data.core.groups import build_groups_from_codes
from nichelens.models.alignment.aligned_cells import AlignedCells
from nichelens.models.alignment.states import temper_log_likelihood
from nichelens.models.stats.categorical import softmax
from nichelens.models.stats.kmeans import fit_kmeans

N_EM_ITERATIONS = 8
MAX_FIT_CELLS = 4000
N_COARSE_TYPES = 10  # groups of states in which the misfit is measured
OUTLIER_FRACTION = 0.1  # fraction of query cells that are excluded, since their types may be absent from the reference
MAX_EFFICIENCY_RATIO = 100  # bounds a gene's efficiency relative to the median gene, in either direction
MAD_TO_STD = 1.4826  # converts a median absolute deviation to a normal standard deviation


@dataclass(frozen=True, eq=False)
class PlatformEffect:
    """The difference between the query's and the reference's platform.

    Attributes
    ----------
    efficiency
        The ratio of query to reference counts for each gene. Shape (n_genes,).
    log_efficiency_std
        The standard deviation of the log efficiencies beyond sampling noise: 0 within one platform, and 1 or more
        between imaging and sequencing.
    misfit
        The Kullback-Leibler divergence per transcript between the platforms' coarse cell types that remains after the
        efficiencies are applied. Background, spill-over and nuclear retention cause it.
    """

    efficiency: np.ndarray
    log_efficiency_std: float
    misfit: float

    @property
    def thinning_rates(self) -> np.ndarray:
        """The fraction of each gene's reference counts that training retains, at most 1."""
        return np.minimum(self.efficiency, 1)

    @property
    def depth_ratio(self) -> float:
        """The median efficiency, which is the query's sequencing depth relative to the reference's."""
        return float(np.median(self.efficiency))


def estimate_platform_effect(query: AlignedCells, rng: np.random.Generator) -> PlatformEffect:
    """Fit gene efficiencies to a sample of `query` by expectation maximization, starting from its matched states."""
    alignment, counts = query.alignment, query.cells.expression.sample_rows(rng, MAX_FIT_CELLS)
    states, library_sizes = alignment.reference_states, counts.sum(axis=1)
    proportions = alignment.coupling.sum(axis=0) + 1e-6
    efficiency = alignment.coupling.sum(axis=1) @ alignment.query_states.means / (proportions @ states.means)
    saturated_log_likelihood = (counts * np.log(counts / library_sizes[:, None] + 1e-9)).sum(axis=1) / library_sizes
    for _ in range(N_EM_ITERATIONS):
        scaled_states = states.scale_genes(efficiency)
        log_likelihood = scaled_states.compute_log_likelihood(counts)
        responsibilities = softmax(temper_log_likelihood(log_likelihood, counts) + np.log(proportions))
        proportions = responsibilities.mean(axis=0) + 1e-6
        responsibilities[_find_outliers(saturated_log_likelihood - log_likelihood.max(axis=1), library_sizes)] = 0
        observed_counts = responsibilities.T @ counts
        # The exposure of each state is its total count in the query, so only the ratios between genes matter.
        expected_counts = states.means * (observed_counts.sum(axis=1) / scaled_states.means.sum(axis=1))[:, None]
        ratios, log_ratio_std = _shrink_ratios(observed_counts.astype(np.float64), expected_counts.astype(np.float64))
        depth_ratio = library_sizes.mean() / (proportions @ states.means @ ratios)
        efficiency = (depth_ratio * ratios).astype(np.float32)
    types = fit_kmeans(alignment.embed_reference_states(states), N_COARSE_TYPES, rng)[1]
    indicator = build_groups_from_codes(types).to_indicator_matrix()
    misfit = _compute_misfit(
        indicator @ observed_counts, indicator @ (proportions[:, None] * states.means * efficiency)
    )
    return PlatformEffect(efficiency, log_ratio_std, misfit)


def _compute_misfit(observed_counts: np.ndarray, expected_counts: np.ndarray) -> float:
    """Return the divergence per transcript of two (n_types, n_genes) tables, less what sampling noise contributes."""
    totals = observed_counts.sum(axis=1, keepdims=True)
    expected_counts = expected_counts * totals / expected_counts.sum(axis=1, keepdims=True)
    noise = np.minimum(expected_counts, 1).sum()  # each of the two samples adds half a nat per entry
    return max(float((rel_entr(observed_counts, expected_counts).sum() - noise) / totals.sum()), 0.0)


def _find_outliers(deviance: np.ndarray, library_sizes: np.ndarray) -> np.ndarray:
    """Return a mask of the worst-fitting cells. Library size is regressed out, since low-count cells fit worse."""
    design = np.stack([np.ones(len(library_sizes)), np.log(library_sizes)], axis=1)
    residuals = deviance - design @ np.linalg.lstsq(design, deviance)[0]
    return residuals > np.quantile(residuals, 1 - OUTLIER_FRACTION)


def _shrink_ratios(observed: np.ndarray, expected: np.ndarray) -> tuple[np.ndarray, float]:
    """Estimate each gene's ratio of `observed` to `expected` (n_states, n_genes), relative to the median gene.

    The log ratios are shrunk by empirical Bayes. A gene's sampling variance includes the disagreement between states.
    Also returns the prior standard deviation of the log ratios.
    """
    overall_ratio = observed.sum() / expected.sum()
    observed_totals, expected_totals = observed.sum(axis=0) + 0.5, overall_ratio * expected.sum(axis=0) + 0.5
    ratios = observed_totals / expected_totals
    log_ratios = np.log(ratios)
    between_state_variance = ((observed - overall_ratio * expected * ratios) ** 2).sum(axis=0) / observed_totals**2
    noise_variance = between_state_variance + 2 / np.maximum(observed_totals, expected_totals)
    deviations = log_ratios - np.median(log_ratios)
    prior_variance = max((MAD_TO_STD * np.median(np.abs(deviations))) ** 2 - np.median(noise_variance), 1e-4)
    # A gene beyond four standard deviations, such as a failed probe, gets a wider prior and is barely shrunk.
    gene_prior_variance = np.maximum(prior_variance, deviations**2 - 16 * (noise_variance + prior_variance))
    shrunk_log_ratios = deviations * gene_prior_variance / (gene_prior_variance + noise_variance)
    max_log_ratio = np.log(MAX_EFFICIENCY_RATIO)
    return np.exp(np.clip(shrunk_log_ratios, -max_log_ratio, max_log_ratio)), float(np.sqrt(prior_variance))
