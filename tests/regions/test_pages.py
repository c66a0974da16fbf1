"""The Regions page and Compare's Regions tab."""

import json
from dataclasses import replace

import numpy as np
import pytest
import shapely

from nichelens.dashboard.framework.elements import Button
from nichelens.dashboard.framework.registry import ACTIONS
from nichelens.dashboard.framework.url_state import UrlState
from nichelens.dashboard.maps.layers import LineLayer
from nichelens.data.editing.orientation import orient_sections
from nichelens.data.stories import StoryStore
from nichelens.models.tasks.common.region_helpers import get_region_mask
from tests.browser import run_server
from tests.forms.helpers import create_context, render_url, serialize_figures
from tests.regions.studies import compute_true_distances, simulate_nests


def run_action(library, name, argument, fields=None, **query):
    context = replace(create_context(library, "regions", **query), fields=fields or {})
    return ACTIONS[name].handler(context, argument)


def count_outline_vertices(output):
    layers = [layer for layer in output.maps["tissue"].spec.layers if isinstance(layer, LineLayer)]
    return sum(len(layer.positions) for layer in layers)


@pytest.mark.parametrize(
    ("page", "query", "expected_figures", "has_outlines"),
    [
        ("regions", {"object": 2}, {"tissue"}, True),
        ("regions", {"tab": "draw", "gene": "Gene0"}, {"tissue"}, True),
        ("regions", {"tab": "distances", "edges": "−20, 0, 30"}, {"profile", "bands", "tissue"}, True),
        ("regions", {"tab": "distances", "to": "cells", "type": "T cell"}, {"profile", "bands", "tissue"}, False),
        ("regions", {"tab": "genes"}, {"profile", "tissue"}, True),
        ("compare", {"tab": "regions"}, {"effects", "dots", "tissue"}, True),
        ("compare", {"tab": "regions", "test": "regions"}, {"effects", "dots", "tissue"}, True),
        (
            "compare",
            {"tab": "regions", "test": "within", "band": "Distant"},
            {"effects", "dots", "tissue", "shares"},
            True,
        ),
        (
            "compare",
            {"tab": "regions", "test": "domains", "domains": "zone"},
            {"effects", "dots", "tissue", "shares"},
            False,
        ),
        (
            "compare",
            {"tab": "regions", "test": "within-domain", "domains": "zone", "domain": "y"},
            {"effects", "dots", "tissue", "shares"},
            False,
        ),
        ("explore", {"beside": "none", "outlines": "Nests"}, {"tissue"}, True),
    ],
)
def test_view_has_its_figures(study, page, query, expected_figures, has_outlines):
    output = render_url(study.library, page, **query)
    assert set(serialize_figures(output)) == expected_figures, output.empty_state_text
    assert (count_outline_vertices(output) > 0) == has_outlines


def test_links_open_the_bands_on_other_pages(study):
    buttons = {
        button.label: button for button in render_url(study.library, "regions", tab="distances").find_elements(Button)
    }
    explore, differential = (
        render_url(study.library, buttons[label].page, **buttons[label].changes, beside="none")
        for label in ("Explore", "DE")
    )
    assert [entry.name for entry in explore.maps["tissue"].spec.encoding.legend_entries][:2] == ["Core", "Inner margin"]
    assert differential.context.results.used[-1].parameters["group"] == ["Outer margin"]


def test_lasso_on_a_flipped_and_rotated_section_outlines_the_cells_within_it(tissue):
    orient_sections(tissue.dataset, "measured", ["s1"], flip=True)
    orient_sections(tissue.dataset, "measured", ["s1"], degrees=30)
    grid = render_url(tissue.library, "regions", tab="draw").maps["tissue"].spec.grid
    expected, (centre,) = np.zeros(tissue.dataset.n_cells, bool), grid.facets[1].to_plane(np.array([[200.0, 300.0]]))
    for size, query, is_inside in (150, {}, True), (50, {"region": "Lesion", "tool": "erase"}, False):
        polygon = centre + size * np.array([[-1, -1], [1, -0.5], [0, 1]])
        lasso = {"name": "tissue", "polygon": polygon.tolist()}
        run_action(tissue.library, "draw-region", lasso, {"region-name": "Lesion"}, tab="draw", **query)
        expected[grid.find_cells_in_polygon(polygon)] = is_inside
        assert np.array_equal(get_region_mask(tissue.dataset, "Lesion"), expected)
    assert len(tissue.export_regions()["features"][0]["geometry"]["coordinates"]) == 2  # the erased part is a hole


def test_pin_shows_the_region_as_it_was(tissue):
    tissue.import_regions(shapely.box(0, 0, 300, 300), name="Lesion", section="s0")
    expected = render_url(tissue.library, "regions", tab="distances").tables["band-values"].rows
    run_action(tissue.library, "pin-view", None, tab="distances")
    tissue.delete_region("Lesion")
    tissue.find_region("Tumour", name="Lesion")
    url_state = UrlState.from_pin_url(StoryStore(tissue.library).list_stories()[0].pins[0].url)
    output = render_url(tissue.library, url_state.page, **url_state.query)
    assert output.tables["band-values"].rows.equals(expected)
    assert count_outline_vertices(output) == 5


def test_browser_draws_a_region_and_retries_an_import_with_a_pixel_size(tissue, visit, tmp_path):
    geometry = shapely.geometry.mapping(shapely.box(0, 0, 1000, 1000))
    feature = {"type": "Feature", "geometry": geometry, "properties": {"objectType": "annotation", "name": "Duct"}}
    (path := tmp_path / "qupath.geojson").write_text(json.dumps([feature]))
    with run_server(tissue.library) as url:
        session = visit(url).open_page("regions", tab="draw", section="s1")
        session.drag_through("tissue", [(-100, -100), (100, -100), (100, 100), (-100, 100)])
        for scale, message in ("", "coordinates are pixels"), ("0.25", "Imported qupath.geojson"):
            session.page.get_by_label("Pixel size in the file").fill(scale)
            session.page.locator("#region-upload input").set_input_files(path)
            session.page.get_by_text(message).wait_for()
            session.wait_until_idle()
    areas = tissue.analyze("regions").set_index("region")["area"]
    assert areas.to_dict() == {"Region 1": pytest.approx(40_000, rel=0.1), "Duct": 62_500}


@pytest.mark.parametrize("target", ["region:Nests", "cells"])
def test_default_cell_type_of_gene_profiles_is_adjacent_to_the_target(workspace, target):
    imported = simulate_nests()
    distances = compute_true_distances(imported.positions)
    imported.columns["cell_type"] = np.select([distances < 0, distances < 60], ["Tumour", "Fibroblast"], "Acinar")
    assert imported.columns["cell_type"].mode().tolist() == ["Acinar"]
    workspace.library.add_dataset(imported, "tissue")
    workspace["tissue"].find_region("Tumour", name="Nests")
    output = render_url(workspace.library, "regions", tab="genes", to=target)
    assert output.figures["profile"].title.startswith("Genes in Fibroblast ")


def test_caption_says_that_a_dropped_replicate_lacks_the_target(library):
    imported = simulate_nests(4, n_cells=500)
    columns, roles = imported.columns, imported.roles
    first_animal = columns[roles.replicate].iloc[0]
    columns.loc[(columns[roles.replicate] == first_animal) & (columns[roles.label] == "Tumour"), roles.label] = "Mural"
    library.add_dataset(imported, "study")
    figures = render_url(library, "compare", tab="regions", to="cells", target="Tumour").figures
    assert f"{first_animal} (no target in its sections)" in figures["dots"].caption
    assert "without p-values" in figures["effects"].caption
    assert "confidence intervals" not in figures["effects"].caption
