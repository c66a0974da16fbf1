"""The verdict of the denoising QC report, for corrections of known quality and for each kind of labels."""

from dataclasses import fields, replace

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from nichelens.dashboard.commands.tasks import build_task_command
from nichelens.data.runtime.errors import NichelensError
from nichelens.models.resolvi.output import DenoiseOutput, read_fit
from nichelens.models.tasks.denoise_report import MIN_CURRENT_MODEL_VERSION, DenoiseReport
from tests.builders import reorder_by_gene, store_current_result
from tests.forms.helpers import render_url
from tests.resolvi.simulation import CELL_TYPES, TYPE_C, TYPE_D, add_and_denoise, simulate_tissue
from tests.resolvi.test_report import run_report


@pytest.fixture
def add_fit(library, denoised_dataset, tissue):
    """Return a function that adds `imported`, which has the cells of `tissue`, with a given correction."""
    fit = read_fit(denoised_dataset)
    output = DenoiseOutput(**{field.name: getattr(fit, field.name) for field in fields(DenoiseOutput)})
    parameters = denoised_dataset.get_current_result("denoise").parameters

    def add_dataset(corrected, imported=None, version=MIN_CURRENT_MODEL_VERSION, **changes):
        dataset = library.add_dataset(imported or tissue.to_imported_dataset(), "tissue")
        values = corrected[dataset.sparse_layer().by_cell.toarray() > 0].astype(np.float32)
        changes |= {"corrected_values": values, "corrected_values_by_gene": reorder_by_gene(dataset, values)}
        return store_current_result(
            dataset, "denoise", replace(output, **changes), task_version=version, parameters=parameters
        )

    return add_dataset


@pytest.fixture
def ideal_counts(tissue):
    """The raw counts without the markers of other types."""
    return tissue.counts * (tissue.expression > 0)


def test_ideal_correction_is_good(add_fit, ideal_counts):
    report = run_report(add_fit(ideal_counts))
    assert report.verdict.grade == "good"
    assert "optimistic" not in " ".join(report.notes)
    assert "100% of that leakage was removed" in report.notes[0]
    pair = report.leakage_table.set_index(["source", "target"]).loc["D", "C"]
    assert set(pair["markers"].split()) == {"Gene9", "Gene10", "Gene11"}
    rows = report.exposure_table.query("source == 'D' and target == 'C'").groupby("exposure")
    rates = rows["raw_counts"].sum() / rows["total_counts"].first()
    assert rates.iloc[-1] > 5 * rates.iloc[0]
    assert pair["raw_excess"] == pytest.approx(((rates - rates.iloc[0]).clip(0) * rows["total_counts"].first()).sum())


def test_no_correction_is_poor(add_fit, tissue):
    verdict = run_report(add_fit(tissue.counts)).verdict
    assert verdict.grade == "poor"
    assert "left most of the leakage" in verdict.headline
    assert "The most leakage remains from" in verdict.findings[-1]
    assert "--use-labels" in verdict.advice[0]


def test_partial_correction_is_partial(add_fit, tissue, ideal_counts):
    verdict = run_report(add_fit(0.3 * tissue.counts + 0.7 * ideal_counts)).verdict
    assert verdict.grade == "partial"
    assert "70% of that leakage was removed" in verdict.findings[0]


@pytest.mark.parametrize("loss", ["all counts", "one type", "other genes"])
def test_over_removal_is_not_good_although_no_leakage_remains(add_fit, tissue, ideal_counts, loss):
    factors = {
        "all counts": 0.6,
        "one type": np.where(tissue.type_codes == TYPE_D, 0.4, 1)[:, None],
        "other genes": np.arange(ideal_counts.shape[1]) < 12,
    }
    report = run_report(add_fit(ideal_counts * factors[loss]))
    assert report.summary_table.set_index("measure")["after"]["leakage_removed"] == 1
    assert report.verdict.grade == "poor"
    assert "too much of the cells' own expression" in report.verdict.headline
    assert loss != "one type" or "retained least in D (40%)" in report.notes[0]


def test_type_with_only_traces_of_markers_is_not_graded(add_fit, tissue):
    is_mixed, counts = np.arange(len(tissue.counts)) < 100, tissue.counts.copy()
    counts[is_mixed] = counts.mean(axis=0) // 2 + 1  # a mixture of all types, which has no abundant gene of its own
    counts[:, 12:] = 0
    counts[:40, 12] = 1
    corrected = np.where(np.arange(counts.shape[1]) == 12, 0, counts)
    labels = np.where(is_mixed, "Mixed", CELL_TYPES[tissue.type_codes])
    report = run_report(add_fit(corrected, replace(tissue, counts=counts).to_imported_dataset({"cell_type": labels})))
    assert report.own_marker_table.set_index("label").loc["Mixed", ["kept_share", "is_reliable"]].tolist() == [0, False]
    assert report.summary_table.set_index("measure")["after"]["worst_type_markers_retained"] == 1


def test_previous_model_is_advised_to_refit(add_fit, tissue):
    assert "earlier version" in run_report(add_fit(tissue.counts, version=2)).verdict.advice[0]


def test_previous_model_is_not_advised_to_refit_a_good_correction(add_fit, ideal_counts):
    assert "earlier version" not in " ".join(run_report(add_fit(ideal_counts, version=2)).notes)


def test_training_labels_are_a_caveat(add_fit, tissue):
    verdict = run_report(add_fit(tissue.counts, label_names=list(CELL_TYPES))).verdict
    assert "sees what trained it" in verdict.caveats[0]
    assert "--use-labels" not in " ".join(verdict.advice)


@pytest.mark.parametrize(("fraction", "grade"), [(1, "clean"), (0.85, "partial"), (0.5, "poor")])
def test_tissue_without_leakage_is_graded_by_retention(add_fit, tissue, fraction, grade):
    rng = np.random.default_rng(0)
    counts = tissue.true_counts + rng.negative_binomial(0.05, 0.25, tissue.counts.shape)  # overdispersed background
    dataset = add_fit(fraction * counts, replace(tissue, counts=counts).to_imported_dataset())
    verdict = run_report(dataset).verdict
    assert (verdict.grade, verdict.has_leakage) == (grade, False)
    assert "own-markers" in render_url(dataset.library, "train").figures


def test_spots_are_not_graded(add_fit, tissue, ideal_counts):
    verdict = run_report(add_fit(ideal_counts, replace(tissue.to_imported_dataset(), observation_type="spots"))).verdict
    assert (verdict.grade, verdict.has_leakage) == ("unknown", False)
    assert "These are spots" in verdict.findings[0]


def test_partial_labels_are_a_caveat(add_fit, tissue, ideal_counts):
    labels = np.where(np.arange(len(tissue.counts)) % 3 == 0, "Unknown", CELL_TYPES[tissue.type_codes])
    verdict = run_report(add_fit(ideal_counts, tissue.to_imported_dataset({"cell_type": labels}))).verdict
    assert verdict.grade == "good"
    assert "33% of the cells have no label" in verdict.caveats[0]


def test_sparse_labels_are_advised_to_use_clusters_and_that_works(add_fit, tissue, ideal_counts):
    labels = np.where(np.arange(len(tissue.counts)) < 60, CELL_TYPES[tissue.type_codes], "Unknown")
    dataset = add_fit(ideal_counts, tissue.to_imported_dataset({"cell_type": labels}))
    verdict = run_report(dataset).verdict
    assert verdict.grade == "unknown"
    assert "'marker_cluster'" in verdict.advice[0]
    assert "leakage" in render_url(dataset.library, "train", types="marker_cluster").figures


@pytest.mark.parametrize("role", [None, "cell_type"])
def test_dataset_without_labels_is_scored_on_clusters(add_fit, tissue, ideal_counts, role):
    columns = {"cell_type": np.full(len(tissue.counts), "Unknown")}
    dataset = add_fit(ideal_counts, tissue.to_imported_dataset(columns, label=role))
    report = run_report(dataset)
    assert (report.verdict.grade, report.label_column) == ("good", "marker_cluster")
    assert "are clusters of" in report.verdict.caveats[0]
    assert report.leakage_table["source"].str.contains("Gene").all()
    if role:
        with pytest.raises(NichelensError, match="'cell_type' labels no cell"):
            run_report(dataset, types="cell_type")


def test_tiny_dataset_is_not_graded_on_leakage(library):
    dataset = add_and_denoise(library, simulate_tissue(24, n_sections=1).to_imported_dataset())
    report = run_report(dataset)
    assert report.verdict.grade == "unknown"
    assert report.leakage_table is None
    assert "leakage" not in render_url(library, "train").figures


def test_command_prints_the_verdict_and_writes_the_pairs(add_fit, tissue, library, tmp_path):
    corrected = tissue.counts * np.where(tissue.type_codes == TYPE_C, 0.9, 1)[:, None]
    add_fit(corrected)
    path = tmp_path / "pairs.csv"
    arguments = ["tissue", "--table", "leakage", "--out", str(path), "--library", str(library.directory)]
    assert "The correction left most" in CliRunner().invoke(build_task_command(DenoiseReport), arguments).stderr
    pairs = pd.read_csv(path)
    np.testing.assert_allclose(pairs["removed_share"], np.where(pairs["target"] == "C", 0.1, 0), atol=1e-5)
