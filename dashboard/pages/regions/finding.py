"""The Find regions tab: outlines around some cell types or a domain, which the user can save as a named region."""

from nichelens.dashboard.components.region_controls import get_cell_types, require_measured_positions, suggest_groups
from nichelens.dashboard.components.spatial_cards import get_figure_height
from nichelens.dashboard.components.task_form import add_task_form
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Button, Container, FormGroup, Node, Row, TextField
from nichelens.dashboard.maps.colormap import encode_groups
from nichelens.dashboard.maps.layers import CellLayer
from nichelens.dashboard.pages.regions import cards
from nichelens.dashboard.pages.regions.editing import NAME_FIELD
from nichelens.data.core.group_colours import get_column_colours
from nichelens.data.core.groups import select_groups
from nichelens.data.runtime.formatting import format_count, format_number
from nichelens.models.tasks.regions import FindRegions, FindRegionsOutput, read_found_outlines


@require_measured_positions
def render_tab(context: RequestContext) -> Node:
    controls = context.controls
    if not context.url_state.get_text("column"):
        get_cell_types(context)
    label_column = context.dataset.label_column
    column = controls.add_column_select("column", "Cell types or domains", label_column)
    dataset, groups = context.dataset, context.dataset.get_labels(column)
    default = suggest_groups(context, groups)
    values = controls.add_multiselect("values", "Outline", groups.names, default) or default
    task = add_task_form(context, FindRegions, values=values, column=None if column == label_column else column)
    result = context.results.get_or_compute(task)
    output, outlines = FindRegionsOutput.from_result(result), read_found_outlines(result)
    section = cards.add_section_control(context, outlines)

    name = " + ".join(values)
    save_button = Button("Save as region", icon="save", variant="primary", action="save-region", argument=result.key)
    name_field = TextField(NAME_FIELD, "Region name", placeholder=task.default_region_name)
    controls.add_element(Container(FormGroup([name_field, save_button]), css_class="control", id="save-region"))
    members = select_groups(groups, values)
    encoding = encode_groups(column or "", members, get_column_colours(dataset, column), missing_label="Other cells")
    layer = CellLayer(encoding, members.codes >= 0)  # the other cells are faded, so that the outlines stand out
    spec, tools = cards.build_object_map(context, f"Outlines of {name}", [layer], outlines, section)
    settings = (
        f"Smoothing {format_number(output.smoothing)} {output.unit or 'units'}, "
        f"minimum fraction {output.min_fraction:g}."
    )
    tissue_map = cards.render_object_map(context, spec, tools=tools, caption=" ".join([settings, *output.notes]))
    title = format_count(len(table := output.object_table), "object")
    object_table = cards.render_object_table(context, title, table, height=get_figure_height(context))
    return Row([tissue_map, object_table], widths=cards.COLUMN_WIDTHS)
