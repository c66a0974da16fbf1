"""The base class of traces, and scatter and bar traces: their geometry in axis positions, and how they are drawn."""

import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nichelens.dashboard.printing.axes import Axis, Frame, Properties
from nichelens.dashboard.printing.colours import Colour, ColourScale, parse_colour, parse_colours
from nichelens.dashboard.printing.drawing import (
    Box,
    Drawing,
    PrintStyle,
    Shape,
    build_closed_path,
    split_at_gaps,
)
from nichelens.dashboard.printing.markers import DEFAULT_SIZE_PX, draw_markers, get_dashes
from nichelens.dashboard.printing.point_labels import PointLabel
from nichelens.dashboard.printing.text import Text
from nichelens.dashboard.style import get_contrast_colour

DEFAULT_LINE_WIDTH_PX = 2
MIN_POINTS_WITHOUT_MARKERS = 20  # plotly's default mode has markers for fewer points
TEXT_GAP_EM = 0.3


@dataclass(eq=False)
class Trace:
    """Base class of traces. `default_colour` is the trace's entry in the palette."""

    properties: Properties
    x_axis: Axis
    y_axis: Axis
    default_colour: str
    colour_scale: ColourScale | None = field(default=None, init=False)

    @property
    def marker(self) -> Properties:
        return self.properties.get("marker", {})

    @property
    def colour_values(self) -> np.ndarray | None:
        """The numbers that a colour scale maps, if there are any."""
        values = np.asarray(self.marker.get("color", ""))
        return values.astype(float) if values.dtype.kind in "iuf" and values.size else None

    def get_marker_colours(self, count: int) -> np.ndarray:
        """Return count x 4 colours, including their opacity."""
        if self.colour_scale and (values := self.colour_values) is not None:
            colours = self.colour_scale.map_values(values)
        else:
            line_colour = self.properties.get("line", {}).get("color", self.default_colour)
            colours = parse_colours(self.marker.get("color", line_colour), count)
        colours[:, 3] *= np.asarray(self.marker.get("opacity", 1), float) * self.properties.get("opacity", 1)
        return colours

    def draw(self, frame: Frame, style: PrintStyle) -> Drawing:
        raise NotImplementedError

    def draw_outer_text(self, frame: Frame, style: PrintStyle) -> Drawing:
        """Draw the text that may extend beyond the frame."""
        return Drawing()

    def _read_positions(self) -> tuple[np.ndarray, np.ndarray]:
        """Return x and y. One that is missing counts from 0."""
        x, y = (
            axis.convert_values(self.properties[key]) if key in self.properties else None
            for key, axis in (("x", self.x_axis), ("y", self.y_axis))
        )
        count = min((len(values) for values in (x, y) if values is not None), default=0)
        x, y = (np.arange(count, dtype=float) if values is None else values[:count] for values in (x, y))
        return x, y

    def _build_text(self, index: int | tuple[int, int], style: PrintStyle, colour: str | None = None) -> Text:
        """Return the `text` or the filled `texttemplate` of one item."""

        def get_item(values: Any) -> Any:
            return values if np.isscalar(values) or values is None else np.asarray(values, object)[index]

        def format_variable(match: re.Match[str]) -> str:
            return format(get_item(self.properties[match[1]]), (match[2] or "").replace("~", ""))

        markup = get_item(self.properties.get("text")) or ""
        if template := self.properties.get("texttemplate"):
            markup = re.sub(r"%\{(\w+)(?::([^}]*))?\}", format_variable, template)
        font = self.properties.get("textfont", {})
        is_bold = font.get("weight") in ("bold", 600, 700)
        return Text.from_markup(markup, style, is_bold=is_bold, colour=get_item(font.get("color")) or colour)


@dataclass(eq=False)
class Scatter(Trace):
    """Markers, lines, filled areas, error bars and text. `previous` is the trace to which an area is filled."""

    previous: Scatter | None = None

    def __post_init__(self) -> None:
        self.x, self.y = self._read_positions()
        is_stacked = "stackgroup" in self.properties
        if is_stacked and self.previous:
            self.y = np.nan_to_num(self.y) + np.interp(self.x, self.previous.x, np.nan_to_num(self.previous.y))
        has_markers = len(self.x) < MIN_POINTS_WITHOUT_MARKERS and not is_stacked
        self.mode: str = self.properties.get("mode", "lines+markers" if has_markers else "lines")
        self.fill: str = self.properties.get("fill", "tonexty" if is_stacked else "none")
        if self.fill.startswith("tonext") and not self.previous:
            self.fill = self.fill.replace("next", "zero")
        self.x_axis.include_positions(self.x, is_padded="markers" in self.mode)
        self.y_axis.include_positions(self.y, is_padded=True)
        if self.fill.startswith("tozero"):
            (self.x_axis if self.fill == "tozerox" else self.y_axis).include_positions([0], is_padded=False)
        for key, axis in ("x", self.x_axis), ("y", self.y_axis):
            axis.include_positions(self._compute_error_limits(key).ravel(), is_padded=True)

    @property
    def line_colour(self) -> str:
        marker_colour = self.marker.get("color")
        default_colour = marker_colour if isinstance(marker_colour, str) else self.default_colour
        return self.properties.get("line", {}).get("color", default_colour)

    @property
    def fill_colour(self) -> Colour | None:
        if self.fill == "none":
            return None
        opacity = self.properties.get("opacity", 1) * (1 if "fillcolor" in self.properties else 0.5)
        return parse_colour(self.properties.get("fillcolor", self.line_colour), opacity)

    def draw(self, frame: Frame, style: PrintStyle) -> Drawing:
        clipped, points = Drawing(), frame.convert_points(self.x, self.y)
        line = self.properties.get("line", {})
        if fill_colour := self.fill_colour:
            clipped.add_polygons(self._build_fill_polygons(frame), fill_colour)
        if "lines" in self.mode:
            colour = parse_colour(self.line_colour, self.properties.get("opacity", 1))
            width = style.convert_line_width(line.get("width", DEFAULT_LINE_WIDTH_PX))
            clipped.add_line(self._build_line_points(frame), colour, width, get_dashes(line))
        self._draw_error_bars(clipped, frame, style)
        drawing = Drawing()
        drawing.add_drawing(clipped, clip=frame.box.pad(style.points_per_px))
        if "markers" in self.mode and np.isfinite(points).any():
            colours = self.get_marker_colours(len(points))
            drawing.add_drawing(draw_markers(points, self.marker, colours, style, box=frame.box))
        return drawing

    def list_point_labels(self, frame: Frame, style: PrintStyle) -> list[PointLabel]:
        """Return the texts of the points within `frame`."""
        if "text" not in self.mode:
            return []
        points, count = frame.convert_points(self.x, self.y), len(self.x)
        positions = np.broadcast_to(self.properties.get("textposition", "middle center"), count)
        radii = self.get_marker_radii(style)
        return [
            PointLabel(text, points[index], radii[index], _parse_direction(positions[index]))
            for index in np.flatnonzero(frame.box.pad(0.5).contains_points(points)).tolist()
            if (text := self._build_text(index, style))
        ]

    def get_marker_radii(self, style: PrintStyle) -> np.ndarray:
        sizes_px = np.asarray(self.marker.get("size", DEFAULT_SIZE_PX), float) * ("markers" in self.mode)
        return np.broadcast_to(sizes_px * style.points_per_px / 2, len(self.x))

    def _build_line_points(self, frame: Frame) -> np.ndarray:
        points = frame.convert_points(self.x, self.y)
        if self.properties.get("connectgaps"):
            points = points[np.isfinite(points).all(axis=1)]
        x, y = np.repeat(points, 2, axis=0).T
        match self.properties.get("line", {}).get("shape"):
            case "hv":
                return np.column_stack([x[1:], y[:-1]])
            case "vh":
                return np.column_stack([x[:-1], y[1:]])
            case "hvh":
                return np.column_stack([np.r_[x[:1], np.repeat((x[1:-1:2] + x[2::2]) / 2, 2), x[-1:]], y])
        return points

    def _build_fill_polygons(self, frame: Frame) -> list[np.ndarray]:
        parts = split_at_gaps(self._build_line_points(frame))
        if self.fill == "toself" or not parts:
            return parts
        if self.previous and self.fill.startswith("tonext"):
            outline = np.concatenate([*parts, self.previous._build_line_points(frame)[::-1]])
            return [outline[np.isfinite(outline).all(axis=1)]]
        if self.fill == "tozerox":
            return [np.r_[part, [(frame.convert_x(0), y) for y in part[[-1, 0], 1]]] for part in parts]
        return [np.r_[part, [(x, frame.convert_y(0)) for x in part[[-1, 0], 0]]] for part in parts]

    def _compute_error_limits(self, key: str) -> np.ndarray:
        """Return the n x 2 ends of the error bars along "x" or "y", or none."""
        if "array" not in (error := self.properties.get(f"error_{key}", {})) or not error.get("visible", True):
            return np.empty((0, 2))
        values, axis = np.asarray(self.properties[key], float), self.x_axis if key == "x" else self.y_axis
        minus, plus = (np.asarray(error.get(name, error["array"]), float) for name in ("arrayminus", "array"))
        return np.column_stack([axis.convert_values(values - minus), axis.convert_values(values + plus)])

    def _draw_error_bars(self, drawing: Drawing, frame: Frame, style: PrintStyle) -> None:
        for key in "x", "y":
            if len(limits := self._compute_error_limits(key)):
                ends = np.column_stack([limits, np.full(len(limits), np.nan)]).ravel()
                x, y = (ends, np.repeat(self.y, 3)) if key == "x" else (np.repeat(self.x, 3), ends)
                error = self.properties[f"error_{key}"]
                width = style.convert_line_width(error.get("thickness", DEFAULT_LINE_WIDTH_PX))
                drawing.add_line(frame.convert_points(x, y), parse_colour(error.get("color", self.line_colour)), width)


@dataclass(eq=False)
class Bars(Trace):
    """Bars of `thicknesses` at `centres`, which reach from `starts` over `lengths`. `arrange_bars` completes them."""

    def __post_init__(self) -> None:
        self.is_horizontal = self.properties.get("orientation") == "h"
        x, y = self._read_positions()
        self.centres, self.lengths = (y, x) if self.is_horizontal else (x, y)
        self.starts = np.broadcast_to(np.asarray(self.properties.get("base", 0), float), len(x))
        self.thicknesses = np.ones(len(x))

    def draw(self, frame: Frame, style: PrintStyle) -> Drawing:
        clipped, boxes = Drawing(), self._compute_boxes(frame)
        colours, line = self.get_marker_colours(len(self.centres)), self.marker.get("line", {})
        widths_px = np.broadcast_to(line.get("width", 0), len(colours))
        outlines = parse_colours(line.get("color", "#444"), len(colours))
        for index, box in boxes.items():
            stroke: Properties = {
                "stroke": tuple(outlines[index]),
                "line_width": style.convert_line_width(widths_px[index]),
            }
            clipped.add_item(Shape(build_closed_path(box.corners), fill=tuple(colours[index]), **stroke), box)
        if self.properties.get("textposition", "auto") in ("inside", "auto"):
            for index, box in boxes.items():
                fill = bytes((255 * colours[index, :3]).astype(np.uint8)).hex()
                text = self._build_text(index, style, get_contrast_colour(fill))
                text = text.shrink(box.width - 1).resize(box.height)
                if text.width <= box.width - 1 and text.size <= box.height:  # the legend names the others
                    clipped.add_drawing(
                        text.draw(box.left + box.width / 2, box.top + box.height / 2, "center", "middle")
                    )
        drawing = Drawing()
        drawing.add_drawing(clipped, clip=frame.box)
        return drawing

    def draw_outer_text(self, frame: Frame, style: PrintStyle) -> Drawing:
        drawing, gap = Drawing(), TEXT_GAP_EM * style.font_size
        if self.properties.get("textposition") != "outside":
            return drawing
        for index, box in self._compute_boxes(frame).items():
            text, is_positive = self._build_text(index, style), self.lengths[index] >= 0
            if self.is_horizontal:
                x, y = box.right + gap if is_positive else box.left - gap, box.top + box.height / 2
                text = text.resize(1.3 * box.height)
                drawing.add_drawing(text.draw(x, y, "left" if is_positive else "right", "middle"))
            else:
                x, y = box.left + box.width / 2, box.top - gap if is_positive else box.bottom + gap
                drawing.add_drawing(
                    text.shrink(1.2 * box.width).draw(x, y, "center", "bottom" if is_positive else "top")
                )
        return drawing

    def _compute_boxes(self, frame: Frame) -> dict[int, Box]:
        """Return the rectangle of each bar within `frame`, by its index."""
        sides = np.column_stack([self.centres - self.thicknesses / 2, self.centres + self.thicknesses / 2])
        ends = np.column_stack([self.starts, self.starts + self.lengths])
        if (self.x_axis if self.is_horizontal else self.y_axis).is_log:  # zero lies outside a log axis
            ends[:, 0] = min(frame.x_range if self.is_horizontal else frame.y_range)
        x, y = (ends, sides) if self.is_horizontal else (sides, ends)
        (left, right), (top, bottom) = np.sort(frame.convert_x(x)).T, np.sort(frame.convert_y(y)).T
        rows = np.column_stack([left, top, right, bottom])
        boxes = {int(index): Box(*rows[index].tolist()) for index in np.flatnonzero(np.isfinite(rows).all(axis=1))}
        return {index: box for index, box in boxes.items() if box.intersect(frame.box)}


def arrange_bars(traces: list[Bars], layout: Properties) -> None:
    """Stack or group the bar traces of one subplot, and extend its axes."""
    centres = np.unique(np.concatenate([trace.centres for trace in traces]))
    pitch = np.diff(centres[np.isfinite(centres)]).min(initial=np.inf)
    pitch = pitch if np.isfinite(pitch) else 1
    mode, thickness = layout.get("barmode", "group"), pitch * (1 - layout.get("bargap", 0.2))
    stack_ends: dict[tuple[float, bool], float] = {}
    for index, trace in enumerate(traces):
        group_size = len(traces) if mode == "group" else 1
        trace.centres = trace.centres + thickness * ((index % group_size + 0.5) / group_size - 0.5)
        trace.thicknesses = trace.thicknesses * np.asarray(trace.properties.get("width", thickness / group_size), float)
        if mode in ("stack", "relative") and "base" not in trace.properties:
            trace.starts = np.zeros(len(trace.centres))
            for row, (centre, length) in enumerate(zip(trace.centres, np.nan_to_num(trace.lengths), strict=True)):
                key = centre, mode == "relative" and length < 0
                trace.starts[row] = stack_ends.get(key, 0)
                stack_ends[key] = trace.starts[row] + length
        centre_axis, length_axis = (trace.y_axis, trace.x_axis)[:: 1 if trace.is_horizontal else -1]
        half_sides = np.maximum(trace.thicknesses, pitch if "width" not in trace.properties else 0) / 2
        centre_axis.include_positions(np.r_[trace.centres - half_sides, trace.centres + half_sides], is_padded=False)
        ends = trace.starts + trace.lengths
        length_axis.include_positions(np.r_[trace.starts, ends * 1.04], is_padded=False)


def _parse_direction(text_position: str) -> tuple[int, int]:
    vertical, _, horizontal = text_position.partition(" ")
    return {"left": -1, "right": 1}.get(horizontal, 0), {"top": -1, "bottom": 1}.get(vertical, 0)
