"""The compiled loops that draw antialiased polygons, from each pixel's signed distance to the nearest edge.

Indices are cast to unsigned integers in inner loops, which spares numba's check for negative ones.
"""

import math

import numba
import numpy as np

from nichelens.data.imaging.outline_rings import VERTEX_STEPS

PROFILE_STEPS_PER_PIXEL = 8
MIN_EDGE_PIXELS = 0.43  # shorter edges are merged with the next one, which moves the line by less than this
MIN_LONG_EDGE_PIXELS = 6  # from this width on, most of an edge's bounding box is too far from it to be measured


@numba.njit(cache=True, nogil=True, error_model="numpy")
def draw_rings(
    canvas: np.ndarray,
    clip: tuple[int, int, int, int],
    matrix: np.ndarray,
    ring_bounds: np.ndarray,
    vertex_offsets: np.ndarray,
    vertices: np.ndarray,
    rings: np.ndarray,
    codes: np.ndarray,
    profiles: np.ndarray,
    outer_reach: float,
) -> None:
    """Composite the `rings` of a `StoredOutlines` over `canvas`, in order and within `clip`.

    Parameters
    ----------
    canvas
        The pixels, as premultiplied little-endian RGBA integers.
    matrix
        The 3 x 3 matrix from the store's coordinates to pixels.
    codes
        The row of `profiles` for each of `rings`.
    profiles
        In each row, the colours at signed distances from an edge, in steps of 1 / `PROFILE_STEPS_PER_PIXEL`. The middle
        one is on the edge, and the last one fills the interior.
    outer_reach
        The distance in pixels outside an edge from which all profiles are transparent.
    """
    middle = profiles.shape[1] // 2
    reach = middle / PROFILE_STEPS_PER_PIXEL
    distances, crossings = np.empty(canvas.size, np.float32), np.empty(canvas.size, np.uint8)
    points = np.empty((64, 2), np.float64)
    for index in range(len(rings)):
        ring = rings[index]
        start, stop = vertex_offsets[ring], vertex_offsets[ring + 1]
        if stop - start > len(points):
            points = np.empty((stop - start, 2), np.float64)
        origin_x, origin_y = np.float64(ring_bounds[ring, 0]), np.float64(ring_bounds[ring, 1])
        step_x = (ring_bounds[ring, 2] - origin_x) / VERTEX_STEPS
        step_y = (ring_bounds[ring, 3] - origin_y) / VERTEX_STEPS
        n_points, min_x, min_y, max_x, max_y = 0, math.inf, math.inf, -math.inf, -math.inf
        last_x = last_y = math.inf
        for vertex in range(start, stop):
            source_x, source_y = origin_x + vertices[vertex, 0] * step_x, origin_y + vertices[vertex, 1] * step_y
            # The centres of the pixels are at integers.
            x = matrix[0, 0] * source_x + matrix[0, 1] * source_y + matrix[0, 2] - 0.5
            y = matrix[1, 0] * source_x + matrix[1, 1] * source_y + matrix[1, 2] - 0.5
            if (x - last_x) ** 2 + (y - last_y) ** 2 > MIN_EDGE_PIXELS**2:
                points[n_points, 0], points[n_points, 1], last_x, last_y = x, y, x, y
                n_points += 1
                min_x, min_y, max_x, max_y = min(min_x, x), min(min_y, y), max(max_x, x), max(max_y, y)
        left, right = _find_span(min_x - outer_reach, max_x + outer_reach, clip[0], clip[2])
        top, bottom = _find_span(min_y - outer_reach, max_y + outer_reach, clip[1], clip[3])
        width, height = right - left, bottom - top
        if width <= 0 or height <= 0:
            continue

        for pixel in range(width * height):
            distances[pixel], crossings[pixel] = reach * reach, 0
        x0, y0 = points[n_points - 1, 0] - left, points[n_points - 1, 1] - top
        for point in range(n_points):
            x1, y1 = points[point, 0] - left, points[point, 1] - top
            dx, dy = x1 - x0, y1 - y0
            inverse_length, slope = 1 / max(dx * dx + dy * dy, 1e-12), dx / dy if dy else 0.0
            edge_left, edge_right = _find_span(min(x0, x1) - reach, max(x0, x1) + reach, 0, width)
            first_row, stop_row = _find_span(min(y0, y1) - reach, max(y0, y1) + reach, 0, height)
            for row in range(first_row, stop_row):
                crossing_x, first_column, stop_column = x0 + (row - y0) * slope, edge_left, edge_right
                crossing_column = _find_span(crossing_x, 0.0, 0, width - 1)[0]
                crosses_row = ((y0 <= row) != (y1 <= row)) & (crossing_x <= width - 1)
                crossings[np.uint64(row * width + crossing_column)] ^= crosses_row
                if abs(dx) >= MIN_LONG_EDGE_PIXELS and dy:
                    span = reach * (1 + abs(slope))
                    first_column, stop_column = _find_span(crossing_x - span, crossing_x + span, edge_left, edge_right)
                for column in range(first_column, stop_column):
                    fraction = min(max(((column - x0) * dx + (row - y0) * dy) * inverse_length, 0.0), 1.0)
                    squared_distance = (column - x0 - fraction * dx) ** 2 + (row - y0 - fraction * dy) ** 2
                    offset = np.uint64(row * width + column)
                    distances[offset] = min(distances[offset], np.float32(squared_distance))
            x0, y0 = x1, y1
        for pixel in range(width * height):
            distances[pixel] = np.sqrt(distances[pixel]) * np.float32(PROFILE_STEPS_PER_PIXEL) + np.float32(0.5)

        code = np.uint64(codes[index])
        for row in range(height):
            sign = -1
            for column in range(width):
                offset, target = np.uint64(row * width + column), (np.uint64(top + row), np.uint64(left + column))
                sign *= 1 - 2 * crossings[offset]
                colour = np.int64(profiles[code, np.uint64(middle + sign * int(distances[offset]))])
                # Two channels are scaled in one multiplication.
                background, weight = np.int64(canvas[target]), 256 - (colour >> 24)
                red_blue, green_alpha = (background & 0xFF00FF) * weight, (background >> 8 & 0xFF00FF) * weight
                canvas[target] = colour + (red_blue >> 8 & 0xFF00FF) + (green_alpha & 0xFF00FF00)


@numba.njit
def _find_span(start: float, stop: float, low: int, high: int) -> tuple[int, int]:
    """Return the range of the integers from `start` up to `stop`, clipped to `low` and `high`. NaN gives `low`."""
    start, stop = start if start > low else float(low), stop if stop > low else float(low)
    return math.ceil(min(start, float(high))), math.ceil(min(stop, float(high)))
