"""The verdict judges the query itself, and accompanies every use of the predicted layout."""

import json

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from nichelens.dashboard.cli import main
from nichelens.dashboard.components.layout_verdict import render_verdict_banners
from nichelens.dashboard.framework.elements import Notice
from nichelens.dashboard.pages.genes.cards import render_footnote
from nichelens.dashboard.pages.present.rendered_pin import RenderedPin
from nichelens.data.core.layout_verdicts import judge_groups, list_verdict_notes
from nichelens.data.export.h5ad import write_h5ad
from nichelens.data.library import Library
from nichelens.models.remap.output import PRECISION_COLUMN, LocateOutput
from nichelens.models.running import run
from nichelens.models.tasks.colocalization import Colocalization
from tests.forms.helpers import render_url
from tests.remap.synthetic_tissue import add_dataset, map_dataset, run_locate, run_report, simulate_cells

REFERENCE, QUERY = simulate_cells(900, 0), simulate_cells(400, 1)


@pytest.fixture(scope="module")
def mapped_library(tmp_path_factory):
    """The reference lacks type 3 of "query". "wrong" has shuffled gene names, and "right" has only known types."""
    library = Library(tmp_path_factory.mktemp("verdict") / "library")
    run_locate(library, REFERENCE[REFERENCE.cell_types != 3], QUERY, effort=0.5)
    shuffled_cells = QUERY.with_counts(np.random.default_rng(0).permutation(QUERY.counts, axis=1))
    map_dataset(add_dataset(library, "wrong", shuffled_cells, spatial=False), model_of="query")
    map_dataset(add_dataset(library, "right", QUERY[QUERY.cell_types != 3]), model_of="query")
    return library


def get_output(library, name):
    return LocateOutput.from_result(library.dataset(name).get_layout_result())


def test_one_reference_gives_each_query_its_own_verdict(mapped_library):
    outputs = [get_output(mapped_library, name) for name in ("right", "query", "wrong")]
    assert [output.pairings[0].support_level for output in outputs] == ["good"] * 3
    assert [output.verdict.level for output in outputs] == ["good", "rough", "rejected"]
    assert outputs[2].notes[-1].startswith("Mapping verdict: rejected. Do not draw conclusions")


def test_precision_agrees_with_stored_tile_probabilities(mapped_library):
    output = get_output(mapped_library, "right")
    probabilities = output.top_tile_probabilities.astype(float)
    expected = np.exp((probabilities * np.log(probabilities * len(output.tile_centres) + 1e-12)).sum(axis=1).mean())
    assert output.pairings[0].verdict.precision == pytest.approx(expected, rel=0.2)
    assert output.cell_table[PRECISION_COLUMN].median() == pytest.approx(expected, rel=0.2)


def test_verdict_by_type_names_the_missing_type_and_follows_new_labels(mapped_library):
    query = mapped_library.dataset("query")
    result, expected = query.get_layout_result(), {"Type 0": "good", "Type 1": "good", "Type 2": "good"}
    assert judge_groups(result, query.get_labels()) == expected | {"Type 3": "rejected"}
    table = run_report(mapped_library).query_type_table.set_index("label")
    assert table["verdict"].to_dict() == expected | {"Type 3": "rejected"}
    assert table["novel_fraction"]["Type 3"] > 0.9
    labels = pd.Series(pd.Categorical(np.where(QUERY.cell_types == 3, "Immune", "Resident")))
    notes = list_verdict_notes([result], query.with_column("cell_type", labels))
    assert notes[1] == "Mapping verdict by type: rejected for 'Immune'; good for 'Resident'."


@pytest.mark.parametrize(
    ("page", "tab"),
    [("colocalization", "pairs"), ("niches", "profile"), ("genes", "markers"), ("train", "locate")],
)
def test_tab_and_its_handout_have_the_verdict(mapped_library, page, tab):
    output = render_url(mapped_library, page, tab=tab, dataset=mapped_library.dataset("wrong").id)
    assert [banner.variant for banner in render_verdict_banners(output)] == ["bad"]
    assert RenderedPin(output).list_notes()[0].startswith("Mapping verdict: rejected.")


def test_footnote_does_not_repeat_the_banner(mapped_library):
    notes = run(Colocalization(), mapped_library.dataset("wrong")).notes
    assert notes[-1].startswith("Mapping verdict")
    assert "verdict" not in str(render_footnote(*notes))


def test_compare_tab_does_not_repeat_the_banner(mapped_library):
    wrong = mapped_library.dataset("wrong")
    query = {"tab": "colocalization", "condition": "cell_type"}
    output = render_url(mapped_library, "compare", dataset=wrong.id, **query)
    assert any(note.startswith("Mapping verdict") for note in output.context.results.used[-1].notes)
    assert len(render_verdict_banners(output)) == 1
    assert not any("verdict" in notice.children for notice in output.find_elements(Notice))


def test_banner_appears_only_where_a_predicted_layout_is_used(mapped_library):
    right, wrong = mapped_library.dataset("right"), mapped_library.dataset("wrong")

    def list_variants(**query):
        output = render_url(mapped_library, "colocalization", dataset=right.id, **query)
        return [banner.variant for banner in render_verdict_banners(output)]

    assert list_variants() == []
    assert list_variants(layout="predicted") == ["good"]
    assert list_variants(tab="agreement", **{"with": f"{wrong.id}-predicted"}) == ["bad"]


def test_commands_and_results_have_the_verdict(mapped_library, tmp_path):
    result = run(Colocalization(), mapped_library.dataset("wrong"))
    assert result.notes[-1].startswith("Mapping verdict: rejected.")
    assert not any("verdict" in note for note in run(Colocalization(), mapped_library.dataset("right")).notes)
    for command in ["analyze", "colocalization", "query"], ["render", "query", str(tmp_path / "map.png")]:
        messages = CliRunner().invoke(main, ["--library", str(mapped_library.directory), *command]).stderr
        assert messages.count("Mapping verdict: rough.") == 1
        assert "rejected for 'Type 3'" in messages


def test_export_has_the_verdict(mapped_library, tmp_path):
    assert write_h5ad(mapped_library.dataset("query"), tmp_path / "query.h5ad")[0].startswith("Mapping verdict: rough.")
    adata = ad.read_h5ad(tmp_path / "query.h5ad")
    assert "rejected for 'Type 3'" in json.loads(adata.uns["nichelens"])["mapping_verdict"][1]
    assert (adata.obs["remap_verdict"] == "rejected").equals(adata.obs["remap_unlike_reference"])


def test_explore_switches_to_point_estimates(mapped_library):
    query, output = mapped_library.dataset("query"), get_output(mapped_library, "query")
    for estimates, expected in (None, output.positions), (True, output.mean_positions):
        page = render_url(mapped_library, "explore", dataset=query.id, beside="estimates", estimates=estimates, cell=7)
        first_map, second_map = (card.spec for card in page.maps.values())
        np.testing.assert_array_equal(first_map.facets.positions, expected)
        np.testing.assert_array_equal(first_map.layers[-1].positions, expected[[7]])
        np.testing.assert_array_equal(second_map.facets.positions, output.mean_positions)
        assert len(render_verdict_banners(page)) == 1
