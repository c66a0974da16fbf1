"""Placeholders for a result that is not available: a progress bar, an error message or a Run button."""

from collections.abc import Callable
from typing import Any

from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Button, Container, Element, EmptyState, Node, ProgressBar
from nichelens.dashboard.framework.registry import ActionResponse, register_action
from nichelens.dashboard.framework.result_service import ResultNotReadyError
from nichelens.data.runtime.errors import NichelensError, NoExpressionError, format_error, is_disk_full_error
from nichelens.models.framework.registry import get_task_class
from nichelens.models.jobs.job import Job
from nichelens.models.jobs.queue import find_job
from nichelens.models.jobs.records import JobStatus, PendingSlurmStatus

PENDING_STATE_TEXTS = {"starting": "Starting", "queued": "Waiting in the queue"}
EXPRESSION_FREE_PAGES = {"explore": "Explore", "colocalization": "Colocalization", "compare": "Compare"}


def render_when_ready[T](context: RequestContext, render: Callable[[], T]) -> T | Element:
    """Return the value of `render()`, or a placeholder if it raises a user error or needs an unfinished job."""
    try:
        return render()
    except ResultNotReadyError as error:
        return _render_placeholder(context, error)
    except NoExpressionError as error:
        buttons = [Button(title, page=page) for page, title in EXPRESSION_FREE_PAGES.items()]
        return EmptyState("This dataset has no expression", str(error), buttons, icon="info-circle")
    except (NichelensError, OSError) as error:
        if isinstance(error, OSError) and not is_disk_full_error(error):
            raise
        return EmptyState("Nothing to show yet", format_error(error), icon="exclamation-circle")


def _render_placeholder(context: RequestContext, error: ResultNotReadyError) -> Element:
    task, job = error.task, error.job
    if error.is_deferred:
        return render_waiting_state(task.title, render_job_progress("wait-deferred", JobStatus("queued")))
    request = {"task": task.name, "parameters": task.parameters, "dataset": error.dataset.id}
    run_button = Button("Run" if job is None else "Run again", variant="primary", action="run-task", argument=request)
    if job is None:
        return EmptyState(task.title, (task.__doc__ or "").partition("\n\n")[0], run_button, icon="play-circle")
    status = job.get_status()
    if status.state in ("failed", "cancelled"):
        return EmptyState(f"{task.title} {status.state}", status.error, run_button, icon="exclamation-circle")
    cancel_button = Button("Cancel", action="cancel-job", argument=job.key) if can_cancel_job(context, job) else None
    return render_waiting_state(task.title, [render_job_progress(f"wait-{job.key}", status), cancel_button])


def render_waiting_state(title: str, children: Node) -> Container:
    """Return a box in the style of an empty state, which screen readers announce as a status."""
    return Container([Container(title, tag="H2"), children], css_class="empty-state", attributes={"role": "status"})


def render_job_progress(name: str, status: JobStatus) -> ProgressBar:
    text = PENDING_STATE_TEXTS.get(status.state, status.stage)
    if isinstance(status, PendingSlurmStatus) and status.reason:
        text += f" (Slurm: {status.reason})"
    if status.remaining_s is not None:
        text += f" · about {format_duration(status.remaining_s)} left"
    return ProgressBar(name, status.fraction, text, is_pending=status.state in PENDING_STATE_TEXTS)


def format_duration(seconds: float) -> str:
    """Format a duration in seconds up to 90 s, in minutes up to 90 min, and otherwise in hours."""
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"


def can_cancel_job(context: RequestContext, job: Job) -> bool:
    return context.user.can_edit or job.request.user == context.user.name


@register_action("run-task", changes_library=False)  # `submit_job` decides what a viewer may queue
def run_task(context: RequestContext, request: dict[str, Any]) -> None:
    is_page_dataset = request["dataset"] == context.dataset.id
    dataset = context.dataset if is_page_dataset else context.library.dataset(request["dataset"])
    context.results.submit_job(get_task_class(request["task"])(**request["parameters"]), dataset)


@register_action("cancel-job", changes_library=False)
def cancel_job(context: RequestContext, job_key: str) -> ActionResponse:
    if job := find_job(context.library, job_key):
        if not can_cancel_job(context, job):
            raise NichelensError("A viewer can cancel only their own jobs.")
        job.cancel()
    return ActionResponse("Cancelling.")
