"""The dot plot of mean expression and fraction of expressing cells, by group and gene."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from nichelens.dashboard.figures.axes import build_category_axis
from nichelens.dashboard.figures.source_data import attach_source_data
from nichelens.dashboard.figures.spill_over import build_spill_over_legend, format_spill_over_line
from nichelens.dashboard.style import FAINT_COLOUR, MUTED_COLOUR, escape_text, is_printing, truncate_text
from nichelens.data.runtime.formatting import format_number

COLOUR_SCALE = [[0, "rgba(139, 148, 158, 0.4)"], [0.4, "rgba(240, 150, 105, 0.85)"], [1, "#d03a22"]]
GENE_HIGHLIGHT_COLOUR = "rgba(42, 127, 193, 0.16)"
LEGEND_FRACTIONS = 1, 0.5, 0.1
SMALL_FONT = {"size": 10}
MAX_SET_NAME_LENGTH = 18
SET_CHARACTER_WIDTH_PX, LINE_HEIGHT_PX = 5.6, 18


def plot_dotplot(
    means: pd.DataFrame,
    fractions: pd.DataFrame,
    highlighted_gene: str,
    size: tuple[int, int],
    *,
    swap_axes: bool = False,
    spill_over_sources: Mapping[tuple[str, str], str] | None = None,
    group_colours: Mapping[str, str] | None = None,
    set_names: Sequence[str] = (),
) -> go.Figure:
    """Plot a dot per group and gene. Its custom data is the gene.

    Parameters
    ----------
    means
        Groups x genes: mean expression, which sets the colour relative to the gene's maximum. NaN gives no dot.
    fractions
        Groups x genes: the fraction of expressing cells, which sets the area.
    highlighted_gene
        The gene with a shaded background.
    size
        Width and height of the figure in pixels.
    swap_axes
        Whether genes are on the y axis and not the x axis.
    spill_over_sources
        The source type of each flagged dot, by group and gene. These dots are hollow.
    group_colours
        The colour of the dot beside each group's name.
    set_names
        The marker set of each gene, or "". Adjacent genes of one set get a label above them. It needs genes on x.
    """
    groups, genes = np.nonzero(means.notna().to_numpy())
    dot_means, dot_fractions = means.to_numpy()[groups, genes], fractions.to_numpy()[groups, genes]
    dot_keys = list(zip(means.index[groups].tolist(), means.columns[genes].tolist(), strict=True))
    sources = [(spill_over_sources or {}).get(key) for key in dot_keys]
    is_flagged = np.array([source is not None for source in sources], bool)
    n_columns, n_rows = means.shape if swap_axes else means.shape[::-1]
    max_diameter = float(np.clip(min((size[0] - 190) / n_columns, (size[1] - 60) / n_rows), 9, 18))
    colour_bar = {
        "title": {"text": "Relative mean", "font": SMALL_FONT},
        "tickvals": [0, 1],
        "tickfont": SMALL_FONT,
        "len": 0.55,
        "x": 1,
        "y": 0,
        "yanchor": "bottom",
        "thickness": 8,
    }
    dots = {
        "x": groups if swap_axes else genes,
        "y": genes if swap_axes else groups,
        "mode": "markers",
        "showlegend": False,
        "marker": {
            "size": np.maximum(max_diameter * np.sqrt(dot_fractions), np.where(is_flagged, 4, 1.5)).round(1),
            "symbol": np.where(is_flagged, "circle-open", "circle") if is_flagged.any() else "circle",
            "color": (dot_means / np.maximum(means.max().to_numpy()[genes], 1e-12)).round(3),
            "colorscale": COLOUR_SCALE,
            "cmin": 0,
            "cmax": 1,
            "opacity": 1,
            "line": {"width": 1.5 * is_flagged if is_flagged.any() else 0},
            "colorbar": colour_bar,
        },
        "customdata": means.columns[genes].tolist(),
        "text": [
            f"{escape_text(gene)} in {escape_text(group)}<br>"
            f"mean {format_number(mean)}, in {fraction:.0%} of cells{format_spill_over_line(source)}"
            for (group, gene), mean, fraction, source in zip(
                dot_keys, dot_means.tolist(), dot_fractions.tolist(), sources, strict=True
            )
        ],
        "hovertemplate": "%{text}<extra></extra>",
    }
    gene_axis = build_category_axis(list(means.columns), 14, is_reversed=swap_axes)
    gene_axis["tickangle"] = 0 if swap_axes else -90
    group_axis = build_category_axis(
        list(means.index), 13 if swap_axes else 22, is_reversed=not swap_axes, colours=group_colours
    )
    group_axis |= {"tickfont": SMALL_FONT} if swap_axes else {"showgrid": True}
    legend_title = {"text": "Cells", "font": SMALL_FONT}
    layout = {
        "xaxis": group_axis if swap_axes else gene_axis,
        "yaxis": gene_axis if swap_axes else group_axis,
        "legend": {"title": legend_title, "font": SMALL_FONT, "x": 1, "y": 1, "itemclick": False},
        "hovermode": "closest",
        "margin": {"t": 4, "b": 4, "r": 4},
    }
    if any(set_names):
        layout |= _build_set_labels(set_names, size[0])
    figure = go.Figure([dots, *_build_size_legend(max_diameter)], layout)
    if is_flagged.any():
        figure.add_trace(build_spill_over_legend())
    if highlighted_gene in means.columns and not is_printing():
        index = list(means.columns).index(highlighted_gene)
        if swap_axes:
            bounds = {"y0": index - 0.5, "y1": index + 0.5, "x0": 0, "x1": 1, "xref": "paper"}
        else:
            bounds = {"x0": index - 0.5, "x1": index + 0.5, "y0": 0, "y1": 1, "yref": "paper"}
        figure.add_shape(bounds, type="rect", fillcolor=GENE_HIGHLIGHT_COLOUR, line_width=0, layer="below")
    dot_values = {"mean": dot_means, "fraction_expressing": dot_fractions, "spill_over_from": sources}
    return attach_source_data(
        figure, lambda: pd.DataFrame({"group": means.index[groups], "gene": means.columns[genes], **dot_values})
    )


def compute_set_label_height(set_names: Sequence[str], width: int) -> int:
    """Return the pixels that the labels of the marker sets take. They are upright unless each fits above its genes."""
    runs = _list_set_runs(set_names)
    label_widths = [SET_CHARACTER_WIDTH_PX * min(len(name), MAX_SET_NAME_LENGTH) for name, _, _ in runs]
    gene_width = (width - 230) / max(len(set_names), 1)
    if all(
        label <= gene_width * (last - first + 1) for label, (_, first, last) in zip(label_widths, runs, strict=True)
    ):
        return LINE_HEIGHT_PX if runs else 0
    return LINE_HEIGHT_PX + round(max(label_widths))


def _list_set_runs(set_names: Sequence[str]) -> list[tuple[str, int, int]]:
    """Return the name and the first and last index of each run of genes in one named set."""
    runs = ((name, list(indices)) for name, indices in groupby(range(len(set_names)), set_names.__getitem__))
    return [(name, indices[0], indices[-1]) for name, indices in runs if name]


def _build_set_labels(set_names: Sequence[str], width: int) -> dict[str, Any]:
    """Return the layout properties that label each marker set, and separate it from its neighbours."""
    runs, height = _list_set_runs(set_names), compute_set_label_height(set_names, width)
    label = {
        "y": 1,
        "yref": "paper",
        "yanchor": "bottom",
        "font": SMALL_FONT,
        "textangle": -90 * (height > LINE_HEIGHT_PX),
    }
    line = {"type": "line", "y0": 0, "y1": 1, "yref": "paper", "line": {"color": FAINT_COLOUR, "width": 1}}
    boundaries = sorted({x for _, first, last in runs for x in (first - 0.5, last + 0.5)})
    return {
        "annotations": [
            label | {"x": (first + last) / 2, "text": truncate_text(name, MAX_SET_NAME_LENGTH)}
            for name, first, last in runs
        ],
        "shapes": [line | {"x0": x, "x1": x} for x in boundaries],
        "margin": {"t": height, "b": 4, "r": 4},
    }


def _build_size_legend(max_diameter: float) -> list[dict[str, Any]]:
    """Return empty traces whose legend entries explain the dot sizes."""
    return [
        {
            "x": [None],
            "y": [None],
            "mode": "markers",
            "name": f"{fraction:.0%}",
            "marker": {"size": max_diameter * fraction**0.5, "color": MUTED_COLOUR},
        }
        for fraction in LEGEND_FRACTIONS
    ]
