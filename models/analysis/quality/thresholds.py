"""Suggest QC thresholds from the distribution of each metric.

A threshold is both a robust outlier fence and far from the median, so that it aims at debris and failed segmentations
rather than at cell types with little RNA. docs/methods/quality-control.md lists the rules.
"""

import math
from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from nichelens.data.core.cell_metrics import CellMetric

MAD_TO_STD = 1.4826
MAX_SAMPLE_SIZE = 100_000
N_LOG_MADS, N_FRACTION_MADS = 3, 5
MIN_FOLD_FROM_MEDIAN = 10
# Cells below these values cannot be typed on any platform. On shallow data, a quarter of the median replaces them.
ABSOLUTE_MINIMA = {"counts": 10, "genes": 3}
MIN_FRACTION_THRESHOLD = 0.1


def suggest_thresholds(metrics: Mapping[str, CellMetric]) -> dict[str, float]:
    """Return the suggested thresholds that exclude at least one cell, by name, such as {"min-counts": 10}."""
    return {name: value for metric in metrics.values() for name, value in _suggest_for_metric(metric).items()}


def compute_median_and_mad(values: np.ndarray) -> tuple[float, float]:
    """Return the median, and the median absolute deviation scaled to estimate a normal standard deviation."""
    median = float(np.median(values))
    return median, MAD_TO_STD * float(np.median(np.abs(values - median)))


@lru_cache(maxsize=32)
def _suggest_for_metric(metric: CellMetric) -> dict[str, float]:
    values = metric.values[:: len(metric.values) // MAX_SAMPLE_SIZE + 1]
    values = values[values >= 0 if metric.is_fraction else values > 0]
    if not len(values):
        return {}
    minimum, maximum = 0.0, math.inf
    if metric.is_fraction:
        median, mad = compute_median_and_mad(values)
        maximum = _round_outwards(max(MIN_FRACTION_THRESHOLD, median + N_FRACTION_MADS * mad), is_upper=True)
    else:
        median = float(np.median(values))
        fold = max(MIN_FOLD_FROM_MEDIAN, math.exp(N_LOG_MADS * compute_median_and_mad(np.log(values))[1]))
        minimum = _round_outwards(max(median / fold, min(ABSOLUTE_MINIMA.get(metric.name, 0), median / 4)))
        if metric.name == "area":
            maximum = _round_outwards(median * fold, is_upper=True)
        else:
            minimum = max(1, math.floor(minimum))
    thresholds = {}
    if metric.find_outside("min", minimum).any():
        thresholds[f"min-{metric.name}"] = minimum
    if metric.find_outside("max", maximum).any():
        thresholds[f"max-{metric.name}"] = maximum
    return thresholds


def _round_outwards(value: float, *, is_upper: bool = False) -> float:
    """Round a positive threshold to two significant digits, in the direction that excludes fewer cells."""
    step = 10.0 ** (math.floor(math.log10(value)) - 1)
    n_steps = round(value / step, 6)
    return float(f"{(math.ceil(n_steps) if is_upper else math.floor(n_steps)) * step:.2g}")
