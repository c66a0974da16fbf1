"""Convert a resolVI fit to the output that is stored."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.transposition import defer_by_gene_values
from nichelens.data.runtime.parallel import parallel_map
from nichelens.models.resolvi.output import (
    FRACTION_COLUMNS,
    GENE_COUNT_COLUMNS,
    LABEL_PROBABILITY_COLUMN,
    LOW_COUNT_COLUMN,
    NOISY_LABEL_COLUMN,
    PREDICTED_LABEL_COLUMN,
    TRUE_COUNTS_COLUMN,
    DenoiseOutput,
)
from nichelens.models.stats.arrays import is_on_device
from nichelens.models.tasks.common.denoise_notes import list_fit_notes

if TYPE_CHECKING:
    from nichelens.models.resolvi.model import ResolviFit
    from nichelens.models.resolvi.training_data import TrainingData


def build_denoise_output(
    dataset: Dataset,
    training_data: TrainingData,
    fit: ResolviFit,
    *,
    label_names: list[str],
    continuous_covariate_names: list[str],
    min_counts: int,
    removes_condition_effects: bool,
) -> DenoiseOutput:
    """Return the output of `fit`, in host memory. The last two parameters are those of `list_fit_notes`."""
    true_counts = fit.corrected.true_counts
    if is_on_device(true_counts):
        genes = np.asarray(training_data.counts.indices, like=true_counts)
        orders = true_counts, true_counts[np.argsort(genes, kind="stable")]
        true_counts, true_counts_by_gene = parallel_map(np.asarray, orders)
    else:
        true_counts_by_gene = defer_by_gene_values(training_data.counts, true_counts)
    cell_table = _build_cell_table(fit, training_data.library_sizes, label_names, min_counts)
    gene_table = pd.DataFrame(fit.corrected.gene_totals, columns=list(GENE_COUNT_COLUMNS.values()))
    gene_table.insert(0, "gene", dataset.genes["name"].to_numpy())
    notes = list_fit_notes(
        dataset, fit, cell_table, min_counts=min_counts, removes_condition_effects=removes_condition_effects
    )
    return DenoiseOutput(
        cell_table=cell_table,
        gene_table=gene_table,
        loss_table=pd.DataFrame({"loss": fit.losses}),
        corrected_values=true_counts,
        corrected_values_by_gene=true_counts_by_gene,
        decoder_hidden=fit.posterior.decoder_hidden,
        gene_weights=fit.decoder.weights,
        gene_offsets=fit.decoder.biases,
        batch_codes=training_data.design.batch_indices,
        log_normalizer=fit.corrected.log_normalizer,
        vae_weights=fit.vae.to_stored_weights(),
        gene_pools=fit.gene_pools,
        latent_mean=fit.posterior.mean,
        latent_std=fit.posterior.std,
        continuous_covariates=training_data.design.continuous_covariates,
        true_log_likelihood=fit.corrected.true_log_likelihood,
        label_probabilities=fit.posterior.label_probabilities,
        mixing_coefficients=fit.mixing_prior.coefficients,
        label_names=label_names,
        continuous_covariate_names=continuous_covariate_names,
        batch_section_names=[dataset.sections.names[code] for code in training_data.design.batch_sections],
        n_steps=fit.n_steps,
        converged=fit.converged,
        notes=notes,
    )


def _build_cell_table(
    fit: ResolviFit, library_sizes: np.ndarray, label_names: list[str], min_counts: int
) -> pd.DataFrame:
    source_counts, has_counts = fit.corrected.cell_totals, library_sizes > 0
    fractions = source_counts / np.where(has_counts, source_counts.sum(axis=1), np.nan)[:, None]
    table = pd.DataFrame(fractions.astype(np.float32), columns=list(FRACTION_COLUMNS.values()))
    table[TRUE_COUNTS_COLUMN] = source_counts[:, 0]
    table[LOW_COUNT_COLUMN] = library_sizes < min_counts
    if label_names:
        probabilities = fit.posterior.label_probabilities
        codes = np.where(has_counts, probabilities.argmax(axis=1), -1)
        table[PREDICTED_LABEL_COLUMN] = pd.Categorical.from_codes(codes, label_names)
        table[LABEL_PROBABILITY_COLUMN] = probabilities.max(axis=1)
    if fit.noisy_label_mask is not None:
        table[NOISY_LABEL_COLUMN] = fit.noisy_label_mask
    return table
