"""Rasterize transcripts as points or as a density, and find the point under the pointer."""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from PIL import Image

from nichelens.dashboard.maps.facets import FacetGrid
from nichelens.dashboard.maps.layers import TranscriptLayer
from nichelens.dashboard.maps.transcript_colours import (
    ALL_GENES_COLOUR,
    NEUTRAL_COLOUR,
    PROBABILITY_PALETTE,
    compute_own_probabilities,
    quantize_probabilities,
)
from nichelens.dashboard.maps.transcript_density import draw_density
from nichelens.dashboard.maps.transcript_kernels import draw_discs
from nichelens.dashboard.maps.transcript_style import TranscriptStyle, choose_transcript_style
from nichelens.dashboard.maps.window import Projection, RasterWindow, iter_projections
from nichelens.data.core.palette import convert_to_oklab, parse_hex_colour
from nichelens.data.imaging.transcripts.store import open_transcripts

RIM_WIDTH_PX = 0.7
MIN_RIMMED_RADIUS_PX = 1.5  # the rim grows from nothing at this radius, because it would darken small points
DARK_RIM_COLOUR, LIGHT_RIM_COLOUR = "#14181d", "#ffffff"
MIN_DARK_RIMMED_LIGHTNESS = 0.42  # in Oklab; a darker point needs a light rim to show on fluorescence
HOVER_MARGIN_PX = 1.5


@dataclass(frozen=True)
class TranscriptHit:
    """A transcript. `imported_cell` is None outside cells, and `probability` if the layer shows none for it."""

    gene_index: int
    imported_cell: int | None
    probability: float | None


def rasterize_transcripts(grid: FacetGrid, layer: TranscriptLayer, window: RasterWindow) -> Image.Image:
    """Draw `layer` on a transparent background. Raise NichelensError if a store is missing or damaged."""
    style = choose_transcript_style(layer, window.units_per_css_px)
    density_layer, point_layer = _split_layer(layer, style)
    image = np.zeros((window.height, window.width), np.uint32)
    projections = list(iter_projections(grid, layer.placements, window))
    if density_layer:
        for projection in projections:
            draw_density(image, projection, density_layer, window, style.full_density)
    rim_width_px = 0.0
    if point_layer:
        radius_px = choose_transcript_style(point_layer, window.units_per_css_px).radius_px
        rim_width_px = min(max(radius_px - MIN_RIMMED_RADIUS_PX, 0.0), RIM_WIDTH_PX)
        radius, rim_width = float(radius_px * window.pixel_ratio), float(rim_width_px * window.pixel_ratio)
        palette = _build_palette(_list_colours(point_layer))
        for projection in projections:
            x, y, genes, cells = _query_points(projection, point_layer, radius + rim_width + 1)
            palette_indices, order = _assign_colours(point_layer, genes, cells)
            draw_discs(image, projection.clip, x[order], y[order], palette_indices[order], palette, radius, rim_width)
    colours = _list_colours(layer)
    if (len(colours) == 1 and not rim_width_px) or not image.any():
        return _convert_to_palette_image(image, colours[0])
    return Image.frombuffer("RGBA", (window.width, window.height), image, "raw", "RGBa", 0, 1)


def find_transcript_at(
    grid: FacetGrid, layer: TranscriptLayer, x: float, y: float, units_per_css_px: float
) -> TranscriptHit | None:
    """Return the nearest transcript whose point touches a plane position, or None. A density has no points."""
    _, point_layer = _split_layer(layer, choose_transcript_style(layer, units_per_css_px))
    if point_layer is None:
        return None
    reach_px = choose_transcript_style(point_layer, units_per_css_px).radius_px + HOVER_MARGIN_PX
    size, reach = 2 * int(reach_px + 1), int(reach_px + 1) * units_per_css_px
    window = RasterWindow((x - reach, x + reach, y - reach, y + reach), size, size)
    hit = None
    for projection in iter_projections(grid, layer.placements, window):
        columns, rows, genes, cells = _query_points(projection, point_layer, 0)
        distances = np.hypot(columns - size / 2, rows - size / 2)
        if len(distances) and distances.min() <= reach_px:
            reach_px, nearest = distances.min(), distances.argmin(keepdims=True)
            gene, cell = genes[nearest], cells[nearest]
            value = compute_own_probabilities(layer.correction, cell, gene).item() if layer.correction else np.nan
            hit = TranscriptHit(gene.item(), cell.item() if cell >= 0 else None, None if np.isnan(value) else value)
    return hit


def _split_layer(
    layer: TranscriptLayer, style: TranscriptStyle
) -> tuple[TranscriptLayer | None, TranscriptLayer | None]:
    """Return the part of `layer` that is a density, and the part that is points."""
    if not (layer.gene_colours and style.rare_gene_indices):
        return (layer, None) if style.is_density else (None, layer)
    abundant_colours = dict(layer.gene_colours)
    rare_colours = {index: abundant_colours.pop(index) for index in style.rare_gene_indices}
    return replace(layer, gene_colours=abundant_colours), replace(layer, gene_colours=rare_colours)


def _query_points(
    projection: Projection, layer: TranscriptLayer, margin_pixels: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the pixel x and y, gene and cell of the transcripts in and around a projection, rare genes last."""
    store = open_transcripts(projection.placement.directory)
    gene_indices = None
    if layer.gene_colours is not None:
        gene_indices = sorted(layer.gene_colours, key=lambda index: (-store.count_transcripts([index]), index))
    x, y, genes, cells = store.query(projection.get_source_bounds(margin_pixels), gene_indices)
    (a, b, c), (d, e, f) = projection.matrix[:2].tolist()
    return a * x + b * y + c, d * x + e * y + f, genes, cells


def _list_colours(layer: TranscriptLayer) -> tuple[str, ...]:
    if layer.correction:
        return *PROBABILITY_PALETTE, NEUTRAL_COLOUR
    return tuple(layer.gene_colours.values()) if layer.gene_colours else (ALL_GENES_COLOUR,)


def _assign_colours(
    layer: TranscriptLayer, genes: np.ndarray, cells: np.ndarray
) -> tuple[np.ndarray, np.ndarray | slice]:
    """Return the index of each transcript in `_list_colours`, and the order in which they are drawn."""
    if layer.correction:
        indices = quantize_probabilities(compute_own_probabilities(layer.correction, cells, genes))
        return indices.astype(np.uint32), np.argsort(~indices, kind="stable")  # the lowest probabilities end on top
    if not layer.gene_colours:
        return np.zeros(len(genes), np.uint32), slice(None)
    index_by_gene = np.zeros(max(layer.gene_colours) + 1, np.uint32)
    index_by_gene[list(layer.gene_colours)] = np.arange(len(layer.gene_colours))
    return index_by_gene.take(genes, mode="clip"), slice(None)


@lru_cache(maxsize=64)
def _build_palette(colours: tuple[str, ...]) -> np.ndarray:
    """Return the (n, 2) packed colours of each point and of its rim."""
    fills = np.array([parse_hex_colour(colour) for colour in colours])
    is_light = convert_to_oklab(fills)[:, :1] >= MIN_DARK_RIMMED_LIGHTNESS
    rims = np.where(is_light, parse_hex_colour(DARK_RIM_COLOUR), parse_hex_colour(LIGHT_RIM_COLOUR))
    rgba = np.pad(np.stack([fills, rims], axis=1), [(0, 0), (0, 0), (0, 1)], constant_values=255)
    return rgba.astype(np.uint8).view(np.uint32).reshape(-1, 2)


def _convert_to_palette_image(image: np.ndarray, colour: str) -> Image.Image:
    """Return an image of one `colour` as a palette of its opacities, which encodes several times faster than RGBA."""
    result = Image.fromarray(np.ascontiguousarray(image.view(np.uint8)[:, 3::4]))
    result.putpalette(parse_hex_colour(colour) * 256)
    result.info["transparency"] = bytes(range(256))
    return result
