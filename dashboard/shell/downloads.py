"""The CSV download of a table, and the name of its file."""

from nichelens.dashboard.framework.cards import TableSpec
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.registry import ActionResponse, register_action
from nichelens.dashboard.shell.actions import STALE_PAGE_MESSAGE
from nichelens.dashboard.shell.routing import get_tab, has_dataset, render_tab
from nichelens.data.core.results import Result
from nichelens.data.export.csv import format_csv
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_file_name

# By the value of a task's option `layer` or `source`.
LAYER_SUFFIXES = {"raw": "-raw", "expression": "-raw", "corrected": "-corrected", "resolvi": "-resolvi"}


@register_action("download-table", changes_library=False)
def download_table(context: RequestContext, name: str) -> ActionResponse:
    table = render_tab(context).downloadable_tables.get(name)
    if table is None:
        raise NichelensError(STALE_PAGE_MESSAGE)
    rows = table.select_rows(context.url_state)
    file_name = _build_file_name(context, table, is_filtered=len(rows) < len(table.rows))
    return ActionResponse(download=(file_name, format_csv(rows)))


def _build_file_name(context: RequestContext, table: TableSpec, *, is_filtered: bool) -> str:
    """Name the dataset, the analysis, the table's subject and the layer. The tab must have been rendered."""
    results = [result for result in context.results.used if not result.provides.is_baseline]
    subject = table.subject or [table.title]
    parts = [
        context.dataset.name if has_dataset(context) else None,
        get_tab(context).title,
        *subject,
        *(_list_analysed_cells(results[-1], " ".join(subject)) if results else ()),
        "selection" if any(result.parameters.get("selection") for result in results) else None,
        "filtered" if is_filtered else None,
    ]
    is_denoised = has_dataset(context) and context.dataset.get_layers_result()
    stem = format_file_name(parts, "csv").removesuffix(".csv")
    return f"{stem}{_get_layer_suffix(results) if is_denoised else ''}.csv"


def _list_analysed_cells(result: Result, subject: str) -> list[str]:
    """Return the cell type to which `result` is limited or around which it looks, unless `subject` names it."""
    names = {prefix: result.parameters.get(option) for option, prefix in (("cell_type", ""), ("anchor", "around "))}
    return [f"{prefix}{name}" for prefix, name in names.items() if isinstance(name, str) and name not in subject]


def _get_layer_suffix(results: list[Result]) -> str:
    for result in reversed(results):
        if value := result.parameters.get("layer") or result.parameters.get("source"):
            return LAYER_SUFFIXES.get(value, "")
    return ""
