"""The legend below a map that names its image channels, plain outlines and transcripts."""

from collections.abc import Iterable

from nichelens.dashboard.framework.elements import Container, Node
from nichelens.dashboard.maps.spec import MapSpec
from nichelens.dashboard.maps.tissue_keys import build_tissue_keys

# Sizes as in assets/map.css and assets/tissue.css.
LEGEND_LINE_HEIGHT_PX = 20
LEGEND_ENTRY_PADDING_PX = 27
LEGEND_CHARACTER_WIDTH_PX = 6.4
TISSUE_LEGEND_PADDING_PX = 10
GRADIENT_WIDTH_CHARACTERS = 14
MAX_TISSUE_LEGEND_LINES = 3  # a longer legend scrolls
GRADIENT_STOP_STRIDE = 7


def count_legend_lines(entry_lengths: Iterable[int], width_px: int) -> int:
    """Estimate the lines of a legend whose entries have these numbers of characters."""
    line_count, free_px = 0, 0.0
    for length in entry_lengths:
        entry_px = LEGEND_ENTRY_PADDING_PX + LEGEND_CHARACTER_WIDTH_PX * length
        line_count, free_px = (line_count, free_px) if entry_px <= free_px else (line_count + 1, width_px)
        free_px -= entry_px
    return line_count


def render_tissue_legend(spec: MapSpec, width_px: int | None = None) -> tuple[Container | None, int]:
    """Return the legend, if the map needs one, and the fixed height that it has in a card of `width_px`.

    Without `width_px`, the browser determines the height, and 0 is returned for it.
    """
    keys = build_tissue_keys(spec)
    entries = [[_render_swatch(entry.colour, entry.swatch), entry.text] for entry in keys.entries]
    lengths = [len(entry.text) for entry in keys.entries]
    if bar := keys.colour_bar:
        gradient = f"linear-gradient(90deg, {', '.join(bar.palette[::GRADIENT_STOP_STRIDE])})"
        scale = Container(["0", _render_swatch(gradient, "gradient"), "1"], tag="Span", css_class="scale")
        entries.insert(0, [Container(bar.title, tag="Span", tooltip=bar.title), scale])
        lengths.insert(0, len(bar.title) + GRADIENT_WIDTH_CHARACTERS)
    if not entries:
        return None, 0
    spans, height_px = [Container(entry, tag="Span") for entry in entries], 0
    if width_px:
        line_count = min(count_legend_lines(lengths, width_px), MAX_TISSUE_LEGEND_LINES)
        height_px = TISSUE_LEGEND_PADDING_PX + LEGEND_LINE_HEIGHT_PX * line_count
    attributes = {"style": {"height": f"{height_px}px"}} if height_px else {}
    return Container(spans, css_class="map-legend tissue-legend", attributes=attributes), height_px


def _render_swatch(background: str, css_class: str) -> Node:
    return Container(None, tag="I", css_class=css_class, attributes={"style": {"background": background}})
