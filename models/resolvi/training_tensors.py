"""Convert a subgraph to the dense tensors from which the VAE's minibatches are drawn."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from nichelens.models.nn.device import to_array, to_tensor
from nichelens.models.resolvi.attribution import SourceProfiles
from nichelens.models.resolvi.vae import ResolVAE, compute_sigma_points

N_TRAINING_EM_ITERATIONS = 2


class TrainingTensors(NamedTuple):
    """Dense training data for a set of cells. The first axis of every tensor is n_cells.

    Attributes
    ----------
    inputs, log_size_factors
        The inputs of the encoder. Shapes (n_cells, n_genes) and (n_cells, 1).
    covariates
        The standardized continuous covariates. Shape (n_cells, n_continuous).
    batch_indices
        The technical batch. Shape (n_cells,).
    counts
        The raw counts. Shape (n_cells, n_genes).
    cleaned_counts
        The upper bound of the true counts. Shape (n_cells, n_genes).
    contamination_rates
        The rates of diffusion plus background, on the scale of the true expression. They are evaluated only where
        `counts` is non-zero. Shape (n_cells, n_genes).
    labels
        The label codes with -1 for unlabelled cells, or None in unsupervised training. Shape (n_cells,).
    """

    inputs: torch.Tensor
    log_size_factors: torch.Tensor
    covariates: torch.Tensor
    batch_indices: torch.Tensor
    counts: torch.Tensor
    cleaned_counts: torch.Tensor
    contamination_rates: torch.Tensor
    labels: torch.Tensor | None

    def select_rows(self, rows: np.ndarray) -> TrainingTensors:
        """Return a copy of the cells at `rows`."""
        index = to_tensor(rows, np.int64)
        tensors: list[Any] = [None if tensor is None else tensor.index_select(0, index) for tensor in self]
        return TrainingTensors(*tensors)


class EncodedCells(NamedTuple):
    """The inputs and outputs of the encoder for the target cells of a subgraph."""

    inputs: torch.Tensor
    log_size_factors: torch.Tensor
    covariates: torch.Tensor
    qz_mean: torch.Tensor
    qz_log_std: torch.Tensor


@torch.no_grad()
def update_sources(vae: ResolVAE, sources: SourceProfiles, posterior_std_factor: float) -> EncodedCells:
    """Decode every node of the subgraph with `vae`, and write the expression into `sources`.

    The expression is averaged over the posterior, whose standard deviation is multiplied by `posterior_std_factor`.
    """
    subgraph, design = sources.subgraph, sources.subgraph.data.design
    batch_indices = design.batch_indices[subgraph.node_cells]
    inputs, log_size_factors = vae.preprocess_counts(subgraph.node_cleaned_counts, batch_indices)
    qz_mean, qz_log_std = vae.encode(inputs, log_size_factors)
    covariates = vae.standardize_covariates(design.continuous_covariates[subgraph.node_cells])
    z_samples = [qz_mean]
    if posterior_std_factor:
        z_samples = compute_sigma_points(qz_mean, qz_log_std + math.log(posterior_std_factor))
    logits = vae.compute_gene_logits(vae.decode_mean_hidden(z_samples, covariates), batch_indices)
    sources.set_expression([to_array(logits.softmax(1), subgraph.entry_counts)])
    node_tensors = inputs, log_size_factors, covariates, qz_mean, qz_log_std
    return EncodedCells(*(tensor[: subgraph.n_targets] for tensor in node_tensors))


def build_training_tensors(
    vae: ResolVAE,
    sources: SourceProfiles,
    encoded_cells: EncodedCells,
    prior_weights: np.ndarray,
    label_codes: np.ndarray | None,
) -> TrainingTensors:
    """Estimate the contamination of the targets by EM from the (n_targets, N_SOURCES) `prior_weights`.

    `encoded_cells` is the result of `update_sources`, and `label_codes` has shape (n_cells,).
    """
    subgraph = sources.subgraph
    contamination_rates = sources.fit_mixtures(prior_weights, N_TRAINING_EM_ITERATIONS).relative_contamination_rates
    # Until the decoder has learnt a rare population, adjacent members would explain each other's markers, and it would
    # never learn them. Such cells are therefore trained on their cleaned counts.
    is_member = subgraph.data.is_in_rare_population[subgraph.target_cells]
    contamination_rates *= subgraph.to_device(~is_member)[subgraph.entry_rows]

    def select_codes(codes: np.ndarray) -> torch.Tensor:
        return to_tensor(codes[subgraph.target_cells], np.int64)

    return TrainingTensors(
        inputs=encoded_cells.inputs,
        log_size_factors=encoded_cells.log_size_factors,
        covariates=encoded_cells.covariates,
        batch_indices=select_codes(subgraph.data.design.batch_indices),
        counts=vae.to_tensor(subgraph.to_dense(subgraph.entry_counts)),
        cleaned_counts=vae.to_tensor(subgraph.to_dense(subgraph.entry_cleaned_counts)),
        contamination_rates=vae.to_tensor(subgraph.to_dense(contamination_rates)).add_(1e-12),
        labels=None if label_codes is None else select_codes(label_codes),
    )


def rescale_contamination(weights: np.ndarray, contamination: float) -> None:
    """Rescale (n_cells, N_SOURCES) weights in place, so that the median cell has the fraction `contamination`."""
    median_odds = np.median(weights[:, 1:].sum(axis=1) / weights[:, 0])
    weights[:, 1:] *= contamination / (1 - contamination) / median_odds
    weights /= weights.sum(axis=1, keepdims=True)
