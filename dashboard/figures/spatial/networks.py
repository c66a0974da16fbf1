"""Plot the spatial network of cellular neighbourhoods."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from nichelens.dashboard.figures.axes import build_subplot_axes, build_subplot_title, compute_subplot_domains
from nichelens.dashboard.figures.source_data import attach_source_data
from nichelens.dashboard.figures.spatial.colocalization import HIGHLIGHT_COLOUR
from nichelens.dashboard.style import FAINT_COLOUR, MUTED_COLOUR, escape_text, get_contrast_colour, is_printing
from nichelens.data.runtime.formatting import format_count, format_number

MIN_NODE_DIAMETER_PX = 13  # large enough for the node's number
MAX_NODE_DIAMETER_PX = 44


def plot_networks(
    nodes: pd.DataFrame,
    pairs: pd.DataFrame,
    *,
    colours: Mapping[str, str],
    size: tuple[int, int],
    unit: str,
    y_down: bool,
    highlighted: str | None,
) -> go.Figure:
    """Plot one network per group of cells, on a common scale. A node's custom data is its neighbourhood's name.

    Parameters
    ----------
    nodes, pairs
        Rows of `CellularNeighbourhoodsOutput.node_table` and `.pair_table`.
    colours
        The colour of each neighbourhood.
    size
        Width and height of the figure in pixels.
    unit, y_down
        The unit of the coordinates, and whether y increases downwards.
    highlighted
        The neighbourhood to outline.
    """
    groups = nodes["group"].unique()
    nodes, edges = nodes.dropna(subset="x"), pairs[pairs["linked"]]
    n_columns, domains = compute_subplot_domains(len(groups), size)
    coordinates = nodes.groupby("group")[["x", "y"]]
    half_range = 0.62 * (coordinates.max() - coordinates.min()).to_numpy().max(initial=1e-6)
    max_diameter = min(MAX_NODE_DIAMETER_PX, size[0] / n_columns / 9)
    diameters = max_diameter * np.sqrt(nodes["spread"] / max(nodes["spread"].max(), 1e-9))
    nodes = nodes.assign(diameter=np.maximum(diameters, MIN_NODE_DIAMETER_PX))
    edges = edges.assign(width=(2.5 * edges["distance"].median() / edges["distance"].clip(1e-9)).clip(1, 7))
    axis_style = {"showticklabels": False, "showline": len(groups) > 1, "mirror": True, "linecolor": FAINT_COLOUR}
    traces: list[dict[str, Any]] = []
    layout: dict[str, Any] = {"annotations": [], "showlegend": False, "margin": {"t": 22}}
    for subplot, (group, (x_domain, y_domain)) in enumerate(zip(groups, domains, strict=True)):
        group_nodes = nodes[nodes["group"] == group].set_index("neighbourhood")
        centres = (group_nodes[["x", "y"]].min() + group_nodes[["x", "y"]].max()) / 2
        x_range, y_range = (centre + np.array([-half_range, half_range]) for centre in centres)
        axis_references, axes = build_subplot_axes(
            subplot,
            axis_style | {"domain": x_domain, "range": x_range},
            axis_style | {"domain": y_domain, "range": y_range[::-1] if y_down else y_range},
        )
        layout |= axes
        for source, target, width in edges.loc[edges["group"] == group, ["a", "b", "width"]].to_numpy():
            endpoints = {"x": group_nodes["x"][[source, target]], "y": group_nodes["y"][[source, target]]}
            style = {"mode": "lines", "hoverinfo": "skip", "line": {"color": MUTED_COLOUR, "width": width}}
            traces.append(endpoints | style | axis_references)
        group_nodes = group_nodes.sort_values("spread", ascending=False)  # so that large nodes hide no small ones
        traces.append(_build_node_trace(group_nodes, colours, unit, highlighted) | axis_references)
        if group != "all":
            layout["annotations"].append(build_subplot_title(group, subplot, int(size[0] / n_columns / 7)))
    figure = go.Figure([{"type": "scatter"} | trace for trace in traces], layout)
    elements = {"node": nodes.drop(columns="diameter"), "edge": edges.drop(columns="width")}
    return attach_source_data(figure, lambda: pd.concat(elements, names=["element"]).reset_index("element"))


def _build_node_trace(
    nodes: pd.DataFrame, colours: Mapping[str, str], unit: str, highlighted: str | None
) -> dict[str, Any]:
    return {
        "x": nodes["x"],
        "y": nodes["y"],
        "mode": "markers+text",
        "marker": {
            "color": [colours[name] for name in nodes.index],
            "size": nodes["diameter"],
            "opacity": 0.92,
            "line": {
                "color": HIGHLIGHT_COLOUR,
                "width": np.where((nodes.index == highlighted) & (not is_printing()), 3, 0),
            },
        },
        "text": [name.partition(":")[0] for name in nodes.index],
        "textfont": {"color": [get_contrast_colour(colours[name]) for name in nodes.index], "weight": 700},
        "customdata": nodes.index.tolist(),
        "hovertext": [
            f"{escape_text(node.Index)}<br>{format_count(node.n_cells, 'cell')}, SD of distances "
            f"{format_number(node.spread)} {unit}"
            for node in nodes.itertuples()
        ],
        "hoverinfo": "text",
    }
