"""The Niche abundance tab: the cell types that are more or less frequent around one group than around another."""

from functools import partial
from typing import Any

import numpy as np

from nichelens.dashboard.components.maps import render_map
from nichelens.dashboard.components.spatial_cards import (
    COLUMN_WIDTHS,
    MAP_WIDTH_FRACTION,
    get_figure_height,
    get_map_height,
)
from nichelens.dashboard.components.spatial_controls import (
    add_reference_control,
    add_section_control,
    add_within_control,
    get_clicked_name,
    suggest_cell_type,
)
from nichelens.dashboard.components.task_form import add_task_form
from nichelens.dashboard.figures.spatial.composition import plot_paired_fractions
from nichelens.dashboard.framework.cards import FigureSpec, MapCard, TableSpec
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Badge, Button, EmptyState, Node, Notes, Row, Stack
from nichelens.dashboard.maps.colormap import encode_groups
from nichelens.dashboard.maps.layers import CellLayer
from nichelens.dashboard.maps.spec import MapSpec
from nichelens.dashboard.style import DOWN_COLOUR, MUTED_COLOUR, UP_COLOUR
from nichelens.data.core.group_colours import apply_chosen_colours
from nichelens.data.core.groups import Groups
from nichelens.models.tasks.clusters import Clusters
from nichelens.models.tasks.denoise import Denoise
from nichelens.models.tasks.latent_niches import NicheAbundance, NicheAbundanceOutput

MAX_PLOTTED_TYPES = 16
NEIGHBOUR_TYPE_COLOUR = "#e0b400"
GROUP_CODE, REFERENCE_CODE, NEIGHBOUR_TYPE_CODE = range(3)  # the groups of cells on the map


def render_tab(context: RequestContext) -> Node:
    if not context.dataset.get_current_result(Denoise.name):
        text = "It compares the cell types that resolVI predicts around two groups of cells."
        button = Button("Open Train", variant="primary", page="train")
        return EmptyState("This needs a denoised spatial dataset", text, button)
    if not context.dataset.label_column:
        context.results.get_or_compute(Clusters())
    group_options, controls = _add_group_controls(context), context.controls
    with controls.use_advanced_section():
        type_column = controls.add_column_select("types", "Types of the neighbours", none_label="As resolVI has them")
    task = add_task_form(context, NicheAbundance, types=type_column, **group_options)
    output = NicheAbundanceOutput.from_result(context.results.get_or_compute(task))
    table, groups = output.type_table, task.get_compared_groups(context.dataset)
    neighbour_type = get_clicked_name(context, "neighbour", context.dataset.get_labels(task.types).names)
    default_colours = dict(zip(groups.names, (UP_COLOUR, DOWN_COLOUR), strict=True))
    colours = apply_chosen_colours(context.dataset, task.label, default_colours)
    bars = FigureSpec(
        "abundance",
        f"Around {groups.names[0]} and around {groups.names[1]}{task.scope_suffix}",
        partial(plot_paired_fractions, table.head(MAX_PLOTTED_TYPES), colours, neighbour_type),
        height=get_figure_height(context),
        click_parameters=["neighbour"],
        tools=[Badge("Predicted types", "model")],
        caption="The most probable changes come first, each with its log2 fold change and probability.",
        hint="Click a type to see it.",
    )
    tissue_map = _render_groups_map(context, task, groups, neighbour_type)
    table_card = TableSpec("niche-abundance", "Cell types", table, click_parameters={"neighbour": "label"}, height=300)
    return Stack([Row([bars, tissue_map], widths=COLUMN_WIDTHS), Notes(output.notes), table_card])


def _add_group_controls(context: RequestContext) -> dict[str, Any]:
    """Return the options of a `TwoGroupTask`: the selection against all other cells, or values of a column."""
    controls, default_column = context.controls, context.dataset.label_column
    defaults: dict[str, Any] = {"group": (), "reference": ()}
    defaults |= dict.fromkeys(("label", "group_selection", "reference_selection", "cell_type"))
    group_sources = {"selection": "Selection", "values": "Labels"}
    if context.selection and controls.add_select("between", "Group", group_sources) == "selection":
        return defaults | {"group_selection": context.selection, "selection": None}
    column = controls.add_column_select("column", "Groups from", default_column)
    labels = context.dataset.get_labels(column)
    default_group = [suggest_cell_type(context, labels)]
    group = controls.add_multiselect("group", "Around", labels.names, default_group, placeholder="Choose")
    reference = add_reference_control(context, labels, [name for name in labels.names if name not in group])
    return defaults | {
        "label": None if column == default_column else column,
        "group": group,
        "reference": reference,
        "cell_type": add_within_control(context, column),
    }


def _render_groups_map(
    context: RequestContext, task: NicheAbundance, groups: Groups, neighbour_type: str | None
) -> MapCard:
    """Return a map of the group, the reference and the clicked type. A reference of all other cells is faded."""
    dataset = context.dataset
    colours = dict(zip(groups.names, (UP_COLOUR, DOWN_COLOUR if task.reference else MUTED_COLOUR), strict=True))
    colours = apply_chosen_colours(dataset, task.label, colours)
    if neighbour_type and neighbour_type not in groups.names:
        labels = dataset.get_labels(task.types)
        is_neighbour_type = (labels.codes == labels.names.index(neighbour_type)) & (groups.codes != GROUP_CODE)
        groups = Groups(np.where(is_neighbour_type, NEIGHBOUR_TYPE_CODE, groups.codes), (*groups.names, neighbour_type))
        colours |= apply_chosen_colours(dataset, task.types, {neighbour_type: NEIGHBOUR_TYPE_COLOUR})
    encoding = encode_groups("Group", groups, colours, missing_label="Other cells")
    highlight = (groups.codes >= 0) & ((groups.codes != REFERENCE_CODE) | bool(task.reference))
    section, split = add_section_control(context, dataset.layout("measured").facets)
    spec = MapSpec.from_layout(
        "The two groups", dataset, [CellLayer(encoding, highlight)], section=section, split=split
    )
    height = get_map_height(context, encoding)
    return render_map(context, "tissue", spec, width_fraction=MAP_WIDTH_FRACTION, height=height)
