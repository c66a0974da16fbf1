"""Find the nearest point within a fixed radius by a uniform grid, compiled with numba.

The search for a transform makes millions of queries, for which the grid is several times faster than a k-d tree.
"""

import numba
import numpy as np

MAX_BINS_PER_AXIS = 512  # bounds the memory if the radius is tiny, or if a few points lie far from the others


class NearestPointGrid:
    """An index of `points` (n_points, n_axes) for queries within `radius`. The bins cover the first two axes."""

    def __init__(self, points: np.ndarray, radius: float) -> None:
        self._origin, self._radius = points[:, :2].min(axis=0).astype(float), float(radius)
        self._bin_size = float(max(radius, np.ptp(points[:, :2], axis=0).max() / MAX_BINS_PER_AXIS, 1e-30))
        bins = ((points[:, :2] - self._origin) / self._bin_size).astype(np.int64)
        self._shape = bins.max(axis=0) + 1
        codes = bins[:, 0] * self._shape[1] + bins[:, 1]
        self._order = np.argsort(codes, kind="stable")
        self._starts = np.searchsorted(codes[self._order], np.arange(self._shape.prod() + 1))
        self._points = np.ascontiguousarray(points[self._order], float)

    def find_nearest(self, queries: np.ndarray) -> np.ndarray:
        """Return the index of the nearest point to each of `queries` (..., n_axes), or -1 if none is in the radius."""
        flat_queries = np.ascontiguousarray(queries, float).reshape(-1, queries.shape[-1])
        indices = np.empty(len(flat_queries), np.int64)
        grid = self._origin, self._bin_size, self._shape, self._starts, self._order
        _search_bins(self._points, *grid, self._radius, flat_queries, indices)
        return indices.reshape(queries.shape[:-1])


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _search_bins(
    points: np.ndarray,
    origin: np.ndarray,
    bin_size: float,
    shape: np.ndarray,
    starts: np.ndarray,
    order: np.ndarray,
    radius: float,
    queries: np.ndarray,
    indices: np.ndarray,
) -> None:
    has_z = points.shape[1] > 2
    for query in range(len(queries)):
        x, y, z = queries[query, 0], queries[query, 1], queries[query, -1]
        row, column = (x - origin[0]) / bin_size, (y - origin[1]) / bin_size
        nearest, min_squared_distance = -1, radius**2
        if -1 < row < shape[0] + 1 and -1 < column < shape[1] + 1:
            first_column, stop_column = int(max(column - 1, 0)), int(min(column + 2, shape[1]))
            for bin_row in range(int(max(row - 1, 0)), int(min(row + 2, shape[0]))):
                offset = bin_row * shape[1]
                for point in range(starts[offset + first_column], starts[offset + stop_column]):
                    index = np.uint64(point)
                    squared_distance = (points[index, 0] - x) ** 2 + (points[index, 1] - y) ** 2
                    if has_z:
                        squared_distance += (points[index, 2] - z) ** 2
                    nearest = point if squared_distance < min_squared_distance else nearest
                    min_squared_distance = min(squared_distance, min_squared_distance)
        indices[query] = order[nearest] if nearest >= 0 else -1
