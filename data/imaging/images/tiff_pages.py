"""Read regions of one TIFF page from many threads. tifffile decodes the tiles and strips."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from io import BufferedReader, FileIO
from pathlib import Path

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, TiffFrame, TiffPage

from nichelens.data.imaging.images.pixel_readers import PixelReader, Region, check_image_size

MIN_CHUNK_ROWS = 64  # shorter strips are decoded together
JPEG_COMPRESSIONS = {COMPRESSION.OJPEG, COMPRESSION.JPEG, COMPRESSION.JPEG_LOSSY, COMPRESSION.ALT_JPEG}
JPEG_2000_COMPRESSIONS = {
    COMPRESSION.JPEG2000,
    COMPRESSION.JPEG_2000_LOSSY,
    COMPRESSION.APERIO_JP2000_RGB,
    COMPRESSION.APERIO_JP2000_YCBC,
}
YCBCR_TO_RGB = np.array([[1, 0, 1.402], [1, -0.344136, -0.714136], [1, 1.772, 0]], np.float32)


def is_rgb_page(page: TiffPage) -> bool:
    """Return whether the page is a colour picture, as opposed to three or four stains that were saved as RGB(A)."""
    if page.photometric == PHOTOMETRIC.PALETTE:
        return not _has_intensity_palette(page)
    if page.photometric not in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR):
        return False
    is_8_bit, is_interleaved = page.dtype == np.uint8, page.planarconfig == PLANARCONFIG.CONTIG
    if page.samplesperpixel == 3:
        return is_8_bit or is_interleaved
    return page.samplesperpixel == 4 and is_8_bit and is_interleaved


def open_page(path: Path, page: TiffPage | TiffFrame, data_offset: int | None = None) -> list[PixelReader]:
    """Return one reader for interleaved samples, or one for each sample of a planar page.

    `data_offset` replaces the position of the pixels of an uncompressed page, for stacks that list only their first.
    """
    layout = page.keyframe
    assert layout is not None
    n_planes, depth, height, width, n_samples = layout.shaped
    check_image_size(str(path), (height, width), n_planes * n_samples)
    if depth > 1 or layout.dtype is None or layout.dtype.kind not in "buif":
        raise ValueError(f"its pixels have {layout.bitspersample} bits in sample format {layout.sampleformat}")
    if layout.photometric in (PHOTOMETRIC.SEPARATED, PHOTOMETRIC.CIELAB):
        raise ValueError(f"its colour space is {PHOTOMETRIC(layout.photometric).name}")
    create_reader = partial(PixelReader, path=path, shape=(height, width), dtype=layout.dtype, n_samples=n_samples)
    file_bytes = page.parent.filehandle.size
    if layout.is_final and page.is_contiguous:
        dtype, plane_bytes = layout.dtype.newbyteorder(page.parent.byteorder), layout.nbytes // n_planes
        start = page.dataoffsets[0] if data_offset is None else data_offset
        _check_file_size(file_bytes, start + layout.nbytes)
        return [
            _convert_colours(create_reader(decode=partial(_read_rows, path, offset, dtype, width, n_samples)), layout)
            for offset in range(start, start + layout.nbytes, plane_bytes)
        ]

    segments = _Segments(path, page)
    _check_file_size(file_bytes, int((segments.offsets + segments.byte_counts).max()))
    if not segments.byte_counts.any():
        raise ValueError("it has a page without data")
    segment_height, segment_width = segments.shape
    segments_per_chunk = -(-MIN_CHUNK_ROWS // segment_height)
    readers = [
        create_reader(
            decode=partial(segments.decode, plane_index),
            chunk_shape=(min(segment_height * segments_per_chunk, height), min(segment_width, width)),
            chunk_bytes=np.add.reduceat(byte_counts, np.arange(0, len(byte_counts), segments_per_chunk)),
            is_jpeg=layout.compression in JPEG_COMPRESSIONS,
            is_slow=layout.compression in JPEG_2000_COMPRESSIONS,
        )
        for plane_index, byte_counts in enumerate(segments.byte_counts)
    ]
    return [_convert_colours(reader, layout) for reader in readers]


class _Segments:
    """The tiles or strips of a page, indexed by plane, row and column."""

    def __init__(self, path: Path, page: TiffPage | TiffFrame) -> None:
        layout = page.keyframe
        assert layout is not None
        n_planes, _, height, width, self._n_samples = layout.shaped
        self.shape = (layout.tilelength, layout.tilewidth) if layout.is_tiled else (layout.rowsperstrip, width)
        grid_shape = n_planes, -(-height // self.shape[0]), -(-width // self.shape[1])
        self.offsets = np.array(page.dataoffsets, np.int64).reshape(grid_shape)
        self.byte_counts = np.array(page.databytecounts, np.int64).reshape(grid_shape)
        self._path, self._dtype, self._bounds = path, layout.dtype, Region(0, 0, height, width)
        self._decode_segment = partial(layout.decode, jpegtables=page.jpegtables, jpegheader=layout.jpegheader)

    def decode(self, plane_index: int, chunk: Region) -> np.ndarray:
        with self._path.open("rb") as file:
            grid_indices = chunk.iter_grid_indices(self.shape)
            segments = [self._read_segment(file, plane_index, row, column) for row, column in grid_indices]
        return np.moveaxis(segments[0] if len(segments) == 1 else np.concatenate(segments), 2, 0)

    def _read_segment(self, file: BufferedReader, plane_index: int, row: int, column: int) -> np.ndarray:
        height, width = self._bounds.get_block(row, column, self.shape).shape
        index = plane_index, row, column
        if not self.byte_counts[index]:  # a sparse file omits empty tiles
            return np.zeros((height, width, self._n_samples), self._dtype)
        file.seek(self.offsets[index])
        data = file.read(self.byte_counts[index])
        _check_file_size(file.tell(), self.offsets[index] + self.byte_counts[index])
        pixels = self._decode_segment(data, int(np.ravel_multi_index(index, self.offsets.shape)))[0]
        assert pixels is not None
        return pixels[0, :height, :width].reshape(height, width, self._n_samples)


def _read_rows(path: Path, offset: int, dtype: np.dtype, width: int, n_samples: int, region: Region) -> np.ndarray:
    # A memory map would be simpler, but ends the process with SIGBUS if a network disk fails.
    pixels, pixel_bytes = np.empty((*region.shape, n_samples), dtype), n_samples * dtype.itemsize
    rows = pixels.view(np.uint8).reshape(len(pixels), -1)
    with FileIO(path) as file:
        for row_index, row in enumerate(rows, region.top):
            start = file.seek(offset + (row_index * width + region.left) * pixel_bytes)
            _check_file_size(start + file.readinto(row.data), start + len(row))
    return np.moveaxis(pixels, 2, 0)


def _check_file_size(file_bytes: int, required_bytes: int) -> None:
    if file_bytes < required_bytes:
        raise ValueError(f"it ends before byte {required_bytes:,}")


def _has_intensity_palette(page: TiffPage) -> bool:
    """Return whether the palette only tints the intensities of one stain."""
    palette = page.colormap
    return palette is None or page.parent.is_imagej or bool((np.diff(palette.astype(int)) >= 0).all())


def _convert_colours(reader: PixelReader, page: TiffPage) -> PixelReader:
    """Return a reader that yields RGB for a palette or YCbCr, and in which zero is black."""

    def apply_conversion(convert: Callable[[np.ndarray], np.ndarray]) -> PixelReader:
        return replace(reader, decode=lambda region: convert(reader.decode(region)))

    if page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None and is_rgb_page(page):
        palette = (page.colormap >> (8 if page.colormap.max() > 255 else 0)).astype(np.uint8)
        converted = apply_conversion(lambda pixels: palette.take(pixels[0], axis=1))
        return replace(converted, dtype=palette.dtype, n_samples=3)
    if page.photometric == PHOTOMETRIC.YCBCR and not (reader.is_jpeg or reader.is_slow):  # those codecs return RGB
        if reader.n_samples != 3 or reader.dtype != np.uint8:
            raise ValueError("its YCbCr samples are not interleaved bytes")
        return apply_conversion(_convert_ycbcr)
    if is_rgb_page(page) and page.extrasamples == (EXTRASAMPLE.UNSPECIFIED,):  # padding, not opacity
        return replace(apply_conversion(lambda pixels: pixels[:3]), n_samples=3)
    if (
        page.photometric == PHOTOMETRIC.MINISWHITE
        and "PhotometricInterpretation" in page.tags
        and reader.dtype.kind in "bu"
    ):
        white = reader.dtype.type(2**page.bitspersample - 1)
        return apply_conversion(lambda pixels: pixels ^ white)
    return reader


def _convert_ycbcr(pixels: np.ndarray) -> np.ndarray:
    centred = pixels - np.array([0, 128, 128], np.float32)[:, None, None]
    return np.tensordot(YCBCR_TO_RGB, centred, 1).round().clip(0, 255).astype(np.uint8)
