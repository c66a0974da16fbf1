"""The sample of cells on which the denoising report compares the layers, and its expression values."""

import numpy as np

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.groups import Groups
from nichelens.data.core.layers import GeneratedLayer, LayerName
from nichelens.models.analysis.expression.normalization import compute_median_library_size
from nichelens.models.metrics.marker_specificity import MarkerSet
from nichelens.models.metrics.marker_tables import MarkerEvaluation
from nichelens.models.resolvi.output import (
    FRACTION_COLUMNS,
    LOW_COUNT_COLUMN,
    require_fit,
)
from nichelens.models.stats.sampling import subsample_indices

LAYER_NAMES: tuple[LayerName, ...] = ("raw", "corrected", "generated")
MIN_CELLS = 20


def sample_qc_cells(dataset: Dataset, max_cells: int, seed: int) -> np.ndarray:
    """Return the indices of a random sample of cells. Low-count cells are excluded unless too few others remain."""
    fit = require_fit(dataset)
    has_estimate = fit.get_column(FRACTION_COLUMNS["true"]).series.notna()
    is_reliable = has_estimate & ~fit.get_column(LOW_COUNT_COLUMN).series
    candidate_indices = np.flatnonzero(is_reliable if is_reliable.sum() >= MIN_CELLS else has_estimate)
    return subsample_indices(candidate_indices, max_cells, seed)


def get_normalized_expression(
    dataset: Dataset, layer_name: LayerName, cell_indices: np.ndarray, gene_indices: np.ndarray
) -> np.ndarray:
    """Return dense (len(cell_indices), len(gene_indices)) values, normalized to the layer's median library size.

    The generated layer is scaled to the median library size of the corrected layer.
    """
    layer, count_layer = (
        dataset.get_layer(layer_name),
        dataset.sparse_layer("raw" if layer_name == "raw" else "corrected"),
    )
    target_sum = compute_median_library_size(count_layer.cell_totals)
    if isinstance(layer, GeneratedLayer):
        return layer.decode_block(cell_indices, gene_indices) * np.float32(target_sum)
    scales = target_sum / np.maximum(layer.cell_totals[cell_indices], 1)
    return layer.by_cell[cell_indices][:, gene_indices].toarray() * scales[:, None]


def evaluate_markers(
    dataset: Dataset, markers: MarkerSet, cell_indices: np.ndarray, labels: Groups
) -> MarkerEvaluation:
    """Read the values of `markers` in the cells `cell_indices` from all three layers."""
    gene_indices = markers.gene_indices
    return MarkerEvaluation(
        markers,
        marker_names=dataset.genes["name"].to_numpy()[gene_indices],
        normalized_layers={
            name: get_normalized_expression(dataset, name, cell_indices, gene_indices) for name in LAYER_NAMES
        },
        raw_counts=dataset.sparse_layer("raw").by_cell[cell_indices][:, gene_indices].toarray(),
        corrected_counts=dataset.sparse_layer("corrected").by_cell[cell_indices][:, gene_indices].toarray(),
        label_codes=labels.codes[cell_indices],
    )
