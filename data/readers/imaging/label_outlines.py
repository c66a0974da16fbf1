"""Outlines that are traced in a label image, one window at a time."""

from collections.abc import Iterator

import contourpy
import numpy as np
import pandas as pd
import pyarrow as pa
import shapely
from scipy import ndimage

from nichelens.data.imaging.images.pixel_readers import PixelReader, Region, create_chunk_cache
from nichelens.data.imaging.sources import OutlineBatch
from nichelens.data.readers.imaging.outline_tables import build_outline_batch

WINDOW_SIDE_PX = 3072
MARGIN_PX = 512  # a cell that is larger may be cut off at the edge of a window
CHUNK_CACHE_BYTES = 1 << 29
SIMPLIFICATION_PX = 0.5


def iter_label_outlines(reader: PixelReader) -> Iterator[OutlineBatch]:
    """Yield the outline of the largest connected part of each label, in pixel coordinates. Label 0 is background."""
    cache, window_shape = create_chunk_cache(CHUNK_CACHE_BYTES), (WINDOW_SIDE_PX, WINDOW_SIDE_PX)
    for row, column in reader.bounds.iter_grid_indices(window_shape):
        core = reader.bounds.get_block(row, column, window_shape)
        window = reader.bounds.intersect(Region(*np.add(core, [-MARGIN_PX, -MARGIN_PX, MARGIN_PX, MARGIN_PX]).tolist()))
        labels = np.zeros(window.shape, reader.dtype)
        for region, pixels in reader.iter_pixels(window, cache):
            region.relative_to(window).crop(labels)[:] = pixels[0]
        if traced := dict(_trace_window(labels, core.relative_to(window))):
            polygons = shapely.simplify(list(traced.values()), SIMPLIFICATION_PX)
            batch = build_outline_batch(pa.array(list(traced)), polygons)
            yield OutlineBatch(batch.cell_ids, batch.offsets, np.add(batch.vertices, (window.left, window.top)))


def _trace_window(labels: np.ndarray, core: Region) -> Iterator[tuple[str, shapely.Polygon]]:
    """Trace the labels whose bounding boxes start within `core`, so that each is traced in one window."""
    codes, values = pd.factorize(labels.ravel())  # `find_objects` needs small labels
    for value, (rows, columns) in zip(values, ndimage.find_objects(codes.reshape(labels.shape) + 1), strict=True):
        if value and core.top <= rows.start < core.bottom and core.left <= columns.start < core.right:
            mask = np.pad(labels[rows, columns] == value, 1).astype(np.float64)
            # Index 1 of the padded mask is the centre of the box's first pixel.
            origin = columns.start - 0.5, rows.start - 0.5
            rings = contourpy.contour_generator(z=mask).lines(0.5)
            polygons = [shapely.Polygon(np.asarray(ring) + origin) for ring in rings]
            yield str(int(value)), max(polygons, key=lambda polygon: polygon.area)


def read_labels_at(reader: PixelReader, points: np.ndarray) -> np.ndarray:
    """Return the label at each of the n x 2 `points`, or 0 outside the image."""
    cache, labels = create_chunk_cache(CHUNK_CACHE_BYTES), np.zeros(len(points), np.int64)
    for index in np.flatnonzero(((points >= 0) & (points < reader.shape[::-1])).all(axis=1)):
        column, row = points[index].astype(int).tolist()
        labels[index] = next(reader.iter_pixels(Region(row, column, row + 1, column + 1), cache))[1].item()
    return labels
