"""The Genes page's Pseudotime tab: pseudotime in the tissue, and the genes that change along it."""

from dataclasses import asdict
from functools import lru_cache, partial
from typing import Any

import numpy as np

from nichelens.dashboard.components.integration import add_integration_control
from nichelens.dashboard.components.spatial_cards import render_layer_badges
from nichelens.dashboard.components.task_form import add_task_form
from nichelens.dashboard.figures.genes.pseudotime import plot_gene_trend, plot_trend_heatmap
from nichelens.dashboard.framework.cards import FigureSpec, TableSpec
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Node, Row
from nichelens.dashboard.pages.genes import cards
from nichelens.data.core.group_colours import get_column_colours
from nichelens.data.core.groups import Groups, mask_groups, select_groups
from nichelens.data.core.layers import SparseLayer
from nichelens.data.runtime.errors import NichelensError
from nichelens.models.analysis.embedding.pseudotime import find_most_perturbed_type
from nichelens.models.stats.condition_series import sort_conditions
from nichelens.models.tasks.common.label_task import get_value_mask
from nichelens.models.tasks.denoise import Denoise
from nichelens.models.tasks.pseudotime import PSEUDOTIME_COLUMN, Pseudotime, PseudotimeOutput

SOURCE_LABELS = {"resolvi": "resolVI", "expression": "Raw counts"}
SOURCE_HELP = "In raw counts, misassigned transcripts from neighbouring cells can look like an intermediate state."
HEATMAP_ROW_HEIGHT_PX, HEATMAP_AXIS_HEIGHT_PX = 13, 50
MAX_VIOLINS = 60
GENE_HEADERS = {"gene": "Gene", "variance_explained": "Explained", "correlation": "Correlation", "peak": "Peak"}


def render_pseudotime_tab(context: RequestContext) -> Node:
    dataset = context.dataset
    task, root_column = _add_task_controls(context)
    # Without conditions the default root is arbitrary, so the user must confirm it.
    result = context.results.get_or_compute(task, require_confirmation=not dataset.roles.condition)
    output = cards.load_output(PseudotimeOutput, result)
    gene_table, pseudotime = output.gene_table, output.cell_table[PSEUDOTIME_COLUMN].to_numpy()
    if gene_table.empty:
        raise NichelensError("No gene varies among these cells. Choose other cells to order.")
    gene_name = cards.add_gene_control(context, gene_table["gene"].iloc[0])
    map_renderer = cards.MapRenderer.from_controls(context, context.controls.add_layout_select())
    upper_height, lower_height = cards.get_row_heights(context, 0.58)
    layer = "raw" if task.source == "expression" else "corrected"
    badges = render_layer_badges(layer)

    tissue_map = map_renderer.render_values(
        "Pseudotime",
        "Pseudotime",
        pseudotime,
        height=upper_height,
        width_fraction=0.38,
        highlight=np.isfinite(pseudotime),
        tools=[*badges, cards.render_explore_column_button(context, result, PSEUDOTIME_COLUMN)],
    )
    top_genes = gene_table["gene"].head((upper_height - HEATMAP_AXIS_HEIGHT_PX) // HEATMAP_ROW_HEIGHT_PX).tolist()
    heatmap = FigureSpec(
        "trends",
        cards.format_title(context, "Genes that change most", layer),
        partial(plot_trend_heatmap, output.bin_means[:, list(map(dataset.get_gene_index, top_genes))], top_genes),
        height=upper_height,
        click_parameters=["gene"],
        tools=badges,
    )
    violins = _render_pseudotime_violins(context, result.key, pseudotime, root_column, upper_height)
    table = TableSpec(
        "pseudotime", "Genes", gene_table, headers=GENE_HEADERS, height=lower_height, click_parameters={"gene": "gene"}
    )
    gene_means = output.bin_means[:, dataset.get_gene_index(gene_name)]
    trend = FigureSpec(
        "trend",
        cards.format_title(context, f"{gene_name} along pseudotime", layer),
        partial(plot_gene_trend, output.bin_times, gene_means, output.expression_unit),
        height=lower_height,
        tools=badges,
    )
    return [
        Row([tissue_map, heatmap, violins], widths=[0.38, 0.35, 0.27]),
        Row([table, trend]),
        cards.render_footnote(*output.notes),
    ]


def _render_pseudotime_violins(
    context: RequestContext, result_key: str, pseudotime: np.ndarray, column: str | None, height: int
) -> Node:
    groups = context.dataset.get_labels(column)
    largest_names = [groups.names[code] for code in np.sort(np.argsort(-groups.sizes)[:MAX_VIOLINS])]
    title, colours = f"By {column or 'cell type'}", get_column_colours(context.dataset, column)
    if len(groups) > MAX_VIOLINS:
        groups = select_groups(groups, largest_names)
    return cards.render_violin_card(
        context, title, pseudotime, groups, colours, "Pseudotime", height, values_key=result_key
    )


def _add_task_controls(context: RequestContext) -> tuple[Pseudotime, str | None]:
    """Add the tab's controls. Return the task that they describe, and the column that defines the root."""
    dataset, controls = context.dataset, context.controls
    label_column = cards.add_label_column_control(context)
    labels, conditions, default_types = dataset.get_labels(label_column), dataset.conditions, []
    if conditions is not None and len(conditions) > 1 and not context.selection:
        default_types = _suggest_cell_types(dataset.sparse_layer(), labels, conditions)
    cell_types = controls.add_multiselect(
        "types", "Cells to order", labels.names, default_types, placeholder="All cells"
    )
    default_column = dataset.roles.condition or label_column or dataset.label_column
    root_column = controls.add_column_select("root_column", "Root column", default_column)

    root_options: dict[str, Any]
    if context.selection and controls.add_switch("from_selection", "Use the selection as the root"):
        root_options = {"root": (), "root_column": None, "root_selection": context.selection, "selection": None}
    else:
        cell_mask = dataset.get_selection(context.selection).mask
        if cell_types:
            cell_mask = cell_mask & get_value_mask(dataset, label_column, tuple(cell_types))
        root_groups = mask_groups(dataset.get_labels(root_column), cell_mask)
        names = sort_conditions([name for name, size in zip(root_groups.names, root_groups.sizes, strict=True) if size])
        root = controls.add_multiselect("root", "Root population", names, names[:1], placeholder="Choose")
        root_options = {"root": root, "root_column": root_column, "root_selection": None}

    source = "expression"
    if dataset.get_current_result(Denoise.name):
        source = controls.add_select("source", "Order by", SOURCE_LABELS, help=SOURCE_HELP)
    add_integration_control(context)
    options = root_options | asdict(context.results.integration.to_effective(dataset))
    task = add_task_form(context, Pseudotime, label=label_column, cell_type=cell_types, source=source, **options)
    return task, root_column


@lru_cache(maxsize=8)
def _suggest_cell_types(layer: SparseLayer, labels: Groups, conditions: Groups) -> list[str]:
    """Return the cell type that differs most between the control condition and the others."""
    is_control = conditions.codes == conditions.names.index(sort_conditions(conditions.names)[0])
    try:
        return [find_most_perturbed_type(layer, labels, is_control)]
    except NichelensError:
        return []  # the task's validation reports the problem with these values
