"""Cut raster layers into square tiles, which the browser requests by the key of their content.

At `level`, a CSS pixel covers ``2 ** (-level / LEVELS_PER_OCTAVE)`` plane units. The top left corner of the tile in
column 0 and row 0 is the plane's origin, and rows count downwards.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from nichelens.dashboard.maps.facets import FacetGrid
from nichelens.dashboard.maps.layers import BoundaryLayer, CellLayer, ImageLayer, RasterLayer, TranscriptLayer
from nichelens.dashboard.maps.rasterization import rasterize_layer
from nichelens.dashboard.maps.spec import MapSpec
from nichelens.dashboard.maps.tile_encoding import EncodedImage, encode_tile
from nichelens.dashboard.maps.window import RasterWindow
from nichelens.data.core.cell_masks import PassMask
from nichelens.data.imaging.placement import Placement
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.hashing import compute_digest
from nichelens.data.runtime.memory_cache import MemoryCache
from nichelens.data.store.filesystem import is_directory

TILE_SIZE_PX = 384  # in CSS pixels; smaller tiles cost more requests, and larger ones more hidden pixels
LEVELS_PER_OCTAVE = 2
PIXEL_RATIOS = 1, 2
ZOOM_OCTAVE_RANGE = -4, 32  # of the longer side of the grid in CSS pixels, as a power of two
MAX_TILE_INDEX = 2**31
MAX_VIEW_TILE_PIXELS, MAX_VIEW_TILE_SIDE_PX = 2**22, 2**14

MAX_GRID_BYTES = 2**30
MAX_LAYER_BYTES = 2**29
MAX_TILE_BYTES = 2**28
MIN_GRID_COUNT = 8  # however large they are, so that the maps of one page do not evict each other
GRID_BYTES_PER_POINT = 33  # with its spatial index
MIN_ENTRY_BYTES = 2**16  # bounds the number of grids and layers
TILE_OVERHEAD_BYTES = 512  # of a cache entry

_PACKAGE_VERSION = version("nichelens")  # browsers retain tiles, and another version may draw them differently


class UnknownTileKeyError(NichelensError):
    """The key was never registered or has been evicted, or its dataset was deleted."""


class InvalidTileError(NichelensError):
    """The address is outside the range that any map uses."""


class TileAddress(NamedTuple):
    pixel_ratio: int
    level: int
    column: int
    row: int

    @property
    def window(self) -> RasterWindow:
        side, size = 2 ** (-self.level / LEVELS_PER_OCTAVE) * TILE_SIZE_PX, TILE_SIZE_PX * self.pixel_ratio
        viewport = self.column * side, (self.column + 1) * side, -(self.row + 1) * side, -self.row * side
        return RasterWindow(viewport, size, size, self.pixel_ratio)

    @property
    def is_valid(self) -> bool:
        return max(abs(self.column), abs(self.row)) <= MAX_TILE_INDEX


class ViewTileAddress(NamedTuple):
    """A rectangle that a map shows, in the CSS pixels of `level`, counted right and down from the plane's origin."""

    pixel_ratio: int
    level: int
    x: int
    width: int
    y: int
    height: int

    @property
    def window(self) -> RasterWindow:
        unit, ratio = 2 ** (-self.level / LEVELS_PER_OCTAVE), self.pixel_ratio
        viewport = self.x * unit, (self.x + self.width) * unit, -(self.y + self.height) * unit, -self.y * unit
        return RasterWindow(viewport, self.width * ratio, self.height * ratio, ratio)

    @property
    def is_valid(self) -> bool:
        has_valid_sides = min(self.width, self.height) > 0 and max(self.width, self.height) <= MAX_VIEW_TILE_SIDE_PX
        return has_valid_sides and self.width * self.height * self.pixel_ratio**2 <= MAX_VIEW_TILE_PIXELS


@dataclass(frozen=True, eq=False)
class _RegisteredLayer:
    """Names its grid by key, so that the memory of a grid counts once for all of its layers."""

    layer: RasterLayer
    grid_key: str
    dataset_directory: Path | None

    @property
    def n_bytes(self) -> int:
        arrays = (
            [self.layer.encoding.palette_indices, self.layer.highlight] if isinstance(self.layer, CellLayer) else []
        )
        return MIN_ENTRY_BYTES + sum(array.nbytes for array in arrays if array is not None)


def _estimate_grid_bytes(grid: FacetGrid) -> int:
    return min(MIN_ENTRY_BYTES + len(grid.x) * GRID_BYTES_PER_POINT, MAX_GRID_BYTES // MIN_GRID_COUNT)


_GRIDS = MemoryCache[FacetGrid](MAX_GRID_BYTES, _estimate_grid_bytes)
_LAYERS = MemoryCache[_RegisteredLayer](MAX_LAYER_BYTES, lambda entry: entry.n_bytes)
_TILES = MemoryCache[EncodedImage](MAX_TILE_BYTES, lambda tile: TILE_OVERHEAD_BYTES + len(tile.content))


def register_tile_layer(spec: MapSpec, layer: RasterLayer) -> str:
    """Make the tiles of a layer of `spec` available, and return their key: a digest of all but the layer's opacity."""
    grid, directory = spec.grid, spec.dataset.directory if spec.dataset else None
    if isinstance(layer, ImageLayer):  # it does not depend on the cells, so maps that share a plane share its tiles
        grid = _strip_grid(grid)
    key = compute_digest(
        _PACKAGE_VERSION, TILE_SIZE_PX, str(directory), grid.key, type(layer).__name__, *_describe_layer(layer)
    )
    _ = _GRIDS.get_or_create(grid.key, lambda: grid).point_index  # now, or each of the first tiles would build it
    _LAYERS.get_or_create(key, lambda: _RegisteredLayer(_strip_layer(layer), grid.key, directory))
    return key


def get_tile(
    key: str,
    address: TileAddress | ViewTileAddress,
    acquire_slot: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> EncodedImage:
    """Return a tile from the cache that all users share, or draw it while holding the context `acquire_slot()`.

    Raises
    ------
    UnknownTileKeyError
        If the layer must be registered again.
    InvalidTileError
        If `address` is out of range.
    NichelensError
        If an attachment of the layer is missing or damaged.
    """
    entry = _LAYERS.get(key)
    grid = _GRIDS.get(entry.grid_key) if entry else None
    if entry is None or grid is None or (entry.dataset_directory and not is_directory(entry.dataset_directory)):
        raise UnknownTileKeyError("The server no longer has this map. Reload the page.")
    _validate_address(grid, address)
    if tile := _TILES.get((key, address)):
        return tile
    with acquire_slot():
        return _TILES.get_or_create(
            (key, address), lambda: encode_tile(rasterize_layer(grid, entry.layer, address.window))
        )


def _validate_address(grid: FacetGrid, address: TileAddress | ViewTileAddress) -> None:
    left, right, bottom, top = grid.viewport
    extent_octaves = math.log2(max(right - left, top - bottom))
    min_level, max_level = ((octaves - extent_octaves) * LEVELS_PER_OCTAVE for octaves in ZOOM_OCTAVE_RANGE)
    if not (address.pixel_ratio in PIXEL_RATIOS and min_level <= address.level <= max_level and address.is_valid):
        raise InvalidTileError("The pixel ratio, level, position or size of this tile is out of range.")


def _strip_grid(grid: FacetGrid) -> FacetGrid:
    """Return `grid` without its points, under a key that depends on its facets alone."""
    key = compute_digest(
        [(facet.section_index, facet.matrix.tolist(), np.array(facet.bounds).tolist()) for facet in grid.facets]
    )
    points: dict[str, Any] = {
        name: getattr(grid, name)[:0].copy() for name in ("cell_indices", "facet_indices", "x", "y")
    }
    return replace(grid, key=key, **points)


def _describe_layer(layer: RasterLayer) -> list[Any]:
    """Return the arrays and JSON values that determine the pixels of `layer`."""
    match layer:
        case ImageLayer():
            channels = [
                (style.name, style.colour, style.limits and [float(limit) for limit in style.limits])
                for style in layer.channels
            ]
            return [_describe_placements(layer.placements, None), channels]
        case CellLayer(encoding=encoding, shapes=shapes):
            highlight = None if layer.highlight is None else np.packbits(layer.highlight)  # it is hashed faster
            colours = encoding.fingerprint, encoding.limits is None, highlight
            outlines = shapes and (_describe_placements(shapes.placements, shapes.pass_mask), shapes.is_filled)
            return [*colours, float(layer.point_size), layer.is_over_image, layer.is_hollow, outlines]
        case BoundaryLayer():
            return [_describe_placements(layer.placements, layer.pass_mask), layer.colour]
        case TranscriptLayer(gene_colours=colours, correction=correction):
            return [
                _describe_placements(layer.placements, correction.pass_mask if correction else None),
                None if colours is None else [(int(gene_index), colour) for gene_index, colour in colours.items()],
                correction and (correction.raw.fingerprint, correction.corrected.fingerprint),
                float(layer.point_size),
            ]


def _describe_placements(placements: tuple[Placement, ...], pass_mask: PassMask | None) -> list[str | None]:
    return [*(placement.key for placement in placements), pass_mask.fingerprint if pass_mask else None]


def _strip_layer(layer: RasterLayer) -> RasterLayer:
    """Return `layer` without the closures of its encoding, which reference the values of all cells."""
    if not isinstance(layer, CellLayer):
        return layer
    encoding = replace(
        layer.encoding, format_value=_reject_access, tabulate_values=_reject_access, legend_entries=(), rare_mask=None
    )
    return replace(layer, encoding=encoding)


def _reject_access(_: object) -> NoReturn:
    raise TypeError("The encoding of a registered layer has colours but no values.")
