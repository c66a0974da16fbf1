"""The filtered view of a dataset: its arrays, columns, selections, results, history and storage."""

import json
import os
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from nichelens.data.core.filtered_arrays import MAX_CACHED_SUBSETS, FilteredArrays, list_cached_subsets
from nichelens.data.core.group_colours import get_column_colours
from nichelens.data.editing.columns import add_column
from nichelens.data.editing.labelling import label_cells, rename_groups
from nichelens.data.editing.trash import move_to_trash, restore_from_trash
from nichelens.data.maintenance.housekeeping import remove_orphaned_files
from nichelens.data.maintenance.integrity import find_corrupt_entries
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.progress import Progress
from nichelens.models.api import Workspace
from nichelens.models.jobs.job import Job
from nichelens.models.jobs.queue import load_requested_task, submit_task
from nichelens.models.running import run
from nichelens.models.tasks.annotate import Annotate
from nichelens.models.tasks.colocalization import Colocalization
from nichelens.models.tasks.common.denoise_notes import compute_excluded_count_fraction
from nichelens.models.tasks.integrate import Integrate
from tests.builders import build_imported_dataset
from tests.quality.builders import apply_filter, simulate_study


def get_values(dataset, column):
    return dataset.get_column(column).series


@pytest.mark.parametrize("seed", range(5))
def test_view_equals_dense_subset(library, seed):
    rng = np.random.default_rng(seed)
    counts, positions = rng.poisson(0.4, (37, 9)) * (rng.random(9) < 0.8), rng.random((37, 2))
    is_passing = counts.sum(axis=1) >= 3
    dataset = apply_filter(library.add_dataset(build_imported_dataset(counts, positions), "Cells"), min_counts=3)
    layer = dataset.sparse_layer()
    for matrix in layer.by_cell, layer.by_gene:
        np.testing.assert_array_equal(matrix.toarray(), counts[is_passing])
    np.testing.assert_array_equal(layer.by_gene.data, sparse.csc_array(counts[is_passing]).data)
    np.testing.assert_array_equal(dataset.layout().positions, positions[is_passing])
    assert dataset.cell_ids.tolist() == [f"cell{index}" for index in np.flatnonzero(is_passing)]
    assert (dataset.n_cells, dataset.unfiltered.n_cells) == (is_passing.sum(), 37)


def test_excluded_gene_panel_restricts_nothing(library):
    imported = simulate_study()
    panel_indices = (imported.columns["sample"] != "s0").to_numpy(int)
    masks = np.arange(25) >= np.array([[5], [0]])
    imported = replace(imported, gene_panel_masks=masks, cell_panel_indices=panel_indices)
    dataset = apply_filter(library.add_dataset(imported, "Study"), ("sample", "s0"))
    assert dataset.sparse_layer().gene_panels.is_measured.all()
    assert np.isfinite(dataset.get_layer().get_gene_values(0)).all()


def test_excluded_groups_vanish_and_others_keep_their_colours(study):
    dataset = apply_filter(study, ("cell_type", "Type 0"), ("condition", "control"))
    assert dataset.sections.names == ("s4", "s5", "s6", "s7")
    assert dataset.conditions.names == ("treated",)
    colours = get_column_colours(study)
    assert get_column_colours(dataset) == {name: colours[name] for name in ("Type 1", "Type 2")}


def test_command_adds_up_rules_and_removes_one(study, library, run_command):
    totals, samples = study.sparse_layer().cell_totals, get_values(study, "sample")
    run_command("filter", "Study", "--min-counts", 60)
    run_command("filter", "Study", "--exclude", "section=S2", "--reason", "torn")
    output = run_command("filter", "Study", "--min-counts", 55)
    n_passing = ((totals >= 55) & (samples != "s2")).sum()
    assert library.dataset("Study").n_cells == n_passing
    assert f"{n_passing} of 960 cells" in output
    assert f"{n_passing} of 960 cells" in run_command("list")
    assert library.dataset("Study").describe_filter() == (
        f"Quality control excluded {960 - n_passing} of 960 cells ({(960 - n_passing) / 9.6:.3g}%) and retained "
        f"{n_passing}: {(totals < 55).sum()} with fewer than 55 counts; {(samples == 's2').sum()} with sample 's2' "
        "(torn). Some cells met several criteria."
    )
    history = library.dataset("Study").manifest.history
    assert "sample=s2" in run_command("filter", "Study")
    run_command("filter", "Study", "--exclude", "sample=s2")
    assert library.dataset("Study").manifest.history == history, "neither call changes anything"
    run_command("undo", "Study", "--edit", history[1].id)
    assert library.dataset("Study").n_cells == (totals >= 55).sum()
    assert "has no filter" in run_command("filter", "Study", "--remove", "min-counts")
    assert library.dataset("Study").n_cells == 960


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--min-counts", "1e6"], "would exclude all 960 cells"),
        (["--min-counts", "nan"], "finite number"),
        (["--max-mito-fraction", "0.2"], "no counts of mitochondrial genes"),
        (["--exclude", "sample"], "COLUMN=VALUE"),
        (["--exclude", "slide=1"], "has no column 'slide'"),
        (["--exclude", "sample=s9"], "has no value 's9'"),
        (["--exclude-selection", "abc"], "no selection"),
        (["--remove", "min-genes"], "has no rule 'min-genes'"),
        (["--reason", "torn"], "needs a threshold"),
    ],
)
def test_invalid_filter_is_refused(study, library, run_command, arguments, message):
    assert message in run_command("filter", "Study", *arguments, expect_failure=True)
    assert library.dataset("Study").manifest == study.manifest


def test_rule_that_excludes_nothing_keeps_the_results(study):
    key = run(Colocalization(), study).key
    dataset = apply_filter(study, min_counts=1)
    assert dataset.manifest.current_results == {"colocalization": key}
    assert Colocalization().compute_key(dataset) == key
    assert "excluded 0 of 960" in dataset.describe_filter()


def test_results_are_suspended_and_return_with_their_filter(study, library, run_command):
    choice = run(Integrate(integrate=False), study, replace_current=False)
    library.make_current(study, choice)
    unfiltered_key = run(Colocalization(), study).key
    assert "Dropped: " in run_command("filter", "Study", "--min-counts", 55)
    assert library.dataset("Study").manifest.current_results == {"integrate": choice.key}
    filtered_key = run(Colocalization(), library.dataset("Study")).key
    assert filtered_key != unfiltered_key
    assert "Restored: " in run_command("undo", "Study")
    assert library.dataset("Study").manifest.current_results["colocalization"] == unfiltered_key
    assert apply_filter(study, min_counts=55).manifest.current_results["colocalization"] == filtered_key


def test_edit_from_a_view_of_equally_many_other_cells_is_refused(library):
    columns = {"half": pd.Categorical(["a", "b"] * 10)}
    dataset = library.add_dataset(build_imported_dataset(np.ones((20, 3)), columns=columns), "Cells")
    first = apply_filter(dataset, ("half", "a"))
    second = apply_filter(dataset, ("half", "b"), is_cleared=True)
    assert first.get_layer().fingerprint != second.get_layer().fingerprint
    with pytest.raises(NichelensError, match="no longer the one of this view"):
        add_column(first, "score", pd.Series(np.arange(10)))


def test_labels_survive_changes_of_the_filter(study):
    types, is_s0 = get_values(study, "cell_type"), get_values(study, "sample") == "s0"
    dataset = apply_filter(study, ("sample", "s0"), ("cell_type", "Type 1"))
    dataset, column = rename_groups(dataset, "cell_type", {"Type 0": "Tumour"})
    dataset = label_cells(dataset, column, "Edge", dataset.layout().positions[:, 0] > 290)
    dataset = label_cells(dataset, "marks", "All", np.ones(dataset.n_cells, bool))
    is_passing, dataset = dataset.pass_mask.is_passing, apply_filter(dataset, is_cleared=True)
    is_edge = (study.layout().positions[:, 0] > 290) & ~is_s0
    assert (
        get_values(dataset, column).tolist()
        == types.astype(str).replace("Type 0", "Tumour").mask(is_edge, "Edge").tolist()
    )
    np.testing.assert_array_equal(get_values(dataset, "marks").notna(), is_passing)


@pytest.mark.parametrize("values", [[3, 1], [0.5, np.nan], [True, False], ["x", "y"], pd.Categorical([3, 1])])
def test_replaced_column_retains_the_values_of_excluded_cells(study, values):
    old, new = (pd.Series(values).iloc[np.full(960, index)].reset_index(drop=True) for index in range(2))
    dataset = apply_filter(add_column(study, "value", old), ("sample", "s0"))
    is_passing = dataset.pass_mask.is_passing
    dataset = add_column(dataset, "value", new[is_passing], replace=True)
    dataset = add_column(dataset, "added", old[is_passing])
    pd.testing.assert_series_equal(
        get_values(dataset.unfiltered, "value"), new.where(is_passing, old), check_names=False, check_categorical=False
    )
    assert dataset.get_column("added").kind == dataset.get_column("value").kind
    np.testing.assert_array_equal(get_values(dataset.unfiltered, "added").notna(), is_passing)


def test_join_and_change_of_kind_cover_excluded_cells(study, library, run_command, tmp_path):
    apply_filter(study, ("sample", "s0"))
    pd.DataFrame({"cell_id": study.cell_ids, "rank": np.arange(960) % 3})[::-1].to_csv(tmp_path / "t.csv", index=False)
    run_command("join", "Study", tmp_path / "t.csv")
    run_command("edit", "Study", "--categorical", "rank")
    dataset = library.dataset("Study")
    assert dataset.n_cells < 960
    np.testing.assert_array_equal(dataset.unfiltered.get_labels("rank").codes, np.arange(960) % 3)


def test_selection_names_the_same_cells_under_every_filter(study):
    mask = np.arange(960) % 7 == 0
    fingerprint, dataset = study.create_selection(mask).fingerprint, apply_filter(study, ("sample", "s0"))
    expected_ids = study.cell_ids[mask & (get_values(study, "sample") != "s0")]
    passing_mask = dataset.get_selection(fingerprint).mask
    assert dataset.cell_ids[passing_mask].equals(expected_ids)
    assert study.cell_ids[study.get_selection(dataset.create_selection(passing_mask).fingerprint).mask].equals(
        expected_ids
    )
    excluded = study.create_selection((get_values(study, "sample") == "s0").to_numpy())
    with pytest.raises(NichelensError, match="excludes every selected cell"):
        dataset.get_selection(excluded.fingerprint)


def test_python_filter_adds_selections_and_lists_excluded_cells(study, library):
    atlas = Workspace(library.directory, quiet=True)["Study"]
    atlas.filter(exclude={"sample": ["s0", "s1"]}, max_area=80)
    for cell_id in atlas.cells().index[:2]:
        rules = atlas.filter(exclude_selection=pd.Series(True, [cell_id]), reason="fold")
    assert rules.index.tolist() == ["max-area", "sample=s0", "sample=s1", "selection", "selection #2"]
    cells = atlas.cells(include_excluded=True)
    assert cells.index[cells["qc_pass"]].equals(atlas.cells().index)
    assert (cells["qc_reason"] == "excluded in a manual selection (fold)").sum() == 2
    assert atlas.filter(clear=True).empty
    assert len(atlas.cells()) == 960


def test_filter_of_a_reference_suspends_the_fit_and_is_in_its_methods(study, library):
    reference = library.add_dataset(simulate_study(300, spatial=False, seed=1), "Reference")
    first_fit = run(Annotate(reference="Reference"), study)
    reference = apply_filter(reference, ("cell_type", "Type 2"))
    assert library.dataset("Study").manifest.current_results == {}
    fit = run(Annotate(reference="Reference"), library.dataset("Study"))
    assert "Type 2" not in fit.get_column("predicted_label").groups.names
    assert "of 300 cells of Reference" in fit.metadata.methods
    assert reference.with_filter_of(first_fit).n_cells == 300
    assert apply_filter(reference, is_cleared=True).with_filter_of(fit).n_cells == reference.n_cells
    assert library.dataset("Study").manifest.current_results == {"annotate": first_fit.key}


def test_filter_during_a_run_repeats_a_fit_and_discards_an_analysis(study, library):
    library.add_dataset(simulate_study(300, spatial=False, seed=1), "Reference")

    def create_interrupting_progress(section):
        return Progress(lambda update: apply_filter(study, ("sample", section)))

    fit = run(Annotate(reference="Reference"), study, create_interrupting_progress("s0"))
    dataset = library.dataset("Study")
    assert dataset.get_current_result("annotate").key == fit.key
    assert len(fit.get_column("predicted_label").series) == dataset.n_cells < 960
    run(Colocalization(), dataset, create_interrupting_progress("s1"))
    assert library.dataset("Study").manifest.current_results == {}


@pytest.mark.parametrize("replace_current", [False, True])
def test_queued_job_has_the_filter_of_its_page_or_the_latest(study, library, monkeypatch, replace_current):
    monkeypatch.setattr("nichelens.models.jobs.launchers.local.LocalProcess.launch", lambda *arguments: {})
    submitted = apply_filter(study, ("sample", "s0"))
    job = submit_task(Colocalization(), submitted, replace_current=replace_current)
    latest = apply_filter(study, ("sample", "s1"))
    _, dataset = load_requested_task(library, Job(job.directory))
    assert dataset.n_cells == (latest if replace_current else submitted).n_cells


def test_library_format_changes_with_the_first_filter(study, library):
    assert json.loads(library.paths.marker.read_text()) == {"format": 1}
    apply_filter(study, ("sample", "s0"))
    assert json.loads(library.paths.marker.read_text()) == {"format": 2}


def test_cache_is_rebuilt_bounded_checked_and_cleaned(study, library):
    for index in range(MAX_CACHED_SUBSETS + 1):
        dataset = apply_filter(study, ("sample", f"s{index}"))
    expected, directory = dataset.sparse_layer().by_cell.toarray(), dataset.paths.subsets / dataset.filter_fingerprint
    assert len(list_cached_subsets(dataset.paths.subsets)) == MAX_CACHED_SUBSETS
    (directory / "by_gene_values.npy").unlink()
    assert [entry.path for entry in find_corrupt_entries(library)] == [directory]
    for _ in range(2):
        _, by_gene = FilteredArrays(dataset.directory, dataset.pass_mask).read_raw_matrices()
        np.testing.assert_array_equal(by_gene.toarray(), expected)
        shutil.rmtree(directory)
    FilteredArrays(dataset.directory, dataset.pass_mask).read_raw_matrices()
    for subset_directory in list_cached_subsets(dataset.paths.subsets):
        os.utime(subset_directory, (0, 0))
    remove_orphaned_files(library)
    assert list_cached_subsets(dataset.paths.subsets) == [directory]
    assert not any(path.stat().st_mode & 0o077 for path in dataset.directory.rglob("*"))
    move_to_trash(dataset)
    assert restore_from_trash(library, "Study")[0].n_cells == dataset.n_cells
    (dataset.paths.filters / f"{dataset.filter_fingerprint}.npy").unlink()
    assert [entry.path for entry in find_corrupt_entries(library)] == [dataset.directory]


def test_excluded_sources_of_leakage_are_counted_within_fitted_sections(study):
    totals, is_fitted = study.sparse_layer().cell_totals, get_values(study, "sample") != "s0"
    assert compute_excluded_count_fraction(apply_filter(study, ("sample", "s0"))) == 0
    expected = totals[is_fitted & (get_values(study, "cell_type") == "Type 1")].sum() / totals[is_fitted].sum()
    assert compute_excluded_count_fraction(apply_filter(study, ("cell_type", "Type 1"))) == pytest.approx(expected)
