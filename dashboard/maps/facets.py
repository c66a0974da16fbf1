"""The cells of a map as points on one plane, and the queries for them by viewport, pointer and lasso."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import shapely

from nichelens.dashboard.maps.point_index import PointIndex
from nichelens.data.core.spatial_bins import expand_ranges
from nichelens.data.runtime.errors import NichelensError

type Viewport = tuple[float, float, float, float]  # left, right, bottom and top, in plane coordinates

NO_FACET = 2**16 - 1
MAX_INDEXED_FRACTION = 0.05  # of the points; a scan of all is faster than sorting more
# A point-in-polygon test of every cell could take minutes for a polygon beyond these limits.
MAX_LASSO_VERTICES = 10_000
MAX_LASSO_CROSSINGS = 100
MAX_COORDINATE = 1e30  # below the float32 limit


@dataclass(frozen=True)
class Facet:
    """One section, or one group of its cells, and its rigid transform onto the plane."""

    title: str
    section_index: int
    rotation: np.ndarray  # orthogonal 2 x 2 matrix; may include a reflection
    translation: np.ndarray
    title_position: tuple[float, float]
    bounds: Viewport | None = None  # images and transcripts are clipped to it; None for the only facet of a grid

    @property
    def matrix(self) -> np.ndarray:
        """The 3 x 3 matrix of `to_plane`, for column vectors."""
        return np.vstack([np.column_stack([self.rotation.T, self.translation]), [0, 0, 1]])

    def to_plane(self, positions: np.ndarray) -> np.ndarray:
        """Convert n x 2 section coordinates to plane coordinates."""
        return positions @ self.rotation + self.translation

    def to_section(self, points: np.ndarray) -> np.ndarray:
        """Convert n x 2 plane coordinates to section coordinates."""
        return (points - self.translation) @ self.rotation.T


@dataclass(frozen=True, eq=False)
class FacetGrid:
    """The cells of all facets as points on one plane.

    Attributes
    ----------
    key
        Cache key of the grid.
    plane_id
        Grids with equal ids have the same plane coordinates, so they can share a viewport. URLs store it.
    cell_indices
        The cell of each point. The order is random, so that no group is always drawn on top of another.
    facet_indices
        The index into `facets` of each point.
    x, y
        The plane coordinates of each point, as float32.
    facets
        The facets in row-major order.
    viewport
        The viewport that contains all facets, their titles and a scale bar.
    cell_spacing
        The typical distance between neighbouring cells.
    """

    key: str
    plane_id: str
    cell_indices: np.ndarray
    facet_indices: np.ndarray
    x: np.ndarray
    y: np.ndarray
    facets: tuple[Facet, ...]
    viewport: Viewport
    cell_spacing: float

    @cached_property
    def point_index(self) -> PointIndex:
        return PointIndex.from_points(self.x, self.y, self.cell_indices)

    @cached_property
    def _cell_facets(self) -> np.ndarray:
        """The facet of each cell up to the last one in the grid, followed by `NO_FACET`."""
        cell_facets = np.full(self.cell_indices.max(initial=0) + 2, NO_FACET, np.uint16)
        cell_facets[self.cell_indices] = self.facet_indices
        return cell_facets

    @cached_property
    def _cell_points(self) -> np.ndarray:
        cell_points = np.zeros(len(self._cell_facets), np.int32)
        cell_points[self.cell_indices] = np.arange(len(self.cell_indices), dtype=np.int32)
        return cell_points

    def find_points(self, cell_indices: np.ndarray) -> np.ndarray:
        """Return the ascending indices of the points of cells that the grid shows."""
        return np.sort(self._cell_points[cell_indices]) if len(cell_indices) else cell_indices

    def find_facets(self, cell_indices: np.ndarray) -> np.ndarray:
        """Return the index of the facet that shows each cell, or `NO_FACET` for -1 and for a cell that none shows."""
        return self._cell_facets[np.minimum(cell_indices, len(self._cell_facets) - 1)]

    def find_points_in_viewport(self, viewport: Viewport) -> np.ndarray:
        """Return the ascending indices of the points within `viewport`. `cell_indices` maps them to cells."""
        left, right, bottom, top = (np.float32(np.clip(edge, -MAX_COORDINATE, MAX_COORDINATE)) for edge in viewport)

        def contains_points(x: np.ndarray, y: np.ndarray) -> np.ndarray:
            return (x >= left) & (x <= right) & (y >= bottom) & (y <= top)

        index = self.point_index
        starts, stops = index.find_ranges((float(left), float(right), float(bottom), float(top))).T
        if (stops - starts).sum() > MAX_INDEXED_FRACTION * len(self.x):
            return np.flatnonzero(contains_points(self.x, self.y))
        entries = expand_ranges(starts, stops)
        return np.sort(index.points[entries[contains_points(index.x[entries], index.y[entries])]])

    def find_nearest_cell(self, x: float, y: float, max_distance: float) -> int | None:
        """Return the cell nearest to a plane position, or None if none is within `max_distance` on both axes."""
        points = self.find_points_in_viewport((x - max_distance, x + max_distance, y - max_distance, y + max_distance))
        if not len(points):
            return None
        return int(self.cell_indices[points[np.hypot(self.x[points] - x, self.y[points] - y).argmin()]])

    def find_cells_in_polygon(self, polygon: np.ndarray) -> np.ndarray:
        """Return the indices of the cells within `polygon`, which has n x 2 plane coordinates."""
        if polygon.ndim != 2 or polygon.shape[1] != 2 or not (np.abs(polygon) < MAX_COORDINATE).all():
            raise NichelensError("The lasso is not a list of points on the map. Draw it again.")
        if len(polygon) > MAX_LASSO_VERTICES:
            raise NichelensError(f"The lasso has {len(polygon):,} points; the limit is {MAX_LASSO_VERTICES:,}.")
        (left, bottom), (right, top) = polygon.min(axis=0), polygon.max(axis=0)
        points = self.find_points_in_viewport((left, right, bottom, top))
        if (crossing_count := _count_crossings(polygon, self.y[points])) > MAX_LASSO_CROSSINGS:
            raise NichelensError(f"The lasso passes its cells {crossing_count:.0f} times. Draw a simpler one.")
        is_inside = shapely.contains_xy(shapely.Polygon(polygon), self.x[points], self.y[points])
        return self.cell_indices[points[is_inside]]


def _count_crossings(polygon: np.ndarray, cell_y: np.ndarray) -> float:
    """Return the mean number of edges at a cell's height, which determines the cost of testing that cell."""
    sample_y = np.sort(cell_y[:1000])  # the cells are in random order
    bottoms, tops = np.sort([polygon[:, 1], np.roll(polygon[:, 1], 1)], axis=0)
    return (np.searchsorted(sample_y, tops, "right") - np.searchsorted(sample_y, bottoms)).sum() / max(len(sample_y), 1)
