"""The softmax of, and sampling from, distributions over tiles, which are the rows of a matrix.

These run on every query cell and every tile. On a CPU, they call `tile_kernels`.
"""

import numpy as np
import torch

from nichelens.models.nn.device import to_array, view_as_tensor
from nichelens.models.remap.model import tile_kernels
from nichelens.models.remap.model.selection import find_smallest
from nichelens.models.stats.arrays import is_on_device
from nichelens.models.stats.categorical import find_top_k


def compute_tile_probabilities(logits: np.ndarray, exponent: float = 1.0) -> np.ndarray:
    """Return the softmax of `exponent * logits` (n_cells, n_tiles). No probability is zero."""
    if is_on_device(logits):
        tensor = view_as_tensor(logits if exponent == 1 else logits * np.float32(exponent))
        return to_array(tensor.softmax(1).clamp_(min=tile_kernels.MIN_PROBABILITY), logits)
    probabilities = np.empty(logits.shape, np.float32)
    tile_kernels.apply_softmax(np.ascontiguousarray(logits, np.float32), np.float32(exponent), probabilities)
    return probabilities


def accumulate_weights(weights: np.ndarray, columns: np.ndarray | None = None) -> np.ndarray:
    """Return the cumulative sums along each row of `weights[:, columns]`. The default is all columns."""
    if is_on_device(weights):
        return np.cumsum(weights if columns is None else select_columns(weights, columns), axis=1)
    columns = np.arange(weights.shape[1]) if columns is None else columns
    sums = np.empty((len(weights), len(columns)), np.float32)
    tile_kernels.accumulate_columns(np.ascontiguousarray(weights, np.float32), columns.astype(np.uint32), sums)
    return sums


def find_quantiles(cumulative_weights: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Return the first column of each row that reaches each of the row's `thresholds` (n_rows, n_thresholds)."""
    thresholds = np.asarray(thresholds, cumulative_weights.dtype, like=cumulative_weights)
    if is_on_device(cumulative_weights):
        tensor = torch.searchsorted(view_as_tensor(cumulative_weights), view_as_tensor(thresholds).contiguous())
        return to_array(tensor.clamp_(max=cumulative_weights.shape[1] - 1), cumulative_weights)
    columns = np.empty(thresholds.shape, np.int64)
    tile_kernels.search_rows(cumulative_weights, np.ascontiguousarray(thresholds), columns)
    return columns


def sample_columns(cumulative_weights: np.ndarray, n_samples: int, rng: np.random.Generator) -> np.ndarray:
    """Sample columns (n_samples, n_rows) in proportion to the weights. A column of weight zero is never sampled."""
    quantiles = 1 - rng.random((n_samples, len(cumulative_weights)), np.float32)
    return find_quantiles(cumulative_weights, quantiles.T * cumulative_weights[:, -1:]).T


def select_columns(matrices: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return the `columns` (..., n_columns) of `matrices` (..., n_rows, n_tiles). Leading axes index matrices."""
    tensor = view_as_tensor(matrices)
    indices = torch.as_tensor(columns, dtype=torch.int64, device=tensor.device)[..., None, :]
    return to_array(tensor.gather(-1, indices.expand(*tensor.shape[:-1], -1)), matrices)


def find_top_tiles(probabilities: np.ndarray, k: int) -> np.ndarray:
    """Return the indices (n_cells, k) of each cell's most probable tiles, in descending order."""
    return find_top_k(probabilities, k) if is_on_device(probabilities) else find_smallest(-probabilities, k)[0]


def compute_moments(probabilities: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean (..., n_axes) and the total variance of `points` (n_tiles, n_axes) under each distribution."""
    origin = points.mean(axis=0)  # without centring, float32 loses precision on large coordinates
    centred = points - origin
    moments = probabilities @ np.column_stack([centred, (centred**2).sum(axis=1), np.ones(len(points))]).astype(
        np.float32
    )
    means = moments[..., :-2] / moments[..., -1:]
    return origin + means, np.maximum(moments[..., -2] / moments[..., -1] - (means**2).sum(axis=-1), 0)
