"""Unsupervised resolVI fits, compared with the ground truth of simulated tissue."""

from dataclasses import replace

import numpy as np
import pytest

from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.progress import Progress
from nichelens.models.resolvi import training_data
from nichelens.models.resolvi.output import read_fit
from nichelens.models.running import run
from nichelens.models.tasks.denoise import Denoise
from tests.resolvi.conftest import UPREGULATED_GENES
from tests.resolvi.simulation import (
    TYPE_AB,
    TYPE_C,
    add_and_denoise,
    assert_ground_truth_recovered,
    assert_only_misassigned_counts_removed,
    compute_neighbour_agreement,
    compute_total_variation,
    get_corrected_counts,
    get_generated_expression,
    get_latent,
    score_fit,
    set_gene_panels,
    simulate_tissue,
)


def get_source_fractions(dataset):
    """Return the true, diffusion and background fractions, with shape (n_cells, 3)."""
    column_names = "resolvi_true", "resolvi_diffusion", "resolvi_background"
    return np.column_stack([dataset.get_column(name).numeric_values for name in column_names])


def get_output_arrays(output):
    return {name: value for name, value in vars(output).items() if isinstance(value, np.ndarray)} | output.vae_weights


def test_fit_recovers_true_counts_and_expression(denoised_dataset, tissue):
    assert_ground_truth_recovered(denoised_dataset, tissue)
    raw_error = compute_total_variation(tissue.counts / tissue.counts.sum(axis=1, keepdims=True), tissue.expression)
    assert score_fit(denoised_dataset, tissue)["expression_error"] < raw_error / 3
    assert_only_misassigned_counts_removed(denoised_dataset, tissue)
    # The background is 4% of the counts, and is removed at least from the 9 of 50 genes that a cell does not express.
    assert 0.04 * 9 / 50 < get_source_fractions(denoised_dataset)[:, 2].mean() < 0.04
    assert read_fit(denoised_dataset).converged


def test_layers_columns_and_gene_table_are_consistent(denoised_dataset, tissue):
    corrected_counts, fractions = get_corrected_counts(denoised_dataset), get_source_fractions(denoised_dataset)
    corrected_library_sizes = corrected_counts.sum(axis=1)
    assert (corrected_counts >= 0).all()
    assert (corrected_counts <= tissue.counts).all()
    np.testing.assert_array_equal(denoised_dataset.sparse_layer("corrected").by_gene.toarray(), corrected_counts)
    np.testing.assert_allclose(fractions.sum(axis=1), 1, atol=1e-5)
    np.testing.assert_allclose(fractions[:, 0], corrected_library_sizes / tissue.counts.sum(axis=1), atol=1e-5)
    true_count_column = denoised_dataset.get_column("resolvi_true_counts")
    np.testing.assert_allclose(true_count_column.numeric_values, corrected_library_sizes, rtol=1e-4)
    np.testing.assert_allclose(get_generated_expression(denoised_dataset).sum(axis=1), 1, atol=1e-4)
    gene_table = read_fit(denoised_dataset).gene_table.set_index("gene")
    np.testing.assert_allclose(gene_table.sum(axis=1), tissue.counts.sum(axis=0), rtol=1e-4)


def test_true_coexpression_is_retained(denoised_dataset, tissue):
    is_type_ab = tissue.type_codes == TYPE_AB
    for marker_slice in slice(0, 3), slice(3, 6):
        corrected_total = get_corrected_counts(denoised_dataset)[is_type_ab, marker_slice].sum()
        assert corrected_total > 0.85 * tissue.true_counts[is_type_ab, marker_slice].sum()


def test_section_specific_state_is_retained_while_sections_mix(denoised_dataset, tissue, is_activated):
    latent, entry_indices = get_latent(denoised_dataset), np.ix_(is_activated, UPREGULATED_GENES)
    assert compute_neighbour_agreement(latent, is_activated)[is_activated].mean() > 0.85
    assert get_corrected_counts(denoised_dataset)[entry_indices].sum() > 0.9 * tissue.true_counts[entry_indices].sum()
    assert compute_neighbour_agreement(latent, tissue.sections)[tissue.type_codes != TYPE_C].mean() < 0.6


def test_condition_effect_is_retained_when_conditions_are_declared(library):
    def downregulate_markers(rates, type_codes, section_codes):
        rates[section_codes >= 3, 6:8] *= 0.1  # two markers that only type C expresses

    tissue = simulate_tissue(2400, n_sections=6, modify_rates=downregulate_markers)
    conditions = np.where(tissue.sections >= "s3", "treated", "control")
    dataset = add_and_denoise(library, tissue.to_imported_dataset({"condition": conditions}, condition="condition"))
    is_type_c = tissue.type_codes == TYPE_C
    assert compute_neighbour_agreement(get_latent(dataset)[is_type_c], conditions[is_type_c]).mean() > 0.85
    assert_ground_truth_recovered(dataset, tissue)


def test_uncontaminated_counts_are_retained(library):
    tissue = simulate_tissue(transcript_std=1.0, background_fraction=0.002)
    corrected_counts = get_corrected_counts(add_and_denoise(library, tissue.to_imported_dataset()))
    assert np.minimum(corrected_counts, tissue.true_counts).sum() > 0.97 * tissue.true_counts.sum()


@pytest.mark.parametrize(
    ("simulation_options", "task_options"),
    [({"n_dimensions": 3, "transcript_std": 2.6}, {}), ({}, {"likelihood": "poisson"}), ({"n_genes": 20}, {})],
    ids=["3D", "Poisson", "20 genes"],
)
def test_fit_recovers_ground_truth_in_other_settings(library, simulation_options, task_options):
    tissue = simulate_tissue(**simulation_options)
    assert_ground_truth_recovered(add_and_denoise(library, tissue.to_imported_dataset(), **task_options), tissue)


def test_subgraph_sampling_matches_full_graph_training(library, denoised_dataset, tissue, monkeypatch):
    monkeypatch.setattr(training_data, "MAX_SUBGRAPH_ENTRIES", 300_000)
    scores = score_fit(add_and_denoise(library, tissue.to_imported_dataset()), tissue)
    assert scores == pytest.approx(score_fit(denoised_dataset, tissue), abs=0.03)


def test_fit_is_reproducible_and_reports_progress(library):
    dataset, updates = library.add_dataset(simulate_tissue(300).to_imported_dataset(), "tissue"), []
    output, repeated_output = (Denoise().run(dataset, Progress(updates.append)) for _ in range(2))
    np.testing.assert_equal(get_output_arrays(output), get_output_arrays(repeated_output))
    assert not np.allclose(Denoise(seed=1).run(dataset, Progress()).latent_mean, output.latent_mean, atol=0.01)
    first_run_updates = updates[: len(updates) // 2]
    losses = [update.loss for update in first_run_updates if update.loss is not None]
    assert np.mean(losses[-5:]) < losses[0]
    assert (np.diff([update.fraction for update in first_run_updates]) > -1e-9).all()


def test_fit_is_invariant_to_similarity_transforms_and_section_names(library, denoised_dataset, tissue):
    positions, is_in_second_section = 0.37 * tissue.positions, tissue.sections == "s1"
    positions[is_in_second_section] = positions[is_in_second_section] @ [[0.6, 0.8], [-0.8, 0.6]] + [900, -400]
    transformed_tissue = replace(tissue, positions=positions, sections=np.where(is_in_second_section, "a", "z"))
    dataset = add_and_denoise(library, transformed_tissue.to_imported_dataset())
    assert score_fit(dataset, tissue) == pytest.approx(score_fit(denoised_dataset, tissue), abs=0.002)
    assert np.abs(get_corrected_counts(dataset) - get_corrected_counts(denoised_dataset)).mean() < 0.002


def test_low_count_cells_are_flagged_and_get_estimates(library):
    tissue, rng = simulate_tissue(), np.random.default_rng(0)
    capture_rates = np.where(rng.random((len(tissue.type_codes), 1)) < 0.3, 0.1, 1)
    capture_rates[:5] = 0
    true_counts = rng.binomial(tissue.true_counts, capture_rates)
    contaminating_counts = rng.binomial(tissue.counts - tissue.true_counts, capture_rates)
    tissue = replace(tissue, true_counts=true_counts, counts=true_counts + contaminating_counts)
    dataset, library_sizes = add_and_denoise(library, tissue.to_imported_dataset()), tissue.counts.sum(axis=1)
    np.testing.assert_array_equal(dataset.get_column("resolvi_shallow").series, library_sizes < 20)
    np.testing.assert_array_equal(np.isnan(get_latent(dataset)[:, 0]), library_sizes == 0)
    np.testing.assert_array_equal(np.isnan(get_source_fractions(dataset)[:, 0]), library_sizes == 0)
    low_count_scores = score_fit(dataset, tissue, np.flatnonzero((library_sizes > 0) & (library_sizes < 20)))
    assert low_count_scores["type_agreement"] > 0.44  # random labels score 0.23
    assert low_count_scores["expression_error"] < 0.3
    assert score_fit(dataset, tissue, np.flatnonzero(library_sizes >= 20))["relative_l1_error"] < 0.85


def test_fit_handles_tiny_sections_and_missing_or_duplicate_coordinates(library):
    tissue = simulate_tissue()
    tissue.sections[:6] = ["x", "y", "y", "z", "z", "z"]
    tissue.positions[10:13], tissue.positions[20:40:2] = np.nan, tissue.positions[20]
    dataset = add_and_denoise(library, tissue.to_imported_dataset())
    fractions, isolated_cell_indices = get_source_fractions(dataset), [0, 10, 11, 12]
    assert np.isfinite(fractions).all()
    assert (fractions[isolated_cell_indices, 1] < 1e-5).all()
    assert compute_neighbour_agreement(get_latent(dataset), tissue.type_codes)[:13].mean() > 0.8
    assert_ground_truth_recovered(dataset, tissue, slice(40, None))


def test_unmeasured_genes_are_not_treated_as_zeros(library):
    tissue = simulate_tissue()
    gene_panel_masks, is_in_second_section = np.arange(50) < [[50], [38]], tissue.sections == "s1"
    tissue.counts[is_in_second_section, 38:] = tissue.true_counts[is_in_second_section, 38:] = 0
    dataset = add_and_denoise(
        library, set_gene_panels(tissue.to_imported_dataset(), gene_panel_masks, is_in_second_section)
    )
    np.testing.assert_array_equal(np.isnan(dataset.get_layer("generated").get_gene_values(45)), is_in_second_section)
    assert compute_neighbour_agreement(get_latent(dataset), tissue.sections).mean() < 0.6
    assert_ground_truth_recovered(dataset, tissue)


@pytest.mark.parametrize("is_continuous", [False, True], ids=["categorical", "continuous"])
def test_covariate_is_removed_from_the_latent_space(library, is_continuous):
    is_in_second_run = np.random.default_rng(2).random(1600) < 0.5

    def add_run_effect(rates, type_codes, section_codes):
        rates[is_in_second_run, 20:32] *= 4

    tissue = simulate_tissue(modify_rates=add_run_effect)
    imported = tissue.to_imported_dataset(
        {"run": is_in_second_run.astype(float) if is_continuous else is_in_second_run}
    )
    unadjusted_dataset = add_and_denoise(library, imported, "unadjusted")
    adjusted_dataset = add_and_denoise(library, imported, "adjusted", covariates=("run",))
    assert compute_neighbour_agreement(get_latent(unadjusted_dataset), is_in_second_run).mean() > 0.85
    assert (
        compute_neighbour_agreement(get_latent(adjusted_dataset), is_in_second_run).mean() < 0.66
    )  # perfect mixing scores 0.5
    assert score_fit(adjusted_dataset, tissue)["expression_error"] < 0.1
    if is_continuous:
        query_imported = simulate_tissue(300, n_sections=1, seed=3).to_imported_dataset()
        query = add_and_denoise(library, query_imported, "query without the covariate", reference="adjusted")
        assert np.isfinite(get_latent(query)).all()
        for layer_name in "corrected", "generated":
            assert np.isfinite(query.get_layer(layer_name).get_gene_values(20)).all()


@pytest.mark.parametrize(
    ("dataset_changes", "options", "message"),
    [
        ({"positions": None, "unit": None}, {}, "needs measured positions"),
        ({"is_counts": False}, {}, "needs raw counts"),
        ({}, {"covariates": ("nothing",)}, "no column 'nothing'"),
        ({}, {"batch": "barcode"}, "too many for batches"),
        ({}, {"label": "cell_type"}, "Use labels"),
        ({}, {"use_labels": True, "label": "blank"}, "has 0 labels"),
        ({}, {"reference": "tissue"}, "its own reference"),
    ],
)
def test_invalid_input_is_rejected(library, dataset_changes, options, message):
    imported = simulate_tissue(100).to_imported_dataset({"barcode": np.arange(100), "blank": ["Unknown"] * 100})
    with pytest.raises(NichelensError, match=message):
        run(Denoise(**options), library.add_dataset(replace(imported, **dataset_changes), "tissue"))


def test_minimum_cell_count_is_accepted_and_one_less_is_rejected(library):
    tissue = simulate_tissue(20, n_sections=1)
    dataset = add_and_denoise(library, tissue.to_imported_dataset())
    assert get_corrected_counts(dataset).sum() > 0.7 * tissue.true_counts.sum()
    with pytest.raises(NichelensError, match="at least 20 cells"):
        add_and_denoise(library, tissue[:19].to_imported_dataset(), "too small")
