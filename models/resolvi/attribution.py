"""Attribute observed counts to their sources, given the true expression of every cell."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from nichelens.models.resolvi import attribution_kernel, vectorized_kernels
from nichelens.models.resolvi.mixing_prior import BACKGROUND, MixingFeatures, MixtureFit
from nichelens.models.resolvi.subgraph import CellSubgraph
from nichelens.models.resolvi.training_data import OWN_MARKER, SHARED_GENE
from nichelens.models.stats.arrays import is_on_device

TYPICAL_TRUE_FRACTION = 0.75  # approximates a neighbour's true counts without using its mixture weights
GAMMA_DISPERSION = 1 / 3  # squared coefficient of variation of a gene's rate between cells in the same state
SILENT_GENE_RATIO = 2.0  # a true rate far below this multiple of the gene's background rate is shrunk to zero
MAX_BACKGROUND_FACTOR = 2.0  # an entry loses at most one count plus this multiple of its expected background
N_INFERENCE_EM_ITERATIONS = 5
N_OVERDISPERSION_ITERATIONS = 4
# Overly sparse expression fits equally well if more counts are attributed to background. This factor breaks the tie.
BACKGROUND_DISCOUNT = np.float32(0.985)
# The probabilities of being true at which half of a marker's counts are retained.
OWN_MARKER_THRESHOLD, FOREIGN_MARKER_THRESHOLD = np.float32(0.55), np.float32(0.6)
EPSILON = np.float32(1e-12)


@dataclass(frozen=True, eq=False)
class CountDecomposition:
    """The expected counts from each type of source, each of shape (n_entries,). They sum to the observed counts."""

    true_counts: np.ndarray
    diffusion_counts: np.ndarray
    background_counts: np.ndarray


class SourceProfiles:
    """The components of the mixture model, for the cells of a subgraph.

    Call `set_expression` before any other method, and again whenever the decoder has changed.

    Attributes
    ----------
    features
        The inputs of the mixing prior.
    true_probabilities
        The true expression of each entry's gene in its cell. Shape (n_entries,).
    node_expression
        The expression that each node passes to its neighbours. Shape (n_nodes, n_genes).
    """

    true_probabilities: np.ndarray
    node_expression: np.ndarray

    def __init__(self, subgraph: CellSubgraph) -> None:
        self.subgraph, self.features, data = subgraph, MixingFeatures(subgraph), subgraph.data
        node_sections = subgraph.to_device(data.section_codes[subgraph.node_cells].astype(np.int32))
        profiles, genes = subgraph.to_device(data.background_profiles), subgraph.node_counts.indices
        self._ambient_probabilities = profiles[node_sections[subgraph.node_entry_rows], 0, genes]
        self._background_profiles = BACKGROUND_DISCOUNT * profiles
        self._section_codes = node_sections[: subgraph.n_targets]

    def set_expression(self, blocks: Iterable[np.ndarray]) -> None:
        """Set the true expression of the subgraph's nodes, from consecutive blocks of rows of (n_nodes, n_genes)."""
        subgraph, node_counts, start = self.subgraph, self.subgraph.node_counts, 0
        self.node_expression = np.zeros(node_counts.shape, np.float32, like=node_counts.data)
        entry_probabilities = np.zeros(node_counts.nnz, np.float32, like=node_counts.data)
        for block in blocks:
            expression, indptr = block + EPSILON, node_counts.indptr[start : start + len(block) + 1]
            entries = slice(int(indptr[0]), int(indptr[-1]))
            flat_indices = subgraph.node_entry_flat_indices[entries] - start * node_counts.shape[1]
            entry_probabilities[entries] = expression.ravel()[flat_indices]
            true_rates = TYPICAL_TRUE_FRACTION * entry_probabilities[entries]
            total_rates = true_rates + (1 - TYPICAL_TRUE_FRACTION) * self._ambient_probabilities[entries]
            true_counts = node_counts.data[entries] * true_rates / total_rates
            posterior = _update_expression(expression, true_counts, flat_indices, indptr[:-1] - entries.start)
            np.divide(posterior, posterior.sum(axis=1, keepdims=True), out=self.node_expression[start:][: len(block)])
            start += len(block)
        self.true_probabilities = entry_probabilities[: subgraph.n_entries]

    def fit_mixtures(self, prior_weights: np.ndarray, n_iterations: int = 0) -> MixtureFit:
        """Run EM from the (n_targets, N_SOURCES) `prior_weights`. With no iterations, evaluate those weights."""
        subgraph = self.subgraph
        kernels = vectorized_kernels if is_on_device(subgraph.entry_counts) else attribution_kernel
        weights, source_counts, rates = kernels.fit_mixtures(
            subgraph.indptr.astype(np.int64),  # fixed types, so that the kernel is compiled once
            subgraph.entry_genes.astype(np.int32, copy=False),
            subgraph.entry_counts,
            self.true_probabilities,
            subgraph.neighbour_nodes,
            self.node_expression,
            self._section_codes,
            self._background_profiles,
            prior_weights,
            n_iterations,
        )
        true_weights = np.repeat(weights[:, 0], np.diff(subgraph.indptr))
        return MixtureFit(
            weights, source_counts, true_weights, true_weights * self.true_probabilities, *rates[0], *rates[1]
        )

    def decompose_counts(
        self, prior_weights: np.ndarray, typical_true_weight: float, *, is_overdispersed: bool
    ) -> CountDecomposition:
        """Split each observed count into the part that is retained and the removed diffusion and background.

        Transcripts from a source that expresses their gene about as much as the cell cannot be told from the cell's
        own. They are retained, unless the cell has more contamination than is typical. The markers of a cell's type
        lose only what the admixture model removes.

        Parameters
        ----------
        prior_weights
            The weights from `MixingPrior.predict_weights`. Shape (n_targets, N_SOURCES).
        typical_true_weight
            The prior weight of the cell itself in the median cell.
        is_overdispersed
            Whether rates are Gamma-distributed around their means, as in the negative binomial likelihood.
        """
        subgraph, counts, rows = self.subgraph, self.subgraph.entry_counts, self.subgraph.entry_rows
        fit, library_sizes = self.fit_mixtures(prior_weights, N_INFERENCE_EM_ITERATIONS), subgraph.library_sizes[rows]
        prior_background_rates = self._compute_background_rates(prior_weights)
        # A softmax has no exact zeros, and its residual rate would retain misassigned transcripts of a silent gene.
        shrinkage = 1 + np.square(SILENT_GENE_RATIO * prior_background_rates / self.true_probabilities)
        contamination_rates = fit.diffusion_rates + fit.background_rates + EPSILON
        true_means, contamination_means = (
            library_sizes * fit.true_rates / shrinkage,
            library_sizes * contamination_rates,
        )
        true_fractions = _compute_true_fractions(counts, true_means, contamination_means, is_overdispersed)
        contamination_scales = counts * (1 - true_fractions) / contamination_rates

        true_weights = fit.weights[:, 0]
        excess_fractions = np.clip((1 - true_weights / typical_true_weight) / (1 - true_weights + EPSILON), 0, 1)
        indistinct_rates = fit.diffusion_rates - fit.distinct_diffusion_rates
        diffusion_rates = fit.distinct_diffusion_rates + excess_fractions[rows] * indistinct_rates

        admixture, gene_roles = subgraph.data.admixture, subgraph.entry_roles
        cleaned_counts = admixture.cleaned_values[subgraph.entry_data_indices] if admixture else counts
        is_removable = gene_roles != OWN_MARKER
        max_background_counts = 1 + MAX_BACKGROUND_FACTOR * library_sizes * prior_background_rates
        background_counts = is_removable * np.minimum(
            contamination_scales * fit.distinct_background_rates, max_background_counts
        )
        removed_counts = background_counts + is_removable * contamination_scales * diffusion_rates
        cleaned_fractions = cleaned_counts / counts
        max_true_fractions = np.where(
            gene_roles != SHARED_GENE,
            _sharpen(cleaned_fractions, np.where(is_removable, FOREIGN_MARKER_THRESHOLD, OWN_MARKER_THRESHOLD)),
            cleaned_fractions,
        )
        true_counts = np.clip(counts - removed_counts, 0, counts * max_true_fractions)
        diffusion_counts = np.maximum(counts - true_counts - background_counts, 0)
        return CountDecomposition(true_counts, diffusion_counts, background_counts)

    def _compute_background_rates(self, weights: np.ndarray) -> np.ndarray:
        """Return `fit_mixtures(weights).background_rates`, without evaluating the neighbours."""
        subgraph, (ambient_weights, noise_weights) = self.subgraph, weights[:, BACKGROUND].T
        row_lengths = np.diff(subgraph.indptr)
        ambient_rates = self._ambient_probabilities[: subgraph.n_entries] * np.repeat(ambient_weights, row_lengths)
        # A gene with a count was measured, so its probability as uniform noise is the highest in its section.
        noise_rates = noise_weights * self._background_profiles[:, 1].max(axis=1)[self._section_codes]
        return BACKGROUND_DISCOUNT * ambient_rates + np.repeat(noise_rates, row_lengths)


def _update_expression(
    expression: np.ndarray, true_counts: np.ndarray, flat_indices: np.ndarray, row_starts: np.ndarray
) -> np.ndarray:
    """Return the unnormalized Gamma-Poisson posterior of (n_cells, n_genes) `expression`, given its entries' counts.

    Diffusion comes from the transcripts that a neighbour actually contains, which vary around its decoded mean.
    """
    posterior = expression * (GAMMA_DISPERSION * np.add.reduceat(true_counts, row_starts)[:, None])
    posterior += 1
    np.divide(expression, posterior, out=posterior)
    posterior.ravel()[flat_indices] *= 1 + GAMMA_DISPERSION * true_counts
    return posterior


def _sharpen(probabilities: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Square the odds relative to `thresholds`, which is a compromise between the posterior mean and mode.

    The mean would leave part of a foreign marker in every exposed cell, and a test on many cells finds that remainder.
    """
    true_odds = np.square(probabilities / thresholds)
    return true_odds / (true_odds + np.square((1 - probabilities) / (1 - thresholds)))


def _compute_true_fractions(
    counts: np.ndarray, true_means: np.ndarray, contamination_means: np.ndarray, is_overdispersed: bool
) -> np.ndarray:
    """Return the (n_entries,) probability that a transcript is the cell's own, given the two expected counts."""
    true_fractions = true_means / (true_means + contamination_means)
    # Leave-one-out Gamma-Poisson update: an entry's other transcripts inform the two rates for each transcript.
    other_counts = np.maximum(counts - 1, 0)
    for _ in range(N_OVERDISPERSION_ITERATIONS if is_overdispersed else 0):
        true_posterior = _update_gamma_means(true_means, other_counts, true_fractions)
        contamination_posterior = _update_gamma_means(contamination_means, other_counts, 1 - true_fractions)
        true_fractions = true_posterior / (true_posterior + contamination_posterior)
    return true_fractions


def _update_gamma_means(prior_means: np.ndarray, counts: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """Return the posterior means of Gamma-distributed Poisson rates after observing `counts * fractions`."""
    return prior_means * (1 + GAMMA_DISPERSION * counts * fractions) / (1 + GAMMA_DISPERSION * prior_means)
