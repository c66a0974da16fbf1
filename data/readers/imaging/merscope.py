"""Mosaics, outlines and transcripts of MERSCOPE output. Source coordinates are micrometres."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from nichelens.data.imaging.affine import build_affine
from nichelens.data.imaging.sources import ImagePart, ImageSource, ImagingSource, OutlineSource, TranscriptSource
from nichelens.data.readers.common.files import read_json_object, translate_parse_errors
from nichelens.data.readers.detection.format_specs import (
    DIRECTORY_SUFFIX,
    MERSCOPE_CELLS,
    MERSCOPE_OUTLINES,
    MERSCOPE_TRANSCRIPTS,
    FilePattern,
)
from nichelens.data.readers.detection.sources import list_entries
from nichelens.data.readers.imaging.image_files import TIFF_SUFFIX_PATTERN, inspect_image
from nichelens.data.readers.imaging.merscope_outlines import (
    GEOMETRY_COLUMNS,
    build_hdf5_outlines,
    build_parquet_outlines,
    list_plane_outlines,
)
from nichelens.data.readers.imaging.source_cells import read_cell_table, select_cell_reader
from nichelens.data.readers.imaging.source_files import NO_AFFIXES, SourceFiles
from nichelens.data.readers.imaging.standalone import read_alignment_matrix
from nichelens.data.readers.imaging.table_streams import FIRST_COLUMN, Column
from nichelens.data.readers.imaging.transcript_tables import build_transcript_source
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.store.filesystem import is_directory, list_directory

HDF5_OUTLINES = FilePattern("cell_boundaries", DIRECTORY_SUFFIX)
TRANSFORM = FilePattern("micron_to_mosaic_pixel_transform")
MANIFEST = FilePattern("manifest", r"\.json")
MOSAIC_STEM_PATTERN = r"mosaic_(?P<stain>.+)_z(?P<plane>\d+)"
MOSAIC = FilePattern(MOSAIC_STEM_PATTERN, TIFF_SUFFIX_PATTERN)
MAX_ASPECT_ERROR_PX = 2  # by which rounding changes the shape of a downsampled mosaic
CELL_COLUMNS = {
    "cell": Column(("EntityID", FIRST_COLUMN), "text"),
    "x": Column(("center_x",)),
    "y": Column(("center_y",)),
}
TRANSCRIPT_COLUMNS = {
    "x": Column(("global_x",)),
    "y": Column(("global_y",)),
    "plane": Column(("global_z",), is_required=False),
    "gene": Column(("gene",), "text"),
    "cell": Column(("cell_id", "EntityID"), "text", is_required=False),
}
MARKERS = (
    (MERSCOPE_TRANSCRIPTS, TRANSCRIPT_COLUMNS),
    (MERSCOPE_OUTLINES, GEOMETRY_COLUMNS),
    *((pattern, None) for pattern in (HDF5_OUTLINES, TRANSFORM, MOSAIC)),
)


def read_merscope_imaging(files: SourceFiles) -> list[ImagingSource]:
    region_directory = _find_region_directory(files.directory)
    image = files.read_part("the mosaics", partial(_find_mosaic, files, region_directory))
    outlines = files.read_part("the outlines", partial(_find_outlines, files)) or []
    transcripts = files.read_part("the transcripts", partial(_find_transcripts, files, region_directory))
    if transcripts and outlines and not outlines[0].paths[0].name.endswith(".hdf5"):
        transcripts = replace(transcripts, list_plane_outlines=partial(list_plane_outlines, outlines[0].paths[0]))
    cell_path = files.read_part("the cell table", partial(files.find_cell_table, MERSCOPE_CELLS))
    read_table_cells = partial(read_cell_table, cell_path, CELL_COLUMNS) if cell_path else None
    read_cells = select_cell_reader(read_table_cells, outlines, transcripts)
    return [files.build_source("MERSCOPE", read_cells, [image], outlines, transcripts)]


def _find_region_directory(directory: Path) -> Path:
    """Return the directory of the instrument's output. The post-processing tool writes to a subdirectory of it."""
    is_analysis = re.search(r"(?i)analysis|vpt|segment|cellpose|watershed", directory.name)
    has_parent_images = (
        is_analysis and not is_directory(directory / "images") and is_directory(directory.parent / "images")
    )
    return directory.parent if has_parent_images else directory


def _find_transcripts(files: SourceFiles, region_directory: Path) -> TranscriptSource | None:
    if not (path := files.find_file(MERSCOPE_TRANSCRIPTS, files.directory, region_directory)):
        return None
    return build_transcript_source(
        [path], files.select_transcript_columns(path, MERSCOPE_TRANSCRIPTS, TRANSCRIPT_COLUMNS)
    )


def _find_outlines(files: SourceFiles) -> list[OutlineSource]:
    if path := files.find_file(MERSCOPE_OUTLINES, is_per_segmentation=True) or _find_only_tool_output(files):
        return build_parquet_outlines(path)
    if directory := files.find_file(HDF5_OUTLINES):
        paths = [files.register_path(path) for path in list_directory(directory, "[!.]*.hdf5")]
        return [build_hdf5_outlines(paths)] if paths else []
    return []


def _find_only_tool_output(files: SourceFiles) -> Path | None:
    """Return a file such as cellpose_micron_space.parquet, if no other segmentation in the directory can own it."""
    entries = list_entries(files.directory)
    cell_affixes = {MERSCOPE_CELLS.match_affixes(name) for name in entries} - {None, files.affixes}
    paths = [
        path for name, path in entries.items() if MERSCOPE_OUTLINES.match_affixes(name) and "nucle" not in name.lower()
    ]
    return files.register_path(paths[0]) if len(paths) == 1 and not cell_affixes else None


def _find_mosaic(files: SourceFiles, region_directory: Path) -> ImageSource | None:
    """Return one focal plane of the mosaics, with a channel for each stain."""
    directories = region_directory / "images", region_directory
    accepted_affixes = [files.affixes, NO_AFFIXES] if files.accepts_plain_names else [files.affixes]
    paths = {
        (match["stain"], int(match["plane"])): path
        for directory in directories
        for name, path in list_entries(directory).items()
        if MOSAIC.match_affixes(name) in accepted_affixes and (match := re.search(f"(?i){MOSAIC_STEM_PATTERN}", name))
    }
    parts, sizes = [], []
    for stain, plane in _select_planes(paths):
        path = paths[stain, plane]
        if not (header := files.read_part(f"the stain {stain!r}", partial(inspect_image, files, path))):
            continue
        sizes.append((header.width, header.height))
        if sizes[-1] == sizes[0]:
            parts.append(ImagePart(path, (stain,)))
        else:
            files.problems.append(f"Skipped the stain {stain!r}. {path.name} has another size than the other mosaics.")
    return ImageSource("Mosaic", tuple(parts), _read_mosaic_transform(files, directories, sizes[0])) if parts else None


def _select_planes(mosaics: Collection[tuple[str, int]]) -> list[tuple[str, int]]:
    """Return for each stain, from DAPI on, its plane nearest to the most central plane that has the most stains."""
    stain_counts = Counter(plane for _, plane in mosaics)
    if not stain_counts:
        return []
    middle = (min(stain_counts) + max(stain_counts)) / 2
    best_plane = min(stain_counts, key=lambda plane: (-stain_counts[plane], abs(plane - middle), plane))
    planes: dict[str, int] = {}
    for stain, plane in sorted(mosaics, key=lambda mosaic: (abs(mosaic[1] - best_plane), mosaic[1])):
        planes.setdefault(stain, plane)
    return sorted(planes.items(), key=lambda item: (item[0].upper() != "DAPI", item[0]))


def _read_mosaic_transform(files: SourceFiles, directories: tuple[Path, ...], size: tuple[int, int]) -> np.ndarray:
    """Return the transform from the pixels of mosaics of this `size` (width, height) to micrometres."""
    matrix_path, manifest_path = (files.find_file(pattern, *directories) for pattern in (TRANSFORM, MANIFEST))
    manifest = (manifest_path and files.read_part("the manifest", partial(read_json_object, manifest_path))) or {}
    with translate_parse_errors(manifest_path.name if manifest_path else "", "a manifest of mosaics"):
        original_size = np.array([manifest.get(f"mosaic_{side}_pixels", 0) for side in ("width", "height")], float)
        factors = original_size / size if original_size.all() else np.ones(2)
        if abs(factors[0] / factors[1] - 1) * min(size) > MAX_ASPECT_ERROR_PX:
            raise NichelensError(
                "They are cropped from the size that the manifest gives, at an unknown offset. Attach them with an "
                "alignment matrix or landmarks."
            )
        if matrix_path:
            return np.linalg.inv(read_alignment_matrix(matrix_path)) @ build_affine((factors[0], factors[1]))
        # The manifest's pixel size is not used, because tools that downsample the mosaics leave it unchanged.
        if "bbox_microns" in manifest:
            x0, y0, x1, y1 = map(float, manifest["bbox_microns"])
            if not (0 < x1 - x0 < np.inf and 0 < y1 - y0 < np.inf):
                raise ValueError("bbox_microns is empty")
            return build_affine(((x1 - x0) / size[0], (y1 - y0) / size[1]), (x0, y0))
    raise NichelensError(
        "Neither micron_to_mosaic_pixel_transform.csv nor manifest.json says where they lie. Put one beside them."
    )
