"""Plot the QC metrics of a dataset: their distributions with thresholds, and their quartiles by group."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from nichelens.dashboard.figures.axes import build_category_axis, build_subplot_axes
from nichelens.dashboard.figures.source_data import attach_source_data, plots_table
from nichelens.dashboard.style import ACCENT_COLOUR, FAINT_COLOUR, MUTED_COLOUR, UP_COLOUR, escape_text, is_printing
from nichelens.data.core.cell_metrics import CellMetric
from nichelens.models.tasks.qc import get_metric_key

N_BINS = 50
MAX_HISTOGRAM_QUANTILE = 0.995  # the last bar holds all higher values, so that they do not compress the others
MAX_QUANTILE_SAMPLE_SIZE = 100_000
COLUMN_GAP_FRACTION, ROW_GAP_FRACTION = 0.05, 0.04
TICK_FONT_RANGE_PX = 8, 11
AXIS_TITLE_FONT = {"size": 11}


def plot_distributions(metrics: Sequence[CellMetric], thresholds: Mapping[str, float]) -> go.Figure:
    """Plot a histogram of each metric, with a line at each of `thresholds`, which are named like "min-counts"."""
    traces, shapes, tables, layout = [], [], [], dict[str, Any]()
    stride = (1 + COLUMN_GAP_FRACTION) / len(metrics)
    for index, metric in enumerate(metrics):
        edges, percentages = _compute_histogram(metric)
        scale, title = _get_display_scale(metric)
        low, high = thresholds.get(f"min-{metric.name}"), thresholds.get(f"max-{metric.name}")
        x_axis = {"domain": [index * stride, min(1, (index + 1) * stride - COLUMN_GAP_FRACTION)], "title": title}
        y_axis = {"title": None if index else "% of cells", "showgrid": True}
        references, axes = build_subplot_axes(index, x_axis, y_axis, has_equal_scales=False)
        is_excluded = (edges[1:] <= (low or 0)) | (edges[:-1] > (np.inf if high is None else high))
        bar = {
            "type": "bar",
            "x": scale * (edges[:-1] + edges[1:]) / 2,
            "y": percentages,
            "marker": {"color": np.where(is_excluded, UP_COLOUR, ACCENT_COLOUR), "line": {"width": 0}},
            "hovertemplate": "about %{x:,.3~r}: %{y:.2f}% of cells<extra></extra>",
        }
        traces.append(bar | references)
        layout |= axes
        tables.append(
            pd.DataFrame({"metric": metric.title, "from": edges[:-1], "to": edges[1:], "percent": percentages})
        )
        shapes += [
            {"type": "line", "x0": scale * value, "x1": scale * value, "y0": 0, "y1": 1}
            | {"xref": references["xaxis"], "yref": f"{references['yaxis']} domain"}
            | {"line": {"color": UP_COLOUR, "width": 1, "dash": "dot"}}
            for value in (low, high)
            if value is not None and value <= edges[-1]
        ]
    figure = go.Figure(traces, layout | {"shapes": shapes, "showlegend": False, "bargap": 0.05, "dragmode": False})
    return attach_source_data(figure, pd.concat(tables, ignore_index=True))


@plots_table
def plot_group_metrics(
    table: pd.DataFrame, metrics: Sequence[CellMetric], selected_group: str | None, width_px: int
) -> go.Figure:
    """Plot rows of `QcOutput.group_table`: one subplot per metric, and the number of cells above the groups' names."""
    names, x = table["group"].tolist(), np.arange(len(table))
    is_excluded, is_flagged = table["n_passing"] == 0, table["flag"] != ""
    colours = np.select([is_excluded, is_flagged], [MUTED_COLOUR, UP_COLOUR], ACCENT_COLOUR)
    point = {"x": x, "customdata": [[name] for name in names], "hovertext": list(map(escape_text, names))}
    rows = [_build_metric_row(table, metric, colours) for metric in metrics]
    cell_bars = {"type": "bar", "y": table["n_cells"], "marker": {"color": colours, "line": {"width": 0}}}
    cell_bars |= {"width": min(0.7, 40 * len(table) / width_px), "hovertemplate": "%{hovertext}: %{y:,}<extra></extra>"}
    rows.append(("Cells", cell_bars))
    name_axis = build_category_axis(names)
    name_axis["tickfont"] = {"size": float(np.clip(width_px / len(table), *TICK_FONT_RANGE_PX))}
    name_axis["tickangle"] = 0 if 7 * len(table) * max(map(len, name_axis["ticktext"])) < width_px else -90
    traces, layout, stride = [], dict[str, Any](), (1 + ROW_GAP_FRACTION) / len(rows)
    for index, (title, trace) in enumerate(rows):
        top = 1 - index * stride
        y_axis = {"domain": [max(0, top - stride + ROW_GAP_FRACTION), top], "showgrid": True, "rangemode": "tozero"}
        y_axis["nticks"] = 3  # with more, the top label of a low subplot touches the zero above it
        y_axis["title"] = {"text": title.replace(" ", "<br>", 1), "font": AXIS_TITLE_FONT}
        x_axis = name_axis if index == len(metrics) else {"range": name_axis["range"], "showticklabels": False}
        references, axes = build_subplot_axes(index, x_axis, y_axis, has_equal_scales=False)
        traces.append(trace | point | references)
        layout |= axes
    if selected_group in names:
        position = names.index(selected_group)
        highlight = {"type": "rect", "x0": position - 0.5, "x1": position + 0.5, "y0": 0, "y1": 1, "yref": "paper"}
        style = {"fillcolor": FAINT_COLOUR, "opacity": 0.5, "line": {"width": 0}, "layer": "below"}
        layout["shapes"] = [highlight | style | {"visible": not is_printing()}]
    return go.Figure(traces, layout | {"showlegend": False, "dragmode": False})


def _build_metric_row(table: pd.DataFrame, metric: CellMetric, colours: np.ndarray) -> tuple[str, dict[str, Any]]:
    key, (scale, title) = get_metric_key(metric), _get_display_scale(metric)
    centres, lower, upper = (scale * table[name] for name in (key, f"{key}_q1", f"{key}_q3"))
    error_bars = {"array": upper - centres, "arrayminus": centres - lower, "visible": not metric.is_fraction}
    return title, {
        "type": "scatter",
        "mode": "markers",
        "y": centres,
        "marker": {"color": colours, "size": 9 if len(table) < 40 else 6},
        "error_y": error_bars | {"width": 0, "thickness": 1, "color": MUTED_COLOUR},
        "hovertemplate": "%{hovertext}: %{y:,.4~r}<extra></extra>",
    }


def _get_display_scale(metric: CellMetric) -> tuple[int, str]:
    """Return the factor on the values of `metric`, and the title of their axis."""
    return (100, metric.title.replace("fraction", "(%)")) if metric.is_fraction else (1, metric.title)


@lru_cache(maxsize=32)
def _compute_histogram(metric: CellMetric) -> tuple[np.ndarray, np.ndarray]:
    """Return the edges of the bins, and the percentage of the cells in each."""
    values = metric.values[~np.isnan(metric.values)]
    sample = values[:: len(values) // MAX_QUANTILE_SAMPLE_SIZE + 1]
    bin_width = (float(np.quantile(sample, MAX_HISTOGRAM_QUANTILE)) or float(values.max()) or 1) / N_BINS
    if metric.name in ("counts", "genes"):
        bin_width = np.ceil(bin_width)  # with a fractional width, the bars of integers would alternate in height
    n_bins = min(N_BINS, int(values.max() / bin_width) + 1)
    bin_counts = np.bincount(np.minimum(values / bin_width, n_bins - 1).astype(np.int32), minlength=n_bins)
    return bin_width * np.arange(n_bins + 1), 100 * bin_counts / len(values)
