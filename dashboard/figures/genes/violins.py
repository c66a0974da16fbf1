"""Violin plots from precomputed densities, with group and replicate means."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from nichelens.dashboard.figures.axes import build_category_axis
from nichelens.dashboard.figures.source_data import attach_source_data
from nichelens.dashboard.style import JITTER_STEP, escape_text
from nichelens.data.runtime.formatting import format_count
from nichelens.models.analysis.expression.distributions import GroupDistributions

MAX_HORIZONTAL_LABELS = 4
MAX_SLANTED_LABELS = 22  # more are vertical


def plot_violins(
    distributions: GroupDistributions, names: Sequence[str], colours: Mapping[str, str], unit: str, text_colour: str
) -> go.Figure:
    """Plot a violin for each non-empty group, with a line at its mean and a point at each replicate's mean."""
    groups = np.flatnonzero(distributions.n_cells).tolist()
    traces = [
        _build_violin_trace(distributions, group, x, names[group], colours[names[group]])
        for x, group in enumerate(groups)
    ]
    centres, replicate_means = np.arange(len(groups)), distributions.replicate_means[groups]
    mean_lines = {
        "x": np.column_stack([centres - 0.22, centres + 0.22, centres * np.nan]).ravel(),  # NaN separates the lines
        "y": np.repeat(distributions.mean[groups], 3),
        "mode": "lines",
        "line": {"color": text_colour, "width": 2},
        "hoverinfo": "skip",
    }
    jitter = 0.36 * ((np.arange(replicate_means.shape[1]) * JITTER_STEP) % 1 - 0.5)
    replicate_points = {
        "x": (centres[:, None] + jitter).ravel(),
        "y": replicate_means.ravel(),
        "mode": "markers",
        "marker": {"color": text_colour, "size": 4.5 if len(groups) < 8 else 2.5, "opacity": 0.7},
        "hoverinfo": "skip",
    }
    x_axis = build_category_axis([names[group] for group in groups], 20 if len(groups) < 4 else 14)
    if len(groups) > MAX_HORIZONTAL_LABELS:
        x_axis["tickangle"] = -45 if len(groups) <= MAX_SLANTED_LABELS else -90  # plotly's own angle clips the last one
    y_axis = {"title": {"text": unit, "font": {"size": 11}}, "fixedrange": True, "zeroline": False}
    layout = {"xaxis": x_axis, "yaxis": y_axis, "showlegend": False, "margin": {"t": 6, "b": 4}}
    figure = go.Figure([*traces, mean_lines, replicate_points], layout)
    return attach_source_data(figure, lambda: _tabulate_distributions(distributions, names, unit))


def _tabulate_distributions(distributions: GroupDistributions, names: Sequence[str], unit: str) -> pd.DataFrame:
    """Return the mean, the replicate means and the density curve of each non-empty group."""
    tables = []
    for group in np.flatnonzero(distributions.n_cells).tolist():
        replicate_means, density = distributions.replicate_means[group], distributions.density[group]
        parts = {
            "mean": {unit: [distributions.mean[group]], "n_cells": distributions.n_cells[group]},
            "replicate mean": {unit: replicate_means[np.isfinite(replicate_means)]},
            "density": {unit: distributions.grid[density > 0], "relative_density": density[density > 0]},
        }
        tables += [pd.DataFrame({"group": names[group], "statistic": name, **part}) for name, part in parts.items()]
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=["group", "statistic", unit])


def _build_violin_trace(
    distributions: GroupDistributions, group: int, x: int, name: str, colour: str
) -> dict[str, Any]:
    in_support = distributions.density[group] > 0
    y, half_widths = distributions.grid[in_support], 0.42 * distributions.density[group, in_support]
    return {
        "x": np.r_[x - half_widths, x + half_widths[::-1]].astype(np.float32),
        "y": np.r_[y, y[::-1]].astype(np.float32),
        "mode": "lines",
        "fill": "toself",
        "fillcolor": colour,
        "opacity": 0.75,
        "line": {"color": colour, "width": 1},
        "text": f"{escape_text(name)}<br>{format_count(distributions.n_cells[group], 'cell')}, mean "
        f"{distributions.mean[group]:.2f}",
        "hoveron": "fills",
        "hoverinfo": "text",
    }
