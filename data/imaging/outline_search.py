"""Compiled point-in-polygon tests on the arrays of a `StoredOutlines`."""

import numba
import numpy as np

from nichelens.data.imaging.outline_rings import VERTEX_STEPS


@numba.njit(cache=True, nogil=True, error_model="numpy")
def contains_point(
    ring_bounds: np.ndarray, vertex_offsets: np.ndarray, vertices: np.ndarray, ring: int, x: float, y: float
) -> bool:
    """Return whether a ring contains a position, by the even-odd rule."""
    min_x, min_y = np.float64(ring_bounds[ring, 0]), np.float64(ring_bounds[ring, 1])
    x = (x - min_x) * VERTEX_STEPS / (ring_bounds[ring, 2] - min_x)
    y = (y - min_y) * VERTEX_STEPS / (ring_bounds[ring, 3] - min_y)
    is_inside, previous = False, vertex_offsets[ring + 1] - 1
    for vertex in range(vertex_offsets[ring], vertex_offsets[ring + 1]):
        y0, y1 = np.float64(vertices[previous, 1]), np.float64(vertices[vertex, 1])
        if (y0 <= y) != (y1 <= y):
            x0, x1 = np.float64(vertices[previous, 0]), np.float64(vertices[vertex, 0])
            is_inside ^= x < x0 + (y - y0) * (x1 - x0) / (y1 - y0)
        previous = vertex
    return is_inside


@numba.njit(cache=True, nogil=True, error_model="numpy")
def find_topmost_rings(
    ring_bounds: np.ndarray,
    vertex_offsets: np.ndarray,
    vertices: np.ndarray,
    bin_offsets: np.ndarray,
    n_columns: int,
    bin_boxes: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
) -> np.ndarray:
    """Return the ring with the smallest bounding box that contains each position, or -1.

    `bin_boxes` has the first and last column and the first and last row of the bins to search for each position.
    """
    rings = np.full(len(x), -1, np.int32)
    for point in range(len(x)):
        min_area = np.inf
        for row in range(bin_boxes[2, point], bin_boxes[3, point] + 2):
            start, stop = bin_offsets[-1], len(ring_bounds)  # after the last row, the rings that are in no bin
            if row <= bin_boxes[3, point]:
                start = bin_offsets[row * n_columns + bin_boxes[0, point]]
                stop = bin_offsets[row * n_columns + bin_boxes[1, point] + 1]
            for ring in range(start, stop):
                min_x, min_y = np.float64(ring_bounds[ring, 0]), np.float64(ring_bounds[ring, 1])
                max_x, max_y = ring_bounds[ring, 2], ring_bounds[ring, 3]
                if (min_x <= x[point]) & (x[point] <= max_x) & (min_y <= y[point]) & (y[point] <= max_y):
                    area = (max_x - min_x) * (max_y - min_y)
                    if area <= min_area and contains_point(
                        ring_bounds, vertex_offsets, vertices, ring, x[point], y[point]
                    ):
                        rings[point], min_area = ring, area
    return rings
