"""The progress and the failures of the jobs that attach files to a dataset."""

import copy

from dash import html

from nichelens.dashboard.components.job_status import can_cancel_job, render_job_progress
from nichelens.dashboard.framework.cards import Card
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import (
    Button,
    Container,
    Inline,
    Node,
    Notice,
)
from nichelens.dashboard.framework.registry import register_action
from nichelens.dashboard.pages.datasets.transfers import list_readable_directories
from nichelens.data.core.dataset import Dataset
from nichelens.data.runtime.errors import NichelensError
from nichelens.models.ingestion.attach_job import submit_attachment
from nichelens.models.jobs.job import Job
from nichelens.models.jobs.queue import find_job, list_jobs
from nichelens.models.jobs.records import JobStatus

DISMISSED_PARAMETER = "dismissed"


def render_attach_jobs(context: RequestContext, dataset: Dataset) -> list[Node]:
    """Render the active jobs, and the outcome of the latest one unless it succeeded."""
    jobs = [
        (job, status)
        for job, status in list_jobs(context.library)
        if job.request.kind == "attach" and job.request.dataset_id == dataset.id
    ]
    nodes: list[Node] = [_render_active_job(context, job, status) for job, status in jobs if status.is_active]
    for job, status in jobs[-1:]:
        token = f"{job.request.submitted_at:.0f}"
        if (
            status.state in ("failed", "cancelled")
            and context.user.can_edit
            and context.url_state.get_text(DISMISSED_PARAMETER) != token
        ):
            text = status.error if status.state == "failed" else "The parts that were finished are attached."
            buttons = [
                Button("Try again", variant="link", action="retry-attachment", argument=job.key),
                Button("Dismiss", variant="link", changes={DISMISSED_PARAMETER: token}),
            ]
            heading = html.Strong(
                f"{job.request.title} {'is incomplete' if status.state == 'failed' else 'was cancelled'}. "
            )
            nodes.append(
                Notice([heading, text, Inline(buttons)], variant="bad" if status.state == "failed" else "info")
            )
    return nodes


def _render_active_job(context: RequestContext, job: Job, status: JobStatus) -> Card:
    name, can_cancel = f"attach-{job.key}", can_cancel_job(context, job)
    tools = [Button("Cancel", action="cancel-job", argument=job.key)] if can_cancel else []
    progress = Container(render_job_progress(name, status), css_class="padded")
    caption = "The dataset can be used meanwhile. Each part appears on its maps as soon as it is ready."
    return Card(name, job.request.title, progress, tools=tools, caption=caption)


@register_action("retry-attachment")
def retry_attachment(context: RequestContext, job_key: str) -> None:
    job = find_job(context.library, job_key)
    if job is None or (arguments := job.request.attach_arguments) is None:
        raise NichelensError("This job is no longer stored. Attach the files again.")
    directories = tuple(map(str, list_readable_directories(context.settings)))
    dataset = context.library.dataset(arguments.dataset_id)
    submit_attachment(dataset, copy.replace(arguments, permitted_directories=directories))
