"""The spatial weights of cell-cell communication: a Gaussian kernel over each cell's nearest neighbours."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy import sparse

from nichelens.data.core.groups import mask_groups
from nichelens.data.core.layouts import Layout
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_number
from nichelens.data.runtime.progress import Progress
from nichelens.models.analysis.spatial.neighbours import build_mask
from nichelens.models.stats.arrays import replace_entries
from nichelens.models.stats.sampling import subsample_indices

WEIGHT_AT_RANGE = 0.1  # the kernel's value where it is truncated
DEFAULT_NEIGHBOURS = 30  # the default range is the median distance to this neighbour
CONTACT_NEIGHBOURS = 6
MAX_NEIGHBOURS = 100
MAX_EDGES = 60_000_000  # beyond this, fewer of a predicted layout's posterior samples are used
MAX_SAMPLED_CELLS = 2000  # cells on which neighbour distances are estimated
MIN_BATCH_CELLS, MAX_BATCHES = 200_000, 32  # of coordinate systems whose graph is in memory at a time
MIN_CELLS = 20  # smaller subgraphs are skipped
LATTICE_TOLERANCE = 0.05  # relative difference of equal distances; covers coordinates rounded to pixels


@dataclass(frozen=True, eq=False)
class SpatialWeights:
    """The weight matrix `(1 - diagonal) * neighbours + diagonal * I`, whose entries sum to the number of cells."""

    neighbours: sparse.csr_array  # has a zero diagonal and sums to the number of cells
    diagonal: float  # 0 for single cells

    @cached_property
    def squared_weight_sums(self) -> np.ndarray:
        """The sum of the squares of each row of `neighbours`."""
        edges = self.neighbours
        return replace_entries(edges, edges.data**2) @ np.ones(edges.shape[1], np.float32)

    def compute_lag(self, values: np.ndarray, *, is_compiled: bool = False) -> np.ndarray:
        """Return the spatial lag of `values` (n_cells, n_variables): their product with the weight matrix."""
        if is_compiled:
            from nichelens.models.analysis.communication.kernels import multiply_sparse_dense

            edges, spatial_lag = self.neighbours, np.zeros(values.shape, values.dtype)
            multiply_sparse_dense((edges.data, edges.indices, edges.indptr), values, spatial_lag)
        else:
            spatial_lag = self.neighbours @ values
        if self.diagonal:
            spatial_lag += self.diagonal * (values - spatial_lag)
        return spatial_lag


@dataclass(frozen=True, eq=False)
class Subgraph:
    """Cells that are standardized together and have no edge to any other cell."""

    cell_indices: np.ndarray
    secreted_weights: SpatialWeights
    contact_weights: SpatialWeights

    @property
    def is_spots(self) -> bool:
        return self.secreted_weights.diagonal > 0

    def get_weights(self, *, is_contact: bool, has_common_gene: bool) -> SpatialWeights:
        """Return the weights for a pair. A gene in both partners would correlate with itself on the diagonal."""
        weights = self.contact_weights if is_contact else self.secreted_weights
        return SpatialWeights(weights.neighbours, 0.0) if has_common_gene else weights


@dataclass(frozen=True, eq=False)
class CommunicationGraph:
    """The block-diagonal weight matrices of all subgraphs, before normalization.

    Attributes
    ----------
    cell_indices
        The dataset's cell index for each row and column, sorted by subgraph and with neighbours close together.
    offsets
        The first row of each subgraph, followed by the number of rows.
    secreted_weights, contact_weights
        The matrices for secreted and for contact-dependent pairs. Their diagonals are zero.
    self_weight
        The diagonal weight, on the scale of the matrices. 0 for single cells.
    """

    cell_indices: np.ndarray
    offsets: np.ndarray
    secreted_weights: sparse.csr_array
    contact_weights: sparse.csr_array
    self_weight: float

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> CommunicationGraph:
        """Create a graph from the output of `to_arrays`."""
        cell_indices = arrays["graph_cells"]
        shape = len(cell_indices), len(cell_indices)
        secreted_weights, contact_weights = (
            sparse.csr_array((arrays[f"data{index}"], arrays[f"indices{index}"], arrays[f"indptr{index}"]), shape)
            for index in range(2)
        )
        return cls(
            cell_indices, arrays["graph_bounds"], secreted_weights, contact_weights, arrays["graph_self_weight"].item()
        )

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the graph's arrays under their stored keys."""
        arrays = {
            "graph_cells": self.cell_indices,
            "graph_bounds": self.offsets,
            "graph_self_weight": np.array([self.self_weight]),
        }
        for index, matrix in enumerate([self.secreted_weights, self.contact_weights]):
            arrays |= {f"data{index}": matrix.data, f"indices{index}": matrix.indices, f"indptr{index}": matrix.indptr}
        return arrays

    def iter_subgraphs(self) -> Iterator[Subgraph]:
        """Yield each subgraph that has an edge and at least `MIN_CELLS` cells, with normalized weights."""
        for start, stop in pairwise(self.offsets.tolist()):
            secreted_weights = _normalize_block(self.secreted_weights, start, stop, self.self_weight)
            contact_weights = _normalize_block(self.contact_weights, start, stop, self.self_weight)
            if stop - start >= MIN_CELLS and secreted_weights.neighbours.nnz:
                yield Subgraph(self.cell_indices[start:stop], secreted_weights, contact_weights)


@dataclass(frozen=True)
class InteractionRange:
    """The extent of the kernel.

    Attributes
    ----------
    distance
        The distance, in the layout's unit, at which the kernel has the value `WEIGHT_AT_RANGE` and is truncated.
    median_neighbours
        The median number of neighbours within that distance.
    n_neighbours
        The 95th percentile of that number, which limits the neighbours of each cell.
    """

    distance: float
    median_neighbours: int
    n_neighbours: int


def is_lattice(layout: Layout) -> bool:
    """Return whether most positions have three equidistant nearest neighbours, as spots and bins do."""
    distances = _sample_distances(layout, np.ones(len(layout.positions), bool), 3)
    return bool(2 * np.sum(distances[:, 2] < (1 + LATTICE_TOLERANCE) * distances[:, 0]) > len(distances))


def estimate_interaction_range(layout: Layout, cell_mask: np.ndarray, distance: float | None) -> InteractionRange:
    """Count the neighbours within `distance` of the cells in `cell_mask`. Raise NichelensError if most have none.

    If `distance` is None, the median distance to the `DEFAULT_NEIGHBOURS`-th neighbour is used, which suits any unit
    and cell density.
    """
    distances = _sample_distances(layout, cell_mask, MAX_NEIGHBOURS)
    if len(distances) < MIN_CELLS:
        raise NichelensError(
            f"Fewer than {MIN_CELLS} of these cells have a position and a neighbour. Select more cells."
        )
    if distance is None:
        nearest_distances = distances[:, :DEFAULT_NEIGHBOURS]
        distance = float(np.median(nearest_distances.max(axis=1, where=np.isfinite(nearest_distances), initial=0)))
    neighbour_counts = (distances <= distance).sum(axis=1)
    if np.median(neighbour_counts) < 1 or distance <= 0:
        unit = layout.unit or "units"
        raise NichelensError(
            f"Most cells have no neighbour within {format_number(distance)} {unit}: the median distance to the "
            f"nearest one is {format_number(np.median(distances[:, 0]))} {unit}. Increase range_um, or leave it empty."
        )
    return InteractionRange(distance, int(np.median(neighbour_counts)), int(np.quantile(neighbour_counts, 0.95)))


def build_communication_graph(
    layout: Layout,
    subgraph_codes: np.ndarray,
    interaction_range: InteractionRange,
    progress: Progress,
    *,
    is_spots: bool = False,
    query_mask: np.ndarray | None = None,
) -> CommunicationGraph:
    """Compute the edge weights within each subgraph, summed over the posterior samples of `layout`.

    Parameters
    ----------
    subgraph_codes
        The subgraph of each cell of the dataset, or -1 to exclude the cell. Shape (n_cells,).
    is_spots
        Whether each observation contains several cells. It is then also a neighbour of itself, with weight 1.
    query_mask
        The mask of the coordinate systems' cells that the graph is restricted to. By default all.
    """
    cell_mask, n_neighbours = subgraph_codes >= 0, max(interaction_range.n_neighbours, CONTACT_NEIGHBOURS)
    radius = interaction_range.distance
    n_samples = int(np.clip(MAX_EDGES // (n_neighbours * cell_mask.sum()), 1, layout.n_position_samples))
    cell_mask, n_processed = cell_mask if query_mask is None else cell_mask & query_mask, 0
    n_queries = n_samples * cell_mask.sum()
    summed_matrices: list[sparse.csr_array] = []
    for sample_index in range(n_samples):
        index_blocks, secreted_blocks, contact_blocks = [], [], []
        for block in layout.iter_neighbours(n_neighbours, sample_index, query_mask=cell_mask, radius=radius):
            is_edge = (block.indices >= 0) & (subgraph_codes.take(block.indices) == subgraph_codes[block.cells, None])
            weights = np.exp(np.float32(np.log(WEIGHT_AT_RANGE) / radius**2) * block.distances**2)
            secreted_blocks.append(_build_sparse_rows(weights, block.indices, is_edge, len(cell_mask)))
            ranks = np.s_[:, :CONTACT_NEIGHBOURS]
            contact_blocks.append(
                _build_sparse_rows(weights[ranks], block.indices[ranks], is_edge[ranks], len(cell_mask))
            )
            index_blocks.append(block.cells)
            n_processed += len(block.cells)
            progress.report_fraction(n_processed / n_queries)
        row_cell_indices = np.concatenate(index_blocks)
        if sample_index == 0:
            cell_indices = row_cell_indices[np.argsort(subgraph_codes[row_cell_indices], kind="stable")]
        matrices = [
            _stack_and_reorder(blocks, row_cell_indices, cell_indices) for blocks in (secreted_blocks, contact_blocks)
        ]
        summed_matrices = (
            [total + matrix for total, matrix in zip(summed_matrices, matrices, strict=True)]
            if summed_matrices
            else matrices
        )
    offsets = np.flatnonzero(np.diff(subgraph_codes[cell_indices], prepend=-1, append=-1))
    secreted_weights, contact_weights = summed_matrices
    return CommunicationGraph(cell_indices, offsets, secreted_weights, contact_weights, float(n_samples * is_spots))


def iter_subgraphs_in_batches(
    layout: Layout, subgraph_codes: np.ndarray, interaction_range: InteractionRange, *, is_spots: bool
) -> Iterator[Subgraph]:
    """Yield the subgraphs of `build_communication_graph`, with the edges of few coordinate systems in memory."""
    has_subgraph = (subgraph_codes >= 0) & np.isfinite(layout.positions[:, 0])
    systems = mask_groups(layout.coordinate_systems, has_subgraph)
    n_batches = _count_batches(systems.sizes.sum())
    batch_by_system = (systems.sizes.cumsum() - systems.sizes) * n_batches // max(systems.sizes.sum(), 1)
    batch_codes = np.append(batch_by_system, -1).astype(np.int8)[systems.codes]
    for batch in np.unique(batch_by_system[systems.sizes > 0]):
        yield from build_communication_graph(
            layout, subgraph_codes, interaction_range, Progress(), is_spots=is_spots, query_mask=batch_codes == batch
        ).iter_subgraphs()


def estimate_graph_bytes(layout: Layout, system_sizes: np.ndarray, *, in_batches: bool = False) -> int:
    """Return the size of the graph at the default range, or of one batch, given each coordinate system's cell count."""
    n_cells = max(int(system_sizes.sum()), 1)
    n_samples = np.clip(MAX_EDGES // (DEFAULT_NEIGHBOURS * n_cells), 1, layout.n_position_samples)
    n_rows = max(n_cells // _count_batches(n_cells), system_sizes.max()) if in_batches else n_cells
    return int(8 * (DEFAULT_NEIGHBOURS + CONTACT_NEIGHBOURS) * n_samples * n_rows)


def _count_batches(n_cells: int) -> int:
    return int(np.clip(n_cells // MIN_BATCH_CELLS, 1, MAX_BATCHES))


def _sample_distances(layout: Layout, cell_mask: np.ndarray, k: int) -> np.ndarray:
    """Return the `k` nearest-neighbour distances for a sample of the cells in `cell_mask` that have a neighbour."""
    sample_mask = build_mask(subsample_indices(np.flatnonzero(cell_mask), MAX_SAMPLED_CELLS, seed=0), len(cell_mask))
    blocks = [block.distances for block in layout.iter_neighbours(k, query_mask=sample_mask)]
    distances = np.concatenate(blocks or [np.empty((0, k))])
    return distances[np.isfinite(distances[:, 0])]


def _build_sparse_rows(weights: np.ndarray, indices: np.ndarray, is_edge: np.ndarray, n_cells: int) -> sparse.csr_array:
    """Convert a block of neighbour `weights` and `indices` (n_rows, k) to a matrix (n_rows, n_cells)."""
    indptr = np.append(0, np.cumsum(is_edge.sum(axis=1))).astype(np.int32)
    return sparse.csr_array((weights[is_edge], indices[is_edge], indptr), (len(is_edge), n_cells))


def _stack_and_reorder(
    blocks: list[sparse.csr_array], row_cell_indices: np.ndarray, cell_indices: np.ndarray
) -> sparse.csr_array:
    """Stack `blocks`, whose rows belong to `row_cell_indices`, with rows and columns in the order of `cell_indices`.

    `blocks` is emptied to free its memory.
    """
    matrix = sparse.vstack(blocks, format="csr")
    blocks.clear()
    old_rows, new_columns = np.zeros((2, matrix.shape[1]), np.int32)  # both indexed by the dataset's cells
    old_rows[row_cell_indices], new_columns[cell_indices] = (
        np.arange(len(row_cell_indices)),
        np.arange(len(cell_indices)),
    )
    if not np.array_equal(row_cell_indices, cell_indices):
        matrix = matrix[old_rows[cell_indices]]
    return sparse.csr_array((matrix.data, new_columns[matrix.indices], matrix.indptr), (len(cell_indices),) * 2)


def _normalize_block(matrix: sparse.csr_array, start: int, stop: int, self_weight: float) -> SpatialWeights:
    """Return the diagonal block `start:stop` of `matrix`, scaled to sum to its number of cells."""
    indptr = matrix.indptr[start : stop + 1]
    weights, columns = matrix.data[indptr[0] : indptr[-1]], matrix.indices[indptr[0] : indptr[-1]]
    n_cells, total = stop - start, max(float(weights.sum(dtype=np.float64)), 1e-9)
    entries = weights * np.float32(n_cells / total), columns - start, indptr - indptr[0]
    return SpatialWeights(sparse.csr_array(entries, (n_cells, n_cells)), self_weight / (self_weight + total / n_cells))
