"""Draw any raster layer of a map into a window, and find the cell that a map shows at a position."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from PIL import Image

from nichelens.dashboard.maps.facets import FacetGrid
from nichelens.dashboard.maps.image_raster import rasterize_image
from nichelens.dashboard.maps.layers import BoundaryLayer, CellLayer, ImageLayer, RasterLayer, TranscriptLayer
from nichelens.dashboard.maps.raster import compute_disc_radius_px, rasterize_discs
from nichelens.dashboard.maps.shape_raster import find_enclosing_cell, rasterize_boundaries, rasterize_shapes
from nichelens.dashboard.maps.spec import MapSpec
from nichelens.dashboard.maps.transcript_raster import rasterize_transcripts
from nichelens.dashboard.maps.window import RasterWindow
from nichelens.data.runtime.errors import NichelensError

MAX_STRIP_PIXELS = 2**21  # cells take up to 40 bytes for each pixel while they are drawn
POINTER_RADIUS_PX = 8  # the `max_distance` that the browser sends, in CSS pixels


def rasterize_layer(grid: FacetGrid, layer: RasterLayer, window: RasterWindow) -> Image.Image:
    """Return `layer` without its opacity, in mode P, RGB or RGBA. Raise NichelensError if its store is damaged."""
    match layer:
        case ImageLayer():
            return rasterize_image(grid, layer, window)
        case TranscriptLayer():
            return rasterize_transcripts(grid, layer, window)
        case CellLayer():
            return _rasterize_cells(grid, layer, window)
        case BoundaryLayer():
            return rasterize_boundaries(grid, layer, window)
    raise TypeError(f"{type(layer).__name__} cannot be rasterized.")


def composite_layers(grid: FacetGrid, layers: Iterable[RasterLayer], window: RasterWindow) -> Image.Image:
    """Return an RGBA image of `layers` from bottom to top, each with its opacity, on a transparent background."""
    composite = Image.new("RGBA", (window.width, window.height))
    for layer in layers:
        if layer.opacity > 0:
            image = rasterize_layer(grid, layer, window).convert("RGBA")
            if layer.opacity < 1:
                image.putalpha(image.getchannel("A").point([round(alpha * layer.opacity) for alpha in range(256)]))
            composite.alpha_composite(image)
    return composite


def find_cell_at(spec: MapSpec, x: float, y: float, max_distance: float) -> int | None:
    """Return the cell whose outline or disc contains a plane position, else the nearest within `max_distance`, if any.

    The size of the discs follows from the zoom at which `max_distance` is `POINTER_RADIUS_PX`.
    """
    grid, radii_px = spec.grid, [float(POINTER_RADIUS_PX)]
    for layer in spec.layers:
        if not isinstance(layer, CellLayer | BoundaryLayer):
            continue
        if shapes := layer.shapes if isinstance(layer, CellLayer) else layer:
            with suppress(NichelensError):  # the map itself reports a damaged store
                if (cell := find_enclosing_cell(grid, shapes.placements, shapes.pass_mask, x, y)) is not None:
                    return cell
        if isinstance(layer, CellLayer) and max_distance > 0:
            radii_px.append(compute_disc_radius_px(grid, layer, max_distance / POINTER_RADIUS_PX))
    return grid.find_nearest_cell(x, y, max_distance * max(radii_px) / POINTER_RADIUS_PX)


def _rasterize_cells(grid: FacetGrid, layer: CellLayer, window: RasterWindow) -> Image.Image:
    """Draw the cells, in horizontal strips if the window is large."""
    strip_height = max(MAX_STRIP_PIXELS // window.width, 1)
    if window.height <= strip_height:
        shapes = layer.shapes
        return rasterize_shapes(grid, layer, shapes, window) if shapes else rasterize_discs(grid, layer, window)
    image, (left, right, bottom, top) = Image.new("RGBA", (window.width, window.height)), window.viewport
    for first_row in range(0, window.height, strip_height):
        stop_row = min(first_row + strip_height, window.height)
        strip_top, strip_bottom = (top + (bottom - top) * row / window.height for row in (first_row, stop_row))
        strip = replace(window, viewport=(left, right, strip_bottom, strip_top), height=stop_row - first_row)
        image.paste(_rasterize_cells(grid, layer, strip).convert("RGBA"), (0, first_row))
    return image
