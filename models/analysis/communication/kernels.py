"""The loops of ligand-receptor scoring for large count matrices, compiled with numba.

Small inputs use equivalent NumPy and SciPy code, because loading numba would take longer than scoring them. Indices
are unsigned, which spares numba's test for negative ones.
"""

import numba
import numpy as np

from nichelens.models.stats.prefetching import prefetch_next_rows

type CsrArrays = tuple[np.ndarray, np.ndarray, np.ndarray]  # data, indices and indptr


@numba.njit(cache=True, nogil=True, error_model="numpy")
def read_scaled_counts(
    counts: CsrArrays,
    cell_indices: np.ndarray,
    factors: np.ndarray,
    gene_columns: np.ndarray,
    min_count: np.float32,
    gene_counts: np.ndarray,
) -> tuple[CsrArrays, np.ndarray]:
    """Return the rows `cell_indices` of `counts` times `factors`, and the mask of the entries of `min_count` or more.

    Gene g becomes the column `gene_columns[g]`, or is omitted if that is the last index of `gene_counts`. The masked
    entries are added to `gene_counts`.
    """
    (data, indices, indptr), capacity, size, omitted_column = counts, 1, np.uintp(0), len(gene_counts) - 1
    for cell_index in cell_indices:
        capacity += indptr[cell_index + 1] - indptr[cell_index]
    values, columns = np.empty(capacity, np.float32), np.empty(capacity, np.int32)
    is_expressed, row_ends = np.empty(capacity, np.bool_), np.zeros(len(cell_indices) + 1, np.int32)
    for row, cell_index in enumerate(cell_indices):
        prefetch_next_rows(indptr, indices, data, cell_indices, row)
        factor = factors[row]
        for entry in range(np.uintp(indptr[cell_index]), np.uintp(indptr[cell_index + 1])):
            count, column = data[entry], gene_columns[np.uintp(indices[entry])]
            values[size], columns[size], is_expressed[size] = count * factor, column, count >= min_count
            size += np.uintp(column != omitted_column)
        row_ends[row + 1] = size
    for entry in range(size):
        gene_counts[np.uintp(columns[entry])] += is_expressed[entry]
    return (values[:size], columns[:size].copy(), row_ends), is_expressed[:size]


@numba.njit(cache=True, nogil=True)
def average_subunits(block: CsrArrays, subunit_weights: CsrArrays, n_genes: int, output: np.ndarray) -> None:
    """Write `block @ subunit_weights.T` to the dense `output`."""
    (data, indices, indptr), (weights, subunits, subunit_starts) = block, subunit_weights
    first_subunits = subunits[subunit_starts[:-1]].astype(np.uint32)
    complexes, gene_values = np.flatnonzero(subunit_starts[1:] - subunit_starts[:-1] > 1), np.zeros(n_genes, np.float32)
    for row in range(len(indptr) - 1):
        for entry in range(np.uintp(indptr[row]), np.uintp(indptr[row + 1])):
            gene_values[np.uintp(indices[entry])] = data[entry]
        for partner in range(len(first_subunits)):
            output[row, partner] = gene_values[first_subunits[partner]]
        for complex_index in complexes:
            total = np.float32(0)
            for entry in range(subunit_starts[complex_index], subunit_starts[complex_index + 1]):
                total += weights[entry] * gene_values[subunits[entry]]
            output[row, complex_index] = total
        for gene in range(n_genes):
            gene_values[gene] = 0


@numba.njit(cache=True, nogil=True, fastmath={"contract"})
def multiply_sparse_dense(matrix: CsrArrays, values: np.ndarray, output: np.ndarray) -> None:
    """Add `matrix @ values` to `output`. Four rows of `values` are combined for each write."""
    weights, indices, indptr = matrix
    for row in range(len(output)):
        start, stop = indptr[row], indptr[row + 1]
        for entry in range(start, stop, 4):
            entry_1, entry_2, entry_3 = min(entry + 1, stop - 1), min(entry + 2, stop - 1), min(entry + 3, stop - 1)
            row_0, weight_0 = np.uintp(indices[entry]), weights[entry]
            row_1, weight_1 = np.uintp(indices[entry_1]), weights[entry_1] * np.float32(entry + 1 < stop)
            row_2, weight_2 = np.uintp(indices[entry_2]), weights[entry_2] * np.float32(entry + 2 < stop)
            row_3, weight_3 = np.uintp(indices[entry_3]), weights[entry_3] * np.float32(entry + 3 < stop)
            for column in range(values.shape[1]):
                output[row, column] += (weight_0 * values[row_0, column] + weight_1 * values[row_1, column]) + (
                    weight_2 * values[row_2, column] + weight_3 * values[row_3, column]
                )


@numba.njit(cache=True, nogil=True, fastmath={"contract", "reassoc"})
def dot_column_pairs(
    left: np.ndarray, left_columns: np.ndarray, right: np.ndarray, right_columns: np.ndarray
) -> np.ndarray:
    """Return `left[:, left_columns[i]] @ right[:, right_columns[i]]` for each i, as float64."""
    sums, n_grouped_rows = np.zeros(len(left_columns)), len(left) // 8 * 8
    for start in range(0, n_grouped_rows, 8):
        for pair in range(len(sums)):
            left_column, right_column, total = (
                np.uintp(left_columns[pair]),
                np.uintp(right_columns[pair]),
                np.float32(0),
            )
            for offset in range(8):
                total += left[np.uintp(start + offset), left_column] * right[np.uintp(start + offset), right_column]
            sums[pair] += total
    for row in range(n_grouped_rows, len(left)):
        for pair in range(len(sums)):
            sums[pair] += left[row, left_columns[pair]] * right[row, right_columns[pair]]
    return sums


@numba.njit(cache=True, nogil=True)
def sum_edge_signals(edges: CsrArrays, excess: np.ndarray, type_codes: np.ndarray, n_types: int) -> np.ndarray:
    """Return the sums of `edges[i, j] * excess[i, 0] * excess[j, 1]` by the types of i and of j."""
    (weights, indices, indptr), sums = edges, np.zeros((n_types, n_types))
    for sender in range(len(excess)):
        ligand = excess[sender, 0]
        if ligand > 0:
            sender_code = np.uintp(type_codes[sender])
            for entry in range(np.uintp(indptr[sender]), np.uintp(indptr[sender + 1])):
                receiver = np.uintp(indices[entry])
                sums[sender_code, np.uintp(type_codes[receiver])] += weights[entry] * ligand * excess[receiver, 1]
    return sums
