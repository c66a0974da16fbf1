"""The Gene symbols tab, and the notice that leads to it from a dataset whose genes are named by ids."""

from typing import Any

from dash import Dash, html

from nichelens.dashboard.access.settings import ServerSettings
from nichelens.dashboard.framework.cards import TableSpec
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.edit_actions import edit_action
from nichelens.dashboard.framework.elements import Button, Container, FileUpload, Node, Notice
from nichelens.dashboard.framework.file_uploads import decode_upload, register_upload_action
from nichelens.dashboard.framework.registry import ActionResponse
from nichelens.dashboard.framework.url_state import UNPIN_RESULTS
from nichelens.data.core.dataset import Dataset
from nichelens.data.editing.gene_symbols import add_gene_symbols, read_symbol_table
from nichelens.data.editing.transactions import ReviewCallback
from nichelens.data.runtime.formatting import format_count

UPLOAD_ID = "symbol-upload"
BUNDLED_HELP = "For Ensembl and FlyBase ids of human, mouse, rat, zebrafish and fly."
UPLOAD_HELP = "For other species: a CSV, TSV or .xlsx file with a column of ids and a column of symbols."


def register_callbacks(app: Dash, settings: ServerSettings) -> None:
    register_upload_action(app, UPLOAD_ID, "add-symbols")


def render_symbols_tab(context: RequestContext) -> Node:
    dataset, controls = context.dataset, context.controls
    controls.add_heading("From the bundled table")
    controls.add_element([html.P(BUNDLED_HELP, className="muted"), _render_add_button(dataset)])
    controls.add_heading("From your own table")
    upload = FileUpload(html.Button("Choose a file", className="btn btn-sm btn-quiet"), id=UPLOAD_ID)
    controls.add_element([html.P(UPLOAD_HELP, className="muted"), upload])
    headers = {"name": "Shown as", "symbol": "Symbol", "id": "Id"}
    return TableSpec("genes", "Genes", dataset.genes, headers=headers)


def render_symbols_notice(dataset: Dataset) -> Container | None:
    """Return an offer to add symbols if the bundled table has them for most genes."""
    count = dataset.gene_lookup.n_resolvable if dataset.has_expression else 0
    if 2 * count <= dataset.n_genes:
        return None
    text = f"{format_count(count, 'gene')} of {dataset.name} can be named by symbol instead of id."
    return Container(Notice([f"{text} ", _render_add_button(dataset, is_link=True)]), id="symbols-notice")


def _render_add_button(dataset: Dataset, *, is_link: bool = False) -> Button:
    is_complete = not dataset.gene_lookup.n_resolvable
    return Button(
        "Add symbols",
        variant="link" if is_link else "primary",
        css_class="py-0" if is_link else None,
        disabled=is_complete,
        disabled_reason="No gene is named by an id that the bundled table knows.",
        action="add-symbols",
    )


@edit_action("add-symbols")
def add_symbols(context: RequestContext, upload: dict[str, Any] | None, review: ReviewCallback) -> ActionResponse:
    """Add the bundled symbols, or those of an `upload`, which has a file's `name` and its `contents` as a data URL."""
    table = read_symbol_table(decode_upload(upload), upload["name"]) if upload else None
    add_gene_symbols(context.dataset, table, review=review)
    return ActionResponse(changes={**UNPIN_RESULTS, "chosen": None})  # the linked clusters are named by ids
