"""Job cards, which show a job's state, progress, loss curve and log, and a Cancel button."""

import time

import plotly.graph_objects as go
from dash import html

from nichelens.dashboard.components.graphs import build_plot
from nichelens.dashboard.components.job_status import can_cancel_job, format_duration, render_job_progress
from nichelens.dashboard.framework.cards import Card
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Badge, BadgeVariant, Button, Container, EmptyState, Node, Notice, Row
from nichelens.dashboard.style import ACCENT_COLOUR, escape_text, get_plotly_template
from nichelens.models.jobs.job import Job
from nichelens.models.jobs.launchers.slurm import SlurmProcess
from nichelens.models.jobs.queue import list_jobs
from nichelens.models.jobs.records import JobStatus

MAX_FINISHED_JOBS = 20  # in the job list
STATE_BADGE_VARIANTS: dict[str, BadgeVariant] = {
    "done": "good",
    "failed": "bad",
    "cancelled": "warning",
    "running": "model",
}


def render_job_list(context: RequestContext) -> Node:
    """Render all active jobs, followed by the most recently submitted finished ones."""
    jobs = list_jobs(context.library)
    if not jobs:
        return EmptyState(
            "No jobs yet",
            "Fits, imports and long analyses appear here. Fits and imports continue if you close the tab.",
        )
    active_jobs = [(job, status) for job, status in jobs if status.is_active]
    finished_jobs = [(job, status) for job, status in reversed(jobs) if not status.is_active]
    return [render_job_card(context, job, status) for job, status in active_jobs + finished_jobs[:MAX_FINISHED_JOBS]]


def render_job_card(context: RequestContext, job: Job, status: JobStatus) -> Card:
    """Render one job. Its loss curve and log are collapsed unless it is running."""
    name = f"job-{job.key}"
    tools: list[Node] = [
        html.Small(_format_job_details(job, status), className="muted", id=f"{name}-timing"),
        Badge(status.state.capitalize(), STATE_BADGE_VARIANTS.get(status.state, "neutral")),
    ]
    if status.is_active and can_cancel_job(context, job):
        tools.append(Button("Cancel", variant="danger", action="cancel-job", argument=job.key))
    log = html.Div(html.Pre(job.read_log() or "Nothing yet.", id=f"{name}-log"), className="log")
    details = Container(Row([_render_loss_curve(context, name, status), log]), id=f"{name}-details")
    if status.state != "running":
        details = Container([html.Summary("Log"), details], tag="Details", css_class="fold")
    body = [
        render_job_progress(name, status) if status.is_active else None,
        Notice(status.error, variant="bad" if status.state == "failed" else "info") if status.error else None,
        details,
    ]
    return Card(name, job.request.title, Container(body, css_class="padded stack", id=f"{name}-body"), tools=tools)


def _format_job_details(job: Job, status: JobStatus) -> str:
    process = job.process
    details = [
        f"Started by {job.request.user}" if job.request.user else "",
        time.strftime("%d %b %H:%M", time.localtime(job.request.submitted_at)),
        format_duration(status.ended_at - status.started_at) if status.started_at and status.ended_at else "",
        f"Slurm job {process.slurm_id}" if isinstance(process, SlurmProcess) else "",
    ]
    return " · ".join(filter(None, details))


def _render_loss_curve(context: RequestContext, card_name: str, status: JobStatus) -> html.Div | None:
    """Plot only the latest stage that reported losses, because different stages have different loss scales."""
    if not status.losses:
        return None
    stage, losses = list(status.losses.items())[-1]
    layout = {"xaxis": {"title": escape_text(stage), "showticklabels": False}, "yaxis": {"title": "Loss"}}
    figure = go.Figure(go.Scatter(y=losses, mode="lines", line_color=ACCENT_COLOUR, hoverinfo="y"), layout)
    figure.layout.template = get_plotly_template(context.screen.theme)
    return build_plot(f"{card_name}-loss", figure, height=170)
