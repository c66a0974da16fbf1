"""The Line profile tab: cell type fractions and gene expression along a line that the user draws on a map."""

from functools import partial

import numpy as np

from nichelens.dashboard.components.job_status import render_when_ready
from nichelens.dashboard.components.maps import compute_default_aspect, render_map
from nichelens.dashboard.components.spatial_cards import (
    COLUMN_WIDTHS,
    MAP_WIDTH_FRACTION,
    get_figure_height,
    get_map_height,
    get_type_colours,
    mark_if_predicted,
    render_layer_badges,
    require_positions,
)
from nichelens.dashboard.components.spatial_controls import get_clicked_name
from nichelens.dashboard.components.task_form import add_task_form
from nichelens.dashboard.figures.spatial.line_profile import plot_line_profile
from nichelens.dashboard.framework.cards import FigureSpec, TableSpec
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Button, Node, Notes, Notice, Row, Stack, UrlUpdate
from nichelens.dashboard.framework.gene_values import get_log_expression
from nichelens.dashboard.framework.url_state import QueryValue
from nichelens.dashboard.maps.colormap import encode_groups, encode_values
from nichelens.dashboard.maps.facets import Facet
from nichelens.dashboard.maps.layers import CellLayer, LineLayer
from nichelens.dashboard.maps.spec import MapSpec
from nichelens.dashboard.shell.actions import STALE_PAGE_MESSAGE, is_same_plane
from nichelens.data.core.dataset import LayoutKind
from nichelens.data.core.group_colours import get_column_colours
from nichelens.data.core.groups import mask_groups
from nichelens.data.runtime.formatting import format_count, format_number
from nichelens.models.analysis.expression.normalization import NormalizedLayer
from nichelens.models.tasks.line_profile import LineProfile, LineProfileOutput

RESET_PARAMETERS = "ends", "kind", "name"  # the line, and the clicked cell type or gene


@require_positions
def render_tab(context: RequestContext) -> Node:
    dataset, layout_kind = context.dataset, context.controls.add_layout_select()
    section = _add_section_control(context, layout_kind)
    plane_spec = MapSpec.from_layout("", dataset, [], layout=layout_kind, section=section)
    plane_spec = plane_spec.with_aspect(compute_default_aspect(MAP_WIDTH_FRACTION))
    facet, is_line_valid = plane_spec.grid.facets[0], is_same_plane(plane_spec, context.url_state.get_text("line-of"))
    url_changes = {"line": None, "line-of": None} | (_convert_new_line(context, facet) if is_line_valid else {})
    url_state = context.url_state.with_changes(url_changes)
    endpoints = url_state.get_numbers("ends")
    line = endpoints if len(endpoints) == 4 else None
    task = add_task_form(context, LineProfile, layout=layout_kind, section=section, line=line)
    if task.get_dependencies(dataset):  # the map needs cell types too, so the whole tab waits for them
        context.results.get_or_compute(task)
    # If the line misses the tissue, the error replaces only this card, so that the user can draw another line.
    profile_card = render_when_ready(context, lambda: _render_profile(context, task))
    results = [result for result in context.results.used if result.task == LineProfile.name]
    output = LineProfileOutput.from_result(results[0]) if results else None

    title, cell_layer = _build_cell_layer(context, task)
    band_layers = _build_band_layers(output, facet.section_index, context.screen.text_colour) if output else []
    reset_changes = {name: None for name in RESET_PARAMETERS if url_state.get_text(name)}
    tissue_map = render_map(
        context,
        "line",
        MapSpec.from_layout(title, dataset, [cell_layer, *band_layers], layout=layout_kind, section=section),
        width_fraction=MAP_WIDTH_FRACTION,
        height=get_map_height(context, cell_layer.encoding),
        drag_mode="drawline",
        tools=[Button("Reset", tooltip="Back to the suggested line", changes=reset_changes)] if reset_changes else [],
    )
    details = [Notes(output.notes), _render_table(output)] if output else []
    notice = None if is_line_valid else Notice(STALE_PAGE_MESSAGE, variant="warning")
    row = Row([tissue_map, profile_card], widths=COLUMN_WIDTHS[::-1])
    return Stack([UrlUpdate(url_changes), notice, row, *details])


def _add_section_control(context: RequestContext, layout_kind: LayoutKind | None) -> str:
    """Return the selected section; by default the one with the most selected cells."""
    dataset = context.dataset
    sections = mask_groups(dataset.layout(layout_kind).facets, dataset.get_selection(context.selection).mask)
    default = sections.names[sections.sizes.argmax()]
    return context.controls.add_select("section", "Section", sections.names, default) if len(sections) > 1 else default


def _convert_new_line(context: RequestContext, facet: Facet) -> dict[str, QueryValue]:
    """Return the URL change that stores a newly drawn `line`, in map coordinates, as `ends` in section coordinates.

    Section coordinates keep a pinned line in the same tissue if the section is later flipped or rotated.
    """
    if len(map_coordinates := context.url_state.get_numbers("line")) != 4:
        return {}
    endpoints = facet.to_section(np.reshape(map_coordinates, (2, 2)))
    return {"ends": ",".join(f"{coordinate:.8g}" for coordinate in endpoints.ravel())}


def _render_profile(context: RequestContext, task: LineProfile) -> FigureSpec:
    output = LineProfileOutput.from_result(context.results.get_or_compute(task))
    unit = output.unit or "units"
    plot = partial(
        plot_line_profile,
        output.profile_table,
        colours=get_type_colours(context, output),
        length=output.length,
        unit=unit,
        expression_label=output.expression_label,
        show_type_legend=context.screen.is_print,
    )
    band_size = f"{format_number(output.length, 2)} by {format_number(output.width, 2)} {unit}"
    if not context.dataset.has_expression:
        gene_note = ""
    elif task.genes:
        gene_note = "Error bars are standard errors over cells."
    else:
        gene_note = "The most variable genes are shown, ordered by their peaks."
    return FigureSpec(
        "profile",
        mark_if_predicted("Line profile", output),
        plot,
        height=get_figure_height(context),
        click_parameters=["kind", "name"],
        tools=render_layer_badges(task.layer),
        caption=f"{format_count(output.n_cells, 'cell')} in a band of {band_size}. {gene_note}",
    )


def _render_table(output: LineProfileOutput) -> TableSpec:
    click_parameters = {"kind": "kind", "name": "name"}
    return TableSpec("profile-values", "Values", output.profile_table, click_parameters=click_parameters, height=300)


def _build_cell_layer(context: RequestContext, task: LineProfile) -> tuple[str, CellLayer]:
    """Return the map's title and its cells, coloured by the clicked gene or cell type, else by all types."""
    dataset = context.dataset
    clicked_kind, clicked_name = context.url_state.get_text("kind"), context.url_state.get_text("name") or ""
    selection_mask, labels = dataset.get_selection(context.selection).mask, dataset.get_labels(task.label)
    highlight = selection_mask if context.selection else None
    if clicked_kind == "gene" and clicked_name in set(dataset.genes["name"]):
        expression = NormalizedLayer(dataset.sparse_layer(task.layer), selection_mask)
        values = get_log_expression(expression, dataset.get_gene_index(clicked_name))
        encoding = encode_values(f"{task.layer.capitalize()}, {expression.unit}", values)
        return clicked_name, CellLayer(encoding, highlight)
    encoding = encode_groups("Cell type", labels, get_column_colours(dataset, task.label))
    if clicked_kind == "label" and (type_name := get_clicked_name(context, "name", labels.names)):
        return type_name, CellLayer(encoding, selection_mask & (labels.codes == labels.names.index(type_name)))
    title = "Cell types and the line" if context.screen.is_print else "Drag to draw a line"
    return title, CellLayer(encoding, highlight)


def _build_band_layers(output: LineProfileOutput, section_index: int, colour: str) -> list[LineLayer]:
    """Return the outline of the band, and the line with arrowheads at its middle and its end."""
    (start, end), corners = np.reshape(output.line, (2, 2)), np.array(output.corners)
    return [
        LineLayer(np.vstack([corners, corners[:1]]), section_index, colour=colour, is_dotted=True),
        LineLayer(np.linspace(start, end, 3), section_index, colour=colour, width_px=2.5, has_arrows=True),
    ]
