"""The `locate` and `locate-report` tasks with a reference in one coordinate system."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from nichelens.data.export.h5ad import to_anndata
from nichelens.data.library import Library
from nichelens.data.runtime import parallel
from nichelens.models.analysis.spatial.colocalization import colocalize
from nichelens.models.analysis.spatial.neighbours import NeighbourhoodSpec
from nichelens.models.remap.output import NOVELTY_COLUMN, UNCERTAINTY_COLUMN
from nichelens.models.running import run
from nichelens.models.tasks.locate import Locate
from tests.builders import build_imported_dataset
from tests.remap.synthetic_tissue import (
    TISSUE_WIDTH_UM,
    SyntheticCells,
    add_dataset,
    compute_position_errors,
    concatenate_cells,
    correlate_pair_distances,
    map_dataset,
    run_locate,
    run_report,
    simulate_cells,
)

REFERENCE, QUERY = simulate_cells(1200, 0), simulate_cells(600, 1)
TOLERANCE_UM = 0.08 * TISSUE_WIDTH_UM  # always predicting the centre has a mean error of 0.38 of the width


@pytest.fixture(scope="module")
def mapped_library(tmp_path_factory):
    return Library(tmp_path_factory.mktemp("remap"))


@pytest.fixture(scope="module")
def default_output(mapped_library):
    """Return the output of mapping QUERY to REFERENCE in `mapped_library` with default options."""
    return run_locate(mapped_library, REFERENCE, QUERY)


def test_positions_are_accurate_and_uncertainty_matches_mean_error(mapped_library, default_output):
    adata = to_anndata(mapped_library.dataset("query"))
    errors = np.linalg.norm(adata.obsm["remap_spatial_mean"] - QUERY.positions, axis=1)
    assert errors.mean() < TOLERANCE_UM
    assert adata.obs["remap_uncertainty"].mean() == pytest.approx(errors.mean(), rel=0.25)
    assert adata.obs["remap_unlike_reference"].mean() < 0.02
    assert "60 genes are shared" in default_output.notes[0]


def test_credible_regions_have_nominal_coverage(default_output):
    probabilities = default_output.top_tile_probabilities
    true_tile_indices = np.linalg.norm(QUERY.positions[:, None] - default_output.tile_centres, axis=2).argmin(axis=1)
    is_in_region = np.cumsum(probabilities, axis=1, dtype=float) - probabilities < 0.9
    assert (
        0.87
        <= ((default_output.top_tile_indices == true_tile_indices[:, None]) & is_in_region).any(axis=1).mean()
        <= 0.97
    )


@pytest.mark.usefixtures("default_output")
def test_colocalization_over_posterior_samples_matches_true_layout(mapped_library):
    query = mapped_library.dataset("query")
    predicted_layout = query.layout()
    true_layout = replace(predicted_layout, positions=QUERY.positions, position_samples=None)
    assert predicted_layout.n_position_samples > 1
    assert not np.allclose(predicted_layout.position_samples[0], predicted_layout.position_samples[1])
    actual, expected = (
        colocalize(layout, query.get_labels(), NeighbourhoodSpec((15,))).fractions[0]
        for layout in (predicted_layout, true_layout)
    )
    np.testing.assert_allclose(actual, expected, atol=0.06)


@pytest.mark.parametrize("method", ["default", "paper"])
def test_result_depends_on_seed_but_not_on_query_positions(library, method):
    add_dataset(library, "reference", REFERENCE[:200])
    query, task = QUERY[:100], Locate(reference=("reference",), method=method, effort=0.05)
    datasets = [
        add_dataset(library, "true", query),
        add_dataset(library, "scrambled", query.with_positions(query.positions[::-1] * 7)),
        add_dataset(library, "none", query, spatial=False),
    ]
    expected, *other_results = (run(task, dataset) for dataset in datasets)
    for result in other_results:
        assert result.key != expected.key
        for key in expected.metadata.array_keys:
            np.testing.assert_array_equal(result.array(key), expected.array(key))
    assert not np.array_equal(run(replace(task, seed=1), datasets[2]).array("positions"), expected.array("positions"))


def test_type_missing_from_reference_is_flagged_and_still_mapped(library):
    output = run_locate(library, REFERENCE[REFERENCE.cell_types != 3], QUERY)
    is_flagged, is_missing_type = output.cell_table[NOVELTY_COLUMN], QUERY.cell_types == 3
    assert is_flagged[is_missing_type].mean() > 0.9
    assert is_flagged[~is_missing_type].mean() < 0.02
    errors = compute_position_errors(output, QUERY)
    assert errors[is_missing_type].mean() < 2 * TOLERANCE_UM
    assert errors[~is_missing_type].mean() < TOLERANCE_UM


def test_platform_correction_is_robust_to_composition_shift(library):
    rng, query = np.random.default_rng(2), simulate_cells(1200, 2)
    query = query[query.positions[:, 0] < 0.45 * TISSUE_WIDTH_UM]
    query = query.with_counts(rng.binomial(query.counts, np.minimum(0.5 * rng.lognormal(0, 0.7, 60), 1)))
    assert compute_position_errors(run_locate(library, REFERENCE, query), query).mean() < 1.3 * TOLERANCE_UM


def test_posterior_is_bimodal_in_mirror_symmetric_tissue(library):
    query = simulate_cells(400, 1, mirrored=True)
    output = run_locate(library, simulate_cells(1200, 0, mirrored=True), query)
    true_offsets = query.positions[:, 1] - TISSUE_WIDTH_UM / 2  # from the midline
    is_lateral = np.abs(true_offsets) > 0.3 * TISSUE_WIDTH_UM
    sampled_offsets = output.position_samples[:, is_lateral, 1] - TISSUE_WIDTH_UM / 2
    assert np.abs(np.abs(sampled_offsets) - np.abs(true_offsets[is_lateral])).mean() < TOLERANCE_UM
    assert 0.35 < (np.sign(sampled_offsets) == np.sign(true_offsets[is_lateral])).mean() < 0.65
    assert stats.spearmanr(output.cell_table[UNCERTAINTY_COLUMN], np.abs(true_offsets)).statistic > 0.8


def test_3d_reference_gives_accurate_3d_positions(library):
    query = simulate_cells(300, 1, n_axes=3)
    output = run_locate(library, simulate_cells(1500, 0, n_axes=3), query)
    assert (np.abs(output.positions - query.positions).mean(axis=0) < 1.2 * TOLERANCE_UM).all()


@pytest.mark.parametrize("scale", ["intensities", "log", "scaled"])
def test_reference_with_non_count_values_is_supported(library, scale):
    counts = REFERENCE.counts
    values_by_scale = {
        "intensities": 17.3 * counts,
        "log": np.log1p(1e4 * counts / counts.sum(axis=1, keepdims=True)),
        "scaled": stats.zscore(np.log1p(counts)),
    }
    add_dataset(library, "reference", REFERENCE.with_counts(values_by_scale[scale]), is_counts=False)
    output = map_dataset(add_dataset(library, "query", QUERY, spatial=False), reference=("reference",), effort=0.6)
    assert correlate_pair_distances(output.positions, QUERY.positions) > 0.9


def test_query_only_gene_recovers_its_spatial_gradient(library):
    """The query also has 1,500 noise genes, and has the shared genes in reverse order and in upper case."""
    rng = np.random.default_rng(0)
    gradient_counts = rng.poisson(10 * QUERY.positions[:, 1:] / TISSUE_WIDTH_UM)
    counts = np.hstack([gradient_counts, rng.poisson(0.2, (600, 1500)), QUERY.counts[:, ::-1]])
    gene_names = ["Unseen", *(f"Other{index}" for index in range(1500)), *(f"GENE{59 - index}" for index in range(60))]
    add_dataset(library, "reference", REFERENCE)
    dataset = add_dataset(library, "query", QUERY.with_counts(counts), spatial=False, genes=gene_names)
    map_dataset(dataset, reference=("reference",), effort=0.6)
    query = library.dataset("query")
    gene_values = query.get_layer().get_gene_values(query.get_gene_index("Unseen"))
    assert np.corrcoef(gene_values, query.layout().positions[:, 1])[0, 1] > 0.7


def test_spot_reference_is_split_into_pseudo_cells(library):
    cells = simulate_cells(3000, 0)
    spot_ids = (cells.positions // 20).astype(int) @ [20, 1]
    membership = spot_ids == np.unique(spot_ids)[:, None]
    spot_positions = membership @ cells.positions / membership.sum(axis=1)[:, None]
    imported = build_imported_dataset(membership.astype(int) @ cells.counts, spot_positions)
    library.add_dataset(replace(imported, observation_type="spots"), "reference")
    output = map_dataset(add_dataset(library, "query", QUERY, spatial=False), reference=("reference",))
    assert any("spots" in note for note in output.notes)
    assert compute_position_errors(output, QUERY).mean() < 1.2 * TOLERANCE_UM
    assert output.cell_table[NOVELTY_COLUMN].mean() < 0.05


def test_corrected_layer_denoises_reference_first(library):
    output = run_locate(library, REFERENCE[:600], QUERY, layer="corrected", effort=0.6)
    input_fingerprints = library.dataset("query").get_current_result("locate").metadata.input_fingerprints
    assert library.dataset("reference").get_layer("corrected").fingerprint in input_fingerprints
    assert compute_position_errors(output, QUERY).mean() < 1.2 * TOLERANCE_UM


@pytest.mark.usefixtures("default_output")
def test_reused_model_maps_query_from_other_platform_with_missing_genes(mapped_library):
    rng, cells = np.random.default_rng(3), simulate_cells(500, 3)
    counts = rng.poisson(cells.counts * 3 * rng.lognormal(0, 0.6, 60))[:, :1:-1]
    gene_names = [f"Gene{59 - index}" for index in range(58)]
    dataset = add_dataset(mapped_library, "new", cells.with_counts(counts), spatial=False, genes=gene_names)
    output = map_dataset(dataset, model_of="query")
    assert compute_position_errors(output, cells).mean() < 1.3 * TOLERANCE_UM
    assert any("lacks 2" in note for note in output.notes)


def test_reused_model_reproduces_positions_of_identical_query(mapped_library, default_output):
    output = map_dataset(add_dataset(mapped_library, "copy", QUERY, spatial=False), model_of="query")
    np.testing.assert_array_equal(output.positions, default_output.positions)


@pytest.mark.parametrize("method", ["default", "paper"])
def test_degenerate_input_gives_nan_only_for_empty_cells(library, method):
    """The input has an all-zero gene, empty cells, a constant z, large coordinates and a missing position."""
    reference, query = simulate_cells(100, 0), simulate_cells(40, 1)
    for counts in reference.counts, query.counts:
        counts[:, 30] = counts[0] = 0
    positions = np.hstack([reference.positions + 1e7, np.full((100, 1), 5.0)])
    positions[1] = np.nan
    output = run_locate(library, reference.with_positions(positions), query, method=method, effort=0.5)
    assert np.isnan(output.positions[0]).all()
    assert (output.positions[1:, 2] == 5).all()
    assert np.linalg.norm(output.positions[1:, :2] - 1e7 - query.positions[1:], axis=1).mean() < 3 * TOLERANCE_UM
    assert any("1 cell has no position" in note for note in output.notes)
    assert run_report(library).assessments[0].support_level == "unknown"


@pytest.mark.parametrize("method", ["default", "paper"])
def test_single_cell_maps_to_minimal_reference(library, method):
    identical_cells = SyntheticCells(np.ones((15, 60), int), REFERENCE.positions[:15], np.zeros(15, int))
    reference = concatenate_cells(identical_cells, REFERENCE[:15])
    assert np.isfinite(run_locate(library, reference, QUERY[:1], method=method, effort=0.02).positions).all()


def test_paper_method_is_accurate_and_reusable_without_uncertainty(library):
    output = run_locate(library, REFERENCE, QUERY, method="paper", effort=0.5)
    assert compute_position_errors(output, QUERY).mean() < 1.3 * TOLERANCE_UM
    assert output.cell_table[UNCERTAINTY_COLUMN].isna().all()
    assert (output.verdict.level, output.is_sampled) == ("good", False)
    reused_output = map_dataset(add_dataset(library, "copy", QUERY, spatial=False), model_of="query")
    np.testing.assert_array_equal(reused_output.positions, output.positions)


def test_report_metrics_exceed_shuffled_baseline(mapped_library, default_output):
    report = run_report(mapped_library)
    metrics = report.metric_table.set_index("measure")
    observed_metrics, shuffled_metrics = metrics["value"], metrics["shuffled"]
    query_correlation = correlate_pair_distances(default_output.positions, QUERY.positions)
    assert observed_metrics["distance_r"] == pytest.approx(query_correlation, abs=0.03)
    assert abs(shuffled_metrics["distance_r"]) < 0.1
    assert observed_metrics["neighbourhood_nmi"] > shuffled_metrics["neighbourhood_nmi"] + 0.3
    assert observed_metrics["centroid_error"] < 0.15 < 0.6 < shuffled_metrics["centroid_error"]
    assert observed_metrics["colocalization_r"] > 0.8
    striped_types = report.type_table.iloc[:3]
    np.testing.assert_allclose(striped_types["predicted_share"], striped_types["true_share"], atol=0.08)
    assert (striped_types["shuffled_share"] < 0.4).all()
    assert report.assessments[0].support_level == "good"
    assert any("upper bound" in note for note in report.notes)


def test_report_rejects_reference_with_shuffled_positions(library):
    """The networks can memorize these cells, so this also checks that the held-out cells are not trained on."""
    shuffled_reference = REFERENCE.with_positions(np.random.default_rng(5).permutation(REFERENCE.positions))
    output = run_locate(library, shuffled_reference, QUERY)
    assert output.verdict.level == "rejected"
    assert output.cell_table[UNCERTAINTY_COLUMN].median() > 0.3 * TISSUE_WIDTH_UM
    assert "does not support spatial mapping" in run_report(library).notes[0]


def test_result_is_independent_of_thread_count(tmp_path, monkeypatch):
    monkeypatch.setattr("nichelens.models.alignment.expression.BLOCK_SIZE", 32)
    reference, query = simulate_cells(300, 0), simulate_cells(150, 1)
    outputs = []
    for n_threads in 1, 3:
        monkeypatch.setattr(parallel, "N_THREADS", n_threads)
        outputs.append(run_locate(Library(tmp_path / str(n_threads)), reference, query, effort=0.3))
    serial_output, threaded_output = outputs
    np.testing.assert_array_equal(serial_output.positions, threaded_output.positions)
    np.testing.assert_array_equal(serial_output.position_samples, threaded_output.position_samples)
    np.testing.assert_array_equal(serial_output.top_tile_indices, threaded_output.top_tile_indices)
    assert np.corrcoef(serial_output.positions[:, 0], query.positions[:, 0])[0, 1] > 0.8
