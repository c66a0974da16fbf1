"""The geometry of a pyramid, and the compression of its tiles.

A pixel of level k is the mean of a square of 2 ** k full-resolution pixels, and all levels share their top left
corner. The last row and column of a level may therefore extend beyond the image.
"""

import imagecodecs
import numpy as np

from nichelens.data.imaging.images.pixel_readers import Region

TILE_SIDE_PX = 256
TILE_SHAPE = TILE_SIDE_PX, TILE_SIDE_PX
ZSTD_LEVEL = 1
JPEG_QUALITY = 95


def count_levels(height: int, width: int) -> int:
    """Return the number of levels down to a single pixel."""
    return (max(height, width) - 1).bit_length() + 1


def scale_to_level(region: Region, level: int) -> Region:
    """Return the pixels of a pyramid that lie `level` levels above `region` and cover it."""
    return Region(region.top >> level, region.left >> level, -(-region.bottom >> level), -(-region.right >> level))


def downsample_pixels(pixels: np.ndarray, level_count: int = 1) -> np.ndarray:
    """Halve the rows and columns of a samples x rows x columns array `level_count` times. Means omit NaN."""
    for _ in range(level_count):
        _, height, width = pixels.shape
        if height % 2 or width % 2:
            pixels = np.pad(pixels, ((0, 0), (0, height % 2), (0, width % 2)), "edge")
        if pixels.dtype.kind == "f":
            is_finite = np.isfinite(pixels)
            with np.errstate(invalid="ignore"):
                means = _sum_squares(np.where(is_finite, pixels, 0), np.float64) / _sum_squares(is_finite, np.uint8)
            pixels = means.astype(np.float32)
        else:
            sums = _sum_squares(pixels, np.uint16 if pixels.dtype == np.uint8 else np.uint32)
            # Rounding all ties up would brighten each level by 1/8, which shows in dim 8-bit images.
            sums[:, ::2] += 2
            sums[:, 1::2] += 1
            pixels = (sums >> 2).astype(pixels.dtype)
    return pixels


def _sum_squares(pixels: np.ndarray, dtype: type[np.number]) -> np.ndarray:
    row_sums = np.add(pixels[:, ::2], pixels[:, 1::2], dtype=dtype)
    return row_sums[..., ::2] + row_sums[..., 1::2]


def compute_checksum(data: bytes | np.ndarray) -> int:
    """Return the CRC-32. libdeflate computes it several times faster than zlib."""
    return imagecodecs.deflate_crc32(data if isinstance(data, bytes) else data.ravel().view(np.uint8))


def encode_tile(pixels: np.ndarray, *, is_jpeg: bool) -> bytes:
    """Compress a samples x rows x columns array, without loss unless `is_jpeg`.

    Each row is replaced by its difference from the row above, with the sign in the lowest bit, and Zstandard then
    compresses the low and the high bytes separately.
    """
    if is_jpeg:
        rgb = np.stack(list(pixels), axis=2)
        return bytes(imagecodecs.jpeg8_encode(rgb, level=JPEG_QUALITY, subsampling="444"))
    item_bytes = pixels.dtype.itemsize
    rows = np.ascontiguousarray(pixels).view(f"i{item_bytes}").reshape(-1, pixels.shape[2])
    differences = rows.copy()
    differences[1:] -= rows[:-1]
    codes = ((differences << 1) ^ (differences >> (8 * item_bytes - 1))).view(f"u{item_bytes}")
    byte_planes = np.empty((item_bytes, *codes.shape), np.uint8)
    for index, plane in enumerate(byte_planes):
        np.right_shift(codes, 8 * index, out=plane, casting="unsafe")
    return bytes(imagecodecs.zstd_encode(byte_planes, ZSTD_LEVEL))


def decode_tile(data: bytes, shape: tuple[int, int], dtype: np.dtype, *, is_jpeg: bool) -> np.ndarray:
    """Invert `encode_tile` for a tile with `shape` (rows and columns)."""
    from nichelens.data.imaging.images.row_filter import restore_rows  # the command starts without numba

    if is_jpeg:
        return np.ascontiguousarray(np.moveaxis(imagecodecs.jpeg8_decode(data), 2, 0))
    byte_planes = np.frombuffer(imagecodecs.zstd_decode(data), np.uint8).reshape(dtype.itemsize, -1, shape[1])
    rows = np.empty(byte_planes.shape[1:], f"u{dtype.itemsize}")
    restore_rows(byte_planes, rows)
    return rows.view(dtype).reshape(-1, *shape)
