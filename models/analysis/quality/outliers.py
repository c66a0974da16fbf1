"""Summarize a QC metric by group, and flag the sections, fields, replicates or batches that deviate from the others."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from statistics import NormalDist

import numpy as np

from nichelens.data.core.cell_metrics import CellMetric
from nichelens.data.core.columns import Column
from nichelens.data.core.groups import Groups
from nichelens.models.analysis.quality.thresholds import compute_median_and_mad

MIN_GROUP_SIZE = 20  # smaller groups are neither flagged nor compared with
MIN_FOLD_CHANGE = 1.5
MIN_FOLD_CHANGE_OF_PAIR = 3  # two groups give no estimate of the normal spread
MIN_ROBUST_Z, FAMILY_ERROR_RATE = 2.5, 0.05
MIN_STANDARD_ERRORS = 3
MAX_LEAVE_ONE_OUT_GROUPS = 50  # among more, one group hardly moves the median
MIN_ENCLOSED_FRACTION = 0.9
MEDIAN_ERROR_PER_IQR = 0.93  # the standard error of a median of normal values, times sqrt(n), over their IQR
# Added before a ratio is taken, so that a change between two negligible values is no effect.
PSEUDO_VALUES = {"counts": 0.5, "genes": 0.5, "area": 1e-6, "control-fraction": 0.01, "mito-fraction": 0.05}


@dataclass(frozen=True, eq=False)
class GroupSummary:
    """A metric in each group. All arrays have shape (n_groups,), with NaN for a group without values.

    Attributes
    ----------
    centres
        The median, or the mean of a fraction, whose median is often zero.
    standard_errors
        The standard error of `centres`.
    sizes
        The number of cells that have a value.
    """

    centres: np.ndarray
    lower_quartiles: np.ndarray
    upper_quartiles: np.ndarray
    standard_errors: np.ndarray
    sizes: np.ndarray


@dataclass(frozen=True)
class Deviation:
    """A group's `value` of a metric, and the value that the other groups lead one to expect."""

    metric: CellMetric
    value: float
    expected: float

    def describe(self) -> str:
        """Return a phrase such as "median counts 11, against typically 19 in the others"."""
        statistic, format_value = "mean" if self.metric.is_fraction else "median", self.metric.format_value
        value, expected = format_value(self.value), format_value(self.expected)
        return f"{statistic} {self.metric.title.lower()} {value}, against typically {expected} in the others"


@dataclass(frozen=True)
class OutlyingGroup:
    """A flagged group of `column`. `is_explained` says that it lies within flagged groups of a coarser column."""

    column: Column
    code: int
    deviations: Sequence[Deviation]
    is_explained: bool

    @property
    def name(self) -> str:
        return self.column.groups.names[self.code]


@lru_cache(maxsize=128)
def summarize_by_group(metric: CellMetric, groups: Groups) -> GroupSummary:
    """Return the centre and the quartiles of `metric` in each group."""
    rows = np.full((len(groups), 5), np.nan)
    for row, cell_indices in zip(rows, _list_members(groups), strict=False):
        values = np.sort(metric.values[cell_indices])
        values = values[: np.searchsorted(values, np.inf)]  # NaN sorts last
        if size := len(values):
            positions = np.array([0.25, 0.5, 0.75]) * (size - 1)
            below, above = values[np.floor(positions).astype(int)], values[np.ceil(positions).astype(int)]
            lower, centre, upper = below + positions % 1 * (above - below)
            spread = MEDIAN_ERROR_PER_IQR * (upper - lower)
            if metric.is_fraction:
                centre, spread = values.mean(), values.std()
            row[:] = centre, lower, upper, spread / np.sqrt(size), size
    return GroupSummary(*rows.T)


@lru_cache(maxsize=16)
def find_outlying_groups(metrics: tuple[CellMetric, ...], columns: tuple[Column, ...]) -> list[OutlyingGroup]:
    """Return the flagged groups of `columns`, which must be ordered from coarse to fine."""
    outliers: list[OutlyingGroup] = []
    is_flagged = np.zeros(len(metrics[0].values) if metrics else 0, bool)
    for column in columns:
        groups, deviations = column.groups, dict[int, list[Deviation]]()
        for metric in metrics:
            for code, deviation in _find_deviations(metric, summarize_by_group(metric, groups)).items():
                deviations.setdefault(code, []).append(deviation)
        if deviations:
            flagged_fractions = compute_enclosed_fractions(groups, is_flagged)
            for code in sorted(deviations, key=lambda code: -groups.sizes[code]):
                is_explained = bool(flagged_fractions[code] >= MIN_ENCLOSED_FRACTION)
                outliers.append(OutlyingGroup(column, code, deviations[code], is_explained))
            is_flagged |= np.isin(groups.codes, list(deviations), kind="table")
    return outliers


def compute_enclosed_fractions(groups: Groups, mask: np.ndarray) -> np.ndarray:
    """Return the fraction of each group's cells that are in the boolean `mask`."""
    return Groups(groups.codes[mask], groups.names).sizes / groups.sizes


@lru_cache(maxsize=8)
def _list_members(groups: Groups) -> list[np.ndarray]:
    return list(groups.iter_members())


def _find_deviations(metric: CellMetric, summary: GroupSummary) -> dict[int, Deviation]:
    """Return the groups, by code, that are worse than the others by a large, unusual and well-measured amount."""
    codes = np.flatnonzero(summary.sizes >= MIN_GROUP_SIZE)
    if (n_groups := len(codes)) < 2:
        return {}
    values, pseudo_value = summary.centres[codes], PSEUDO_VALUES[metric.name]
    log_values = np.log(values + pseudo_value)
    if n_groups <= MAX_LEAVE_ONE_OUT_GROUPS:
        references = [compute_median_and_mad(np.delete(log_values, index)) for index in range(n_groups)]
    else:
        references = [compute_median_and_mad(log_values)] * n_groups
    log_expected, mads = np.array(references).T
    expected, log_ratios = np.maximum(np.exp(log_expected) - pseudo_value, 0), log_values - log_expected
    effects = np.abs(log_ratios) if metric.name == "area" else log_ratios if metric.is_fraction else -log_ratios
    min_z = max(MIN_ROBUST_Z, NormalDist().inv_cdf(1 - FAMILY_ERROR_RATE / n_groups))
    is_outlier = (
        (effects >= np.log(MIN_FOLD_CHANGE if n_groups > 2 else MIN_FOLD_CHANGE_OF_PAIR))
        & (effects >= min_z * mads)
        & (np.abs(values - expected) >= max(min_z, MIN_STANDARD_ERRORS) * summary.standard_errors[codes])
    )
    return {
        int(codes[index]): Deviation(metric, float(values[index]), float(expected[index]))
        for index in np.flatnonzero(is_outlier)
    }
