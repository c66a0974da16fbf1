"""An approximate nearest-neighbour search in the embedding of a pair-distance layout, compiled with numba.

In eight dimensions a k-d tree prunes little, and visiting its nodes costs more than computing distances. Here the tree
only divides the cells into small leaves. A few adjacent leaves are then compared with all cells of the nearest leaves.
The search is exact in a specimen of up to `N_CANDIDATES` cells.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numba
import numpy as np
from scipy.spatial import KDTree

from nichelens.data.core.groups import Groups
from nichelens.data.core.neighbours.search import NeighbourBlock
from nichelens.data.runtime.parallel import prefetch_map
from nichelens.models.remap.model.distance_embedding import EMBEDDING_DIMENSIONS
from nichelens.models.remap.model.selection import create_selection_buffers, select_smallest_keys
from nichelens.models.remap.model.tile_kernels import FAST_MATH

MAX_LEAF_SIZE = 16  # cells
LEAVES_PER_GROUP = 4  # leaves that share their candidates
LEAVES_PER_BLOCK = 256
N_CANDIDATES = 6144
CHUNK_SIZE, QUERY_BATCH_SIZE = 512, 16  # a chunk of candidates stays in the first-level cache for a batch of queries
_INFINITE_KEY = np.float32(np.inf).view(np.int32)


class _Leaves(NamedTuple):
    """The cells of one specimen in the leaves of a balanced k-d tree."""

    cells: np.ndarray  # cell indices, in leaf order
    coordinates: np.ndarray  # shape (EMBEDDING_DIMENSIONS, n_cells), in leaf order; unused dimensions are zero
    starts: np.ndarray  # each leaf's first index in `cells`, followed by the cell count
    centroids: np.ndarray  # shape (EMBEDDING_DIMENSIONS, n_leaves)


def find_embedding_neighbours(points: np.ndarray, specimens: Groups, k: int) -> Iterator[NeighbourBlock]:
    """Yield about the `k` nearest neighbours of each of the finite `points` (n_cells, n_dimensions) in its specimen.

    `points` have at most `EMBEDDING_DIMENSIONS` dimensions.
    """

    def iter_blocks() -> Iterator[tuple[_Leaves, int, int]]:
        members = filter(len, specimens.iter_members())
        for leaves in prefetch_map(_build_leaves, ((cell_indices, points) for cell_indices in members)):
            for first_leaf in range(0, len(leaves.starts) - 1, LEAVES_PER_BLOCK):
                yield leaves, first_leaf, k

    return prefetch_map(_search_block, iter_blocks())


def _build_leaves(cell_indices: np.ndarray, all_points: np.ndarray) -> _Leaves:
    points, starts = all_points.take(cell_indices, axis=0), np.array([0, len(cell_indices)])
    # SciPy's balanced tree splits at medians, so repeatedly halving its point order gives its nodes.
    order = KDTree(points, MAX_LEAF_SIZE // 2, compact_nodes=False).indices
    while np.diff(starts).max() > MAX_LEAF_SIZE:
        starts = np.sort(np.concatenate([starts, (starts[:-1] + starts[1:]) // 2]))
    coordinates = np.zeros((EMBEDDING_DIMENSIONS, len(points)), np.float32)
    coordinates[: points.shape[1]] = (points - points.mean(axis=0))[order].T
    centroids = np.add.reduceat(coordinates, starts[:-1], axis=1) / np.diff(starts).astype(np.float32)
    return _Leaves(cell_indices[order].astype(np.int32), coordinates, starts, centroids)


def _search_block(leaves: _Leaves, first_leaf: int, k: int) -> NeighbourBlock:
    """Return the neighbours of the cells in the `LEAVES_PER_BLOCK` leaves from `first_leaf` on."""
    n_leaves = len(leaves.starts) - 1
    stop_leaf = min(first_leaf + LEAVES_PER_BLOCK, n_leaves)
    cells = leaves.cells[leaves.starts[first_leaf] : leaves.starts[stop_leaf]]
    indices, distances = np.full((len(cells), k), -1, np.int32), np.full((len(cells), k), np.inf, np.float32)
    nearest_leaves = np.empty(min(n_leaves, -(-N_CANDIDATES * n_leaves // len(leaves.cells))), np.int32)
    capacity = len(nearest_leaves) * MAX_LEAF_SIZE
    _search_leaves(
        *leaves,
        first_leaf,
        stop_leaf,
        LEAVES_PER_GROUP,
        nearest_leaves,
        np.empty(capacity, np.int32),
        np.empty((EMBEDDING_DIMENSIONS, capacity), np.float32),
        np.empty((QUERY_BATCH_SIZE, max(capacity, n_leaves)), np.float32),
        create_selection_buffers(max(capacity, n_leaves)),
        indices,
        distances,
    )
    return NeighbourBlock(cells, indices, np.sqrt(distances, out=distances))


@numba.njit(cache=True, nogil=True)
def _search_leaves(
    cells: np.ndarray,
    coordinates: np.ndarray,
    starts: np.ndarray,
    centroids: np.ndarray,
    first_leaf: int,
    stop_leaf: int,
    group_size: int,
    nearest_leaves: np.ndarray,
    candidate_cells: np.ndarray,
    candidate_coordinates: np.ndarray,
    batch_distances: np.ndarray,
    buffers: np.ndarray,
    indices: np.ndarray,
    squared_distances: np.ndarray,
) -> None:
    """Fill `indices` and `squared_distances` for the leaves `first_leaf:stop_leaf`. The arrays between are scratch."""
    batch_keys = batch_distances.view(np.int32)  # as integers, non-negative floats have the same order
    n_leaves, leaf_keys = len(starts) - 1, buffers[0][: len(starts) - 1]
    for group_start in range(first_leaf, stop_leaf, group_size):
        group_stop = min(group_start + group_size, stop_leaf)
        _compute_distances(centroids, group_start, group_stop, centroids, n_leaves, batch_distances)
        for leaf in range(n_leaves):
            leaf_keys[leaf] = _INFINITE_KEY
        for member in range(group_stop - group_start):
            for leaf in range(n_leaves):
                leaf_keys[leaf] = min(leaf_keys[leaf], batch_keys[member, leaf])
        for leaf in range(group_start, group_stop):  # the group's own cells become the first candidates, in order
            leaf_keys[leaf] = leaf - group_stop
        select_smallest_keys(leaf_keys, nearest_leaves, buffers)
        count = 0
        for leaf in nearest_leaves:
            for row in range(np.uint64(starts[leaf]), np.uint64(starts[leaf + 1])):
                candidate_cells[np.uint64(count)] = cells[row]
                for axis in range(EMBEDDING_DIMENSIONS):
                    candidate_coordinates[axis, np.uint64(count)] = coordinates[axis, row]
                count += 1
        for batch_start in range(starts[group_start], starts[group_stop], QUERY_BATCH_SIZE):
            batch_stop = min(batch_start + QUERY_BATCH_SIZE, starts[group_stop])
            _compute_distances(coordinates, batch_start, batch_stop, candidate_coordinates, count, batch_distances)
            for query in range(batch_start, batch_stop):
                member, output_row = query - batch_start, query - starts[first_leaf]
                batch_keys[member, query - starts[group_start]] = _INFINITE_KEY
                columns = indices[output_row][: count - 1]
                if count > 1:
                    select_smallest_keys(batch_keys[member][:count], columns, buffers)
                for rank in range(len(columns)):
                    column = np.uint64(columns[rank])
                    columns[rank] = candidate_cells[column]
                    squared_distances[output_row, rank] = batch_distances[member, column]


@numba.njit(fastmath=FAST_MATH)
def _compute_distances(
    queries: np.ndarray, start: int, stop: int, points: np.ndarray, n_points: int, squared_distances: np.ndarray
) -> None:
    """Write the squared distances between the columns `queries[:, start:stop]` and `points[:, :n_points]`."""
    for chunk_start in range(0, n_points, CHUNK_SIZE):
        for query in range(start, stop):
            x0, x1, x2, x3 = queries[0, query], queries[1, query], queries[2, query], queries[3, query]
            x4, x5, x6, x7 = queries[4, query], queries[5, query], queries[6, query], queries[7, query]
            row = np.uint64(query - start)
            for point in range(np.uint64(chunk_start), np.uint64(min(chunk_start + CHUNK_SIZE, n_points))):
                squared_distances[row, point] = (
                    ((points[0, point] - x0) ** 2 + (points[1, point] - x1) ** 2)
                    + ((points[2, point] - x2) ** 2 + (points[3, point] - x3) ** 2)
                    + ((points[4, point] - x4) ** 2 + (points[5, point] - x5) ** 2)
                    + ((points[6, point] - x6) ** 2 + (points[7, point] - x7) ** 2)
                )
