"""The cards of the tab Quality control that change the cell filter, and the action behind their buttons."""

from collections.abc import Mapping
from typing import NotRequired, TypedDict

import numpy as np
import pandas as pd
from dash import html

from nichelens.dashboard.framework.cards import Card
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.edit_actions import edit_action
from nichelens.dashboard.framework.elements import Badge, Button, Container, Node
from nichelens.dashboard.framework.registry import ActionResponse
from nichelens.dashboard.framework.url_state import QueryValue
from nichelens.data.core.technical_groups import get_grouping_column
from nichelens.data.editing.filtering import THRESHOLDS, FilterChange, change_filter
from nichelens.data.editing.transactions import ReviewCallback
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.formatting import format_count, format_number
from nichelens.models.analysis.quality.outliers import OutlyingGroup
from nichelens.models.tasks.qc import QualityReport

FILTER_ACTION, REASON_FIELD = "change-filter", "filter-reason"
GROUPING_PARAMETER, GROUP_PARAMETER = "by", "group"
MAX_LISTED_OUTLIERS = 50
MIN_LOSS_GROUP_SIZE = 20  # the percentage of a smaller group says little


class FilterRequest(TypedDict):
    """The argument of `FILTER_ACTION`. See `FilterChange`. A reason that the user typed replaces `reason`."""

    thresholds: NotRequired[dict[str, float]]
    exclude: NotRequired[list[tuple[str, str]]]
    selection: NotRequired[str]
    reason: NotRequired[str]
    remove: NotRequired[list[str]]
    clear: NotRequired[bool]


def render_outlier_card(report: QualityReport) -> Card:
    """List the flagged groups, each with a button that excludes it. One within a flagged batch is not repeated."""
    outliers = [outlier for outlier in report.outliers if not outlier.is_explained]
    listed_outliers = outliers[:MAX_LISTED_OUTLIERS]
    passing_counts = {
        column: report.count_passing(column.groups) for column in {item.column for item in listed_outliers}
    }
    rows = [_render_outlier(item, passing_counts[item.column][item.code] == 0) for item in listed_outliers]
    if omitted_count := len(outliers) - len(rows):
        rows.append(html.Li(f"And {omitted_count:,} more, which the table below flags.", className="muted"))
    placeholder, caption = "No group stands out.", None
    if not report.metrics:
        placeholder = "The dataset has no QC metric to compare."
    elif not report.technical_columns:
        placeholder = "The dataset has no sections, replicates, fields of view or batches to compare."
    else:
        caption = f"Compared: the groups of {format_choices(column.name for column in report.technical_columns)}."
    content = Container(rows or html.Li(placeholder, className="muted"), tag="Ul", css_class="qc-list")
    return Card("outliers", "Outlying groups", content, caption=caption)


def _render_outlier(outlier: OutlyingGroup, is_excluded: bool) -> Node:
    column, findings = outlier.column, [deviation.describe() for deviation in outlier.deviations]
    size = format_count(int(column.groups.sizes[outlier.code]), "cell")
    text = html.Span([html.Strong(f"{column.name} {outlier.name}"), f" ({size}): {'; '.join(findings)}."])
    request = FilterRequest(exclude=[(column.name, outlier.name)], reason=f"outlier: {findings[0]}")
    show_button = Button(
        "Show", variant="link", changes={GROUPING_PARAMETER: column.name, GROUP_PARAMETER: outlier.name}
    )
    exclude_button = Button("Exclude", variant="danger", action=FILTER_ACTION, argument=request)
    return Container([text, show_button, Badge("Excluded") if is_excluded else exclude_button], tag="Li")


def render_filter_card(
    report: QualityReport, preview: pd.DataFrame, is_excluded: np.ndarray, losses: pd.DataFrame, *, is_suggested: bool
) -> Card:
    """List the applied rules, and the thresholds that differ from them with a button that applies those.

    Parameters
    ----------
    preview, is_excluded
        What `QualityReport.preview_thresholds` returns for the thresholds in the sidebar.
    losses
        The loss table of `is_excluded`.
    is_suggested
        Whether those thresholds are the suggested ones.
    """
    dataset, applied = report.dataset, report.applied_thresholds
    thresholds: dict[str, float] = dict(zip(preview["rule"], preview["threshold"].tolist(), strict=True))
    request = FilterRequest(
        thresholds={name: value for name, value in thresholds.items() if applied.get(name) != value},
        remove=[name for name in applied if name not in thresholds],
    )
    rows: list[Node] = []
    for name, rule in (dataset.cell_filter.rules if dataset.cell_filter else {}).items():
        tooltip = f"Stop excluding the cells {rule.criterion}"
        button = Button(
            "", icon="x-lg", variant="link", tooltip=tooltip, action=FILTER_ACTION, argument={"remove": [name]}
        )
        badge = Badge("To be removed", "warning") if name in request["remove"] else None
        rows.append(_render_rule(rule.n_cells, rule.description, [badge, button]))
    for name, criterion, n_cells in preview[["rule", "criterion", "n_cells"]].itertuples(index=False):
        if name in request["thresholds"]:
            rows.append(
                _render_rule(n_cells, criterion, Badge("Suggested" if is_suggested else "Not applied", "warning"))
            )
    tools: list[Node] = []
    is_pending = bool(request["thresholds"] or request["remove"])
    if is_pending:
        label = "Apply suggested thresholds" if is_suggested else "Apply thresholds"
        tools.append(Button(label, variant="primary", action=FILTER_ACTION, argument=request, id="apply-thresholds"))
    if dataset.cell_filter:
        tools.append(Button("Clear filter", variant="link", action=FILTER_ACTION, argument={"clear": True}))
    advice = "type a threshold on the left" if report.metrics else "highlight a group on the left"
    placeholder = html.Li(f"No cell is excluded. To exclude some, {advice}.", className="muted")
    content = Container(rows or placeholder, tag="Ul", css_class="qc-list")
    has_passing_cells = losses["n_passing"] > 0  # a section that is excluded by name is no news
    return Card(
        "filter",
        "Filter",
        content,
        tools=tools,
        caption=_describe_losses(is_excluded, losses[has_passing_cells], is_pending),
    )


def _render_rule(n_cells: int, description: str, tools: Node) -> Node:
    return Container([html.Span([html.Strong(format_count(n_cells, "cell")), f" {description}"]), tools], tag="Li")


def _describe_losses(is_excluded: np.ndarray, losses: pd.DataFrame, is_pending: bool) -> str | None:
    """Return the number of excluded cells, and the cell type, section and so on that loses most of its cells."""
    if not (n_excluded := np.count_nonzero(is_excluded)):
        return None
    total = f"{n_excluded:,} of {format_count(len(is_excluded), 'cell')} ({format_number(100 * is_excluded.mean())}%)"
    candidates = losses[(losses["n_cells"] >= MIN_LOSS_GROUP_SIZE) & (losses["n_cells"] < len(is_excluded))]
    largest = candidates[candidates["n_excluded"] > 0].drop_duplicates("kind")[["kind", "group", "percent_excluded"]]
    phrases = [f"{kind} {group} {format_number(percent, 2)}%" for kind, group, percent in largest.to_numpy()]
    sentence = f"This would exclude {total}." if is_pending else f"The filter excludes {total}."
    return f"{sentence} Largest losses: {', '.join(phrases)}." if phrases else sentence


@edit_action(FILTER_ACTION)
def apply_filter_request(context: RequestContext, request: FilterRequest, review: ReviewCallback) -> ActionResponse:
    adds_rules = bool(request.get("thresholds") or request.get("exclude") or request.get("selection"))
    change = FilterChange(
        thresholds=request.get("thresholds", {}),
        excluded_values=request.get("exclude", ()),
        selection=request.get("selection"),
        reason=((context.fields.get(REASON_FIELD) or "").strip() or request.get("reason", "")) if adds_rules else "",
        removed_rules=request.get("remove", ()),
        is_cleared=request.get("clear", False),
    )
    latest = context.library.dataset(context.dataset.id)
    for name, _ in change.excluded_values:  # all other rules mean the same under every filter and every result
        if get_grouping_column(context.dataset, name).fingerprint != get_grouping_column(latest, name).fingerprint:
            raise NichelensError(f"Nothing was changed: {name!r} is no longer the column that this view shows.")
    change_filter(latest, change, review)
    changes: Mapping[str, QueryValue] = {}
    if change.selection:
        changes = {"selection": None}
    elif not change.excluded_values:
        changes = dict.fromkeys(THRESHOLDS)
    return ActionResponse(changes=changes, cleared_fields=[REASON_FIELD] if adds_rules else [])
