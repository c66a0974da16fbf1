"""Diffusion pseudotime and gene trends, on simulated cells with a known trajectory."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from nichelens.data.runtime.errors import NichelensError
from nichelens.models.analysis.embedding import pseudotime as pseudotime_module
from nichelens.models.analysis.embedding.knn import build_landmark_graph
from nichelens.models.running import run
from nichelens.models.tasks.pseudotime import Pseudotime, PseudotimeOutput
from tests.genes.builders import simulate_maturing_cells

IMPORTED_DATASET, TRUE_TIMES = simulate_maturing_cells()
IS_MATURING = (IMPORTED_DATASET.columns["kind"] == "Maturing").to_numpy()


@pytest.fixture
def dataset(library):
    return library.add_dataset(IMPORTED_DATASET, "cells")


def order_maturing_cells(dataset, root_stage="Early"):
    task = Pseudotime(cell_type=("Maturing",), root_column="stage", root=(root_stage,))
    return PseudotimeOutput.from_result(run(task, dataset))


def get_pseudotime(output):
    return output.cell_table["pseudotime"].to_numpy()


@pytest.mark.parametrize(
    ("root_stage", "sign", "max_landmarks"), [("Early", 1, 10_000), ("Late", -1, 10_000), ("Early", 1, 300)]
)
def test_pseudotime_recovers_the_trajectory_from_either_end(dataset, monkeypatch, root_stage, sign, max_landmarks):
    monkeypatch.setattr(pseudotime_module, "MAX_LANDMARKS", max_landmarks)
    output = order_maturing_cells(dataset, root_stage)
    pseudotime, gene_table = get_pseudotime(output), output.gene_table.set_index("gene")
    assert sign * stats.spearmanr(pseudotime[IS_MATURING], TRUE_TIMES[IS_MATURING]).statistic > 0.95
    assert np.isnan(pseudotime[~IS_MATURING]).all()
    assert set(gene_table.index[:30]) == {f"Gene{gene_index}" for gene_index in range(30)}
    assert sign * gene_table["correlation"]["Gene0"] < -0.5 < 0.5 < sign * gene_table["correlation"]["Gene10"]
    assert 0.25 < gene_table["peak"]["Gene20"] < 0.75


def test_gene_trends_match_a_least_squares_fit_on_bins(dataset):
    output, n_cells, n_bins = order_maturing_cells(dataset), IS_MATURING.sum(), 40
    counts = IMPORTED_DATASET.values.toarray()[np.argsort(get_pseudotime(output), kind="stable")[:n_cells]]
    values = np.log1p(counts[:, 12] / counts.sum(axis=1) * np.median(counts.sum(axis=1)))
    bin_indices = np.arange(n_cells) * n_bins // n_cells
    residual_variance = np.linalg.lstsq(np.eye(n_bins)[bin_indices], values)[1].item() / (n_cells - n_bins)
    actual = output.gene_table.set_index("gene").loc["Gene12"]
    assert actual["variance_explained"] == pytest.approx(1 - residual_variance / values.var(ddof=1), abs=1e-4)
    assert actual["correlation"] == pytest.approx(np.corrcoef(bin_indices, values)[0, 1], abs=1e-4)


def test_cells_disconnected_from_the_root_get_no_pseudotime(dataset):
    root_selection = dataset.create_selection(IS_MATURING & (TRUE_TIMES < 0.2)).fingerprint
    output = PseudotimeOutput.from_result(run(Pseudotime(root_selection=root_selection), dataset))
    pseudotime = get_pseudotime(output)
    np.testing.assert_array_equal(np.isfinite(pseudotime), IS_MATURING)
    assert stats.spearmanr(pseudotime[IS_MATURING], TRUE_TIMES[IS_MATURING]).statistic > 0.9
    assert "225 of 900 cells have no path" in output.notes[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Choose the root population"),
        ({"cell_type": ("Maturing",), "root": ("Apart",)}, "contains none"),
        ({"cell_type": ("Maturing",), "root": ("Maturing",)}, "contains all"),
    ],
)
def test_missing_or_degenerate_root_is_rejected(dataset, options, message):
    with pytest.raises(NichelensError, match=message):
        run(Pseudotime(**options), dataset)


def compute_scanpy_connectivities(points):
    import scanpy as sc

    adata = sc.AnnData(points)
    sc.pp.neighbors(adata, 16, use="X", method="gauss", transformer="sklearn")
    return adata.obsp["connectivities"].toarray()


def test_gaussian_connectivities_match_scanpy(run_without_jit):
    points = np.random.default_rng(0).normal(size=(200, 5))
    graph = build_landmark_graph(points, n_neighbours=15, max_landmarks=200, seed=0)
    connectivities = pseudotime_module.build_gaussian_connectivities(graph.neighbours, graph.distances)
    expected = run_without_jit(compute_scanpy_connectivities, points)
    np.testing.assert_allclose(connectivities.toarray(), expected, atol=1e-6)


def test_pseudotime_is_robust_to_identical_single_count_cells(library):
    counts = IMPORTED_DATASET.values.toarray()
    single_count_indices, other_indices = np.split(np.flatnonzero(IS_MATURING), [20])
    counts[single_count_indices] = np.eye(50)[35]
    dataset = library.add_dataset(replace(IMPORTED_DATASET, values=counts), "low counts")
    pseudotime = get_pseudotime(order_maturing_cells(dataset))
    assert stats.spearmanr(pseudotime[other_indices], TRUE_TIMES[other_indices]).statistic > 0.95
