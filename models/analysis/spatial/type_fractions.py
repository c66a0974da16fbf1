"""Count the cell types in the rings of each cell's neighbourhood, in blocks of cells."""

from collections.abc import Iterable, Iterator

import numpy as np
from scipy import sparse

from nichelens.data.core.groups import Groups
from nichelens.data.core.layouts import Layout
from nichelens.data.core.neighbours.search import NeighbourBlock
from nichelens.data.runtime.progress import Progress
from nichelens.models.analysis.spatial.neighbours import (
    MAX_BLOCK_CELLS,
    NeighbourhoodSpec,
    build_mask,
    iter_neighbour_blocks,
)
from nichelens.models.stats.sampling import subsample_indices

MAX_POOLED_ENTRIES = 50_000_000  # n_cells * n_rings * n_types, of the counts that are summed over position samples


class TypeCounter:
    """Counts the neighbours of each type in each ring. Unlabelled neighbours are not counted."""

    def __init__(self, labels: Groups, neighbourhood: NeighbourhoodSpec) -> None:
        self._neighbourhood, self._n_columns = neighbourhood, len(labels) + 1
        # Column 0 collects the unlabelled cells and the padding index -1, which selects the last entry.
        self._column_by_cell = np.append(labels.codes.astype(np.int32) + 1, np.int32(0))

    def count_types(self, block: NeighbourBlock) -> np.ndarray:
        """Return float32 counts of shape (len(block.cells), n_rings, n_types)."""
        n_rings, columns = len(self._neighbourhood.ring_edges), self._column_by_cell.take(block.indices)
        if n_rings > 1:
            columns += (self._neighbourhood.assign_rings(block) * self._n_columns).astype(np.int32)
        return _count_indices(columns, n_rings * self._n_columns).reshape(-1, n_rings, self._n_columns)[:, :, 1:]


def iter_type_fractions(
    layout: Layout,
    labels: Groups,
    neighbourhood: NeighbourhoodSpec,
    *,
    query_mask: np.ndarray | None = None,
    progress: Progress | None = None,
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the cell type composition of each ring around the cells in `query_mask`, pooled over position samples.

    Yields
    ------
    cell_indices
        A block of the query cells that have a labelled neighbour. No cell occurs twice.
    fractions
        The type fractions, of shape (len(cell_indices), n_rings, n_types). Each ring sums to 1, or to 0 if it has no
        labelled cell.
    """
    query_mask = np.ones(len(labels.codes), bool) if query_mask is None else query_mask
    for cell_indices, counts in _iter_pooled_counts(layout, labels, neighbourhood, query_mask, progress or Progress()):
        totals = np.einsum("crt->cr", counts)
        rows = np.flatnonzero(totals.any(axis=1))
        fractions = counts / np.maximum(totals, 1)[:, :, None]
        if len(rows):
            yield cell_indices[rows], fractions if len(rows) == len(fractions) else fractions[rows]


def compute_type_fractions(
    layout: Layout,
    labels: Groups,
    neighbourhood: NeighbourhoodSpec,
    *,
    query_mask: np.ndarray,
    progress: Progress | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return all blocks of `iter_type_fractions` as one, in the order of the cells."""
    query_indices, is_yielded = np.flatnonzero(query_mask), np.zeros_like(query_mask)
    fractions = np.zeros((len(query_indices), len(neighbourhood.ring_edges), len(labels)), np.float32)
    for cell_indices, block in iter_type_fractions(
        layout, labels, neighbourhood, query_mask=query_mask, progress=progress
    ):
        fractions[query_indices.searchsorted(cell_indices)], is_yielded[cell_indices] = block, True
    rows = slice(None) if is_yielded[query_indices].all() else is_yielded[query_indices]
    return query_indices[rows], fractions[rows]


def sample_and_iter_type_fractions(
    layout: Layout,
    labels: Groups,
    neighbourhood: NeighbourhoodSpec,
    *,
    query_mask: np.ndarray | None,
    max_cells: int,
    seed: int,
    progress: Progress | None = None,
) -> tuple[np.ndarray, Iterable[tuple[np.ndarray, np.ndarray]]]:
    """Prepare to fit a model to a sample of the query cells and to apply it to all, without a matrix of all of them.

    Returns
    -------
    sample
        The fractions around up to `max_cells` random query cells that have a labelled neighbour.
    blocks
        The blocks of `iter_type_fractions`, which are computed on iteration.
    """
    query_indices = np.arange(len(labels.codes)) if query_mask is None else np.flatnonzero(query_mask)
    sample_size = max_cells
    while True:
        sample_mask = build_mask(subsample_indices(query_indices, sample_size, seed), len(labels.codes))
        cell_indices, sample = compute_type_fractions(layout, labels, neighbourhood, query_mask=sample_mask)
        if sample_size >= len(query_indices) or 2 * len(sample) >= max_cells:
            break
        sample_size *= 4  # most sampled cells have no position or no labelled neighbour
    blocks: Iterable[tuple[np.ndarray, np.ndarray]] = [(cell_indices, sample)]
    if sample_size < len(query_indices):
        blocks = iter_type_fractions(layout, labels, neighbourhood, query_mask=query_mask, progress=progress)
    if len(sample) > max_cells:
        sample = sample[subsample_indices(np.arange(len(sample)), max_cells, seed)]
    return sample, blocks


def estimate_fraction_bytes(layout: Layout, n_query_cells: int, n_features: int, max_sample_cells: int) -> int:
    """Return the memory of three copies of the sample of `sample_and_iter_type_fractions`, and of the pooled counts."""
    n_pooled_entries = min(n_query_cells * n_features, MAX_POOLED_ENTRIES) if layout.n_position_samples > 1 else 0
    return 4 * (3 * min(n_query_cells, max_sample_cells) * n_features + n_pooled_entries)


def _iter_pooled_counts(
    layout: Layout, labels: Groups, neighbourhood: NeighbourhoodSpec, query_mask: np.ndarray, progress: Progress
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield blocks of query cells with the result of `TypeCounter.count_types`, summed over position samples."""
    counter = TypeCounter(labels, neighbourhood)
    if layout.n_position_samples == 1:
        for block in iter_neighbour_blocks(layout, neighbourhood, query_mask=query_mask, progress=progress):
            yield block.cells, counter.count_types(block)
        return
    query_indices, shape = np.flatnonzero(query_mask), (len(neighbourhood.ring_edges), len(labels))
    chunk_size = MAX_POOLED_ENTRIES // (shape[0] * shape[1])
    count_cells = progress.create_counter(len(query_indices) * layout.n_position_samples)
    for chunk_start in range(0, len(query_indices), chunk_size):
        chunk = query_indices[chunk_start : chunk_start + chunk_size]
        counts = np.zeros((len(chunk), *shape), np.float32)
        for block in iter_neighbour_blocks(layout, neighbourhood, query_mask=build_mask(chunk, len(query_mask))):
            counts[chunk.searchsorted(block.cells)] += counter.count_types(block)
            count_cells(len(block.cells))
        for start in range(0, len(chunk), MAX_BLOCK_CELLS):
            yield chunk[start : start + MAX_BLOCK_CELLS], counts[start : start + MAX_BLOCK_CELLS]


def _count_indices(columns: np.ndarray, n_columns: int) -> np.ndarray:
    """Return how often each row of the int32 `columns` holds each index, as float32 of shape (n_rows, n_columns)."""
    indptr = np.arange(len(columns) + 1, dtype=np.int32) * columns.shape[1]
    entries = np.ones(columns.size, np.float32), columns.ravel(), indptr
    return sparse.csr_array(entries, (len(columns), n_columns)).toarray()
