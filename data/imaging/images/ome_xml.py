"""Find the files and pages of an image's channels in the XML header of an OME-TIFF file."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from nichelens.data.imaging.images.pixel_readers import check_image_size, convert_to_micrometres, join_contained_path


@dataclass(frozen=True)
class OmeImage:
    """The middle z-plane of an image. `pages` has the file and the page index of each channel."""

    shape: tuple[int, int]
    pages: list[tuple[Path, int]]
    channel_names: list[str]
    channel_colours: list[str]
    pixel_size_um: float | None


def find_ome_image(xml: str, path: Path, samples_by_shape: Mapping[tuple[int, int], int]) -> OmeImage | None:
    """Return the largest image that has pixels in the file `path`.

    `samples_by_shape` has the samples per pixel of pages of that file. The result is None if no image has one of their
    shapes, as after a crop that retained the header.
    """
    root = ElementTree.fromstring(xml)
    own_name = _find_own_name(root, path)
    candidates = [
        pixels
        for pixels in root.iterfind("{*}Image/{*}Pixels")
        if not (names := _list_file_names(pixels)) or own_name is None or own_name in names
    ]
    if not any(_get_shape(pixels) in samples_by_shape for pixels in candidates):
        return None
    pixels = max(candidates, key=lambda pixels: _get_shape(pixels)[0] * _get_shape(pixels)[1])
    channels = pixels.findall("{*}Channel")
    stated_samples = int(channels[0].get("SamplesPerPixel", 1)) if channels else 1
    samples_per_pixel = samples_by_shape.get(_get_shape(pixels), stated_samples)  # some writers state none
    sizes = {axis: int(pixels.get(f"Size{axis}", 1)) for axis in "ZCT"}
    check_image_size(str(path), _get_shape(pixels), sizes["C"] * sizes["T"])
    if samples_per_pixel > 1 and len(channels) != sizes["C"]:
        channels = []  # a name then describes all samples of a page
    sizes["C"] = max(sizes["C"] // samples_per_pixel, 1)
    pages = [(_locate_file(name, own_name, path), page_index) for name, page_index in _find_pages(pixels, sizes)]
    return OmeImage(
        shape=_get_shape(pixels),
        pages=pages,
        channel_names=[channel.get("Name") or channel.get("Fluor", "") for channel in channels] * sizes["T"],
        channel_colours=[_parse_colour(channel.get("Color", "")) for channel in channels],
        pixel_size_um=convert_to_micrometres(
            float(pixels.get("PhysicalSizeX") or 0), pixels.get("PhysicalSizeXUnit", "µm")
        ),
    )


def _get_shape(pixels: Element) -> tuple[int, int]:
    return int(pixels.attrib["SizeY"]), int(pixels.attrib["SizeX"])


def _list_file_names(element: Element) -> set[str]:
    return {name for uuid in element.iterfind(".//{*}TiffData/{*}UUID") if (name := uuid.get("FileName"))}


def _find_own_name(root: Element, path: Path) -> str | None:
    """Return the name by which the header refers to the file `path`, which may have been renamed since."""
    names = _list_file_names(root)
    if path.name in names:
        return path.name
    if len(names) == 1:
        return names.pop()
    uuids = root.iterfind(".//{*}TiffData/{*}UUID")
    return next((uuid.get("FileName") for uuid in uuids if (uuid.text or "").strip() == root.get("UUID")), None)


def _locate_file(name: str | None, own_name: str | None, path: Path) -> Path:
    """Return the file that the header of `path` calls `name`."""
    if name is None or name == own_name:
        return path
    sibling = join_contained_path(path.parent, name, path)
    # Archives such as GEO put one prefix before the names of all files of a sample.
    prefix = path.name.removesuffix(own_name) if own_name and path.name.endswith(own_name) else ""
    return sibling.with_name(prefix + sibling.name)


def _find_pages(pixels: Element, sizes: dict[str, int]) -> list[tuple[str | None, int]]:
    """Return the file name and page index of each channel of each time point, which in tissue is a staining cycle."""
    axes = pixels.get("DimensionOrder", "XYZCT")[:1:-1]  # the slowest axis first
    shape = [sizes[axis] for axis in axes]

    def get_plane_index(coordinates: dict[str, int]) -> int:
        return int(np.ravel_multi_index([coordinates[axis] for axis in axes], shape))

    uuids = pixels.findall("{*}TiffData/{*}UUID")
    if len({uuid.text for uuid in uuids}) > 1 and not all(uuid.get("FileName") for uuid in uuids):
        raise ValueError("its OME metadata refers to other files without naming them")
    blocks = []
    for block in pixels.findall("{*}TiffData") or [Element("TiffData")]:
        first_plane = get_plane_index({axis: int(block.get(f"First{axis}", 0)) for axis in axes})
        default_count = 1 if "IFD" in block.attrib else int(np.prod(shape))
        plane_count = int(block.get("PlaneCount", block.get("NumPlanes", default_count)))
        uuid = block.find("{*}UUID")
        blocks.append((first_plane, plane_count, None if uuid is None else uuid.get("FileName"), block.get("IFD", 0)))
    blocks.sort(key=lambda block: -block[0])

    pages = []
    for time_index, channel_index in np.ndindex(sizes["T"], sizes["C"]):
        plane = get_plane_index({"Z": sizes["Z"] // 2, "C": channel_index, "T": time_index})
        matches = ((name, int(ifd) + plane - first) for first, count, name, ifd in blocks if 0 <= plane - first < count)
        if (page := next(matches, None)) is None:
            raise ValueError(f"its OME metadata lists no page for channel {channel_index + 1}")
        pages.append(page)
    return pages


def _parse_colour(text: str) -> str:
    """Convert a signed 32-bit RGBA integer to a hex colour. Return "" for anything else."""
    return f"#{int(text) >> 8 & 0xFFFFFF:06x}" if text.removeprefix("-").isdecimal() else ""
