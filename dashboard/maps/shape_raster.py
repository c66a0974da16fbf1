"""Draw the stored outlines of cells: in their colours, or as lines of one colour."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from PIL import Image

from nichelens.dashboard.maps.disc_kernels import FADED_OFFSET
from nichelens.dashboard.maps.facets import FacetGrid
from nichelens.dashboard.maps.layers import BoundaryLayer, CellLayer, CellShapes
from nichelens.dashboard.maps.raster import (
    build_code_colours,
    create_empty_image,
    create_palette_image,
    is_empty_image,
    rasterize_discs,
)
from nichelens.dashboard.maps.shape_kernels import PROFILE_STEPS_PER_PIXEL, draw_rings
from nichelens.dashboard.maps.window import Projection, RasterWindow, iter_projections
from nichelens.data.core.cell_masks import PassMask
from nichelens.data.core.palette import parse_hex_colour
from nichelens.data.imaging.affine import compute_scale
from nichelens.data.imaging.outlines import StoredOutlines, open_outlines
from nichelens.data.imaging.placement import Placement

# Sizes in CSS pixels. A diameter is the median of an attachment, so it is the same in every window.
MIN_SHAPE_DIAMETER_PX = 6.0
BOUNDARY_FADE_DIAMETERS_PX = 4.0, 8.0
BOUNDARY_WIDTH_PX = 1.0
STYLE_DIAMETERS_PX = MIN_SHAPE_DIAMETER_PX, 45.0  # the following pairs are interpolated between these, in log space
BORDER_WIDTHS_PX = 0.4, 1.0
OUTLINE_WIDTHS_PX = 1.0, 2.0
OUTLINED_FILL_ALPHAS = 0.85, 0.0  # the line alone is too thin to show the colour of a small cell

BORDER_BLACK_FRACTION = 0.45
BORDER_WHITE_FRACTION = 0.25  # instead, if the cell is dark
MAX_DARK_LUMA = 56
OVERHANG_SPACINGS = 10  # outlines may extend beyond the bounds of their facet by this multiple of the cell spacing
BOUNDARY_ALPHA_SHIFT = 4  # 16 levels of alpha look smooth, and compress far better than 256


@dataclass(frozen=True, eq=False)
class _ProjectedOutlines:
    """A store in one facet of a window."""

    projection: Projection
    store: StoredOutlines
    diameter_px: float

    def find_rings(self, grid: FacetGrid, pass_mask: PassMask | None, margin: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the rings within `margin` pixels of the window whose cells the facet shows, and those cells."""
        rings = self.store.find_rings(self.projection.get_source_bounds(margin))
        cells = _find_passing_cells(self.store.ring_cells[rings], pass_mask)
        is_in_facet = grid.find_facets(cells) == self.projection.facet_index
        return rings[is_in_facet], cells[is_in_facet]

    def draw_rings(
        self, canvas: np.ndarray, rings: np.ndarray, codes: np.ndarray, profiles: np.ndarray, outer_reach: float
    ) -> None:
        projection, geometry = self.projection, self.store.geometry
        draw_rings(canvas, projection.clip, projection.matrix, *geometry, rings, codes, profiles, outer_reach)


def rasterize_shapes(grid: FacetGrid, layer: CellLayer, shapes: CellShapes, window: RasterWindow) -> Image.Image:
    """Draw cells as polygons if their typical size shows a shape, and all other cells as discs."""
    visible_outlines = list(_iter_outlines(grid, shapes.placements, window, MIN_SHAPE_DIAMETER_PX))
    if not visible_outlines:
        return rasterize_discs(grid, layer, window)

    def lacks_outline(cells: np.ndarray) -> np.ndarray:
        imported_cells = shapes.pass_mask.indices[cells] if shapes.pass_mask else cells
        return ~np.any([outlines.store.has_outline(imported_cells) for outlines in visible_outlines], axis=0)

    discs = rasterize_discs(grid, layer, window, lacks_outline)
    canvas = np.zeros((window.height, window.width), np.uint32)
    if not is_empty_image(discs):
        canvas[:] = np.asarray(discs.convert("RGBA").convert("RGBa")).view(np.uint32)[..., 0]
    for outlines in visible_outlines:
        rings, cells = outlines.find_rings(grid, shapes.pass_mask, margin=1)
        codes = layer.encoding.palette_indices[cells]
        if layer.highlight is not None:
            is_opaque = layer.highlight[cells]
            order = np.argsort(is_opaque, kind="stable")  # faded cells lie below opaque ones
            rings, codes = rings[order], np.where(is_opaque, codes, codes + FADED_OFFSET)[order]
        palette = layer.encoding.palette
        profiles = _build_cell_profiles(palette, shapes.is_filled, outlines.diameter_px, window.pixel_ratio)
        outlines.draw_rings(canvas, rings, codes.astype(np.uint8), profiles, outer_reach=0.5)
    return Image.frombytes("RGBA", (window.width, window.height), canvas.data, "raw", "RGBa")


def rasterize_boundaries(grid: FacetGrid, layer: BoundaryLayer, window: RasterWindow) -> Image.Image:
    """Draw a line along each outline. The lines fade out as the cells become too small for them."""
    visible_outlines = list(_iter_outlines(grid, layer.placements, window, BOUNDARY_FADE_DIAMETERS_PX[0]))
    if not visible_outlines:
        return create_empty_image(window)
    canvas, half_width = np.zeros((window.height, window.width), np.uint32), BOUNDARY_WIDTH_PX * window.pixel_ratio / 2
    for outlines in visible_outlines:
        rings, _ = outlines.find_rings(grid, layer.pass_mask, margin=half_width + 1)
        line_colour = np.array([[0, 0, 0, np.interp(outlines.diameter_px, BOUNDARY_FADE_DIAMETERS_PX, (0, 255))]])
        profiles = _build_profiles(np.zeros((1, 4)), line_colour, -half_width, half_width)
        outlines.draw_rings(canvas, rings, np.zeros(len(rings), np.uint8), profiles, outer_reach=half_width + 0.5)
    alphas = np.linspace(0, 255, 256 >> BOUNDARY_ALPHA_SHIFT).round()
    colours = np.column_stack([np.tile(parse_hex_colour(layer.colour), (len(alphas), 1)), alphas]).astype(np.uint8)
    return create_palette_image((canvas >> (24 + BOUNDARY_ALPHA_SHIFT)).astype(np.uint8), colours)


def find_enclosing_cell(
    grid: FacetGrid, placements: Sequence[Placement], pass_mask: PassMask | None, x: float, y: float
) -> int | None:
    """Return the topmost cell whose outline contains the plane position (`x`, `y`), if any."""
    right, bottom = x + grid.cell_spacing, y - grid.cell_spacing
    if not (x < right and bottom < y):  # not finite, or far outside the map
        return None
    window = RasterWindow((x, right, bottom, y), 1, 1)  # the position is its origin
    for outlines in reversed(list(_iter_outlines(grid, placements, window, min_diameter_px=0))):
        source_x, source_y, _ = np.linalg.inv(outlines.projection.matrix)[:, 2].tolist()
        cells = _find_passing_cells(np.array(outlines.store.list_cells_at(source_x, source_y), int), pass_mask)
        if len(cells := cells[grid.find_facets(cells) == outlines.projection.facet_index]):
            return int(cells[0])
    return None


def _iter_outlines(
    grid: FacetGrid, placements: Sequence[Placement], window: RasterWindow, min_diameter_px: float
) -> Iterator[_ProjectedOutlines]:
    for projection in iter_projections(grid, placements, window, overhang=OVERHANG_SPACINGS * grid.cell_spacing):
        store = open_outlines(projection.placement.directory)
        # Rounded, because the zoom of two tiles differs in the last digits.
        diameter_px = round(store.header.typical_diameter * compute_scale(projection.matrix) / window.pixel_ratio, 3)
        if diameter_px >= min_diameter_px:
            yield _ProjectedOutlines(projection, store, diameter_px)


def _find_passing_cells(imported_cells: np.ndarray, pass_mask: PassMask | None) -> np.ndarray:
    """Return the index of each imported cell among the passing ones, or -1 if the filter excludes it."""
    if pass_mask is None:
        return imported_cells
    indices = np.searchsorted(pass_mask.indices, imported_cells.astype(np.intp))
    return np.where(pass_mask.is_passing[imported_cells], indices, -1)


@lru_cache(maxsize=256)
def _build_cell_profiles(
    palette: tuple[str, ...], is_filled: bool, diameter_px: float, pixel_ratio: float
) -> np.ndarray:
    """Return a profile for each code. Its line lies inside, so that two cells that share an edge both show theirs."""
    colours = build_code_colours(palette).astype(float)

    def interpolate_style(values: tuple[float, float]) -> float:
        return float(np.interp(np.log(diameter_px), np.log(STYLE_DIAMETERS_PX), values))

    if not is_filled:
        fills = colours * [1, 1, 1, interpolate_style(OUTLINED_FILL_ALPHAS)]
        return _build_profiles(fills, colours, 0, interpolate_style(OUTLINE_WIDTHS_PX) * pixel_ratio)
    rgb, borders = colours[:, :3], colours.copy()
    is_dark = (rgb @ [0.299, 0.587, 0.114] < MAX_DARK_LUMA)[:, None]
    borders[:, :3] = np.where(is_dark, rgb + (255 - rgb) * BORDER_WHITE_FRACTION, rgb * (1 - BORDER_BLACK_FRACTION))
    return _build_profiles(colours, borders, 0, interpolate_style(BORDER_WIDTHS_PX) * pixel_ratio)


def _build_profiles(fills: np.ndarray, lines: np.ndarray, line_start: float, line_stop: float) -> np.ndarray:
    """Return the `profiles` of `draw_rings` for n x 4 RGBA colours.

    The line covers the signed distances from `line_start` to `line_stop`, which are positive inside, and the fill
    follows it. Each is weighted by the fraction of a pixel that it covers.
    """
    n_steps = math.ceil((max(-line_start, line_stop) + 0.5) * PROFILE_STEPS_PER_PIXEL)
    distances = np.arange(-n_steps, n_steps + 1)[:, None] / PROFILE_STEPS_PER_PIXEL
    coverage, fill_coverage = (np.clip(distances - limit + 0.5, 0, 1) for limit in (line_start, line_stop))
    fills, lines = (np.column_stack([rgba[:, :3] * rgba[:, 3:] / 255, rgba[:, 3]])[:, None] for rgba in (fills, lines))
    premultiplied = fills * fill_coverage + lines * (coverage - fill_coverage)
    return premultiplied.round().astype(np.uint8).view(np.uint32)[..., 0].copy()
