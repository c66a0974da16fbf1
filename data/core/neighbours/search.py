"""Find each cell's nearest neighbours in blocks, by a k-d tree search or from a stored table."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.spatial import KDTree

from nichelens.data.core.groups import Groups
from nichelens.data.runtime.parallel import N_CPUS, prefetch_map

MAX_BLOCK_ENTRIES = 4_000_000  # n_cells * k per block, which bounds the memory of a search
MIN_COMPILED_NEIGHBOURS = 3_000_000  # the n_cells * k at which the compiled search amortizes loading numba
TREE_NEIGHBOURS_PER_CELL = 6  # counted for the trees, whose order only the compiled search caches between calls
RADIUS_TOLERANCE = 1 + 2e-7  # float32 precision, so that grid points exactly at the radius are included


@dataclass(frozen=True)
class NeighbourBlock:
    """The nearest neighbours of some cells, closest first. A cell is never its own neighbour.

    Attributes
    ----------
    cells
        Indices of the query cells.
    indices
        Indices of the neighbours, shape (n_query_cells, k), padded with -1 where there are fewer than k.
    distances
        Distances in the unit of the positions, shape (n_query_cells, k), padded with infinity.
    """

    cells: np.ndarray
    indices: np.ndarray
    distances: np.ndarray


def find_nearest_neighbours(
    positions: np.ndarray,
    coordinate_systems: Groups,
    k: int,
    *,
    query_mask: np.ndarray | None = None,
    radius: float = np.inf,
    epsilon: float = 0.0,
) -> Iterator[NeighbourBlock]:
    """Yield the `k` nearest neighbours of each cell within its coordinate system.

    Parameters
    ----------
    positions
        Shape (n_cells, n_axes). Cells with a NaN position are in no block and are no cell's neighbour.
    coordinate_systems
        The coordinate system of each cell. Cells with code -1 are ignored.
    k
        Number of neighbours per cell.
    query_mask
        The mask of the query cells, shape (n_cells,). None queries all cells. Other cells can still be neighbours.
    radius
        Maximum distance of a neighbour.
    epsilon
        The tolerance of an approximate search, which is much faster in high dimensions. A returned neighbour is at most
        `1 + epsilon` times as far as the true one.
    """
    query_mask = np.ones(len(positions), bool) if query_mask is None else query_mask
    search: Callable[..., Iterator[tuple[np.ndarray, ...]]] = partial(_search_with_scipy, epsilon=epsilon)
    n_neighbours = max(k * int(query_mask.sum()), TREE_NEIGHBOURS_PER_CELL * len(positions))
    if positions.shape[1] <= 3 and n_neighbours >= MIN_COMPILED_NEIGHBOURS:
        from nichelens.data.core.neighbours.kd_tree import search_kd_tree as search
    systems = _iter_queried_systems(positions, coordinate_systems, query_mask)
    for block in search(systems, query_mask, k, radius * RADIUS_TOLERANCE):
        yield NeighbourBlock(*block)


def _iter_queried_systems(
    positions: np.ndarray, coordinate_systems: Groups, query_mask: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the indices and positions of the cells that have one, for each coordinate system with a query cell."""
    for cell_indices in coordinate_systems.iter_members():
        if not query_mask[cell_indices].any():
            continue
        points = positions.take(cell_indices, axis=0)
        if not np.isfinite(points).all():
            has_position = np.isfinite(points).all(axis=1)
            cell_indices, points = cell_indices[has_position], points[has_position]
        if query_mask[cell_indices].any():
            yield cell_indices, points


def _search_with_scipy(
    systems: Iterable[tuple[np.ndarray, np.ndarray]], query_mask: np.ndarray, k: int, radius: float, *, epsilon: float
) -> Iterator[tuple[np.ndarray, ...]]:
    for cell_indices, tree in prefetch_map(_build_scipy_tree, systems):
        cell_by_row = np.append(cell_indices, -1).astype(np.int32)
        # Querying in tree order keeps a block's cells close together, which improves cache locality in callers too.
        for rows in _split_into_blocks(tree.indices[query_mask[cell_indices[tree.indices]]], k + 1):
            distances, neighbour_rows = tree.query(
                tree.data[rows], k + 1, eps=epsilon, distance_upper_bound=radius, workers=N_CPUS
            )
            # Among cells with identical positions, the query cell is not always in the first column, which is dropped.
            tied_queries = np.flatnonzero(neighbour_rows[:, 0] != rows)
            neighbour_rows[tied_queries] = np.where(
                neighbour_rows[tied_queries] == rows[tied_queries, None],
                neighbour_rows[tied_queries, :1],
                neighbour_rows[tied_queries],
            )
            yield cell_indices[rows], cell_by_row[neighbour_rows[:, 1:]], distances[:, 1:].astype(np.float32)


def _build_scipy_tree(cell_indices: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, KDTree]:
    return cell_indices, KDTree(points, leafsize=10 if points.shape[1] <= 3 else 32, balanced_tree=False)


def _split_into_blocks(rows: np.ndarray, n_columns: int) -> list[np.ndarray]:
    return np.array_split(rows, min(len(rows), -(-len(rows) * n_columns // MAX_BLOCK_ENTRIES))) if len(rows) else []


@dataclass(frozen=True, eq=False)
class NeighbourTable:
    """The stored neighbours of a layout that was predicted as pairwise distances.

    Attributes
    ----------
    indices, distances
        Arrays of shape (n_position_samples, n_cells, n_neighbours), padded as in `NeighbourBlock`.
    """

    indices: np.ndarray
    distances: np.ndarray

    def iter_neighbours(
        self, k: int, sample_index: int, query_mask: np.ndarray | None, radius: float
    ) -> Iterator[NeighbourBlock]:
        """Yield the stored neighbours in the same form as `find_nearest_neighbours`."""
        has_neighbours, stored_ranks = self.indices[sample_index, :, 0] >= 0, slice(min(k, self.indices.shape[2]))
        query_indices = np.flatnonzero(has_neighbours if query_mask is None else has_neighbours & query_mask)
        for cell_indices in _split_into_blocks(query_indices, k):
            indices, distances = (
                np.full((len(cell_indices), k), -1, np.int32),
                np.full((len(cell_indices), k), np.inf, np.float32),
            )
            indices[:, stored_ranks] = self.indices[sample_index][cell_indices, stored_ranks]
            distances[:, stored_ranks] = self.distances[sample_index][cell_indices, stored_ranks]
            is_out_of_range = distances >= radius * RADIUS_TOLERANCE
            indices[is_out_of_range], distances[is_out_of_range] = -1, np.inf
            yield NeighbourBlock(cell_indices, indices, distances)
