"""The tabs that each display one kind of comparison: a summary figure, the selected row and the table of tests."""

from functools import partial

import numpy as np
import pandas as pd

from nichelens.dashboard.components import spill_over
from nichelens.dashboard.components.export_controls import (
    PSEUDOBULK_EXPORT,
    build_pseudobulk_button,
    render_export_link,
)
from nichelens.dashboard.components.plotted_groups import MAX_UNPAGED_GROUPS
from nichelens.dashboard.figures.compare.effects import (
    MAX_MATRIX_TYPES,
    plot_beeswarm,
    plot_forest,
    plot_pair_matrix,
    plot_volcano,
)
from nichelens.dashboard.figures.compare.replicates import plot_stacked_fractions
from nichelens.dashboard.framework.cards import FigureSpec
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Button, Container, Node
from nichelens.dashboard.framework.registry import ActionResponse, register_action
from nichelens.dashboard.pages.compare.cell_encodings import get_niche_result
from nichelens.dashboard.pages.compare.design_controls import (
    TaskOptions,
    add_cell_type_control,
    add_comparison_form,
    add_design_controls,
    get_cell_type_names,
)
from nichelens.dashboard.pages.compare.detail import render_details
from nichelens.dashboard.pages.compare.loading import LoadedComparison, get_selected_row, load_comparison
from nichelens.dashboard.pages.compare.tab_layout import (
    TABLE_TITLE,
    get_main_figure_height,
    render_summary,
    render_tab_body,
)
from nichelens.data.core.group_colours import get_column_colours, get_result_colours
from nichelens.data.resources.store import ResourceStore
from nichelens.data.runtime.formatting import format_count
from nichelens.models.analysis.comparison.result import FDR_THRESHOLD
from nichelens.models.analysis.spill_over.columns import is_spill_over
from nichelens.models.tasks.common.comparison import DesignTask
from nichelens.models.tasks.compare_abundance import CompareComposition, CompareMilo
from nichelens.models.tasks.compare_expression import ChangedGenes, CompareExpression
from nichelens.models.tasks.compare_ligand_receptor import CompareLigandReceptor
from nichelens.models.tasks.compare_spatial import CompareColocalization, CompareNeighbourhood, CompareNiches
from nichelens.models.tasks.export_pseudobulk import ExportPseudobulk

FOREST_ROW_PX, FOREST_AXIS_PX = 18, 60
BEESWARM_ROW_PX = 13
MIN_DEFAULT_ANCHOR_CELLS = 30  # in every replicate, for a cell type to be the Neighbourhood tab's default
UNTESTED_LEGEND = "Effects only, without p-values."
SPILL_OVER_LEGEND = "Hollow: flagged as spill-over from another cell type."


def render_composition_tab(context: RequestContext) -> Node:
    options = add_design_controls(context)
    options["relative_to"] = add_cell_type_control(
        context,
        options,
        "relative_to",
        "Relative to",
        none_label="The median cell type",
        help="Fractions sum to one, so abundance is measured relative to a cell type that is assumed not to change.",
    )
    task = add_comparison_form(context, CompareComposition, options)
    comparison = load_comparison(context.results.get_or_compute(task))
    colours = get_column_colours(context.dataset, comparison.output.label_column)
    fractions_card = render_fractions(comparison, "Cell types in each replicate", colours)
    return render_forest_tab(context, task, comparison, "Abundance", fractions_card)


def render_expression_tab(context: RequestContext) -> Node:
    options = add_design_controls(context) | spill_over.add_source_control(context)
    task = add_comparison_form(context, CompareExpression, options | {"cell_type": None})
    comparison = load_comparison(context.results.get_or_compute(task))
    gene_counts = _count_changed_genes(comparison.tests)
    type_labels = {
        name: f"{name} ({format_count(count, 'gene')})" if count else name for name, count in gene_counts.items()
    }
    cell_type = context.controls.add_select("expressed_in", "Cell type", type_labels)
    genes = comparison.tests[comparison.tests["label"] == cell_type]
    has_all_types = context.controls.add_switch("all_types", "All cell types in the table")
    table_rows = comparison.tests if has_all_types else genes
    is_hidden = spill_over.add_hide_switch(context, table_rows)
    title_suffix, genes = (
        spill_over.describe_hidden_rows(genes, is_hidden),
        spill_over.select_visible_rows(genes, is_hidden),
    )
    selected_row = get_selected_row(context, comparison, genes)
    spill_over_legends = [SPILL_OVER_LEGEND] if is_spill_over(genes).any() else []
    enrichment_button = Button(
        "Enrichment",
        icon="arrow-right",
        tooltip="Test the significant genes for gene set enrichment",
        action="enrich-changed-genes",
        argument={"comparison": comparison.result.key, "cell_type": cell_type},
    )
    summary = render_summary(
        context,
        task,
        genes,
        title=f"{cell_type}, {comparison.contrast_description}{title_suffix}",
        plot=partial(plot_volcano, genes, selected_row["name"], comparison.kind.effect_title),
        caption=" ".join([_describe_colours(genes), *spill_over_legends]),
        tools=[enrichment_button] if gene_counts[cell_type] else [],
    )
    details = render_details(context, task, comparison, selected_row)
    context.controls.add_element(Container(build_pseudobulk_button(context.dataset), css_class="wide-buttons"))
    body = render_tab_body(
        context,
        task,
        comparison,
        summary,
        details,
        table_rows=spill_over.select_visible_rows(table_rows, is_hidden),
        table_title=(TABLE_TITLE if has_all_types else f"Results in {cell_type}")
        + spill_over.describe_hidden_rows(table_rows, is_hidden),
        subject=None if has_all_types else cell_type,
    )
    if context.url_state.get_text("export") != PSEUDOBULK_EXPORT:
        return body
    export_task = task.derive_task(ExportPseudobulk, order=task.groups or task.order)
    return [render_export_link(context, context.dataset, export_task), *body]


@register_action("enrich-changed-genes", changes_library=False)
def open_gene_set_enrichment(context: RequestContext, argument: dict[str, str]) -> ActionResponse:
    """Store the genes of one cell type in a pseudobulk DE result, and open their enrichment on the Genes page."""
    task = ChangedGenes(comparison=argument["comparison"], cell_type=argument["cell_type"])
    changes = {"tab": "enrichment", "result": context.results.get_or_compute(task).key}
    return ActionResponse(redirect=context.url_state.with_page("genes").with_changes(changes))


def render_colocalization_tab(context: RequestContext) -> Node:
    task = add_comparison_form(context, CompareColocalization, add_design_controls(context))
    comparison = load_comparison(context.results.get_or_compute(task))
    tests, selected_row = comparison.tests, get_selected_row(context, comparison)
    caption = UNTESTED_LEGEND
    if comparison.output.is_tested:
        caption = f"Dots: FDR < {FDR_THRESHOLD}, hollow if the abundance of either cell type also changed."
    caption += " Grey pairs are too rare to compare."
    if (n_types := len({*tests["a"], *tests["b"]})) > MAX_MATRIX_TYPES:
        caption += f" Of {format_count(n_types, 'cell type')}, those in the most significant pairs are shown."
    plot = partial(
        plot_pair_matrix, tests, selected_row["name"], comparison.kind.effect_title, context.screen.text_colour
    )
    title = f"Colocalization, {comparison.contrast_description}"
    summary = render_summary(context, task, tests, title=title, plot=plot, caption=caption)
    return render_tab_body(context, task, comparison, summary, render_details(context, task, comparison, selected_row))


def render_neighbourhood_tab(context: RequestContext) -> Node:
    options = add_design_controls(context)
    type_names = get_cell_type_names(context, options)
    anchor_type = context.controls.add_select("around", "Around", type_names, _suggest_anchor_type(context, options))
    task = add_comparison_form(context, CompareNeighbourhood, options | {"cell_type": anchor_type, "regions": None})
    comparison = load_comparison(context.results.get_or_compute(task))
    title, colours = f"Neighbours of {anchor_type}", get_column_colours(context.dataset, comparison.output.label_column)
    fractions_card = render_fractions(comparison, f"{title} in each replicate", colours)
    return render_forest_tab(context, task, comparison, title, fractions_card, row_suffix=f" around {anchor_type}")


def render_niches_tab(context: RequestContext) -> Node:
    options = add_design_controls(context)
    options["anchor"] = add_cell_type_control(context, options, "anchor", "Around", none_label="All cells")
    task = add_comparison_form(context, CompareNiches, options)
    comparison = load_comparison(context.results.get_or_compute(task))
    colours = get_result_colours(context.dataset, get_niche_result(context, comparison.result))
    fractions_card = render_fractions(comparison, "Niches in each replicate", colours)
    return render_forest_tab(context, task, comparison, "Niches", fractions_card)


def render_ligand_receptor_tab(context: RequestContext) -> Node:
    options, store = add_design_controls(context), ResourceStore(context.library)
    default_id = store.resolve_resource("pairs", context.dataset).id
    resource_names = {resource.id: resource.name for resource in store.list_resources("pairs")}
    resource_id = context.controls.add_select("resource", "Ligand-receptor pairs", resource_names, default_id)
    options["resource"] = None if resource_id == default_id else resource_id
    # `layer` persists between pages, so this test follows it only in links with raw defaults.
    default_layer = None if context.results.prefers_denoised else context.url_state.get_text("layer")
    options["layer"] = context.controls.add_layer_select(
        ("raw", "corrected"), default_layer or "raw", name="tested-layer"
    )
    task = add_comparison_form(context, CompareLigandReceptor, options)
    comparison = load_comparison(context.results.get_or_compute(task))
    return render_forest_tab(context, task, comparison, "Cell-cell communication")


def render_milo_tab(context: RequestContext) -> Node:
    options = add_design_controls(context)
    if not context.dataset.get_current_result("denoise"):
        options["source"] = "expression"  # there is no latent space to offer
    task = add_comparison_form(context, CompareMilo, options)
    comparison = load_comparison(context.results.get_or_compute(task))
    tests, selected_row = comparison.tests, get_selected_row(context, comparison)
    max_rows = (get_main_figure_height(context, task) - FOREST_AXIS_PX) // BEESWARM_ROW_PX
    if context.screen.is_print:  # a file has no window to fit, and no click that shows another type
        max_rows = max(max_rows, MAX_UNPAGED_GROUPS)
    type_names = list(dict.fromkeys([selected_row["label"], *tests["label"].unique()]))  # by significance
    plotted_tests, omission_note = tests[tests["label"].isin(type_names[:max_rows])], ""
    title = f"Differential abundance (Milo), {comparison.contrast_description}"
    if len(type_names) > max_rows:
        title += f": {max_rows} of {format_count(len(type_names), 'type')}"  # an exported figure has no caption
        omission_note = f" Of {format_count(len(type_names), 'type')}, the {max_rows} most significant are shown."
    summary = render_summary(
        context,
        task,
        tests,
        title=title,
        plot=partial(plot_beeswarm, plotted_tests, selected_row["name"], comparison.kind.effect_title),
        caption=(
            f"Each point is a cell state: a neighbourhood of {task.neighbours} cells with similar expression. "
            f"{_describe_colours(tests)}{omission_note}"
        ),
    )
    return render_tab_body(context, task, comparison, summary, render_details(context, task, comparison, selected_row))


def _describe_colours(tests: pd.DataFrame) -> str:
    return f"Coloured: FDR < {FDR_THRESHOLD}." if tests["p_value"].notna().any() else UNTESTED_LEGEND


def _count_changed_genes(tests: pd.DataFrame) -> pd.Series:
    """Return the number of significant genes without a spill-over flag in each cell type, in descending order."""
    is_changed = (tests["q_value"] < FDR_THRESHOLD) & ~is_spill_over(tests)
    return is_changed.groupby(tests["label"], sort=False).sum().sort_values(ascending=False, kind="stable")


def _suggest_anchor_type(context: RequestContext, design_options: TaskOptions) -> str:
    """Return the cell type with the most significant change in abundance among those common in every replicate."""
    # A separate context keeps this result, which is not displayed, out of a pin's methods text.
    results = context.derive_context().results
    task = CompareComposition(**design_options, selection=context.selection)
    composition = load_comparison(results.get_or_compute(task, context.dataset))
    min_cell_counts = np.nan_to_num(composition.values * composition.units["n_cells"].to_numpy()).min(axis=1)
    return composition.tests["label"].iloc[np.minimum(min_cell_counts, MIN_DEFAULT_ANCHOR_CELLS).argmax()]


def render_forest_tab(
    context: RequestContext,
    task: DesignTask,
    comparison: LoadedComparison,
    title: str,
    extra_card: FigureSpec | None = None,
    *,
    row_suffix: str = "",
) -> Node:
    """Return a tab whose summary is a forest plot of the top rows. `row_suffix` follows the selected row's name."""
    tests, selected_row = comparison.tests, get_selected_row(context, comparison)
    fitted_rows = tests[tests["effect"].notna()]
    max_rows = (get_main_figure_height(context, task) - FOREST_AXIS_PX) // FOREST_ROW_PX
    visible_rows = pd.concat([fitted_rows[:max_rows], fitted_rows.loc[[selected_row.name]]]).drop_duplicates("name")
    sentences = []
    if len(fitted_rows) > len(visible_rows):
        sentences.append(f"The top {len(visible_rows)} of {len(fitted_rows):,}.")
    if visible_rows["ci_low"].notna().any():
        sentences.append("Lines: 95% confidence intervals.")
    sentences.append(_describe_colours(tests))
    if "abundance_changed" in tests:
        sentences.append("Hollow: abundance also changed.")
    summary = render_summary(
        context,
        task,
        tests,
        title=f"{title}, {comparison.contrast_description}",
        plot=partial(plot_forest, visible_rows, selected_row["name"], comparison.kind.effect_title),
        caption=" ".join(sentences),
    )
    details = render_details(context, task, comparison, selected_row, title=selected_row["name"] + row_suffix)
    extra_cards = [extra_card] if extra_card else []
    return render_tab_body(context, task, comparison, summary, details, extra_cards=extra_cards, subject=title)


def render_fractions(comparison: LoadedComparison, title: str, colours: dict[str, str]) -> FigureSpec:
    """Return a card with one stacked bar of the comparison's values per replicate."""
    plot = partial(plot_stacked_fractions, comparison.units, comparison.values, list(comparison.tests["name"]), colours)
    return FigureSpec("shares", title, plot, click_parameters=["pick"])
