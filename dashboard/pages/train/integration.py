"""The Train page's Integration tab: UMAPs before and after integration, its measures, and the dataset's choice."""

from dataclasses import asdict, replace
from functools import partial

import numpy as np
import pandas as pd

from nichelens.dashboard.components.integration import add_mode_select, describe_unintegrated_results
from nichelens.dashboard.components.job_status import render_when_ready
from nichelens.dashboard.components.legends import render_legend
from nichelens.dashboard.components.maps import render_map
from nichelens.dashboard.framework.cards import TableSpec
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import (
    Button,
    Container,
    Element,
    EmptyState,
    Node,
    Notes,
    Notice,
    Row,
    Statistic,
)
from nichelens.dashboard.framework.integration_state import ON
from nichelens.dashboard.framework.registry import Tab
from nichelens.dashboard.framework.url_state import BATCH_PARAMETER, INTEGRATION_PARAMETER
from nichelens.dashboard.maps.colormap import ColourEncoding, encode_groups
from nichelens.dashboard.maps.layers import CellLayer
from nichelens.dashboard.maps.spec import MapSpec
from nichelens.dashboard.shell.saving import render_save_button
from nichelens.data.core.dataset import Dataset
from nichelens.data.core.group_colours import get_column_colours, get_result_colours
from nichelens.data.core.results import Result
from nichelens.models.framework.task import Task
from nichelens.models.running import get_cached_result
from nichelens.models.tasks.batches import BATCH_HELP, Integration
from nichelens.models.tasks.clusters import Clusters
from nichelens.models.tasks.integrate import (
    Integrate,
    IntegrationReport,
    IntegrationReportOutput,
    create_baseline_task,
    list_baseline_tasks,
)
from nichelens.models.tasks.umap import Umap, UmapOutput

MAP_HEIGHT_FRACTION = 0.36
TABLE_HEIGHT_PX = 330
MIN_SEPARATION = 0.1  # of conditions, from which a cell type is named
MEASURES = {
    "batch_mixing": ("Batch mixing", "within type and condition; 1 is mixed"),
    "label_agreement": ("Cell type agreement", "types predicted from neighbours"),
    "neighbours_retained": ("Neighbours retained", "within each batch"),
    "condition_separation": ("Condition separation", "within type; 0 is mixed"),
}
LABEL_HEADERS = {
    "label": "Cell type",
    "n_cells": "Cells",
    "largest_batch_fraction": "Share of largest batch",
    "batch_mixing_before": "Mixing before",
    "batch_mixing_after": "Mixing after",
}
CONDITION_HEADERS = {
    "condition_separation_before": "Condition separation before",
    "condition_separation_after": "Condition separation after",
}
BATCH_HEADERS = {
    "batch": "Batch",
    "n_cells": "Cells",
    "batch_mixing_before": "Mixing before",
    "batch_mixing_after": "Mixing after",
    "neighbours_retained": "Neighbours retained",
}

type Encodings = dict[str, ColourEncoding | Element]  # by role; an element is the placeholder of a pending result


def render_integration_tab(context: RequestContext) -> Node:
    dataset, requested = context.dataset, _add_controls(context)
    saved = context.library.dataset(dataset.id)
    context.controls.add_element(Container(_describe_saved_choice(saved), tag="P", css_class="muted"))
    if requested.batch is None:
        text = "Choose the column that names each cell's library, run or donor, if the dataset has one."
        return EmptyState("No batches to integrate", text, icon="intersect")
    settings, obstacle = requested.to_effective(dataset), requested.find_obstacle(dataset)
    # Jobs start in the order in which their results are requested, so the short ones precede the UMAPs.
    statistics, details = None, None
    if settings.integrate:
        report = render_when_ready(context, partial(_get_report, context, settings))
        statistics, details = _render_report(report, dataset) if isinstance(report, Result) else (None, report)
    encodings = _encode_columns(context, requested.batch, settings)
    stages = {"before": Integration(), "after": settings} if settings.integrate else {"before": settings}
    height = context.screen.get_body_height(MAP_HEIGHT_FRACTION * 2 / len(stages))
    map_rows = [
        render_when_ready(context, partial(_render_maps, context, stage, stage_settings, encodings, height))
        for stage, stage_settings in stages.items()
    ]
    legends = Row(
        [
            Container(render_legend(encoding) if isinstance(encoding, ColourEncoding) else None, css_class="legend-bar")
            for encoding in encodings.values()
        ]
    )
    if not (requested.integrate and obstacle):
        context.controls.add_element(_render_use_button(context, saved, requested))
    notice = Notice(obstacle, variant="warning") if obstacle else None
    if not obstacle and not settings.integrate:
        preview_button = Button("Compare with integration", variant="link", changes={INTEGRATION_PARAMETER: ON})
        notice = Notice(["Integration is off. ", preview_button])
    return [notice, statistics, *map_rows, legends, details]


def _add_controls(context: RequestContext) -> Integration:
    """Add the controls, whose parameters `ResultService.integration` has read, and return their settings."""
    controls, settings = context.controls, context.results.integration
    none_label = "" if settings.batch else "None"
    controls.add_column_select(BATCH_PARAMETER, "Batch column", settings.batch, none_label=none_label, help=BATCH_HELP)
    add_mode_select(context)
    return settings


def _describe_saved_choice(dataset: Dataset) -> str:
    settings = Integration.from_dataset(dataset).to_effective(dataset)
    if not settings.integrate:
        return "The dataset uses no integration."
    if warning := describe_unintegrated_results(dataset):
        return warning
    conditions = (
        "" if dataset.conditions is None else f" and {'keeps' if settings.keep_conditions else 'merges'} conditions"
    )
    return f"The dataset integrates “{settings.batch}”{conditions}."


def _get_result(context: RequestContext, task: Task) -> Result:
    """Return the result of `task`, without letting a trial replace the clusters of the dataset that the page shows."""
    if result := get_cached_result(task, context.dataset):
        context.results.used.append(result)
    return result or context.results.get_or_compute(task)


def _get_report(context: RequestContext, settings: Integration) -> Result:
    umap_task = create_baseline_task(Umap, context.dataset, settings).resolve_defaults(context.dataset)
    return _get_result(context, umap_task.derive_task(IntegrationReport))


def _encode_columns(context: RequestContext, batch_column: str, settings: Integration) -> Encodings:
    """Return the colours by batch, by condition if there is one, and by cell type or else by cluster."""
    dataset = context.dataset
    label_column = dataset.label_column
    is_clustered = label_column is None or dataset.get_column(label_column).source_task == Clusters.name
    columns = {
        "batch": batch_column,
        "condition": dataset.roles.condition,
        "label": None if is_clustered else label_column,
    }
    encodings: Encodings = {
        role: encode_groups(name, dataset.get_column(name).groups, get_column_colours(dataset, name))
        for role, name in columns.items()
        if name
    }
    if is_clustered:
        encodings["label"] = render_when_ready(context, partial(_encode_clusters, context, settings))
    return encodings


def _encode_clusters(context: RequestContext, settings: Integration) -> ColourEncoding:
    result = _get_result(context, create_baseline_task(Clusters, context.dataset, settings))
    title = "clusters after integration" if settings.integrate else "clusters"
    return encode_groups(title, result.columns[0].groups, get_result_colours(context.dataset, result))


def _render_maps(context: RequestContext, stage: str, settings: Integration, encodings: Encodings, height: int) -> Row:
    result = _get_result(context, create_baseline_task(Umap, context.dataset, settings))
    positions, prefix = (
        UmapOutput.from_result(result).coordinates,
        "Integrated" if settings.integrate else "Not integrated",
    )
    cards: list[Node] = []
    for role, encoding in encodings.items():
        if not isinstance(encoding, ColourEncoding):
            cards.append(encoding)
            continue
        title, layers = f"{prefix}: {encoding.title}", [CellLayer(encoding)]
        spec = MapSpec.from_embedding(title, context.dataset, layers, key=result.key, positions=positions)
        cards.append(
            render_map(
                context,
                f"{stage}-{role}",
                spec,
                width_fraction=1 / len(encodings),
                height=height,
                zoom_group=stage,
                show_legend=False,
            )
        )
    return Row(cards)


def _render_report(result: Result, dataset: Dataset) -> tuple[Node, Node]:
    """Return the notes and the row of measures, and the tables."""
    output = IntegrationReportOutput.from_result(result)
    label_rows, details = output.label_table, {name: detail for name, (_, detail) in MEASURES.items()}
    separations = label_rows.set_index("label")["condition_separation_after"]
    if separate_types := list(separations[separations >= MIN_SEPARATION].nlargest(2).index):
        details["condition_separation"] = f"highest in {' and '.join(separate_types)}"
    statistics = []
    for name, before, after in output.measure_table.itertuples(index=False):
        if np.isfinite(after):
            value = (
                f"{after:.0%}" if name == "neighbours_retained" else f"{_format_score(before)} → {_format_score(after)}"
            )
            statistics.append(Statistic(MEASURES[name][0], value, details[name]))
    label_table = TableSpec(
        "integration-labels",
        "By cell type",
        _round_scores(label_rows),
        headers=LABEL_HEADERS | (CONDITION_HEADERS if dataset.conditions else {}),
        height=TABLE_HEIGHT_PX,
        caption="A type whose conditions stay separate differs between them by more than batches of one condition do. "
        "Test that on the Compare page. A type whose mixing stays low has a state that only some batches have.",
    )
    batch_table = TableSpec(
        "integration-batches",
        "By batch",
        _round_scores(output.batch_table),
        headers=BATCH_HEADERS,
        height=TABLE_HEIGHT_PX,
    )
    return [Notes(result.notes), Row(statistics)], [label_table, batch_table]


def _round_scores(table: pd.DataFrame) -> pd.DataFrame:
    return table.round(2).replace(-0.0, 0.0)


def _format_score(score: float) -> str:
    return f"{round(score, 2) + 0:.2f}" if np.isfinite(score) else "n/a"  # adding 0 turns -0.0 into 0.0


def _render_use_button(context: RequestContext, saved: Dataset, requested: Integration) -> Button:
    """Return the button that saves the choice together with its UMAP and clusters, once these are computed."""
    button = Button(
        "Use for this dataset",
        icon="check-lg",
        variant="primary",
        css_class="w-100 mb-2",
        disabled=True,
        disabled_reason="The UMAP and the clusters must be computed first.",
    )
    settings = requested.to_effective(saved)
    results = [
        render_when_ready(context, partial(_get_result, context, task)) for task in list_baseline_tasks(saved, settings)
    ]
    if not all(isinstance(result, Result) for result in results):
        context.controls.add_element([result for result in results[1:] if not isinstance(result, Result)])
        return replace(button, action="save-results")
    if settings != Integration.from_dataset(saved).to_effective(saved) or render_save_button(context):
        is_default_batch = replace(requested, batch=None).with_default_batch(saved) == requested
        _get_result(context, Integrate(**asdict(replace(requested, batch=None) if is_default_batch else requested)))
    if save_button := render_save_button(context):
        return replace(button, disabled=False, action=save_button.action, argument=save_button.argument)
    return replace(button, label="In use for this dataset", variant="quiet", disabled_reason="Change a setting first.")


TABS = [Tab("integrate", "Integration", render_integration_tab)]
