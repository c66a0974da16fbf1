"""Decide which cells are rare, so that maps enlarge them and figures with a limited number of groups retain them."""

import numpy as np

MIN_RARE_GROUP_CELLS = 10  # a smaller group is no population that a figure could characterize
MAX_RARE_FRACTION = 0.0005  # of all cells
MAX_RARE_CELLS = 1000  # of all rare groups together; more markers would hide the map
MAX_RARE_SLOT_FRACTION = 0.25  # of the groups in a figure; the others are the largest ones


def find_rare_groups(sizes: np.ndarray, n_cells: int | None = None) -> np.ndarray:
    """Return the indices of the rare groups, smallest first. `n_cells` defaults to the sum of `sizes`."""
    max_size = MAX_RARE_FRACTION * (sizes.sum() if n_cells is None else n_cells)
    order = np.argsort(sizes, kind="stable")
    return order[(sizes[order] >= MIN_RARE_GROUP_CELLS) & (sizes[order] <= max_size)]


def find_enlarged_groups(sizes: np.ndarray, n_cells: int) -> np.ndarray:
    """Return the smallest of `find_rare_groups`, up to a total of `MAX_RARE_CELLS`."""
    rare_groups = find_rare_groups(sizes, n_cells)
    return rare_groups[np.cumsum(sizes[rare_groups]) <= MAX_RARE_CELLS]


def is_rare_mask(mask: np.ndarray) -> bool:
    """Return whether a boolean mask of all cells selects a rare set of them."""
    return bool(0 < np.count_nonzero(mask) <= min(MAX_RARE_FRACTION * len(mask), MAX_RARE_CELLS))


def rank_groups(sizes: np.ndarray, slot_count: int) -> np.ndarray:
    """Return the indices of all groups by decreasing size, except that rare ones are among the first `slot_count`."""
    by_size = np.argsort(-sizes, kind="stable")
    rare_groups = find_rare_groups(sizes)[: int(MAX_RARE_SLOT_FRACTION * slot_count)]
    other_groups = by_size[~np.isin(by_size, rare_groups)]
    return np.insert(other_groups, min(slot_count - len(rare_groups), len(other_groups)), rare_groups[::-1])
