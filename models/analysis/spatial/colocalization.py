"""Neighbourhood enrichment of pairs of cell types, and the correlation of their fractions across neighbourhoods."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from nichelens.data.core.groups import (
    Groups,
    build_groups_from_codes,
    combine_groups,
    compute_contingency_table,
    mask_groups,
)
from nichelens.data.core.layouts import Layout
from nichelens.data.core.neighbours.search import NeighbourBlock
from nichelens.data.runtime.progress import Progress
from nichelens.models.analysis.spatial.neighbours import NeighbourhoodSpec, iter_neighbour_blocks
from nichelens.models.analysis.spatial.type_fractions import TypeCounter
from nichelens.models.stats.arrays import sum_rows_by_group

PSEUDOCOUNT = 1.0  # pairs, added to the observed and the expected count
# An enrichment is reported if either count reaches its minimum. 20 observed pairs are significant even if under 5 are
# expected.
MIN_EXPECTED_PAIRS = 5.0
MIN_OBSERVED_PAIRS = 20.0


def compute_log2_enrichment(observed: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return log2 of observed over expected pair counts, or NaN where both counts are too small."""
    log2_ratio = np.log2((observed + PSEUDOCOUNT) / (expected + PSEUDOCOUNT))
    return np.where((expected >= MIN_EXPECTED_PAIRS) | (observed >= MIN_OBSERVED_PAIRS), log2_ratio, np.nan)


@dataclass(frozen=True)
class ColocalizationStats:
    """Sufficient statistics of colocalization in each group of cells, averaged over the layout's position samples.

    Matrices are indexed as [group, type of the centre cell, type of the neighbour].

    Attributes
    ----------
    n_cells
        The number of centre cells. Shape (n_groups, n_types).
    observed
        The number of directed neighbour pairs. Shape (n_groups, n_types, n_types).
    expected
        The mean of `observed` over all permutations of the labels within strata.
    moments
        The sum over cells of the outer product of (1, neighbour type fractions), with
        shape (n_groups, 1 + n_types, 1 + n_types).
    """

    group_names: tuple[str, ...]
    type_names: tuple[str, ...]
    n_cells: np.ndarray
    observed: np.ndarray
    expected: np.ndarray
    moments: np.ndarray

    @property
    def log2_enrichment(self) -> np.ndarray:
        return compute_log2_enrichment(self.observed, self.expected)

    @property
    def correlation(self) -> np.ndarray:
        """Pearson's r of two types' fractions across neighbourhoods; NaN for a type whose fraction is constant."""
        means = self.moments / np.maximum(self.moments[:, :1, :1], 1e-12)
        covariance = means[:, 1:, 1:] - means[:, 1:, :1] * means[:, :1, 1:]
        variance = np.diagonal(covariance, axis1=1, axis2=2)
        std = np.sqrt(np.where(variance > 1e-12, variance, np.nan))
        return np.clip(covariance / (std[:, :, None] * std[:, None, :]), -1, 1)

    @property
    def fractions(self) -> np.ndarray:
        """Each type's fraction among the neighbours of a centre type; NaN where a group lacks the centre type."""
        return _normalize_rows(self.observed)

    @property
    def expected_fractions(self) -> np.ndarray:
        return _normalize_rows(self.expected)

    def pool_groups(self) -> ColocalizationStats:
        """Return the statistics summed into a single group."""
        return ColocalizationStats(
            group_names=("all",),
            type_names=self.type_names,
            n_cells=self.n_cells.sum(axis=0)[None],
            observed=self.observed.sum(axis=0)[None],
            expected=self.expected.sum(axis=0)[None],
            moments=self.moments.sum(axis=0)[None],
        )

    def get_matrices(self) -> dict[str, np.ndarray]:
        """Return the (n_groups, n_types, n_types) arrays by their column names in the stored table."""
        return {
            "correlation": self.correlation,
            "log2_enrichment": self.log2_enrichment,
            "observed": self.observed,
            "expected": self.expected,
        }

    def to_table(self) -> pd.DataFrame:
        """Return one row for each group, centre type `a` and neighbour type `b`."""
        levels = [self.group_names, self.type_names, self.type_names]
        index = pd.MultiIndex.from_product(levels, names=["group", "a", "b"])
        return pd.DataFrame({name: matrix.ravel() for name, matrix in self.get_matrices().items()}, index).reset_index()


def colocalize(
    layout: Layout,
    labels: Groups,
    neighbourhood: NeighbourhoodSpec,
    *,
    groups: Groups | None = None,
    strata: Sequence[Groups | None] = (),
    progress: Progress | None = None,
) -> ColocalizationStats:
    """Count the neighbour pairs of each two cell types, and their expectation under shuffled labels.

    Parameters
    ----------
    layout
        The cells' positions, from `Dataset.layout`.
    labels
        The cell types. Unlabelled cells are not counted.
    neighbourhood
        Which cells are neighbours, for example `NeighbourhoodSpec((15,))`.
    groups
        Groups of cells, such as replicates, to count separately. Cells in no group are not counted.
    strata
        Further partitions that labels are not shuffled across, besides the coordinate systems and `groups`.

    Returns
    -------
    The counts for each group, from which enrichment and correlation are derived.
    """
    return colocalize_labellings(layout, [labels], neighbourhood, groups=groups, strata=strata, progress=progress)[0]


def colocalize_labellings(
    layout: Layout,
    labellings: Sequence[Groups],
    neighbourhood: NeighbourhoodSpec,
    *,
    groups: Groups | None = None,
    strata: Sequence[Groups | None] = (),
    progress: Progress | None = None,
) -> list[ColocalizationStats]:
    """Run `colocalize` for several labellings with one neighbour search. All must label the same cells."""
    groups = groups or Groups.from_single_group(len(layout.coordinate_systems.codes))
    counters = [_PairCounter(mask_groups(labels, groups.codes >= 0), groups, neighbourhood) for labels in labellings]
    is_labelled = counters[0].labels.codes >= 0
    combined_strata = build_groups_from_codes(combine_groups(layout.coordinate_systems, groups, *strata))
    null_model = _PermutationNull(mask_groups(combined_strata, is_labelled), groups)
    for block in iter_neighbour_blocks(layout, neighbourhood, query_mask=is_labelled, progress=progress):
        null_model.add_block(block)
        for counter in counters:
            counter.add_block(block)
    return [
        ColocalizationStats(
            group_names=groups.names,
            type_names=counter.labels.names,
            n_cells=compute_contingency_table(mask_groups(groups, null_model.has_position), counter.labels),
            observed=counter.observed / layout.n_position_samples,
            expected=null_model.compute_expected_pairs(counter.labels) / layout.n_position_samples,
            moments=counter.moments / layout.n_position_samples,
        )
        for counter in counters
    ]


class _PairCounter:
    """Accumulates `ColocalizationStats.observed` and `.moments` over neighbour blocks."""

    def __init__(self, labels: Groups, groups: Groups, neighbourhood: NeighbourhoodSpec) -> None:
        self.labels, self.groups, self._type_counter = labels, groups, TypeCounter(labels, neighbourhood)
        self.observed = np.zeros((len(groups), len(labels), len(labels)))
        self.moments = np.zeros((len(groups), len(labels) + 1, len(labels) + 1))

    def add_block(self, block: NeighbourBlock) -> None:
        type_counts = np.einsum("crt->ct", self._type_counter.count_types(block))
        group_codes, centre_codes = self.groups.codes[block.cells], self.labels.codes[block.cells]
        groups = np.unique(group_codes)
        for group in groups:
            rows = group_codes == group if len(groups) > 1 else slice(None)
            counts = type_counts[rows]
            self.observed[group] += sum_rows_by_group(counts, centre_codes[rows], len(self.labels))
            fractions = np.empty((len(counts), len(self.labels) + 1))
            fractions[:, 0], fractions[:, 1:] = np.einsum("ct->c", counts), counts
            fractions /= np.maximum(fractions[:, :1], 1)
            self.moments[group] += fractions.T @ fractions


class _PermutationNull:
    """Accumulates the edge counts within and between strata, which determine the expected pair counts."""

    def __init__(self, strata: Groups, groups: Groups) -> None:
        self.strata, self.groups = strata, groups
        self.has_position = np.zeros(len(strata.codes), bool)
        self.edges_within = np.zeros(len(strata))
        self.edges_between = sparse.csr_array((len(strata), len(strata)))
        self._stratum_by_cell = np.append(strata.codes, np.int32(-1))  # the padding index -1 selects the last entry

    def add_block(self, block: NeighbourBlock) -> None:
        self.has_position[block.cells] = True
        centre_strata, neighbour_strata = self._stratum_by_cell[block.cells], self._stratum_by_cell.take(block.indices)
        is_within = neighbour_strata == centre_strata[:, None]
        self.edges_within += np.bincount(centre_strata, is_within.sum(axis=1), len(self.strata))
        if (is_between := ~is_within & (neighbour_strata >= 0)).any():
            edges = np.repeat(centre_strata, is_between.sum(axis=1)), neighbour_strata[is_between]
            self.edges_between += sparse.csr_array((np.ones(len(edges[0])), edges), self.edges_between.shape)

    def compute_expected_pairs(self, labels: Groups) -> np.ndarray:
        """Return the expected pair counts, with shape (n_groups, n_types, n_types).

        E edges within a stratum of n cells contribute E n_a (n_b - [a = b]) / (n (n - 1)) pairs of types a and b.
        E edges between two strata contribute E p_a p_b, where p is a type's fraction of its stratum.
        """
        type_sizes = compute_contingency_table(mask_groups(self.strata, self.has_position), labels)
        stratum_sizes = type_sizes.sum(axis=1, keepdims=True)
        fractions = type_sizes / np.maximum(stratum_sizes, 1)
        edges_per_target = self.edges_within[:, None] / np.maximum(stratum_sizes - 1, 1)
        target_counts = edges_per_target * type_sizes + self.edges_between @ fractions
        self_pairs = fractions * edges_per_target
        expected = [
            fractions[stratum_mask].T @ target_counts[stratum_mask] - np.diag(self_pairs[stratum_mask].sum(axis=0))
            for stratum_mask in compute_contingency_table(self.groups, self.strata) > 0
        ]
        return np.stack(expected).clip(0)


def compute_leaf_order(matrix: np.ndarray) -> np.ndarray:
    """Return the order of a square matrix's rows in a hierarchical clustering, for a heatmap."""
    from scipy.cluster import hierarchy
    from scipy.spatial.distance import pdist

    if len(matrix) < 3:
        return np.arange(len(matrix))
    profiles = np.tanh(np.nan_to_num(matrix + matrix.T) / 4)  # limits the influence of extreme entries
    return hierarchy.leaves_list(hierarchy.linkage(pdist(profiles), "average", optimal_ordering=True))


def _normalize_rows(counts: np.ndarray) -> np.ndarray:
    totals = counts.sum(axis=-1, keepdims=True)
    return counts / np.where(totals > 0, totals, np.nan)
