"""Split the spots of a reference into pseudo-cells that resemble the query's cells.

A network that is trained on spots, which mix several cells, generalises poorly to single cells. Each spot is therefore
deconvolved into the query's expression states, and its counts are sampled into a few pseudo-cells of those states.
"""

from dataclasses import replace

import numpy as np
from scipy import sparse

from nichelens.models.alignment.cells import ObservedCells
from nichelens.models.alignment.expression import ExpressionMatrix
from nichelens.models.alignment.states import StateClustering
from nichelens.models.nn.device import to_device
from nichelens.models.remap.inputs.reference import SpatialReference
from nichelens.models.stats.categorical import sample_categorical
from nichelens.models.stats.deconvolution import deconvolve_spots

MAX_FIT_SPOTS = 3000  # spots on which the gene efficiencies are fitted
MAX_STATES = 64
CELLS_PER_SPOT = 6
MAX_PSEUDO_CELLS = 200_000  # a large reference gets fewer pseudo-cells per spot


def split_spots(reference: SpatialReference, query: ObservedCells, rng: np.random.Generator) -> SpatialReference:
    """Return a reference of pseudo-cells, each at the position of the spot from which it was sampled."""
    states = StateClustering.fit(query, rng, max_states=MAX_STATES).states
    spot_sample = reference.expression.sample_rows(rng, MAX_FIT_SPOTS)
    _, profiles = deconvolve_spots(spot_sample, states.profiles, fit_gene_efficiencies=True)
    # The library size of one cell of each state, at the sequencing depth of the spots.
    library_sizes = states.means.sum(axis=1)
    library_sizes *= np.median(spot_sample.sum(axis=1)) / CELLS_PER_SPOT / (states.proportions @ library_sizes)
    is_counts = reference.expression.scale == "counts"
    cells_per_spot = int(np.clip(MAX_PSEUDO_CELLS // len(reference), 1, CELLS_PER_SPOT))
    count_blocks, index_blocks = [], []
    for rows, spot_counts in reference.expression.iter_blocks():
        state_counts = deconvolve_spots(spot_counts, profiles, fit_gene_efficiencies=False)[0]
        expected_counts = state_counts @ profiles + 1e-9
        for state_indices in sample_categorical(state_counts / library_sizes, cells_per_spot, rng):
            fractions = np.minimum(library_sizes[state_indices, None] * profiles[state_indices] / expected_counts, 1)
            counts = rng.binomial(np.rint(spot_counts).astype(int), fractions) if is_counts else spot_counts * fractions
            is_nonempty = counts.any(axis=1)
            count_blocks.append(sparse.csr_array(counts[is_nonempty].astype(np.float32)))
            index_blocks.append(rows.start + np.flatnonzero(is_nonempty))
    spot_indices = np.concatenate(index_blocks)
    values = to_device(sparse.vstack(count_blocks, format="csr"))
    expression = ExpressionMatrix(values, np.arange(len(spot_indices)), scale=reference.expression.linear_scale)
    spots = reference.select_rows(spot_indices)
    return replace(spots, expression=expression, spot_indices=spot_indices, spot_expression=spots.expression)
