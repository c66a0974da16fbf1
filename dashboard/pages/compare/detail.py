"""The cards for the selected row of a comparison: its value in each replicate, and its cells in the tissue."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd

from nichelens.dashboard.components.maps import render_map
from nichelens.dashboard.components.region_controls import build_region_layers
from nichelens.dashboard.figures.compare.effects import format_effect, format_p_value
from nichelens.dashboard.figures.compare.replicates import plot_replicate_values
from nichelens.dashboard.framework.cards import FigureSpec
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Badge, Button, Node, Stack
from nichelens.dashboard.maps.layers import CellLayer
from nichelens.dashboard.maps.spec import MapSpec
from nichelens.dashboard.pages.compare.kinds import ComparisonKind
from nichelens.dashboard.pages.compare.loading import LoadedComparison, get_condition_colours
from nichelens.dashboard.pages.compare.replicate_cells import describe_dropped_units, describe_unit_cells
from nichelens.dashboard.pages.compare.tab_layout import (
    LEFT_WIDTH_FRACTION,
    estimate_extra_caption_height,
    get_main_figure_height,
)
from nichelens.data.core.groups import Groups, compute_contingency_table, mask_groups
from nichelens.models.analysis.comparison.result import CAVEAT_LABELS
from nichelens.models.analysis.spill_over.columns import FLAG_COLUMN, WEAK_FLAG_COLUMN
from nichelens.models.stats.design import NO_ADJUSTMENT, Design
from nichelens.models.tasks.common.comparison import DesignTask

REPLICATE_PLOT_HEIGHT_FRACTION = 0.42  # the tissue map gets the rest
# The heights that these elements add to a figure's
CAPTION_PX, CARD_HEADER_PX, LEGEND_PX = 24, 54, 28


def render_details(
    context: RequestContext,
    task: DesignTask,
    comparison: LoadedComparison,
    row: pd.Series,
    *,
    title: str = "",
    tools: Sequence[Node] = (),
) -> Node:
    """Return the plot of one feature by replicate, above a tissue map if the dataset has positions.

    Parameters
    ----------
    context
        The request.
    task
        The tab's task, which gives the design.
    comparison, row
        The comparison, and the selected row of its `tests`.
    title
        The title of the plot. By default the row's name.
    tools
        Buttons beside the title.
    """
    dataset, kind = context.dataset, comparison.kind
    design, values = task.get_design(dataset), comparison.values[row.name]
    has_map = bool(dataset.layout_kinds)
    mapped_units = []
    if has_map and not context.url_state.get_flag("all_sections"):
        mapped_units = _select_representative_units(design, values, context.url_state.get_number("unit"))
    cell_texts = describe_unit_cells(dataset, design, comparison, row)
    plot = partial(
        plot_replicate_values,
        comparison.units,
        values,
        get_condition_colours(dataset, comparison.output),
        cell_texts=cell_texts,
        axis_title=kind.value_title,
        tick_format=kind.tick_format,
        pair_codes=comparison.output.pair_codes,
        highlighted_units=mapped_units,
        is_outlier=[name == row.get("outlier") for name in design.units.names],
        show_intervals=comparison.output.is_tested,
        outline_colour=context.screen.text_colour,
    )
    caption = _describe_statistics(kind, row, design, values)
    if dropped_text := describe_dropped_units(design, values, cell_texts):
        caption += f" · {dropped_text}"
    total_height = get_main_figure_height(context, task) - estimate_extra_caption_height(context, caption)
    plot_height = round(REPLICATE_PLOT_HEIGHT_FRACTION * total_height) - CAPTION_PX if has_map else total_height
    flags = [
        flag for flag in CAVEAT_LABELS if row.get(flag) and not (flag == WEAK_FLAG_COLUMN and row.get(FLAG_COLUMN))
    ]
    badges = [Badge(CAVEAT_LABELS[flag].capitalize(), "warning") for flag in flags]
    plot_card = FigureSpec(
        "dots",
        (title or row["name"]) + comparison.layout_suffix,
        plot,
        height=plot_height,
        click_parameters=["unit"],
        caption=caption,
        tools=[*badges, *tools],
    )
    if not has_map:
        return plot_card
    map_height = total_height - plot_height - CARD_HEADER_PX
    return Stack([plot_card, _render_tissue_map(context, task, comparison, row, mapped_units, map_height)])


def group_cells_by_condition(
    design: Design, sections: Groups, unit_indices: Sequence[int], highlight: np.ndarray | None = None
) -> Groups:
    """Group by condition the cells in the largest section of each of `unit_indices`, or all cells if it is empty.

    Sections without a cell in the boolean mask `highlight` are skipped, unless a unit has no other.
    """
    condition_codes = np.append(design.condition_codes, -1).astype(np.int32)[design.units.codes]
    if unit_indices:
        section_by_unit = np.full(len(design) + 1, -2)  # -2 matches no section code, not even the missing value
        sizes = compute_contingency_table(design.units, sections)[unit_indices]
        if highlight is not None:
            is_shown = compute_contingency_table(mask_groups(design.units, highlight), sections)[unit_indices] > 0
            sizes = np.where(is_shown | ~is_shown.any(axis=1, keepdims=True), sizes, 0)
        section_by_unit[unit_indices] = sizes.argmax(axis=1)
        condition_codes[section_by_unit[design.units.codes] != sections.codes] = -1
    return Groups(condition_codes, design.condition_names)


def _render_tissue_map(
    context: RequestContext,
    task: DesignTask,
    comparison: LoadedComparison,
    row: pd.Series,
    unit_indices: Sequence[int],
    height: int,
) -> Node:
    """Return a map of the cells of `row`, with one facet per condition. `height` includes the legend."""
    dataset, has_all_sections = context.dataset, context.url_state.get_flag("all_sections")
    encoding, highlight = comparison.kind.encode_cells(context, comparison.result, row)
    layout = comparison.result.parameters.get("layout") or task.parameters.get("layout")
    region = row.get("region") or task.parameters.get("region")
    spec = MapSpec.from_layout(
        "All sections" if has_all_sections else "Sections of the outlined replicates",
        dataset,
        [CellLayer(encoding, highlight), *build_region_layers(context, region)],
        layout=layout,
        split=group_cells_by_condition(
            task.get_design(dataset), dataset.layout(layout).facets, unit_indices, highlight
        ),
    )
    toggle = Button(
        "Median replicates" if has_all_sections else "All sections",
        changes={"all_sections": None if has_all_sections else True},
    )
    return render_map(
        context,
        "tissue",
        spec,
        width_fraction=1 - LEFT_WIDTH_FRACTION,
        height=height - (LEGEND_PX if encoding.legend_entries else 0),
        aspect=3.0,
        tools=[toggle],
    )


def _select_representative_units(design: Design, values: np.ndarray, clicked_unit: float | None) -> list[int]:
    """Return one unit per condition: the clicked one, else the closest to the median, which avoids cherry-picking."""
    selected_units = []
    for code in range(len(design.condition_names)):
        unit_indices = np.flatnonzero(design.condition_codes == code)
        if clicked_unit is not None and clicked_unit in unit_indices:
            selected_units.append(int(clicked_unit))
        elif len(unit_indices := unit_indices[np.isfinite(values[unit_indices])]):
            distances = np.abs(values[unit_indices] - np.median(values[unit_indices]))
            selected_units.append(int(unit_indices[distances.argmin()]))
    return selected_units


def _describe_statistics(kind: ComparisonKind, row: pd.Series, design: Design, values: np.ndarray) -> str:
    """Return the caption of `row`: its effect, confidence interval, covariates, p-values and outlier."""
    condition_names = design.condition_names
    condition = row.get("condition", condition_names[-1])
    contrast = design.describe_contrast(condition)
    if design.hypothesis == "trend":
        contrast = contrast[0].upper() + contrast[1:]
    effect = f"{contrast}: {format_effect(row['effect'])} {kind.effect_unit}"
    if np.isnan(row["p_value"]):
        parts = [f"{effect}, not tested"]
    else:
        parts = [f"{effect} (95% interval {format_effect(row['ci_low'])} to {format_effect(row['ci_high'])})"]
    if (adjustment := row.get("adjusted_for", NO_ADJUSTMENT)) != NO_ADJUSTMENT:
        parts.append(f"adjusted for {adjustment}")
    if p_values := _format_p_values(row, len(condition_names)):
        parts.append(f"{design.test_description}: {p_values}" if design.hypothesis == "any" else p_values)
    for name in condition, condition_names[0]:
        condition_values = values[design.condition_codes == condition_names.index(name)]
        if kind.is_log_ratio and not np.nan_to_num(condition_values).any():
            parts.append(f"zero in {name}, so the ratio is approximate")
    if pd.notna(outlier := row.get("outlier")):
        parts.append(f"outlier {outlier} (cross) {'omitted' if row['outlier_omitted'] else 'included'}")
    return " · ".join(parts)


def _format_p_values(row: pd.Series, n_conditions: int) -> str:
    """Return those of the p-value, the q-value and the rank test's p-value that `row` has."""
    rank_test = "Kruskal\N{NON-BREAKING HYPHEN}Wallis" if n_conditions > 2 else "Wilcoxon"
    return ", ".join(
        f"{label} = {format_p_value(row[column])}".replace(" ", "\N{NO-BREAK SPACE}")
        for column, label in (("p_value", "p"), ("q_value", "q"), ("rank_p_value", f"{rank_test} p"))
        if np.isfinite(row[column])
    )
