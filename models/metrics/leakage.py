"""The neighbour benchmark, which scores a correction of real tissue from counts, neighbours and cell types alone.

The method is that of cellAdmix's documentation (kharchenkolab/cellAdmix-core). The *exposure* of a cell to a source
type is the number of such cells among its nearest neighbours. Transcripts that leak from the source raise the rate of
its markers in exposed cells of a target type above the rate in unexposed ones. A correction should remove this
*excess*, and retain each type's own markers.
"""

from dataclasses import dataclass
from itertools import chain

import numpy as np
import pandas as pd
from scipy import sparse, special

from nichelens.data.core.groups import Groups, build_groups_from_codes, combine_groups
from nichelens.data.core.neighbours.search import find_nearest_neighbours
from nichelens.data.runtime.parallel import parallel_map
from nichelens.models.analysis.expression.normalization import iter_row_slices

N_NEIGHBOURS = 15
N_EXPOSURE_BINS = 4  # exposures 0, 1, 2, and 3 or more
MIN_GROUP_CELLS = 30  # a pair needs this many exposed target cells, and this many unexposed ones
MAX_SOURCE_MARKERS = 20
MAX_BASELINE_RATIO = 0.05  # a source marker's rate in unexposed target cells, divided by its rate in the source
MIN_EXCESS_COUNTS, MAX_P_VALUE = 50, 1e-4  # the thresholds for a significant pair
N_OWN_MARKERS = 10
N_PERMUTATIONS = 3
BASELINE_PSEUDO_RATE, SPECIFICITY_PSEUDO_RATE = 1e-6, 1e-4


@dataclass(frozen=True, eq=False)
class PairLeakage:
    """The counts of a source type's markers in the cells of a target type, by exposure bin.

    Attributes
    ----------
    source, target
        The type codes.
    marker_indices
        The gene indices of the markers, the most specific first. Shape (n_markers,).
    cell_counts, library_sizes
        The number of target cells in each bin, and the sum of their raw counts. Shape (N_EXPOSURE_BINS,).
    raw_counts, corrected_counts
        The summed counts of each marker. Shape (n_markers, N_EXPOSURE_BINS).
    """

    source: int
    target: int
    marker_indices: np.ndarray
    cell_counts: np.ndarray
    library_sizes: np.ndarray
    raw_counts: np.ndarray
    corrected_counts: np.ndarray

    @property
    def raw_excess(self) -> float:
        return float(_compute_excess(self.raw_counts.sum(axis=0), self.library_sizes))

    @property
    def corrected_excess(self) -> float:
        return float(_compute_excess(self.corrected_counts.sum(axis=0), self.library_sizes))


def _compute_expected_counts(counts: np.ndarray, library_sizes: np.ndarray) -> np.ndarray:
    """Return the counts that each exposed bin would have at the rate of the unexposed cells. Bins are the last axis."""
    return _divide(counts[..., :1] * library_sizes[..., 1:], library_sizes[..., :1])


def _compute_excess(counts: np.ndarray, library_sizes: np.ndarray) -> np.ndarray:
    return (counts[..., 1:] - _compute_expected_counts(counts, library_sizes)).clip(0).sum(axis=-1)


@dataclass(frozen=True, eq=False)
class LeakageScores:
    """The result of `score_leakage`. A fraction whose denominator is zero is NaN.

    Attributes
    ----------
    pairs
        The pairs with significant leakage in the raw counts.
    is_tested
        Whether each [source, target] pair had enough cells and a marker. Shape (n_types, n_types).
    own_marker_indices
        The gene indices of each type's own markers, the most specific first.
    own_raw_counts, own_corrected_counts
        The counts of those markers in the cells of their type. Shape (n_types,).
    counts_retained
        The sum of the corrected counts divided by that of the raw counts, over all cells.
    """

    pairs: list[PairLeakage]
    is_tested: np.ndarray
    own_marker_indices: list[np.ndarray]
    own_raw_counts: np.ndarray
    own_corrected_counts: np.ndarray
    counts_retained: float

    @property
    def pair_count(self) -> int:
        return len(self.pairs)

    @property
    def leakage_removed(self) -> float:
        """The fraction of the excess that was removed, pooled over `pairs`."""
        if not self.pairs:
            return np.nan
        return 1 - sum(pair.corrected_excess for pair in self.pairs) / sum(pair.raw_excess for pair in self.pairs)

    @property
    def median_pair_leakage_removed(self) -> float:
        return float(pd.Series([1 - pair.corrected_excess / pair.raw_excess for pair in self.pairs]).median())

    @property
    def own_markers_retained(self) -> float:
        """The fraction of own-marker counts that was retained, pooled over the types."""
        return float(_divide(self.own_corrected_counts.sum(), self.own_raw_counts.sum()))

    @property
    def retention_by_type(self) -> np.ndarray:
        return _divide(self.own_corrected_counts, self.own_raw_counts)

    @property
    def worst_type_markers_retained(self) -> float:
        return float(pd.Series(self.retention_by_type).min())


def find_neighbour_indices(positions: np.ndarray, coordinate_systems: Groups | None = None) -> np.ndarray:
    """Return the (n_cells, N_NEIGHBOURS) indices of each cell's nearest cells, padded with -1.

    Parameters
    ----------
    positions
        Shape (n_cells, n_axes). A cell with a NaN position has no neighbours.
    coordinate_systems
        Cells in different groups, such as sections, are never neighbours. None puts all cells in one group.
    """
    if coordinate_systems is None:
        coordinate_systems = Groups.from_single_group(len(positions))
    neighbour_indices = np.full((len(positions), N_NEIGHBOURS), -1, np.int32)
    for block in find_nearest_neighbours(positions, coordinate_systems, N_NEIGHBOURS):
        neighbour_indices[block.cells] = block.indices
    return neighbour_indices


def score_leakage(
    raw: sparse.csr_array,
    corrected: sparse.csr_array,
    neighbour_indices: np.ndarray,
    type_codes: np.ndarray,
    *,
    gene_mask: np.ndarray | None = None,
) -> LeakageScores:
    """Measure the leakage between cell types in `raw`, and how much of it and of the own markers `corrected` retains.

    Markers, pairs and library sizes come from `raw` alone, so two corrections are scored on the same terms. The time
    is linear in the number of stored values, because a gene is a marker of only the type with its highest rate.

    Parameters
    ----------
    raw, corrected
        Counts of shape (n_cells, n_genes), in any format that `sparse.csr_array` accepts.
    neighbour_indices
        The result of `find_neighbour_indices`. A cell without neighbours is in no exposure bin.
    type_codes
        The type of each cell, or -1 for an unlabelled cell, which is neither source nor target. Shape (n_cells,).
    gene_mask
        The genes that were measured in every cell; by default all. The others are ignored, in library sizes too.
    """
    raw, corrected = sparse.csr_array(raw), sparse.csr_array(corrected)
    if raw.shape != corrected.shape or not raw.shape[0] == len(neighbour_indices) == len(type_codes):
        raise ValueError(
            f"raw {raw.shape}, corrected {corrected.shape}, neighbour_indices {neighbour_indices.shape} and "
            f"type_codes {type_codes.shape} must describe the same cells and genes."
        )
    profiles = _TypeProfiles(raw, type_codes, gene_mask)
    pairs, is_tested = profiles.test_pairs(neighbour_indices, corrected)

    own_markers = profiles.select_own_markers()
    own_raw_counts, own_corrected_counts = (
        np.array([row[gene_indices].sum() for row, gene_indices in zip(type_sums, own_markers, strict=True)])
        for type_sums in (profiles.raw_sums, _sum_by_type(corrected, profiles.types))
    )
    corrected_total = (corrected @ profiles.gene_weights).sum(dtype=float)
    counts_retained = float(_divide(corrected_total, profiles.library_sizes.sum()))
    return LeakageScores(pairs, is_tested, own_markers, own_raw_counts, own_corrected_counts, counts_retained)


def estimate_chance_excess(
    raw: sparse.csr_array,
    neighbour_indices: np.ndarray,
    type_codes: np.ndarray,
    sections: Groups,
    *,
    gene_mask: np.ndarray | None = None,
    seed: int = 0,
) -> float:
    """Return the summed excess of the pairs that are significant by chance, as the maximum over a few permutations.

    Real counts are overdispersed, so the Poisson test passes some pairs even without leakage. Each permutation
    exchanges the neighbours among the cells of one type in one of the `sections`. The other parameters are those of
    `score_leakage`.
    """
    profiles, rng = _TypeProfiles(sparse.csr_array(raw), type_codes, gene_mask), np.random.default_rng(seed)
    strata, totals = combine_groups(profiles.types, sections), []
    for _ in range(N_PERMUTATIONS):
        permuted_indices, shuffled_cells = np.empty_like(neighbour_indices), rng.permutation(len(strata))
        shuffled_cells = shuffled_cells[np.argsort(strata[shuffled_cells], kind="stable")]
        permuted_indices[np.argsort(strata, kind="stable")] = neighbour_indices[shuffled_cells]
        totals.append(sum(pair.raw_excess for pair in profiles.test_pairs(permuted_indices)[0]))
    return float(max(totals))


class _TypeProfiles:
    """The raw expression of each cell type. A gene's source is the type in which it has the highest rate."""

    def __init__(self, raw: sparse.csr_array, type_codes: np.ndarray, gene_mask: np.ndarray | None) -> None:
        self.raw, self.types = raw, build_groups_from_codes(type_codes, int(type_codes.max(initial=0)) + 1)
        self.gene_weights = np.ones(raw.shape[1], np.float32) if gene_mask is None else gene_mask.astype(np.float32)
        self.library_sizes = (raw @ self.gene_weights).astype(float)
        self.raw_sums = _sum_by_type(raw, self.types) * self.gene_weights
        self.rates = np.nan_to_num(_divide(self.raw_sums, self.raw_sums.sum(axis=1, keepdims=True)))
        self.gene_sources, self.source_rates = self.rates.argmax(axis=0), self.rates.max(axis=0)
        gene_groups = Groups(np.where(self.rates.any(axis=0), self.gene_sources, -1), self.types.names)
        self.genes_by_source = list(gene_groups.iter_members())

    def test_pairs(
        self, neighbour_indices: np.ndarray, corrected: sparse.csr_array | None = None
    ) -> tuple[list[PairLeakage], np.ndarray]:
        """Return `LeakageScores.pairs` and `is_tested`. Without `corrected`, the pairs' corrected counts are zero."""
        is_tested = np.zeros((len(self.types), len(self.types)), bool)

        def test_target(target: int, cell_indices: np.ndarray) -> list[PairLeakage]:
            cell_indices = cell_indices[neighbour_indices[cell_indices, 0] >= 0]
            if len(cell_indices) < 2 * MIN_GROUP_CELLS:
                return []
            neighbours = neighbour_indices[cell_indices]
            neighbour_types = np.where(neighbours >= 0, self.types.codes[neighbours], -1).astype(np.int32)
            sums = _ExposureSums(self, corrected, cell_indices, neighbour_types)
            pairs, is_tested[:, target] = sums.test_sources(target)
            return pairs

        pairs_by_target = parallel_map(test_target, range(len(self.types)), self.types.iter_members())
        return list(chain.from_iterable(pairs_by_target)), is_tested

    def select_own_markers(self) -> list[np.ndarray]:
        """Return each type's genes with the highest ratio of their rate to that in the second-ranked type."""
        second_rates = np.partition(self.rates, -2, axis=0)[-2] if len(self.types) > 1 else 0
        specificity = self.source_rates / (second_rates + SPECIFICITY_PSEUDO_RATE)
        return [genes[np.argsort(-specificity[genes], kind="stable")[:N_OWN_MARKERS]] for genes in self.genes_by_source]


class _ExposureSums:
    """Sums over the cells of one target type, by exposure bin. A gene is binned by the exposure to its source type."""

    def __init__(
        self,
        profiles: _TypeProfiles,
        corrected: sparse.csr_array | None,
        cell_indices: np.ndarray,
        neighbour_types: np.ndarray,
    ) -> None:
        from nichelens.models.metrics.leakage_kernels import sum_counts_by_exposure, sum_weights_by_exposure

        self.profiles, shape = profiles, (len(profiles.types), N_EXPOSURE_BINS)

        def sum_counts(matrix: sparse.csr_array) -> np.ndarray:
            return sum_counts_by_exposure(
                matrix.indptr, matrix.indices, matrix.data, cell_indices, neighbour_types, profiles.gene_sources, *shape
            )

        self.cell_counts = sum_weights_by_exposure(np.ones(len(cell_indices)), neighbour_types, *shape)
        self.library_sizes = sum_weights_by_exposure(profiles.library_sizes[cell_indices], neighbour_types, *shape)
        self.raw_counts = sum_counts(profiles.raw)
        self.corrected_counts = np.zeros_like(self.raw_counts) if corrected is None else sum_counts(corrected)

    def test_sources(self, target: int) -> tuple[list[PairLeakage], np.ndarray]:
        """Return the significant pairs, and the (n_types,) mask of the sources that have enough cells and a marker.

        A pair is significant if its raw excess reaches `MIN_EXCESS_COUNTS` and passes a one-sided Poisson test.
        """
        markers, sizes, n_types = self._select_markers(), self.library_sizes, len(self.library_sizes)
        sources = self.profiles.gene_sources[markers]
        has_enough_cells = np.minimum(self.cell_counts[:, 0], self.cell_counts[:, 1:].sum(axis=1)) >= MIN_GROUP_CELLS
        is_tested = has_enough_cells & (np.bincount(sources, minlength=n_types) > 0) & (np.arange(n_types) != target)
        counts = np.column_stack([np.bincount(sources, column, n_types) for column in self.raw_counts[markers].T])
        p_values = special.pdtrc(counts[:, 1:].sum(axis=1), _compute_expected_counts(counts, sizes).sum(axis=1))
        is_significant = (_compute_excess(counts, sizes) >= MIN_EXCESS_COUNTS) & (p_values < MAX_P_VALUE)

        def build_pair(source: int) -> PairLeakage:
            genes, cell_counts = markers[sources == source], self.cell_counts[source].astype(int)
            marker_counts = self.raw_counts[genes], self.corrected_counts[genes]
            return PairLeakage(source, target, genes, cell_counts, sizes[source].copy(), *marker_counts)

        return list(map(build_pair, np.flatnonzero(is_tested & is_significant).tolist())), is_tested

    def _select_markers(self) -> np.ndarray:
        """Return the gene indices of all sources' markers, sorted by source and then by decreasing specificity."""
        sources, source_rates = self.profiles.gene_sources, self.profiles.source_rates
        baseline_rates = _divide(self.raw_counts[:, 0], self.library_sizes[sources, 0])
        ratios = (baseline_rates + BASELINE_PSEUDO_RATE) / (source_rates + BASELINE_PSEUDO_RATE)
        genes = np.flatnonzero(ratios < MAX_BASELINE_RATIO)
        genes = genes[np.lexsort((ratios[genes], sources[genes]))]
        ranks = np.arange(len(genes)) - np.searchsorted(sources[genes], sources[genes])
        return genes[ranks < MAX_SOURCE_MARKERS]


def _sum_by_type(matrix: sparse.csr_array, types: Groups) -> np.ndarray:
    """Return the (n_types, n_genes) sums of the rows of `matrix`, in double precision."""
    sums = np.zeros((len(types), matrix.shape[1]))

    def add_rows(type_sums: np.ndarray, cell_indices: np.ndarray) -> None:
        for rows in iter_row_slices(matrix.indptr[cell_indices + 1] - matrix.indptr[cell_indices]):
            block = matrix[cell_indices[rows]]
            type_sums += np.bincount(block.indices, block.data, len(type_sums))

    parallel_map(add_rows, sums, types.iter_members())
    return sums


def _divide(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return numerator / np.where(denominator > 0, denominator, np.nan)
