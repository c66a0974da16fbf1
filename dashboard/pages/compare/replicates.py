"""The Replicates tab: a PCA and a dendrogram of the replicates, and the action that saves subgroups as conditions."""

from functools import partial

import numpy as np
import pandas as pd

from nichelens.dashboard.components.maps import render_map
from nichelens.dashboard.figures.compare.replicates import plot_dendrogram, plot_principal_components
from nichelens.dashboard.framework.cards import FigureCard, FigureSpec, TableSpec
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.edit_actions import edit_action
from nichelens.dashboard.framework.elements import Button, Node, Notes, Row
from nichelens.dashboard.framework.registry import ActionResponse
from nichelens.dashboard.maps.colormap import encode_groups
from nichelens.dashboard.maps.layers import CellLayer
from nichelens.dashboard.maps.spec import MapSpec
from nichelens.dashboard.pages.compare.design_controls import (
    add_cell_type_control,
    add_comparison_form,
    add_role_controls,
    get_cell_type_names,
)
from nichelens.dashboard.pages.compare.loading import get_condition_colours
from nichelens.data.core.group_colours import get_column_colours
from nichelens.data.core.groups import Groups
from nichelens.data.editing.transactions import ReviewCallback
from nichelens.models.tasks.compare_replicates import CompareReplicates, ReplicateSimilarityOutput

CAPTION_PX = 28
N_TOP_LOADINGS = 3  # named in the caption, per principal component


def add_replicates_form(context: RequestContext) -> CompareReplicates:
    """Add the tab's controls, and return the task with their values."""
    dataset, controls, role_options = context.dataset, context.controls, add_role_controls(context)
    feature_labels = {"composition": "Composition", "expression": "Expression"}
    if dataset.layout_kinds:
        feature_labels["neighbourhood"] = "Neighbourhood"
    features = controls.add_select("features", "Compare replicates by", feature_labels)
    options = role_options | {"features": features, "cell_type": None, "layout": None}
    if features == "expression":
        options["cell_type"] = add_cell_type_control(
            context, role_options, "profiled", "Cell type", none_label="All cells"
        )
    elif features == "neighbourhood":
        options["cell_type"] = controls.add_select("around", "Around", get_cell_type_names(context, role_options))
        options["layout"] = controls.add_layout_select()
    if condition_column := role_options["condition"] or dataset.roles.condition:
        choices = {"": "All"} | {name: name for name in dataset.get_labels(condition_column).names}
        condition = controls.add_select("among", "Condition", choices)
        options["order"] = (condition,) if condition else ()
    return add_comparison_form(context, CompareReplicates, options)


def render_replicates_tab(context: RequestContext) -> Node:
    """Return the PCA beside the dendrogram, or beside the tissue of a clicked replicate."""
    task = add_replicates_form(context)
    output = ReplicateSimilarityOutput.from_result(context.results.get_or_compute(task))
    unit_table, colours = output.unit_table, get_condition_colours(context.dataset, output)
    units, height = unit_table.assign(unit=output.unit_indices), context.screen.get_body_height() - CAPTION_PX
    pca_card = FigureSpec(
        "components",
        f"PCA of replicates by {task.features}",
        partial(plot_principal_components, units, output.explained_variance_ratio, colours),
        height=height,
        click_parameters=["unit"],
        caption=_describe_loadings(output.loading_table),
    )
    clicked_unit, n_units = context.url_state.get_number("unit"), len(task.get_design(context.dataset))
    if clicked_unit is not None and clicked_unit in range(n_units) and context.dataset.layout_kinds:
        right_card = _render_unit_map(context, task, output.label_column, int(clicked_unit))
    else:
        save_button = Button(
            "Save as conditions",
            icon="diagram-2",
            tooltip="Add the subgroups to the dataset as a column of conditions, and compare them",
            action="save-subgroups",
        )
        right_card = FigureSpec(
            "dendrogram",
            "Subgroups",
            partial(plot_dendrogram, units, output.linkage, colours, context.screen.text_colour),
            height=height,
            click_parameters=["unit"],
            caption="Any data gives clusters. Trust those whose separation exceeds their spread.",
            tools=[save_button],
        )
    table = TableSpec("replicates", "Replicates", unit_table, height=300)
    return [Row([pca_card, right_card]), Notes(output.notes), table]


@edit_action("save-subgroups")
def save_subgroups(context: RequestContext, _: None, review: ReviewCallback) -> ActionResponse:
    """Add the displayed subgroups as a column, and open the overview with that column as the condition."""
    task = add_replicates_form(context)
    column_name = task.save_subgroups(context.dataset, context.results.get_or_compute(task), review)
    cleared_parameters = dict.fromkeys(("reference", "versus", "order", "among", "pick"))
    changes = {"condition": column_name, "tab": "overview"} | cleared_parameters
    return ActionResponse(f"Saved as the column {column_name}.", changes=changes)


def _describe_loadings(loading_table: pd.DataFrame) -> str:
    first_features, second_features = (
        ", ".join(loading_table["feature"][loading_table[component].abs().nlargest(N_TOP_LOADINGS).index])
        for component in ("pc1", "pc2")
    )
    return f"Top loadings: {first_features} on PC 1; {second_features} on PC 2."


def _render_unit_map(
    context: RequestContext, task: CompareReplicates, label_column: str | None, unit_index: int
) -> FigureCard:
    """Return a map of the cell types in one replicate."""
    dataset, units = context.dataset, task.get_design(context.dataset).units
    unit_name = units.names[unit_index]
    unit_cells = Groups(np.where(units.codes == unit_index, 0, -1), (unit_name,))
    encoding = encode_groups("Cell type", dataset.get_labels(task.label), get_column_colours(dataset, label_column))
    spec = MapSpec.from_layout(unit_name, dataset, [CellLayer(encoding)], layout=task.layout, split=unit_cells)
    close_button = Button("", icon="x-lg", tooltip="Back to the dendrogram", changes={"unit": None})
    return render_map(context, "tissue", spec, tools=[close_button])
