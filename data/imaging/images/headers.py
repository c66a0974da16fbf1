"""Describe an image file without reading its pixels."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nichelens.data.imaging.images.ome_zarr import list_symbolic_links
from nichelens.data.imaging.images.source_image import SourceImage, open_image_file
from nichelens.data.imaging.sources import ImagePart, ImageSource
from nichelens.data.store.filesystem import is_directory


@dataclass(frozen=True)
class ImageHeader:
    """The full-resolution size and the channels of an image.

    Attributes
    ----------
    channel_names
        One distinct name for each channel. Unnamed ones are "Channel 1" and so on.
    pixel_size_um
        The width of a pixel, or None if the file states none.
    paths
        The files of the image, which are several for a multi-file OME-TIFF.
    """

    width: int
    height: int
    channel_names: tuple[str, ...]
    is_rgb: bool
    pixel_size_um: float | None
    paths: tuple[Path, ...]


def read_image_header(path: Path) -> ImageHeader:
    """Read the header of a TIFF, JPEG or PNG file, or of an OME-Zarr group.

    Raise NichelensError if the image is unreadable, lacks one of its files or exceeds the limits.
    """
    image = SourceImage(str(path), [ImagePart(path)])
    (height, width), file = image.bounds.shape, image.files[0]
    return ImageHeader(width, height, tuple(image.channel_names), image.is_rgb, file.pixel_size_um, file.paths)


def list_image_files(source: ImageSource) -> list[Path]:
    """Return the paths that storing `source` reads. For Zarr, these are its directories and the links in them."""
    paths: list[Path] = []
    for part in source.parts:
        if not isinstance(part.pixels, np.ndarray):
            file_paths = open_image_file(part.pixels).paths
            paths += [part.pixels, *file_paths, *(list_symbolic_links(file_paths) if is_directory(part.pixels) else [])]
    return list(dict.fromkeys(paths))
