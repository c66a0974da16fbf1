"""The VAE's training objective: the ELBO of the expected true counts, the classification loss and the batch prior."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from nichelens.models.nn.mlp import Dropout
from nichelens.models.resolvi.training_tensors import TrainingTensors
from nichelens.models.resolvi.vae import N_LATENT, ResolVAE

BATCH_EFFECT_STD = 0.5  # standard deviation of the Gaussian prior on log-scale batch effects
CLASSIFICATION_WEIGHT = 10.0  # weight of the cross-entropy relative to the ELBO


@dataclass(frozen=True, eq=False)
class Objective:
    """The loss of `vae` as a function of its trainable `parameters`, for a dataset of `n_cells` non-empty cells."""

    vae: ResolVAE
    parameters: Sequence[torch.Tensor]
    input_dropout: Dropout
    n_cells: int

    def compute_gradients(
        self, kl_weight: float, should_log_loss: bool, *tensors: torch.Tensor
    ) -> tuple[tuple[torch.Tensor, ...], torch.Tensor | None]:
        """Return the gradients of the mean negative ELBO of a minibatch, whose fields are `tensors`.

        They come from a surrogate loss. The negative ELBO per count is returned too if `should_log_loss` is True.
        """
        minibatch, negative_elbo = TrainingTensors(*tensors), None
        vae, counts, labels = self.vae, minibatch.counts, minibatch.labels
        qz_mean, qz_log_std = vae.encode(self.input_dropout(minibatch.inputs), minibatch.log_size_factors)
        z = torch.addcmul(qz_mean, qz_log_std.exp(), torch.randn_like(qz_mean))
        logits = vae.compute_gene_logits(vae.decode_hidden(z, minibatch.covariates), minibatch.batch_indices)
        kl_divergence = estimate_kl_divergence(vae, z, qz_log_std, labels).sum()
        with torch.no_grad():
            expression = logits.softmax(1).add_(1e-20)
            total_rates = minibatch.contamination_rates.add_(expression)  # in place: the minibatch is a copy
            true_counts = counts * expression / total_rates
            if should_log_loss:
                library_sizes = counts.sum(1, keepdim=True)
                gene_probabilities = total_rates * true_counts.sum(1, keepdim=True) / library_sizes
                log_likelihood = (counts * (gene_probabilities + 1e-20).log()).sum()
                negative_elbo = (kl_divergence - log_likelihood) / library_sizes.sum()
            true_counts.clamp_(max=minibatch.cleaned_counts)
            logit_gradient = compute_logit_gradient(true_counts, expression, vae.dispersion)
        loss = kl_weight * kl_divergence - torch.dot(logit_gradient.ravel(), logits.ravel())
        if labels is not None:
            classification_loss = torch.nn.functional.cross_entropy(
                vae.compute_label_logits(z), labels, ignore_index=-1, reduction="sum"
            )
            loss = loss + CLASSIFICATION_WEIGHT * classification_loss
        loss = loss / len(counts) + vae.batch_effects.square().sum() / (2 * BATCH_EFFECT_STD**2 * self.n_cells)
        return torch.autograd.grad(loss, self.parameters, materialize_grads=True), negative_elbo


def estimate_kl_divergence(
    vae: ResolVAE, z: torch.Tensor, qz_log_std: torch.Tensor, labels: torch.Tensor | None
) -> torch.Tensor:
    """Return the (n_cells,) KL(q || p), from the analytic entropy of q and the prior density at `z`."""
    return -qz_log_std.sum(1) - vae.prior.compute_log_density(z, labels) - N_LATENT / 2


def compute_logit_gradient(
    true_counts: torch.Tensor, expression: torch.Tensor, dispersion: torch.Tensor
) -> torch.Tensor:
    """Return the gradient of the negative binomial log likelihood with respect to the gene logits.

    It is derived by hand because autograd needs several times as many passes over (n_cells, n_genes) tensors.

    Parameters
    ----------
    true_counts
        The expected true counts. They are overwritten with the result. Shape (n_cells, n_genes).
    expression
        The softmax of the logits. Shape (n_cells, n_genes).
    dispersion
        The values of 1 / theta. Shape (n_genes,).
    """
    means = expression * true_counts.sum(1, keepdim=True)
    gradient = true_counts.sub_(means).div_(means.mul_(dispersion).add_(1))
    return gradient.addcmul_(expression, gradient.sum(1, keepdim=True), value=-1)
