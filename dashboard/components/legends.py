"""The legend of a categorical colour encoding on a page."""

from nichelens.dashboard.framework.elements import Button, Container, Node
from nichelens.dashboard.maps.colormap import ColourEncoding, LegendEntry
from nichelens.data.runtime.formatting import format_count

MAX_ENTRIES = 500  # a column with more values holds ids rather than cell types


def render_legend(encoding: ColourEncoding, *, selectable_column: str | None = None) -> Container | None:
    """Return the legend of a categorical encoding, or None for a continuous one.

    Rare groups come first, because a long legend scrolls. With `selectable_column`, a click on an entry selects the
    cells of that group of the column.
    """
    entries = sorted(encoding.select_legend_entries(MAX_ENTRIES), key=lambda entry: not entry.is_rare)
    children = [_render_entry(entry, selectable_column) for entry in entries]
    if omitted_count := len(encoding.legend_entries) - len(entries):
        children.append(Container(f"and {omitted_count:,} more", tag="Span"))
    return Container(children, css_class="map-legend") if children else None


def _render_entry(entry: LegendEntry, selectable_column: str | None) -> Node:
    """Return a single component, whose swatch is a pseudo-element, because Dash renders each component slowly."""
    tooltip = None if entry.n_cells is None else format_count(entry.n_cells, "cell")
    css_class = "legend-entry is-rare" if entry.is_rare else "legend-entry"
    if selectable_column is None:
        attributes = {"style": {"--swatch": entry.colour}}
        return Container(entry.name, tag="Span", css_class=css_class, tooltip=tooltip, attributes=attributes)
    return Button(
        entry.name,
        swatch_colour=entry.colour,
        variant="plain",
        css_class=css_class,
        tooltip=tooltip,
        action="select-group",
        argument=[selectable_column, entry.name],
    )
