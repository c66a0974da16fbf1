"""The few computations that have one implementation for the CPU and another for GPUs agree."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from nichelens.models.nn.device import CPU, fixed_seed, to_device, use_device
from nichelens.models.nn.graphs import GraphedFunction
from nichelens.models.nn.optimizers import _compute_inverse_square_root
from nichelens.models.remap.inputs.covariance import average_over_neighbours
from nichelens.models.remap.model.training_data import TrainingData
from nichelens.models.resolvi import admixture_kernels, attribution_kernel, vectorized_kernels
from tests.devices.conftest import requires_cuda

N_CELLS, N_GENES, N_TYPES = 60, 25, 10


def sample_profiles(rng, *shape):
    return rng.dirichlet(np.full(N_GENES, 0.3), shape).astype(np.float32) + np.float32(1e-6)


def sample_entries(rng):
    """Return the CSR arrays of cells with one to several hundred counts."""
    counts = rng.poisson(rng.choice([0, 0.5, 15], (N_CELLS, 1)), (N_CELLS, N_GENES))
    counts[np.arange(N_CELLS), rng.integers(N_GENES, size=N_CELLS)] += 1
    indptr, is_entry = np.append(0, np.count_nonzero(counts, axis=1).cumsum()), counts > 0
    return indptr, is_entry.nonzero()[1].astype(np.int32), counts[is_entry].astype(np.float32)


def assert_kernels_agree(accelerator, name, compiled_module, arrays, *options):
    with use_device(accelerator):
        outputs = getattr(vectorized_kernels, name)(*map(to_device, arrays), *options)
    for actual, expected in zip(outputs, getattr(compiled_module, name)(*arrays, *options), strict=True):
        assert actual.dtype == expected.dtype
        np.testing.assert_allclose(np.asarray(actual), expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("n_iterations", [0, 2, 5])
def test_mixture_kernels_agree(accelerator, n_iterations):
    rng = np.random.default_rng(n_iterations)
    indptr, genes, counts = sample_entries(rng)
    prior_weights = (rng.dirichlet(np.ones(15), N_CELLS) * (rng.random((N_CELLS, 15)) > 0.2)).astype(np.float32)
    arrays = (
        *(indptr, genes, counts, rng.uniform(0, 0.1, len(counts)).astype(np.float32)),
        *(rng.integers(90, size=(N_CELLS, 12), dtype=np.int32), sample_profiles(rng, 90)),
        *(rng.integers(3, size=N_CELLS, dtype=np.int32), sample_profiles(rng, 3, 2), prior_weights),
    )
    assert_kernels_agree(accelerator, "fit_mixtures", attribution_kernel, arrays, n_iterations)


@pytest.mark.parametrize("n_candidates", [1, 2, 4])
def test_admixture_kernels_agree(accelerator, n_candidates):
    rng, n_slots = np.random.default_rng(n_candidates), admixture_kernels.N_SOURCE_SLOTS

    def sample_padded(width, min_length):
        is_used = np.arange(width) < rng.integers(min_length, width + 1, (N_CELLS, 1))
        return (rng.exponential(1, (N_CELLS, width)) * is_used).astype(np.float32)

    slopes = (rng.exponential(3, (N_TYPES, N_TYPES)) * (1 - np.eye(N_TYPES))).astype(np.float32)
    arrays = (
        *sample_entries(rng),
        *(rng.integers(N_TYPES, size=(N_CELLS, n_slots), dtype=np.int32), sample_padded(n_slots, 0)),
        *(rng.integers(N_TYPES, size=(N_CELLS, n_candidates)), sample_padded(n_candidates, 1)),
        *(slopes, sample_profiles(rng, N_TYPES), sample_profiles(rng, N_TYPES)),
    )
    assert_kernels_agree(accelerator, "attribute_cells", admixture_kernels, arrays)


@pytest.mark.parametrize("rank", [1, 20, 300])
def test_inverse_square_roots_agree_up_to_a_factor(accelerator, rank):
    with fixed_seed(0):
        factor = torch.randn(256, rank)
    expected = _compute_inverse_square_root(factor @ factor.T)
    with use_device(accelerator):
        actual = _compute_inverse_square_root((factor @ factor.T).to(accelerator)).cpu()
    assert (actual / actual.norm() - expected / expected.norm()).norm() < 1e-3


def test_neighbour_averages_agree(accelerator):
    rng = np.random.default_rng(0)
    values, neighbours = sample_profiles(rng, N_CELLS), rng.integers(N_CELLS, size=(N_CELLS, 7), dtype=np.int32)
    with use_device(accelerator):
        actual = np.asarray(average_over_neighbours(to_device(values), neighbours, 2.0))
    np.testing.assert_allclose(actual, average_over_neighbours(values, neighbours, 2.0), rtol=1e-5)


def test_thinning_is_binomial_on_both_devices(accelerator):
    counts, rates = np.tile(np.float32([0, 1, 5, 200]), (20_000, 1)), np.float32([0.5, 0.1, 0.7, 0.3])
    data = TrainingData(SimpleNamespace(scale="counts"), None, None, None, SimpleNamespace(thinning_rates=rates))
    for device in CPU, accelerator:
        with use_device(device), fixed_seed(0):
            thinned_counts = np.asarray(data._thin_counts(to_device(counts), np.random.default_rng(0)), float)
        np.testing.assert_allclose(thinned_counts.mean(axis=0), counts[0] * rates, rtol=0.01, atol=0.01)
        np.testing.assert_allclose(thinned_counts.var(axis=0), counts[0] * rates * (1 - rates), rtol=0.08)


def test_fixed_seed_repeats_and_restores_the_random_numbers_of_a_device(accelerator):
    def sample_values(seed):
        with use_device(accelerator), fixed_seed(seed):
            return torch.rand(3, device=accelerator).tolist()

    with use_device(accelerator), fixed_seed(0):
        assert sample_values(1) == sample_values(1) != sample_values(2)
        assert torch.rand(3, device=accelerator).tolist() == sample_values(0)


@requires_cuda
def test_graph_replays_with_new_arguments_and_random_numbers():
    total, n_calls = torch.zeros((), device="cuda"), 0

    def add_values(factor, is_negated, values):
        nonlocal n_calls
        n_calls += 1
        total.add_((-factor if is_negated else factor) * values.sum())
        return torch.rand_like(total)

    with use_device(torch.device("cuda")):
        graphed_function = GraphedFunction(add_values)
    random_numbers = {
        graphed_function(float(step), step % 2 == 1, torch.full((3,), step, device="cuda")).item() for step in range(20)
    }
    assert total.item() == sum(3 * step * step * (-1) ** step for step in range(20))
    assert (len(random_numbers), n_calls) == (20, 6)
