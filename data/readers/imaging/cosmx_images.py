"""The images of the fields of view of a CosMx run, as one mosaic for each kind."""

import json
import re
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from nichelens.data.imaging.affine import build_affine
from nichelens.data.imaging.sources import IMAGE_SUFFIX_PATTERN, ImagePart, ImageSource
from nichelens.data.readers.detection.format_specs import DIRECTORY_SUFFIX, FilePattern
from nichelens.data.readers.detection.sources import list_entries
from nichelens.data.readers.imaging.cosmx_fields import FieldFrames
from nichelens.data.readers.imaging.image_files import inspect_image, read_tiff_description
from nichelens.data.readers.imaging.source_files import SourceFiles
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.formatting import format_count

IMAGE_DIRECTORIES = {
    "Morphology": FilePattern("Morphology2D", DIRECTORY_SUFFIX),
    "Composite": FilePattern("CellComposite", DIRECTORY_SUFFIX),
}
FIELD_FILE_PATTERN = re.compile(rf".*_F(?:OV)?(?P<field>\d{{1,6}})(?:{IMAGE_SUFFIX_PATTERN})(\.gz)?", re.IGNORECASE)
MAX_OVERHANG = 0.02  # the fraction of a field by which drift correction may move a transcript past the image's edge

# Returns the frames, given the fields that have an image and the (width, height) of the images.
type FrameReader = Callable[[Collection[int], tuple[int, int]], FieldFrames]


def list_cosmx_images(files: SourceFiles, read_frames: FrameReader) -> list[ImageSource | None]:
    directories = list(_iter_image_parents(files.directory))

    def find_mosaic(name: str, pattern: FilePattern) -> ImageSource | None:
        directory = files.find_file(pattern, *directories)
        return _build_mosaic(files, name, directory, read_frames) if directory else None

    return [
        files.read_part(f"the images in {pattern.stem}", partial(find_mosaic, name, pattern))
        for name, pattern in IMAGE_DIRECTORIES.items()
    ]


def _iter_image_parents(directory: Path) -> Iterator[Path]:
    """Yield the directories that may hold the images. AtoMx exports flatFiles/<slide> beside RawFiles/<slide>/<run>."""
    slide_directories = [directory]
    if directory.parent.name.lower() == "flatfiles":
        slide_directories += [directory.parent.parent / name / directory.name for name in ("DecodedFiles", "RawFiles")]
    yield directory
    for slide_directory in slide_directories:
        yield slide_directory / "CellStatsDir"
        runs = [
            path / "CellStatsDir"
            for name, path in list_entries(slide_directory).items()
            if name.endswith(DIRECTORY_SUFFIX) and "CellStatsDir/" in list_entries(path)
        ]
        if len(runs) == 1:
            yield runs[0]


def _build_mosaic(files: SourceFiles, name: str, directory: Path, read_frames: FrameReader) -> ImageSource | None:
    paths: dict[int, Path] = {}
    sizes: dict[int, tuple[int, int]] = {}
    for file_name, path in list_entries(directory).items():
        if not (match := FIELD_FILE_PATTERN.fullmatch(file_name)):
            continue
        if (field := int(match["field"])) in paths:
            raise NichelensError(
                f"{paths[field].name} and {file_name} are of the same field of view. Keep one of them."
            )
        if header := files.read_part(f"field of view {field}", partial(inspect_image, files, path)):
            paths[field], sizes[field] = path, (header.width, header.height)
    if not paths:
        return None
    frames = read_frames(paths.keys(), max(sizes.values()))
    for field, (width, height) in sizes.items():
        if (frames.local_extent > np.multiply((width, height), 1 + MAX_OVERHANG)).any():
            x_extent, y_extent = frames.local_extent
            raise NichelensError(
                f"{paths[field].name} has {width:,} x {height:,} pixels, but local coordinates reach {x_extent:,.0f} "
                f"and {y_extent:,.0f}, so it was cropped or scaled by an unknown amount. Use the original images, or "
                "attach each one with an alignment matrix or landmarks."
            )
    if unplaced_fields := sorted(paths.keys() - set(frames.origins.index)):
        files.problems.append(
            f"Skipped {format_count(len(unplaced_fields), 'image')} in {directory.name}. No table says where these "
            f"fields of view lie: {format_choices(unplaced_fields)}."
        )
    fields = sorted(paths.keys() - set(unplaced_fields))
    if not fields:
        return None
    transforms = np.array([frames.build_image_transform(field, sizes[field][1]) for field in fields])
    offsets = np.rint((np.linalg.inv(transforms[0]) @ transforms)[:, :2, 2]).astype(int)
    corner = offsets.min(axis=0)
    parts = [
        ImagePart(paths[field], _read_channel_names(paths[field]), (column, row))
        for field, (column, row) in zip(fields, (offsets - corner).tolist(), strict=True)
    ]
    return ImageSource(name, tuple(parts), transforms[0] @ build_affine(1, tuple(corner)))


def _read_channel_names(path: Path) -> tuple[str, ...] | None:
    """Return the stains that the instrument recorded in a TIFF file, or None if it has no such record."""
    try:
        metadata = json.loads(read_tiff_description(path))
        reagents = metadata.get("MorphologyKit", {}).get("MorphologyReagents", [])
        targets = {reagent["Fluorophore"]["ChannelId"]: reagent["BiologicalTarget"] for reagent in reagents}
        return tuple(str(targets.get(channel) or channel) for channel in metadata["ChannelOrder"])
    except ValueError, LookupError, TypeError, AttributeError:
        return None
