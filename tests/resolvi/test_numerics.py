"""The optimized numerical routines of resolVI, compared with straightforward reference computations."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse, stats

from nichelens.models.metrics.marker_specificity import call_positive_cells, compute_double_positive_rates
from nichelens.models.nn.device import fixed_seed
from nichelens.models.nn.soap import Soap
from nichelens.models.resolvi import randomized_svd
from nichelens.models.resolvi.attribution import BACKGROUND_DISCOUNT, SourceProfiles
from nichelens.models.resolvi.attribution_kernel import DIRICHLET_CONCENTRATION, MIN_SOURCE_RATIO
from nichelens.models.resolvi.mixing_prior import MixingPrior
from nichelens.models.resolvi.objective import compute_logit_gradient
from nichelens.models.resolvi.subgraph import CellSubgraph
from nichelens.models.resolvi.vae import N_LATENT, GaussianMixturePrior, compute_sigma_points
from tests.resolvi.simulation import build_training_data

HYPOTHESIS_SETTINGS = settings(max_examples=25, deadline=None, derandomize=True)


def run_reference_em(counts, probabilities, prior_weights, n_iterations):
    """Estimate one cell's mixture weights from its non-zero counts and their (n_entries, n_sources) probabilities."""
    weights = prior_weights
    for _ in range(n_iterations):
        source_counts = counts @ (probabilities * weights / (probabilities @ weights)[:, None])
        weights = (source_counts + DIRICHLET_CONCENTRATION * prior_weights) / (counts.sum() + DIRICHLET_CONCENTRATION)
    return weights


@HYPOTHESIS_SETTINGS
@given(st.integers(0, 1000), st.integers(1, 40), st.sampled_from([2, 3]), st.booleans())
def test_vectorized_em_matches_per_cell_em(seed, n_cells, n_dimensions, is_overdispersed):
    rng = np.random.default_rng(seed)
    counts = rng.poisson(rng.choice([0, 0.3, 5], (n_cells, 1)), (n_cells, 8))
    counts[0, 0] += 1
    training_data = build_training_data(
        counts, rng.integers(0, 6, (n_cells, n_dimensions)).astype(float)
    )  # with duplicates
    subgraph = CellSubgraph(training_data, training_data.nonempty_cells[::2])
    sources = SourceProfiles(subgraph)
    expression = rng.dirichlet(np.ones(8), len(subgraph.node_cells)).astype(np.float32)
    sources.set_expression([expression])
    prior_weights = MixingPrior.from_coefficients(1).predict_weights(sources.features)
    fit, background = sources.fit_mixtures(prior_weights, 3), BACKGROUND_DISCOUNT * training_data.background_profiles[0]
    for row, cell_index in enumerate(subgraph.target_cells):
        profiles = np.vstack([expression[row], sources.node_expression[subgraph.neighbour_nodes[row]], background])
        probabilities, is_entry = profiles.T[counts[cell_index] > 0], subgraph.entry_rows == row
        expected = run_reference_em(counts[cell_index][counts[cell_index] > 0], probabilities, prior_weights[row], 3)
        np.testing.assert_allclose(fit.weights[row], expected, atol=1e-5)
        np.testing.assert_allclose(fit.total_rates[is_entry], probabilities @ expected, atol=1e-5)
        distinct_probabilities = probabilities * (probabilities > MIN_SOURCE_RATIO * probabilities[:, :1])
        distinct_rates = fit.distinct_diffusion_rates + fit.distinct_background_rates
        np.testing.assert_allclose(distinct_rates[is_entry], distinct_probabilities @ expected, atol=1e-5)
    decomposition = sources.decompose_counts(prior_weights, 0.8, is_overdispersed=is_overdispersed)
    np.testing.assert_array_equal(training_data.counts.data[subgraph.entry_data_indices], subgraph.entry_counts)
    assert (np.minimum(decomposition.true_counts, decomposition.background_counts) >= 0).all()
    assert (decomposition.true_counts + decomposition.background_counts <= subgraph.entry_counts + 1e-4).all()


def test_expression_in_blocks_equals_the_dense_posterior():
    rng = np.random.default_rng(0)
    counts = rng.poisson(1, (40, 8))
    data = build_training_data(counts, rng.random((40, 2)))
    sources = SourceProfiles(subgraph := CellSubgraph(data, data.nonempty_cells[::3]))
    expression, node_counts = rng.dirichlet(np.ones(8), len(subgraph.node_cells)), counts[subgraph.node_cells]
    sources.set_expression(np.split(expression.astype(np.float32), [1, 9, 20]))
    true_counts = node_counts * 0.75 * expression / (0.75 * expression + 0.25 * data.background_profiles[0, 0])
    expected = expression * (3 + true_counts) / (3 + expression * true_counts.sum(axis=1, keepdims=True))
    np.testing.assert_allclose(sources.node_expression, expected / expected.sum(axis=1, keepdims=True), rtol=1e-4)
    np.testing.assert_allclose(sources.true_probabilities, expression[node_counts > 0][: subgraph.n_entries], rtol=1e-5)


@pytest.mark.parametrize("shape", [(300, 80), (6, 80), (300, 6)])
def test_randomized_svd_matches_the_exact_one(shape, monkeypatch):
    monkeypatch.setattr(randomized_svd, "BLOCK_ENTRIES", 500)
    rng = np.random.default_rng(0)
    matrix = rng.poisson(rng.gamma(0.5, 2, (shape[0], 4)) @ rng.gamma(0.5, 2, (4, shape[1]))).astype(np.float32)
    _, expected_values, expected_vectors = np.linalg.svd(matrix)
    values, vectors = randomized_svd.compute_randomized_svd(sparse.csr_array(matrix), 4, seed=0)
    np.testing.assert_allclose(values, expected_values[:4], rtol=1e-3)
    np.testing.assert_allclose(np.abs(expected_vectors[:4] @ vectors), np.eye(4), atol=1e-2)


def test_occluded_neighbour_has_negative_exposure():
    geometry = build_training_data(np.ones((4, 2)), np.array([[0.0, 0], [1, 0], [2.1, 0], [0, 2.2]])).geometry
    assert list(geometry.neighbour_indices[0, :4]) == [1, 2, 3, -1]
    assert list(np.sign(geometry.exposure[0, :3])) == [1, -1, 1]


@pytest.mark.parametrize("dispersion", [0.0, 0.3])
def test_logit_gradient_matches_autograd(dispersion):
    with fixed_seed(0):
        logits, counts = torch.randn(6, 9, requires_grad=True), torch.poisson(torch.full((6, 9), 3.0))
    means = logits.softmax(1) * counts.sum(1, keepdim=True)
    distribution = torch.distributions.Poisson(means)
    if dispersion:
        distribution = torch.distributions.NegativeBinomial(1 / dispersion, logits=(means * dispersion).log())
    (expected,) = torch.autograd.grad(distribution.log_prob(counts).sum(), logits)
    actual = compute_logit_gradient(counts.clone(), logits.detach().softmax(1), torch.tensor(dispersion))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_prior_log_density_matches_a_scipy_gaussian_mixture():
    with fixed_seed(0):
        prior, z = GaussianMixturePrior(0).requires_grad_(False), torch.randn(7, N_LATENT)
        prior.log_stds.normal_(0, 0.3)
        prior.logits.normal_()
    component_densities = stats.norm(prior.means, prior.log_stds.exp()).pdf(z[:, None]).prod(axis=2)
    expected = np.log(component_densities @ prior.logits.softmax(0).numpy()) + N_LATENT / 2 * np.log(2 * np.pi)
    np.testing.assert_allclose(prior.compute_log_density(z), expected, atol=1e-3)


def test_sigma_points_have_the_posterior_mean_and_variance():
    qz_mean, qz_log_std = torch.arange(N_LATENT)[None].float(), torch.linspace(-1, 1, N_LATENT)[None]
    points = torch.cat(compute_sigma_points(qz_mean, qz_log_std))
    torch.testing.assert_close(points.mean(0), qz_mean[0])
    torch.testing.assert_close(points.std(0, correction=0), qz_log_std.exp()[0])


def test_soap_converges_faster_than_adam_on_an_ill_conditioned_regression():
    def compute_final_loss(precondition):
        with fixed_seed(0):
            x = torch.randn(500, 20) * torch.logspace(0, -1.5, 20) @ torch.linalg.qr(torch.randn(20, 20))[0]
            y, weights = x @ torch.randn(20, 5), torch.zeros(20, 5, requires_grad=True)
        optimizer = Soap([weights], [1.0], [weights] if precondition else [])
        for step in range(1000):
            batch_slice = slice(step % 50, None, 50)
            loss = (x[batch_slice] @ weights - y[batch_slice]).square().mean()
            optimizer.step(torch.autograd.grad(loss, weights), 0.02 * (1 - step / 1000))
        return (x @ weights - y).square().mean().item()

    assert compute_final_loss(precondition=True) < compute_final_loss(precondition=False) / 2


def test_positive_calls_recover_the_components_of_a_poisson_mixture():
    rng = np.random.default_rng(0)
    is_in_high_component = rng.random((4000, 3)) < [0.3, 0.05, 0]
    is_positive = call_positive_cells(rng.poisson(np.where(is_in_high_component, 12, [0.5, 0.5, 0])).astype(np.float32))
    assert (is_positive == is_in_high_component).mean() > 0.995
    expected = is_positive[:, :2].all(axis=1).sum() / is_positive[:, :2].any(axis=1).sum()
    assert compute_double_positive_rates(is_positive)[0, 1] == pytest.approx(expected)
