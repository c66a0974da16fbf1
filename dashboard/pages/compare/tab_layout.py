"""The layout of a tab of tests: a summary figure beside the selected row, followed by the notes and the table."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from dash import html

from nichelens.dashboard.components.spill_over import SOURCE_HEADER
from nichelens.dashboard.framework.cards import FigureSpec, PlotFunction, TableSpec
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Container, Node, Notice, Row
from nichelens.dashboard.pages.compare.loading import LoadedComparison
from nichelens.dashboard.pages.compare.replicate_cells import describe_unselected_replicates
from nichelens.data.core.layout_verdicts import omit_verdict_notes
from nichelens.models.analysis.comparison.result import CAVEAT_LABELS, MEDIAN_PREFIX
from nichelens.models.stats.design import NO_ADJUSTMENT, NO_P_VALUES_PREFIX, Design
from nichelens.models.tasks.common.comparison import SUBGROUP_WARNING, DesignTask
from nichelens.models.tasks.common.comparison_outputs import rename_effect_columns
from nichelens.models.tasks.common.spatial_task import PREDICTED_LAYOUT_NOTE
from nichelens.models.tasks.compare_expression import CompareExpression

TABLE_TITLE = "All results"
LEFT_WIDTH_FRACTION = 0.49
# Heights that are subtracted from a figure's, so that the first row of cards fits on the screen
TWO_LINE_CAPTION_PX = 10
WARNING_PX = 58
CAPTION_LINE_PX = 18
CAPTION_CHARACTER_PX = 6.5  # the mean width of a character

# The columns that the table displays if they have any value, and their titles
FINDING_HEADERS = {"kind": "Kind", "finding": "Finding"}
FEATURE_HEADERS = {
    "label": "Cell type",
    "gene": "Gene",
    **SOURCE_HEADER,
    "a": "Cell type",
    "b": "With",
    "factor": "Niche",
    "region": "Region",
    "domain": "Domain",
    "pair": "Pair",
    "pathway": "Pathway",
    "purity": "Purity",
}
STATISTIC_HEADERS = {
    "condition": "Largest change in",
    "effect": "Effect",
    "scale": "Unit",
    "log2_fold_change": "log2 fold change",
    "ci_low": "95% CI low",
    "ci_high": "95% CI high",
    "corrected_log2_fold_change": "After correction",
    "p_value": "p",
    "q_value": "q",
    "rank_p_value": "Rank test p",
    **{flag: label.capitalize() for flag, label in CAVEAT_LABELS.items()},
    "outlier": "Outlier",
    "caveat": "Caveat",
}


def get_main_figure_height(context: RequestContext, task: DesignTask) -> int:
    """Return the height in pixels of a figure with a two-line caption in the first row of cards."""
    has_warning = task.get_design(context.dataset).untestable_reason is not None
    return context.screen.get_body_height() - TWO_LINE_CAPTION_PX - (WARNING_PX if has_warning else 0)


def estimate_extra_caption_height(context: RequestContext, caption: str) -> int:
    """Estimate the pixels that `caption` takes beyond the two lines for which `get_main_figure_height` allows."""
    line_width_px = context.screen.get_body_width(LEFT_WIDTH_FRACTION) - 24
    line_count = math.ceil(len(caption) * CAPTION_CHARACTER_PX / line_width_px)
    return CAPTION_LINE_PX * min(max(line_count - 2, 0), 4)


def render_summary(
    context: RequestContext,
    task: DesignTask,
    tests: pd.DataFrame,
    *,
    title: str,
    plot: PlotFunction,
    caption: str,
    tools: Sequence[Node] = (),
) -> FigureSpec:
    """Return the card of a summary figure of `tests`. Their covariates and hypothesis are appended to `caption`."""
    caption = " ".join([caption, *_describe_tests(task.get_design(context.dataset), tests)])
    height = get_main_figure_height(context, task) - estimate_extra_caption_height(context, caption)
    return FigureSpec("effects", title, plot, height=height, click_parameters=["pick"], caption=caption, tools=tools)


def render_tab_body(
    context: RequestContext,
    task: DesignTask,
    comparison: LoadedComparison,
    summary: Node,
    details: Node,
    *,
    extra_cards: Sequence[Node] = (),
    table_rows: pd.DataFrame | None = None,
    table_title: str = TABLE_TITLE,
    subject: str | None = None,
) -> list[Node]:
    """Arrange the cards and notes of a tab, and add the notes on the design below the controls.

    Parameters
    ----------
    context
        The request.
    task, comparison
        The tab's task and its result.
    summary, details
        The left and the right side of the first row.
    extra_cards
        Cards between the notes and the table.
    table_rows
        The rows of the table. By default all tests.
    table_title
        The heading of the table.
    subject
        What is compared, such as a cell type. It precedes the contrast in the name of the table's download.
    """
    design, notes = task.get_design(context.dataset), omit_verdict_notes(comparison.result.notes)
    design_notes = [note for note in notes if note in (*design.warnings, SUBGROUP_WARNING, PREDICTED_LAYOUT_NOTE)]
    warnings = [note for note in notes if note.startswith(NO_P_VALUES_PREFIX)]
    _add_design_summary(context, task, design_notes)
    return [
        *(Notice(warning, variant="warning") for warning in warnings),
        Row([summary, details], widths=[LEFT_WIDTH_FRACTION, 1 - LEFT_WIDTH_FRACTION]),
        *(Notice(note) for note in notes if note not in (*warnings, *design_notes)),
        *extra_cards,
        _render_test_table(comparison, comparison.tests if table_rows is None else table_rows, table_title, subject),
    ]


def _describe_tests(design: Design, tests: pd.DataFrame) -> list[str]:
    """Return sentences on the covariates, and on the hypothesis or the reason why `tests` have no p-values."""
    sentences = []
    if design.adjusted_for and "adjusted_for" in tests:
        is_unadjusted = tests["adjusted_for"].dropna() == NO_ADJUSTMENT
        exception = ", except in some untested rows" if is_unadjusted.any() else ""
        sentences.append(
            "Not adjusted." if is_unadjusted.all() else f"Adjusted for {design.adjustment_description}{exception}."
        )
    if tests["p_value"].notna().any():
        if design.hypothesis != "difference":
            sentences.append(f"Test: {design.test_description[0].lower()}{design.test_description[1:]}.")
    elif not design.untestable_reason and "test" in tests:
        sentences.append(tests["test"].iloc[0])
    return sentences


def _add_design_summary(context: RequestContext, task: DesignTask, design_notes: Sequence[str]) -> None:
    """Add the number of replicates in each condition, and `design_notes`, below the controls."""
    design = task.get_design(context.dataset)
    unit_counts = ", ".join(
        f"{n_units} {name}"
        for name, n_units in zip(design.condition_names, np.bincount(design.condition_codes), strict=True)
    )
    unit_name = "Replicates" if task.get_replicate_column(context.dataset) else "Sections"
    texts = f"{unit_name}: {unit_counts}.", describe_unselected_replicates(context.dataset, task), *design_notes
    lines = [html.P(html.Small(text), className="mb-2") for text in texts if text]
    context.controls.add_element(Container(lines, id="design", css_class="muted"))


def _render_test_table(
    comparison: LoadedComparison, rows: pd.DataFrame, table_title: str, subject: str | None
) -> TableSpec:
    all_headers = (FINDING_HEADERS if "finding" in rows else FEATURE_HEADERS) | STATISTIC_HEADERS
    click_parameters = {"pick": "name"}
    if comparison.result.task == CompareExpression.name:
        click_parameters["expressed_in"] = "label"
        rows = rename_effect_columns(rows)  # the download has the same columns as the command's CSV file
        if not comparison.kind.is_log_ratio:
            all_headers["log2_fold_change"] = comparison.kind.effect_title
    if "finding" not in rows:  # only the rows of an overview differ in their unit
        all_headers["effect"] = f"Effect ({comparison.kind.effect_unit})"
        del all_headers["scale"]
    all_headers |= {
        name: f"Median distance, {name.removeprefix(MEDIAN_PREFIX)}" for name in rows if name.startswith(MEDIAN_PREFIX)
    }
    headers = {name: title for name, title in all_headers.items() if name in rows and rows[name].notna().any()}
    caption = f"Effects: {comparison.contrast_description}."
    if (scales := rows.get("scale")) is not None and scales.nunique() == 1:
        caption = f"Effects and intervals: {scales.iloc[0]}, {comparison.contrast_description}."
    height = min(70 + 28 * len(rows), 400)
    return TableSpec(
        "tests",
        table_title,
        rows,
        headers=headers,
        height=height,
        click_parameters=click_parameters,
        caption=caption,
        subject=list(filter(None, (subject, comparison.contrast_description))),
    )
