"""The Neighbourhood composition tab: the cell types around one type, in each replicate."""

from functools import lru_cache

import pandas as pd

from nichelens.dashboard.components.spatial_cards import (
    COLUMN_WIDTHS,
    get_figure_height,
    get_type_colours,
    render_cell_types_map,
    render_replicate_card,
    require_positions,
)
from nichelens.dashboard.components.spatial_controls import add_neighbourhood_controls, get_clicked_name
from nichelens.dashboard.components.task_form import add_task_form
from nichelens.dashboard.framework.cards import TableSpec
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Node, Notes, Row, Stack
from nichelens.data.core.results import Result
from nichelens.models.tasks.neighbourhood_composition import NeighbourhoodComposition, NeighbourhoodCompositionOutput

MAX_PLOTTED_TYPES = 14
MIN_DEFAULT_CENTRE_CELLS = 30  # in every replicate; the fractions around rarer types differ mostly by noise


@require_positions
def render_tab(context: RequestContext) -> Node:
    neighbourhood_options = add_neighbourhood_controls(context, NeighbourhoodComposition.neighbours)
    task = add_task_form(context, NeighbourhoodComposition, cell_type=None, **neighbourhood_options)
    result = context.results.get_or_compute(task)
    output = NeighbourhoodCompositionOutput.from_result(result)
    table = output.composition_table
    centre = _add_centre_control(context, table, _suggest_centre_type(result))
    table = table[table["cell_type"] == centre]
    ranked_types = table.groupby("label")["share"].mean().sort_values(ascending=False, kind="stable").index
    excess = (table["share"] - table["expected_share"]).groupby(table["label"]).mean()
    neighbour = get_clicked_name(context, "b", list(ranked_types)) or excess.drop(centre).idxmax()
    plotted_types = list(dict.fromkeys([*ranked_types[:MAX_PLOTTED_TYPES], neighbour]))
    truncation_note = f"The {MAX_PLOTTED_TYPES} most frequent of {len(ranked_types)} types are shown"
    truncation_note += ", and the selected one." if len(plotted_types) > MAX_PLOTTED_TYPES else "."
    task_query = {"label": task.label, "neighbours": task.neighbours, "radius": task.radius}
    title = f"Neighbours of {centre}"
    replicate_card = render_replicate_card(
        context,
        output,
        title,
        table.set_index("label").loc[plotted_types].reset_index(),
        name_column="label",
        value_column="share",
        expected_column="expected_share",
        axis_title=f"Fraction among {output.extent}",
        colours=get_type_colours(context, output),
        highlighted=neighbour,
        click_parameters=["b"],
        compare_query={"tab": "neighbourhood", "around": centre} | task_query,
        height=get_figure_height(context),
        caption=truncation_note if len(ranked_types) > len(plotted_types) else "",
        hint="Click a type to see it.",
    )
    tissue_map = render_cell_types_map(context, output, [centre, neighbour])
    table_card = TableSpec("surroundings", title, table, click_parameters={"b": "label"}, height=320)
    return Stack([Row([replicate_card, tissue_map], widths=COLUMN_WIDTHS), Notes(output.notes), table_card])


def _add_centre_control(context: RequestContext, table: pd.DataFrame, default: str) -> str:
    """Add the choice of the centre type at the top of the sidebar, although its values depend on the result."""
    controls = context.controls
    with controls.collect_into([]) as elements:
        centre = controls.add_select("a", "Around", list(table["cell_type"].unique()), default)
    controls.main_elements[:0] = elements
    return centre


@lru_cache(maxsize=32)  # the table has a row for each pair of types in each replicate
def _suggest_centre_type(result: Result) -> str:
    """Return the type whose neighbours differ most between conditions or, without conditions, from expectation."""
    table = NeighbourhoodCompositionOutput.from_result(result).composition_table
    min_sizes = table.groupby("cell_type")["n_cells"].min()
    table = table[table["cell_type"].map(min_sizes) >= min(MIN_DEFAULT_CENTRE_CELLS, min_sizes.max())]
    if "condition" in table and table["condition"].nunique() > 1:
        means = table.groupby(["cell_type", "label", "condition"])["share"].mean().groupby(["cell_type", "label"])
        differences = means.max() - means.min()
    else:
        pairs = table[table["label"] != table["cell_type"]]
        differences = (pairs["share"] - pairs["expected_share"]).groupby([pairs["cell_type"], pairs["label"]]).mean()
    return differences.clip(lower=0).groupby("cell_type").sum().idxmax()
