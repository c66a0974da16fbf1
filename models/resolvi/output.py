"""The stored output of a resolVI fit. This module does not import torch, so the web process can read fits."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.outputs import array_field, array_group_field, info_field, table_field
from nichelens.data.core.results import CELL_TABLE, Result
from nichelens.data.core.standard_outputs import LayersOutput
from nichelens.data.runtime.errors import NichelensError

DENOISE_TASK_NAME = "denoise"
COUNT_SOURCES = ("true", "diffusion", "background")

# Columns of the cell table.
FRACTION_COLUMNS = {source: f"resolvi_{source}" for source in COUNT_SOURCES}
TRUE_COUNTS_COLUMN = "resolvi_true_counts"
LOW_COUNT_COLUMN = "resolvi_shallow"
PREDICTED_LABEL_COLUMN = "resolvi_label"
LABEL_PROBABILITY_COLUMN = "resolvi_label_probability"
NOISY_LABEL_COLUMN = "resolvi_label_doubted"
# Columns of the gene table.
GENE_COUNT_COLUMNS = {source: f"{source}_counts" for source in COUNT_SOURCES}

# Maps each state_dict name to its stored key. Libraries contain the stored keys, so only the names may change.
WEIGHT_KEYS = {
    "library_size_weights": "depth_input",
    "batch_effects": "effects",
    "classifier_weights": "class_weights",
    "input_mask": "input_genes",
    "input_mean": "input_mean",
    "target_library_size": "depth",
    "covariate_mean_and_std": "number_scale",
    "batch_contrasts": "contrasts",
    "gene_mask_logits": "panel",
    "dispersion": "dispersion",
    "input_layer.weight": "gene_input.weight",
    "input_layer.bias": "gene_input.bias",
    "encoder.0.weight": "encoder.0.weight",
    "encoder.0.bias": "encoder.0.bias",
    "encoder.2.weight": "encoder.2.weight",
    "encoder.2.bias": "encoder.2.bias",
    "encoder.3.weight": "encoder.3.weight",
    "encoder.3.bias": "encoder.3.bias",
    "encoder.5.weight": "encoder.5.weight",
    "encoder.5.bias": "encoder.5.bias",
    "decoder.0.weight": "decoder.0.weight",
    "decoder.0.bias": "decoder.0.bias",
    "decoder.1.weight": "decoder.1.weight",
    "decoder.1.bias": "decoder.1.bias",
    "output_layer.weight": "gene_output.weight",
    "output_layer.bias": "gene_output.bias",
    "prior.means": "prior.means",
    "prior.log_stds": "prior.log_sds",
    "prior.logits": "prior.logits",
    "prior.label_logits": "prior.label_logits",
}


@dataclass(frozen=True, kw_only=True)
class DenoiseOutput(LayersOutput):
    """A trained resolVI model and its estimates. Per-cell estimates are NaN for cells with no counts.

    Some stored keys differ from the attribute names. For example, "numbers" holds the continuous covariates.

    Attributes
    ----------
    cell_table
        One row per cell: the fraction of counts from each source, the true counts and any predicted label.
    gene_table
        One row per gene: the total counts from each source.
    loss_table
        The training curve, in the column `loss`.
    vae_weights
        The VAE's tensors under the stored keys of `WEIGHT_KEYS`.
    gene_pools
        The pool index of each gene. It is None in fits of task version 1, which did not pool genes. Shape (n_genes,).
    latent_mean, latent_std
        The parameters of the posterior q(z | x). Shape (n_cells, N_LATENT).
    continuous_covariates, continuous_covariate_names
        The covariate values of shape (n_cells, n_continuous), and the names of their columns.
    true_log_likelihood
        The log likelihood per count under the true expression alone. It is high for well-segmented cells.
        Shape (n_cells,).
    label_probabilities, label_names
        The classifier output of shape (n_cells, n_labels), and its class names. An unsupervised fit has no classes.
    mixing_coefficients
        The coefficients of the mixing prior, in the order of `mixing_prior.FEATURE_DEFAULTS`.
    batch_section_names
        The section of each batch.
    n_steps, converged
        The number of gradient steps, and whether training converged before its limit.
    """

    cell_table: pd.DataFrame = table_field(CELL_TABLE, is_main=True)
    gene_table: pd.DataFrame = table_field("genes")
    loss_table: pd.DataFrame = table_field("loss")
    vae_weights: dict[str, np.ndarray] = array_group_field("network.")
    gene_pools: np.ndarray | None = array_field("pools", default=None)
    latent_mean: np.ndarray = array_field("latent")
    latent_std: np.ndarray = array_field("latent_sd")
    continuous_covariates: np.ndarray = array_field("numbers")
    true_log_likelihood: np.ndarray = array_field("clean_fit")
    label_probabilities: np.ndarray = array_field("label_probabilities")
    mixing_coefficients: np.ndarray = array_field("spill_coefficients")
    label_names: list[str] = info_field("labels")
    continuous_covariate_names: list[str] = info_field("numbers")
    batch_section_names: list[str] = info_field("batch_sections")
    n_steps: int = info_field("steps")
    converged: bool = info_field("converged")


def require_fit(dataset: Dataset) -> Result:
    """Return the current resolVI fit of `dataset`, or raise NichelensError if it has none."""
    dataset.require_expression()
    fit = dataset.get_current_result(DENOISE_TASK_NAME)
    if fit is None:
        raise NichelensError(f"{dataset.name} has not been denoised. Run resolVI on it first.")
    return fit


def read_fit(dataset: Dataset) -> DenoiseOutput:
    """Return the typed output of `require_fit(dataset)`."""
    return DenoiseOutput.from_result(require_fit(dataset))
