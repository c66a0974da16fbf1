"""The figures of spatial domains: the evidence for their number, their markers, and their share of each section."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from nichelens.dashboard.figures.axes import build_category_axis
from nichelens.dashboard.figures.genes.dotplot import plot_dotplot
from nichelens.dashboard.figures.source_data import plots_table
from nichelens.dashboard.figures.spatial.composition import ROW_HIGHLIGHT_COLOUR
from nichelens.dashboard.style import ACCENT_COLOUR, MUTED_COLOUR, escape_text, format_tick_label, is_printing
from nichelens.models.analysis.domains.suggestion import MIN_GAIN, MIN_SEPARATION


@plots_table
def plot_domain_evidence(table: pd.DataFrame, suggested_count: int, displayed_count: int) -> go.Figure:
    """Plot the separation and the gain in `table` against the number of domains, which is each point's custom data."""
    measures = [("separation", "Separation (SD)", MIN_SEPARATION, ""), ("gain", "Gain (nats per cell)", MIN_GAIN, "2")]
    figure = go.Figure(layout={"showlegend": False, "hovermode": "closest", "margin": {"t": 24}})
    for (column, title, threshold, suffix), domain in zip(measures, ([0.54, 1], [0, 0.46]), strict=True):
        figure.add_scatter(
            x=table["domains"],
            y=table[column],
            yaxis=f"y{suffix}",
            name=title,
            mode="lines+markers",
            line={"color": MUTED_COLOUR, "width": 1},
            marker={"color": np.where(table[column] >= threshold, ACCENT_COLOUR, MUTED_COLOUR), "size": 10},
            customdata=table["domains"].astype(str).tolist(),
            hovertemplate="%{x} domains: %{y:.2f}<extra></extra>",
        )
        figure.layout[f"yaxis{suffix}"] = {"title": title, "domain": domain, "rangemode": "tozero", "fixedrange": True}
        line = {"color": MUTED_COLOUR, "width": 1, "dash": "dash"}
        figure.add_shape(
            type="line", xref="paper", x0=0, x1=1, yref=f"y{suffix}", y0=threshold, y1=threshold, line=line
        )
    figure.update_layout(xaxis={"title": "Number of domains", "anchor": "y2", "dtick": 1, "fixedrange": True})
    if displayed_count in table["domains"].to_numpy() and not is_printing():
        bounds = {"x0": displayed_count - 0.4, "x1": displayed_count + 0.4, "yref": "paper", "y0": 0, "y1": 1}
        figure.add_shape(bounds, type="rect", fillcolor=ROW_HIGHLIGHT_COLOUR, line_width=0, layer="below")
    if table["is_supported"].any():
        figure.add_annotation(x=suggested_count, y=1, yref="paper", yanchor="bottom", text="Suggested", showarrow=False)
    return figure


def plot_domain_markers(
    marker_table: pd.DataFrame, genes: list[str], colours: dict[str, str], size: tuple[int, int]
) -> go.Figure:
    """Plot a dot for each domain in `colours` and each of `genes`. A dot's custom data is its domain."""
    matrices = marker_table.pivot(index="domain", columns="gene", values=["mean", "fraction_detected"])
    means, fractions = (matrices[column].loc[list(colours), genes] for column in ("mean", "fraction_detected"))
    figure = plot_dotplot(means, fractions, "", size, group_colours=colours)
    figure.data[0].customdata = means.index[figure.data[0].y].tolist()
    return figure


@plots_table
def plot_section_fractions(table: pd.DataFrame, colours: dict[str, str], highlighted: str | None) -> go.Figure:
    """Plot one stacked bar per `section` of `table`. A segment's custom data is its domain."""
    sections = table["section"].unique().tolist()
    bars = [
        go.Bar(
            x=table["fraction"][table["domain"] == name],
            y=np.arange(len(sections)),
            orientation="h",
            name=format_tick_label(name),
            marker={"color": colour, "opacity": 1 if highlighted in (None, name) else 0.25, "line": {"width": 0}},
            customdata=[name] * len(sections),
            hovertext=escape_text(name),
            hovertemplate="%{hovertext}: %{x:.1%}<extra></extra>",
        )
        for name, colour in colours.items()
    ]
    layout = {
        "barmode": "stack",
        "showlegend": is_printing(),
        "legend": {"traceorder": "normal"},
        "hovermode": "closest",
        "xaxis": {"title": "Fraction of cells", "tickformat": ".0%", "range": [0, 1], "fixedrange": True},
        "yaxis": build_category_axis(sections, 26, is_reversed=True),
    }
    return go.Figure(bars, layout)
