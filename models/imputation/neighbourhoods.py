"""The spatial neighbourhoods of the query's cells, and averages over them."""

import numpy as np
from scipy import sparse

from nichelens.data.core.groups import Groups
from nichelens.data.core.layouts import Layout
from nichelens.data.core.neighbours.search import find_nearest_neighbours
from nichelens.data.runtime.parallel import parallel_map
from nichelens.models.alignment.expression import BLOCK_SIZE
from nichelens.models.stats.blocks import build_sparse_weights, split_into_blocks
from nichelens.models.stats.categorical import softmax

SMOOTHING_CELLS = 16  # in a neighbourhood, including its centre
SMOOTHING_TEMPERATURE = 0.25  # in units of cosine similarity


def find_neighbourhoods(
    layout: Layout, cell_indices: np.ndarray, size: int, centre_rows: np.ndarray | None = None
) -> np.ndarray:
    """Return each centre's own row in `cell_indices`, followed by the rows of its nearest cells among them.

    The shape is (n_centres, size), and the default centres are all rows. A missing neighbour repeats the centre.
    """
    centre_rows = np.arange(len(cell_indices)) if centre_rows is None else centre_rows
    output_rows = np.full(len(cell_indices), -1)
    output_rows[centre_rows] = np.arange(len(centre_rows))
    neighbourhoods = np.repeat(centre_rows.astype(np.int32)[:, None], size, axis=1)
    systems = Groups(layout.coordinate_systems.codes[cell_indices], layout.coordinate_systems.names)
    for block in find_nearest_neighbours(
        layout.positions[cell_indices], systems, size - 1, query_mask=output_rows >= 0
    ):
        neighbourhoods[output_rows[block.cells], 1:] = np.where(block.indices < 0, block.cells[:, None], block.indices)
    return neighbourhoods


def build_smoother(neighbourhoods: np.ndarray, points: np.ndarray) -> sparse.csr_array:
    """Return the (n_cells, n_cells) matrix that averages over the neighbours whose `points` resemble a cell's own.

    Equal weights would give a cell the genes of other cell types next to it.
    """

    def compute_weights(block: np.ndarray) -> np.ndarray:
        return softmax(np.einsum("nd,nkd->nk", points[block[:, 0]], points[block]) / SMOOTHING_TEMPERATURE)

    neighbourhoods = neighbourhoods[:, :SMOOTHING_CELLS]
    weights = np.concatenate(parallel_map(compute_weights, split_into_blocks(neighbourhoods, BLOCK_SIZE)))
    return build_sparse_weights(neighbourhoods, weights, len(points))
