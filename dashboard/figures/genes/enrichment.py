"""Plot enriched gene sets as bars."""

import re

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from nichelens.dashboard.figures.axes import build_category_axis
from nichelens.dashboard.figures.source_data import plots_table
from nichelens.dashboard.style import DOWN_COLOUR, FAINT_COLOUR, MUTED_COLOUR, UP_COLOUR, escape_text, is_printing
from nichelens.models.analysis.expression.differential import FDR_THRESHOLD

MIN_AXIS_ROWS = 8  # keeps the bars thin when there are few


def format_gene_set_name(name: str) -> str:
    """Shorten "GOBP_WOUND_HEALING" to "Wound healing", and "wound healing (GO:0042060)" to "wound healing"."""
    if prefix := re.match(r"(GOBP|GOCC|GOMF|HALLMARK|REACTOME|KEGG|WP)_", name):
        return name[prefix.end() :].replace("_", " ").capitalize()
    return re.sub(r"\s*\(GO:\d+\)$", "", name)


@plots_table
def plot_enrichment_bars(table: pd.DataFrame, highlighted: tuple[str, str], text_colour: str) -> go.Figure:
    """Plot -log10 p for rows of an `EnrichmentOutput` table.

    A bar's custom data is its gene set and direction, and `highlighted` is the pair whose bar is outlined.
    """
    keys = list(zip(table["gene_set"], table["direction"], strict=True))
    bar_lengths = -np.log10(np.maximum(table["p_value"].to_numpy(), 1e-300))
    direction_colours = np.where(table["direction"] == "up", UP_COLOUR, DOWN_COLOUR)
    bars = go.Bar(
        x=bar_lengths,
        y=np.arange(len(table)),
        orientation="h",
        width=0.7,
        marker={
            "color": np.where(table["q_value"] < FDR_THRESHOLD, direction_colours, FAINT_COLOUR).tolist(),
            "line": {"color": text_colour, "width": [1.5 * (key == highlighted and not is_printing()) for key in keys]},
        },
        text=[f"{row.n_hits} of {row.n_genes} {row.direction}, q = {row.q_value:.1g}" for row in table.itertuples()],
        textposition="outside",
        textfont={"size": 10, "color": MUTED_COLOUR},
        cliponaxis=False,
        customdata=keys,
        hovertext=[
            f"{escape_text(row.gene_set)}<br>Fold enrichment {row.fold_enrichment:.1f}" for row in table.itertuples()
        ],
        hoverinfo="text",
    )
    x_axis = {"title": "−log10 p", "range": [0, 1.5 * max(bar_lengths.max(), 2)], "fixedrange": True}
    y_axis = build_category_axis([format_gene_set_name(name) for name in table["gene_set"]], 46)
    y_axis["range"] = [max(len(table), MIN_AXIS_ROWS) - 0.4, -0.6]
    return go.Figure(bars, {"xaxis": x_axis, "yaxis": y_axis, "margin": {"t": 4, "b": 4}})
