"""Fit decoder weights for each gene after the VAE has been trained on gene pools.

Each gene starts as a fixed fraction of its pool. Every round attributes the counts gene by gene, and then updates the
weights by a regularized Poisson regression of the true counts on the decoder's hidden layer.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from nichelens.data.runtime import parallel
from nichelens.data.runtime.progress import Progress
from nichelens.models.nn.device import to_array
from nichelens.models.resolvi.attribution import SourceProfiles
from nichelens.models.resolvi.decoder import GeneDecoder
from nichelens.models.resolvi.gene_pooling import cluster_kmeans
from nichelens.models.resolvi.mixing_prior import MixingPrior
from nichelens.models.resolvi.objective import BATCH_EFFECT_STD
from nichelens.models.resolvi.subgraph import CellSubgraph
from nichelens.models.resolvi.training_data import TrainingData
from nichelens.models.resolvi.training_tensors import N_TRAINING_EM_ITERATIONS
from nichelens.models.resolvi.vae import UNMEASURED_LOGIT
from nichelens.models.stats.arrays import sum_rows_by_group

N_ROUNDS = 3
N_NEWTON_STEPS = 2  # per round
MAX_SAMPLED_CELLS, MAX_SAMPLED_ENTRIES = 50_000, 16_000_000
N_METACELLS, N_RARE_METACELLS = 128, 512  # rows of the regression, for all cells and for those in rare states
N_COMPONENTS = 24  # principal components of the hidden layer, which are the features of the regression
INTERCEPT_PRIOR_VARIANCE = 10.0
# The initial prior variance of the slopes, relative to the variance that the pools have along each component.
INITIAL_PRIOR_VARIANCE_FACTOR = 0.2
MAX_LOG_RATE_INCREASE = 2.0  # per Newton step
GENE_CHUNK_SIZE = 2000  # bounds the memory of the batched Hessians


def unpool_decoder(
    pooled_decoder: GeneDecoder,
    gene_pools: np.ndarray,
    mixing_prior: MixingPrior,
    data: TrainingData,
    decoder_hidden: np.ndarray,
    frozen_weights: np.ndarray | None,
    seed: int,
    progress: Progress,
) -> GeneDecoder:
    """Expand a decoder with one row per pool to one row per gene.

    Parameters
    ----------
    pooled_decoder
        The output layer of the trained VAE.
    gene_pools
        The pool index of each gene. Shape (n_genes,).
    mixing_prior
        The trained mixing prior.
    data
        The unpooled data.
    decoder_hidden
        The posterior mean of the decoder's hidden layer. Shape (n_cells, N_DECODER_HIDDEN).
    frozen_weights
        For query mapping, the (n_genes, N_DECODER_HIDDEN) weights of the reference. Only NaN rows are fitted.
    seed
        The seed of the cell sample and of k-means.
    progress
        Receives the fraction of rounds that is done.
    """
    n_cells = min(MAX_SAMPLED_CELLS, MAX_SAMPLED_ENTRIES * len(data.nonempty_cells) // data.counts.nnz)
    cell_indices = data.sample_with_rare_states(n_cells, np.random.default_rng(seed))
    initial_biases = _initialize_biases(pooled_decoder.biases, gene_pools, data)
    decoder = GeneDecoder(pooled_decoder.weights[gene_pools], initial_biases)
    metacells = _Metacells(data, cell_indices, decoder_hidden, decoder.weights, seed)
    is_trainable = np.ones(data.n_genes, bool)
    if frozen_weights is not None:
        is_trainable = np.isnan(frozen_weights[:, 0])
        weights = np.where(is_trainable[:, None], decoder.weights, frozen_weights)
        decoder = GeneDecoder(weights, decoder.biases - (weights - decoder.weights) @ metacells.hidden_mean)

    prior_variances = INITIAL_PRIOR_VARIANCE_FACTOR * metacells.component_variances
    regression = _PoissonRegression(metacells.features, prior_variances, is_trainable.sum())
    for round_index in range(N_ROUNDS):
        by_metacell, by_batch = metacells.aggregate_counts(decoder, mixing_prior)
        update = np.zeros((metacells.features.shape[1], data.n_genes), np.float32)
        if is_trainable.any():
            update[:, is_trainable] = regression.update_coefficients(
                by_metacell.true_counts[:, is_trainable], by_metacell.fitted_counts[:, is_trainable]
            )
        # The batch effects are fitted to the residual, so that they do not explain the same counts again.
        updated_counts = by_metacell.fitted_counts * np.exp(metacells.features @ update)
        updated_batch_totals = metacells.batch_fractions @ updated_counts + 1e-20
        previous_batch_totals = metacells.batch_fractions @ by_metacell.fitted_counts + 1e-20
        updated_batch_counts = by_batch.fitted_counts * (updated_batch_totals / previous_batch_totals)
        batch_effects = _estimate_batch_effects(by_batch.true_counts, updated_batch_counts)
        weight_update = update[1:].T @ metacells.components.T
        bias_update = update[0] - weight_update @ metacells.hidden_mean + batch_effects
        decoder = GeneDecoder(decoder.weights + weight_update, decoder.biases + bias_update)
        progress.report_fraction((round_index + 1) / N_ROUNDS)
    return decoder


def _initialize_biases(pool_biases: np.ndarray, gene_pools: np.ndarray, data: TrainingData) -> np.ndarray:
    """Return (n_batches, n_genes) biases that give each gene its fraction of its pool's raw counts."""
    n_batches, n_pools = pool_biases.shape
    observed_counts = sum_rows_by_group(data.counts, data.design.batch_indices, n_batches)
    gene_totals = observed_counts.sum(axis=0) + 0.5
    pool_fractions = (gene_totals / np.bincount(gene_pools, gene_totals)[gene_pools]).astype(np.float32)
    expected_counts = sum_rows_by_group(observed_counts.T, gene_pools, n_pools).T[:, gene_pools] * pool_fractions
    biases = (
        pool_biases[:, gene_pools] + np.log(pool_fractions) + _estimate_batch_effects(observed_counts, expected_counts)
    )
    return np.where(data.n_measured_genes[data.design.batch_sections], biases, np.float32(UNMEASURED_LOGIT))


def _estimate_batch_effects(observed: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return log(observed / expected), shrunk by a Gamma prior that is as wide as the VAE's prior on batch effects."""
    return np.log((observed + BATCH_EFFECT_STD**-2) / (expected + BATCH_EFFECT_STD**-2))


@dataclass(frozen=True, eq=False)
class _AggregatedCounts:
    """The (n_groups, n_genes) true counts of groups of cells, and the decoder's prediction of them."""

    true_counts: np.ndarray
    fitted_counts: np.ndarray


class _Metacells:
    """K-means clusters of sampled cells, so that the regression has one row per cluster instead of one per cell.

    Attributes
    ----------
    hidden_mean, components, component_variances
        The PCA of the decoder's hidden layer; see `_compute_principal_components`.
    metacell_codes
        The metacell of each cell, or -1 for a cell outside the sample. Shape (n_cells,).
    features
        The intercept and mean component scores, weighted by library size. Shape (n_metacells, 1 + N_COMPONENTS).
    batch_fractions
        The fraction of each metacell's counts that is in each batch. Shape (n_batches, n_metacells).
    """

    def __init__(
        self, data: TrainingData, cell_indices: np.ndarray, decoder_hidden: np.ndarray, weights: np.ndarray, seed: int
    ) -> None:
        self.data, self.cell_indices, self.decoder_hidden = data, cell_indices, decoder_hidden
        self.hidden_mean = decoder_hidden[cell_indices].mean(axis=0)
        centred_hidden = decoder_hidden[cell_indices] - self.hidden_mean
        mean_expression = data.background_profiles[:, 0].mean(axis=0)
        self.components, self.component_variances = _compute_principal_components(
            centred_hidden, weights, mean_expression
        )
        scores, library_sizes = centred_hidden @ self.components, data.library_sizes[cell_indices]
        # The exponent 0.25 instead of 0.5 gives more weight to minor components, which separate rare cell types.
        codes = cluster_kmeans(scores * self.component_variances**0.25, library_sizes, N_METACELLS, seed)
        # Rare cells have extreme scores, so the regression would extrapolate from a few rows to wrong rates in them.
        if (is_rare := data.is_in_rare_state[cell_indices]).any():
            rare_codes = cluster_kmeans(scores[is_rare], library_sizes[is_rare], N_RARE_METACELLS, seed)
            codes[is_rare] = N_METACELLS + rare_codes
        codes = np.unique(codes, return_inverse=True)[1]
        n_metacells = codes.max() + 1
        self.metacell_codes = np.full(len(decoder_hidden), -1)
        self.metacell_codes[cell_indices] = codes
        cell_weights = (library_sizes / np.bincount(codes, library_sizes)[codes]).astype(np.float32)
        weighted_features = np.column_stack([cell_weights, cell_weights[:, None] * scores])
        self.features = sum_rows_by_group(weighted_features, codes, int(n_metacells))
        self.batch_fractions = np.zeros((len(data.design.batch_sections), n_metacells), np.float32)
        np.add.at(self.batch_fractions, (data.design.batch_indices[cell_indices], codes), cell_weights)

    def aggregate_counts(
        self, decoder: GeneDecoder, mixing_prior: MixingPrior
    ) -> tuple[_AggregatedCounts, _AggregatedCounts]:
        """Attribute the sampled cells' counts with `decoder`, and sum them by metacell and by batch."""
        batch_indices = self.data.design.batch_indices
        by_batch, by_metacell = (
            np.zeros((2, n_groups, self.data.n_genes), np.float32) for n_groups in self.batch_fractions.shape
        )

        def aggregate_subgraph(target_cells: np.ndarray) -> list[np.ndarray]:
            """Return the true and the fitted counts by metacell, and both by batch."""
            subgraph = CellSubgraph(self.data, target_cells)
            hidden, sources = subgraph.to_device(self.decoder_hidden[subgraph.node_cells]), SourceProfiles(subgraph)
            logit_blocks = decoder.iter_logits(hidden, batch_indices[subgraph.node_cells])
            fitted_counts = np.zeros((subgraph.n_targets, self.data.n_genes), np.float32, like=hidden)

            def iter_expression() -> Iterator[np.ndarray]:
                remaining_rows = fitted_counts  # the targets are the first nodes
                for logits in logit_blocks:
                    expression = to_array(logits.softmax(1), hidden)
                    remaining_rows[: len(expression)] = expression[: len(remaining_rows)]
                    remaining_rows = remaining_rows[len(expression) :]
                    yield expression

            sources.set_expression(iter_expression())
            fit = sources.fit_mixtures(mixing_prior.predict_weights(sources.features), N_TRAINING_EM_ITERATIONS)
            del sources
            true_counts = subgraph.entry_counts * fit.true_rates / fit.total_rates
            np.minimum(true_counts, subgraph.entry_cleaned_counts, out=true_counts)
            fitted_counts *= subgraph.sum_by_cell(true_counts)[:, None]
            return [
                sum_rows_by_group(counts, codes[target_cells], len(totals[0]))
                for totals, codes in ((by_metacell, self.metacell_codes), (by_batch, batch_indices))
                for counts in (subgraph.to_sparse(true_counts), fitted_counts)
            ]

        for sums in parallel.prefetch_map(aggregate_subgraph, zip(self.data.partition_cells(self.cell_indices))):
            for totals, subgraph_sums in zip((*by_metacell, *by_batch), sums, strict=True):
                totals += subgraph_sums
        return _AggregatedCounts(*by_metacell), _AggregatedCounts(*by_batch)


def _compute_principal_components(
    centred_hidden: np.ndarray, weights: np.ndarray, mean_expression: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the PCA of the gene logits, with genes weighted by `mean_expression`, in terms of the hidden layer.

    Returns
    -------
    components
        The projection to scores with unit variance. Shape (N_DECODER_HIDDEN, N_COMPONENTS).
    variances
        The variance of the logits along each component. Shape (N_COMPONENTS,).
    """
    eigenvalues, eigenvectors = np.linalg.eigh((weights.T * mean_expression).astype(np.float64) @ weights)
    metric_root = eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))
    hidden_covariance = centred_hidden.T @ centred_hidden / len(centred_hidden)
    variances, rotation = np.linalg.eigh(metric_root.T @ hidden_covariance @ metric_root)
    variances = np.maximum(variances[::-1][:N_COMPONENTS], 1e-6)
    return (metric_root @ rotation[:, ::-1][:, :N_COMPONENTS] / np.sqrt(variances)).astype(np.float32), variances


class _PoissonRegression:
    """One Poisson regression per gene, with Gaussian priors whose variances all genes estimate by empirical Bayes."""

    def __init__(self, features: np.ndarray, slope_variances: np.ndarray, n_genes: int) -> None:
        self.features = torch.from_numpy(features)  # (n_metacells, n_features); the first is the intercept
        self.prior_variances = torch.tensor([INTERCEPT_PRIOR_VARIANCE, *(slope_variances + 1e-3)], dtype=torch.float32)
        self.coefficients = torch.zeros(n_genes, len(self.prior_variances))

    def update_coefficients(self, observed_counts: np.ndarray, fitted_counts: np.ndarray) -> np.ndarray:
        """Take Newton steps, and return the (n_features, n_genes) change of the coefficients.

        Both arguments are (n_metacells, n_genes). `fitted_counts` are the means under the current coefficients.
        """
        features, previous_coefficients = self.features, self.coefficients.clone()
        n_genes, n_features = self.coefficients.shape
        outer_products = (features[:, :, None] * features[:, None]).flatten(1)
        counts, previous_means = torch.from_numpy(observed_counts).T, torch.from_numpy(fitted_counts).T
        for _ in range(N_NEWTON_STEPS):
            degrees_of_freedom = torch.zeros_like(self.prior_variances)  # effective degrees of freedom, over all genes
            for gene_indices in torch.arange(n_genes).split(GENE_CHUNK_SIZE):
                coefficients = self.coefficients[gene_indices]
                means = (
                    previous_means[gene_indices]
                    * ((coefficients - previous_coefficients[gene_indices]) @ features.T).exp()
                )
                information = (means @ outer_products).unflatten(1, (n_features, -1))
                covariance = torch.linalg.inv(information + torch.diag(1 / self.prior_variances))
                gradient = (counts[gene_indices] - means) @ features - coefficients / self.prior_variances
                step = (covariance @ gradient[..., None])[..., 0]
                max_increase = (step @ features.T).amax(1, keepdim=True)
                self.coefficients[gene_indices] += (
                    step * MAX_LOG_RATE_INCREASE / max_increase.clamp(min=MAX_LOG_RATE_INCREASE)
                )
                degrees_of_freedom += (1 - covariance.diagonal(dim1=1, dim2=2) / self.prior_variances).sum(0)
            variances = self.coefficients.square().sum(0) / degrees_of_freedom.clamp(min=1)  # MacKay's update
            self.prior_variances[1:] = variances[1:].clamp(1e-4, 1)
        return (self.coefficients - previous_coefficients).T.numpy()
