"""Marker genes and differential expression, against scanpy, SciPy, planted markers and null data."""

import copy
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse, stats

from nichelens.data.core.groups import Groups
from nichelens.data.core.layers import GenePanels, SparseLayer
from nichelens.data.runtime.errors import NichelensError
from nichelens.models.analysis.expression.differential import compare_groups_to_rest, find_top_markers
from nichelens.models.analysis.expression.normalization import NormalizedLayer, score_gene_set
from nichelens.models.running import run
from nichelens.models.stats.multiple_testing import compute_q_values
from nichelens.models.tasks.common.cell_level_task import CELL_LEVEL_NOTE
from nichelens.models.tasks.differential import Differential, DifferentialOutput, Markers
from tests.builders import build_imported_dataset, simulate_striped_tissue

METHODS = ["t-test", "wilcoxon"]


def build_layer(counts):
    matrix = sparse.csr_array(np.asarray(counts, np.float32))
    gene_panels = GenePanels(np.ones((1, matrix.shape[1]), bool), np.zeros(matrix.shape[0], np.int32))
    return SparseLayer("raw", "test", "counts", matrix, matrix.tocsc(), gene_panels)


def compare_groups(counts, codes, method):
    groups = Groups(np.asarray(codes), tuple(map(str, range(max(codes) + 1))))
    return compare_groups_to_rest(NormalizedLayer(build_layer(counts), groups.codes >= 0), groups, method=method)


def log_normalize(counts):
    library_sizes = counts.sum(axis=1, keepdims=True)
    return np.log1p(counts / library_sizes * np.median(library_sizes))


@pytest.fixture
def dataset(library):
    """Return a tissue in which type t has the marker genes 5t to 5t + 4, at a 16-fold rate."""
    return library.add_dataset(simulate_striped_tissue(), "stripes")


@pytest.mark.parametrize("method", METHODS)
def test_markers_recover_the_planted_genes(dataset, method):
    table = run(Markers(method=method), dataset).table()
    assert list(table.columns[:4]) == ["label", "gene", "log2_fold_change", "score"]
    for code in range(4):
        top_rows = table[table["label"] == f"Type {code}"].head(5)
        assert set(top_rows["gene"]) == {f"Gene{5 * code + index}" for index in range(5)}
        assert top_rows["log2_fold_change"].to_numpy() == pytest.approx(4, abs=0.3)


def compute_scanpy_statistics(counts, gene_names, cell_types, method, tie_correction, reference):
    import scanpy as sc

    adata = sc.AnnData(counts.astype(float))
    adata.var_names, adata.obs["cell_type"] = gene_names, cell_types
    if reference != "rest":
        adata = adata[adata.obs["cell_type"].isin(["Type 1", reference])].copy()
    adata.X = log_normalize(adata.X)
    sc.tl.rank_genes_groups(
        adata, "cell_type", groups=["Type 1"], reference=reference, method=method, tie_correct=tie_correction
    )
    return sc.get.rank_genes_groups_df(adata, "Type 1").set_index("names")


@pytest.mark.parametrize(("method", "tie_correction"), [("t-test", True), ("wilcoxon", True), ("wilcoxon", False)])
@pytest.mark.parametrize("reference", ["rest", "Type 2"])
def test_scores_and_p_values_match_scanpy(dataset, run_without_jit, method, tie_correction, reference):
    cells = (
        dataset.sparse_layer().by_cell.toarray(),
        dataset.genes["name"],
        dataset.get_column("cell_type").series.array,
    )
    statistics = run_without_jit(compute_scanpy_statistics, *cells, method, tie_correction, reference)
    if reference == "rest":
        table = run(Markers(method=method, tie_correction=tie_correction), dataset).table().query("label == 'Type 1'")
    else:
        task = Differential(group=("Type 1",), reference=(reference,), method=method, tie_correction=tie_correction)
        table = run(task, dataset).table()
    expected = statistics.loc[table["gene"]]
    np.testing.assert_allclose(table["score"], expected["scores"], atol=1e-4, rtol=1e-5)
    np.testing.assert_allclose(table["p_value"], expected["pvals"], rtol=1e-3)
    np.testing.assert_allclose(table["q_value"], expected["pvals_adj"], rtol=1e-3)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 10_000), st.integers(9, 60), st.sampled_from([0.1, 1.0, 6.0]))
def test_wilcoxon_scores_match_mann_whitney_at_any_sparsity(seed, n_cells, rate):
    rng = np.random.default_rng(seed)
    counts, codes = rng.poisson(rate, (n_cells, 6)), rng.permutation(np.arange(n_cells) % 3) - 1
    fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    scores = compare_groups(counts, codes, "wilcoxon").score[0]
    for gene_index in np.flatnonzero(np.ptp(fractions[codes >= 0], axis=0) > 0):
        samples = fractions[codes == 0, gene_index], fractions[codes == 1, gene_index]
        expected = stats.mannwhitneyu(*samples, alternative="greater", use_continuity=False, method="asymptotic")
        assert stats.norm.sf(scores[gene_index]) == pytest.approx(expected.pvalue)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("group_size", [20, 100, 1500])
def test_p_values_are_calibrated_including_rare_genes_in_small_groups(method, group_size):
    rng = np.random.default_rng(group_size)
    rates = rng.lognormal(0, 0.4, (3000, 1)) * np.geomspace(0.002, 2, 1500)
    p_values = compare_groups(rng.poisson(rates), (np.arange(3000) >= group_size).astype(int), method).p_value[0]
    assert 0.01 < (p_values < 0.05).mean() < 0.062
    assert (compute_q_values(p_values) < 0.05).sum() <= 1


@pytest.mark.parametrize("method", METHODS)
def test_different_gene_panels_cause_no_false_positives(library, method):
    counts = np.random.default_rng(0).poisson(np.r_[np.full(10, 3.0), 40, 40], (900, 12))
    panel_indices, gene_panel_masks = np.arange(900) // 450, np.ones((2, 12), bool)
    gene_panel_masks[1, 10:] = False
    counts[panel_indices == 1, 10:] = 0
    columns = {"cell_type": pd.Categorical(np.repeat(["a", "b", "c"], 300))}
    imported = build_imported_dataset(counts, None, columns, label="cell_type")
    imported = replace(imported, gene_panel_masks=gene_panel_masks, cell_panel_indices=panel_indices)
    dataset = library.add_dataset(imported, "two panels")
    table = run(Markers(method=method), dataset).table()
    assert table["log2_fold_change"].abs().max() < 0.25
    assert table["q_value"].min() > 0.01
    assert table.groupby("label").size().to_dict() == {"a": 12, "b": 12, "c": 10}
    assert "2 genes were not measured" in run(Differential(group=("c",), method=method), dataset).notes[0]


def test_unlabelled_cells_are_excluded_from_both_groups(library):
    imported = simulate_striped_tissue()
    imported.columns.loc[::2, "cell_type"] = np.nan
    dataset = library.add_dataset(imported, "half labelled")
    assert "600 cells with no label" in run(Markers(), dataset).notes[0]
    assert sum(DifferentialOutput.from_result(run(Differential(group=("Type 0",)), dataset)).group_sizes) == 600


def test_selections_match_label_values_after_their_overlap_is_excluded(dataset):
    codes = dataset.get_labels().codes
    group_selection, reference_selection = (
        dataset.create_selection(np.isin(codes, [code, 3])).fingerprint for code in (0, 1)
    )
    table = run(Differential(group_selection=group_selection, reference_selection=reference_selection), dataset).table()
    expected = run(Differential(group=("Type 0",), reference=("Type 1",)), dataset).table()
    pd.testing.assert_frame_equal(table, expected)
    assert set(run(Markers(selection=group_selection), dataset).table()["label"]) == {"Type 0", "Type 3"}


def test_groups_from_different_replicates_get_a_warning(library):
    imported = simulate_striped_tissue()
    dataset = library.add_dataset(replace(imported, roles=copy.replace(imported.roles, replicate="sample")), "animals")
    assert "different replicates" in run(Differential(label="sample", group=("s0",)), dataset).notes[0]
    assert run(Differential(group=("Type 0",)), dataset).notes == [CELL_LEVEL_NOTE]


def test_log_values_give_the_same_statistics_as_their_counts(library, dataset):
    imported = simulate_striped_tissue()
    log_values = sparse.csr_array(log_normalize(imported.values.toarray()))
    result = run(Markers(), library.add_dataset(replace(imported, values=log_values, is_counts=False), "log values"))
    table, expected = result.table(), run(Markers(), dataset).table()
    np.testing.assert_allclose(table["score"], expected["score"], atol=1e-3)
    np.testing.assert_allclose(table["log2_fold_change"], expected["log2_fold_change"], atol=0.01)
    assert "not counts" in result.notes[0]


def test_scaled_values_raise(library):
    imported = simulate_striped_tissue()
    log_values = log_normalize(imported.values.toarray())
    centred_values = sparse.csr_array(log_values - log_values.mean(axis=0))
    dataset = library.add_dataset(replace(imported, values=centred_values, is_counts=False), "scaled")
    with pytest.raises(NichelensError, match="negative"):
        run(Markers(), dataset)


def test_wilcoxon_ranks_small_corrected_counts_as_zero():
    counts = np.full((400, 2), 5.0)
    counts[:200, 0], counts[200:, 0] = 0.01, 0
    groups = Groups(np.arange(400) // 200, ("contaminated", "clean"))
    expression = NormalizedLayer(replace(build_layer(counts), name="corrected"), groups.codes >= 0)
    assert compare_groups_to_rest(expression, groups, method="wilcoxon").p_value[0, 0] == 1


def test_fold_change_is_bounded_for_a_gene_absent_from_the_reference():
    counts = np.full((200, 2), 5)
    counts[100:, 0] = 0
    assert 5 < compare_groups(counts, np.arange(200) // 100, "t-test").log2_fold_change[0, 0] < 9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Choose the group"),
        ({"group": ("Type 9",)}, "no value 'Type 9'"),
        ({"group": ("Type 0",), "reference": ("Type 0",)}, "both"),
        ({"group": ("s0", "s1"), "label": "sample"}, "has 0 cells"),
    ],
)
def test_invalid_groups_raise(dataset, options, message):
    with pytest.raises(NichelensError, match=message):
        run(Differential(**options), dataset)


def test_top_markers_of_a_selection_are_the_planted_genes(dataset):
    selection_mask, layer = dataset.get_labels().codes == 2, dataset.sparse_layer()
    assert set(find_top_markers(layer, selection_mask, n_genes=5)["gene"]) == set(range(10, 15))
    assert find_top_markers(layer, np.ones(dataset.n_cells, bool)).empty


def test_gene_set_score_equals_the_mean_z_score(dataset):
    layer = dataset.sparse_layer()
    expected = stats.zscore(log_normalize(layer.by_cell.toarray())[:, 10:15]).mean(axis=1)
    np.testing.assert_allclose(score_gene_set(layer, np.arange(10, 15)), expected, atol=1e-4)
