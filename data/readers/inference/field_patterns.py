"""Tests of whether the values of one field look like serial numbers, codes, coordinates or sums."""

from collections.abc import Callable, Sequence

import numpy as np

from nichelens.data.readers.common.positions import find_position_columns

# Minimum numbers of observations per field.
MIN_OBSERVATION_COUNT = 8  # for any rule
MIN_DISTRIBUTION_COUNT = 20  # for rules about the distribution of the values
MIN_LARGE_SAMPLE_COUNT = 50  # for the least specific rules

MAX_CODE_LEVELS = 6  # distinct values of an integer-coded categorical
MAX_CODE_DISPERSION = 0.6  # variance / mean, which is about 1 or more for counts


def find_coordinate_fields(names: Sequence[str], get_pair: Callable[[list[int]], np.ndarray]) -> list[int]:
    """Find the fields that hold coordinates.

    Parameters
    ----------
    names
        The field names.
    get_pair
        A function that takes two field indices and returns their values, of shape (n_cells, 2).

    Returns
    -------
    Indices into `names` of the x and y fields, followed by any z field.
    """

    def are_genes(pair: list[int]) -> bool:
        """Return whether fields named like "X" and "Y" are genes: pairs of low counts repeat, coordinates do not."""
        if len(names[pair[0]]) > 3 or len(values := get_pair(pair)) < MIN_DISTRIBUTION_COUNT:
            return False
        return len(np.unique(values, axis=0)) < 0.8 * len(values) and bool(np.median(values) <= 5 and values.any())

    pairs = ([names.index(x), names.index(y)] for x, y in find_position_columns(names))
    indices = [index for pair in pairs if not are_genes(pair) for index in pair]
    # Without x and y, "z" is the Drosophila gene zeste.
    return indices and [*indices, *(index for index, name in enumerate(names) if name in ("z", "Z"))]


def has_thousands_separators(values: np.ndarray) -> bool:
    """Return whether all fractional `values` look like integers with a thousands separator, such as 1.234."""
    fractional_values = values[np.floor(values) < values].astype(np.float64)
    if not len(fractional_values) or fractional_values.min() < 1 or fractional_values.max() >= 1000:
        return False
    integers = np.rint(fractional_values * 1000)
    has_three_decimals = len(fractional_values) < MIN_OBSERVATION_COUNT or (integers % 10).any()
    return bool(has_three_decimals and np.allclose(fractional_values * 1000, integers, rtol=2e-7, atol=0))


def is_serial(field: np.ndarray) -> bool:
    """Return whether `field` holds serial numbers, which may have gaps, restart or be shuffled."""
    if len(field) < MIN_OBSERVATION_COUNT or (field % 1).any():
        return False
    steps = np.diff(field)
    is_increasing = len(field) >= MIN_DISTRIBUTION_COUNT and steps.min() > 0 and is_uniform(field - field.min())
    is_shuffled = len(field) >= MIN_DISTRIBUTION_COUNT and (np.diff(np.sort(field)) == 1).mean() > 0.9
    return bool((steps == 1).mean() > 0.8 or is_increasing or is_shuffled)


def is_categorical_code(field: np.ndarray) -> bool:
    """Return whether `field` has a few levels that are less dispersed than Poisson counts, or have a gap."""
    levels, sizes = np.unique(field, return_counts=True)
    if not 1 < len(levels) <= MAX_CODE_LEVELS or sizes[-1] < MIN_OBSERVATION_COUNT:
        return False
    return bool(field.var() < MAX_CODE_DISPERSION * field.mean() or levels[-1] - levels[-2] > 2)


def is_unfiltered_sum(field: np.ndarray, sums: np.ndarray) -> bool:
    """Return whether `field` could be the total before gene filtering: at least `sums`, and highly correlated."""
    if len(field) < MIN_LARGE_SAMPLE_COUNT or (field < sums).any() or sums.min() < 0 or not np.ptp(sums):
        return False
    return bool(sums.sum() > 0.8 * field.sum() and np.corrcoef(field, sums)[0, 1] > 0.9)


def is_uniform(field: np.ndarray) -> bool:
    """Return whether `field` is roughly uniform on a wide range from about 0, by the Kolmogorov distance."""
    span = np.ptp(field)
    if span < MIN_DISTRIBUTION_COUNT or field.min() > span / 5:
        return False
    distances = (np.sort(field) - field.min()) / span - np.linspace(0, 1, len(field))
    return bool(np.abs(distances).max() < max(0.15, 1.5 / np.sqrt(len(field))))
