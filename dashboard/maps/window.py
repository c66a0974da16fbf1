"""The rectangle of pixels into which a raster layer is drawn, for a tile of a page or for a file."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from nichelens.dashboard.maps.facets import FacetGrid, Viewport
from nichelens.data.imaging.affine import Bounds, build_affine, transform_bounds
from nichelens.data.imaging.placement import Placement

MAX_PIXELS = 16_000_000


@dataclass(frozen=True)
class RasterWindow:
    """An image of `width` x `height` pixels that covers `viewport` exactly. Its first row is at the top.

    `pixel_ratio` is the number of its pixels in a CSS pixel. Line widths, radii and the zoom at which a layer changes
    its appearance are in CSS pixels, so that a file looks like the page at any resolution.
    """

    viewport: Viewport
    width: int
    height: int
    pixel_ratio: float = 1.0

    @classmethod
    def from_zoom(cls, viewport: Viewport, units_per_css_px: float, pixel_ratio: float) -> RasterWindow:
        """Return a window with `pixel_ratio` pixels for each CSS pixel, or fewer if it would exceed `MAX_PIXELS`."""
        left, right, bottom, top = viewport
        pixel_size = max(units_per_css_px / pixel_ratio, math.sqrt((right - left) * (top - bottom) / MAX_PIXELS))
        width, height = (max(round(length / pixel_size), 1) for length in (right - left, top - bottom))
        return cls(viewport, width, height, units_per_css_px / pixel_size)

    @property
    def units_per_pixel(self) -> float:
        return (self.viewport[1] - self.viewport[0]) / self.width

    @property
    def units_per_css_px(self) -> float:
        return self.units_per_pixel * self.pixel_ratio

    @property
    def matrix(self) -> np.ndarray:
        """The 3 x 3 matrix from plane coordinates to pixels, in which (0, 0) is the top left corner of the image."""
        left, right, bottom, top = self.viewport
        x_scale, y_scale = self.width / (right - left), self.height / (top - bottom)
        return build_affine((x_scale, -y_scale), (-left * x_scale, top * y_scale))


@dataclass(frozen=True, eq=False)
class Projection:
    """One attachment in one facet of a window.

    Attributes
    ----------
    matrix
        The 3 x 3 matrix from the attachment's coordinates to the window's pixels.
    clip
        The first column and row of the window's pixels that the facet covers, and those after its last ones.
    """

    placement: Placement
    facet_index: int
    matrix: np.ndarray
    clip: tuple[int, int, int, int]

    def get_source_bounds(self, margin_pixels: float = 0) -> Bounds:
        """Return the bounding box of `clip` and a margin around it, in the attachment's coordinates."""
        x0, y0, x1, y1 = self.clip
        bounds = x0 - margin_pixels, y0 - margin_pixels, x1 + margin_pixels, y1 + margin_pixels
        return transform_bounds(np.linalg.inv(self.matrix), bounds)


def iter_projections(
    grid: FacetGrid, placements: Sequence[Placement], window: RasterWindow, *, overhang: float = 0
) -> Iterator[Projection]:
    """Yield a projection for each facet that intersects `window` and each of the `placements` of its section.

    `overhang` widens the bounds of each facet by that many plane units.
    """
    matrix = window.matrix
    (x_scale, _, x_offset), (_, y_scale, y_offset) = matrix[:2].tolist()
    for facet_index, facet in enumerate(grid.facets):
        left, right, bottom, top = facet.bounds or window.viewport
        left, right, bottom, top = left - overhang, right + overhang, bottom - overhang, top + overhang
        x0, x1 = (min(max(math.floor(x * x_scale + x_offset + 0.5), 0), window.width) for x in (left, right))
        y0, y1 = (min(max(math.floor(y * y_scale + y_offset + 0.5), 0), window.height) for y in (top, bottom))
        if x0 < x1 and y0 < y1:
            for placement in placements:
                if facet.section_index in placement.section_indices:
                    to_pixels = matrix @ facet.matrix @ placement.transform
                    yield Projection(placement, facet_index, to_pixels, (x0, y0, x1, y1))
