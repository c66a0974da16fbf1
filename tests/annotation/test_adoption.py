"""Transferred labels become the cell types in one edit, and stay marked as a model's."""

import numpy as np
import pytest
from click.testing import CliRunner

from nichelens.dashboard.cli import main
from nichelens.data.editing.labelling import label_cells, rename_groups
from nichelens.data.editing.relabelling import get_provenance
from nichelens.data.runtime.errors import NichelensError
from nichelens.models.api import Workspace
from nichelens.models.tasks.annotate_report import find_existing_labels
from nichelens.models.tasks.common.label_provenance import describe_derivation
from tests.annotation.builders import add_query, add_reference, sample_profiles


@pytest.fixture
def query(library):
    add_reference(library)
    add_query(library, depth=20)
    atlas = Workspace(library.directory, quiet=True)["query"]
    atlas.annotate("reference")
    return atlas


def run_command(library, *arguments):
    invocation = CliRunner().invoke(main, [*arguments, "--library", str(library.directory)], catch_exceptions=False)
    assert invocation.exit_code == 0, invocation.output
    return invocation.output


def test_command_adopts_once_and_undo_restores_the_previous_types(library, query):
    assert "model-labelled: transferred from the column 'truth' of reference" in run_command(
        library, "adopt-labels", "query"
    )
    assert query.dataset.get_labels().fingerprint == query.dataset.get_labels("predicted_label").fingerprint
    assert "already" in run_command(library, "adopt-labels", "query")
    run_command(library, "undo", "query")
    assert list(query.dataset.column_entries) == [query.dataset.label_column] == ["truth"]
    assert query.dataset.get_current_result("annotate")


def test_adopted_labels_survive_a_later_run_and_are_not_overwritten(query):
    assert query.adopt_labels() == "transferred_label"
    adopted = query.dataset.get_labels()
    query.annotate("reference", min_probability=0.9)
    assert query.dataset.get_labels().fingerprint == adopted.fingerprint
    assert query.adopt_labels() == query.dataset.label_column == "transferred_label_2"
    assert query.dataset.get_labels().sizes.sum() < adopted.sizes.sum()
    assert query.dataset.get_labels("transferred_label").fingerprint == adopted.fingerprint


def test_provenance_survives_edits_and_a_new_import(library, query):
    column = query.adopt_labels()
    rename_groups(query.dataset, column, {"Astro": "Astrocyte"})
    label_cells(query.dataset, column, "Tumour", np.arange(query.dataset.n_cells) < 10)
    _, renamed_column = rename_groups(query.dataset, "predicted_label", {"Astro": "Astrocyte"})
    assert get_provenance(query.dataset, column) == "transferred from the column 'truth' of reference"
    exported = query.to_anndata()
    assert f"{column}: transferred from the column 'truth' of reference" in str(exported.uns["nichelens"])
    imported = Workspace(library.directory, quiet=True).add(exported, "again", label=column)
    for dataset in query.dataset, imported.dataset:
        for name in column, renamed_column, "predicted_label":
            assert describe_derivation(dataset, name).startswith("were transferred")
        assert describe_derivation(dataset, "truth") is None
        assert find_existing_labels(dataset) is None


def test_adoption_without_labels_raises(library, query):
    with pytest.raises(NichelensError, match="reference has no transferred labels"):
        Workspace(library.directory)["reference"].adopt_labels()
    add_reference(library, name="unrelated", profiles=sample_profiles(seed=9))
    query.annotate("unrelated")
    with pytest.raises(NichelensError, match="Every cell of query is unassigned"):
        query.adopt_labels()
