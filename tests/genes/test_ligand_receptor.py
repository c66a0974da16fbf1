"""Ligand-receptor co-expression: simulated signals, dense reference computations and null calibration."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from nichelens.data.core.outdated import list_outdated_notes
from nichelens.data.resources.store import ResourceStore
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.progress import Progress
from nichelens.models.analysis.communication import coexpression, spatial_graph
from nichelens.models.analysis.communication.spatial_graph import build_communication_graph, estimate_interaction_range
from nichelens.models.analysis.communication.spatial_null import LagGrid, compute_null_moments
from nichelens.models.analysis.expression.normalization import NormalizedLayer
from nichelens.models.running import run
from nichelens.models.tasks.ligand_receptor import (
    SCORE_COLUMN,
    LigandReceptor,
    LigandReceptorOutput,
    LocalLigandReceptor,
)
from tests.builders import build_imported_dataset, store_current_result
from tests.forms.test_control_values import store_fit
from tests.genes.builders import (
    TISSUE_WIDTH_UM,
    add_pairs,
    simulate_counts_with_housekeeping,
    simulate_gaussian_fields,
    simulate_signalling_tissue,
)

ALL_PAIRS = [(gene_index, gene_index + 1) for gene_index in range(0, 12, 2)]
NULL_SHAPE = 3000, 40  # (n_cells, n_genes)
# The Poisson rates of mutually independent genes. `simulate_fields(length_scale, ...)` returns Gaussian random fields.
NULL_RATES = {
    "spatially random": lambda simulate_fields: np.ones(NULL_SHAPE),
    "rare": lambda simulate_fields: np.full(NULL_SHAPE, 0.008),
    "fine patches": lambda simulate_fields: np.exp(simulate_fields(20)),
    "broad patches": lambda simulate_fields: np.exp(simulate_fields(150)),
    "parallel layers": lambda simulate_fields: np.exp(simulate_fields(50, [0.8, 0.6])),
    "hotspots": lambda simulate_fields: 0.02 + 3 * (simulate_fields(50) > 1.8),
    "depth gradient": lambda simulate_fields: np.full(NULL_SHAPE, 0.3),
}


@pytest.fixture
def tissue(library):
    """Return a dataset of two sections in which Gene0 signals to Gene1, in a library that has ALL_PAIRS."""
    add_pairs(library, ALL_PAIRS)
    return library.add_dataset(simulate_signalling_tissue(seed=1)[0], "tissue")


def test_simulated_pair_is_recovered_with_location_and_direction(tissue):
    result = run(LigandReceptor(), tissue)
    top_pair = result.table().iloc[0]
    assert top_pair["pair"] == "Gene0:Gene1"
    assert top_pair["q_value"] < 1e-4
    assert "median of 29 neighbours" in result.notes[0] or "median of 30 neighbours" in result.notes[0]
    top_flow = run(LocalLigandReceptor(), tissue).table().iloc[0]
    assert list(top_flow[["sender", "receiver"]]) == ["Sender", "Receiver"]
    assert top_flow["share"] > 0.8
    top_cell_indices = np.argsort(-tissue.library.dataset("tissue").get_column(SCORE_COLUMN).numeric_values)[:100]
    _, is_in_hotspot = simulate_signalling_tissue(seed=1)
    assert is_in_hotspot[top_cell_indices].mean() > 0.95


@pytest.mark.parametrize("annotation", ["Secreted Signaling", "Cell-Cell Contact"])
def test_global_and_local_r_match_dense_computation(library, annotation):
    imported = simulate_signalling_tissue(n_cells=500, n_sections=1)[0]
    dataset = library.add_dataset(imported, "small")
    pairs = pd.DataFrame({"ligand": ["Gene2"], "receptor": ["Gene3_Gene4"], "annotation": annotation})
    ResourceStore(library).add_pairs("complex", pairs)
    counts, distances = imported.values.toarray(), cdist(imported.positions, imported.positions)
    library_sizes = counts.sum(axis=1)
    log_expression = np.log1p(counts / library_sizes[:, None] * np.median(library_sizes))
    log_depth = np.log1p(library_sizes)
    ligand, receptor = (
        values - np.polyval(np.polyfit(log_depth, values, 2), log_depth)
        for values in (log_expression[:, 2], log_expression[:, 3:5].mean(axis=1))
    )
    bandwidth, ranks = 70 / np.sqrt(-2 * np.log(0.1)), distances.argsort(axis=1).argsort(axis=1)
    max_rank = 6 if "Contact" in annotation else max(6, int(np.quantile((distances <= 70).sum(axis=1) - 1, 0.95)))
    weights = np.exp(-(distances**2) / (2 * bandwidth**2)) * (distances <= 70) * (ranks >= 1) * (ranks <= max_rank)
    weights *= 500 / weights.sum()
    expected_r = ligand @ weights @ receptor / np.sqrt((ligand @ ligand) * (receptor @ receptor))
    assert run(LigandReceptor(range_um=70), dataset).table()["moran_r"].item() == pytest.approx(expected_r, abs=1e-5)

    ligand, receptor = ligand / ligand.std(), receptor / receptor.std()
    local_r = ligand * (weights @ receptor) + receptor * (weights @ ligand)
    null_std = np.sqrt(np.maximum(2 * (weights**2).sum(axis=1), 1e-12))
    scores = run(LocalLigandReceptor(range_um=70), dataset).table("cells")[SCORE_COLUMN]
    np.testing.assert_allclose(scores, local_r / null_std * ((ligand > 0) | (receptor > 0)), atol=1e-3)


@pytest.mark.parametrize("n_axes", [2, 3])
def test_null_variance_matches_sum_over_all_cell_pairs(n_axes):
    rng = np.random.default_rng(0)
    positions = rng.uniform(0, TISSUE_WIDTH_UM, (300, n_axes))
    fields = simulate_gaussian_fields(rng, positions, 2, 200).astype(np.float32)
    fields -= fields.mean(axis=0)
    x, y = fields.T
    grid, is_off_diagonal = LagGrid(positions, sparse.csr_array(np.ones((1, 300)))), ~np.eye(300, dtype=bool)
    lag_codes = np.unique((grid.bins[:, None] - grid.bins)[is_off_diagonal], axis=0, return_inverse=True)[1].ravel()
    x_sums, y_sums = (np.bincount(lag_codes, np.outer(values, values)[is_off_diagonal]) for values in (x, y))
    expected = (x @ x) * (y @ y) / 300 + (x_sums * y_sums / np.bincount(lag_codes)).sum()
    moments = grid.compute_moments(fields)
    variance, _ = compute_null_moments(moments, np.array([0]), moments, np.array([1]), np.zeros(1))
    assert variance.item() == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("scenario", NULL_RATES)
def test_p_values_are_calibrated_for_independent_genes(library, scenario):
    n_cells, n_genes = NULL_SHAPE
    add_pairs(library, [(ligand, receptor) for ligand in range(20) for receptor in range(20, n_genes)])
    p_values = []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        positions = rng.uniform(0, TISSUE_WIDTH_UM, (n_cells, 2))
        rates = NULL_RATES[scenario](partial(simulate_gaussian_fields, rng, positions, n_genes))
        depth = np.exp(3 * (positions[:, :1] / TISSUE_WIDTH_UM - 0.5)) if scenario == "depth gradient" else 1.0
        counts = simulate_counts_with_housekeeping(rng, rates, depth)
        dataset = library.add_dataset(build_imported_dataset(counts, positions), f"null {seed}")
        p_values.extend(run(LigandReceptor(), dataset).table()["p_value"])
    assert 0.02 < np.mean(np.array(p_values) < 0.05) < 0.07
    assert np.mean(np.array(p_values) < 0.005) < 0.012


def test_p_values_are_calibrated_for_fractional_corrected_counts(library):
    rng = np.random.default_rng(0)
    add_pairs(library, [(ligand, receptor) for ligand in range(30) for receptor in range(30, 60)])
    positions = rng.uniform(0, TISSUE_WIDTH_UM, (3000, 2))
    counts = simulate_counts_with_housekeeping(rng, np.full((3000, 60), 0.5))
    dataset = library.add_dataset(build_imported_dataset(counts, positions), "null")
    # Each gene is almost entirely removed outside its own patches, which leaves many values close to zero.
    retained_fractions = np.where(simulate_gaussian_fields(rng, positions, 70, 40) > 0.5, 0.95, 0.02)
    retained_fractions[:, 60:] = 1
    corrected_counts = (counts * retained_fractions)[counts > 0].astype(np.float32)
    table = run(LigandReceptor(), store_fit(dataset, "1", corrected_counts)).table()
    assert 0.02 < np.mean(table["p_value"] < 0.05) < 0.08
    expected_fractions = (counts * retained_fractions >= 0.5).mean(axis=0)
    np.testing.assert_allclose(table["ligand_share"], expected_fractions[table["ligand"].str[4:].astype(int)])


def add_shared_gene_tissue(library, correlation_length):
    """Return cells with 40 independent genes, whose pairs are each gene with itself, with a complex, and unrelated."""
    rng, names = np.random.default_rng(0), [f"Gene{index}" for index in range(40)]
    positions = rng.uniform(0, TISSUE_WIDTH_UM, (2000, 2))
    log_rates = simulate_gaussian_fields(rng, positions, 40, correlation_length)
    rows = [
        *((name, name) for name in names),
        *((name, f"{other_name}_{name}") for name, other_name in zip(names, names[::-1], strict=True)),
        *((ligand, receptor) for ligand in names[:20] for receptor in names[20:]),
    ]
    ResourceStore(library).add_pairs("shared", pd.DataFrame(rows, columns=["ligand", "receptor"]))
    counts = simulate_counts_with_housekeeping(rng, np.exp(log_rates))
    columns = {"kind": pd.Categorical(["Glia"] * 2000)}
    return library.add_dataset(build_imported_dataset(counts, positions, columns, label="kind"), "null")


def test_pairs_that_share_a_gene_add_no_false_discoveries(library):
    result = run(LigandReceptor(), add_shared_gene_tissue(library, correlation_length=40))
    table = result.table()
    has_common_gene = np.array([row.ligand in row.receptor.split("_") for row in table.itertuples()])
    assert has_common_gene.sum() == 80
    assert table["moran_r"][has_common_gene].min() > 0.05
    assert table[has_common_gene][["z_score", "p_value", "q_value"]].isna().all(axis=None)
    assert 0.02 < np.mean(table["p_value"].dropna() < 0.05) < 0.08
    assert not (table["q_value"] < 0.1).any()
    assert "share a gene have no p-value (80 here)" in " ".join(result.notes)


@pytest.mark.parametrize("pair", ["Gene0:Gene0", "Gene0:Gene39_Gene0", "Gene0:Gene20"])
def test_local_scores_of_spatially_random_genes_have_the_same_scale(library, pair):
    dataset = add_shared_gene_tissue(library, correlation_length=0.01)
    scores = run(LocalLigandReceptor(pair=pair), dataset).table("cells")[SCORE_COLUMN]
    assert 0.85 < scores[scores != 0].std() < 1.15


@pytest.mark.parametrize(
    ("pair", "p_value", "is_outdated"),
    [("A:A", 0.1, True), ("A:B_A", 0.1, True), ("A:A", np.nan, False), ("A:AB", 0.1, False)],
)
def test_earlier_result_is_outdated_if_it_tested_a_shared_gene(tissue, pair, p_value, is_outdated):
    table = pd.DataFrame({"pair": [pair], "p_value": [p_value]})
    output = LigandReceptorOutput(
        pair_table=table, replicate_table=table, graph_arrays={}, range_distance=1, layout_kind="measured"
    )
    dataset = store_current_result(tissue, LigandReceptor.name, output, task_version=3)
    assert (LigandReceptor.name in list_outdated_notes(dataset)) == is_outdated


def test_p_values_are_calibrated_for_overlaid_regions_of_real_tissue(library, shared_data):
    """The receptors come from the cells at the same offsets in another square of the brain, with x and y swapped."""
    import anndata

    brain = anndata.read_h5ad(shared_data / "xenium_mouse_brain.h5ad")
    positions, library_sizes = (
        brain.obsm["spatial"] - brain.obsm["spatial"].min(axis=0),
        np.asarray(brain.X.sum(axis=1)),
    )
    rng, p_values = np.random.default_rng(0), []
    add_pairs(library, rng.integers(248, size=(600, 2)) + np.array([0, 248]))
    for repeat in range(8):
        corners = rng.uniform(0.1 * positions.max(axis=0), 0.9 * positions.max(axis=0) - 1200, (2, 2))
        ligand_cell_indices, candidate_indices = (
            np.flatnonzero(((positions > corner) & (positions < corner + 1200)).all(axis=1)) for corner in corners
        )
        tree = KDTree((positions[candidate_indices] - corners[1])[:, ::-1])
        receptor_cell_indices = candidate_indices[tree.query(positions[ligand_cell_indices] - corners[0])[1]]
        log_expression = [
            np.log1p(brain.X[cell_indices].toarray() / np.maximum(library_sizes[cell_indices], 1) * 200)
            for cell_indices in (ligand_cell_indices, receptor_cell_indices)
        ]
        imported = build_imported_dataset(np.hstack(log_expression), positions[ligand_cell_indices], is_counts=False)
        p_values.extend(run(LigandReceptor(), library.add_dataset(imported, f"overlay {repeat}")).table()["p_value"])
    assert 0.02 < np.mean(np.array(p_values) < 0.05) < 0.07


def test_replicate_r_matches_run_on_that_replicate(tissue):
    actual = run(LigandReceptor(range_um=60), tissue).table("by_replicate").query("replicate == 's1'")
    selection = tissue.create_selection(tissue.replicates.codes == 1).fingerprint
    expected = run(LigandReceptor(range_um=60, selection=selection), tissue).table().set_index("pair")
    np.testing.assert_allclose(actual["moran_r"], expected["moran_r"][actual["pair"]], atol=2e-3)
    assert set(actual["n_cells"]) == {tissue.replicates.sizes[1]}


def test_result_is_invariant_to_translating_a_section(library, tissue):
    imported = simulate_signalling_tissue(seed=1)[0]
    section_codes = imported.columns["sample"].cat.codes.to_numpy()
    positions = imported.positions + 5000.0 * section_codes[:, None]
    translated_dataset = library.add_dataset(replace(imported, positions=positions), "translated")
    actual, expected = (run(LigandReceptor(), dataset).table() for dataset in (translated_dataset, tissue))
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-3)


def test_section_without_ligand_in_gene_panel_is_excluded(library):
    add_pairs(library, ALL_PAIRS)
    imported = simulate_signalling_tissue(seed=1)[0]
    section_codes = imported.columns["sample"].cat.codes.to_numpy()
    counts, gene_panel_masks = imported.values.toarray(), np.ones((2, 22), bool)
    counts[section_codes == 1, 0], gene_panel_masks[1, 0] = 0, False
    imported = replace(imported, values=counts, gene_panel_masks=gene_panel_masks, cell_panel_indices=section_codes)
    dataset = library.add_dataset(imported, "two panels")
    result = run(LigandReceptor(), dataset)
    assert result.table().set_index("pair")["n_cells"]["Gene0:Gene1"] == (section_codes == 0).sum()
    assert result.table("by_replicate").query("pair == 'Gene0:Gene1'")["moran_r"].isna().tolist() == [False, True]
    scores = run(LocalLigandReceptor(pair=("Gene0:Gene1",)), dataset).table("cells")[SCORE_COLUMN]
    np.testing.assert_array_equal(scores.isna(), section_codes == 1)


def test_graph_weights_are_summed_over_posterior_samples(tissue):
    layout = tissue.layout()
    samples = layout.positions + np.random.default_rng(0).normal(0, 20, (2, tissue.n_cells, 2))
    samples[:, :5] = np.nan
    interaction_range = estimate_interaction_range(layout, np.ones(tissue.n_cells, bool), None)

    def compute_weights(position_samples):
        sampled_layout = replace(layout, position_samples=position_samples)
        graph = build_communication_graph(
            sampled_layout, layout.coordinate_systems.codes, interaction_range, Progress()
        )
        order = np.argsort(graph.cell_indices)
        return graph.secreted_weights[order][:, order]

    weights = compute_weights(samples)
    assert weights.shape == (tissue.n_cells - 5,) * 2
    assert abs(weights - compute_weights(samples[:1]) - compute_weights(samples[1:])).max() < 1e-6


def test_batches_and_chunks_without_the_null_model_give_the_same_moran_r(tissue, monkeypatch):
    task, layout = LigandReceptor().resolve_defaults(tissue), tissue.layout()
    expected = run(task, tissue).table().set_index("pair")["moran_r"][task.get_measured_pairs(tissue)["pair"]]
    monkeypatch.setattr(spatial_graph, "MIN_BATCH_CELLS", 1)
    monkeypatch.setattr(coexpression, "MAX_DENSE_ENTRIES", 1)
    expression = NormalizedLayer(tissue.sparse_layer(), np.ones(tissue.n_cells, bool))
    interaction_range = estimate_interaction_range(layout, expression.cell_mask, None)
    subgraph_codes = task.assign_subgraphs(tissue, expression, tissue.replicates)
    subgraphs = spatial_graph.iter_subgraphs_in_batches(layout, subgraph_codes, interaction_range, is_spots=False)
    _, sums = coexpression.compute_subgraph_sums(expression, subgraphs, None, task.index_pairs(tissue), Progress())
    np.testing.assert_allclose(coexpression.Coexpression.from_sums(sums).moran_r, expected, atol=1e-6)


def test_complex_with_missing_subunit_requires_whole_complexes_false(library, tissue):
    ResourceStore(library).add_pairs("partial", pd.DataFrame({"ligand": ["GENE0"], "receptor": ["GENE1_ABSENT"]}))
    with pytest.raises(NichelensError, match="None of the 1 pair "):
        run(LigandReceptor(resource="partial"), tissue)
    table = run(LigandReceptor(resource="partial", whole_complexes=False), tissue).table()
    assert list(table["pair"]) == ["Gene0:Gene1"]


def test_too_short_range_raises_error_and_too_long_range_adds_note(tissue):
    with pytest.raises(NichelensError, match=r"no neighbour within 1\.2 µm"):
        run(LigandReceptor(range_um=1.2), tissue)
    assert "truncates the range" in run(LigandReceptor(range_um=1200), tissue).notes[1]


def test_range_equal_to_grid_spacing_includes_adjacent_bins(library):
    add_pairs(library, ALL_PAIRS)
    imported = simulate_signalling_tissue(n_cells=400, n_sections=1)[0]
    dataset = library.add_dataset(replace(imported, positions=8.0 * np.argwhere(np.ones((20, 20)))), "bins")
    result = run(LigandReceptor(range_um=8), dataset)
    assert "median of 4 neighbours" in result.notes[0]
    assert len(result.table()) == len(ALL_PAIRS)
