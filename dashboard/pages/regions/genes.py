"""The Genes by distance tab: the genes whose expression in one cell type changes with the distance to a target."""

from functools import lru_cache, partial

import numpy as np
import pandas as pd

from nichelens.dashboard.components import spill_over
from nichelens.dashboard.components.region_controls import (
    add_edges_control,
    add_target_controls,
    get_cell_types,
    require_measured_positions,
)
from nichelens.dashboard.components.spatial_cards import (
    COLUMN_WIDTHS,
    get_figure_height,
    render_layer_badges,
)
from nichelens.dashboard.components.spatial_controls import add_cell_type_control
from nichelens.dashboard.components.task_form import add_task_form
from nichelens.dashboard.figures.spatial.distance_profile import plot_distance_curves
from nichelens.dashboard.framework.cards import FigureSpec, MapCard, TableSpec
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Node, Notes, Row, Stack
from nichelens.dashboard.framework.gene_values import get_log_expression
from nichelens.dashboard.maps.colormap import compute_default_limits, encode_values
from nichelens.dashboard.pages.regions.cell_types import describe_curves, describe_distance_axis, render_target_map
from nichelens.dashboard.style import DOWN_COLOUR, MUTED_COLOUR, UP_COLOUR
from nichelens.data.core.groups import Groups, mask_groups
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.formatting import format_count, format_number
from nichelens.models.analysis.expression.normalization import NormalizedLayer
from nichelens.models.analysis.regions.tissue import Tissue
from nichelens.models.analysis.spill_over.columns import drop_spill_over, is_spill_over
from nichelens.models.tasks.common.region_helpers import get_region_mask
from nichelens.models.tasks.distance_genes import DistanceGenes, DistanceGenesOutput

CURVE_COUNT = 6
NEIGHBOUR_COUNT = 50  # of each target cell; their types determine the default cell type
MAX_OWN_FRACTION = 0.5  # a type with more of its cells inside the target makes up that target
HEADERS = {
    "gene": "Gene",
    "log2_fold_change": "log2 near / far",
    "q_value": "q",
    **spill_over.SOURCE_HEADER,
    "score": "Score",
    "mean": "Mean per cell",
}


@require_measured_positions
def render_tab(context: RequestContext) -> Node:
    options = add_target_controls(context)
    cell_type = add_cell_type_control(context, "cell_type", "Within", _suggest_cell_type(context, options))
    edges = add_edges_control(context, options)
    task = add_task_form(
        context, DistanceGenes, cell_type=cell_type, edges=edges, **options, **spill_over.add_source_control(context)
    )
    output = DistanceGenesOutput.from_result(context.results.get_or_compute(task))
    is_hidden = spill_over.add_hide_switch(context, all_genes := output.gene_table)
    table = spill_over.select_visible_rows(all_genes, is_hidden)
    genes = _add_gene_control(context, table, all_genes)
    colours = np.where(is_spill_over(genes), MUTED_COLOUR, np.where(genes["score"] > 0, UP_COLOUR, DOWN_COLOUR))
    profile, subject = output.profile_table, cell_type or "all cells"
    plot = partial(
        plot_distance_curves,
        profile[profile["gene"].isin(genes["gene"])],
        name_column="gene",
        value_column="mean",
        colours=dict(zip(genes["gene"], colours.tolist(), strict=True)),
        band_edges=output.band_edges,
        x_title=describe_distance_axis(task, output),
        y_title=f"Mean per cell ({task.layer})",
    )
    curves = FigureSpec(
        "profile",
        f"Genes in {subject} by distance to {task.target_name}",
        plot,
        height=get_figure_height(context),
        click_parameters=["gene"],
        tools=render_layer_badges(task.layer),
        caption=describe_curves(task, output) + (" Grey: flagged as spill-over." if is_spill_over(genes).any() else ""),
    )
    near, far = map(format_number, output.distance_range)
    ranking = TableSpec(
        "genes",
        f"Ranked genes{spill_over.describe_hidden_rows(all_genes, is_hidden)}",
        table,
        headers=spill_over.select_headers(HEADERS, table),
        height=get_figure_height(context),
        click_parameters={"gene": "gene"},
        caption=f"{format_count(output.n_cells, 'cell')}. Near is {near} and far is {far} {output.unit or 'units'}.",
        hint="Click a gene to see it.",
        subject=[subject, f"near {task.target_name}"],
    )
    gene_map = _render_gene_map(context, task, genes["gene"].iloc[0])
    return Stack(
        [
            Row([curves, ranking], widths=COLUMN_WIDTHS),
            Row([gene_map, Stack([Notes(output.notes)])], widths=COLUMN_WIDTHS[::-1]),
        ]
    )


def _suggest_cell_type(context: RequestContext, target_options: dict) -> str:
    """Return the most frequent type among the target's neighbours, except those that make up the target."""
    dataset, labels = context.dataset, get_cell_types(context)
    if not len(labels):
        return ""
    if region := target_options["region"]:
        target_mask = get_region_mask(dataset, region)
    else:
        target_mask = np.array([*np.isin(labels.names, target_options["target"]), False])[labels.codes]
    is_own = mask_groups(labels, target_mask).sizes > MAX_OWN_FRACTION * labels.sizes
    neighbour_indices = _sample_neighbours(Tissue.from_dataset(dataset), np.packbits(target_mask).tobytes())
    neighbour_counts = Groups(labels.codes[neighbour_indices], labels.names).sizes
    return labels.names[np.lexsort((labels.sizes, neighbour_counts, ~is_own))[-1]]


@lru_cache(maxsize=8)
def _sample_neighbours(tissue: Tissue, packed_mask: bytes) -> np.ndarray:
    """Return the neighbour indices of a sample of the masked cells. `packed_mask` is hashable, unlike an array."""
    mask = np.unpackbits(np.frombuffer(packed_mask, np.uint8), count=len(tissue.points)).view(bool)
    if not (mask & (tissue.planes.codes >= 0)).any():
        return np.empty(0, int)
    indices = tissue.sample_neighbours(NEIGHBOUR_COUNT, mask)[1]
    return indices[indices >= 0]


def _add_gene_control(context: RequestContext, table: pd.DataFrame, all_genes: pd.DataFrame) -> pd.DataFrame:
    """Add an input for genes. Return their rows, followed by those of the top genes that are not flagged."""
    dataset, text = context.dataset, context.controls.add_gene_input("gene", "Genes", help="By default the top genes.")
    indices = [dataset.get_gene_index(name) for name in map(str.strip, text.split(",")) if name]
    names = dataset.genes["name"].to_numpy()[indices]
    rows = pd.Index(all_genes["gene"]).get_indexer(names)
    if (rows < 0).any():
        raise NichelensError(f"Too few counts in these cells for a profile: {format_choices(names[rows < 0])}.")
    candidates = pd.concat([all_genes.iloc[rows], drop_spill_over(table), table]).drop_duplicates("gene")
    return candidates.head(min(len(names), 2 * CURVE_COUNT) if len(names) > 1 else CURVE_COUNT)


def _render_gene_map(context: RequestContext, task: DistanceGenes, gene: str) -> MapCard:
    dataset = context.dataset
    cell_mask = task.get_cell_mask(dataset)
    expression = NormalizedLayer(dataset.sparse_layer(task.layer), cell_mask)
    values = get_log_expression(expression, dataset.get_gene_index(gene))
    encoding = encode_values(
        f"{task.layer.capitalize()}, {expression.unit}", values, limits=compute_default_limits(values[cell_mask])
    )
    title = f"{gene} in {task.cell_type or 'all cells'}"
    return render_target_map(context, task, title, encoding.restrict_to_cells(cell_mask), cell_mask, height=420)
