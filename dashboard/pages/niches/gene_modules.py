"""The Spatially variable genes tab: genes by autocorrelation, their modules, and a map of a module or gene."""

from functools import partial

import numpy as np
import pandas as pd

from nichelens.dashboard.components.spatial_cards import (
    COLUMN_WIDTHS,
    get_figure_height,
    mark_if_predicted,
    render_layer_badges,
    render_replicate_card,
    render_result_map,
    require_positions,
)
from nichelens.dashboard.components.spatial_controls import (
    add_cell_type_control,
    add_neighbourhood_controls,
    get_clicked_name,
)
from nichelens.dashboard.components.task_form import add_task_form
from nichelens.dashboard.figures.spatial.gene_modules import plot_module_heatmap
from nichelens.dashboard.framework.cards import FigureSpec, MapCard, TableSpec
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import EmptyState, Node, Notes, Row, Stack
from nichelens.dashboard.framework.gene_values import get_log_expression
from nichelens.dashboard.maps.colormap import compute_default_limits, encode_values
from nichelens.data.core.palette import assign_colours
from nichelens.data.runtime.formatting import format_count
from nichelens.models.analysis.expression.normalization import NormalizedLayer
from nichelens.models.tasks.gene_modules import GeneModules, GeneModulesOutput, format_score_column

HEADERS = {"gene": "Gene", "module": "Module", "autocorrelation": "Autocorrelation", "z_score": "Z", "q_value": "FDR"}
MAX_CAPTION_GENES = 14
# A click reports only a module, so listing `gene` clears the clicked gene.
MODULE_CLICK_PARAMETERS = "module", "gene"


@require_positions
def render_tab(context: RequestContext) -> Node:
    type_help = "Find patterns within one cell type rather than between types."
    cell_type = add_cell_type_control(context, "cell_type", "Cells", help=type_help)
    neighbourhood_options = add_neighbourhood_controls(context, GeneModules.neighbours)
    task = add_task_form(context, GeneModules, cell_type=cell_type, **neighbourhood_options)
    result = context.results.get_or_compute(task)
    output = GeneModulesOutput.from_result(result)
    gene_table, sample_table, names = output.gene_table, output.sample_table, output.module_names
    gene, table_card = get_clicked_name(context, "gene", gene_table["gene"].tolist()), _render_table(gene_table)
    if sample_table is None:
        empty_state = EmptyState("No modules", "Lower the similarity, or select more cells.")
        gene_map = _render_gene_map(context, output, gene or gene_table["gene"].iloc[0], cell_type)
        return Stack([Row([empty_state, gene_map]), Notes(output.notes), table_card])
    module_number = _get_clicked_module_number(context, len(names))
    module = names[module_number - 1]
    if gene:
        tissue_map = _render_gene_map(context, output, gene, cell_type)
    else:
        scores = result.get_column(format_score_column(module_number)).numeric_values
        tissue_map = render_result_map(
            context,
            output,
            f"Module {module}",
            encode_values(f"Module score (mean z of {output.layer} values, smoothed)", scores),
            highlight=np.isfinite(scores) if cell_type else None,
            tools=render_layer_badges(output.layer),
        )
    replicate_card = render_replicate_card(
        context,
        output,
        "Module scores",
        sample_table,
        name_column="module",
        value_column="score",
        axis_title=f"Mean module score, {output.layer}",
        colours=assign_colours(names),
        highlighted=module,
        is_fraction=False,
        click_parameters=MODULE_CLICK_PARAMETERS,
    )
    heatmap = _render_heatmap(context, output, gene_table, module_number, cell_type)
    has_several_sections = len(context.dataset.sections) > 1
    return Stack(
        [
            Row([heatmap, tissue_map], widths=COLUMN_WIDTHS),
            Notes(output.notes),
            Row([table_card, replicate_card], widths=COLUMN_WIDTHS) if has_several_sections else table_card,
        ]
    )


def _get_clicked_module_number(context: RequestContext, n_modules: int) -> int:
    """Return the module in the URL, which holds its number or its name ("2: Spp1, Cst7"). The default is 1."""
    prefix = (context.url_state.get_text("module") or "").partition(":")[0]
    return next((number for number in range(1, n_modules + 1) if str(number) == prefix), 1)


def _render_table(gene_table: pd.DataFrame) -> TableSpec:
    rows = gene_table.assign(module=gene_table["module"].astype("string").fillna(""))
    return TableSpec(
        "gene-modules", "Genes by autocorrelation", rows, headers=HEADERS, click_parameters={"gene": "gene"}, height=320
    )


def _render_heatmap(
    context: RequestContext,
    output: GeneModulesOutput,
    gene_table: pd.DataFrame,
    module_number: int,
    cell_type: str | None,
) -> FigureSpec:
    """Return the heatmap of the genes in scored modules, with a caption that lists the genes of `module_number`."""
    names = output.module_names
    numbers = gene_table.set_index("gene")["module"][output.clustered_genes]
    rows = np.flatnonzero(numbers.le(len(names)).fillna(False))
    module_by_gene = pd.Series([names[number - 1] for number in numbers.iloc[rows]], numbers.index[rows])
    similarity = output.similarity[np.ix_(rows, rows)]
    genes = gene_table["gene"][gene_table["module"].eq(module_number).fillna(False)]
    n_omitted = len(genes) - MAX_CAPTION_GENES
    gene_list = ", ".join(genes[:MAX_CAPTION_GENES]) + (f" and {n_omitted} more" if n_omitted > 0 else "")
    title = f"{format_count(len(names), 'module')} of {format_count(len(rows), 'gene')}" + (
        f" in {cell_type}" if cell_type else ""
    )
    title += f" ({output.layer})" if context.screen.is_print else ""  # an exported figure has no badge
    return FigureSpec(
        "modules",
        mark_if_predicted(title, output),
        partial(plot_module_heatmap, similarity, module_by_gene, assign_colours(names), names[module_number - 1]),
        height=get_figure_height(context),
        click_parameters=MODULE_CLICK_PARAMETERS,
        tools=render_layer_badges(output.layer),
        caption=f"Module {module_number}: {gene_list}.",
        hint="Click a row to see its module.",
    )


def _render_gene_map(context: RequestContext, output: GeneModulesOutput, gene: str, cell_type: str | None) -> MapCard:
    """Return a map of `gene` in the cells of `cell_type`, or in all cells."""
    dataset, layer = context.dataset, output.layer
    expression = NormalizedLayer(dataset.sparse_layer(layer), np.ones(dataset.n_cells, bool))
    values = get_log_expression(expression, dataset.get_gene_index(gene))
    title, legend_title, cell_mask = gene, f"{layer.capitalize()}, {expression.unit}", None
    if cell_type is None:
        encoding = encode_values(legend_title, values)
    else:
        labels = dataset.get_labels(output.label_column)
        title, cell_mask = f"{gene} in {cell_type}", labels.codes == labels.names.index(cell_type)
        encoding = encode_values(legend_title, values, limits=compute_default_limits(values[cell_mask]))
        encoding = encoding.restrict_to_cells(cell_mask)
    return render_result_map(
        context,
        output,
        title,
        encoding,
        highlight=cell_mask,
        reset_parameters=["gene"],
        tools=render_layer_badges(layer),
    )
