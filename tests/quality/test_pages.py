"""The tab Quality control, and links and pins across changes of the filter."""

import json

import numpy as np
import pytest

from nichelens.dashboard.framework.elements import Button, iter_elements
from nichelens.dashboard.framework.url_state import UrlState
from nichelens.dashboard.pages.present.rendered_pin import RenderedPin
from nichelens.data.stories import StoryStore
from nichelens.models.running import run
from nichelens.models.tasks.cellular_neighbourhoods import CellularNeighbourhoods
from nichelens.models.tasks.colocalization import Colocalization
from tests.editing.helpers import perform_action
from tests.forms.helpers import create_context, render_url
from tests.quality.builders import apply_filter
from tests.server.clients import get_page_text, post_action, request_page


def render_quality_tab(library, **query):
    return render_url(library, "datasets", tab="qc", **query)


def click_button(client, dataset, output, label, **options):
    elements = iter_elements([output.root, output.context.controls.main_elements])
    (button,) = (element for element in elements if isinstance(element, Button) and element.label == label)
    return perform_action(client, button.action, button.argument, dataset, **options)


def open_link(client, url):
    """Return the query in the address bar after a new browser tab has opened `url`."""
    return UrlState.from_url(json.loads(request_page(client, url).text)["response"]["response"]["data"]["url"])


def test_previewed_thresholds_are_what_the_button_applies(study, library, client):
    run(Colocalization(), study)
    output = render_quality_tab(library, **{"min-counts": 55, "max-area": 80})
    is_excluded = (study.sparse_layer().cell_totals < 55) | (study.get_column("cell_area").numeric_values > 80)
    losses = output.tables["losses"].rows.set_index("group")["n_excluded"]
    assert losses["treated"] == np.sum(is_excluded & (study.conditions.codes == 1))
    np.testing.assert_array_equal(output.maps["status-map"].spec.layers[0].highlight, is_excluded)
    response = click_button(client, study, output, "Apply thresholds", fields={"filter-reason": "debris"})
    assert "This drops" in response["question"]
    dataset = library.dataset("Study")
    np.testing.assert_array_equal(dataset.pass_mask.is_passing, ~is_excluded)
    assert "fewer than 55 counts (debris)" in dataset.describe_filter()
    click_button(client, dataset, render_quality_tab(library, **{"max-area": ""}), "Apply thresholds")
    assert list(library.dataset("Study").cell_filter.rules) == ["min-counts"]
    click_button(client, dataset, render_quality_tab(library), "Clear filter")
    assert list(library.dataset("Study").manifest.current_results) == ["colocalization"]


def test_highlighted_group_and_lasso_are_excluded(study, library, client):
    click_button(client, study, render_quality_tab(library, by="animal", group="mouse 3"), "Exclude mouse 3")
    spec = render_quality_tab(library).maps["status-map"].spec
    left, right, bottom, top = spec.grid.viewport
    polygon = [[left, bottom], [(left + right) / 2, bottom], [(left + right) / 2, top], [left, top]]
    lasso = {"name": "status-map", "polygon": polygon}
    (selection,) = post_action(client, "lasso", lasso, "datasets?tab=qc").json["changes"]["selection"]
    is_selected = np.isin(np.arange(960), spec.grid.find_cells_in_polygon(np.array(polygon)))
    click_button(
        client, study, render_quality_tab(library, selection=selection), f"Exclude {is_selected.sum()} selected cells"
    )
    expected = ~is_selected & (study.replicates.codes != 3)
    np.testing.assert_array_equal(library.dataset("Study").pass_mask.is_passing, expected)
    assert f"{expected.sum()} of 960 cells" in get_page_text(client, "explore?beside=none")


@pytest.mark.parametrize(
    ("query", "message"), [("min-counts=-1", "at least 0"), ("min-counts=1e9", "would exclude 960 of 960 cells")]
)
def test_impossible_threshold_leaves_the_tab_usable(study, client, query, message):
    text = get_page_text(client, f"datasets?tab=qc&{query}")
    assert message in text
    assert "QC metrics by sample" in text


def test_pins_keep_their_cells_results_and_methods(study, library, client):
    expected = []
    for section in "s0", "s1":
        dataset = library.dataset("Study")
        result = run(CellularNeighbourhoods(), dataset)
        query = f"explore?beside=none&colour=column:{result.columns[0].name}"
        assert "Pinned" in post_action(client, "pin-view", url=query).json["message"]
        expected.append((dataset, result))
        apply_filter(study, ("sample", section), is_cleared=True, reason="torn")
    pins = [story.pins[0] for story in reversed(StoryStore(library).list_stories())]
    for pin, (dataset, result) in zip(pins, expected, strict=True):
        rendered = RenderedPin.from_url_state(create_context(library, "present"), UrlState.from_pin_url(pin.url))
        assert rendered.problem is None
        assert rendered.output.maps["tissue"].spec.dataset.cell_ids.equals(dataset.cell_ids)
        assert result.key in [result.key for result in rendered.results]
        assert rendered.describe_methods().count("with sample 's0' (torn)") == (dataset.n_cells < 960)
        assert "Show the current filter" in get_page_text(client, pin.url)
    assert library.dataset("Study").manifest.current_results == {}


def test_link_never_combines_a_filter_with_the_result_of_another(study, library, client):
    old_key = run(CellularNeighbourhoods(), study).key
    dataset = apply_filter(study, ("sample", "s0"))
    mixed = create_context(library, "explore", results=old_key, **{"cell-filter": dataset.filter_fingerprint}).dataset
    assert (mixed.n_cells, mixed.manifest.current_results) == (dataset.n_cells, {})
    assert create_context(library, "explore", results=old_key).dataset.n_cells == 960
    expected_filters = {
        f"dataset={study.id}": "none",  # as links were written before there was a filter
        "dataset=Study": dataset.filter_fingerprint,
        f"dataset={study.id}&cell-filter=current": dataset.filter_fingerprint,
        f"dataset={study.id}&cell-filter=../dataset": dataset.filter_fingerprint,
    }
    for query, expected in expected_filters.items():
        assert open_link(client, f"explore?beside=none&{query}").get_text("cell-filter") == expected
