"""Render a map at a width in pixels, for `nichelens render`."""

from dataclasses import replace

from nichelens.dashboard.maps.spec import MapSpec
from nichelens.dashboard.maps.window import RasterWindow
from nichelens.dashboard.printing.axes import Frame
from nichelens.dashboard.printing.drawing import POINTS_PER_INCH, SCREEN_FONT_SIZE_PX, Box, Drawing, Page, PrintStyle
from nichelens.dashboard.printing.files import encode_pages
from nichelens.dashboard.printing.maps import MapChart, draw_layers
from nichelens.dashboard.printing.text import Text
from nichelens.data.figure_layouts import Titles

# A point is one pixel between these image widths. In narrower and wider images, text and cells are scaled.
MIN_WIDTH_PT, MAX_WIDTH_PT = 300, 800
PADDING_PT = 8


def render_map_png(spec: MapSpec, *, width_px: int, bare: bool = False) -> bytes:
    """Return a PNG file of the map's whole viewport on a white background. Its height follows from the viewport.

    If `bare`, the image covers exactly the viewport, without title, legend, facet titles or scale bar.
    """
    style, width = PrintStyle(SCREEN_FONT_SIZE_PX), min(max(width_px, 0 if bare else MIN_WIDTH_PT), MAX_WIDTH_PT)
    px_per_pt = width_px / width
    if bare:
        left, right, bottom, top = viewport = spec.visible_viewport
        height_px = max(1, round(width_px * (top - bottom) / (right - left)))
        height = height_px / px_per_pt
        # The layers are drawn at the file's own pixels, so that no image is resampled twice.
        window = RasterWindow(viewport, width_px, height_px, px_per_pt * style.points_per_px)
        drawing = draw_layers(spec, Frame(Box(0, 0, width, height), (left, right), (bottom, top)), style, window)
    else:
        chart, drawing, inner_width = MapChart(spec, is_cropped=False), Drawing(), width - 2 * PADDING_PT
        title = Text.from_plain(spec.title + (" (predicted positions)" if spec.is_predicted else ""), style)
        title_box = drawing.add_aligned(title.wrap(inner_width).draw(), PADDING_PT, PADDING_PT)
        keys = replace(chart.keys, legend=chart.keys.legend and replace(chart.keys.legend, position="bottom"))
        body = chart.draw(style, Titles(), keys, inner_width, None)
        height = drawing.add_aligned(body, PADDING_PT, title_box.bottom + PADDING_PT).bottom + PADDING_PT
    return encode_pages([Page(drawing, width, height, style.background_colour)], "png", dpi=POINTS_PER_INCH * px_per_pt)
