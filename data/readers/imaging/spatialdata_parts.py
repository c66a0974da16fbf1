"""The outlines and transcripts of one region of a SpatialData store."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice

import numpy as np
import pyarrow as pa

from nichelens.data.imaging.affine import transform_points
from nichelens.data.imaging.sources import OutlineBatch, OutlineSource, SourceCells, TranscriptBatch, TranscriptSource
from nichelens.data.readers.formats.spatialdata_shapes import has_polygons
from nichelens.data.readers.imaging.outline_tables import WKB_BYTES_PER_VERTEX, select_rings
from nichelens.data.readers.imaging.source_cells import measure_cell_distances
from nichelens.data.readers.imaging.spatialdata_elements import Element
from nichelens.data.readers.imaging.spatialdata_regions import (
    IdTranslator,
    Region,
    iter_intrinsic_outlines,
    open_labels,
)
from nichelens.data.readers.imaging.table_streams import Column
from nichelens.data.readers.imaging.transcript_tables import QUALITY_COLUMN, build_transcript_source
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.store.filesystem import get_directory_size, is_directory, walk_files

NUCLEUS_NAME_PATTERN = re.compile(r"nucle", re.IGNORECASE)
CELL_NAME_PATTERN = re.compile(r"cell|boundar|segment|polygon", re.IGNORECASE)
LABEL_PIXELS_PER_VERTEX = 100  # only for the estimate of the size
MAX_PROBED_BATCHES = 8
MIN_VERIFIED_CELLS = 10
MAX_DISTANCE_IN_SPACINGS = 3  # from a cell to its outline or transcripts
MAX_DISTANCE_IN_EXTENTS = 0.25  # random pairs of cells are about 0.4 extents apart


def get_element_transform(element: Element, region: Region) -> np.ndarray:
    """Return the transform from an element that shares a coordinate system with `region` to source coordinates."""
    to_region = element.find_transform_to(region.element)
    assert to_region is not None
    return region.transform @ to_region


def select_outline_elements(region: Region, elements: Sequence[Element]) -> dict[bool, Element]:
    """Return the element of the cells (key False) and of the nuclei (key True): polygons, or else a label image."""
    is_grid = region.table is not None and "array_row" in region.table.columns  # each bin is one pixel of its labels
    selected: dict[bool, Element] = {}
    for element in sorted(
        elements,
        key=lambda element: (
            element.kind != "shapes",
            element is not region.element,
            "cell_boundaries" not in element.name,
        ),
    ):
        is_region = element is region.element
        is_nucleus = not is_region and bool(NUCLEUS_NAME_PATTERN.search(element.name))
        if is_nucleus in selected or not (
            is_region or (not is_grid and (is_nucleus or CELL_NAME_PATTERN.search(element.name)))
        ):
            continue
        if (element.kind == "labels" and not is_grid) or (element.kind == "shapes" and has_polygons(element.path)):
            selected[is_nucleus] = element
    return selected


def build_outline_source(region: Region, element: Element, *, is_nucleus: bool) -> OutlineSource:
    transform = get_element_transform(element, region)
    # A Xenium store numbers its labels and nuclei apart from its cells. Columns with these names link them.
    shapes_column = None if element is region.element else "cell_id"
    table_column = element.name if shapes_column and element.kind == "labels" else shapes_column

    def iter_batches() -> Iterator[OutlineBatch]:
        translator = IdTranslator(region.table, table_column)
        for batch in iter_intrinsic_outlines(element, shapes_column):
            cell_ids = translator.translate(batch.cell_ids).dictionary_decode()
            batch = OutlineBatch(cell_ids, batch.offsets, transform_points(transform, batch.vertices))
            if cell_ids.null_count < len(cell_ids):
                yield select_rings(batch, cell_ids.is_valid().to_numpy(zero_copy_only=False))

    def read_batches() -> Iterator[OutlineBatch]:
        batches = iter_batches()
        first = next(batches, None)
        if first is None or not (
            element is region.element
            or _are_near_cells(region.read_cells(), first.cell_ids, first.vertices[first.offsets[:-1]])
        ):
            raise NichelensError(f"The ids of {element.kind}/{element.name} are not those of the table's cells.")
        yield from chain([first], batches)

    if element.kind == "labels":
        vertex_count = int(np.prod(open_labels(element).shape)) // LABEL_PIXELS_PER_VERTEX
    else:
        vertex_count = get_directory_size(element.path) // WKB_BYTES_PER_VERTEX
    return OutlineSource(is_nucleus, read_batches, vertex_count, (element.path,))


def select_points_element(elements: Sequence[Element]) -> Element | None:
    """Return the points that have a gene, preferring those that are called transcripts."""
    candidates = [element for element in elements if element.kind == "points" and _get_key(element, "feature_key")]
    return min(candidates, key=lambda element: "transcript" not in element.name.lower(), default=None)


def _get_key(element: Element, key: str) -> str | None:
    value = (element.attributes.get("spatialdata_attrs") or {}).get(key)
    return value if isinstance(value, str) else None


def build_points_source(region: Region, element: Element, *, has_cell_ids: bool = True) -> TranscriptSource:
    """Describe the transcripts of `element`. Their cell ids are dropped if they are those of another segmentation."""
    id_column = _get_key(element, "instance_key") or (region.table and region.table.instance_key) or "cell_id"
    columns = {"x": Column(("x",)), "y": Column(("y",)), "quality": QUALITY_COLUMN}
    columns["gene"] = Column((_get_key(element, "feature_key") or "",), "text")
    if has_cell_ids:
        columns["cell"] = Column((id_column,), "text", is_required=False)
    path = element.path / "points.parquet"
    paths = sorted(file for file in walk_files(path) if file.suffix == ".parquet") if is_directory(path) else [path]
    source, transform = build_transcript_source(paths, columns), get_element_transform(element, region)

    def iter_batches() -> Iterator[TranscriptBatch]:
        translator = IdTranslator(region.table, id_column)
        for batch in source.read_batches():
            x, y = transform_points(transform, np.column_stack([batch.x, batch.y])).T
            yield TranscriptBatch(
                x, y, batch.genes, None if batch.cell_ids is None else translator.translate(batch.cell_ids)
            )

    def read_batches() -> Iterator[TranscriptBatch]:
        assigned = (
            batch
            for batch in islice(iter_batches(), MAX_PROBED_BATCHES)
            if batch.cell_ids is not None and batch.cell_ids.null_count < len(batch.x)
        )
        probe = next(assigned, None)
        has_valid_ids = probe and _are_near_cells(
            region.read_cells(), probe.cell_ids, np.column_stack([probe.x, probe.y])
        )
        for batch in iter_batches():
            yield batch if has_valid_ids else replace(batch, cell_ids=None)

    return replace(source, read_batches=read_batches)


def _are_near_cells(cells: SourceCells, ids: pa.Array, points: np.ndarray) -> bool:
    """Return whether `points` lie at the cells with their `ids`. Integer ids of two segmentations match by chance."""
    positions = cells.positions[np.isfinite(cells.positions).all(axis=1)]
    if not len(distances := measure_cell_distances(cells, ids, points)):
        return False
    extent = np.hypot(*np.ptp(positions, axis=0))
    limit = extent * min(MAX_DISTANCE_IN_SPACINGS / len(positions) ** 0.5, MAX_DISTANCE_IN_EXTENTS)
    return len(positions) < MIN_VERIFIED_CELLS or bool(np.median(distances) <= limit)
