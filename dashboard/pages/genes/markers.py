"""The Markers tab: a dot plot and a table of each cell type's marker genes, with a map and violins of one gene."""

from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from nichelens.dashboard.components import spill_over
from nichelens.dashboard.components.plotted_groups import add_plotted_groups_control
from nichelens.dashboard.components.spatial_cards import render_layer_badges
from nichelens.dashboard.components.task_form import add_task_form
from nichelens.dashboard.figures.genes.dotplot import plot_dotplot
from nichelens.dashboard.framework.cards import FigureSpec, TableSpec
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Button, EmptyState, Node, Row
from nichelens.dashboard.framework.url_state import QueryValue
from nichelens.dashboard.pages.genes import cards
from nichelens.data.core.group_colours import get_column_colours
from nichelens.data.core.groups import select_groups
from nichelens.data.core.results import Result
from nichelens.data.runtime.formatting import format_count
from nichelens.models.analysis.expression.differential import MIN_GROUP_CELLS, get_change_directions
from nichelens.models.analysis.expression.normalization import NormalizedLayer
from nichelens.models.analysis.spill_over.columns import SOURCE_COLUMN, is_spill_over
from nichelens.models.tasks.differential import Markers, MarkersOutput

UPPER_WIDTHS = 0.62, 0.38  # dot plot and map
LOWER_WIDTHS = 0.59, 0.41  # table and violins
DOT_PX = 13
# The dot plot of one type shows its genes above this fold change, but at least this many.
MIN_LOG2_FOLD_CHANGE, MIN_PLOTTED_GENES = 0.5, 5
# The dot plot of all types shows at most this many genes per type, and prefers the specific ones among its top genes.
MAX_GENES_PER_TYPE, N_CANDIDATES_PER_TYPE = 8, 20
HEADERS = {
    "label": "Cell type",
    "gene": "Gene",
    **spill_over.SOURCE_HEADER,
    "log2_fold_change": "log2 FC",
    "score": "Score",
    "q_value": "FDR",
    "share": "Detected",
}


class MarkerSummary(NamedTuple):
    """The data of the dot plot and of the table."""

    means: pd.DataFrame  # plotted types x plotted genes
    fractions: pd.DataFrame
    sources: dict[tuple[str, str], str]  # of the flagged dots, by type and gene
    rows: pd.DataFrame
    title_suffix: str
    top_gene: str


def render_tab(context: RequestContext) -> Node:
    column, controls = cards.add_label_column_control(context), context.controls
    method = controls.add_select("method", "Test", cards.METHOD_LABELS)
    task = add_task_form(context, Markers, label=column, method=method, **spill_over.add_source_control(context))
    if context.selection and (task.get_groups(context.dataset).sizes >= MIN_GROUP_CELLS).sum() < 2:
        changes = {"tab": "de", "between": "selections"}
        button = Button("Compare it with all other cells", variant="primary", changes=changes)
        return EmptyState("One type only", "Markers need at least two cell types in the selection.", button)
    result = context.results.get_or_compute(task)
    group_table = cards.load_output(MarkersOutput, result).group_table
    type_names = group_table["label"].tolist()
    cell_type = controls.add_select("type", "Markers of", {"": "Every type"} | {name: name for name in type_names})
    selected_index = type_names.index(cell_type) if cell_type else None
    plotted = add_plotted_groups_control(context, group_table["n_cells"].to_numpy(), required=selected_index)
    plotted_names = tuple(type_names[index] for index in plotted.indices)
    width = context.screen.get_body_width(UPPER_WIDTHS[0])
    is_hidden = spill_over.add_hide_switch(context, cards.load_output(MarkersOutput, result).marker_table)
    summary = _summarize_markers(result, cell_type, plotted_names, is_hidden, max_genes=(width - 200) // DOT_PX)
    gene = cards.add_gene_control(context, summary.top_gene)
    map_renderer = cards.MapRenderer.from_controls(context, controls.add_layout_select())
    upper_height, lower_height = cards.get_row_heights(context, 0.55)
    upper_height = max(upper_height, DOT_PX * len(summary.means) + 70)
    groups = task.get_groups(context.dataset)
    expression = NormalizedLayer(context.dataset.sparse_layer(task.layer), groups.codes >= 0)
    if plotted.note:
        groups = select_groups(groups, list(plotted_names))
    colours = get_column_colours(context.dataset, column)
    plotted_text = f"{len(plotted_names)} of {format_count(len(type_names), 'type')}" if plotted.note else "each type"
    dotplot = FigureSpec(
        "dots",
        cards.format_title(context, f"Top markers of {cell_type or plotted_text}", task.layer),
        partial(
            plot_dotplot,
            summary.means,
            summary.fractions,
            gene,
            (width, upper_height),
            spill_over_sources=summary.sources,
            group_colours=colours,
        ),
        height=upper_height,
        click_parameters=["gene"],
        tools=render_layer_badges(task.layer),
        caption=plotted.note or None,
    )
    violins = cards.render_gene_violins(context, expression, gene, groups, colours, lower_height)
    gene_map = map_renderer.render_gene(expression, gene, height=upper_height, width_fraction=UPPER_WIDTHS[1])
    return [
        Row([dotplot, gene_map], widths=UPPER_WIDTHS),
        Row([_render_table(task, summary, cell_type, lower_height), violins], widths=LOWER_WIDTHS),
        cards.render_footnote(*result.notes),
    ]


def _render_table(task: Markers, summary: MarkerSummary, cell_type: str, height: int) -> TableSpec:
    """Return the table. For one `cell_type`, it links to the same test on the Differential expression tab."""
    query: dict[str, QueryValue] = {
        "tab": "de",
        "between": "values",
        "group": [cell_type],
        "reference": None,
        "gene": None,
        "column": task.label,
        "method": task.method,
        "tie_correction": task.tie_correction,
        "source_label": task.source_label,
        "hide_spill_over": bool(summary.title_suffix) or None,
    }
    return TableSpec(
        "markers",
        f"Markers{summary.title_suffix}",
        summary.rows,
        headers=spill_over.select_headers(HEADERS, summary.rows),
        height=height,
        click_parameters={"gene": "gene"},
        subject=[cell_type or f"all {task.label or 'types'}"],
        tools=[Button("Volcano", variant="link", changes=query)] if cell_type else [],
    )


@lru_cache(maxsize=8)
def _summarize_markers(
    result: Result, cell_type: str, plotted_names: tuple[str, ...], is_hidden: bool, max_genes: int
) -> MarkerSummary:
    """Select the markers of `cell_type`, or of every type if it is empty. `plotted_names` get a row of dots."""
    table, type_names = cards.load_output(MarkersOutput, result).marker_table, list(plotted_names)
    if cell_type:
        all_rows = table[table["label"] == cell_type]
        rows = spill_over.select_visible_rows(all_rows, is_hidden)
        genes = rows["gene"][rows["log2_fold_change"] >= MIN_LOG2_FOLD_CHANGE]
        genes = (genes if len(genes) >= MIN_PLOTTED_GENES else rows["gene"].head(MIN_PLOTTED_GENES)).head(max_genes)
    else:
        all_rows, rows = table, spill_over.select_visible_rows(table, is_hidden)
        ranks = rows.groupby("label").cumcount()
        genes = _select_specific_markers(rows, ranks, type_names, max_genes)
        rows = rows.iloc[np.argsort(ranks.to_numpy(), kind="stable")]  # every type's top gene first
    plotted_rows = table[table["gene"].isin(genes) & table["label"].isin(type_names)]
    matrices = plotted_rows.pivot(index="label", columns="gene", values=["mean", "share"])
    means, fractions = (matrices[column].loc[type_names, list(genes)] for column in ("mean", "share"))
    flagged_rows = plotted_rows[is_spill_over(plotted_rows) & (plotted_rows["log2_fold_change"] > 0)]
    return MarkerSummary(
        means,
        fractions,
        sources={(row["label"], row["gene"]): row[SOURCE_COLUMN] for row in flagged_rows.to_dict("records")},
        rows=rows,
        title_suffix=spill_over.describe_hidden_rows(all_rows, is_hidden),
        top_gene=spill_over.get_top_gene(rows),
    )


def _select_specific_markers(table: pd.DataFrame, ranks: pd.Series, type_names: list[str], max_genes: int) -> pd.Series:
    """Return the same number of upregulated, unflagged genes for each type. `ranks` are the ranks within each type.

    A gene of several types scores high in all of them, so each type prefers the genes whose mean is highest in it.
    """
    is_unspecific = (table["mean"] < table.groupby("gene")["mean"].transform("max")) | (ranks >= N_CANDIDATES_PER_TYPE)
    is_upregulated = (get_change_directions(table) > 0) & ~is_spill_over(table).to_numpy()
    # A type of nearly empty cells gets no gene. If no type has an upregulated gene, all genes are candidates.
    is_candidate = table["label"].isin(type_names) & (is_upregulated | ~is_upregulated.any())
    candidates = table.assign(is_unspecific=is_unspecific)[is_candidate].sort_values("is_unspecific", kind="stable")
    n_genes_per_type = int(np.clip(max_genes // len(type_names), 1, MAX_GENES_PER_TYPE))
    return candidates.groupby("label").head(n_genes_per_type).sort_index()["gene"].drop_duplicates()
