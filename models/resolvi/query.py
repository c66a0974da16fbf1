"""Query-to-reference mapping (scArches): adapt a trained VAE to new sections without changing its latent space."""

import numpy as np
import pandas as pd
import torch

from nichelens.models.nn.device import get_device, to_tensor
from nichelens.models.resolvi.gene_pooling import assign_gene_pools
from nichelens.models.resolvi.training_data import TrainingData
from nichelens.models.resolvi.vae import ResolVAE


def assign_query_pools(data: TrainingData, reference_pools: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Pool the query's genes as in the reference, and pool its new genes separately.

    Parameters
    ----------
    data
        The unpooled query.
    reference_pools
        The pool of each query gene in the reference, or -1 for a new gene. Shape (n_genes,).
    seed
        The seed for pooling the new genes.

    Returns
    -------
    gene_pools
        The pool of each gene in the query. Shape (n_genes,).
    reference_indices
        The index of each query pool in the reference, or -1 for a new pool. Shape (n_pools,).
    """
    pool_ids, new_gene_indices = reference_pools.copy(), np.flatnonzero(reference_pools < 0)
    # Negative ids cannot collide with reference ids.
    pool_ids[new_gene_indices] = -1 - assign_gene_pools(data, new_gene_indices, seed)
    gene_pools, unique_pool_ids = pd.factorize(pool_ids)
    return gene_pools, np.maximum(unique_pool_ids, -1)


def build_query_vae(
    reference: ResolVAE, reference_indices: np.ndarray, data: TrainingData, rng: np.random.Generator
) -> ResolVAE:
    """Copy a reference VAE for the query's genes and batches, and freeze the parameters that define the latent space.

    The batch effects and the output rows of new genes are trainable. So is the encoder, if the query lacks any of its
    input genes. The copy is on the current device.

    Parameters
    ----------
    reference
        The trained VAE, on the CPU.
    reference_indices
        The index of each query gene or gene pool in `reference`, or -1 if it is new. Shape (n_genes,).
    data
        The query, with pooled genes if the VAE uses pools.
    rng
        The generator for initializing the new parameters.
    """
    reference_state = {name: tensor.numpy() for name, tensor in reference.state_dict().items()}
    initial_vae = ResolVAE.from_data(data, reference.n_labels, rng)
    initial_state = {name: tensor.numpy() for name, tensor in initial_vae.state_dict().items()}
    is_in_reference = reference_indices >= 0
    is_input = (
        is_in_reference & (reference_state["input_mask"][reference_indices] > 0) & (initial_state["input_mask"] > 0)
    )

    # Decoder: known genes take the reference's values, and new genes and batches keep their initial values.
    state = reference_state | {name: initial_state[name] for name in ("batch_effects", "gene_mask_logits")}
    for name in "output_layer.weight", "output_layer.bias", "dispersion":
        state[name] = initial_state[name]
        state[name][is_in_reference] = reference_state[name][reference_indices[is_in_reference]]
    state["dispersion"][~is_in_reference] = np.median(reference_state["dispersion"])
    state["batch_contrasts"] = data.design.design_matrix  # not centred: the whole query may differ from the reference

    # Encoder: it reads only common genes, and its target library size shrinks by the expression of the missing ones.
    mean_counts = np.expm1(reference_state["input_mean"])
    common_counts = mean_counts[reference_indices[is_input]].sum()
    state["target_library_size"] = reference_state["target_library_size"] * common_counts / mean_counts.sum()
    state["input_mask"] = is_input.astype(np.float32)
    state["input_mean"] = reference_state["input_mean"][reference_indices] * is_input
    state["input_layer.weight"] = reference_state["input_layer.weight"][:, reference_indices] * is_input

    vae = ResolVAE.from_state_dict({name: torch.tensor(values) for name, values in state.items()}).to(get_device())
    vae.requires_grad_(False)
    vae.batch_effects.requires_grad_()
    if is_input.sum() < reference_state["input_mask"].sum():
        vae.input_layer.requires_grad_()
        vae.encoder.requires_grad_()
    if not is_in_reference.all():
        is_new = to_tensor(~is_in_reference, bool)
        vae.output_layer.requires_grad_()
        vae.output_layer.weight.register_hook(lambda gradient: gradient * is_new[:, None])
        vae.output_layer.bias.register_hook(lambda gradient: gradient * is_new)
    return vae
