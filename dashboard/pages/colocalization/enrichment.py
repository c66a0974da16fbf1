"""The Neighbourhood enrichment tab: a clustered heatmap of all pairs of cell types, beside a map of one pair."""

from functools import partial

import numpy as np

from nichelens.dashboard.components.plotted_groups import add_matrix_types_control
from nichelens.dashboard.components.spatial_cards import (
    COLUMN_WIDTHS,
    get_figure_height,
    get_type_colours,
    mark_if_predicted,
    render_cell_types_map,
    require_positions,
)
from nichelens.dashboard.components.spatial_controls import (
    add_group_by_control,
    add_neighbourhood_controls,
    add_visible_groups_control,
    get_clicked_name,
)
from nichelens.dashboard.components.task_form import add_task_form
from nichelens.dashboard.figures.spatial.colocalization import plot_pair_heatmaps
from nichelens.dashboard.framework.cards import FigureSpec, TableSpec
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Node, Notes, Row, Stack
from nichelens.data.core.groups import select_groups
from nichelens.data.runtime.formatting import format_count
from nichelens.models.analysis.spatial.colocalization import compute_log2_enrichment
from nichelens.models.tasks.colocalization import Colocalization, ColocalizationOutput
from nichelens.models.tasks.common.spatial_task import GroupBy, get_groups_by

MEASURE_LABELS = {"log2_enrichment": "Enrichment", "correlation": "Correlation"}
COLOUR_BAR_TITLES = {"log2_enrichment": "log2 observed / expected", "correlation": "Correlation of fractions"}
HEADERS = {
    "a": "Centre",
    "b": "Neighbour",
    "log2_enrichment": "log2 enrichment",
    "correlation": "Correlation",
    "observed": "Pairs observed",
    "expected": "Pairs expected",
}


@require_positions
def render_tab(context: RequestContext) -> Node:
    measure = context.controls.add_select("measure", "Measure", MEASURE_LABELS)
    by = add_group_by_control(context)
    neighbourhood_options = add_neighbourhood_controls(context, Colocalization.neighbours)
    task = add_task_form(context, Colocalization, by=by, **neighbourhood_options)
    output = ColocalizationOutput.from_result(context.results.get_or_compute(task))
    centre, neighbour = (get_clicked_name(context, parameter, output.type_names) for parameter in ("a", "b"))
    clicked_indices = [output.type_names.index(name) for name in (centre, neighbour) if name]
    plotted = add_matrix_types_control(context, output.n_cells.sum(axis=0), clicked_indices)
    type_indices = output.type_order[np.isin(output.type_order, plotted.indices)]  # in dendrogram order
    pair = (centre, neighbour) if centre and neighbour else _find_strongest_pair(output, type_indices)
    heatmap = _render_heatmap(context, task, output, measure, type_indices, pair, plotted.note)
    group = None if by == "all" else get_clicked_name(context, "group", output.group_names)
    tissue_map = render_cell_types_map(
        context,
        output,
        pair,
        within=select_groups(get_groups_by(context.dataset, by), [group]) if group else None,
        reset_parameters=["group"] if group else [],
    )
    table = _render_table(output, by, measure)
    return Stack([Row([heatmap, tissue_map], widths=COLUMN_WIDTHS), Notes(output.notes), table])


def _find_strongest_pair(output: ColocalizationOutput, type_indices: np.ndarray) -> tuple[str, str]:
    """Return the pair of different types with the highest enrichment, weighted by the square root of its count."""
    entries = np.ix_(type_indices, type_indices)
    observed, expected = (counts.sum(axis=0)[entries] for counts in (output.observed, output.expected))
    scores = np.sqrt(observed + 1) * np.log((observed + 1) / (expected + 1))
    scores[np.isnan(compute_log2_enrichment(observed, expected))] = np.finfo(float).min / 2  # grey pairs
    scores[observed == 0] = -np.inf  # never observed, so it ranks even below a type paired with itself
    np.fill_diagonal(scores, np.finfo(float).min)
    centre, neighbour = type_indices[list(np.unravel_index(scores.argmax(), scores.shape))]
    return output.type_names[centre], output.type_names[neighbour]


def _render_heatmap(
    context: RequestContext,
    task: Colocalization,
    output: ColocalizationOutput,
    measure: str,
    type_indices: np.ndarray,
    highlighted: tuple[str, str],
    omission_note: str,
) -> FigureSpec:
    if measure == "log2_enrichment":
        matrices = output.log2_enrichment
        caption = (
            f"Red means that the column's type is among {output.extent} of the row's type more often than with "
            f"{task.describe_null_model()}. Grey pairs are too rare to estimate."
        )
    else:
        matrices = output.correlation
        caption = (
            f"The correlation of two types' fractions among {output.extent}. It is negative for abundant types even "
            "with random labels, so compare groups by enrichment."
        )
    group_names, type_names, height = output.group_names, output.type_names, get_figure_height(context)
    visible_groups = add_visible_groups_control(context, group_names, len(type_indices))
    plot = partial(
        plot_pair_heatmaps,
        {group: matrices[group_names.index(group)][np.ix_(type_indices, type_indices)] for group in visible_groups},
        [type_names[index] for index in type_indices],
        title=COLOUR_BAR_TITLES[measure],
        colours=get_type_colours(context, output),
        size=(context.screen.get_body_width(COLUMN_WIDTHS[0]), height),
        highlighted=highlighted,
    )
    title = f"Neighbourhood {MEASURE_LABELS[measure].lower()}" + ("" if task.by == "all" else f", by {task.by}")
    if omission_note:  # an exported figure has no caption
        title += f": {len(type_indices)} of {format_count(output.n_cells.any(axis=0).sum(), 'type')}"
    return FigureSpec(
        "colocalization",
        mark_if_predicted(title, output),
        plot,
        height=height,
        click_parameters=("b", "a", "group"),
        caption=f"{caption} {omission_note}".strip(),
        hint="Click a pair to see it." if measure == "log2_enrichment" else None,
    )


def _render_table(output: ColocalizationOutput, by: GroupBy, measure: str) -> TableSpec:
    headers, click_parameters = HEADERS, {"a": "a", "b": "b"}
    if by != "all":
        headers, click_parameters = {by: by.capitalize(), **headers}, click_parameters | {"group": by}
    return TableSpec(
        "pairs",
        "Pairs of cell types",
        output.pair_table.sort_values(measure, ascending=False, kind="stable"),
        headers=headers,
        click_parameters=click_parameters,
        height=320,
    )
