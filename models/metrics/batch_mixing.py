"""Measures of how an embedding mixes batches, separates conditions and retains the neighbours of cells."""

from dataclasses import dataclass

import numpy as np

from nichelens.data.core.groups import Groups, build_groups_from_codes, combine_groups
from nichelens.models.analysis.embedding.knn import build_landmark_graph
from nichelens.models.metrics.integration import N_NEIGHBOURS, compute_label_agreement

MIN_DENOMINATOR = 20  # pairs of neighbours, below which a ratio is undefined


@dataclass(frozen=True)
class CellRatio:
    """A ratio of two sums over cells. Both arrays have the shape (n_cells,)."""

    numerators: np.ndarray
    denominators: np.ndarray

    def compute_by_group(self, groups: Groups) -> np.ndarray:
        """Return the ratio within each group, or NaN where its denominator is below `MIN_DENOMINATOR`."""
        indicators = groups.to_indicator_matrix()
        denominators = indicators @ self.denominators
        return indicators @ self.numerators / np.where(denominators < MIN_DENOMINATOR, np.nan, denominators)

    def compute_total(self) -> float:
        """Return the ratio over all cells."""
        return float(self.compute_by_group(Groups.from_single_group(len(self.numerators)))[0])


@dataclass(frozen=True)
class NeighbourScores:
    """Measures of the nearest neighbours of the cells that have a label.

    Attributes
    ----------
    batch_mixing
        The neighbours of a cell's own label and condition that are from other batches, divided by the number expected
        if those batches were identical. It is 0 for separate batches and about 1 for mixed ones.
    condition_separation
        One minus the same ratio for the neighbours of a cell's own label that are from other conditions.
    label_agreement
        The balanced accuracy of predicting each cell's label from its neighbours.
    """

    batch_mixing: CellRatio
    condition_separation: CellRatio
    label_agreement: float

    @classmethod
    def from_points(
        cls, points: np.ndarray, label_codes: np.ndarray, batch_codes: np.ndarray, condition_codes: np.ndarray
    ) -> NeighbourScores:
        """Score `points` (n_cells, n_dimensions), given three arrays of shape (n_cells,). -1 is a missing value."""
        neighbours = _find_neighbours(points)
        has_label = label_codes >= 0
        strata = np.where(has_label, _combine_codes(label_codes, condition_codes), -1)
        condition_mixing = _compute_mixing(neighbours, np.where(condition_codes < 0, -1, label_codes), condition_codes)
        label_agreement = np.nan
        if has_label.sum() > 1:
            labelled_neighbours = neighbours if has_label.all() else _find_neighbours(points[has_label])
            label_agreement = compute_label_agreement(labelled_neighbours, label_codes[has_label])
        return cls(
            _compute_mixing(neighbours, strata, batch_codes),
            CellRatio(condition_mixing.denominators - condition_mixing.numerators, condition_mixing.denominators),
            label_agreement,
        )


def compute_retention(before: np.ndarray, after: np.ndarray, batch_codes: np.ndarray) -> CellRatio:
    """Return the fraction of each cell's nearest neighbours within its batch that two embeddings have in common."""
    n_common, n_neighbours = np.zeros((2, len(before)))
    for members in build_groups_from_codes(batch_codes).iter_members():
        if len(members) > N_NEIGHBOURS + 1:  # in a smaller batch, all cells are neighbours
            first, second = _find_neighbours(before[members]), _find_neighbours(after[members])
            n_common[members], n_neighbours[members] = (first[:, :, None] == second[:, None]).sum((1, 2)), N_NEIGHBOURS
    return CellRatio(n_common, n_neighbours)


def _find_neighbours(points: np.ndarray) -> np.ndarray:
    return build_landmark_graph(points, n_neighbours=N_NEIGHBOURS, max_landmarks=len(points), seed=0).neighbours


def _combine_codes(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return combine_groups(build_groups_from_codes(first + 1), build_groups_from_codes(second + 1))


def _compute_mixing(neighbours: np.ndarray, strata: np.ndarray, group_codes: np.ndarray) -> CellRatio:
    """Return the observed and the expected number of neighbours that share a cell's stratum but not its group."""
    is_comparable = (strata[neighbours] == strata[:, None]) & (strata[:, None] >= 0)
    subgroups = _combine_codes(strata, group_codes)
    stratum_sizes, subgroup_sizes = np.bincount(strata + 1)[strata + 1], np.bincount(subgroups)[subgroups]
    other_fractions = (stratum_sizes - subgroup_sizes) / np.maximum(stratum_sizes - 1, 1)
    is_other = is_comparable & (group_codes[neighbours] != group_codes[:, None])
    return CellRatio(is_other.sum(axis=1), is_comparable.sum(axis=1) * other_fractions)
