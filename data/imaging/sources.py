"""What a reader finds in one source, such as an instrument's output directory. Bulk data is read only on demand.

All parts of one source share its *source coordinates*, which are those of the source's cell table. In pixel
coordinates, (0, 0) is the top left corner of the first pixel, so that pixel's centre is at (0.5, 0.5).
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

IMAGE_SUFFIXES = (".tif", ".tiff", ".btf", ".tf2", ".tf8", ".qptiff", ".svs", ".ndpi", ".scn", ".png", ".jpg", ".jpeg")
IMAGE_SUFFIX_PATTERN = rf"(?:\.ome)?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})"

# Maps a source's cell ids (a string or dictionary array) to int32 indices of imported cells, or -1 for other ids.
type CellIndexLookup = Callable[[pa.Array], np.ndarray]
# Returns the int32 index of the imported cell that contains each transcript, or -1.
type CellLocator = Callable[[TranscriptBatch], np.ndarray]


@dataclass(frozen=True, eq=False)
class ImagePart:
    """One file or array of an image. Parts with other channels are stacked, and those at other offsets form a mosaic.

    Attributes
    ----------
    pixels
        A TIFF, OME-TIFF, JPEG or PNG file, or an OME-Zarr group. An array has the shape (height, width) or
        (height, width, n_channels); three or four channels without `channel_names` are RGB or RGBA.
    channel_names
        Names that replace those in the file.
    offset_px
        The column and row of the part's first pixel in the image. Neither is negative.
    """

    pixels: Path | np.ndarray
    channel_names: tuple[str, ...] | None = None
    offset_px: tuple[int, int] = (0, 0)


@dataclass(frozen=True, eq=False)
class ImageSource:
    """An image. `transform` is the 3 x 3 matrix from its full-resolution pixels to source coordinates."""

    name: str
    parts: tuple[ImagePart, ...]
    transform: np.ndarray


@dataclass(frozen=True, eq=False)
class OutlineBatch:
    """Rings, of which a cell may have several. Ring i has the `vertices` from `offsets[i]` up to `offsets[i + 1]`."""

    cell_ids: pa.Array  # one for each ring
    offsets: np.ndarray
    vertices: np.ndarray  # n x 2, in source coordinates; a ring may or may not repeat its first vertex


@dataclass(frozen=True, eq=False)
class OutlineSource:
    """The outlines of the cells or of their nuclei. `paths` are the files that `read_batches` reads."""

    is_nucleus: bool
    read_batches: Callable[[], Iterator[OutlineBatch]]
    estimated_vertex_count: int
    paths: tuple[Path, ...] = ()


@dataclass(frozen=True, eq=False)
class TranscriptBatch:
    """Transcripts in source coordinates. `genes` and `cell_ids` are string or dictionary arrays."""

    x: np.ndarray
    y: np.ndarray
    genes: pa.Array
    cell_ids: pa.Array | None  # null for a transcript outside all cells; None if the file assigns no cells
    planes: np.ndarray | None = None  # the index of each transcript's focal plane, if the file has it


@dataclass(frozen=True, eq=False)
class TranscriptSource:
    """The transcripts that passed the instrument's quality filter.

    Attributes
    ----------
    paths
        The files that `read_batches` reads.
    list_plane_outlines
        Returns the cell outlines by focal plane, or none if there is only one plane.
    """

    read_batches: Callable[[], Iterator[TranscriptBatch]]
    estimated_count: int
    paths: tuple[Path, ...] = ()
    list_plane_outlines: Callable[[], Mapping[int, OutlineSource]] | None = None


@dataclass(frozen=True, eq=False)
class SourceCells:
    """The ids of a source's cells, as its dataset reader names them, and their n x 2 source coordinates."""

    ids: pa.Array
    positions: np.ndarray


@dataclass(frozen=True, eq=False)
class ImagingSource:
    """The images, outlines and transcripts of one slide.

    Attributes
    ----------
    format_name
        Display name of the format, such as "Xenium".
    path
        The file or directory, or None for data in memory.
    read_cells
        Reads the cells by which the source is registered to a dataset. None if the source has no cell table, in which
        case the source coordinates are taken to be those of the dataset's imported file.
    slide_name
        Distinguishes the slides of a file that holds several, such as the libraries of an .h5ad file.
    problems
        Messages about parts that are missing or damaged, and that are therefore left out.
    paths
        The files that the reader used, such as the cell table and alignments. Commands refuse to overwrite them.
    """

    format_name: str
    path: Path | None
    read_cells: Callable[[], SourceCells] | None
    images: tuple[ImageSource, ...] = ()
    outlines: tuple[OutlineSource, ...] = ()
    transcripts: TranscriptSource | None = None
    slide_name: str = ""
    problems: tuple[str, ...] = ()
    paths: tuple[Path, ...] = ()
