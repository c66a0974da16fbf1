"""Convert a `CropSheet` to a plotly figure for a page. `printing/crops.py` draws it for a file."""

import base64
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import plotly.graph_objects as go

from nichelens.dashboard.maps.crops import CASING_COLOUR, CASING_WIDTH_PX, OVERLAY_COLOUR, Crop, CropSheet
from nichelens.dashboard.maps.tile_encoding import EncodedImage, encode_tile
from nichelens.dashboard.style import ACCENT_COLOUR, Theme, escape_text, truncate_text
from nichelens.data.runtime.parallel import prefetch_map

GAP_PX = 8
FONT_SIZE_PX, LINE_HEIGHT_PX, CHARACTER_WIDTH_PX = 10, 13, 5.6
MIN_CROP_PX, MAX_CROP_PX = 116, 360

type Properties = dict[str, Any]


@dataclass(frozen=True)
class CropGrid:
    """The arrangement of crops on a page, in CSS pixels."""

    n_columns: int
    n_rows: int
    crop_px: int
    caption_px: int

    @classmethod
    def fit_area(cls, n_crops: int, caption_line_count: int, width_px: int, height_px: int) -> CropGrid:
        """Return the grid with the largest crops that fit the area. If they would be too small, it is higher."""
        caption_px = LINE_HEIGHT_PX * caption_line_count

        def build_grid(n_columns: int) -> CropGrid:
            crop_px = min((width_px - GAP_PX) // n_columns - GAP_PX, MAX_CROP_PX)
            return cls(n_columns, -(-n_crops // n_columns), crop_px, caption_px)

        max_columns = max(1, min(n_crops, (width_px - GAP_PX) // (MIN_CROP_PX + GAP_PX)))
        grids = [build_grid(n_columns) for n_columns in range(1, max_columns + 1)]
        fitting_grids = [grid for grid in grids if grid.height_px <= height_px] or grids[-1:]
        return max(fitting_grids, key=lambda grid: (grid.crop_px, grid.n_columns))

    @property
    def width_px(self) -> int:
        return self.n_columns * (self.crop_px + GAP_PX) + GAP_PX

    @property
    def height_px(self) -> int:
        return self.n_rows * (self.crop_px + self.caption_px + GAP_PX)

    def get_origin(self, index: int) -> np.ndarray:
        """Return the top left corner of a crop."""
        row, column = divmod(index, self.n_columns)
        return np.array([GAP_PX + column * (self.crop_px + GAP_PX), row * (self.crop_px + self.caption_px + GAP_PX)])


@dataclass(frozen=True)
class CropTarget:
    """A square that can be clicked. `centre` and `size` are in the coordinates of the crop at `crop_index`."""

    crop_index: int
    centre: tuple[float, float]
    size: float
    tooltip: str
    click_values: Sequence[str]


def build_crop_figure(
    sheet: CropSheet, grid: CropGrid, targets: Sequence[CropTarget], *, pixel_ratio: float, theme: Theme
) -> go.Figure:
    """Return a figure whose axes are in the pixels of `grid`."""
    images, annotations, points_by_width = [], [], defaultdict[float, list[np.ndarray]](list)

    def encode_crop(crop: Crop) -> EncodedImage:
        return encode_tile(sheet.rasterize_crop(crop, round(grid.crop_px * pixel_ratio), pixel_ratio, theme))

    for index, (content, media_type) in enumerate(prefetch_map(encode_crop, zip(sheet.crops))):
        crop, origin = sheet.crops[index], grid.get_origin(index)
        images.append(
            {"source": f"data:{media_type};base64,{base64.b64encode(content).decode()}", "layer": "below"}
            | {"x": origin[0], "y": origin[1], "sizex": grid.crop_px, "sizey": grid.crop_px, "xref": "x", "yref": "y"}
        )
        annotations += _build_annotations(crop, origin, grid.crop_px)
        for line in crop.lines:
            points_by_width[line.width_px] += [origin + grid.crop_px * line.points, np.full((1, 2), np.nan)]
    traces: list[Properties] = [
        {"x": x, "y": y, "mode": "lines", "line": {"color": colour, "width": width_px + extra_px}, "hoverinfo": "skip"}
        for colour, extra_px in ((CASING_COLOUR, CASING_WIDTH_PX), (OVERLAY_COLOUR, 0))
        for width_px, points in points_by_width.items()
        for x, y in [np.vstack(points).T]
    ]
    axis = {"visible": False, "automargin": False, "fixedrange": True, "constrain": "domain"}
    layout = {
        "xaxis": axis | {"range": [0, grid.width_px]},
        "yaxis": axis | {"range": [grid.height_px, 0], "scaleanchor": "x", "constraintoward": "top"},
        "images": images,
        "annotations": annotations,
        "margin": {"l": 0, "r": 0, "t": 0, "b": 0},
        "height": grid.height_px,
        "showlegend": False,
        "dragmode": False,
        "hoverdistance": 1,
        "template": {},
    }
    traces += [_build_target_trace(targets, grid)] if targets else []
    return go.Figure([{"type": "scatter"} | trace for trace in traces], layout)


def _build_annotations(crop: Crop, origin: np.ndarray, crop_px: int) -> list[Properties]:
    label_style = {"font": {"size": FONT_SIZE_PX, "color": OVERLAY_COLOUR}, "bgcolor": CASING_COLOUR}
    annotations = [
        {"x": x, "y": y, "text": escape_text(label.text), "xanchor": label.anchor} | label_style
        for label in crop.labels
        for x, y in [origin + crop_px * np.array([label.x, label.y])]
    ]
    if crop.caption:
        text = "<br>".join(truncate_text(line, int(crop_px / CHARACTER_WIDTH_PX)) for line in crop.caption)
        position = {"x": origin[0], "y": origin[1] + crop_px, "xanchor": "left", "yanchor": "top"}
        annotations.append(position | {"text": text, "align": "left", "font": {"size": FONT_SIZE_PX}})
    return annotations


def _build_target_trace(targets: Sequence[CropTarget], grid: CropGrid) -> Properties:
    x, y = np.transpose(
        [grid.get_origin(entry.crop_index) + np.multiply(grid.crop_px, entry.centre) for entry in targets]
    )
    # plotly tests for a hover within a circle, whatever the symbol.
    marker = {"size": [1.1 * grid.crop_px * entry.size for entry in targets], "opacity": 0, "color": ACCENT_COLOUR}
    return {
        "x": x,
        "y": y,
        "mode": "markers",
        "marker": marker,
        "customdata": [list(entry.click_values) for entry in targets],
        "hovertext": [escape_text(entry.tooltip).replace("\n", "<br>") for entry in targets],
        "hoverinfo": "text",
    }
