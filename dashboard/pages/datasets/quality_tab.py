"""The tab Quality control: QC metrics by group and in space, outlying groups, and the cell filter."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import pandas as pd

from nichelens.dashboard.components.maps import render_map
from nichelens.dashboard.figures.reports.quality import plot_distributions, plot_group_metrics
from nichelens.dashboard.framework.cards import FigureSpec, TableSpec
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Button, Container, Node, Notice, Row, TextField
from nichelens.dashboard.maps.colormap import encode_groups, encode_values
from nichelens.dashboard.maps.layers import CellLayer, Layer
from nichelens.dashboard.maps.spec import MapSpec
from nichelens.dashboard.pages.datasets.filter_cards import (
    FILTER_ACTION,
    GROUP_PARAMETER,
    GROUPING_PARAMETER,
    REASON_FIELD,
    FilterRequest,
    render_filter_card,
    render_outlier_card,
)
from nichelens.dashboard.style import UP_COLOUR
from nichelens.data.core.columns import Column
from nichelens.data.core.groups import Groups
from nichelens.data.core.palette import MISSING_COLOUR
from nichelens.data.editing.filtering import THRESHOLDS, match_threshold
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_count
from nichelens.models.analysis.quality.thresholds import suggest_thresholds
from nichelens.models.tasks.qc import QualityReport, get_metric_key

STATUS_COLOURS = {"Passes": MISSING_COLOUR, "Would be excluded": "#f0a824", "Excluded": UP_COLOUR}
THRESHOLD_NOUNS = {"genes": "genes", "control-fraction": "control fraction", "mito-fraction": "mito. fraction"}
MAX_SELECT_CHOICES = 2000
MIN_GROUP_WIDTH_PX = 8  # of the rotated name of a group
AXIS_MARGIN_PX = 100
METRIC_ROW_HEIGHT_PX, NAME_AXIS_HEIGHT_PX = 72, 80
MAP_HEIGHT_PX, HISTOGRAM_HEIGHT_PX, TABLE_HEIGHT_PX = 440, 190, 300
LOSS_HEADERS = {
    "kind": "Kind",
    "group": "Group",
    "n_cells": "Cells",
    "n_excluded": "Excluded",
    "percent_excluded": "Excluded (%)",
}


def render_quality_tab(context: RequestContext) -> Node:
    report = QualityReport(context.dataset)
    column, group = _add_grouping_controls(context, report)
    metric_titles = {name: metric.title for name, metric in report.metrics.items()}
    has_metric_map = context.dataset.is_spatial and metric_titles
    metric = context.controls.add_select("metric", "Map", metric_titles, allow_radio=False) if has_metric_map else None
    thresholds, problems = _add_threshold_controls(context, report)
    _add_exclusion_controls(context, report, column, group)
    preview, is_excluded = report.preview_thresholds(thresholds)
    losses = report.build_loss_table(is_excluded)
    is_suggested = thresholds == suggest_thresholds(report.metrics)
    filter_card = render_filter_card(report, preview, is_excluded, losses, is_suggested=is_suggested)
    group_table = report.build_group_table(column)
    return [
        Container([Notice(text, variant="warning") for text in problems], id="threshold-problems", css_class="stack"),
        Row([render_outlier_card(report), filter_card]),
        _render_group_figure(context, report, group_table, group) if len(group_table) > 1 else None,
        _render_distributions(report, thresholds) if report.metrics else None,
        _render_maps(context, report, metric, is_excluded, column, group) if context.dataset.is_spatial else None,
        _render_group_table(report, group_table),
        TableSpec("losses", "Excluded cells by group", losses, headers=LOSS_HEADERS, height=TABLE_HEIGHT_PX),
    ]


def _add_grouping_controls(context: RequestContext, report: QualityReport) -> tuple[Column | None, str | None]:
    """Return the column by which the metrics are summarized, and its selected group."""
    dataset, controls = context.dataset, context.controls
    roles = {name: role for role, name in dataset.roles.to_dict().items() if name and role != name}
    names = [column.name for column in report.technical_columns]
    names += [name for name, column in dataset.columns.items() if column.kind == "category"]
    if not names:
        return None, None
    choices = {name: f"{name} ({roles[name]})" if name in roles else name for name in names}
    has_sections = len(dataset.unfiltered.sections) > 1
    default = dataset.roles.section if has_sections else names[0] if report.technical_columns else dataset.label_column
    column = report.get_grouping(
        controls.add_select(GROUPING_PARAMETER, "Group by", choices, default, allow_radio=False)
    )
    if column.source_task:
        context.results.pinned_tasks.add(column.source_task)
    group_names = column.groups.names
    if len(group_names) > MAX_SELECT_CHOICES:  # a click on the figure or the table still selects any of them
        group_names = tuple(name for name in group_names if name == context.url_state.get_text(GROUP_PARAMETER))
    group_choices = {"": "None"} | {name: name for name in group_names}
    return column, controls.add_select(GROUP_PARAMETER, "Highlight", group_choices, allow_radio=False) or None


def _add_threshold_controls(context: RequestContext, report: QualityReport) -> tuple[dict[str, float], list[str]]:
    """Return the valid thresholds by name, and a message for each invalid one.

    They start as the applied thresholds or, if there are none, as the suggested ones.
    """
    controls, thresholds, problems = context.controls, dict[str, float](), []
    suggested = suggest_thresholds(report.metrics)
    defaults = report.applied_thresholds or suggested
    if report.metrics:
        controls.add_heading("Thresholds")
    with controls.collect_into([]) as inputs:
        for name, threshold in THRESHOLDS.items():
            if (metric := report.metrics.get(threshold.metric)) is None:
                continue
            label = (
                f"{threshold.bound.capitalize()}. {THRESHOLD_NOUNS.get(metric.name) or metric.title.split()[0].lower()}"
            )
            default = None if name in context.url_state else defaults.get(name)
            value = controls.add_number_input(name, label, default, help=threshold.help, placeholder="none")
            if value is not None:
                try:
                    match_threshold(report.dataset, name, value)
                    thresholds[name] = value
                except NichelensError as error:
                    problems.append(str(error))
    controls.add_element(Container(inputs, id="thresholds", css_class="qc-thresholds"))
    if suggested and thresholds != suggested:
        changes = {name: suggested.get(name, "") for name in THRESHOLDS}
        controls.add_element(Button("Suggest thresholds", icon="magic", css_class="w-100 mb-2", changes=changes))
    return thresholds, problems


def _add_exclusion_controls(
    context: RequestContext, report: QualityReport, column: Column | None, group: str | None
) -> None:
    """Add the field for the reason, and buttons that exclude the highlighted group and the selected cells."""
    requests = {}
    if column and group and report.count_passing(column.groups)[column.groups.names.index(group)]:
        requests[f"Exclude {group}"] = FilterRequest(exclude=[(column.name, group)])
    if context.selection:
        n_selected = np.count_nonzero(context.dataset.unfiltered.get_selection(context.selection).mask)
        requests[f"Exclude {format_count(n_selected, 'selected cell')}"] = FilterRequest(selection=context.selection)
    buttons = [Button(label, variant="danger", action=FILTER_ACTION, argument=item) for label, item in requests.items()]
    context.controls.add_element(TextField(REASON_FIELD, "Reason, for the methods text", placeholder="Optional"))
    context.controls.add_element(Container(buttons, id="exclusions", css_class="wide-buttons"))


def _render_group_figure(
    context: RequestContext, report: QualityReport, table: pd.DataFrame, group: str | None
) -> Node:
    """Plot as many groups as can be named: first the flagged ones, then those that are lowest in the first metric."""
    metrics, width_px = list(report.metrics.values()), context.screen.get_body_width() - AXIS_MARGIN_PX
    caption = "All imported cells: medians with quartiles, and means of fractions. Red: outlying. Grey: excluded."
    if len(table) > (max_groups := width_px // MIN_GROUP_WIDTH_PX):
        key, noun = (get_metric_key(metrics[0]), metrics[0].title.lower()) if metrics else ("n_cells", "size")
        caption += f" Of {format_count(len(table), 'group')}, the outlying ones and those lowest in {noun} are shown."
        ranked = table.assign(is_ordinary=(table["flag"] == "") & (table["group"] != group))
        table = table.loc[ranked.sort_values(["is_ordinary", key]).index[:max_groups]].sort_index()
    return FigureSpec(
        "group-metrics",
        f"QC metrics by {table['column'].iloc[0]}",
        partial(plot_group_metrics, table, metrics, group, width_px),
        height=METRIC_ROW_HEIGHT_PX * (len(metrics) + 1) + NAME_AXIS_HEIGHT_PX,
        click_parameters=[GROUP_PARAMETER],
        caption=caption,
        hint="Click a group to see it in the tissue or to exclude it.",
    )


def _render_distributions(report: QualityReport, thresholds: Mapping[str, float]) -> FigureSpec:
    return FigureSpec(
        "distributions",
        "Distributions of the QC metrics",
        partial(plot_distributions, list(report.metrics.values()), thresholds),
        height=HISTOGRAM_HEIGHT_PX,
        caption="All imported cells. Red: beyond a threshold. The last bar includes all higher values.",
    )


def _render_maps(
    context: RequestContext,
    report: QualityReport,
    metric_name: str | None,
    is_excluded: np.ndarray,
    column: Column | None,
    group: str | None,
) -> Node:
    """Map a metric and the status of all imported cells. A highlighted group within one section shows only that."""
    dataset, section, highlight = context.dataset.unfiltered, None, None
    if column and group:
        highlight = column.groups.codes == column.groups.names.index(group)
        section_codes = dataset.sections.codes[highlight]
        section = dataset.sections.names[section_codes[0]] if section_codes.min() == section_codes.max() else None
    elif context.selection:
        highlight = dataset.get_selection(context.selection).mask
    status_codes = is_excluded * (1 + report.is_excluded.view(np.int8))
    status = encode_groups("Status", Groups(status_codes, tuple(STATUS_COLOURS)), STATUS_COLOURS)
    layers: dict[str, tuple[str, list[Layer]]] = {}
    if metric_name:
        metric = report.metrics[metric_name]
        layers["metric-map"] = metric.title, [CellLayer(encode_values(metric.title, metric.values), highlight)]
    layers["status-map"] = "Excluded cells", [CellLayer(status, is_excluded)]
    cards = [
        render_map(
            context,
            name,
            MapSpec.from_layout(f"{title} in {section}" if section else title, dataset, map_layers, section=section),
            width_fraction=1 / len(layers),
            height=MAP_HEIGHT_PX,
            zoom_group="qc",
            drag_mode="lasso",
            hint="Scroll to zoom. Draw a lasso around a fold or a tear to exclude it.",
        )
        for name, (title, map_layers) in layers.items()
    ]
    return Row(cards)


def _render_group_table(report: QualityReport, table: pd.DataFrame) -> TableSpec:
    column_name = table["column"].iloc[0] if len(table) else ""
    headers = {"group": column_name or "Group", "n_cells": "Cells", "n_passing": "Passing"}
    for metric in report.metrics.values():
        headers[get_metric_key(metric)] = f"{'Mean' if metric.is_fraction else 'Median'} {metric.title.lower()}"
    return TableSpec(
        "groups",
        f"QC table by {column_name}" if column_name else "QC table",
        table,
        headers=headers | {"flag": "Flag"},
        height=TABLE_HEIGHT_PX,
        click_parameters={GROUP_PARAMETER: "group"},
    )
