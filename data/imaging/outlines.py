"""The store of the outlines of cells or nuclei: memory-mapped rings in spatial order.

A vertex is two uint16 fractions of its ring's bounding box, so its precision does not depend on the size of the slide.
"""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import msgspec
import numpy as np

from nichelens.data.core.spatial_bins import BinLayout, expand_ranges, sort_into_bins
from nichelens.data.imaging.affine import Bounds
from nichelens.data.imaging.outline_rings import VERTEX_STEPS, Rings, encode_rings
from nichelens.data.imaging.outline_search import contains_point, find_topmost_rings
from nichelens.data.imaging.sources import CellIndexLookup, OutlineSource
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.formatting import format_count, pluralize
from nichelens.data.runtime.memory_cache import MemoryCache
from nichelens.data.runtime.progress import Progress
from nichelens.data.store.atomic_io import (
    find_corrupt_file,
    get_directory_signature,
    read_mapped_array,
    to_json_value,
    translate_read_errors,
    write_json,
)

HEADER_FILE = "outlines.json"
ARRAY_NAMES = "vertices", "vertex_offsets", "ring_bounds", "ring_cells", "bin_offsets", "cell_rings", "cell_offsets"
MAX_EXTENT_RATIO = 100  # to the 90th percentile; a larger ring has a stray vertex, or encloses the background
N_UNINDEXED_RINGS = 32  # the largest rings stay outside the bins, where they would widen every query
VERTICES_PER_BLOCK = 2**21
ESTIMATED_BYTES_PER_VERTEX = 7  # 4 for itself, and its share of a ring with 13 vertices

_STORE_CACHE = MemoryCache["StoredOutlines"](capacity=256)


class OutlineHeader(msgspec.Struct, frozen=True):
    """`max_indexed_extent` bounds the sides of the rings in `bins`, which index the centres of their bounding boxes."""

    bins: BinLayout = msgspec.field(name="bins")
    max_indexed_extent: float = msgspec.field(name="max_indexed_extent")
    typical_diameter: float = msgspec.field(name="typical_diameter")


@dataclass(frozen=True, eq=False)
class StoredOutlines:
    """Rings in source coordinates. Cells are imported cells.

    Attributes
    ----------
    vertices, vertex_offsets
        Ring i has the encoded vertices from `vertex_offsets[i]` up to `vertex_offsets[i + 1]`.
    ring_bounds, ring_cells
        The minimum x and y and the maximum x and y of each ring, and its cell.
    bin_offsets
        The first ring of each bin. The rings from the last offset onwards are in no bin.
    cell_rings, cell_offsets
        Cell i has the `cell_rings` from `cell_offsets[i]` up to `cell_offsets[i + 1]`.
    """

    header: OutlineHeader
    vertices: np.ndarray
    vertex_offsets: np.ndarray
    ring_bounds: np.ndarray
    ring_cells: np.ndarray
    bin_offsets: np.ndarray
    cell_rings: np.ndarray
    cell_offsets: np.ndarray

    @property
    def geometry(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The arrays from which compiled code decodes a ring."""
        return self.ring_bounds, self.vertex_offsets, self.vertices

    def has_outline(self, cells: np.ndarray) -> np.ndarray:
        return self.cell_offsets[cells + 1] > self.cell_offsets[cells]

    def get_rings(self, imported_cell: int) -> list[np.ndarray]:
        """Return the n x 2 vertices of each ring of a cell. The first vertex is not repeated."""
        start, stop = self.cell_offsets[imported_cell : imported_cell + 2]
        return [self._decode_ring(ring) for ring in self.cell_rings[start:stop]]

    def find_rings(self, bounds: Bounds) -> np.ndarray:
        """Return the rings whose bounding boxes intersect `bounds`, in the order of drawing: the largest is first."""
        (x0, y0, x1, y1), margin = bounds, self.header.max_indexed_extent / 2
        ranges = self.header.bins.find_ranges(self.bin_offsets, (x0 - margin, y0 - margin, x1 + margin, y1 + margin))
        rings = expand_ranges(*np.concatenate([ranges, [[self.bin_offsets[-1], len(self.ring_cells)]]]).T)
        min_x, min_y, max_x, max_y = self.ring_bounds.take(rings, axis=0).astype(float).T
        is_included = (max_x >= x0) & (min_x <= x1) & (max_y >= y0) & (min_y <= y1)
        return rings[is_included][np.argsort(((min_x - max_x) * (max_y - min_y))[is_included], kind="stable")]

    def list_cells_at(self, x: float, y: float) -> list[int]:
        """Return the cell of each ring that contains a position, from the topmost ring downwards."""
        rings = self.find_rings((x, y, x, y))[::-1].tolist()
        return [
            int(self.ring_cells[ring]) for ring in rings if contains_point(*self.geometry, ring, float(x), float(y))
        ]

    def find_cell(self, x: float, y: float) -> int | None:
        """Return the cell of the topmost ring that contains a position, if any."""
        return next(iter(self.list_cells_at(x, y)), None)

    def find_cells(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return what `find_cell` does for each position as int32, with -1 for a position outside all rings."""
        x, y, bins, margin = (
            np.array(x, float),
            np.array(y, float),
            self.header.bins,
            self.header.max_indexed_extent / 2,
        )
        columns, rows = (
            [find(axis - margin), find(axis + margin)] for find, axis in ((bins.find_columns, x), (bins.find_rows, y))
        )
        rings = find_topmost_rings(*self.geometry, self.bin_offsets, bins.n_columns, np.array(columns + rows), x, y)
        return np.where(rings >= 0, self.ring_cells[rings], np.int32(-1))

    def _decode_ring(self, ring: int) -> np.ndarray:
        minimum, maximum = self.ring_bounds[ring].astype(float).reshape(2, 2)
        fractions = self.vertices[self.vertex_offsets[ring] : self.vertex_offsets[ring + 1]] / VERTEX_STEPS
        return minimum + fractions * (maximum - minimum)


def estimate_outline_bytes(source: OutlineSource) -> int:
    return source.estimated_vertex_count * ESTIMATED_BYTES_PER_VERTEX


def write_outlines(
    directory: Path, source: OutlineSource, *, find_cells: CellIndexLookup, n_cells: int, progress: Progress
) -> list[str]:
    """Store the outlines of the `n_cells` imported cells in `directory`, and return notes on what was left out.

    Only the table of the rings is held in memory. Raise NichelensError if no cell has a valid outline.
    """
    noun = "nucleus outline" if source.is_nucleus else "cell outline"
    tables, unknown_ids, unknown_count, known_count, vertex_count = [], list[str](), 0, 0, 0
    with tempfile.TemporaryFile(dir=directory) as vertex_file:
        for batch in source.read_batches():
            cells = find_cells(batch.cell_ids)
            unknown_ids = unknown_ids or batch.cell_ids.take(np.flatnonzero(cells < 0)[:3]).to_pylist()
            unknown_count += int(np.sum(cells < 0))
            known_count += int(np.sum(cells >= 0))
            table, vertices = encode_rings(cells, batch.offsets, batch.vertices)
            tables.append(table)
            vertex_file.write(vertices.tobytes())
            vertex_count += len(batch.vertices)
            progress.report_fraction(0.8 * min(vertex_count / max(source.estimated_vertex_count, 1), 1))
        if unknown_count and not known_count:
            raise NichelensError(
                f"No {noun} belongs to a cell of the dataset. The outlines have cell ids such as "
                f"{format_choices(unknown_ids)}. Use the files of the segmentation that the dataset was imported from."
            )
        if not (valid_count := sum(len(table.cells) for table in tables)):
            raise NichelensError(f"The source has no {noun} with an area and at least three finite vertices.")
        rings = Rings(*map(np.concatenate, zip(*tables, strict=True)))
        stored_cells = _write_store(directory, rings, vertex_file, n_cells)
    progress.report_fraction(1.0)

    counts_by_reason = {
        "the cell id is not in the dataset": unknown_count,
        "the polygon has no area or an invalid vertex": known_count - valid_count,
        f"the polygon is over {MAX_EXTENT_RATIO} times as wide as the others": valid_count - len(stored_cells),
    }
    return [
        f"{format_count(count, noun)} {pluralize(count, 'was', 'were')} left out, because {reason}."
        for reason, count in counts_by_reason.items()
        if count
    ]


def open_outlines(directory: Path) -> StoredOutlines:
    """Return the store in `directory`, which all threads share. Raise NichelensError if it is missing or damaged."""
    return _STORE_CACHE.get_or_create((directory, get_directory_signature(directory)), lambda: read_outlines(directory))


def _write_store(directory: Path, rings: Rings, vertex_file: IO[bytes], n_cells: int) -> np.ndarray:
    """Write `rings` in spatial order, without the oversized ones. Return the cell of each stored ring."""
    extents = (rings.bounds[:, 2:].astype(float) - rings.bounds[:, :2]).max(axis=1)
    is_retained = extents <= MAX_EXTENT_RATIO * np.quantile(extents, 0.9, method="lower")
    max_indexed_extent = float(np.sort(extents[is_retained])[-N_UNINDEXED_RINGS - 1 :][0])
    indexed_rings = np.flatnonzero(extents <= max_indexed_extent)
    x, y = (
        (rings.bounds[indexed_rings, axis].astype(float) + rings.bounds[indexed_rings, axis + 2]) / 2 for axis in (0, 1)
    )
    layout, bin_offsets, order = sort_into_bins(x, y)
    order = np.concatenate([indexed_rings[order], np.flatnonzero(is_retained & (extents > max_indexed_extent))])

    ring_cells, vertex_counts = rings.cells[order], rings.vertex_counts[order]
    arrays = {
        "vertex_offsets": np.concatenate([[0], np.cumsum(vertex_counts)]),
        "ring_bounds": rings.bounds[order],
        "ring_cells": ring_cells,
        "bin_offsets": bin_offsets,
        "cell_rings": np.argsort(ring_cells, kind="stable").astype(np.int32),
        "cell_offsets": np.concatenate([[0], np.cumsum(np.bincount(ring_cells, minlength=n_cells))]).astype(np.int32),
    }
    for name, array in arrays.items():
        np.save(directory / f"{name}.npy", array)
    _write_vertices(directory / "vertices.npy", vertex_file, np.cumsum(rings.vertex_counts)[order], vertex_counts)

    cell_areas = np.zeros(n_cells, np.float32)  # of each cell's largest ring, so that fragments do not count
    np.maximum.at(cell_areas, ring_cells, rings.areas[order])
    typical_diameter = 2 * (float(np.median(cell_areas[np.diff(arrays["cell_offsets"]) > 0])) / np.pi) ** 0.5
    write_json(directory / HEADER_FILE, to_json_value(OutlineHeader(layout, max_indexed_extent, typical_diameter)))
    return ring_cells


def _write_vertices(path: Path, vertex_file: IO[bytes], stops: np.ndarray, counts: np.ndarray) -> None:
    """Copy the `counts` vertices before each of `stops` from `vertex_file` to a `.npy` file, block by block."""
    vertex_file.flush()
    vertices = np.memmap(vertex_file, np.uint32, "r")  # one element for each pair of coordinates
    block_starts = np.flatnonzero(np.diff(np.cumsum(counts) // VERTICES_PER_BLOCK)) + 1
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<u2", "fortran_order": False, "shape": (int(counts.sum()), 2)}
        )
        for block_stops, block_counts in zip(
            np.split(stops, block_starts), np.split(counts, block_starts), strict=True
        ):
            file.write(vertices[expand_ranges(block_stops - block_counts, block_stops)].tobytes())


def read_outlines(directory: Path) -> StoredOutlines:
    """Map and verify the store in `directory`, bypassing the cache of `open_outlines`."""
    if corrupt_path := find_corrupt_file(directory):
        with translate_read_errors(corrupt_path):
            raise ValueError("it differs from the file that was written")
    with translate_read_errors(directory / HEADER_FILE):
        header = msgspec.json.decode((directory / HEADER_FILE).read_bytes(), type=OutlineHeader)
    store = StoredOutlines(header, **{name: read_mapped_array(directory / f"{name}.npy") for name in ARRAY_NAMES})
    # Large files have no verified checksum, and compiled code follows these indices without checking them.
    n_rings = len(store.ring_cells)
    for name, limit in (
        ("vertex_offsets", len(store.vertices)),
        ("ring_cells", len(store.cell_offsets) - 2),
        ("bin_offsets", n_rings),
        ("cell_rings", n_rings - 1),
    ):
        indices = getattr(store, name)
        with translate_read_errors(directory / f"{name}.npy"):
            if indices.min() < 0 or indices.max() > limit:
                raise ValueError("it has indices that are out of range")
    return store
