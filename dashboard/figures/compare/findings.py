"""The ranked list of findings on the Overview tab, with a heatmap of each finding's value in each replicate."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from nichelens.dashboard.figures.compare.effects import (
    EFFECT_COLOUR_SCALE,
    build_row_highlight,
    get_significance_colours,
)
from nichelens.dashboard.figures.source_data import attach_source_data
from nichelens.dashboard.style import MUTED_COLOUR, escape_text, truncate_text, use_print_mode

MAX_Z_SCORE = 1.8  # the limit of the heatmap's colour scale
TILE_WIDTH_PX = 13  # per replicate, if there is enough space
MIN_CONDITION_WIDTH_PX = 46  # for a condition's heading
CONDITION_GAP_PX = 8


def plot_findings(
    findings: pd.DataFrame,
    values: np.ndarray,
    subtitles: Sequence[str],
    unit_conditions: Sequence[str],
    condition_colours: Mapping[str, str],
    selected_name: str,
    *,
    n_rows: int,
    width_px: int,
) -> go.Figure:
    """Plot one row of text and one row of heatmap tiles per finding.

    Parameters
    ----------
    findings
        The visible rows of the overview's table, with a column `name` whose value a click returns.
    values
        Findings x units. The heatmap shows the z-scores of each row.
    subtitles
        The second line of text for each finding.
    unit_conditions
        The condition of each unit.
    condition_colours
        The colour of each condition's heading.
    selected_name
        The name of the highlighted row.
    n_rows
        The number of rows for which the figure has space.
    width_px
        The width of the figure. The x-axis is in pixels.
    """
    n_conditions = len(set(unit_conditions))
    preferred_width_px = max(TILE_WIDTH_PX * len(unit_conditions), MIN_CONDITION_WIDTH_PX * n_conditions)
    heatmap_width_px = min(preferred_width_px + CONDITION_GAP_PX * n_conditions, 0.4 * width_px)
    text_width_px, figure = width_px - heatmap_width_px, go.Figure()
    headings = _add_heatmaps(figure, values, unit_conditions, condition_colours, text_width_px, heatmap_width_px)
    directions = np.where(findings["effect"] > 0, "triangle-up", "triangle-down")
    figure.add_scatter(
        x=[14] * len(findings),
        y=np.arange(len(findings)),
        mode="markers",
        marker={
            "symbol": np.char.add(directions, np.where(findings["caveat"], "-open", "")),
            "color": get_significance_colours(findings),
            "size": 12,
            "line": {"width": np.where(findings["caveat"], 1.5, 0)},
        },
        customdata=findings["name"],
        hoverinfo="none",
    )
    for row in np.flatnonzero(findings["name"] == selected_name).tolist():
        figure.add_shape(build_row_highlight(row))
    hidden_axis = {"visible": False, "fixedrange": True}
    unit_columns = [f"{condition}, replicate {index + 1}" for index, condition in enumerate(unit_conditions)]
    attach_source_data(figure, lambda: findings.join(pd.DataFrame(values, findings.index, unit_columns)))
    return figure.update_layout(
        meta={"width": width_px},
        xaxis=hidden_axis | {"range": [0, width_px]},
        yaxis=hidden_axis | {"range": [n_rows - 0.5, -1.05]},
        margin={"l": 4, "r": 4, "t": 0, "b": 0},
        annotations=headings + _build_row_labels(findings, subtitles, text_width_px),
        hovermode="y",
        hoverdistance=-1,
        showlegend=False,
    )


@use_print_mode(False)  # headings are truncated to their columns
def _add_heatmaps(
    figure: go.Figure,
    values: np.ndarray,
    unit_conditions: Sequence[str],
    condition_colours: Mapping[str, str],
    left_px: float,
    width_px: float,
) -> list[dict[str, Any]]:
    """Add one heatmap per condition to `figure`, and return the annotations that name the conditions."""
    row_stds = np.nanstd(values, axis=1, keepdims=True)
    z_scores = (values - np.nanmean(values, axis=1, keepdims=True)) / np.where(row_stds > 0, row_stds, 1)
    condition_names, headings = list(dict.fromkeys(unit_conditions)), []
    tile_width_px = (width_px - CONDITION_GAP_PX * len(condition_names)) / len(unit_conditions)
    y_edges = (np.arange(len(values))[:, None] + [-0.26, 0.26]).ravel()
    for condition in condition_names:
        block = z_scores[:, np.array(unit_conditions) == condition]
        x_edges = left_px + tile_width_px * np.arange(block.shape[1] + 1)
        figure.add_heatmap(
            x=x_edges,
            y=y_edges,
            z=np.stack([block, block * np.nan], axis=1).reshape(-1, block.shape[1])[:-1],  # NaN rows are the gaps
            zmin=-MAX_Z_SCORE,
            zmax=MAX_Z_SCORE,
            colorscale=EFFECT_COLOUR_SCALE,
            showscale=False,
            xgap=1.5 if tile_width_px > 5 else 0,
            hoverinfo="skip",
        )
        line = {"color": condition_colours[condition], "width": 3}
        figure.add_shape(type="line", x0=x_edges[0], x1=x_edges[-1], y0=-0.56, y1=-0.56, line=line)
        text = truncate_text(condition, max(int((x_edges[-1] - x_edges[0] + CONDITION_GAP_PX) / 5.6), 3))
        headings.append({"x": x_edges.mean(), "y": -0.6, "yanchor": "bottom", "text": text, "font": {"size": 10.5}})
        left_px = x_edges[-1] + CONDITION_GAP_PX
    return headings


@use_print_mode(False)  # titles are truncated to `width_px`
def _build_row_labels(findings: pd.DataFrame, subtitles: Sequence[str], width_px: float) -> list[dict[str, Any]]:
    """Return one annotation per finding, with the title in bold if the finding is significant."""
    max_length, annotations = int((width_px - 44) / 6.6), []
    for row, (finding, is_significant) in enumerate(zip(findings["finding"], findings["passes"], strict=True)):
        title, subtitle = truncate_text(finding, max_length), truncate_subtitle(subtitles[row], int(max_length * 1.3))
        title = f"<b>{title}</b>" if is_significant else title
        text = f"{title}<br><span style='font-size:11px;color:{MUTED_COLOUR}'>{subtitle}</span>"
        annotations.append(
            {"x": 28, "y": row, "xanchor": "left", "align": "left", "text": text, "font": {"size": 12.5}}
        )
    return annotations


def truncate_subtitle(subtitle: str, max_length: int) -> str:
    """Return `subtitle` escaped for plotly, without the words before its q-value that exceed `max_length`.

    The q-value and its "(n.s.)" marker are always retained, and no number is cut short.
    """
    description, separator, q_value = subtitle.partition(" · q = ")
    width = max(max_length - len(separator + q_value), 1)
    return escape_text(textwrap.shorten(description, width, placeholder="…") + separator + q_value)
