"""Square crops of a tissue map, each centred on one cell, and the lines and labels on top of them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pandas as pd
import shapely
from PIL import Image

from nichelens.dashboard.maps.facets import Facet
from nichelens.dashboard.maps.layers import RasterLayer
from nichelens.dashboard.maps.rasterization import composite_layers
from nichelens.dashboard.maps.scale_bar import choose_scale_bar
from nichelens.dashboard.maps.spec import MapSpec
from nichelens.dashboard.maps.window import RasterWindow
from nichelens.dashboard.style import Theme
from nichelens.data.imaging.affine import transform_points
from nichelens.data.imaging.outlines import open_outlines
from nichelens.data.imaging.placement import Placement

# Lines and labels are white on a dark casing, so that they are legible on fluorescence, on H&E and on paper.
OVERLAY_COLOUR, CASING_COLOUR, CASING_WIDTH_PX = "#ffffff", "#14181d", 2
EMPTY_COLOURS = {"light": "#eef1f4", "dark": "#252c35"}  # they mark the extent of a crop without an image
OUTLINE_WIDTH_PX = 1.75
RING_RADIUS_FRACTION = 0.45  # of the cell spacing, for a cell without an outline
# The other lengths are fractions of the side of a crop.
SCALE_BAR_MARGIN, MAX_SCALE_BAR_LENGTH = 0.06, 0.32
ARROWHEAD_LENGTH, ARROWHEAD_RADIANS = 0.035, 0.5
ARROW_START, ARROW_END = 0.13, 0.5  # of the way to the cell; spilled transcripts lie just beyond the border


@dataclass(frozen=True, eq=False)
class CropLine:
    """A polyline of n x 2 points in crop coordinates, which run from (0, 0) at the top left to (1, 1)."""

    points: np.ndarray
    width_px: float


@dataclass(frozen=True)
class CropLabel:
    """A text at a point in crop coordinates."""

    text: str
    x: float
    y: float
    anchor: Literal["left", "center"] = "center"


@dataclass(frozen=True, eq=False)
class Crop:
    """A square with the side `size` around `centre`, both in plane coordinates. `caption` has one string per line."""

    facet: Facet
    centre: np.ndarray
    size: float
    caption: Sequence[str] = ()
    lines: Sequence[CropLine] = ()
    labels: Sequence[CropLabel] = ()

    def to_crop(self, positions: np.ndarray) -> np.ndarray:
        """Convert n x 2 section coordinates to crop coordinates."""
        return (self.facet.to_plane(positions) - self.centre) / self.size * [1, -1] + 0.5

    def with_overlays(self, lines: Iterable[CropLine], labels: Iterable[CropLabel] = ()) -> Crop:
        """Return a copy that also has the parts of `lines` and the `labels` that are within the crop."""
        clipped_lines = [
            CropLine(shapely.get_coordinates(part), line.width_px)
            for line in lines
            for part in shapely.get_parts(shapely.clip_by_rect(shapely.linestrings(line.points), 0, 0, 1, 1))
        ]
        visible_labels = [label for label in labels if 0 < label.x < 1 and 0 < label.y < 1]
        return replace(self, lines=[*self.lines, *clipped_lines], labels=[*self.labels, *visible_labels])

    def with_arrow(self, position: np.ndarray, width_px: float, text: str) -> Crop:
        """Return a copy with `text` at `position`, in section coordinates, and an arrow from it towards the centre."""
        origin = complex(*self.to_crop(position[None])[0])
        offset = 0.5 + 0.5j - origin
        tip = origin + ARROW_END * offset
        barbs = tip - ARROWHEAD_LENGTH * np.exp(1j * (np.angle(offset) + ARROWHEAD_RADIANS * np.array([-1, 1])))
        points = np.array([origin + ARROW_START * offset, tip, barbs[0], tip, barbs[1]])
        line = CropLine(np.column_stack([points.real, points.imag]), width_px)
        return self.with_overlays([line], [CropLabel(text, origin.real, origin.imag)])

    def with_scale_bar(self, unit: str | None) -> Crop:
        if unit is None:
            return self
        length, text = choose_scale_bar(MAX_SCALE_BAR_LENGTH * self.size, unit)
        right, y = SCALE_BAR_MARGIN + length / self.size, 1 - 1.3 * SCALE_BAR_MARGIN
        line = CropLine(np.array([[SCALE_BAR_MARGIN, y], [right, y]]), 3)
        return self.with_overlays([line], [CropLabel(text, right + SCALE_BAR_MARGIN / 2, y, "left")])


@dataclass(frozen=True, eq=False)
class CropSheet:
    """Crops of one size from the map `spec`, and the `table` that is their source data."""

    spec: MapSpec
    crops: Sequence[Crop]
    table: pd.DataFrame

    @property
    def caption_line_count(self) -> int:
        return max(len(crop.caption) for crop in self.crops)

    def rasterize_crop(self, crop: Crop, size_px: int, pixel_ratio: float, theme: Theme) -> Image.Image:
        """Return an RGB image of the map's raster layers with `size_px` image pixels on each side."""
        (left, bottom), (right, top) = (crop.centre - crop.size / 2).tolist(), (crop.centre + crop.size / 2).tolist()
        window = RasterWindow((left, right, bottom, top), size_px, size_px, pixel_ratio)
        layers = [layer for layer in self.spec.layers if isinstance(layer, RasterLayer)]
        composite = composite_layers(self.spec.grid, layers, window)
        # At the edge of a small section, the window reaches into the next facet.
        left, right, bottom, top = crop.facet.bounds or window.viewport
        corners = transform_points(window.matrix, np.array([[left, top], [right, bottom]]))
        x0, y0, x1, y1 = corners.round().clip(0, size_px).astype(int).ravel().tolist()
        image, content = (
            Image.new("RGB", composite.size, self.spec.background_colour or EMPTY_COLOURS[theme]),
            composite.crop((x0, y0, x1, y1)),
        )
        image.paste(content, (x0, y0), content)
        return image


def crop_cell(spec: MapSpec, cell_index: int, size: float, outlines: Sequence[Placement]) -> Crop:
    """Return the crop of a map of measured positions around a cell, with the cell's outline or else a ring."""
    assert spec.dataset is not None
    section_index, pass_mask = spec.facets.sections.codes[cell_index], spec.dataset.pass_mask
    facet = next(facet for facet in spec.grid.facets if facet.section_index == section_index)
    crop = Crop(facet, facet.to_plane(spec.facets.positions[cell_index, :2]), size)
    imported_index = int(pass_mask.indices[cell_index]) if pass_mask else cell_index
    rings = [
        crop.to_crop(transform_points(placement.transform, ring))
        for placement in outlines
        if section_index in placement.section_indices
        for ring in open_outlines(placement.directory).get_rings(imported_index)
    ]
    if not rings:
        angles = np.linspace(0, 2 * np.pi, 48, endpoint=False)
        radius = RING_RADIUS_FRACTION * spec.grid.cell_spacing / size
        rings = [0.5 + radius * np.column_stack([np.cos(angles), np.sin(angles)])]
    return crop.with_overlays(CropLine(np.vstack([ring, ring[:1]]), OUTLINE_WIDTH_PX) for ring in rings)
