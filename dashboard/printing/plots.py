"""Draw a plotly figure at a size in points."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from nichelens.dashboard.figures.source_data import get_source_data
from nichelens.dashboard.printing import overlays
from nichelens.dashboard.printing.axes import Axis, Frame, Properties
from nichelens.dashboard.printing.drawing import MIN_FONT_SIZE_PT, Box, Drawing, PrintStyle
from nichelens.dashboard.printing.keys import Body, Keys, draw_with_keys
from nichelens.dashboard.printing.plot_model import PlotModel, Subplot
from nichelens.dashboard.printing.point_labels import PointLabel, draw_point_labels
from nichelens.dashboard.printing.scenes import project_scene
from nichelens.dashboard.printing.subplot_grid import SubplotGrid, arrange_subplots
from nichelens.dashboard.printing.support import list_unsupported_properties
from nichelens.dashboard.printing.text import Text, strip_markup
from nichelens.dashboard.printing.ticks import TITLE_GAP_EM, draw_axis, draw_grid
from nichelens.dashboard.printing.trace_tables import tabulate_traces
from nichelens.dashboard.printing.traces import Scatter
from nichelens.data.figure_layouts import Titles

MAX_LAYOUT_PASSES = 10
MARGIN_TOLERANCE_PT = 0.1
MAX_LABEL_FRACTION = 0.45  # of the panel's width
PIXEL_LAYOUT_FONT_SIZE_PX = 11  # the smallest in a figure whose `meta["width"]` says that its x axis is in pixels
CROWDED_NOTE = "Some texts overlap."


class PlotChart:
    """A plotly figure as a `Chart`.

    Parameters
    ----------
    figure
        The figure, built in print mode.
    height_px
        Its height on a page. It matters only if the figure is laid out in pixels.
    view
        The ranges by axis, such as "xaxis2", and the "camera", that the user has set in the browser.
    """

    def __init__(self, figure: go.Figure, height_px: int | None = None, view: Mapping[str, Any] | None = None) -> None:
        figure.layout.template = {}
        self._figure, self._height_px, view = figure, height_px or figure.layout.height, view or {}
        traces, layout = [trace.to_plotly_json() for trace in figure.data], figure.layout.to_plotly_json()
        self.unsupported_properties = list_unsupported_properties(traces, layout)
        if any(trace["type"] == "scatter3d" for trace in traces):
            traces, layout = project_scene(traces, layout, view.get("camera"))
        else:
            layout |= {name: layout.get(name, {}) | {"range": view[name]} for name in view if name != "camera"}
        self._model = PlotModel(traces, layout)
        self.keys = self._model.keys
        self.is_stretchable = not any(subplot.has_equal_scales for subplot in self._model.subplots)
        self._shared_titles = _find_sole_axis_titles(self._model) | {
            key: annotation["text"]
            for annotation in self._model.annotations
            if (key := overlays.get_shared_title_axis(annotation))
        }
        self._width_px = meta.get("width") if isinstance(meta := layout.get("meta"), dict) else None

    @property
    def default_titles(self) -> Titles:
        x_title, y_title = (strip_markup(self._get_default_title(key)) for key in "xy")
        return Titles("", x_title, y_title, strip_markup(self.keys.title))

    def tabulate(self) -> pd.DataFrame:
        table = get_source_data(self._figure)
        return tabulate_traces(self._model) if table is None else table

    def draw(self, style: PrintStyle, titles: Titles, keys: Keys, width: float, height: float | None) -> Drawing:
        notes = []
        if self._width_px:
            font_size = PIXEL_LAYOUT_FONT_SIZE_PX * width / self._width_px
            notes = [CROWDED_NOTE] if font_size < 0.95 * MIN_FONT_SIZE_PT else []
            style = replace(style, font_size=Text.from_plain("", style).resize(font_size).size)
            height = height or (self._height_px and self._height_px * style.points_per_px)
        dot_scales: list[float] = []

        def draw_body(body_width: float, body_height: float | None) -> Body:
            return self._draw_body(style, titles, MAX_LABEL_FRACTION * width, dot_scales, body_width, body_height)

        drawing = draw_with_keys(draw_body, keys, style, width, height)
        if keys.legend and dot_scales[0] < 1:  # the legend explains the sizes of the dots
            entries = tuple(replace(entry, size_px=entry.size_px * dot_scales[0]) for entry in keys.legend.entries)
            keys = replace(keys, legend=replace(keys.legend, entries=entries))
            drawing = draw_with_keys(draw_body, keys, style, width, height)
        drawing.notes += notes
        return drawing

    def _get_default_title(self, key: str) -> str:
        axis_titles = (axis.title for axis in self._model.axes.values() if axis.name[0] == key and axis.title)
        return self._shared_titles.get(key) or next(axis_titles, "")

    def _build_title(self, key: str, markup: str, titles: Titles, style: PrintStyle) -> Text:
        """Return the edited title of the axes that have the default title, and `markup` for others."""
        edited_title = titles.x_title if key == "x" else titles.y_title
        if edited_title is None or markup != self._get_default_title(key):
            return Text.from_markup(markup, style)
        return Text.from_plain(edited_title, style)

    def _draw_body(
        self,
        style: PrintStyle,
        titles: Titles,
        max_label_width: float,
        dot_scales: list[float],
        width: float,
        height: float | None,
    ) -> Body:
        """Append the factor at which dots do not overlap to `dot_scales`, and apply the first factor in it."""
        model, gap = self._model, TITLE_GAP_EM * style.font_size
        x_title, y_title = (
            self._build_title(key, self._shared_titles[key], titles, style) if key in self._shared_titles else None
            for key in "xy"
        )
        x_title = x_title and x_title.wrap(0.85 * width)
        y_title = y_title and y_title.wrap(0.8 * height if height else 18 * style.font_size)
        width -= y_title.height + gap if y_title else 0
        height = height and height - (x_title.height + gap if x_title else 0)

        # The labels depend on the size of the subplots and the reverse, so the margins are found by iteration.
        margins = np.zeros((len(model.subplots), 4))
        for pass_index in range(MAX_LAYOUT_PASSES):
            grid = arrange_subplots(model, margins, style.font_size, width, height)
            labels = [self._draw_labels(subplot, grid, style, titles, max_label_width) for subplot in model.subplots]
            boxes = [frame.box for frame in grid.frames.values()]
            needed = np.array(
                [
                    np.abs(np.subtract(box.unite(label.extent or box), box))
                    for box, label in zip(boxes, labels, strict=True)
                ]
            )
            if pass_index >= 2:  # margins that only grow cannot oscillate
                needed = np.maximum(needed, margins)
            if np.abs(needed - margins).max() < MARGIN_TOLERANCE_PT:
                break
            margins = needed

        dot_scales.append(min(_compute_dot_scale(subplot, frame, style) for subplot, frame in grid.frames.items()))
        drawing = self._draw_data(grid, style, dot_scales[0])
        for label in labels:
            drawing.add_drawing(label)
        area, bounds = grid.area, drawing.bounds
        if x_title:
            x = min(area.left + area.width / 2, bounds.right - x_title.width / 2)
            drawing.add_drawing(x_title.draw(x, bounds.bottom + gap, "center"))
        if y_title:
            drawing.add_drawing(
                y_title.draw(bounds.left - gap, area.top + area.height / 2, "center", "bottom", angle=90)
            )
        return Body(drawing, area.intersect(drawing.bounds) or area)

    def _draw_labels(
        self, subplot: Subplot, grid: SubplotGrid, style: PrintStyle, titles: Titles, max_label_width: float
    ) -> Drawing:
        """Draw everything of a subplot that may need a margin: its axes, annotations and outer texts."""
        drawing, model, frame = Drawing(), self._model, grid.frames[subplot]
        for axis in subplot.x_axis, subplot.y_axis:
            if model.get_anchor(axis) is subplot:
                title = self._build_axis_title(axis, titles, style)
                drawing.add_drawing(draw_axis(axis, frame, style, title, max_label_width))
        for trace in subplot.traces:
            drawing.add_drawing(trace.draw_outer_text(frame, style))
            if isinstance(trace, Scatter) and "markers" in trace.mode and len(trace.x):
                points = frame.convert_points(trace.x, trace.y)
                if (is_inside := frame.box.pad(0.5).contains_points(points)).any() and not subplot.y_axis.is_nominal:
                    drawing.include_box(
                        Box.from_points(points[is_inside], trace.get_marker_radii(style)[is_inside, None])
                    )
        for annotation in self._list_annotations(subplot):
            if not overlays.find_labelled_marker(annotation, subplot):
                drawing.add_drawing(overlays.draw_annotation(annotation, subplot, grid, style))
        return drawing

    def _build_axis_title(self, axis: Axis, titles: Titles, style: PrintStyle) -> Text:
        """A title that the user adds to a figure without one goes on its first axis only."""
        key = axis.name[0]
        if key in self._shared_titles or (not axis.title and axis.name != key):
            return Text.from_plain("", style)
        return self._build_title(key, axis.title, titles, style)

    def _list_annotations(self, subplot: Subplot) -> list[Properties]:
        return [
            annotation
            for annotation in self._model.annotations
            if not overlays.get_shared_title_axis(annotation)
            and overlays.find_annotated_subplot(annotation, self._model) is subplot
        ]

    def _draw_data(self, grid: SubplotGrid, style: PrintStyle, dot_scale: float) -> Drawing:
        drawing, model = Drawing(), self._model

        def draw_shapes(*, is_below: bool) -> None:
            for shape in model.shapes:
                if (shape.get("layer") in ("below", "between")) == is_below:
                    drawing.add_drawing(overlays.draw_shape(shape, model, grid, style))

        draw_shapes(is_below=True)
        for subplot, frame in grid.frames.items():
            for axis in subplot.x_axis, subplot.y_axis:
                drawing.add_drawing(draw_grid(axis, frame, style))
                drawing.include_box(frame.box if axis.is_visible else None)
            for trace in subplot.traces:
                if dot_scale < 1 and "size" in trace.marker:
                    marker = trace.marker | {"size": np.multiply(trace.marker["size"], dot_scale)}
                    trace = copy.copy(trace)
                    trace.properties = trace.properties | {"marker": marker}
                drawing.add_drawing(trace.draw(frame, style))
        draw_shapes(is_below=False)
        for subplot, frame in grid.frames.items():
            drawing.add_drawing(self._draw_point_labels(subplot, frame, style))
        return drawing

    def _draw_point_labels(self, subplot: Subplot, frame: Frame, style: PrintStyle) -> Drawing:
        scatters = subplot.filter_traces(Scatter)
        labels = [label for trace in scatters for label in trace.list_point_labels(frame, style)]
        for annotation in self._list_annotations(subplot):
            if marker := overlays.find_labelled_marker(annotation, subplot):
                trace, index = marker
                point = frame.convert_points(trace.x[index : index + 1], trace.y[index : index + 1])
                direction = int(np.sign(annotation.get("xshift", 0))), -int(np.sign(annotation.get("yshift", 0)))
                text, radius = overlays.build_annotation_text(annotation, style), trace.get_marker_radii(style)[index]
                if frame.box.contains_points(point)[0]:
                    labels.append(PointLabel(text, point[0], radius, direction))
        if not labels:
            return Drawing()
        scatters = [trace for trace in scatters if "markers" in trace.mode]
        points = np.concatenate([np.empty((0, 2)), *(frame.convert_points(trace.x, trace.y) for trace in scatters)])
        radii = np.concatenate([np.empty(0), *(trace.get_marker_radii(style) for trace in scatters)])
        return draw_point_labels(labels, frame.box, points, radii)


def _find_sole_axis_titles(model: PlotModel) -> dict[str, str]:
    """Return the x title of several columns, and the y title of several rows, if only one of their axes has it."""
    domains = {"x": {plot.x_domain for plot in model.subplots}, "y": {plot.y_domain for plot in model.subplots}}
    titles = {}
    for key in "xy":
        axes = [axis for axis in model.axes.values() if axis.name[0] == key]
        texts = [axis.title for axis in axes if axis.title]
        if len(texts) == 1 < len(domains[key]) and len({axis.is_nominal for axis in axes}) == 1:
            titles[key] = texts[0]
    return titles


def _compute_dot_scale(subplot: Subplot, frame: Frame, style: PrintStyle) -> float:
    """Return the factor by which the markers on a grid of rows and columns must shrink in order not to overlap."""
    if not (subplot.x_axis.is_nominal and subplot.y_axis.is_nominal):
        return 1
    max_radius = max(
        (
            trace.get_marker_radii(style)[np.isfinite(trace.x)].max(initial=0)
            for trace in subplot.filter_traces(Scatter)
        ),
        default=0,
    )
    pitch = min(frame.box.width / np.ptp(frame.x_range), frame.box.height / np.ptp(frame.y_range))
    return min(1, 0.48 * pitch / max_radius) if max_radius else 1
