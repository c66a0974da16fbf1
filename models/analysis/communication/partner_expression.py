"""Ligand-receptor pairs, and the expression of their partners adjusted for sequencing depth.

A `partner` is a ligand or a receptor. It is one gene, or a complex whose expression is the mean of its subunits.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from nichelens.models.analysis.expression import row_sums
from nichelens.models.analysis.expression.normalization import NormalizedLayer, iter_row_slices
from nichelens.models.analysis.spatial.row_blocks import iter_row_blocks
from nichelens.models.stats.arrays import replace_entries

MAX_BLOCK_ENTRIES = 400_000  # of a block of cells, in sparse and in dense form; small enough for the CPU cache
MAX_SPOT_DEGREE = 6  # the maximum degree of the polynomial in log depth
MAX_DEPTH_STRATA, MIN_STRATUM_SIZE = 20, 50


@dataclass(frozen=True, eq=False)
class LigandReceptorPairs:
    """A list of pairs, with each distinct partner stored once.

    Attributes
    ----------
    subunit_weights
        The matrix that averages the subunits of each partner. Shape (n_partners, n_genes).
    ligand_indices, receptor_indices
        The two partners of each pair. Shape (n_pairs,).
    is_contact
        Whether each pair is contact-dependent. Shape (n_pairs,).
    """

    subunit_weights: sparse.csr_array
    ligand_indices: np.ndarray
    receptor_indices: np.ndarray
    is_contact: np.ndarray

    @classmethod
    def from_subunits(
        cls, ligands: list[tuple[int, ...]], receptors: list[tuple[int, ...]], is_contact: np.ndarray, n_genes: int
    ) -> LigandReceptorPairs:
        """Create the list from the gene indices of each pair's ligand subunits and receptor subunits."""
        partner_indices = {subunits: index for index, subunits in enumerate(dict.fromkeys([*ligands, *receptors]))}
        sizes = np.array([len(subunits) for subunits in partner_indices])
        entries = np.repeat(1 / sizes, sizes), np.concatenate(list(partner_indices)), np.append(0, np.cumsum(sizes))
        return cls(
            sparse.csr_array(entries, (len(partner_indices), n_genes), dtype=np.float32),
            np.array([partner_indices[subunits] for subunits in ligands]),
            np.array([partner_indices[subunits] for subunits in receptors]),
            np.asarray(is_contact, bool),
        )

    def __len__(self) -> int:
        return len(self.ligand_indices)

    @cached_property
    def has_common_gene(self) -> np.ndarray:
        """For each pair, whether a gene is a subunit of both the ligand and the receptor."""
        overlap = self.subunit_weights[self.ligand_indices] * self.subunit_weights[self.receptor_indices]
        return overlap.sum(axis=1) > 0


class PartnerExpression:
    """The log-normalized expression of all partners in the cells of one subgraph.

    After library size normalization, the detection rate of a gene still depends on sequencing depth, so any two genes
    would correlate along a depth gradient. A quadratic in log depth is therefore regressed out together with the mean.

    Two genes in one spot have exactly the same depth, so any remaining dependence correlates them. With `is_spots`, the
    polynomial has a higher degree, and the null distribution is conditional on strata of depth.

    Attributes
    ----------
    n_expressing_cells
        The number of cells that express each partner. Shape (n_partners,).
    is_measured
        Whether all subunits of each partner are in these cells' gene panel. Shape (n_partners,).
    strata
        An indicator matrix of the shape (n_strata, n_cells).
    is_compiled
        Whether the matrix is large enough to be scored with `kernels`.
    """

    def __init__(
        self, expression: NormalizedLayer, cell_indices: np.ndarray, pairs: LigandReceptorPairs, *, is_spots: bool
    ) -> None:
        gene_indices = np.unique(pairs.subunit_weights.indices)
        self._subunit_weights = pairs.subunit_weights[:, gene_indices]
        self.is_compiled = expression.layer.by_cell.nnz >= row_sums.MIN_COMPILED_ENTRIES
        self._blocks, self.n_expressing_cells = _read_genes(
            expression, cell_indices, gene_indices, self._subunit_weights, is_compiled=self.is_compiled
        )
        gene_panels = expression.layer.gene_panels
        is_unmeasured = ~gene_panels.is_measured[gene_panels.cell_panel_indices[cell_indices[0]]]
        self.is_measured = pairs.subunit_weights @ is_unmeasured == 0
        log_depth = np.log1p(expression.library_sizes[cell_indices].astype(np.float64))
        if not is_spots:
            design, n_strata = np.vander((log_depth - log_depth.mean()) * (expression.scale != "linear"), 3), 1
        else:
            design = _build_polynomial_basis(log_depth)
            n_strata = min(len(cell_indices) // MIN_STRATUM_SIZE, MAX_DEPTH_STRATA)
            if expression.scale != "counts":
                # Normalized values have lost their library sizes, but the number of detected genes follows depth.
                log_depth = np.log1p(np.diff(expression.layer.by_cell.indptr)[cell_indices])
                design = np.hstack([design, _build_polynomial_basis(log_depth)])
        basis, singular_values, _ = np.linalg.svd(design, full_matrices=False)
        self._design_basis = basis[:, singular_values > 1e-4 * singular_values[0]].astype(np.float32)
        self.strata = _stratify_by_depth(log_depth, max(n_strata, 1))

    def regress_out_depth(self, values: np.ndarray) -> np.ndarray:
        """Replace `values` (n_cells, n_variables) by their residuals, which have zero mean, and return them."""
        row_blocks, basis = list(iter_row_blocks(*values.shape)), self._design_basis
        coefficients = np.sum([basis[rows].T @ values[rows] for rows in row_blocks], axis=0, dtype=np.float64)
        coefficients = coefficients.astype(np.float32)
        for rows in row_blocks:
            values[rows] -= basis[rows] @ coefficients
        return values

    def compute_residuals(self, *index_arrays: np.ndarray) -> list[np.ndarray]:
        """Return, for each array of partner indices, the residual expression of shape (n_cells, len(indices))."""
        outputs = [np.empty((len(self._design_basis), len(indices)), np.float32) for indices in index_arrays]
        weight_matrices, start = [self._subunit_weights[indices] for indices in index_arrays], 0
        for block in self._blocks:
            average_subunits = _average_compiled if self.is_compiled else _average_subunits
            gene_values = block if self.is_compiled else block.toarray()
            for output, weights in zip(outputs, weight_matrices, strict=True):
                average_subunits(gene_values, weights, output[start : start + block.shape[0]])
            start += block.shape[0]
        return [self.regress_out_depth(output) for output in outputs]


def _build_polynomial_basis(log_depth: np.ndarray) -> np.ndarray:
    """Return a Legendre basis (n_spots, degree + 1) of `log_depth`, with a lower degree for few spots."""
    degree = int(np.clip(len(log_depth) // MIN_STRATUM_SIZE, 2, MAX_SPOT_DEGREE))
    if np.ptp(log_depth) < 1e-3:  # library sizes that differ only by rounding errors
        return np.ones((len(log_depth), 1))
    scaled_depth = (log_depth - log_depth.min()) / np.ptp(log_depth)
    return np.polynomial.legendre.legvander(2 * scaled_depth - 1, degree)


def _stratify_by_depth(log_depth: np.ndarray, n_strata: int) -> sparse.csr_array:
    """Return the indicator matrix (n_strata, n_cells) of up to `n_strata` quantile bins of `log_depth`."""
    edges = np.quantile(log_depth, np.arange(1, n_strata) / n_strata)
    codes = np.unique(np.searchsorted(edges, log_depth), return_inverse=True)[1]
    return sparse.csr_array((np.ones(len(log_depth), np.float32), (codes, np.arange(len(log_depth)))))


def _read_genes(
    expression: NormalizedLayer,
    cell_indices: np.ndarray,
    gene_indices: np.ndarray,
    subunit_weights: sparse.csr_array,
    *,
    is_compiled: bool,
) -> tuple[list[sparse.csr_array], np.ndarray]:
    """Return the log-normalized values of `gene_indices` in blocks of cells, and each partner's expressing cell count.

    `subunit_weights` has one column for each of `gene_indices`.
    """
    matrix, blocks = expression.layer.by_cell, []
    is_complex = np.diff(subunit_weights.indptr) > 1
    complex_weights = subunit_weights[np.flatnonzero(is_complex)].T.tocsr()
    gene_counts, complex_counts = np.zeros(len(gene_indices) + 1, np.int64), np.zeros(is_complex.sum(), np.int64)
    row_lengths = matrix.indptr[cell_indices + 1] - matrix.indptr[cell_indices]
    read_block = _read_block_compiled if is_compiled and expression.scale == "counts" else _read_block
    for rows in iter_row_slices(np.maximum(row_lengths, len(gene_indices)), max_entries=MAX_BLOCK_ENTRIES):
        block, is_expressed = read_block(expression, cell_indices[rows], gene_indices, gene_counts)
        if len(complex_counts):
            products = replace_entries(block, is_expressed.astype(np.float32)) @ complex_weights
            complex_counts += np.bincount(products.indices[products.data > 0], minlength=len(complex_counts))
        blocks.append(block)
    n_expressing_cells = gene_counts[subunit_weights.indices[subunit_weights.indptr[:-1]]]
    n_expressing_cells[is_complex] = complex_counts
    return blocks, n_expressing_cells


def _read_block(
    expression: NormalizedLayer, cell_indices: np.ndarray, gene_indices: np.ndarray, gene_counts: np.ndarray
) -> tuple[sparse.csr_array, np.ndarray]:
    """Return the log-normalized values and the mask of the expressed entries, which are added to `gene_counts`."""
    block = expression.layer.by_cell[cell_indices][:, gene_indices]
    is_expressed = expression.is_expressed(block.data)
    gene_counts += np.bincount(block.indices[is_expressed], minlength=len(gene_counts))
    values = expression.normalize_values(block.data, np.repeat(cell_indices, np.diff(block.indptr)))
    return replace_entries(block, _compute_log1p(values)), is_expressed


def _read_block_compiled(
    expression: NormalizedLayer, cell_indices: np.ndarray, gene_indices: np.ndarray, gene_counts: np.ndarray
) -> tuple[sparse.csr_array, np.ndarray]:
    """Return the result of `_read_block` for a layer of counts."""
    from nichelens.models.analysis.communication.kernels import read_scaled_counts

    matrix = expression.layer.by_cell
    gene_columns = np.full(matrix.shape[1], len(gene_indices), np.int32)
    gene_columns[gene_indices] = np.arange(len(gene_indices))
    factors = expression.normalize_values(np.ones(len(cell_indices), np.float32), cell_indices)
    (values, columns, indptr), is_expressed = read_scaled_counts(
        (matrix.data, matrix.indices, matrix.indptr),
        cell_indices.astype(np.intp),
        factors,
        gene_columns,
        expression.min_expressed_value,
        gene_counts,
    )
    values += 1
    return sparse.csr_array((np.log(values), columns, indptr), (len(cell_indices), len(gene_indices))), is_expressed


def _average_compiled(block: sparse.csr_array, subunit_weights: sparse.csr_array, output: np.ndarray) -> None:
    from nichelens.models.analysis.communication.kernels import average_subunits

    weight_arrays = subunit_weights.data, subunit_weights.indices, subunit_weights.indptr
    average_subunits((block.data, block.indices, block.indptr), weight_arrays, block.shape[1], output)


def _average_subunits(gene_values: np.ndarray, subunit_weights: sparse.csr_array, output: np.ndarray) -> None:
    """Write `gene_values @ subunit_weights.T` to `output`. Most partners have one subunit, which is only copied."""
    gene_values.take(subunit_weights.indices[subunit_weights.indptr[:-1]], axis=1, out=output, mode="clip")
    if len(complexes := np.flatnonzero(np.diff(subunit_weights.indptr) > 1)):
        output[:, complexes] = (subunit_weights[complexes] @ gene_values.T).T


def _compute_log1p(values: np.ndarray) -> np.ndarray:
    """Return `np.log1p` through `np.log`, which is vectorized on more CPUs. The last term corrects the rounded sum."""
    sums = 1 + values
    return np.log(sums) + (values - (sums - 1)) / sums
