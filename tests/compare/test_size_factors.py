"""Size factors recover planted library sizes, also from low counts of which some are upregulated."""

import numpy as np
import pytest

from nichelens.models.stats.size_factors import estimate_size_factors

IS_TREATED = np.arange(8) >= 4


def measure_fold_change_error(rng, depth, changed_fraction, depth_ratio):
    """Return the log2 fold change by which the size factors of one simulated study shift every gene."""
    fractions, sizes = rng.lognormal(0, 1.8, 200), rng.lognormal(0, 0.3, 8) * np.where(IS_TREATED, depth_ratio, 1)
    is_changed = np.outer(rng.random(200) < changed_fraction, IS_TREATED)
    means = np.outer(fractions / fractions.sum(), depth * sizes) * np.where(is_changed, 4, 1)
    counts = rng.poisson(means * rng.gamma(10, 0.1, means.shape)).astype(float)
    errors = np.log2(estimate_size_factors(counts[counts.sum(axis=1) >= 10]) / sizes)
    return errors[IS_TREATED].mean() - errors[~IS_TREATED].mean()


# With the median of the high counts alone, these errors are about 0.18, 0.13 and 0.65.
@pytest.mark.parametrize(
    ("changed_fraction", "depth_ratio", "max_error"), [(0, 1, 0.13), (0, 5, 0.12), (0.15, 1, 0.42)]
)
def test_low_counts_shift_fold_changes_little(changed_fraction, depth_ratio, max_error):
    rng = np.random.default_rng(0)
    errors = [measure_fold_change_error(rng, 400, changed_fraction, depth_ratio) for _ in range(60)]
    assert np.sqrt(np.mean(np.square(errors))) < max_error


def test_units_and_features_without_counts_give_finite_positive_sizes():
    counts = np.random.default_rng(0).poisson(2, (30, 4)).astype(float)
    counts[0], counts[:, 0] = 0, 0
    sizes = estimate_size_factors(counts)
    assert 0 < sizes[0] < 0.1 * sizes[1:].min()
    assert np.prod(sizes) == pytest.approx(1)
