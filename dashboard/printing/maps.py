"""Draw a `MapSpec` at a size in points: cropped to its cells, with the scale bar and axis names outside them."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from PIL import Image

from nichelens.dashboard.figures.map_figure import build_key_traces, build_layer_traces
from nichelens.dashboard.maps.colormap import MAX_LEGEND_ENTRIES, ColourEncoding
from nichelens.dashboard.maps.facets import FacetGrid, Viewport
from nichelens.dashboard.maps.layers import CellLayer, RasterLayer
from nichelens.dashboard.maps.raster import compute_disc_radius_px
from nichelens.dashboard.maps.rasterization import composite_layers
from nichelens.dashboard.maps.scale_bar import MAX_SCALE_BAR_PX, choose_scale_bar
from nichelens.dashboard.maps.spec import MapSpec
from nichelens.dashboard.maps.tissue_keys import build_tissue_keys, describe_transcript_density
from nichelens.dashboard.maps.window import RasterWindow
from nichelens.dashboard.printing.axes import Frame
from nichelens.dashboard.printing.colours import parse_colour
from nichelens.dashboard.printing.drawing import MIN_FONT_SIZE_PT, POINTS_PER_INCH, Box, Drawing, PrintStyle, Raster
from nichelens.dashboard.printing.keys import Body, Keys, Legend, LegendEntry, draw_with_keys
from nichelens.dashboard.printing.plot_model import PlotModel
from nichelens.dashboard.printing.subplot_grid import MAX_SQUARE_HEIGHT_EM, MIN_LENGTH_EM, NoSpaceError
from nichelens.dashboard.printing.support import list_unsupported_properties
from nichelens.dashboard.printing.text import LINE_HEIGHT_EM, Text
from nichelens.dashboard.printing.traces import Scatter
from nichelens.dashboard.style import MUTED_COLOUR, escape_text
from nichelens.data.figure_layouts import Titles

GAP_EM = 0.35
AXIS_LENGTH_EM = 5  # of the two short axes of an embedding
MAX_SCALE_BAR_FRACTION = 0.35  # of the map's width
MAX_ASPECT = 1.25  # height divided by width, if the height is automatic
LABEL_BACKING_ALPHA = 0.8
# The outline makes a white channel or line visible on paper.
TISSUE_SWATCHES: dict[str, dict[str, Any]] = {
    "channel": {"symbol": "square", "outline_colour": MUTED_COLOUR},
    "line": {"symbol": "diamond", "outline_colour": MUTED_COLOUR},
    "point": {"symbol": "circle", "size_px": 5},
}


class MapChart:
    """A map as a `Chart`. Unless `is_cropped`, it covers exactly the viewport of `spec` at the full width."""

    is_stretchable = False

    def __init__(self, spec: MapSpec, *, is_cropped: bool = True) -> None:
        self._spec, self._is_cropped = spec, is_cropped
        layer_traces = [trace for layer in spec.layers for trace in build_layer_traces(layer, spec.grid)]
        self.unsupported_properties = list_unsupported_properties(layer_traces, {})
        self.keys = build_map_keys(spec)

    @property
    def default_titles(self) -> Titles:
        name, encoding = self._spec.embedding_name, self._spec.encoding
        x_title, y_title = (f"{name} {number}" if name else "" for number in (1, 2))
        return Titles("", x_title, y_title, encoding.title if encoding and encoding.limits else "")

    def tabulate(self) -> pd.DataFrame:
        """Return the visible cells in the dataset's order, with their coordinates in their section and their values."""
        spec, facets = self._spec, self._spec.facets
        cells = np.sort(spec.grid.cell_indices[spec.grid.find_points_in_viewport(spec.visible_viewport)])
        columns = {"cell": np.asarray(spec.dataset.cell_ids[cells])} if spec.dataset else {}
        for name, groups in ("section", None if spec.embedding_name else facets.sections), ("group", facets.split):
            if groups is not None:
                columns[name] = np.array(groups.names, object)[groups.codes[cells]]
        for index, axis_name in enumerate("xy"):
            name = f"{spec.embedding_name} {index + 1}" if spec.embedding_name else axis_name
            columns[f"{name} ({spec.unit})" if spec.unit else name] = facets.positions[cells, index]
        tables = [pd.DataFrame(columns)]
        for layer in spec.layers:
            if isinstance(layer, CellLayer):
                values = layer.encoding.tabulate_values(cells)
                tables.append(
                    pd.DataFrame(values | ({} if layer.highlight is None else {"highlighted": layer.highlight[cells]}))
                )
        return pd.concat(tables, axis=1)

    def draw(self, style: PrintStyle, titles: Titles, keys: Keys, width: float, height: float | None) -> Drawing:
        titles = titles.with_defaults(self.default_titles)
        return draw_with_keys(partial(self._draw_body, style, titles), keys, style, width, height)

    def _draw_body(self, style: PrintStyle, titles: Titles, width: float, height: float | None) -> Body:
        spec, size = self._spec, style.font_size
        gap, line_height = GAP_EM * size, LINE_HEIGHT_EM * size
        x_title, y_title = (Text.from_plain(title or "", style) for title in (titles.x_title, titles.y_title))
        has_facets = len(spec.grid.facets) > 1
        width -= line_height + 2 * gap if y_title else 0
        if height is None:
            max_height = min(MAX_ASPECT * width, MAX_SQUARE_HEIGHT_EM * size) if self._is_cropped else np.inf
        else:
            max_height = (
                height - (line_height + gap) * (has_facets + bool(spec.unit)) - (line_height + 2 * gap) * bool(x_title)
            )
        if min(width, max_height) < MIN_LENGTH_EM * size:
            raise NoSpaceError
        if has_facets and spec.viewport is None and self._is_cropped:  # a viewport belongs to one arrangement
            spec = spec.with_aspect(round(width / max_height * (1 if height else 1.3), 1) or 0.1)
        viewport = _crop_viewport(spec, style, width, max_height) if self._is_cropped else spec.visible_viewport
        left, right, bottom, top = viewport
        units_per_point = max((right - left) / width, (top - bottom) / max_height)
        box = Box(0, 0, (right - left) / units_per_point, (top - bottom) / units_per_point)
        frame = Frame(box, (left, right), (bottom, top))

        drawing = draw_layers(spec, frame, style)
        if has_facets:
            drawing.add_drawing(_draw_facet_titles(spec.grid, frame, style))
        if x_title or y_title:
            _draw_axis_titles(
                drawing, box, x_title.shrink(width).elide(width), y_title.elide(max(box.height, 8 * size)), style
            )
        if spec.unit:
            max_length = min(MAX_SCALE_BAR_PX * style.points_per_px, MAX_SCALE_BAR_FRACTION * box.width)
            bar_units, bar_label = choose_scale_bar(max_length * units_per_point, spec.unit)
            length, y = bar_units / units_per_point, drawing.bounds.bottom + gap + line_height / 2
            drawing.add_polygons([Box(0, y - size / 8, length, y + size / 8).corners], style.text_colour)
            bar_text = Text.from_plain(bar_label, style)
            drawing.add_drawing(bar_text.draw(length + gap, y, "left", "middle"))
            if density_text := describe_transcript_density(spec, units_per_point * style.points_per_px):
                free_width = max(box.width - length - bar_text.width - 4 * gap, size)
                density = Text.from_plain(density_text, style).shrink(free_width).elide(free_width)
                drawing.add_drawing(density.draw(box.right, y, "right", "middle"))
        return Body(drawing, box)


def draw_layers(spec: MapSpec, frame: Frame, style: PrintStyle, window: RasterWindow | None = None) -> Drawing:
    """Draw the raster layers of a map as one image, and its vector layers above it.

    `window` fixes the pixels of that image, which otherwise follow from the resolution of the file.
    """
    drawing, box = Drawing(), frame.box
    drawing.include_box(box)
    drawing.add_item(Raster(box, lambda dpi: rasterize_map(spec, window or _build_window(frame, style, dpi))), box)
    for layer in spec.layers:
        for trace in PlotModel(build_layer_traces(layer, spec.grid), {}).traces:
            drawing.add_drawing(trace.draw(frame, style), clip=box)
            for label in trace.list_point_labels(frame, style) if isinstance(trace, Scatter) else ():
                text = label.text.elide(box.width)
                x = np.clip(label.point[0], box.left + text.width / 2, box.right - text.width / 2)
                y = np.clip(label.point[1], box.top + text.height / 2, box.bottom - text.height / 2)
                _add_with_backing(drawing, text.draw(x, y, "center", "middle"), style)
    return drawing


def build_map_keys(spec: MapSpec) -> Keys:
    """Return the legend or colour bar of the cells, followed by those of the image, outlines and transcripts."""
    keys, tissue_keys = _build_encoding_keys(spec.encoding), build_tissue_keys(spec)
    entries = tuple(
        LegendEntry(escape_text(entry.text), parse_colour(entry.colour), **TISSUE_SWATCHES[entry.swatch])
        for entry in tissue_keys.entries
    )
    legend = keys.legend or Legend(())
    return Keys(
        replace(legend, entries=legend.entries + entries) if entries else keys.legend,
        keys.colour_bars + _build_encoding_keys(tissue_keys.colour_bar).colour_bars,
    )


def _build_encoding_keys(encoding: ColourEncoding | None) -> Keys:
    if encoding is None:
        return Keys()
    # A colour bar needs the trace's validated colour scale, which has a position for each colour.
    traces = [go.Scatter(trace).to_plotly_json() for trace in build_key_traces(encoding)]
    keys = PlotModel(traces, {"showlegend": True}).keys
    if keys.legend and (omitted_count := len(encoding.legend_entries) - MAX_LEGEND_ENTRIES) > 0:
        entries = (*keys.legend.entries, LegendEntry(f"and {omitted_count:,} more", (0, 0, 0, 0)))
        return replace(keys, legend=replace(keys.legend, entries=entries))
    return keys


def _crop_viewport(spec: MapSpec, style: PrintStyle, width: float, height: float) -> Viewport:
    """Return the part of the visible viewport that holds cells or vector layers, with a margin for the discs."""
    grid, viewport = spec.grid, spec.visible_viewport
    raster_layers = [layer for layer in spec.layers if isinstance(layer, RasterLayer)]
    if spec.viewport and any(not isinstance(layer, CellLayer) or layer.shapes for layer in raster_layers):
        return viewport  # the user framed an image, shapes or transcripts, which reach beyond the cells' centres
    traces = [trace for layer in spec.layers for trace in build_layer_traces(layer, grid)]
    x, y = (np.concatenate([getattr(grid, key), *(trace[key] for trace in traces)], dtype=float) for key in "xy")
    left, right, bottom, top = viewport
    is_visible = (x >= left) & (x <= right) & (y >= bottom) & (y <= top)
    if not is_visible.any():
        return viewport
    x, y = x[is_visible], y[is_visible]
    units_per_point = max(np.ptp(x) / width, np.ptp(y) / height) or grid.cell_spacing / width
    units_per_px = style.points_per_px * units_per_point
    radii_px = [
        compute_disc_radius_px(grid, layer, units_per_px) for layer in spec.layers if isinstance(layer, CellLayer)
    ]
    margin = (max(radii_px, default=0) + 2) * units_per_px
    return (
        max(left, x.min() - margin),
        min(right, x.max() + margin),
        max(bottom, y.min() - margin),
        min(top, y.max() + margin),
    )


def _build_window(frame: Frame, style: PrintStyle, dpi: float) -> RasterWindow:
    box, viewport = frame.box, (*frame.x_range, *frame.y_range)
    units_per_px = (frame.x_range[1] - frame.x_range[0]) / box.width * style.points_per_px
    pixels_per_point = dpi / POINTS_PER_INCH + 1 / min(box.width, box.height)  # so that rounding never lowers the dpi
    pixel_ratio = pixels_per_point * style.points_per_px
    return RasterWindow.from_zoom(viewport, units_per_px, pixel_ratio)


def rasterize_map(spec: MapSpec, window: RasterWindow) -> Image.Image:
    """Return an RGBA image of all raster layers, on the map's background if it has one."""
    image = composite_layers(spec.grid, [layer for layer in spec.layers if isinstance(layer, RasterLayer)], window)
    if spec.background_colour is None:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, spec.background_colour), image)


def _add_with_backing(drawing: Drawing, label: Drawing, style: PrintStyle) -> None:
    if label.extent:
        drawing.add_polygons([label.extent.corners], (*style.background_colour[:3], LABEL_BACKING_ALPHA))
        drawing.add_drawing(label)


def _draw_facet_titles(grid: FacetGrid, frame: Frame, style: PrintStyle) -> Drawing:
    """Draw a title above each visible facet, all at the largest size at which they fit."""
    drawing, box = Drawing(), frame.box
    points = frame.convert_points(*np.transpose([facet.title_position for facet in grid.facets]))
    is_visible = box.pad(0.5).contains_points(points)
    stride = np.diff(np.unique(points[:, 0].round(3))).min(initial=np.inf) - GAP_EM * style.font_size
    edge_distance = np.abs(points[is_visible, :1] - [box.left, box.right]).min(initial=np.inf)
    # A title at an edge is shifted inwards, and must not reach its neighbour.
    max_width = min(stride, (stride + edge_distance) / 1.5, box.width)
    if max_width < 3 * MIN_FONT_SIZE_PT:
        return Drawing(notes=["The names of the sections were omitted."])
    texts = [Text.from_plain(facet.title, style) for facet in grid.facets]
    size = min(0.3 * max_width, *(text.shrink(max_width).size for text in texts))
    for index in np.flatnonzero(is_visible):
        text, (x, y) = texts[index].resize(size).elide(max_width), points[index]
        x = np.clip(x, box.left + text.width / 2, box.right - text.width / 2)
        _add_with_backing(drawing, text.draw(x, y - GAP_EM * text.size, "center", "bottom"), style)
    return drawing


def _draw_axis_titles(drawing: Drawing, box: Box, x_title: Text, y_title: Text, style: PrintStyle) -> None:
    """Draw short axes around the lower left corner. An embedding has no meaningful scale, so they have no ticks."""
    gap, length = GAP_EM * style.font_size, min(AXIS_LENGTH_EM * style.font_size, box.width, box.height)
    x, y = box.left - gap * bool(y_title), box.bottom + gap * bool(x_title)
    corner = [(x, y - length * bool(y_title)), (x, y), (x + length * bool(x_title), y)]
    drawing.add_line(corner, style.text_colour, style.axis_line_width)
    drawing.add_drawing(x_title.draw(x, y + gap))
    drawing.add_drawing(y_title.draw(x - gap, y, "left", "bottom", angle=90))
