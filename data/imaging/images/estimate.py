"""Estimate the size of an image's pyramid by compressing a sample of its chunks."""

import math
from functools import partial

import numpy as np

from nichelens.data.imaging.images.pixel_readers import PixelReader, Region, create_chunk_cache
from nichelens.data.imaging.images.pyramid import MAX_READ_PIXELS, iter_tile_pixels
from nichelens.data.imaging.images.source_image import PlacedReader, SourceImage
from nichelens.data.imaging.images.tiles import TILE_SHAPE, TILE_SIDE_PX, downsample_pixels, encode_tile
from nichelens.data.runtime.parallel import parallel_map

SAMPLED_VALUES = 32_000_000
SLOW_CODEC_COST = 8  # relative to other codecs
MIN_SAMPLED_CHUNKS, MAX_SAMPLED_CHUNKS = 2, 256
INDEX_BYTES_PER_TILE = 32
METADATA_BYTES_PER_CHANNEL = 4000
TYPICAL_JPEG_RATIO = 0.2  # of stored to decoded bytes
GOLDEN_RATIO = (5**0.5 - 1) / 2


def estimate_pyramid_bytes(image: SourceImage, n_linked_levels: int) -> int:
    """Sample chunks in proportion to their compressed size, which finds the tissue in a mostly empty image."""
    total_bytes = float(METADATA_BYTES_PER_CHANNEL * len(image.channel_names))
    sampled_readers = []
    for placed in image.placed_readers:
        if math.prod(_get_chunk_shape(placed.reader)) > MAX_READ_PIXELS:
            total_bytes += _estimate_without_decoding(placed.reader, is_jpeg=image.is_jpeg)
        else:
            sampled_readers.append(placed)
    if not sampled_readers:
        return round(total_bytes)

    readers = [placed.reader for placed in sampled_readers]
    weights = [_compute_chunk_weights(reader) for reader in readers]
    cumulative_weights = np.cumsum(np.concatenate([reader_weights.ravel() for reader_weights in weights]))
    chunk_cost = max(
        math.prod(_get_chunk_shape(reader)) * reader.n_samples * (SLOW_CODEC_COST if reader.is_slow else 1)
        for reader in readers
    )
    n_draws = min(max(SAMPLED_VALUES // chunk_cost, MIN_SAMPLED_CHUNKS), MAX_SAMPLED_CHUNKS)
    # One draw from each stratum, at varying positions, because equal steps could hit one column of chunks only.
    fractions = (np.arange(n_draws) + (0.5 + np.arange(n_draws) * GOLDEN_RATIO) % 1) / n_draws
    chunk_indices, draw_counts = np.unique(
        cumulative_weights.searchsorted(fractions * cumulative_weights[-1]), return_counts=True
    )
    starts = np.cumsum([0, *(reader_weights.size for reader_weights in weights)])

    def measure_chunk(chunk_index: int) -> float:
        reader_index = starts.searchsorted(chunk_index, "right") - 1
        row, column = divmod(int(chunk_index - starts[reader_index]), weights[reader_index].shape[1])
        placed = sampled_readers[reader_index]
        chunk = placed.reader.bounds.get_block(row, column, _get_chunk_shape(placed.reader))
        return _measure_pyramid(image, placed, chunk, n_linked_levels) / weights[reader_index][row, column]

    bytes_per_weight = np.average(parallel_map(measure_chunk, chunk_indices), weights=draw_counts)
    return round(total_bytes + bytes_per_weight * cumulative_weights[-1])


def _get_chunk_shape(reader: PixelReader) -> tuple[int, int]:
    return reader.chunk_shape or TILE_SHAPE


def _compute_chunk_weights(reader: PixelReader) -> np.ndarray:
    """Return the size in bytes of each chunk: compressed if that is known, and else decoded."""
    if reader.chunk_bytes is not None:
        return reader.chunk_bytes + 1.0
    heights, widths = (
        np.diff([*range(0, size, step), size])
        for size, step in zip(reader.shape, _get_chunk_shape(reader), strict=True)
    )
    return np.outer(heights, widths) * float(reader.n_samples * reader.dtype.itemsize)


def _estimate_without_decoding(reader: PixelReader, *, is_jpeg: bool) -> float:
    decoded_bytes = math.prod(reader.shape) * reader.n_samples * reader.dtype.itemsize
    compressed_bytes = decoded_bytes / 2 if reader.chunk_bytes is None else float(reader.chunk_bytes.sum())
    if reader.is_jpeg:  # the stored quality is fixed, so the size follows that of the file only in part
        compressed_bytes = math.sqrt(compressed_bytes * decoded_bytes * (TYPICAL_JPEG_RATIO if is_jpeg else 1))
    return compressed_bytes * 4 / 3


def _measure_pyramid(image: SourceImage, placed: PlacedReader, chunk: Region, first_level: int) -> float:
    """Return the stored size of a chunk. Two levels are compressed, and each further one adds a quarter."""
    [(_, pixels)] = placed.reader.iter_pixels(chunk, create_chunk_cache(0))
    with np.errstate(over="ignore"):
        pixels = pixels[: len(placed.channel_indices)].astype(image.dtype)
    measure_level = partial(_measure_level, is_jpeg=image.is_jpeg and len(pixels) == 3)
    checksum_bytes = INDEX_BYTES_PER_TILE * pixels.size / TILE_SIDE_PX**2 if first_level else 0
    pixels = downsample_pixels(pixels, first_level)
    return checksum_bytes + measure_level(pixels) + measure_level(downsample_pixels(pixels)) * 4 / 3


def _measure_level(pixels: np.ndarray, *, is_jpeg: bool) -> int:
    tiles = iter_tile_pixels(pixels, Region(0, 0, *pixels.shape[1:]))
    return sum(len(encode_tile(tile, is_jpeg=is_jpeg)) for _, _, tile in tiles)
