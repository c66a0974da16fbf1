"""Label transfer recovers planted types and proportions, and reports when it cannot."""

import numpy as np
import pandas as pd
import pytest

from nichelens.data.core.groups import Groups
from nichelens.data.editing.columns import add_column
from nichelens.data.editing.transactions import Proposal, commit_edit
from nichelens.data.editing.units import change_position_scale
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.spot_tables import list_deconvolved_spots
from nichelens.models.alignment.agreement import Agreement as AlignmentAgreement
from nichelens.models.annotation import pipeline
from nichelens.models.annotation.output import UNASSIGNED_NAME, AnnotateOutput
from nichelens.models.annotation.output_assembly import build_cell_table
from nichelens.models.annotation.transfer import LabelPrediction
from nichelens.models.api import Workspace
from nichelens.models.running import run
from nichelens.models.tasks.agreement import Agreement, AgreementOutput
from nichelens.models.tasks.annotate import Annotate
from nichelens.models.tasks.annotate_report import AnnotateReport
from tests.annotation.builders import (
    N_GENES,
    TYPE_NAMES,
    add_query,
    add_reference,
    add_spots,
    read_cells,
    sample_profiles,
    simulate_counts,
)
from tests.builders import build_imported_dataset


def annotate_cells(query, **options):
    """Return the output, and the query's columns with `is_correct` added."""
    output = AnnotateOutput.from_result(run(Annotate(**{"reference": "reference"} | options), query))
    cells = read_cells(query)
    return output, cells.assign(is_correct=cells["predicted_label"] == cells["truth"])


@pytest.mark.parametrize("type_sizes", [(400, 150, 80, 40, 30, 0), (0, 0, 300, 0, 30, 0), (60,) * 6])
def test_types_are_recovered_in_any_mix(library, type_sizes):
    add_reference(library)
    output, cells = annotate_cells(add_query(library, type_sizes))
    assert cells.groupby("truth")["is_correct"].mean().min() > 0.9
    assert output.agreement.level == "strong"


def test_probabilities_are_calibrated_on_a_shallow_query(library):
    add_reference(library, (200,) * 6)
    _, cells = annotate_cells(add_query(library, (600, 500, 400, 300, 200, 100), depth=8))
    cells = cells.dropna(subset="predicted_label")
    bins = cells.groupby(pd.qcut(cells["predicted_label_probability"], 4), observed=True)
    assert 0.5 < cells["is_correct"].mean() < 0.9
    np.testing.assert_allclose(bins["predicted_label_probability"].mean(), bins["is_correct"].mean(), atol=0.12)


def test_rare_type_survives_subsampling_of_the_reference(library, monkeypatch):
    monkeypatch.setattr(pipeline, "MAX_REFERENCE_CELLS", 400)
    add_reference(library, (3000, 1000, 300, 100, 10, 2))
    output, cells = annotate_cells(add_query(library))
    assert cells.groupby("truth")["is_correct"].mean()["Endo"] > 0.8
    assert output.type_table.set_index("label")["n_reference_cells"]["Astro"] == 1000
    assert any(note.startswith("'Ependymal' could not be transferred") for note in output.notes)


def test_two_hundred_types_are_separated(library):
    profiles = sample_profiles(n_types=200)
    add_reference(library, (8,) * 200, profiles=profiles)
    assert annotate_cells(add_query(library, (5,) * 200, profiles=profiles, depth=150))[1]["is_correct"].mean() > 0.9


@pytest.mark.parametrize("is_unlabelled", [False, True])
def test_type_that_the_reference_lacks_or_does_not_label_is_unassigned(library, is_unlabelled):
    reference = add_reference(library, (100, 100, 100 * is_unlabelled, 100, 100, 100))
    add_column(reference, "partial", pd.Series(pd.Categorical(read_cells(reference)["truth"].replace("Oligo", None))))
    query = add_query(library)
    output, cells = annotate_cells(query, reference_label="partial")
    is_missing = cells["truth"] == "Oligo"
    assert cells["predicted_label"][is_missing].isna().mean() > 0.8
    assert cells["is_correct"][~is_missing].mean() > 0.95
    assert (cells["predicted_label_probability"][cells["predicted_label"].isna()] == 0).all()
    unassigned_markers = output.type_table.set_index("label")["markers"][UNASSIGNED_NAME].split(", ")
    profiles = sample_profiles()
    assert (profiles[2] > 2 * np.median(profiles, axis=0))[[int(name[4:]) for name in unassigned_markers]].all()
    assert annotate_cells(query, reference_label="partial", assign_all=True)[1]["predicted_label"].notna().all()


def test_unrelated_reference_is_rejected(library):
    add_reference(library, profiles=sample_profiles(seed=9))
    output, cells = annotate_cells(add_query(library))
    assert "do not match" in output.notes[0]
    assert cells["predicted_label"].isna().all()


@pytest.mark.parametrize(("score", "is_assigned"), [(0.19, False), (0.35, True)])
def test_inconclusive_agreement_assigns_labels_only_above_chance(score, is_assigned):
    agreement = AlignmentAgreement(score=score, null_std=0.17, n_genes=25)
    assert agreement.level == "inconclusive"
    labels, probabilities = Groups(np.arange(2), ("a", "b")), np.full(2, 0.9, np.float32)
    prediction = LabelPrediction(labels, probabilities, None, np.zeros(2, bool), agreement, np.zeros(2))
    table = build_cell_table(prediction, np.arange(2), 2, min_probability=0, assign_all=False)
    assert table["predicted_label"].notna().tolist() == [is_assigned] * 2


def test_rejected_spots_have_no_proportions(library):
    add_reference(library, profiles=sample_profiles(seed=9))
    run(Annotate(reference="reference"), spots := add_spots(library)[0])
    assert list(read_cells(spots)) == ["sample", "predicted_label", "predicted_label_probability"]
    assert not list_deconvolved_spots(library.list_datasets())


def test_labels_depend_on_the_value_scale_of_the_reference_and_not_on_its_unit(library):
    reference = add_reference(library, spatial=True)
    result = run(Annotate(reference="reference"), add_query(library))
    commit_edit(reference, lambda latest: Proposal(change_position_scale(latest, 2)))
    assert library.dataset("query").manifest.current_results == {"annotate": result.key}
    commit_edit(reference, lambda latest: Proposal(latest.with_manifest(scale="scaled")))
    assert not library.dataset("query").manifest.current_results


def test_min_probability_removes_exactly_the_labels_below_it(library):
    add_reference(library)
    query = add_query(library, depth=12)
    cells, filtered_cells = (annotate_cells(query, min_probability=threshold)[1] for threshold in (0, 0.8))
    expected = cells["predicted_label"].where(cells["predicted_label_probability"] >= 0.8)
    assert 50 < expected.count() < cells["predicted_label"].count()
    assert list(filtered_cells["predicted_label"].fillna("")) == list(expected.fillna(""))


@pytest.mark.parametrize("scale", ["counts", "log", "scaled"])
def test_export_has_every_cell_for_any_value_scale(library, scale):
    add_reference(library)
    codes = np.arange(300) % 6
    values = simulate_counts(sample_profiles(), codes, 100, seed=1).astype(np.float32)
    values[0] = 0
    if scale != "counts":
        values = np.log1p(100 * values / np.maximum(values.sum(axis=1, keepdims=True), 1))
    if scale == "scaled":
        values = (values - values.mean(axis=0)) / values.std(axis=0)
    imported = build_imported_dataset(values, is_counts=scale == "counts")
    assert library.add_dataset(imported, "query").scale == scale
    query = Workspace(library.directory, quiet=True)["query"]
    query.annotate("reference")
    cells = query.to_anndata().obs
    assert cells.iloc[0][["predicted_label", "predicted_label_probability"]].isna().all()
    assert (cells["predicted_label"].astype(object) == TYPE_NAMES[codes]).mean() > 0.9
    assert cells["predicted_label_probability"][1:].between(0, 1).all()


def test_report_matches_pandas_and_lists_planted_markers(library):
    add_reference(library)
    query = add_query(library, depth=20)
    _, cells = annotate_cells(query)
    report = run(AnnotateReport(), library.dataset("query"))
    expected = cells.fillna({"predicted_label": UNASSIGNED_NAME}).groupby(["truth", "predicted_label"]).size()
    assert report.table("confusion").set_index(["group", "label"])["n_cells"].to_dict() == expected.to_dict()
    profiles, types = sample_profiles(), report.table().set_index("label")
    for code, name in enumerate(TYPE_NAMES[:3]):
        planted = {f"Gene{index}" for index in np.flatnonzero(profiles[code] > 2 * profiles.min(axis=0))}
        assert set(f"{types['markers'][name]}, {types['reference_markers'][name]}".split(", ")) <= planted
        assert types["n_cells"][name] == (cells["predicted_label"] == name).sum()


def test_spots_get_proportions_that_serve_as_a_spot_table(library):
    add_reference(library)
    (spots, expected), tissue = add_spots(library), add_query(library)
    with pytest.raises(NichelensError, match="spots, which has no proportions"):
        Agreement.from_arguments(tissue, spots="spots")
    run(Annotate(reference="reference"), spots)
    cells = read_cells(spots)
    proportions = cells[[f"proportion_{name}" for name in TYPE_NAMES]].set_axis(TYPE_NAMES, axis=1)
    assert (proportions - expected).abs().sum(axis=1).mean() / 2 < 0.1
    np.testing.assert_allclose(proportions.sum(axis=1), 1, atol=1e-5)
    assert (cells["predicted_label"] == proportions.idxmax(axis=1)).all()
    output = AgreementOutput.from_result(run(Agreement.from_arguments(tissue, spots="spots", by="section"), tissue))
    correlations = output.pair_table.pivot(index="a", columns="b", values="other_correlation")
    section_proportions = proportions.loc[cells["sample"] == "all", correlations.columns]
    shares = section_proportions.div(section_proportions.sum(axis=1), axis=0)
    np.testing.assert_allclose(correlations, shares.corr(), atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reference": "query"}, "reference is query itself"),
        ({"reference": "single"}, "'truth' of single has 1 type of at least 3 cells"),
        ({"reference": "small"}, "labels 20 cells"),
        ({"reference": "unlabelled"}, "unlabelled has no cell types"),
        ({"reference": "other genes"}, "share 0 measured genes"),
        ({"reference_label": "class"}, "reference has no column 'class'"),
        ({"reference_layer": "corrected"}, "reference has not been denoised"),
    ],
)
def test_invalid_request_raises(library, options, message):
    builders = {
        "single": lambda name: add_reference(library, (50, 2), name),
        "small": lambda name: add_reference(library, (10, 10), name),
        "unlabelled": lambda name: library.add_dataset(build_imported_dataset(np.ones((40, N_GENES))), name),
        "other genes": lambda name: library.add_dataset(
            build_imported_dataset(np.ones((40, 2)), None, {"type": pd.Categorical([*"AB"] * 20)}, "XY", label="type"),
            name,
        ),
        "reference": lambda name: add_reference(library),
        "query": lambda name: None,
    }
    options = {"reference": "reference"} | options
    builders[options["reference"]](options["reference"])
    with pytest.raises(NichelensError, match=message):
        run(Annotate(**options), add_query(library))
