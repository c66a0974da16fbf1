"""Pseudobulk differential expression between conditions, in each cell type."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from nichelens.data.core.scales import LOG_BASES, SCALE_TITLES
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.parallel import parallel_map
from nichelens.data.runtime.progress import Progress
from nichelens.models.analysis.comparison.composition import MIN_CELLS_PER_UNIT
from nichelens.models.analysis.comparison.pseudobulk import MIN_TOTAL_COUNT, Pseudobulk, compute_log2_means
from nichelens.models.analysis.comparison.result import Comparison, build_comparison, is_flaggable
from nichelens.models.analysis.spill_over.columns import FLAG_COLUMN, WEAK_FLAG_COLUMN
from nichelens.models.stats.count_model import fit_count_model, fit_log2_effects
from nichelens.models.stats.design import Design
from nichelens.models.stats.estimates import Estimates
from nichelens.models.stats.linear_model import fit_moderated_linear_model
from nichelens.models.stats.multiple_testing import compute_q_values
from nichelens.models.stats.shrinkage import shrink_effects
from nichelens.models.stats.size_factors import estimate_size_factors

# Misassigned transcripts can give a cell type up to this fraction of a gene's level in the type that expresses it.
MAX_CONTAMINATION_FRACTION = 0.2
MIN_RETAINED_EFFECT_FRACTION = 0.5  # a change is probable spill-over if less than this remains after correction
SCALE_NOTES = {
    "linear": "These values are not counts, so their means were compared by a moderated linear model.",
    **{
        scale: f"These values are not counts but {SCALE_TITLES[scale]}. The means of x were compared by a moderated "
        "linear model."
        for scale in LOG_BASES
    },
    "scaled": "These values are not counts and include negative ones, as scaled data does. Effects are therefore "
    "differences between means, not fold changes.",
}


def compare_expression(
    raw: Pseudobulk,
    gene_names: Sequence[str],
    design: Design,
    *,
    is_spatial: bool,
    corrected: Pseudobulk | None = None,
    min_cells: int = MIN_CELLS_PER_UNIT,
    progress: Progress | None = None,
) -> Comparison:
    """Test each gene in each cell type, with a negative binomial model for counts and a linear model otherwise.

    Parameters
    ----------
    raw
        The sums to test, for the units of `design`.
    gene_names
        The name of each gene in `raw`.
    design
        The units and conditions to compare.
    is_spatial
        Whether the cells were segmented in tissue, and so may contain transcripts of their neighbours.
    corrected
        The same sums after resolVI's correction. They are never tested, and only flag probable spill-over.
    min_cells
        A unit with fewer cells of a type is excluded from that type's tests.
    progress
        Advanced once per cell type.

    Returns
    -------
    One row per cell type and expressed gene, with q-values over all rows. Effects are log2 fold changes, or differences
    for scaled data. Values are means per cell.
    """
    is_weakly_flagged = None
    if corrected is None and len(raw.type_names) > 1:
        peak_levels = _compute_peak_levels(raw, design, min_cells)
        is_weakly_flagged = is_spatial & (peak_levels < MAX_CONTAMINATION_FRACTION * peak_levels.max(axis=0))
    gene_index, count_finished = pd.Index(gene_names), (progress or Progress()).create_counter(len(raw.type_names))

    def compare_cell_type(type_index: int) -> Comparison | None:
        comparison = _compare_cell_type(raw, corrected, type_index, gene_index, design, min_cells, is_weakly_flagged)
        count_finished(1)
        return comparison

    comparisons, skipped_types, untested_types = [], [], []
    for type_name, n_cells, comparison in zip(
        raw.type_names, raw.n_cells, parallel_map(compare_cell_type, range(len(raw.type_names))), strict=True
    ):
        design_matrix = design.build_matrix(n_cells >= min_cells)
        if comparison is None or design_matrix is None:
            skipped_types += [type_name] if n_cells.any() else []
            continue
        comparisons.append(comparison)
        if design_matrix.untestable_reason and not design.untestable_reason:
            untested_types.append(type_name)
    if not comparisons:
        raise NichelensError(
            f"Too few cells to compare: {format_choices(skipped_types or raw.type_names)} would need at least "
            f"{min_cells} cells with some expression in a replicate of each condition. Choose more cells, or lower the "
            "option 'fewest_cells'."
        )
    table = pd.concat([comparison.table for comparison in comparisons], ignore_index=True)
    table["q_value"] = compute_q_values(table["p_value"].to_numpy())
    notes = _describe_excluded_types(skipped_types, untested_types, min_cells, design)
    if raw.scale != "counts":
        notes.append(SCALE_NOTES[raw.scale])
    values = np.vstack([comparison.values for comparison in comparisons])
    comparisons.clear()  # frees their values before the sort copies them
    return Comparison(table, values, tuple(notes)).sort_by_significance()


def _compare_cell_type(
    raw: Pseudobulk,
    corrected: Pseudobulk | None,
    type_index: int,
    gene_names: pd.Index,
    design: Design,
    min_cells: int,
    is_weakly_flagged: np.ndarray | None,
) -> Comparison | None:
    """Test the expressed genes of one cell type, or return None if it has too few cells or no such gene.

    `is_weakly_flagged` (n_types, n_genes) marks the genes whose changes are possible spill-over. The other parameters
    are those of `compare_expression`.
    """
    n_cells = raw.n_cells[type_index]
    sums = np.where(n_cells >= min_cells, raw.sums[type_index].T, np.nan)
    totals = np.nansum(np.abs(sums), axis=1)
    gene_mask = totals >= MIN_TOTAL_COUNT if raw.scale == "counts" else totals > 0
    if design.build_matrix(n_cells >= min_cells) is None or not gene_mask.any():
        return None
    features = pd.DataFrame({"label": raw.type_names[type_index], "gene": gene_names[gene_mask]})
    if raw.scale != "counts":
        means = sums[gene_mask] / np.maximum(n_cells, 1)
        return _compare_means(features, means, design, is_scaled=raw.scale == "scaled")
    corrected_sums = None if corrected is None else corrected.sums[type_index].T[gene_mask]
    comparison = _compare_counts(features, sums[gene_mask], n_cells, corrected_sums, design)
    if is_weakly_flagged is not None:
        comparison.table[WEAK_FLAG_COLUMN] = is_weakly_flagged[type_index, gene_mask] & is_flaggable(comparison.table)
    return comparison


def _describe_excluded_types(
    skipped_types: Sequence[str], untested_types: Sequence[str], min_cells: int, design: Design
) -> list[str]:
    """Return notes on the cell types that have no rows, and on those that have no p-values."""
    notes, requirement = [], f"with at least {min_cells} cells"
    if skipped_types:
        notes.append(f"Left out, as a condition has no replicate {requirement}: {format_choices(skipped_types)}.")
    if untested_types:
        adjustment = f" to adjust for {design.adjustment_description}" if design.adjusted_for else ""
        notes.append(
            f"Effects only, as too few replicates are left {requirement}{adjustment}: "
            f"{format_choices(untested_types)}. The column 'test' gives each reason."
        )
    return notes


def _compute_peak_levels(raw: Pseudobulk, design: Design, min_cells: int) -> np.ndarray:
    """Return the mean count per cell in the condition where it is highest, with shape (n_types, n_genes)."""
    levels = np.zeros(raw.sums.shape[::2])
    is_in_condition = (np.arange(len(design.condition_names))[:, None] == design.condition_codes).astype(float)
    for type_levels, sums, n_cells in zip(levels, raw.sums, raw.n_cells, strict=True):
        is_measured = np.isfinite(sums)
        n_measured, totals = (is_in_condition * n_cells) @ is_measured, is_in_condition @ np.where(is_measured, sums, 0)
        type_levels[...] = (totals / np.where(n_measured >= min_cells, n_measured, np.inf)).max(axis=0, initial=0)
    return levels


def _compare_counts(
    features: pd.DataFrame, sums: np.ndarray, n_cells: np.ndarray, corrected_sums: np.ndarray | None, design: Design
) -> Comparison:
    """Test one cell type's `sums` (n_genes, n_units), which are NaN for excluded units and unmeasured genes."""
    unit_mask = np.isfinite(sums).any(axis=0)
    is_common_gene = np.isfinite(sums[:, unit_mask]).all(axis=1)
    if not is_common_gene.any():
        raise NichelensError(
            "No gene was measured in all of these replicates, so their library sizes cannot be normalised. Choose "
            "replicates whose gene panels overlap."
        )
    size_factors, common_sums = np.ones(len(design)), sums[is_common_gene][:, unit_mask]
    size_factors[unit_mask] = estimate_size_factors(common_sums)
    estimates, dispersions = fit_count_model(sums, size_factors, design)
    effective_n_cells = size_factors * (n_cells[unit_mask].sum() / size_factors[unit_mask].sum())
    comparison = build_comparison(features, estimates, sums / effective_n_cells, design)
    table = comparison.table
    table["shrunk_effect"] = shrink_effects(table["effect"].to_numpy(), estimates.standard_errors)
    table["mean"] = np.nanmean(comparison.values, axis=1)
    if corrected_sums is None:
        return comparison
    corrected_sums = np.where(np.isfinite(sums), corrected_sums, np.nan)
    common_corrected_sums = corrected_sums[is_common_gene][:, unit_mask]
    size_factors[unit_mask] = estimate_size_factors(common_corrected_sums)
    table["corrected_effect"] = _refit_effects(corrected_sums, size_factors, dispersions, estimates, design)
    table["kept_share"] = np.nansum(corrected_sums, axis=1) / np.nansum(sums, axis=1)
    overall_retained_fraction = common_corrected_sums.sum() / common_sums.sum()
    table[FLAG_COLUMN] = _is_removed_by_correction(table, overall_retained_fraction) & is_flaggable(table)
    return comparison


def _refit_effects(
    sums: np.ndarray, size_factors: np.ndarray, dispersions: np.ndarray, raw_estimates: Estimates, design: Design
) -> np.ndarray:
    """Return each gene's effect in `sums`, for the same contrast and without the same outlier as in `raw_estimates`."""
    effects = np.full(raw_estimates.effects.shape, np.nan)
    is_outlier = raw_estimates.outlier_indices[:, None] == np.arange(len(design))
    is_omitted = raw_estimates.is_outlier_omitted[:, None] & is_outlier
    for rows, unit_mask, design_matrix in design.iter_matrices(np.isfinite(sums) & ~is_omitted):
        effects[rows] = fit_log2_effects(
            sums[rows][:, unit_mask], size_factors[unit_mask], design_matrix, dispersions[rows]
        )
    return effects[np.arange(len(sums)), raw_estimates.largest_effect_indices]


def _is_removed_by_correction(table: pd.DataFrame, overall_retained_fraction: float) -> pd.Series:
    """Return whether correction removes most of each gene's change, measured in transcripts.

    The fold change alone would miss a gene that is nearly all spill-over, because its remainder has the same ratio.
    """
    # For the means a and b, this transformation of log2(b / a) gives (b - a) / (b + a).
    raw_change, corrected_change = (np.tanh(table[name] * np.log(2) / 2) for name in ("effect", "corrected_effect"))
    relative_retained_fraction = np.minimum(table["kept_share"] / overall_retained_fraction, 1)
    retained_change = corrected_change * np.sign(raw_change) * relative_retained_fraction
    return retained_change < MIN_RETAINED_EFFECT_FRACTION * raw_change.abs()


def _compare_means(features: pd.DataFrame, means: np.ndarray, design: Design, *, is_scaled: bool) -> Comparison:
    """Test non-count `means` (n_genes, n_units): their log2 ratios, or their differences if `is_scaled`."""
    estimates = fit_moderated_linear_model(means if is_scaled else compute_log2_means(means), design)
    comparison = build_comparison(features, estimates, means, design)
    effects, standard_errors = comparison.table["effect"], comparison.table["standard_error"]
    shrunk_effects = shrink_effects(effects.to_numpy(), standard_errors.to_numpy())
    comparison.table["shrunk_effect"] = effects.where(standard_errors.isna(), shrunk_effects)
    comparison.table["mean"] = np.nanmean(means, axis=1)
    return comparison
