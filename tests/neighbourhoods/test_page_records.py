"""What the maps, bars and choices of the Colocalization and Niches pages hold, without a browser."""

import base64
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from nichelens.dashboard.figures.pair_colours import MIN_DISTANCE, compute_colour_distance
from nichelens.dashboard.framework.elements import Notice
from nichelens.dashboard.framework.url_state import UrlState
from nichelens.dashboard.pages.colocalization.references import add_spot_table, remove_spot_table
from nichelens.dashboard.shell.actions import STALE_PAGE_MESSAGE
from nichelens.data.core.group_colours import get_column_colours
from nichelens.data.editing.orientation import orient_sections
from nichelens.data.library import Library
from tests.builders import simulate_striped_tissue
from tests.forms.helpers import create_context, render_url
from tests.neighbourhoods.builders import build_spot_table, simulate_lesioned_tissue


@pytest.fixture(scope="module")
def stripes(tmp_path_factory):
    return Library(tmp_path_factory.mktemp("library")).add_dataset(simulate_striped_tissue(900, 13), "stripes")


def add_tissue(library, name, type_names):
    imported = simulate_striped_tissue(400, len(type_names))
    columns = imported.columns.assign(cell_type=imported.columns["cell_type"].cat.rename_categories(list(type_names)))
    return library.add_dataset(replace(imported, columns=columns), name)


@pytest.mark.parametrize(("first", "second", "is_replaced"), [(2, 10, True), (2, 12, True), (0, 1, False)])
def test_pair_map_has_no_two_greens(stripes, first, second, is_replaced):
    names, colours = stripes.get_labels().names, get_column_colours(stripes)
    output = render_url(stripes.library, "colocalization", a=names[first], b=names[second])
    first_entry, second_entry, _ = output.maps["tissue"].spec.encoding.legend_entries
    assert first_entry.colour == colours[names[first]]
    assert (second_entry.colour != colours[names[second]]) == is_replaced
    assert compute_colour_distance(first_entry.colour, second_entry.colour) > MIN_DISTANCE


def test_default_pair_has_an_estimated_enrichment(library):
    imported = simulate_striped_tissue(900, 3)
    labels = imported.columns["cell_type"].astype(str).to_numpy()
    nearest_cells = np.linalg.norm(imported.positions - imported.positions[0], axis=1).argsort()
    labels[nearest_cells[:6]] = ["Rare A", "Rare B"] * 3  # highly enriched, but with only 9 pairs
    library.add_dataset(replace(imported, columns=imported.columns.assign(cell_type=pd.Categorical(labels))), "tissue")
    output = render_url(library, "colocalization")
    pair = [entry.name for entry in output.maps["tissue"].spec.encoding.legend_entries[:2]]
    assert np.isfinite(output.tables["pairs"].rows.set_index(["a", "b"]).loc[tuple(pair), "log2_enrichment"])


def test_niche_bars_retain_type_names_with_many_factors(stripes):
    output = render_url(stripes.library, "niches", factors=10)
    figure = output.figures["factors"].build_figure(output.context.screen)
    assert figure.layout.uniformtext.mode is None
    assert {trace.constraintext for trace in figure.data} == {"none"}
    assert all(text == trace.name for trace in figure.data for text in np.array(trace.text)[trace.x > 0.3])
    row_height_px = (figure.layout.meta["height"] - 60) / np.ptp(figure.layout.yaxis.range)
    assert 0.9 * row_height_px > figure.data[0].textfont.size


@pytest.mark.parametrize("gene", [None, "Gene5"])
def test_gene_module_map_shows_only_chosen_type(library, gene):
    labels = library.add_dataset(simulate_lesioned_tissue(), "tissue").get_labels()
    code = labels.sizes.argmax()
    output = render_url(library, "niches", tab="modules", cell_type=labels.names[code], gene=gene)
    highlight = output.maps["tissue"].spec.layers[0].highlight
    assert highlight[labels.codes == code].mean() > 0.99
    assert not highlight[labels.codes != code].any()


def test_agreement_opens_only_on_related_dataset(library):
    add_tissue(library, "brain", "ABCDEFG")
    unrelated = add_tissue(library, "gut", "ABCWXYZ")

    def render_agreement(**query):
        return render_url(library, "colocalization", **{"dataset": "brain", "tab": "agreement"} | query)

    assert "No other dataset has mostly the same cell types" in render_agreement().empty_state_text
    earlier_pin = UrlState.from_pin_url("colocalization?dataset=brain&tab=agreement")
    assert render_agreement(**earlier_pin.query).url_state.get_text("with") == f"{unrelated.id}-measured"
    related = add_tissue(library, "other brain", "ABCDEFZ")
    assert render_agreement().get_pinned_url_state().get_text("with") == f"{related.id}-measured"


def test_spot_table_is_removed_and_restored_and_its_pins_remain(library):
    dataset = library.add_dataset(simulate_lesioned_tissue(), "tissue")
    context = create_context(library, "colocalization", tab="agreement")
    contents = "data:," + base64.b64encode(build_spot_table(dataset).to_csv(index=False).encode()).decode()
    query = add_spot_table(context, {"name": "wrong.csv", "contents": contents}).changes

    def has_figures(**query):
        return bool(render_url(library, "colocalization", tab="agreement", **query).figures)

    _, undo_request = remove_spot_table(context, {"table": query["with"], "removed": True}).undo
    assert (has_figures(), has_figures(**query)) == (False, True)
    remove_spot_table(context, undo_request)
    assert has_figures()


def test_line_is_refused_if_the_section_was_flipped_after_its_map_was_drawn(library):
    dataset = library.add_dataset(simulate_striped_tissue(400, n_sections=1), "stripes")
    grid = render_url(library, "niches", tab="profile").maps["line"].spec.grid
    line = ",".join(map(str, grid.facets[0].to_plane(np.array([[50, 100], [350, 100]])).ravel()))
    query = {"tab": "profile", "line": line, "line-of": grid.plane_id}
    assert render_url(library, "niches", **query).url_state.get_numbers("ends") == pytest.approx([50, 100, 350, 100])
    orient_sections(dataset, "measured", ["s0"], flip=True)
    output = render_url(library, "niches", **query)
    assert output.url_state.query == {"tab": ["profile"]}
    assert STALE_PAGE_MESSAGE in [notice.children for notice in output.find_elements(Notice)]
