"""Horizontal bar charts of neighbourhood composition, and of per-replicate values by condition."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from nichelens.dashboard.figures.minor_types import pool_minor_types
from nichelens.dashboard.figures.source_data import attach_source_data, plots_table
from nichelens.dashboard.style import (
    ACCENT_COLOUR,
    MUTED_COLOUR,
    escape_text,
    format_tick_label,
    get_contrast_colour,
    is_printing,
    truncate_text,
)

ROW_HIGHLIGHT_COLOUR = "rgba(139, 148, 158, 0.18)"
# The length of the longest bar on a screen of 1280 px, and the mean width of a character in it.
MIN_BAR_AREA_PX, BAR_CHARACTER_PX = 440, 5.7
MIN_SEGMENT_CHARACTERS = 6  # a name is left out rather than cut to fewer
MIN_VISIBLE_FRACTION = 1e-4
TOP_LEGEND = {"orientation": "h", "y": 1, "yanchor": "bottom", "x": 1, "xanchor": "right"}


def plot_composition_bars(
    weights: np.ndarray,
    names: Sequence[str],
    *,
    colours: Mapping[str, str],
    type_colours: Mapping[str, str],
    ring_names: Sequence[str] = ("",),
    highlighted: str | None = None,
    show_legend: bool = False,
) -> go.Figure:
    """Plot one stacked bar per ring under the name of each niche. A bar's custom data is that name.

    Parameters
    ----------
    weights
        Niches x rings x types. The niches may also be subpopulations or cellular neighbourhoods.
    names, colours
        The niches' names, and the colour of each.
    type_colours
        The colour of each cell type, in the order of the last axis of `weights`.
    highlighted
        The niche with a shaded background.
    """
    index = pd.MultiIndex.from_product([names, ring_names], names=["name", "ring"])
    all_weights = pd.DataFrame(weights.reshape(len(index), -1), index, pd.Index(list(type_colours), name="cell_type"))
    pooled_weights, type_colours = pool_minor_types(all_weights, type_colours)
    n_rings = len(ring_names)
    weights = pooled_weights.to_numpy().reshape(len(names), n_rings, -1)
    niche_height = n_rings + (1.3 if n_rings > 1 else 0.9)  # in rows, including the title
    y = (np.arange(len(names))[:, None] * niche_height + np.arange(n_rings)).ravel()
    # Each niche stacks its most frequent types first, in the same order as in its name.
    sort_keys = np.where(pooled_weights.columns.isin(all_weights.columns), -weights.mean(axis=1), np.inf)
    order = np.argsort(sort_keys, axis=1, kind="stable")[:, None]
    ends = np.take_along_axis(np.take_along_axis(weights, order, 2).cumsum(axis=2), order.argsort(axis=2), 2)
    fractions, starts = (values.reshape(len(y), -1) for values in (weights, ends - weights))
    niche_by_row, ring_by_row = np.repeat(names, n_rings), np.tile(ring_names, len(names))
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "x": fractions[rows, column],
            "name": format_tick_label(type_name),
            "base": starts[rows, column],
            "y": y[rows],
            "width": 0.9,
            "marker": {"color": colour, "line": {"width": 0}},
            "text": [_fit_segment_name(type_name, fraction / ends.max()) for fraction in fractions[rows, column]],
            "customdata": niche_by_row[rows].tolist(),
            "hovertext": [
                f"{escape_text(type_name)}: {fraction:.1%} {ring}"
                for fraction, ring in zip(fractions[rows, column], ring_by_row[rows], strict=True)
            ],
            "hoverinfo": "text",
            "textposition": "inside",
            "insidetextanchor": "middle",
            "textangle": 0,
            "constraintext": "none",  # plotly's padding would leave no space in a thin bar
            "textfont": {"size": 10, "color": get_contrast_colour(colour)},
        }
        for column, (type_name, colour) in enumerate(type_colours.items())
        if (rows := fractions[:, column] > MIN_VISIBLE_FRACTION).any()
    ]
    y_axis = _build_row_axis(y, [ring.removeprefix("neighbours ") for ring in ring_by_row], font_size=10)
    layout: dict[str, Any] = {
        "barmode": "overlay",
        "showlegend": show_legend,
        "legend": {"font": {"size": 10}},
        "annotations": [
            _build_niche_title(name, colours.get(name, MUTED_COLOUR), index * niche_height - 0.45)
            for index, name in enumerate(names)
        ],
        "xaxis": {
            "tickformat": ".0%",
            "fixedrange": True,
            "showgrid": False,
            "zeroline": False,
            "title": "Fraction of neighbours" if n_rings == 1 else "Weight among the neighbours",
        },
        "yaxis": y_axis | {"range": [y[-1] + 0.7, n_rings - niche_height - 0.5]},
        "margin": {"t": 4},
    }
    if highlighted and highlighted in names:
        bottom = list(names).index(highlighted) * niche_height + n_rings - 0.35
        layout["shapes"] = [_build_row_highlight(bottom - niche_height, bottom)]
    return attach_source_data(go.Figure(traces, layout), lambda: all_weights.stack().reset_index(name="weight"))


@plots_table
def plot_replicate_values(
    table: pd.DataFrame,
    name_column: str,
    value_column: str,
    *,
    axis_title: str,
    colours: Mapping[str, str],
    condition_colours: Mapping[str, str],
    is_fraction: bool = True,
    expected_column: str | None = None,
    highlighted: str | None = None,
) -> go.Figure:
    """Plot a point per replicate and a bar per condition mean, in one row per name, which is their custom data.

    Parameters
    ----------
    table
        One row per sample and name, as from `compute_sample_means`.
    name_column, value_column
        The columns that give the rows of the plot and the values.
    colours, condition_colours
        The colour beside each name, and the colour of each condition, in plotting order.
    is_fraction
        Whether to format the values as percentages.
    expected_column
        A column of expected values, whose means are drawn as ticks.
    highlighted
        The name with a shaded background.
    """
    names, sample_column = list(table[name_column].unique()), "replicate" if "replicate" in table else "section"
    table = table.assign(y=table[name_column].map({name: row for row, name in enumerate(names)}).astype(float))
    table_conditions = table["condition"].unique().tolist() if "condition" in table else []
    ordered_conditions = dict.fromkeys([*condition_colours, *table_conditions])
    conditions = [condition for condition in ordered_conditions if condition in table_conditions] or [""]
    bar_height, number_format = 0.8 / len(conditions), ".1%" if is_fraction else ".2f"
    hover = f"%{{hovertext}}: %{{x:{number_format}}}<extra></extra>"
    traces: list[go.Bar | go.Scatter] = []
    for index, condition in enumerate(conditions):
        rows = table[table["condition"] == condition] if condition else table
        rows = rows.assign(y=rows["y"] + (index + 0.5) * bar_height - 0.4)
        means = rows.groupby(name_column, sort=False)[["y", value_column, *filter(None, [expected_column])]].mean()
        colour = condition_colours.get(condition, MUTED_COLOUR if condition else ACCENT_COLOUR)
        bars = go.Bar(
            x=means[value_column],
            y=means["y"],
            orientation="h",
            width=0.9 * bar_height,
            marker={"color": colour, "opacity": 0.45, "line": {"width": 0}},
            name=escape_text(condition),
            legendgroup=condition,
            showlegend=bool(condition),
            customdata=means.index.tolist(),
            hovertext=escape_text(f"{condition} mean".strip()),
            hovertemplate=hover,
        )
        points = go.Scatter(
            x=rows[value_column],
            y=rows["y"],
            mode="markers",
            marker={"color": colour, "size": 6},
            legendgroup=condition,
            showlegend=False,
            customdata=rows[name_column].tolist(),
            hovertext=rows[sample_column].map(escape_text).tolist(),
            hovertemplate=hover,
        )
        traces += [bars, points]
        if expected_column:
            traces.append(_build_expected_ticks(means[expected_column], means["y"], hover, show_legend=index == 0))
    labels = [format_tick_label(name, colours.get(name), 34) for name in names]
    layout = {
        "barmode": "overlay",
        "xaxis": {"title": escape_text(axis_title), "tickformat": ".0%" if is_fraction else "", "fixedrange": True},
        "yaxis": _build_row_axis(np.arange(len(names)), labels, font_size=12),
        "legend": TOP_LEGEND,
        "shapes": [_build_row_highlight(row - 0.5, row + 0.5) for row, name in enumerate(names) if name == highlighted],
    }
    return go.Figure(traces, layout)


@plots_table
def plot_paired_fractions(table: pd.DataFrame, colours: Mapping[str, str], highlighted: str | None) -> go.Figure:
    """Plot each cell type's fraction around a group and around its reference. A bar's custom data is the type.

    `table` has the columns `label`, `share`, `share_reference`, `log2_fold_change` and `probability`. `colours` has
    the colours of the group and of the reference, by name.
    """
    names, y = table["label"].tolist(), np.arange(len(table))
    value_columns = ["share", "share_reference"]
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "x": table[column],
            "y": y,
            "name": f"Around {format_tick_label(group)}",
            "marker": {"color": colour, "line": {"width": 0}},
            "customdata": names,
            "hovertemplate": "%{x:.1%}",
        }
        for (group, colour), column in zip(colours.items(), value_columns, strict=True)
    ]
    bar_ends = table[value_columns].max(axis=1)
    texts = [f"{row.log2_fold_change:+.1f}, {row.probability:.0%}" for row in table.itertuples()]
    layout = {
        "xaxis": {
            "title": "Fraction of neighbours",
            "tickformat": ".0%",
            "range": [0, 1.2 * bar_ends.max()],
            "fixedrange": True,
        },
        "yaxis": _build_row_axis(y, [format_tick_label(name, max_length=34) for name in names], font_size=12),
        "legend": TOP_LEGEND,
        "annotations": [
            {"x": bar_end, "y": row, "xanchor": "left", "xshift": 4, "font": {"size": 10}, "text": text}
            for bar_end, row, text in zip(bar_ends, y, texts, strict=True)
        ],
        "shapes": [_build_row_highlight(row - 0.5, row + 0.5) for row, name in enumerate(names) if name == highlighted],
    }
    return go.Figure(traces, layout)


def _fit_segment_name(name: str, relative_length: float) -> str:
    """Return as much of `name` as fits into a segment, whose length is relative to the longest bar."""
    max_length = int(relative_length * MIN_BAR_AREA_PX / BAR_CHARACTER_PX) - 1
    return truncate_text(name, max_length) if max_length >= min(len(name), MIN_SEGMENT_CHARACTERS) else ""


def _build_niche_title(name: str, colour: str, y: float) -> dict[str, Any]:
    text = f'<span style="color:{colour}">●</span> <b>{format_tick_label(name, max_length=70)}</b>'
    return {"x": 0, "y": y, "xanchor": "left", "yanchor": "bottom", "borderpad": 0, "text": text}


def _build_expected_ticks(values: pd.Series, y: pd.Series, hover: str, *, show_legend: bool) -> go.Scatter:
    return go.Scatter(
        x=values,
        y=y,
        mode="markers",
        marker={"symbol": "line-ns-open", "color": MUTED_COLOUR, "size": 11, "line": {"width": 2}},
        name="Expected",
        legendgroup="expected",
        legendrank=2000,  # after the conditions
        showlegend=show_legend,
        customdata=values.index.tolist(),
        hovertext="Expected",
        hovertemplate=hover,
    )


def _build_row_axis(y: np.ndarray, labels: list[str], font_size: int) -> dict[str, Any]:
    """Return a y axis with `labels` at `y`, from top to bottom."""
    return {
        "ticks": "",
        "tickvals": y.tolist(),
        "ticktext": labels,
        "tickfont": {"size": font_size},
        "ticklabelstandoff": 4,
        "range": [len(y) - 0.5, -0.5],
        "showgrid": False,
        "zeroline": False,
        "fixedrange": True,
    }


def _build_row_highlight(top: float, bottom: float) -> dict[str, Any]:
    bounds = {"type": "rect", "xref": "paper", "x0": 0, "x1": 1, "y0": top, "y1": bottom, "visible": not is_printing()}
    return bounds | {"fillcolor": ROW_HIGHLIGHT_COLOUR, "line": {"width": 0}, "layer": "below"}
