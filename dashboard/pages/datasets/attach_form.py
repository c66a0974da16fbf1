"""The step of the Images tab that previews what a path would attach, and starts the job."""

import copy
import time
from pathlib import Path

import dash_bootstrap_components as dbc
from dash import html

from nichelens.dashboard.components.job_status import render_waiting_state
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import AutoRefresh, Button, Container, EmptyState, Inline, Node, TextField
from nichelens.dashboard.framework.registry import ActionResponse, register_action
from nichelens.dashboard.pages.datasets.attach_options import (
    PART_PARAMETERS,
    parse_part_options,
    render_parts_card,
)
from nichelens.dashboard.pages.datasets.file_picker import ATTACH_TARGET, MATRIX_TARGET, render_selected_file
from nichelens.dashboard.pages.datasets.import_tab import PREVIEW_POOL, PREVIEW_TIMEOUT_S
from nichelens.dashboard.pages.datasets.transfers import list_readable_directories
from nichelens.data.core.dataset import Dataset
from nichelens.data.editing.attachment_edits import validate_attachment_name
from nichelens.data.runtime.errors import NichelensError
from nichelens.models.ingestion.attach_job import submit_attachment
from nichelens.models.ingestion.attaching import IMAGE_NAME_PATTERN
from nichelens.models.ingestion.imaging_preview import ImagingPreview
from nichelens.models.jobs.attach_options import AttachArguments, AttachOptions

SECTIONS_PARAMETER, PIXEL_SIZE_PARAMETER, NAME_FIELD = "attach-sections", "pixel-size", "image-name"
RESET_ATTACH_STATE = dict.fromkeys(
    (
        ATTACH_TARGET,
        MATRIX_TARGET,
        SECTIONS_PARAMETER,
        PIXEL_SIZE_PARAMETER,
        "attempt",
        "picking",
        *PART_PARAMETERS.values(),
    )
)
MATRIX_HELP = "A 3 x 3 matrix from the image's pixels to the imported file's positions, or Xenium Explorer's alignment."
PIXEL_SIZE_HELP = (
    "For an image whose top left corner is at position (0, 0), in the unit of the positions. With a matrix, the size "
    "of the unit that it maps to. Leave both empty to align the image by clicking landmarks."
)


def render_attach_form(context: RequestContext, dataset: Dataset) -> Node:
    context.require_editor()
    path = Path(context.url_state.get_text(ATTACH_TARGET) or "")
    _add_source_controls(context, dataset, path)
    try:
        arguments = _build_arguments(context, dataset)
        attempt = context.url_state.get_text("attempt") or ""
        preview = PREVIEW_POOL.get_attachment_preview(dataset, arguments, attempt=attempt, timeout_s=PREVIEW_TIMEOUT_S)
    except NichelensError as error:
        preview = ImagingPreview(error_message=str(error))
    if preview is None:
        progress_bar = html.Div(dbc.Progress(value=100, striped=True, animated=True), className="job-progress")
        return render_waiting_state("Matching the files with the cells", [progress_bar, AutoRefresh()])
    if preview.error_message:
        buttons = [
            Button("Choose other files", changes=RESET_ATTACH_STATE | {"picking": ATTACH_TARGET}),
            Button("Read again", changes={"attempt": str(int(time.time()))}),
            Button("Cancel", changes=RESET_ATTACH_STATE),
        ]
        is_question = "--section" in preview.error_message
        title, icon = (
            ("Choose the section", "signpost-split")
            if is_question
            else ("These files cannot be attached", "exclamation-circle")
        )
        return EmptyState(title, preview.error_message, buttons, icon=icon)
    return [
        _render_submit_form(preview, parse_part_options(context.url_state)),
        render_parts_card(context, preview, [path], " ".join(preview.notes)),
    ]


@register_action("attach-files")
def attach_files(context: RequestContext, has_name_field: bool) -> ActionResponse:
    arguments = _build_arguments(context, context.dataset)
    name = has_name_field and (context.fields.get(NAME_FIELD) or "").strip()
    part_options = parse_part_options(context.url_state)
    options = copy.replace(
        arguments.options,
        skip=part_options.skip,
        is_linked=part_options.is_linked,
        name=validate_attachment_name(name) if name else None,
    )
    submit_attachment(context.dataset, copy.replace(arguments, options=options))
    return ActionResponse(changes=RESET_ATTACH_STATE)


def _build_arguments(context: RequestContext, dataset: Dataset) -> AttachArguments:
    """Return the arguments that determine the preview, which lists every part."""
    url_state = context.url_state
    options = AttachOptions(
        sections=tuple(url_state.get_texts(SECTIONS_PARAMETER)),
        matrix=url_state.get_text(MATRIX_TARGET),
        pixel_size=url_state.get_number(PIXEL_SIZE_PARAMETER),
    )
    if not (path := url_state.get_text(ATTACH_TARGET)):
        raise NichelensError("Choose the files to attach first.")
    directories = tuple(map(str, list_readable_directories(context.settings)))
    return AttachArguments(dataset_id=dataset.id, path=path, options=options, permitted_directories=directories)


def _add_source_controls(context: RequestContext, dataset: Dataset, path: Path) -> None:
    controls = context.controls
    controls.add_heading("Files")
    controls.add_element(
        render_selected_file(path.name, "Choose other files", RESET_ATTACH_STATE | {"picking": ATTACH_TARGET})
    )
    if len(section_names := dataset.unfiltered.sections.names) > 1:
        help_text = "The section that the files show, or all sections that were imported from one slide."
        controls.add_multiselect(
            SECTIONS_PARAMETER, "Section", section_names, help=help_text, placeholder="By the cells"
        )
    if not IMAGE_NAME_PATTERN.search(path.name):
        return
    controls.add_heading("Alignment")
    if matrix_path := context.url_state.get_text(MATRIX_TARGET):
        controls.add_element(render_selected_file(Path(matrix_path).name, "Remove the matrix", {MATRIX_TARGET: None}))
    else:
        changes = {"picking": MATRIX_TARGET}
        controls.add_element(
            Container(Button("Matrix file", icon="plus", variant="link", tooltip=MATRIX_HELP, changes=changes))
        )
    controls.add_number_input(PIXEL_SIZE_PARAMETER, "Pixel size", None, help=PIXEL_SIZE_HELP, placeholder="Unknown")


def _render_submit_form(preview: ImagingPreview, options: AttachOptions) -> Node:
    parts = [part for part in preview.parts if part.group not in options.skip]
    image_names = [part.name for part in parts if part.group == "images"]
    has_name_field = len(image_names) == 1
    attach_button = Button(
        "Attach",
        icon="plus-lg",
        variant="primary",
        disabled=not parts,
        disabled_reason="Nothing is left to attach.",
        action="attach-files",
        argument=has_name_field,
    )
    children = [
        TextField(NAME_FIELD, "Name", placeholder=image_names[0]) if has_name_field else None,
        Inline([attach_button, Button("Cancel", changes=RESET_ATTACH_STATE)]),
    ]
    return Container(children, css_class="form-group name-form", id="attach-form")
