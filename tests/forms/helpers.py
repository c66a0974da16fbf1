"""Helpers for tests of pages: rendering without a browser, and operating tables and buttons in one."""

import json
from unittest.mock import patch

import pandas as pd

from nichelens.dashboard.access.settings import ServerSettings
from nichelens.dashboard.figures.map_scene import build_map_scene, build_vector_shapes
from nichelens.dashboard.framework.cards import MapCard
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.url_state import UrlState
from nichelens.dashboard.maps.layers import RasterLayer
from nichelens.dashboard.maps.rasterization import composite_layers
from nichelens.dashboard.maps.window import RasterWindow
from nichelens.dashboard.shell.routing import render_tab
from nichelens.models.running import run

DELAY_RENDER_RESPONSES = """(delayMs) => {
    const originalFetch = window.fetch;
    window.fetch = async (url, ...options) => {
        const response = await originalFetch(url, ...options);
        if (String(url).includes("_dash-update-component")) await new Promise((done) => setTimeout(done, delayMs));
        return response;
    };
}"""
READ_GRID_COLUMN = """([selector, column]) => {
    const api = agGrid.getGridApi(document.querySelector(`${selector} .card-slot > div`));
    const values = [];
    api.forEachNodeAfterFilterAndSort((node) => values.push(node.data[column]));
    return values;
}"""


def create_context(library, page, **query):
    return RequestContext(ServerSettings(library), UrlState(page, {}).with_changes(query))


def render_url(library, page, **query):
    """Return the `RenderOutput` of a tab. A task that needs a job is run in this process instead."""
    while True:
        context = create_context(library, page, **query)
        with patch.object(context.results, "submit_job", return_value=None) as submit_job:
            output = render_tab(context)
        if not submit_job.called:
            return output
        for call in submit_job.call_args_list:
            run(*call.args, replace_current=False)


def serialize_figures(output):
    """Build what a browser would receive for each figure, assert that it is not empty, and return it by name."""
    return {name: _serialize_figure(card) for name, card in output.figures.items()}


def _serialize_figure(card):
    if not isinstance(card, MapCard):
        figure = card.plot()
        assert figure.data
        return json.loads(figure.update_layout(template="none").to_json())
    spec = card.spec
    left, right, bottom, top = spec.grid.viewport
    side = max(right - left, top - bottom)
    window = RasterWindow((left, left + side, bottom, bottom + side), 128, 128)
    raster_layers = [layer for layer in spec.layers if isinstance(layer, RasterLayer)]
    assert composite_layers(spec.grid, raster_layers, window).getbbox()
    return json.loads(json.dumps([build_map_scene(spec), build_vector_shapes(spec)], allow_nan=False))


def serialize_plots(output):
    """Build all figures, and return those that plotly draws. Unlike a map, it parses their texts as markup."""
    return [figure for name, figure in serialize_figures(output).items() if name not in output.maps]


def delay_responses(session, delay_ms=700):
    """Delay every later render response, as a busy server would."""
    session.page.evaluate(DELAY_RENDER_RESPONSES, delay_ms)
    return session


def get_button(session, label):
    return session.page.get_by_role("button", name=label, exact=True).first


def download_csv(session):
    """Click the first CSV button, and return the downloaded table."""
    with session.page.expect_download() as download:
        get_button(session, "CSV").click()
    session.wait_until_idle()
    return pd.read_csv(download.value.path())


def get_row_data(grid):
    """Return the rows that the component `grid` sends to the browser."""
    return json.loads(getattr(grid, "data-content"))["rowData"]


def read_column(session, table_name, column):
    """Return the values of a column of a data grid, in the order of its rows."""
    session.page.wait_for_selector(f"#{table_name}-panel .ag-header-cell")
    return session.page.evaluate(READ_GRID_COLUMN, [f"#{table_name}-panel", column])
