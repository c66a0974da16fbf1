"""The notes that are stored with a resolVI fit."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from nichelens.data.core.dataset import Dataset
from nichelens.data.runtime.formatting import format_count
from nichelens.models.resolvi.output import FRACTION_COLUMNS, LOW_COUNT_COLUMN

if TYPE_CHECKING:
    from nichelens.models.resolvi.model import ResolviFit

MAX_EXCLUDED_COUNT_FRACTION = 0.05  # above this, a fit notes that excluded cells are missing as sources of leakage


def list_fit_notes(
    dataset: Dataset, fit: ResolviFit, cell_table: pd.DataFrame, *, min_counts: int, removes_condition_effects: bool
) -> list[str]:
    """Return the sentences that summarize `fit` and its caveats.

    `min_counts` is the limit of the low-count cells in `cell_table`. `removes_condition_effects` is whether the
    conditions cannot be told from the batches.
    """
    true_fraction, diffusion_fraction, background_fraction = (
        fit.corrected.gene_totals.sum(axis=0) / fit.corrected.gene_totals.sum()
    )
    notes = [
        f"Of all counts, {true_fraction:.0%} are retained as true counts, {diffusion_fraction:.0%} are misassigned "
        f"transcripts from neighbouring cells and {background_fraction:.0%} are background."
    ]
    if fit.n_cell_types > 1:
        notes.append(f"Leakage was modelled between {format_count(fit.n_cell_types, 'broad cell type')}.")
    elif dataset.manifest.observation_type == "cells":
        notes.append("There are too few cells or cell types to model leakage between types, so more may remain.")
    if fit.n_rare_populations:
        notes.append(f"A search of all cells found {format_count(fit.n_rare_populations, 'rare population')}.")
    if fit.n_anchored_types:
        notes.append(f"The anchor bounded the expression of {fit.n_anchored_types:,} of these cell types.")
    if n_low_count := int(cell_table[LOW_COUNT_COLUMN].sum()):
        n_empty = int(cell_table[FRACTION_COLUMNS["true"]].isna().sum())
        notes.append(
            f"{format_count(n_low_count, 'cell')} ({n_low_count / len(cell_table):.0%}) have fewer than "
            f"{min_counts} counts. Their estimates are imprecise, and the column {LOW_COUNT_COLUMN} flags "
            "them." + (f" {n_empty:,} of them have no counts and get no estimate." if n_empty else "")
        )
    if (n_pools := fit.gene_pools.max() + 1) < dataset.n_genes:
        notes.append(f"The latent space was learnt from {format_count(n_pools, 'pool')} of co-expressed genes.")
    if fit.noisy_label_mask is not None and fit.noisy_label_mask.any():
        notes.append(
            f"{fit.noisy_label_mask.sum():,} of the labels were excluded from training because they disagree with "
            "similar cells."
        )
    if removes_condition_effects:
        notes.append("In the latent space, a change in all cells of a condition is treated as a batch effect.")
    if (observation_type := dataset.manifest.observation_type) != "cells":
        notes.append(
            f"These are {observation_type}, not cells, so some of what was removed may be a real mixture of cells."
        )
    if (excluded_fraction := compute_excluded_count_fraction(dataset)) > MAX_EXCLUDED_COUNT_FRACTION:
        notes.append(
            f"The cells that the filter excludes from these sections hold {excluded_fraction:.0%} of their counts. "
            "They are not modelled as neighbours, so transcripts that leaked from them may remain."
        )
    if not fit.converged:
        notes.append("Training reached its step limit before it converged.")
    return notes


def compute_excluded_count_fraction(dataset: Dataset) -> float:
    """Return the fraction of the counts that is in excluded cells, within the sections that have passing cells."""
    if dataset.pass_mask is None:
        return 0.0
    totals, section_codes = dataset.unfiltered.sparse_layer().cell_totals, dataset.unfiltered.sections.codes
    is_in_fitted_section = np.isin(section_codes, section_codes[dataset.pass_mask.indices], kind="table")
    return float(1 - totals[dataset.pass_mask.indices].sum() / totals[is_in_fitted_section].sum())
