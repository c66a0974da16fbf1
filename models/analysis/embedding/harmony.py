"""Harmony (Korsunsky et al. 2019): soft k-means with a diversity penalty, alternating with a regression on batch."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from nichelens.data.core.groups import build_groups_from_codes
from nichelens.data.runtime.parallel import parallel_map
from nichelens.models.stats.blocks import split_into_blocks
from nichelens.models.stats.categorical import softmax
from nichelens.models.stats.distances import normalize_rows
from nichelens.models.stats.kmeans import fit_kmeans

MAX_CLUSTERS, CELLS_PER_CLUSTER = 100, 30
N_ITERATIONS = 6
THETA = 2.0
N_CLUSTERING_STEPS = 3  # per iteration
N_UPDATE_BLOCKS = 10  # random blocks of cells whose memberships are updated together
SIGMA = 0.1
RIDGE_LAMBDA = 1.0
MAX_BLOCK_CELLS = 2000  # corrected at a time; their arrays fit the CPU cache

# Takes the memberships (n_cells, n_clusters), the unit-norm centres (n_clusters, n_pcs) and whether the iteration is
# the last. Returns the effect of each batch in each cluster (n_batches, n_clusters, n_pcs).
type EffectEstimator = Callable[[np.ndarray, np.ndarray, bool], np.ndarray]


@dataclass(frozen=True, eq=False)
class HarmonyModel:
    """The clusters of every iteration, with which cells outside the fitted sample can be corrected.

    Attributes
    ----------
    sigma
        The softness of the cluster memberships.
    initial_shifts
        The shift of each batch that is subtracted before the first clustering. Shape (n_batches, n_pcs).
    centres
        The unit-norm cluster centres of each iteration. Shape (n_clusters, n_pcs).
    log_penalties
        The log diversity penalty of a cell of each batch in each cluster. Shape (n_batches, n_clusters).
    batch_effects
        The shift of each batch in each cluster. Shape (n_batches, n_clusters, n_pcs).
    """

    sigma: float
    initial_shifts: np.ndarray
    centres: list[np.ndarray]
    log_penalties: list[np.ndarray]
    batch_effects: list[np.ndarray]

    @classmethod
    def fit(
        cls,
        scores: np.ndarray,
        batch_codes: np.ndarray,
        estimate_effects: EffectEstimator,
        rng: np.random.Generator,
        *,
        theta: float = THETA,
        sigma: float = SIGMA,
        initial_shifts: np.ndarray | None = None,
        max_clusters: int = MAX_CLUSTERS,
    ) -> HarmonyModel:
        """Alternate between clustering the corrected cells and estimating the batch effects on the original `scores`.

        Parameters
        ----------
        scores
            The principal component scores, with shape (n_cells, n_pcs).
        batch_codes
            The batch of each cell, numbered from 0.
        estimate_effects
            The regression step. The published one is `estimate_ridge_effects`.
        rng
            The generator for the initial centres and the order of the updates.
        theta
            The weight of the diversity penalty.
        sigma, initial_shifts
            As in the attributes. The default shifts are zero.
        max_clusters
            The number of clusters, unless that leaves fewer than `CELLS_PER_CLUSTER` cells for each.
        """
        batches = build_groups_from_codes(batch_codes)
        design, members = batches.to_indicator_matrix().T.tocsr().astype(np.float32), list(batches.iter_members())
        batch_fractions = (batches.sizes / len(scores)).astype(np.float32)
        if initial_shifts is None:
            initial_shifts = np.zeros((len(batches), scores.shape[1]))
        model = cls(sigma, initial_shifts.astype(np.float32), [], [], [])
        points = normalize_rows(scores - model.initial_shifts[batch_codes])
        n_clusters = int(np.clip(len(points) // CELLS_PER_CLUSTER, 1, max_clusters))
        centres = normalize_rows(fit_kmeans(points, n_clusters, rng)[0]).astype(np.float32)
        membership = model._compute_membership(points, centres, 0)
        n_blocks = min(N_UPDATE_BLOCKS, len(points)) if theta else 1  # without a penalty, cells are independent
        for iteration in range(1, N_ITERATIONS + 1):
            for _ in range(N_CLUSTERING_STEPS):
                centres = normalize_rows(membership.T @ points)
                observed_sizes = design.T @ membership  # (n_batches, n_clusters)
                for rows in np.array_split(rng.permutation(len(points)), n_blocks):
                    block_design = design[rows].T
                    observed_sizes = np.maximum(observed_sizes - block_design @ membership[rows], 0)
                    expected_sizes = np.outer(batch_fractions, observed_sizes.sum(axis=0))
                    log_penalty = theta * np.log((expected_sizes + 1) / (observed_sizes + 1))
                    membership[rows] = model._compute_membership(points[rows], centres, log_penalty[batch_codes[rows]])
                    observed_sizes += block_design @ membership[rows]
            batch_effects = estimate_effects(membership, centres, iteration == N_ITERATIONS).astype(np.float32)
            for rows, effects in zip(members, batch_effects, strict=True):
                points[rows] = normalize_rows(scores[rows] - membership[rows] @ effects)
            model.centres.append(centres)
            model.log_penalties.append(log_penalty)
            model.batch_effects.append(batch_effects)
        return model

    def compute_correction(self, scores: np.ndarray, batch_code: int) -> np.ndarray:
        """Return the batch effect (n_cells, n_pcs) to subtract from the `scores` of cells of one batch."""
        # With one column per cell, NumPy vectorizes the reductions over components and over clusters.
        columns, correction = np.ascontiguousarray(scores.T), self.initial_shifts[batch_code, :, None]
        for centres, log_penalty, effects in zip(self.centres, self.log_penalties, self.batch_effects, strict=True):
            corrected = columns - correction
            logits = centres @ corrected
            logits *= 2 / self.sigma / (np.sqrt(np.einsum("dc,dc->c", corrected, corrected)) + 1e-9)
            logits += log_penalty[batch_code, :, None]
            correction = effects[batch_code].T @ softmax(logits, axis=0)
        return correction.T

    def subtract_effects(self, scores: np.ndarray, batch_codes: np.ndarray) -> None:
        """Correct `scores` (n_cells, n_pcs) in place. `batch_codes` must include every batch of the fit."""
        blocks = [
            rows
            for cell_indices in build_groups_from_codes(batch_codes).iter_members()
            for rows in split_into_blocks(cell_indices, MAX_BLOCK_CELLS)
        ]

        def correct_block(rows: np.ndarray) -> None:
            scores[rows] -= self.compute_correction(scores[rows], batch_codes[rows[0]])

        parallel_map(correct_block, blocks)

    def _compute_membership(self, points: np.ndarray, centres: np.ndarray, log_penalty: np.ndarray | int) -> np.ndarray:
        return softmax(points @ (centres.T * (2 / self.sigma)) + log_penalty)


def compute_cluster_means(
    scores: np.ndarray, group_codes: np.ndarray, membership: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean score (n_groups, n_clusters, n_pcs) and the size (n_groups, n_clusters) of groups in clusters."""
    members = list(build_groups_from_codes(group_codes).iter_members())
    sizes = np.array([membership[rows].sum(axis=0, dtype=np.float64) for rows in members]) + 1e-9
    return np.array([membership[rows].T @ scores[rows] for rows in members]) / sizes[:, :, None], sizes


def estimate_ridge_effects(scores: np.ndarray, batch_codes: np.ndarray, membership: np.ndarray) -> np.ndarray:
    """Return the batch coefficients (n_batches, n_clusters, n_pcs) of a ridge regression in each cluster.

    Each regression has an intercept without a penalty and one coefficient per batch, which gives a closed form.
    """
    means, sizes = compute_cluster_means(scores, batch_codes, membership)
    shrinkage = (sizes / (sizes + RIDGE_LAMBDA))[:, :, None]
    return shrinkage * (means - (shrinkage * means).sum(axis=0) / shrinkage.sum(axis=0))
