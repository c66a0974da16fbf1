"""Value scales of expression matrices (counts, linear, logarithmic or scaled): detection, validation, conversion."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import sparse

from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.formatting import format_number

# The logarithms are of 1 + x. "scaled" values, such as z-scores, cannot be converted back to linear values.
ValueScale = Literal["counts", "linear", "log", "log2", "log10", "scaled"]

SCALE_TITLES: dict[ValueScale, str] = {
    "counts": "counts",
    "linear": "linear",
    "log": "ln(1 + x)",
    "log2": "log2(1 + x)",
    "log10": "log10(1 + x)",
    "scaled": "scaled",
}
LOG_BASES: dict[ValueScale, float] = {"log": math.e, "log2": 2.0, "log10": 10.0}

N_SAMPLED_CELLS = 400  # enough for a reliable detection, and quick on a matrix of any size
MAX_LINEAR_VALUE = 1e10  # no count or intensity is larger, which bounds its logarithm too
MAX_CELL_TOTAL_CV = 0.005  # the coefficient of variation that rounding leaves in normalized cell totals
MAX_LATTICE_ERROR = 0.06  # the mean distance from an integer multiple; unrelated values give 0.25
N_LATTICE_LEVELS = 8  # only a cell's smallest distinct values are tested, because rounding affects them least
MIN_UNIT_STEP = 0.75  # the ratio of the smallest step to the lowest level: 1 for one count, at most 0.5 for two
MIN_LINEAR_SKEWNESS = 1.0  # linear expression values have a long upper tail, and their logarithms do not
MIN_LOG_RANGE = 2.0  # a matrix with a smaller maximum is taken to be linear
MAX_SPARSE_LOG_RATIO = 15  # the ratio of maximum to median; the logarithms of sparse counts are skewed too


@dataclass(frozen=True)
class ScaleDetection:
    """The outcome of `detect_scale`."""

    scale: ValueScale
    evidence: str  # a clause that follows "because" in the import notes
    is_certain: bool = True  # False if the scale was guessed from the distribution of the values


def to_linear(values: np.ndarray, scale: ValueScale) -> np.ndarray:
    """Invert the logarithm if `scale` is logarithmic, and otherwise return `values` unchanged."""
    return np.expm1(to_natural_log(values, scale)) if scale in LOG_BASES else values


def to_natural_log(values: np.ndarray, scale: ValueScale) -> np.ndarray:
    """Return ln(1 + x) of the linear values x. Scaled values are returned unchanged."""
    if scale in ("log", "scaled"):
        return values
    return values * math.log(LOG_BASES[scale]) if scale in LOG_BASES else np.log1p(values)


def validate_scale(values: sparse.csr_array, scale: ValueScale, name: str) -> None:
    """Raise NichelensError if the matrix `values` of the file or dataset `name` cannot be on `scale`."""
    if scale not in SCALE_TITLES:
        raise NichelensError(f"There is no value scale {scale!r}. Choose from {format_choices(SCALE_TITLES)}.")
    minimum, maximum = values.data.min(initial=0), values.data.max(initial=0)
    if scale != "scaled" and minimum < 0:
        raise NichelensError(f"{name} has negative values, so its scale must be 'scaled', not {scale!r}.")
    if scale in LOG_BASES and maximum > math.log(MAX_LINEAR_VALUE, LOG_BASES[scale]):
        raise NichelensError(f"{name} has values up to {format_number(maximum, 4)}, too large for the scale {scale!r}.")
    if scale == "counts" and (values.data % 1).any():
        raise NichelensError(f"{name} has fractional values. To round them, add it again with the scale 'counts'.")


def detect_scale(values: sparse.csr_array) -> ScaleDetection:
    """Determine the scale of a matrix of shape (n_cells, n_genes) that does not hold counts.

    Normalization multiplies each cell's counts by one factor. The correct inverse transform therefore gives integer
    multiples of that factor, also for a subset of the genes, and often the same total in every cell.
    """
    if values.data.min(initial=0) < 0:
        return ScaleDetection("scaled", "some are negative")
    maximum = values.data.max(initial=0)
    log_scales = [scale for scale, base in LOG_BASES.items() if maximum <= math.log(MAX_LINEAR_VALUE, base)]
    if not log_scales:
        return ScaleDetection("linear", "they are too large to be logarithms")
    nonzero_cell_indices = np.flatnonzero(np.diff(values.indptr))
    sample = values[nonzero_cell_indices[:: max(1, len(nonzero_cell_indices) // N_SAMPLED_CELLS)]].astype(np.float64)
    sample.eliminate_zeros()
    candidates: list[ValueScale] = ["linear", *log_scales]
    for compute_error, max_error, evidence in (
        (_compute_cell_total_cv, MAX_CELL_TOTAL_CV, "every cell then has the same total"),
        (_compute_lattice_error, MAX_LATTICE_ERROR, "each cell's values are then multiples of one count"),
    ):
        errors = {scale: compute_error(sample, scale) for scale in candidates}
        best_scale = min(errors, key=errors.__getitem__)
        if errors[best_scale] < max_error:
            return ScaleDetection(best_scale, evidence)
    if maximum < MIN_LOG_RANGE or _has_long_tail(sample):
        return ScaleDetection("linear", "of their distribution", is_certain=False)
    exceeds_log_cpm = maximum > math.log1p(1e6)
    return ScaleDetection("log2" if exceeds_log_cpm else "log", "of their distribution", is_certain=False)


def _compute_cell_total_cv(sample: sparse.csr_array, scale: ValueScale) -> float:
    """Return the coefficient of variation of the cell totals after inverting `scale`."""
    totals = sparse.csr_array((to_linear(sample.data, scale), sample.indices, sample.indptr), sample.shape).sum(axis=1)
    totals = totals[totals > 0]
    if len(totals) <= 2:
        return math.inf
    # Totals of dense logarithms vary little on any scale, so their variation is relative to that of the values.
    value_cv = min(1, 4 * _compute_cv(to_linear(sample.data, scale)))
    return _compute_cv(totals) / value_cv if value_cv else math.inf


def _compute_cv(values: np.ndarray) -> float:
    """Return the coefficient of variation."""
    return float(values.std() / values.mean())


def _compute_lattice_error(sample: sparse.csr_array, scale: ValueScale) -> float:
    """Return the median over cells of the mean distance of values from integer multiples of the smallest step."""
    errors = []
    for row in np.split(to_linear(sample.data, scale), sample.indptr[1:-1]):
        levels = np.unique(row)[:N_LATTICE_LEVELS]
        if len(levels) > 1:
            # Rounding distorts a difference of two levels far more than the lowest level, which is usually one count.
            smallest_step = np.diff(levels, prepend=0).min()
            multiples = levels / (levels[0] if smallest_step > MIN_UNIT_STEP * levels[0] else smallest_step)
            errors.append(np.abs(multiples - np.rint(multiples)).sum() / (len(levels) - 1))
    return float(np.median(errors)) if errors else math.inf


def _has_long_tail(sample: sparse.csr_array) -> bool:
    is_dense = sample.nnz > math.prod(sample.shape) / 2
    has_wide_range = sample.data.max() > MAX_SPARSE_LOG_RATIO * np.median(sample.data)
    return (is_dense or has_wide_range) and _compute_median_skewness(sample) > MIN_LINEAR_SKEWNESS


def _compute_median_skewness(sample: sparse.csr_array) -> float:
    """Return the median over genes of the skewness of their non-zero values."""
    entry_counts = np.bincount(sample.indices)

    def average_by_gene(entries: np.ndarray) -> np.ndarray:
        return np.bincount(sample.indices, entries) / np.maximum(entry_counts, 1)

    deviations = sample.data - average_by_gene(sample.data)[sample.indices]
    variances, third_moments = average_by_gene(deviations**2), average_by_gene(deviations**3)
    is_usable = (variances > 0) & (entry_counts >= np.quantile(entry_counts, 0.9) / 2)
    return float(np.median(third_moments[is_usable] / variances[is_usable] ** 1.5)) if is_usable.any() else 0.0
