"""Convert a `MapSpec` to the JSON scene that assets/map_viewer.js draws."""

import base64
from collections import Counter
from typing import Any

import numpy as np

from nichelens.dashboard.maps.colormap import ColourEncoding
from nichelens.dashboard.maps.facets import FacetGrid, Viewport
from nichelens.dashboard.maps.layers import (
    CellLayer,
    ImageLayer,
    Layer,
    LineLayer,
    MarkerLayer,
    RareCellLayer,
    RasterLayer,
)
from nichelens.dashboard.maps.spec import MapSpec
from nichelens.dashboard.maps.tiles import LEVELS_PER_OCTAVE, TILE_SIZE_PX, register_tile_layer

MAX_PX_PER_UM = 20
MAX_CELL_SPACING_PX = 400  # limits the zoom of a map whose unit is unknown
MAX_EXTENT_PX = 10**7  # `read_viewport` rejects the viewport of a deeper zoom
COLOUR_BAR_STOP_COUNT = 33

type JsonObject = dict[str, Any]


def build_map_scene(spec: MapSpec) -> JsonObject:
    """Register the raster layers of `spec` as tiles, and describe all of the map but its vector layers and viewport."""
    grid = spec.grid
    left, right, _, _ = grid.viewport
    min_units_per_px = 1 / MAX_PX_PER_UM if spec.unit in ("µm", "px") else grid.cell_spacing / MAX_CELL_SPACING_PX
    return {
        "title": spec.title,
        "plane": grid.plane_id,
        "extent": encode_viewport(grid.viewport),
        "minUnitsPerPx": float(max(min_units_per_px, (right - left) / MAX_EXTENT_PX)),
        "unit": spec.unit,
        "background": spec.background_colour,
        "tileSizePx": TILE_SIZE_PX,
        "levelsPerOctave": LEVELS_PER_OCTAVE,
        "tileLayers": _describe_tile_layers(spec),
        "facets": _describe_facets(grid),
        "colourBar": _describe_colour_bar(spec.encoding),
        "notes": list(spec.notes),
    }


def encode_viewport(viewport: Viewport) -> list[float]:
    return [float(coordinate) for coordinate in viewport]


def _describe_tile_layers(spec: MapSpec) -> list[JsonObject]:
    """A layer's `name` identifies it across renders, so that the browser shows its old tiles until new ones arrive."""
    descriptions, type_counts = [], Counter[str]()
    for layer in spec.layers:
        if isinstance(layer, RasterLayer) and layer.opacity > 0:
            type_name = type(layer).__name__
            type_counts[type_name] += 1
            descriptions.append(
                {
                    "name": f"{type_name}-{type_counts[type_name]}",
                    "key": register_tile_layer(spec, layer),
                    "opacity": float(layer.opacity),
                    "isInOverview": isinstance(layer, ImageLayer | CellLayer),
                }
            )
    return descriptions


def _describe_facets(grid: FacetGrid) -> list[JsonObject]:
    """The only facet of a grid has no bounds, and needs no title."""
    return [
        {
            "title": facet.title,
            "x": float(facet.title_position[0]),
            "y": float(facet.title_position[1]),
            "bounds": encode_viewport(facet.bounds),
        }
        for facet in grid.facets
        if facet.bounds
    ]


def _describe_colour_bar(encoding: ColourEncoding | None) -> JsonObject | None:
    if encoding is None or encoding.limits is None:
        return None
    stop_indices = np.linspace(0, len(encoding.palette) - 1, COLOUR_BAR_STOP_COUNT).round().astype(int)
    return {
        "title": encoding.title,
        "limits": [float(limit) for limit in encoding.limits],
        "colours": [encoding.palette[index] for index in stop_indices],
    }


def build_vector_shapes(spec: MapSpec) -> list[JsonObject]:
    """Return one shape for each vector layer in each of its facets, from bottom to top."""
    return [shape for layer in spec.layers for shape in _build_layer_shapes(layer, spec.grid)]


def _build_layer_shapes(layer: Layer, grid: FacetGrid) -> list[JsonObject]:
    """The `colour` and `sizePx` of markers are one value for all of them, or a list with one for each."""
    style: JsonObject
    match layer:
        case RareCellLayer():
            points, colours = layer.get_markers(grid)
            facet_points = [points]
            style = {"kind": "circle", "colour": colours.tolist(), "sizePx": layer.size_px}
            style["outlineColour"] = layer.outline_colour
        case MarkerLayer():
            facet_points = layer.project_onto_grid(grid)
            style = {
                "kind": layer.symbol,
                "colour": layer.colour,
                "sizePx": np.nan_to_num(layer.size_px).tolist(),
                "outlineColour": layer.outline_colour,
                "labels": list(layer.labels),
            }
        case LineLayer():
            facet_points = layer.project_onto_grid(grid)
            style = {
                "kind": "line",
                "colour": layer.colour,
                "widthPx": float(layer.width_px),
                "isDotted": layer.is_dotted,
                "hasArrows": layer.has_arrows,
            }
        case _:
            return []
    return [style | {"points": _encode_points(points)} for points in facet_points if len(points)]


def _encode_points(points: np.ndarray) -> str:
    """Return n x 2 coordinates as little-endian float32 in base64, which retains the NaN that interrupts a line."""
    return base64.b64encode(points.astype("<f4").tobytes()).decode()
