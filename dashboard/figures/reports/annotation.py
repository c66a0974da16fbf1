"""Figures of the label transfer report."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from nichelens.dashboard.figures.axes import build_category_axis
from nichelens.dashboard.figures.source_data import plots_table
from nichelens.dashboard.style import ACCENT_COLOUR, escape_text
from nichelens.data.runtime.formatting import format_count, pluralize

N_PROBABILITY_BINS = 20
COLOUR_SCALE = [[0, "rgba(42, 127, 193, 0.08)"], [1, ACCENT_COLOUR]]


@plots_table
def plot_confusion(confusion_table: pd.DataFrame, label_names: list[str]) -> go.Figure:
    """Plot the rows of `compute_confusion`, with `label_names` as columns and the groups sorted by their main label."""
    table = confusion_table[confusion_table["label"].isin(label_names)]
    shares, counts = (
        table.pivot(index="group", columns="label", values=name).reindex(columns=label_names)
        for name in ("share", "n_cells")
    )
    order = np.argsort(shares.fillna(0).to_numpy().argmax(axis=1), kind="stable")
    shares, counts = shares.iloc[order], counts.iloc[order]
    texts = [
        [
            f"{format_count(round(count), 'cell')} of {escape_text(group)} {pluralize(count, 'is', 'are')} labelled "
            f"{escape_text(label)}"
            if count > 0
            else ""
            for label, count in row.items()
        ]
        for group, row in counts.iterrows()
    ]
    heatmap = go.Heatmap(
        z=shares.to_numpy(),
        text=texts,
        hovertemplate="%{text} (%{z:.0%})<extra></extra>",
        hoverongaps=False,
        colorscale=COLOUR_SCALE,
        zmin=0,
        zmax=1,
        xgap=1,
        ygap=1,
        colorbar={"title": "Share of row", "tickformat": ".0%", "thickness": 8},
    )
    xaxis = build_category_axis(label_names, 18) | {"tickangle": -45, "title": "Transferred label"}
    return go.Figure(heatmap, {"xaxis": xaxis, "yaxis": build_category_axis(list(shares.index), is_reversed=True)})


def plot_probability_histogram(probabilities: np.ndarray, x_title: str, y_title: str) -> go.Figure:
    """Plot the distribution of `probabilities`, which are between 0 and 1."""
    counts, edges = np.histogram(probabilities, N_PROBABILITY_BINS, (0, 1))
    bars = go.Bar(
        x=(edges[:-1] + edges[1:]) / 2,
        y=counts,
        customdata=np.column_stack([edges[:-1], edges[1:]]),
        marker_color=ACCENT_COLOUR,
        hovertemplate="%{customdata[0]:.2f} to %{customdata[1]:.2f}: %{y:,}<extra></extra>",
    )
    return go.Figure(bars, {"xaxis": {"title": x_title, "range": [0, 1]}, "yaxis": {"title": y_title}, "bargap": 0.05})
