"""Figures of the neighbour benchmark. The tables are those of `models.metrics.leakage_tables`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from nichelens.dashboard.figures.axes import build_category_axis, build_subplot_axes, build_subplot_title
from nichelens.dashboard.figures.reports.denoise_report import TOP_LEGEND
from nichelens.dashboard.figures.source_data import plots_table
from nichelens.dashboard.style import (
    ACCENT_COLOUR,
    FAINT_COLOUR,
    MUTED_COLOUR,
    UP_COLOUR,
    Theme,
    escape_text,
    truncate_text,
)
from nichelens.data.runtime.formatting import format_count, format_number
from nichelens.models.metrics.leakage import N_NEIGHBOURS
from nichelens.models.metrics.leakage_tables import EXPOSURE_BIN_NAMES, RATE_SCALE

LAYER_COLOURS = {"raw": UP_COLOUR, "corrected": ACCENT_COLOUR}
LEAKAGE_COLORMAPS = {"light": "YlOrRd", "dark": ["#4a2528", "#b5342c", "#f08a24", "#fff3b0"]}  # zero is the faintest
NOT_SIGNIFICANT_COLOUR = "rgba(139, 148, 158, 0.2)"
MAX_LABEL_LENGTH = 20  # characters
N_EXPOSURE_COLUMNS, MAX_EXPOSURE_GENES = 3, 5


def format_pair_name(source: str, target: str) -> str:
    """Return the name of a pair in titles and in the URL."""
    return f"{source} → {target}"


@plots_table
def plot_leakage_heatmaps(
    leakage_table: pd.DataFrame, is_tested: pd.DataFrame, max_rate: float, selected_pair: str, theme: Theme
) -> go.Figure:
    """Plot the excess of each source and target before and after correction, on one square-root colour scale.

    Parameters
    ----------
    leakage_table
        The significant pairs. A click on one reports its `format_pair_name`.
    is_tested
        Whether each pair could be tested. Its index names the sources and its columns the targets to display.
    max_rate
        The rate at the top of the colour scale.
    selected_pair
        The name of the pair to outline, or "" for none.
    theme
        The theme, which selects the colormap.
    """
    sources, targets = is_tested.index, is_tested.columns
    pairs = leakage_table[leakage_table["source"].isin(sources) & leakage_table["target"].isin(targets)]
    entries = sources.get_indexer(pairs["source"]), targets.get_indexer(pairs["target"])

    def build_matrix(values: Any, fill_value: Any = np.nan) -> np.ndarray:
        matrix = np.full(is_tested.shape, fill_value)
        matrix[entries] = values
        return matrix

    pair_names = build_matrix(list(map(format_pair_name, pairs["source"], pairs["target"], strict=True)), None)
    hover_texts = build_matrix([_describe_pair(pair) for pair in pairs.itertuples()], None)
    frame = {"tickfont": {"size": 11 if max(is_tested.shape) <= 16 else 9}, "showline": True, "mirror": True}
    x_axis = (
        build_category_axis(list(targets), MAX_LABEL_LENGTH) | frame | {"tickangle": -90, "title": "Target cell type"}
    )
    y_axis = build_category_axis(list(sources), MAX_LABEL_LENGTH, is_reversed=True) | frame
    traces, layout = [], {"coloraxis": _build_colour_axis(max_rate, theme), "legend": TOP_LEGEND | {"y": 1.07}}
    shapes, annotations = [], []
    for index, (layer, x_domain) in enumerate(zip(LAYER_COLOURS, ([0, 0.485], [0.515, 1]), strict=True)):
        y_labels = {"showticklabels": False} if index else {"title": "Source cell type"}
        references, axes = build_subplot_axes(
            index, x_axis | {"domain": x_domain}, y_axis | y_labels, has_equal_scales=False
        )
        layout |= axes
        style = references | {"type": "heatmap", "xgap": 1, "ygap": 1, "hoverongaps": False}
        background = {"colorscale": [NOT_SIGNIFICANT_COLOUR] * 2, "showscale": False, "hoverinfo": "skip"}
        values = {"z": build_matrix(np.sqrt(pairs[f"{layer}_rate"])), "coloraxis": "coloraxis"}
        hover = {"customdata": pair_names, "hovertext": hover_texts, "hovertemplate": "%{hovertext}<extra></extra>"}
        traces += [style | background | {"z": np.where(is_tested, 1, np.nan)}, style | values | hover | {"name": layer}]
        annotations.append(build_subplot_title(layer.capitalize(), index, MAX_LABEL_LENGTH))
        for row, column in np.argwhere(pair_names == selected_pair):
            bounds = {"x0": column - 0.5, "x1": column + 0.5, "y0": row - 0.5, "y1": row + 0.5}
            axis_names = {"xref": references["xaxis"], "yref": references["yaxis"]}
            shapes.append(bounds | axis_names | {"line": {"color": ACCENT_COLOUR, "width": 2.5}})
    for name, colour in ("No significant leakage", NOT_SIGNIFICANT_COLOUR), ("Not testable", "rgba(0, 0, 0, 0)"):
        marker = {"symbol": "square", "size": 11, "color": colour, "line": {"color": FAINT_COLOUR, "width": 1}}
        traces.append({"x": [None], "y": [None], "mode": "markers", "name": name, "marker": marker})
    layout["legend"] |= {"itemclick": False, "itemdoubleclick": False}
    return go.Figure(traces, layout | {"shapes": shapes, "annotations": annotations, "margin": {"t": 46}})


def plot_exposure_curves(pair_rows: pd.DataFrame, source: str) -> go.Figure:
    """Plot the rate of a pair's markers against exposure: all markers together, then those with the largest excess.

    `pair_rows` holds the pair's rows of the exposure table, and `source` is the name of its source type.
    """
    rows_by_title = {str(gene): rows for gene, rows in pair_rows.groupby("gene", observed=True, sort=False)}
    panels = list(rows_by_title.items())[:MAX_EXPOSURE_GENES]
    if len(rows_by_title) > 1:
        aggregations = {"n_cells": "first", "total_counts": "first", "raw_counts": "sum", "corrected_counts": "sum"}
        pooled_rows = pair_rows.groupby("exposure", observed=True).agg(aggregations)
        panels.insert(0, (f"All {format_count(len(rows_by_title), 'marker')}", pooled_rows))
    n_columns, n_rows = min(len(panels), N_EXPOSURE_COLUMNS), -(-len(panels) // N_EXPOSURE_COLUMNS)
    x_axis = build_category_axis(EXPOSURE_BIN_NAMES) | {
        "showline": True,
        "range": [-0.3, len(EXPOSURE_BIN_NAMES) - 0.7],
    }
    y_axis = {"rangemode": "tozero", "showgrid": True, "nticks": 4, "tickfont": {"size": 10}, "automargin": False}
    traces, annotations = [], _build_exposure_axis_titles(source)
    layout: dict[str, Any] = {"legend": TOP_LEGEND | {"y": 1.08}, "margin": {"l": 58, "t": 46, "b": 46}}
    for index, (title, rows) in enumerate(panels):
        row, column = divmod(index, n_columns)
        x_domain, y_domain = _compute_domain(column, n_columns, 0.08), _compute_domain(n_rows - 1 - row, n_rows, 0.2)
        references, axes = build_subplot_axes(
            index, x_axis | {"domain": x_domain}, y_axis | {"domain": y_domain}, has_equal_scales=False
        )
        layout |= axes
        annotations.append(build_subplot_title(title, index, MAX_LABEL_LENGTH))
        traces += [trace | references | {"showlegend": index == 0} for trace in _build_exposure_traces(rows)]
    return go.Figure(traces, layout | {"annotations": annotations})


@plots_table
def plot_own_marker_retention(own_marker_table: pd.DataFrame, colours: Mapping[str, str]) -> go.Figure:
    """Plot a bar for the fraction of own markers that each type retained. Unreliable types are faded."""
    table = own_marker_table
    bars = go.Bar(
        x=table["kept_share"],
        y=np.arange(len(table)),
        orientation="h",
        marker_color=[colours[label] for label in table["label"]],
        marker_opacity=np.where(table["is_reliable"], 1, 0.35),
        texttemplate="%{x:.0%}",
        textposition="outside",
        textfont_size=10,
        constraintext="none",
        cliponaxis=False,
        hovertext=[
            escape_text(f"{row.label} ({format_count(row.n_cells, 'cell')}): {row.markers}")
            for row in table.itertuples()
        ],
        hovertemplate="%{hovertext}<extra></extra>",
    )
    x_axis = {"tickformat": ".0%", "tickvals": [0, 0.5, 1], "range": [0, 1.22], "title": "Marker counts retained"}
    y_axis = build_category_axis(list(table["label"]), MAX_LABEL_LENGTH, is_reversed=True)
    y_axis["tickfont"] = {"size": 11 if len(table) <= 16 else 9}
    return go.Figure(bars, {"xaxis": x_axis | {"fixedrange": True}, "yaxis": y_axis, "bargap": 0.3})


def _describe_pair(pair: Any) -> str:
    return (
        f"{escape_text(format_pair_name(pair.source, pair.target))}<br>raw {format_number(pair.raw_rate)}, corrected "
        f"{format_number(pair.corrected_rate)} per {RATE_SCALE:,} counts<br>{pair.removed_share:.0%} removed"
    )


def _build_colour_axis(max_rate: float, theme: Theme) -> dict[str, Any]:
    """Return a colour axis for the square roots of rates, with ticks at round rates."""
    round_rates = np.outer(10.0 ** np.arange(-4, 4), [1, 2, 5]).ravel()
    ticks = [0, *round_rates[round_rates <= max_rate][-5:]]
    colour_bar = {
        "title": f"Excess per {RATE_SCALE:,} counts",
        "tickvals": np.sqrt(ticks),
        "ticktext": [f"{tick:g}" for tick in ticks],
        "len": 1,
    }
    return {"colorscale": LEAKAGE_COLORMAPS[theme], "cmin": 0, "cmax": np.sqrt(max_rate), "colorbar": colour_bar}


def _build_exposure_traces(rows: pd.DataFrame) -> list[dict[str, Any]]:
    """Return a curve per layer over the exposure bins in `rows`, and a line at the raw rate of unexposed cells."""
    total_counts = rows["total_counts"].where(rows["total_counts"] > 0).to_numpy()
    rates = {layer: RATE_SCALE * rows[f"{layer}_counts"].to_numpy() / total_counts for layer in LAYER_COLOURS}
    curves = [
        {
            "x": np.arange(len(rows)),
            "y": rates[layer],
            "name": layer.capitalize(),
            "legendgroup": layer,
            "mode": "lines+markers",
            "line": {"color": colour, "width": 2},
            "marker": {"size": 6, "symbol": "circle" if layer == "raw" else "diamond"},
            "cliponaxis": False,
            "hovertext": [format_count(n_cells, "cell") for n_cells in rows["n_cells"]],
            "hovertemplate": "%{y:,.3~r} in %{hovertext}",
        }
        for layer, colour in LAYER_COLOURS.items()
    ]
    baseline = {
        "x": [0, len(rows) - 1],
        "y": [rates["raw"][0]] * 2,
        "name": "Raw, unexposed",
        "legendgroup": "baseline",
    }
    line = {"color": MUTED_COLOUR, "width": 1, "dash": "dot"}
    return [*curves, baseline | {"mode": "lines", "line": line, "hoverinfo": "skip"}]


def _build_exposure_axis_titles(source: str) -> list[dict[str, Any]]:
    x_title = f"Exposure ({truncate_text(source, 2 * MAX_LABEL_LENGTH)} among the {N_NEIGHBOURS} nearest cells)"
    y_title = f"Marker counts per {RATE_SCALE:,} counts"
    paper = {"xref": "paper", "yref": "paper"}
    return [
        paper | {"text": x_title, "x": 0.5, "y": 0, "yanchor": "top", "yshift": -24},
        paper | {"text": y_title, "x": 0, "y": 0.5, "xanchor": "right", "xshift": -34, "textangle": -90},
    ]


def _compute_domain(index: int, n_subplots: int, gap: float) -> Sequence[float]:
    stride = (1 + gap) / n_subplots
    return [index * stride, min((index + 1) * stride - gap, 1)]
