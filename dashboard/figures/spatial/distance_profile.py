"""Plot cell type fractions or gene expression against the distance to a target, and the composition of bands."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from nichelens.dashboard.figures.minor_types import pool_minor_types
from nichelens.dashboard.figures.source_data import plots_table
from nichelens.dashboard.style import FAINT_COLOUR, MUTED_COLOUR, escape_text, truncate_text
from nichelens.data.core.palette import parse_hex_colour

COLUMN_GAP, ROW_GAP = 0.075, 0.085  # between the subplots, as fractions of the figure
INTERVAL_OPACITY = 0.22
MAX_INTERVAL_RATIO = 3  # the y axis ends at this multiple of a curve's maximum, even if an interval is higher


@plots_table
def plot_distance_curves(
    table: pd.DataFrame,
    *,
    name_column: str,
    value_column: str,
    colours: Mapping[str, str],
    band_edges: Sequence[float],
    x_title: str,
    y_title: str,
) -> go.Figure:
    """Plot one curve with its confidence band per name, each on its own y axis. A point's custom data is its name.

    Parameters
    ----------
    table
        The rows of `ProfileOutput.profile_table` to plot.
    name_column, value_column
        Its columns of cell types or genes, and of their values. A `value_column` of "fraction" is shown in percent.
    colours
        The colour of each name, in the order of the subplots.
    band_edges
        The distances at which vertical lines are drawn.
    """
    column_count = 1 if len(colours) < 3 else 2 if len(colours) < 7 else 3
    row_count, x_range = math.ceil(len(colours) / column_count), [table["distance"].min(), table["distance"].max()]
    width, height = (1 + COLUMN_GAP) / column_count, (1 + ROW_GAP) / row_count
    traces: list[dict[str, Any]] = []
    layout: dict[str, Any] = {"annotations": [], "shapes": [], "showlegend": False, "margin": {"t": 24}}
    for index, (name, colour) in enumerate(colours.items()):
        rows, suffix = table[table[name_column] == name], str(index + 1) if index else ""
        row, column = divmod(index, column_count)
        left, top, is_bottom = column * width, 1 - row * height, index + column_count >= len(colours)
        axes = {"xaxis": f"x{suffix}", "yaxis": f"y{suffix}"}
        traces += [trace | axes for trace in _build_curve(rows, name, value_column, colour)]
        maximum = rows[value_column].max()
        layout[f"xaxis{suffix}"] = {
            "domain": [left, min(left + width - COLUMN_GAP, 1)],
            "anchor": f"y{suffix}",
            "range": x_range,
            "showgrid": False,
            "zeroline": False,
            "showticklabels": is_bottom,
            "title": escape_text(x_title) if is_bottom and column == (column_count - 1) // 2 else None,
            "fixedrange": True,
        }
        layout[f"yaxis{suffix}"] = {
            "domain": [max(top - height + ROW_GAP, 0), top],
            "anchor": f"x{suffix}",
            "range": [0, 1.05 * np.fmin(np.fmax(rows["ci_high"].max(), maximum), MAX_INTERVAL_RATIO * maximum) or 1],
            "tickformat": "~%" if value_column == "fraction" else None,
            "nticks": 4,
            "title": escape_text(y_title) if (row, column) == ((row_count - 1) // 2, 0) else None,
            "fixedrange": True,
        }
        title_position = {"x": left, "y": top, "xref": "paper", "yref": "paper", "xanchor": "left", "yanchor": "bottom"}
        layout["annotations"].append(title_position | {"text": truncate_text(name, 66 // column_count)})
        layout["shapes"] += [_build_edge_line(edge, suffix) for edge in band_edges if x_range[0] < edge < x_range[1]]
    return go.Figure(traces, layout)


@plots_table
def plot_band_composition(table: pd.DataFrame, colours: Mapping[str, str]) -> go.Figure:
    """Plot `DistancesOutput.band_table` as one stacked bar per band. A bar's custom data is its cell type."""
    fractions = table.pivot(index="band", columns="label", values="fraction")
    fractions, colours = pool_minor_types(fractions.loc[table["band"].unique(), table["label"].unique()], colours)
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "x": fractions[name].to_numpy(),
            "y": [escape_text(band) for band in fractions.index],
            "name": escape_text(name),
            "marker": {"color": colour, "line": {"width": 0}},
            "customdata": [name] * len(fractions),
            "hovertemplate": f"{escape_text(name)}: %{{x:.1%}}<extra></extra>",
        }
        for name, colour in colours.items()
    ]
    layout = {
        "barmode": "stack",
        "xaxis": {"title": "Fraction of cells", "tickformat": ".0%", "range": [0, 1], "fixedrange": True},
        "yaxis": {"type": "category", "autorange": "reversed", "fixedrange": True},
        "legend": {"traceorder": "normal"},
    }
    return go.Figure(traces, layout)


def _build_curve(rows: pd.DataFrame, name: str, value_column: str, colour: str) -> list[dict[str, Any]]:
    """Return the confidence band and the curve."""
    bounded_rows, (red, green, blue) = rows.dropna(subset="ci_high"), parse_hex_colour(colour)
    band = {
        "x": np.concatenate([bounded_rows["distance"], bounded_rows["distance"][::-1]]),
        "y": np.concatenate([bounded_rows["ci_high"], bounded_rows["ci_low"][::-1]]),
        "mode": "lines",
        "fill": "toself",
        "fillcolor": f"rgba({red}, {green}, {blue}, {INTERVAL_OPACITY})",
        "line": {"width": 0},
        "hoverinfo": "skip",
    }
    value_format = ".1%" if value_column == "fraction" else ".3~g"
    curve = {
        "x": rows["distance"],
        "y": rows[value_column],
        "mode": "lines",
        "name": escape_text(name),
        "line": {"color": colour, "width": 2},
        "customdata": [name] * len(rows),
        "hovertemplate": f"{escape_text(name)} at %{{x}}: %{{y:{value_format}}}<extra></extra>",
    }
    return [{"type": "scatter"} | trace for trace in (band, curve)]


def _build_edge_line(edge: float, axis_suffix: str) -> dict[str, Any]:
    line = {"color": FAINT_COLOUR, "width": 1, "dash": "dot"} if edge else {"color": MUTED_COLOUR, "width": 1}
    references = {"xref": f"x{axis_suffix}", "yref": f"y{axis_suffix} domain"}
    return references | {"type": "line", "x0": edge, "x1": edge, "y0": 0, "y1": 1, "line": line, "layer": "below"}
