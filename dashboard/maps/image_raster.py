"""Draw stained tissue. Channels are coloured and added at a level of the pyramid, and the sum is then warped."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

from nichelens.dashboard.maps.facets import FacetGrid
from nichelens.dashboard.maps.image_kernels import colour_pixels, warp_pixels
from nichelens.dashboard.maps.layers import ChannelStyle, ImageLayer
from nichelens.dashboard.maps.window import Projection, RasterWindow, iter_projections
from nichelens.data.core.palette import parse_hex_colour
from nichelens.data.imaging.affine import build_affine, transform_bounds
from nichelens.data.imaging.images.pixel_readers import Region
from nichelens.data.imaging.images.source_image import COVERAGE_BAND
from nichelens.data.imaging.images.store import StoredImage, open_image
from nichelens.data.imaging.images.tiles import TILE_SHAPE

# A window's pixel spans at most this many pixels of the chosen level. More would alias, and fewer would blur.
MAX_MINIFICATION = 1.3
BLOCK_SHAPE = 1024, 1024  # of the window's pixels that are drawn at once, which bounds the memory
MIN_OPAQUE_PIXEL = 0xFF000000
MAX_FLOAT32 = float(np.finfo(np.float32).max)


def rasterize_image(grid: FacetGrid, layer: ImageLayer, window: RasterWindow) -> Image.Image:
    """Return the layer as an RGB image if it covers all of `window`, and otherwise as an RGBA image.

    Later placements cover earlier ones. Raise NichelensError if a store or a linked file is missing or damaged.
    """
    pixels = np.zeros((window.height, window.width), np.uint32)
    for projection in iter_projections(grid, layer.placements, window):
        _draw_projection(projection, layer.channels, pixels)
    size = window.width, window.height
    if pixels.min() >= MIN_OPAQUE_PIXEL:
        return Image.frombytes("RGB", size, pixels.data, "raw", "RGBX")
    return Image.frombytes("RGBA", size, pixels.data, "raw", "RGBa")


def _draw_projection(projection: Projection, channels: Sequence[ChannelStyle], output: np.ndarray) -> None:
    image = open_image(projection.placement.directory)
    to_image = np.linalg.inv(projection.matrix)
    level = _choose_level(to_image, image.n_levels)
    to_level = build_affine(0.5**level) @ to_image
    bands, styles = _resolve_styles(image, channels)
    left, top, right, bottom = projection.clip
    image_region = _enclose_bounds(transform_bounds(projection.matrix, (0, 0, image.width, image.height)))
    visible = image_region.intersect(Region(top, left, bottom, right))
    if min(visible.shape) <= 0:
        return
    for row, column in visible.iter_grid_indices(BLOCK_SHAPE):
        block = visible.get_block(row, column, BLOCK_SHAPE)
        bounds = transform_bounds(to_level, (block.left, block.top, block.right, block.bottom))
        region = _enclose_bounds(bounds, margin=1).intersect(image.get_bounds(level))
        if min(region.shape) > 0:
            source = _colour_region(image, level, region, bands, styles)
            # The kernel works with indices, which are 0.5 less than the coordinates of pixel centres.
            to_source = build_affine(translation=(0.5 - region.left, 0.5 - region.top))
            extent = np.array([0, 0, image.height, image.width]) * 0.5**level + np.tile(to_source[1::-1, 2], 2)
            warp_pixels(source, to_source @ to_level @ build_affine(translation=(0.5, 0.5)), extent, output, (*block,))


def _choose_level(to_image: np.ndarray, n_levels: int) -> int:
    """Return the finest level that does not alias in the direction in which the image shrinks most."""
    (a, b), (c, d) = to_image[:2, :2].tolist()
    largest_singular_value = (math.hypot(a + d, b - c) + math.hypot(a - d, b + c)) / 2
    return min(max(math.ceil(math.log2(largest_singular_value / MAX_MINIFICATION)), 0), n_levels - 1)


def _enclose_bounds(bounds: tuple[float, float, float, float], margin: int = 0) -> Region:
    left, top, right, bottom = bounds
    return Region(
        math.floor(top) - margin, math.floor(left) - margin, math.ceil(bottom) + margin, math.ceil(right) + margin
    )


def _resolve_styles(image: StoredImage, channels: Sequence[ChannelStyle]) -> tuple[list[int], np.ndarray]:
    """Return the bands to read, and the `styles` of `colour_pixels` for their channels."""
    if image.is_rgb:
        bands, styles = [0], [(channel.default_limits, channel.colour) for channel in image.channels]
    else:
        bands_by_name = {channel.name: index for index, channel in enumerate(image.channels)}
        visible = [(bands_by_name[style.name], style) for style in channels if style.name in bands_by_name]
        bands = [band for band, _ in visible]
        styles = [(style.limits or image.channels[band].default_limits, style.colour) for band, style in visible]
    rows = [
        [low, 1 / (high - low) if high != low else MAX_FLOAT32, *parse_hex_colour(colour)]
        for (low, high), colour in styles
    ]
    return bands, np.clip(rows, -MAX_FLOAT32, MAX_FLOAT32).astype(np.float32).reshape(-1, 5)


def _colour_region(image: StoredImage, level: int, region: Region, bands: list[int], styles: np.ndarray) -> np.ndarray:
    """Return the packed colours of `region`, in a border of one pixel that repeats its edges."""
    height, width = region.shape
    colours, bounds = np.zeros((height + 2, width + 2), np.uint32), image.get_bounds(level)
    n_samples = 3 if image.is_rgb else 1
    for row, column in region.iter_grid_indices(TILE_SHAPE):
        overlap = region.get_block(row, column, TILE_SHAPE)
        within_tile = overlap.relative_to(bounds.get_block(row, column, TILE_SHAPE))
        coverage = np.full(overlap.shape, 255, np.uint8)
        if image.has_coverage:
            if (tile := image.read_tile(level, (COVERAGE_BAND, row, column))) is None:
                continue
            coverage[:] = within_tile.crop(tile[0])
        channels = np.empty((len(bands), n_samples, *overlap.shape), image.dtype)
        for band, values in zip(bands, channels, strict=True):
            tile = image.read_tile(level, (band, row, column))
            values[:] = 0 if tile is None else within_tile.crop(tile)
        top, left, _, _ = overlap.relative_to(region)
        colour_pixels(channels.reshape(len(styles), *overlap.shape), coverage, styles, colours, top + 1, left + 1)
    colours[[0, -1]] = colours[[1, -2]]
    colours[:, [0, -1]] = colours[:, [1, -2]]
    return colours
