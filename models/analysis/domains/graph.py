"""The graph of spatial neighbours over which domains are smoothed."""

from functools import partial

import numpy as np
from scipy import sparse

from nichelens.data.core.layouts import Layout
from nichelens.data.runtime.progress import Progress
from nichelens.models.analysis.spatial.neighbours import NeighbourhoodSpec, build_neighbour_graph, restrict_layout
from nichelens.models.analysis.spatial.row_blocks import compute_by_rows


def build_averaging_graph(
    layout: Layout, cell_mask: np.ndarray, n_neighbours: int, progress: Progress | None = None
) -> tuple[np.ndarray, sparse.csr_array]:
    """Link each cell in `cell_mask` to its `n_neighbours` nearest cells in that mask, in both directions.

    Returns
    -------
    cell_indices
        The cells that have a neighbour.
    graph
        The matrix that averages over each of those cells' neighbours, so its rows sum to 1.
    """
    spec = NeighbourhoodSpec((n_neighbours,))
    graph = build_neighbour_graph(restrict_layout(layout, cell_mask), spec, query_mask=cell_mask, progress=progress)
    graph = graph + graph.T
    # A stored neighbour table ignores the mask, so it can link a cell to none but cells outside the mask.
    cell_indices = np.flatnonzero(cell_mask & (graph @ cell_mask.astype(np.float32) > 0))
    if len(cell_indices) < len(cell_mask):
        graph = graph[cell_indices][:, cell_indices]
    graph.data /= np.repeat(graph.sum(axis=1), np.diff(graph.indptr))
    return cell_indices, graph


def smooth_values(values: np.ndarray, graph: sparse.csr_array, n_steps: int) -> np.ndarray:
    """Replace each row of `values` `n_steps` times by the mean of itself and its neighbours."""
    own_weight = np.float32(graph.shape[0] / (graph.nnz + graph.shape[0]))

    def smooth_rows(rows: slice, source: np.ndarray) -> np.ndarray:
        return own_weight * source[rows] + (1 - own_weight) * (graph[rows] @ source)

    for _ in range(n_steps):
        values = compute_by_rows(partial(smooth_rows, source=values), values.shape)
    return values
