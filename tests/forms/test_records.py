"""Actions read the element records of a tab, and build only what they need."""

from dataclasses import FrozenInstanceError
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nichelens.dashboard.components.builder import build_components
from nichelens.dashboard.components.maps import render_map
from nichelens.dashboard.framework.cards import FigureSpec
from nichelens.dashboard.framework.elements import Container, ProgressBar, Row, UrlUpdate
from nichelens.dashboard.framework.registry import Tab
from nichelens.dashboard.framework.render_output import RenderOutput
from nichelens.dashboard.framework.url_state import UrlState
from nichelens.dashboard.maps.colormap import encode_values
from nichelens.dashboard.maps.facet_arrangement import FacetSpec
from nichelens.dashboard.maps.layers import CellLayer
from nichelens.dashboard.maps.spec import MapSpec
from nichelens.data.core.groups import Groups
from tests.builders import simulate_striped_tissue
from tests.forms.helpers import create_context
from tests.server.clients import create_client, post_action

POINTER = {"name": "tissue", "x": 0, "y": 0, "max_distance": 1e6}
LASSO = {"name": "tissue", "polygon": [[-1e4, -1e4], [1e4, -1e4], [0, 1e4]]}


@pytest.mark.parametrize(
    ("action", "argument", "response_key"),
    [("hover", POINTER, "data"), ("lasso", LASSO, "changes"), ("download-table", "pairs", "download")],
)
def test_action_builds_no_figure_raster_or_data_grid(library, monkeypatch, action, argument, response_key):
    library.add_dataset(simulate_striped_tissue(300), "tissue")
    client, constructor = create_client(library), Mock(side_effect=AssertionError)
    grid_builder = "nichelens.dashboard.components.builder.build_data_grid"
    for target in "plotly.graph_objects.Figure.__init__", "PIL.Image.fromarray", grid_builder:
        monkeypatch.setattr(target, constructor)
    assert post_action(client, action, argument, "colocalization").json[response_key]
    constructor.assert_not_called()


def test_map_of_foreign_points_shows_no_dataset_labels_and_cannot_be_selected(library, monkeypatch):
    def render_tab(context):
        facets = FacetSpec("foreign", np.array([[0.0, 0.0], [9.0, 9.0]]), Groups.from_single_group(2))
        layer = CellLayer(encode_values("Error", np.array([5.0, 5.0])))
        return render_map(context, "tissue", MapSpec("Held-out cells", facets, [layer]))

    library.add_dataset(simulate_striped_tissue(50), "tissue")
    monkeypatch.setattr("nichelens.dashboard.shell.routing.get_tab", lambda context: Tab("test", "Test", render_tab))
    client = create_client(library)
    assert post_action(client, "hover", POINTER).json["data"] == [["Error", "5"]]
    assert "does not show cells of tissue" in post_action(client, "lasso", LASSO).json["error"]


def test_figures_are_listed_in_reading_order(library):
    first, second, third = (FigureSpec(name, name, Mock()) for name in "abc")
    output = RenderOutput(create_context(library, "genes"), [Row([third, Container([None, first])]), second])
    assert list(output.figures) == ["c", "a", "b"]


def test_url_update_changes_output_but_not_context(library):
    context = create_context(library, "niches", line="1,2,3,4")
    assert str(RenderOutput(context, UrlUpdate({"line": None, "ends": "5"})).url_state) == "niches?ends=5"
    assert str(context.url_state) == "niches?line=1,2,3,4"
    with pytest.raises(FrozenInstanceError):
        context.url_state = UrlState("niches", {})


def test_progress_bars_of_one_job_request_polling_and_have_distinct_ids(library):
    context, bar = create_context(library, "explore"), ProgressBar("job", 0.5, "Fitting")
    assert RenderOutput(context, [bar, bar]).needs_polling
    assert len({component.children[0].id for component in build_components([bar, bar], context)}) == 2


@settings(max_examples=60, derandomize=True)
@given(st.dictionaries(st.text(min_size=1), st.lists(st.text(), min_size=1)))
def test_url_state_round_trips_any_text(query):
    assert UrlState.from_url(str(UrlState("explore", query))) == UrlState("explore", query)
