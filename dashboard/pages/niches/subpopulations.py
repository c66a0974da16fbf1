"""The Subpopulations tab: clusters of cells by niche, to save as labels or to test for differential expression."""

from functools import partial

from nichelens.dashboard.components.spatial_cards import (
    COLUMN_WIDTHS,
    get_figure_height,
    get_type_colours,
    mark_if_predicted,
    render_groups_map,
    render_replicate_card,
    require_positions,
)
from nichelens.dashboard.components.spatial_controls import get_clicked_name, get_selected_labels, suggest_cell_type
from nichelens.dashboard.figures.spatial.composition import plot_composition_bars
from nichelens.dashboard.framework.cards import FigureSpec, TableSpec
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.edit_actions import edit_action
from nichelens.dashboard.framework.elements import Button, FormGroup, Node, Notes, Row, Stack, TextField
from nichelens.dashboard.framework.registry import ActionResponse
from nichelens.dashboard.pages.niches.factors import add_niche_form
from nichelens.data.core.group_colours import get_result_colours
from nichelens.data.editing.columns import add_column
from nichelens.data.editing.transactions import ReviewCallback
from nichelens.data.runtime.errors import NichelensError
from nichelens.models.tasks.clusters import Clusters
from nichelens.models.tasks.niches import SUBPOPULATION_COLUMN, Subpopulations, SubpopulationsOutput

COLUMN_NAME_FIELD = "subpopulation-column"
BAR_PX = 34  # a bar with its title


@require_positions
def render_tab(context: RequestContext) -> Node:
    if get_selected_labels(context) is None:
        context.results.get_or_compute(Clusters())
    labels = get_selected_labels(context) or context.dataset.get_labels()
    task = add_niche_form(context, Subpopulations, suggest_cell_type(context, labels))
    result = context.results.get_or_compute(task)
    output, colours = SubpopulationsOutput.from_result(result), get_result_colours(context.dataset, result)
    groups = result.get_column(SUBPOPULATION_COLUMN).groups
    highlighted = get_clicked_name(context, "subpopulation", groups.names)
    plot = partial(
        plot_composition_bars,
        output.composition[:, None],
        groups.names,
        colours=colours,
        type_colours=get_type_colours(context, output),
        highlighted=highlighted,
        show_legend=context.screen.is_print,
    )
    height = max(get_figure_height(context) // 2 - 22, BAR_PX * len(groups) + 50)
    title = mark_if_predicted("Neighbourhood composition", output)
    composition_card = FigureSpec("subpopulations", title, plot, height=height, click_parameters=["subpopulation"])
    column, result_keys = context.results.get_column_link(result, SUBPOPULATION_COLUMN)
    replicate_card = render_replicate_card(
        context,
        output,
        "Subpopulation abundance",
        output.sample_table,
        name_column="subpopulation",
        value_column="share",
        axis_title=f"Fraction of {task.anchor or 'all'} cells",
        colours=colours,
        highlighted=highlighted,
        click_parameters=["subpopulation"],
        compare_query={"tab": "composition", "label": column, "results": result_keys},
        height=height,
        hint="Click a subpopulation to see it and find its genes.",
    )
    tissue_map = render_groups_map(
        context,
        output,
        _format_default_column_name(task.anchor),
        groups,
        colours,
        highlighted=highlighted,
        reset_parameters=["subpopulation"] if highlighted else [],
        tools=[_render_genes_button(highlighted, groups.names, column, result_keys)] if highlighted else [],
    )
    _add_save_form(context, task, result.key)
    table = TableSpec(
        "subpopulation-loadings",
        "Mean loadings",
        output.loading_table,
        click_parameters={"subpopulation": "subpopulation"},
        height=280,
    )
    figures = Row([Stack([composition_card, replicate_card]), tissue_map], widths=COLUMN_WIDTHS)
    return Stack([figures, table, Notes(output.notes)])


def _render_genes_button(subpopulation: str, names: tuple[str, ...], column: str, result_keys: list[str]) -> Button:
    """Return a link to the differential expression of one subpopulation against the others."""
    reference = [name for name in names if name != subpopulation]
    return Button(
        "Differential expression",
        variant="primary",
        tooltip="Compare it with the other subpopulations",
        page="genes",
        changes={"tab": "de", "column": column, "group": subpopulation, "reference": reference, "results": result_keys},
    )


def _add_save_form(context: RequestContext, task: Subpopulations, result_key: str) -> None:
    field = TextField(COLUMN_NAME_FIELD, "Save as a column", placeholder=_format_default_column_name(task.anchor))
    button = Button("Save labels", icon="tag", action="save-subpopulations", argument=result_key)
    context.controls.add_element(FormGroup([field, button]))


def _format_default_column_name(anchor: str | None) -> str:
    return f"{anchor or 'Cells'} by niche"


@edit_action("save-subpopulations")
def save_subpopulations(context: RequestContext, result_key: str, review: ReviewCallback) -> ActionResponse:
    """Copy the subpopulations into an editable column, which later runs of the task do not replace."""
    result = context.library.get_result(result_key)
    if result is None or result.task != Subpopulations.name or result.metadata.dataset_id != context.dataset.id:
        raise NichelensError("These subpopulations are no longer in the library. Reload the page.")
    default_name = _format_default_column_name(result.parameters["anchor"])
    name = (context.fields.get(COLUMN_NAME_FIELD) or "").strip() or default_name
    values = SubpopulationsOutput.from_result(result).cell_table[SUBPOPULATION_COLUMN]
    add_column(context.dataset, name, values, review=review)
    return ActionResponse(f"Saved as the column {name!r}.")
