"""The Images tab: a dataset's images, outlines and transcripts, and the jobs that attach them."""

from collections.abc import Sequence
from functools import partial
from typing import TypedDict

from dash import html

from nichelens.dashboard.framework.cards import Card
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.edit_actions import edit_action
from nichelens.dashboard.framework.elements import (
    Badge,
    Button,
    Container,
    EmptyState,
    FormGroup,
    Inline,
    Node,
    Notice,
    TextField,
)
from nichelens.dashboard.framework.registry import ActionResponse, register_action
from nichelens.dashboard.pages.datasets.attach_form import MATRIX_HELP, render_attach_form
from nichelens.dashboard.pages.datasets.attach_jobs import render_attach_jobs
from nichelens.dashboard.pages.datasets.file_picker import ATTACH_TARGET, MATRIX_TARGET, render_table_picker
from nichelens.dashboard.pages.datasets.import_tab import PREVIEW_POOL
from nichelens.dashboard.pages.datasets.landmark_editor import ALIGN_PARAMETER, RESET_LANDMARKS, render_landmark_editor
from nichelens.dashboard.pages.datasets.summary import render_plain_table
from nichelens.data.core.attachments import Attachment
from nichelens.data.core.dataset import Dataset
from nichelens.data.editing.attachment_edits import (
    list_section_names,
    propose_removing_attachments,
    propose_renaming_images,
)
from nichelens.data.editing.transactions import ReviewCallback, commit_edit
from nichelens.data.maintenance.attachment_reports import (
    AttachmentReport,
    list_removed_directories,
    purge_removed_attachments,
    report_attachment,
)
from nichelens.data.runtime.formatting import format_count
from nichelens.data.runtime.memory import format_bytes
from nichelens.data.store.filesystem import get_directory_size

MAX_ROWS, MAX_LISTED_NAMES = 100, 6
RENAME_PARAMETER, NAME_FIELD = "rename-image", "new-image-name"
ATTACH_HELP = "An instrument's output, a SpatialData store, an .h5ad file, or one image such as an H&E."
VIEWER_PROBLEM = "Its files are missing or damaged."  # the full text may name paths on the server


class AttachmentRequest(TypedDict):
    dataset: str
    attachments: list[str]  # their ids


def render_images_tab(context: RequestContext) -> Node:
    dataset, url_state = context.dataset, context.url_state
    if not dataset.is_spatial:
        text = "It holds dissociated cells. Images, outlines and transcripts belong to a spatial dataset."
        return EmptyState(f"{dataset.name} has no tissue", text)
    if url_state.get_text("picking") == MATRIX_TARGET:
        return render_table_picker(context, MATRIX_TARGET, "Alignment matrix", MATRIX_HELP)
    if url_state.get_text("picking") == ATTACH_TARGET:
        PREVIEW_POOL.warm_up()
        return render_table_picker(context, ATTACH_TARGET, f"Attach to {dataset.name}", ATTACH_HELP)
    if url_state.get_text(ATTACH_TARGET):
        return render_attach_form(context, dataset)
    for attachment in dataset.manifest.attachments:
        if attachment.id == url_state.get_text(ALIGN_PARAMETER) and attachment.kind == "image":
            return render_landmark_editor(context, dataset, attachment)
    # The jobs are read first, so that a part that arrives in between is still displayed.
    job_cards = render_attach_jobs(context, dataset)
    dataset = context.library.reload_dataset(dataset)
    return [
        Container(job_cards, css_class="stack", id="attach-jobs"),
        Container(_render_list(context, dataset), id="attachments"),
    ]


def _render_list(context: RequestContext, dataset: Dataset) -> Node:
    attach_button = Button(
        "Attach files",
        icon="plus-lg",
        variant="primary",
        tooltip=ATTACH_HELP,
        disabled=not context.user.can_edit,
        disabled_reason="A viewer cannot attach files.",
        changes={"picking": ATTACH_TARGET},
    )
    attachments, purge_button = list(dataset.manifest.attachments), _render_purge_button(dataset)
    if not attachments:
        text = "Attach the stained tissue, cell outlines or transcripts, and every tissue map can show them."
        return EmptyState(f"{dataset.name} has no images yet", text, [attach_button, purge_button], icon="image")
    if len(attachments) > MAX_ROWS:
        choices = {"": "All"} | {name: name for name in dataset.unfiltered.sections.names}
        if section := context.controls.add_select("section", "Section", choices):
            attachments = [entry for entry in attachments if section in list_section_names(dataset, entry)]
    reports = [report_attachment(dataset, entry) for entry in attachments[:MAX_ROWS]]
    reports.sort(key=lambda report: (report.section_names, report.attachment.kind != "image"))
    has_sections = len(dataset.unfiltered.sections) > 1
    headers = ["Name", *["Section"] * has_sections, "Pixels", "Channels", "Storage", "Status", ""]
    rows = [_render_row(context, dataset, report, has_sections) for report in reports]
    omitted_count = len(attachments) - len(reports)
    return Card(
        "attachments",
        "Images, outlines and transcripts",
        render_plain_table(headers, rows, css_class="attachment-table"),
        tools=[purge_button, Button("Explore", page="explore"), attach_button],
        caption=f"{omitted_count:,} more are not listed. Choose a section to see them." if omitted_count else None,
    )


def _render_row(context: RequestContext, dataset: Dataset, report: AttachmentReport, has_sections: bool) -> list[Node]:
    attachment, can_edit = report.attachment, context.user.can_edit
    request = AttachmentRequest(dataset=dataset.id, attachments=[attachment.id])
    buttons = [Button("Remove", variant="link", action="remove-attachments", argument=request)]
    if attachment.kind == "image" and can_edit:
        align_button = Button(
            "Align",
            variant="link" if attachment.is_aligned else "primary",
            tooltip="Align it to the cells by clicking landmarks",
            disabled=bool(report.problem),
            disabled_reason="The image cannot be shown.",
            changes=RESET_LANDMARKS | {ALIGN_PARAMETER: attachment.id},
        )
        buttons[:0] = align_button, Button("Rename", variant="link", changes={RENAME_PARAMETER: attachment.id})
    status: Node = Badge("Ready", "good") if attachment.is_aligned else Badge("Not aligned", "warning")
    if report.problem:
        status = Notice(report.problem if can_edit else VIEWER_PROBLEM, variant="bad")
    is_renaming = can_edit and context.url_state.get_text(RENAME_PARAMETER) == attachment.id
    return [
        _render_rename_form(dataset, attachment) if is_renaming else attachment.name,
        *[_render_names(report.section_names)] * has_sections,
        report.size_text,
        _render_names(report.channel_names),
        html.Span(
            f"{report.storage.capitalize()}, {format_bytes(report.n_bytes)}", title=attachment.source_path * can_edit
        ),
        status,
        Inline(buttons),
    ]


def _render_names(names: Sequence[str]) -> Node:
    suffix = f" and {len(names) - MAX_LISTED_NAMES:,} more" if len(names) > MAX_LISTED_NAMES else ""
    return ", ".join(names[:MAX_LISTED_NAMES]) + suffix


def _render_rename_form(dataset: Dataset, attachment: Attachment) -> Node:
    same_name_ids = [entry.id for entry in dataset.manifest.attachments if entry.name == attachment.name]
    ids_by_label = {"Save": [attachment.id]} | ({"Save for all sections": same_name_ids} if same_name_ids[1:] else {})
    buttons = [
        Button(label, action="rename-images", argument=AttachmentRequest(dataset=dataset.id, attachments=ids))
        for label, ids in ids_by_label.items()
    ]
    cancel_button = Button("Cancel", variant="link", changes={RENAME_PARAMETER: None})
    return FormGroup([TextField(NAME_FIELD, "New name", attachment.name), Inline([*buttons, cancel_button])])


def _render_purge_button(dataset: Dataset) -> Button | None:
    if not (directories := list_removed_directories(dataset)):
        return None
    size_text = format_bytes(sum(map(get_directory_size, directories)))
    subject = format_count(len(directories), "removed attachment")
    return Button(
        f"Free {size_text}",
        icon="trash",
        tooltip=f"Delete the files of {subject}, which are kept for Undo",
        action="purge-attachments",
        argument=dataset.id,
        confirm=f"Permanently delete {subject} ({size_text}) from the library? This cannot be undone.",
    )


@edit_action("remove-attachments")
def remove_attachments(context: RequestContext, request: AttachmentRequest, review: ReviewCallback) -> None:
    propose = partial(propose_removing_attachments, attachment_ids=request["attachments"])
    commit_edit(context.library.dataset(request["dataset"]), propose, review)


@edit_action("rename-images")
def rename_images(context: RequestContext, request: AttachmentRequest, review: ReviewCallback) -> ActionResponse:
    new_name = context.fields.get(NAME_FIELD) or ""
    propose = partial(propose_renaming_images, attachment_ids=request["attachments"], new_name=new_name)
    commit_edit(context.library.dataset(request["dataset"]), propose, review)
    return ActionResponse(changes={RENAME_PARAMETER: None})


@register_action("purge-attachments")
def purge_attachments(context: RequestContext, dataset_id: str) -> ActionResponse:
    return ActionResponse(f"Freed {format_bytes(purge_removed_attachments(context.library.dataset(dataset_id)))}.")
