"""Test whether two registered sections contain the same tissue, or only have the same anatomy.

Sections of one organ have the same anatomy but different fine-scale structure, such as individual vessels. A cell's
`residual`, its expression minus the mean of the surrounding cells, captures that structure. In a true overlap,
residuals correlate as strongly between neighbours from different sections as between neighbours from one section. The
null hypothesis is that there is no overlap, so sections with few cells or weak residuals stay separate.
"""

from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist

import numpy as np
from scipy.spatial import KDTree

from nichelens.models.remap.registration.nearest_points import NearestPointGrid
from nichelens.models.remap.registration.stitching import RigidTransform

SAMPLE_SIZES = (1500, 6000)  # cells per section; a denser sample resolves finer structure
N_NEAR_NEIGHBOURS = 6  # neighbours whose residuals are compared with a cell's
COVERAGE_RADIUS = 1.5  # relative to the typical distance of the last of those neighbours
N_BACKGROUND_NEIGHBOURS = 60  # neighbours whose mean is subtracted during the search
N_SEARCH_RESTARTS, N_SEARCH_ROUNDS, N_PROPOSALS_PER_ROUND = 2, 8, 40
MAX_SEARCH_CELLS = 500
MIN_OVERLAP_CELLS = 20  # minimum number of cells of each section in the overlap
N_TEST_NEIGHBOURS = 2 * MIN_OVERLAP_CELLS  # neighbours per cell in the test, from both sections together
# The ratio of the correlation across sections to that within sections is 1 in a true overlap and 0 for independent
# residuals. The null hypothesis is that it is at most NULL_RATIO.
NULL_RATIO = 0.5
# One-sided at the 5% level, with a Bonferroni correction for the transforms that the search evaluates.
MIN_Z_SCORE = NormalDist().inv_cdf(1 - 0.05 / (N_SEARCH_RESTARTS * N_SEARCH_ROUNDS * N_PROPOSALS_PER_ROUND))
MIN_RATIO = (1 + NULL_RATIO) / 2  # with many cells, a significant ratio can still be nearer to NULL_RATIO than to 1


@dataclass(frozen=True)
class ResidualCorrelation:
    """The mean correlation of neighbours' residuals, and the z-score of `across - NULL_RATIO * within`."""

    across: float
    within: float
    z_score: float

    @property
    def is_overlap(self) -> bool:
        return self.z_score > MIN_Z_SCORE and self.across > MIN_RATIO * self.within


@dataclass(frozen=True, eq=False)
class CellSample:
    """The `positions` (n_cells, n_axes) and PC `scores` (n_cells, n_pcs) of one section's cells, in random order."""

    positions: np.ndarray
    scores: np.ndarray

    def __len__(self) -> int:
        return len(self.positions)

    @cached_property
    def subsamples(self) -> list[CellSample]:
        """The first cells, for each of `SAMPLE_SIZES`. All tests of a section share their trees and residuals."""
        return [CellSample(self.positions[:size], self.scores[:size]) for size in SAMPLE_SIZES]

    @cached_property
    def tree(self) -> KDTree:
        return KDTree(self.positions)

    @cached_property
    def neighbour_radius(self) -> float:
        """The median distance from a cell to the last of its `N_NEAR_NEIGHBOURS` neighbours."""
        return float(np.median(self.tree.query(self.positions, N_NEAR_NEIGHBOURS + 1)[0][:, -1]))

    @cached_property
    def grid(self) -> NearestPointGrid:
        """Finds the nearest cell to a position within the area that this sample covers."""
        return NearestPointGrid(self.positions, COVERAGE_RADIUS * self.neighbour_radius)

    @cached_property
    def smoothed_residuals(self) -> np.ndarray:
        """The mean scores of each cell and its two nearest neighbours, minus the local background."""
        neighbour_scores = self.scores[self.tree.query(self.positions, min(N_BACKGROUND_NEIGHBOURS, len(self)))[1]]
        return neighbour_scores[:, :3].mean(axis=1) - neighbour_scores.mean(axis=1)

    def contains_points(self, points: np.ndarray) -> np.ndarray:
        """Return whether each of `points` lies inside the area that this sample covers."""
        return self.tree.query(points, N_NEAR_NEIGHBOURS)[0][:, -1] < COVERAGE_RADIUS * self.neighbour_radius


def refine_and_check_transform(
    source: CellSample, target: CellSample, transform: RigidTransform, max_error: float, rng: np.random.Generator
) -> RigidTransform | None:
    """Refine a coarse `transform` from `source` to `target`, and return it only if the overlap test passes.

    `max_error` is the largest expected displacement error of `transform`, in the unit of the positions.
    """
    for sample_size, moving, fixed in zip(SAMPLE_SIZES, source.subsamples, target.subsamples, strict=True):
        refined_transforms = [
            _refine_transform(moving, fixed, transform, max_error, rng) for _ in range(N_SEARCH_RESTARTS)
        ]
        # With weak residuals the search can make the transform worse, so the unrefined one is a candidate too.
        candidates = [transform, *refined_transforms]
        correlations = [compute_residual_correlation(moving, fixed, candidate) for candidate in candidates]
        correlation, transform = max(zip(correlations, candidates, strict=True), key=lambda pair: pair[0].z_score)
        max_error = fixed.neighbour_radius
        # A larger sample can resolve an inconclusive test, but not reverse a ratio significantly below NULL_RATIO.
        if correlation.z_score < -MIN_Z_SCORE or min(len(source), len(target)) <= sample_size:
            break
    return transform if correlation.is_overlap else None


def _refine_transform(
    moving: CellSample, fixed: CellSample, initial_transform: RigidTransform, max_error: float, rng: np.random.Generator
) -> RigidTransform:
    """Maximize the similarity of residuals by a random search with a decreasing step size.

    Each proposal adds noise to the transformed positions of a few cells and refits the transform to them.
    """
    rows = np.flatnonzero(fixed.contains_points(initial_transform.apply(moving.positions)))[:MAX_SEARCH_CELLS]
    if len(rows) < MIN_OVERLAP_CELLS:
        return initial_transform
    points, residuals = moving.positions[rows], moving.smoothed_residuals[rows]

    def compute_similarity(transform: RigidTransform) -> np.ndarray:
        nearest_indices = fixed.grid.find_nearest(transform.apply(points))
        products = np.einsum("...ij,ij->...i", fixed.smoothed_residuals.take(nearest_indices, 0), residuals)
        return products.sum(axis=-1, where=nearest_indices >= 0)

    best_transform, best_similarity = initial_transform, compute_similarity(initial_transform)
    for step_size in np.geomspace(max_error, fixed.neighbour_radius / 5, N_SEARCH_ROUNDS):
        anchor_sets = points[rng.integers(len(points), size=(N_PROPOSALS_PER_ROUND, points.shape[1] + 2))]
        proposals = RigidTransform.fit(anchor_sets, rng.normal(best_transform.apply(anchor_sets), step_size))
        similarities = compute_similarity(proposals)
        if similarities.max() > best_similarity:
            best_transform, best_similarity = proposals[similarities.argmax()], similarities.max()
    return best_transform


def compute_residual_correlation(
    moving: CellSample, fixed: CellSample, transform: RigidTransform
) -> ResidualCorrelation:
    """Correlate the residuals of neighbouring cells in the area that both samples cover after `transform`."""
    untestable_result = ResidualCorrelation(0.0, 0.0, -np.inf)
    transformed_positions = transform.apply(moving.positions)
    moving_mask = fixed.contains_points(transformed_positions)
    fixed_mask = moving.contains_points(transform.invert().apply(fixed.positions))
    if min(moving_mask.sum(), fixed_mask.sum()) < MIN_OVERLAP_CELLS:
        return untestable_result
    points = np.vstack([transformed_positions[moving_mask], fixed.positions[fixed_mask]])
    # Each section is centred separately, to remove batch effects.
    scores = np.vstack(
        [
            section_scores - section_scores.mean(axis=0)
            for section_scores in (moving.scores[moving_mask], fixed.scores[fixed_mask])
        ]
    )
    section_indices = np.repeat([0, 1], [moving_mask.sum(), fixed_mask.sum()])
    # The background pools both sections, so that in a true overlap the section labels are exchangeable.
    neighbour_indices = KDTree(points).query(points, N_TEST_NEIGHBOURS)[1][:, 1:]
    near_indices, background_indices = np.hsplit(neighbour_indices, [N_NEAR_NEIGHBOURS])
    residuals = scores - scores[background_indices].mean(axis=1)
    residuals /= residuals.std(axis=0) + 1e-9
    residuals /= np.linalg.norm(residuals, axis=1, keepdims=True) + 1e-9  # limits the influence of outlier cells
    correlations = np.einsum("ij,ikj->ik", residuals, residuals[near_indices])
    is_same_section = section_indices[near_indices] == section_indices[:, None]
    within_correlations, across_correlations = correlations[is_same_section], correlations[~is_same_section]
    if min(len(within_correlations), len(across_correlations)) < MIN_OVERLAP_CELLS:
        return untestable_result
    # Most pairs are counted in both directions, which doubles the variance.
    variance = 2 * (
        across_correlations.var() / len(across_correlations)
        + NULL_RATIO**2 * within_correlations.var() / len(within_correlations)
    )
    z_score = (across_correlations.mean() - NULL_RATIO * max(within_correlations.mean(), 0)) / np.sqrt(variance + 1e-12)
    return ResidualCorrelation(float(across_correlations.mean()), float(within_correlations.mean()), float(z_score))
