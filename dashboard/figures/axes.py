"""Plotly axis definitions that several figures share: category axes, and grids of square subplots."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from nichelens.dashboard.style import format_tick_label

COLUMN_PREFERENCE = 1.1  # subplots are compared more easily side by side, even if up to this factor smaller
COLUMN_GAP_FRACTION = 0.02  # of the figure's width
TITLE_HEIGHT_PX = 24

type Domain = tuple[list[float], list[float]]  # x and y intervals, as fractions of the figure


def build_category_axis(
    names: Sequence[str], max_length: int = 22, *, is_reversed: bool = False, colours: Mapping[str, str] | None = None
) -> dict[str, Any]:
    """Return a numeric axis with `names` as the tick labels of 0, 1, 2...

    plotly's own category axis would merge names that are equal after truncation to `max_length`, and parse names that
    look like numbers. A name in `colours` is followed by a dot of that colour.
    """
    limits = [-0.6, len(names) - 0.4]
    return {
        "tickvals": list(range(len(names))),
        "ticktext": [format_tick_label(name, (colours or {}).get(name), max_length) for name in names],
        "tickfont": {"size": 11},
        "ticklabelstandoff": 3,
        "range": limits[::-1] if is_reversed else limits,
        "showgrid": False,
        "zeroline": False,
        "fixedrange": True,
    }


def compute_subplot_domains(n_subplots: int, size: tuple[int, int]) -> tuple[int, list[Domain]]:
    """Return the column count that makes square subplots largest in a figure of `size` pixels, and their domains."""
    width_px, height_px = size

    def compute_side_px(n_columns: int) -> float:
        return min(COLUMN_PREFERENCE * width_px / n_columns, height_px / math.ceil(n_subplots / n_columns))

    n_columns = max(range(1, n_subplots + 1), key=compute_side_px)
    n_rows = math.ceil(n_subplots / n_columns)
    x_gap, y_gap = COLUMN_GAP_FRACTION * (n_columns > 1), TITLE_HEIGHT_PX / height_px * (n_rows > 1)
    x_stride, y_stride = (1 + x_gap) / n_columns, (1 + y_gap) / n_rows
    domains = []
    for index in range(n_subplots):
        row, column = divmod(index, n_columns)
        left, top = column * x_stride, 1 - row * y_stride
        domains.append(([left, min(left + x_stride - x_gap, 1)], [max(top - y_stride + y_gap, 0), top]))
    return n_columns, domains


def build_subplot_title(text: str, subplot_index: int, max_length: int) -> dict[str, Any]:
    """Return an annotation that is centred above a subplot."""
    suffix = _get_axis_suffix(subplot_index)
    return {
        "xref": f"x{suffix} domain",
        "yref": f"y{suffix} domain",
        "x": 0.5,
        "y": 1,
        "text": f"<b>{format_tick_label(text, max_length=max_length)}</b>",
        "yanchor": "bottom",
        "font": {"size": 11},
    }


def build_subplot_axes(
    subplot_index: int, x: dict[str, Any], y: dict[str, Any], *, has_equal_scales: bool = True
) -> tuple[dict[str, str], dict[str, Any]]:
    """Return the trace properties that select a subplot, and the layout properties of its axes.

    `x` and `y` are further properties of the two axes.
    """
    suffix = _get_axis_suffix(subplot_index)
    defaults = {"ticks": "", "showgrid": False, "zeroline": False, "fixedrange": True, "constrain": "domain"}
    axes = {
        f"xaxis{suffix}": defaults | x | {"anchor": f"y{suffix}"},
        f"yaxis{suffix}": defaults
        | y
        | {"anchor": f"x{suffix}", "scaleanchor": f"x{suffix}" if has_equal_scales else None},
    }
    return {"xaxis": f"x{suffix}", "yaxis": f"y{suffix}"}, axes


def _get_axis_suffix(subplot_index: int) -> str:
    """plotly names the axes x, x2, x3..."""
    return str(subplot_index + 1) if subplot_index else ""
