"""The map and the table of objects that the tabs of the Regions page share."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import shapely

from nichelens.dashboard.components.maps import render_map
from nichelens.dashboard.components.spatial_cards import get_figure_height
from nichelens.dashboard.framework.cards import MapCard, TableSpec
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Button, Node
from nichelens.dashboard.maps.layers import Layer
from nichelens.dashboard.maps.outlines import build_outline_layers
from nichelens.dashboard.maps.spec import MapSpec
from nichelens.dashboard.style import UP_COLOUR
from nichelens.data.core.regions import Outlines, get_plane_name
from nichelens.models.analysis.regions.objects import FRACTION_PREFIX

MAP_WIDTH_FRACTION = 0.62
COLUMN_WIDTHS = MAP_WIDTH_FRACTION, 1 - MAP_WIDTH_FRACTION
MAP_ASPECT = 1.3
LEGEND_PX = 30
OBJECT_PARAMETER = "object"
ALL_SECTIONS = "*all"
MAX_DEFAULT_SECTIONS = 6  # more are too small to judge an outline
OBJECT_VIEW_RATIO, MIN_VIEW_SPACINGS = 1.6, 50  # the side of a viewport around an object, by its size and in cells


def _get_map_height(context: RequestContext) -> int:
    return get_figure_height(context) - LEGEND_PX


def add_section_control(context: RequestContext, outlines: Outlines) -> str | None:
    """Add a choice of the section on the map, and return it, or None for all. The default has the most objects."""
    dataset = context.dataset
    names = [name for name, size in zip(dataset.sections.names, dataset.sections.sizes, strict=True) if size]
    if len(names) < 2:
        return None
    default = ALL_SECTIONS
    if len(names) > MAX_DEFAULT_SECTIONS:
        default = max(names, key=lambda name: len(outlines.get(get_plane_name(dataset, name), ())))
    choices = {ALL_SECTIONS: "All sections"} | {name: name for name in names}
    value = context.controls.add_select("section", "On the map", choices, default, allow_radio=False)
    return None if value == ALL_SECTIONS else value


def find_clicked_object(context: RequestContext, outlines: Outlines) -> tuple[str, shapely.Polygon] | None:
    """Return the plane and the polygon of the object whose row was clicked, numbered as in `measure_objects`."""
    objects = [(plane_name, polygon) for plane_name, polygons in outlines.items() for polygon in polygons]
    number = context.url_state.get_number(OBJECT_PARAMETER)
    if number is None or not 1 <= number <= len(objects):
        return None
    return objects[np.argsort([-polygon.area for _, polygon in objects], kind="stable")[int(number) - 1]]


def build_object_map(
    context: RequestContext, title: str, layers: Sequence[Layer], outlines: Outlines, section: str | None
) -> tuple[MapSpec, list[Node]]:
    """Return a map of `layers` and `outlines` that is zoomed to the clicked object if there is one, and its tools."""
    dataset, clicked_object = context.dataset, find_clicked_object(context, outlines)
    if clicked_object and clicked_object[0] in dataset.sections.names:
        section = clicked_object[0]
    layers = [*layers, *build_outline_layers(dataset, outlines, context.screen.text_colour, section=section)]
    if clicked_object is None:
        return MapSpec.from_layout(title, dataset, layers, section=section), []
    plane_name, polygon = clicked_object
    layers += build_outline_layers(dataset, {plane_name: np.array([polygon])}, UP_COLOUR, section=section, width_px=3)
    title = f"{title}: object {context.url_state.get_text(OBJECT_PARAMETER)}"
    spec = MapSpec.from_layout(title, dataset, layers, section=section).with_aspect(MAP_ASPECT)
    vertices = spec.grid.facets[0].to_plane(shapely.get_coordinates(polygon))
    (x, y), size = (vertices.min(axis=0) + vertices.max(axis=0)) / 2, np.ptp(vertices, axis=0).max()
    radius = max(OBJECT_VIEW_RATIO * size, MIN_VIEW_SPACINGS * spec.grid.cell_spacing) / 2
    aspect = context.screen.get_body_width(MAP_WIDTH_FRACTION) / _get_map_height(context)
    half_width, half_height = radius * max(aspect, 1), radius / min(aspect, 1)
    viewport = x - half_width, x + half_width, y - half_height, y + half_height
    close_button = Button("", icon="x-lg", tooltip="Back to all objects", changes={OBJECT_PARAMETER: None})
    return replace(spec, viewport=viewport), [close_button]


def render_object_map(context: RequestContext, spec: MapSpec, **options: Any) -> MapCard:
    """Return the card of a map from `build_object_map`. `options` are passed to `render_map`."""
    return render_map(
        context,
        "tissue",
        spec,
        width_fraction=MAP_WIDTH_FRACTION,
        height=_get_map_height(context),
        aspect=MAP_ASPECT,
        zoom_group=_get_zoom_group(context),
        **options,
    )


def _get_zoom_group(context: RequestContext) -> str:
    """Return a zoom group for the clicked object, so that an earlier zoom does not hide it."""
    number = context.url_state.get_number(OBJECT_PARAMETER)
    return "tissue" if number is None else f"object{number:.0f}"


def render_object_table(
    context: RequestContext, title: str, table: pd.DataFrame, *, height: int, tools: Sequence[Node] = ()
) -> TableSpec:
    """Return the table of `measure_objects`. Its download also has the centres and the perimeters."""
    unit = context.dataset.manifest.unit or "units"
    headers = {"object": "Object", "n_cells": "Cells", "area": f"Area ({unit}²)"}
    headers |= {name: name.capitalize() for name in table.filter(["section", "condition"]) if table[name].nunique() > 1}
    fraction_columns = [name for name in table if name.startswith(FRACTION_PREFIX)]
    headers |= {name: name.removeprefix(FRACTION_PREFIX) for name in table[fraction_columns].mean().nlargest(12).index}
    return TableSpec(
        "objects",
        title,
        table,
        headers=headers,
        height=height,
        tools=tools,
        click_parameters={OBJECT_PARAMETER: "object"},
        caption="Cell types are fractions of each object's cells." if fraction_columns else None,
        hint="Click a row to see the object.",
    )
