"""Write and read the store of one image: `image.json`, and the tiles of its pyramid in `tiles.bin`."""

from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
from msgspec import Struct, field
from msgspec.structs import replace

from nichelens.data.imaging.images.channels import ImageChannel, describe_channels
from nichelens.data.imaging.images.estimate import estimate_pyramid_bytes
from nichelens.data.imaging.images.links import FileState, ImageLink
from nichelens.data.imaging.images.pixel_readers import Region, create_chunk_cache
from nichelens.data.imaging.images.pyramid import check_chunk_memory, count_linked_levels, write_pyramid
from nichelens.data.imaging.images.source_image import COVERAGE_BAND, SourceImage
from nichelens.data.imaging.images.tile_file import ByteRange, TileAddress, TileFile, TileIndex
from nichelens.data.imaging.images.tiles import TILE_SHAPE, compute_checksum, downsample_pixels, scale_to_level
from nichelens.data.imaging.sources import ImageSource
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.memory_cache import MemoryCache
from nichelens.data.runtime.progress import Progress
from nichelens.data.store.atomic_io import get_directory_signature, translate_read_errors
from nichelens.data.store.json_records import read_record, write_record

METADATA_FILE, TILE_FILE = "image.json", "tiles.bin"
CACHE_ENTRY_BYTES = 1000  # the overhead of an entry, which dominates for the tiles of the coarsest levels
N_OVERVIEW_LEVELS = 11  # the finest of these coarsest levels has at most 1,024 pixels on each side
VERIFIED_TILES = 12  # of a linked file whose modification time or size has changed

_IMAGE_CACHE = MemoryCache["StoredImage"](capacity=512)
_INDEX_CACHE = MemoryCache[TileIndex](64 * 2**20, lambda index: index.table.nbytes + CACHE_ENTRY_BYTES)
_TILE_CACHE = MemoryCache[np.ndarray](256 * 2**20, lambda pixels: pixels.nbytes + CACHE_ENTRY_BYTES)
_LINKED_CHUNK_CACHE = create_chunk_cache(256 * 2**20)


class ImageMetadata(Struct, frozen=True, kw_only=True):
    """The content of `METADATA_FILE`. `indices` locates the index of each level in `TILE_FILE`."""

    width: int = field(name="width")
    height: int = field(name="height")
    dtype: Literal["uint8", "uint16", "float32"] = field(name="dtype")
    is_rgb: bool = field(name="rgb")
    is_jpeg: bool = field(name="jpeg")
    has_coverage: bool = field(name="coverage")
    channels: tuple[ImageChannel, ...] = field(name="channels")
    indices: tuple[ByteRange | None, ...] = field(name="indices")
    link: ImageLink | None = field(name="link")


def write_image(directory: Path, source: ImageSource, *, is_linked: bool, progress: Progress) -> None:
    """Store `source` in the existing `directory`.

    With `is_linked`, the finest levels are not stored, but read from the original files when they are viewed. An
    array, or a file that is too slow to read by region, is copied nevertheless.
    """
    image = SourceImage(source.name, source.parts)
    check_chunk_memory(image)
    n_linked_levels = count_linked_levels(image) if is_linked else 0
    link = ImageLink.from_image(image, n_linked_levels) if n_linked_levels else None
    if is_linked and not link:
        progress.log_message(f"The image {source.name} is copied, because it is not a tiled file that can be linked.")
    tile_file = TileFile(directory / TILE_FILE, image.bounds, image.dtype, image.is_jpeg)
    indices, summaries = write_pyramid(image, tile_file, n_linked_levels, progress)
    metadata = ImageMetadata(
        width=image.bounds.right,
        height=image.bounds.bottom,
        dtype=image.dtype.name,  # type: ignore[arg-type]
        is_rgb=image.is_rgb,
        is_jpeg=image.is_jpeg,
        has_coverage=image.has_coverage,
        channels=(),
        indices=tuple(indices),
        link=link,
    )
    overview_level = max(len(indices) - N_OVERVIEW_LEVELS, n_linked_levels)
    read_overview = partial(StoredImage(directory, metadata).read_region, overview_level)
    channels = describe_channels(
        image.channel_names,
        image.channel_colours,
        summaries,
        read_overview,
        is_rgb=image.is_rgb,
        is_integer=image.dtype.kind == "u",
    )
    write_record(directory / METADATA_FILE, replace(metadata, channels=channels))


def estimate_image_bytes(source: ImageSource, *, is_linked: bool) -> int:
    """Estimate the disk space that `write_image` needs, from a sample of the pixels."""
    image = SourceImage(source.name, source.parts)
    check_chunk_memory(image)
    return estimate_pyramid_bytes(image, count_linked_levels(image) if is_linked else 0)


def open_image(directory: Path) -> StoredImage:
    """Return the cached image in `directory`. Raise NichelensError if its files are missing or truncated."""
    key = directory, get_directory_signature(directory)
    return _IMAGE_CACHE.get_or_create(
        key, lambda: StoredImage(directory, read_record(directory / METADATA_FILE, ImageMetadata))
    )


def find_image_problem(directory: Path) -> str | None:
    """Return a message if the store is damaged, or if a linked file is missing or has changed. This is quick."""
    try:
        open_image(directory).verify_link()
    except NichelensError as error:
        return str(error)
    return None


class StoredImage:
    """A pyramid whose tiles can be read from any thread. It keeps no file open.

    A band is the index of a channel, 0 for the colours of an RGB image, or `COVERAGE_BAND` if `has_coverage`.
    """

    def __init__(self, directory: Path, metadata: ImageMetadata) -> None:
        self.width, self.height, self.dtype = metadata.width, metadata.height, np.dtype(metadata.dtype)
        self.is_rgb, self.has_coverage, self.channels = metadata.is_rgb, metadata.has_coverage, metadata.channels
        self.n_levels = len(metadata.indices)
        self.linked_paths = tuple(Path(file.path) for file in metadata.link.files) if metadata.link else ()
        self._indices, self._link = metadata.indices, metadata.link
        self._tile_file = TileFile(directory / TILE_FILE, self.get_bounds(0), self.dtype, metadata.is_jpeg)
        self._source: SourceImage | None = None
        self._verified_states: tuple[FileState, ...] = metadata.link.files if metadata.link else ()
        with translate_read_errors(self._tile_file.path):
            expected_bytes = max(index.offset + index.n_bytes for index in metadata.indices if index)
            if self._tile_file.path.stat().st_size != expected_bytes:
                raise ValueError(f"its size is not {expected_bytes:,} bytes")

    def get_bounds(self, level: int) -> Region:
        return scale_to_level(Region(0, 0, self.height, self.width), level)

    def read_region(self, level: int, band: int, region: Region | None = None) -> np.ndarray:
        """Return the samples x rows x columns array of `region`, which is in the pixels of `level`, or of all of it."""
        bounds = self.get_bounds(level)
        region, is_coverage = region or bounds, band == COVERAGE_BAND
        n_samples = 3 if self.is_rgb and not is_coverage else 1
        pixels = np.zeros((n_samples, *region.shape), np.uint8 if is_coverage else self.dtype)
        for row, column in region.iter_grid_indices(TILE_SHAPE):
            if (tile := self.read_tile(level, (band, row, column))) is not None:
                overlap, block = region.get_block(row, column, TILE_SHAPE), bounds.get_block(row, column, TILE_SHAPE)
                overlap.relative_to(region).crop(pixels)[:] = overlap.relative_to(block).crop(tile)
        return pixels

    def read_tile(self, level: int, address: TileAddress) -> np.ndarray | None:
        """Return the cached samples x rows x columns array of a tile, or None if it is all zero. Do not modify it."""
        key = self, level, address
        if (pixels := _TILE_CACHE.get(key)) is not None:
            return pixels
        if (index := self._read_index(level)) is None:
            return _TILE_CACHE.get_or_create(key, lambda: self._compute_tile(level, address))
        if (byte_range := index.find_tile(address)) is None:
            return None
        if not byte_range.n_bytes:
            return _TILE_CACHE.get_or_create(key, lambda: self._read_linked_tile(address, byte_range.crc32))
        return _TILE_CACHE.get_or_create(key, lambda: self._tile_file.read_tile(level, address, byte_range))

    def verify_link(self) -> None:
        """Raise NichelensError if a linked file is missing, or was modified and differs in a sample of its tiles."""
        if self._link is None or (states := self._link.read_file_states()) == self._verified_states:
            return
        self._source, index = None, self._read_index(0)
        assert index is not None
        addresses = index.list_addresses()
        for address in addresses[:: len(addresses) // VERIFIED_TILES + 1] + addresses[-1:]:
            byte_range = index.find_tile(address)
            assert byte_range is not None
            self._read_linked_tile(address, byte_range.crc32)
        self._verified_states = states

    def _read_index(self, level: int) -> TileIndex | None:
        if (byte_range := self._indices[level]) is None:
            return None
        return _INDEX_CACHE.get_or_create((self, level), lambda: self._tile_file.read_index(byte_range))

    def _compute_tile(self, level: int, address: TileAddress) -> np.ndarray:
        band, row, column = address
        region = self.get_bounds(level - 1).get_block(row, column, (2 * TILE_SHAPE[0], 2 * TILE_SHAPE[1]))
        return downsample_pixels(self.read_region(level - 1, band, region))

    def _read_linked_tile(self, address: TileAddress, checksum: int) -> np.ndarray:
        """Read a tile of level 0 from the original files. Its checksum proves that the pixels have not changed."""
        assert self._link is not None
        band, row, column = address
        region = self.get_bounds(0).get_block(row, column, TILE_SHAPE)
        for source in dict.fromkeys([self._source, None]):  # an open source is stale if its file was replaced
            try:
                self._source = source = source or self._link.open_source()
                if source.bounds == self.get_bounds(0) and len(source.channel_names) == len(self.channels):
                    [pixels] = source.read_bands([band], region, _LINKED_CHUNK_CACHE)
                    if compute_checksum(pixels) == checksum:
                        return pixels
            except NichelensError:  # the file is missing or corrupt, which the error below reports
                continue
            except OSError as error:  # such as an unmounted disk, or a file that only the importing user may read
                raise self._link.create_access_error(error) from error
        raise self._link.create_change_error()
