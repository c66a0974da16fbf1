"""Images, outlines and transcripts of Xenium output, of any version. Source coordinates are micrometres."""

import math
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

from nichelens.data.imaging.affine import build_affine
from nichelens.data.imaging.sources import (
    IMAGE_SUFFIX_PATTERN,
    ImagePart,
    ImageSource,
    ImagingSource,
    OutlineSource,
    TranscriptSource,
)
from nichelens.data.readers.common.files import read_json_object
from nichelens.data.readers.common.positions import XENIUM_PIXEL_UM
from nichelens.data.readers.detection.format_specs import (
    DIRECTORY_SUFFIX,
    XENIUM_CELLS,
    XENIUM_OUTLINES,
    XENIUM_TRANSCRIPTS,
    FilePattern,
)
from nichelens.data.readers.detection.sources import list_entries
from nichelens.data.readers.imaging.image_files import TIFF_SUFFIX_PATTERN, inspect_image
from nichelens.data.readers.imaging.outline_tables import build_vertex_table_source
from nichelens.data.readers.imaging.source_cells import read_cell_table, select_cell_reader
from nichelens.data.readers.imaging.source_files import NO_AFFIXES, SourceFiles
from nichelens.data.readers.imaging.standalone import read_alignment_matrix
from nichelens.data.readers.imaging.table_streams import Column
from nichelens.data.readers.imaging.transcript_tables import QUALITY_COLUMN, build_transcript_source
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.store.filesystem import is_directory

EXPERIMENT = FilePattern("experiment", r"\.xenium")
NUCLEUS_BOUNDARIES = FilePattern("nucleus_boundaries")
FOCUS_DIRECTORY = FilePattern("morphology_focus", DIRECTORY_SUFFIX)
# In order of preference. The last is a z-stack of DAPI.
MORPHOLOGY_FILES = tuple(
    FilePattern(stem, TIFF_SUFFIX_PATTERN) for stem in ("morphology_focus(_0000)?", "morphology_mip", "morphology")
)
ALIGNMENT_PATTERN = re.compile(
    r"(?P<stem>.*?)[_\-. ]?(alignment|matrix|alignment_files)(\.csv(\.gz)?|\.zip|(?<=_files)/)", re.IGNORECASE
)
CELL_ID = Column(("cell_id",), "text")
CELL_COLUMNS = {"cell": CELL_ID, "x": Column(("x_centroid",)), "y": Column(("y_centroid",))}
BOUNDARY_COLUMNS = {
    "cell": CELL_ID,
    "ring": Column(("label_id",), is_required=False),
    "x": Column(("vertex_x",)),
    "y": Column(("vertex_y",)),
}
TRANSCRIPT_COLUMNS = {
    "x": Column(("x_location",)),
    "y": Column(("y_location",)),
    "gene": Column(("feature_name",), "text"),
    "cell": replace(CELL_ID, is_required=False),
    "quality": QUALITY_COLUMN,
}
# The files that identify a directory without a count matrix, each with the columns that it must have.
MARKERS = (
    (XENIUM_TRANSCRIPTS, TRANSCRIPT_COLUMNS),
    (XENIUM_OUTLINES, BOUNDARY_COLUMNS),
    (NUCLEUS_BOUNDARIES, BOUNDARY_COLUMNS),
    *((pattern, None) for pattern in (EXPERIMENT, FOCUS_DIRECTORY, *MORPHOLOGY_FILES[:2])),
)


def read_xenium_imaging(files: SourceFiles) -> list[ImagingSource]:
    images = [files.read_part("the morphology image", partial(_find_morphology, files)), *_list_post_run_images(files)]
    outlines = [
        files.read_part(f"the {noun} outlines", partial(_find_outlines, files, is_nucleus=noun == "nucleus"))
        for noun in ("cell", "nucleus")
    ]
    transcripts = files.read_part("the transcripts", partial(_find_transcripts, files))
    cell_path = files.read_part("the cell table", partial(files.find_cell_table, XENIUM_CELLS))
    read_table_cells = partial(read_cell_table, cell_path, CELL_COLUMNS) if cell_path else None
    read_cells = select_cell_reader(read_table_cells, outlines, transcripts)
    return [files.build_source("Xenium", read_cells, images, outlines, transcripts)]


def _find_outlines(files: SourceFiles, *, is_nucleus: bool) -> OutlineSource | None:
    path = files.find_file(NUCLEUS_BOUNDARIES if is_nucleus else XENIUM_OUTLINES, is_per_segmentation=True)
    return build_vertex_table_source(path, BOUNDARY_COLUMNS, is_nucleus=is_nucleus) if path else None


def _find_transcripts(files: SourceFiles) -> TranscriptSource | None:
    if not (path := files.find_file(XENIUM_TRANSCRIPTS)):
        return None
    return build_transcript_source(
        [path], files.select_transcript_columns(path, XENIUM_TRANSCRIPTS, TRANSCRIPT_COLUMNS)
    )


def _read_pixel_size(files: SourceFiles) -> float | None:
    if not (path := files.find_file(EXPERIMENT)):
        return None
    pixel_um = read_json_object(path).get("pixel_size")
    if pixel_um is not None and not (isinstance(pixel_um, int | float) and 0 < pixel_um < math.inf):
        raise NichelensError(f"The pixel_size in {path.name} must be a positive number, but is {pixel_um!r}.")
    return pixel_um


def _find_morphology(files: SourceFiles) -> ImageSource | None:
    """Return the first readable morphology image. Those before it become problems."""
    for pattern in (FOCUS_DIRECTORY, *MORPHOLOGY_FILES):
        if (path := files.find_file(pattern)) and (
            image := files.read_part(path.name, partial(_build_morphology, files, path))
        ):
            return image
    return None


def _build_morphology(files: SourceFiles, path: Path) -> ImageSource:
    if is_directory(path):
        # Each file lists all channels. Their names are morphology_focus_0000, or ch0000_dapi from version 4.
        tiffs = [
            file for name, file in list_entries(path).items() if re.search(rf"(?i){TIFF_SUFFIX_PATTERN}(\.gz)?$", name)
        ]
        if not tiffs:
            raise NichelensError(f"The directory {path.name} has no TIFF file.")
        path = tiffs[0]
    header = inspect_image(files, path)
    pixel_um = files.read_part("the run's pixel size", partial(_read_pixel_size, files))
    return ImageSource(
        "Morphology", (ImagePart(path),), build_affine(pixel_um or header.pixel_size_um or XENIUM_PIXEL_UM)
    )


def _list_post_run_images(files: SourceFiles) -> list[ImageSource | None]:
    """Return the H&E and immunofluorescence images that have an alignment file of the same stem."""
    entries = list_entries(files.directory)
    alignments = {
        _normalize_stem(match["stem"]): path
        for name, path in entries.items()
        if (match := ALIGNMENT_PATTERN.fullmatch(name))
    }
    images = []
    for name, path in entries.items():
        match = re.fullmatch(rf"(?i)(.+?)(?:{IMAGE_SUFFIX_PATTERN})(\.gz)?", name)
        if not match or "morphology" in name.lower() or not _belongs_to_source(files, name):
            continue
        alignment_path = alignments.get(stem := _normalize_stem(match[1]))
        if alignment_path or re.search(r"(^|_)(he|if)_image$", stem):
            images.append(files.read_part(name, partial(_build_post_run_image, files, path, alignment_path)))
    return images


def _normalize_stem(stem: str) -> str:
    return re.sub(r"_unaligned|\.ome$", "", stem.lower())


def _belongs_to_source(files: SourceFiles, name: str) -> bool:
    return (
        files.affixes == NO_AFFIXES
        or files.accepts_plain_names
        or bool(re.match(rf"{re.escape(files.affixes[0])}[_.\- ]", name))
    )


def _build_post_run_image(files: SourceFiles, path: Path, alignment_path: Path | None) -> ImageSource:
    if alignment_path is None:
        raise NichelensError(
            "It has no *_imagealignment.csv beside it. Attach it with an alignment matrix or landmarks."
        )
    matrix_path = alignment_path / "matrix.csv" if is_directory(alignment_path) else alignment_path
    to_morphology_pixels = read_alignment_matrix(files.register_path(matrix_path))
    header = inspect_image(files, path)
    pixel_um = files.read_part("the run's pixel size", partial(_read_pixel_size, files)) or XENIUM_PIXEL_UM
    is_fluorescence = re.search(r"(?i)(^|[_\-. ])if[_\-. ]", path.name) or not header.is_rgb
    name = "Immunofluorescence" if is_fluorescence else "H&E"
    return ImageSource(name, (ImagePart(path),), build_affine(pixel_um) @ to_morphology_pixels)
