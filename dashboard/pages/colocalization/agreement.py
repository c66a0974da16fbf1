"""The Agreement tab: the colocalization matrix beside that of another layout or of deconvolved spots."""

from functools import partial

import numpy as np
import pandas as pd

from nichelens.dashboard.components.plotted_groups import add_matrix_types_control
from nichelens.dashboard.components.spatial_cards import (
    get_figure_height,
    get_type_colours,
    render_cell_types_map,
    require_positions,
)
from nichelens.dashboard.components.spatial_controls import (
    add_group_by_control,
    add_neighbourhood_controls,
    get_clicked_name,
)
from nichelens.dashboard.components.task_form import add_task_form
from nichelens.dashboard.figures.spatial.colocalization import plot_agreement_scatter, plot_pair_heatmaps
from nichelens.dashboard.framework.cards import FigureCard, FigureSpec, TableSpec
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import EmptyState, Node, Notes, Row, Stack, Statistic
from nichelens.dashboard.pages.colocalization.enrichment import COLOUR_BAR_TITLES, MEASURE_LABELS
from nichelens.dashboard.pages.colocalization.references import add_reference_controls, list_references, pin_reference
from nichelens.data.runtime.formatting import format_count
from nichelens.models.tasks.agreement import Agreement, AgreementOutput

STATISTICS_ROW_PX = 84
COLUMN_WIDTHS = 0.66, 0.34  # the two matrices, and the scatter plot or map


@require_positions
def render_tab(context: RequestContext) -> Node:
    controls, references = context.controls, list_references(context)
    reference = add_reference_controls(context, references)
    if reference is None and references:
        text = "No other dataset has mostly the same cell types. Choose one on the left, or add a table of spots."
        return EmptyState("Choose what to compare with", text)
    if reference is None:
        return EmptyState(
            "Nothing to compare with yet",
            "Add a table of deconvolved spots, with one row per spot and one column per cell type, or a second "
            "dataset that has positions and the same cell types.",
        )
    measure = "correlation"  # spots have no neighbour pairs, and so no enrichment
    if not reference.spot_table_fingerprint:
        measure = controls.add_select("measure", "Measure", MEASURE_LABELS, measure)
    task = add_task_form(
        context,
        Agreement,
        other=reference.dataset_id,
        other_layout=reference.layout_kind,
        other_label=None,
        spots=reference.spot_table_fingerprint,
        by=add_group_by_control(context),
        **add_neighbourhood_controls(context, Agreement.neighbours),
    )
    output = AgreementOutput.from_result(context.results.get_or_compute(task))
    score_table = output.score_table
    scores = score_table[score_table["measure"] == measure].set_index("group")
    group = controls.add_select("group", "Show", list(scores.index)) if len(scores) > 1 else scores.index[0]
    return Stack(
        [
            _render_statistics(scores.loc[group]),
            _render_matrices(context, output, measure, group),
            Notes(output.notes),
            pin_reference(context),
            TableSpec(
                "agreement",
                "Agreement",
                score_table,
                height=min(320, 90 + 28 * len(score_table)),
                subject=[f"with {reference.title}"],
            ),
        ]
    )


def _render_statistics(scores: pd.Series) -> Row:
    off_diagonal, baseline = _format_r(scores["off_diagonal"]), _format_r(scores["shuffled_off_diagonal"])
    whole_matrix, whole_baseline = _format_r(scores["whole_matrix"]), _format_r(scores["shuffled_whole_matrix"])
    return Row(
        [
            Statistic("Agreement", off_diagonal, f"over {format_count(scores['n_pairs'], 'pair')} of different types"),
            Statistic("With shuffled labels", baseline, "the baseline of a random layout"),
            Statistic("With the diagonal", whole_matrix, f"shuffled: {whole_baseline}"),
        ]
    )


def _format_r(value: float) -> str:
    return "undefined" if np.isnan(value) else f"r = {value:.2f}"


def _render_matrices(context: RequestContext, output: AgreementOutput, measure: str, group: str) -> Row:
    """Return the two heatmaps, beside a map of the clicked pair or else a scatter plot of all pairs."""
    pairs, type_names = output.pair_table.query("group == @group"), output.type_names
    centre, neighbour = (get_clicked_name(context, parameter, type_names) for parameter in ("a", "b"))
    pair = (centre, neighbour) if centre and neighbour else None
    labels = context.dataset.get_labels(output.label_column)
    sizes = pd.Series(labels.sizes, labels.names).reindex(type_names, fill_value=1).to_numpy()
    plotted = add_matrix_types_control(context, sizes, [type_names.index(name) for name in pair or ()])
    type_names = [type_names[index] for index in plotted.indices]
    pairs = pairs[pairs["a"].isin(type_names) & pairs["b"].isin(type_names)]
    query_name, reference_name = f"these cells ({output.layout_kind})", output.reference_name
    matrices = {
        name: pairs.pivot(index="a", columns="b", values=column).loc[type_names, type_names].to_numpy()
        for name, column in ((query_name, measure), (reference_name, f"other_{measure}"))
    }
    height = get_figure_height(context) - STATISTICS_ROW_PX
    plot_heatmaps = partial(
        plot_pair_heatmaps,
        matrices,
        type_names,
        title=COLOUR_BAR_TITLES[measure],
        colours=get_type_colours(context, output),
        size=(context.screen.get_body_width(COLUMN_WIDTHS[0]), height),
        highlighted=pair,
    )
    suffix = f": {len(type_names)} of {format_count(len(sizes), 'type')}" if plotted.note else ""
    caption = f"{plotted.note} The statistics cover all." if plotted.note else None
    heatmaps = FigureSpec(
        "matrices",
        f"The two matrices{suffix}",
        plot_heatmaps,
        height=height,
        click_parameters=("b", "a"),
        caption=caption,
    )
    detail_card: FigureCard
    if pair:
        detail_card = render_cell_types_map(
            context, output, pair, reset_parameters=["a", "b"], height=height, width_fraction=COLUMN_WIDTHS[1]
        )
    else:
        plot = partial(plot_agreement_scatter, pairs, measure, query_name=query_name, reference_name=reference_name)
        detail_card = FigureSpec(
            "scatter",
            f"Pair by pair{suffix}",
            plot,
            height=height,
            click_parameters=("b", "a"),
            hint="Click a pair to see it.",
        )
    return Row([heatmaps, detail_card], widths=COLUMN_WIDTHS)
