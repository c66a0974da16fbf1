"""Legends and colour bars. They lie outside the plot, so that they are legible whatever it shows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from nichelens.dashboard.printing.axes import Properties, compute_round_values, format_tick_values
from nichelens.dashboard.printing.colours import Colour, ColourScale, flatten_colours
from nichelens.dashboard.printing.drawing import Box, Drawing, PrintStyle
from nichelens.dashboard.printing.markers import draw_markers
from nichelens.dashboard.printing.text import Text

# Lengths are relative to the font size.
GAP_EM = 0.8
ROW_HEIGHT_EM = 1.25
BAR_THICKNESS_EM = 0.7
VERTICAL_BAR_LENGTH_EM = 6
HORIZONTAL_BAR_LENGTH_EM = 13
MAX_SIDE_FRACTION = 0.25  # of the panel's width, for a legend beside the plot
MAX_SIDE_ENTRIES = 16
BAR_STEP_COUNT = 96


@dataclass(frozen=True)
class LegendEntry:
    """The markup of a name, and its swatch: a line, a plotly marker symbol, or both."""

    text: str
    colour: Colour
    symbol: str | None = None
    size_px: float = 9
    outline_colour: str | None = None
    line_width_px: float = 0
    dashes: Sequence[float] | None = None


@dataclass(frozen=True)
class Legend:
    """`title` is markup. A legend lies at its preferred `position` if it fits there, and otherwise below the plot."""

    entries: tuple[LegendEntry, ...]
    title: str = ""
    position: Literal["top", "side", "bottom"] = "side"

    def draw(self, style: PrintStyle, max_width: float, *, is_vertical: bool = False) -> Drawing:
        """Draw the entries in as many columns as fit, or in one."""
        drawing, gap = Drawing(), GAP_EM * style.font_size
        swatch_width = max(
            1.8 * style.font_size if entry.line_width_px else entry.size_px * style.points_per_px
            for entry in self.entries
        )
        text_offset = swatch_width + 0.35 * style.font_size
        texts = [Text.from_markup(entry.text, style) for entry in self.entries]
        texts = [text.wrap(max_width - text_offset) for text in texts]
        widths = np.array([text_offset + text.width + gap for text in texts])
        row_count = len(texts) if is_vertical else _count_rows(widths, max_width + gap)
        drawing.add_drawing(Text.from_markup(self.title, style).wrap(max_width).draw())
        left, top = 0.0, drawing.bounds.bottom
        for start in range(0, len(texts), row_count):
            y = top
            for entry, text in zip(self.entries[start : start + row_count], texts[start:], strict=False):
                height = text.height + (ROW_HEIGHT_EM - 1.15) * style.font_size
                height = max(height, entry.size_px * style.points_per_px + 1)
                _draw_swatch(drawing, entry, left, swatch_width, y + height / 2, style)
                drawing.add_drawing(text.draw(left + text_offset, y + height / 2, "left", "middle"))
                y += height
            left += widths[start : start + row_count].max()
        return drawing


@dataclass(frozen=True)
class ColourBar:
    """`properties` are those of plotly's colour bar, and `title` is markup."""

    scale: ColourScale
    properties: Properties
    title: str

    @property
    def is_horizontal(self) -> bool:
        return self.properties.get("orientation") == "h"

    def draw(self, style: PrintStyle, max_length: float, *, is_vertical: bool) -> Drawing:
        """Draw a vertical bar with its title to the right, or a horizontal one with its title below."""
        drawing, size, scale = Drawing(), style.font_size, self.scale
        title = Text.from_markup(self.title, style)
        length = max(VERTICAL_BAR_LENGTH_EM * size, title.width) if is_vertical else HORIZONTAL_BAR_LENGTH_EM * size
        length = min(length, 12 * size if is_vertical else length, max_length - (size if is_vertical else 3 * size))
        thickness = BAR_THICKNESS_EM * size

        def locate_point(fraction: float, across: float) -> tuple[float, float]:
            return (across, length * (1 - fraction)) if is_vertical else (length * fraction, across)

        fractions = np.linspace(0, 1, BAR_STEP_COUNT)
        colours = flatten_colours(
            scale.map_values(scale.low + fractions * (scale.high - scale.low)), style.background_colour
        )
        for step, colour in enumerate(colours):  # each step extends under the next, so that there are no seams
            ends = locate_point(step / len(colours), 0), locate_point(min((step + 2) / len(colours), 1), thickness)
            drawing.add_polygons([Box.from_points(ends).corners], tuple(colour))
        for value, markup in self._list_ticks(int(np.clip(length / size / (1.8 if is_vertical else 3.6), 2, 5))):
            fraction, label = (value - scale.low) / (scale.high - scale.low), Text.from_markup(markup, style)
            ends = locate_point(fraction, thickness), locate_point(fraction, thickness + 0.25 * size)
            drawing.add_line(ends, style.text_colour, style.axis_line_width)
            x, y = locate_point(fraction, thickness + 0.4 * size)
            drawing.add_drawing(label.draw(x, y, "left", "middle") if is_vertical else label.draw(x, y, "center"))
        bounds = drawing.bounds
        if is_vertical:
            title = title.wrap(length + size)
            drawing.add_drawing(title.draw(bounds.right + 0.25 * size, length / 2, "center", "top", angle=90))
        else:
            drawing.add_drawing(title.wrap(max_length - 2 * size).draw(length / 2, bounds.bottom, "center"))
        return drawing

    def _list_ticks(self, max_count: int) -> list[tuple[float, str]]:
        if not self.properties.get("showticklabels", True):
            return [(self.scale.low, "low"), (self.scale.high, "high")]
        values = list(self.properties.get("tickvals", ())) or compute_round_values(
            self.scale.low, self.scale.high, max_count
        )
        texts = self.properties.get("ticktext", format_tick_values(values, self.properties))
        tolerance = 1e-6 * (self.scale.high - self.scale.low)
        ticks: list[tuple[float, str]] = []
        for value, text in zip(values, texts, strict=True):
            is_clear = not ticks or value - ticks[-1][0] >= (self.scale.high - self.scale.low) / (2 * max_count + 1)
            if is_clear and self.scale.low - tolerance <= value <= self.scale.high + tolerance:
                ticks.append((value, text))
        return ticks


@dataclass(frozen=True)
class Keys:
    """The legend and colour bars of a panel."""

    legend: Legend | None = None
    colour_bars: tuple[ColourBar, ...] = ()

    @property
    def title(self) -> str:
        """The markup of the title that a user can edit: that of the first colour bar, else of the legend."""
        return self.colour_bars[0].title if self.colour_bars else self.legend.title if self.legend else ""

    def with_title(self, markup: str) -> Keys:
        if self.colour_bars:
            return replace(self, colour_bars=(replace(self.colour_bars[0], title=markup), *self.colour_bars[1:]))
        return replace(self, legend=self.legend and replace(self.legend, title=markup))


@dataclass(frozen=True)
class Body:
    """A plot with its axes but without keys. `area` is the rectangle that holds the data."""

    drawing: Drawing
    area: Box


def draw_with_keys(
    draw_body: Callable[[float, float | None], Body], keys: Keys, style: PrintStyle, width: float, height: float | None
) -> Drawing:
    """Draw the keys, and the body in the remaining space. Without `height`, the body chooses its own."""
    gap, legend = GAP_EM * style.font_size, keys.legend
    top, side, bottom = Drawing(), Drawing(), Drawing()
    max_side_height = height or math.inf

    def append_key(stack: Drawing, key: Drawing) -> None:
        stack.add_aligned(key, 0, stack.bounds.bottom + gap * bool(stack.items))

    if legend:
        row, column = legend.draw(style, width), legend.draw(style, width, is_vertical=True)
        is_short = legend.position == "side" and len(legend.entries) <= MAX_SIDE_ENTRIES * max(
            1, width / (45 * style.font_size)
        )
        if legend.position == "top" and row.bounds.height < 3 * ROW_HEIGHT_EM * style.font_size:
            top = row
        elif is_short and column.bounds.width <= MAX_SIDE_FRACTION * width and column.bounds.height <= max_side_height:
            append_key(side, column)
        else:
            append_key(bottom, row)
    for colour_bar in keys.colour_bars:
        free_height = max_side_height - side.bounds.height - gap
        if colour_bar.is_horizontal or free_height < VERTICAL_BAR_LENGTH_EM * style.font_size:
            append_key(bottom, colour_bar.draw(style, width, is_vertical=False))
        else:
            append_key(side, colour_bar.draw(style, free_height, is_vertical=True))

    reserved_height = sum(key.bounds.height + gap / 2 for key in (top, bottom) if key.items)
    body = draw_body(width - (side.bounds.width + gap if side.items else 0), height and height - reserved_height)
    drawing, bounds = Drawing(), body.drawing.bounds
    drawing.add_drawing(body.drawing)
    side_top = max(bounds.top, min(body.area.top, bounds.bottom - side.bounds.height))
    drawing.add_aligned(side, bounds.right + gap, side_top)
    for key, y, anchor in (top, bounds.top - gap / 2, "bottom"), (bottom, drawing.bounds.bottom + gap / 2, "top"):
        x = body.area.left + (body.area.width - key.bounds.width) / 2
        x = max(min(x, drawing.bounds.right - key.bounds.width), bounds.left)
        drawing.add_aligned(key, x, y, "left", "bottom" if anchor == "bottom" else "top")
    return drawing


def _count_rows(widths: np.ndarray, max_width: float) -> int:
    """Return the fewest rows at which columns of entries with these widths fit."""
    for row_count in range(1, len(widths)):
        if np.maximum.reduceat(widths, np.arange(0, len(widths), row_count)).sum() <= max_width:
            return row_count
    return len(widths)


def _draw_swatch(drawing: Drawing, entry: LegendEntry, left: float, width: float, y: float, style: PrintStyle) -> None:
    line_width = style.convert_line_width(entry.line_width_px)
    drawing.add_line([(left, y), (left + width, y)], entry.colour, line_width, entry.dashes)
    if entry.symbol:
        outline = {"color": entry.outline_colour, "width": 1} if entry.outline_colour else {}
        marker = {"symbol": entry.symbol, "size": entry.size_px, "line": outline}
        drawing.add_drawing(draw_markers(np.array([(left + width / 2, y)]), marker, np.array([entry.colour]), style))
