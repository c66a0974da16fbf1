"""A small ENVI (Haviv et al. 2024), which estimates a cell's neighbourhood covariance from its expression.

ENVI is a conditional variational autoencoder of spatial and dissociated cells. One decoder reconstructs the counts of
both modalities, and another predicts the matrix square root of a spatial cell's neighbourhood covariance.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from nichelens.data.runtime.progress import Progress
from nichelens.models.alignment.features import FeatureScaler
from nichelens.models.nn.device import to_tensor
from nichelens.models.nn.minibatches import MinibatchSampler
from nichelens.models.nn.mlp import (
    Weights,
    build_mlp,
    forward_mixed_precision,
    get_weights,
    load_mlp,
    predict_batched,
)
from nichelens.models.nn.training import train_adamw
from nichelens.models.remap.inputs.covariance import MAX_PCA_CELLS, compute_covariance_matrices
from nichelens.models.stats.blocks import split_into_blocks
from nichelens.models.stats.dense_pca import fit_pca

N_HIDDEN, N_LATENT, DROPOUT = 256, 32, 0.1
N_SQRT_COMPONENTS = 64  # principal components of the covariance's square root, which the decoder predicts
N_STEPS, LEARNING_RATE = 1000, 2e-3
BATCH_SIZE = 128  # per modality
KL_WEIGHT, COVARIANCE_LOSS_WEIGHT = 0.3, 100.0
SPATIAL, DISSOCIATED = 0, 1  # the modalities
BLOCK_SIZE = 500  # cells whose full covariance matrices are in memory at a time


@dataclass(frozen=True, eq=False)
class Envi:
    """A trained ENVI. Symmetric matrices are flattened to their lower triangles, of length n_entries.

    Attributes
    ----------
    encoder
        Maps features and a one-hot modality to the latent mean and log variance.
    decoder
        Maps a latent vector to the PC scores of the covariance's square root.
    sqrt_mean, sqrt_axes
        Map those scores back to the square root. Shapes (n_entries,) and (n_entries, N_SQRT_COMPONENTS).
    covariance_axes
        The axes of the reduced covariance. Shape (n_entries, n_components).
    """

    scaler: FeatureScaler
    encoder: Weights
    decoder: Weights
    sqrt_mean: np.ndarray
    sqrt_axes: np.ndarray
    covariance_axes: np.ndarray

    @cached_property
    def _networks(self) -> tuple[nn.Module, nn.Module]:
        return load_mlp(self.encoder), load_mlp(self.decoder)

    def predict_covariance(self, counts: np.ndarray, modality: int) -> np.ndarray:
        """Return the reduced covariance (n_cells, n_components) that the latent means of `counts` decode to."""
        encoder, decoder = self._networks
        latent_mean = predict_batched(encoder, _append_modality(self.scaler.transform(counts), modality))[:, :N_LATENT]
        sqrt_scores = predict_batched(decoder, latent_mean)
        n_genes = int(np.sqrt(2 * len(self.sqrt_mean)))
        rows, columns = np.tril_indices(n_genes)
        flat_indices = np.empty((n_genes, n_genes), int)  # of each matrix entry in the lower triangle
        flat_indices[rows, columns] = flat_indices[columns, rows] = np.arange(len(rows))
        blocks = []
        for scores in split_into_blocks(sqrt_scores, BLOCK_SIZE):
            square_roots = np.take(self.sqrt_mean + scores @ self.sqrt_axes.T, flat_indices, axis=1)
            blocks.append((square_roots @ square_roots)[:, rows, columns] @ self.covariance_axes)
        return np.vstack(blocks)


def fit_envi(
    spatial_counts: np.ndarray,
    dissociated_counts: np.ndarray,
    centred: np.ndarray,
    neighbour_indices: np.ndarray,
    covariance_axes: np.ndarray,
    *,
    step_multiplier: float,
    rng: np.random.Generator,
    progress: Progress,
) -> Envi:
    """Train ENVI with a Poisson likelihood for spatial cells and a negative binomial one for dissociated cells.

    Parameters
    ----------
    spatial_counts, dissociated_counts
        Samples of the reference and the query. Shapes (n_spatial, n_genes) and (n_dissociated, n_genes).
    centred
        The centred log expression whose covariance is predicted. Shape (n_reference_cells, n_covariance_genes).
    neighbour_indices
        For each row of `spatial_counts`, its neighbours' rows in `centred`. Shape (n_spatial, k).
    covariance_axes
        The axes from `compute_reduced_covariance`.
    step_multiplier
        Multiplies the number of optimizer steps.
    """
    square_roots = _compute_covariance_sqrt(centred, neighbour_indices)
    sqrt_mean = square_roots.mean(axis=0)
    sqrt_axes, variance = fit_pca(square_roots[:MAX_PCA_CELLS], N_SQRT_COMPONENTS, rng)
    target_scale = np.float32(np.sqrt(variance.mean()) + 1e-9)
    targets = to_tensor((square_roots - sqrt_mean) @ sqrt_axes / target_scale)
    scaler = FeatureScaler.fit(spatial_counts)
    n_genes = spatial_counts.shape[1]
    # The encoder's input is the genes, the library size and the one-hot modality.
    encoder = build_mlp([n_genes + 3, N_HIDDEN, N_HIDDEN, 2 * N_LATENT], dropout=DROPOUT, input_dropout=DROPOUT)
    expression_decoder = build_mlp([N_LATENT + 2, N_HIDDEN, n_genes])
    covariance_decoder = build_mlp([N_LATENT, N_HIDDEN, sqrt_axes.shape[1]], dropout=DROPOUT)
    log_theta = nn.Parameter(to_tensor(np.ones(n_genes)))  # the inverse dispersion of each gene
    samplers = [MinibatchSampler(len(counts), BATCH_SIZE, rng) for counts in (spatial_counts, dissociated_counts)]

    def compute_loss(step: int) -> torch.Tensor:
        spatial_rows, dissociated_rows = (next(sampler) for sampler in samplers)
        n_spatial = len(spatial_rows)
        batch = np.vstack([spatial_counts[spatial_rows], dissociated_counts[dissociated_rows]])
        modalities = np.repeat([SPATIAL, DISSOCIATED], [n_spatial, len(dissociated_rows)])
        inputs = to_tensor(_append_modality(scaler.transform(batch), modalities))
        mean, log_variance = forward_mixed_precision(encoder, inputs).chunk(2, dim=1)
        log_variance = log_variance.clamp(-10, 10)
        latent = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        counts = to_tensor(batch)
        log_rate = forward_mixed_precision(expression_decoder, torch.hstack([latent, inputs[:, -2:]])).log_softmax(1)
        log_rate = log_rate + counts.sum(1, keepdim=True).log()
        spatial_nll = functional.poisson_nll_loss(log_rate[:n_spatial], counts[:n_spatial], reduction="none")
        dissociated_log_prob = torch.distributions.NegativeBinomial(
            log_theta.exp(), logits=log_rate[n_spatial:] - log_theta, validate_args=False
        ).log_prob(counts[n_spatial:])
        kl_divergence = (mean**2 + log_variance.exp() - log_variance - 1).sum(1).mean() / 2
        predicted_scores = forward_mixed_precision(covariance_decoder, latent[:n_spatial])
        covariance_loss = functional.mse_loss(predicted_scores, targets[spatial_rows])
        reconstruction_loss = (spatial_nll.sum() - dissociated_log_prob.sum()) / len(counts)
        return reconstruction_loss + KL_WEIGHT * kl_divergence + COVARIANCE_LOSS_WEIGHT * covariance_loss

    train_adamw(
        [*nn.ModuleList([encoder, expression_decoder, covariance_decoder]).parameters(), log_theta],
        compute_loss,
        n_steps=max(1, round(step_multiplier * N_STEPS)),
        learning_rate=LEARNING_RATE,
        random_state=samplers,
        progress=progress,
    )
    encoder_weights, decoder_weights = get_weights(encoder), get_weights(covariance_decoder)
    return Envi(scaler, encoder_weights, decoder_weights, sqrt_mean, sqrt_axes * target_scale, covariance_axes)


def _append_modality(features: np.ndarray, modality: np.ndarray | int) -> np.ndarray:
    """Append the one-hot encoding of `modality` to `features`, as two columns."""
    return np.hstack([features, np.broadcast_to(np.eye(2, dtype=np.float32)[modality], (len(features), 2))])


def _compute_covariance_sqrt(centred: np.ndarray, neighbour_indices: np.ndarray) -> np.ndarray:
    """Return the lower triangle (n_rows, n_entries) of the matrix square root of each neighbourhood's covariance."""
    n_genes = centred.shape[1]
    ridge = np.float32(1e-6) * np.eye(n_genes, dtype=np.float32)  # keeps eigh from failing on unexpressed genes
    blocks = []
    for block_indices in split_into_blocks(neighbour_indices, BLOCK_SIZE):
        matrices = compute_covariance_matrices(centred, block_indices) + ridge
        eigenvalues, eigenvectors = (factor.numpy() for factor in torch.linalg.eigh(torch.from_numpy(matrices)))
        square_roots = eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))[:, None] @ eigenvectors.transpose(0, 2, 1)
        blocks.append(square_roots[:, *np.tril_indices(n_genes)])
    return np.vstack(blocks)
