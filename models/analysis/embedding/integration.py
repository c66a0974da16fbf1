"""Remove the differences between batches from an embedding, and retain those between conditions."""

from functools import partial

import numpy as np

from nichelens.models.analysis.embedding.batch_effects import estimate_batch_effects
from nichelens.models.analysis.embedding.harmony import HarmonyModel, compute_cluster_means
from nichelens.models.analysis.embedding.pca import MAX_COMPONENTS
from nichelens.models.analysis.embedding.strata import Strata, has_replicate_batches
from nichelens.models.stats.sampling import subsample_groups

MAX_FIT_CELLS = 40_000
MIN_FIT_CELLS_PER_BATCH = 100
MAX_CLUSTERS = 50
SIGMA = 0.05  # with Harmony's 0.1, related cell types share clusters, and their frequencies count as batch effects


def integrate_batches(
    scores: np.ndarray,
    batch_codes: np.ndarray,
    condition_codes: np.ndarray,
    *,
    seed: int,
    output_rows: np.ndarray | None = None,
) -> np.ndarray:
    """Subtract from each cell the shift of its batch among similar cells.

    Parameters
    ----------
    scores
        The float32 principal component scores, with shape (n_cells, n_pcs).
    batch_codes, condition_codes
        The batch and the condition of each cell. Cells with the batch code -1 form one more batch, and those
        with the condition code -1 count towards the most frequent condition of their batch.
    seed
        The seed of the fitted sample and of its clustering.
    output_rows
        The rows to correct and return. By default all. They do not affect the fit.

    Returns
    -------
    Up to `MAX_COMPONENTS` principal components of the corrected scores. Nothing is corrected if no two batches share a
    condition.
    """
    batch_codes = np.unique(batch_codes, return_inverse=True)[1]
    rows = subsample_groups(batch_codes, MAX_FIT_CELLS, seed, min_size=MIN_FIT_CELLS_PER_BATCH)
    if not has_replicate_batches(batch_codes[rows], condition_codes[rows]):
        return scores[slice(None) if output_rows is None else output_rows, :MAX_COMPONENTS]
    strata = Strata.from_codes(batch_codes[rows], condition_codes[rows])
    if output_rows is not None:
        used_rows = np.concatenate([rows, output_rows])
        scores, batch_codes, rows = scores[used_rows], batch_codes[used_rows], np.arange(len(rows))
    scores = scores - scores[rows].mean(axis=0)  # Harmony compares directions from the origin
    model = HarmonyModel.fit(
        scores[rows],
        batch_codes[rows],
        partial(estimate_batch_effects, scores[rows], strata),
        np.random.default_rng(seed),
        theta=0,  # the diversity penalty would force the cell types that only some batches have into other types
        sigma=SIGMA,
        initial_shifts=_estimate_initial_shifts(scores[rows], batch_codes[rows]),
        max_clusters=MAX_CLUSTERS,
    )
    model.subtract_effects(scores, batch_codes)
    axes = np.linalg.eigh(np.cov(scores[rows], rowvar=False))[1][:, ::-1][:, :MAX_COMPONENTS]
    axes = axes * np.where(np.diag(axes) < 0, -1, 1)  # so that a small correction does not mirror the UMAP
    return (scores if output_rows is None else scores[len(rows) :]) @ axes.astype(np.float32)


def _estimate_initial_shifts(scores: np.ndarray, batch_codes: np.ndarray) -> np.ndarray:
    """Return the batch means (n_batches, n_pcs), shrunk along the axes on which cells vary within batches.

    Along those axes a mean depends on the batch's mix of cell types. Subtracting the rest brings the same type of
    different batches into the same clusters, however large the batch effect is.
    """
    means, _ = compute_cluster_means(scores, batch_codes, np.ones((len(scores), 1), np.float32))
    residuals = scores - means[batch_codes, 0]
    variances, axes = np.linalg.eigh(residuals.T @ residuals)
    shrinkage = np.minimum(2 * np.median(variances) / np.maximum(variances, 1e-12), 1)
    return (means[:, 0] @ axes * shrinkage) @ axes.T
