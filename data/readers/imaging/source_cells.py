"""The cells of a source, from its cell table or else from its outlines or assigned transcripts."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from nichelens.data.imaging.sources import OutlineBatch, OutlineSource, SourceCells, TranscriptSource
from nichelens.data.readers.imaging.table_streams import (
    Batch,
    Columns,
    decode_text,
    encode_text,
    filter_batch,
    read_irregular_table,
    read_table_columns,
    to_numbers,
    to_points,
)
from nichelens.data.runtime.errors import NichelensError

MAX_PENDING_ROWS = 1 << 22  # partial sums that are held before they are merged


def select_cell_reader(
    read_table_cells: Callable[[], SourceCells] | None,
    outlines: Iterable[OutlineSource | None] = (),
    transcripts: TranscriptSource | None = None,
) -> Callable[[], SourceCells] | None:
    """Return the most exact way to read the cells, or None if there is none."""
    if read_table_cells:
        return read_table_cells
    if best_outlines := min(filter(None, outlines), key=lambda source: source.is_nucleus, default=None):
        return lambda: compute_outline_centroids(best_outlines.read_batches())
    return partial(compute_transcript_centroids, transcripts) if transcripts else None


def read_cell_table(
    path: Path, columns: Columns, convert_batch: Callable[[Batch], Batch] = lambda batch: batch
) -> SourceCells:
    """Read the `columns` with the keys "cell", "x" and "y". Rows without an id are skipped."""
    try:
        table = read_table_columns(path, columns)
    except NichelensError:  # the dataset reader's parser is slower, but also reads workbooks and irregular rows
        table = read_irregular_table(path, columns)
    table = convert_batch(table)
    table = filter_batch(table, to_numbers(table["cell"].is_valid()))
    return SourceCells(decode_text(table["cell"]), to_points(table))


def to_arrow_ids(ids: pd.Index) -> pa.Array:
    """Convert an index from `build_id_index`."""
    return pa.table({"id": ids.to_series()})["id"].combine_chunks().cast(pa.string())


def measure_cell_distances(cells: SourceCells, ids: pa.Array, points: np.ndarray) -> np.ndarray:
    """Return the distance of each of `points` from the cell with its id. Points without such a cell are left out."""
    encoded = encode_text(ids)
    rows = to_numbers(pc.index_in(encoded.dictionary, cells.ids.cast(pa.string())).take(encoded.indices).fill_null(-1))
    distances = np.hypot(*(points[rows >= 0] - cells.positions[rows[rows >= 0]]).T)
    return distances[np.isfinite(distances)]


def compute_outline_centroids(batches: Iterable[OutlineBatch]) -> SourceCells:
    """Return the centroid of the area within each cell's rings."""
    return _compute_weighted_means(map(_compute_ring_moments, batches))


def compute_transcript_centroids(transcripts: TranscriptSource) -> SourceCells:
    """Return the mean position of each cell's transcripts. There are no cells if the table assigns none."""

    def iter_moments() -> Iterator[pa.Table]:
        for batch in transcripts.read_batches():
            if batch.cell_ids is None:
                return
            yield _build_moment_table(batch.cell_ids, batch.x, batch.y, np.ones(len(batch.x)))

    return _compute_weighted_means(iter_moments())


def _compute_ring_moments(batch: OutlineBatch) -> pa.Table:
    starts, lengths = batch.offsets[:-1], np.diff(batch.offsets)
    origins = batch.vertices[starts].astype(np.float64)
    # Relative to the first vertex, the closing edge adds no area, and the products do not cancel.
    vertices = batch.vertices - np.repeat(origins, lengths, axis=0)
    next_vertices = np.roll(vertices, -1, axis=0)
    cross = vertices[:, 0] * next_vertices[:, 1] - vertices[:, 1] * next_vertices[:, 0]
    areas = np.add.reduceat(cross, starts) / 2
    moments = np.add.reduceat((vertices + next_vertices) * cross[:, None], starts) / 6
    centroids = origins + np.divide(moments, areas[:, None], out=np.zeros_like(moments), where=areas[:, None] != 0)
    weights = np.maximum(np.abs(areas), 1e-30)
    return _build_moment_table(batch.cell_ids, centroids[:, 0] * weights, centroids[:, 1] * weights, weights)


def _build_moment_table(ids: pa.Array, x_sums: np.ndarray, y_sums: np.ndarray, weights: np.ndarray) -> pa.Table:
    """Return the input of `_compute_weighted_means`. The sums are those of weight times coordinate."""
    sums = {"x": x_sums, "y": y_sums, "weight": weights}
    table = pa.table({"cell": ids} | {key: values.astype(np.float64) for key, values in sums.items()})
    table = _sum_by_cell([table.drop_null()])
    return table.set_column(0, "cell", table["cell"].cast(pa.string()))


def _compute_weighted_means(moment_tables: Iterable[pa.Table]) -> SourceCells:
    """Merge tables from `_build_moment_table`. The cells are in the order of their first occurrence."""
    pending: list[pa.Table] = []
    for table in moment_tables:
        pending.append(table)
        if sum(map(len, pending[1:])) > max(MAX_PENDING_ROWS, len(pending[0])):
            pending = [_sum_by_cell(pending)]
    if not pending:
        return SourceCells(pa.array([], pa.string()), np.zeros((0, 2)))
    total = _sum_by_cell(pending)
    positions = np.column_stack([total["x"], total["y"]]) / total["weight"].to_numpy()[:, None]
    return SourceCells(total["cell"].combine_chunks(), positions)


def _sum_by_cell(tables: list[pa.Table]) -> pa.Table:
    keys = ["x", "y", "weight"]
    sums = pa.concat_tables(tables).group_by("cell", use_threads=False).aggregate([(key, "sum") for key in keys])
    return pa.table({"cell": sums["cell"]} | {key: sums[f"{key}_sum"] for key in keys})
