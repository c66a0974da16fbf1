"""An undo or an inverse edit restores the earlier state, including its results."""

import shlex

import numpy as np
import pandas as pd
import pytest

from nichelens.data.editing import history
from nichelens.data.editing.columns import add_column
from nichelens.data.editing.history import get_editable_state, list_history
from nichelens.data.maintenance.stored_results import list_stored_results
from nichelens.models.running import run
from nichelens.models.tasks.colocalization import Colocalization
from nichelens.models.tasks.niches import Niches
from tests.editing.helpers import get_current_results, perform_action, save_form, store_fit

# The arguments of each edit, and those of its inverse.
REVERSIBLE_EDITS = [
    (["--section", "slide"], ["--section", "sample"]),
    (["--section", ""], ["--section", "sample"]),
    (["--um-per-unit", 0.3], ["--um-per-unit", 1]),
    (["--um-per-unit", 0], ["--um-per-unit", 1]),
    (["--values", "linear"], ["--values", "counts"]),
    (["--label", "lineage"], ["--label", "cell_type"]),
    (["--missing-label", "Type 1"], ["--real-label", "Type 1"]),
]


def list_removable_keys(library):
    return {result.key for result in list_stored_results(library) if result.is_removable(0)}


@pytest.mark.parametrize(("edit", "inverse"), REVERSIBLE_EDITS)
def test_inverse_edit_restores_results(library, run_command, tissue, edit, inverse):
    run(Colocalization(), tissue)
    expected = get_current_results(library)
    run_command("edit", "Tissue", *edit)
    assert get_current_results(library) != expected
    assert "Restored: " in run_command("edit", "Tissue", *inverse)
    assert get_current_results(library) == expected


@pytest.mark.parametrize("seed", range(3))
def test_repeated_undo_restores_every_earlier_state(library, run_command, tissue, seed):
    edits = [arguments for pair in REVERSIBLE_EDITS for arguments in pair] + [
        ["--description", "Stripes"],
        ["--condition", "group", "--replicate", "sample"],
        ["--categorical", "area"],
    ]
    run(Colocalization(), tissue)
    states = []
    for index in np.random.default_rng(seed).integers(len(edits), size=10):
        state = get_editable_state(library.dataset("Tissue")), get_current_results(library)
        if "To undo this" in run_command("edit", "Tissue", *edits[index]):
            states.append(state)
    assert len(states) > 3
    for expected in reversed(states):
        run_command("undo", "Tissue")
        assert (get_editable_state(library.dataset("Tissue")), get_current_results(library)) == expected
    assert "has no edit to undo" in run_command("undo", "Tissue", expect_failure=True)


def test_fit_stays_suspended_until_every_input_is_restored(library, run_command, tissue):
    run_command("edit", "Cells", "--section", "slide")
    run_command("edit", "Tissue", "--um-per-unit", 2)
    run_command("undo", "Cells")
    assert library.dataset("Cells").get_current_result("locate") is None
    run_command("undo", "Tissue")
    assert library.dataset("Cells").get_current_result("locate")


def test_each_section_setting_resumes_its_matching_fit(library, run_command, tissue):
    first_key = tissue.get_current_result("denoise").key
    run_command("edit", "Tissue", "--section", "slide")
    second_key = store_fit(library, "Tissue", "denoise").key
    run_command("undo", "Tissue")
    assert library.dataset("Tissue").get_current_result("denoise").key == first_key
    run_command("edit", "Tissue", "--section", "slide")
    assert library.dataset("Tissue").get_current_result("denoise").key == second_key


def test_undo_restores_results_with_their_dependencies(library, run_command, tissue):
    run(Niches(factors=2), tissue)
    run(Colocalization(label="niche"), library.dataset("Tissue"))
    expected = get_current_results(library)
    run_command("edit", "Tissue", "--label", "lineage")
    assert set(library.dataset("Tissue").manifest.current_results) == {"denoise"}
    run_command("undo", "Tissue")
    assert get_current_results(library) == expected


def test_printed_undo_command_reverts_join(library, run_command, tissue, tmp_path):
    table = pd.DataFrame({"cell_id": tissue.cell_ids, "cell_type": ["odd", "even"] * 200, "extra": ["a", "b"] * 200})
    table.to_csv(tmp_path / "labels.csv", index=False)
    output = run_command("join", "Tissue", tmp_path / "labels.csv", "--replace")
    assert "Dropped: the resolVI fit (of Tissue)." in output
    run_command(*shlex.split(output.partition("To undo this: nichelens ")[2]))
    edited_dataset = library.dataset("Tissue")
    assert (get_editable_state(edited_dataset), edited_dataset.manifest.current_results) == (
        get_editable_state(tissue),
        tissue.manifest.current_results,
    )


def test_undo_restores_position_of_deleted_column(library, run_command, tissue):
    run_command("edit", "Tissue", "--delete-column", "slide", "--delete-column", "lineage")
    assert list(library.dataset("Tissue").columns) == ["sample", "cell_type", "group", "area"]
    run_command("undo", "Tissue")
    assert list(library.dataset("Tissue").columns) == list(tissue.columns)


def test_undo_preserves_later_edits_of_other_values(library, client, tissue):
    undo_action = save_form(client, tissue, {"section": "slide"})["undo"]
    save_form(client, tissue, {"condition": "group"})
    perform_action(client, *undo_action, tissue)
    edited_dataset = library.dataset("Tissue")
    assert (edited_dataset.roles.section, edited_dataset.roles.condition) == ("sample", "group")
    assert "undone already" in perform_action(client, *undo_action, tissue)["error"]


def test_undo_is_rejected_after_later_edit_of_same_value(library, client, tissue):
    undo_action = save_form(client, tissue, {"condition": "group"})["undo"]
    save_form(client, library.dataset("Tissue"), {"condition": "slide"})
    assert "a later edit changed the condition" in perform_action(client, *undo_action, tissue)["error"]


def test_undo_is_rejected_if_added_column_has_role(library, run_command, tissue):
    (history_entry,) = list_history(add_column(tissue, "diet", pd.Series(["a", "b"] * 200, dtype="category")))
    run_command("edit", "Tissue", "--condition", "diet")
    assert "the condition needs the column 'diet'" in run_command(
        "undo", "Tissue", "--edit", history_entry.id, expect_failure=True
    )


def test_undo_can_be_undone(library, client, tissue):
    undo_action = save_form(client, tissue, {"condition": "group"})["undo"]
    perform_action(client, *perform_action(client, *undo_action, tissue)["undo"], tissue)
    edited_dataset = library.dataset("Tissue")
    assert edited_dataset.roles.condition == "group"
    assert [history_entry.is_reverted for history_entry in list_history(edited_dataset)] == [False, True, False]


def test_suspended_fits_are_removable_only_after_clearing_history(library, run_command, tissue):
    fit_keys = {key for current_results in get_current_results(library).values() for key in current_results.values()}
    run_command("edit", "Tissue", "--section", "slide")
    assert list_removable_keys(library) == set()
    assert "is empty" in run_command("history", "Tissue", "--clear")
    assert list_removable_keys(library) == fit_keys


def test_history_limit_releases_results_of_evicted_edits(library, run_command, tissue, monkeypatch):
    monkeypatch.setattr(history, "MAX_HISTORY_LENGTH", 2)
    run_command("edit", "Tissue", "--section", "slide")
    for description in "ab":
        assert list_removable_keys(library) == set()
        run_command("edit", "Tissue", "--description", description)
    assert len(run_command("history", "Tissue").splitlines()) == 2
    assert len(list_removable_keys(library)) == 2


def test_release_fits_are_suspended_and_restored(release_library, run_command):
    expected = get_current_results(release_library)
    for name in "Tissue", "Labelled":
        run_command("edit", name, "--um-per-unit", 2)
    current_results = get_current_results(release_library)
    assert [name for name in current_results if {"denoise", "locate"} & set(current_results[name])] == ["Wide panel"]
    for name in "Tissue", "Labelled":
        run_command("undo", name)
    assert get_current_results(release_library) == expected
