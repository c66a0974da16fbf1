"""Apply a trained model to all cells: the latent posterior, and the corrected counts."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import special

from nichelens.data.runtime.parallel import parallel_map
from nichelens.data.runtime.progress import Progress
from nichelens.models.nn.device import to_array
from nichelens.models.resolvi.attribution import SourceProfiles
from nichelens.models.resolvi.decoder import GeneDecoder
from nichelens.models.resolvi.mixing_prior import MixingFeatures, MixingPrior
from nichelens.models.resolvi.subgraph import CellSubgraph
from nichelens.models.resolvi.training_data import TrainingData
from nichelens.models.resolvi.vae import N_DECODER_HIDDEN, N_LATENT, ResolVAE, compute_sigma_points
from nichelens.models.stats.arrays import scale_block_size

MAX_CHUNK_ENTRIES = 1_000_000  # matrix elements (n_cells * n_genes) that are encoded at a time
MAX_TYPICAL_CELLS = 2000  # the sample from which the typical contamination is estimated


@dataclass(frozen=True, eq=False)
class LatentPosterior:
    """Posterior summaries of every cell. Rows are NaN for cells with no counts.

    Attributes
    ----------
    mean, std
        The parameters of q(z | x). Shape (n_cells, N_LATENT).
    decoder_hidden
        The posterior mean of the decoder's hidden layer. Shape (n_cells, N_DECODER_HIDDEN).
    label_probabilities
        The posterior mean of the classifier's output. Shape (n_cells, n_labels).
    """

    mean: np.ndarray
    std: np.ndarray
    decoder_hidden: np.ndarray
    label_probabilities: np.ndarray


@dataclass(frozen=True, eq=False)
class CorrectedCounts:
    """The attribution of all counts to their sources.

    Attributes
    ----------
    true_counts
        The expected true counts, aligned with `TrainingData.counts.data` and on its device. Shape (n_entries,).
    cell_totals, gene_totals
        The sums of the true, diffusion and background counts. Shapes (n_cells, 3) and (n_genes, 3).
    log_normalizer
        The logsumexp of the gene logits, with which one gene can be decoded without the others. Shape (n_cells,).
    true_log_likelihood
        (n_cells,) Poisson log likelihood per count of the raw counts under the true expression alone.
    """

    true_counts: np.ndarray
    cell_totals: np.ndarray
    gene_totals: np.ndarray
    log_normalizer: np.ndarray
    true_log_likelihood: np.ndarray


def infer_latent_posterior(vae: ResolVAE, data: TrainingData, progress: Progress) -> LatentPosterior:
    """Encode all cells of `data`, which must have the same genes or gene pools as `vae`."""
    design, n_cells = data.design, data.counts.shape[0]
    widths = N_LATENT, N_LATENT, N_DECODER_HIDDEN, vae.n_labels
    outputs = [data.allocate_array((n_cells, width)) for width in widths]
    for output in outputs:
        output[np.flatnonzero(data.library_sizes <= 0)] = np.nan
    n_chunks = -(-len(data.nonempty_cells) * max(data.n_genes, 256) // scale_block_size(MAX_CHUNK_ENTRIES, data.counts))
    report_finished_chunks = progress.create_counter(n_chunks)

    @torch.no_grad()
    def encode_chunk(cell_indices: np.ndarray) -> None:
        qz_mean, qz_log_std = vae.encode(
            *vae.preprocess_counts(data.cleaned_counts[cell_indices], design.batch_indices[cell_indices])
        )
        z_samples = compute_sigma_points(qz_mean, qz_log_std)
        covariates = vae.standardize_covariates(design.continuous_covariates[cell_indices])
        label_probabilities = torch.stack([vae.compute_label_logits(z).softmax(1) for z in z_samples]).mean(0)
        tensors = qz_mean, qz_log_std.exp(), vae.decode_mean_hidden(z_samples, covariates), label_probabilities
        for output, tensor in zip(outputs, tensors, strict=True):
            output[cell_indices] = to_array(tensor, output)
        report_finished_chunks(1)

    parallel_map(encode_chunk, np.array_split(data.nonempty_cells, n_chunks))
    return LatentPosterior(*map(np.asarray, outputs))


def correct_counts(
    decoder: GeneDecoder,
    mixing_prior: MixingPrior,
    data: TrainingData,
    decoder_hidden: np.ndarray,
    progress: Progress,
    *,
    is_overdispersed: bool,
) -> CorrectedCounts:
    """Attribute every count to its sources, processing subgraphs in parallel.

    Parameters
    ----------
    decoder
        The output layer, with one row per gene of `data`.
    mixing_prior
        The trained mixing prior.
    data
        The unpooled data. Its cleaned values are overwritten with the true counts.
    decoder_hidden
        The hidden layer from `infer_latent_posterior`. Shape (n_cells, N_DECODER_HIDDEN).
    progress
        Receives the fraction of cells that is done.
    is_overdispersed
        True for the negative binomial likelihood, and False for the Poisson likelihood.
    """
    n_cells, n_genes = data.counts.shape
    # A subgraph reads the cleaned values of its own targets only, so the result can replace them.
    true_counts = data.admixture.cleaned_values if data.admixture else data.allocate_array((data.counts.nnz,))
    decoder_hidden = np.asarray(decoder_hidden, like=true_counts)
    cell_totals = np.zeros((n_cells, 3), np.float32)
    log_normalizer, true_log_likelihood = np.full((2, n_cells), np.nan, np.float32)
    report_finished_cells = progress.create_counter(len(data.nonempty_cells))
    sample = CellSubgraph(data, data.nonempty_cells[:: -(-len(data.nonempty_cells) // MAX_TYPICAL_CELLS)])
    typical_true_weight = float(np.median(mixing_prior.predict_weights(MixingFeatures(sample))[:, 0]))

    def correct_subgraph(target_cells: np.ndarray) -> np.ndarray:
        """Fill in the results of the target cells, and return their (n_genes, 3) totals by source."""
        subgraph = CellSubgraph(data, target_cells)
        node_cells, counts = subgraph.node_cells, subgraph.entry_counts
        sources, log_normalizers = SourceProfiles(subgraph), []

        def compute_expression(logits: torch.Tensor) -> np.ndarray:
            expression = logits.softmax(1)
            # The largest probability cannot underflow, so it gives the logsumexp without more exponentials.
            log_normalizers.append(logits.amax(1) - expression.amax(1).log())
            return to_array(expression, counts)

        logit_blocks = decoder.iter_logits(decoder_hidden[node_cells], data.design.batch_indices[node_cells])
        sources.set_expression(map(compute_expression, logit_blocks))
        log_normalizer[target_cells] = torch.cat(log_normalizers)[: subgraph.n_targets].cpu().numpy()
        prior_weights = mixing_prior.predict_weights(sources.features)
        decomposition = sources.decompose_counts(prior_weights, typical_true_weight, is_overdispersed=is_overdispersed)
        true_counts[subgraph.entry_data_indices] = decomposition.true_counts
        counts_by_source = decomposition.true_counts, decomposition.diffusion_counts, decomposition.background_counts
        cell_totals[target_cells] = np.column_stack([subgraph.sum_by_cell(values) for values in counts_by_source])

        # The Poisson means of a cell sum to its library size, which contributes the -1 per count.
        poisson_means = sources.true_probabilities * subgraph.library_sizes[subgraph.entry_rows]
        entry_log_likelihoods = counts * np.log(poisson_means) - special.gammaln(counts + 1)
        true_log_likelihood[target_cells] = subgraph.sum_by_cell(entry_log_likelihoods) / subgraph.library_sizes - 1
        report_finished_cells(subgraph.n_targets)
        gene_totals = [np.bincount(subgraph.entry_genes, values, n_genes) for values in counts_by_source]
        return np.asarray(np.column_stack(gene_totals))

    gene_totals = np.sum(parallel_map(correct_subgraph, data.partition_cells(data.nonempty_cells)), axis=0)
    return CorrectedCounts(true_counts, cell_totals, gene_totals, log_normalizer, true_log_likelihood)
