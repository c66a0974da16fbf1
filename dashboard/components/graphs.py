"""Dash components for figures: a plotly graph, the container of a map, and their export button."""

import json
from collections.abc import Mapping
from typing import Any

import plotly.graph_objects as go
from dash import html

from nichelens.dashboard.components.blocks import build_icon, build_slot
from nichelens.dashboard.figures.map_scene import build_map_scene, build_vector_shapes, encode_viewport
from nichelens.dashboard.framework.cards import FigureSpec, MapCard
from nichelens.dashboard.framework.screen import Screen
from nichelens.dashboard.framework.url_state import UrlState

PLOTLY_CONFIG = {"showSendToCloud": False, "displaylogo": False, "displayModeBar": False, "responsive": True}


def build_graph(spec: FigureSpec, screen: Screen) -> html.Div:
    figure = spec.build_figure(screen)
    height, is_clickable = figure.layout.meta["height"], bool(spec.click_parameters)
    return build_plot(spec.name, figure, height, spec.plotly_config, is_clickable=is_clickable)


def build_plot(
    name: str, figure: go.Figure, height: int, config: Mapping[str, object] | None = None, *, is_clickable: bool = False
) -> html.Div:
    """Return the slot of a figure that is `height` pixels tall. `config` adds to `PLOTLY_CONFIG`."""
    content = {"figure": figure, "config": PLOTLY_CONFIG | dict(config or {})}
    return build_slot("graph", name, content, height, is_clickable=is_clickable)


def build_map(card: MapCard, url_state: UrlState) -> html.Div:
    """Return the container of an interactive map. `url_state` is the URL from which its viewport was read."""
    parameter = card.zoom_parameter
    view = {
        "viewport": encode_viewport(card.spec.visible_viewport),
        "defaultViewport": encode_viewport(card.default_viewport),
        "zoomParameter": parameter,
        "zoomQuery": [url_state.get_text(parameter), url_state.get_text(f"{parameter}-of")],
        "dragMode": card.drag_mode,
        "clickAction": card.click_action,
        "lassoAction": card.lasso_action,
    }
    return _build_map_container(card.name, card, view)


def build_static_map(name: str, card: MapCard) -> html.Div:
    """Return the container of a map that ignores the pointer and the page's URL."""
    return _build_map_container(name, card, {"viewport": encode_viewport(card.spec.visible_viewport)})


def _build_map_container(name: str, card: MapCard, view: dict[str, Any]) -> html.Div:
    """assets/maps.js mounts a viewer in the container. A render response sends only the attributes that changed."""
    values = {
        "data-scene": build_map_scene(card.spec),
        "data-shapes": build_vector_shapes(card.spec),
        "data-view": view,
    }
    attributes: dict[str, Any] = {attribute: json.dumps(value) for attribute, value in values.items()}
    style = {"height": f"{card.height}px"}
    return html.Div(id={"type": "map", "name": name}, className="map-container", style=style, **attributes)


def build_export_button(figure_name: str) -> html.Button:
    """Return the button for which assets/export.js shows a menu of formats."""
    attributes: dict[str, Any] = {"data-export": figure_name, "aria-label": "Export figure", "aria-haspopup": "true"}
    return html.Button(build_icon("download"), className="btn btn-sm btn-quiet", title="Export figure", **attributes)
