"""Find niches by non-negative matrix factorization (NMF) of the cell type composition around each cell."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from nichelens.data.core.groups import Groups
from nichelens.data.core.layouts import Layout
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_count, format_insufficient_count, pluralize
from nichelens.data.runtime.parallel import parallel_map
from nichelens.data.runtime.progress import Progress
from nichelens.models.analysis.spatial.neighbours import NeighbourhoodSpec
from nichelens.models.analysis.spatial.nmf import fit_nmf, solve_loadings
from nichelens.models.analysis.spatial.row_blocks import iter_row_blocks, sum_row_blocks
from nichelens.models.analysis.spatial.type_fractions import sample_and_iter_type_fractions
from nichelens.models.stats.arrays import sum_rows_by_group
from nichelens.models.stats.blocks import split_into_blocks

MAX_FIT_CELLS = 30_000  # NMF and k-means are fitted to a sample of this size and then applied to all cells
PROJECTION_BLOCK_CELLS = 20_000
MAX_TYPES_IN_NAME = 3
MIN_FRACTION_IN_NAME = 0.15  # a type is also named if it has half the fraction of the most frequent type


@dataclass(frozen=True)
class NicheFactors:
    """NMF factors of neighbourhood composition, in order of decreasing mean loading.

    Attributes
    ----------
    names
        The factors' display names.
    weights
        The weights, of shape (n_factors, n_rings, n_types). A factor's weights sum to 1 per ring on average.
    loadings
        The loadings, of shape (n_cells, n_factors). Each row sums to 1, or is NaN for a cell that was not analysed.
    explained_variance
        The fraction of the variance in ring composition that the factors reproduce.
    """

    names: tuple[str, ...]
    type_names: tuple[str, ...]
    weights: np.ndarray
    loadings: np.ndarray
    explained_variance: float

    @property
    def top_factor(self) -> Groups:
        return assign_top_factor(self.loadings, self.names)

    def to_table(self) -> pd.DataFrame:
        """Return one row for each factor, ring and cell type. Factors and rings are numbered from 1."""
        factor_indices, ring_indices, type_indices = np.indices(self.weights.shape).reshape(3, -1)
        columns = {
            "factor": factor_indices + 1,
            "ring": ring_indices + 1,
            "label": np.array(self.type_names)[type_indices],
        }
        return pd.DataFrame(columns | {"weight": self.weights.ravel(), "name": np.array(self.names)[factor_indices]})


def find_niches(
    layout: Layout,
    labels: Groups,
    neighbourhood: NeighbourhoodSpec,
    *,
    n_factors: int = 6,
    query_mask: np.ndarray | None = None,
    seed: int = 0,
    progress: Progress | None = None,
) -> NicheFactors:
    """Fit one NMF to the cell type fractions in rings around the cells of all sections.

    Parameters
    ----------
    layout
        The cells' positions, from `Dataset.layout`.
    labels
        The cell types.
    neighbourhood
        The rings, for example `NeighbourhoodSpec((15, 50, 100))`.
    n_factors
        Number of factors to fit. Factors that no cell uses are dropped.
    query_mask
        A mask of the cells whose neighbourhoods are analysed (default: all). Any cell can be a neighbour.
    seed
        Seed for the sample of cells and for the initialization.

    Returns
    -------
    The factors and each cell's loadings.
    """
    stage = (progress or Progress()).start_stage("Fitting and scoring factors", 0, 1)
    sample, blocks = sample_and_iter_type_fractions(
        layout, labels, neighbourhood, query_mask=query_mask, max_cells=MAX_FIT_CELLS, seed=seed, progress=stage
    )
    if len(sample) < n_factors:
        raise NichelensError(
            f"{format_insufficient_count(len(sample), 'cell')} {pluralize(len(sample), 'has', 'have')} a "
            f"labelled neighbour among {neighbourhood.describe_extent(layout.unit)}, which is too few for "
            f"{format_count(n_factors, 'factor')}. Choose more cells, wider rings or fewer factors."
        )
    factors, explained_variance = fit_nmf(sample.reshape(len(sample), -1), n_factors, seed)
    factors *= len(neighbourhood.ring_edges) / factors.sum(axis=1, keepdims=True)
    loadings = _compute_loadings(blocks, factors, len(labels.codes))
    order = np.argsort(-np.nansum(loadings, axis=0, dtype=np.float64), kind="stable")
    weights, loadings = factors[order].reshape(len(order), *sample.shape[1:]), loadings.take(order, axis=1)
    names = name_compositions(weights.mean(axis=1), labels.names)
    return NicheFactors(names, labels.names, weights, loadings, explained_variance)


def name_compositions(compositions: np.ndarray, type_names: tuple[str, ...]) -> tuple[str, ...]:
    """Name each row of type fractions after its most frequent types, as in "2: Astrocyte + Microglia"."""
    names = []
    for number, fractions in enumerate(compositions, 1):
        top_index, *other_indices = np.argsort(-fractions, kind="stable")[:MAX_TYPES_IN_NAME]
        threshold = min(MIN_FRACTION_IN_NAME, fractions[top_index] / 2)
        named_indices = [top_index, *(index for index in other_indices if fractions[index] >= threshold)]
        names.append(f"{number}: {' + '.join(type_names[index] for index in named_indices)}")
    return tuple(names)


def assign_top_factor(loadings: np.ndarray, names: tuple[str, ...]) -> Groups:
    """Assign each cell to the column of its largest finite loading, or to no group if it has none."""
    codes = np.empty(len(loadings), np.int32)
    for rows in iter_row_blocks(*loadings.shape):
        is_finite = np.isfinite(loadings[rows])
        codes[rows] = np.where(is_finite.any(axis=1), np.where(is_finite, loadings[rows], -np.inf).argmax(axis=1), -1)
    return Groups(codes, names)


def compute_group_means(values: np.ndarray, groups: Groups) -> tuple[np.ndarray, np.ndarray]:
    """Average `values` of shape (n_cells, n_columns) within groups, ignoring NaN.

    Returns
    -------
    means
        The means, of shape (n_groups, n_columns); NaN where a group has no finite value.
    n_cells
        For each group, the largest number of finite values in any column.
    """

    def sum_block(rows: slice) -> np.ndarray:
        is_finite = np.isfinite(values[rows])
        terms = np.hstack([np.where(is_finite, values[rows], 0), is_finite], dtype=np.float64)
        return sum_rows_by_group(terms, groups.codes[rows] + np.int32(1), len(groups) + 1)[1:]

    sums, counts = np.hsplit(sum_row_blocks(sum_block, len(values)), 2)
    return sums / np.where(counts, counts, np.nan), counts.max(axis=1).astype(int)


def _compute_loadings(blocks: Iterable[tuple[np.ndarray, np.ndarray]], factors: np.ndarray, n_cells: int) -> np.ndarray:
    """Return loadings (n_cells, n_factors) that sum to 1 for the cells of `blocks`, and are NaN for the others."""
    loadings, projection = np.full((n_cells, len(factors)), np.nan, np.float32), factors.T.astype(np.float32)
    for cell_indices, fractions in blocks:
        loadings[cell_indices] = fractions.reshape(len(cell_indices), -1) @ projection

    def solve_block(cell_indices: np.ndarray) -> None:
        solutions = solve_loadings(loadings[cell_indices], factors)
        totals = solutions.sum(axis=1, keepdims=True)
        loadings[cell_indices] = solutions / np.where(totals > 0, totals, np.nan)

    parallel_map(solve_block, split_into_blocks(np.flatnonzero(np.isfinite(loadings[:, 0])), PROJECTION_BLOCK_CELLS))
    return loadings
