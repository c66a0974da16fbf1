"""Access to the image files of a source."""

from pathlib import Path

import numpy as np
from PIL import Image

from nichelens.data.imaging.images.headers import ImageHeader, read_image_header
from nichelens.data.imaging.images.pixel_readers import translate_image_errors
from nichelens.data.readers.common.files import is_gzipped, open_bytes
from nichelens.data.readers.imaging.source_files import SourceFiles
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.store.filesystem import is_regular_file

TIFF_SUFFIX_PATTERN = r"(?:\.ome)?\.(?:tiff?|btf)"


def inspect_image(files: SourceFiles, path: Path) -> ImageHeader:
    """Register `path` and the files that its metadata names, and return its header."""
    files.register_path(path)
    if path.suffix.lower() == ".gz" and is_regular_file(path) and is_gzipped(path):
        raise NichelensError(f"{path.name} is compressed with gzip. Decompress it, then attach it.")
    header = read_image_header(path)
    for file_path in header.paths:
        files.register_path(file_path)
    return header


def decode_picture(path: Path) -> np.ndarray:
    """Decode a small PNG or JPEG file, which may be gzipped, as a rows x columns x 3 array."""
    with translate_image_errors(path), open_bytes(path) as file, Image.open(file, formats=["PNG", "JPEG"]) as picture:
        return np.asarray(picture.convert("RGB"))


def read_tiff_description(path: Path) -> str:
    """Return the description of the first page of a TIFF file, or "" for another file."""
    import tifffile

    if not path.name.lower().endswith((".tif", ".tiff")):
        return ""
    with translate_image_errors(path), tifffile.TiffFile(path, is_ome=False) as tiff:
        return tiff.pages.first.description
