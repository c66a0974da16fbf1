"""Batched markers look as plotly's own do, and a failed request for a library is repeated."""

import io
import json

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from PIL import Image

from nichelens.dashboard.figures.genes.dotplot import plot_dotplot

DRAW_BOTH_WAYS = """async (figure) => {
    const [batchedSlot, plainSlot] = ["batched", "plain"].map((id) => createHtmlElement("div", { id }));
    for (const slot of [batchedSlot, plainSlot]) slot.style = "width: 600px; height: 360px";
    document.body.replaceChildren(batchedSlot, plainSlot);
    await new PlotView(batchedSlot).setContent({ figure, config: { displayModeBar: false } });
    await Plotly.newPlot(plainSlot, figure.data, structuredClone(figure.layout), { displayModeBar: false });
}"""
ZOOM_PLOTS = """() => Promise.all([...document.querySelectorAll(".js-plotly-plot")]
    .map((plot) => Plotly.relayout(plot, { "xaxis.range": [2.5, 9.5] })))"""


def test_batched_markers_equal_those_of_plotly_before_and_after_a_zoom(server, visit):
    rng, names = np.random.default_rng(0), [f"Name {index}" for index in range(16)]
    means, fractions = (pd.DataFrame(values, names, names) for values in rng.random((2, 16, 16)))
    sources = dict.fromkeys(zip(names, names, strict=True), "Other")
    figure = plot_dotplot(means, fractions, "", (600, 360), spill_over_sources=sources)
    marker = {"color": "#3b82c4", "size": 5, "opacity": 0.4}
    figure.add_trace(go.Scatter(x=rng.uniform(0, 15, 200), y=rng.uniform(0, 15, 200), mode="markers", marker=marker))
    page = visit(server[0]).open_page("datasets").page
    page.evaluate(DRAW_BOTH_WAYS, json.loads(figure.update_layout(template="none").to_json()))
    for script in "null", ZOOM_PLOTS:
        page.evaluate(script)
        assert page.locator("#batched .point").count() < 10 < 400 < page.locator("#plain .point").count()
        pixels = np.array(Image.open(io.BytesIO(page.screenshot())).convert("RGB"), int)[:720, :600]
        assert (np.abs(pixels[:360] - pixels[360:]).max(axis=2) > 60).sum() < 50  # a dot has up to 250 pixels


def test_cards_are_drawn_after_failed_requests_for_their_libraries(server, visit):
    session = visit(server[0])
    for pattern in "**/plotly.min.js", "**/ag-grid-community.min.js":
        session.page.route(pattern, lambda route: route.abort(), times=1)
    session.open_page("genes")  # waits until every plot and table is drawn
    assert session.errors == ["Failed to load resource: net::ERR_FAILED"] * 2
    session.errors.clear()
