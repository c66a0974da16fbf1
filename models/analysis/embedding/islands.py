"""Positioning of separately embedded groups of cells in the free space of a two-dimensional embedding."""

import numpy as np
from scipy import ndimage

GRID_SIZE = 256  # bins along the longer axis of the embedding
CLEARANCE = 0.025  # the distance between an island and other cells, as a fraction of the embedding's extent
MIN_RADIUS = 0.004  # in the same unit, so that an island is larger than one marker
MIN_ISLAND_PURITY = 0.95


def is_island(coordinates: np.ndarray, is_member: np.ndarray) -> bool:
    """Return whether the members lie together, with hardly any other cell within half the clearance."""
    members, margin = coordinates[is_member], CLEARANCE / 2 * _compute_extent(coordinates)
    lower, upper = np.quantile(members, [0.01, 0.99], axis=0) + np.array([[-margin], [margin]])
    x, y = coordinates.T
    is_near = (x >= lower[0]) & (x <= upper[0]) & (y >= lower[1]) & (y <= upper[1])
    return bool(is_member[is_near].mean() >= MIN_ISLAND_PURITY)


def insert_islands(coordinates: np.ndarray, islands: list[tuple[np.ndarray, np.ndarray]]) -> None:
    """Move each island to the free position nearest to the median of its cells' present `coordinates`, in place.

    An island is the row indices of its cells and their (n_members, 2) layout. It is scaled to about the density of the
    other cells.
    """
    if not islands:
        return
    extent = _compute_extent(coordinates)
    bin_width, origin = extent / GRID_SIZE, coordinates.min(axis=0) - extent / 2
    is_other = np.ones(len(coordinates), bool)
    is_other[np.concatenate([rows for rows, _ in islands])] = False
    is_occupied = np.zeros((2 * GRID_SIZE + 1,) * 2, bool)
    is_occupied[tuple(((coordinates[is_other] - origin) / bin_width).astype(np.int16).T)] = True
    area_per_cell = is_occupied.sum() * bin_width**2 / len(coordinates)
    for rows, layout in islands:
        radius = max(MIN_RADIUS * extent, np.sqrt(len(rows) * area_per_cell / np.pi))
        free_distances = ndimage.distance_transform_edt(~is_occupied, bin_width)
        is_free = free_distances >= min(radius + CLEARANCE * extent, free_distances.max())
        free_positions = origin + (np.argwhere(is_free) + 0.5) * bin_width
        offsets = free_positions - np.median(coordinates[rows], axis=0)
        centred_layout = layout - layout.mean(axis=0)
        scale = radius / (np.linalg.norm(centred_layout, axis=1).max() or 1)
        coordinates[rows] = free_positions[np.hypot(*offsets.T).argmin()] + scale * centred_layout
        bins = ((coordinates[rows] - origin) / bin_width).astype(int).clip(0, 2 * GRID_SIZE)
        is_occupied[tuple(bins.T)] = True


def _compute_extent(coordinates: np.ndarray) -> float:
    return float(max(np.ptp(coordinates[:, 0]), np.ptp(coordinates[:, 1]))) or 1.0
