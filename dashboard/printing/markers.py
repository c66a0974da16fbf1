"""Convert plotly's marker and line properties to drawing items."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from matplotlib.markers import MarkerStyle
from matplotlib.path import Path
from matplotlib.transforms import Affine2D

from nichelens.dashboard.printing.axes import Properties
from nichelens.dashboard.printing.colours import parse_colours
from nichelens.dashboard.printing.drawing import MIN_LINE_WIDTH_PT, Box, Drawing, Markers, PrintStyle, build_closed_path
from nichelens.data.runtime.errors import NichelensError

DEFAULT_SIZE_PX = 6
# plotly's symbols, and their equivalents in matplotlib.
SYMBOLS = {
    "circle": "o",
    "square": "s",
    "diamond": "D",
    "cross": "P",
    "x": "X",
    "star": "*",
    "triangle-up": "^",
    "triangle-down": "v",
    "triangle-left": "<",
    "triangle-right": ">",
    "line-ns": "|",
    "line-ew": "_",
    "x-thin": "x",
    "cross-thin": "+",
}
DASHES = {"solid": None, "dot": (1, 2), "dash": (4, 3), "longdash": (7, 4), "dashdot": (4, 2, 1, 2)}
ARROWHEAD = build_closed_path([(0, 0), (-0.9, 0.35), (-0.9, -0.35)])  # points to the right, with its tip at the origin


def draw_markers(
    points: np.ndarray, marker: Properties, colours: np.ndarray, style: PrintStyle, *, box: Box | None = None
) -> Drawing:
    """Draw plotly markers at n x 2 page coordinates, in n x 4 `colours`. Those outside `box` are omitted."""
    drawing, count = Drawing(), len(points)
    is_drawn = box.pad(0.5).contains_points(points) if box else np.ones(count, bool)
    diameters = np.broadcast_to(np.asarray(marker.get("size", DEFAULT_SIZE_PX), float), count) * style.points_per_px
    is_drawn &= diameters > 0
    if not is_drawn.any():
        return drawing
    symbols = np.broadcast_to(np.asarray(marker.get("symbol", "circle"), str), count)
    is_open = np.strings.endswith(symbols, "-open")
    line = marker.get("line", {})
    widths_px = np.broadcast_to(np.asarray(line.get("width", 0), float), count)
    widths_px = np.where(is_open & (widths_px == 0), 1, widths_px)
    line_widths = np.where(widths_px > 0, np.maximum(widths_px * style.points_per_px, MIN_LINE_WIDTH_PT), 0)
    outlines = parse_colours(line["color"], count) if "color" in line else np.tile(style.text_colour, (count, 1))
    strokes = np.where(is_open[:, None], colours, outlines)
    fills = np.where(is_open[:, None], 0, colours)
    if symbols[0] == "arrow":  # each points away from the previous marker
        dx, dy = np.diff(points, axis=0, prepend=points[:1]).T
        paths = [ARROWHEAD.transformed(Affine2D().rotate(angle)) for angle in np.arctan2(-dy, dx)[is_drawn]]
    else:
        names = symbols[is_drawn]
        paths = list(map(_build_symbol_path, names[:1] if (names == names[0]).all() else names))
    points, diameters, line_widths = points[is_drawn], diameters[is_drawn], line_widths[is_drawn]
    markers = Markers(points, paths, diameters, fills[is_drawn], strokes[is_drawn], line_widths)
    drawing.add_item(markers, Box.from_points(points, (diameters + line_widths)[:, None] / 2))
    return drawing


def get_dashes(line: Properties) -> Sequence[float] | None:
    return DASHES.get(line.get("dash", "solid"), DASHES["dash"])


@cache
def _build_symbol_path(symbol: str) -> Path:
    if (name := symbol.removesuffix("-open")) not in SYMBOLS:
        raise NichelensError(f"A figure with the marker symbol {symbol!r} cannot be exported.")
    marker_style = MarkerStyle(SYMBOLS[name])
    return marker_style.get_path().transformed(marker_style.get_transform())
