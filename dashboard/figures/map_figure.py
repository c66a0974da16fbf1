"""Convert the vector layers and the colour key of a map to plotly traces, from which its files are drawn."""

from typing import Any

from nichelens.dashboard.maps.colormap import MAX_LEGEND_ENTRIES, ColourEncoding
from nichelens.dashboard.maps.facets import FacetGrid
from nichelens.dashboard.maps.layers import Layer, LineLayer, MarkerLayer, RareCellLayer
from nichelens.dashboard.style import escape_text

ARROWHEAD_SIZE_PX = 15
LABEL_FONT = {"size": 11}

type Properties = dict[str, Any]  # of a plotly trace or layout element


def build_key_traces(encoding: ColourEncoding) -> list[Properties]:
    """Return traces without points that provide the colour bar or the legend of `encoding`."""
    traces = [_build_colour_bar_trace(encoding, encoding.limits)] if encoding.limits else _build_legend_traces(encoding)
    return [{"type": "scatter"} | trace for trace in traces]


def _build_colour_bar_trace(encoding: ColourEncoding, limits: tuple[float, float]) -> Properties:
    """Return a trace without points, whose only visible part is its colour bar."""
    colour_bar = {
        "orientation": "h",
        "y": 0,
        "yanchor": "top",
        "ypad": 0,
        "len": 0.6,
        "thickness": 8,
        "nticks": 6,
        "title": {"text": escape_text(encoding.title), "side": "bottom", "font": LABEL_FONT},
        "tickfont": {"size": 10},
    }
    marker = {
        "color": list(limits),
        "cmin": limits[0],
        "cmax": limits[1],
        "colorscale": [encoding.palette[round(step / 10 * (len(encoding.palette) - 1))] for step in range(11)],
        "showscale": True,
        "colorbar": colour_bar,
    }
    return {"x": [None, None], "y": [None, None], "mode": "markers", "marker": marker, "showlegend": False}


def _build_legend_traces(encoding: ColourEncoding) -> list[Properties]:
    return [
        {
            "x": [None],
            "y": [None],
            "mode": "markers",
            "name": escape_text(entry.name),
            "marker": {"color": entry.colour},
        }
        for entry in encoding.select_legend_entries(MAX_LEGEND_ENTRIES)
    ]


def build_layer_traces(layer: Layer, grid: FacetGrid) -> list[Properties]:
    """Return the scatter traces of a vector layer. A raster layer has none."""
    style: Properties
    match layer:
        case RareCellLayer():
            points, colours = layer.get_markers(grid)
            facet_points = [points] if len(points) else []
            outline = {"color": layer.outline_colour, "width": 1}
            style = {"mode": "markers", "marker": {"color": colours, "size": layer.size_px, "line": outline}}
        case MarkerLayer():
            facet_points, style = layer.project_onto_grid(grid), _get_marker_style(layer)
        case LineLayer():
            facet_points, style = layer.project_onto_grid(grid), _get_line_style(layer)
        case _:
            return []
    return [{"x": points[:, 0], "y": points[:, 1]} | style for points in facet_points]


def _get_marker_style(layer: MarkerLayer) -> Properties:
    marker: Properties = {"symbol": layer.symbol, "size": layer.size_px, "color": layer.colour}
    if layer.outline_colour:
        marker["line"] = {"color": layer.outline_colour, "width": 1}
    if layer.labels:
        return {"mode": "markers+text", "marker": marker, "text": [escape_text(label) for label in layer.labels]}
    return {"mode": "markers", "marker": marker}


def _get_line_style(layer: LineLayer) -> Properties:
    line = {"color": layer.colour, "width": layer.width_px} | ({"dash": "dot"} if layer.is_dotted else {})
    if not layer.has_arrows:
        return {"mode": "lines", "line": line}
    sizes = [0, *[ARROWHEAD_SIZE_PX] * (len(layer.positions) - 1)]
    marker = {"symbol": "arrow", "angleref": "previous", "size": sizes, "opacity": 1, "line": {"width": 0}}
    return {"mode": "lines+markers", "line": line, "marker": marker}
