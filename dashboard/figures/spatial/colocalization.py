"""Plot matrices of cell type pairs as heatmaps, and one matrix against another as a scatter plot."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from nichelens.dashboard.figures.axes import build_subplot_axes, build_subplot_title, compute_subplot_domains
from nichelens.dashboard.figures.source_data import attach_source_data, plots_table
from nichelens.dashboard.style import (
    ACCENT_COLOUR,
    DIVERGING_COLORMAP,
    FAINT_COLOUR,
    MUTED_COLOUR,
    SEQUENTIAL_COLORMAP,
    escape_text,
    format_tick_label,
    is_printing,
)

LABEL_MARGIN_PX = 150  # for tick labels and the colour bar
MAX_HEATMAP_ENTRIES = 12_000  # over all subplots; more are unreadable and slow to send
MIN_FONT_SIZE = 7
MAX_COLOUR_LIMIT = 3  # otherwise strongly depleted pairs would leave no contrast for enriched ones
HIGHLIGHT_COLOUR = "#e8a013"
NAN_COLOUR = "rgba(139, 148, 158, 0.6)"
NAN_STYLE = {
    "colorscale": [NAN_COLOUR, NAN_COLOUR],
    "showscale": False,
    "hovertemplate": "Too few cells to estimate<extra></extra>",
}


def plot_pair_heatmaps(
    matrices: Mapping[str, np.ndarray],
    names: Sequence[str],
    *,
    title: str,
    colours: Mapping[str, str],
    size: tuple[int, int],
    diverging: bool = True,
    highlighted: tuple[str, str] | None = None,
) -> go.Figure:
    """Plot square matrices as subplots with one colour scale.

    A click reports the column's name and the row's. Up to `MAX_HEATMAP_ENTRIES`, it also reports the group.

    Parameters
    ----------
    matrices
        A matrix for each group. The group "all" gets no title.
    names, colours
        The names of the rows and columns, and the colour beside each name.
    title
        The title of the colour bar.
    size
        Width and height of the figure in pixels.
    diverging
        Whether the colour scale is centred on zero or starts at zero.
    highlighted
        The row and column of an entry to outline.
    """
    plot_size = size[0] - LABEL_MARGIN_PX - 50, size[1] - LABEL_MARGIN_PX + 30
    n_columns, domains = compute_subplot_domains(len(matrices), plot_size)
    subplot_px = min(plot_size[0] / n_columns, plot_size[1] / math.ceil(len(matrices) / n_columns))
    entry_px = subplot_px / len(names)
    font_size = min(12, 0.9 * entry_px)
    has_labels = font_size >= MIN_FONT_SIZE - 1 or is_printing()
    last_row_start = (len(matrices) - 1) // n_columns * n_columns
    labels = [escape_text(name) for name in names]
    ticks: dict[str, Any] = {
        "type": "category",
        "tickvals": labels,
        "ticktext": [format_tick_label(name, colours.get(name), 22) for name in names],
        "tickfont": {"size": max(font_size, MIN_FONT_SIZE)},
    }
    x_axis = ticks | {"range": [-0.5, len(names) - 0.5], "tickangle": -50 if entry_px > 17 else -90}
    y_axis = ticks | {"range": [len(names) - 0.5, -0.5]}
    gap_px = int(entry_px > 9)
    trace_style = {"type": "heatmap", "x": labels, "y": labels, "xgap": gap_px, "ygap": gap_px, "hoverongaps": False}
    hover = f"%{{x}} around %{{y}}<br>{escape_text(title)}: %{{z:.2f}}<extra></extra>"
    traces = []
    layout: dict[str, Any] = {"annotations": [], "shapes": []}
    for subplot, ((group, matrix), (x_domain, y_domain)) in enumerate(zip(matrices.items(), domains, strict=True)):
        axis_references, axes = build_subplot_axes(
            subplot,
            x_axis | {"domain": x_domain, "showticklabels": has_labels and subplot >= last_row_start},
            y_axis | {"domain": y_domain, "showticklabels": has_labels and subplot % n_columns == 0},
        )
        layout |= axes
        trace = trace_style | axis_references
        if group != "all":
            layout["annotations"].append(build_subplot_title(group, subplot, int(subplot_px / 6.5)))
            if len(matrices) * matrix.size <= MAX_HEATMAP_ENTRIES:
                trace["customdata"] = [[[column, row, group] for column in names] for row in names]
        traces.append(trace | {"z": matrix.astype(np.float32), "coloraxis": "coloraxis", "hovertemplate": hover})
        if np.isnan(matrix).any():
            traces.append(trace | NAN_STYLE | {"z": np.where(np.isnan(matrix), np.float32(1), np.float32(np.nan))})
        if highlighted and set(highlighted) <= set(names) and not is_printing():
            row, column = map(list(names).index, highlighted)
            layout["shapes"].append(_build_outline(row, column, axis_references))
    colour_axis = _build_colour_axis(np.array(list(matrices.values())), diverging)
    layout["coloraxis"] = colour_axis | {"colorbar": {"title": escape_text(title), "len": 0.6}}
    figure = go.Figure(traces, layout | {"margin": {"t": 22 if layout["annotations"] else 6}})

    def tabulate_entries() -> pd.DataFrame:
        index = pd.MultiIndex.from_product([list(matrices), names, names], names=["group", "row", "column"])
        return pd.DataFrame({title: np.ravel(list(matrices.values()))}, index).reset_index()

    return attach_source_data(figure, tabulate_entries)


@plots_table
def plot_agreement_scatter(pairs: pd.DataFrame, measure: str, *, query_name: str, reference_name: str) -> go.Figure:
    """Plot `measure` against the reference's, with one point per pair of different types.

    `pairs` has rows of `AgreementOutput.pair_table`. A point's custom data is its neighbour type and centre type.
    """
    pairs = pairs[pairs["a"] != pairs["b"]].dropna(subset=[measure, f"other_{measure}"])
    values = pairs[[f"other_{measure}", measure]].to_numpy(np.float32)
    limits = [values.min(initial=0), values.max(initial=0)]
    points = go.Scatter(
        x=values[:, 0],
        y=values[:, 1],
        mode="markers",
        marker={"color": ACCENT_COLOUR, "size": 7, "opacity": 0.8},
        customdata=pairs[["b", "a"]].map(escape_text).to_numpy().tolist(),
        hovertemplate="%{customdata[0]} around %{customdata[1]}<br>%{y:.2f} against %{x:.2f}<extra></extra>",
    )
    line_style = {"color": MUTED_COLOUR, "width": 1, "dash": "dot"}
    identity_line = go.Scatter(x=limits, y=limits, mode="lines", line=line_style, hoverinfo="skip")
    axis_style = {"zerolinecolor": FAINT_COLOUR, "constrain": "domain"}
    layout = {
        "xaxis": axis_style | {"title": format_tick_label(reference_name, max_length=44)},
        "yaxis": axis_style | {"title": format_tick_label(query_name, max_length=44), "scaleanchor": "x"},
        "showlegend": False,
    }
    return go.Figure([identity_line, points], layout)


def _build_outline(row: int, column: int, axis_references: Mapping[str, str]) -> dict[str, Any]:
    bounds = {"x0": column - 0.5, "x1": column + 0.5, "y0": row - 0.5, "y1": row + 0.5}
    axes = {"xref": axis_references["xaxis"], "yref": axis_references["yaxis"]}
    return bounds | axes | {"line": {"color": HIGHLIGHT_COLOUR, "width": 2.5}}


def _build_colour_axis(matrices: np.ndarray, diverging: bool) -> dict[str, Any]:
    if not diverging:
        return {"colorscale": SEQUENTIAL_COLORMAP, "cmin": 0, "cmax": np.nan_to_num(matrices).max()}
    # The diagonal is much larger than the other entries, so it does not set the limits.
    magnitudes = np.abs(matrices[:, ~np.eye(matrices.shape[1], dtype=bool)])
    magnitudes = magnitudes[np.isfinite(magnitudes)]
    limit = float(np.clip(np.quantile(magnitudes, 0.99), 0.05, MAX_COLOUR_LIMIT)) if len(magnitudes) else 1.0
    return {"colorscale": DIVERGING_COLORMAP, "cmin": -limit, "cmax": limit}
