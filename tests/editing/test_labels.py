"""Renaming and merging groups, and saving a selection as a label."""

import numpy as np
import pandas as pd
import pytest

from nichelens.data.core.group_colours import get_column_colours
from nichelens.data.editing.columns import add_column
from nichelens.data.editing.history import get_editable_state
from nichelens.data.editing.labelling import compute_group_fingerprint
from nichelens.data.editing.renames import find_current_name
from nichelens.models.running import run
from nichelens.models.tasks.clusters import Subclusters
from nichelens.models.tasks.niches import Niches
from tests.editing.helpers import get_current_results, perform_action, read_dataset_files
from tests.server.clients import sign_in


def rename_group(client, rendered_dataset, old_name, new_name, column=None, **options):
    """Submit the rename form as it was rendered for the snapshot `rendered_dataset`."""
    column = column or rendered_dataset.label_column
    fingerprint = compute_group_fingerprint(rendered_dataset.get_column(column).groups, old_name)
    request = {"column": column, "old": old_name, "fingerprint": fingerprint}
    return perform_action(client, "rename-label", request, rendered_dataset, {"group-name": new_name}, **options)


def save_label(client, dataset, label, start, stop, **options):
    selection = dataset.create_selection(np.isin(np.arange(dataset.n_cells), range(start, stop))).fingerprint
    fields = {"label-column": "regions", "label-name": label}
    return perform_action(client, "save-selection", None, dataset, fields, selection=selection, **options)


def test_rename_needs_no_confirmation_and_preserves_fits(library, client, tissue):
    expected = get_current_results(library)
    for old_name in "Type 0", "Type 1":
        assert rename_group(client, library.dataset("Tissue"), old_name, f"{old_name}a")["question"] is None
    assert library.dataset("Tissue").get_labels().names == ("Type 0a", "Type 1a", "Type 2", "Type 3")
    assert get_current_results(library) == expected


def test_merge_requires_confirmation_and_can_be_undone(library, client, tissue):
    original_files, group_sizes = read_dataset_files(library), tissue.get_labels().sizes
    question = rename_group(client, tissue, "Type 0", "Type 2", accept=False)["question"]
    assert f"merges 'Type 0' ({group_sizes[0]} cells) into 'Type 2' ({group_sizes[2]} cells)" in question
    assert read_dataset_files(library) == original_files
    undo_action = rename_group(client, tissue, "Type 0", "Type 2")["undo"]
    assert library.dataset("Tissue").get_labels().sizes.tolist() == [
        group_sizes[1],
        group_sizes[0] + group_sizes[2],
        group_sizes[3],
    ]
    perform_action(client, *undo_action, tissue)
    assert get_editable_state(library.dataset("Tissue")) == get_editable_state(tissue)


@pytest.mark.parametrize("column", ["cell_type", "niche"])
def test_rename_and_merge_preserve_group_colours(library, client, tissue, column):
    run(Niches(factors=4), tissue)
    dataset = library.dataset("Tissue")
    colours = get_column_colours(dataset, column)
    first_name, second_name, third_name, *other_names = dataset.get_labels(column).names
    rename_group(client, dataset, first_name, third_name, column)
    rename_group(client, library.dataset("Tissue"), second_name, "Zone", f"{column}_renamed")
    expected = {"Zone": colours[second_name]} | {name: colours[name] for name in (third_name, *other_names)}
    assert get_column_colours(library.dataset("Tissue"), f"{column}_renamed") == expected


def test_rename_from_stale_tab_uses_same_target_column(library, client, tissue):
    rename_group(client, tissue, "Type 0", "Edge")
    rename_group(client, tissue, "Type 1", "Core")
    edited_dataset = library.dataset("Tissue")
    assert list(edited_dataset.columns) == [*tissue.columns, "cell_type_renamed"]
    assert edited_dataset.get_labels().names == ("Edge", "Core", "Type 2", "Type 3")


@pytest.mark.parametrize(
    ("first_rename", "message"),
    [(("Type 0", "Edge"), "has been renamed to 'Edge'"), (("Type 1", "Type 0"), "other cells than those shown")],
)
def test_stale_rename_of_changed_group_is_rejected(library, client, tissue, first_rename, message):
    rename_group(client, tissue, *first_rename)
    expected = read_dataset_files(library)
    assert message in rename_group(client, tissue, "Type 0", "Core")["error"]
    assert read_dataset_files(library) == expected


def test_rename_after_source_is_replaced_creates_new_column(library, client, tissue):
    rename_group(client, tissue, "Glia", "Astrocytes", "lineage")
    edited_dataset = add_column(tissue, "lineage", pd.Series(["Glia", "T"] * 200, dtype="category"), replace=True)
    rename_group(client, edited_dataset, "T", "T cells", "lineage")
    renamed_dataset = library.dataset("Tissue")
    assert renamed_dataset.get_labels("lineage_renamed").names == ("Astrocytes", "Neurons")
    assert renamed_dataset.get_labels("lineage_renamed_2").names == ("Glia", "T cells")


def test_missing_label_can_be_renamed_and_survives_other_renames(library, client, tissue):
    assert "means 'no label'" in rename_group(client, tissue, "Type 0", "Unknown")["question"]
    rename_group(client, library.dataset("Tissue"), "Type 1", "Core")
    rename_group(client, library.dataset("Tissue"), "Unknown", "Edge")
    edited_dataset = library.dataset("Tissue")
    assert edited_dataset.get_labels().names == ("Edge", "Core", "Type 2", "Type 3")
    np.testing.assert_array_equal(edited_dataset.get_labels().codes, tissue.get_labels().codes)


def test_renamed_column_of_release_can_be_extended_and_deleted(release_library, client, run_command):
    dataset = release_library.dataset("Clustered")
    sign_in(client, "editor")
    rename_group(client, dataset, dataset.get_labels("marker_cluster").names[1], "Second", "marker_cluster")
    assert release_library.dataset("Clustered").get_labels().names[:2] == ("Renamed", "Second")
    run_command("edit", "Clustered", "--label", "", "--delete-column", "marker_cluster_renamed")
    assert not [name for name in release_library.dataset("Clustered").columns if "renamed" in name]


def test_find_current_name_follows_merges_and_undos(library, client, tissue):
    for old_name, new_name in ("Type 0", "Edge"), ("Edge", "Type 3"), ("Type 1", "Core"):
        undo_action = rename_group(client, library.dataset("Tissue"), old_name, new_name)["undo"]
    perform_action(client, *undo_action, tissue)
    dataset = library.dataset("Tissue")
    former_names = ["Type 0", "Edge", "Core", "Type 2", "Other"]
    actual = [find_current_name(dataset, name, dataset.get_labels().names) for name in former_names]
    assert actual == ["Type 3", "Type 3", "Type 1", "Type 2", None]


def test_find_current_name_resolves_within_matching_column(library, client, tissue):
    for column, old_name, new_name in ("a", "1", "T"), ("b", "1", "B"), ("b", "2", "T"):
        if column not in library.dataset("Tissue").columns:
            add_column(tissue, column, pd.Series(["1", "2"] * 200, dtype="category"))
        rename_group(client, library.dataset("Tissue"), old_name, new_name, column)
    dataset = library.dataset("Tissue")
    assert [find_current_name(dataset, "1", dataset.get_labels(f"{name}_renamed").names) for name in "ab"] == ["T", "B"]


def test_unsaved_subclusters_can_be_selected_and_renamed(library, client, tissue):
    focus_fingerprint = tissue.create_selection(tissue.get_labels().codes < 2).fingerprint
    result = run(Subclusters(selection=focus_fingerprint, source="expression"), tissue, replace_current=False)
    displayed_dataset = tissue.with_results({result.task: result.key})
    query = {"focus": focus_fingerprint, "focus-source": "expression", "colour": "subclusters", "beside": "none"}
    groups = displayed_dataset.get_labels("subcluster")
    response = perform_action(client, "select-group", ["subcluster", groups.names[0]], tissue, **query)
    np.testing.assert_array_equal(tissue.get_selection(response["changes"]["selection"][0]).mask, groups.codes == 0)
    rename_group(client, displayed_dataset, groups.names[0], "Edge", "subcluster", **query)
    assert library.dataset("Tissue").get_labels("subcluster_renamed").names == ("Edge", *groups.names[1:])


def test_relabelling_reports_affected_cells_and_can_be_undone(library, client, tissue):
    assert save_label(client, tissue, "left", 0, 100)["question"] is None
    assert save_label(client, tissue, "right", 300, 400)["question"] is None
    response = save_label(client, tissue, "middle", 70, 310)
    assert "relabels 30 of the 100 cells of 'left', 10 of the 100 cells of 'right'" in response["question"]
    assert library.dataset("Tissue").get_labels("regions").sizes.tolist() == [70, 90, 240]
    perform_action(client, *response["undo"], tissue)
    assert library.dataset("Tissue").get_labels("regions").sizes.tolist() == [100, 100]


def test_existing_label_requires_confirmation_to_merge(client, tissue):
    save_label(client, tissue, "left", 0, 100)
    assert "the 90 cells already called 'left'" in save_label(client, tissue, "left", 90, 120)["question"]


def test_replacing_label_preserves_other_colours(library, client, tissue):
    save_label(client, tissue, "left", 0, 100)
    save_label(client, tissue, "right", 300, 400)
    expected = get_column_colours(library.dataset("Tissue"), "regions")["right"]
    save_label(client, tissue, "wide", 0, 200)
    colours = get_column_colours(library.dataset("Tissue"), "regions")
    assert colours["right"] == expected != colours["wide"]
