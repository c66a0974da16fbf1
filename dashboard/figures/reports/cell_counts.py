"""The figure of one cell's counts, before and after denoising."""

import pandas as pd
import plotly.graph_objects as go

from nichelens.dashboard.figures.reports.denoise_report import TOP_LEGEND
from nichelens.dashboard.figures.source_data import plots_table
from nichelens.dashboard.style import truncate_text

ROW_HEIGHT_PX, AXIS_HEIGHT_PX = 17, 84


@plots_table
def plot_cell_counts(genes: pd.DataFrame, parts: dict[str, tuple[str, str]], axis_title: str) -> go.Figure:
    """Plot a stacked bar for each row of `genes`. `parts` has the legend name and the colour of each stacked column."""
    positions = list(range(len(genes)))  # display names may repeat
    bars = [
        go.Bar(
            x=genes[column],
            y=positions,
            name=name,
            orientation="h",
            marker={"color": colour, "line": {"width": 0}},
            hovertemplate=f"{name}: %{{x:.3~f}}<extra></extra>",
        )
        for column, (name, colour) in parts.items()
    ]
    tick_labels = [truncate_text(name, 16) for name in genes["gene"]]
    return go.Figure(bars).update_layout(
        barmode="stack",
        bargap=0.25,
        height=AXIS_HEIGHT_PX + ROW_HEIGHT_PX * len(genes),
        showlegend=len(parts) > 1,
        legend=TOP_LEGEND,
        xaxis={"title": axis_title, "fixedrange": True},
        yaxis={"tickvals": positions, "ticktext": tick_labels, "range": [len(genes) - 0.5, -0.5], "showgrid": False}
        | {"zeroline": False, "fixedrange": True},
    )
