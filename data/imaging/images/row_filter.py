"""The compiled inverse of the row filter of `tiles.encode_tile`."""

import numba
import numpy as np


@numba.njit(cache=True, nogil=True)
def restore_rows(byte_planes: np.ndarray, rows: np.ndarray) -> None:
    """Fill the unsigned `rows` from the bytes x rows x columns array of their encoded differences."""
    item_bytes, height, width = byte_planes.shape
    to_item = rows.dtype.type  # narrow integers let the compiler process more columns at once
    for y in range(height):
        row, low_bytes = rows[y], byte_planes[0, y]
        for x in range(width):
            row[x] = low_bytes[x]
        for index in range(1, item_bytes):
            high_bytes, factor = byte_planes[index, y], to_item(1 << 8 * index)
            for x in range(width):
                row[x] += high_bytes[x] * factor
        for x in range(width):
            code = np.int64(row[x])
            row[x] = (code >> 1) ^ -(code & 1)
        if y:
            previous_row = rows[y - 1]
            for x in range(width):
                row[x] += previous_row[x]
