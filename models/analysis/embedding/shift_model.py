"""A robust mixed model of the shifts of batches in soft clusters of cells.

The mean of a stratum in a cluster is the sum of four terms: the centre of its condition, a global shift of its batch,
a local shift of its batch that similar clusters share, and sampling noise. All variances are sums over the dimensions.
"""

from dataclasses import dataclass

import numpy as np

from nichelens.data.core.groups import build_groups_from_codes
from nichelens.models.analysis.embedding.leave_one_out import LeaveOneOut, sum_by_code, sum_squares

N_ROBUST_STEPS = 5
MIN_EVIDENCE_CELLS = 3  # the effective size from which a comparison contributes to a variance
FULL_EVIDENCE_CELLS = 30  # beyond this, more cells of one type add little to a variance across types
MIN_RELATIVE_VARIANCE = 1e-5  # of the shifts, relative to the variance of cells
MIN_WEIGHT = 1e-4


@dataclass(frozen=True, eq=False)
class ClusterMeans:
    """The observations of the model.

    Attributes
    ----------
    values, sizes
        The mean and the number of cells of each stratum in each cluster, with shapes (n_strata, n_clusters, n_pcs) and
        (n_strata, n_clusters).
    squared_sizes
        The sum of the squared memberships behind each of `sizes`.
    batches, conditions
        The batch and the condition of each stratum.
    cell_variance
        The variance of cells around the mean of their stratum in their cluster.
    kernel
        The correlation of the local shifts between clusters. Shape (n_clusters, n_clusters).
    """

    values: np.ndarray
    sizes: np.ndarray
    squared_sizes: np.ndarray
    batches: np.ndarray
    conditions: np.ndarray
    cell_variance: float
    kernel: np.ndarray

    @property
    def noise(self) -> np.ndarray:
        """The sampling variance of `values`."""
        return self.cell_variance * np.where(self.sizes > 1, self.squared_sizes / self.sizes, 1) / self.sizes

    @property
    def pooling_noise(self) -> np.ndarray:
        """The variance by which `values` are weighted when clusters are pooled, so that each cell counts once."""
        return self.cell_variance / self.sizes

    @property
    def redundancy(self) -> np.ndarray:
        """The number of clusters that share each cluster's local shift. An abundant cell type fills many."""
        return self.kernel.sum(axis=1)


@dataclass(frozen=True, eq=False)
class RobustFit:
    """The global shifts, and the variances and weights with which the local shifts are estimated.

    Attributes
    ----------
    global_shifts, global_noise
        The shift of each batch (n_batches, n_pcs), and its sampling variance (n_batches,).
    local_variances
        The variance of each batch's local shifts. Shape (n_batches,).
    inlier_weights
        From 0 for a mean that differs too much to be a batch effect, to 1. Shape (n_strata, n_clusters).
    """

    global_shifts: np.ndarray
    global_noise: np.ndarray
    local_variances: np.ndarray
    inlier_weights: np.ndarray


def fit_global_shifts(
    means: ClusterMeans, outlier_ratios: tuple[float, float], known_variances: np.ndarray | None = None
) -> RobustFit:
    """Fit one shift per batch by iteratively reweighted least squares, and any unknown local variances."""
    n_batches, noise = means.batches.max() + 1, means.noise
    shifts, inlier_weights = np.zeros((n_batches, means.values.shape[2])), np.ones(noise.shape)
    local_variances = np.full(n_batches, 0.1 * means.cell_variance) if known_variances is None else known_variances
    for step in range(2 * N_ROBUST_STEPS):
        stratum_variances = local_variances[means.batches, None]
        weights = inlier_weights / (stratum_variances * means.redundancy + means.pooling_noise)
        contrast = LeaveOneOut(weights, means.conditions)
        differences = contrast.compute_differences(means.values - shifts[means.batches, None])
        squares, variances = sum_squares(differences), contrast.compute_variances(stratum_variances + noise)
        if step and known_variances is None:
            local_variances = _estimate_local_variances(means, contrast, squares)
        if step >= N_ROBUST_STEPS:
            inlier_weights = compute_inlier_weights(squares / variances, outlier_ratios)
        else:  # Weiszfeld's steps towards the geometric median give a start that outliers have not pulled away
            inlier_weights = 1 / np.sqrt(1 + squares / variances)
        information = weights * contrast.other_shares
        gradients = sum_by_code(np.einsum("sk,skd->sd", information, differences), means.batches)
        # The batches of a pair both move, so a step that is exact for one batch alone would overshoot twofold.
        curvatures = sum_by_code(np.minimum(weights, 2 * information).sum(axis=1), means.batches)
        shifts += gradients / (curvatures[:, None] + 1 / means.cell_variance)
    effective_sizes = sum_by_code((contrast.other_shares * means.sizes).sum(axis=1), means.batches)
    global_noise = means.cell_variance / (effective_sizes + 1)
    return RobustFit(shifts, global_noise, local_variances, inlier_weights)


def _estimate_local_variances(means: ClusterMeans, contrast: LeaveOneOut, squares: np.ndarray) -> np.ndarray:
    """Return a median estimate of each batch's local variance, which is at least that of all batches together."""
    effective_sizes = contrast.compute_variances(1 / means.sizes) ** -1
    has_evidence = effective_sizes > MIN_EVIDENCE_CELLS
    evidence = has_evidence / (means.redundancy + FULL_EVIDENCE_CELLS / effective_sizes) + 1e-12
    estimates = has_evidence * (squares - contrast.compute_variances(means.noise)) / contrast.compute_variances(1)
    pooled_variance = np.quantile(estimates, 0.5, weights=evidence, method="inverted_cdf")
    stratum_variances = np.quantile(estimates, 0.5, axis=1, weights=evidence, method="inverted_cdf")
    stratum_evidence = evidence.sum(axis=1)
    batch_variances = sum_by_code(stratum_variances * stratum_evidence, means.batches) / sum_by_code(
        stratum_evidence, means.batches
    )
    return np.maximum(batch_variances, max(pooled_variance, MIN_RELATIVE_VARIANCE * means.cell_variance))


def compute_inlier_weights(ratios: np.ndarray, outlier_ratios: tuple[float, float]) -> np.ndarray:
    return np.interp(ratios, outlier_ratios, (1, np.sqrt(MIN_WEIGHT))) ** 2


def predict_shifts(
    means: ClusterMeans, fit: RobustFit, global_variances: np.ndarray, batch_blocks: np.ndarray
) -> np.ndarray:
    """Return the best linear unbiased prediction (n_batches, n_clusters, n_pcs) of global plus local shifts.

    The shifts are eliminated from Henderson's equations, which leaves one small system for the centres of each block.
    """
    n_clusters, n_pcs = means.values.shape[1:]
    local_variances = fit.local_variances[means.batches, None] * means.redundancy
    precisions = 1 / ((local_variances + means.pooling_noise) / fit.inlier_weights - local_variances)
    weighted_values = precisions[:, :, None] * means.values
    priors = global_variances[:, None, None] + fit.local_variances[:, None, None] * means.kernel
    batch_precisions = sum_by_code(precisions, means.batches)
    posteriors = np.linalg.solve(np.eye(n_clusters) + priors * batch_precisions[:, None, :], priors)
    shifts = posteriors @ sum_by_code(weighted_values, means.batches)
    for members in build_groups_from_codes(batch_blocks[means.batches]).iter_members():
        batches, batch_indices = np.unique(means.batches[members], return_inverse=True)
        condition_indices = np.unique(means.conditions[members], return_inverse=True)[1]
        design = np.zeros((len(batches), condition_indices.max() + 1, n_clusters))
        design[batch_indices, condition_indices] = precisions[members]
        diagonal = design.sum(axis=0).ravel()
        coupling = np.einsum("bck,bkl,bel->ckel", design, posteriors[batches], design, optimize=True)
        system = np.diag(diagonal * (1 + 1e-9)) - coupling.reshape(len(diagonal), -1)
        targets = sum_by_code(weighted_values[members], condition_indices)
        targets -= np.einsum("bck,bkd->ckd", design, shifts[batches], optimize=True)
        centres = np.linalg.solve(system, targets.reshape(-1, n_pcs)).reshape(targets.shape)
        shifts[batches] -= posteriors[batches] @ np.einsum("bck,ckd->bkd", design, centres, optimize=True)
    return shifts
