"""The tissue image of Space Ranger output, and the outlines of its segmentation.

Source coordinates are the pixels of the full-resolution image. Space Ranger writes only downsampled copies of it.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from nichelens.data.imaging.affine import build_affine
from nichelens.data.imaging.sources import (
    IMAGE_SUFFIX_PATTERN,
    ImagePart,
    ImageSource,
    ImagingSource,
    OutlineBatch,
    OutlineSource,
    SourceCells,
)
from nichelens.data.readers.common.files import is_gzipped, read_json_object, translate_parse_errors
from nichelens.data.readers.common.headers import require_column
from nichelens.data.readers.common.raw_dataset import build_id_index
from nichelens.data.readers.common.type_conversion import parse_numeric_column
from nichelens.data.readers.detection.format_specs import SCALE_FACTORS, VISIUM_OUTLINES, VISIUM_SPOTS, FilePattern
from nichelens.data.readers.detection.sources import list_entries
from nichelens.data.readers.formats.visium import (
    X_COLUMN,
    Y_COLUMN,
    iter_cell_geometries,
    read_cell_centroids,
    read_spot_table,
)
from nichelens.data.readers.imaging.image_files import decode_picture
from nichelens.data.readers.imaging.original_images import is_original_image
from nichelens.data.readers.imaging.outline_tables import build_outline_batch
from nichelens.data.readers.imaging.source_cells import to_arrow_ids
from nichelens.data.readers.imaging.source_files import NO_AFFIXES, SourceFiles
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.store.filesystem import path_exists

PREVIEW_KEYS = ("hires", "lowres")  # in order of preference
PREVIEWS = {key: FilePattern(f"tissue_{key}_image", r"\.png|\.jpe?g") for key in PREVIEW_KEYS}
# The longer side that Space Ranger gives each preview. Users rename one to the other for tools that read only one.
PREVIEW_KEY_BY_SIZE = {600: "lowres", 2000: "hires", 4000: "hires", 6000: "hires"}
NUCLEUS_OUTLINES = FilePattern("nucleus_segmentations", r"\.geojson")
# Images that Space Ranger writes for quality control, in frames of their own or with marks drawn on them.
DERIVED_IMAGE_PATTERN = re.compile(r"tissue_(hi|low)res|aligned_|detected_tissue|fiducials", re.IGNORECASE)
MAX_CANDIDATE_IMAGES = 50
GEOJSON_BYTES_PER_VERTEX = 40
MARKERS = tuple((pattern, None) for pattern in (SCALE_FACTORS["scale"], VISIUM_OUTLINES))


def read_visium_imaging(files: SourceFiles) -> list[ImagingSource]:
    is_binned = "cells" in files.known_files
    cell_path = (
        None
        if is_binned
        else files.read_part("the cell outlines", partial(files.find_cell_table, VISIUM_OUTLINES, "outlines"))
    )
    table_path = cell_path or files.read_part("the spot positions", partial(_find_spot_table, files))
    read_cells = partial(_read_cells, table_path, is_segmented=bool(cell_path)) if table_path else None
    image = files.read_part("the tissue image", partial(_find_image, files, read_cells))
    if not cell_path:
        return [files.build_source("Visium", read_cells, [image])]
    outlines = [
        files.read_part("the cell outlines", partial(_describe_outlines, cell_path, is_nucleus=False)),
        files.read_part("the nucleus outlines", partial(_find_nucleus_outlines, files)),
    ]
    return [files.build_source("Visium HD", read_cells, [image], outlines)]


def _find_spot_table(files: SourceFiles) -> Path | None:
    return files.find_cell_table(VISIUM_SPOTS) or _find_spatial_file(files, VISIUM_SPOTS, [files.directory / "spatial"])


def _read_cells(path: Path, *, is_segmented: bool) -> SourceCells:
    table = read_cell_centroids(path) if is_segmented else read_spot_table(path)
    positions = [parse_numeric_column(table, require_column(table, name)) for name in (X_COLUMN, Y_COLUMN)]
    return SourceCells(
        to_arrow_ids(build_id_index(table[require_column(table, "barcode")])), np.column_stack(positions)
    )


def _find_nucleus_outlines(files: SourceFiles) -> OutlineSource | None:
    path = files.find_file(NUCLEUS_OUTLINES, is_per_segmentation=True)
    return _describe_outlines(path, is_nucleus=True) if path else None


def _describe_outlines(path: Path, *, is_nucleus: bool) -> OutlineSource:
    def read_batches() -> Iterator[OutlineBatch]:
        for barcodes, geometries in iter_cell_geometries(path):
            yield build_outline_batch(pa.array(barcodes, pa.string()), geometries)

    with translate_parse_errors(path.name, "cell outlines"):
        return OutlineSource(is_nucleus, read_batches, path.stat().st_size // GEOJSON_BYTES_PER_VERTEX, (path,))


def _get_output_directory(directory: Path) -> Path:
    """Return Space Ranger's `outs`, given the directory of a matrix."""
    while re.fullmatch(r"(binned|segmented)_outputs|square_\d+um|spatial", directory.name):
        directory = directory.parent
    return directory


def _find_spatial_file(files: SourceFiles, pattern: FilePattern, spatial_directories: list[Path]) -> Path | None:
    """Return the match of `pattern` beside the matrix, or in `spatial_directories`, where it needs no affixes."""
    for directory in (files.directory, *spatial_directories):
        accepts_plain_names = directory != files.directory or files.accepts_plain_names
        for name, path in list_entries(directory).items():
            affixes = pattern.match_affixes(name)
            # The images of a bin size are symbolic links, which break if its directory is copied alone.
            if (affixes == files.affixes or (affixes == NO_AFFIXES and accepts_plain_names)) and path_exists(path):
                return files.register_path(path)
    return None


def _find_image(files: SourceFiles, read_cells: Callable[[], SourceCells] | None) -> ImageSource | None:
    output_directory = _get_output_directory(files.directory)
    spatial_directories = [files.directory / "spatial", output_directory / "spatial"]
    for key, pattern in PREVIEWS.items():
        if not (path := _find_spatial_file(files, pattern, spatial_directories)):
            continue
        if not (scale_path := _find_spatial_file(files, SCALE_FACTORS["scale"], spatial_directories)):
            raise NichelensError(f"{path.name} needs scalefactors_json.json beside it, which gives its scale.")
        if (pixels := files.read_part(path.name, partial(decode_picture, path))) is None:
            continue
        build_image = partial(build_preview_image, pixels, key, read_json_object(scale_path), read_cells)
        if not (preview := files.read_part(path.name, build_image)):
            continue
        for candidate in _list_original_candidates(files, output_directory):
            if is_original_image(candidate, pixels, preview.transform[0, 0]):
                return ImageSource(preview.name, (ImagePart(files.register_path(candidate)),), np.eye(3))
        return preview if is_gzipped(path) else ImageSource(preview.name, (ImagePart(path),), preview.transform)
    return None


def _list_original_candidates(files: SourceFiles, output_directory: Path) -> list[Path]:
    """Return the images in and beside the output. Their names are free, so only their content can identify them."""
    directories = [output_directory, output_directory / "microscope_image", output_directory / "spatial"]
    if output_directory.name == "outs":
        directories.append(output_directory.parent)
    return [
        path
        for directory in dict.fromkeys(directories)
        for name, path in list_entries(directory).items()
        if re.search(rf"(?i)({IMAGE_SUFFIX_PATTERN})$", name) and not DERIVED_IMAGE_PATTERN.search(name)
        if files.is_permitted(path)
    ][:MAX_CANDIDATE_IMAGES]


def build_preview_image(
    pixels: np.ndarray, key: str, scale_factors: dict[str, Any], read_cells: Callable[[], SourceCells] | None
) -> ImageSource:
    """Describe a downsampled image, which `key` names in `scale_factors`, in full-resolution coordinates."""
    if (pixels == pixels[0, 0]).all():
        raise NichelensError("The image is blank.")
    factor = _get_scale_factor(scale_factors, key)
    size_key = PREVIEW_KEY_BY_SIZE.get(max(pixels.shape[:2]), key) if key in PREVIEW_KEYS else key
    if size_key != key and read_cells and (size_factor := _get_scale_factor(scale_factors, size_key)):
        extent = np.quantile(np.nan_to_num(read_cells().positions[:, ::-1]), 0.9, axis=0) / pixels.shape[:2]
        # The largest factor under which the spots lie within the image is the image's own.
        factor = max((value for value in (factor, size_factor) if value and extent.max() * value <= 1), default=factor)
    if not factor:
        raise NichelensError(f"The scale factors have no positive 'tissue_{key}_scalef'.")
    is_brightfield = pixels.ndim == 3 and np.median(pixels[::8, ::8, :3]) > 0.4 * np.nanmax(pixels[::8, ::8, :3])
    return ImageSource("H&E" if is_brightfield else "Tissue image", (ImagePart(pixels),), build_affine(1 / factor))


def _get_scale_factor(scale_factors: dict[str, Any], key: str) -> float | None:
    values = np.ravel(scale_factors.get(f"tissue_{key}_scalef", []))
    return float(values[0]) if values.shape == (1,) and values.dtype.kind in "fiu" and 0 < values[0] < np.inf else None
