"""Log-normalization and principal component analysis (PCA) of sparse expression values."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain

import numpy as np
from scipy import sparse

from nichelens.data.core.scales import ValueScale, to_natural_log
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_count
from nichelens.data.runtime.parallel import parallel_map
from nichelens.models.analysis.expression.normalization import compute_median_library_size
from nichelens.models.stats.arrays import is_on_device, replace_entries, scale_block_size, to_host_csr
from nichelens.models.stats.blocks import split_into_blocks
from nichelens.models.stats.sampling import subsample_indices

MAX_VARIABLE_GENES = 2000
MAX_FIT_CELLS = 50_000  # bounds the dense sample on which the components are fitted
MAX_COMPONENTS = 30
MAX_INPUT_COMPONENTS = 2 * MAX_COMPONENTS  # before batch integration, because batch effects occupy some of them
MIN_LANCZOS_SIZE = 1200  # cells and genes from which iterating is faster than a full eigendecomposition
BLOCK_ENTRIES = 1_000_000  # stored values that are processed at a time


def log_normalize(values: sparse.csr_array, scale: ValueScale, target_sum: float) -> sparse.csr_array:
    """Convert (n_cells, n_genes) `values` on `scale` to log1p. Counts are first normalized to `target_sum` per cell."""
    if scale != "counts":
        return replace_entries(values, to_natural_log(values.data, scale))
    library_sizes = np.maximum(values.sum(axis=1), 1e-6)
    entries = values.data * np.repeat((target_sum / library_sizes).astype(np.float32), np.diff(values.indptr))
    return replace_entries(values, np.log(entries + 1))  # NumPy vectorizes log, but not log1p, on most CPUs


def split_by_entry_count(rows: np.ndarray, values: sparse.csr_array) -> list[np.ndarray]:
    """Split `rows` into blocks that have about `BLOCK_ENTRIES` stored entries at the mean density of `values`."""
    max_rows = max(1, BLOCK_ENTRIES * values.shape[0] // max(len(values.data), values.shape[0] * MAX_COMPONENTS))
    return split_into_blocks(rows, scale_block_size(max_rows, values))


def compute_pca(
    values: sparse.csr_array,
    cell_indices: np.ndarray,
    gene_mask: np.ndarray,
    *,
    value_scale: ValueScale,
    seed: int,
    max_fit_cells: int = MAX_FIT_CELLS,
    max_components: int = MAX_COMPONENTS,
) -> np.ndarray:
    """Fit a PCA of the most variable genes on a sample of cells, and project all selected cells onto it.

    Parameters
    ----------
    values
        The expression, with shape (n_cells, n_genes).
    cell_indices
        The rows to project.
    gene_mask
        The mask of the genes to consider, with shape (n_genes,).
    value_scale
        The scale of `values`, which determines their normalization.
    seed
        The seed of the sample.
    max_fit_cells
        The size of the sample.
    max_components
        The number of components, if there are enough cells and genes.

    Returns
    -------
    Scores of shape (len(cell_indices), n_components).
    """
    if len(cell_indices) < 3 or gene_mask.sum() < 2:
        raise NichelensError(
            "PCA needs at least 3 cells and 2 genes that all of them measured, but found "
            f"{format_count(len(cell_indices), 'cell')} and {format_count(gene_mask.sum(), 'such gene')}. Select more "
            "cells, or sections with the same gene panel."
        )
    sample_blocks = split_by_entry_count(subsample_indices(cell_indices, max_fit_cells, seed), values)

    def read_rows(rows: np.ndarray) -> sparse.csr_array:
        return values[rows] if gene_mask.all() else values[rows][:, gene_mask]

    library_sizes = np.concatenate([to_host_csr(read_rows(rows)).sum(axis=1) for rows in sample_blocks])
    normalize = partial(log_normalize, scale=value_scale, target_sum=compute_median_library_size(library_sizes))
    mean, loadings = _fit_loadings(lambda rows: normalize(to_host_csr(read_rows(rows))), sample_blocks, max_components)
    scores = np.empty((len(cell_indices), loadings.shape[1]), np.float32)
    offset = (mean @ loadings).astype(np.float32)  # centring afterwards keeps the input sparse

    def project_block(rows: np.ndarray) -> None:
        scores[rows] = np.asarray(normalize(read_rows(cell_indices[rows])) @ loadings) - offset

    blocks = split_by_entry_count(np.arange(len(cell_indices)), values)
    list((map if is_on_device(values) else parallel_map)(project_block, blocks))
    return scores


def estimate_pca_bytes(n_cells: int, n_genes: int, n_components: int = MAX_COMPONENTS) -> int:
    """Estimate the peak memory of `compute_pca`: the dense sample and its eigendecomposition, or the scores."""
    n_variable_genes = min(n_genes, MAX_VARIABLE_GENES)
    fit_bytes = 4 * min(n_cells, MAX_FIT_CELLS) * n_variable_genes + 32 * n_variable_genes**2
    return max(fit_bytes, 4 * n_components * n_cells)


def _fit_loadings(
    read_log_values: Callable[[np.ndarray], sparse.csr_array], blocks: list[np.ndarray], max_components: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (n_genes,) means and (n_genes, n_components) loadings, which are zero for less variable genes."""
    block_starts = np.cumsum([0, *map(len, blocks)])
    n_cells = int(block_starts[-1])
    mean, mean_square = _compute_moments(map(read_log_values, blocks), n_cells)
    variance = np.maximum(mean_square - mean**2, 0)
    gene_indices = np.sort(np.argsort(-variance, kind="stable")[:MAX_VARIABLE_GENES])
    # Partial scaling gives rare markers more weight, without amplifying the noise of nearly silent genes.
    gene_scales = (variance[gene_indices] + 0.1 * variance[gene_indices].mean() + 1e-12) ** -0.25
    scaled_values = np.empty((n_cells, len(gene_indices)), np.float32)

    def scale_block(rows: np.ndarray, start: int) -> None:
        centred_values = read_log_values(rows)[:, gene_indices].toarray() - mean[gene_indices].astype(np.float32)
        scaled_values[start : start + len(rows)] = centred_values * gene_scales.astype(np.float32)

    parallel_map(scale_block, blocks, block_starts[:-1])
    n_components = min(max_components, len(gene_indices), n_cells - 1)
    loadings = np.zeros((len(mean), n_components), np.float32)
    loadings[gene_indices] = gene_scales[:, None] * _compute_leading_axes(scaled_values, n_components)
    return mean, loadings


def _compute_leading_axes(centred_values: np.ndarray, n_components: int) -> np.ndarray:
    """Return the (n_genes, n_components) principal axes, in order of decreasing variance."""
    gram = (centred_values.T @ centred_values).astype(np.float64)
    if min(centred_values.shape) < max(MIN_LANCZOS_SIZE, 10 * n_components) or not gram.any():
        return np.linalg.eigh(gram)[1][:, ::-1][:, :n_components]
    from scipy.sparse.linalg import eigsh

    return eigsh(gram, n_components, which="LA", tol=1e-7, rng=np.random.default_rng(0))[1][:, ::-1]


def _compute_moments(blocks: Iterator[sparse.csr_array], n_cells: int) -> np.ndarray:
    """Return the (2, n_genes) means of the values and of their squares.

    Entries are added in order, so the rounding, which a UMAP amplifies, does not depend on the block size.
    """
    first_block = next(blocks)
    moments = np.zeros((2, first_block.shape[1]), first_block.dtype)
    for block in chain([first_block], blocks):
        np.add.at(moments[0], block.indices, block.data * (1 / n_cells))
        np.add.at(moments[1], block.indices, block.data**2 * (1 / n_cells))
    return moments.astype(np.float64)
