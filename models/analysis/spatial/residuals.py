"""Standardized residuals of expression under a model without spatial structure."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from nichelens.data.core.groups import Groups
from nichelens.models.analysis.spatial.row_blocks import iter_row_blocks
from nichelens.models.stats.arrays import build_one_hot, get_entry_rows


@dataclass(frozen=True, eq=False)
class ResidualModel:
    """A null model of expression without spatial structure, fitted within each sample.

    Attributes
    ----------
    values
        The values, of shape (n_cells, n_genes), as float32.
    samples
        The groups of cells, such as sections, that have their own gene means.
    is_counts
        Whether to use a negative binomial model with a library size offset, and not a normal model.
    """

    values: sparse.csc_array
    samples: Groups
    is_counts: bool

    def compute_residuals(self, genes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Standardize the expression of the genes with the indices `genes`.

        Returns
        -------
        residuals
            Centred Pearson residuals with a variance of at most 1, which are 0 in a sample where the gene is constant
            or unmeasured. Shape (n_cells, n_genes).
        is_variable
            Whether the gene varies in the sample. Shape (n_samples, n_genes).
        """
        matrix, codes, n_samples = self.values[:, genes], self.samples.codes, len(self.samples)
        values, row_blocks = matrix.toarray(order="C"), list(iter_row_blocks(*matrix.shape))
        if self.is_counts:
            rates, dispersions = self._fit_counts(matrix)
            for rows in row_blocks:
                means = rates.take(codes[rows], axis=0) * self.library_sizes[rows, None]
                values[rows] -= means
                values[rows] /= np.sqrt(np.maximum(means * (1 + means * dispersions), 1e-12))
        # The test assumes a mean of 0 and a variance of 1, which Pearson residuals lack where the count model misfits.
        means, squares = np.zeros((2, n_samples, len(genes)))
        for rows in row_blocks:
            block = values[rows].astype(np.float64)
            indicator = build_one_hot(codes[rows], n_samples).T
            means += indicator @ block
            squares += indicator @ np.square(block, out=block)
        sizes = np.maximum(self.samples.sizes, 1)[:, None]
        means /= sizes
        variance = squares / sizes - means**2
        is_variable = variance > 1e-12 * np.maximum(means**2, 1)
        # Pearson residuals are never scaled up. That would restore the pattern of a gene that resolVI has removed.
        scales = (is_variable / np.sqrt(np.maximum(variance, 1 if self.is_counts else 1e-12))).astype(np.float32)
        offsets = means.astype(np.float32)
        for rows in row_blocks:
            values[rows] -= offsets.take(codes[rows], axis=0)
            values[rows] *= scales.take(codes[rows], axis=0)
        return values, is_variable

    @cached_property
    def library_sizes(self) -> np.ndarray:
        return self.values @ np.ones(self.values.shape[1], np.float32)

    @cached_property
    def _library_size_sums(self) -> np.ndarray:
        """Each sample's sum of library sizes and of their squares. Shape (2, n_samples)."""
        sizes = self.library_sizes.astype(np.float64)
        return np.array([np.bincount(self.samples.codes, sizes**power, len(self.samples)) for power in (1, 2)])

    def _fit_counts(self, counts: sparse.csc_array) -> tuple[np.ndarray, np.ndarray]:
        """Return the rates (n_samples, n_genes) and the dispersions (n_genes,), by moments of the non-zero `counts`."""
        n_genes, values = counts.shape[1], counts.data.astype(np.float64)
        gene_indices, (size_sums, size_squares) = get_entry_rows(counts.indptr), self._library_size_sums
        flat_indices = self.samples.codes.take(counts.indices).astype(np.intp) * n_genes + gene_indices
        totals, weighted_totals = (
            np.bincount(flat_indices, terms, len(self.samples) * n_genes).reshape(-1, n_genes)
            for terms in (values, values * self.library_sizes.take(counts.indices))
        )
        rates = totals / np.maximum(size_sums, 1e-12)[:, None]
        mean_squares = size_squares @ rates**2
        squared_errors = np.bincount(gene_indices, values**2, n_genes) + mean_squares
        excess_variance = squared_errors - (2 * rates * weighted_totals + totals).sum(axis=0)
        return rates.astype(np.float32), (excess_variance.clip(0) / np.maximum(mean_squares, 1e-12)).astype(np.float32)
