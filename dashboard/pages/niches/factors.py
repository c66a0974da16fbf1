"""The Niche factors tab: the composition, location and per-replicate loading of each NMF factor."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from nichelens.dashboard.components.spatial_cards import (
    COLUMN_WIDTHS,
    get_figure_height,
    get_type_colours,
    mark_if_predicted,
    render_groups_map,
    render_replicate_card,
    render_result_map,
    require_positions,
)
from nichelens.dashboard.components.spatial_controls import (
    add_cell_type_control,
    add_radius_mode_control,
    get_clicked_name,
)
from nichelens.dashboard.components.task_form import add_task_form
from nichelens.dashboard.figures.spatial.composition import plot_composition_bars
from nichelens.dashboard.framework.cards import FigureSpec, TableSpec
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Node, Notes, Row, Stack
from nichelens.dashboard.framework.url_state import QueryValue
from nichelens.dashboard.maps.colormap import encode_values
from nichelens.data.core.group_colours import get_result_colours
from nichelens.data.runtime.errors import NichelensError
from nichelens.models.analysis.spatial.neighbours import estimate_radius
from nichelens.models.tasks.niches import NICHE_COLUMN, Niches, NichesOutput, NicheTask

RING_BAR_PX = 14
DEFAULT_RADII_UM = 40, 80, 120
HEADERS = {"name": "Factor", "ring": "Ring", "label": "Cell type", "weight": "Weight"}


def add_niche_form[TaskT: NicheTask](
    context: RequestContext, task_class: type[TaskT], default_anchor: str = ""
) -> TaskT:
    """Add the controls of a task that fits niche factors, and return the task with their values."""
    anchor_help = "Analyse only the neighbourhoods of one cell type."
    anchor = add_cell_type_control(context, "anchor", "Around", default_anchor, help=anchor_help)
    layout_kind = context.controls.add_layout_select()
    option_name, label, default_edges = "ranks", "Last neighbour of each ring", list[float](Niches.ranks)
    if add_radius_mode_control(context):
        layout = context.dataset.layout(layout_kind)
        option_name, label = "radii", f"Ring radii ({layout.unit or 'units of the positions'})"
        is_um = layout.unit == "µm"
        default_edges = list(DEFAULT_RADII_UM) if is_um else [estimate_radius(layout, rank) for rank in Niches.ranks]
    text = context.controls.add_text_input(option_name, label, _format_edges(default_edges))
    try:
        edges = [float(number) for number in text.replace(",", " ").split()]
    except ValueError:
        raise NichelensError(f"{label} takes numbers separated by commas, not {text!r}.") from None
    options: dict[str, Any] = {"anchor": anchor, "layout": layout_kind, option_name: edges or default_edges}
    return add_task_form(context, task_class, hidden=("ranks", "radii"), **options)


@require_positions
def render_tab(context: RequestContext) -> Node:
    task = add_niche_form(context, Niches)
    result = context.results.get_or_compute(task)
    output, colours = NichesOutput.from_result(result), get_result_colours(context.dataset, result)
    factor = get_clicked_name(context, "factor", output.factor_names)
    top_factors = result.get_column(NICHE_COLUMN).groups
    if factor:
        tissue_map = render_result_map(
            context,
            output,
            f"Niche {factor}",
            encode_values("Loading", output.loadings[:, output.factor_names.index(factor)], limits=(0, 1)),
            highlight=top_factors.codes >= 0 if task.anchor else None,
            reset_parameters=["factor"],
        )
    else:
        tissue_map = render_groups_map(context, output, "Each cell's main niche", top_factors, colours)
    replicate_card = render_replicate_card(
        context,
        output,
        "Niche loadings",
        output.sample_loadings,
        name_column="factor",
        value_column="loading",
        axis_title="Mean loading",
        colours=colours,
        highlighted=factor,
        click_parameters=["factor"],
        compare_query=_build_compare_query(context, task),
    )
    weights = output.weight_table.sort_values(["factor", "weight"], ascending=[True, False])
    table = TableSpec(
        "niche-factors", "Weights", weights, headers=HEADERS, click_parameters={"factor": "name"}, height=340
    )
    return Stack(
        [
            Row([_render_composition(context, task, output, colours, factor), tissue_map], widths=COLUMN_WIDTHS),
            Row([replicate_card, table], widths=COLUMN_WIDTHS),
            Notes(output.notes),
        ]
    )


def _render_composition(
    context: RequestContext, task: Niches, output: NichesOutput, colours: dict[str, str], highlighted: str | None
) -> FigureSpec:
    plot = partial(
        plot_composition_bars,
        output.weights,
        output.factor_names,
        colours=colours,
        type_colours=get_type_colours(context, output),
        ring_names=output.ring_names,
        highlighted=highlighted,
        show_legend=context.screen.is_print,
    )
    n_rows = len(output.factor_names) * (len(output.ring_names) + 1.3)  # a title above each factor's rings
    return FigureSpec(
        "factors",
        mark_if_predicted(f"Niches around {task.anchor}" if task.anchor else "Niche composition", output),
        plot,
        height=max(get_figure_height(context), round(n_rows * RING_BAR_PX) + 60),
        click_parameters=["factor"],
        caption=f"Each bar is one ring of {output.extent}, innermost first. "
        f"The factors explain {output.explained_variance:.0%} of the variance.",
        hint="Click a factor to see it on the map.",
    )


def _build_compare_query(context: RequestContext, task: Niches) -> dict[str, QueryValue]:
    """Return the query with which the Compare page tests this same fit."""
    query: dict[str, QueryValue] = {
        name: context.url_state.get_text(name) for name in ("anchor", "factors", "label", "seed")
    }
    query["radii" if task.radii else "ranks"] = _format_edges(task.neighbourhood_spec.ring_edges)
    return query | {"tab": "niches"}


def _format_edges(ring_edges: Sequence[float]) -> str:
    return ", ".join(f"{edge:g}" for edge in ring_edges)
