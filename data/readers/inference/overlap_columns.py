"""Search the metadata for a column whose groups are separate images that overlap in one coordinate system."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy import sparse

from nichelens.data.core.groups import build_groups_from_codes
from nichelens.data.core.manifest import Roles
from nichelens.data.readers.common.limits import MAX_CATEGORIES
from nichelens.data.readers.inference.column_hints import can_identify_samples, get_column_hint
from nichelens.data.readers.inference.spatial_overlap import (
    MIN_GROUP_SIZE,
    GroupSpacing,
    NeighbourSample,
    Overlap,
    compare_spacing,
    find_overlap,
    has_few_same_group_neighbours,
    sample_neighbours,
)

MAX_PLANES = 200  # a z coordinate with more distinct values is continuous
MIXING_TOLERANCE = 0.15  # the mixed fraction that tile borders add to that of the slides containing the tiles
MIN_PROFILE_COSINE = 0.95  # similarity of the mean expression of two samples of one tissue
MAX_PROFILED_GROUPS = 30  # the largest groups whose mean expression is compared
CELLS_PER_PROFILE = 100
# Groups are contiguous if the group changes between rows at less than this fraction of the rate in a random order.
MAX_RELATIVE_CHANGE_RATE = 0.1
MAX_LABEL_PURITY = 0.8  # above this purity, a column is a coarser or finer cell type annotation
MIN_CONTINUITY = 0.6  # neighbour similarity across groups relative to that within groups, for z-planes of one tissue


@dataclass(frozen=True, eq=False)
class CandidateColumn:
    """A metadata column whose groups overlap in space."""

    name: str
    overlap: Overlap
    codes: np.ndarray  # each cell's group
    subgroup_codes: np.ndarray  # each cell's (coordinate system, group) pair, or -1 where groups do not overlap
    evidence_count: int  # the number of criteria met: nested in samples, contiguous in the file, named like a location


@dataclass(eq=False)
class OverlapDetector:
    """Searches the metadata for columns whose groups are superimposed images.

    `ambiguous_columns` lists the columns that the last search rejected because their groups resemble z-planes.
    """

    positions: np.ndarray
    columns: pd.DataFrame
    roles: Roles
    values: sparse.csr_array | None
    is_grid: bool
    ambiguous_columns: list[str] = field(default_factory=list)

    def find_split_column(self, section_codes: np.ndarray) -> tuple[CandidateColumn, np.ndarray] | None:
        """Return the coarsest column that separates overlapping images, and a mask of the cells that it splits."""
        positions, plane_codes = self._separate_planes()
        sample = sample_neighbours(positions, combine_codes(section_codes, plane_codes))
        self.ambiguous_columns = []
        if not len(sample.cells):
            return None
        superimposed_candidates = [
            candidate for candidate in self._find_candidates(sample) if self._is_superimposed(candidate, sample)
        ]
        if not superimposed_candidates:
            return None
        min_mixed_fraction = (
            max(candidate.overlap.mixed_fraction for candidate in superimposed_candidates) - MIXING_TOLERANCE
        )
        best_candidate = min(
            (
                candidate
                for candidate in superimposed_candidates
                if candidate.overlap.mixed_fraction >= min_mixed_fraction
            ),
            key=lambda candidate: (
                candidate.subgroup_codes.max(),
                candidate.name != self.roles.replicate,
                get_column_hint(candidate.name) != "sample",
                -candidate.overlap.mixed_fraction,
            ),
        )
        is_split = np.zeros(section_codes.max() + 1, bool)
        is_untiled = (sample.system_codes >= 0) & ~best_candidate.overlap.is_tiled[sample.system_codes]
        is_split[section_codes[is_untiled]] = True
        return best_candidate, is_split[section_codes]

    def _separate_planes(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the coordinates to compare and each cell's z-plane. Cells in different planes may overlap."""
        positions, plane_codes = self.positions, np.zeros(len(self.positions), np.int64)
        plane_columns = [values for name, values in self.columns.items() if get_column_hint(str(name)) == "plane"]
        if positions.shape[1] == 3 and _has_few_values(pd.Series(positions[:, 2])):
            positions, plane_columns = positions[:, :2], [pd.Series(positions[:, 2]), *plane_columns]
        for values in filter(_has_few_values, plane_columns):
            plane_codes = combine_codes(plane_codes, pd.factorize(values)[0])
        return positions, plane_codes

    def _find_candidates(self, sample: NeighbourSample) -> Iterator[CandidateColumn]:
        """Yield the columns whose groups overlap in space. Most columns are rejected from the sampled cells alone."""
        next_rows = np.minimum(sample.cells + 1, len(self.columns) - 1)
        row_indices = np.concatenate([sample.cells, sample.nearest, sample.farther, next_rows])
        parent_names = filter(None, {self.roles.section, *filter(self._is_sample_column, self.columns)})
        parent_codes = [pd.factorize(self.columns[name].iloc[sample.cells])[0] for name in parent_names]
        for name, values in self.columns.items():
            sampled_values = values.iloc[row_indices]
            is_eligible = name != self.roles.label and can_identify_samples(name, sampled_values)
            if not is_eligible and name != self.roles.replicate:
                continue
            sampled_codes, groups = pd.factorize(sampled_values)
            cell_codes, nearest_codes, farther_codes, next_row_codes = np.split(sampled_codes, 4)
            if len(groups) > min(MAX_CATEGORIES, len(values) / MIN_GROUP_SIZE * 2):
                continue
            if (overlap := find_overlap(sample, cell_codes, nearest_codes)) is None:
                continue
            # Unlike a cell type, an image belongs to one sample and occupies consecutive rows.
            is_nested = any(codes.max() > 0 and is_nested_in(cell_codes, codes) for codes in parent_codes)
            is_location = get_column_hint(str(name)) == "location"
            evidence_count = is_nested + _is_contiguous(cell_codes, next_row_codes) + is_location
            has_evidence = evidence_count > 0 or self._is_sample_column(name)
            if not (has_evidence or has_few_same_group_neighbours(cell_codes, nearest_codes, farther_codes)):
                continue
            if candidate := _build_candidate(str(name), values, overlap, sample, evidence_count):
                yield candidate

    def _is_superimposed(self, candidate: CandidateColumn, sample: NeighbourSample) -> bool:
        """Return whether the groups are separate images, from the cell spacing, the column name and the expression."""
        spacing = compare_spacing(sample, candidate.subgroup_codes)
        if spacing.is_one_tissue:
            return False
        if self._is_sample_column(candidate.name):
            return True
        if not spacing.is_superimposed and candidate.evidence_count < 2:
            if not candidate.evidence_count:
                return False
            is_independent = self._is_independent_of_labels(candidate.codes, sample.cells)
            if not (is_independent or self._has_similar_profiles(candidate)):
                return False
        if not (self.is_grid or spacing.is_lattice) and self._is_expression_continuous(candidate, sample, spacing):
            self.ambiguous_columns.append(candidate.name)
            return False
        return True

    def _is_sample_column(self, column: str) -> bool:
        return column == self.roles.replicate or get_column_hint(column) == "sample"

    def _is_independent_of_labels(self, codes: np.ndarray, cell_indices: np.ndarray) -> bool:
        """Return whether groups contain several cell types and cell types span several groups."""
        if self.roles.label is None:
            return False
        label_codes = pd.factorize(self.columns[self.roles.label].iloc[cell_indices])[0]
        pairs = pd.DataFrame({"group": codes[cell_indices], "label": label_codes})
        pair_counts = pairs.value_counts()
        return all(pair_counts.groupby(level=key).max().sum() < MAX_LABEL_PURITY * len(cell_indices) for key in pairs)

    def _has_similar_profiles(self, candidate: CandidateColumn) -> bool:
        """Return whether most groups have nearly the same mean expression as another group, unlike cell types."""
        if self.values is None:
            return False
        sizes = np.bincount(candidate.codes + 1)
        largest_groups = np.argsort(-sizes[1:], kind="stable")[:MAX_PROFILED_GROUPS]
        random_values = np.random.default_rng(0).random(len(candidate.codes))
        is_sampled = random_values * sizes[candidate.codes + 1] < CELLS_PER_PROFILE
        cell_indices = np.flatnonzero(is_sampled & np.isin(candidate.codes, largest_groups))
        indicator = build_groups_from_codes(pd.factorize(candidate.codes[cell_indices])[0]).to_indicator_matrix()
        profiles = (indicator @ self.values[cell_indices]).toarray()
        profiles /= np.linalg.norm(profiles, axis=1, keepdims=True) + 1e-9
        cosines = profiles @ profiles.T
        np.fill_diagonal(cosines, 0)
        return bool(np.median(cosines.max(axis=1)) > MIN_PROFILE_COSINE)

    def _is_expression_continuous(
        self, candidate: CandidateColumn, sample: NeighbourSample, spacing: GroupSpacing
    ) -> bool:
        """Return whether neighbours in different groups are about as similar as those in one group, as in z-planes."""
        if self.values is None:
            return False
        codes, subgroup_codes = candidate.codes, candidate.subgroup_codes
        is_cross_group = (subgroup_codes[sample.cells] >= 0) & (codes[sample.cells] != codes[sample.nearest])
        pair_indices = np.random.default_rng(0).permutation(np.flatnonzero(is_cross_group))[: len(spacing.cells)]
        within_similarity = _measure_excess_similarity(
            self.values, spacing.cells, spacing.nearest_in_group, subgroup_codes
        )
        cross_similarity = _measure_excess_similarity(
            self.values, sample.cells[pair_indices], sample.nearest[pair_indices], subgroup_codes
        )
        significance_threshold = 4 * cross_similarity.std() / np.sqrt(len(cross_similarity))
        return bool(cross_similarity.mean() > max(MIN_CONTINUITY * within_similarity.mean(), significance_threshold))


def _build_candidate(
    name: str, values: pd.Series, overlap: Overlap, sample: NeighbourSample, evidence_count: int
) -> CandidateColumn | None:
    """Encode a column for all cells. Return None if its groups are too small or too many to be sections."""
    codes = pd.factorize(values)[0]
    is_included = (codes >= 0) & (sample.system_codes >= 0) & overlap.is_mixed[sample.system_codes]
    subgroup_codes = np.full(len(codes), -1)
    subgroup_codes[is_included] = combine_codes(sample.system_codes[is_included], codes[is_included])
    sizes = np.bincount(subgroup_codes[is_included])
    if sizes[sizes >= MIN_GROUP_SIZE].sum() > sizes.sum() / 2 and codes.max() < MAX_CATEGORIES:
        return CandidateColumn(name, overlap, codes, subgroup_codes, evidence_count)
    return None


def _measure_excess_similarity(
    values: sparse.csr_array, cell_indices: np.ndarray, neighbour_indices: np.ndarray, subgroup_codes: np.ndarray
) -> np.ndarray:
    """Return each cell's cosine similarity to its neighbour, minus that to a random cell of the neighbour's group."""
    cell_profiles, neighbour_profiles = (
        _normalize_rows(values[cell_indices]),
        _normalize_rows(values[neighbour_indices]),
    )
    neighbour_codes = subgroup_codes[neighbour_indices]
    random_keys = np.random.default_rng(0).random(len(cell_indices))
    permutation = np.empty(len(cell_indices), np.int64)
    permutation[np.argsort(neighbour_codes, kind="stable")] = np.lexsort((random_keys, neighbour_codes))
    return (cell_profiles * (neighbour_profiles - neighbour_profiles[permutation])).sum(axis=1)


def _normalize_rows(values: sparse.csr_array) -> sparse.csr_array:
    return sparse.csr_array(values / (np.sqrt(values.power(2).sum(axis=1))[:, None] + 1e-9))


def combine_codes(first_codes: np.ndarray, *other_code_arrays: np.ndarray) -> np.ndarray:
    """Encode each distinct combination of codes, in order of appearance. The code -1 is an ordinary value."""
    codes = first_codes.astype(np.int64) + 1
    for other_codes in other_code_arrays:
        codes = pd.factorize(codes * (other_codes.max() + 2) + other_codes + 1)[0]
    return codes if other_code_arrays else pd.factorize(codes)[0]


def is_nested_in(codes: np.ndarray, other_codes: np.ndarray) -> bool:
    """Return whether each group of `codes` is contained in one group of `other_codes`."""
    return bool(combine_codes(codes, other_codes).max() == combine_codes(codes).max())


def _has_few_values(values: pd.Series) -> bool:
    """Return whether a subsample of `values` has few enough distinct values to be z-planes."""
    return values.iloc[:: max(1, len(values) // 5000)].nunique() <= min(MAX_PLANES, len(values) / MIN_GROUP_SIZE)


def _is_contiguous(codes: np.ndarray, next_row_codes: np.ndarray) -> bool:
    """Return whether the group changes between consecutive rows far less often than it would in random order."""
    random_change_rate = 1 - np.square(np.bincount(codes + 1) / len(codes)).sum()
    return bool(np.mean(codes != next_row_codes) < MAX_RELATIVE_CHANGE_RATE * random_change_rate)
