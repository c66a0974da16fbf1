"""Plot cell type fractions and gene expression along a line."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from nichelens.dashboard.figures.minor_types import pool_minor_types
from nichelens.dashboard.figures.source_data import plots_table
from nichelens.dashboard.style import SEQUENTIAL_COLORMAP, escape_text, format_tick_label, is_printing
from nichelens.data.core.palette import assign_colours
from nichelens.models.analysis.spatial.profiles import MIN_CELLS_PER_BIN

MAX_GENE_CURVES = 6  # more genes are drawn as a heatmap


@plots_table
def plot_line_profile(
    table: pd.DataFrame,
    *,
    colours: Mapping[str, str],
    length: float,
    unit: str,
    expression_label: str,
    show_type_legend: bool,
) -> go.Figure:
    """Plot stacked cell type fractions above gene expression. A point's custom data is its `kind` and `name`.

    Parameters
    ----------
    table
        `LineProfileOutput.profile_table`.
    colours
        The colour of each cell type.
    length, unit
        The length of the line and its unit.
    expression_label
        The axis title for gene curves.
    """
    bin_width = 2 * table["distance"].min()  # distances are bin centres
    type_rows = table[table["kind"] == "label"]
    fractions = type_rows.pivot(index="distance", columns="name", values="value")[list(type_rows["name"].unique())]
    fractions, colours = pool_minor_types(fractions, colours)
    # Most types are absent from most bins, and a browser creates an element even for an empty bar.
    bars = {name: values if is_printing() else values[values > 0] for name, values in fractions.items()}
    traces: list[dict[str, Any]] = [
        {
            "type": "bar",
            "x": bars[name].index.to_numpy(),
            "y": bars[name].to_numpy(),
            "width": bin_width,
            "marker": {"color": colour, "line": {"width": 0}},
            "customdata": [["label", name]] * len(bars[name]),
            "hovertemplate": f"{escape_text(name)}: %{{y:.0%}}<extra></extra>",
            "name": format_tick_label(name),
            "showlegend": show_type_legend,
        }
        for name, colour in colours.items()
    ]
    gene_table = table[table["kind"] == "gene"]
    gene_axis: dict[str, Any]
    if gene_table["name"].nunique() <= MAX_GENE_CURVES:
        gene_traces = _build_gene_curves(gene_table)
        gene_axis = {"title": escape_text(expression_label.capitalize()), "rangemode": "tozero"}
    else:
        gene_traces = [_build_gene_heatmap(gene_table)]
        gene_axis = {
            "type": "category",
            "ticks": "",
            "autorange": "reversed",
            "dtick": 1,
            "tickfont": {"size": 10},
            "showgrid": False,
        }
    traces += [trace | {"yaxis": "y2"} for trace in gene_traces]
    layout: dict[str, Any] = {
        "barmode": "stack",
        "xaxis": {
            "title": f"Distance along the line ({unit})",
            "range": [0, length],
            "anchor": "y2",
            "showgrid": False,
        },
        "yaxis": {
            "title": "Fraction of cells",
            "tickformat": ".0%",
            "range": [0, 1],
            "domain": [0.63, 1],
            "fixedrange": True,
        },
        "yaxis2": gene_axis | {"domain": [0, 0.59], "fixedrange": True},
        "legend": {"traceorder": "normal"} | ({"x": 1.18} if show_type_legend else {"y": 0.59, "yanchor": "top"}),
    }
    if gene_table.empty:  # the cell types fill the figure
        del layout["yaxis2"]
        layout["xaxis"]["anchor"], layout["yaxis"]["domain"], layout["legend"] = "y", [0, 1], {"traceorder": "normal"}
    return go.Figure(traces, layout)


def _build_gene_curves(gene_table: pd.DataFrame) -> list[dict[str, Any]]:
    colours = assign_colours(list(gene_table["name"].unique()))
    return [
        {
            "type": "scatter",
            "x": rows["distance"],
            "y": rows["value"],
            "error_y": {"array": rows["standard_error"], "thickness": 1, "width": 0},
            "mode": "lines+markers",
            "line": {"color": colours[str(name)]},
            "marker": {"size": 5},
            "name": escape_text(name),
            "showlegend": True,
            "customdata": [["gene", name]] * len(rows),
            "hovertemplate": f"{escape_text(name)}: %{{y:.2f}}<extra></extra>",
        }
        for name, rows in gene_table.groupby("name", sort=False)
    ]


def _build_gene_heatmap(gene_table: pd.DataFrame) -> dict[str, Any]:
    """Return a heatmap in which each gene is scaled to [0, 1]."""
    # Bins with very few cells are masked, because their noisy means would set the scale.
    has_enough_cells = gene_table["n_cells"] >= min(MIN_CELLS_PER_BIN, gene_table["n_cells"].median())
    gene_table = gene_table.assign(value=gene_table["value"].where(has_enough_cells))
    means = gene_table.pivot(index="name", columns="distance", values="value").loc[gene_table["name"].unique()]
    shifted_means = means.sub(means.min(axis=1), axis=0)
    return {
        "type": "heatmap",
        "z": shifted_means.div(shifted_means.max(axis=1), axis=0).round(3).to_numpy(),
        "x": means.columns,
        "y": [escape_text(name) for name in means.index],
        "customdata": [[["gene", name]] * means.shape[1] for name in means.index],
        "colorscale": SEQUENTIAL_COLORMAP,
        "colorbar": {"title": "Expression, scaled per gene", "len": 0.55, "y": 0.3, "showticklabels": False},
        "hovertemplate": "%{y}: %{z:.0%} of its range<extra></extra>",
        "hoverongaps": False,
    }
