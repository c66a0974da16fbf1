"""The Draw and import tab: the dataset's named regions on a map, with the tools that edit them."""

from dash import html

from nichelens.dashboard.components.blocks import build_icon
from nichelens.dashboard.components.job_status import render_when_ready
from nichelens.dashboard.components.region_controls import require_measured_positions
from nichelens.dashboard.components.spatial_cards import get_figure_height
from nichelens.dashboard.framework.cards import TableSpec
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import (
    Button,
    Container,
    EmptyState,
    FileUpload,
    FormGroup,
    Inline,
    Node,
    Notes,
    Row,
    Stack,
    TextField,
)
from nichelens.dashboard.framework.region_versions import VERSIONS_PARAMETER
from nichelens.dashboard.maps.colormap import ColourEncoding, encode_groups, encode_values
from nichelens.dashboard.maps.layers import CellLayer, Layer
from nichelens.dashboard.maps.outlines import build_outline_layers
from nichelens.dashboard.pages.regions import cards
from nichelens.dashboard.pages.regions.editing import ERASE_TOOL, NAME_FIELD, SCALE_FIELD, UPLOAD_ID, find_unused_name
from nichelens.data.core.group_colours import get_column_colours
from nichelens.data.core.groups import Groups
from nichelens.data.core.regions import read_region
from nichelens.models.analysis.expression.normalization import NormalizedLayer
from nichelens.models.tasks.regions import REGION_COLUMN, Regions, RegionsOutput

NEW_REGION = ""
TOOL_LABELS = {"draw": "Draw", ERASE_TOOL: "Erase", "pan": "Pan"}
TOOL_HINTS = {
    "draw": "Drag around an area to add it to the region. Scroll to zoom, right-drag to pan.",
    ERASE_TOOL: "Drag around an area to remove it from the region. Scroll to zoom, right-drag to pan.",
    "pan": "Scroll to zoom.",
}


@require_measured_positions
def render_tab(context: RequestContext) -> Node:
    controls, names = context.controls, list(context.dataset.manifest.regions)
    name = NEW_REGION
    if names:
        choices = {name: name for name in names} | {NEW_REGION: "A new region"}
        name = controls.add_select("region", "Region", choices, allow_radio=False)
    _add_name_form(context, name)
    default_tool = "pan" if name and "region" not in context.url_state else "draw"  # the user has not chosen it yet
    tool = controls.add_select("tool", "Drag to", TOOL_LABELS, default_tool) if context.user.can_edit else "pan"
    outlines = read_region(context.dataset, name).outlines if name else {}
    section = cards.add_section_control(context, outlines)
    # The result comes before the choice of colours, which then includes its columns.
    objects = render_when_ready(context, lambda: _render_tables(context, name)) if names else _render_introduction()
    layers: list[Layer] = [CellLayer(_add_colour_controls(context))]
    _add_file_controls(context, section)

    dataset = context.dataset
    for other_name in names:
        if other_name != name:
            other_outlines = read_region(dataset, other_name).outlines
            colour = context.screen.text_colour
            layers += build_outline_layers(dataset, other_outlines, colour, section=section, is_dotted=True)
    spec, tools = cards.build_object_map(context, name or "A new region", layers, outlines, section)
    if dict(context.library.dataset(dataset.id).manifest.regions) != dict(dataset.manifest.regions):
        tools.append(Button("Show the latest regions", icon="arrow-repeat", changes={VERSIONS_PARAMETER: None}))
    tissue_map = cards.render_object_map(
        context,
        spec,
        drag_mode="pan" if tool == "pan" else "lasso",
        lasso_action="draw-region",
        tools=tools,
        caption="Other regions are dotted." if len(names) > bool(name) else None,
        hint=TOOL_HINTS[tool],
    )
    return Row([tissue_map, objects], widths=cards.COLUMN_WIDTHS)


def _add_name_form(context: RequestContext, name: str) -> None:
    """Add the field for the name of a new region, or the buttons that rename and delete the region `name`."""
    form: Node = TextField(NAME_FIELD, "Name of the new region", placeholder=find_unused_name(context.dataset))
    if name:
        buttons = [
            Button("Rename", action="rename-region", argument=name),
            Button("Delete", variant="danger", action="delete-region", argument=name),
        ]
        form = FormGroup([TextField(NAME_FIELD, "New name", placeholder=name), Inline(buttons)])
    context.controls.add_element(Container(form, css_class="control", id="region-name"))


def _add_colour_controls(context: RequestContext) -> ColourEncoding:
    """Add a choice of a column or a gene, by which the user can recognize what to outline."""
    controls = context.controls
    column = controls.add_column_select("colour", "Colour by", context.dataset.label_column)
    dataset = context.dataset
    if dataset.has_expression and (gene := controls.add_gene_input("gene", "Or by gene")):
        layer = dataset.sparse_layer("corrected" if context.results.prefers_denoised else "raw")
        expression = NormalizedLayer(layer, dataset.get_selection(None).mask)
        values = expression.get_gene_values(dataset.get_gene_index(gene))
        return encode_values(f"{gene} ({layer.name}, {expression.unit})", values)
    if column is None:
        return encode_groups("Cells", Groups.from_single_group(dataset.n_cells, "All cells"))
    return encode_groups(column, dataset.get_labels(column), get_column_colours(dataset, column))


def _add_file_controls(context: RequestContext, section: str | None) -> None:
    unit = context.dataset.manifest.unit or "map units"
    import_button = html.Button([build_icon("upload"), html.Span("Import")], className="btn btn-sm btn-quiet")
    buttons: list[Node] = [FileUpload(import_button, id=UPLOAD_ID)]
    if context.dataset.manifest.regions:
        tooltip = "Download the outlines of all regions in the sections on the map"
        buttons.append(Button("Export", icon="download", tooltip=tooltip, action="export-regions", argument=section))
    scale_field = TextField(SCALE_FIELD, f"Pixel size in the file ({unit})", placeholder="1; Xenium 0.2125")
    context.controls.add_heading("GeoJSON")
    context.controls.add_element(Container([scale_field, Inline(buttons)], css_class="control stack", id="geojson"))


def _render_introduction() -> EmptyState:
    text = "Drag around an area on the map, import outlines from QuPath or Xenium Explorer, or derive them from cells."
    button = Button("Find regions from cell types", changes={"tab": "find"})
    return EmptyState("No regions yet", text, button, icon="bounding-box-circles")


def _render_tables(context: RequestContext, name: str) -> Node:
    result = context.results.get_or_compute(Regions())
    output = RegionsOutput.from_result(result)
    column, result_keys = context.results.get_column_link(result, REGION_COLUMN)
    explore_button = Button(
        "Explore",
        icon="arrow-right",
        tooltip="Colour and select cells by region",
        page="explore",
        changes={"colour": f"column:{column}", "results": result_keys},
    )
    headers = {
        "region": "Region",
        "n_objects": "Objects",
        "n_cells": "Cells",
        "area": f"Area ({output.unit or 'units'}²)",
    }
    height = min(75 + 28 * len(summary := output.summary_table), 200)
    summary_table = TableSpec(
        "regions",
        "Regions",
        summary,
        headers=headers,
        height=height,
        tools=[explore_button],
        click_parameters={"region": "region"},
    )
    objects = output.object_table
    objects, remaining_height = objects[objects["region"] == name], max(get_figure_height(context) - height - 60, 160)
    object_table = cards.render_object_table(context, "Objects", objects, height=remaining_height) if name else None
    return Stack([summary_table, object_table, Notes(output.notes)])
