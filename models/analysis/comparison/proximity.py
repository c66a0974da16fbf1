"""Differences between conditions in how near each cell type is to a target, and in the extent of regions.

Raw distances shrink whenever the target becomes more abundant or the tissue denser. A cell's distance is therefore
ranked among those of the other cells of its section. See docs/methods/regions.md.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from nichelens.data.core.groups import Groups, combine_groups
from nichelens.data.runtime.errors import NichelensError
from nichelens.models.analysis.comparison.composition import LN_TO_LOG2_VARIANCE, compute_log2_fractions
from nichelens.models.analysis.comparison.result import (
    FDR_THRESHOLD,
    FLAG_P_VALUE,
    MEDIAN_PREFIX,
    Comparison,
    build_comparison,
)
from nichelens.models.analysis.comparison.spatial import ABUNDANCE_FDR_THRESHOLD, MIN_CELLS_PER_TYPE
from nichelens.models.stats.design import Design
from nichelens.models.stats.estimates import Estimates
from nichelens.models.stats.linear_model import fit_moderated_linear_model
from nichelens.models.stats.multiple_testing import compute_q_values

MIN_REFERENCE_WEIGHT = 0.5  # the fraction of the reference that remains after changed types were removed from it
MAX_REMOVED_TYPES = 5
ABUNDANCE_NOTE = (
    "The target's abundance differs between the conditions, which alone can change proximities. A change is "
    "therefore significant only if it appears both in the number of nearby targets and in the fraction of cells "
    "without one."
)


@dataclass(frozen=True, eq=False)
class _Cells:
    """The compared cells, sorted by stratum and distance. A stratum is one unit's part of one plane."""

    indices: np.ndarray
    distances: np.ndarray
    strata: np.ndarray
    type_codes: np.ndarray
    unit_codes: np.ndarray
    shape: tuple[int, int]  # n_types, n_units

    def sum_values(self, values: np.ndarray | None = None) -> np.ndarray:
        """Return the sum of `values`, by default the number of cells, for each type and unit."""
        flat_indices = self.type_codes.astype(np.int64) * self.shape[1] + self.unit_codes
        return np.bincount(flat_indices, values, self.shape[0] * self.shape[1]).reshape(self.shape)

    @cached_property
    def counts(self) -> np.ndarray:
        return self.sum_values()

    def get_weights(self, type_weights: np.ndarray) -> np.ndarray:
        """Return cell weights that sum to one in each stratum, and give a type the same total in every unit."""
        weights = (type_weights[:, None] / np.maximum(self.counts, 1))[self.type_codes, self.unit_codes]
        totals = np.bincount(self.strata, weights)
        return weights / np.where(totals > 0, totals, np.nan)[self.strata]

    def compute_proximities(self, weights: np.ndarray) -> np.ndarray:
        """Return the weight of the cells of each cell's stratum that are farther away. Ties count half."""
        is_new = (np.diff(self.strata, prepend=-1) != 0) | (np.diff(self.distances, prepend=-np.inf) != 0)
        tie_indices, tie_strata = np.cumsum(is_new) - 1, self.strata[is_new]
        tie_weights = np.bincount(tie_indices, np.nan_to_num(weights))
        stratum_ends = np.cumsum(np.bincount(tie_strata, tie_weights))
        proximities = stratum_ends[tie_strata] - np.cumsum(tie_weights) + tie_weights / 2
        return np.where(np.isnan(weights), 0.5, proximities[tie_indices])


def compare_proximity(
    distances: np.ndarray,
    labels: Groups,
    planes: Groups,
    design: Design,
    *,
    is_target: np.ndarray,
    max_radius: float,
    count_targets: Callable[[float], np.ndarray] | None,
) -> Comparison:
    """Test each cell type for a change in its proximity to a target.

    Parameters
    ----------
    distances
        Each cell's distance to the target, or NaN.
    labels, planes
        The cell types, and the sections within which distances are ranked.
    design
        The units and conditions to compare.
    is_target
        The mask of the target cells, or of the cells inside the target region.
    max_radius
        The largest distance that counts as near, if the target's abundance differs between the conditions.
    count_targets
        For a target that consists of cells, the function that counts them within a radius of each cell.

    Returns
    -------
    One row per cell type. A value is the percentage of the reference cells that are farther from the target than a
    cell of the type, which is 50 for a type without a preference. Effects are differences of these values.
    """
    cells = _sort_cells(distances, labels, planes, design)
    is_valid = cells.counts >= MIN_CELLS_PER_TYPE
    is_target_type = np.zeros(len(labels), bool)
    if count_targets:
        is_target_type = cells.sum_values(is_target[cells.indices]).sum(axis=1) > cells.counts.sum(axis=1) / 2
    if (is_valid.any(axis=1) & ~is_target_type).sum() < 2:
        raise NichelensError(
            f"Distances are ranked among cell types, which needs two types besides the target, with "
            f"{MIN_CELLS_PER_TYPE} cells each in a section that contains it."
        )
    type_weights = _compute_reference_weights(cells.counts, is_target_type)
    values, estimates = _fit_proximities(cells, type_weights, design)
    # A type that moved would shift the ranks of all others, so it leaves the reference.
    for _ in range(MAX_REMOVED_TYPES):
        is_changed = (compute_q_values(estimates.compute_p_values()) < FDR_THRESHOLD) & (type_weights > 0)
        index = np.where(is_changed, np.abs(estimates.effects).max(axis=1), -1).argmax()
        remaining_weights = np.where(np.arange(len(labels)) == index, 0, type_weights)
        is_sufficient = remaining_weights.sum() > MIN_REFERENCE_WEIGHT and np.count_nonzero(remaining_weights) > 1
        if not (is_changed.any() and is_sufficient):
            break
        type_weights = remaining_weights
        values, estimates = _fit_proximities(cells, type_weights, design)
    comparison = build_comparison(pd.DataFrame({"label": labels.names}), estimates, values, design)
    comparison = replace(comparison, table=comparison.table.assign(**_compute_median_distances(cells, design)))

    is_reference = type_weights[cells.type_codes] > 0
    outer_distances = cells.distances[is_reference & ~is_target[cells.indices]]
    radius = min(float(np.median(outer_distances if len(outer_distances) else cells.distances)), max_radius)
    is_near = cells.distances <= radius
    comparison.table["explained_by_abundance"] = False
    if _has_abundance_changed(cells, design, is_near & is_reference, is_target[cells.indices]):
        weights = cells.get_weights(type_weights)
        near_values = count_targets(radius)[cells.indices] if count_targets else is_near
        checks = _fit_enrichment(cells, near_values, weights, design), _fit_enrichment(cells, ~is_near, weights, design)
        comparison = _require_confirmation(comparison, estimates, checks)
    return comparison.select_rows(np.flatnonzero(is_valid.any(axis=1))).sort_by_significance()


def compare_region_fractions(
    names: Sequence[str], inside_counts: np.ndarray, total_counts: np.ndarray, design: Design
) -> Comparison:
    """Test each region for a change in the fraction of cells inside it. Both counts are (n_regions, n_units).

    Regions may overlap and need not cover the tissue, so each is compared with its own outside. Values are fractions,
    and effects are log2 odds ratios.
    """
    fractions, log_odds, variance = np.stack(
        [_compute_log_odds(*counts) for counts in zip(inside_counts, total_counts, strict=True)], axis=1
    )
    estimates = fit_moderated_linear_model(log_odds, design, variance)
    return build_comparison(pd.DataFrame({"region": names}), estimates, fractions, design).sort_by_significance()


def _compute_log_odds(counts: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Return the fractions, their log2 odds and the sampling variance of those, shape (3, n_units)."""
    fractions, log_fractions, variance = compute_log2_fractions(np.array([counts, totals - counts]))
    return np.array([fractions[0], log_fractions[0] - log_fractions[1], np.sqrt(variance).sum(axis=0) ** 2])


def _sort_cells(distances: np.ndarray, labels: Groups, planes: Groups, design: Design) -> _Cells:
    indices = np.flatnonzero(np.isfinite(distances) & (labels.codes >= 0) & (design.units.codes >= 0))
    strata = combine_groups(planes, design.units)
    indices = indices[np.lexsort((distances[indices], strata[indices]))]
    type_codes, unit_codes = labels.codes[indices], design.units.codes[indices]
    return _Cells(indices, distances[indices], strata[indices], type_codes, unit_codes, (len(labels), len(design)))


def _compute_reference_weights(counts: np.ndarray, is_target_type: np.ndarray) -> np.ndarray:
    """Return each type's weight in the reference, which is low if it is rare in any unit, and capped."""
    counts = counts[:, counts.any(axis=0)]
    harmonic_means = 1 / (counts.sum(axis=0) / (counts + 0.5)).mean(axis=1)
    weights = harmonic_means * (counts.any(axis=1) & ~is_target_type)
    weights = np.minimum(weights, weights.sum() / np.count_nonzero(weights))
    return weights / weights.sum()


def _fit_proximities(cells: _Cells, type_weights: np.ndarray, design: Design) -> tuple[np.ndarray, Estimates]:
    proximities = 100 * cells.compute_proximities(cells.get_weights(type_weights))
    counts = np.where(cells.counts >= MIN_CELLS_PER_TYPE, cells.counts, np.nan)
    means = cells.sum_values(proximities) / counts
    squared_deviations = np.nansum(cells.sum_values(proximities**2) - counts * means**2, axis=1, keepdims=True)
    variance = squared_deviations / np.maximum(np.nansum(counts - 1, axis=1, keepdims=True), 1)
    return means, fit_moderated_linear_model(means, design, np.maximum(variance, 1) / counts)


def _compute_median_distances(cells: _Cells, design: Design) -> dict[str, np.ndarray]:
    """Return a column for each condition, with the median over its units of each type's median distance."""
    medians = pd.Series(cells.distances).groupby([cells.type_codes, cells.unit_codes]).median().unstack()
    medians = medians.reindex(range(cells.shape[0]), columns=range(len(design)))
    return {
        MEDIAN_PREFIX + name: medians.loc[:, design.condition_codes == code].median(axis=1).to_numpy()
        for code, name in enumerate(design.condition_names)
    }


def _has_abundance_changed(cells: _Cells, design: Design, *masks: np.ndarray) -> bool:
    """Return whether the fraction of cells in any of `masks` differs, by a liberal test or else twofold."""
    for mask in masks:
        _, log_odds, variance = _compute_log_odds(cells.sum_values(mask).sum(axis=0), cells.counts.sum(axis=0))
        estimates = fit_moderated_linear_model(log_odds[None], design, variance[None])
        (p_value,) = estimates.compute_p_values()
        if p_value < ABUNDANCE_FDR_THRESHOLD or (np.isnan(p_value) and np.abs(estimates.effects).max() >= 1):
            return True
    return False


def _fit_enrichment(cells: _Cells, values: np.ndarray, weights: np.ndarray, design: Design) -> Estimates:
    """Fit the log2 ratio of each type's sum of `values` to the sum that reference cells in its sections have."""
    values = values.astype(np.float64)
    expected_values = np.bincount(cells.strata, np.nan_to_num(weights) * values)[cells.strata]
    observed, expected = cells.sum_values(values), cells.sum_values(expected_values)
    is_valid = (cells.counts >= MIN_CELLS_PER_TYPE) & (expected > 0)
    # The same ratio is added in every unit, so that the pseudo-count does not depend on the target's abundance.
    offsets = np.maximum(is_valid.sum(axis=1), 1) / np.maximum((expected * is_valid).sum(axis=1), 1)
    expected = np.where(is_valid, expected, np.nan)
    ratios = observed / expected + offsets[:, None] / 2
    variance = LN_TO_LOG2_VARIANCE * cells.sum_values((values - expected_values) ** 2) / (expected * ratios) ** 2
    return fit_moderated_linear_model(np.log2(ratios), design, np.maximum(variance, 1e-9))


def _require_confirmation(
    comparison: Comparison, estimates: Estimates, checks: tuple[Estimates, Estimates]
) -> Comparison:
    """Raise each p-value to those of the `checks`: an enrichment near the target, and a depletion far from it."""
    table = comparison.table
    p_values = table["p_value"].to_numpy()
    for sign, check in zip((1, -1), checks, strict=True):
        is_consistent = sign * (check.effects * estimates.effects).sum(axis=1) > 0
        p_values = np.maximum(p_values, np.where(is_consistent, np.nan_to_num(check.compute_p_values(), nan=1), 1))
    is_unconfirmed = p_values >= FLAG_P_VALUE
    table = table.assign(
        explained_by_abundance=(table["p_value"] < FLAG_P_VALUE) & is_unconfirmed,
        p_value=p_values,
        q_value=compute_q_values(p_values),
        rank_p_value=np.nan,  # the rank test has no such check
        ci_low=table["ci_low"].mask(is_unconfirmed, table["ci_low"].clip(upper=0)),
        ci_high=table["ci_high"].mask(is_unconfirmed, table["ci_high"].clip(lower=0)),
    )
    return replace(comparison, table=table, notes=(ABUNDANCE_NOTE,))
