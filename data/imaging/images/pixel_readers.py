"""Random access to the pixels of an image file, in any format."""

import errno
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import numpy as np

from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.memory_cache import MemoryCache
from nichelens.data.store.filesystem import NOT_FOUND_ERRNOS

MAX_SIDE_PX = 1_000_000
MAX_CHANNELS = 256

type ChunkCache = MemoryCache[np.ndarray]


class Region(NamedTuple):
    """A rectangle of pixels. `bottom` and `right` are exclusive."""

    top: int
    left: int
    bottom: int
    right: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.bottom - self.top, self.right - self.left

    def intersect(self, other: Region) -> Region:
        top, left = max(self.top, other.top), max(self.left, other.left)
        return Region(top, left, min(self.bottom, other.bottom), min(self.right, other.right))

    def relative_to(self, other: Region) -> Region:
        return Region(self.top - other.top, self.left - other.left, self.bottom - other.top, self.right - other.left)

    def crop(self, pixels: np.ndarray) -> np.ndarray:
        """Return a view of this region of the last two axes of `pixels`."""
        return pixels[..., self.top : self.bottom, self.left : self.right]

    def iter_grid_indices(self, block_shape: tuple[int, int]) -> Iterator[tuple[int, int]]:
        """Yield the row and column of each block of a regular grid that this region intersects."""
        height, width = block_shape
        rows = range(self.top // height, -(-self.bottom // height))
        return product(rows, range(self.left // width, -(-self.right // width)))

    def get_block(self, row: int, column: int, block_shape: tuple[int, int]) -> Region:
        """Return the part of this region that is in one block of a regular grid."""
        height, width = block_shape
        return self.intersect(Region(row * height, column * width, (row + 1) * height, (column + 1) * width))


@dataclass(frozen=True, eq=False, kw_only=True)
class PixelReader:
    """A two-dimensional image whose samples (channels) are stored together. It keeps no file open.

    Attributes
    ----------
    path
        The file or directory, or None for an array.
    decode
        Returns the samples x rows x columns array of a region: of one chunk if there are chunks, and else of any.
    chunk_shape
        The rows and columns that can only be decoded together. None for uncompressed rows.
    chunk_bytes
        The compressed size of each chunk, by row and column, if it is known.
    is_jpeg, is_slow
        Whether the compression is lossy JPEG, and whether it is as slow to decode as JPEG 2000.
    """

    path: Path | None
    shape: tuple[int, int]
    dtype: np.dtype
    n_samples: int
    decode: Callable[[Region], np.ndarray]
    chunk_shape: tuple[int, int] | None = None
    chunk_bytes: np.ndarray | None = None
    is_jpeg: bool = False
    is_slow: bool = False

    @property
    def bounds(self) -> Region:
        return Region(0, 0, *self.shape)

    def iter_pixels(self, region: Region, cache: ChunkCache) -> Iterator[tuple[Region, np.ndarray]]:
        """Yield regions that partition `region`, each with its samples x rows x columns array."""
        with translate_image_errors(self.path):
            if self.chunk_shape is None:
                yield region, self.decode(region)
                return
            for row, column in region.iter_grid_indices(self.chunk_shape):
                chunk = self.bounds.get_block(row, column, self.chunk_shape)
                overlap = chunk.intersect(region)
                if overlap == chunk and self.n_samples == 1:  # no other read needs this chunk
                    yield chunk, self.decode(chunk)
                else:
                    yield overlap, overlap.relative_to(chunk).crop(self._read_chunk(chunk, cache))

    def _read_chunk(self, chunk: Region, cache: ChunkCache) -> np.ndarray:
        return cache.get_or_create((self, chunk), lambda: self.decode(chunk))


@dataclass(frozen=True, eq=False, kw_only=True)
class ImageFile:
    """The header of one file or array, and the readers of its channels, which all have one shape.

    Attributes
    ----------
    channel_names, channel_colours
        What the file states about the first samples of `readers`; "" where it states nothing.
    is_rgb
        Whether the first three samples are red, green and blue. A fourth one is then the opacity.
    paths
        The files that are read, or the directory of a Zarr image and that of its array.
    """

    readers: tuple[PixelReader, ...]
    channel_names: Sequence[str] = ()
    channel_colours: Sequence[str] = ()
    is_rgb: bool = False
    pixel_size_um: float | None = None
    paths: tuple[Path, ...] = ()


def create_chunk_cache(capacity_bytes: int) -> ChunkCache:
    return MemoryCache(capacity_bytes, lambda pixels: pixels.nbytes)


def check_image_size(name: str, shape: Sequence[int], n_channels: int) -> None:
    """Raise NichelensError if an image with `shape` (rows and columns) is empty or exceeds the limits."""
    height, width = shape
    if min(height, width, n_channels) < 1:
        raise NichelensError(f"The image {name} has no pixels.")
    if max(height, width) > MAX_SIDE_PX:
        raise NichelensError(
            f"The image {name} is {width:,} x {height:,} pixels; the limit is {MAX_SIDE_PX:,} on each side. "
            "Crop it or reduce its resolution."
        )
    if n_channels > MAX_CHANNELS:
        raise NichelensError(
            f"The image {name} has {n_channels:,} channels; the limit is {MAX_CHANNELS}. "
            "Save the channels of interest as an OME-TIFF file."
        )


def join_contained_path(directory: Path, name: str, image_path: Path) -> Path:
    """Return `directory / name` for a `name` in the metadata of `image_path`, unless it leaves `directory`."""
    relative_path = PureWindowsPath(name)  # splits at both kinds of separator
    if relative_path.anchor or ".." in relative_path.parts:
        raise NichelensError(
            f"The image {image_path} refers to {name!r}, which is outside its directory and is therefore not read. "
            "Export the image again, with all its files in one directory."
        )
    return directory.joinpath(*relative_path.parts)


def convert_to_micrometres(length: float, unit: str) -> float | None:
    """Return None for an unknown unit, and for a length that is not positive and finite."""
    units_by_factor = {
        1e-3: ("nm", "nanometer"),
        1.0: ("µm", "μm", "um", "micron", "micrometer"),
        1e3: ("mm", "millimeter"),
        1e4: ("cm", "centimeter"),
        1e6: ("m", "meter"),
    }
    factor = next((factor for factor, units in units_by_factor.items() if unit in units), 0)
    return length * factor if 0 < length * factor < np.inf else None


@contextmanager
def translate_image_errors(path: Path | None) -> Iterator[None]:
    """Raise a NichelensError that names `path` for any failure to parse it. Other I/O errors are not translated."""
    try:
        yield
    except NichelensError, MemoryError:
        raise
    except Exception as error:  # parsers and codecs raise many unrelated types for corrupt input
        if isinstance(error, OSError) and error.errno in NOT_FOUND_ERRNOS:
            raise NichelensError(f"The image file {path} does not exist.") from error
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):  # EINVAL is from a corrupt offset
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise NichelensError(
            f"The image file {path} is truncated, corrupt or in an unsupported format ({error}). "
            "Copy it again, or export it as an OME-TIFF file."
        ) from error
