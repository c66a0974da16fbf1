"""Draw an axis at a given length: its line, ticks, labels and title, without overlaps."""

import math
from itertools import groupby

import numpy as np

from nichelens.dashboard.printing.axes import Axis, Frame
from nichelens.dashboard.printing.colours import parse_colour
from nichelens.dashboard.printing.drawing import MIN_FONT_SIZE_PT, Box, Drawing, PrintStyle
from nichelens.dashboard.printing.text import Text
from nichelens.dashboard.style import FAINT_COLOUR, MUTED_COLOUR

# Lengths are relative to the font size.
TICK_LENGTH_EM = 0.35
LABEL_GAP_EM = 0.25
TITLE_GAP_EM = 0.4
MIN_TICK_SPACING_EM = {"x": 4.2, "y": 2.6}
MIN_LABEL_PITCH_EM = 0.98
MAX_TICK_COUNT = 7
SLANT_DEGREES = 45
OMITTED_NOTE = "Some axis labels were omitted."


def draw_axis(axis: Axis, frame: Frame, style: PrintStyle, title: Text, max_label_width: float) -> Drawing:
    """Draw an axis along its side of `frame`. Longer labels than `max_label_width` are shortened."""
    drawing, box, properties = Drawing(), frame.box, axis.properties
    if not axis.is_visible:
        return drawing
    is_far_side = properties.get("side") in ("top", "right")
    outward = 1 if is_far_side == axis.is_vertical else -1
    edge = (box.right if is_far_side else box.left) if axis.is_vertical else (box.top if is_far_side else box.bottom)

    def locate_point(along: float, distance: float) -> tuple[float, float]:
        return (edge + outward * distance, along) if axis.is_vertical else (along, edge + outward * distance)

    coordinates, labels = _select_ticks(axis, frame, style)
    shows_labels = properties.get("showticklabels", True)
    has_scale = shows_labels and not axis.is_nominal
    if has_scale or properties.get("showline"):
        ends = (box.top, box.bottom) if axis.is_vertical else (box.left, box.right)
        colour = style.text_colour if has_scale else parse_colour(MUTED_COLOUR)
        points = [*box.corners, box.corners[0]] if properties.get("mirror") else [locate_point(end, 0) for end in ends]
        drawing.add_line(points, colour, style.axis_line_width)
    tick_length = TICK_LENGTH_EM * style.font_size * has_scale
    if has_scale and labels:
        ticks = [locate_point(along, distance) for along in coordinates for distance in (0, tick_length, np.nan)]
        drawing.add_line(ticks, style.text_colour, style.axis_line_width)
    if shows_labels and labels:
        labels, angle, stride = _fit_labels(axis, box, coordinates, labels, style, max_label_width)
        if stride > 1 and axis.is_nominal:
            drawing.notes.append(OMITTED_NOTE)
        for along, label in zip(coordinates[::stride], labels[::stride], strict=True):
            x, y = locate_point(along, tick_length + LABEL_GAP_EM * style.font_size * (1.5 if angle == 45 else 1))
            if axis.is_vertical or angle:
                drawing.add_drawing(label.draw(x, y, "left" if is_far_side else "right", "middle", angle=angle))
            else:
                drawing.add_drawing(label.draw(x, y, "center", "bottom" if is_far_side else "top"))
        _draw_category_groups(drawing, axis, frame, style)
    if title:
        _draw_title(drawing, axis, box, title, TITLE_GAP_EM * style.font_size)
    return drawing


def draw_grid(axis: Axis, frame: Frame, style: PrintStyle) -> Drawing:
    """Draw the line at zero, and grid lines if the figure asks for them explicitly."""
    drawing, box = Drawing(), frame.box
    if not axis.is_visible:
        return drawing
    (low, high), convert = sorted(_get_range(axis, frame)), frame.convert_y if axis.is_vertical else frame.convert_x
    lines = []
    if axis.properties.get("showgrid"):
        lines += [(along, parse_colour(FAINT_COLOUR, 0.6)) for along in _select_ticks(axis, frame, style)[0]]
    is_zero_inside = min(-low, high) > 0.06 * (high - low)
    if axis.properties.get("zeroline", True) and is_zero_inside and not (axis.is_nominal or axis.is_log):
        lines.append((convert(0), parse_colour(axis.properties.get("zerolinecolor", FAINT_COLOUR))))
    for along, colour in lines:
        ends = [(box.left, along), (box.right, along)] if axis.is_vertical else [(along, box.top), (along, box.bottom)]
        drawing.add_line(ends, colour, style.axis_line_width)
    return drawing


def _get_range(axis: Axis, frame: Frame) -> tuple[float, float]:
    return frame.y_range if axis.is_vertical else frame.x_range


def _select_ticks(axis: Axis, frame: Frame, style: PrintStyle) -> tuple[list[float], list[Text]]:
    """Return the page coordinate along the axis, and the label, of each tick."""
    length = frame.box.height if axis.is_vertical else frame.box.width
    max_count = int(np.clip(length / (MIN_TICK_SPACING_EM[axis.name[0]] * style.font_size), 2, MAX_TICK_COUNT))
    ticks = axis.compute_ticks(_get_range(axis, frame), max_count)
    convert = frame.convert_y if axis.is_vertical else frame.convert_x
    return [convert(position) for position, _ in ticks], [Text.from_markup(text, style) for _, text in ticks]


def _fit_labels(
    axis: Axis, box: Box, coordinates: list[float], labels: list[Text], style: PrintStyle, max_width: float
) -> tuple[list[Text], float, int]:
    """Return the resized labels, their angle, and the stride at which they do not overlap."""
    pitches = np.abs(np.diff(coordinates))
    pitch = max(pitches.min(initial=box.height if axis.is_vertical else box.width), 1e-3)
    angle, pitch_em = 0, MIN_LABEL_PITCH_EM + 1.15 * (max(len(label.lines) for label in labels) - 1)
    if not axis.is_vertical:
        widths = np.array([label.width + 0.4 * style.font_size for label in labels])
        crowding = max(
            ((widths[1:] + widths[:-1]) / 2 / np.maximum(pitches, 1e-3)).max(initial=0), widths[0] / box.width
        )
        if crowding <= 1 or not axis.is_nominal:
            return labels, 0, max(math.ceil(crowding), 1) if len(labels) > 1 else 1
        is_slanted = axis.properties.get("tickangle") != -90 and pitch >= 1.5 * pitch_em * style.font_size
        angle = SLANT_DEGREES if is_slanted else 90
    if not axis.is_nominal:
        return labels, 0, math.ceil(pitch_em * style.font_size / pitch)
    size = min(pitch / pitch_em, *(label.shrink(max_width).size for label in labels))
    stride = math.ceil(pitch_em * MIN_FONT_SIZE_PT / pitch)
    return [label.resize(size).elide(max_width) for label in labels], angle, stride


def _draw_category_groups(drawing: Drawing, axis: Axis, frame: Frame, style: PrintStyle) -> None:
    """Draw the outer level of a horizontal axis with two levels of categories."""
    pairs = [(key[0], index) for key, index in axis.categories.items() if isinstance(key, tuple)]
    y = drawing.bounds.bottom + TITLE_GAP_EM * style.font_size
    for name, members in groupby(pairs, lambda pair: pair[0]):
        indices = [index for _, index in members]
        left, right = frame.convert_x(indices[0] - 0.42), frame.convert_x(indices[-1] + 0.42)
        drawing.add_line([(left, y), (right, y)], style.text_colour, style.axis_line_width)
        label = Text.from_markup(name, style).shrink(right - left).elide(right - left)
        drawing.add_drawing(label.draw((left + right) / 2, y + LABEL_GAP_EM * style.font_size, "center"))


def _draw_title(drawing: Drawing, axis: Axis, box: Box, title: Text, gap: float) -> None:
    outer, is_far_side = box.unite(drawing.extent or box), axis.properties.get("side") in ("top", "right")
    title = title.wrap(max(box.height if axis.is_vertical else box.width, 7 * title.size))
    if axis.is_vertical:
        x, y = outer.right + gap if is_far_side else outer.left - gap, (box.top + box.bottom) / 2
        drawing.add_drawing(title.draw(x, y, "center", "top" if is_far_side else "bottom", angle=90))
    else:
        x, y = (box.left + box.right) / 2, outer.top - gap if is_far_side else outer.bottom + gap
        drawing.add_drawing(title.draw(x, y, "center", "bottom" if is_far_side else "top"))
