"""Spatial neighbour graph and its geometric features, invariant to translation, rotation and scale."""

from dataclasses import dataclass

import numpy as np

from nichelens.data.core.layouts import Layout
from nichelens.data.runtime.parallel import parallel_map
from nichelens.models.stats.sampling import subsample_indices

N_NEIGHBOURS = 12
LENGTH_SCALE_RANK = 5  # the unit of length is the median distance to the neighbour of this rank
MIN_CELLS_FOR_LENGTH_SCALE = 30  # a coordinate system with fewer cells uses the median over all cells
MAX_DISTANCE = 4.0  # length scales; cells farther apart exchange no transcripts
DISTANCE_DECAY = 3.0  # per length scale; the default decay rate of diffusion with distance
CHUNK_SIZE = 10_000  # cells; keeps the temporary arrays in the cache


@dataclass(frozen=True, eq=False)
class NeighbourGeometry:
    """The k-nearest-neighbour graph of the cells, with the features that the mixing prior uses.

    Attributes
    ----------
    neighbour_indices
        The cell indices, nearest first and padded with -1. Shape (n_cells, N_NEIGHBOURS).
    distances
        The distances in length scales, clipped to `MAX_DISTANCE`. Shape (n_cells, N_NEIGHBOURS).
    exposure
        A score from 1 for a directly adjacent neighbour to -1 for one occluded by a third cell.
        Shape (n_cells, N_NEIGHBOURS).
    log_spacing
        The log of the mean distance to the four nearest neighbours. Shape (n_cells,).
    log_density
        The log of a kernel density of the neighbours, which compete for the transcripts that the cell loses.
        Shape (n_cells,).
    spatial_order
        The permutation of the cells in which consecutive cells are spatially close. Shape (n_cells,).
    """

    neighbour_indices: np.ndarray
    distances: np.ndarray
    exposure: np.ndarray
    log_spacing: np.ndarray
    log_density: np.ndarray
    spatial_order: np.ndarray


def compute_geometry(layout: Layout, length_scale: float | None = None) -> NeighbourGeometry:
    """Compute the neighbour graph and its features from measured coordinates.

    If `layout` is a small part of a coordinate system, `length_scale` is that of the whole.
    """
    n_cells = len(layout.positions)
    neighbour_indices = np.full((n_cells, N_NEIGHBOURS), -1, np.int32)
    distances = np.full((n_cells, N_NEIGHBOURS), np.inf, np.float32)
    cells_by_block = [np.empty(0, np.intp)]
    for block in layout.iter_neighbours(N_NEIGHBOURS):
        neighbour_indices[block.cells], distances[block.cells] = block.indices, block.distances
        cells_by_block.append(block.cells)
    cells_in_no_block = np.flatnonzero(np.bincount(np.concatenate(cells_by_block), minlength=n_cells) == 0)
    spatial_order = np.concatenate([*cells_by_block, cells_in_no_block])

    length_scales = np.full(n_cells, length_scale) if length_scale else _estimate_length_scales(distances, layout)
    exposure, (log_spacing, log_density) = np.empty_like(distances), np.empty((2, n_cells), np.float32)
    coordinates = np.ascontiguousarray(layout.positions.T)

    def fill_features(start: int) -> None:
        rows = slice(start, start + CHUNK_SIZE)
        chunk_indices, chunk_distances = neighbour_indices[rows], distances[rows]
        chunk_distances /= length_scales[rows, None]
        chunk_indices[chunk_distances > MAX_DISTANCE] = -1
        np.minimum(chunk_distances, MAX_DISTANCE, out=chunk_distances)
        indices_by_rank = np.ascontiguousarray(chunk_indices.T)
        displacements = (coordinates.take(indices_by_rank, axis=1) - coordinates[:, None, rows]) / length_scales[rows]
        exposure[rows] = _compute_exposure(displacements.astype(np.float32, copy=False), indices_by_rank >= 0).T
        log_spacing[rows] = np.log(chunk_distances[:, :4].mean(axis=1) + 0.05)
        log_density[rows] = np.log(np.exp(-DISTANCE_DECAY * chunk_distances).sum(axis=1) + 1e-3)

    parallel_map(fill_features, range(0, n_cells, CHUNK_SIZE))
    return NeighbourGeometry(neighbour_indices, distances, exposure, log_spacing, log_density, spatial_order)


def estimate_length_scale(layout: Layout, system_code: int, max_cells: int) -> float:
    """Return the unit of length of one coordinate system, from the neighbours of at most `max_cells` cells."""
    n_cells, is_member = len(layout.positions), layout.coordinate_systems.codes == system_code
    candidates = np.flatnonzero(is_member) if is_member.sum() >= MIN_CELLS_FOR_LENGTH_SCALE else np.arange(n_cells)
    query_mask, distances = np.zeros(n_cells, bool), np.full((n_cells, LENGTH_SCALE_RANK), np.inf, np.float32)
    query_mask[subsample_indices(candidates, max_cells, seed=0)] = True
    for block in layout.iter_neighbours(LENGTH_SCALE_RANK, query_mask=query_mask):
        distances[block.cells] = block.distances
    return float(_estimate_length_scales(distances, layout)[is_member.argmax()])


def _estimate_length_scales(distances: np.ndarray, layout: Layout) -> np.ndarray:
    """Return the (n_cells,) unit of length, which is constant within each coordinate system."""

    def select_valid(values: np.ndarray) -> np.ndarray:
        return values[np.isfinite(values) & (values > 0)]

    kth_distances = distances[:, LENGTH_SCALE_RANK - 1]
    fallbacks = select_valid(kth_distances), select_valid(distances), np.ones(1)
    global_scale = np.median(next(values for values in fallbacks if len(values)))
    length_scales = np.full(len(distances), global_scale, np.float32)
    for cell_indices in layout.coordinate_systems.iter_members():
        if len(valid_distances := select_valid(kth_distances[cell_indices])) >= MIN_CELLS_FOR_LENGTH_SCALE:
            length_scales[cell_indices] = np.median(valid_distances)
    return length_scales


def _compute_exposure(displacements: np.ndarray, neighbour_mask: np.ndarray) -> np.ndarray:
    """Compute a soft Gabriel graph criterion from (n_dimensions, N_NEIGHBOURS, n_cells) displacements.

    The value is negative where a third cell is closer to the midpoint of a pair of cells than they are. Cells are the
    last axis, because NumPy is slow on many small matrices.
    """
    displacements = np.where(neighbour_mask, displacements, 0)
    squared_distances = np.square(displacements).sum(axis=0)
    min_margins = np.full_like(squared_distances, np.inf)
    for rank, third_distances in enumerate(np.where(neighbour_mask, squared_distances, np.inf)):
        margins = third_distances - np.einsum("dnc,dc->nc", displacements, displacements[:, rank])
        margins[rank] = np.inf
        np.minimum(min_margins, margins, out=min_margins)
    return np.tanh(2 * min_margins / (squared_distances + 1e-6))
