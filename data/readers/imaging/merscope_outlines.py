"""MERSCOPE outlines, which the files hold for every focal plane. Each cell gets that of its most central plane."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nichelens.data.imaging.sources import OutlineBatch, OutlineSource
from nichelens.data.readers.common.files import open_hdf5, translate_parse_errors
from nichelens.data.readers.imaging.outline_tables import (
    GEOMETRIES_PER_BATCH,
    WKB_BYTES_PER_VERTEX,
    build_outline_batch,
    parse_geometries,
)
from nichelens.data.readers.imaging.table_streams import (
    Batch,
    Column,
    decode_text,
    filter_batch,
    inspect_table,
    iter_table_batches,
    to_numbers,
)

KEY_COLUMNS = {
    "cell": Column(("EntityID",), "text"),
    "plane": Column(("ZIndex",), is_required=False),
    "type": Column(("Type",), "text", is_required=False),
    "parent": Column(("ParentID",), "text", is_required=False),
}
GEOMETRY_COLUMNS = KEY_COLUMNS | {"geometry": Column(("Geometry",), "binary")}
TYPICAL_PLANE_COUNT = 7  # only for the estimate of the size


def build_parquet_outlines(path: Path) -> list[OutlineSource]:
    """Describe a table with one geometry per cell and plane. It has nuclei too if its first rows have any."""
    inspect_table(path, GEOMETRY_COLUMNS)
    first_batch = next(iter_table_batches(path, KEY_COLUMNS, GEOMETRIES_PER_BATCH), None)
    if first_batch is None:
        return []
    # The first rows may all be of one plane, in which case this is too high.
    used_fraction = len(first_batch["cell"].unique()) / len(first_batch["cell"])
    vertex_count = int(used_fraction * path.stat().st_size / WKB_BYTES_PER_VERTEX)
    return [
        OutlineSource(is_nucleus, partial(_iter_central_outlines, path, is_nucleus), vertex_count, (path,))
        for is_nucleus in np.unique(_find_nuclei(first_batch)).tolist()
    ]


def list_plane_outlines(path: Path) -> dict[int, OutlineSource]:
    """Describe the cell outlines of each plane of a table that has several. The vendor counts by these."""
    batches = [batch for batch in iter_table_batches(path, KEY_COLUMNS) if "plane" in batch]
    row_planes = np.concatenate(
        [[], *(np.where(_find_nuclei(batch), np.nan, to_numbers(batch["plane"])) for batch in batches)]
    )
    planes = np.unique(row_planes[np.isfinite(row_planes)]).tolist()
    return {
        int(plane): OutlineSource(False, partial(_iter_row_outlines, path, row_planes == plane, "cell"), 0, (path,))
        for plane in planes
        if len(planes) > 1
    }


def _find_nuclei(batch: Batch) -> np.ndarray:
    """Return which rows are nuclei within a cell. A segmentation of nuclei alone has no parents: they are its cells."""
    if "type" not in batch or "parent" not in batch:
        return np.zeros(len(batch["cell"]), bool)
    is_nucleus = pc.starts_with(decode_text(batch["type"]), "nucle", ignore_case=True).fill_null(False)
    return to_numbers(is_nucleus) & to_numbers(batch["parent"].is_valid())


def _iter_central_outlines(path: Path, is_nucleus: bool) -> Iterator[OutlineBatch]:
    return _iter_row_outlines(path, _select_central_rows(path, is_nucleus), "parent" if is_nucleus else "cell")


def _iter_row_outlines(path: Path, is_selected: np.ndarray, id_key: str) -> Iterator[OutlineBatch]:
    start = 0
    for batch in iter_table_batches(path, GEOMETRY_COLUMNS, GEOMETRIES_PER_BATCH):
        row_count = len(batch["cell"])
        batch, start = filter_batch(batch, is_selected[start : start + row_count]), start + row_count
        with translate_parse_errors(path.name, "outlines"):
            outlines = build_outline_batch(decode_text(batch[id_key]), parse_geometries(batch["geometry"]))
        if len(outlines.cell_ids):
            yield outlines


def _select_central_rows(path: Path, is_nucleus: bool) -> np.ndarray:
    """Return the mask of the rows that hold each entity's plane nearest to the middle of the stack."""
    ids, planes, masks = [], [], []
    for batch in iter_table_batches(path, KEY_COLUMNS):
        ids.append(decode_text(batch["cell"]))
        planes.append(np.nan_to_num(to_numbers(batch["plane"])) if "plane" in batch else np.zeros(len(ids[-1])))
        masks.append((_find_nuclei(batch) == is_nucleus) & to_numbers(ids[-1].is_valid()))
    plane, is_candidate = np.concatenate(planes), np.concatenate(masks)
    codes = to_numbers(pa.chunked_array(ids).fill_null("").dictionary_encode().combine_chunks().indices)
    # The offset breaks the tie between the planes above and below.
    distances = np.where(is_candidate, np.abs(plane - (plane.min() + plane.max()) / 2 + 0.01), np.inf)
    min_distances = np.full(codes.max() + 1, np.inf)
    np.minimum.at(min_distances, codes, distances)
    return is_candidate & (distances == min_distances[codes])


def build_hdf5_outlines(paths: Sequence[Path]) -> OutlineSource:
    """Describe the files of early instrument software, of which each field of view has one."""
    with translate_parse_errors(paths[0].parent.name, "outlines"):
        byte_count = sum(path.stat().st_size for path in paths)

    def read_batches() -> Iterator[OutlineBatch]:
        for path in paths:
            with open_hdf5(path, "MERSCOPE outlines") as file:
                rings = [
                    (cell_id, ring)
                    for cell_id, cell in file.get("featuredata", {}).items()
                    for ring in _read_central_rings(cell)
                ]
            if rings:
                cell_ids, vertices = zip(*rings, strict=True)
                yield OutlineBatch(pa.array(cell_ids), np.cumsum([0, *map(len, vertices)]), np.concatenate(vertices))

    return OutlineSource(False, read_batches, byte_count // (WKB_BYTES_PER_VERTEX * TYPICAL_PLANE_COUNT), tuple(paths))


def _read_central_rings(cell: Any) -> list[np.ndarray]:
    planes = [int(name.removeprefix("zIndex_")) for name in cell if name.startswith("zIndex_")]
    for plane in sorted(planes, key=lambda plane: (abs(plane - max(planes) / 2), plane)):
        polygons = cell[f"zIndex_{plane}"].values()
        rings = [
            np.asarray(polygon["coordinates"], np.float64).reshape(-1, 2)
            for polygon in polygons
            if "coordinates" in polygon
        ]
        if rings := [ring for ring in rings if len(ring)]:
            return rings
    return []
