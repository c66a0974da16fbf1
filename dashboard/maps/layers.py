"""The layers of a map. `figures/map_scene.py` describes them for a page, and `printing/maps.py` for a file."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Literal

import numpy as np

from nichelens.dashboard.maps.colormap import MISSING_INDEX, ColourEncoding
from nichelens.dashboard.maps.facets import NO_FACET, FacetGrid
from nichelens.data.core.cell_masks import PassMask
from nichelens.data.core.layers import SparseLayer
from nichelens.data.imaging.placement import Placement


@dataclass(frozen=True)
class ChannelStyle:
    """A visible channel. Values from `limits[0]` to `limits[1]` go from black to `colour`; None is automatic."""

    name: str
    colour: str
    limits: tuple[float, float] | None = None


@dataclass(frozen=True, eq=False)
class ImageLayer:
    """Stained tissue. An RGB image keeps its colours, and any other shows the sum of those `channels` that it has."""

    placements: tuple[Placement, ...]
    channels: tuple[ChannelStyle, ...] = ()
    opacity: float = 1.0


@dataclass(frozen=True, eq=False)
class CellShapes:
    """The outlines that replace the discs of a `CellLayer` wherever cells are large enough to show their shape.

    `pass_mask` is the dataset's, because stored outlines refer to imported cells.
    """

    placements: tuple[Placement, ...]
    pass_mask: PassMask | None
    is_filled: bool = True


@dataclass(frozen=True, eq=False)
class CellLayer:
    """All cells as discs, rasterized on the server.

    Attributes
    ----------
    encoding
        The colour of each cell.
    highlight
        Boolean mask of the opaque cells; the others are faded. None leaves all opaque.
    point_size
        Factor on the automatic radius of the discs.
    shapes
        The cells' outlines, or None for discs at any zoom.
    is_over_image
        Whether an image lies below the cells. The discs then leave room for it.
    is_hollow
        Whether large discs are drawn as rings, which show the nucleus below them.
    """

    encoding: ColourEncoding
    highlight: np.ndarray | None = None
    point_size: float = 1.0
    _: KW_ONLY
    shapes: CellShapes | None = None
    is_over_image: bool = False
    is_hollow: bool = False
    opacity: float = 1.0


@dataclass(frozen=True, eq=False)
class BoundaryLayer:
    """The outlines of the map's cells, or of their nuclei, as lines of one colour. See `CellShapes` for `pass_mask`."""

    placements: tuple[Placement, ...]
    pass_mask: PassMask | None
    colour: str
    opacity: float = 1.0


@dataclass(frozen=True, eq=False)
class Correction:
    """The layers whose ratio is the probability that a transcript of a gene belongs to the cell that it was given."""

    raw: SparseLayer
    corrected: SparseLayer
    pass_mask: PassMask | None


@dataclass(frozen=True, eq=False)
class TranscriptLayer:
    """Transcripts, as a density where they are too close to be told apart, and as points otherwise.

    Attributes
    ----------
    gene_colours
        The hex colour of each visible gene, by its index in the dataset. None shows all genes in one colour.
    correction
        If given, the colour is instead the probability that a transcript belongs to its cell.
    point_size
        Factor on the radius of the points.
    """

    placements: tuple[Placement, ...]
    gene_colours: Mapping[int, str] | None
    correction: Correction | None = None
    point_size: float = 1.0
    opacity: float = 1.0


@dataclass(frozen=True, eq=False)
class RareCellLayer:
    """Markers of a fixed size on the cells in `mask`, drawn only if they are too few to be seen at their true size."""

    encoding: ColourEncoding
    mask: np.ndarray
    _: KW_ONLY
    max_count: int = 1500
    max_fraction: float = 0.02  # of the cells on the map
    size_px: float = 5
    outline_colour: str = "#14181d"  # it separates a marker from the other colours, and suits both themes

    def find_cells(self, grid: FacetGrid) -> np.ndarray:
        """Return the indices of the cells that get a marker on `grid`. There are none if they would be too many."""
        max_count = min(self.max_count, self.max_fraction * len(grid.x))
        if np.count_nonzero(self.mask) > max_count + len(self.mask) - len(grid.x):  # even if most are off the grid
            return np.zeros(0, np.intp)
        cells = np.flatnonzero(self.mask)
        cells = cells[(grid.find_facets(cells) != NO_FACET) & (self.encoding.palette_indices[cells] != MISSING_INDEX)]
        return cells if len(cells) <= max_count else cells[:0]

    def get_markers(self, grid: FacetGrid) -> tuple[np.ndarray, np.ndarray]:
        """Return the n x 2 plane coordinates and the n hex colours of the markers. Common cells give n = 0."""
        points = grid.find_points(self.find_cells(grid))
        colours = np.array(self.encoding.palette)[self.encoding.palette_indices[grid.cell_indices[points]]]
        return np.column_stack([grid.x[points], grid.y[points]]), colours


@dataclass(frozen=True, eq=False)
class VectorLayer:
    """Base class of layers that consist of n x 2 `positions` in the coordinates of one section."""

    positions: np.ndarray
    section_index: int
    _: KW_ONLY
    colour: str

    def project_onto_grid(self, grid: FacetGrid) -> list[np.ndarray]:
        """Return the plane coordinates of `positions` in each facet that shows the section."""
        return [facet.to_plane(self.positions) for facet in grid.facets if facet.section_index == self.section_index]


@dataclass(frozen=True, eq=False, kw_only=True)
class MarkerLayer(VectorLayer):
    """A marker at each position. `size_px` is one diameter for all markers, or one for each.

    `labels` is empty, or has a text for each marker.
    """

    size_px: float | np.ndarray
    labels: tuple[str, ...] = ()
    symbol: Literal["circle", "x"] = "circle"
    outline_colour: str | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class LineLayer(VectorLayer):
    """A polyline through the positions. With `has_arrows`, each segment ends in an arrowhead."""

    width_px: float = 1
    is_dotted: bool = False
    has_arrows: bool = False


RasterLayer = ImageLayer | CellLayer | BoundaryLayer | TranscriptLayer
type Layer = RasterLayer | RareCellLayer | MarkerLayer | LineLayer
