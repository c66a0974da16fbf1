"""The Spatial domains tab."""

import numpy as np
import pandas as pd
import pytest

from nichelens.dashboard.framework.screen import Screen
from nichelens.data.core.group_colours import get_column_colours
from nichelens.data.library import Library
from nichelens.models.running import run
from nichelens.models.tasks.domains import DOMAIN_COLUMN, Domains
from nichelens.models.tasks.integrate import Integrate
from tests.domains.builders import simulate_domains
from tests.forms.helpers import render_url


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    library = Library(tmp_path_factory.mktemp("domains"))
    run(Domains(), library.add_dataset(simulate_domains(label="cell_type"), "tissue"))
    return library.dataset("tissue")


def render_figure(dataset, name, **query):
    output = render_url(dataset.library, "niches", tab="domains", figure=name, **query)
    return output.figures[name].build_figure(Screen())


def test_page_shows_the_result_of_the_command_in_its_colours(dataset):
    bars = render_figure(dataset, "sections").data
    assert {bar.customdata[0]: bar.marker.color for bar in bars} == get_column_colours(dataset, DOMAIN_COLUMN)
    used_results = render_url(dataset.library, "niches", tab="domains").context.results.used
    assert [result.key for result in used_results] == [dataset.get_current_result("domains").key]


def test_composition_is_the_fraction_of_each_type(dataset):
    series = [dataset.get_column(name).series for name in (DOMAIN_COLUMN, "cell_type")]
    expected = pd.crosstab(*series, normalize="index")
    for bar in render_figure(dataset, "composition").data:
        np.testing.assert_allclose(bar.x, expected.loc[list(bar.customdata), bar.name])


def test_clicked_dot_shows_the_markers_of_its_domain(dataset):
    name = render_figure(dataset, "markers").data[0].customdata[0]
    assert name == dataset.get_labels(DOMAIN_COLUMN).names[0]
    genes = render_figure(dataset, "markers", domain=name).layout.xaxis.ticktext
    assert set(genes[:4]) == {"Gene8", "Gene9", "Gene10", "Gene11"}


def test_clicked_number_changes_the_domains_but_not_the_suggestion(dataset):
    count = render_figure(dataset, "number").data[0].customdata[0]
    assert len(render_figure(dataset, "sections", domains=count).data) == 2
    assert render_figure(dataset, "number", domains=count).layout.annotations[0].x == 3


def test_link_keeps_its_batches_after_the_dataset_chooses_others(library):
    tissue = simulate_domains(n_cells=200)
    tissue.columns["run"] = pd.Categorical(np.where(np.arange(200) < 100, "first", "second"))
    dataset = library.add_dataset(tissue, "tissue")

    def get_batch(output):
        return output.context.results.used[-1].parameters["batch"]

    link = render_url(library, "niches", tab="domains").url_state
    run(Integrate(batch="run"), dataset)
    assert get_batch(render_url(library, "niches", **link.query)) == "sample"
    assert get_batch(render_url(library, "niches", tab="domains")) == "run"
