"""The compiled kernels of REMAP agree with their forms for GPUs."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

from nichelens.models.nn.device import CPU, to_device, use_device
from nichelens.models.remap.model import tile_probabilities
from nichelens.models.remap.model.layout_assignment import SiteAssignment
from nichelens.models.remap.model.mds import take_smacof_steps
from nichelens.models.remap.model.network import SoftCrossEntropy
from nichelens.models.remap.model.posterior import Posterior, Sites

N_CELLS, N_TILES = 23, 77


def sample_probabilities(rng, n_columns=N_TILES):
    return tile_probabilities.compute_tile_probabilities(rng.normal(0, 15, (N_CELLS, n_columns)).astype(np.float32))


def call_on_device(accelerator, function, *arrays):
    with use_device(accelerator):
        return np.asarray(function(*map(to_device, arrays)))


def test_softmaxes_agree(accelerator):
    rng = np.random.default_rng(0)
    logits = rng.normal(rng.choice([-300, 0, 300], (N_CELLS, 1)), 20, (N_CELLS, N_TILES)).astype(np.float32)

    def compute_probabilities(logits):
        return tile_probabilities.compute_tile_probabilities(logits, 0.5)

    expected = call_on_device(accelerator, compute_probabilities, logits)
    np.testing.assert_allclose(compute_probabilities(logits), expected, rtol=1e-4)


def test_quantiles_agree(accelerator):
    rng = np.random.default_rng(0)
    weights = rng.integers(3, size=(N_CELLS, N_TILES)).astype(np.float32)
    columns, thresholds = rng.permutation(N_TILES)[:50], rng.integers(70, size=(N_CELLS, 9)).astype(np.float32)

    def find_columns(weights):
        return tile_probabilities.find_quantiles(tile_probabilities.accumulate_weights(weights, columns), thresholds)

    np.testing.assert_array_equal(find_columns(weights), call_on_device(accelerator, find_columns, weights))


def test_site_scores_agree(accelerator):
    rng = np.random.default_rng(0)
    positions, means = rng.normal(1e6, 10, (2, N_CELLS, 3))
    sites = Sites(positions, rng.integers(N_TILES, size=N_CELLS), rng.integers(5, size=N_CELLS))
    arrays = sample_probabilities(rng), sample_probabilities(rng, 5)
    assignment = SiteAssignment(sites, Posterior(*arrays), means, rng.uniform(50, 500, N_CELLS).astype(np.float32))
    rows = rng.permutation(N_CELLS)[:20]

    def score_groups(*arrays):
        return replace(assignment, posterior=Posterior(*arrays)).score_groups(rows[None])[0]

    expected = call_on_device(accelerator, score_groups, *arrays)
    np.testing.assert_allclose(assignment.score_group(rows), expected, atol=1e-3)


@pytest.mark.parametrize("n_axes", [2, 3])
def test_smacof_steps_agree(accelerator, n_axes):
    rng = np.random.default_rng(0)
    points, landmarks = rng.normal(size=(N_CELLS, n_axes)), rng.normal(size=(40, n_axes))
    distances = rng.uniform(1, 2, (N_CELLS, 40)).astype(np.float32)

    def move_points(points, distances):
        return take_smacof_steps(points, landmarks, distances, 4)

    expected = call_on_device(accelerator, move_points, points, distances)
    np.testing.assert_allclose(move_points(points, distances), expected, atol=1e-3)


def test_cross_entropy_and_its_gradient_equal_those_of_torch(accelerator):
    rng = np.random.default_rng(0)
    arrays = (
        rng.normal(0, 3, (N_CELLS, 6)).astype("f4"),
        rng.integers(6, size=(N_CELLS, 4)),
        sample_probabilities(rng, 4),
    )
    for device in CPU, accelerator:
        logits, classes, weights = (torch.tensor(array, device=device) for array in arrays)
        labels = torch.zeros_like(logits).scatter_add_(1, classes, weights)
        with use_device(device):
            actual = 2 * SoftCrossEntropy.apply(logits.requires_grad_(), classes, weights)
        expected = 2 * functional.cross_entropy(logits, labels)
        torch.testing.assert_close(*([loss, *torch.autograd.grad(loss, logits)] for loss in (actual, expected)))
