"""Image files, stores and windows for the tests of tissue images."""

import tempfile
from pathlib import Path

import numpy as np
import tifffile

from nichelens.data.imaging.images.store import open_image, write_image
from nichelens.data.imaging.sources import ImagePart, ImageSource
from nichelens.data.runtime.progress import Progress


def generate_pixels(shape, dtype=np.uint16, seed=0):
    return np.random.default_rng(seed).integers(0, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def build_source(*parts):
    """Return a source of `ImagePart`s, paths or arrays."""
    parts = tuple(part if isinstance(part, ImagePart) else ImagePart(part) for part in parts)
    return ImageSource("stain", parts, np.eye(3))


def write_store(parent, *parts, is_linked=False):
    directory = Path(tempfile.mkdtemp(dir=parent))
    write_image(directory, build_source(*parts), is_linked=is_linked, progress=Progress())
    return directory


def store_image(parent, *parts, is_linked=False):
    return open_image(write_store(parent, *parts, is_linked=is_linked))


def read_channels(image, level=0):
    return np.concatenate(
        [image.read_region(level, band) for band in range(1 if image.is_rgb else len(image.channels))]
    )


def write_linked_ome_files(directory, channels, names=None):
    """Write one JPEG 2000 file for each channel, as Xenium does. `names` replaces the file names in the headers."""
    paths = [directory / f"focus_{index}.ome.tif" for index in range(len(channels))]
    entries = "".join(f'<Channel ID="Channel:{index}" Name="stain {index}"/>' for index in range(len(paths))) + "".join(
        f'<TiffData FirstC="{index}" PlaneCount="1"><UUID FileName="{name}">urn:uuid:{index}</UUID></TiffData>'
        for index, name in enumerate(names or [path.name for path in paths])
    )
    for index, (path, pixels) in enumerate(zip(paths, channels, strict=True)):
        xml = (
            f'<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="urn:uuid:{index}"><Image><Pixels '
            f'DimensionOrder="XYZCT" SizeX="{pixels.shape[1]}" SizeY="{len(pixels)}" SizeC="{len(paths)}" SizeZ="1" '
            f'SizeT="1" PhysicalSizeX="212.5" PhysicalSizeXUnit="nm">{entries}</Pixels></Image></OME>'
        )
        tifffile.imwrite(path, pixels, description=xml, metadata=None, tile=(32, 32), compression="jpeg2000")
    return paths
