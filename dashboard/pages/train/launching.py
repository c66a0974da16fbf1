"""The layout that all training tabs share, and the action and callback that start a fit.

A click on the start button calls `start_training`. If the fit is not cached, that stores the request on the server and
returns a ticket. The browser passes the ticket to a Dash background callback, which submits the job.
"""

import secrets
import time
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from dash import Dash, Input, Output

from nichelens.dashboard.access.settings import ServerSettings
from nichelens.dashboard.components.job_status import render_when_ready
from nichelens.dashboard.components.task_form import add_task_form
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Button, Container, EmptyState, Node, Notice
from nichelens.dashboard.framework.page_wording import reword_for_page
from nichelens.dashboard.framework.registry import ActionResponse, register_action
from nichelens.dashboard.framework.url_state import PERSISTENT_PARAMETERS, UNPIN_RESULTS, QueryValue, to_query_strings
from nichelens.dashboard.pages.train.jobs import render_job_card
from nichelens.data.core.results import Result
from nichelens.data.library import Library
from nichelens.data.runtime.acting_user import ACTING_USER
from nichelens.data.runtime.errors import NichelensError, format_error
from nichelens.data.runtime.hashing import is_digest
from nichelens.data.store.atomic_io import read_json, write_json
from nichelens.data.store.filesystem import path_exists
from nichelens.models.framework.registry import get_task_class
from nichelens.models.framework.task import Task
from nichelens.models.jobs.job import Job
from nichelens.models.jobs.queue import list_jobs, submit_task, validate_resources
from nichelens.models.jobs.records import JobStatus
from nichelens.models.running import get_cached_result, run

START_BUTTON_ID = "start-training"


class LaunchRequest(msgspec.Struct, frozen=True, kw_only=True):
    """The request behind a ticket. It stays on the server, so the browser cannot change the task or the user."""

    task_name: str = msgspec.field(name="task")
    parameters: dict[str, Any] = msgspec.field(name="parameters")
    dataset_id: str = msgspec.field(name="dataset")
    user_name: str = msgspec.field(name="user")


def render_training_tab(
    context: RequestContext,
    task_class: type[Task],
    button_label: str,
    render_report: Callable[[RequestContext, Result], Node],
    *,
    output_task_name: str | None = None,
    render_form: Callable[[RequestContext], Task] | None = None,
) -> Node:
    """Render a model's form, start button, jobs and report. The form defaults to the parameters of the last run.

    Parameters
    ----------
    context
        The current request.
    task_class
        The task that the button starts.
    button_label
        The text of the start button.
    render_report
        Renders the QC report of the dataset's current fit.
    output_task_name
        The task whose current result is that fit. The default is `task_class.name`.
    render_form
        Adds the form's controls and returns the task that they describe. The default shows all options.
    """
    # List the jobs before the dataset is opened. A job that finishes in between would otherwise be in neither.
    all_jobs = list_jobs(context.library)
    jobs = _select_visible_jobs(all_jobs, task_class.name, context.dataset.id)
    fit = context.dataset.get_current_result(output_task_name or task_class.name)
    last_run = jobs[-1][0].request.task_arguments if jobs else fit
    error_message = request = None
    try:
        initial_values = _get_form_values(context, task_class, last_run.parameters if last_run else {})
        with context.controls.use_initial_values(initial_values):
            task = render_form(context) if render_form else add_task_form(context, task_class)
        task.validate_dataset(context.dataset)
        validate_resources(task, context.dataset)
        request = {"task": task.name, "parameters": task.parameters}
    except NichelensError as error:
        error_message = reword_for_page(str(error), context.controls.labels)
    start_button = Button(
        button_label,
        icon="play-fill",
        variant="primary",
        id=START_BUTTON_ID,
        css_class="w-100 mb-2",
        disabled=request is None,
        tooltip=error_message,
        action="train",
        argument=request,
    )
    context.controls.add_element(start_button)
    # The page follows the current fit, unless it is printed or its URL pins a fit. A report can itself pin clusters.
    url_keys = context.url_state.get_texts("results")
    if not context.screen.is_print and not any(context.library.get_provides(key).is_model for key in url_keys):
        context.results.pinned_tasks.clear()
    jobs = [(job, status) for job, status in jobs if not _is_obsolete(status, fit)]
    report: Node = None
    if fit:
        report = render_when_ready(context, partial(render_report, context, fit))
    elif not jobs:
        description = " ".join((task_class.__doc__ or "").split())
        report = EmptyState(f"{task_class.title} has not been run on this dataset", description, icon="cpu")
    return [
        Container(Notice(error_message, variant="warning") if error_message else None, id="problem", css_class="stack"),
        Container([render_job_card(context, job, status) for job, status in jobs], id="fit-jobs", css_class="stack"),
        Container(report, id="fit-report", css_class="stack"),
    ]


def _select_visible_jobs(
    jobs: list[tuple[Job, JobStatus]], task_name: str, dataset_id: str
) -> list[tuple[Job, JobStatus]]:
    """Return this task's active jobs on this dataset, and its latest job if that failed or was cancelled."""
    task_jobs = [
        (job, status)
        for job, status in jobs
        if (arguments := job.request.task_arguments)
        and (arguments.task_name, arguments.dataset_id) == (task_name, dataset_id)
    ]
    return [
        (job, status)
        for job, status in task_jobs
        if status.is_active or (job is task_jobs[-1][0] and status.state != "done")
    ]


def _is_obsolete(status: JobStatus, fit: Result | None) -> bool:
    """Return whether a job's card would only cast doubt on the report of `fit`. The Jobs tab still lists the job."""
    if fit is None or status.is_active:
        return False
    fit_time = datetime.fromisoformat(fit.metadata.finished_at).timestamp()
    return status.state == "cancelled" or (status.ended_at or fit_time) < fit_time


def _get_form_values(
    context: RequestContext, task_class: type[Task], parameters: Mapping[str, Any]
) -> dict[str, QueryValue]:
    """Convert the `parameters` of a job or fit to the query values of the form's controls."""
    form_values: dict[str, QueryValue] = {}
    for option in task_class.list_options():
        value = parameters.get(option.name)
        if value in (None, [], ()) or option.name in PERSISTENT_PARAMETERS:
            continue
        texts = to_query_strings(value)
        is_dataset = option.refers_to == "dataset"
        form_values[option.name] = _find_dataset_ids(context, task_class.name, texts) if is_dataset else texts
    return {name: value for name, value in form_values.items() if value}


def _find_dataset_ids(context: RequestContext, task_name: str, dataset_names: list[str]) -> list[str]:
    """Resolve the dataset names that a command stored. If one was renamed since, use the inputs of the current fit."""
    try:
        return [context.library.dataset(name).id for name in dataset_names]
    except NichelensError:
        fit = context.dataset.get_current_result(task_name)
        input_results = filter(None, map(context.library.get_result, fit.input_keys if fit else ()))
        return [result.metadata.dataset_id for result in input_results if result.task == task_name]


@register_action("train")
def start_training(context: RequestContext, request: dict[str, Any]) -> ActionResponse:
    """Make a cached fit current, or issue a ticket with which the background callback submits the job."""
    task = get_task_class(request["task"])(**request["parameters"])
    if (fit := get_cached_result(task, context.dataset)) and fit.metadata.task_version == task.version:
        run(task, context.dataset)
        return ActionResponse("This fit was already in the library, and is now the current one.", UNPIN_RESULTS)
    ticket = secrets.token_hex(10)
    launch_request = LaunchRequest(
        task_name=task.name, parameters=task.parameters, dataset_id=context.dataset.id, user_name=context.user.name
    )
    write_json(_get_ticket_path(context.library, ticket), msgspec.to_builtins(launch_request))
    return ActionResponse(f"Starting {task.title}…", UNPIN_RESULTS, props={"launch": {"data": ticket}})


def register_callbacks(app: Dash, settings: ServerSettings) -> None:
    """Register the background callback that submits tickets, and the client callback that shows its response."""
    library_directory = str(settings.library.directory)

    # The button is disabled while the callback runs, because a second click would kill it before it submits the job.
    @app.callback(
        Output("launched", "data"),
        Input("launch", "data"),
        background=True,
        interval=300,
        running=[(Output(START_BUTTON_ID, "disabled"), True, False)],
        prevent_initial_call=True,
    )
    def launch_job(ticket: str) -> dict[str, Any]:
        return submit_ticket(library_directory, ticket) | {"ticket": ticket}

    app.clientside_callback(
        "(response) => { if (response) nichelens.handleActionResponse(response); }", Input("launched", "data")
    )


def submit_ticket(library_directory: str, ticket: str) -> dict[str, Any]:
    """Submit the request behind a single-use `ticket`, and wait until the job's process has started.

    Return the response for the browser, which has the key "message" or "error".
    """
    try:
        library = Library(library_directory)
        if not is_digest(ticket) or not path_exists(path := _get_ticket_path(library, ticket)):
            raise NichelensError("This request is no longer known. Start it again.")
        request = msgspec.convert(read_json(path), LaunchRequest)
        path.unlink(missing_ok=True)
        ACTING_USER.set(request.user_name)
        task = get_task_class(request.task_name)(**request.parameters)
        job = submit_task(task, library.dataset(request.dataset_id))
    except (NichelensError, OSError) as error:
        return {"error": reword_for_page(format_error(error), {})}
    while job.get_status().state == "starting":
        time.sleep(0.1)
    return {"message": f"{task.title} is under way. It goes on if you close this tab."}


def _get_ticket_path(library: Library, ticket: str) -> Path:
    return library.paths.cache / f"launch-{ticket}.json"
