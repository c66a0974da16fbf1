"""Write pages as PDF, SVG or PNG files, with matplotlib's backends."""

import io
import math
import threading
import warnings
from collections.abc import Sequence
from typing import Any, Literal

import matplotlib.style
import numpy as np
from matplotlib.artist import Artist
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.collections import PathCollection
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.patches import PathPatch
from matplotlib.text import Text
from matplotlib.transforms import Affine2D, Bbox, IdentityTransform, Transform, TransformedBbox
from PIL import Image

from nichelens.dashboard.printing.drawing import POINTS_PER_INCH, Box, Item, Markers, Page, Raster, Shape, TextRun
from nichelens.dashboard.printing.fonts import MISSING_CHARACTER, SVG_FONT_FAMILIES
from nichelens.data.runtime.errors import NichelensError

type ImageFormat = Literal["pdf", "svg", "png"]

MIN_RASTER_DPI = 300
MAX_PNG_PIXELS = 64_000_000  # about 1 GB of buffers
MAX_VECTOR_MARKERS = 30_000  # in one trace; more are cells, and make a file slow to open
SUPERSAMPLING = 2  # smooths the cells in a PNG file below `MIN_RASTER_DPI`
MATPLOTLIB_STYLE = {
    "pdf.fonttype": 42,  # TrueType, because journals refuse Type 3 fonts
    "svg.fonttype": "none",
    "svg.hashsalt": "nichelens",
    "text.hinting": "no_hinting",  # hinting would change the measured widths
    "text.parse_math": False,
    "path.snap": False,
}
# matplotlib's settings are global, so one thread at a time writes a file.
_MATPLOTLIB_LOCK = threading.Lock()


def encode_pages(pages: Sequence[Page], file_format: ImageFormat, *, dpi: float, title: str = "") -> bytes:
    """Return the content of a file. Only a PDF file can have several pages.

    `dpi` is the resolution of a PNG file. Rasters in the other formats have at least `MIN_RASTER_DPI`.
    """
    buffer = io.BytesIO()
    with _MATPLOTLIB_LOCK, matplotlib.style.context(["default", MATPLOTLIB_STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # the program that shows an SVG file has own fonts
        if file_format == "pdf":
            with PdfPages(buffer, metadata={"Title": title, "Creator": "Nichelens", "CreationDate": None}) as file:
                for page in pages:
                    file.savefig(_build_figure(page, file_format, _limit_raster_dpi(page, dpi)))
        elif file_format == "svg":
            figure = _build_figure(pages[0], file_format, _limit_raster_dpi(pages[0], dpi))
            figure.savefig(buffer, format="svg", metadata={"Creator": "Nichelens", "Date": None})
        else:
            _render_pixels(pages[0], dpi).save(buffer, "PNG", dpi=(dpi, dpi), compress_level=3)
    return buffer.getvalue()


def _limit_raster_dpi(page: Page, dpi: float) -> float:
    """Return the resolution of rasters in a vector file, at which the whole page has at most `MAX_PNG_PIXELS`."""
    return min(max(dpi, MIN_RASTER_DPI), POINTS_PER_INCH * math.sqrt(MAX_PNG_PIXELS / (page.width * page.height)))


def _render_pixels(page: Page, dpi: float) -> Image.Image:
    width_px, height_px = (max(1, round(length * dpi / POINTS_PER_INCH)) for length in (page.width, page.height))
    if width_px * height_px > MAX_PNG_PIXELS:
        raise NichelensError(
            f"An image of {width_px:,} x {height_px:,} pixels exceeds the limit of {MAX_PNG_PIXELS:,} pixels. "
            "Choose a smaller size or resolution."
        )
    figure = _build_figure(page, "png", dpi)
    figure.set_size_inches((width_px + 1e-3) / dpi, (height_px + 1e-3) / dpi)  # the canvas rounds down
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")


def _build_figure(page: Page, file_format: ImageFormat, dpi: float) -> Figure:
    size_inches = page.width / POINTS_PER_INCH, page.height / POINTS_PER_INCH
    figure = Figure(size_inches, dpi, facecolor=page.background_colour)
    to_inches = Affine2D().translate(0, -page.height).scale(1 / POINTS_PER_INCH, -1 / POINTS_PER_INCH)
    page_transform = to_inches + figure.dpi_scale_trans
    for item, dx, dy, clip in page.drawing.items:
        artist = _build_artist(item, Affine2D().translate(dx, dy) + page_transform, file_format, dpi)
        artist.set_zorder(0)
        if clip:
            artist.set_clip_box(_transform_box(clip, page_transform))
        figure.add_artist(artist, clip=False)
    return figure


def _transform_box(box: Box, transform: Transform) -> TransformedBbox:
    return TransformedBbox(Bbox.from_extents(*box), transform)


def _build_artist(item: Item, transform: Transform, file_format: ImageFormat, dpi: float) -> Artist:
    match item:
        case Shape():
            return PathPatch(
                item.path,
                transform=transform,
                facecolor=item.fill or "none",
                edgecolor=item.stroke or "none",
                linewidth=item.line_width,
                linestyle=(0, tuple(item.dashes)) if item.dashes else "solid",
                joinstyle="round",
            )
        case Markers():
            return PathCollection(
                item.paths,
                item.diameters**2,
                offsets=item.points,
                offset_transform=transform,
                transform=IdentityTransform(),
                facecolors=item.fills,
                edgecolors=item.strokes if item.line_widths.any() else "none",
                linewidths=item.line_widths,
                rasterized=len(item.points) > MAX_VECTOR_MARKERS,
            )
        case TextRun():
            font = FontProperties(
                family=SVG_FONT_FAMILIES,
                style="italic" if item.font.is_italic else "normal",
                weight="bold" if item.font.is_bold else "normal",
                size=item.size,
                fname=item.font.path,
            )
            is_replaced = item.font.lacks_glyphs and file_format != "svg"
            text = MISSING_CHARACTER * len(item.text) if is_replaced else item.text
            rotation: dict[str, Any] = {"rotation": item.angle, "rotation_mode": "anchor"}
            return Text(item.x, item.y, text, color=item.colour, fontproperties=font, transform=transform, **rotation)
        case Raster():
            return _RasterArtist(item, transform, dpi)


class _RasterArtist(Artist):
    """Embeds a raster as it is. matplotlib's own images would resample it in floating point."""

    def __init__(self, raster: Raster, transform: Transform, dpi: float) -> None:
        super().__init__()
        self._raster, self._dpi = raster, dpi
        self.set_transform(transform)

    @matplotlib.artist.allow_rasterization
    def draw(self, renderer: Any) -> None:
        box = _transform_box(self._raster.box, self.get_transform())
        image = self._raster.render(self._dpi * (SUPERSAMPLING if self._dpi < MIN_RASTER_DPI else 1))
        context = renderer.new_gc()
        context.set_clip_rectangle(self.get_clip_box())
        if renderer.option_scale_image():
            scaling = Affine2D().scale(box.width, box.height)
            renderer.draw_image(context, box.x0, box.y0, np.asarray(image)[::-1], scaling)
        else:
            left, bottom, right, top = np.round(box.extents).astype(int).tolist()
            image = image.resize((max(right - left, 1), max(top - bottom, 1)), Image.Resampling.BOX)
            renderer.draw_image(context, left, bottom, np.asarray(image)[::-1].copy())
        context.restore()
