"""The exposure of cells to their neighbours of other types, and the expression profiles of those neighbours."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nichelens.data.core.groups import Groups
from nichelens.data.core.layers import SparseLayer
from nichelens.data.core.layouts import Layout
from nichelens.data.core.scales import to_linear
from nichelens.models.analysis.expression.normalization import NormalizedLayer
from nichelens.models.analysis.expression.row_sums import iter_row_blocks, sum_linear_rows

N_NEIGHBOURS = 15
SPACING_RANK = 3  # the median distance to this neighbour is the length scale of the kernel
KERNEL_DECAY = 2.0  # of the exponential kernel, per length scale
MAX_SOURCES = 24  # source types per set of cells, by decreasing exposure


@dataclass(frozen=True)
class Surroundings:
    """The neighbours of other types around a set of cells.

    Attributes
    ----------
    source_codes
        The codes of the source types, shape (n_sources,).
    exposures
        Each cell's exposure to each source type, shape (n_cells, n_sources).
    fields
        The mean over the cells of exposure times the neighbour's profile, shape (n_sources, n_genes). It is the
        spill-over from each source type at a rate of 1, as a fraction of the cells' counts.
    """

    source_codes: np.ndarray
    exposures: np.ndarray
    fields: np.ndarray

    @cached_property
    def profiles(self) -> np.ndarray:
        """The mean profile of the neighbours of each source type, weighted by exposure."""
        return self.fields / self.exposures.mean(axis=0)[:, None]


@dataclass(frozen=True, eq=False)
class ExposureGraph:
    """The exposure of some cells to each of their neighbours of another type.

    A neighbour's exposure is its library size times a kernel of its distance, as a fraction of the sum of these
    products and the cell's own library size. A *profile* is a cell's expression divided by its library size.

    Attributes
    ----------
    layer
        The raw expression values.
    cell_types
        The type of every cell of the dataset.
    library_sizes
        The total of every cell of the dataset, on a linear scale.
    cell_indices
        The ascending indices of the cells whose neighbours are stored.
    neighbour_indices, exposures
        Arrays of shape (len(cell_indices), N_NEIGHBOURS). The exposure is 0 for a missing or same-type neighbour.
    """

    layer: SparseLayer
    cell_types: Groups
    library_sizes: np.ndarray
    cell_indices: np.ndarray
    neighbour_indices: np.ndarray
    exposures: np.ndarray

    def sum_profiles(self, weights: np.ndarray, cell_indices: np.ndarray) -> np.ndarray:
        """Return `weights` (n_sums, len(cell_indices)) times the cells' profiles, with shape (n_sums, n_genes)."""
        cell_weights = (weights / self.library_sizes[cell_indices]).T
        sums = np.zeros((self.layer.by_cell.shape[1], len(weights)))
        for rows, block in iter_row_blocks(self.layer.by_cell, cell_indices):
            block.data = to_linear(block.data, self.layer.scale)
            sums += block.T @ cell_weights[rows]
        return sums.T

    def compute_mean_profile(self, cell_indices: np.ndarray, *, is_squared: bool = False) -> np.ndarray:
        """Return the mean of the cells' profiles, or of their squares, with shape (n_genes,)."""
        library_sizes, codes = self.library_sizes[cell_indices].astype(np.float64), np.zeros_like(cell_indices)
        weights = 1 / (library_sizes**2 if is_squared else library_sizes) / len(cell_indices)
        layer = self.layer
        return sum_linear_rows(layer.by_cell, layer.scale, cell_indices, codes, 1, weights, is_squared=is_squared)[0]

    def compute_surroundings(self, cell_indices: np.ndarray) -> Surroundings:
        """Summarize the neighbours of some of `self.cell_indices` by source type."""
        graph_rows = np.searchsorted(self.cell_indices, cell_indices)
        rows, ranks = np.nonzero(self.exposures[graph_rows])
        exposures = self.exposures[graph_rows[rows], ranks]
        neighbour_indices = self.neighbour_indices[graph_rows[rows], ranks]
        neighbour_codes = self.cell_types.codes[neighbour_indices]
        totals = np.bincount(neighbour_codes, exposures, len(self.cell_types))
        source_codes = np.argsort(-totals, kind="stable")[: min(np.count_nonzero(totals), MAX_SOURCES)]
        source_by_code = np.full(len(self.cell_types), -1)
        source_by_code[source_codes] = np.arange(len(source_codes))
        is_kept = (sources := source_by_code[neighbour_codes]) >= 0
        rows, sources, exposures = rows[is_kept], sources[is_kept], exposures[is_kept]
        n_cells, n_sources = len(self.library_sizes), len(source_codes)
        keys, key_indices = np.unique(sources * n_cells + neighbour_indices[is_kept], return_inverse=True)
        key_sources, key_cells = np.divmod(keys, n_cells)  # each neighbour once, ordered by source
        weights = np.bincount(key_indices, exposures) / self.library_sizes[key_cells] / len(cell_indices)
        exposure_sums = np.bincount(rows * n_sources + sources, exposures, len(cell_indices) * n_sources)
        return Surroundings(
            source_codes,
            exposure_sums.reshape(len(cell_indices), n_sources),
            sum_linear_rows(self.layer.by_cell, self.layer.scale, key_cells, key_sources, n_sources, weights),
        )


def compute_library_sizes(layer: SparseLayer, cell_mask: np.ndarray) -> np.ndarray:
    """Return every cell's total on a linear scale. For counts it covers the genes that all of `cell_mask` measured."""
    if layer.is_counts:
        return NormalizedLayer(layer, cell_mask).library_sizes
    totals = np.zeros(len(cell_mask), np.float32)
    for rows, block in iter_row_blocks(layer.by_cell, np.arange(len(cell_mask))):
        block.data = to_linear(block.data, layer.scale)
        totals[rows] = block.sum(axis=1)
    return totals


def build_exposure_graph(
    layer: SparseLayer, layout: Layout, cell_types: Groups, library_sizes: np.ndarray, query_mask: np.ndarray
) -> ExposureGraph:
    """Find the neighbours of the cells in `query_mask`, which must have positive `library_sizes`."""
    cell_indices = np.flatnonzero(query_mask)
    neighbour_indices = np.full((len(cell_indices), N_NEIGHBOURS), -1, np.int32)
    distances = np.full(neighbour_indices.shape, np.inf, np.float32)
    for block in layout.iter_neighbours(N_NEIGHBOURS, query_mask=query_mask):
        rows = np.searchsorted(cell_indices, block.cells)
        neighbour_indices[rows], distances[rows] = block.indices, block.distances
    spacings = distances[:, SPACING_RANK - 1]
    spacings = spacings[np.isfinite(spacings) & (spacings > 0)]
    spacing = np.median(spacings) if len(spacings) else 1
    exposures = np.exp(-KERNEL_DECAY * distances / spacing) * library_sizes[neighbour_indices]
    exposures /= (library_sizes[cell_indices] + exposures.sum(axis=1))[:, None]
    neighbour_codes = cell_types.codes[neighbour_indices]
    exposures[(neighbour_codes < 0) | (neighbour_codes == cell_types.codes[cell_indices, None])] = 0
    return ExposureGraph(layer, cell_types, library_sizes, cell_indices, neighbour_indices, exposures)
