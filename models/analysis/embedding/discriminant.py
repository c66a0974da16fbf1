"""Separate a small group of cells from similar ones, at the emptiest gap in the scores of a linear discriminant."""

import numpy as np

RIDGE = 0.1  # relative to the mean variance of the features
# Discriminant scores are 0 for the mean of the other cells, and 1 for the median member.
THRESHOLDS, GAP_HALF_WIDTH = np.linspace(0.35, 0.7, 15), 0.1


def split_at_gap(features: np.ndarray, is_member: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the mask of the rows of `features` beyond the gap, and the number of rows in the gap per such row."""
    scores = _compute_discriminant_scores(features, is_member)
    gap_sizes = (np.abs(scores - THRESHOLDS[:, None]) < GAP_HALF_WIDTH).sum(axis=1)
    gap_ratios = (gap_sizes + 1) / np.maximum((scores > THRESHOLDS[:, None]).sum(axis=1), 1)
    return scores > THRESHOLDS[gap_ratios.argmin()], gap_ratios.min()


def _compute_discriminant_scores(features: np.ndarray, is_member: np.ndarray) -> np.ndarray:
    """Return Fisher's linear discriminant of each row, scaled as `THRESHOLDS` describes.

    Each member is scored against the mean of the other members, so that its own noise opens no gap.
    """
    if is_member.all():
        return np.zeros(len(features))
    features = features - features[~is_member].mean(axis=0)
    other_features = features[~is_member]
    covariance = other_features.T @ other_features / len(other_features)
    covariance += np.eye(len(covariance)) * (RIDGE * covariance.diagonal().mean() + 1e-12)
    precision, member_features = np.linalg.inv(covariance), features[is_member]
    member_sum = member_features.sum(axis=0)
    scores = features @ (precision @ member_sum) / len(member_features)
    other_means = (member_sum - member_features) / (len(member_features) - 1)
    scores[is_member] = np.einsum("ij,ij->i", member_features @ precision, other_means)
    member_median = np.median(scores[is_member])
    return scores / member_median if member_median > 0 else np.zeros(len(features))
