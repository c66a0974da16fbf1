"""Validate, measure and quantize the rings of one batch of outlines."""

from typing import NamedTuple

import numpy as np

from nichelens.data.core.spatial_bins import expand_ranges

VERTEX_STEPS = 2**16 - 1
MAX_COORDINATE = 1e15  # keeps areas within the range of float32
MIN_RELATIVE_AREA = 1e-7  # of the squared extent; collinear vertices give rounding errors below it


class Rings(NamedTuple):
    """The cell, number of vertices, float32 bounding box (minimum x and y, maximum x and y) and area of each ring."""

    cells: np.ndarray
    vertex_counts: np.ndarray
    bounds: np.ndarray
    areas: np.ndarray


def encode_rings(cells: np.ndarray, offsets: np.ndarray, vertices: np.ndarray) -> tuple[Rings, np.ndarray]:
    """Return the valid rings of known `cells`, and their n x 2 uint16 vertices without a repeated first one."""
    offsets = np.asarray(offsets, np.int64)
    starts, stops = offsets[:-1], offsets[1:]
    x, y = (np.asarray(vertices[:, axis], float) for axis in (0, 1))
    invalid_vertices = np.flatnonzero(~((np.abs(x) < MAX_COORDINATE) & (np.abs(y) < MAX_COORDINATE)))
    is_finite = np.searchsorted(invalid_vertices, starts) == np.searchsorted(invalid_vertices, stops)
    is_candidate = (cells >= 0) & (stops - starts >= 3) & is_finite
    cells, starts, stops = cells[is_candidate], starts[is_candidate], stops[is_candidate]
    stops = stops - ((x[starts] == x[stops - 1]) & (y[starts] == y[stops - 1]))

    indices, counts = expand_ranges(starts, stops), stops - starts
    x, y, starts = x[indices], y[indices], np.cumsum(counts) - counts
    (min_x, max_x, steps_x), (min_y, max_y, steps_y) = (_quantize_axis(axis, starts, counts) for axis in (x, y))
    areas = _compute_fan_areas(x, y, starts, counts)
    is_valid = areas > MIN_RELATIVE_AREA * np.maximum(max_x - min_x, max_y - min_y) ** 2
    bounds = np.column_stack([min_x, min_y, max_x, max_y])
    rings = Rings(
        cells[is_valid].astype(np.int32), counts[is_valid], bounds[is_valid], areas[is_valid].astype(np.float32)
    )
    return rings, np.column_stack([steps_x, steps_y]).compress(np.repeat(is_valid, counts), axis=0)


def _quantize_axis(
    coordinates: np.ndarray, starts: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the float32 limits of each ring, rounded outwards, and the uint16 steps of each vertex between them."""
    minima = np.nextafter(np.minimum.reduceat(coordinates, starts).astype(np.float32), np.float32(-np.inf))
    maxima = np.nextafter(np.maximum.reduceat(coordinates, starts).astype(np.float32), np.float32(np.inf))
    scales = VERTEX_STEPS / (maxima.astype(float) - minima)
    steps = (coordinates - np.repeat(minima, counts)) * np.repeat(scales, counts) + 0.5
    return minima, maxima, steps.astype("<u2")


def _compute_fan_areas(x: np.ndarray, y: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Sum the unsigned triangles from each first vertex. Unlike the signed area, it is positive for a bow tie."""
    x, y = x - np.repeat(x[starts], counts), y - np.repeat(y[starts], counts)
    # The last vertex of a ring is paired with the first of the next, which is now at the origin and adds nothing.
    return np.add.reduceat(np.abs(x * np.roll(y, -1) - y * np.roll(x, -1)), starts) / 2
