"""Figures of the denoising QC report. The tables are those of `DenoiseReportOutput`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from nichelens.dashboard.figures.source_data import attach_source_data, plots_table
from nichelens.dashboard.style import (
    ACCENT_COLOUR,
    MUTED_COLOUR,
    UP_COLOUR,
    escape_text,
    format_tick_label,
    is_printing,
)
from nichelens.data.core.palette import MISSING_COLOUR
from nichelens.data.runtime.formatting import format_count

ON_TARGET_COLOUR = "#3aa657"
SOURCE_COLOURS = {"true": ACCENT_COLOUR, "diffusion": UP_COLOUR, "background": "#c2b720"}
TOP_LEGEND = {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "traceorder": "normal", "font": {"size": 11}}
MAX_TICK_LABEL_LENGTH = 18  # characters
MAX_SLANTED_LABELS = 14  # more would overlap
COUNT_TICKS = (1, 5, 20, 50, 100, 200, 500, 1000, 5000)  # for square-root axes


def plot_source_fractions(type_table: pd.DataFrame) -> go.Figure:
    """Plot stacked bars of each cell type's true, diffusion and background fractions."""
    type_table = type_table.dropna().sort_values("true_share")
    hover_texts = [f"{escape_text(row.label)} ({format_count(row.n_cells, 'cell')})" for row in type_table.itertuples()]
    figure = go.Figure()
    for source, colour in SOURCE_COLOURS.items():
        figure.add_bar(
            x=type_table[f"{source}_share"],
            y=np.arange(len(type_table)),
            orientation="h",
            name=source.capitalize(),
            marker_color=colour,
            hovertext=hover_texts,
            hovertemplate="%{hovertext}: %{x:.1%}",
        )
    x_axis = {"tickformat": ".0%", "range": [0, 1], "title": "Fraction of the cell type's counts"}
    y_axis = _build_label_axis(type_table["label"]) | {"zeroline": False, "ticklabelstandoff": 4}
    return figure.update_layout(barmode="stack", xaxis=x_axis, yaxis=y_axis, legend=TOP_LEGEND, bargap=0.25)


@plots_table
def plot_marker_retention(retention_table: pd.DataFrame) -> go.Figure:
    """Plot each marker's on-target retention against its off-target removal. The top right corner is ideal."""
    points = go.Scatter(
        x=retention_table["kept_share"],
        y=retention_table["removed_share"],
        mode="markers",
        marker={"color": ACCENT_COLOUR, "size": 7, "opacity": 0.75},
        hovertext=[f"{escape_text(row.gene)} ({escape_text(row.type)})" for row in retention_table.itertuples()],
        hovertemplate="%{hovertext}<br>retained %{x:.0%}, removed %{y:.0%}<extra></extra>",
    )
    figure = go.Figure(points)
    # Random removal of counts lies on this diagonal.
    figure.add_shape(type="line", x0=0, y0=1, x1=1, y1=0, line={"color": MUTED_COLOUR, "dash": "dot", "width": 1})
    axis = {"tickformat": ".0%", "range": [-0.02, 1.04]}
    return figure.update_layout(
        xaxis=axis | {"title": "Retained in its cell type"}, yaxis=axis | {"title": "Removed from other types"}
    )


@plots_table
def plot_marker_similarity(similarity_table: pd.DataFrame, layer: str) -> go.Figure:
    """Plot a heatmap of cosine similarities, with raw counts above the diagonal and `layer` below it."""
    type_names = pd.Index(similarity_table["a"].unique())
    raw, denoised = (similarity_table[column].to_numpy().reshape(len(type_names), -1) for column in ("raw", layer))
    is_above_diagonal = np.triu(np.ones(raw.shape, bool), 1)
    values = np.where(is_above_diagonal, raw, np.where(is_above_diagonal.T, denoised, np.nan))
    hover_texts = [
        f"{escape_text(row.a)} and {escape_text(row.b)}<br>raw {row.raw:.2f}, {layer} {getattr(row, layer):.2f}"
        for row in similarity_table.itertuples()
    ]
    heatmap = go.Heatmap(
        z=values,
        zmin=0,
        zmax=max(float(np.nan_to_num(values).max()), 0.1),
        colorscale="Viridis",
        xgap=1,
        ygap=1,
        hovertext=np.reshape(hover_texts, raw.shape),
        hovertemplate="%{hovertext}<extra></extra>",
        hoverongaps=False,
    )
    axis = _build_label_axis(type_names) | {"zeroline": False, "constrain": "domain"}
    x_axis = axis | {"tickangle": -45 if len(type_names) <= MAX_SLANTED_LABELS else -90}
    return go.Figure(heatmap).update_layout(xaxis=x_axis, yaxis=axis | {"autorange": "reversed"})


def plot_rates_by_true_fraction(bin_table: pd.DataFrame, layer: str) -> go.Figure:
    """Plot double-positive rates and marker retention against the true fraction of the cells, in three subplots."""
    figure = make_subplots(
        cols=3,
        subplot_titles=["Exclusive pairs", "Co-expressed pairs", "Markers retained"],
        horizontal_spacing=0.09,
        x_title="True fraction of the cell's counts",
    )

    def add_line(rows: pd.DataFrame, values: pd.Series, name: str, colour: str, column: int) -> None:
        figure.add_scatter(
            x=rows["true_share"],
            y=values,
            name=name,
            legendgroup=name,
            showlegend=column != 2,  # the second subplot has the same legend entries as the first
            line_color=colour,
            hovertemplate="%{y:.1%}",
            row=1,
            col=column,
        )

    for column, pair_kind in enumerate(("exclusive", "co-expressed"), 1):
        rows = bin_table[bin_table["kind"] == pair_kind]
        add_line(rows, rows["raw"], "Raw", MUTED_COLOUR, column)
        add_line(rows, rows[layer], layer.capitalize(), ACCENT_COLOUR, column)
    rows = bin_table[bin_table["kind"] == "exclusive"]
    add_line(rows, rows["kept_share"], "In their cell type", ON_TARGET_COLOUR, 3)
    add_line(rows, 1 - rows["removed_share"], "In other types", UP_COLOUR, 3)
    figure.update_xaxes(tickformat=".0%").update_yaxes(tickformat="~%", rangemode="tozero")
    figure.update_yaxes(title="Double positives", col=1).update_annotations(font_size=12)
    return figure.update_layout(legend=TOP_LEGEND | {"y": 1.12}, margin={"t": 50, "b": 52})


def plot_gene_pair(
    values_by_layer: dict[str, np.ndarray], gene_names: list[str], cell_labels: np.ndarray, colours: Mapping[str, str]
) -> go.Figure:
    """Plot two genes against each other on square-root axes, with one subplot per layer.

    Parameters
    ----------
    values_by_layer
        (n_cells, 2) normalized counts for each of two layers.
    gene_names
        The genes on the x and y axes.
    cell_labels
        (n_cells,) cell type of each cell.
    colours
        The colour of each cell type. Those without one share a grey trace, below the others.
    """
    titles = [layer.capitalize() for layer in values_by_layer]
    figure = make_subplots(cols=len(titles), subplot_titles=titles, shared_yaxes=True, horizontal_spacing=0.03)
    traces, trace_labels = [], np.where(np.isin(cell_labels, list(colours)), cell_labels, "")
    for axis_suffix, values in zip(("", "2"), values_by_layer.values(), strict=True):
        for label in np.unique(trace_labels):
            # Most cells express neither gene, so dropping duplicate points makes the figure much smaller.
            x, y = np.unique(np.sqrt(values[trace_labels == label]).round(2), axis=0).T
            traces.append(
                {
                    "x": x,
                    "y": y,
                    "xaxis": f"x{axis_suffix}",
                    "yaxis": f"y{axis_suffix}",
                    "mode": "markers",
                    "marker": {"color": colours.get(label, MISSING_COLOUR), "size": 4, "opacity": 0.6},
                    "name": escape_text(label or "Other types"),
                    "showlegend": not axis_suffix,
                    "hovertext": escape_text(label or "Other types"),
                    "hoverinfo": "text",
                }
            )
    figure.add_traces(traces)
    for column, update_axes in enumerate((figure.update_xaxes, figure.update_yaxes)):
        max_count = max(1.0, *(float(np.nan_to_num(values[:, column]).max()) for values in values_by_layer.values()))
        ticks = [0, *(count for count in COUNT_TICKS if count > max_count / 60)]
        update_axes(tickvals=np.sqrt(ticks), ticktext=ticks, range=np.sqrt(max_count) * np.array([-0.04, 1.04]))
    figure.update_xaxes(title=escape_text(gene_names[0])).update_yaxes(title=escape_text(gene_names[1]), col=1)
    count_columns = {
        f"{gene} ({layer})": values[:, column]
        for layer, values in values_by_layer.items()
        for column, gene in enumerate(gene_names)
    }
    attach_source_data(figure, lambda: pd.DataFrame({"cell_type": cell_labels, **count_columns}))
    return figure.update_annotations(font_size=12).update_layout(showlegend=is_printing(), margin={"t": 26})


def plot_loss_curve(losses: pd.Series, n_steps: int) -> go.Figure:
    """Plot a rolling mean of `losses`, which were logged at regular intervals over `n_steps` steps."""
    curve = go.Scatter(
        x=np.linspace(0, n_steps, len(losses)),
        y=losses.rolling(5, min_periods=1).mean(),
        line_color=ACCENT_COLOUR,
        hovertemplate="%{y:.3f}<extra></extra>",
    )
    return go.Figure(curve).update_layout(xaxis_title="Step", yaxis_title="Negative ELBO (nats per count)")


def _build_label_axis(labels: pd.Series | pd.Index) -> dict[str, Any]:
    """Return a numeric axis with one tick per label. A category axis would merge labels that truncate identically."""
    tick_texts = [format_tick_label(label, max_length=MAX_TICK_LABEL_LENGTH) for label in labels]
    font_size = 11 if len(labels) <= 16 else 9
    return {
        "tickvals": np.arange(len(labels)),
        "ticktext": tick_texts,
        "tickfont": {"size": font_size},
        "showgrid": False,
    }
