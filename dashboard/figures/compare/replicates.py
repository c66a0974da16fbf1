"""Plots with one point or bar per replicate.

`units` is a table with one row per unit, as in `Design.unit_table`. A click on a point returns the unit's index.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from scipy import special

from nichelens.dashboard.figures.minor_types import pool_minor_types
from nichelens.dashboard.figures.source_data import attach_source_data, plots_table
from nichelens.dashboard.style import FAINT_COLOUR, MUTED_COLOUR, escape_text, is_printing, truncate_text

MAX_LABELLED_REPLICATES = 24  # with more, points get no text label or a smaller marker
SUMMARY_HALF_WIDTH = 0.27  # of a condition's mean line and confidence band, on an axis with one unit per condition


def plot_replicate_values(
    units: pd.DataFrame,
    values: np.ndarray,
    condition_colours: Mapping[str, str],
    *,
    cell_texts: Sequence[str],
    axis_title: str,
    tick_format: str = "",
    pair_codes: Sequence[int] | None = None,
    highlighted_units: Sequence[int] = (),
    is_outlier: Sequence[bool] = (),
    show_intervals: bool = True,
    outline_colour: str = MUTED_COLOUR,
) -> go.Figure:
    """Plot one feature's value in each replicate, by condition, over each condition's mean.

    Parameters
    ----------
    units
        The replicate and condition of each unit.
    values
        One value per unit, NaN where there is none.
    condition_colours
        The colour of each condition.
    cell_texts
        For each unit, the cells from which its value was computed, such as "120 Astrocyte cells".
    axis_title
        The title of the y-axis.
    tick_format
        A d3 percentage format if the values are fractions.
    pair_codes
        The pair of each unit. Units of one pair are joined by a line.
    highlighted_units
        The indices of the units that get an outline in `outline_colour`.
    is_outlier
        Whether each unit is plotted as a cross.
    show_intervals
        Whether to show the 95% confidence interval of each mean.
    """
    condition_names, figure = list(dict.fromkeys(units["condition"])), go.Figure()
    x, lower_bound = np.zeros(len(units)), -np.inf if (values < 0).any() else 0
    for position, condition in enumerate(condition_names):
        unit_indices = np.flatnonzero((units["condition"] == condition) & np.isfinite(values))
        if n_units := len(unit_indices):
            x[unit_indices] = position + (np.arange(n_units) - (n_units - 1) / 2) * min(0.09, 0.42 / n_units)
            if show_intervals and n_units > 1:
                _add_confidence_band(figure, position, values[unit_indices], condition_colours[condition], lower_bound)
            _add_mean_line(figure, position, values[unit_indices].mean(), condition_colours[condition])
    attach_source_data(figure, lambda: units.assign(**{axis_title: values}))
    if pair_codes is not None:
        figure.add_trace(_build_pair_lines(x, values, pair_codes))
    outline_px = 0 if is_printing() else 2
    figure.add_scatter(
        x=x,
        y=values,
        mode="markers",
        marker={
            "color": units["condition"].map(condition_colours),
            "size": 11 if len(units) <= 40 else 7,
            "line": {"width": np.isin(np.arange(len(units)), highlighted_units) * outline_px, "color": outline_colour},
            "symbol": ["x" if flag else "circle" for flag in is_outlier] or "circle",
        },
        cliponaxis=False,
        customdata=[str(unit_index) for unit_index in range(len(units))],
        text=[escape_text(f"{name} ({text})") for name, text in zip(units["replicate"], cell_texts, strict=True)],
        hovertemplate=f"%{{text}}<br>%{{y:{'.2%' if tick_format else ',.3~r'}}}<extra></extra>",
    )
    return figure.update_layout(
        xaxis={
            "tickvals": list(range(len(condition_names))),
            "ticktext": [truncate_text(condition, 24) for condition in condition_names],
            "ticklabelstandoff": 6,
            "range": [-0.55, len(condition_names) - 0.45],
            "showgrid": False,
            "zeroline": False,
            "fixedrange": True,
        },
        yaxis={"title": axis_title, "tickformat": tick_format, "rangemode": "tozero", "fixedrange": True, "nticks": 6},
        margin={"t": 6, "b": 6},
        showlegend=False,
    )


def plot_stacked_fractions(
    units: pd.DataFrame, fractions: np.ndarray, category_names: Sequence[str], colours: Mapping[str, str]
) -> go.Figure:
    """Plot categories x units `fractions` as one stacked bar per unit, in the order of `colours`."""
    x = [[escape_text(text) for text in units[column]] for column in ("condition", "replicate")]
    table = pd.DataFrame(fractions.T, pd.MultiIndex.from_frame(units[["condition", "replicate"]]), category_names)
    table = table[[name for name in colours if name in table]].rename_axis(columns="category")
    pooled, colours = pool_minor_types(table, colours, units["n_cells"].to_numpy() @ table.fillna(0).to_numpy())
    bars = [
        {
            "type": "bar",
            "x": x,
            "y": pooled[name].to_numpy(),
            "name": truncate_text(name, 32),
            "marker": {"color": colour, "line": {"width": 0}},
            "customdata": [name] * len(units),
            "hovertemplate": f"{escape_text(name)}: %{{y:.3~p}}<extra></extra>",
        }
        for name, colour in colours.items()
    ]
    figure = go.Figure(bars)
    if pooled is not table:
        attach_source_data(figure, lambda: table.stack().reset_index(name="fraction"))
    return figure.update_layout(
        barmode="stack",
        bargap=0.15,
        xaxis={"dividercolor": FAINT_COLOUR},
        yaxis={"tickformat": ".0%", "range": [0, 1]},
        # An exported legend cannot scroll, so the height allows for all entries at three per line.
        legend={"orientation": "h", "yref": "container", "y": 0, "maxheight": 0.65, "traceorder": "normal"},
        height=min(300 + 7 * len(bars), 800),
    )


@plots_table
def plot_principal_components(
    units: pd.DataFrame, explained_variance_ratio: Sequence[float], condition_colours: Mapping[str, str]
) -> go.Figure:
    """Plot the replicates' PCA scores. `units` also needs the columns `pc1`, `pc2`, `subgroup` and `unit`."""
    points = units[["pc1", "pc2"]].to_numpy() / (np.ptp(units["pc1"]) or 1)
    is_close = (np.abs(points[:, None] - points) < (0.13, 0.07)).all(axis=2)
    # Of several close points, the highest is labelled above and the lowest below. The others only have a hover text.
    y_ranks = np.argsort(np.argsort(points[:, 1]))
    has_point_above = (is_close & (y_ranks > y_ranks[:, None])).any(axis=1)
    has_point_below = (is_close & (y_ranks < y_ranks[:, None])).any(axis=1)
    units = units.assign(
        text=units["replicate"].mask(has_point_above & has_point_below, ""),
        text_position=np.where(has_point_above, "bottom center", "top center"),
    )
    figure = go.Figure()
    for condition, rows in units.groupby("condition", sort=False):
        figure.add_scatter(
            x=rows["pc1"],
            y=rows["pc2"],
            name=truncate_text(condition, 28),
            mode="markers+text" if len(units) <= MAX_LABELLED_REPLICATES else "markers",
            text=[truncate_text(name, 16) for name in rows["text"]],
            textposition=rows["text_position"],
            textfont={"size": 11, "color": MUTED_COLOUR},
            marker={"color": condition_colours[condition], "size": 13},
            customdata=rows["unit"].astype(str),
            hovertext=[
                escape_text(f"{name}: {subgroup}")
                for name, subgroup in zip(rows["replicate"], rows["subgroup"], strict=True)
            ],
            hoverinfo="text",
            cliponaxis=False,
        )
    return figure.update_layout(
        xaxis={"title": f"PC 1 ({explained_variance_ratio[0]:.0%} of variance)"},
        yaxis={"title": f"PC 2 ({explained_variance_ratio[1]:.0%})", "scaleanchor": "x"},
        legend={"orientation": "h", "y": 1, "yanchor": "bottom"},
        showlegend=True,
    )


def plot_dendrogram(
    units: pd.DataFrame, linkage: np.ndarray, condition_colours: Mapping[str, str], line_colour: str
) -> go.Figure:
    """Plot a SciPy linkage matrix, with a band behind each subgroup. `units` also needs `subgroup` and `unit`."""
    from scipy.cluster import hierarchy

    tree = hierarchy.dendrogram(np.array(linkage), no_plot=True)
    leaves = units.iloc[tree["leaves"]].reset_index(drop=True)
    x, y = (np.pad(tree[key], ((0, 0), (0, 1)), constant_values=np.nan).ravel() for key in ("dcoord", "icoord"))
    figure = attach_source_data(go.Figure(), lambda: _tabulate_linkage(units, linkage))
    # SciPy puts the leaves at 5, 15, 25 and so on.
    figure.add_scatter(x=x, y=(y - 5) / 10, mode="lines", line={"color": line_colour, "width": 1.3}, hoverinfo="skip")
    figure.add_scatter(
        x=[0] * len(leaves),
        y=leaves.index,
        mode="markers",
        marker={
            "color": leaves["condition"].map(condition_colours),
            "size": 12 if len(leaves) <= MAX_LABELLED_REPLICATES else 7,
        },
        customdata=leaves["unit"].astype(str),
        hovertext=leaves["condition"].map(escape_text),
        hoverinfo="text",
    )
    band_style = {"fillcolor": "rgba(139, 148, 158, 0.11)", "line": {"width": 0}, "layer": "below"}
    for subgroup, rows in leaves.groupby("subgroup"):
        y_start, y_end = rows.index.min() - 0.44, rows.index.max() + 0.44
        figure.add_shape(xref="paper", x0=0, x1=1, y0=y_start, y1=y_end, **band_style)
        text = f"<b>{escape_text(subgroup)}</b>"
        figure.add_annotation(xref="paper", x=1, y=y_start, xanchor="right", yanchor="top", text=text)
    ticks = {"tickvals": leaves.index, "ticktext": [truncate_text(name, 24) for name in leaves["replicate"]]}
    max_distance, no_grid = max(np.nanmax(x), 1e-9), {"showgrid": False, "zeroline": False}
    return figure.update_layout(
        xaxis=no_grid | {"title": "Distance (Ward)", "range": [-0.04 * max_distance, 1.25 * max_distance]},
        yaxis=no_grid | ticks | {"range": [len(leaves) - 0.5, -0.5]},
        showlegend=False,
    )


def _tabulate_linkage(units: pd.DataFrame, linkage: np.ndarray) -> pd.DataFrame:
    """Return one row per merge, with the two replicates or earlier merges that it joins."""
    merge_names = [f"merge {index + 1}" for index in range(len(linkage))]
    node_names = np.array([*units["replicate"], *merge_names])
    first, second, distance, _ = np.array(linkage).T
    members = {"first": node_names[first.astype(int)], "second": node_names[second.astype(int)]}
    return pd.DataFrame({"merge": merge_names, **members, "distance": distance})


def _add_confidence_band(figure: go.Figure, position: int, values: np.ndarray, colour: str, lower_bound: float) -> None:
    """Add the 95% t-interval of the mean of `values`, clipped at `lower_bound`."""
    margin = special.stdtrit(len(values) - 1, 0.975) * values.std(ddof=1) / np.sqrt(len(values))
    figure.add_shape(
        x0=position - SUMMARY_HALF_WIDTH,
        x1=position + SUMMARY_HALF_WIDTH,
        y0=max(values.mean() - margin, lower_bound),
        y1=values.mean() + margin,
        fillcolor=colour,
        opacity=0.16,
        line={"width": 0},
        layer="below",
    )


def _add_mean_line(figure: go.Figure, position: int, mean: float, colour: str) -> None:
    x_start, x_end, line = position - SUMMARY_HALF_WIDTH, position + SUMMARY_HALF_WIDTH, {"color": colour, "width": 2.5}
    figure.add_shape(type="line", x0=x_start, x1=x_end, y0=mean, y1=mean, line=line, layer="below")


def _build_pair_lines(x: np.ndarray, y: np.ndarray, pair_codes: Sequence[int]) -> go.Scatter:
    """Return one trace that joins the points of each pair, with NaN between pairs."""
    pairs = [np.flatnonzero((np.array(pair_codes) == code) & np.isfinite(y)) for code in set(pair_codes)]
    line_x, line_y = (np.concatenate([np.append(axis[indices], np.nan) for indices in pairs]) for axis in (x, y))
    return go.Scatter(x=line_x, y=line_y, mode="lines", line={"color": FAINT_COLOUR, "width": 1}, hoverinfo="skip")
