"""Define neighbourhoods by rank or radius, iterate over them in blocks, and build their graph."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

import numpy as np
from scipy import sparse

from nichelens.data.core.groups import mask_groups
from nichelens.data.core.layouts import Layout
from nichelens.data.core.neighbours.search import NeighbourBlock
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.parallel import N_THREADS
from nichelens.data.runtime.progress import Progress

MAX_NEIGHBOURS = 4096  # per cell, which bounds time and memory
DENSITY_SAMPLE_SIZE = 256  # cells from which a radius or a neighbour count is estimated
MAX_BLOCK_ENTRIES = 400_000  # n_cells * n_neighbours per block, small enough for the CPU cache
MAX_BLOCK_CELLS = 8192
SEARCH_CODE_BYTES = 50_000_000  # of SciPy's and numba's modules

_RADIUS_CACHE: dict[tuple[str, int], float] = {}  # by layout fingerprint and neighbour count


@dataclass(frozen=True)
class NeighbourhoodSpec:
    """A neighbourhood of one or more concentric rings around each cell.

    Attributes
    ----------
    ring_edges
        The inclusive outer edge of each ring, in increasing order. `(15,)` means the 15 nearest cells.
    mode
        Whether the edges are neighbour ranks or radii in the layout's unit.
    """

    ring_edges: tuple[float, ...]
    mode: Literal["rank", "radius"] = "rank"

    def __post_init__(self) -> None:
        if not self.ring_edges or any(inner >= outer for inner, outer in pairwise((0, *self.ring_edges))):
            edges_text = ", ".join(f"{edge:g}" for edge in self.ring_edges) or "none"
            raise NichelensError(
                f"Each {self.mode} must be above zero and above the one before, but the values are {edges_text}."
            )

    def format_ring_names(self, unit: str | None) -> list[str]:
        """Return a display name for each ring, such as "neighbours 16-50" or "40-80 µm"."""
        rings = pairwise((0, *self.ring_edges))
        if self.mode == "rank":
            return [f"neighbours {inner + 1:g}–{outer:g}" for inner, outer in rings]
        return [f"{inner:g}–{outer:g} {unit or 'units'}" for inner, outer in rings]

    def describe_extent(self, unit: str | None) -> str:
        """Return a phrase for the whole neighbourhood, such as "the 15 nearest cells"."""
        outer_edge = self.ring_edges[-1]
        if self.mode == "rank":
            return f"the {outer_edge:,g} nearest cells"
        return f"the cells within {outer_edge:g} {unit or 'units'}"

    def assign_rings(self, block: NeighbourBlock) -> np.ndarray:
        """Return the ring index of each neighbour, in a shape that broadcasts to `block.indices`."""
        if self.mode == "rank":
            return np.searchsorted(self.ring_edges[:-1], np.arange(1, block.indices.shape[1] + 1))
        return sum((block.distances > edge for edge in self.ring_edges[:-1]), np.zeros(1, np.int32))


def iter_neighbour_blocks(
    layout: Layout,
    neighbourhood: NeighbourhoodSpec,
    *,
    query_mask: np.ndarray | None = None,
    progress: Progress | None = None,
) -> Iterator[NeighbourBlock]:
    """Yield the neighbours of the cells in `query_mask` (by default all), in blocks that fit the CPU cache.

    A cell that has a position occurs once for each of the layout's position samples.
    """
    query_mask = np.ones(len(layout.coordinate_systems.codes), bool) if query_mask is None else query_mask
    n_processed, n_queries = 0, max(int(query_mask.sum()), 1) * layout.n_position_samples
    for sample_index in range(layout.n_position_samples):
        for block in _search_position_sample(layout, neighbourhood, query_mask, sample_index):
            block_size = int(np.clip(MAX_BLOCK_ENTRIES // block.indices.shape[1], 1, MAX_BLOCK_CELLS))
            for start in range(0, len(block.cells), block_size):
                yield _select_rows(block, slice(start, start + block_size))
            n_processed += len(block.cells)
            if progress:
                progress.report_fraction(n_processed / n_queries)


def build_neighbour_graph(
    layout: Layout,
    neighbourhood: NeighbourhoodSpec,
    *,
    query_mask: np.ndarray | None = None,
    progress: Progress | None = None,
) -> sparse.csr_array:
    """Return a matrix whose entry [i, j] is the fraction of position samples in which cell j neighbours cell i."""
    n_cells = len(layout.coordinate_systems.codes)
    rows, columns = [np.empty(0, np.int32)], [np.empty(0, np.int32)]
    for block in iter_neighbour_blocks(layout, neighbourhood, query_mask=query_mask, progress=progress):
        is_neighbour = block.indices >= 0
        rows.append(np.repeat(block.cells.astype(np.int32), is_neighbour.sum(axis=1)))
        columns.append(block.indices[is_neighbour])
    edges = np.concatenate(rows), np.concatenate(columns)
    del rows, columns
    weights = np.full(len(edges[0]), 1 / layout.n_position_samples, np.float32)
    return sparse.csr_array((weights, edges), (n_cells, n_cells))


def build_mask(cell_indices: np.ndarray, n_cells: int) -> np.ndarray:
    mask = np.zeros(n_cells, bool)
    mask[cell_indices] = True
    return mask


def restrict_layout(layout: Layout, cell_mask: np.ndarray) -> Layout:
    """Return a layout that searches for neighbours only in `cell_mask`. A stored neighbour table is not affected."""
    return replace(layout, coordinate_systems=mask_groups(layout.coordinate_systems, cell_mask))


def estimate_radius(layout: Layout, k: int) -> float:
    """Return the median distance to the `k`-th neighbour, rounded to two significant digits."""
    if (key := (layout.fingerprint, k)) not in _RADIUS_CACHE:
        query_mask = _subsample_mask(np.ones(len(layout.coordinate_systems.codes), bool))
        blocks = layout.iter_neighbours(k, query_mask=query_mask)
        # A cell with fewer than k neighbours contributes its farthest one.
        radii = np.concatenate([[], *(np.nan_to_num(block.distances, posinf=0).max(axis=1) for block in blocks)])
        radii = radii[radii > 0]
        _RADIUS_CACHE[key] = float(f"{np.median(radii):.2g}") if len(radii) else 1.0
    return _RADIUS_CACHE[key]


def estimate_search_bytes(layout: Layout) -> int:
    """Return the memory of a search: its code, the blocks in flight, and the trees that are built at a time."""
    n_tree_cells = int(np.sort(layout.coordinate_systems.sizes)[-N_THREADS - 1 :].sum())
    return SEARCH_CODE_BYTES + 20 * MAX_BLOCK_ENTRIES * N_THREADS + 80 * n_tree_cells


def _select_rows(block: NeighbourBlock, rows: slice | np.ndarray) -> NeighbourBlock:
    return NeighbourBlock(block.cells[rows], block.indices[rows], block.distances[rows])


def _search_position_sample(
    layout: Layout, neighbourhood: NeighbourhoodSpec, query_mask: np.ndarray, sample_index: int
) -> Iterator[NeighbourBlock]:
    max_k, outer_edge = layout.max_neighbours or MAX_NEIGHBOURS + 1, neighbourhood.ring_edges[-1]
    if neighbourhood.mode == "rank":
        if outer_edge > max_k:
            raise NichelensError(
                f"{outer_edge:g} neighbours were requested, but this layout stores only each cell's {max_k} nearest "
                "cells. Request fewer neighbours."
            )
        yield from layout.iter_neighbours(int(outer_edge), sample_index, query_mask=query_mask)
        return
    # Start with a k that suffices for most cells, and repeat with a larger k for cells in denser tissue.
    k, pending_mask = min(_estimate_neighbour_count(layout, outer_edge, query_mask, sample_index), max_k), query_mask
    while pending_mask.any():
        query_mask, pending_mask = pending_mask, np.zeros_like(query_mask)
        for block in layout.iter_neighbours(k, sample_index, query_mask=query_mask, radius=outer_edge):
            is_truncated = block.indices[:, -1] >= 0
            if is_truncated.any() and k == max_k:
                raise NichelensError(
                    f"A radius of {outer_edge:g} {layout.unit or 'units'} holds more than {max_k - 1:,} cells. "
                    "Choose a smaller radius, or count neighbours by rank."
                )
            pending_mask[block.cells[is_truncated]] = True
            yield _select_rows(block, ~is_truncated)
        k = min(3 * k, max_k)


def _subsample_mask(mask: np.ndarray) -> np.ndarray:
    cell_indices = np.flatnonzero(mask)
    return build_mask(cell_indices[:: max(1, len(cell_indices) // DENSITY_SAMPLE_SIZE)], len(mask))


def _estimate_neighbour_count(layout: Layout, radius: float, query_mask: np.ndarray, sample_index: int) -> int:
    """Return a k somewhat above the 90th percentile of the number of neighbours within `radius`."""
    blocks = layout.iter_neighbours(MAX_NEIGHBOURS, sample_index, query_mask=_subsample_mask(query_mask), radius=radius)
    counts = np.concatenate([[0], *((block.indices >= 0).sum(axis=1) for block in blocks)])
    return int(1.2 * np.quantile(counts, 0.9)) + 4
