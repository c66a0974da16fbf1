"""Seeded subsampling."""

import numpy as np

from nichelens.data.core.groups import build_groups_from_codes


def subsample_indices(indices: np.ndarray, max_count: int, seed: int) -> np.ndarray:
    """Return `indices` unchanged if there are at most `max_count`, else a sorted sample without replacement."""
    if len(indices) <= max_count:
        return indices
    return np.sort(np.random.default_rng(seed).choice(indices, max_count, replace=False))


def subsample_groups(codes: np.ndarray, max_total: int, seed: int, *, min_size: int = 1) -> np.ndarray:
    """Return the indices of about `max_total` of `codes`, group by group. Small groups are retained whole.

    The largest groups are subsampled to one size, which is at least `min_size`.
    """
    groups = build_groups_from_codes(codes)
    max_size = max(compute_group_size_limit(groups.sizes, max_total), min_size)
    return np.concatenate([subsample_indices(members, max_size, seed) for members in groups.iter_members()])


def compute_group_size_limit(group_sizes: np.ndarray, max_total: int) -> int:
    """Return the size to which the largest groups must be cut so that all groups sum to at most `max_total`.

    It is at least the largest size if no group needs to be cut.
    """
    sizes = np.sort(group_sizes)
    # Each entry is the limit if all smaller groups are retained whole.
    return int(((max_total - np.cumsum(sizes) + sizes) // np.arange(len(sizes), 0, -1)).max())
