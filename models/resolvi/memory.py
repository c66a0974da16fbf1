"""The estimate of a fit's peak memory. Pages call it, so this module imports neither torch nor numba."""

from scipy import sparse

from nichelens.data.runtime.parallel import N_THREADS
from nichelens.data.store.scratch_arrays import estimate_allocated_bytes

IMPORT_BYTES = 450_000_000  # torch, numba and scikit-learn
SUBGRAPH_BYTES = 200_000_000  # the temporary arrays of a full subgraph
SUBGRAPH_ENTRIES = 1_000_000  # the non-zero counts of a full subgraph
BYTES_PER_CELL = 300  # the neighbour graph (160), the candidate types (48), and indices, totals and codes
BYTES_PER_SECTION_GENE = 40  # the background profiles and the decoder's biases
POSTERIOR_WIDTHS = 10, 10, 64  # the latent mean, its standard deviation, and the decoder's hidden layer
MAX_UNPOOLED_GENES = 600
N_POOLS = 256


def estimate_fit_bytes(counts: sparse.csr_array, n_sections: int, n_labels: int) -> int:
    """Return the peak of allocated memory for the (n_cells, n_genes) `counts`. Arrays on disk do not count."""
    n_cells, n_genes = counts.shape
    n_cleaned_arrays = 2 if n_labels else 1
    array_lengths = [counts.nnz] * n_cleaned_arrays + [width * n_cells for width in (*POSTERIOR_WIDTHS, n_labels)]
    if n_genes > MAX_UNPOOLED_GENES:  # the pooled column indices, counts and cleaned values
        array_lengths += [min(counts.nnz, N_POOLS * n_cells)] * 3
    n_subgraphs = min(counts.nnz / SUBGRAPH_ENTRIES, N_THREADS + 1)
    return int(
        IMPORT_BYTES
        + SUBGRAPH_BYTES * n_subgraphs
        + BYTES_PER_CELL * n_cells
        + BYTES_PER_SECTION_GENE * n_sections * n_genes
        + sum(estimate_allocated_bytes(4 * length) for length in array_lengths)
    )
