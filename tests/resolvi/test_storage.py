"""The stored keys of resolVI fits, MLP weights and checkpoints, which existing libraries depend on."""

import json

import numpy as np
import pytest
import torch

from nichelens.data.runtime.progress import RESUMING_MESSAGE, Progress
from nichelens.models.nn import checkpoints
from nichelens.models.nn.minibatches import MinibatchSampler
from nichelens.models.nn.mlp import build_mlp, get_weights
from nichelens.models.nn.training import train_adamw
from nichelens.models.resolvi.mixing_prior import DEFAULT_COEFFICIENTS
from nichelens.models.resolvi.model import load_vae
from nichelens.models.resolvi.output import read_fit, require_fit
from nichelens.models.stats.arrays import build_one_hot


def test_fit_has_the_stored_keys_of_release_0_2(denoised_dataset, release_library):
    fit, release_fit = require_fit(denoised_dataset), require_fit(release_library.dataset("Tissue"))
    assert fit.record["tables"] == release_fit.record["tables"]
    for record_key in "arrays", "cell_columns", "info":
        assert set(fit.record[record_key]) == set(release_fit.record[record_key])


@pytest.mark.parametrize("dataset_name", ["Tissue", "Labelled", "Query", "Wide panel"])
def test_release_0_2_weights_reproduce_the_stored_latent_means(release_library, dataset_name):
    dataset = release_library.dataset(dataset_name)
    fit, raw_layer = read_fit(dataset), dataset.sparse_layer()
    vae = load_vae(fit)
    pooled_counts = raw_layer.by_cell @ build_one_hot(fit.gene_pools, fit.gene_pools.max() + 1)
    with torch.no_grad():
        latent_mean, _ = vae.encode(*vae.preprocess_counts(pooled_counts, np.array(fit.batch_codes)))
    has_counts = raw_layer.cell_totals > 0
    np.testing.assert_allclose(latent_mean[has_counts], fit.latent_mean[has_counts], atol=1e-3)
    np.testing.assert_equal(vae.to_stored_weights(), fit.vae_weights)


def test_mixing_prior_coefficients_keep_their_stored_order():
    assert DEFAULT_COEFFICIENTS.tolist() == [-1.7, -3, 0, 0.5, 0, 0, -0.5, -4, -4, -0.7, 0, 1]


def test_mlp_weight_keys_are_layer_indices():
    assert list(get_weights(build_mlp([3, 4, 2]))) == ["1.weight", "1.bias", "4.weight", "4.bias"]


def train_with_checkpoint(directory):
    """Minimize a quadratic for three steps, and return whether a checkpoint was resumed."""
    weights, updates = torch.nn.Parameter(torch.ones(2)), []
    sampler = MinibatchSampler(4, 2, np.random.default_rng(0))
    progress = Progress(updates.append, checkpoint=directory / "task")
    train_adamw(
        [weights], lambda _: weights @ weights, n_steps=3, learning_rate=0.1, random_state=sampler, progress=progress
    )
    return RESUMING_MESSAGE in [update.note for update in updates]


def test_checkpoint_has_explicit_keys(tmp_path):
    train_with_checkpoint(tmp_path)
    (path,) = tmp_path.glob("*.npz")
    with np.load(path) as archive:
        checkpoint = dict(json.loads(archive["tree"].tobytes())["dict"])
    state = dict(checkpoint["state"]["dict"])
    assert list(checkpoint) == ["step_values", "state"]
    assert list(state) == ["trainer", "cpu_rng", "cuda_rngs"]
    assert list(dict(state["trainer"]["dict"])) == ["parameters", "optimizer", "rngs", "samplers"]


def test_checkpoint_of_another_format_version_is_ignored(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "FORMAT_VERSION", 1)
        train_with_checkpoint(tmp_path)
    assert not train_with_checkpoint(tmp_path)
    assert train_with_checkpoint(tmp_path)
