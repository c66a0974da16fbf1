"""The loops that colour and draw transcripts, compiled with numba.

A colour is a uint32 with premultiplied red, green, blue and alpha, from its lowest byte to its highest. For arithmetic,
the four bytes are spread over the 16-bit lanes of a uint64, so that one multiplication scales all of them.
"""

import math

import numba
import numpy as np

LANE_MASK = np.uint64(0x00FF00FF00FF00FF)
LANE_HALF = np.uint64(0x0080008000800080)
FULL_WEIGHT = np.uint64(256)
FIXED_POINT_BITS = 32
SEARCH_GROUP_SIZE = 64


@numba.njit(inline="always")
def _spread(colour: np.uint32) -> np.uint64:
    return (np.uint64(colour) | np.uint64(colour) << np.uint64(24)) & LANE_MASK


@numba.njit(inline="always")
def _pack(lanes: np.uint64) -> np.uint32:
    return np.uint32(lanes | lanes >> np.uint64(24))


@numba.njit(inline="always")
def _mix(first: np.uint64, second: np.uint64, weight: np.uint64) -> np.uint64:
    """Interpolate between two spread colours. `weight`, from 0 to `FULL_WEIGHT`, is that of the second."""
    return (first * (FULL_WEIGHT - weight) + second * weight + LANE_HALF) >> np.uint64(8) & LANE_MASK


@numba.njit(inline="always")
def _compute_coverage(depth: float) -> np.uint64:
    """Return the weight of a shape in a pixel whose centre lies `depth` pixels inside its edge."""
    return np.uint64(np.int64(min(max(depth + 0.5, 0.0), 1.0) * 256.0 + 0.5))


@numba.njit(cache=True, nogil=True, fastmath=True)
def draw_discs(
    image: np.ndarray,
    clip: tuple[int, int, int, int],
    x: np.ndarray,
    y: np.ndarray,
    palette_indices: np.ndarray,
    palette: np.ndarray,
    radius: float,
    rim_width: float,
) -> None:
    """Draw antialiased discs in order. Each row of `palette` has an opaque fill and the colour of the rim around it."""
    outer_radius = radius + rim_width
    reach = outer_radius + 0.5
    for point in range(len(x)):
        fill, rim = _spread(palette[palette_indices[point], 0]), _spread(palette[palette_indices[point], 1])
        centre_x, centre_y = x[point] - 0.5, y[point] - 0.5
        first_column, end_column = max(math.ceil(centre_x - reach), clip[0]), min(math.ceil(centre_x + reach), clip[2])
        for row in range(max(math.ceil(centre_y - reach), clip[1]), min(math.ceil(centre_y + reach), clip[3])):
            for column in range(first_column, end_column):
                distance = math.sqrt((column - centre_x) ** 2 + (row - centre_y) ** 2)
                lanes = _spread(image[np.uint64(row), np.uint64(column)])
                if rim_width > 0:
                    lanes = _mix(lanes, rim, _compute_coverage(outer_radius - distance))
                lanes = _mix(lanes, fill, _compute_coverage(radius - distance))
                image[np.uint64(row), np.uint64(column)] = _pack(lanes)


@numba.njit(cache=True, nogil=True, error_model="numpy")
def shade_bins(
    sums: np.ndarray, side_weight: float, full_count: float, alphas: np.ndarray, palette: np.ndarray
) -> np.ndarray:
    """Smooth the (height, width, 4) `sums` of `StoredTranscripts.sum_bins`, and return the colours of the inner bins.

    Parameters
    ----------
    sums
        float32. They hold colours if `palette` is empty, and otherwise probabilities.
    side_weight
        The weight of each of a bin's two neighbours along an axis.
    full_count, alphas
        `alphas` has the opacities, from 0 to 1, of evenly spaced counts from 0 to `full_count`.
    palette
        float32 RGB rows for evenly spaced probabilities from 0 to 1, and then one for bins without any.
    """
    height, width = sums.shape[0] - 2, sums.shape[1] - 2
    rows, colours = sums.reshape(height + 2, -1), np.zeros((height, width), np.uint32)
    vertical, smoothed = np.empty(rows.shape[1], np.float32), np.empty(4 * width, np.float32)
    side, centre, half = np.float32(side_weight), np.float32(1 - 2 * side_weight), np.float32(0.5)
    max_index = np.float32(len(alphas) - 1)
    index_per_count = np.float32(max_index / full_count)
    for row in range(height):
        above, middle, below = rows[row], rows[row + 1], rows[row + 2]
        for index in range(len(vertical)):
            vertical[index] = side * (above[index] + below[index]) + centre * middle[index]
        for index in range(len(smoothed)):
            smoothed[index] = side * (vertical[index] + vertical[index + 8]) + centre * vertical[index + 4]
        for column in range(width):
            count = smoothed[4 * column]
            if count > 0:
                alpha = alphas[np.uint32(min(count * index_per_count + half, max_index))]
                red, green, blue = smoothed[4 * column + 1], smoothed[4 * column + 2], smoothed[4 * column + 3]
                scale = alpha / count
                if len(palette):
                    entry = np.uint32(min(green / red, 1) * (len(palette) - 2) + half if red > 0 else len(palette) - 1)
                    red, green, blue, scale = palette[entry, 0], palette[entry, 1], palette[entry, 2], alpha
                colours[row, column] = (
                    np.int32(red * scale + half)
                    | np.int32(green * scale + half) << 8
                    | np.int32(blue * scale + half) << 16
                    | np.int32(np.float32(255) * alpha + half) << 24
                )
    return colours


@numba.njit(cache=True, nogil=True)
def draw_resampled(image: np.ndarray, clip: tuple[int, int, int, int], colours: np.ndarray, matrix: np.ndarray) -> None:
    """Draw `colours` over `image`, interpolated bilinearly. `matrix` maps the indices of pixels to those of colours."""
    one, shift, byte = np.uint64(1), np.uint64(FIXED_POINT_BITS - 8), np.uint64(255)
    max_row, max_column = np.uint64(colours.shape[0] - 1), np.uint64(colours.shape[1] - 1)
    unit = 2.0**FIXED_POINT_BITS
    x_step, y_step = round(matrix[0, 0] * unit), round(matrix[1, 0] * unit)
    for row in range(clip[1], clip[3]):
        # Half a weight is added, so that the truncation below rounds.
        x = round((matrix[0, 0] * clip[0] + matrix[0, 1] * row + matrix[0, 2] + 1 / 512) * unit) - x_step
        y = round((matrix[1, 0] * clip[0] + matrix[1, 1] * row + matrix[1, 2] + 1 / 512) * unit) - y_step
        pixels = image[row, clip[0] : clip[2]]
        for index in range(len(pixels)):
            x, y = x + x_step, y + y_step
            left, top = np.uint64(x >> FIXED_POINT_BITS), np.uint64(y >> FIXED_POINT_BITS)
            if left < max_column and top < max_row:
                x_weight, y_weight = np.uint64(x) >> shift & byte, np.uint64(y) >> shift & byte
                upper = _mix(_spread(colours[top, left]), _spread(colours[top, left + one]), x_weight)
                lower = _mix(_spread(colours[top + one, left]), _spread(colours[top + one, left + one]), x_weight)
                lanes = _mix(upper, lower, y_weight)
                if pixels[index]:
                    alpha = lanes >> np.uint64(48)
                    lanes += _spread(pixels[index]) * (FULL_WEIGHT - alpha) >> np.uint64(8) & LANE_MASK
                pixels[index] = _pack(lanes)


@numba.njit(cache=True, nogil=True)
def find_sparse_entries(indptr: np.ndarray, indices: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return the index of each (row, column) in a non-empty CSR matrix with sorted `indices`, or -1 if absent.

    The binary searches of a group advance in lockstep and without branches, so that their memory accesses overlap.
    """
    entries, counts = np.zeros(len(rows), np.int64), np.empty(SEARCH_GROUP_SIZE, np.int64)
    for first in range(0, len(rows), SEARCH_GROUP_SIZE):
        starts, group_rows, group_columns = entries[first : first + SEARCH_GROUP_SIZE], rows[first:], columns[first:]
        max_count = 0
        for index in range(len(starts)):
            row, counts[index] = group_rows[index], 0
            if 0 <= row < len(indptr) - 1 and indptr[row] < indptr[row + 1]:
                starts[index], counts[index] = indptr[row], indptr[row + 1] - indptr[row]
            max_count = max(max_count, counts[index])
        while max_count > 1:
            for index in range(len(starts)):
                half = counts[index] >> 1
                starts[index] += half & (indices[np.uint64(starts[index] + half)] - group_columns[index] - 1) >> 63
                counts[index] -= half
            max_count -= max_count >> 1
        for index in range(len(starts)):
            if not counts[index] or indices[np.uint64(starts[index])] != group_columns[index]:
                starts[index] = -1
    return entries
