"""The discriminant and the sampling on which label transfer is built."""

import numpy as np
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from nichelens.data.core.groups import build_groups_from_codes
from nichelens.models.annotation.discriminant import fit_to_labels, fit_to_probabilities
from nichelens.models.annotation.labelled_cells import sample_by_type


def sample_gaussians(means, n_cells, rng):
    codes = rng.permutation(np.arange(n_cells) % len(means))
    mixing = np.eye(means.shape[1]) + 0.3 * np.eye(means.shape[1], k=1)
    return (means[codes] + rng.normal(size=(n_cells, means.shape[1])) @ mixing).astype(np.float32), codes


def test_discriminants_match_scikit_learn_on_gaussian_classes():
    rng = np.random.default_rng(0)
    points, codes = sample_gaussians(rng.normal(0, 0.6, (4, 6)), 4000, rng)
    expected = LinearDiscriminantAnalysis().fit(points, codes).predict_proba(points)
    hard = fit_to_labels(points, codes, np.arange(4), np.ones(4), shrinkage=0)
    soft = fit_to_probabilities(points, np.eye(4, dtype=np.float32)[codes], prior_exponent=1, shrinkage=0)
    for discriminant in hard, soft:
        np.testing.assert_allclose(discriminant.predict_probabilities(points), expected, atol=0.06)


@pytest.mark.parametrize("seed", range(3))
def test_probabilities_are_calibrated_with_four_cells_per_type(seed):
    rng = np.random.default_rng(seed)
    means = rng.normal(0, 0.5, (100, 30))
    discriminant = fit_to_labels(*sample_gaussians(means, 400, rng), np.arange(100), np.ones(100), shrinkage=0.4)
    points, codes = sample_gaussians(means, 3000, rng)
    probabilities = discriminant.predict_probabilities(points)
    assert probabilities.max(axis=1).mean() == pytest.approx((probabilities.argmax(axis=1) == codes).mean(), abs=0.1)


def test_components_separate_a_type_that_lies_on_both_sides_of_another():
    rng = np.random.default_rng(0)
    points, component_codes = sample_gaussians(np.array([[-8.0, 0], [8, 0], [0, 0]]), 600, rng)
    component_types = np.array([0, 0, 1])
    discriminant = fit_to_labels(points, component_codes, component_types, np.ones(2), shrinkage=0.5)
    assert (discriminant.predict_probabilities(points).argmax(axis=1) == component_types[component_codes]).all()


@pytest.mark.parametrize("seed", range(20))
def test_sample_has_the_largest_common_cap_that_fits(seed):
    rng = np.random.default_rng(seed)
    labels = build_groups_from_codes(rng.geometric(0.3, 500) - 2)
    max_cells = int(rng.integers(len(labels), 500))
    cap = max(cap for cap in range(501) if np.minimum(labels.sizes, cap).sum() <= max_cells)
    indices = sample_by_type(labels, max_cells, rng)
    assert (np.diff(indices) > 0).all()
    assert list(np.bincount(labels.codes[indices], minlength=len(labels))) == list(np.minimum(labels.sizes, cap))
