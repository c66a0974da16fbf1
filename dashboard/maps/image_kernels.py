"""Compiled loops that colour and warp images.

A pixel is a uint32 with red in its lowest byte and alpha in its highest. Colours are premultiplied by alpha.
"""

import numba
import numpy as np

FRACTION_BITS = 8  # of a sampling position
# Positions are rounded to 1/256 pixel. Round numbers must not be ties, or the result would depend on the window.
ROUNDING_OFFSET = 0.50137
EVEN_BYTES, ODD_BYTES, EVEN_HALVES = 0x00FF00FF, 0xFF00FF00, 0x00800080


@numba.njit(cache=True, nogil=True, error_model="numpy")
def colour_pixels(
    channels: np.ndarray, coverage: np.ndarray, styles: np.ndarray, output: np.ndarray, top: int, left: int
) -> None:
    """Write the sum of the coloured `channels` into `output`, starting at row `top` and column `left`.

    Parameters
    ----------
    channels
        Channels x rows x columns values, premultiplied by `coverage`. NaN is black.
    coverage
        Rows x columns opacities from 0 to 255.
    styles
        For each channel, as float32: its lower limit, the inverse of its range, and its red, green and blue.
    """
    n_channels, height, width = channels.shape
    zero, half, inverse_255 = np.float32(0), np.float32(0.5), np.float32(1 / 255)
    red, green, blue = np.empty(width, np.float32), np.empty(width, np.float32), np.empty(width, np.float32)
    opacity = np.empty(width, np.float32)
    for y in range(height):
        alpha, output_row = coverage[y], output[top + y, left : left + width]
        for x in range(width):
            red[x], green[x], blue[x], opacity[x] = half, half, half, np.float32(alpha[x]) * inverse_255
        for index in range(n_channels):
            values, low, scale = channels[index, y], styles[index, 0], styles[index, 1]
            full_red, full_green, full_blue = styles[index, 2], styles[index, 3], styles[index, 4]
            for x in range(width):
                level = (np.float32(values[x]) - low * opacity[x]) * scale
                level = level if level > zero else zero
                level = level if level < opacity[x] else opacity[x]
                red[x] += level * full_red
                green[x] += level * full_green
                blue[x] += level * full_blue
        for x in range(width):
            limit = np.int32(alpha[x])
            low_half = _to_byte(red[x], limit) | _to_byte(green[x], limit) << 8
            output_row[x] = low_half | _to_byte(blue[x], limit) << 16 | limit << 24


@numba.njit
def _to_byte(value: np.float32, limit: np.int32) -> np.int32:
    return np.minimum(np.int32(value), limit)


@numba.njit
def _mix_pixels(first: np.integer, second: np.integer, weight: np.integer) -> np.uint32:
    """Return `first` and `second` in the ratio 256 - `weight` to `weight`. One product scales two bytes at once."""
    first, second, weight = np.int64(first), np.int64(second), np.int64(weight)
    even = (first & EVEN_BYTES) * (256 - weight) + (second & EVEN_BYTES) * weight + EVEN_HALVES
    odd = (first >> 8 & EVEN_BYTES) * (256 - weight) + (second >> 8 & EVEN_BYTES) * weight + EVEN_HALVES
    return np.uint32(np.uint32(even) >> 8 & EVEN_BYTES | np.uint32(odd) & ODD_BYTES)


@numba.njit(cache=True, nogil=True, error_model="numpy")
def warp_pixels(
    source: np.ndarray, matrix: np.ndarray, extent: np.ndarray, output: np.ndarray, block: tuple[int, int, int, int]
) -> None:
    """Sample `source` bilinearly, and composite it over `block` (top, left, bottom, right) of `output`.

    `matrix` maps the column and row of an output pixel to those of `source`. Positions outside `extent` (top, left,
    bottom, right) are skipped, and those without a right and a lower neighbour too.
    """
    top, left, bottom, right = block
    width, unit = right - left, float(1 << FRACTION_BITS)
    min_v, min_u = (
        np.int32(max(extent[0], 0) * unit + ROUNDING_OFFSET),
        np.int32(max(extent[1], 0) * unit + ROUNDING_OFFSET),
    )
    max_v = np.int32(min(extent[2], source.shape[0] - 1) * unit + ROUNDING_OFFSET)
    max_u = np.int32(min(extent[3], source.shape[1] - 1) * unit + ROUNDING_OFFSET)
    stride, pixels = source.shape[1], source.ravel()
    right_pixels, lower_pixels, lower_right_pixels = pixels[1:], pixels[stride:], pixels[stride + 1 :]
    u_offsets, v_offsets = np.empty(width), np.empty(width)
    for x in range(width):
        u_offsets[x], v_offsets[x] = matrix[0, 0] * (left + x) * unit, matrix[1, 0] * (left + x) * unit
    indices, masks = np.empty(width, np.uint32), np.empty(width, np.uint32)
    u_weights, v_weights = np.empty(width, np.uint8), np.empty(width, np.uint8)
    corners = np.empty((4, width), np.uint32)
    upper_left, upper_right, lower_left, lower_right = corners[0], corners[1], corners[2], corners[3]
    # Only the second of the three loops accesses memory at random, so the compiler can vectorize the other two.
    for y in range(top, bottom):
        u_start = (matrix[0, 1] * y + matrix[0, 2]) * unit + ROUNDING_OFFSET
        v_start = (matrix[1, 1] * y + matrix[1, 2]) * unit + ROUNDING_OFFSET
        for x in range(width):
            u, v = np.int32(u_start + u_offsets[x]), np.int32(v_start + v_offsets[x])
            mask = np.uint32(-1 if (u >= min_u) & (u < max_u) & (v >= min_v) & (v < max_v) else 0)
            indices[x] = ((v >> FRACTION_BITS) * stride + (u >> FRACTION_BITS)) & mask
            masks[x], u_weights[x], v_weights[x] = mask, u, v
        for x in range(width):
            index = indices[x]
            upper_left[x], upper_right[x] = pixels[index], right_pixels[index]
            lower_left[x], lower_right[x] = lower_pixels[index], lower_right_pixels[index]
        row = output[y, left:right]
        for x in range(width):
            upper = _mix_pixels(upper_left[x], upper_right[x], u_weights[x])
            lower = _mix_pixels(lower_left[x], lower_right[x], u_weights[x])
            pixel = _mix_pixels(upper, lower, v_weights[x]) & masks[x]
            alpha = np.int64(pixel) >> 24
            row[x] = pixel + _mix_pixels(row[x], np.uint32(0), alpha + (alpha > 0))
