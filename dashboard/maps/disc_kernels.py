"""The compiled loops of the disc raster. A *sample* is a pixel of the supersampled image.

A *code* is a palette index, plus `FADED_OFFSET` for a cell outside the highlight, or `BACKGROUND_CODE`.
"""

import math

import numba
import numpy as np

FADED_OFFSET = 128
BACKGROUND_CODE = 255
# Rounding to these steps removes the floating-point differences between windows, so that adjacent tiles agree.
POSITION_STEPS_PER_SAMPLE = 256
MAX_MERGING_RADIUS = 64  # in samples; larger discs would need too wide a margin around the image
DISTANCE_STEPS = 2**22  # of the squared distance from a disc's centre to its edge


@numba.njit(cache=True, nogil=True, error_model="numpy")
def merge_cells(
    ranges: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
    ranks: np.ndarray,
    cell_indices: np.ndarray,
    palette_indices: np.ndarray,
    highlight: np.ndarray,
    n_averaged_indices: int,
    matrix: np.ndarray,
    width: int,
    height: int,
    radius: float,
    is_snapped: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the n x 2 centres in samples and the codes of the discs that may reach the image.

    Of the cells in one sample, the one with the highest rank represents all. If it is opaque, it gets the mean of
    their palette indices below `n_averaged_indices`. An empty `highlight` leaves all cells opaque. If `is_snapped`,
    each disc moves to the centre of its sample.
    """
    margin, is_merging = int(radius) + 2, radius <= MAX_MERGING_RADIUS
    stride, has_highlight = width + 2 * margin, len(highlight) > 0
    capacity = 0
    for range_index in range(len(ranges)):
        capacity += ranges[range_index, 1] - ranges[range_index, 0]
    n_samples = stride * (height + 2 * margin) if is_merging else 1
    capacity = min(capacity, n_samples) if is_merging else capacity
    disc_numbers = np.zeros(n_samples, np.int32)  # 1 + the disc in each sample
    # Two halves of each integer: the highest rank and its entry, and the count and the sum of the averaged indices.
    # They are updated without branches, which the processor could not predict.
    states, n_discs = np.zeros((capacity, 2), np.int64), 0
    for range_index in range(len(ranges)):
        for entry in range(np.uint64(ranges[range_index, 0]), np.uint64(ranges[range_index, 1])):
            centre_x, centre_y = _project_point(x[entry], y[entry], matrix)
            if not (-margin <= centre_x < width + margin and -margin <= centre_y < height + margin):
                continue
            sample = np.uint64(int(centre_y + margin) * stride + int(centre_x + margin) if is_merging else 0)
            disc_number = disc_numbers[sample] * is_merging
            n_discs += disc_number == 0
            disc_numbers[sample] = disc_number + (disc_number == 0) * n_discs
            disc = np.uint64(disc_numbers[sample] - 1)
            states[disc, 0] = max(states[disc, 0], np.int64(ranks[entry]) << 32 | np.int64(entry))
            if n_averaged_indices:
                cell = np.uint64(cell_indices[entry])
                is_averaged = (palette_indices[cell] < n_averaged_indices) & (
                    highlight[cell] if has_highlight else True
                )
                states[disc, 1] += is_averaged * (2**32 + np.int64(palette_indices[cell]))

    centres, codes = np.empty((n_discs, 2), np.float64), np.empty(n_discs, np.uint8)
    for index in range(n_discs):
        top_entry, count, total = states[index, 0] & 0xFFFFFFFF, states[index, 1] >> 32, states[index, 1] & 0xFFFFFFFF
        centre_x, centre_y = _project_point(x[top_entry], y[top_entry], matrix)
        centres[index, 0] = np.floor(centre_x) + 0.5 if is_snapped else centre_x
        centres[index, 1] = np.floor(centre_y) + 0.5 if is_snapped else centre_y
        top_cell = cell_indices[top_entry]
        if has_highlight and not highlight[top_cell]:
            codes[index] = palette_indices[top_cell] + FADED_OFFSET
        elif count:
            codes[index] = int(total / count + 0.5)
        else:
            codes[index] = palette_indices[top_cell]
    return centres, codes


@numba.njit(error_model="numpy")
def _project_point(x: float, y: float, matrix: np.ndarray) -> tuple[float, float]:
    steps_x = np.rint((x * matrix[0, 0] + matrix[0, 2]) * POSITION_STEPS_PER_SAMPLE)
    steps_y = np.rint((y * matrix[1, 1] + matrix[1, 2]) * POSITION_STEPS_PER_SAMPLE)
    return steps_x / POSITION_STEPS_PER_SAMPLE, steps_y / POSITION_STEPS_PER_SAMPLE


@numba.njit(cache=True, nogil=True, error_model="numpy")
def draw_discs(
    centres: np.ndarray, codes: np.ndarray, radius: float, is_snapped: bool, width: int, height: int
) -> np.ndarray:
    """Return a depth buffer whose lowest byte is the code of each sample: the nearest opaque disc, else a faded one."""
    depths = np.full((height, width), 0xFFFFFFFF, np.uint32)
    if is_snapped and radius < 1:  # each disc is one sample, which is the usual case for the most cells
        for disc in range(len(codes)):
            if 0 < centres[disc, 0] < width and 0 < centres[disc, 1] < height:
                depths[int(centres[disc, 1]), int(centres[disc, 0])] = codes[disc]
        return depths
    diameter = 2 * int(radius) + 1 if is_snapped else int(2 * radius) + 1
    distance_scale = DISTANCE_STEPS / (radius * radius)
    column_depths = np.empty(width, np.uint32)
    for disc in range(len(codes)):
        x, y = centres[disc, 0] - 0.5, centres[disc, 1] - 0.5
        left, top = math.ceil(x - radius), math.ceil(y - radius)
        first_column, n_columns = max(left, 0), min(left + diameter, width) - max(left, 0)
        for offset in range(n_columns):
            column_depths[offset] = min(int((first_column + offset - x) ** 2 * distance_scale), DISTANCE_STEPS + 1) << 8
        base_depth = np.int64(codes[disc]) + (2**31 if codes[disc] >= FADED_OFFSET else 0)
        for row in range(max(top, 0), min(top + diameter, height)):
            row_depth = min(int((row - y) ** 2 * distance_scale), DISTANCE_STEPS + 1) << 8
            max_column_depth = (DISTANCE_STEPS << 8) - row_depth
            for offset in range(n_columns):
                target = np.uint64(row), np.uint64(first_column + offset)
                column_depth = np.int64(column_depths[offset])
                outside_bits = (max_column_depth - column_depth) >> 63  # all ones outside the disc, without a branch
                depths[target] = min(depths[target], np.uint32(base_depth + row_depth + column_depth | outside_bits))
    return depths


def clear_disc_centres(depths: np.ndarray, radius_fraction: float) -> None:
    """Make the samples of `draw_discs` that are within `radius_fraction` of their disc's radius transparent."""
    squared_distances = depths >> 8 & 2 * DISTANCE_STEPS - 1
    depths[squared_distances < round(radius_fraction**2 * DISTANCE_STEPS)] = BACKGROUND_CODE


@numba.njit(cache=True, nogil=True, error_model="numpy")
def resolve_samples(depths: np.ndarray, colours: np.ndarray) -> np.ndarray:
    """Average each 2 x 2 samples into a pixel. Pixels and the `colours` of codes are little-endian RGBA integers."""
    pixels = np.empty((depths.shape[0] // 2, depths.shape[1] // 2), np.uint32)
    for row in range(pixels.shape[0]):
        upper, lower = depths[2 * row], depths[2 * row + 1]
        for column in range(pixels.shape[1]):
            left, right = np.uint64(2 * column), np.uint64(2 * column + 1)
            codes = np.uint8(upper[left]), np.uint8(upper[right]), np.uint8(lower[left]), np.uint8(lower[right])
            if (codes[0] == codes[1]) & (codes[0] == codes[2]) & (codes[0] == codes[3]):
                pixels[row, column] = colours[codes[0]]
                continue
            red = green = blue = alpha = np.int64(0)
            for code in codes:
                colour = np.int64(colours[code])
                weight = colour >> 24
                red += (colour & 255) * weight
                green += (colour >> 8 & 255) * weight
                blue += (colour >> 16 & 255) * weight
                alpha += weight
            scale = 1 / alpha
            rgb = int(red * scale + 0.5) | int(green * scale + 0.5) << 8 | int(blue * scale + 0.5) << 16
            pixels[row, column] = rgb | (alpha + 2) >> 2 << 24
    return pixels
