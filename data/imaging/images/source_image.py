"""Combine the files and arrays of an `ImageSource` into one image that can be read by region.

A *band* is what one tile stores: one channel, the three colours of an RGB image, or the *coverage*, which is 255
inside the parts of a mosaic and 0 between them, or the opacity of an RGBA image. The other bands are premultiplied by
the coverage.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nichelens.data.imaging.images.bitmaps import open_array, open_jpeg, open_png
from nichelens.data.imaging.images.ome_zarr import open_ome_zarr
from nichelens.data.imaging.images.pixel_readers import (
    ChunkCache,
    ImageFile,
    PixelReader,
    Region,
    check_image_size,
    translate_image_errors,
)
from nichelens.data.imaging.images.tiff import open_tiff
from nichelens.data.imaging.sources import ImagePart
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_count
from nichelens.data.store.filesystem import is_directory, is_regular_file, path_exists

MAX_PARTS = 20_000
MAX_VALUES = 10**12  # pixels times channels
MAX_CHANNEL_NAME_LENGTH = 80
RGB_NAMES = ("Red", "Green", "Blue")
COVERAGE_BAND = -1
OPENERS_BY_SIGNATURE = {b"II": open_tiff, b"MM": open_tiff, b"\xff\xd8": open_jpeg, b"\x89P": open_png}


@dataclass(frozen=True, eq=False)
class PlacedReader:
    """A reader at `region` of the image, whose first samples are the image's `channel_indices`."""

    reader: PixelReader
    region: Region
    channel_indices: tuple[int, ...]
    has_alpha: bool


def open_image_file(path: Path) -> ImageFile:
    """Open an image by its content, whatever its extension. No pixel is read."""
    with translate_image_errors(path):
        if is_directory(path):
            return open_ome_zarr(path)
        if path_exists(path) and not is_regular_file(path):  # opening a named pipe would block
            raise NichelensError(f"The image {path} is not a regular file.")
        with path.open("rb") as file:
            open_file = OPENERS_BY_SIGNATURE.get(file.read(2))
        if open_file is None:
            raise NichelensError(f"{path} is not a TIFF, JPEG or PNG image. Export it as an OME-TIFF file.")
        return open_file(path)


class SourceImage:
    """The parts of an image. Those at one offset are stacked, and the channels of other offsets are matched by name.

    Where parts overlap, the later one is visible. `dtype` is uint8, uint16 or, for all other types, float32.
    """

    def __init__(self, name: str, parts: Sequence[ImagePart]) -> None:
        if not 0 < len(parts) <= MAX_PARTS:
            raise NichelensError(
                f"The image {name} has {format_count(len(parts), 'file')}; the limit is {MAX_PARTS:,}."
            )
        self.name, self.parts = name, parts
        self.files = [_open_part(part, name) for part in parts]
        self.placed_readers: list[PlacedReader] = []
        self.channel_names: list[str] = []
        self.channel_colours: list[str] = []  # "" where the files state none
        self._place_readers()
        self.is_rgb = [name.casefold() for name in self.channel_names] in (["r", "g", "b"], ["red", "green", "blue"])
        self._regions = np.array([placed.region for placed in self.placed_readers])
        self.bounds = Region(0, 0, *self._regions[:, 2:].max(axis=0).tolist())
        self._check_limits()

        dtypes = {placed.reader.dtype.newbyteorder("=") for placed in self.placed_readers}
        common_dtype = np.result_type(np.uint8, *dtypes)
        self.dtype = common_dtype if common_dtype in (np.uint8, np.uint16) else np.dtype(np.float32)
        is_filled = any(placed.region == self.bounds and not placed.has_alpha for placed in self.placed_readers)
        self.has_coverage = not is_filled
        self.is_jpeg = self.is_rgb and self.dtype == np.uint8 and all(p.reader.is_jpeg for p in self.placed_readers)

    def get_band_channels(self, band: int) -> list[int]:
        return [] if band == COVERAGE_BAND else [0, 1, 2] if self.is_rgb else [band]

    def list_band_groups(self) -> list[tuple[list[int], list[PlacedReader]]]:
        """Return each set of bands that are best read together, because they share chunks, with its readers."""
        coverage = [COVERAGE_BAND] if self.has_coverage else []
        if self.is_rgb:
            return [([0, *coverage], self.placed_readers)]
        readers_by_band = defaultdict(list)
        for placed in self.placed_readers:
            for channel_index in placed.channel_indices:
                readers_by_band[channel_index].append(placed)
        bands_by_readers = defaultdict(list)
        for band, readers in readers_by_band.items():
            bands_by_readers[tuple(readers)].append(band)
        groups = [(bands, list(readers)) for readers, bands in bands_by_readers.items()]
        return [*groups, (coverage, self.placed_readers)] if coverage else groups

    def read_bands(self, bands: Sequence[int], region: Region, cache: ChunkCache) -> list[np.ndarray]:
        """Return a samples x rows x columns array for each of `bands`. Pixels outside all parts are 0."""
        outputs = {
            band: np.zeros((3 if self.is_rgb else 1, *region.shape), self.dtype)
            for band in bands
            if band != COVERAGE_BAND
        }
        channels = {
            channel_index: pixels
            for band, output in outputs.items()
            for channel_index, pixels in zip(self.get_band_channels(band), output, strict=True)
        }
        coverage = np.zeros((1, *region.shape), np.uint8) if COVERAGE_BAND in bands else None
        for placed in self._iter_intersecting_readers(region):
            _copy_pixels(placed, region, channels, coverage, cache)
        return [coverage if coverage is not None and band == COVERAGE_BAND else outputs[band] for band in bands]

    def _iter_intersecting_readers(self, region: Region) -> Iterator[PlacedReader]:
        intersects = (self._regions[:, :2] < region[2:]) & (self._regions[:, 2:] > region[:2])
        return (self.placed_readers[index] for index in np.flatnonzero(intersects.all(axis=1)))

    def _place_readers(self) -> None:
        names_by_offset: dict[tuple[int, int], list[str]] = defaultdict(list)
        for part, file in zip(self.parts, self.files, strict=True):
            left, top = map(int, part.offset_px)
            if min(left, top) < 0:
                raise NichelensError(f"A part of the image {self.name} has the negative offset {part.offset_px}.")
            stacked_names = [] if file.is_rgb and not part.channel_names else names_by_offset[left, top]
            colours = iter(() if file.is_rgb else file.channel_colours)
            indices = [
                self._find_channel(_append_unique_name(stacked_names, name), next(colours, ""))
                for name in _list_channel_names(part, file, self.name)
            ]
            for reader in file.readers:
                region = Region(top, left, top + reader.shape[0], left + reader.shape[1])
                own_indices, indices = indices[: reader.n_samples], indices[reader.n_samples :]
                has_alpha = len(own_indices) < reader.n_samples
                self.placed_readers.append(PlacedReader(reader, region, tuple(own_indices), has_alpha))

    def _find_channel(self, name: str, colour: str) -> int:
        """Return the index of the channel `name`, which is added if it is new."""
        if name not in self.channel_names:
            self.channel_names.append(name)
            self.channel_colours.append(colour)
            check_image_size(self.name, (1, 1), len(self.channel_names))
        return self.channel_names.index(name)

    def _check_limits(self) -> None:
        check_image_size(self.name, self.bounds.shape, len(self.channel_names))
        readers = [placed.reader for placed in self.placed_readers]
        if (total := sum(reader.shape[0] * reader.shape[1] * reader.n_samples for reader in readers)) > MAX_VALUES:
            raise NichelensError(
                f"The image {self.name} has {total:,} pixels in all channels together; the limit is {MAX_VALUES:,}. "
                "Crop it, or omit channels."
            )


def _open_part(part: ImagePart, name: str) -> ImageFile:
    if isinstance(part.pixels, np.ndarray):
        return open_array(part.pixels, name, has_channel_names=bool(part.channel_names))
    return open_image_file(part.pixels)


def _list_channel_names(part: ImagePart, file: ImageFile, image_name: str) -> Sequence[str]:
    """Return the name of each channel of a part, or "" where it has none."""
    n_samples = sum(reader.n_samples for reader in file.readers)
    n_channels = 3 if file.is_rgb else n_samples
    if not part.channel_names:
        return RGB_NAMES if file.is_rgb else [*file.channel_names, *[""] * n_channels][:n_channels]
    if len(part.channel_names) not in (n_channels, n_samples):
        raise NichelensError(
            f"The image {file.paths[0] if file.paths else image_name} has {format_count(n_channels, 'channel')}, "
            f"but {format_count(len(part.channel_names), 'channel name')}."
        )
    return part.channel_names


def _append_unique_name(names: list[str], name: str) -> str:
    base_name = " ".join(name.split())[:MAX_CHANNEL_NAME_LENGTH].strip() or f"Channel {len(names) + 1}"
    unique_name, count = base_name, 1
    while unique_name in names:
        count += 1
        unique_name = f"{base_name} ({count})"
    names.append(unique_name)
    return unique_name


def _copy_pixels(
    placed: PlacedReader,
    region: Region,
    channels: dict[int, np.ndarray],
    coverage: np.ndarray | None,
    cache: ChunkCache,
) -> None:
    """Copy one reader's part of `region` into the arrays of `channels`, by channel index, and into `coverage`."""
    overlap, output_region = placed.region.intersect(region), region.relative_to(placed.region)
    if coverage is not None:
        overlap.relative_to(region).crop(coverage)[:] = 255
    outputs = [(sample, channels[index]) for sample, index in enumerate(placed.channel_indices) if index in channels]
    if not outputs and not (placed.has_alpha and coverage is not None):
        return
    for piece, pixels in placed.reader.iter_pixels(overlap.relative_to(placed.region), cache):
        target = piece.relative_to(output_region)
        if placed.has_alpha:
            if coverage is not None:
                target.crop(coverage)[:] = pixels[3]
            pixels = (pixels[:3] * pixels[3].astype(np.uint16) + 127) // 255
        for sample, output in outputs:
            with np.errstate(over="ignore"):  # float64 values beyond the range of float32 become infinite
                target.crop(output)[:] = pixels[sample]
