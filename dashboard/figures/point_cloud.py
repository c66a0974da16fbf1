"""A 3D scatter plot of cells."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from nichelens.dashboard.figures.map_figure import build_key_traces
from nichelens.dashboard.figures.source_data import attach_source_data
from nichelens.dashboard.maps.colormap import MISSING_INDEX
from nichelens.dashboard.maps.layers import CellLayer
from nichelens.dashboard.style import FAINT_COLOUR, is_printing
from nichelens.data.core.palette import MISSING_COLOUR

MAX_POINTS = 60_000  # more make WebGL in the browser slow
FADED_OPACITY = 0.06


def plot_point_cloud(positions: np.ndarray, layer: CellLayer, cell_indices: np.ndarray, unit: str | None) -> go.Figure:
    """Plot a subset of the cells in three dimensions, in true proportions.

    Parameters
    ----------
    positions
        Cells x 3 coordinates.
    layer
        The colours and the highlight of all cells.
    cell_indices
        The cells to plot, about `MAX_POINTS` at most.
    unit
        Unit of `positions`, for the axis titles.
    """
    positions, palette = positions[cell_indices], layer.encoding.palette
    palette_indices = layer.encoding.palette_indices[cell_indices]
    is_opaque = np.ones(len(positions), bool) if layer.highlight is None else layer.highlight[cell_indices]
    colours = [*palette, *[MISSING_COLOUR] * (MISSING_INDEX + 1 - len(palette))]
    colorscale = [(index / MISSING_INDEX, colour) for index, colour in enumerate(colours)]
    figure = go.Figure()
    for mask, opacity in (is_opaque, 1.0), (~is_opaque, FADED_OPACITY):
        x, y, z = positions[mask].astype(np.float32).T
        marker = {
            "size": 2.5,
            "color": palette_indices[mask],
            "colorscale": colorscale,
            "cmin": 0,
            "cmax": MISSING_INDEX,
        }
        figure.add_scatter3d(
            x=x, y=y, z=z, mode="markers", marker=marker, opacity=opacity, hoverinfo="skip", showlegend=False
        )
    if is_printing():  # on a page, the legend is outside the figure
        figure.add_traces(build_key_traces(layer.encoding))
    coordinates = dict(zip("xyz", positions.T, strict=True))
    attach_source_data(figure, lambda: pd.DataFrame(coordinates | layer.encoding.tabulate_values(cell_indices)))
    # A constant `uirevision` keeps the camera when the figure is updated.
    return figure.update_layout(scene=_build_scene(positions, unit), showlegend=is_printing(), uirevision="constant")


def _build_scene(positions: np.ndarray, unit: str | None) -> dict[str, object]:
    """Scale the longest side to fit the figure. plotly's own "data" aspect mode lets it overflow."""
    minima, maxima = positions.min(axis=0), positions.max(axis=0)
    max_extent = (maxima - minima).max() or 1.0
    half_extents = np.maximum(maxima - minima, 0.05 * max_extent) / 2
    scene: dict[str, object] = {
        f"{axis}axis": {
            "title": f"{axis} ({unit})" if unit else axis,
            "range": [centre - half_extent, centre + half_extent],
            "nticks": 5,
            "showbackground": False,
            "gridcolor": FAINT_COLOUR,
            "zeroline": False,
            "showspikes": False,
        }
        for axis, centre, half_extent in zip("xyz", (minima + maxima) / 2, half_extents, strict=True)
    }
    aspect_ratio = dict(zip("xyz", 2.2 * half_extents / max_extent, strict=True))
    return scene | {"aspectmode": "manual", "aspectratio": aspect_ratio}
