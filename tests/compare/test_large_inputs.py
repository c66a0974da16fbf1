"""Sums over many blocks of a matrix, their allocations, and what remains when cells are sampled."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from nichelens.data.core.groups import build_groups_from_codes
from nichelens.data.core.layers import GenePanels, SparseLayer
from nichelens.data.runtime import parallel
from nichelens.data.runtime.acting_user import ACTING_USER
from nichelens.data.runtime.progress import Progress
from nichelens.models.analysis.comparison.pseudobulk import compute_pseudobulk
from nichelens.models.analysis.expression import row_sums
from nichelens.models.analysis.expression.group_sums import compute_group_sums
from nichelens.models.analysis.expression.normalization import NormalizedLayer
from nichelens.models.analysis.spill_over import model
from nichelens.models.running import run
from nichelens.models.tasks import compare_abundance, compare_overview
from nichelens.models.tasks.differential import Markers
from tests.builders import build_imported_dataset
from tests.compare.studies import simulate_study

N_CELLS, N_GENES = 60_000, 200


@pytest.fixture(scope="module")
def counts():
    return np.random.default_rng(0).integers(1, 5, (N_CELLS, N_GENES), np.uint8)


@pytest.fixture(scope="module")
def matrix(counts):
    indices, indptr = np.tile(np.arange(N_GENES, dtype=np.int32), N_CELLS), np.arange(N_CELLS + 1, dtype=np.int32)
    return sparse.csr_array((counts.ravel().astype(np.float32), indices, indptr * N_GENES), counts.shape)


def measure_peak_bytes(function, *arguments):
    """Return the result of the call, and the peak of its allocations."""
    tracemalloc.start()
    try:
        return function(*arguments), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_pseudobulk_is_exact_without_a_copy_of_the_matrix(counts, matrix, monkeypatch):
    monkeypatch.setattr(parallel, "N_THREADS", 2)
    rng = np.random.default_rng(1)
    type_codes, unit_codes = rng.choice([-1, 0, 2], N_CELLS), rng.choice([-1, 0, 1, 3], N_CELLS)
    labels, units = build_groups_from_codes(type_codes), build_groups_from_codes(unit_codes)
    is_measured = np.ones((3 * 4, N_GENES), bool)
    pseudobulk, peak_bytes = measure_peak_bytes(compute_pseudobulk, matrix, "counts", labels, units, is_measured)
    for type_code, unit_code in np.ndindex(3, 4):
        cell_mask = (type_codes == type_code) & (unit_codes == unit_code)
        assert pseudobulk.n_cells[type_code, unit_code] == cell_mask.sum()
        assert np.array_equal(pseudobulk.sums[type_code, unit_code], counts[cell_mask].sum(axis=0))
    assert peak_bytes < 2 * matrix.nnz


@pytest.mark.parametrize("is_squared", [False, True])
@pytest.mark.parametrize("min_compiled_entries", [0, np.inf])
def test_weighted_row_sums_match_a_dense_product(counts, matrix, monkeypatch, min_compiled_entries, is_squared):
    monkeypatch.setattr(row_sums, "MIN_COMPILED_ENTRIES", min_compiled_entries)
    rng = np.random.default_rng(4)
    cell_indices, codes, weights = rng.choice(N_CELLS, 3000), rng.choice([0, 2], 3000), rng.random(3000)
    sums = row_sums.sum_linear_rows(matrix, "counts", cell_indices, codes, 4, weights, is_squared=is_squared)
    assert sums == pytest.approx(weights * (codes == np.arange(4)[:, None]) @ counts[cell_indices] ** (1 + is_squared))


def test_group_sums_span_batches_without_a_copy_of_the_matrix(counts, matrix, monkeypatch):
    monkeypatch.setattr(parallel, "N_THREADS", 1)
    codes = np.random.default_rng(2).choice([-1, 0, 2, 3], N_CELLS)
    gene_panels = GenePanels(np.ones((1, N_GENES), bool), np.zeros(N_CELLS, int))
    expression = NormalizedLayer(SparseLayer("raw", "", "counts", matrix, None, gene_panels), codes >= 0)
    sums, peak_bytes = measure_peak_bytes(compute_group_sums, expression, build_groups_from_codes(codes))
    totals = counts.sum(axis=1)
    for code in range(4):
        log_values = np.log1p(counts[codes == code, :5] / totals[codes == code, None] * np.median(totals[codes >= 0]))
        assert sums.log_sum[code, :5] == pytest.approx(log_values.sum(axis=0), rel=1e-5)
    assert peak_bytes < 2 * matrix.nnz


def test_rare_type_keeps_its_markers_when_other_types_are_sampled(library, monkeypatch):
    monkeypatch.setattr(model, "MAX_SAMPLE_CELLS", 600)
    rng = np.random.default_rng(3)
    type_codes = np.append(rng.integers(2, size=20_000), [2] * 30)
    counts = rng.poisson(np.where(np.arange(15) // 3 == type_codes[:, None], 8, 0.5))
    columns = {"cell_type": pd.Categorical(np.array(["A", "B", "Rare"])[type_codes])}
    imported = build_imported_dataset(counts, rng.uniform(0, 1500, (len(counts), 2)), columns, label="cell_type")
    result = run(Markers(), library.add_dataset(imported, "rare"))
    top_markers = result.table().query("label == 'Rare'").head(3)
    assert set(top_markers["gene"]) == {"Gene6", "Gene7", "Gene8"}
    assert (top_markers["q_value"] < 1e-6).all()
    assert not top_markers["probable_spill_over"].any()
    assert "random samples, of up to about 600 cells" in result.metadata.methods


def test_concurrent_overview_equals_the_serial_one(library, monkeypatch):
    imported, task, updates = simulate_study(n_cells=200), compare_overview.CompareOverview(), []
    expected = run(task, library.add_dataset(imported, "serial"))
    dataset = library.add_dataset(imported, "concurrent")
    serial_bytes = task.estimate_memory_bytes(dataset)
    monkeypatch.setattr(compare_overview, "MIN_CONCURRENT_CELLS", 0)
    monkeypatch.setattr(compare_overview, "N_THREADS", 2)
    with ACTING_USER.set("ada"):
        result = run(task, dataset, Progress(updates.append))
    pd.testing.assert_frame_equal(result.table(), expected.table())
    assert result.notes == expected.notes
    assert {library.get_result(key).metadata.user for key in result.info["parts"].values()} == {"ada"}
    assert {update.stage for update in updates} == {task.title}
    assert updates[-1].fraction == pytest.approx(1)
    assert task.estimate_memory_bytes(dataset) >= serial_bytes


def test_overview_leaves_out_a_comparison_that_exceeds_the_memory(library, monkeypatch):
    monkeypatch.setattr(compare_overview.CompareNiches, "estimate_memory_bytes", lambda *_: 10**15)
    result = run(compare_overview.CompareOverview(), library.add_dataset(simulate_study(n_cells=200), "study"))
    assert "niches" not in result.info["parts"]
    assert "composition" in result.info["parts"]
    assert any("is left out" in note and "of memory" in note for note in result.notes)


def test_milo_states_its_sample_and_uses_no_other_cell(study_dataset, monkeypatch):
    monkeypatch.setattr(compare_abundance, "MAX_MILO_CELLS", 1000)
    result = run(compare_abundance.CompareMilo(neighbours=31), study_dataset, replace_current=False)
    assert 500 < len(np.unique(result.array("members"))) <= 1000
    assert "in a random sample of 1,000 cells" in result.metadata.methods
