"""Fits whose large arrays are on disk, and the sums by gene pool that are written into such arrays."""

import errno
import shutil
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.progress import Progress
from nichelens.data.store import scratch_arrays
from nichelens.models.resolvi import gene_pooling, training
from nichelens.models.resolvi.training_data import AdmixtureEstimates
from nichelens.models.tasks.denoise import Denoise
from tests.resolvi.simulation import build_training_data, simulate_tissue


@pytest.fixture
def small_memory_limit(monkeypatch):
    monkeypatch.setattr(scratch_arrays, "MAX_IN_MEMORY_BYTES", 1000)


@pytest.mark.usefixtures("small_memory_limit")
def test_large_array_is_not_allocated(tmp_path):
    tracemalloc.start()
    array = scratch_arrays.allocate_array((1000, 1000), np.float32, tmp_path)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    array[-1] = 2
    assert peak_bytes < array.nbytes / 10
    assert array.sum() == 2000


def test_array_larger_than_the_free_disk_space_is_refused(tmp_path):
    with pytest.raises(NichelensError, match="The disk is full") as error:
        scratch_arrays.allocate_array((2 * shutil.disk_usage(tmp_path).total,), np.int8, tmp_path)
    assert error.value.__cause__.errno == errno.ENOSPC


def test_pool_sums_equal_the_dense_product(monkeypatch):
    monkeypatch.setattr(gene_pooling, "CHUNK_SIZE", 7)
    rng = np.random.default_rng(0)
    counts, gene_pools = rng.poisson(0.1, (50, 30)), rng.permutation(30) % 8
    data = build_training_data(counts, rng.random((50, 2)))
    cleaned_values = data.counts.data * rng.uniform(1e-6, 1, data.counts.nnz).astype(np.float32)
    data = replace(data, admixture=AdmixtureEstimates(cleaned_values, cleaned_values, None, None, 0, 0))
    pooled_data, one_hot = gene_pooling.sum_gene_pools(data, gene_pools), np.eye(8)[gene_pools]
    np.testing.assert_array_equal(pooled_data.counts.toarray(), counts @ one_hot)
    np.testing.assert_allclose(pooled_data.cleaned_counts.toarray(), data.cleaned_counts @ one_hot, rtol=1e-6)


def test_fit_is_the_same_with_its_arrays_on_disk(library, monkeypatch, request):
    monkeypatch.setattr(training, "BASE_STEPS_PER_ROUND", 10)
    monkeypatch.setattr(training, "MAX_CONSTANT_LR_ROUNDS", 0)
    monkeypatch.setattr(gene_pooling, "MAX_UNPOOLED_GENES", 40)
    monkeypatch.setattr(gene_pooling, "N_POOLS", 35)
    dataset = library.add_dataset(simulate_tissue(300).to_imported_dataset(), "tissue")
    expected = Denoise(use_labels=True, device="cpu").run(dataset, Progress())
    request.getfixturevalue("small_memory_limit")
    actual = Denoise(use_labels=True, device="cpu").run(dataset, Progress())
    for name in "corrected_values", "decoder_hidden", "latent_mean", "label_probabilities":
        assert isinstance(getattr(actual, name).base, np.memmap)
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name))
