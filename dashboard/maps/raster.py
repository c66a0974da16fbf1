"""Draw any number of cells as discs."""

import base64
from collections.abc import Callable
from functools import lru_cache

import numpy as np
from PIL import Image

from nichelens.dashboard.maps.colormap import MISSING_INDEX
from nichelens.dashboard.maps.disc_kernels import (
    BACKGROUND_CODE,
    FADED_OFFSET,
    clear_disc_centres,
    draw_discs,
    merge_cells,
    resolve_samples,
)
from nichelens.dashboard.maps.facets import FacetGrid, Viewport
from nichelens.dashboard.maps.layers import CellLayer
from nichelens.dashboard.maps.window import RasterWindow
from nichelens.data.core.palette import MISSING_COLOUR, parse_hex_colour
from nichelens.data.core.spatial_bins import expand_ranges

FADED_ALPHA = 38  # of 255
MAX_SUPERSAMPLED_CELLS = 150_000  # more cells are smoothed only at a zoom that makes them larger than the minimum
# Radii in CSS pixels, and as fractions of the spacing between cells. Discs touch up to `MAX_TOUCHING_RADIUS_PX`.
MIN_RADIUS_PX = 0.8
MAX_TOUCHING_RADIUS_PX = 5.0
MAX_TOUCHING_RADIUS_OVER_IMAGE_PX = 2.0  # between smaller discs, the image would only dilute their colours
MAX_RADIUS_PX = 12.0
MAX_RADIUS_OVER_IMAGE_PX = 120.0
TOUCHING_RADIUS_FRACTION = 0.55
SPARSE_RADIUS_FRACTION = 0.2
RADIUS_FRACTION_OVER_IMAGE = 0.3  # the true size of a Visium spot, which is 55 µm wide at a pitch of 100 µm
MAX_SOLID_RADIUS_PX = 6.0  # of a hollow disc
RING_WIDTH_PX = 2.5
MIN_RADIUS_SAMPLES = 0.71  # a smaller disc could fall between the samples


def compute_units_per_px(viewport: Viewport, size_px: tuple[int, int]) -> float:
    """Return the plane units that one pixel covers when `viewport` just fits into a width and a height."""
    left, right, bottom, top = viewport
    return max((right - left) / size_px[0], (top - bottom) / size_px[1])


def encode_data_url(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()


def compute_disc_radius_px(grid: FacetGrid, layer: CellLayer, units_per_css_px: float) -> float:
    """Return the radius of the layer's discs at a zoom, in CSS pixels."""
    spacing_px = grid.cell_spacing / units_per_css_px
    if layer.is_over_image:
        touching_radius_px = min(TOUCHING_RADIUS_FRACTION * spacing_px, MAX_TOUCHING_RADIUS_OVER_IMAGE_PX)
        radius_px = max(touching_radius_px, min(RADIUS_FRACTION_OVER_IMAGE * spacing_px, MAX_RADIUS_OVER_IMAGE_PX))
    else:
        touching_radius_px = min(TOUCHING_RADIUS_FRACTION * spacing_px, MAX_TOUCHING_RADIUS_PX)
        radius_px = max(touching_radius_px, min(SPARSE_RADIUS_FRACTION * spacing_px, MAX_RADIUS_PX))
    return max(radius_px, MIN_RADIUS_PX) * layer.point_size


@lru_cache(maxsize=64)
def build_code_colours(palette: tuple[str, ...]) -> np.ndarray:
    """Return the 256 x 4 RGBA colours of the codes: the palette, the palette faded, and a transparent background."""
    rgb = [parse_hex_colour(colour) for colour in (*palette, *[MISSING_COLOUR] * (FADED_OFFSET - len(palette)))]
    colours = np.array([[*colour, alpha] for alpha in (255, FADED_ALPHA) for colour in rgb], np.uint8)
    colours[BACKGROUND_CODE] = 0
    return colours


def create_empty_image(window: RasterWindow) -> Image.Image:
    return create_palette_image(np.zeros((window.height, window.width), np.uint8), np.zeros((1, 4), np.uint8))


def is_empty_image(image: Image.Image) -> bool:
    """Return whether `create_empty_image` returned `image`."""
    return image.info.get("transparency") == b"\0"


def create_palette_image(indices: np.ndarray, colours: np.ndarray) -> Image.Image:
    """Return an image in mode P, given a uint8 index for each pixel and n x 4 RGBA `colours`."""
    image = Image.fromarray(indices)
    image.putpalette(colours[:, :3].tobytes())
    image.info["transparency"] = colours[:, 3].tobytes()
    return image


def rasterize_discs(
    grid: FacetGrid,
    layer: CellLayer,
    window: RasterWindow,
    filter_cells: Callable[[np.ndarray], np.ndarray] | None = None,
) -> Image.Image:
    """Draw the cells as discs on a transparent background.

    A pixel with several cells shows their mean value, or the group of a random one. `filter_cells` maps cell indices
    to a mask of those to draw.
    """
    encoding, index = layer.encoding, grid.point_index
    is_dense = (
        len(grid.x) > MAX_SUPERSAMPLED_CELLS
        and TOUCHING_RADIUS_FRACTION * grid.cell_spacing < MIN_RADIUS_PX * window.units_per_css_px
    )
    scale = 1 if is_dense or window.pixel_ratio >= 2 else 2  # samples per pixel on each axis
    radius_px = compute_disc_radius_px(grid, layer, window.units_per_css_px)
    # Rounded, because the zoom of two tiles differs in the last digits.
    radius = max(round(radius_px * window.pixel_ratio * scale, 3), MIN_RADIUS_SAMPLES)
    width, height, matrix = window.width * scale, window.height * scale, window.matrix * scale

    ranges = index.find_ranges(window.viewport, (radius + 2) / min(matrix[0, 0], -matrix[1, 1]))
    points = index.x, index.y, index.points, index.cell_indices
    if filter_cells:
        entries = expand_ranges(*ranges.T)
        entries = entries[filter_cells(index.cell_indices[entries])]
        ranges = np.column_stack([entries, entries + 1])
    if (ranges[:, 0] == ranges[:, 1]).all():
        return create_empty_image(window)

    highlight = np.zeros(0, bool) if layer.highlight is None else layer.highlight
    values = _view_read_only(encoding.palette_indices, np.uint8), _view_read_only(highlight, bool)
    n_averaged_indices = 0 if encoding.limits is None else MISSING_INDEX
    # Dense discs snap to their own pixels, so that highlighted cells retain their fraction of the area.
    centres, codes = merge_cells(ranges, *points, *values, n_averaged_indices, matrix, width, height, radius, is_dense)
    depths, colours = draw_discs(centres, codes, radius, is_dense, width, height), build_code_colours(encoding.palette)
    if layer.is_hollow and (drawn_radius_px := radius / (window.pixel_ratio * scale)) > MAX_SOLID_RADIUS_PX:
        clear_disc_centres(depths, 1 - RING_WIDTH_PX / drawn_radius_px)
    if scale == 1:
        return create_palette_image(depths.astype(np.uint8), colours)
    pixels = resolve_samples(depths, colours.view(np.uint32).ravel())
    return Image.fromarray(pixels.view(np.uint8).reshape(window.height, window.width, 4))


def _view_read_only(array: np.ndarray, dtype: type) -> np.ndarray:
    """Give every input the same numba type, because each other type would be compiled anew."""
    view: np.ndarray = np.ascontiguousarray(array, dtype).view()
    view.flags.writeable = False
    return view
