"""The cells of a SpatialData table, and how their positions relate to the shapes or labels that they annotate."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import shapely

from nichelens.data.imaging.affine import transform_points
from nichelens.data.imaging.images.pixel_readers import PixelReader
from nichelens.data.imaging.images.source_image import open_image_file
from nichelens.data.imaging.sources import OutlineBatch, SourceCells
from nichelens.data.readers.common.import_options import ImportOptions
from nichelens.data.readers.common.raw_dataset import build_id_index
from nichelens.data.readers.formats.anndata_elements import open_anndata
from nichelens.data.readers.formats.h5ad import read_anndata_cells
from nichelens.data.readers.formats.spatialdata_shapes import get_link_column, read_geometries
from nichelens.data.readers.imaging.label_outlines import iter_label_outlines, read_labels_at
from nichelens.data.readers.imaging.outline_tables import GEOMETRIES_PER_BATCH, build_outline_batch
from nichelens.data.readers.imaging.source_cells import compute_outline_centroids, to_arrow_ids
from nichelens.data.readers.imaging.spatialdata_elements import Element
from nichelens.data.readers.imaging.table_streams import encode_text, to_numbers

SAMPLED_SHAPE_COUNT = 256
SAMPLED_LABEL_COUNT = 9  # each costs one chunk


@dataclass(frozen=True, eq=False)
class AnnotatedCells:
    """Rows of a table. `columns` are their metadata, and `positions` are those that the dataset reader gives them."""

    ids: pd.Index
    columns: pd.DataFrame
    positions: np.ndarray | None
    region_key: str | None
    instance_key: str | None

    def select_rows(self, indices: np.ndarray) -> AnnotatedCells:
        positions = None if self.positions is None else self.positions[indices]
        columns = self.columns.iloc[indices]
        return AnnotatedCells(self.ids[indices], columns, positions, self.region_key, self.instance_key)

    def group_by_region(self) -> dict[str, AnnotatedCells]:
        if not (self.region_key and self.instance_key):
            return {}
        names = build_id_index(self.columns[self.region_key]).to_series()
        return {str(name): self.select_rows(np.asarray(rows)) for name, rows in names.groupby(names).indices.items()}

    def get_instance_ids(self, column: str | None = None) -> pd.Index:
        """Return the ids that elements use for the cells: those in `column` if the table has it."""
        name = column if column in self.columns else self.instance_key
        return build_id_index(self.columns[name]) if name else self.ids


def read_annotated_cells(table_path: Path, options: ImportOptions) -> AnnotatedCells:
    with open_anndata(table_path) as root:
        dataset = read_anndata_cells(root, table_path, options.positions)
        region_key, instance_key = (get_link_column(dataset, root, key) for key in ("region_key", "instance_key"))
    positions = None if dataset.positions is None else dataset.positions[:, :2]
    return AnnotatedCells(dataset.cell_ids, dataset.columns, positions, region_key, instance_key)


def open_labels(element: Element) -> PixelReader:
    return open_image_file(element.path).readers[0]


def iter_intrinsic_outlines(element: Element, id_column: str | None = None) -> Iterator[OutlineBatch]:
    """Yield the outlines of a shapes or labels element, with its own ids and coordinates."""
    if element.kind == "labels":
        yield from iter_label_outlines(open_labels(element))
        return
    ids, geometries = read_geometries(element.path, id_column=id_column)
    for start in range(0, len(ids), GEOMETRIES_PER_BATCH):
        rows = slice(start, start + GEOMETRIES_PER_BATCH)
        yield build_outline_batch(to_arrow_ids(ids[rows]), geometries[rows])


@dataclass(frozen=True, eq=False)
class Region:
    """A shapes or labels element with the cells that annotate it, or with all its own cells if there is no table."""

    element: Element
    table: AnnotatedCells | None

    @cached_property
    def table_transform(self) -> np.ndarray | None:
        """The transform from the element to the table's positions, or None if these are in no system of the store."""
        if self.table is None or self.table.positions is None:
            return None
        has_position = np.flatnonzero(np.isfinite(self.table.positions).all(axis=1))
        sample_size = SAMPLED_LABEL_COUNT if self.element.kind == "labels" else SAMPLED_SHAPE_COUNT
        sample = self.table.select_rows(has_position[:: max(1, len(has_position) // sample_size)])
        find_matrix = _find_labels_matrix if self.element.kind == "labels" else _find_shapes_matrix
        return find_matrix(self.element, sample, [np.eye(3), *self.element.matrices.values()])

    @property
    def transform(self) -> np.ndarray:
        """The transform from the element to source coordinates."""
        return np.eye(3) if self.table_transform is None else self.table_transform

    def read_cells(self) -> SourceCells:
        if self.table and self.table.positions is not None and self.table_transform is not None:
            return SourceCells(to_arrow_ids(self.table.ids), self.table.positions)
        if self.element.kind == "labels":
            cells = compute_outline_centroids(iter_intrinsic_outlines(self.element))
        else:
            ids, geometries = read_geometries(self.element.path)
            cells = SourceCells(to_arrow_ids(ids), shapely.bounds(shapely.centroid(geometries))[:, :2])
        cell_ids = IdTranslator(self.table).translate(cells.ids).dictionary_decode()
        return SourceCells(cell_ids.drop_null(), cells.positions[to_numbers(cell_ids.is_valid())])


class IdTranslator:
    """Converts the ids that an element uses to those of the table's rows. Without a table, ids stay as they are."""

    def __init__(self, table: AnnotatedCells | None, column: str | None = None) -> None:
        self._ids = (to_arrow_ids(table.get_instance_ids(column)), to_arrow_ids(table.ids)) if table else None

    def translate(self, ids: pa.Array) -> pa.DictionaryArray:
        """Return the row ids, with null for an id that the table lacks."""
        encoded = encode_text(ids)
        if self._ids is None:
            return encoded
        instance_ids, row_ids = self._ids
        rows = pc.index_in(encoded.dictionary, instance_ids)
        indices = pa.array(np.arange(len(rows), dtype=np.int32), mask=to_numbers(rows.is_null()))
        return pa.DictionaryArray.from_arrays(indices.take(encoded.indices), row_ids.take(rows).fill_null(""))


def _find_shapes_matrix(element: Element, sample: AnnotatedCells, matrices: Sequence[np.ndarray]) -> np.ndarray | None:
    """Return the matrix under which the positions are nearest to their shapes' centroids, unless they miss them."""
    assert sample.positions is not None
    instance_ids = sample.get_instance_ids()
    ids, geometries = read_geometries(element.path, selected_ids=instance_ids)
    is_usable = ~ids.duplicated() & (shapely.get_num_coordinates(geometries) > 0)
    indices = ids[is_usable].get_indexer(instance_ids)
    geometries, positions = geometries[is_usable][indices[indices >= 0]], sample.positions[indices >= 0]
    if not len(geometries):
        return None
    centroids = shapely.get_coordinates(shapely.centroid(geometries))
    errors = [
        np.median(np.hypot(*(transform_points(np.linalg.inv(matrix), positions) - centroids).T)) for matrix in matrices
    ]
    # Circles are stored as their centres, so they must agree up to rounding.
    tolerance = max(np.median(np.sqrt(shapely.area(geometries))) / 4, 1e-5 * np.abs(centroids).max())
    return matrices[errors.index(min(errors))] if min(errors) <= tolerance else None


def _find_labels_matrix(element: Element, sample: AnnotatedCells, matrices: Sequence[np.ndarray]) -> np.ndarray | None:
    """Return the first matrix under which most positions lie on their own labels."""
    assert sample.positions is not None
    reader, instance_ids = open_labels(element), sample.get_instance_ids()
    for matrix in matrices:
        labels = read_labels_at(reader, transform_points(np.linalg.inv(matrix), sample.positions))
        if 2 * (build_id_index(labels) == instance_ids).sum() > len(instance_ids):
            return matrix
    return None
