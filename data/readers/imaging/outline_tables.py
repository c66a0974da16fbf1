"""Outlines from tables with one row per vertex, and from shapely geometries."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import shapely

from nichelens.data.imaging.sources import OutlineBatch, OutlineSource
from nichelens.data.readers.imaging.table_streams import (
    Batch,
    Columns,
    decode_text,
    filter_batch,
    inspect_table,
    iter_table_batches,
    to_numbers,
    to_points,
)

GEOMETRIES_PER_BATCH = 1 << 15
WKB_BYTES_PER_VERTEX = 16


def build_vertex_table_source(
    path: Path, columns: Columns, convert_batch: Callable[[Batch], Batch] = lambda batch: batch, *, is_nucleus: bool
) -> OutlineSource:
    """Describe the outlines in a table in which the vertices of a ring are consecutive rows.

    Parameters
    ----------
    columns
        The keys "cell", "x" and "y", and optionally "ring", which distinguishes the rings of one cell.
    convert_batch
        Converts the coordinates and cell ids of a batch to those of the source.
    """

    def read_batches() -> Iterator[OutlineBatch]:
        batches = iter_table_batches(path, columns)
        return _iter_rings(convert_batch(filter_batch(batch, _select_valid_rows(batch))) for batch in batches)

    return OutlineSource(is_nucleus, read_batches, inspect_table(path, columns), (path,))


def _select_valid_rows(batch: Batch) -> np.ndarray:
    has_position = np.isfinite(to_numbers(batch["x"])) & np.isfinite(to_numbers(batch["y"]))
    return has_position & to_numbers(batch["cell"].is_valid())


def _iter_rings(batches: Iterator[Batch]) -> Iterator[OutlineBatch]:
    """Split the rows into rings. The last ring of a batch is deferred, because the next batch may continue it."""
    pending: Batch = {}
    for batch in batches:
        rows: Batch = {key: decode_text(batch[key]) for key in ("cell", "ring", "x", "y") if key in batch}
        rows = {key: pa.concat_arrays([pending[key], values]) for key, values in rows.items()} if pending else rows
        if not len(rows["cell"]):
            continue
        is_start = np.zeros(len(rows["cell"]) - 1, bool)
        for key in rows.keys() & {"cell", "ring"}:
            is_start |= to_numbers(pc.not_equal(rows[key][1:], rows[key][:-1]).fill_null(False))
        starts = np.append(0, np.flatnonzero(is_start) + 1)
        pending = {key: values[starts[-1] :] for key, values in rows.items()}
        if len(starts) > 1:
            yield OutlineBatch(rows["cell"].take(starts[:-1]), starts, to_points(rows)[: starts[-1]])
    if pending:
        yield OutlineBatch(pending["cell"][:1], np.array([0, len(pending["cell"])]), to_points(pending))


def build_outline_batch(cell_ids: pa.Array, geometries: np.ndarray) -> OutlineBatch:
    """Return the exterior ring of every polygon in `geometries`. Other geometries have no outline."""
    parts, geometry_indices = shapely.get_parts(geometries, return_index=True)
    rings = shapely.get_exterior_ring(parts)
    vertex_counts = shapely.get_num_coordinates(rings)
    has_ring = vertex_counts > 0
    offsets = np.append(0, np.cumsum(vertex_counts[has_ring]))
    return OutlineBatch(cell_ids.take(geometry_indices[has_ring]), offsets, shapely.get_coordinates(rings))


def select_rings(batch: OutlineBatch, mask: np.ndarray) -> OutlineBatch:
    """Return the rings where the boolean `mask` is set."""
    lengths = np.diff(batch.offsets)
    offsets = np.append(0, np.cumsum(lengths[mask]))
    return OutlineBatch(batch.cell_ids.filter(pa.array(mask)), offsets, batch.vertices[np.repeat(mask, lengths)])


def parse_geometries(wkb: pa.Array) -> np.ndarray:
    """Parse well-known binary. A ring that is not closed is closed, and a geometry that is beyond repair is None."""
    return shapely.from_wkb(wkb.to_numpy(zero_copy_only=False), on_invalid="fix")
