"""The Add tab, which has three steps: select files, review the preview and its options, and run the import job."""

import time
from pathlib import Path

import dash_bootstrap_components as dbc
from dash import html

from nichelens.dashboard.components.job_status import render_job_progress, render_waiting_state
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import (
    AutoRefresh,
    Button,
    Container,
    EmptyState,
    Inline,
    Node,
    TextField,
    UrlUpdate,
)
from nichelens.dashboard.framework.registry import ActionResponse, register_action
from nichelens.dashboard.framework.url_state import PERSISTENT_PARAMETERS, UNPIN_RESULTS, UrlState
from nichelens.dashboard.pages.datasets.attach_jobs import render_attach_jobs
from nichelens.dashboard.pages.datasets.attach_options import (
    PART_PARAMETERS,
    parse_part_options,
    render_parts_card,
)
from nichelens.dashboard.pages.datasets.file_picker import (
    DATA_TARGET,
    render_file_picker,
    render_selected_file,
    render_table_picker,
)
from nichelens.dashboard.pages.datasets.import_options import (
    IMPORT_OPTION_NAMES,
    TABLE_OPTIONS,
    add_advised_controls,
    add_import_controls,
    parse_import_options,
)
from nichelens.dashboard.pages.datasets.summary import describe_size, render_qc_plot, render_summary
from nichelens.dashboard.pages.datasets.table_fields import render_field_table
from nichelens.dashboard.pages.datasets.transfers import list_readable_directories
from nichelens.data.core.dataset import Dataset
from nichelens.data.readers.common.field_roles import describe_field_roles
from nichelens.data.readers.pipeline.summary import QcSample
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_count
from nichelens.models.ingestion.import_job import submit_import
from nichelens.models.ingestion.preview import ImportPreview
from nichelens.models.ingestion.preview_pool import PreviewPool
from nichelens.models.jobs.job import Job
from nichelens.models.jobs.queue import find_job
from nichelens.models.tasks.qc import QualityReport

PREVIEW_POOL = PreviewPool()
PREVIEW_TIMEOUT_S = 1.5  # a changed option usually takes less, so the page does not flash a progress bar
ATTACH_CAPTION = "These are prepared in the background. The cells can be analysed meanwhile."
STEP_TITLES = ("Select files", "Review the preview", "Import")
# The import button copies these fields to the URL, so that they are restored after a cancelled or failed import.
NAME_FIELDS = ("new-name", "new-description")
# URL changes that return to the first step, from this tab and from any other.
RESET_IMPORT_STATE = dict.fromkeys(
    (*IMPORT_OPTION_NAMES, "attempt", DATA_TARGET, "job", "picking", "ticked", *NAME_FIELDS, *PART_PARAMETERS.values())
)
OPEN_IMPORT_TAB = RESET_IMPORT_STATE | {"tab": "add"}


def render_import_tab(context: RequestContext) -> Node:
    context.require_editor()
    PREVIEW_POOL.warm_up()
    url_state = context.url_state
    if job := find_job(context.library, url_state.get_text("job") or ""):
        return [_render_steps(2), Container(_render_job_state(context, job), id="import-state")]
    if (table_option := url_state.get_text("picking") or "") in TABLE_OPTIONS:
        return render_table_picker(context, table_option, *TABLE_OPTIONS[table_option])
    if not url_state.get_texts(DATA_TARGET) and not url_state.get_text("sheet"):
        _, tooltip = TABLE_OPTIONS["sheet"]
        sheet_button = Button("Start from a sample sheet", icon="table", tooltip=tooltip, changes={"picking": "sheet"})
        return [_render_steps(0, sheet_button), render_file_picker(context, DATA_TARGET)]
    return _render_preview_step(context)


@register_action("import-dataset")
def import_dataset(context: RequestContext, suggested_name: str) -> ActionResponse:
    job = submit_import(
        context.library,
        paths=context.url_state.get_texts(DATA_TARGET),
        options=parse_import_options(context.url_state),
        name=(context.fields.get("new-name") or "").strip() or suggested_name,
        description=context.fields.get("new-description") or "",
        permitted_directories=list_readable_directories(context.settings),
        attach_options=parse_part_options(context.url_state),
    )
    return ActionResponse(changes={"job": job.key} | {name: context.fields.get(name) or None for name in NAME_FIELDS})


def _render_steps(current_index: int, button: Button | None = None) -> Node:
    items = [html.Li(title, className="current" * (index == current_index)) for index, title in enumerate(STEP_TITLES)]
    return Container([html.Ol(items), Inline(button)], css_class="steps", id="steps")


def _render_preview_step(context: RequestContext) -> Node:
    paths = [Path(path) for path in context.url_state.get_texts(DATA_TARGET)]
    preview = _get_preview(context, paths)
    _add_file_controls(context, paths)
    suggested_name = ""
    if preview is None:
        progress_bar = html.Div(dbc.Progress(value=100, striped=True, animated=True), className="job-progress")
        body: Node = render_waiting_state(
            "Reading the files", [progress_bar, html.P("A million cells take up to half a minute."), AutoRefresh()]
        )
    elif preview.qc_sample is None:
        add_advised_controls(context, preview.error_message or "")
        body = _render_preview_error(context.url_state, preview)
    else:
        add_import_controls(context, preview, preview.qc_sample)
        body = _render_preview(context, paths, preview, preview.qc_sample)
        suggested_name = context.library.find_unused_name(preview.name or "Study")
    return [
        _render_steps(1),
        _render_name_form(context.url_state, suggested_name),
        Container(body, css_class="stack", id="preview"),
    ]


def _get_preview(context: RequestContext, paths: list[Path]) -> ImportPreview | None:
    """Return the preview for the options in the URL, or None while it is being computed."""
    try:
        options = parse_import_options(context.url_state)
    except NichelensError as error:
        return ImportPreview(str(error))
    attempt = context.url_state.get_text("attempt") or ""
    permitted_directories = list_readable_directories(context.settings)
    return PREVIEW_POOL.get_preview(paths, options, permitted_directories, attempt=attempt, timeout_s=PREVIEW_TIMEOUT_S)


def _render_preview(context: RequestContext, paths: list[Path], preview: ImportPreview, qc_sample: QcSample) -> Node:
    field_notes = set(describe_field_roles(preview.field_roles))  # the field table replaces these
    notes = [note for note in preview.notes if note not in field_notes]
    field_table = [render_field_table(preview.field_roles)] if preview.field_roles else []
    return [
        *render_summary(qc_sample, preview.summary, notes, "Import preview"),
        render_parts_card(context, preview.imaging, paths, ATTACH_CAPTION),
        *field_table,
        render_qc_plot(qc_sample),
    ]


def _render_preview_error(url_state: UrlState, preview: ImportPreview) -> EmptyState:
    if preview.option_choices:
        ((option_name, alternatives),) = preview.option_choices.items()
        choice_buttons = [Button(value, changes={option_name: value}) for value in alternatives]
        return EmptyState("Choose what to import", preview.error_message, choice_buttons, icon="signpost-split")
    reset_options = {name: None for name in IMPORT_OPTION_NAMES if name in url_state and name not in TABLE_OPTIONS}
    buttons = [
        Button("Choose other files", variant="primary", changes=RESET_IMPORT_STATE),
        Button("Reset the options", changes=reset_options) if reset_options else None,
        Button("Read again", changes={"attempt": str(int(time.time()))}),
    ]
    return EmptyState("These files cannot be imported", preview.error_message, buttons, icon="exclamation-circle")


def _render_name_form(url_state: UrlState, suggested_name: str) -> Node:
    """Render the name fields and the import button. Without a `suggested_name`, the button is disabled."""
    import_button = Button(
        "Add to the library",
        icon="plus-lg",
        variant="primary",
        disabled=not suggested_name,
        disabled_reason="The files can be added once their preview is shown.",
        action="import-dataset",
        argument=suggested_name,
    )
    children = [
        TextField("new-name", "Name", url_state.get_text("new-name") or "", placeholder=suggested_name),
        TextField(
            "new-description", "Description", url_state.get_text("new-description") or "", placeholder="Optional"
        ),
        Container(import_button, id="import-button"),
    ]
    return Container(children, css_class="form-group name-form", id="name-form")


def _add_file_controls(context: RequestContext, paths: list[Path]) -> None:
    """List the selected files and tables in the side bar, each with a button that removes or adds it."""
    controls = context.controls
    controls.add_heading("Files")
    if paths:
        label = paths[0].name + (f" and {len(paths) - 1} more" if len(paths) > 1 else "")
        controls.add_element(render_selected_file(label, "Choose other files", RESET_IMPORT_STATE))
    for name, (title, description) in TABLE_OPTIONS.items():
        if path := context.url_state.get_text(name):
            label = f"{title}: {Path(path).name}"
            controls.add_element(render_selected_file(label, f"Remove the {title.lower()}", {name: None}))
        else:
            add_button = Button(title, icon="plus", variant="link", tooltip=description, changes={"picking": name})
            controls.add_element(Container(add_button))


def _render_job_state(context: RequestContext, job: Job) -> Node:
    status = job.get_status()
    if status.is_active:
        content: list[Node] = [
            render_job_progress("import", status),
            html.P("The import continues if you leave this page."),
            Button("Cancel", action="cancel-job", argument=job.key),
        ]
        return render_waiting_state(job.request.title, content)
    if status.state != "done" or job.request.kind != "import":
        title = "The import was cancelled" if status.state == "cancelled" else "The import failed"
        back_button = Button("Back to the preview", variant="primary", changes={"job": None})
        return EmptyState(title, status.error, back_button, icon="exclamation-circle")
    return _render_import_success(context, context.library.dataset(status.output_key or ""))


def _render_import_success(context: RequestContext, dataset: Dataset) -> Node:
    """Offer the next steps, and select `dataset`, so that the header and the tabs do not open the previous one."""
    outliers = [outlier for outlier in QualityReport(dataset).outliers if not outlier.is_explained]
    text = describe_size(dataset)
    if outliers:
        others = f" and {format_count(len(outliers) - 1, 'other group')}" if len(outliers) > 1 else ""
        text += f". Quality control flags {outliers[0].column.name} {outliers[0].name}{others}."
    train_label, train_tab = ("Denoise with resolVI", "denoise") if dataset.is_spatial else ("Map with REMAP", "locate")
    buttons = [
        Button(
            "Check its quality",
            variant="primary" if outliers else "quiet",
            page="datasets",
            changes={"dataset": dataset.id, "tab": "qc"},
        ),
        Button(
            "Explore it", variant="quiet" if outliers else "primary", page="explore", changes={"dataset": dataset.id}
        ),
        Button(train_label, page="train", changes={"dataset": dataset.id, "tab": train_tab})
        if dataset.has_expression
        else None,
        Button("Add another", changes=RESET_IMPORT_STATE),
    ]
    return [
        UrlUpdate(dict.fromkeys(PERSISTENT_PARAMETERS) | UNPIN_RESULTS | {"dataset": dataset.id}),
        EmptyState(f"{dataset.name} is in the library", text, buttons, icon="check-circle"),
        Container(render_attach_jobs(context, dataset), css_class="stack", id="attach-jobs"),
    ]
