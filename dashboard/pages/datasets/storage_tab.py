"""The Storage tab: disk usage, corrupt entries, and the removal of old results, exports, uploads and selections."""

import shutil
import time
from collections.abc import Sequence

from dash import html

from nichelens.dashboard.framework.cards import Card
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Badge, Button, Container, Node, Notice, Row, Stack, Statistic
from nichelens.dashboard.framework.registry import ActionResponse, register_action
from nichelens.dashboard.pages.datasets.summary import get_task_title, render_plain_table
from nichelens.data.core.dataset import Dataset
from nichelens.data.maintenance.housekeeping import remove_orphaned_files
from nichelens.data.maintenance.integrity import find_corrupt_entries
from nichelens.data.maintenance.stored_results import ProtectionReason, StoredResult
from nichelens.data.maintenance.uploads import Upload, list_uploads
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_count
from nichelens.data.runtime.memory import format_bytes
from nichelens.data.store.filesystem import get_directory_size
from nichelens.models.maintenance.retention import StorageInventory, remove_old_selections

MAX_TABLE_ROWS = 50
LOW_SPACE_BYTES = 2 * 10**9  # below this much free space, the tab shows a warning
AGE_CHOICES = {"0": "Any age", "1": "Older than a day", "7": "Older than a week", "30": "Older than a month"}
PROTECTION_LABELS: dict[ProtectionReason, str] = {
    "current": "Current",
    "pinned": "Pinned",
    "dependency": "Dependency",
    "undoable": "Kept for undo",
}
PROTECTION_NOTE = "Nothing is removed that a current result, a pin, an undo or an unfinished job needs."
EXPIRY_NOTE = "Exports expire after one day. Uploads are removed once they are imported, or after two days."
RESULT_REMOVAL_NOTE = "A link to a removed result shows the current result instead. It is recomputed on request."
SELECTION_REMOVAL_NOTE = (
    "Nobody has opened them within that time or within the last day. A link to a removed selection stops working."
)


def render_storage_tab(context: RequestContext) -> Node:
    library = context.library
    inventory = StorageInventory(library)
    min_age_days = float(context.controls.add_select("age", "Age", AGE_CHOICES))
    notices = [Notice(entry.message, variant="bad") for entry in find_corrupt_entries(library)]
    try:
        results = inventory.results
    except NichelensError:  # a corrupt story or manifest may protect any result
        return [*notices, Notice("Nothing is removed until the server's administrator has restored or repaired it.")]
    free_bytes = shutil.disk_usage(library.directory).free
    if free_bytes < LOW_SPACE_BYTES:
        notices.append(Notice("The disk is nearly full, so imports and fits may fail.", variant="warning"))
    _add_removal_buttons(context, inventory, min_age_days)
    datasets = library.list_datasets()
    dataset_sizes = {dataset.id: get_directory_size(dataset.directory) for dataset in datasets}
    upload_sizes = {upload: upload.get_size() for upload in list_uploads(library)}
    exports = [result for result in results if result.provides.is_download]
    analyses = [result for result in results if not result.provides.is_download]
    statistics = [
        Statistic("Library", format_bytes(get_directory_size(library.directory)), f"{format_bytes(free_bytes)} free"),
        _render_total("Datasets", list(dataset_sizes.values()), "in the library"),
        _render_total("Results", _list_sizes(analyses), "stored"),
        _render_total("Old results", _list_sizes(inventory.find_old_results(min_age_days)), "can be removed"),
        _render_total("Exports", _list_sizes(exports), "stored"),
        _render_total("Uploads", list(upload_sizes.values()), "stored"),
        _render_total("Selections", [selection.n_bytes for selection in inventory.selections], "stored"),
        Statistic("Trash", format_bytes(get_directory_size(library.paths.trash)), "deleted datasets"),
    ]
    uploads_card = _render_uploads_card(inventory, upload_sizes) if context.user.can_edit else None
    left_column = Stack([_render_datasets_card(datasets, dataset_sizes, analyses), uploads_card])
    return [
        Container(notices, css_class="stack", id="storage-notices"),
        Container(statistics, id="storage-statistics"),
        Container(Row([left_column, _render_results_card(datasets, results)]), id="storage-tables"),
    ]


def _list_sizes(results: Sequence[StoredResult]) -> list[int]:
    return [result.n_bytes for result in results]


def _render_total(title: str, sizes: list[int], detail: str) -> Statistic:
    return Statistic(title, format_bytes(sum(sizes)), f"{len(sizes):,} {detail}")


def _add_removal_buttons(context: RequestContext, inventory: StorageInventory, min_age_days: float) -> None:
    def add_button(noun: str, sizes: list[int], note: str, action: str, argument: object) -> None:
        label = f"Remove {format_count(len(sizes), noun)}"
        question = f"{label} ({format_bytes(sum(sizes))})? {note}"
        button = Button(
            label,
            icon="trash",
            variant="danger",
            disabled=not sizes,
            disabled_reason=f"There is no {noun} of this age that can be removed.",
            action=action,
            argument=argument,
            confirm=question,
        )
        context.controls.add_element(Container(button, css_class="mb-2"))

    for noun, results, note in (
        ("old result", inventory.find_old_results(min_age_days), RESULT_REMOVAL_NOTE),
        ("export", inventory.find_old_exports(min_age_days), "They can be exported again."),
    ):
        add_button(noun, _list_sizes(results), note, "remove-results", [result.key for result in results])
    selection_sizes = [selection.n_bytes for selection in inventory.find_old_selections(min_age_days)]
    add_button("old selection", selection_sizes, SELECTION_REMOVAL_NOTE, "remove-selections", min_age_days)
    context.controls.add_element(html.P(f"{PROTECTION_NOTE} {EXPIRY_NOTE}", className="muted"))


def _render_datasets_card(datasets: list[Dataset], dataset_sizes: dict[str, int], results: list[StoredResult]) -> Card:
    def render_row(dataset: Dataset) -> list[Node]:
        dataset_results = [result for result in results if result.dataset_id == dataset.id]
        protected_bytes = sum(result.n_bytes for result in dataset_results if result.protection_reason)
        removable_bytes = sum(_list_sizes(dataset_results)) - protected_bytes
        attached_bytes = get_directory_size(dataset.paths.attachments)
        sizes = max(0, dataset_sizes[dataset.id] - attached_bytes), attached_bytes, protected_bytes, removable_bytes
        return [dataset.name, *map(format_bytes, sizes)]

    rows = [render_row(dataset) for dataset in sorted(datasets, key=lambda dataset: -dataset_sizes[dataset.id])]
    return Card(
        "by-dataset",
        "By dataset",
        render_plain_table(["Dataset", "Data", "Attachments", "Protected results", "Old results"], rows),
    )


def _render_uploads_card(inventory: StorageInventory, upload_sizes: dict[Upload, int]) -> Card:
    def render_row(upload: Upload) -> list[Node]:
        names = upload.list_names() or ["(empty)"]
        label = names[0] + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")
        question = f"Remove the uploaded {label}? Datasets in the library do not need it."
        remove_button = Button("Remove", variant="link", action="remove-upload", argument=upload.id, confirm=question)
        return [
            [label, html.Div(upload.user, className="muted")],
            _format_time(upload.modified_at),
            format_bytes(upload_sizes[upload]),
            Badge("Being imported") if upload in inventory.uploads_in_use else remove_button,
        ]

    largest_uploads = sorted(upload_sizes, key=lambda upload: -upload_sizes[upload])[:MAX_TABLE_ROWS]
    title = "Uploaded files" if len(upload_sizes) <= MAX_TABLE_ROWS else f"The {MAX_TABLE_ROWS} largest uploads"
    return Card(
        "uploads", title, render_plain_table(["Files", "Uploaded", "Size", ""], list(map(render_row, largest_uploads)))
    )


def _render_results_card(datasets: list[Dataset], results: list[StoredResult]) -> Card:
    dataset_names = {dataset.id: dataset.name for dataset in datasets}

    def render_row(result: StoredResult) -> list[Node]:
        parameters = ", ".join(f"{name}={value}" for name, value in result.parameters.items())
        question = f"Remove this result? {RESULT_REMOVAL_NOTE}"
        remove_button = Button(
            "Remove", variant="link", action="remove-results", argument=[result.key], confirm=question
        )
        return [
            [
                html.Div(get_task_title(result.task_name), title=parameters),
                html.Div(dataset_names.get(result.dataset_id, "(deleted)"), className="muted"),
            ],
            _format_time(result.finished_at),
            format_bytes(result.n_bytes),
            Badge(PROTECTION_LABELS[result.protection_reason]) if result.protection_reason else remove_button,
        ]

    rows = [render_row(result) for result in sorted(results, key=lambda result: -result.n_bytes)[:MAX_TABLE_ROWS]]
    title = "Results" if len(results) <= MAX_TABLE_ROWS else f"The {MAX_TABLE_ROWS} largest results"
    return Card("largest", title, render_plain_table(["Result", "Computed", "Size", ""], rows))


def _format_time(posix_time: float) -> str:
    return time.strftime("%d %b %Y %H:%M", time.localtime(posix_time))


@register_action("remove-results")
def remove_results(context: RequestContext, keys: list[str]) -> ActionResponse:
    removed_results = StorageInventory(context.library).remove_results(keys)
    remove_orphaned_files(context.library)
    message = f"Removed {len(removed_results):,} of {len(keys):,}, {format_bytes(sum(_list_sizes(removed_results)))}."
    return ActionResponse(f"{message} {PROTECTION_NOTE}" if len(removed_results) < len(keys) else message)


@register_action("remove-selections")
def remove_selections(context: RequestContext, min_age_days: float) -> ActionResponse:
    removed_selections = remove_old_selections(context.library, float(min_age_days))
    return ActionResponse(f"Removed {format_count(len(removed_selections), 'selection')}.")


@register_action("remove-upload")
def remove_upload(context: RequestContext, upload_id: str) -> ActionResponse:
    for upload in list_uploads(context.library):
        if upload.id == upload_id:
            if upload in StorageInventory(context.library).uploads_in_use:
                raise NichelensError("An import is reading these files. Cancel it first, or wait until it is done.")
            upload.remove()
    return ActionResponse("Removed the uploaded files.")
