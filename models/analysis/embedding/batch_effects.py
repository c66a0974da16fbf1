"""Estimate the batch effects in soft clusters of cells, and retain the differences between conditions and states."""

from dataclasses import replace

import numpy as np
import pandas as pd

from nichelens.models.analysis.embedding.harmony import compute_cluster_means
from nichelens.models.analysis.embedding.leave_one_out import LeaveOneOut, sum_by_code, sum_squares
from nichelens.models.analysis.embedding.shift_model import (
    MIN_RELATIVE_VARIANCE,
    N_ROBUST_STEPS,
    ClusterMeans,
    RobustFit,
    compute_inlier_weights,
    fit_global_shifts,
    predict_shifts,
)
from nichelens.models.analysis.embedding.strata import Strata
from nichelens.models.stats.categorical import softmax
from nichelens.models.stats.distances import compute_squared_distances

KERNEL_WIDTH = 0.2  # the cosine distance between clusters at which the correlation of their local shifts is 1 / e
KERNEL_NUGGET = 0.05
# A squared difference is removed in full up to the first multiple of its expectation, and retained from the second.
BATCH_OUTLIER_RATIOS = 3.0, 6.0
LOCAL_CONDITION_RATIOS = 1.25, 2.5
GLOBAL_CONDITION_RATIOS = 1.4, 2.1
# An axis is corrected in full up to the first multiple of the median variance in clusters, and not from the second.
CONTINUUM_RATIOS = 2.5, 4.0
MIN_HOMOGENEITY = 0.6  # the mean kernel value of two cells of a batch, above which it counts as one cell type


def estimate_batch_effects(
    scores: np.ndarray, strata: Strata, membership: np.ndarray, centres: np.ndarray, keep_conditions: bool
) -> np.ndarray:
    """Estimate the shift of each batch in each cluster.

    Parameters
    ----------
    scores
        The uncorrected cells, with shape (n_cells, n_pcs).
    strata
        Their batches and conditions. At least two batches must share a condition.
    membership
        The probability of each cluster, with shape (n_cells, n_clusters).
    centres
        The unit-norm cluster centres, with shape (n_clusters, n_pcs).
    keep_conditions
        Whether a large global difference between blocks is left out of the shifts. For the next clustering it must
        not be: clusters would split by condition, and the difference within each would seem small enough to remove.

    Returns
    -------
    The shifts, with shape (n_batches, n_clusters, n_pcs).
    """
    values, sizes = compute_cluster_means(scores, strata.stratum_codes, membership)
    total_squares = np.square(scores, dtype=np.float64).sum()
    residual_squares = max(total_squares - (sizes * sum_squares(values)).sum(), 1e-6 * total_squares, 1e-12)
    # A mean uses one degree of freedom if its cells belong to it in full, and less if they are shared among clusters.
    squared_sizes = sum_by_code(np.square(membership, dtype=np.float64), strata.stratum_codes)
    n_parameters = (squared_sizes / sizes).sum()
    kernel = np.exp((centres.astype(np.float64) @ centres.T - 1) / KERNEL_WIDTH)
    kernel = (1 - KERNEL_NUGGET) * kernel + KERNEL_NUGGET * np.eye(len(kernel))
    cell_variance = residual_squares / max(len(scores) - n_parameters, 1)
    means = ClusterMeans(
        values, sizes, squared_sizes, strata.stratum_batches, strata.stratum_conditions, cell_variance, kernel
    )

    fit = fit_global_shifts(means, BATCH_OUTLIER_RATIOS)
    batch_weights = _weigh_homogeneous_batches(means, fit, strata)
    fit = replace(fit, inlier_weights=fit.inlier_weights * batch_weights[means.batches, None])
    global_variance = _estimate_global_variance(fit, strata, batch_weights) + MIN_RELATIVE_VARIANCE * cell_variance
    effects = predict_shifts(means, fit, np.full(len(strata.batch_blocks), global_variance), strata.batch_blocks)
    if len(strata.block_sizes) > 1:
        corrected_means = replace(means, values=values - effects[means.batches])
        effects += _estimate_block_effects(corrected_means, strata, fit, global_variance, keep_conditions)[
            strata.batch_blocks
        ]
    return effects @ _build_continuum_filter(scores, means, effects)


def _build_continuum_filter(scores: np.ndarray, means: ClusterMeans, effects: np.ndarray) -> np.ndarray:
    """Return the matrix (n_pcs, n_pcs) that removes from a shift the axes along which all clusters are elongated.

    Such an axis is a continuum, such as a trajectory, on which a batch's mean reflects the states that it sampled.
    """
    shares = means.sizes / means.sizes.sum(axis=0)
    centres = np.einsum("sk,skd->kd", shares, means.values - effects[means.batches])
    # Clusters that divide a continuum lie within the scatter of each other's cells, and are pooled.
    pooling = softmax(-compute_squared_distances(centres, centres) * (2 / means.cell_variance))
    pooled_sums = pooling.T @ (means.values * means.sizes[:, :, None])
    weighted_means = (pooled_sums / np.sqrt(means.sizes @ pooling)[:, :, None]).reshape(-1, scores.shape[1])
    variances, axes = np.linalg.eigh(scores.T.astype(np.float64) @ scores - weighted_means.T @ weighted_means)
    ratios = variances / max(np.median(variances), 1e-12)
    return (axes * np.interp(ratios, CONTINUUM_RATIOS, (1, 0))) @ axes.T


def _estimate_block_effects(
    means: ClusterMeans, strata: Strata, batch_fit: RobustFit, global_variance: float, keep_conditions: bool
) -> np.ndarray:
    """Return the mean batch effect of each block, which comparisons within blocks cannot reveal.

    The mean of n batch effects has 1 / n of their variance. A difference between blocks of that size is removed, and a
    larger one is a difference between conditions.
    """
    stratum_blocks, n_blocks = strata.batch_blocks[means.batches], len(strata.block_sizes)
    sizes = sum_by_code(means.sizes, stratum_blocks)
    values = sum_by_code(means.values * means.sizes[:, :, None], stratum_blocks) / sizes[:, :, None]
    single_group = np.zeros(n_blocks, int)
    block_means = replace(
        means,
        values=values,
        sizes=sizes,
        squared_sizes=sum_by_code(means.squared_sizes, stratum_blocks),
        batches=np.arange(n_blocks),
        conditions=single_group,
    )
    local_variances = np.median(batch_fit.local_variances) / strata.block_sizes
    fit = fit_global_shifts(block_means, LOCAL_CONDITION_RATIOS, local_variances)

    if not keep_conditions:
        return predict_shifts(block_means, fit, np.full(n_blocks, means.cell_variance), single_group)

    global_variances = global_variance / strata.block_sizes
    expected_variances = (global_variances + fit.global_noise)[:, None]
    block_weights = np.ones((n_blocks, 1))
    for _ in range(N_ROBUST_STEPS):
        contrast = LeaveOneOut(block_weights / expected_variances, single_group)
        squares = sum_squares(contrast.compute_differences(fit.global_shifts[:, None]))
        ratios = squares / contrast.compute_variances(expected_variances)
        block_weights = compute_inlier_weights(ratios, GLOBAL_CONDITION_RATIOS)
    # The retained part of a global shift is a property of the condition, so it is taken out of the observations.
    reference_shift = np.average(fit.global_shifts, axis=0, weights=(block_weights / expected_variances)[:, 0])
    retained_shifts = (1 - block_weights) * (fit.global_shifts - reference_shift)
    fit = replace(fit, inlier_weights=fit.inlier_weights * block_weights)
    block_means = replace(block_means, values=values - retained_shifts[:, None])
    return predict_shifts(block_means, fit, global_variances, single_group)


def _weigh_homogeneous_batches(means: ClusterMeans, fit: RobustFit, strata: Strata) -> np.ndarray:
    """Return an inlier weight per batch, which is low for a batch of one cell type whose shift is unusually large.

    No second type confirms such a shift, so the batch may hold a type of its own, as a library of sorted cells does.
    """
    sizes = sum_by_code(means.sizes, means.batches)
    fractions = sizes / sizes.sum(axis=1, keepdims=True)
    is_homogeneous = np.einsum("bk,bk->b", fractions @ means.kernel, fractions) > MIN_HOMOGENEITY
    block_medians = pd.DataFrame(fit.global_shifts).groupby(strata.batch_blocks).transform("median").to_numpy()
    squares = sum_squares(fit.global_shifts - block_medians)
    typical_square = np.median(squares[strata.block_sizes[strata.batch_blocks] > 1])
    ratios = squares / (typical_square + np.median(fit.local_variances) + fit.global_noise)
    return np.where(is_homogeneous, compute_inlier_weights(ratios, BATCH_OUTLIER_RATIOS), 1)


def _estimate_global_variance(fit: RobustFit, strata: Strata, batch_weights: np.ndarray) -> float:
    """Return the variance of the global shifts within blocks, without their sampling variance."""
    noise = fit.global_noise[:, None]
    contrast = LeaveOneOut(batch_weights[:, None] / (noise + np.median(noise)), strata.batch_blocks)
    squares = sum_squares(contrast.compute_differences(fit.global_shifts[:, None]))
    difference_noise = contrast.compute_variances(noise)
    estimates = (squares - difference_noise) / contrast.compute_variances(1)
    return max(float(np.average(estimates, weights=batch_weights[:, None] / (difference_noise + np.median(noise)))), 0)
