"""Columns of results that are displayed but not saved to the dataset."""

from dataclasses import replace

import pytest

from nichelens.models.running import run
from nichelens.models.tasks.niches import Niches
from tests.builders import simulate_striped_tissue
from tests.forms.helpers import render_url
from tests.server.clients import create_client, post_action, request_page


def get_page_response(client, url):
    return request_page(client, url).json["response"]["response"]["data"]


def test_column_of_unsaved_result_stays_selectable(library):
    dataset, client = library.add_dataset(simulate_striped_tissue(300), "tissue"), create_client(library)
    result = run(Niches(factors=2), dataset, replace_current=False)
    url = get_page_response(client, f"explore?beside=none&colour=gene&results={result.key}")["url"]
    assert get_page_response(client, f"{url}&colour=column:niche")["values"]["colour"] == "column:niche"


def test_pin_omits_result_that_is_not_displayed(library):
    dataset = library.add_dataset(simulate_striped_tissue(300), "tissue")
    result = run(Niches(factors=2), dataset, replace_current=False)
    assert "results" not in render_url(library, "explore", beside="none", results=result.key).get_pinned_url_state()


@pytest.mark.parametrize(
    ("tab", "column_name"),
    [("factors", "niche"), ("subpopulations", "niche_subpopulation"), ("neighbourhoods", "cellular_neighbourhood")],
)
def test_result_does_not_shadow_its_input_column(library, tab, column_name):
    imported = simulate_striped_tissue(300)
    library.add_dataset(
        replace(imported, columns=imported.columns.assign(**{column_name: imported.columns["sample"]})), "t"
    )
    output = render_url(library, "niches", tab=tab, label=column_name, factors=2, clusters=3)
    assert output.figures
    assert output.context.dataset.get_labels(column_name).names == ("s0", "s1")


def test_url_retains_niches_that_are_input_of_displayed_niches(library):
    saved_result = run(Niches(factors=3), library.add_dataset(simulate_striped_tissue(300), "tissue"))
    url_state = render_url(library, "niches", label="niche", factors=2).get_browser_url_state()
    assert url_state.get_texts("results") == [saved_result.key]


def test_figure_export_reports_reason_for_empty_page(library):
    library.add_dataset(simulate_striped_tissue(300), "tissue")
    response = post_action(
        create_client(library), "export-figure", {"name": "factors", "format": "pdf"}, "niches?factors=99"
    )
    assert "Factors must be at most 40" in response.json["error"]
