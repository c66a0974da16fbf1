"""Pseudobulk aggregation: expression summed per cell type and unit."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from nichelens.data.core.groups import Groups, compute_contingency_table, mask_groups
from nichelens.data.core.scales import ValueScale
from nichelens.data.runtime.parallel import parallel_map
from nichelens.models.analysis.expression.row_sums import sum_linear_rows

MIN_TOTAL_COUNT = 10  # a gene is tested in a cell type if it has this count, summed over all units
LOG_OFFSET_FRACTION = 0.05  # a fraction of a gene's mean, used as a pseudo-count for values that are not counts


@dataclass(frozen=True)
class Pseudobulk:
    """Expression summed per cell type and unit.

    Attributes
    ----------
    type_names
        The cell types.
    n_cells
        The number of cells in each sum. Shape (n_types, n_units).
    sums
        The sums, of shape (n_types, n_units, n_genes). They are NaN where a gene was not measured.
    scale
        The scale of the per-cell values. Logarithms are inverted before they are summed.
    """

    type_names: tuple[str, ...]
    n_cells: np.ndarray
    sums: np.ndarray
    scale: ValueScale

    def pool_units(self) -> Pseudobulk:
        """Return the sums over all units, as one unit. A sum is NaN if that of any unit is."""
        return replace(self, n_cells=self.n_cells.sum(axis=1, keepdims=True), sums=self.sums.sum(axis=1, keepdims=True))


def group_by_label_and_unit(labels: Groups, units: Groups) -> Groups:
    """Return one group for each combination of a label and a unit, including empty ones. Units vary fastest."""
    flat_indices = labels.codes.astype(np.int32) * len(units) + units.codes
    codes = np.where((labels.codes >= 0) & (units.codes >= 0), flat_indices, -1)
    return Groups(codes, tuple(f"{label}, {unit}" for label in labels.names for unit in units.names))


def compute_pseudobulk(
    values: sparse.csr_array, scale: ValueScale, labels: Groups, units: Groups, is_measured: np.ndarray
) -> Pseudobulk:
    """Sum expression per cell type and unit, reading a bounded number of entries at a time.

    Parameters
    ----------
    values
        The expression matrix, of shape (n_cells, n_genes).
    scale
        The scale of `values`.
    labels, units
        The cell type and the unit of each cell.
    is_measured
        A mask of shape (n_groups, n_genes), for the groups of `group_by_label_and_unit`.
    """
    sums = np.empty((len(labels), len(units), values.shape[1]))

    # The cells of a unit are mostly consecutive rows, which are read four times as fast as the cells of a type.
    def sum_unit(unit_sums: np.ndarray, cell_indices: np.ndarray) -> None:
        unit_sums[...] = sum_linear_rows(values, scale, cell_indices, labels.codes[cell_indices], len(labels))

    parallel_map(sum_unit, sums.transpose(1, 0, 2), mask_groups(units, labels.codes >= 0).iter_members())
    sums[~is_measured.reshape(sums.shape)] = np.nan
    return Pseudobulk(labels.names, compute_contingency_table(labels, units), sums, scale)


def compute_log2_means(means: np.ndarray) -> np.ndarray:
    """Return the log2 of non-count `means` (n_genes, n_units), after adding a fraction of each gene's average."""
    return np.log2(means + LOG_OFFSET_FRACTION * np.nanmean(means, axis=1, keepdims=True))
