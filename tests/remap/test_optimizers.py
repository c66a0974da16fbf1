"""The optimizers and their training loop, compared with torch's AdamW and with direct computations."""

import numpy as np
import pytest
import torch
from scipy.linalg import fractional_matrix_power

from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.progress import RESUMING_MESSAGE, Progress
from nichelens.models.nn import optimizers
from nichelens.models.nn.device import fixed_seed
from nichelens.models.nn.mlp import build_mlp
from nichelens.models.nn.optimizers import AdamW, Shampoo
from nichelens.models.nn.training import minimize_loss


def test_adamw_matches_torch_for_non_contiguous_gradients():
    rng = np.random.default_rng(0)
    actual, expected = torch.ones(3, 5), torch.ones(3, 5)
    optimizer, torch_optimizer = AdamW([actual], 0.3), torch.optim.AdamW([expected], 0.1, weight_decay=0.3)
    for gradient in torch.from_numpy(rng.standard_normal((10, 5, 3), np.float32)):
        optimizer.step([gradient.T], 0.1)
        expected.grad = gradient.T
        torch_optimizer.step()
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("gradient_scale", [1e-6, 1, 1e6])
def test_shampoo_update_is_whitened_gradient_of_fixed_size(gradient_scale):
    gradient = np.random.default_rng(0).normal(size=(4, 9)) * [[1], [2], [5], [20]]
    matrix = torch.zeros(4, 9)
    optimizer = Shampoo([matrix])
    for _ in range(optimizers.COVARIANCE_UPDATE_INTERVAL):
        optimizer.step([torch.tensor(gradient_scale * gradient, dtype=torch.float32)], 1.0)
        update = -matrix.numpy().copy()
        matrix.zero_()
    covariance = gradient @ gradient.T
    damping = optimizers.DAMPING * np.trace(covariance) / 4 * np.eye(4)
    expected = fractional_matrix_power(covariance + damping, -0.5) @ gradient
    np.testing.assert_allclose(update, optimizers.UPDATE_RMS * expected / np.sqrt((expected**2).mean()), atol=1e-4)


def test_shampoo_only_decays_weights_if_gradient_is_zero():
    matrix = torch.ones(3, 2)
    optimizer = Shampoo([matrix], weight_decay=0.5)
    for _ in range(10):
        optimizer.step([torch.zeros(3, 2)], 0.2)
    torch.testing.assert_close(matrix, torch.full((3, 2), 0.9**10))


def train_small_network(progress, *, failing_step=None, loss_scale=1.0):
    """Fit a network with both optimizers for 40 steps, and return its parameters."""
    rng = np.random.default_rng(0)

    def compute_loss(step):
        if step == failing_step:
            raise KeyboardInterrupt
        inputs = torch.from_numpy(rng.standard_normal((8, 3), np.float32))
        return loss_scale * (network(inputs) - inputs).square().mean()

    with fixed_seed(0):
        network = build_mlp([3, 6, 3], dropout=0.1)
        matrix, *other_parameters = network.parameters()
        network_optimizers = [Shampoo([matrix]), AdamW(other_parameters)]
        minimize_loss(
            network_optimizers, compute_loss, n_steps=40, learning_rate=0.01, random_state=rng, progress=progress
        )
    return list(network.parameters())


def test_interrupted_training_resumes_with_identical_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("NICHELENS_CHECKPOINT_SECONDS", "0")
    updates = []
    with pytest.raises(KeyboardInterrupt):
        train_small_network(Progress(checkpoint=tmp_path / "task"), failing_step=22)
    resumed_parameters = train_small_network(Progress(updates.append, checkpoint=tmp_path / "task"))
    assert RESUMING_MESSAGE in [update.note for update in updates]
    torch.testing.assert_close(resumed_parameters, train_small_network(Progress()), rtol=0, atol=0)


def test_non_finite_loss_is_reported_as_divergence(monkeypatch):
    monkeypatch.setattr("nichelens.models.nn.training.MAX_LOSS_REPORTS", 1)
    with pytest.raises(NichelensError, match="Training diverged at step 40"):
        train_small_network(Progress(), loss_scale=np.nan)
