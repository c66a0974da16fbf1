"""An exact k-nearest-neighbour search in up to three dimensions, compiled with numba.

SciPy's search maintains a heap per query, which is slow for large k. This search visits the queries in tree order, so
that the previous query's k-th distance predicts a bound. The queries of one leaf share a list of nearby points, and
each sorts those within its bound once. A query for which the prediction fails traverses the tree by itself.
`benchmarks/neighbours.py` compares the two searches.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numba
import numpy as np
from scipy.spatial import KDTree

from nichelens.data.runtime.hashing import compute_digest
from nichelens.data.runtime.memory_cache import MemoryCache
from nichelens.data.runtime.parallel import prefetch_map

MAX_LEAF_SIZE = 16  # points
MAX_BLOCK_ENTRIES = 400_000  # n_queries * k per call of the kernel, small enough for the CPU cache
MAX_STACK_SIZE = 64  # nodes; the traversal holds at most one more than the depth of the tree
LEAF_BOUND_FACTOR = 1.7  # the bound of a leaf's list of nearby points, relative to that of its first query
MAX_DISTANCE = 1e19  # its square fits the float32 of a sort key

# The leaf order of recent trees, by the hash of their points. It takes most of a tree's time and little of its memory.
_ORDER_CACHE = MemoryCache[np.ndarray](64_000_000, lambda order: order.nbytes)


class KdTree(NamedTuple):
    """A complete binary tree of bounding boxes. The root is node 1, and node n has the children 2n and 2n + 1."""

    cells: np.ndarray  # cell indices, in leaf order
    points: np.ndarray  # shape (n_cells, 3), in leaf order; unused axes are zero
    leaf_starts: np.ndarray  # each leaf's first row in `points`, followed by the row count
    boxes: np.ndarray  # each node's lower and upper corner, shape (n_nodes, 2, 3)


class _Buffers(NamedTuple):
    """The scratch arrays of one call of the kernel."""

    nearby_points: np.ndarray  # x, y, z and squared distance of the points near one leaf, shape (4, capacity)
    nearby_rows: np.ndarray
    keys: np.ndarray  # one query's candidates before and after sorting, shape (2, capacity)
    bucket_offsets: np.ndarray
    stack: np.ndarray


def search_kd_tree(
    systems: Iterable[tuple[np.ndarray, np.ndarray]], query_mask: np.ndarray, k: int, radius: float
) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield blocks of query cells with the indices and distances of their `k` nearest neighbours.

    Parameters
    ----------
    systems
        The cell indices of each coordinate system, and their finite positions with at most 3 axes.
    query_mask
        Mask over all cells of the dataset that marks the query cells.
    k, radius
        Maximum number and maximum distance of neighbours.
    """
    block_size = max(MAX_BLOCK_ENTRIES // k, 1)

    def iter_arguments() -> Iterator[tuple[KdTree, np.ndarray, int, float]]:
        for tree in prefetch_map(_build_tree, systems):
            rows = np.flatnonzero(query_mask[tree.cells])
            for start in range(0, len(rows), block_size):
                yield tree, rows[start : start + block_size], k, radius

    return prefetch_map(_search_block, iter_arguments())


def _build_tree(cells: np.ndarray, positions: np.ndarray) -> KdTree:
    # SciPy's balanced tree splits at medians, so repeatedly halving its point order gives tight boxes.
    order = _ORDER_CACHE.get_or_create(
        compute_digest(positions),
        lambda: KDTree(positions, MAX_LEAF_SIZE // 2, compact_nodes=False).indices.astype(np.int32),
    )
    points = np.zeros((len(cells), 3))
    points[:, : positions.shape[1]] = positions.take(order, axis=0)
    starts = np.array([0, len(cells)])
    while np.diff(starts).max() > MAX_LEAF_SIZE:
        starts = np.sort(np.concatenate([starts, (starts[:-1] + starts[1:]) // 2]))

    def compute_bounds(reduction: np.ufunc) -> np.ndarray:
        levels = [reduction.reduceat(points, starts[:-1])]
        while len(levels[0]) > 1:
            levels.insert(0, reduction(levels[0][::2], levels[0][1::2]))
        return np.concatenate([levels[0], *levels])  # row 0 is padding, since the root is node 1

    boxes = np.stack([compute_bounds(np.minimum), compute_bounds(np.maximum)], axis=1)
    return KdTree(cells[order].astype(np.int32), points, starts, boxes)


def _search_block(tree: KdTree, rows: np.ndarray, k: int, radius: float) -> tuple[np.ndarray, ...]:
    indices, distances = np.full((len(rows), k), -1, np.int32), np.full((len(rows), k), np.inf, np.float32)
    # Allocating the buffers outside the kernel halves its compilation time.
    capacity = 16 * k + 16 * MAX_LEAF_SIZE
    buffers = _Buffers(
        nearby_points=np.empty((4, capacity)),
        nearby_rows=np.empty(capacity, np.uint32),
        keys=np.empty((2, capacity), np.uint64),
        bucket_offsets=np.empty(capacity + 2, np.uint32),
        stack=np.empty(MAX_STACK_SIZE, np.int64),
    )
    leaves = tree.leaf_starts.searchsorted(rows, "right") + len(tree.leaf_starts) - 2
    _search_kernel(*tree, *buffers, rows, leaves, min(float(radius), MAX_DISTANCE) ** 2, indices, distances)
    return tree.cells[rows], indices, np.sqrt(distances, out=distances)


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _search_kernel(
    cells: np.ndarray,
    points: np.ndarray,
    leaf_starts: np.ndarray,
    boxes: np.ndarray,
    nearby_points: np.ndarray,
    nearby_rows: np.ndarray,
    keys: np.ndarray,
    bucket_offsets: np.ndarray,
    stack: np.ndarray,
    rows: np.ndarray,
    leaves: np.ndarray,
    max_bound: float,
    indices: np.ndarray,
    squared_distances: np.ndarray,
) -> None:
    """Fill `indices` and `squared_distances` for the query points `rows`, which lie in the nodes `leaves`.

    All bounds are exclusive limits on squared distances.
    """
    k, unsorted_keys, sorted_keys = indices.shape[1], keys[0], keys[1]
    bound_factor = 1 + 2 / k**0.5  # the area that holds k points has a relative deviation of about 1 / sqrt(k)
    bound, leaf_bound, n_nearby = max_bound, 0.0, 0
    for query in range(len(rows)):
        row = rows[query]
        x, y, z = points[row, 0], points[row, 1], points[row, 2]
        if query == 0 or leaves[query] != leaves[query - 1] or 0 <= leaf_bound < bound:
            leaf_bound = min(LEAF_BOUND_FACTOR * bound, max_bound)
            n_nearby = _collect_nearby(
                points, leaf_starts, boxes, leaves[query], leaf_bound, nearby_points, nearby_rows, stack
            )
            if n_nearby < 0:
                leaf_bound = -1.0
        for index in range(n_nearby):  # a loop of its own, so that it is vectorized
            nearby_points[3, index] = (
                (nearby_points[0, index] - x) ** 2
                + (nearby_points[1, index] - y) ** 2
                + (nearby_points[2, index] - z) ** 2
            )
        count = 0
        for attempt_bound in (min(bound, leaf_bound), leaf_bound):
            count = 0
            for index in range(n_nearby):
                unsorted_keys[np.uint64(count)] = _pack_key(nearby_points[3, index], nearby_rows[index])
                count += (nearby_points[3, index] < attempt_bound) & (nearby_rows[index] != row)
            if count >= k or attempt_bound == leaf_bound:
                break
        if count < k and leaf_bound < max_bound:
            count = _traverse_tree(points, leaf_starts, boxes, row, k, max_bound, keys, bucket_offsets, stack)
        _sort_keys(keys, count, bucket_offsets)
        for rank in range(min(count, k)):
            indices[query, rank] = cells[np.uint32(sorted_keys[rank])]
            squared_distances[query, rank] = _unpack_distance(sorted_keys[rank])
        bound = min(bound_factor * squared_distances[query, k - 1], max_bound)


@numba.njit(error_model="numpy")
def _collect_nearby(
    points: np.ndarray,
    leaf_starts: np.ndarray,
    boxes: np.ndarray,
    leaf: int,
    bound: float,
    nearby_points: np.ndarray,
    nearby_rows: np.ndarray,
    stack: np.ndarray,
) -> int:
    """Copy the points within `bound` of the box of node `leaf`. Return their number, or -1 if they do not fit."""
    first_leaf, count, stack[0], stack_size = len(leaf_starts) - 1, 0, 1, 1
    while stack_size:
        stack_size -= 1
        node, squared_gap = stack[stack_size], 0.0
        for axis in range(3):
            gap = max(boxes[node, 0, axis] - boxes[leaf, 1, axis], boxes[leaf, 0, axis] - boxes[node, 1, axis])
            squared_gap += max(gap, 0.0) ** 2
        if squared_gap >= bound:
            continue
        if node < first_leaf:
            stack[stack_size], stack[stack_size + 1] = 2 * node + 1, 2 * node
            stack_size += 2
            continue
        if count + MAX_LEAF_SIZE > len(nearby_rows):
            return -1
        for row in range(np.uint64(leaf_starts[node - first_leaf]), np.uint64(leaf_starts[node - first_leaf + 1])):
            x, y, z, slot = points[row, 0], points[row, 1], points[row, 2], np.uint64(count)
            nearby_points[0, slot], nearby_points[1, slot], nearby_points[2, slot], nearby_rows[slot] = x, y, z, row
            count += _compute_box_distance(boxes, leaf, x, y, z) < bound
    return count


@numba.njit(error_model="numpy")
def _traverse_tree(
    points: np.ndarray,
    leaf_starts: np.ndarray,
    boxes: np.ndarray,
    query_row: int,
    k: int,
    bound: float,
    keys: np.ndarray,
    bucket_offsets: np.ndarray,
    stack: np.ndarray,
) -> int:
    """Write keys that include the `k` nearest points within `bound` to `keys[0]`, and return their number."""
    x, y, z = points[query_row, 0], points[query_row, 1], points[query_row, 2]
    first_leaf, count, stack[0], stack_size = len(leaf_starts) - 1, 0, 1, 1
    while stack_size:
        stack_size -= 1
        node = stack[stack_size]
        if _compute_box_distance(boxes, node, x, y, z) >= bound:
            continue
        if node < first_leaf:
            left_distance = _compute_box_distance(boxes, 2 * node, x, y, z)
            is_right_nearer = left_distance > _compute_box_distance(boxes, 2 * node + 1, x, y, z)
            # The nearer child is pushed last, so that it is visited first.
            stack[stack_size], stack[stack_size + 1] = 2 * node + 1 - is_right_nearer, 2 * node + is_right_nearer
            stack_size += 2
            continue
        for row in range(leaf_starts[node - first_leaf], leaf_starts[node - first_leaf + 1]):
            squared_distance = (points[row, 0] - x) ** 2 + (points[row, 1] - y) ** 2 + (points[row, 2] - z) ** 2
            keys[0, count] = _pack_key(squared_distance, row)
            count += (squared_distance < bound) & (row != query_row)
        if count > 2 * k + MAX_LEAF_SIZE:
            _sort_keys(keys, count, bucket_offsets)
            for rank in range(k):
                keys[0, rank] = keys[1, rank]
            count, bound = k, min(bound, float(_unpack_distance(keys[0, k - 1])))
    return count


@numba.njit(inline="always")
def _compute_box_distance(boxes: np.ndarray, node: int, x: float, y: float, z: float) -> float:
    """Return the squared distance from a point to a node's bounding box."""
    return (
        (x - min(max(x, boxes[node, 0, 0]), boxes[node, 1, 0])) ** 2
        + (y - min(max(y, boxes[node, 0, 1]), boxes[node, 1, 1])) ** 2
        + (z - min(max(z, boxes[node, 0, 2]), boxes[node, 1, 2])) ** 2
    )


@numba.njit
def _pack_key(squared_distance: float, row: int) -> np.uint64:
    """Return an integer that sorts by distance and then by row. The bits of a positive float sort as its value does."""
    return np.uint64(np.float32(squared_distance).view(np.uint32)) << np.uint64(32) | np.uint64(row)


@numba.njit
def _unpack_distance(key: np.uint64) -> np.float32:
    return np.uint32(key >> np.uint64(32)).view(np.float32)


@numba.njit(error_model="numpy")
def _sort_keys(keys: np.ndarray, count: int, bucket_offsets: np.ndarray) -> None:
    """Sort the first `count` entries of `keys[0]` into `keys[1]`.

    Squared distances in a plane are nearly uniform, so a bucket sort leaves little for the insertion sort to do.
    """
    max_key = np.uint64(0)
    for index in range(count):
        max_key = max(max_key, keys[0, index])
    for bucket in range(count + 2):
        bucket_offsets[bucket] = 0
    scale = count / (_unpack_distance(max_key) + 1e-300)
    for index in range(count):
        bucket_offsets[np.uint32(_unpack_distance(keys[0, index]) * scale) + np.uint32(1)] += 1
    offset = 0
    for bucket in range(count + 1):
        offset += bucket_offsets[bucket]
        bucket_offsets[bucket] = offset
    for index in range(count):
        key_bucket = np.uint32(_unpack_distance(keys[0, index]) * scale)
        keys[1, bucket_offsets[key_bucket]] = keys[0, index]
        bucket_offsets[key_bucket] += 1
    largest = keys[1, 0]
    for index in range(1, count):
        # Exchanging adjacent keys without a branch avoids most mispredictions.
        key, largest = min(largest, keys[1, index]), max(largest, keys[1, index])
        target = np.uint64(index - 1)
        while target and keys[1, target - np.uint64(1)] > key:
            keys[1, target] = keys[1, target - np.uint64(1)]
            target -= np.uint64(1)
        keys[1, target], keys[1, index] = key, largest
