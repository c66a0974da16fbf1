"""Figures of REMAP's held-out validation."""

from typing import Literal

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from nichelens.dashboard.style import ACCENT_COLOUR, MUTED_COLOUR, UP_COLOUR, escape_text

N_BINS = 10
LEGEND_LAYOUT = {"orientation": "h", "y": 1, "yanchor": "bottom", "x": 0}


def plot_pair_distances(true_distances: np.ndarray, predicted_distances: np.ndarray, unit: str | None) -> go.Figure:
    """Plot the median predicted distance between two cells against their true distance."""
    x_title, y_title = _append_unit("True distance", unit), _append_unit("Predicted distance", unit)
    return _plot_calibration_curve(true_distances, predicted_distances, x_title, y_title, statistic="median")


def plot_uncertainty_calibration(expected_errors: np.ndarray, actual_errors: np.ndarray, unit: str | None) -> go.Figure:
    """Plot the mean error of the predicted positions against their predicted uncertainty."""
    x_title, y_title = _append_unit("Uncertainty", unit), _append_unit("Actual error", unit)
    return _plot_calibration_curve(expected_errors, actual_errors, x_title, y_title, statistic="mean")


def plot_self_colocalization(type_table: pd.DataFrame) -> go.Figure:
    """Plot each cell type's true, predicted and shuffled fraction of same-type neighbours (`MappingScores`)."""
    type_table = type_table.sort_values("true_share")
    labels = [escape_text(label) for label in type_table["label"]]
    markers = {
        "true": {"color": ACCENT_COLOUR, "size": 9},
        "predicted": {"color": UP_COLOUR, "size": 8, "symbol": "diamond"},
        "shuffled": {"color": MUTED_COLOUR, "size": 8, "symbol": "line-ns-open", "line": {"width": 2}},
    }
    traces = [
        go.Scatter(
            x=type_table[f"{name}_share"],
            y=labels,
            name=name.capitalize(),
            mode="markers",
            marker=marker,
            hovertemplate=f"%{{y}}, {name}: %{{x:.0%}}<extra></extra>",
        )
        for name, marker in markers.items()
    ]
    xaxis = {"title": "Neighbours of the same type", "tickformat": ".0%", "rangemode": "tozero"}
    return go.Figure(traces, {"xaxis": xaxis, "yaxis": {"type": "category", "dtick": 1}, "legend": LEGEND_LAYOUT})


def _append_unit(title: str, unit: str | None) -> str:
    return f"{title} ({unit})" if unit else title


def _plot_calibration_curve(
    x: np.ndarray, y: np.ndarray, x_title: str, y_title: str, *, statistic: Literal["mean", "median"]
) -> go.Figure:
    """Plot the `statistic` and the interquartile range of `y` in quantile bins of `x`, with the identity line."""
    bins = pd.DataFrame({"x": x, "y": y}).groupby(np.argsort(np.argsort(x)) * N_BINS // max(len(x), 1))
    centres, lower, upper = bins["x"].mean(), bins["y"].quantile(0.25), bins["y"].quantile(0.75)
    axis_max = float(max(centres.max(), upper.max())) if len(x) else 1.0
    curve = go.Scatter(
        x=centres,
        y=bins["y"].agg(statistic),
        name=statistic.capitalize(),
        line={"color": ACCENT_COLOUR},
        hovertemplate="%{x:,.3~r}, %{y:,.3~r}<extra></extra>",
    )
    band = go.Scatter(
        x=[*centres, *centres[::-1]],
        y=[*lower, *upper[::-1]],
        name="Interquartile range",
        mode="lines",
        fill="toself",
        fillcolor="rgba(42, 127, 193, 0.2)",
        line={"width": 0},
        hoverinfo="skip",
    )
    identity = go.Scatter(
        x=[0, axis_max],
        y=[0, axis_max],
        name="y = x",
        mode="lines",
        line={"color": MUTED_COLOUR, "dash": "dot", "width": 1},
        hoverinfo="skip",
    )
    axes = {"xaxis": {"title": x_title, "rangemode": "tozero"}, "yaxis": {"title": y_title, "rangemode": "tozero"}}
    return go.Figure([curve, band, identity], {**axes, "legend": LEGEND_LAYOUT})
