"""Draw the shapes and annotations of a plotly figure."""

from typing import Any

import numpy as np

from nichelens.dashboard.printing.axes import Frame, Properties
from nichelens.dashboard.printing.colours import parse_colour
from nichelens.dashboard.printing.drawing import Box, Drawing, PrintStyle
from nichelens.dashboard.printing.markers import get_dashes
from nichelens.dashboard.printing.plot_model import PlotModel, Subplot
from nichelens.dashboard.printing.subplot_grid import SubplotGrid
from nichelens.dashboard.printing.text import Text
from nichelens.dashboard.printing.traces import DEFAULT_LINE_WIDTH_PX, Scatter
from nichelens.dashboard.style import TEXT_COLOURS

ANNOTATION_PADDING_PX = 2


def draw_shape(shape: Properties, model: PlotModel, grid: SubplotGrid, style: PrintStyle) -> Drawing:
    """Draw a line, a rectangle or an ellipse."""
    subplot, drawing = model.find_subplot(shape), Drawing()
    corners = np.array([_locate_point(shape, end, subplot, grid) for end in "01"])
    if not np.isfinite(corners).all():
        return drawing
    outline, line, opacity = corners, shape.get("line", {}), shape.get("opacity", 1)
    if shape.get("type") == "circle":
        angles = np.linspace(0, 2 * np.pi, 73)
        outline = corners.mean(axis=0) + np.column_stack([np.cos(angles), np.sin(angles)]) * np.ptp(corners, axis=0) / 2
    elif shape.get("type") != "line":
        outline = np.array(Box.from_points(corners).corners)[[0, 1, 2, 3, 0, 1]]
    if "fillcolor" in shape:
        drawing.add_polygons([outline], parse_colour(shape["fillcolor"], opacity))
    width = style.convert_line_width(line.get("width", DEFAULT_LINE_WIDTH_PX))
    drawing.add_line(
        outline, parse_colour(line.get("color", TEXT_COLOURS[style.theme]), opacity), width, get_dashes(line)
    )
    clipped = Drawing()
    is_on_paper = "paper" in (shape.get("xref"), shape.get("yref"))
    clipped.add_drawing(drawing, clip=(grid.area if is_on_paper else grid.frames[subplot].box).pad(width / 2))
    return clipped


def build_annotation_text(annotation: Properties, style: PrintStyle) -> Text:
    return Text.from_markup(annotation.get("text", ""), style, colour=annotation.get("font", {}).get("color"))


def get_shared_title_axis(annotation: Properties) -> str | None:
    """Return "x" or "y" if the annotation is the axis title that several subplots share."""
    if annotation.get("xref") == annotation.get("yref") == "paper":
        if annotation["y"] <= 0 and annotation.get("yanchor") == "top":
            return "x"
        if annotation["x"] <= 0 and annotation.get("textangle") == -90:
            return "y"
    return None


def find_annotated_subplot(annotation: Properties, model: PlotModel) -> Subplot:
    """Return the subplot to whose axes an annotation refers, or else the nearest one."""
    if not annotation.get("xref") == annotation.get("yref") == "paper":
        return model.find_subplot(annotation)
    x, y = annotation["x"], 1 - annotation["y"]
    return min(
        model.subplots, key=lambda plot: abs(x - np.clip(x, *plot.x_domain)) + abs(y - np.clip(y, *plot.y_domain))
    )


def find_labelled_marker(annotation: Properties, subplot: Subplot) -> tuple[Scatter, int] | None:
    """Return the trace and index of the marker that an annotation is shifted away from, if there is one."""
    references = annotation.get("xref", "x"), annotation.get("yref", "y")
    is_shifted = annotation.get("xshift") or annotation.get("yshift")
    if (
        not is_shifted
        or references != (subplot.x_axis.name, subplot.y_axis.name)
        or subplot.x_axis.categories
        or subplot.y_axis.categories
    ):
        return None
    for trace in subplot.filter_traces(Scatter):
        is_match = np.isclose(trace.x, annotation["x"]) & np.isclose(trace.y, annotation["y"])
        if "markers" in trace.mode and is_match.any():
            return trace, int(is_match.argmax())
    return None


def draw_annotation(annotation: Properties, subplot: Subplot, grid: SubplotGrid, style: PrintStyle) -> Drawing:
    """Draw an annotation, unless its anchor is outside the axes' ranges. A heading is fitted to its subplot."""
    drawing, box = Drawing(), grid.frames[subplot].box
    x, y = _locate_point(annotation, "", subplot, grid)
    is_on_axes = [annotation.get(f"{key}ref", key)[-1] not in "rn" for key in "xy"]  # not "paper" or "x domain"
    is_outside = [not box.left - 0.5 <= x <= box.right + 0.5, not box.top - 0.5 <= y <= box.bottom + 0.5]
    if subplot.y_axis.is_visible and np.logical_and(is_on_axes, is_outside).any():
        return drawing
    horizontal: Any = annotation.get("xanchor", "auto").replace("auto", "center")
    vertical: Any = annotation.get("yanchor", "auto").replace("auto", "middle")
    text, angle = build_annotation_text(annotation, style), -annotation.get("textangle", 0)
    if not angle and (not is_on_axes[0] or (horizontal == "left" and x < box.left + 0.1 * box.width)):
        max_width = box.right - x if is_on_axes[0] else box.width + style.font_size / 2
        text = text.shrink(max_width).elide(max_width)
    label = text.draw(angle=angle, align=annotation.get("align", "center"))
    padding = annotation.get("borderpad", ANNOTATION_PADDING_PX) * style.points_per_px
    x += annotation.get("xshift", 0) * style.points_per_px + {"left": padding, "right": -padding}.get(horizontal, 0)
    y += -annotation.get("yshift", 0) * style.points_per_px + {"top": padding, "bottom": -padding}.get(vertical, 0)
    placed = Drawing()
    label_box = placed.add_aligned(label, x, y, horizontal, vertical)
    if "bgcolor" in annotation:
        drawing.add_polygons([label_box.corners], parse_colour(annotation["bgcolor"]))
    drawing.add_drawing(placed)
    return drawing


def _locate_point(element: Properties, suffix: str, subplot: Subplot, grid: SubplotGrid) -> tuple[float, float]:
    """Return the page coordinates of the properties `x` and `y`, each followed by `suffix`."""
    frame = grid.frames[subplot]
    unit_frame, coordinates = Frame(frame.box, (0, 1), (0, 1)), []
    for key, axis in ("x", subplot.x_axis), ("y", subplot.y_axis):
        reference, value = element.get(f"{key}ref", key), element[key + suffix]
        if reference == "paper":
            coordinates.append(grid.locate_paper_x(value) if key == "x" else grid.locate_paper_y(value))
            continue
        target = unit_frame if reference.endswith("domain") else frame
        # plotly expects the logarithm for an annotation on a log axis, but the value for a shape.
        if target is frame and (suffix or not axis.is_log):
            value = axis.locate_value(value)
        coordinates.append(target.convert_x(value) if key == "x" else target.convert_y(value))
    return coordinates[0], coordinates[1]
