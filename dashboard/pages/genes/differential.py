"""The Differential expression tab: a table, volcano plot, dot plot, violins and map for two groups of cells."""

from functools import partial

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from nichelens.dashboard.components import spill_over
from nichelens.dashboard.components.spatial_cards import render_layer_badges
from nichelens.dashboard.figures.genes.dotplot import plot_dotplot
from nichelens.dashboard.figures.genes.volcano import plot_volcano
from nichelens.dashboard.framework.cards import FigureSpec, TableSpec
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Button, Node, Row
from nichelens.dashboard.framework.gene_values import get_expression_key
from nichelens.dashboard.maps.colormap import encode_groups
from nichelens.dashboard.pages.genes import cards
from nichelens.dashboard.pages.genes.comparison_controls import add_comparison_controls, render_confounding_warnings
from nichelens.dashboard.style import DOWN_COLOUR, UP_COLOUR
from nichelens.data.core.group_colours import apply_chosen_colours
from nichelens.data.core.groups import Groups
from nichelens.data.runtime.formatting import format_count
from nichelens.models.analysis.expression.group_sums import compute_means_and_fractions
from nichelens.models.analysis.expression.normalization import NormalizedLayer
from nichelens.models.analysis.spill_over.columns import SOURCE_COLUMN, is_spill_over
from nichelens.models.tasks.common.two_group_task import REPLICATE_TEST_ADVICE
from nichelens.models.tasks.differential import Differential, DifferentialOutput
from nichelens.models.tasks.lvm_de import LvmDeOutput

UPPER_WIDTHS = 0.58, 0.42  # table and volcano plot
LOWER_WIDTHS = 0.29, 0.29, 0.42  # dot plot, violins and map
DOT_PX = 15
LEGEND_PX = 26
HEADERS = {
    "gene": "Gene",
    **spill_over.SOURCE_HEADER,
    "log2_fold_change": "log2 FC",
    "score": "Score",
    "probability": "Probability",
    "q_value": "FDR",
    "share": "Detected",
    "share_reference": "In reference",
}


def render_tab(context: RequestContext) -> Node:
    task = add_comparison_controls(context)
    result = context.results.get_or_compute(task)
    if isinstance(task, Differential):
        table, layer = cards.load_output(DifferentialOutput, result).gene_table, task.layer
    else:
        table, layer = cards.load_output(LvmDeOutput, result).gene_table, "corrected"
    groups = task.get_compared_groups(context.dataset)
    expression = NormalizedLayer(context.dataset.sparse_layer(layer), groups.codes >= 0)
    is_hidden = spill_over.add_hide_switch(context, table)
    gene = cards.add_gene_control(context, spill_over.get_top_gene(table))
    title_suffix = spill_over.describe_hidden_rows(table, is_hidden)
    table = spill_over.select_visible_rows(table, is_hidden)
    warnings = render_confounding_warnings(context, task)
    upper_height, lower_height = cards.get_row_heights(context, 0.52, cards.NOTICE_PX * len(warnings))
    title = " against ".join(groups.names) + task.scope_suffix + title_suffix
    headers = spill_over.select_headers(HEADERS, table)
    table_card = TableSpec(
        "genes",
        title,
        table,
        headers=headers,
        height=upper_height,
        click_parameters={"gene": "gene"},
        subject=cards.list_contrast_parts(groups.names),
    )
    volcano_size = context.screen.get_body_width(UPPER_WIDTHS[1]), upper_height
    volcano_title = title if context.screen.is_print else "Volcano"
    enrichment_button = Button("Enrichment", variant="link", changes={"tab": "enrichment", "result": None})
    volcano = FigureSpec(
        "volcano",
        cards.format_title(context, volcano_title, layer if isinstance(task, Differential) else "lvm-DE"),
        partial(plot_volcano, table, groups.names, gene, volcano_size, context.screen.text_colour),
        height=upper_height,
        click_parameters=["gene"],
        tools=[*render_layer_badges(layer), enrichment_button],
    )
    default_colours = dict(zip(groups.names, (UP_COLOUR, DOWN_COLOUR), strict=True))
    colours = apply_chosen_colours(context.dataset, task.label, default_colours)
    lower_cards = [
        _render_dotplot(context, table, expression, groups, gene, lower_height),
        cards.render_gene_violins(context, expression, gene, groups, colours, lower_height),
        _render_map(context, expression, groups, colours, gene, lower_height),
    ]
    notes = [note for note in result.notes if not note.endswith(REPLICATE_TEST_ADVICE)]  # it is among the warnings
    return [
        *warnings,
        Row([table_card, volcano], widths=UPPER_WIDTHS),
        Row(lower_cards, widths=LOWER_WIDTHS),
        cards.render_footnote(f"{groups.sizes[0]:,} against {format_count(groups.sizes[1], 'cell')}.", *notes),
    ]


def _render_dotplot(
    context: RequestContext, table: pd.DataFrame, expression: NormalizedLayer, groups: Groups, gene: str, height: int
) -> FigureSpec:
    """Return a dot plot of as many top genes in each direction as fit into `height`."""
    dataset, n_genes = context.dataset, (height - 30) // (2 * DOT_PX)
    size = context.screen.get_body_width(LOWER_WIDTHS[0]), height + 30

    def plot_top_genes() -> go.Figure:
        ranked_genes = table["gene"].iloc[np.argsort(-table["score"], kind="stable")]
        genes = list(dict.fromkeys([*ranked_genes.head(n_genes), *ranked_genes.tail(n_genes)]))
        gene_indices = list(map(dataset.get_gene_index, genes))
        key = "dots", get_expression_key(expression), groups.fingerprint, *gene_indices
        summaries = cards.get_cached_summary(key, lambda: compute_means_and_fractions(expression, groups, gene_indices))
        means, fractions = (pd.DataFrame(values, list(groups.names), genes) for values in summaries)
        sources = {
            (groups.names[int(row["log2_fold_change"] < 0)], row["gene"]): row[SOURCE_COLUMN]
            for row in table[is_spill_over(table) & table["gene"].isin(genes)].to_dict("records")
        }
        return plot_dotplot(means, fractions, gene, size, swap_axes=True, spill_over_sources=sources)

    title = cards.format_title(context, "Top genes", expression.layer.name)
    return FigureSpec("dots", title, plot_top_genes, height=height, click_parameters=["gene"])


def _render_map(
    context: RequestContext,
    expression: NormalizedLayer,
    groups: Groups,
    colours: dict[str, str],
    gene: str,
    height: int,
) -> Node:
    """Add the map's controls, and return a map of `gene` or of the two groups."""
    colour_by = context.controls.add_select("shows", "The map shows", {"gene": "The gene", "groups": "The groups"})
    renderer = cards.MapRenderer.from_controls(context, context.controls.add_layout_select())
    if colour_by == "gene":
        return renderer.render_gene(expression, gene, height=height, width_fraction=LOWER_WIDTHS[2])
    return renderer.render_map(
        "The groups",
        encode_groups("Group", groups, colours, missing_label="neither"),
        groups.codes == 0,
        height=height - LEGEND_PX,
        width_fraction=LOWER_WIDTHS[2],
        highlight=groups.codes >= 0,
    )
