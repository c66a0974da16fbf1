"""The Overview tab: the ranked findings of all comparisons, beside the details of the selected finding."""

from functools import partial

import pandas as pd

from nichelens.dashboard.figures.compare.effects import format_effect, format_p_value
from nichelens.dashboard.figures.compare.findings import plot_findings
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Button, Node
from nichelens.dashboard.pages.compare.design_controls import add_comparison_form, add_design_controls
from nichelens.dashboard.pages.compare.detail import render_details
from nichelens.dashboard.pages.compare.kinds import get_comparison_kind
from nichelens.dashboard.pages.compare.loading import (
    LoadedComparison,
    get_condition_colours,
    get_selected_row,
    load_comparison,
)
from nichelens.dashboard.pages.compare.tab_layout import (
    LEFT_WIDTH_FRACTION,
    get_main_figure_height,
    render_summary,
    render_tab_body,
)
from nichelens.data.runtime.formatting import format_count
from nichelens.models.analysis.comparison.result import FDR_THRESHOLD
from nichelens.models.tasks.compare_overview import CompareOverview, OverviewOutput

FINDING_HEIGHT_PX = 42


def render_overview_tab(context: RequestContext) -> Node:
    task = add_comparison_form(context, CompareOverview, add_design_controls(context))
    overview = load_comparison(context.results.get_or_compute(task))
    selected_row = get_selected_row(context, overview)
    ranking = _render_ranking(context, task, overview, selected_row)
    return render_tab_body(context, task, overview, ranking, _render_finding(context, task, overview, selected_row))


def _render_ranking(
    context: RequestContext, task: CompareOverview, overview: LoadedComparison, selected_row: pd.Series
) -> Node:
    """Return the card with the page of the ranked list that contains `selected_row`."""
    page_size = get_main_figure_height(context, task) // FINDING_HEIGHT_PX - 1
    page_start = overview.tests.index.get_loc(selected_row.name) // page_size * page_size
    findings = overview.tests[page_start : page_start + page_size]
    is_scaled = OverviewOutput.from_result(overview.result).is_scaled
    plot = partial(
        plot_findings,
        findings,
        overview.values[findings.index],
        [_format_subtitle(finding, is_scaled) for _, finding in findings.iterrows()],
        list(overview.units["condition"]),
        get_condition_colours(context.dataset, overview.output),
        selected_row["name"],
        n_rows=page_size,
        width_px=context.screen.get_body_width(LEFT_WIDTH_FRACTION) - 16,
    )

    def build_page_button(icon: str, tooltip: str, first_row: int) -> Button:
        name = overview.tests["name"].get(first_row)
        return Button(
            "",
            icon=icon,
            tooltip=tooltip,
            disabled=name is None,
            disabled_reason=f"There are no {tooltip.lower()}.",
            changes={"pick": name},
        )

    page_buttons = [
        build_page_button("chevron-up", "Stronger findings", page_start - page_size),
        build_page_button("chevron-down", "Weaker findings", page_start + page_size),
    ]
    caption = "Each tile is one replicate, red above the row's mean and blue below it."
    if overview.output.is_tested:
        caption = f"Bold: FDR < {FDR_THRESHOLD} across all analyses. {caption}"
    return render_summary(
        context, task, overview.tests, title=_format_title(overview), plot=plot, caption=caption, tools=page_buttons
    )


def _render_finding(
    context: RequestContext, task: CompareOverview, overview: LoadedComparison, finding: pd.Series
) -> Node:
    """Return the details of `finding` from its subtask's result, which is computed again if it was removed."""
    tab_name = finding["kind"]
    result = context.library.get_result(OverviewOutput.from_result(overview.result).result_keys[tab_name])
    if result is None:
        subtasks = {subtask.name: subtask for subtask in task.list_subtasks(context.dataset)}
        result = context.results.get_or_compute(subtasks[f"compare-{tab_name}"])
    comparison = load_comparison(result)
    row_name = comparison.kind.get_row_names(finding.to_frame().T).iloc[0]
    changes = {
        "tab": tab_name,
        "pick": row_name,
        "expressed_in": finding["label"] if tab_name == "expression" else None,
    }
    open_button = Button("Details", icon="arrow-right", tooltip=f"Open {comparison.kind.title}", changes=changes)
    row = comparison.select_row(row_name).copy()
    row["q_value"] = finding["q_value"]  # as in the list beside it, which is adjusted across all analyses
    return render_details(context, task, comparison, row, tools=[open_button])


def _format_title(overview: LoadedComparison) -> str:
    """Return the number of significant findings, followed by the contrast."""
    n_significant = int(overview.tests["passes"].sum())
    heading = format_count(n_significant, "change") if n_significant else "No significant changes"
    if not overview.output.is_tested:
        heading = "Largest differences"
    separator = ", " if overview.output.hypothesis == "difference" else " "
    return heading + separator + overview.contrast_description.removeprefix("largest change ")


def _format_subtitle(finding: pd.Series, is_scaled: bool) -> str:
    """Return the caveat or the kind of `finding`, its effect and its q-value."""
    kind = get_comparison_kind(finding["kind"], is_scaled=is_scaled)
    effect = f"{format_effect(finding['effect'])} {kind.effect_unit}"
    if "condition" in finding:
        effect += f" in {finding['condition']}"
    parts = [finding["caveat"].capitalize() or kind.title, effect]
    if pd.notna(finding["q_value"]):
        parts.append(f"q = {format_p_value(finding['q_value'])}{'' if finding['passes'] else ' (n.s.)'}")
    return " · ".join(parts)
