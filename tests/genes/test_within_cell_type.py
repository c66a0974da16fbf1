"""Two-group tests that are restricted to one cell type."""

import numpy as np
import pandas as pd
import pytest

from nichelens.data.runtime.errors import NichelensError
from nichelens.models.running import run
from nichelens.models.tasks.differential import Differential
from tests.builders import build_imported_dataset
from tests.forms.helpers import render_url

CONTRAST = {"label": "band", "group": ("Margin",), "reference": ("Distant",)}


@pytest.fixture
def dataset(library):
    """Macrophages are enriched at the margin and express `Marker`. Only fibroblasts induce `Induced` there."""
    rng = np.random.default_rng(0)
    is_margin = rng.random(1200) < 0.5
    is_macrophage = rng.random(1200) < np.where(is_margin, 0.8, 0.2)
    rates = np.full((1200, 30), 5.0)
    rates[is_macrophage, 0] = 25
    rates[is_margin & ~is_macrophage, 1] = 12
    columns = {
        "cell_type": pd.Categorical(np.where(is_macrophage, "Macrophage", "Fibroblast")),
        "band": pd.Categorical(np.where(is_margin, "Margin", "Distant")),
    }
    genes = ["Marker", "Induced", *(f"Gene{index}" for index in range(28))]
    imported = build_imported_dataset(rng.poisson(rates), None, columns, genes, label="cell_type")
    return library.add_dataset(imported, "tissue")


def test_cell_type_equals_a_selection_of_that_type_and_removes_the_effect_of_composition(dataset):
    labels = dataset.get_labels()
    selection = dataset.create_selection(labels.codes == labels.names.index("Fibroblast")).fingerprint
    pooled, restricted, selected = (
        run(Differential(**CONTRAST, **options), dataset).table("genes")
        for options in ({}, {"cell_type": "Fibroblast"}, {"selection": selection})
    )
    pd.testing.assert_frame_equal(restricted, selected)
    assert pooled["gene"][0] == "Marker"
    assert restricted.query("q_value < 0.01 and log2_fold_change > 0")["gene"].tolist() == ["Induced"]
    assert "within Fibroblast by" in Differential(**CONTRAST, cell_type="Fibroblast").describe_methods(dataset)


def test_unknown_cell_type_is_refused(dataset):
    with pytest.raises(NichelensError, match="has no value 'Neuron'"):
        run(Differential(**CONTRAST, cell_type="Neuron"), dataset)


def test_key_without_a_cell_type_omits_the_option(dataset):
    assert "cell_type" not in Differential(**CONTRAST).get_identity(dataset)[3]


@pytest.mark.parametrize(
    ("query", "expected_title"),
    [
        ({"column": "band", "group": "Margin", "reference": "Distant"}, "Margin against Distant within Fibroblast"),
        ({"group": "Macrophage", "reference": "Fibroblast"}, "Macrophage against Fibroblast"),
    ],
)
def test_page_applies_the_cell_type_only_to_groups_of_another_column(dataset, query, expected_title):
    output = render_url(dataset.library, "genes", tab="de", cell_type="Fibroblast", **query)
    assert output.tables["genes"].title == expected_title
