"""The Train page's tab for gene imputation, with its validation on held-out panel genes."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

import numpy as np
import pandas as pd

from nichelens.dashboard.components.maps import render_map
from nichelens.dashboard.components.reference_agreement import render_agreement_notice
from nichelens.dashboard.components.task_form import add_task_form
from nichelens.dashboard.figures.reports.imputation import plot_reliability_calibration, plot_reliability_histogram
from nichelens.dashboard.framework.cards import FigureSpec, MapCard, TableSpec
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Button, Node, Notes, Row, Statistic
from nichelens.dashboard.framework.registry import Tab
from nichelens.dashboard.maps.colormap import ColourEncoding, encode_values
from nichelens.dashboard.maps.layers import CellLayer
from nichelens.dashboard.maps.spec import MapSpec
from nichelens.dashboard.pages.train.gene_overlap import compute_gene_overlap
from nichelens.dashboard.pages.train.launching import render_training_tab
from nichelens.data.core.imputed_genes import IMPUTED_SUFFIX, ImputedGenes, open_imputed_genes
from nichelens.data.core.results import Result
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_count
from nichelens.models.analysis.expression.normalization import NormalizedLayer
from nichelens.models.imputation.output import AGREEMENT_COLUMN, MAP_CELLS, ImputeOutput
from nichelens.models.tasks.impute import Impute

CARD_HEIGHT_PX = 300
MAP_ASPECT = 1.8
RELIABLE_R = 0.3


def _render_tab(context: RequestContext) -> Node:
    return render_training_tab(context, Impute, "Impute genes", _render_report, render_form=_add_form)


def _add_form(context: RequestContext) -> Impute:
    """Add the controls. The default reference is the dissociated dataset that covers the gene panel best."""
    candidates = [
        dataset
        for dataset in context.library.list_datasets()
        if dataset.id != context.dataset.id and dataset.has_expression
    ]
    if not candidates:
        raise NichelensError("Imputation needs a reference with more genes. Add one on the Datasets page.")
    default = max(
        candidates,
        key=lambda other: (not other.is_spatial, compute_gene_overlap(context.dataset, other), other.n_genes),
    )
    names, options = {dataset.id: dataset.name for dataset in candidates}, Impute.list_options()
    help_text = next(option.help for option in options if option.name == "reference")
    reference = context.controls.add_select(
        "reference", "Reference", names, default.id, help=help_text, allow_radio=False
    )
    # The parameter `layer` persists between pages, and would replace the task's default.
    current_result = context.dataset.get_current_result(Impute.name)
    default_layer = current_result.parameters["layer"] if current_result else "raw"
    layer = context.controls.add_layer_select(("raw", "corrected"), default_layer, name="input-layer")
    return add_task_form(context, Impute, reference=reference, layer=layer)


def _render_report(context: RequestContext, result: Result) -> Node:
    output, imputed_genes = ImputeOutput.from_result(result), open_imputed_genes(result)
    context.results.used.append(result)
    validation_table = output.validation_table
    # The default is a typical gene, since the best one would flatter the fit.
    ranked_names = validation_table.sort_values("cell_r", ascending=False)["gene"].tolist()
    context.controls.add_heading("Validation")
    held_out_gene = context.controls.add_select(
        "held-out", "Held-out gene", sorted(ranked_names), ranked_names[len(ranked_names) // 2], allow_radio=False
    )
    if context.dataset.is_spatial and len(section_names := context.dataset.sections.names) > 1:
        context.controls.add_select(
            "section", "Section", {"": "All"} | {name: name for name in section_names}, allow_radio=False
        )
    calibration = FigureSpec(
        "calibration",
        "Expected and observed r of held-out panel genes",
        partial(plot_reliability_calibration, validation_table, held_out_gene),
        height=CARD_HEIGHT_PX,
        click_parameters=["held-out"],
        caption="Each gene was hidden from the dataset, imputed, and correlated with its measurement over cells.",
        hint="Click a gene to see its maps." if context.dataset.is_spatial else None,
    )
    histogram = FigureSpec(
        "reliability",
        "Expected r of the imputed genes",
        partial(plot_reliability_histogram, imputed_genes.genes["expected_r"].to_numpy()),
        height=CARD_HEIGHT_PX,
    )
    return [
        render_agreement_notice(output.reference_name, output.agreement),
        Notes([note for note in output.notes if note != output.agreement.describe()]),
        _render_statistics(output, imputed_genes),
        Row([calibration, histogram]),
        _render_held_out_maps(context, result, held_out_gene) if context.dataset.is_spatial else None,
        _render_gene_browser(context, imputed_genes),
        Row([_render_validation_table(validation_table), _render_agreement_map(context, result)]),
    ]


def _render_statistics(output: ImputeOutput, imputed_genes: ImputedGenes) -> Row:
    table, expected_r = output.validation_table, imputed_genes.genes["expected_r"]
    statistics = [
        Statistic("Imputed genes", f"{len(expected_r):,}", f"from {output.reference_name}"),
        Statistic(f"Expected r ≥ {RELIABLE_R}", f"{(expected_r >= RELIABLE_R).sum():,}", "imputed genes"),
        Statistic(
            "Held-out r by cell", f"{table['cell_r'].median():z.2f}", f"median of {format_count(len(table), 'gene')}"
        ),
    ]
    if table["map_r"].notna().any():
        detail = f"means of {MAP_CELLS} neighbours"
        statistics.append(Statistic("Held-out r as a map", f"{table['map_r'].median():z.2f}", detail))
    mean_error = (table["expected_r"] - table["cell_r"]).abs().mean()
    statistics.append(Statistic("Error of expected r", f"{mean_error:.2f}", "mean over held-out genes"))
    statistics.append(Statistic("Unlike the reference", f"{imputed_genes.is_novel.mean():.0%}", "of the cells"))
    return Row(statistics)


def _render_cell_map(
    context: RequestContext,
    name: str,
    title: str,
    encoding: ColourEncoding,
    *,
    caption: str | None = None,
    tools: Sequence[Node] = (),
) -> MapCard:
    spec = MapSpec.from_layout(
        title, context.dataset, [CellLayer(encoding)], section=context.controls.values.get("section")
    )
    return render_map(
        context,
        name,
        spec,
        height=CARD_HEIGHT_PX,
        aspect=MAP_ASPECT,
        zoom_group="imputation",
        caption=caption,
        tools=tools,
    )


def _render_held_out_maps(context: RequestContext, result: Result, gene: str) -> Row:
    dataset, output = context.dataset, ImputeOutput.from_result(result)
    table, cell_indices = output.validation_table, output.validation_cells
    row = table["gene"].tolist().index(gene)
    layer_name: Literal["raw", "corrected"] = result.parameters["layer"] if dataset.get_layers_result() else "raw"
    expression = NormalizedLayer(dataset.sparse_layer(layer_name), np.ones(dataset.n_cells, bool))
    measured_values, imputed_values = np.full((2, dataset.n_cells), np.nan, np.float32)
    measured_values[cell_indices] = expression.get_gene_values(dataset.get_gene_index(gene))[cell_indices]
    imputed_values[cell_indices] = output.validation_values[row]
    measured_map = _render_cell_map(
        context,
        "held-measured",
        f"{gene}, measured",
        encode_values(f"{gene}, {layer_name}: {expression.unit}", measured_values),
        caption=f"The validation used {len(cell_indices):,} of {format_count(dataset.n_cells, 'cell')}.",
    )
    imputed_map = _render_cell_map(
        context,
        "held-imputed",
        f"{gene}, held out and imputed",
        encode_values(f"{gene}, imputed: log normalised", imputed_values),
        caption=f"r is {table['cell_r'][row]:z.2f} by cell and {table['map_r'][row]:z.2f} as a map.",
    )
    return Row([measured_map, imputed_map])


def _render_gene_browser(context: RequestContext, imputed_genes: ImputedGenes) -> Row:
    """Render the table of all imputed genes, and the map of the one that was clicked."""
    dataset, genes = context.dataset, imputed_genes.genes
    gene_index = imputed_genes.find_gene_index(context.url_state.get_text("imputed") or "")
    gene_index = int(genes["expected_r"].argmax()) if gene_index is None else gene_index
    rows = genes.sort_values("expected_r", ascending=False).astype({"expected_r": float}).round(2)
    headers = {"name": "Gene", "id": "Id", "expected_r": "Expected r"}
    if not (genes["id"] != "").any():
        del headers["id"]
    name = genes["name"].iloc[gene_index]
    name += "" if dataset.find_gene_index(name) is None else IMPUTED_SUFFIX
    button = Button(f"Explore {name}", icon="arrow-right", page="explore", changes={"colour": "gene", "gene": name})
    table = TableSpec(
        "imputed-genes",
        "Imputed genes",
        rows,
        headers=headers,
        height=CARD_HEIGHT_PX,
        click_parameters={"imputed": "name"},
        tools=[] if dataset.is_spatial else [button],
        hint="Click a row to select that gene.",
    )
    if not dataset.is_spatial:
        return Row([table])
    label = imputed_genes.describe_gene(gene_index)
    encoding = encode_values(f"{label}: {imputed_genes.describe_scale()}", imputed_genes.get_map_values(gene_index))
    return Row([table, _render_cell_map(context, "imputed", label, encoding, tools=[button])])


def _render_validation_table(validation_table: pd.DataFrame) -> TableSpec:
    rows = validation_table.dropna(axis=1).set_index("gene").astype(float).round(2).reset_index()
    titles = {"gene": "Gene", "expected_r": "Expected r", "cell_r": "r by cell", "map_r": "r as a map"}
    return TableSpec(
        "held-out-genes",
        "Held-out panel genes",
        rows.sort_values("cell_r", ascending=False),
        headers={column: titles[column] for column in rows},
        height=CARD_HEIGHT_PX,
        click_parameters={"held-out": "gene"},
    )


def _render_agreement_map(context: RequestContext, result: Result) -> MapCard | None:
    if not context.dataset.is_spatial:
        return None
    scores = result.get_column(AGREEMENT_COLUMN).numeric_values
    encoding = encode_values("Agreement on held-out genes (r)", scores, limits=(0, 1))
    caption = "Where the agreement is low, the reference lacks similar cells, and imputed values are least certain."
    return _render_cell_map(context, "agreement", "Agreement with the reference", encoding, caption=caption)


TABS = [Tab("impute", "Imputation", _render_tab)]
