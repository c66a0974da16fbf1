"""The relative library sizes of replicates, estimated so that changed features affect them little."""

import numpy as np

from nichelens.models.stats.negative_binomial import MIN_MEAN

MIN_MEDIAN_COUNT = 5  # the median of ratios uses features with this expected count in the smallest unit
MIN_FEATURES = 10  # with fewer features, size factors are proportional to the totals
NOMINAL_DISPERSION = 0.05  # a feature that varies more between units gets a lower weight
MAX_REWEIGHTING_STEPS = 30
TOLERANCE = 1e-10  # the relative change of a size factor at which the reweighting has converged


def estimate_size_factors(counts: np.ndarray) -> np.ndarray:
    """Estimate the relative library size of each unit.

    This is the median of ratios if most features have high counts. Otherwise that median would rest on a few
    features, among which the upregulated ones are overrepresented, so a weighted total of all features is used.

    Parameters
    ----------
    counts
        The counts, of shape (n_features, n_units), without NaN.

    Returns
    -------
    One size factor per unit. Their geometric mean is 1.
    """
    sizes = totals = np.maximum(counts.sum(axis=0), 1)
    # Features are selected by their expected count. Dropping those with a zero would inflate the smallest unit.
    high_counts = counts[counts.sum(axis=1) * totals.min() / totals.sum() >= MIN_MEDIAN_COUNT]
    if len(high_counts) >= max(MIN_FEATURES, len(counts) / 2):
        log_counts = np.log(np.maximum(high_counts, MIN_MEAN))
        sizes = np.exp(np.median(log_counts - log_counts.mean(axis=1, keepdims=True), axis=0))
    elif len(counts) >= MIN_FEATURES:
        counts = np.asfortranarray(counts)  # NumPy is several times faster if its inner loops run along the features
        for _ in range(MAX_REWEIGHTING_STEPS):
            previous_fractions, sizes = sizes / sizes.sum(), _compute_weighted_totals(counts, sizes)
            if np.abs(sizes / sizes.sum() / previous_fractions - 1).max() < TOLERANCE:
                break
    return sizes / np.exp(np.log(sizes).mean())


def _compute_weighted_totals(counts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Sum each unit's counts, weighting each feature by the precision with which it follows `sizes`."""
    means = np.maximum(np.outer(sizes / sizes.sum(), counts.sum(axis=1)).T, MIN_MEAN / len(sizes))
    excess_variance = ((counts - means) ** 2 / (means + NOMINAL_DISPERSION * means**2)).mean(axis=1)
    weights = 1 / (np.maximum(excess_variance, 1) * (1 + NOMINAL_DISPERSION * means.mean(axis=1)))
    return np.maximum(weights @ counts, weights.min())  # a unit without counts has a small positive size
