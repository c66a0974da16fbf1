"""The numerical methods of the models, against NumPy's linear algebra and a direct search of the likelihood."""

import numpy as np
import pytest
from scipy import stats

from nichelens.models.stats import matrix_stacks
from nichelens.models.stats.count_model import fit_count_model
from nichelens.models.stats.dispersions import compute_dispersion_grid
from nichelens.models.stats.negative_binomial import compute_pseudocounts, fit_regression
from tests.compare.studies import make_design


@pytest.mark.parametrize("size", [1, 2, 5, matrix_stacks.MAX_ELIMINATION_SIZE + 1])
def test_matrix_stacks_match_numpy(size):
    rng = np.random.default_rng(0)
    predictors, weights = rng.normal(size=(20, size)), rng.lognormal(0, 2, (20, 7))
    expected = np.array([predictors.T @ np.diag(column) @ predictors + 0.5 * np.eye(size) for column in weights.T])
    matrices, right_sides = matrix_stacks.compute_gram_matrices(predictors, weights, 0.5), rng.normal(size=(7, size, 3))
    assert matrix_stacks.solve_systems(matrices, right_sides) == pytest.approx(np.linalg.solve(expected, right_sides))
    assert matrix_stacks.invert_matrices(matrices) == pytest.approx(np.linalg.inv(expected))
    assert matrix_stacks.compute_log_determinants(matrices) == pytest.approx(np.linalg.slogdet(expected).logabsdet)
    expected_forms = np.einsum("ui,fij,uj->uf", predictors, expected, predictors)
    assert matrix_stacks.compute_quadratic_forms(predictors, matrices) == pytest.approx(expected_forms)
    assert matrices == pytest.approx(expected)


@pytest.mark.parametrize("mean", [2, 50, 100_000])
def test_interpolated_dispersions_maximize_the_likelihood(mean):
    rng = np.random.default_rng(1)
    true_dispersions = np.geomspace(1e-4, 30, 30)
    counts = rng.poisson(mean * rng.gamma(1 / true_dispersions, true_dispersions, (8, 30))).astype(float)
    means = np.broadcast_to(np.maximum(counts.mean(axis=0), 0.5), counts.shape)

    def compute_likelihood(dispersions):
        log_densities = stats.nbinom.logpmf(counts, 1 / dispersions, 1 / (1 + dispersions * means))
        return log_densities.sum(axis=-2) - np.log((means / (1 + dispersions * means)).sum(axis=-2)) / 2

    dispersions = compute_dispersion_grid(counts, means, np.ones((8, 1))).find_optima()
    maxima = compute_likelihood(np.geomspace(1e-6, 10, 1000)[:, None, None]).max(axis=0)
    assert (compute_likelihood(dispersions) > maxima - 1e-4).all()
    assert dispersions.max() <= 10 + 1e-9


@pytest.mark.parametrize("dispersion", [1e-8, 0.1, 10])
def test_regression_converges_on_zeros_and_extreme_counts(dispersion):
    rng = np.random.default_rng(4)
    predictors, size_factors = (
        np.column_stack([np.ones(8), np.arange(8) // 4, rng.normal(size=8)]),
        rng.lognormal(0, 1, 8),
    )
    counts = np.rint(rng.lognormal(0, 4, (8, 500)) * (rng.random((8, 500)) < 0.5))
    counts += compute_pseudocounts(size_factors, predictors)[:, None]
    _, means = fit_regression(counts, size_factors, predictors, np.full(500, dispersion))
    scores = predictors.T @ ((counts - means) / (1 + dispersion * means))
    assert np.abs(scores / (counts / (1 + dispersion * means)).sum(axis=0)).max() < 1e-8


def test_count_model_does_not_depend_on_the_block_size(monkeypatch):
    counts, design = (
        np.random.default_rng(2).negative_binomial(5, 0.1, (130, 8)).astype(float),
        make_design((4, 4), paired=True),
    )
    counts[::3, 0] = np.nan
    expected, _ = fit_count_model(counts, np.ones(8), design)
    monkeypatch.setattr(matrix_stacks, "MAX_BLOCK_ENTRIES", 1)
    estimates, _ = fit_count_model(counts, np.ones(8), design)
    assert estimates.compute_p_values() == pytest.approx(expected.compute_p_values())


def test_features_are_grouped_by_their_observed_units():
    is_observed = np.random.default_rng(3).random((300, 20)) > 0.03
    groups = list(make_design((10, 10)).iter_matrices(is_observed))
    assert len(groups) == len(np.unique(is_observed, axis=0))
    assert sorted(np.concatenate([rows for rows, _, _ in groups])) == list(range(300))
    assert all((is_observed[rows] == unit_mask).all() for rows, unit_mask, _ in groups)
