"""The Cell types by distance tab: each type's fraction against the distance to a target, and the bands on a map."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd

from nichelens.dashboard.components.maps import render_map
from nichelens.dashboard.components.region_controls import (
    add_edges_control,
    add_target_controls,
    build_region_layers,
    require_measured_positions,
)
from nichelens.dashboard.components.spatial_cards import (
    COLUMN_WIDTHS,
    MAP_WIDTH_FRACTION,
    get_figure_height,
    get_map_height,
    get_type_colours,
)
from nichelens.dashboard.components.spatial_controls import add_section_control, get_clicked_name
from nichelens.dashboard.components.task_form import add_task_form
from nichelens.dashboard.figures.spatial.distance_profile import plot_band_composition, plot_distance_curves
from nichelens.dashboard.framework.cards import FigureSpec, MapCard, TableSpec
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Button, Node, Notes, Row, Stack
from nichelens.dashboard.framework.region_versions import OUTLINES_PARAMETER
from nichelens.dashboard.framework.url_state import QueryValue
from nichelens.dashboard.maps.colormap import ColourEncoding, encode_groups
from nichelens.dashboard.maps.layers import CellLayer, Layer
from nichelens.dashboard.maps.spec import MapSpec
from nichelens.data.core.group_colours import get_column_colours
from nichelens.data.core.groups import select_groups
from nichelens.data.core.results import Result
from nichelens.data.runtime.formatting import format_number
from nichelens.models.tasks.common.profile_task import ProfileOutput, ProfileTask
from nichelens.models.tasks.distances import Distances, DistancesOutput

MAX_CURVES = 12
BAND_HEADERS = {
    "label": "Cell type",
    "band": "Band",
    "n_cells": "Cells",
    "fraction": "Fraction of the band",
    "ci_low": "95% CI low",
    "ci_high": "95% CI high",
}


@require_measured_positions
def render_tab(context: RequestContext) -> Node:
    options = add_target_controls(context)
    task = add_task_form(context, Distances, edges=add_edges_control(context, options), **options)
    result = context.results.get_or_compute(task)
    output = DistancesOutput.from_result(result)
    profile, band_table, colours = output.profile_table, output.band_table, get_type_colours(context, output)
    names = _add_curve_control(context, profile)
    plot = partial(
        plot_distance_curves,
        profile[profile["label"].isin(names)],
        name_column="label",
        value_column="fraction",
        colours={name: colours[name] for name in names},
        band_edges=output.band_edges,
        x_title=describe_distance_axis(task, output),
        y_title="Fraction of cells",
    )
    curves = FigureSpec(
        "profile",
        f"Cell types by distance to {task.target_name}",
        plot,
        height=get_figure_height(context),
        click_parameters=["type"],
        tools=_render_test_buttons(context),
        caption=describe_curves(task, output),
        hint="Click a curve to see its cells.",
    )
    plot_bands = partial(plot_band_composition, band_table, colours)
    bands = FigureSpec("bands", "Composition of the bands", plot_bands, height=320, click_parameters=["type"])
    table = TableSpec(
        "band-values",
        "Cell types by band",
        band_table,
        headers=BAND_HEADERS,
        height=320,
        click_parameters={"type": "label"},
        subject=["bands", f"around {task.target_name}"],
    )
    top_row = Row([curves, _render_tissue(context, task, result)], widths=COLUMN_WIDTHS)
    return Stack([top_row, Notes(output.notes), Row([bands, table])])


def describe_distance_axis(task: ProfileTask, output: ProfileOutput) -> str:
    return f"Distance to the {'boundary' if task.region else 'nearest target'} ({output.unit or 'units'})"


def describe_curves(task: ProfileTask, output: ProfileOutput) -> str:
    """Return the caption of a figure of curves."""
    return (
        f"{'Negative distances are inside. ' if task.region else ''}Band edges: "
        f"{', '.join(map(format_number, output.band_edges))} {output.unit or 'units'}. "
        f"Shaded: 95% intervals across {output.block_description}."
    )


def render_target_map(
    context: RequestContext,
    task: ProfileTask,
    title: str,
    encoding: ColourEncoding,
    highlight: np.ndarray | None,
    tools: Sequence[Node] = (),
    height: int | None = None,
) -> MapCard:
    """Return a map with the outlines of the task's region, and add a control for its sections."""
    dataset = context.dataset
    section, split = add_section_control(context, dataset.sections, highlight=highlight)
    if context.selection:
        selection_mask = dataset.get_selection(context.selection).mask
        highlight = selection_mask if highlight is None else highlight & selection_mask
    layers: list[Layer] = [CellLayer(encoding, highlight), *build_region_layers(context, task.region, section)]
    spec = MapSpec.from_layout(title, dataset, layers, section=section, split=split)
    height = height or get_map_height(context, encoding)
    return render_map(context, "tissue", spec, width_fraction=MAP_WIDTH_FRACTION, height=height, tools=tools)


def _add_curve_control(context: RequestContext, profile: pd.DataFrame) -> list[str]:
    """Add a choice of the cell types to plot, by default the most abundant ones."""
    names = profile.groupby("label")["n_cells"].sum().sort_values(ascending=False, kind="stable").index.tolist()
    placeholder = "All" if len(names) <= MAX_CURVES else f"The {MAX_CURVES} most abundant"
    return (context.controls.add_multiselect("show", "Curves", sorted(names), placeholder=placeholder) or names)[
        :MAX_CURVES
    ]


def _render_test_buttons(context: RequestContext) -> list[Button]:
    if len(context.dataset.conditions or ()) < 2:
        return []
    values = context.controls.values
    changes: dict[str, QueryValue] = {name: values[name] for name in ("to", "target", "label") if name in values}
    changes |= {"tab": "regions", "test": "distances"}
    tooltip = "The curves pool all conditions. Test their difference in Compare"
    return [Button("Test", icon="arrow-right", tooltip=tooltip, page="compare", changes=changes)]


def _render_tissue(context: RequestContext, task: Distances, result: Result) -> MapCard:
    """Return a map of the clicked cell type, else of the bands with links that use them on other pages."""
    dataset = context.dataset
    labels = dataset.get_labels(task.label)
    if type_name := get_clicked_name(context, "type", labels.names):
        groups = select_groups(labels, list(dict.fromkeys([type_name, *task.target])))
        encoding = encode_groups("Cell type", groups, get_column_colours(dataset, task.label), "Other cells")
        close_button = Button("", icon="x-lg", tooltip="Back to the bands", changes={"type": None})
        return render_target_map(context, task, type_name, encoding, groups.codes >= 0, [close_button])
    column, result_keys = context.results.get_column_link(result, result.columns[1].name)
    encoding = encode_groups("Band", dataset.get_labels(column), get_column_colours(dataset, column), "No distance")
    explore_changes = {"colour": f"column:{column}", "results": result_keys, OUTLINES_PARAMETER: task.region}
    tools = [Button("Explore", tooltip="Colour and select cells by band", page="explore", changes=explore_changes)]
    if dataset.has_expression:
        *_, near_band, far_band = ("", *dataset.get_labels(column).names)
        changes = {"tab": "de", "column": column, "group": near_band, "reference": far_band, "results": result_keys}
        tools.append(Button("DE", tooltip="Differential expression between bands", page="genes", changes=changes))
    return render_target_map(context, task, "Bands", encoding, None, tools)
