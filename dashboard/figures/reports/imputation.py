"""Figures of the imputation's validation on held-out panel genes."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from nichelens.dashboard.figures.source_data import plots_table
from nichelens.dashboard.style import ACCENT_COLOUR, MUTED_COLOUR, UP_COLOUR, escape_text, is_printing

HISTOGRAM_BIN_WIDTH = 0.05


@plots_table
def plot_reliability_calibration(validation_table: pd.DataFrame, selected_gene: str) -> go.Figure:
    """Plot each held-out gene's observed against its expected correlation, with the identity line."""
    is_selected = (validation_table["gene"] == selected_gene) & (not is_printing())
    limit = max(validation_table[["expected_r", "cell_r"]].to_numpy().max(), 0.1)
    traces = [
        go.Scatter(
            x=[0, limit], y=[0, limit], mode="lines", line={"color": MUTED_COLOUR, "dash": "dot"}, hoverinfo="skip"
        ),
        go.Scatter(
            x=validation_table["expected_r"],
            y=validation_table["cell_r"],
            customdata=validation_table[["gene"]].to_numpy().tolist(),
            text=list(map(escape_text, validation_table["gene"])),
            mode="markers",
            marker={"color": np.where(is_selected, UP_COLOUR, ACCENT_COLOUR), "size": np.where(is_selected, 12, 7)},
            hovertemplate="%{text}: expected %{x:.2f}, observed %{y:.2f}<extra></extra>",
        ),
    ]
    return go.Figure(traces, {"xaxis": {"title": "Expected r"}, "yaxis": {"title": "Observed r"}, "showlegend": False})


def plot_reliability_histogram(expected_r: np.ndarray) -> go.Figure:
    """Plot the number of imputed genes by expected correlation."""
    gene_counts, edges = np.histogram(expected_r, round(1 / HISTOGRAM_BIN_WIDTH), (0, 1))
    bars = go.Bar(
        x=edges[:-1] + HISTOGRAM_BIN_WIDTH / 2,
        y=gene_counts,
        marker={"color": ACCENT_COLOUR},
        hovertemplate="%{y:,} genes<extra></extra>",
    )
    y_axis = {"title": "Imputed genes", "dtick": 1 if gene_counts.max() < 10 else None}  # no fractions of a gene
    return go.Figure(bars, {"xaxis": {"title": "Expected r"}, "yaxis": y_axis, "bargap": 0.08})
