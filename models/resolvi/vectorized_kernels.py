"""The per-cell EM kernels as operations on whole arrays, for a GPU.

On a CPU these are many times slower than the numba kernels, whose data for one cell stays in the cache. Each function
has the parameters and the outputs of the kernel of the same name, and every cell must have an entry.
"""

from dataclasses import dataclass

import numpy as np

from nichelens.models.resolvi import admixture_kernels as admixture
from nichelens.models.resolvi import attribution_kernel as attribution
from nichelens.models.stats.arrays import get_entry_rows


def fit_mixtures(
    indptr: np.ndarray,
    genes: np.ndarray,
    counts: np.ndarray,
    true_probabilities: np.ndarray,
    neighbour_nodes: np.ndarray,
    node_expression: np.ndarray,
    section_codes: np.ndarray,
    background_profiles: np.ndarray,
    prior_weights: np.ndarray,
    n_iterations: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """See `attribution_kernel.fit_mixtures`."""
    rows, starts, n_neighbours = get_entry_rows(indptr), indptr[:-1], neighbour_nodes.shape[1]
    probabilities = np.column_stack(
        [
            true_probabilities,
            node_expression[neighbour_nodes[rows], genes[:, None]],
            background_profiles.transpose(0, 2, 1)[section_codes[rows], genes],
        ]
    )
    prior_counts = attribution.DIRICHLET_CONCENTRATION * prior_weights
    total_counts = np.add.reduceat(counts, starts)[:, None] + attribution.DIRICHLET_CONCENTRATION
    weights = prior_weights
    for iteration in range(n_iterations + 1):
        rates = weights[rows] * probabilities
        source_counts = np.add.reduceat(rates * (counts / (rates.sum(axis=1) + 1e-20))[:, None], starts)
        if iteration < n_iterations:
            weights = (source_counts + prior_counts) / total_counts
    distinct_rates = np.where(probabilities > attribution.MIN_SOURCE_RATIO * true_probabilities[:, None], rates, 0)
    source_slices = slice(1, 1 + n_neighbours), slice(1 + n_neighbours, None)
    summed_rates = [values[:, sources].sum(axis=1) for values in (rates, distinct_rates) for sources in source_slices]
    return weights, source_counts, np.stack(summed_rates).reshape(2, 2, -1)


def attribute_cells(
    indptr: np.ndarray,
    genes: np.ndarray,
    counts: np.ndarray,
    sources: np.ndarray,
    exposures: np.ndarray,
    states: np.ndarray,
    probabilities: np.ndarray,
    slopes: np.ndarray,
    own_profiles: np.ndarray,
    source_profiles: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """See `admixture_kernels.attribute_cells`."""
    all_rows, fits = get_entry_rows(indptr), []
    log_posterior = np.full(states.shape, -np.inf, np.float32, like=counts)
    for rank in range(states.shape[1]):
        is_candidate = probabilities[:, rank] > 0
        if not len(cells := np.flatnonzero(is_candidate)):
            continue
        entries, cell_states = np.flatnonzero(is_candidate[all_rows]), states[cells, rank]
        rows, entry_genes = (is_candidate.cumsum() - 1)[all_rows[entries]], genes[entries]
        lengths = np.diff(indptr)[cells]
        fit = _fit_candidate(
            rows,
            lengths.cumsum() - lengths,
            counts[entries],
            own_rates=own_profiles[cell_states[rows], entry_genes],
            source_rates=source_profiles[sources[cells][rows], entry_genes[:, None]],
            prior_means=slopes[cell_states[:, None], sources[cells]] * exposures[cells],
            exposures=exposures[cells],
        )
        log_posterior[cells, rank] = np.log(probabilities[cells, rank]) + admixture.LIKELIHOOD_WEIGHT * fit.scores
        fits.append((rank, cells, entries, fit))

    posterior = np.exp(log_posterior - log_posterior.max(axis=1, keepdims=True))
    posterior /= posterior.sum(axis=1, keepdims=True)
    own_fractions, removable_fractions = np.zeros((2, len(counts)), np.float32, like=counts)
    source_counts = np.zeros(exposures.shape, np.float32, like=counts)
    for rank, cells, entries, fit in fits:
        entry_weights = posterior[all_rows[entries], rank]
        own_fractions[entries] += entry_weights * fit.own_fractions
        removable_fractions[entries] += entry_weights * fit.removable_fractions
        source_counts[cells] += posterior[cells, rank][:, None] * fit.source_counts
    return own_fractions, removable_fractions, source_counts


@dataclass(frozen=True, eq=False)
class _CandidateFit:
    """The outputs of `attribute_cells` under one state for each cell, and the (n_cells,) scores of those states."""

    own_fractions: np.ndarray
    removable_fractions: np.ndarray
    source_counts: np.ndarray
    scores: np.ndarray


def _fit_candidate(
    rows: np.ndarray,
    starts: np.ndarray,
    counts: np.ndarray,
    *,
    own_rates: np.ndarray,
    source_rates: np.ndarray,
    prior_means: np.ndarray,
    exposures: np.ndarray,
) -> _CandidateFit:
    """Run EM. `rows` is each entry's cell, and `starts` each cell's first entry. Source slots are the second axis."""
    shape, library_sizes = admixture.SOURCE_SHAPE, np.add.reduceat(counts, starts)
    sizes, own_sizes = prior_means, np.maximum(library_sizes - prior_means.sum(axis=1), 0.3 * library_sizes)
    for iteration in range(admixture.N_EM_ITERATIONS + 1):
        own_means, source_means = own_sizes[rows] * own_rates, sizes[rows] * source_rates
        total_means = own_means + source_means.sum(axis=1)
        ratios = counts / total_means
        gene_counts = source_means * ratios[:, None]
        source_counts = np.add.reduceat(gene_counts, starts)
        if iteration < admixture.N_EM_ITERATIONS:
            own_sizes = np.add.reduceat(own_means * ratios, starts) + 0.01
            sizes = (shape + source_counts) * prior_means / (shape + prior_means)

    def compute_gamma_score(ratios: np.ndarray) -> np.ndarray:
        return np.log(ratios) + 1 - ratios

    log_likelihoods = np.add.reduceat(counts * np.log(total_means), starts) - own_sizes - sizes.sum(axis=1)
    is_unused = prior_means == 0  # such a slot has the size 0, and gets the score 0
    source_scores = compute_gamma_score((sizes + is_unused) / (prior_means + is_unused))
    scores = (
        log_likelihoods / np.maximum(library_sizes / admixture.MAX_EFFECTIVE_COUNTS, 1)
        + admixture.OWN_SHAPE * compute_gamma_score(own_sizes / (admixture.OWN_FRACTION * library_sizes))
        + admixture.SOURCE_PRIOR_WEIGHT * shape * source_scores.sum(axis=1)
    )

    scales = np.minimum((admixture.MAX_SLOPE * exposures + admixture.CHANCE_COUNTS) / (source_counts + 1e-9), 1)
    predicted_counts = (source_counts[rows] - gene_counts + shape) * source_rates / (1 - source_rates + 1e-6)
    max_counts = admixture.MAX_GENE_EXCESS * predicted_counts + admixture.CHANCE_COUNTS
    is_removable = source_rates > admixture.MIN_SOURCE_RATIO * own_rates[:, None]
    removable_counts = np.where(is_removable, np.minimum(scales[rows] * gene_counts, max_counts), 0).sum(axis=1)
    return _CandidateFit(own_means / total_means, removable_counts / counts, source_counts, scores)
