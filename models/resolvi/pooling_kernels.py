"""Sum the entries of a CSR matrix by gene pool into preallocated arrays, compiled with numba.

`indptr` is a slice of the matrix's row pointers, and `pooled_indptr` is the same slice of the result's.
"""

import numba
import numpy as np


@numba.njit(cache=True, nogil=True)
def count_pools(indptr: np.ndarray, genes: np.ndarray, gene_pools: np.ndarray) -> np.ndarray:
    """Return the number of pools in which each row has an entry."""
    pool_counts, last_rows = np.zeros(len(indptr) - 1, np.int64), np.full(gene_pools.max() + 1, -1)
    for row in range(len(pool_counts)):
        pool_count = 0
        for gene in genes[indptr[row] : indptr[row + 1]]:
            pool = gene_pools[gene]
            pool_count += last_rows[pool] != row
            last_rows[pool] = row
        pool_counts[row] = pool_count
    return pool_counts


@numba.njit(cache=True, nogil=True)
def sum_pools(
    indptr: np.ndarray,
    genes: np.ndarray,
    values: np.ndarray,
    gene_pools: np.ndarray,
    pooled_indptr: np.ndarray,
    pools: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Write the pooled rows' sorted column indices into `pools`, and the sums of positive `values` into `sums`."""
    n_pools = gene_pools.max() + 1
    totals = np.zeros(n_pools, np.float32)
    row_pools, row_sums = np.empty(n_pools + 1, np.int32), np.empty(n_pools + 1, np.float32)
    for row in range(len(indptr) - 1):
        for entry in range(indptr[row], indptr[row + 1]):
            totals[gene_pools[genes[entry]]] += values[entry]
        length = 0
        for pool in range(n_pools):  # without a branch, which would be mispredicted for half of the pools
            row_pools[length], row_sums[length] = pool, totals[pool]
            length += totals[pool] > 0
            totals[pool] = 0
        start = pooled_indptr[row]
        for index in range(length):
            pools[start + index], sums[start + index] = row_pools[index], row_sums[index]
