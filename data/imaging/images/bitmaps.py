"""Open JPEG and PNG files, which can only be decoded as a whole, and arrays."""

import io
import struct
from collections.abc import Container
from functools import partial
from pathlib import Path
from typing import BinaryIO

import imagecodecs
import numpy as np

from nichelens.data.imaging.images.pixel_readers import ImageFile, PixelReader, Region, check_image_size
from nichelens.data.runtime.errors import NichelensError

# The headers are parsed here because Pillow refuses the size of a slide scan, unless its limit is lifted process-wide.
JPEG_FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
JPEG_SCAN_MARKER, JPEG_END_OF_IMAGE = 0xDA, b"\xff\xd9"
MAX_JPEG_HEADER_STEPS = 100_000  # segments and bytes of padding
PNG_SIGNATURE_BYTES, PNG_COLOUR_FLAG, PNG_ALPHA_FLAG = 8, 2, 4


def open_jpeg(path: Path) -> ImageFile:
    with path.open("rb") as file:
        _seek_jpeg_segment(file, JPEG_FRAME_MARKERS)
        bit_depth, height, width, n_samples = struct.unpack(">BHHB", file.read(6))
    if bit_depth != 8 or n_samples not in (1, 3):
        raise ValueError("it is neither 8-bit grey nor 8-bit RGB")
    return _describe_bitmap(path, (height, width), np.dtype(np.uint8), n_samples, is_jpeg=True)


def open_png(path: Path) -> ImageFile:
    with path.open("rb") as file:
        file.seek(PNG_SIGNATURE_BYTES)
        width, height, bit_depth, colour_type = struct.unpack(">8xIIBB7x", file.read(25))
        while (chunk := struct.unpack(">I4s", file.read(8)))[1] not in (b"tRNS", b"IDAT"):
            file.seek(chunk[0] + 4, io.SEEK_CUR)
    has_alpha = bit_depth <= 8 and (colour_type & PNG_ALPHA_FLAG or chunk[1] == b"tRNS")
    n_samples = (4 if has_alpha else 3) if colour_type & PNG_COLOUR_FLAG else 1
    dtype = np.dtype(np.uint16 if bit_depth > 8 else np.uint8)
    return _describe_bitmap(path, (height, width), dtype, n_samples, is_jpeg=False)


def open_array(pixels: np.ndarray, name: str, *, has_channel_names: bool) -> ImageFile:
    """Open a rows x columns (x channels) array. Three or four channels without names are RGB or RGBA."""
    if pixels.ndim not in (2, 3) or pixels.dtype.kind not in "buif":
        raise NichelensError(
            f"The image {name} is an array of {pixels.dtype} with shape {pixels.shape}. "
            "It must be numeric, with the axes height, width and optionally channel."
        )
    samples = np.moveaxis(np.atleast_3d(pixels), 2, 0)
    check_image_size(name, samples.shape[1:], len(samples))
    is_rgb = len(samples) in (3, 4) and not has_channel_names
    if is_rgb and samples.dtype != np.uint8:
        samples = _convert_rgb_to_bytes(samples)
    reader = PixelReader(
        path=None,
        shape=(pixels.shape[0], pixels.shape[1]),
        dtype=samples.dtype,
        n_samples=len(samples),
        decode=lambda region: region.crop(samples),
    )
    return ImageFile(readers=(reader,), is_rgb=is_rgb)


def _convert_rgb_to_bytes(samples: np.ndarray) -> np.ndarray:
    """Convert RGB(A) values from 0 to 1, or from 0 to 255, to uint8. Of larger values, only drop the opacity."""
    maximum = np.fmax.reduce(samples[:3], axis=None)
    if maximum > 255:
        return samples[:3]
    converted = np.empty(samples.shape, np.uint8)
    for sample, output in zip(samples, converted, strict=True):
        is_fraction = maximum < 2 and np.fmax.reduce(sample, axis=None) < 2  # resampling may overshoot 1
        output[:] = np.nan_to_num(sample * np.float32(255 if is_fraction else 1)).clip(0, 255).round()
    return converted


def _describe_bitmap(
    path: Path, shape: tuple[int, int], dtype: np.dtype, n_samples: int, *, is_jpeg: bool
) -> ImageFile:
    check_image_size(str(path), shape, n_samples)
    reader = PixelReader(
        path=path,
        shape=shape,
        dtype=dtype,
        n_samples=n_samples,
        decode=partial(_decode_bitmap, path, n_samples, is_jpeg),
        chunk_shape=shape,
        chunk_bytes=np.array([[path.stat().st_size]]),
        is_jpeg=is_jpeg,
    )
    return ImageFile(readers=(reader,), is_rgb=n_samples > 1, paths=(path,))


def _decode_bitmap(path: Path, n_samples: int, is_jpeg: bool, region: Region) -> np.ndarray:
    data = path.read_bytes()
    pixels = _decode_jpeg(data) if is_jpeg else imagecodecs.png_decode(data)
    return np.moveaxis(pixels.reshape(*region.shape, -1), 2, 0)[:n_samples]


def _decode_jpeg(data: bytes) -> np.ndarray:
    # libjpeg fills the missing part of a truncated file with grey.
    if data.rfind(JPEG_END_OF_IMAGE) < _seek_jpeg_segment(io.BytesIO(data), {JPEG_SCAN_MARKER}):
        raise ValueError("it has no end-of-image marker")
    return imagecodecs.jpeg8_decode(data)


def _seek_jpeg_segment(file: BinaryIO, markers: Container[int]) -> int:
    """Seek the content of the first segment with one of `markers`, and return its position.

    Other segments are skipped as a whole, because a thumbnail in them has markers of its own.
    """
    file.seek(2)
    for _ in range(MAX_JPEG_HEADER_STEPS):
        prefix, marker, n_bytes = struct.unpack(">BBH", file.read(4))
        if prefix != 0xFF or marker in (0, 0xFF):  # padding
            file.seek(-3, io.SEEK_CUR)
        elif marker in markers:
            return file.tell()
        else:
            file.seek(n_bytes - 2, io.SEEK_CUR)
    raise ValueError("its header has no end")
