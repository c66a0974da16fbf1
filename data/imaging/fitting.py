"""Fits of affine transforms to pairs of points, by least squares and by consensus."""

from dataclasses import dataclass

import numpy as np

from nichelens.data.imaging.affine import compute_scale, transform_points

MIN_PAIRS = 3  # any two pairs fit a similarity transform, so they prove nothing
MIN_AFFINE_PAIRS = 8
MIN_EXACT_PAIRS = 10  # this many exact pairs are no coincidence, however many others disagree
EXACT_RELATIVE_ERROR = 4 * float(np.finfo(np.float32).eps)  # files often store coordinates in single precision
N_HYPOTHESES, N_SCORED_PAIRS = 400, 300


@dataclass(frozen=True, eq=False)
class PointFit:
    """A transform, and the mask of the pairs that agree with it. `is_exact` means that they differ by rounding only."""

    transform: np.ndarray
    is_inlier: np.ndarray
    is_exact: bool


def fit_affine(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the least-squares affine transform from the n x 2 points `source` to `target`."""
    source_mean, target_mean = source.mean(axis=0), target.mean(axis=0)
    return _add_translation(np.linalg.lstsq(source - source_mean, target - target_mean)[0].T, source_mean, target_mean)


def fit_similarity(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the least-squares transform that rotates, mirrors, scales uniformly and translates."""
    source_mean, target_mean = source.mean(axis=0), target.mean(axis=0)
    left, singular_values, right = np.linalg.svd((target - target_mean).T @ (source - source_mean))
    scale = singular_values.sum() / (np.square(source - source_mean).sum() or 1)
    return _add_translation(scale * left @ right, source_mean, target_mean)


def compute_residuals(transform: np.ndarray, source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the distance from each transformed `source` point to its `target`, in the unit of `target`."""
    return np.hypot(*(transform_points(transform, source) - target).T)


def get_rounding_error(transform: np.ndarray, source: np.ndarray, target: np.ndarray) -> float:
    """Return the largest residual that single precision on both sides explains."""
    return EXACT_RELATIVE_ERROR * float(np.abs(target).max() + compute_scale(transform) * np.abs(source).max())


def find_consensus(source: np.ndarray, target: np.ndarray, tolerance: float, min_inliers: int) -> PointFit | None:
    """Fit a transform to pairs of which many may be unrelated, or return None if too few agree on one.

    Parameters
    ----------
    source, target
        The n x 2 points.
    tolerance
        The largest residual of an inlier of an inexact fit, in the unit of `source`.
    min_inliers
        The number of inliers that an inexact fit needs.
    """
    if len(source) < MIN_PAIRS:
        return None
    min_inliers = max(min_inliers, MIN_PAIRS)
    overall = fit_similarity(source, target)
    if (fit := _refine_exact(overall, source, target, len(source))) is not None:
        return fit
    sampled = _sample_similarity(source, target, min_inliers / len(source))
    if (fit := _refine_exact(sampled, source, target, min(min_inliers, MIN_EXACT_PAIRS))) is not None:
        return fit
    starts = [overall, sampled, *([fit_affine(source, target)] if len(source) >= MIN_AFFINE_PAIRS else [])]
    fits = [_refine_inexact(start, source, target, tolerance) for start in starts]
    best_fit = max(fits, key=lambda candidate: int(candidate.is_inlier.sum()))
    return best_fit if best_fit.is_inlier.sum() >= min_inliers else None


def _add_translation(linear: np.ndarray, source_mean: np.ndarray, target_mean: np.ndarray) -> np.ndarray:
    matrix = np.eye(3)
    matrix[:2, :2], matrix[:2, 2] = linear, target_mean - linear @ source_mean
    return matrix


def _sample_similarity(source: np.ndarray, target: np.ndarray, inlier_fraction: float) -> np.ndarray:
    """Return the similarity transform through two random pairs that a part of the other pairs fits best."""
    generator = np.random.default_rng(0)
    sample = generator.choice(len(source), min(len(source), N_SCORED_PAIRS), replace=False)
    points, target_points = source[sample] @ [1, 1j], target[sample] @ [1, 1j]
    first, second = generator.integers(len(sample), size=(2, N_HYPOTHESES, 1))
    rank = min(max(MIN_PAIRS - 1, int(len(sample) * inlier_fraction / 4)), len(sample) - 1)
    residuals = []
    with np.errstate(all="ignore"):  # two equal points give no transform
        for oriented in points, points.conj():
            factors = (target_points[second] - target_points[first]) / (oriented[second] - oriented[first])
            errors = factors * (oriented - oriented[first]) + target_points[first] - target_points
            residuals.append(np.nan_to_num(np.abs(errors / factors), nan=np.inf))
    all_residuals = np.concatenate(residuals)
    best_residuals = all_residuals[np.partition(all_residuals, rank, axis=1)[:, rank].argmin()]
    closest = sample[np.argsort(best_residuals)[: rank + 1]]
    return fit_similarity(source[closest], target[closest])


def _refine_exact(transform: np.ndarray, source: np.ndarray, target: np.ndarray, min_inliers: int) -> PointFit | None:
    for _ in range(2):
        is_inlier = compute_residuals(transform, source, target) <= get_rounding_error(transform, source, target)
        if is_inlier.sum() < min_inliers or not compute_scale(transform):
            return None
        transform = fit_similarity(source[is_inlier], target[is_inlier])
    return PointFit(transform, is_inlier, is_exact=True)


def _refine_inexact(transform: np.ndarray, source: np.ndarray, target: np.ndarray, tolerance: float) -> PointFit:
    for _ in range(3):
        is_inlier = compute_residuals(transform, source, target) < tolerance * compute_scale(transform)
        if is_inlier.sum() < MIN_PAIRS:
            break
        points = source[is_inlier], target[is_inlier]
        transform = fit_similarity(*points)
        # An affine transform would also absorb noise, so it must fit much better.
        if is_inlier.sum() >= MIN_AFFINE_PAIRS and compute_scale(affine := fit_affine(*points)):
            is_better = 2 * compute_residuals(affine, *points).mean() < compute_residuals(transform, *points).mean()
            transform = affine if is_better else transform
    return PointFit(transform, is_inlier, is_exact=False)
