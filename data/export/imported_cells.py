"""Per-cell values of a filtered dataset at full length, for the exports that write every imported cell."""

import numpy as np
import pandas as pd
from scipy import sparse

from nichelens.data.core.cell_filters import QC_PASS_COLUMN, QC_REASON_COLUMN, iter_rule_masks
from nichelens.data.core.dataset import Dataset


def build_qc_columns(dataset: Dataset, *, include_excluded: bool = True) -> pd.DataFrame:
    """Return `qc_pass` and, if a row is an excluded cell, `qc_reason`, which is the first rule that a cell matches."""
    n_imported = dataset.manifest.n_cells
    if dataset.cell_filter is None or dataset.pass_mask is None or not include_excluded:
        return pd.DataFrame({QC_PASS_COLUMN: np.ones(dataset.n_cells, bool)})
    codes, reasons = np.full(n_imported, -1, np.int16), dict[str, int]()
    for rule, is_matched in iter_rule_masks(dataset.paths, dataset.cell_filter.rules, n_imported):
        if (is_first := is_matched & (codes < 0)).any():
            codes[is_first] = reasons.setdefault(f"excluded {rule.description}", len(reasons))
    reason_values = pd.Categorical.from_codes(codes, pd.Index(list(reasons), dtype=object))
    return pd.DataFrame({QC_PASS_COLUMN: dataset.pass_mask.is_passing, QC_REASON_COLUMN: reason_values})


def expand_rows(dataset: Dataset, values: np.ndarray) -> np.ndarray:
    """Return `values`, which has one row per passing cell, with a row of NaN for each excluded cell."""
    return dataset.pass_mask.expand_array(values) if dataset.pass_mask else values


def get_row_range(matrix: sparse.csr_array, start: int, end: int) -> sparse.csr_array:
    """Return `matrix[start:end]`. Unlike SciPy's slice, all rows are returned without a copy."""
    return matrix if end - start == matrix.shape[0] else matrix[start:end]


def read_corrected_rows(dataset: Dataset, start: int, end: int) -> sparse.csr_array:
    """Return the corrected layer of the imported cells from `start` to `end`. An excluded cell has its raw counts."""
    corrected = dataset.sparse_layer("corrected").by_cell
    if dataset.pass_mask is None:
        return get_row_range(corrected, start, end)
    raw = get_row_range(dataset.unfiltered.sparse_layer().by_cell, start, end)
    passing_entries = slice(*corrected.indptr[np.searchsorted(dataset.pass_mask.indices, [start, end])])
    values = raw.data.copy()
    values[np.repeat(dataset.pass_mask.is_passing[start:end], np.diff(raw.indptr))] = corrected.data[passing_entries]
    return sparse.csr_array((values, raw.indices, raw.indptr), raw.shape)
