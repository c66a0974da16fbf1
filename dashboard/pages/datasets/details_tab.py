"""The Details tab: one dataset's summary, results, metadata columns and history, with the actions that edit them."""

from dataclasses import replace
from typing import TypedDict

from dash import html

from nichelens.dashboard.components.export_controls import (
    add_dataset_export_controls,
    build_export_buttons,
    render_export_link,
)
from nichelens.dashboard.components.job_status import format_duration
from nichelens.dashboard.components.outdated_results import render_outdated_badge
from nichelens.dashboard.framework.cards import Card
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.edit_actions import edit_action
from nichelens.dashboard.framework.edit_messages import describe_dependent_pins, get_result_title
from nichelens.dashboard.framework.elements import Button, Container, EmptyState, Node, Row, UrlUpdate
from nichelens.dashboard.pages.datasets.file_picker import render_table_picker
from nichelens.dashboard.pages.datasets.history import render_history_card
from nichelens.dashboard.pages.datasets.import_tab import OPEN_IMPORT_TAB
from nichelens.dashboard.pages.datasets.metadata_join import JOIN_HELP, render_join_card
from nichelens.dashboard.pages.datasets.settings_form import render_settings_form
from nichelens.dashboard.pages.datasets.summary import (
    describe_size,
    format_timestamp,
    get_task_title,
    render_summary,
    sample_dataset,
)
from nichelens.dashboard.pages.datasets.transfers import JOIN_TARGET
from nichelens.data.core.dataset import Dataset
from nichelens.data.core.layout_verdicts import VERDICT_PREFIX
from nichelens.data.core.outdated import get_import_note
from nichelens.data.core.results import Result
from nichelens.data.core.standard_outputs import LayoutOutput
from nichelens.data.editing.columns import convert_column_kind, list_metadata_columns, propose_column_deletion
from nichelens.data.editing.settings import discard_current_fit
from nichelens.data.editing.transactions import KIND_TITLES, Proposal, ReviewCallback, commit_edit
from nichelens.data.readers.common.raw_dataset import WARNING_PREFIX, strip_warning_prefix
from nichelens.data.runtime.errors import NichelensError


class ColumnRequest(TypedDict):
    """The argument of a column's buttons. The fingerprint detects a concurrent edit."""

    dataset: str
    column: str
    fingerprint: str


class FitRequest(TypedDict):
    """The argument of a fit's Discard button. The key detects a fit that has been replaced."""

    dataset: str
    task: str
    key: str


def render_details_tab(context: RequestContext) -> Node:
    names_by_id = {dataset.id: dataset.name for dataset in context.library.list_datasets()}
    if not names_by_id:
        add_button = Button("Add a dataset", variant="primary", changes=OPEN_IMPORT_TAB)
        return EmptyState("No datasets yet", "Import a dataset first.", add_button)
    if (requested_id := _find_requested_dataset_id(context)) is None:
        library_button = Button("Open the library", variant="primary", url="datasets")
        text = "If it was deleted, you can restore it from the trash, below the library."
        return EmptyState("This dataset is not in the library", text, library_button)
    dataset_id = context.controls.add_select("dataset", "Dataset", names_by_id, requested_id)
    dataset = context.library.dataset(dataset_id)
    context.controls.add_element(Container(build_export_buttons(dataset), id="exports", css_class="wide-buttons mb-2"))
    export_task = add_dataset_export_controls(context, dataset)
    context.controls.add_heading("Settings")
    context.controls.add_element(render_settings_form(dataset))
    context.controls.add_element(_render_dataset_buttons(dataset))
    url_state = context.url_state
    if url_state.get_text("picking") == JOIN_TARGET:
        return render_table_picker(context, JOIN_TARGET, "Join metadata", JOIN_HELP)
    qc_sample = sample_dataset(dataset)
    join_card = render_join_card(context, dataset) if url_state.get_text(JOIN_TARGET) else None
    return [
        UrlUpdate({"dataset": dataset.id}),  # the back button must not open whichever dataset is the first by then
        Container(join_card, id="join"),
        render_export_link(context, dataset, export_task),
        *render_summary(qc_sample, _get_properties(dataset), _list_import_notes(dataset), "Import summary"),
        Row([_render_results_card(dataset), _render_columns_card(dataset)], widths=(4, 5)),
        render_history_card(dataset),
    ]


def _find_requested_dataset_id(context: RequestContext) -> str | None:
    """Return the id of the dataset in the URL, which may give its name instead, or None if there is no such dataset."""
    try:
        return context.dataset.id
    except NichelensError:
        return None


def _get_properties(dataset: Dataset) -> dict[str, str]:
    properties = {
        "Format": dataset.manifest.source_format or "none",
        "Size": describe_size(dataset),
        "Imported": format_timestamp(dataset.manifest.added_at),
    }
    if dataset.cell_filter:
        properties["Filter"] = dataset.describe_filter()
    if dataset.layout_kinds:
        layout = dataset.layout()
        properties["Coordinates"] = f"{layout.kind}, in {layout.unit or 'an unknown unit'}"
    if (result := dataset.get_layout_result()) and (verdict := LayoutOutput.from_result(result).verdict):
        properties[VERDICT_PREFIX] = verdict.level
    return properties


def _list_import_notes(dataset: Dataset) -> list[str]:
    # The import's warnings become plain notes, because later edits may have resolved them.
    notes = [strip_warning_prefix(note) for note in dataset.manifest.notes]
    if outdated_note := get_import_note(dataset):
        notes.append(f"{WARNING_PREFIX}{outdated_note}")
    return notes


def _render_dataset_buttons(dataset: Dataset) -> Node:
    question = f"Move {dataset.name} to the trash? You can restore it from there, with its results."
    buttons = [
        Button("Join metadata", icon="table", tooltip=JOIN_HELP, changes={"picking": JOIN_TARGET}),
        Button(
            "Delete", icon="trash", variant="danger", action="delete-dataset", argument=dataset.id, confirm=question
        ),
    ]
    return Container(buttons, css_class="wide-buttons separated")


def _render_results_card(dataset: Dataset) -> Card:
    rows = [_render_result_row(dataset, result) for result in dataset.list_current_results()]
    placeholder = html.Li("None yet. Fits, commands and 'Save to dataset' add results here.", className="muted")
    result_list = Container(rows or [placeholder], tag="Ul", css_class="file-list short", id="results-list")
    return Card("results", "Current results", result_list)


def _render_result_row(dataset: Dataset, result: Result) -> Node:
    metadata = result.metadata
    cells: list[Node] = [
        html.Span(get_task_title(result.task), className="file-name"),
        html.Small(
            f"{format_timestamp(metadata.finished_at)} · {format_duration(metadata.duration_s)}", className="muted"
        ),
        render_outdated_badge(result, dataset),
    ]
    if result.provides.is_model:
        request = FitRequest(dataset=dataset.id, task=result.task, key=result.key)
        tooltip = f"Discard {get_result_title(result.task)}"
        cells.append(Button("", icon="trash", variant="link", tooltip=tooltip, action="discard-fit", argument=request))
    return Container(cells, tag="Li", tooltip=metadata.methods)


def _render_columns_card(dataset: Dataset) -> Card:
    rows = [_render_column_row(dataset, name) for name in list_metadata_columns(dataset)]
    placeholder = html.Li("None. Join a table to add cell types or a study design.", className="muted")
    column_list = Container(rows or [placeholder], tag="Ul", css_class="file-list short", id="columns-list")
    return Card("columns", "Metadata columns", column_list)


def _render_column_row(dataset: Dataset, name: str) -> Node:
    column = dataset.get_column(name)
    request = ColumnRequest(dataset=dataset.id, column=name, fingerprint=column.fingerprint)
    other_kind = "numbers" if column.kind == "category" else "categories"
    roles = [role for role, role_column in dataset.roles.to_dict().items() if role_column == name]
    buttons = [
        Button("", icon=icon, variant="link", tooltip=tooltip, action=action, argument=request)
        for icon, tooltip, action in (
            ("arrow-left-right", f"Treat {name} as {other_kind}", "change-column-kind"),
            ("trash", f"Delete {name}", "delete-column"),
        )
    ]
    origins = ["model-labelled"] if dataset.column_entries[name].provenance else []
    description = html.Small(" · ".join([*roles, *origins, KIND_TITLES[column.kind]]), className="muted")
    return Container([html.Span(name, className="file-name", title=name), description, *buttons], tag="Li")


def _validate_column_unchanged(dataset: Dataset, request: ColumnRequest) -> None:
    column = dataset.columns.get(request["column"])
    if column is None or column.fingerprint != request["fingerprint"]:
        raise NichelensError(
            f"Nothing was changed: the column {request['column']!r} was edited or deleted in another tab or by "
            "someone else. Reload the page."
        )


@edit_action("change-column-kind")
def change_column_kind(context: RequestContext, request: ColumnRequest, review: ReviewCallback) -> None:
    def propose_edit(latest: Dataset) -> Proposal:
        _validate_column_unchanged(latest, request)
        name = request["column"]
        return Proposal(convert_column_kind(latest, name, categorical=latest.get_column(name).kind != "category"))

    commit_edit(context.library.dataset(request["dataset"]), propose_edit, review)


@edit_action("delete-column")
def delete_column(context: RequestContext, request: ColumnRequest, review: ReviewCallback) -> None:
    def propose_edit(latest: Dataset) -> Proposal:
        _validate_column_unchanged(latest, request)
        proposal = propose_column_deletion(latest, request["column"])
        return replace(proposal, warnings=[*proposal.warnings, *describe_dependent_pins(latest, request["column"])])

    commit_edit(context.library.dataset(request["dataset"]), propose_edit, review)


@edit_action("discard-fit")
def discard_fit(context: RequestContext, request: FitRequest, review: ReviewCallback) -> None:
    def propose_edit(latest: Dataset) -> Proposal:
        if latest.manifest.current_results.get(request["task"]) != request["key"]:
            raise NichelensError("Nothing was changed: that fit has been replaced or dropped. Reload the page.")
        return Proposal(discard_current_fit(latest, request["task"]))

    commit_edit(context.library.dataset(request["dataset"]), propose_edit, review)
