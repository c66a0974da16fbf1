"""Renaming, merging, splitting, reassigning and deleting labels, in Python and on the command line."""

from io import StringIO

import numpy as np
import pandas as pd
import pytest

from nichelens.data.core.group_colours import get_column_colours
from nichelens.data.editing.history import get_editable_state
from nichelens.data.editing.labelling import rename_groups
from nichelens.data.editing.relabelling import list_label_methods
from nichelens.data.runtime.errors import NichelensError
from nichelens.models.api import Atlas
from tests.builders import simulate_striped_tissue
from tests.quality.builders import apply_filter


def get_labels(atlas, column=None):
    dataset = atlas.dataset
    return dataset.unfiltered.get_column(column or dataset.label_column).series.astype(object).fillna("").to_numpy()


def get_marker_type(markers):
    return int(markers.split(", ")[0].removeprefix("Gene")) // 5


def test_subclusters_recover_planted_types_and_merge_back_in_one_edit(atlas):
    before, labels = get_editable_state(atlas.dataset), atlas.get_labels()
    parts = labels.split("Left", resolution=0.2, dry_run=True)
    assert get_editable_state(atlas.dataset) == before
    names = {row.label: f"Type {get_marker_type(row.markers)}" for row in parts.itertuples()}
    labels.split("Left", resolution=0.2, names=names)
    expected = atlas.cells()["cell_type"].astype(object).replace({"Type 2": "Middle", "Type 3": "Right"})
    np.testing.assert_array_equal(get_labels(atlas), expected)
    assert atlas.dataset.get_labels().names[2:] == ("Middle", "Right")
    assert "Leiden algorithm (Traag et al. 2019; resolution 0.2)" in " ".join(
        list_label_methods(atlas.dataset, labels.column)
    )
    assert len(atlas.list_edits()) == 1
    atlas.undo()
    assert get_editable_state(atlas.dataset) == before


def test_unlabelled_cells_become_named_cell_types(library):
    atlas = Atlas(library, library.add_dataset(simulate_striped_tissue(300, labelled=False), "tissue").id, quiet=True)
    labels = atlas.get_labels()
    labels.rename({row.label: f"Type {get_marker_type(row.markers)}" for row in labels.summarize().itertuples()})
    assert atlas.dataset.roles.label == labels.column == "marker_cluster_renamed"
    np.testing.assert_array_equal(get_labels(atlas), get_labels(atlas, "cell_type"))
    labels.delete()
    assert (atlas.dataset.roles.label, atlas.dataset.label_column) == (None, "marker_cluster")


def test_split_by_gene_and_by_column(atlas):
    lineage, sample = get_labels(atlas), get_labels(atlas, "sample")
    is_positive = atlas.dataset.sparse_layer().by_cell.toarray()[:, 0] > 3
    atlas.get_labels().split("Left", by_gene="gene0", threshold=3)
    atlas.get_labels().split(["Middle", "Right"], by_column="sample")
    expected = np.where(lineage == "Left", np.where(is_positive, "Left Gene0+", "Left Gene0-"), lineage + ": " + sample)
    np.testing.assert_array_equal(get_labels(atlas), expected)
    np.testing.assert_array_equal(get_labels(atlas, "lineage"), lineage)


def test_random_edits_match_array_model_and_are_undone(atlas):
    rng, labels, names = (
        np.random.default_rng(0),
        atlas.get_labels(),
        np.array(["Left", "Right", "A", "B", "(missing)"]),
    )
    states = [get_labels(atlas)]
    for _ in range(12):
        model, colours = np.where(states[-1] == "", "(missing)", states[-1]), get_column_colours(atlas.dataset)
        if rng.random() < 0.5:
            mask, name = rng.random(len(model)) < 0.3, str(rng.choice(names))
            labels.reassign(mask, name)
            model, touched_names = np.where(mask, name, model), {name}
        else:
            renames = {old: str(rng.choice(names[names != old])) for old in rng.choice(np.unique(model), 2)}
            labels.rename(renames)
            model, touched_names = np.array([renames.get(name, name) for name in model]), set(renames)
        states.append(np.where(model == "(missing)", "", model))
        np.testing.assert_array_equal(get_labels(atlas), states[-1])
        new_colours = get_column_colours(atlas.dataset)
        assert all(new_colours[name] == colours[name] for name in (colours.keys() & new_colours.keys()) - touched_names)
        assert len(set(new_colours.values())) == len(new_colours)
    for expected in reversed(states[:-1]):
        atlas.undo()
        np.testing.assert_array_equal(get_labels(atlas), expected)


def test_excluded_cells_follow_renames_and_not_splits(atlas):
    lineage, is_excluded = get_labels(atlas), get_labels(atlas, "sample") == "s0"
    apply_filter(atlas.dataset, ("sample", "s0"))
    atlas.get_labels().rename({"Right": "Edge"})
    atlas.get_labels().split("Left", by_column="cell_type")
    split_labels = np.where((lineage == "Left") & ~is_excluded, "Left: " + get_labels(atlas, "cell_type"), lineage)
    np.testing.assert_array_equal(get_labels(atlas), np.where(lineage == "Right", "Edge", split_labels))


def test_edit_from_stale_snapshot_is_kept_or_refused(atlas):
    stale_dataset = atlas.dataset
    atlas.get_labels().split("Left", by_column="sample")
    rename_groups(stale_dataset, "lineage", {"Right": "Edge"})
    with pytest.raises(NichelensError, match="has no group 'Left'"):
        rename_groups(stale_dataset, "lineage", {"Left": "Core", "Middle": "Centre"})
    assert atlas.dataset.get_labels().names == ("Left: s0", "Left: s1", "Middle", "Edge")


def test_deleting_own_column_returns_label_role_to_its_source(atlas):
    labels = atlas.get_labels()
    with pytest.raises(NichelensError, match="imported or computed"):
        labels.delete()
    labels.merge(["Left", "Right"], "Edge")
    labels.set_colours({"Edge": "teal"})
    before = get_editable_state(atlas.dataset)
    labels.delete()
    assert (atlas.dataset.roles.label, atlas.dataset.manifest.colours) == ("lineage", {})
    atlas.undo()
    assert get_editable_state(atlas.dataset) == before


def test_commands_edit_labels(atlas, run_command, tmp_path):
    (tmp_path / "cells.csv").write_text("cell_id\ncell0\ncell1\n")
    assert "To undo this" in run_command("labels", "copy", "tissue", "final", "--column", "cell_type")
    run_command("labels", "use", "tissue", "--column", "final")
    run_command("labels", "rename", "tissue", "Type 0", "Type 1", "Type 1", "Type 0")
    run_command("labels", "merge", "tissue", "Type 2", "Type 3", "--into", "Rest")
    run_command("labels", "split", "tissue", "Rest", "--by-column", "sample", "--name", "Rest: s0", "First")
    run_command("labels", "reassign", "tissue", "Doublet", "--cells", tmp_path / "cells.csv")
    run_command("labels", "colour", "tissue", "First", "FF0000")
    table = pd.read_csv(StringIO(run_command("labels", "show", "tissue")), index_col="label")
    assert table.index.tolist() == ["Type 1", "Type 0", "First", "Rest: s1", "Doublet"]
    assert (table["n_cells"]["Doublet"], table["colour"]["First"]) == (2, "#ff0000")
    assert get_marker_type(table["markers"]["Type 1"]) == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["rename", "tissue", "Left"], "'Left' has no partner"),
        (["rename", "tissue", "Lefft", "A"], "has no group 'Lefft'. It has 'Left'"),
        (["rename", "tissue", "Left", " "], "Type a name"),
        (["split", "tissue", "Left", "--by-gene", "Gene0", "--threshold", "99"], "None of these cells"),
        (["split", "tissue", "Left", "--by-gene", "Gene0", "--by-column", "sample"], "not in several ways"),
        (["split", "tissue", "Left", "--by-column", "sample", "--name", "x", "y"], "has no part 'x'"),
        (["colour", "tissue", "Left", "<b>"], "is not a colour"),
        (["colour", "tissue", "Up", "red"], "has no group 'Up'"),
        (["copy", "tissue", "sample"], "already has a column"),
        (["use", "tissue", "--column", "other"], "has no column 'other'"),
    ],
)
def test_invalid_command_changes_nothing(atlas, run_command, arguments, message):
    before = atlas.dataset.manifest
    assert message in run_command("labels", *arguments, expect_failure=True)
    assert atlas.dataset.manifest == before
