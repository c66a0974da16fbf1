"""Storage of datasets and columns, and the basic edits."""

import copy
import io
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from nichelens.data.core.columns import encode_column, read_column, write_encoded_column
from nichelens.data.core.manifest import Roles
from nichelens.data.editing.columns import add_column, set_roles
from nichelens.data.editing.labelling import label_cells, rename_groups
from nichelens.data.export.csv import format_csv
from nichelens.data.library import Library
from nichelens.data.runtime.errors import NichelensError
from nichelens.models.running import run
from nichelens.models.tasks.niches import Niches
from tests.builders import build_imported_dataset, simulate_striped_tissue


def test_raw_values_round_trip_in_csr_and_csc_order(library):
    counts = np.random.default_rng(0).poisson(0.7, (60, 9))
    library.add_dataset(build_imported_dataset(counts), "counts")
    raw = Library(library.directory).dataset("COUNTS").sparse_layer()
    np.testing.assert_array_equal(raw.by_cell.toarray(), counts)
    np.testing.assert_array_equal(np.column_stack([raw.get_gene_values(gene) for gene in range(9)]), counts)
    np.testing.assert_array_equal(raw.cell_totals, counts.sum(axis=1))


def test_add_dataset_sums_duplicate_entries_without_modifying_the_input(library):
    values = sparse.csr_array((np.float32([1, 2, 0]), [1, 1, 0], [0, 3, 3]), (2, 2))
    dataset = library.add_dataset(replace(build_imported_dataset(np.zeros((2, 2))), values=values), "doubled")
    assert dataset.sparse_layer().by_cell.data.tolist() == [3]
    assert values.data.tolist() == [1, 2, 0]


def test_unmeasured_gene_is_nan_instead_of_zero(library):
    imported = build_imported_dataset(np.array([[1, 2], [3, 0]]), columns={"slide": ["a", "b"]}, section="slide")
    gene_panels = {"gene_panel_masks": np.array([[1, 1], [1, 0]]), "cell_panel_indices": np.array([0, 1])}
    dataset = library.add_dataset(replace(imported, **gene_panels), "mixed")
    np.testing.assert_array_equal(dataset.get_layer().get_gene_values(1), [2, np.nan])
    assert dataset.get_measured_genes_by_group(dataset.sections).tolist() == [[True, True], [True, False]]


@pytest.mark.parametrize(
    ("name", "message"), [("TISSUE ", "already has"), ("", "needs a name"), ("a\nb", "needs a name")]
)
def test_add_dataset_rejects_invalid_name_and_stores_nothing(library, name, message):
    library.add_dataset(simulate_striped_tissue(50), "tissue")
    with pytest.raises(NichelensError, match=message):
        library.add_dataset(simulate_striped_tissue(50), name)
    assert len(list(library.paths.datasets.iterdir())) == 1


def test_names_and_keys_are_not_interpreted_as_paths(library):
    dataset = library.add_dataset(simulate_striped_tissue(50), "../../outside")
    assert dataset.directory.parent == library.paths.datasets
    assert library.get_result("../datasets/" + dataset.id) is None
    with pytest.raises(NichelensError, match="no selection"):
        dataset.get_selection("../positions")


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.one_of(*(st.lists(st.none() | values, min_size=1) for values in (st.text(), st.integers(-99, 99)))),
    st.booleans(),
)
def test_categorical_column_round_trip_preserves_codes_and_category_order(tmp_path_factory, values, ordered):
    path = tmp_path_factory.mktemp("columns") / "column.parquet"
    categories = list(dict.fromkeys(value for value in values if value is not None))
    codes = [-1 if value is None else categories.index(value) for value in values]
    _, table = encode_column("any", pd.Series(pd.Categorical.from_codes(codes, categories, ordered)))
    write_encoded_column(path, table)
    actual = read_column(path).cat
    assert (actual.codes.tolist(), actual.categories.tolist(), actual.ordered) == (codes, categories, ordered)


@pytest.mark.parametrize(
    ("role_changes", "is_valid"), [({"section": None}, False), ({"label": "sample"}, False), ({}, True)]
)
def test_result_is_invalidated_only_when_its_input_changes(library, role_changes, is_valid):
    dataset = library.add_dataset(simulate_striped_tissue(400), "tissue")
    run(Niches(factors=2), dataset)
    dataset = add_column(dataset, "unrelated", pd.Series(np.arange(400)))
    dataset = set_roles(dataset, copy.replace(dataset.roles, **role_changes))
    assert (dataset.get_current_result("niches") is not None) == is_valid


def test_set_roles_rejects_unknown_column(library):
    with pytest.raises(NichelensError, match=r"no column 'animal' to use as the replicate.*'sample'"):
        set_roles(library.add_dataset(simulate_striped_tissue(50), "tissue"), Roles(replicate="animal"))


def test_label_cells_from_stale_snapshot_preserves_both_labels(library):
    snapshot, cell_indices = library.add_dataset(simulate_striped_tissue(10), "tissue"), np.arange(10)
    label_cells(snapshot, "regions", "left", cell_indices < 3)
    regions = label_cells(snapshot, "regions", "right", cell_indices > 7).get_labels("regions")
    assert (regions.names, regions.codes.tolist()) == (("left", "right"), [0, 0, 0, -1, -1, -1, -1, -1, 1, 1])
    with pytest.raises(NichelensError, match="imported or computed, so it cannot be edited"):
        label_cells(snapshot, "cell_type", "left", cell_indices < 3)


def test_rename_label_copies_imported_column_and_merges_equal_names(library):
    before = library.add_dataset(simulate_striped_tissue(200), "tissue")
    dataset, column = rename_groups(before, "cell_type", {"Type 0": "Edge"})
    dataset, same_column = rename_groups(dataset, column, {"Type 3": "Edge"})
    assert column == same_column == dataset.label_column
    assert dataset.get_labels().names == ("Edge", "Type 1", "Type 2")
    np.testing.assert_array_equal(dataset.get_labels().codes, before.get_labels().codes % 3)
    assert dataset.get_labels("cell_type").fingerprint == before.get_labels().fingerprint


def test_format_csv_round_trips_quoted_text_and_floats_across_blocks(monkeypatch):
    monkeypatch.setattr("nichelens.data.export.csv.FIELDS_PER_BLOCK", 1)
    columns = {
        "text, quoted": ["a,b", 'say "x"', "two\nlines", "µm", None],
        "whole": [1.0, 2.0, 0.0, -3.0, 1e10],
        "float": [0.1, 1e-300, np.nan, np.inf, 123456789012.5],
        "integer": [1, 2, 3, 4, 2**60],
    }
    table = pd.concat([pd.DataFrame(columns)] * 500, ignore_index=True)
    actual = pd.read_csv(io.StringIO(format_csv(table)))
    pd.testing.assert_frame_equal(actual, table, check_exact=True)


def test_format_csv_escapes_formulas_but_not_numbers():
    table = pd.DataFrame({"=name": ["=1+1", "@x", "-cmd", "-3", "T cell"], "effect": [-1.5, 0, 1, 2, 3]})
    assert format_csv(table).splitlines() == [
        "'=name,effect",
        "'=1+1,-1.5",
        "'@x,0.0",
        "'-cmd,1.0",
        "-3,2.0",
        "T cell,3.0",
    ]
