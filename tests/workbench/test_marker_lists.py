"""Marker lists as people paste them, similar names for mistyped genes, and the table of a dot plot."""

from io import StringIO

import numpy as np
import pandas as pd
import pytest

from nichelens.dashboard.framework.elements import Button, iter_elements
from nichelens.data.core.gene_lookup import GeneLookup
from nichelens.data.core.marker_lists import parse_marker_list
from nichelens.data.runtime.errors import NichelensError
from tests.forms.helpers import render_url

GENES = ["CD3E", "CD3D", "MS4A1", "CD19", "CD4", "HLA-DRA", "mt:CoI", "GFAP", "GFAPB"]
LOOKUP = GeneLookup(pd.DataFrame({"name": GENES, "symbol": GENES, "id": [f"ID{index}" for index in range(len(GENES))]}))
SETS = {"T cell": ["CD3E", "CD3D"], "B cell": ["MS4A1", "CD19"]}


def parse_sets(text):
    marker_list, sets = parse_marker_list(text, LOOKUP), {}
    for marker in marker_list.markers:
        sets.setdefault(marker.set_name, []).append(GENES[marker.gene_index])
    return sets, list(marker_list.unknown_names)


@pytest.mark.parametrize(
    "text",
    [
        "CD3E, CD3D, MS4A1, CD19",
        "cd3e cd3d\u00a0ms4a1;Cd19;",
        "\ufeffGene\r\nCD3E\r\nCD3D\r\n\r\nMS4A1\r\nCD19\r\nCD3E\r\n",
        "CD3E\tCD3D\tMS4A1\tCD19",
        "CD3E,CD3D\nMS4A1,CD19",
        'c("CD3E", "CD3D", "MS4A1", "CD19")',
        "['CD3E', 'CD3D',\n 'MS4A1', 'CD19']",
        "CD3E/CD3D, MS4A1+ and ID3.",
        "- CD3E\n- CD3D\n1. MS4A1\n2. CD19",
    ],
)
def test_plain_lists(text):
    assert parse_sets(text) == ({"": ["CD3E", "CD3D", "MS4A1", "CD19"]}, [])


@pytest.mark.parametrize(
    "text",
    [
        "T cell: CD3E, CD3D\nB cell: MS4A1, CD19",
        "T cell: cd3e cd3d; B cell: ms4a1 cd19",
        "T cell:\nCD3E\nCD3D\n\nB cell:\nMS4A1\nCD19",
        '{\n  "T cell": ["CD3E", "CD3D"],\n  "B cell": ["MS4A1", "CD19"],\n}',
        'list(`T cell` = c("CD3E", "CD3D"), `B cell` = c("MS4A1", "CD19"))',
        "T cell\tB cell\nCD3E\tMS4A1\nCD3D\tCD19",
        "T cell\tCD3E\tCD3D\nB cell\tMS4A1\tCD19",
        "T cell\tCD3E, CD3D\nB cell\tMS4A1, CD19",
        "Cell type\tGene\nT cell\tCD3E\nB cell\tMS4A1\nT cell\tCD3D\nB cell\tCD19",
        "T cell\tCD3E\n\tCD3D\nB cell\tMS4A1\n\tCD19",
        "gene,cluster,p\nCD3E,T cell,1e-5\nCD3D,T cell,0.01\nMS4A1,B cell,0\nCD19,B cell,0",
        "T cell,B cell\nCD3E,MS4A1\nCD3D,CD19",
    ],
)
def test_lists_with_sets(text):
    assert parse_sets(text) == (SETS, [])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("CD4 T cell, naive: CD4, mt:CoI, hla-dra", ({"CD4 T cell, naive": ["CD4", "mt:CoI", "HLA-DRA"]}, [])),
        ("CD4 T cell\tCD4\nB\tCD19", ({"CD4 T cell": ["CD4"], "B": ["CD19"]}, [])),
        ("A: CD4, CD3E\nB: CD4", ({"A": ["CD4", "CD3E"], "B": ["CD4"]}, [])),
        ("FOXP3, CD3E\nCD79A, CD19", ({"": ["CD3E", "CD19"]}, ["FOXP3", "CD79A"])),
        ("NK\tT\tB\nNKG7\tCD3E\tCD19\n\tCD3G\t", ({"T": ["CD3E"], "B": ["CD19"]}, ["NKG7", "CD3G"])),
        (" \n", ({}, [])),
    ],
)
def test_names_of_sets_are_told_from_genes(text, expected):
    assert parse_sets(text) == expected


def test_every_gene_of_random_text_is_found():
    rng = np.random.default_rng(0)
    for _ in range(200):
        genes = rng.choice(GENES[:6], rng.integers(1, 6), replace=False)
        text = "".join(gene.lower() + rng.choice([",", ", ", " ", "\n", "\r\n", "\t", ";"]) for gene in genes)
        assert parse_sets(text) == ({"": list(genes)}, []), text


def test_unknown_names_get_close_matches():
    description = parse_marker_list("CD3E, gfpa, MS4A, Xyz", LOOKUP).describe_unknown_names(LOOKUP)
    assert "gfpa (did you mean GFAP" in description
    assert description.endswith("MS4A (did you mean MS4A1?), Xyz.")


def test_oversized_list_is_refused():
    with pytest.raises(NichelensError, match="20,000 characters"):
        parse_marker_list("CD3E " * 5000, LOOKUP)


def test_dot_plot_table_matches_dense_computation(atlas, run_command):
    table = atlas.analyze("dot-plot", genes="Left: gene0, Gene5\nRight: GENE15, Gene99")
    counts = atlas.dataset.sparse_layer().by_cell.toarray()
    normalized = counts / counts.sum(axis=1, keepdims=True) * np.median(counts.sum(axis=1))
    values = pd.DataFrame(normalized[:, [0, 5, 15]]).set_index(atlas.cells()["lineage"])
    np.testing.assert_allclose(table["mean"], values.groupby(level=0).mean().to_numpy().ravel(), rtol=1e-5)
    np.testing.assert_allclose(table["share"], (values > 0).groupby(level=0).mean().to_numpy().ravel())
    assert table[["marker_set", "gene"]][:3].to_numpy().tolist() == [
        ["Left", "Gene0"],
        ["Left", "Gene5"],
        ["Right", "Gene15"],
    ]
    assert "Gene99 (did you mean Gene9" in table.attrs["notes"][0]
    output = run_command("analyze", "dot-plot", "tissue", "--genes", "Left: gene0, Gene5", "--genes", "Right: Gene15")
    np.testing.assert_allclose(pd.read_csv(StringIO(output))["mean"], table["mean"])


@pytest.mark.parametrize(
    ("page", "query", "parameter", "expected"),
    [
        ("genes", {"tab": "markers", "gene": "Gnee12"}, "gene", "Gene12"),
        ("annotate", {"gene": "Gnee12"}, "gene", "Gene12"),
        ("niches", {"tab": "profile", "genes": "Gene3, Gnee12"}, "genes", "Gene3, Gene12"),
    ],
)
def test_mistyped_gene_leaves_figures_and_offers_close_name(atlas, monkeypatch, page, query, parameter, expected):
    monkeypatch.setattr("nichelens.dashboard.pages.annotate.plots.LinkedMaps._render_umap", lambda *_: None)
    output = render_url(atlas.library, page, **query)
    controls = output.context.controls
    buttons = {node.label: node for node in iter_elements(controls.main_elements) if isinstance(node, Button)}
    assert output.figures
    assert buttons["Use Gene12"].changes == {parameter: expected}
    assert controls.unmatched_values == {parameter: "Gnee12"}
