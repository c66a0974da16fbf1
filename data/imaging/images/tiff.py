"""Open TIFF files: plain, BigTIFF, ImageJ, OME, and the formats of slide scanners."""

import struct
from contextlib import suppress
from itertools import product
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from tifffile import TiffFile, TiffPageSeries

from nichelens.data.imaging.images.ome_xml import OmeImage, find_ome_image
from nichelens.data.imaging.images.pixel_readers import (
    ImageFile,
    PixelReader,
    check_image_size,
    translate_image_errors,
)
from nichelens.data.imaging.images.tiff_pages import is_rgb_page, open_page
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.store.filesystem import is_regular_file

MAX_PIXEL_SIZE_UM = 20  # a coarser resolution tag is a default for printing, such as 300 dpi


def open_tiff(path: Path) -> ImageFile:
    """Open the full resolution of the largest image in a file. Of a z-stack, only the middle plane is opened."""
    with _open_single_file(path) as tiff:
        page = tiff.pages.first
        if page.is_ome and (ome_image := find_ome_image(page.description, path, _count_samples_by_shape(tiff))):
            return _open_ome_image(path, ome_image)
        _check_page_chain(tiff)
        return _open_largest_series(path, tiff)


def _open_single_file(path: Path) -> TiffFile:
    # For these formats tifffile would open any file that the metadata names, and read a missing one as zeros.
    return TiffFile(path, is_ome=False, is_mmstack=False, is_ndtiff=False)


def _count_samples_by_shape(tiff: TiffFile) -> dict[tuple[int, int], int]:
    pages = tiff.pages[-1].aspage(), tiff.pages.first
    return {(page.imagelength, page.imagewidth): page.samplesperpixel for page in pages}


def _check_page_chain(tiff: TiffFile) -> None:
    """Raise ValueError if the last readable page points to another one, which tifffile only logs."""
    if (position := tiff.pages.next_page_offset) is not None:
        tiff.filehandle.seek(position)
        if struct.unpack(tiff.tiff.offsetformat, tiff.filehandle.read(tiff.tiff.offsetsize))[0]:
            raise ValueError(f"page {len(tiff.pages) + 1} is unreadable")


def _open_ome_image(path: Path, image: OmeImage) -> ImageFile:
    readers_by_page, is_rgb = {}, False
    paths = tuple(dict.fromkeys(page_path for page_path, _ in image.pages))
    for file_path in paths:
        if not is_regular_file(file_path):
            raise NichelensError(
                f"The image {path} consists of several files, and {file_path.name} is missing. "
                "Copy all of them into one directory, under their original names."
            )
        with translate_image_errors(file_path), _open_single_file(file_path) as tiff:
            for page_index in (index for page_path, index in image.pages if page_path == file_path):
                page = tiff.pages[page_index].aspage()
                if (page.imagelength, page.imagewidth) != image.shape:
                    raise ValueError(f"page {page_index + 1} differs in size from the OME metadata of {path.name}")
                readers_by_page[file_path, page_index] = open_page(file_path, page)
                is_rgb = len(image.pages) == 1 and is_rgb_page(page)
    return ImageFile(
        readers=tuple(reader for page_key in image.pages for reader in readers_by_page[page_key]),
        channel_names=image.channel_names,
        channel_colours=image.channel_colours,
        is_rgb=is_rgb,
        pixel_size_um=image.pixel_size_um,
        paths=paths,
    )


def _open_largest_series(path: Path, tiff: TiffFile) -> ImageFile:
    largest = max(tiff.series, key=lambda series: series.keyframe.imagelength * series.keyframe.imagewidth)
    page, all_series = largest.keyframe, [largest]
    if largest.kind == "shaped" and not is_rgb_page(page):  # channels that were appended one by one
        all_series = [series for series in tiff.series if series.shape == largest.shape]
    pages = [(series, index) for series in all_series for index in _select_pages(tiff, series)]
    check_image_size(str(path), (page.imagelength, page.imagewidth), len(pages))
    readers = tuple(reader for series, index in pages for reader in _open_series_page(path, series, index))
    names, colours = _read_channel_metadata(tiff, largest, [index for _, index in pages])
    pixel_size_um = largest.mpp[0] if largest.mpp else 0
    return ImageFile(
        readers=readers,
        channel_names=names,
        channel_colours=colours,
        is_rgb=len(pages) == 1 and is_rgb_page(page),
        pixel_size_um=pixel_size_um if 0 < pixel_size_um < MAX_PIXEL_SIZE_UM else None,
        paths=(path,),
    )


def _select_pages(tiff: TiffFile, series: TiffPageSeries) -> list[int]:
    """Return the indices of the pages in the middle z-plane. All other axes, such as cycles, count as channels."""
    page = series.keyframe
    n_pages = series.size // page.size
    n_axes = next(count for count in range(series.ndim + 1) if np.prod(series.shape[:count]) == n_pages)
    axes, shape = series.axes[:n_axes], series.shape[:n_axes]
    metadata = tiff.imagej_metadata or {}
    if axes == "Z" and "Labels" in metadata and "spacing" not in metadata:  # ImageJ's "Images to Stack"
        axes = "C"
    ranges = [[size // 2] if axis == "Z" else range(size) for axis, size in zip(axes, shape, strict=True)]
    check_image_size(str(tiff.filehandle.path), page.shaped[2:4], int(np.prod([len(r) for r in ranges])))
    return [int(np.ravel_multi_index(index, shape)) if index else 0 for index in product(*ranges)]


def _open_series_page(path: Path, series: TiffPageSeries, index: int) -> list[PixelReader]:
    if series.is_truncated and series.dataoffset is not None:
        return open_page(path, series.keyframe, series.dataoffset + index * series.keyframe.nbytes)
    if (page := series[index]) is None:
        raise ValueError(f"page {index + 1} is missing")
    return open_page(path, page)


def _read_channel_metadata(tiff: TiffFile, series: TiffPageSeries, indices: list[int]) -> tuple[list[str], list[str]]:
    """Return the names and colours that ImageJ or a QPTIFF file states for the pages with `indices`."""
    names, colours = [], []
    if series.keyframe.samplesperpixel > 1:
        return [], []
    if metadata := tiff.imagej_metadata:
        labels, tables = metadata.get("Labels", []), metadata.get("LUTs", [])
        labels = [labels] if isinstance(labels, str) else labels
        names = [labels[index].partition("\n")[0] for index in indices if index < len(labels)]
        colours = ["#" + table[:, -1].tobytes().hex() for table in np.reshape(tables, (-1, 3, 256)).astype(np.uint8)]
    elif tiff.is_qpi:
        with suppress(ElementTree.ParseError, ValueError):  # the pixels are usable without names
            for index in indices:
                root = ElementTree.fromstring(tiff.pages[index].aspage().description)
                names.append((root.findtext("Biomarker") or "").strip() or root.findtext("Name", ""))
                colours.append("#" + bytes(map(int, (root.findtext("Color") or "0,0,0").split(","))).hex())
    return names, colours
