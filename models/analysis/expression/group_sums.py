"""Sufficient statistics for tests between groups of cells, computed in one pass over a sparse matrix."""

from dataclasses import dataclass

import numpy as np

from nichelens.data.core.groups import Groups, build_groups_from_codes, compute_contingency_table
from nichelens.data.runtime.parallel import prefetch_map
from nichelens.data.runtime.progress import Progress
from nichelens.models.analysis.expression.normalization import NormalizedLayer, iter_row_slices
from nichelens.models.analysis.expression.row_sums import add_entries_by_code, iter_row_blocks

CELLS_PER_BATCH = 10_000  # the work item of one thread
# The fields of a 64-bit sort key, from the high bits to the low: gene, value, group.
GROUP_BITS = 14
MAX_GROUPS = 2**GROUP_BITS
VALUE_BITS = 31  # the value is a positive float32, whose bit pattern sorts in the same order as the number


@dataclass(frozen=True)
class GroupSums:
    """Per-group sums of each gene's expression. All arrays have shape (n_groups, n_genes).

    A cell contributes to a gene's sums only if its gene panel includes that gene.

    Attributes
    ----------
    n_cells
        The number of cells that measured the gene.
    n_detected
        The number of cells that express the gene, weighted by `NormalizedLayer.get_detection_weights`.
    linear_sum
        The sum of normalized expression.
    log_sum, log_square_sum
        The sums of log-normalized expression and of its square, as `NormalizedLayer.compute_log_squares` gives it.
    """

    n_cells: np.ndarray
    n_detected: np.ndarray
    linear_sum: np.ndarray
    log_sum: np.ndarray
    log_square_sum: np.ndarray

    def sum_other_groups(self) -> GroupSums:
        """Return, for each group, the sums over all other groups."""
        arrays = self.n_cells, self.n_detected, self.linear_sum, self.log_sum, self.log_square_sum
        return GroupSums(*(np.maximum(sums.sum(axis=0) - sums, 0) for sums in arrays))

    def compute_means(self, sums: np.ndarray) -> np.ndarray:
        """Divide `sums` by `n_cells` and return the means, with NaN where no cell measured the gene."""
        return sums / np.where(self.n_cells > 0, self.n_cells, np.nan)

    @property
    def mean_log(self) -> np.ndarray:
        return self.compute_means(self.log_sum)

    @property
    def variance_log(self) -> np.ndarray:
        return np.maximum(self.log_square_sum - self.log_sum * self.mean_log, 0) / np.maximum(self.n_cells - 1, 1)


def count_measured_cells(expression: NormalizedLayer, groups: Groups) -> np.ndarray:
    """Return the number of cells in each group that measured each gene, with shape (n_groups, n_genes)."""
    gene_panels = expression.layer.gene_panels
    panel_groups = build_groups_from_codes(gene_panels.cell_panel_indices, len(gene_panels.is_measured))
    return compute_contingency_table(groups, panel_groups).astype(np.float64) @ gene_panels.is_measured


def compute_group_sums(expression: NormalizedLayer, groups: Groups, progress: Progress | None = None) -> GroupSums:
    """Sum the expression of every gene within each group, skipping the cells that are in no group."""
    matrix, cell_indices = expression.layer.by_cell, np.concatenate(list(groups.iter_members()))
    sums = np.zeros((4, len(groups), matrix.shape[1]))
    expression.normalize_values(matrix.data[:0], cell_indices[:0])  # caches the library sizes before threads start

    def sum_cells(batch_indices: np.ndarray) -> tuple[int, np.ndarray]:
        codes = groups.codes[batch_indices]
        batch_sums = np.zeros((4, codes[-1] - codes[0] + 1, matrix.shape[1]))
        for rows, block in iter_row_blocks(matrix, batch_indices):
            entry_cells = np.repeat(batch_indices[rows], np.diff(block.indptr))
            linear_values = expression.normalize_values(block.data, entry_cells)
            log_values = np.log1p(linear_values).astype(np.float64)
            log_squares = expression.compute_log_squares(block.data, linear_values, log_values)
            terms = expression.get_detection_weights(block.data), linear_values, log_values, log_squares
            for term_sums, entries in zip(batch_sums, terms, strict=True):
                add_entries_by_code(term_sums, block, entries, codes[rows] - codes[0])
        return codes[0], batch_sums

    starts = range(0, len(cell_indices), CELLS_PER_BATCH)
    batches = ((cell_indices[start : start + CELLS_PER_BATCH],) for start in starts)
    for start, (first_code, batch_sums) in zip(starts, prefetch_map(sum_cells, batches), strict=True):
        sums[:, first_code : first_code + batch_sums.shape[1]] += batch_sums
        if progress:
            progress.report_fraction(start / len(cell_indices))
    return GroupSums(count_measured_cells(expression, groups), *sums)


def compute_rank_sums(expression: NormalizedLayer, groups: Groups, progress: Progress) -> tuple[np.ndarray, np.ndarray]:
    """Rank the cells of all groups by the expression of each gene, for the Wilcoxon rank-sum test.

    Only positive values are sorted, since all zeros have the same rank. Gene, value and group are packed into one
    integer, so that one sort ranks a block of genes.

    Returns
    -------
    rank_sums
        The sum of each group's ranks, with shape (n_groups, n_genes). Tied cells get their mean rank.
    tie_terms
        For each gene, the sum of t^3 - t over its runs of t tied cells.
    """
    matrix, n_cells = expression.layer.by_gene, count_measured_cells(expression, groups)
    rank_sums, tie_terms = np.zeros(n_cells.shape), np.zeros(n_cells.shape[1])

    def rank_genes(gene_slice: slice) -> int:
        n_genes = gene_slice.stop - gene_slice.start
        gene_indices, sort_keys = _build_sorted_keys(expression, groups, gene_slice)
        run_starts = np.flatnonzero(np.diff(sort_keys >> GROUP_BITS, prepend=-1))
        run_lengths = np.diff(run_starts, append=len(sort_keys))
        flat_indices = (sort_keys & (MAX_GROUPS - 1)) * n_genes + gene_indices
        n_positive = np.bincount(flat_indices, minlength=len(groups) * n_genes).reshape(-1, n_genes)
        # `key_ranks` does not restart at 1 for each gene, so `gene_offsets` is subtracted below.
        key_ranks = np.repeat(run_starts + (run_lengths + 1) / 2, run_lengths)
        key_rank_sums = np.bincount(flat_indices, key_ranks, n_positive.size).reshape(-1, n_genes)
        n_keys = n_positive.sum(axis=0)
        gene_offsets = np.cumsum(n_keys) - n_keys
        n_zeros = n_cells[:, gene_slice].sum(axis=0) - n_keys
        zero_rank_sums = (n_cells[:, gene_slice] - n_positive) * (n_zeros + 1) / 2
        rank_sums[:, gene_slice] = key_rank_sums + n_positive * (n_zeros - gene_offsets) + zero_rank_sums
        positive_tie_terms = np.bincount(
            gene_indices[run_starts], run_lengths * (run_lengths * run_lengths - 1.0), n_genes
        )
        tie_terms[gene_slice] = positive_tie_terms + n_zeros**3 - n_zeros
        return matrix.indptr[gene_slice.stop]

    for n_ranked in prefetch_map(rank_genes, zip(iter_row_slices(np.diff(matrix.indptr)))):
        progress.report_fraction(n_ranked / max(matrix.nnz, 1))
    return rank_sums, tie_terms


def _build_sorted_keys(expression: NormalizedLayer, groups: Groups, gene_slice: slice) -> tuple[np.ndarray, np.ndarray]:
    """Return the gene index and the sort key of each positive value in `gene_slice`, in ascending key order.

    Gene indices are relative to `gene_slice.start`. Cells that are in no group are skipped.
    """
    matrix = expression.layer.by_gene
    indptr = matrix.indptr[gene_slice.start : gene_slice.stop + 1]
    cell_indices, values = matrix.indices[indptr[0] : indptr[-1]].astype(np.intp), matrix.data[indptr[0] : indptr[-1]]
    gene_indices = np.repeat(np.arange(len(indptr) - 1), np.diff(indptr))
    group_codes = groups.codes[cell_indices]
    if not (is_ranked := (group_codes >= 0) & expression.is_expressed(values)).all():
        cell_indices, values, gene_indices, group_codes = (
            cell_indices[is_ranked],
            values[is_ranked],
            gene_indices[is_ranked],
            group_codes[is_ranked],
        )
    sort_keys = (
        gene_indices << VALUE_BITS | expression.normalize_values(values, cell_indices).view(np.int32)
    ) << GROUP_BITS | group_codes
    sort_keys.sort()
    return gene_indices, sort_keys


def compute_means_and_fractions(expression: NormalizedLayer, groups: Groups, genes: list[int]) -> np.ndarray:
    """Return each group's mean normalized expression and its fraction of expressing cells.

    `genes` holds gene indices. The two results are stacked, with shape (2, n_groups, len(genes)).
    """
    matrix, n_cells = expression.layer.by_gene, count_measured_cells(expression, groups)[:, genes]
    sums = np.zeros((2, len(groups) + 1, len(genes)))
    row_by_cell = groups.codes.astype(np.intp) + 1  # row 0 collects the cells in no group
    for column, gene_index in enumerate(genes):
        entry_slice = slice(*matrix.indptr[gene_index : gene_index + 2])
        cell_indices, values = matrix.indices[entry_slice].astype(np.intp), matrix.data[entry_slice]
        row_indices = row_by_cell[cell_indices]
        sums[0, :, column] = np.bincount(
            row_indices, expression.normalize_values(values, cell_indices), len(groups) + 1
        )
        sums[1, :, column] = np.bincount(row_indices, expression.get_detection_weights(values), len(groups) + 1)
    return sums[:, 1:] / np.where(n_cells > 0, n_cells, np.nan)
