"""The buttons, options and download links of exports, which the Datasets page, Explore and Compare share."""

from functools import partial

from dash import html

from nichelens.dashboard.components.job_status import render_when_ready
from nichelens.dashboard.components.outdated_results import describe_outdated_results
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Button, Container, Node, Notice
from nichelens.data.core.dataset import Dataset
from nichelens.data.export.imputed_expression import IMPUTED_EXPRESSION_KEY, split_gene_names
from nichelens.data.runtime.memory import format_bytes
from nichelens.models.tasks.common.export_task import ExportTask
from nichelens.models.tasks.export import Export, ExportMatrixMarket
from nichelens.models.tasks.export_pseudobulk import ExportPseudobulk

IMPUTED_GENES_HELP = f"Genes with commas between. The export has their values in obsm['{IMPUTED_EXPRESSION_KEY}']."
# The values of the query parameter `export` on the Datasets page and on Compare.
H5AD_EXPORT, MTX_EXPORT, PSEUDOBULK_EXPORT = "true", "mtx", "pseudobulk"
# By task name: the text of the link after the dataset's name, and what follows the size.
DOWNLOAD_TEXTS = {
    Export.name: (".h5ad", "with all current results."),
    ExportMatrixMarket.name: ("Matrix Market, .zip", "with all current results. Extract it, and open load.R in R."),
    ExportPseudobulk.name: ("pseudobulk, .zip", "with the design and methods. Extract it, and open load.R in R."),
}


def add_export_controls(context: RequestContext, dataset: Dataset, selection: str | None = None) -> Export:
    """Return the export task. If `dataset` has imputed genes, add an input for those to include."""
    text = ""
    if dataset.get_imputed_genes():
        text = context.controls.add_gene_input(
            "export-imputed", "Imputed genes to export", help=IMPUTED_GENES_HELP, scope="imputed"
        )
    return Export(selection=selection, imputed_genes=tuple(split_gene_names(text)))


def add_dataset_export_controls(context: RequestContext, dataset: Dataset) -> ExportTask | None:
    """Add the options of the exports of a whole dataset, and return the export that the URL requests, if any."""
    requested_export, h5ad_task = context.url_state.get_text("export"), add_export_controls(context, dataset)
    if requested_export != PSEUDOBULK_EXPORT:
        return {H5AD_EXPORT: h5ad_task, MTX_EXPORT: ExportMatrixMarket()}.get(requested_export or "")
    choices = {"": dataset.label_column or "Replicate only"} | {
        name: name
        for name, column in dataset.columns.items()
        if column.kind == "category" and name != dataset.label_column
    }
    help_text = "Counts are summed by replicate, and by replicate and each group of this column."
    label = context.controls.add_select("export-by", "Pseudobulk groups", choices, help=help_text, allow_radio=False)
    return ExportPseudobulk(label=label or None)


def build_export_buttons(dataset: Dataset) -> list[Button]:
    """Return a button for each export of the whole dataset."""
    exports = (
        ("Export as .h5ad", H5AD_EXPORT, "All cells with the current results, for scanpy and squidpy"),
        ("Export for R (.mtx)", MTX_EXPORT, "All cells with the current results, for Seurat and Bioconductor"),
    )
    buttons = [
        Button(label, icon="download", tooltip=text, changes={"export": value}) for label, value, text in exports
    ]
    return [*buttons, build_pseudobulk_button(dataset)]


def build_pseudobulk_button(dataset: Dataset) -> Button:
    has_counts = dataset.has_expression and dataset.is_counts
    tooltip = "Counts summed by replicate and cell type, with the design, for edgeR and DESeq2"
    return Button(
        "Export pseudobulk",
        icon="download",
        disabled=not has_counts,
        tooltip=tooltip if has_counts else "This needs raw counts, and the dataset has none",
        changes={"export": PSEUDOBULK_EXPORT},
    )


def render_export_link(context: RequestContext, dataset: Dataset, task: ExportTask | None) -> Container:
    """Return the download link of `task`, or its progress or error. Without a task, the container is empty."""
    link = render_when_ready(context, partial(_render_link, context, dataset, task)) if task else None
    return Container(link, id="export", css_class="compact")


def _render_link(context: RequestContext, dataset: Dataset, task: ExportTask) -> Node:
    result = context.results.get_or_compute(task, dataset)
    size = format_bytes((result.directory / task.file_name).stat().st_size)
    format_name, description = DOWNLOAD_TEXTS[task.name]
    content: Node = [
        html.A(f"Download {dataset.name} ({format_name})", href=f"_download/{result.key}", download=""),
        f" {size}, {description} ",
        *(f"{message} " for message in describe_outdated_results(dataset.list_current_results(), dataset)),
        Button("Close", variant="link", changes={"export": None}),
    ]
    return Notice(content, variant="good")
