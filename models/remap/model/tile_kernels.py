"""The CPU's form of the operations on every query cell and every tile, compiled with numba.

Each makes its passes over one row while that row is in the cache. The exponential and the logarithm are polynomials
with about the precision of float32, because LLVM cannot vectorize calls of the C library.
"""

import math

import numba
import numpy as np

from nichelens.models.stats.categorical import MIN_LOGIT

FAST_MATH = {"reassoc", "contract", "nsz"}  # these flags vectorize sums, and propagate NaN and infinity
MIN_PROBABILITY = math.exp(MIN_LOGIT)
MANTISSA_BITS, EXPONENT_BIAS = 23, 127  # of float32
_LOG_2, _TINY = np.float32(np.log(2)), np.finfo(np.float32).tiny
_SQRT_HALF_BITS = np.float32(0.5**0.5).view(np.int32)


@numba.njit(inline="always")
def to_ordered_key(bits: np.int32) -> np.int32:
    """Convert the bits of a float32 to an integer that has the same order. The function is its own inverse."""
    return np.int32(bits ^ (bits >> 31 & 0x7FFFFFFF))


@numba.njit(inline="always")
def find_row_maximum(bits: np.ndarray, row: int) -> np.float32:
    """Return the maximum in `row` of a float32 matrix, given its `bits`. Only a maximum of integers is vectorized."""
    max_key = np.int32(-(2**31))
    for column in range(bits.shape[1]):
        max_key = max(max_key, to_ordered_key(bits[row, column]))
    return np.int32(to_ordered_key(max_key)).view(np.float32)


@numba.njit(inline="always")
def _compute_exp(value: np.float32) -> np.float32:
    exponent = np.rint(value * (np.float32(1) / _LOG_2))
    remainder, series = value - exponent * _LOG_2, np.float32(1 / 720)
    series = (series * remainder + np.float32(1 / 120)) * remainder + np.float32(1 / 24)
    series = (series * remainder + np.float32(1 / 6)) * remainder + np.float32(1 / 2)
    series = (series * remainder + np.float32(1)) * remainder + np.float32(1)
    return series * np.int32(np.int32(exponent) + EXPONENT_BIAS << MANTISSA_BITS).view(np.float32)


@numba.njit(inline="always")
def _compute_log(value: np.float32) -> np.float32:
    bits = np.float32(value).view(np.int32)
    exponent = np.int32(np.int32(bits - _SQRT_HALF_BITS) >> MANTISSA_BITS)
    mantissa = np.int32(bits - (exponent << MANTISSA_BITS)).view(np.float32)
    ratio = (mantissa - np.float32(1)) / (mantissa + np.float32(1))
    square = ratio * ratio
    series = ((np.float32(2 / 7) * square + np.float32(2 / 5)) * square + np.float32(2 / 3)) * square + np.float32(2)
    return np.float32(exponent) * _LOG_2 + ratio * series


@numba.njit(cache=True, nogil=True, fastmath=FAST_MATH, error_model="numpy")
def apply_softmax(logits: np.ndarray, scale: np.float32, probabilities: np.ndarray) -> None:
    """Write the softmax of each row of `scale * logits` to `probabilities`. None is below `MIN_PROBABILITY`."""
    logit_bits, min_logit, min_probability = logits.view(np.int32), np.float32(MIN_LOGIT), np.float32(MIN_PROBABILITY)
    for row in range(len(logits)):
        max_logit, total = find_row_maximum(logit_bits, row), np.float32(0)
        for column in range(logits.shape[1]):
            logit = (logits[row, column] - max_logit) * scale
            weight = probabilities[row, column] = _compute_exp(min_logit if logit < min_logit else logit)
            total += weight
        factor = np.float32(1) / total
        for column in range(logits.shape[1]):
            weight = probabilities[row, column] * factor
            probabilities[row, column] = min_probability if weight < min_probability else weight


@numba.njit(cache=True, nogil=True)
def accumulate_columns(weights: np.ndarray, columns: np.ndarray, sums: np.ndarray) -> None:
    """Write the cumulative sums of each row of `weights[:, columns]` to `sums`. `columns` are unsigned."""
    last_row = len(weights) - 1
    for row_0 in range(0, len(weights), 4):  # four independent sums hide the latency of an addition
        row_1, row_2, row_3 = min(row_0 + 1, last_row), min(row_0 + 2, last_row), min(row_0 + 3, last_row)
        sum_0 = sum_1 = sum_2 = sum_3 = np.float32(0)
        for index in range(len(columns)):
            column = columns[index]
            sum_0, sum_1 = sum_0 + weights[row_0, column], sum_1 + weights[row_1, column]
            sum_2, sum_3 = sum_2 + weights[row_2, column], sum_3 + weights[row_3, column]
            sums[row_0, index], sums[row_1, index], sums[row_2, index], sums[row_3, index] = sum_0, sum_1, sum_2, sum_3


@numba.njit(cache=True, nogil=True)
def search_rows(sorted_values: np.ndarray, thresholds: np.ndarray, columns: np.ndarray) -> None:
    """Write to `columns` the first column of each row that reaches each of its `thresholds`, or else the last one."""
    for row in range(len(thresholds)):
        columns[row], length = 0, sorted_values.shape[1]
        while length > 1:  # all thresholds of the row advance together, without branches
            step = length // 2
            for index in range(thresholds.shape[1]):
                is_below = sorted_values[row, np.uint64(columns[row, index] + step - 1)] < thresholds[row, index]
                columns[row, index] += step * is_below
            length -= step


@numba.njit(cache=True, nogil=True, fastmath=FAST_MATH, error_model="numpy")
def score_sites(
    probabilities: np.ndarray,
    likelihoods: np.ndarray,
    rows: np.ndarray,
    means: np.ndarray,
    scales: np.ndarray,
    tile_indices: np.ndarray,
    state_indices: np.ndarray,
    coordinates: np.ndarray,
    scores: np.ndarray,
) -> None:
    """Write the scores (n_rows, n_sites) of `layout_assignment` for the cells `rows` to `scores`.

    `means` and `scales` are those of `rows`. The sites have unsigned indices, and `coordinates` (n_axes, n_sites).
    """
    n_sites = len(tile_indices)
    for index, row in enumerate(rows):
        for site in range(n_sites):
            scores[index, site] = probabilities[row, tile_indices[site]] * likelihoods[row, state_indices[site]]
        for site in range(n_sites):
            scores[index, site] = _compute_log(scores[index, site] + _TINY)
        for axis in range(len(coordinates)):
            mean, factor = means[index, axis], np.float32(1) / scales[index]
            for site in range(n_sites):
                offset = coordinates[axis, site] - mean
                scores[index, site] -= factor * offset * offset
