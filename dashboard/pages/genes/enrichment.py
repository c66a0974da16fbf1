"""The Enrichment tab: the gene sets that are over-represented among the genes of a comparison."""

from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np
import pandas as pd
from dash import html

from nichelens.dashboard.components.spatial_cards import render_layer_badges
from nichelens.dashboard.components.task_form import add_task_form
from nichelens.dashboard.figures.genes.enrichment import format_gene_set_name, plot_enrichment_bars
from nichelens.dashboard.framework.cards import FigureSpec, TableSpec
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Button, Container, Node, Notice, Row
from nichelens.dashboard.maps.colormap import encode_values
from nichelens.dashboard.pages.genes import cards
from nichelens.dashboard.pages.genes.comparison_controls import add_comparison_controls, render_confounding_warnings
from nichelens.dashboard.pages.genes.resources import render_missing_resource, select_resource
from nichelens.data.core.layers import SparseLayer
from nichelens.data.core.results import Result
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_count
from nichelens.models.analysis.expression.differential import FDR_THRESHOLD
from nichelens.models.analysis.expression.normalization import score_gene_set
from nichelens.models.tasks.common.spill_over_task import can_flag_spill_over
from nichelens.models.tasks.common.two_group_task import REPLICATE_TEST_ADVICE, TwoGroupOutput
from nichelens.models.tasks.compare_expression import ChangedGenes
from nichelens.models.tasks.differential import Differential
from nichelens.models.tasks.enrichment import GENE_SEPARATOR, Enrichment, EnrichmentOutput
from nichelens.models.tasks.lvm_de import LvmDe

COLUMN_WIDTHS = 0.58, 0.42  # bars and map
BAR_PX = 19
MAX_NON_SIGNIFICANT_BARS = 5
HEADERS = {
    "gene_set": "Gene set",
    "direction": "Direction",
    "fold_enrichment": "Fold enrichment",
    "n_hits": "Hits",
    "q_value": "FDR",
    "n_similar": "Similar sets",
    "genes": "Genes",
}


def render_tab(context: RequestContext) -> Node:
    if empty_state := render_missing_resource(context, "gene_sets"):
        return empty_state
    comparison, warnings = _select_comparison(context)
    task = add_task_form(
        context,
        Enrichment,
        hidden=[option.name for option in Differential.list_options()],
        result=comparison.key,
        **({} if _has_spill_over_switch(context, comparison) else {"include_spill_over": False}),
        resource=select_resource(context, "gene_sets"),
    )
    is_collapsed = context.controls.add_switch("collapse", "Collapse similar sets", True)
    output = cards.load_output(EnrichmentOutput, context.results.get_or_compute(task))
    table = output.collapsed_table if is_collapsed else output.full_table
    selected_set = _get_selected_set(context, output.full_table, default=table.iloc[0])
    is_denoised = comparison.task == LvmDe.name or comparison.parameters.get("layer") == "corrected"
    layer = context.dataset.sparse_layer("corrected" if is_denoised else "raw")
    upper_height, lower_height = cards.get_row_heights(context, 0.6, cards.NOTICE_PX * len(warnings))
    group_names = TwoGroupOutput.from_result(comparison).group_names
    title = " against ".join(group_names) or "Enriched gene sets"
    top_sets = _select_top_sets(table, (upper_height - 45) // BAR_PX)
    highlighted = selected_set["gene_set"], selected_set["direction"]
    bars = FigureSpec(
        "bars",
        cards.format_title(context, title, layer.name),
        partial(plot_enrichment_bars, top_sets, highlighted, context.screen.text_colour),
        height=upper_height,
        click_parameters=["set", "side"],
        tools=render_layer_badges(layer.name),
    )
    notes = [note for note in output.notes if not (warnings and note.endswith(REPLICATE_TEST_ADVICE))]
    return [
        *warnings,
        Row([bars, _render_score_map(context, selected_set, layer, upper_height)], widths=COLUMN_WIDTHS),
        _render_table(table, group_names, lower_height),
        cards.render_footnote(f"Grey bars have FDR ≥ {FDR_THRESHOLD}.", *notes),
    ]


def _has_spill_over_switch(context: RequestContext, comparison: Result) -> bool:
    """Return whether flagged genes can be included. Those of a comparison between conditions have no q-values."""
    return can_flag_spill_over(context.dataset) and comparison.task != ChangedGenes.name


def _select_comparison(context: RequestContext) -> tuple[Result, list[Notice]]:
    """Return the stored result that the URL names, else the comparison that the controls define, with any warnings."""
    if not (key := context.url_state.get_text("result")):
        task = add_comparison_controls(context)
        return context.results.get_or_compute(task), render_confounding_warnings(context, task)
    label = html.Span("Genes of a comparison from another page")
    button = Button("Choose groups instead", changes={"result": None})
    context.controls.add_element(Container([label, button], css_class="control"))
    if (result := context.library.get_result(key)) is None:
        raise NichelensError("The comparison in this link is no longer in the library. Choose groups instead.")
    context.results.used.append(result)
    return result, []


def _get_selected_set(context: RequestContext, table: pd.DataFrame, default: pd.Series) -> pd.Series:
    """Return the row of the gene set and direction that the URL names, else `default`."""
    name, direction = context.url_state.get_text("set"), context.url_state.get_text("side")
    rows = table[(table["gene_set"] == name) & (table["direction"] == direction)]
    return rows.iloc[0] if len(rows) else default


def _select_top_sets(table: pd.DataFrame, max_rows: int) -> pd.DataFrame:
    """Return the significant sets, taken from each direction in turn, and then a few with the next best p-values."""
    is_significant = table["q_value"] < FDR_THRESHOLD
    priorities = np.where(is_significant, table.groupby("direction").cumcount(), len(table) + table["p_value"])
    n_rows = min(max_rows, is_significant.sum() + MAX_NON_SIGNIFICANT_BARS)
    return table.iloc[np.sort(np.argsort(priorities, kind="stable")[:n_rows])]


def _render_score_map(context: RequestContext, gene_set: pd.Series, layer: SparseLayer, height: int) -> Node:
    """Add the map's controls, and return a map of each cell's score for the hits of one gene set."""
    genes = tuple(map(context.dataset.get_gene_index, gene_set["genes"].split(GENE_SEPARATOR)))
    scores = _compute_scores(layer, genes)
    return cards.MapRenderer.from_controls(context, context.controls.add_layout_select()).render_map(
        format_gene_set_name(gene_set["gene_set"]),
        encode_values(f"Mean z-score of its {format_count(len(genes), 'hit')}, {layer.name}", scores),
        np.maximum(scores, 0) ** 2,
        height=height,
        width_fraction=COLUMN_WIDTHS[1],
        tools=render_layer_badges(layer.name),
    )


@lru_cache(maxsize=8)  # every hover and zoom renders the tab again, and a set may have hundreds of hits
def _compute_scores(layer: SparseLayer, genes: tuple[int, ...]) -> np.ndarray:
    scores = score_gene_set(layer, np.array(genes))
    scores.flags.writeable = False  # so that their encoding is cached too
    return scores


def _render_table(table: pd.DataFrame, group_names: Sequence[str], height: int) -> TableSpec:
    return TableSpec(
        "gene-sets",
        f"{(table['q_value'] < FDR_THRESHOLD).sum():,} of {format_count(len(table), 'set')} at FDR < {FDR_THRESHOLD}",
        table,
        headers={column: header for column, header in HEADERS.items() if column in table},
        height=height,
        click_parameters={"set": "gene_set", "side": "direction"},
        subject=cards.list_contrast_parts(group_names) or ["gene sets"],
    )
