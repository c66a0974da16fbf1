"""Library size normalization and log transformation of a sparse layer, and gene set scores."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from nichelens.data.core.layers import SparseLayer
from nichelens.data.core.scales import LOG_BASES, SCALE_TITLES, ValueScale, to_linear
from nichelens.data.runtime.errors import NichelensError

MAX_BLOCK_ENTRIES = 250_000  # stored values per block, small enough for the CPU cache

CORRECTED_NOTE = "This uses resolVI-corrected counts. For the measured counts, choose the raw layer."
SCALE_NOTES = {
    **{scale: f"The values are not counts, and are read as {SCALE_TITLES[scale]}." for scale in LOG_BASES},
    "linear": "The values are not counts, so they are log-transformed but not normalised by library size.",
    "scaled": "The values are scaled, and are used as they are.",
}


def require_unscaled_values(layer: SparseLayer) -> ValueScale:
    """Return the layer's value scale, or raise NichelensError if its values cannot be converted to amounts."""
    if layer.scale == "scaled":
        raise NichelensError(
            f"The {layer.name} layer has negative values, as scaled or regressed data does, so fold changes and "
            "fractions of expressing cells are undefined. Add the dataset again from its counts."
        )
    return layer.scale


def compute_median_library_size(library_sizes: np.ndarray) -> float:
    """Return the median of the positive library sizes, or 1 if there are none."""
    return float(np.median(library_sizes[library_sizes > 0])) if (library_sizes > 0).any() else 1.0


@dataclass(frozen=True, eq=False)
class NormalizedLayer:
    """A layer whose values are normalized on access, without a copy of the matrix.

    Counts are scaled to the median library size. Other values are only converted between linear and log scale.

    Attributes
    ----------
    layer
        The stored values.
    cell_mask
        The cells that determine the median library size and the shared gene panel.
    """

    layer: SparseLayer
    cell_mask: np.ndarray

    @property
    def scale(self) -> ValueScale:
        return require_unscaled_values(self.layer)

    @property
    def notes(self) -> list[str]:
        """Notes for the user on values other than raw counts."""
        if self.layer.name == "corrected":
            return [CORRECTED_NOTE]
        return [note] if (note := SCALE_NOTES.get(self.layer.scale)) else []

    @property
    def unit(self) -> str:
        """The axis label for log-normalized values."""
        return {"counts": "log(1 + normalised counts)", "scaled": "scaled values"}.get(self.layer.scale, "log values")

    @cached_property
    def library_sizes(self) -> np.ndarray:
        """Each cell's total over the genes that all cells in `cell_mask` measured.

        A total over all genes would lower the shared genes' values in cells with a larger panel.
        """
        gene_panels = self.layer.gene_panels
        if not gene_panels.is_measured.all():
            is_used = (
                np.bincount(gene_panels.cell_panel_indices[self.cell_mask], minlength=len(gene_panels.is_measured)) > 0
            )
            is_shared = gene_panels.is_measured[is_used].all(axis=0)
            if is_shared.any():
                shared_totals = _sum_over_genes(self.layer, is_shared.tobytes())
                return np.maximum(shared_totals, np.minimum(self.layer.cell_totals, 1))
        return self.layer.cell_totals

    @cached_property
    def target_sum(self) -> np.float32:
        return np.float32(compute_median_library_size(self.library_sizes[self.cell_mask]))

    @cached_property
    def _nonzero_library_sizes(self) -> np.ndarray:
        if self.layer.name == "corrected":  # the remainders in an emptied cell must not be scaled up to a whole cell
            return np.maximum(self.library_sizes, np.float32(1))
        return np.where(self.library_sizes > 0, self.library_sizes, np.float32(1))

    def normalize_values(self, values: np.ndarray, cells: np.ndarray | slice) -> np.ndarray:
        """Return stored `values` normalized, on a linear scale. `cells` holds the cell index of each value."""
        if self.scale == "counts":
            return values / self._nonzero_library_sizes[cells] * self.target_sum  # dividing first preserves exact ties
        return to_linear(values, self.scale)

    def log_normalize_values(self, values: np.ndarray, cells: np.ndarray | slice) -> np.ndarray:
        """Return log(1 + x) of `normalize_values`. Scaled values are returned unchanged."""
        return values if self.layer.scale == "scaled" else np.log1p(self.normalize_values(values, cells))

    def get_detection_weights(self, values: np.ndarray) -> np.ndarray:
        """Return each stored value's contribution to a count of expressing cells: at most 1, less if fractional."""
        return np.minimum(values, 1) if self.scale == "counts" else np.sign(values)

    def compute_log_squares(self, values: np.ndarray, linear_values: np.ndarray, log_values: np.ndarray) -> np.ndarray:
        """Return the second moment of `log_values`, given the stored `values` and their normalized `linear_values`.

        A corrected count v below 1 stands for one count with probability v, and has that variance. Without it, a
        t-test would give a gene whose counts were all shrunk to 0.02 the same score as before the correction.
        """
        if self.layer.name != "corrected":
            return log_values**2
        log_counts = np.log1p(linear_values / np.clip(values, 1e-30, 1))
        return np.maximum(log_values**2, np.minimum(values, 1) * log_counts**2)

    @property
    def min_expressed_value(self) -> np.float32:
        """The lowest stored value that ranks above zero. Corrected counts below 0.5 are remainders of removed ones."""
        return np.float32(0.5) if self.layer.name == "corrected" else np.finfo(np.float32).tiny

    def is_expressed(self, values: np.ndarray) -> np.ndarray:
        """Return which stored values rank above zero."""
        return values >= self.min_expressed_value

    @cached_property
    def count_unit(self) -> float:
        """The normalized value of about one count, estimated from the smallest values if they are not counts."""
        if self.scale == "counts" or not self.layer.by_cell.nnz:
            return 1.0
        return float(np.quantile(self.normalize_values(self.layer.by_cell.data[:MAX_BLOCK_ENTRIES], slice(None)), 0.1))

    def get_gene_values(self, gene_index: int) -> np.ndarray:
        """Return one gene's log expression in every cell of the dataset, with NaN where it was not measured."""
        return self.log_normalize_values(self.layer.get_gene_values(gene_index), slice(None))

    def get_gene_entries(self, gene_index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the cells with a stored value for one gene, and its log expression in them."""
        matrix = self.layer.by_gene
        entry_slice = slice(*matrix.indptr[gene_index : gene_index + 2])
        cell_indices = matrix.indices[entry_slice].astype(np.intp)
        return cell_indices, self.log_normalize_values(matrix.data[entry_slice], cell_indices)


@lru_cache(maxsize=8)
def _sum_over_genes(layer: SparseLayer, gene_mask_bytes: bytes) -> np.ndarray:
    return layer.by_cell @ np.frombuffer(gene_mask_bytes, bool).astype(np.float32)


def iter_row_slices(row_lengths: np.ndarray, max_entries: int = MAX_BLOCK_ENTRIES) -> Iterator[slice]:
    """Split the rows of a sparse matrix into consecutive slices of about `max_entries` stored values."""
    boundaries = np.flatnonzero(np.diff(np.cumsum(row_lengths + 1, dtype=np.int64) // max_entries)) + 1
    return map(slice, [0, *boundaries], [*boundaries, len(row_lengths)], strict=True)


def score_gene_set(layer: SparseLayer, genes: np.ndarray) -> np.ndarray:
    """Return each cell's mean z-score of log expression over the gene indices `genes`.

    Genes that a cell did not measure are skipped. The score is NaN if it measured none of them.
    """
    gene_panels, n_cells = layer.gene_panels, layer.by_cell.shape[0]
    panel_indices = gene_panels.cell_panel_indices
    expression = NormalizedLayer(layer, np.ones(n_cells, bool))
    panel_sizes = np.bincount(panel_indices, minlength=len(gene_panels.is_measured))
    scaled_sums = np.zeros(n_cells, np.float32)
    # Means are subtracted once per gene panel, so that the loop touches only stored values.
    offsets, gene_counts = np.zeros((2, len(panel_sizes)))
    for gene_index in genes:
        cell_indices, values = expression.get_gene_entries(gene_index)
        is_measured = gene_panels.is_measured[:, gene_index]
        n_measured = max(panel_sizes[is_measured].sum(), 1)
        mean = values.sum(dtype=np.float64) / n_measured
        variance = np.square(values, dtype=np.float64).sum() / n_measured - mean**2
        if variance > 1e-12:
            np.add.at(scaled_sums, cell_indices, values / np.float32(np.sqrt(variance)))
            offsets += is_measured * mean / np.sqrt(variance)
            gene_counts += is_measured
    divisors = np.where(gene_counts > 0, gene_counts, np.nan)
    return ((scaled_sums - offsets[panel_indices]) / divisors[panel_indices]).astype(np.float32)
