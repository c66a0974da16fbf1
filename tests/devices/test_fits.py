"""Whole fits on a device: their accuracy, their provenance, and the fall-back to the CPU."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.progress import RESUMING_MESSAGE, Progress
from nichelens.models.nn.device import CPU, get_device
from nichelens.models.remap.model import training_data
from nichelens.models.remap.output import LocateOutput
from nichelens.models.resolvi import admixture_kernels, attribution_kernel, gene_pooling, training
from nichelens.models.running import is_up_to_date, run
from nichelens.models.tasks.denoise import Denoise
from nichelens.models.tasks.locate import Locate
from tests.builders import reorder_by_gene, simulate_striped_tissue
from tests.devices.conftest import EMULATED_GPU, requires_cuda, select_accelerator
from tests.devices.simulated_gpu import DEVICE, SimulatedGraph, simulate_gpu
from tests.resolvi.simulation import assert_ground_truth_recovered, simulate_tissue

OUT_OF_MEMORY_NOTE = "The GPU ran out of memory, so the CPU was used instead."


@pytest.fixture
def query(library):
    library.add_dataset(simulate_striped_tissue(400), "Tissue")
    return library.add_dataset(simulate_striped_tissue(200, seed=1, spatial=False), "Cells")


def build_locate(**options):
    return Locate(**{"reference": ("Tissue",), "section": ("s0",), "effort": 0.02} | options)


def run_failing_once(task, dataset, error, n_losses):
    """Run `task`, and raise `error` on the device after `n_losses` losses. Return the result and the logged notes."""
    updates = []

    def record_update(update):
        updates.append(update)
        if get_device() != CPU and sum(update.loss is not None for update in updates) >= n_losses:
            raise error

    return run(task, dataset, Progress(record_update)), [update.note for update in updates if update.note]


@pytest.fixture
def short_training(monkeypatch):
    monkeypatch.setattr(training, "BASE_STEPS_PER_ROUND", 25)
    monkeypatch.setattr(training, "MAX_CONSTANT_LR_ROUNDS", 0)


@requires_cuda
def test_resolvi_recovers_the_ground_truth_on_cuda(library):
    tissue = simulate_tissue()
    result = run(Denoise(use_labels=True), library.add_dataset(tissue.to_imported_dataset(), "tissue"))
    assert result.metadata.device.startswith("cuda (")
    assert_ground_truth_recovered(library.dataset("tissue"), tissue)


@pytest.mark.parametrize("sections", [("s0",), ()], ids=["one section", "all sections"])
def test_remap_model_predicts_the_same_on_both_devices(library, query, accelerator, sections):
    result = run(build_locate(section=sections, effort=0.03, stitch=False), query)
    copy = library.add_dataset(simulate_striped_tissue(200, seed=1, spatial=False), "Copy")
    cpu_result = run(Locate(model_of="Cells", device="cpu"), copy)
    assert result.metadata.device.startswith(str(accelerator))
    assert cpu_result.metadata.device == "cpu"
    actual, expected = (LocateOutput.from_result(fit).mean_positions for fit in (result, cpu_result))
    assert np.median(np.abs(actual - expected)) < 0.01 * expected.std()


def run_on_cpu_and_simulated_gpu(task, dataset, monkeypatch):
    """The simulation fails on a tensor on the wrong device, and replays the training steps as graphs."""
    expected = replace(task, device="cpu").run(dataset, Progress())
    monkeypatch.setattr(SimulatedGraph, "n_replays", 0)
    monkeypatch.delattr(attribution_kernel, "fit_mixtures")
    monkeypatch.delattr(admixture_kernels, "attribute_cells")
    select_accelerator(monkeypatch, DEVICE)
    with simulate_gpu(monkeypatch):
        actual = task.run(dataset, Progress())
    assert actual.computed_on == "meta", actual.notes
    assert SimulatedGraph.n_replays > 10
    return expected, actual


def assert_close(actual, expected):
    assert np.abs(actual - expected).mean() < 0.01 * expected.std()


@pytest.mark.usefixtures("short_training")
def test_resolvi_on_a_simulated_gpu_equals_the_cpu(library, monkeypatch):
    monkeypatch.setattr(gene_pooling, "MAX_UNPOOLED_GENES", 40)
    monkeypatch.setattr(gene_pooling, "N_POOLS", 35)
    monkeypatch.setattr("nichelens.models.resolvi.training_data.MAX_SUBGRAPH_ENTRIES", 1)  # as for a large dataset
    dataset = library.add_dataset(simulate_tissue(300).to_imported_dataset(), "tissue")
    expected, actual = run_on_cpu_and_simulated_gpu(Denoise(use_labels=True), dataset, monkeypatch)
    for name in "latent_mean", "corrected_values", "label_probabilities":
        assert_close(getattr(actual, name), getattr(expected, name))
    np.testing.assert_array_equal(actual.corrected_values_by_gene, reorder_by_gene(dataset, actual.corrected_values))


@pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")
def test_remap_on_a_simulated_gpu_equals_the_cpu(query, monkeypatch):
    # These would differ between the devices: the precision, and the generator that thins counts.
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    monkeypatch.setattr(training_data, "MAX_THINNING_RATE", 0)
    expected, actual = run_on_cpu_and_simulated_gpu(build_locate(effort=0.06), query, monkeypatch)
    assert_close(actual.mean_positions, expected.mean_positions)


@pytest.mark.usefixtures("short_training")
def test_full_device_falls_back_and_resumes_its_checkpoint(library, query, accelerator, monkeypatch):
    monkeypatch.setenv("NICHELENS_CHECKPOINT_SECONDS", "0")
    tissue = library.add_dataset(simulate_tissue(250).to_imported_dataset(), "Small")
    for task, dataset, n_losses in (build_locate(), query, 2), (Denoise(), tissue, 3):
        result, logged_notes = run_failing_once(task, dataset, torch.OutOfMemoryError("CUDA out of memory"), n_losses)
        assert logged_notes == [OUT_OF_MEMORY_NOTE, RESUMING_MESSAGE]
        assert (result.metadata.device, result.notes[-1]) == ("cpu", OUT_OF_MEMORY_NOTE)


def test_failed_device_is_named_in_the_note_but_a_user_error_is_raised(query, monkeypatch):
    select_accelerator(monkeypatch, EMULATED_GPU)
    with pytest.raises(NichelensError, match="bad input"):
        run_failing_once(build_locate(), query, NichelensError("bad input"), 0)
    result, _ = run_failing_once(build_locate(), query, RuntimeError("CUDA error: no kernel image.\nDetails"), 0)
    assert result.notes[-1] == "The GPU failed (CUDA error: no kernel image), so the CPU was used instead."
    assert get_device() == CPU


def test_missing_device_gives_a_note_and_is_no_part_of_the_key(library, query, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = run(build_locate(device="cuda"), query)
    assert result.notes[-1] == "PyTorch found no CUDA device, so the CPU was used instead."
    assert (result.metadata.device, "device" in result.parameters) == ("cpu", False)
    assert {build_locate(device=name).compute_key(query) for name in ("auto", "cpu", "mps")} == {result.key}
    assert is_up_to_date(result, library.dataset("Cells"))
