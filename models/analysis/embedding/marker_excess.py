"""The z-scores of each cell's expression among similar cells, in all genes. They reveal what a PCA leaves out."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numba
import numpy as np
from scipy import sparse

from nichelens.data.core.scales import ValueScale, to_natural_log
from nichelens.data.runtime.parallel import parallel_map
from nichelens.models.analysis.embedding.pca import split_by_entry_count
from nichelens.models.analysis.expression.normalization import compute_median_library_size
from nichelens.models.stats.arrays import replace_entries, sum_rows_by_group
from nichelens.models.stats.blocks import split_into_blocks
from nichelens.models.stats.distances import compute_squared_distances
from nichelens.models.stats.kmeans import fit_kmeans
from nichelens.models.stats.prefetching import prefetch_next_rows
from nichelens.models.stats.sampling import subsample_indices

MAX_FIT_CELLS, MAX_KMEANS_CELLS = 40_000, 10_000
BLOCK_SIZE = 10_000  # cells that are assigned to states at a time
MAX_STATES, MIN_CELLS_PER_STATE = 48, 500
MIN_STATE_FRACTION = 0.25  # of the mean size; a smaller state could be a rare population, and would hide it
TRIMMED_FRACTION = 0.03  # the cells with the highest excess, which are left out of the means and variances
VARIANCE_FLOOR = 0.3  # relative to the variance of a typical detected gene
MIN_EXCESS_Z_SCORE = 2.5  # one transcript of a silent gene stays below this
MAX_Z_SCORE = 6.0  # so that no single gene dominates a sum
MAX_EXCESS_GENES = 16  # per cell


@dataclass(frozen=True, eq=False)
class StateModel:
    """The mean and the variance of log expression in each of a few common cell states.

    Attributes
    ----------
    values, value_scale
        The expression of all cells, with shape (n_cells, n_genes), and its scale.
    cell_indices, state_codes
        The rows of `values` that are modelled, and the state of each. The `rows` of the methods index these.
    gene_mask
        The genes that are modelled and that count towards the library size. Shape (n_genes,).
    target_sum
        Cells with more counts are scaled down to this library size. None is scaled up, which would amplify its noise.
    means, inverse_stds
        Shape (n_states, n_genes). `inverse_stds` is zero for excluded genes.
    """

    values: sparse.csr_array
    value_scale: ValueScale
    cell_indices: np.ndarray
    state_codes: np.ndarray
    gene_mask: np.ndarray
    target_sum: float
    means: np.ndarray
    inverse_stds: np.ndarray

    @classmethod
    def fit(
        cls,
        values: sparse.csr_array,
        cell_indices: np.ndarray,
        gene_mask: np.ndarray,
        state_codes: np.ndarray,
        *,
        value_scale: ValueScale,
        seed: int,
    ) -> Self:
        """Estimate the moments of the genes in `gene_mask` on a sample of cells, without its outliers."""
        rows = subsample_indices(np.arange(len(state_codes)), MAX_FIT_CELLS, seed)
        target_sum = compute_median_library_size(values[subsample_indices(cell_indices, 2000, seed)] @ gene_mask)
        model = cls(values, value_scale, cell_indices, state_codes, gene_mask, target_sum, *np.empty((2, 0)))
        excess_sums = model._fit_moments(rows).compute_excess(rows).sum(axis=1)
        return model._fit_moments(rows[excess_sums <= np.quantile(excess_sums, 1 - TRIMMED_FRACTION)])

    def read_log_values(self, rows: np.ndarray, lower_bounds: np.ndarray | None = None) -> sparse.csr_array:
        """Return the (len(rows), n_genes) log expression.

        `lower_bounds` (n_states or 1, n_genes) omits the entries whose value before the logarithm is not above it.
        """
        values, cell_indices = self.values, self.cell_indices[rows].astype(np.intp)
        lower_bounds = np.full((1, values.shape[1]), -np.inf) if lower_bounds is None else lower_bounds
        entries, gene_indices, indptr = _read_entries(
            *(values.indptr, values.indices, values.data, cell_indices),
            lower_bounds.astype(np.float32, copy=False),
            np.minimum(self.state_codes[rows], len(lower_bounds) - 1),
            self.gene_mask.astype(np.float32),
            self.target_sum if self.value_scale == "counts" else np.inf,
        )
        # NumPy vectorizes log, but not log1p, on most CPUs.
        entries = np.log(entries + 1) if self.value_scale == "counts" else to_natural_log(entries, self.value_scale)
        return sparse.csr_array((entries, gene_indices, indptr), (len(rows), values.shape[1]))

    def read_genes(self, rows: np.ndarray, gene_indices: np.ndarray) -> np.ndarray:
        """Return the dense (len(rows), len(gene_indices)) log expression."""
        lower_bounds = np.full((1, self.values.shape[1]), np.inf, np.float32)
        lower_bounds[0, gene_indices] = -np.inf
        blocks = (self.read_log_values(block, lower_bounds) for block in split_by_entry_count(rows, self.values))
        return np.vstack([block[:, gene_indices].toarray() for block in blocks])

    def compute_mean_z_scores(self, rows: np.ndarray) -> np.ndarray:
        """Return the (n_genes,) mean over `rows` of the z-scores, each clipped to between 0 and `MAX_Z_SCORE`."""
        states = self.state_codes[rows]
        z_scores = (self.read_log_values(rows).toarray() - self.means[states]) * self.inverse_stds[states]
        return z_scores.clip(0, MAX_Z_SCORE).mean(axis=0)

    def compute_excess(self, rows: np.ndarray) -> sparse.csr_array:
        """Return (len(rows), n_genes) z-scores, with only each cell's highest ones above `MIN_EXCESS_Z_SCORE`."""
        # Few values can be an excess, and only those need a logarithm. The margin covers rounding errors.
        with np.errstate(divide="ignore", over="ignore"):
            log_bounds = self.means + 0.999 * MIN_EXCESS_Z_SCORE / self.inverse_stds
            is_linear = self.value_scale in ("counts", "linear")
            bounds = np.expm1(log_bounds) if is_linear else log_bounds / to_natural_log(np.ones(1), self.value_scale)

        def compute_block(block_rows: np.ndarray) -> sparse.csr_array:
            block, states = self.read_log_values(block_rows, lower_bounds), self.state_codes[block_rows]
            arrays = block.indptr, block.indices, block.data, states, self.means, self.inverse_stds
            return sparse.csr_array(_select_highest_z_scores(*arrays), block.shape)

        lower_bounds = bounds.astype(np.float32)
        return sparse.vstack(parallel_map(compute_block, split_by_entry_count(rows, self.values)), "csr")

    def _fit_moments(self, rows: np.ndarray) -> Self:
        n_states = self.state_codes.max() + 1
        power_sums = np.zeros((3, n_states, len(self.gene_mask)))
        for block_rows in split_by_entry_count(rows, self.values):
            block = self.read_log_values(block_rows)
            sum_by_state = partial(sum_rows_by_group, codes=self.state_codes[block_rows], n_groups=n_states)
            power_sums += [sum_by_state(replace_entries(block, block.data**power)) for power in range(3)]
        sizes = np.maximum(np.bincount(self.state_codes[rows], minlength=n_states), 1)[:, None]
        means = power_sums[1] / sizes
        variances = np.maximum(power_sums[2] / sizes - means**2, 0)
        # The lowest value of a cell is that of one transcript, or about zero if the values are dense.
        unit = np.log(2) if self.value_scale == "counts" else max(np.median(block.min(axis=1, explicit=True).data), 0)
        typical_variance = np.average(variances, weights=power_sums[0] * self.gene_mask + 1e-12)
        floor = max(VARIANCE_FLOOR * typical_variance, (unit / MIN_EXCESS_Z_SCORE) ** 2, 1e-12)
        inverse_stds = self.gene_mask / np.sqrt(variances + floor)
        return replace(self, means=means.astype(np.float32), inverse_stds=inverse_stds.astype(np.float32))


def assign_states(points: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Divide `points` into common states by k-means. Return the state of each, and its squared distance from it."""
    sample = points[subsample_indices(np.arange(len(points)), MAX_KMEANS_CELLS, seed)]
    n_states = int(np.clip(len(points) // MIN_CELLS_PER_STATE, 1, MAX_STATES))
    centres, codes = fit_kmeans(sample, n_states, np.random.default_rng(seed))
    sizes = np.bincount(codes)
    centres = centres[sizes >= MIN_STATE_FRACTION * sizes.mean()].astype(np.float32)

    def assign_block(block: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        squared_distances = compute_squared_distances(block, centres)
        codes = squared_distances.argmin(axis=1)
        return codes.astype(np.int32), squared_distances[np.arange(len(block)), codes]

    state_codes, squared_distances = zip(
        *parallel_map(assign_block, split_into_blocks(points, BLOCK_SIZE)), strict=True
    )
    return np.concatenate(state_codes), np.concatenate(squared_distances)


@numba.njit(cache=True, nogil=True)
def _read_entries(
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    rows: np.ndarray,
    lower_bounds: np.ndarray,
    bound_rows: np.ndarray,
    gene_weights: np.ndarray,
    max_total: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the CSR arrays of `rows`, each scaled down to a weighted total of at most `max_total`.

    Row i retains the scaled entries that exceed `lower_bounds[bound_rows[i]]`.
    """
    capacity, count = 1, np.uintp(0)
    for row in rows:
        capacity += indptr[row + 1] - indptr[row]
    entries, columns = np.empty(capacity, np.float32), np.empty(capacity, np.int32)
    row_ends = np.zeros(len(rows) + 1, np.int32)
    for index, row in enumerate(rows):
        prefetch_next_rows(indptr, indices, data, rows, index)
        # Unsigned indices spare numba's test for negative ones.
        start, stop, total = np.uintp(indptr[row]), np.uintp(indptr[row + 1]), np.float32(0)
        for entry in range(start, stop):
            total += data[entry] * gene_weights[np.uintp(indices[entry])]
        factor, bound_row = np.float32(max_total / total if total > max_total else 1), np.uintp(bound_rows[index])
        for entry in range(start, stop):
            value, gene = data[entry] * factor, indices[entry]
            entries[count], columns[count] = value, gene
            count += np.uintp(value > lower_bounds[bound_row, np.uintp(gene)])
        row_ends[index + 1] = count
    return entries[:count], columns[:count], row_ends


@numba.njit(cache=True, nogil=True)
def _select_highest_z_scores(
    indptr: np.ndarray,
    indices: np.ndarray,
    log_values: np.ndarray,
    state_codes: np.ndarray,
    means: np.ndarray,
    inverse_stds: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the CSR arrays of each row's highest z-scores above `MIN_EXCESS_Z_SCORE`, clipped at `MAX_Z_SCORE`."""
    entries, columns = np.empty(len(indices), np.float32), np.empty(len(indices), np.int32)
    z_scores, gene_indices = np.empty(MAX_EXCESS_GENES, np.float32), np.empty(MAX_EXCESS_GENES, np.int32)
    row_ends, count = np.zeros(len(indptr), np.int32), 0
    for row, state in enumerate(state_codes):
        n_ranks = 0
        for entry in range(indptr[row], indptr[row + 1]):
            gene = indices[entry]
            z_score = (log_values[entry] - means[state, gene]) * inverse_stds[state, gene]
            if z_score > (MIN_EXCESS_Z_SCORE if n_ranks < MAX_EXCESS_GENES else z_scores[-1]):
                n_ranks = min(n_ranks + 1, MAX_EXCESS_GENES)
                insert_descending(z_scores, gene_indices, n_ranks - 1, z_score, gene)
        for rank in range(n_ranks):
            entries[count + rank], columns[count + rank] = min(z_scores[rank], MAX_Z_SCORE), gene_indices[rank]
        count += n_ranks
        row_ends[row + 1] = count
    return entries[:count].copy(), columns[:count].copy(), row_ends


@numba.njit(inline="always")
def insert_descending(scores: np.ndarray, indices: np.ndarray, rank: int, score: float, index: int) -> None:
    """Insert `score` into the descending `scores[:rank]`, and `index` at the same rank. Entry `rank` is overwritten."""
    while rank and scores[rank - 1] < score:
        scores[rank], indices[rank] = scores[rank - 1], indices[rank - 1]
        rank -= 1
    scores[rank], indices[rank] = score, index
