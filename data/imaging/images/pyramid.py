"""Write the pyramid of an image, block by block, in threads and in bounded memory."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from nichelens.data.imaging.images.contrast import ChannelSample, ChannelSummary, choose_sample_stride
from nichelens.data.imaging.images.pixel_readers import PixelReader, Region, create_chunk_cache
from nichelens.data.imaging.images.source_image import PlacedReader, SourceImage
from nichelens.data.imaging.images.tile_file import ByteRange, EncodedTile, TileAddress, TileFile, TileIndex
from nichelens.data.imaging.images.tiles import (
    TILE_SHAPE,
    TILE_SIDE_PX,
    compute_checksum,
    count_levels,
    downsample_pixels,
    encode_tile,
    scale_to_level,
)
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.memory import format_bytes, get_memory_limit_bytes
from nichelens.data.runtime.parallel import prefetch_map
from nichelens.data.runtime.progress import Progress

BLOCK_SIDE_PX = 2048
CHUNK_CACHE_BYTES = 384 * 2**20
MAX_CONCURRENT_BLOCK_BYTES = 256 * 2**20
FIRST_LEVEL_FRACTION = 0.85  # of the time
# If one tile needs more decoded pixels than these limits, the file is too slow for level 1, or to be linked at all.
MAX_FAST_READ_PIXELS = 1024**2
MAX_READ_PIXELS = 24_000_000


def count_linked_levels(image: SourceImage) -> int:
    """Return the number of finest levels that can be computed from the original files while a user waits.

    The coarse levels in those files are never used, because no format states how they are registered.
    """
    readers = [placed.reader for placed in image.placed_readers]
    read_pixels = max(map(_count_pixels_per_tile_read, readers))
    if read_pixels > MAX_READ_PIXELS or any(reader.path is None for reader in readers):
        return 0
    is_slow = read_pixels > MAX_FAST_READ_PIXELS or any(reader.is_slow for reader in readers)
    return min(1 if is_slow else 2, count_levels(*image.bounds.shape) - 1)


def _count_pixels_per_tile_read(reader: PixelReader) -> int:
    return math.prod(max(side, TILE_SIDE_PX) for side in reader.chunk_shape or TILE_SHAPE)


def check_chunk_memory(image: SourceImage) -> None:
    """Raise NichelensError if a chunk, such as a whole JPEG file, needs more than half of the memory."""
    limit_bytes = get_memory_limit_bytes() / 2
    for reader in (placed.reader for placed in image.placed_readers):
        if (n_bytes := math.prod(reader.chunk_shape or (1,)) * reader.n_samples * reader.dtype.itemsize) > limit_bytes:
            raise NichelensError(
                f"The image {reader.path} is not tiled, and decoding it needs {format_bytes(n_bytes)} of memory; the "
                f"limit is {format_bytes(limit_bytes)}. Export it as a tiled OME-TIFF file, for example from QuPath."
            )


def write_pyramid(
    image: SourceImage, tile_file: TileFile, n_linked_levels: int, progress: Progress
) -> tuple[list[ByteRange | None], list[ChannelSummary]]:
    """Write all levels but the first `n_linked_levels`. Of a linked level 0, only the tiles' checksums are written.

    Returns
    -------
    The position of each level's index, or None for a linked level 1; and the statistics of each channel.
    """
    writer = _FirstLevelWriter(image, tile_file, n_linked_levels)
    first_index = tile_file.append_level(
        writer.iter_tiles(progress.start_stage(progress.stage, 0, FIRST_LEVEL_FRACTION))
    )
    indices: list[ByteRange | None] = [None] * n_linked_levels + [first_index]
    if n_linked_levels:
        indices[0] = tile_file.append_level(writer.linked_tiles)
    index = tile_file.read_index(first_index)
    n_levels = count_levels(*image.bounds.shape)
    add_count = progress.start_stage(progress.stage, FIRST_LEVEL_FRACTION, 1).create_counter(1)
    for level in range(n_linked_levels + 1, n_levels):
        share = 3 / 4 ** (level - n_linked_levels)
        indices.append(
            byte_range := tile_file.append_level(_iter_coarser_tiles(tile_file, level, index, add_count, share))
        )
        index = tile_file.read_index(byte_range)
    progress.report_fraction(1)
    return indices, [writer.summaries[channel_index] for channel_index in range(len(image.channel_names))]


def iter_tile_pixels(pixels: np.ndarray, region: Region) -> Iterator[tuple[int, int, np.ndarray]]:
    """Yield the row, column and pixels of each tile of `region` that is not all zero."""
    for row, column in region.iter_grid_indices(TILE_SHAPE):
        tile = np.ascontiguousarray(region.get_block(row, column, TILE_SHAPE).relative_to(region).crop(pixels))
        if tile.view(np.uint8).max():
            yield row, column, tile


def _encode_tiles(tile_file: TileFile, band: int, pixels: np.ndarray, region: Region) -> Iterator[EncodedTile]:
    for row, column, tile in iter_tile_pixels(pixels, region):
        data = encode_tile(tile, is_jpeg=tile_file.is_jpeg_band(band))
        yield (band, row, column), data, compute_checksum(data)


class _FirstLevelWriter:
    """Reads each pixel of the source once, for the first stored level and for the statistics of the channels."""

    def __init__(self, image: SourceImage, tile_file: TileFile, level: int) -> None:
        self._image, self._tile_file, self._level = image, tile_file, level
        self._cache = create_chunk_cache(CHUNK_CACHE_BYTES)
        self.summaries: dict[int, ChannelSummary] = {}
        self.linked_tiles: list[EncodedTile] = []

    def iter_tiles(self, progress: Progress) -> Iterator[EncodedTile]:
        groups = [(bands, readers, self._list_blocks(readers)) for bands, readers in self._image.list_band_groups()]
        add_count = progress.create_counter(sum(len(bands) * len(blocks) for bands, _, blocks in groups))
        for bands, readers, blocks in groups:
            channel_indices = [index for band in bands for index in self._image.get_band_channels(band)]
            self._cache = create_chunk_cache(CHUNK_CACHE_BYTES)  # releases the chunks of the previous group
            samples = {index: ChannelSample() for index in channel_indices}
            stride = choose_sample_stride(sum(math.prod(placed.reader.shape) for placed in readers), len(samples))
            block_bytes = math.prod(blocks[0].shape) * max(len(samples), 1) * self._image.dtype.itemsize
            slots = threading.Semaphore(max(MAX_CONCURRENT_BLOCK_BYTES // block_bytes, 1))
            for tiles in prefetch_map(partial(self._convert_block, bands, samples, stride, slots), zip(blocks)):
                yield from tiles
                add_count(len(bands))
            self.summaries |= {index: sample.summarize() for index, sample in samples.items()}

    def _list_blocks(self, readers: Sequence[PlacedReader]) -> list[Region]:
        """Return the blocks that `readers` intersect. Their shape is such that few chunks are decoded twice."""
        reader, unit = readers[0].reader, TILE_SIDE_PX << self._level
        chunk_shape = reader.chunk_shape or (1, reader.shape[1])
        if chunk_shape[0] <= unit and chunk_shape[1] == reader.shape[1] > BLOCK_SIDE_PX:  # strips
            sides = chunk_shape
        elif math.prod(chunk_shape) > MAX_READ_PIXELS:  # stays in the cache while its blocks are processed
            sides = BLOCK_SIDE_PX, BLOCK_SIDE_PX
        else:
            sides = max(chunk_shape[0], BLOCK_SIDE_PX), max(chunk_shape[1], BLOCK_SIDE_PX)
        shape = -(-sides[0] // unit) * unit, -(-sides[1] // unit) * unit
        regions = {placed.region for placed in readers}
        grid_indices = {grid_index for region in regions for grid_index in region.iter_grid_indices(shape)}
        return [self._image.bounds.get_block(row, column, shape) for row, column in sorted(grid_indices)]

    def _convert_block(
        self,
        bands: list[int],
        samples: dict[int, ChannelSample],
        stride: int,
        slots: threading.Semaphore,
        block: Region,
    ) -> list[EncodedTile]:
        tiles: list[EncodedTile] = []
        with slots:
            for band, pixels in zip(bands, self._image.read_bands(bands, block, self._cache), strict=True):
                for channel_index, channel in zip(self._image.get_band_channels(band), pixels, strict=False):
                    samples[channel_index].add_block(channel, stride)
                if self._level:
                    self.linked_tiles.extend(
                        [
                            ((band, row, column), b"", compute_checksum(tile))
                            for row, column, tile in iter_tile_pixels(pixels, block)
                        ]
                    )
                coarse_pixels = downsample_pixels(pixels, self._level)
                tiles += _encode_tiles(self._tile_file, band, coarse_pixels, scale_to_level(block, self._level))
        return tiles


def _iter_coarser_tiles(
    tile_file: TileFile, level: int, finer_index: TileIndex, add_count: Callable[[float], None], share: float
) -> Iterator[EncodedTile]:
    """Yield the tiles of `level`, computed from the stored level below it, and report `share` of the progress."""
    tiles_per_side = BLOCK_SIDE_PX // TILE_SIDE_PX
    addresses_by_block = defaultdict(list)
    for band, row, column in finer_index.list_addresses():
        addresses_by_block[band, row // tiles_per_side, column // tiles_per_side].append((band, row, column))
    for tiles in prefetch_map(partial(_reduce_block, tile_file, level, finer_index), addresses_by_block.items()):
        yield from tiles
        add_count(share / len(addresses_by_block))


def _reduce_block(
    tile_file: TileFile, level: int, finer_index: TileIndex, block_address: TileAddress, addresses: list[TileAddress]
) -> list[EncodedTile]:
    band, block_row, block_column = block_address
    bounds = scale_to_level(tile_file.bounds, level - 1)
    block = scale_to_level(bounds.get_block(block_row, block_column, (BLOCK_SIDE_PX, BLOCK_SIDE_PX)), 1)
    pixels = None
    for address in addresses:
        byte_range = finer_index.find_tile(address)
        assert byte_range is not None
        tile = downsample_pixels(tile_file.read_tile(level - 1, address, byte_range))
        if pixels is None:
            pixels = np.zeros((len(tile), *block.shape), tile.dtype)
        scale_to_level(bounds.get_block(*address[1:], TILE_SHAPE), 1).relative_to(block).crop(pixels)[:] = tile
    assert pixels is not None
    return list(_encode_tiles(tile_file, band, pixels, block))
