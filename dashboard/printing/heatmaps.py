"""Draw a plotly heatmap trace, as rectangles or, if it is large, as an image."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from nichelens.dashboard.printing.axes import Axis, Frame
from nichelens.dashboard.printing.colours import flatten_colours
from nichelens.dashboard.printing.drawing import (
    POINTS_PER_INCH,
    Box,
    Drawing,
    PrintStyle,
    Raster,
)
from nichelens.dashboard.printing.traces import Trace
from nichelens.dashboard.style import get_contrast_colour

MAX_VECTOR_HEATMAP_ENTRIES = 60_000
HEATMAP_COLOUR_COUNT = 256
SEAM_WIDTH_PT = 0.1  # by which adjacent entries overlap, so that a PDF viewer shows no seams


@dataclass(eq=False)
class Heatmap(Trace):
    """A matrix `z`, whose columns and rows lie between `x_edges` and `y_edges`."""

    def __post_init__(self) -> None:
        self.z = np.atleast_2d(np.array(self.properties["z"], float))
        self.x_edges = self._read_edges("x", self.x_axis, self.z.shape[1])
        self.y_edges = self._read_edges("y", self.y_axis, self.z.shape[0])

    @property
    def colour_values(self) -> np.ndarray:
        return self.z

    def draw(self, frame: Frame, style: PrintStyle) -> Drawing:
        assert self.colour_scale
        scale, clipped = self.colour_scale, Drawing()
        levels = np.linspace(scale.low, scale.high, HEATMAP_COLOUR_COUNT)
        palette = flatten_colours(scale.map_values(levels), style.background_colour)
        fractions = (self.z - scale.low) / (scale.high - scale.low)
        codes = np.where(np.isnan(self.z), -1, np.clip(fractions, 0, 1) * (len(levels) - 1) + 0.5).astype(int)
        x, y = frame.convert_x(self.x_edges), frame.convert_y(self.y_edges)
        if codes.size > MAX_VECTOR_HEATMAP_ENTRIES:
            raster = _build_heatmap_raster(codes, palette, x, y)
            clipped.add_item(raster, raster.box)
        elif codes.size:
            x_sides, y_sides = (
                _inset_intervals(edges, self.properties.get(key, 0) * style.points_per_px)
                for edges, key in ((x, "xgap"), (y, "ygap"))
            )
            for code in np.unique(codes[codes >= 0]):
                rows, columns = np.nonzero(codes == code)
                corners = np.stack([x_sides[columns][:, [0, 1, 1, 0]], y_sides[rows][:, [0, 0, 1, 1]]], axis=2)
                clipped.add_polygons(corners, tuple(palette[code]))
            if "texttemplate" in self.properties:
                for row, column in np.argwhere(codes >= 0).tolist():
                    fill = bytes((255 * palette[codes[row, column], :3]).astype(np.uint8)).hex()
                    (left, right), (top, bottom) = x_sides[column], y_sides[row]
                    text = self._build_text((row, column), style, get_contrast_colour(fill)).shrink(right - left)
                    if text.width <= right - left and text.size <= bottom - top:
                        clipped.add_drawing(text.draw((left + right) / 2, (top + bottom) / 2, "center", "middle"))
                    else:
                        clipped.notes.append("Some values in the heatmap are not printed.")
        drawing = Drawing()
        drawing.add_drawing(clipped, clip=frame.box)
        return drawing

    def _read_edges(self, key: str, axis: Axis, count: int) -> np.ndarray:
        """Return count + 1 edges. The trace has either these or the centres."""
        positions = axis.convert_values(self.properties[key]) if key in self.properties else np.arange(float(count))
        if len(positions) == count:
            half_steps = np.diff(positions) / 2 if count > 1 else np.array([0.5])
            positions = np.r_[
                positions[:1] - half_steps[0], positions[:-1] + half_steps[: count - 1], positions[-1:] + half_steps[-1]
            ]
        axis.include_positions(positions, is_padded=False)
        return positions


def _inset_intervals(edges: np.ndarray, gap: float) -> np.ndarray:
    """Return the n x 2 ascending limits between n + 1 edges, with `gap` between them."""
    intervals = np.sort(np.column_stack([edges[:-1], edges[1:]]))
    inset = min(gap, 0.15 * np.diff(intervals).min()) / 2 if gap else -SEAM_WIDTH_PT
    return intervals + np.array([inset, -inset])


def _build_heatmap_raster(codes: np.ndarray, palette: np.ndarray, x: np.ndarray, y: np.ndarray) -> Raster:
    box = Box.from_points([(x[0], y[0]), (x[-1], y[-1])])
    pixels = (255 * np.r_[palette, [(0, 0, 0, 0)]]).round().astype(np.uint8)[codes]  # the last colour serves -1
    pixels = pixels[:: 1 if y[0] < y[-1] else -1, :: 1 if x[0] < x[-1] else -1]

    def render_image(dpi: float) -> Image.Image:
        size = np.maximum(np.ceil(np.array([box.width, box.height]) * dpi / POINTS_PER_INCH), codes.shape[::-1])
        return Image.fromarray(pixels).resize((int(size[0]), int(size[1])), Image.Resampling.NEAREST)

    return Raster(box, render_image)
