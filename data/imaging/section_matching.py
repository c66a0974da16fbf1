"""The search for the sections whose cells one transform takes to those of a source."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.spatial import KDTree

from nichelens.data.core.arrays import open_arrays
from nichelens.data.core.dataset import Dataset
from nichelens.data.imaging.affine import build_affine, compute_scale, transform_points
from nichelens.data.imaging.cell_ids import find_id_rows, match_cell_ids
from nichelens.data.imaging.fitting import (
    MIN_PAIRS,
    compute_residuals,
    find_consensus,
    fit_similarity,
    get_rounding_error,
)

TOLERANCE_IN_SPACINGS = 0.3  # centroids that were computed again, or rounded, move by less than this
MIN_MATCHED_FRACTION = 0.5
MAX_ROUNDING_ERROR = 1.5  # in source units, of a position whose coordinates were truncated to integers
MAX_NOISE_RATIO = 1.5
N_SAMPLED_CELLS = 2000
MIN_RESEGMENTED_CELLS = 50
# Another segmentation of the same tissue has its cells at most this fraction as far from the source's as chance does.
MAX_RESEGMENTED_DISTANCE = 0.7
SPACE_RANGER_FORMAT_PATTERN = r"(\d+ sources: )?Visium( HD, \d+ µm bins)?"


@dataclass(frozen=True, eq=False)
class SectionMatch:
    """The imported `cells` of one section that `transform` explains, and their `rows` in the source."""

    section_name: str
    transform: np.ndarray
    cells: np.ndarray
    rows: np.ndarray | None  # None for another segmentation
    is_exact: bool


class SectionMatcher:
    """Finds the sections among the `cells` of an unfiltered dataset that have the cells at `source_positions`."""

    def __init__(
        self,
        dataset: Dataset,
        source_positions: np.ndarray,
        cells: np.ndarray | None,
        file_transform: np.ndarray | None,
        *,
        is_imported_source: bool,
    ) -> None:
        self._sections, self._positions = dataset.sections, open_arrays(dataset.directory).positions[:, :2]
        cells = np.arange(dataset.n_cells) if cells is None else cells
        self._cells = cells[np.isfinite(self._positions[cells]).all(axis=1)]
        self._source_positions, self._has_position = source_positions, np.isfinite(source_positions).all(axis=1)
        self._tolerance = TOLERANCE_IN_SPACINGS * _estimate_spacing(source_positions[self._has_position])
        # Every slide has nearly the same grid of spots, so only an exact fit identifies one.
        self._must_be_exact = dataset.manifest.observation_type != "cells" and not is_imported_source
        # Positions that were read from Space Ranger's own files have been scaled, but never moved.
        self._is_unmoved = bool(re.fullmatch(SPACE_RANGER_FORMAT_PATTERN, dataset.manifest.source_format))
        self._file_transform = file_transform

    def match_equal_ids(self, id_arrays: Sequence[pa.Array], source_ids: pa.Array) -> list[SectionMatch]:
        """Return exact matches of all cells of the source by equal ids, or none.

        Unlike `match_ids`, it searches no affixes, which would be slow for a file of many slides or fields of view.
        """
        for dataset_ids in id_arrays:
            rows = find_id_rows(dataset_ids.take(self._cells), source_ids)
            matches = self._fit_pairs(np.flatnonzero(rows >= 0), rows[rows >= 0])
            if all(match.is_exact for match in matches) and count_matched_cells(matches) == self._has_position.sum():
                return matches
        return []

    def match_ids(self, dataset_ids: pa.Array, source_ids: pa.Array) -> list[SectionMatch]:
        return self._fit_pairs(*match_cell_ids(dataset_ids.take(self._cells), source_ids))

    def _fit_pairs(self, indices: np.ndarray, rows: np.ndarray) -> list[SectionMatch]:
        """Fit each section to the pairs of `indices` in the candidate cells and `rows` in the source."""
        cells, rows = self._cells[indices][self._has_position[rows]], rows[self._has_position[rows]]
        groups = [(name, cells[group], rows[group]) for name, group in self._group_by_section(cells)]
        # Inexact fits are slow, and `select_matches` drops them if exact ones have every cell of the source.
        exact_groups = [group for group in groups if self._is_exact(*group[1:])]
        is_claimed = ~self._has_position
        for _, _, exact_rows in exact_groups:
            is_claimed[exact_rows] = True
        matches = list(filter(None, (self._fit_section(*g) for g in (exact_groups if is_claimed.all() else groups))))
        # A section with too few cells for a fit must agree with the fit of another, or with the import's scale.
        transform = max(matches, key=lambda match: len(match.cells)).transform if matches else self._file_transform
        for name, cells, rows in groups:
            if len(cells) < MIN_PAIRS and transform is not None:
                points = self._source_positions[rows], self._positions[cells]
                is_inlier = compute_residuals(transform, *points) <= get_rounding_error(transform, *points)
                matches.append(SectionMatch(name, transform, cells[is_inlier], rows[is_inlier], is_exact=False))
        return [match for match in matches if len(match.cells)]

    def match_positions(self) -> list[SectionMatch]:
        """Match cells that have the source's positions but other ids, or that are another segmentation of them."""
        source_rows = np.flatnonzero(self._has_position)
        if self._file_transform is None or len(source_rows) < MIN_PAIRS:
            return []
        transform, tree = self._file_transform, KDTree(self._source_positions[source_rows], balanced_tree=False)
        matches = []
        for name, group in self._group_by_section(self._cells):
            cells = self._cells[group]
            points = transform_points(np.linalg.inv(transform), self._positions[cells])
            sample = points[:: max(1, len(points) // N_SAMPLED_CELLS)]
            distance, rounding_error = np.median(tree.query(sample)[0]), get_rounding_error(np.eye(3), points, points)
            if distance <= rounding_error:
                distances, rows = tree.query(points)
                is_same = distances <= rounding_error
                matches.append(SectionMatch(name, transform, cells[is_same], source_rows[rows[is_same]], True))
            elif len(cells) >= MIN_RESEGMENTED_CELLS and not self._must_be_exact:
                shifts = self._tolerance / TOLERANCE_IN_SPACINGS * np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]])
                chance_distance = min(np.median(tree.query(sample + shift)[0]) for shift in shifts)
                if distance < MAX_RESEGMENTED_DISTANCE * chance_distance:
                    matches.append(SectionMatch(name, transform, cells, None, False))
        return matches

    def are_compatible(self, matches: list[SectionMatch], best_match: SectionMatch) -> bool:
        """Return whether `matches` are parts of one slide: they share a transform, and no cell of the source."""
        is_claimed = np.zeros(len(self._source_positions), bool)
        for match in matches:
            if match.rows is not None:
                points = self._source_positions[match.rows], self._positions[match.cells]
                residual = np.median(compute_residuals(best_match.transform, *points))
                tolerance = self._tolerance * compute_scale(best_match.transform)
                is_same_transform = residual <= max(tolerance, get_rounding_error(best_match.transform, *points))
                if is_claimed[match.rows].any() or not is_same_transform:
                    return False
                is_claimed[match.rows] = True
        return True

    def _is_exact(self, cells: np.ndarray, rows: np.ndarray) -> bool:
        if len(rows) < MIN_PAIRS:
            return False
        points = self._source_positions[rows], self._positions[cells]
        transform = fit_similarity(*points)
        is_exact = compute_residuals(transform, *points).max() <= get_rounding_error(transform, *points)
        return is_exact and compute_scale(transform) > 0

    def _fit_section(self, name: str, cells: np.ndarray, rows: np.ndarray) -> SectionMatch | None:
        source, target = self._source_positions[rows], self._positions[cells]
        min_inliers = int(np.ceil(MIN_MATCHED_FRACTION * len(np.unique(cells))))
        if (fit := find_consensus(source, target, self._tolerance, min_inliers)) is None:
            return None
        if self._must_be_exact and (self._is_unmoved or not fit.is_exact):
            residuals = compute_residuals(build_affine(compute_scale(fit.transform)), source, target)
            if residuals[fit.is_inlier].max() > min(MAX_ROUNDING_ERROR, self._tolerance) * compute_scale(fit.transform):
                return None
        transform, is_inlier = fit.transform, fit.is_inlier
        if self._file_transform is not None:  # unlike the fit, it is free of the noise of the centroids
            points = source[is_inlier], target[is_inlier]
            noise = max(np.median(compute_residuals(transform, *points)), get_rounding_error(transform, *points))
            if np.median(compute_residuals(self._file_transform, *points)) <= MAX_NOISE_RATIO * noise:
                transform = self._file_transform
        if not fit.is_exact:  # the centroid of a cell with an unusual shape can move further
            residuals = compute_residuals(transform, source, target) / compute_scale(transform)
            is_inlier = residuals < self._tolerance / TOLERANCE_IN_SPACINGS
        return SectionMatch(name, transform, cells[is_inlier], rows[is_inlier], fit.is_exact)

    def _group_by_section(self, cells: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        """Yield the name of each section that has some of `cells`, with their indices in that array."""
        codes = self._sections.codes[cells]
        for code, indices in pd.Series(codes).groupby(codes).indices.items():
            yield self._sections.names[int(str(code))], np.asarray(indices)


def select_matches(matches: list[SectionMatch], slide_name: str) -> list[SectionMatch]:
    """Drop the sections that claim the same cells as one that fits exactly, or as one with the slide's name."""
    for is_preferred in (
        lambda match: match.is_exact,
        lambda match: bool(slide_name) and match.section_name.rpartition("/")[2] == slide_name,
    ):
        if row_arrays := [match.rows for match in matches if is_preferred(match) and match.rows is not None]:
            claimed_rows = np.concatenate(row_arrays)
            matches = [
                match
                for match in matches
                if is_preferred(match) or (match.rows is not None and not np.isin(match.rows, claimed_rows).any())
            ]
    return matches


def count_matched_cells(matches: list[SectionMatch]) -> int:
    return sum(len(match.cells) for match in matches)


def _estimate_spacing(positions: np.ndarray) -> float:
    """Return the median distance to the nearest other cell, in the neighbourhood of one cell."""
    if len(positions) > N_SAMPLED_CELLS:
        distances = np.hypot(*(positions - positions[len(positions) // 2]).T)
        positions = positions[np.argpartition(distances, N_SAMPLED_CELLS)[:N_SAMPLED_CELLS]]
    return float(np.median(KDTree(positions).query(positions, k=2)[0][:, 1])) if len(positions) > 1 else 0.0
