"""The output layer of a trained decoder, with one row per gene even if the VAE was trained on gene pools."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from nichelens.models.nn.device import view_as_tensor
from nichelens.models.resolvi.vae import ResolVAE
from nichelens.models.stats.arrays import is_on_device

BLOCK_ELEMENTS = 250_000  # n_cells * n_genes; the later passes over a block then stay in the CPU's cache
MIN_BLOCK_CELLS = 32  # each block reads all weights


@dataclass(frozen=True, eq=False)
class GeneDecoder:
    """A linear map from the decoder's hidden layer to the logits of true expression.

    Attributes
    ----------
    weights
        The weights of the output layer. Shape (n_genes, N_DECODER_HIDDEN).
    biases
        The biases, including batch effects and the mask of unmeasured genes. Shape (n_batches, n_genes).
    """

    weights: np.ndarray
    biases: np.ndarray

    @classmethod
    def from_vae(cls, vae: ResolVAE) -> GeneDecoder:
        return cls(vae.output_layer.weight.detach().cpu().numpy(), vae.compute_batch_biases().detach().cpu().numpy())

    def iter_logits(self, hidden: np.ndarray, batch_indices: np.ndarray) -> Iterator[torch.Tensor]:
        """Map the (n_cells, N_DECODER_HIDDEN) hidden layer to blocks of (n_cells, n_genes) logits, on its device."""
        weights, biases = (np.asarray(array, like=hidden) for array in (self.weights, self.biases))
        block_size = len(hidden) if is_on_device(hidden) else max(BLOCK_ELEMENTS // len(weights), MIN_BLOCK_CELLS)
        for start in range(0, len(hidden), block_size):
            rows = slice(start, start + block_size)
            logits = view_as_tensor(biases[batch_indices[rows]])
            yield logits.addmm_(view_as_tensor(hidden[rows]), view_as_tensor(weights).T)
