"""Images, outlines and transcripts of CosMx flat files. Source coordinates are the global pixels of the cell table."""

from collections.abc import Callable, Collection
from functools import cache, partial
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nichelens.data.imaging.sources import ImagingSource, OutlineSource, SourceCells, TranscriptSource
from nichelens.data.readers.common.positions import COSMX_GLOBAL
from nichelens.data.readers.detection.format_specs import (
    COSMX_CELLS,
    COSMX_FIELDS,
    COSMX_POLYGONS,
    COSMX_TRANSCRIPTS,
)
from nichelens.data.readers.imaging.cosmx_fields import (
    COORDINATE_COLUMNS,
    FIELD_COLUMN,
    POSITION_COLUMNS,
    FieldFrames,
    read_field_frames,
    read_prototype_frames,
)
from nichelens.data.readers.imaging.cosmx_images import IMAGE_DIRECTORIES, list_cosmx_images
from nichelens.data.readers.imaging.outline_tables import build_vertex_table_source
from nichelens.data.readers.imaging.source_cells import measure_cell_distances, read_cell_table, select_cell_reader
from nichelens.data.readers.imaging.source_files import SourceFiles
from nichelens.data.readers.imaging.table_streams import (
    Batch,
    Column,
    Columns,
    has_columns,
    iter_table_batches,
    to_numbers,
    to_points,
)
from nichelens.data.readers.imaging.transcript_tables import build_transcript_source
from nichelens.data.runtime.errors import NichelensError

PROTOTYPE_FIELD_SIZE_PX = 5472, 3648
MAX_PROBED_BATCHES = 64  # in which rows with a cell are sought. Transcripts outside cells come first.
ID_COLUMNS = {"field": FIELD_COLUMN, "cell": Column(("cell_ID", "cellID"))}
CELL_COLUMNS = ID_COLUMNS | {"x": Column(COSMX_GLOBAL[:1]), "y": Column(COSMX_GLOBAL[1:])}
POLYGON_COLUMNS = ID_COLUMNS | {
    "cell": Column(("cellID", "cell_ID")),
    "x": Column(("x_global_px",)),
    "y": Column(("y_global_px",)),
    "local_x": Column(("x_local_px",), is_required=False),
    "local_y": Column(("y_local_px",), is_required=False),
}
TRANSCRIPT_COLUMNS = POLYGON_COLUMNS | ID_COLUMNS | {"gene": Column(("target",), "text")}
MARKERS = (
    (COSMX_TRANSCRIPTS, TRANSCRIPT_COLUMNS),
    (COSMX_POLYGONS, POLYGON_COLUMNS),
    (COSMX_FIELDS, None),
    *((pattern, None) for pattern in IMAGE_DIRECTORIES.values()),
)


def read_cosmx_imaging(files: SourceFiles) -> list[ImagingSource]:
    cell_path = files.read_part("the cell table", partial(files.find_cell_table, COSMX_CELLS))
    outlines = files.read_part("the outlines", partial(_find_outlines, files, cell_path))
    transcripts = files.read_part("the transcripts", partial(_find_transcripts, files, cell_path))
    table_paths = [cell_path, *(source.paths[0] for source in (outlines, transcripts) if source)]
    images = list_cosmx_images(files, partial(_read_frames, files, list(filter(None, table_paths))))
    read_cells = select_cell_reader(partial(_read_cells, cell_path) if cell_path else None, [outlines], transcripts)
    return [files.build_source("CosMx", read_cells, images, [outlines], transcripts)]


def _read_cells(path: Path) -> SourceCells:
    return read_cell_table(path, CELL_COLUMNS, _add_cell_ids)


def _find_outlines(files: SourceFiles, cell_path: Path | None) -> OutlineSource | None:
    if not (path := files.find_file(COSMX_POLYGONS, is_per_segmentation=True)):
        return None
    convert_batch = _build_converter(path, POLYGON_COLUMNS, cell_path)
    return build_vertex_table_source(path, POLYGON_COLUMNS, convert_batch, is_nucleus=False)


def _find_transcripts(files: SourceFiles, cell_path: Path | None) -> TranscriptSource | None:
    if not (path := files.find_file(COSMX_TRANSCRIPTS, is_per_segmentation=True)):
        return None
    return build_transcript_source([path], TRANSCRIPT_COLUMNS, _build_converter(path, TRANSCRIPT_COLUMNS, cell_path))


def _read_frames(
    files: SourceFiles, table_paths: list[Path], fields: Collection[int], size: tuple[int, int]
) -> FieldFrames:
    positions_path = files.find_file(COSMX_FIELDS)
    if path := next((path for path in table_paths if has_columns(path, COORDINATE_COLUMNS)), None):
        # The cell table is small enough to be read whole, which is more exact than the positions file.
        read_frames = partial(read_field_frames, path, fields=None if COSMX_CELLS.match_affixes(path.name) else fields)
        return read_frames(positions_path if positions_path and has_columns(positions_path, POSITION_COLUMNS) else None)
    if positions_path and size == PROTOTYPE_FIELD_SIZE_PX:
        return read_prototype_frames(positions_path)
    raise NichelensError(
        "No table with local and global coordinates says where they lie. Put the *_metadata_file.csv beside them."
    )


def _add_cell_ids(batch: Batch) -> Batch:
    """Replace the cell numbers by `<fov>_<cell_ID>`, as `build_fov_cell_ids` forms them. Cell 0 becomes null."""
    fields, numbers = (np.nan_to_num(to_numbers(batch[key])).astype(np.int64) for key in ("field", "cell"))
    keys = pa.array(fields << 32 | numbers, mask=numbers <= 0).dictionary_encode()
    parts = (pa.array(part).cast(pa.string()) for part in np.divmod(to_numbers(keys.dictionary), 1 << 32))
    return batch | {"cell": pa.DictionaryArray.from_arrays(keys.indices, pc.binary_join_element_wise(*parts, "_"))}


def _build_converter(path: Path, columns: Columns, cell_path: Path | None) -> Callable[[Batch], Batch]:
    get_frames = cache(partial(_find_corrective_frames, path, columns, cell_path))

    def convert_batch(batch: Batch) -> Batch:
        if frames := get_frames():
            x, y = _rebuild_global_points(batch, frames).T
            batch = batch | {"x": pa.array(x), "y": pa.array(y)}
        return _add_cell_ids(batch)

    return convert_batch


def _rebuild_global_points(batch: Batch, frames: FieldFrames) -> np.ndarray:
    points = frames.get_origins(to_numbers(batch["field"])) + frames.signs * to_points(batch, "local_x", "local_y")
    return np.where(np.isnan(points), to_points(batch), points)


def _find_corrective_frames(path: Path, columns: Columns, cell_path: Path | None) -> FieldFrames | None:
    """Return the cell table's frames if they bring the rows of `path` nearer to their cells than its global columns do.

    In some exports, the global coordinates of the polygons are mirrored within each field of view.
    """
    if not (cell_path and has_columns(path, COORDINATE_COLUMNS) and has_columns(cell_path, COORDINATE_COLUMNS)):
        return None
    try:
        cells, frames = _read_cells(cell_path), read_field_frames(cell_path)
    except NichelensError:  # the global columns need no cell table
        return None
    for batch in map(_add_cell_ids, islice(iter_table_batches(path, columns), MAX_PROBED_BATCHES)):
        distances, rebuilt_distances = (
            measure_cell_distances(cells, batch["cell"], points)
            for points in (to_points(batch), _rebuild_global_points(batch, frames))
        )
        if len(distances):
            return frames if np.median(rebuilt_distances) < np.median(distances) - 1 else None
    return None
