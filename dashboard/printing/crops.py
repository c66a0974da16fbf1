"""Draw a `CropSheet` at a size in points, as a grid of images with vector outlines and captions."""

import math
from functools import partial

import pandas as pd
from PIL import Image

from nichelens.dashboard.maps.crops import CASING_COLOUR, CASING_WIDTH_PX, OVERLAY_COLOUR, Crop, CropSheet
from nichelens.dashboard.printing.colours import parse_colour
from nichelens.dashboard.printing.drawing import POINTS_PER_INCH, Box, Drawing, PrintStyle, Raster
from nichelens.dashboard.printing.keys import Body, Keys, draw_with_keys
from nichelens.dashboard.printing.maps import MapChart
from nichelens.dashboard.printing.subplot_grid import NoSpaceError
from nichelens.dashboard.printing.text import LINE_HEIGHT_EM, Text, round_font_size
from nichelens.data.figure_layouts import Titles

TEXT_SIZE_FRACTION = 0.85  # of the font size
# Lengths are relative to the font size.
GAP_EM = 0.5
MIN_CROP_EM, PREFERRED_CROP_EM, MAX_CROP_EM = 4, 7, 34


class CropChart:
    """A sheet of crops as a `Chart`."""

    is_stretchable = False

    def __init__(self, sheet: CropSheet) -> None:
        self._sheet, map_chart = sheet, MapChart(sheet.spec)
        self.keys, self.default_titles = map_chart.keys, map_chart.default_titles
        self.unsupported_properties: list[str] = []

    def tabulate(self) -> pd.DataFrame:
        return self._sheet.table

    def draw(self, style: PrintStyle, titles: Titles, keys: Keys, width: float, height: float | None) -> Drawing:
        return draw_with_keys(partial(self._draw_body, style), keys, style, width, height)

    def _draw_body(self, style: PrintStyle, width: float, height: float | None) -> Body:
        crops, gap = self._sheet.crops, GAP_EM * style.font_size
        text_size = round_font_size(TEXT_SIZE_FRACTION * style.font_size)
        caption_height = self._sheet.caption_line_count * LINE_HEIGHT_EM * text_size

        def compute_side(n_columns: int) -> float:
            max_side = (height + gap) / math.ceil(len(crops) / n_columns) - caption_height - gap if height else math.inf
            return min((width + gap) / n_columns - gap, max_side, MAX_CROP_EM * style.font_size)

        column_counts = range(1, len(crops) + 1)
        if height:
            n_columns = max(column_counts, key=compute_side)
        else:  # the fewest rows, with the fewest empty positions
            max_columns = max(1, int((width + gap) / (PREFERRED_CROP_EM * style.font_size + gap)))
            n_columns = math.ceil(len(crops) / math.ceil(len(crops) / max_columns))
        if (side := compute_side(n_columns)) < MIN_CROP_EM * style.font_size:
            raise NoSpaceError
        drawing = Drawing()
        for index, crop in enumerate(crops):
            row, column = divmod(index, n_columns)
            offset = column * (side + gap), row * (side + caption_height + gap)
            drawing.add_drawing(self._draw_crop(crop, side, text_size, style), *offset)
        return Body(drawing, drawing.bounds)

    def _draw_crop(self, crop: Crop, side: float, text_size: float, style: PrintStyle) -> Drawing:
        drawing, overlays, box = Drawing(), Drawing(), Box(0, 0, side, side)
        casing_colour, overlay_colour = parse_colour(CASING_COLOUR), parse_colour(OVERLAY_COLOUR)
        drawing.add_item(Raster(box, partial(self._rasterize_crop, crop, side, style)), box)
        for colour, extra_px in (casing_colour, CASING_WIDTH_PX), (overlay_colour, 0):
            for line in crop.lines:
                overlays.add_line(side * line.points, colour, style.convert_line_width(line.width_px + extra_px))
        for label in crop.labels:
            text = Text.from_plain(label.text, style, colour=overlay_colour).resize(text_size)
            text_drawing = text.draw(side * label.x, side * label.y, label.anchor, "middle")
            overlays.add_polygons([text_drawing.bounds.pad(0.1 * text_size).corners], casing_colour)
            overlays.add_drawing(text_drawing)
        drawing.add_drawing(overlays, clip=box)
        caption = Text.from_plain("\n".join(crop.caption), style).resize(text_size)
        drawing.add_drawing(caption.elide(side).draw(0, side))
        return drawing

    def _rasterize_crop(self, crop: Crop, side: float, style: PrintStyle, dpi: float) -> Image.Image:
        size_px = math.ceil(side * dpi / POINTS_PER_INCH)
        pixel_ratio = size_px / side * style.points_per_px
        return self._sheet.rasterize_crop(crop, size_px, pixel_ratio, style.theme).convert("RGBA")
