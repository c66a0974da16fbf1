"""Cell type fractions and gene expression as a function of distance, with intervals that allow for spatial dependence.

Nearby cells are not independent, so every variance is estimated from the differences between *blocks*: replicates if
there are enough of them, and otherwise large tiles of tissue.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import sparse, special

from nichelens.data.core.groups import Groups, build_groups_from_codes, combine_groups, mask_groups
from nichelens.data.core.scales import to_linear
from nichelens.models.analysis.expression.normalization import NormalizedLayer, iter_row_slices
from nichelens.models.analysis.regions.tissue import Tissue, round_length

TARGET_BIN_COUNT = 24
TARGET_TILE_COUNT = 40
MIN_TILE_SIDE = 20  # in cell spacings
MIN_BIN_CELLS = 10  # a bin with fewer cells has no value
MIN_GENE_COUNTS = 10
MAX_BLOCK_ENTRIES = 2_000_000
NEWTON_STEPS, MAX_NEWTON_STEP = 12, 1.5  # the step is a natural logarithm


@dataclass(frozen=True)
class Intervals:
    """Estimates with their 95% confidence limits. Each array has the shape (n_bins, n_features)."""

    values: np.ndarray
    low: np.ndarray
    high: np.ndarray


@dataclass(frozen=True)
class Gradients:
    """Each gene's log2 fold change from the farthest to the nearest cells, with its test. NaN if it is untested."""

    effects: np.ndarray
    standard_errors: np.ndarray
    df: np.ndarray


def build_bin_edges(distances: np.ndarray, max_distance: float) -> np.ndarray:
    """Return equally spaced, round edges that include zero and cover nearly all `distances` up to `max_distance`."""
    distances = distances[np.isfinite(distances)]
    low = max(float(np.quantile(distances[distances < 0], 0.01)), -max_distance) if distances.min() < 0 else 0
    high = min(float(distances.max()), max_distance) if distances.max() > 0 else max_distance
    width = round_length((high - low) / TARGET_BIN_COUNT)
    return width * np.arange(math.floor(low / width), math.ceil(high / width) + 1)


def assign_bins(distances: np.ndarray, edges: np.ndarray) -> Groups:
    """Return the bin of each cell. A bin includes its upper edge, and the first one both edges."""
    codes = np.maximum(np.searchsorted(edges, distances) - 1, 0).astype(np.int32)
    is_covered = (distances >= edges[0]) & (distances <= edges[-1])
    return mask_groups(build_groups_from_codes(codes, len(edges) - 1), is_covered)


def assign_tiles(tissue: Tissue, cell_mask: np.ndarray, area_cell_count: int, *partitions: Groups | None) -> Groups:
    """Divide the cells of `cell_mask` into square tiles that cross neither a plane nor a group of `partitions`.

    The tiles are sized for `area_cell_count`, the number of cells of all types in the area that `cell_mask` covers.
    """
    side = tissue.spacing * max(math.sqrt(area_cell_count / TARGET_TILE_COUNT), MIN_TILE_SIDE)
    grid_indices = np.zeros((2, len(cell_mask)), np.int64)
    for _, cell_indices in tissue.iter_planes():
        points = tissue.points[cell_indices]
        low, extent = points.min(axis=0), np.ptp(points, axis=0) + tissue.spacing
        grid_indices[:, cell_indices] = ((points - low) / extent * np.clip(np.round(extent / side), 1, 1000)).T
    codes = combine_groups(tissue.planes, *partitions, *map(build_groups_from_codes, grid_indices))
    return drop_empty_groups(mask_groups(build_groups_from_codes(codes), cell_mask))


def drop_empty_groups(groups: Groups) -> Groups:
    """Return the groups that have cells, renamed to their new codes."""
    new_codes = np.append(np.cumsum(groups.sizes > 0) - 1, -1).astype(np.int32)
    return build_groups_from_codes(new_codes[groups.codes], int(np.count_nonzero(groups.sizes)))


def estimate_fractions(bins: Groups, labels: Groups, blocks: Groups) -> tuple[Intervals, np.ndarray]:
    """Return the fraction of each label among each bin's labelled cells, and the cell counts (n_bins, n_labels)."""
    is_counted = (bins.codes >= 0) & (labels.codes >= 0) & (blocks.codes >= 0)
    shape = len(blocks), len(bins), len(labels)
    flat_indices = np.ravel_multi_index([groups.codes[is_counted] for groups in (blocks, bins, labels)], shape)
    counts = np.bincount(flat_indices, minlength=math.prod(shape)).reshape(shape).astype(np.float32)
    intervals = estimate_ratios(counts, counts.sum(axis=2, keepdims=True), is_fraction=True)
    return intervals, counts.sum(axis=0, dtype=np.int64)


def estimate_ratios(counts: np.ndarray, totals: np.ndarray, *, is_fraction: bool) -> Intervals:
    """Estimate ratios of sums over blocks, with score intervals whose variance is inflated by the design effect.

    Parameters
    ----------
    counts, totals
        The numerators and denominators, broadcastable to the shape (n_blocks, n_bins, n_features).
    is_fraction
        Whether the counts are binomial. Otherwise they are Poisson.

    Returns
    -------
    The ratios. Their limits are NaN in a bin that has only one block.
    """
    total = totals.sum(axis=0, dtype=np.float64)
    total = np.where(total > 0, total, np.nan)
    ratios, leverages = counts.sum(axis=0, dtype=np.float64) / total, totals / total
    block_counts = np.count_nonzero(totals, axis=0)
    residuals = (counts - ratios * totals) / np.sqrt(np.maximum(1 - leverages, 1e-6))
    independent_variance = ratios * (1 - ratios * is_fraction) * total
    design_effects = np.maximum((residuals**2).sum(axis=0) / np.maximum(independent_variance, 1e-12), 1)
    df = np.where(block_counts > 1, np.maximum(1 / (leverages**2).sum(axis=0) - 1, 1), np.nan)
    # The limits are the solutions p of (ratio - p)^2 = c p (1 - is_fraction p).
    c = special.stdtrit(df, 0.975) ** 2 * design_effects / total
    a, b = 1 + c * is_fraction, ratios + c / 2
    root = np.sqrt(np.maximum(b**2 - a * ratios**2, 0))
    return Intervals(ratios, np.maximum((b - root) / a, 0), (b + root) / a)


@dataclass(frozen=True, eq=False)
class BinnedExpression:
    """The expression of some cells, summed by tile and bin of distance.

    Attributes
    ----------
    sums
        The summed values in units of counts, shape (n_tiles * n_bins, n_genes), with bins varying fastest.
    sizes
        The summed library sizes in units of a typical cell's, shape (n_tiles, n_bins).
    is_measured
        Whether all cells of each tile measured each gene, shape (n_tiles, n_genes).
    """

    sums: sparse.csc_array
    sizes: np.ndarray
    is_measured: np.ndarray

    @classmethod
    def from_cells(
        cls, expression: NormalizedLayer, tiles: Groups, bins: Groups, is_measured: np.ndarray
    ) -> BinnedExpression:
        matrix, scale, row_count = expression.layer.by_cell, expression.scale, len(tiles) * len(bins)
        cell_indices = np.flatnonzero((tiles.codes >= 0) & (bins.codes >= 0))
        rows = tiles.codes[cell_indices].astype(np.int64) * len(bins) + bins.codes[cell_indices]
        sums = sparse.csr_array((row_count, matrix.shape[1]))
        for part in iter_row_slices(np.diff(matrix.indptr)[cell_indices], 4 * MAX_BLOCK_ENTRIES):
            block = matrix[cell_indices[part]]
            block.data = to_linear(block.data, scale) / expression.count_unit
            sums += build_groups_from_codes(rows[part], row_count).to_indicator_matrix() @ block
        sizes = expression.library_sizes[cell_indices] / expression.target_sum if scale == "counts" else None
        return cls(sums.tocsc(), np.bincount(rows, sizes, row_count).reshape(len(tiles), -1), is_measured)

    def iter_gene_blocks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the sums (n_tiles, n_bins, n_block_genes) and `is_measured` for consecutive blocks of genes."""
        step = max(MAX_BLOCK_ENTRIES // self.sizes.size, 1)
        for start in range(0, self.sums.shape[1], step):
            is_measured = self.is_measured[:, start : start + step]
            sums = self.sums[:, start : start + step].toarray().reshape(*self.sizes.shape, -1)
            yield sums * is_measured[:, None], is_measured

    def estimate_means(self, tile_blocks: Groups) -> Intervals:
        """Return each gene's mean in a typical cell of each bin. `tile_blocks` assigns the tiles to blocks."""
        parts = [
            estimate_ratios(
                _sum_by_block(sums, tile_blocks),
                _sum_by_block(self.sizes[:, :, None] * is_measured[:, None], tile_blocks),
                is_fraction=False,
            )
            for sums, is_measured in self.iter_gene_blocks()
        ]
        return Intervals(*(np.hstack([getattr(part, name) for part in parts]) for name in ("values", "low", "high")))

    def fit_gradients(self, proximities: np.ndarray, tile_blocks: Groups) -> Gradients:
        """Fit a log-linear trend of each gene within tiles, with a variance from the differences between blocks.

        `proximities` is the covariate of each bin, from 0 for the farthest cells to 1 for the nearest.
        """
        parts = [_fit_gradients(sums, self.sizes, proximities, tile_blocks) for sums, _ in self.iter_gene_blocks()]
        return Gradients(*np.hstack(parts))


def _sum_by_block(values: np.ndarray, tile_blocks: Groups) -> np.ndarray:
    return (tile_blocks.to_indicator_matrix() @ values.reshape(len(values), -1)).reshape(-1, *values.shape[1:])


def _fit_gradients(sums: np.ndarray, sizes: np.ndarray, x: np.ndarray, tile_blocks: Groups) -> np.ndarray:
    """Maximize the Poisson likelihood given each tile's total. Return effects, standard errors and df as rows."""
    # Half a count at the mean rate keeps the slope finite for a gene that occurs at one end only.
    pseudocounts = 0.5 * sums.sum(axis=1) / np.maximum(sums.sum(axis=(0, 1)), 1e-12)
    totals = sums.sum(axis=1) + pseudocounts
    mean_x = sizes @ x / np.maximum(sizes.sum(axis=1), 1e-300)
    moments, slopes = np.tensordot(sums, x, (1, 0)) + pseudocounts * mean_x[:, None], np.zeros(sums.shape[2])
    for _ in range(NEWTON_STEPS):
        rates = np.exp(np.outer(x - x.mean(), slopes))
        normalizers = np.maximum(sizes @ rates, 1e-300)
        means, squares = ((sizes * x**power) @ rates / normalizers for power in (1, 2))
        scores, information = moments - totals * means, totals * np.maximum(squares - means**2, 0)
        total_information = np.maximum(information.sum(axis=0), 1e-12)
        slopes += np.clip(scores.sum(axis=0) / total_information, -MAX_NEWTON_STEP, MAX_NEWTON_STEP)
    scores, leverages = _sum_by_block(scores, tile_blocks), _sum_by_block(information, tile_blocks) / total_information
    score_variance = np.maximum((scores**2 / np.maximum(1 - leverages, 1e-6)).sum(axis=0), total_information)
    df = 1 / np.maximum((leverages**2).sum(axis=0), 1e-12) - 1
    is_fitted = (sums.sum(axis=(0, 1)) >= MIN_GENE_COUNTS) & (total_information > 1e-6)
    is_tested = is_fitted & ((leverages > 1e-6).sum(axis=0) > 1)
    return np.array(
        [
            np.where(is_fitted, slopes / math.log(2), np.nan),
            np.where(is_fitted, np.sqrt(score_variance) / total_information / math.log(2), np.nan),
            np.where(is_tested, np.maximum(df, 1), np.nan),
        ]
    )
