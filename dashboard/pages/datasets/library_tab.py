"""The Library tab: one card per dataset, the running imports, and the trash."""

from functools import lru_cache, partial
from pathlib import Path

from dash import html

from nichelens.dashboard.components.blocks import build_icon
from nichelens.dashboard.components.job_status import render_job_progress, render_when_ready
from nichelens.dashboard.framework.cards import Card
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import (
    AutoRefresh,
    Badge,
    Button,
    Container,
    Inline,
    Node,
    get_link_attributes,
)
from nichelens.dashboard.framework.registry import ActionResponse, register_action
from nichelens.dashboard.framework.url_state import UrlState
from nichelens.dashboard.pages.datasets.import_tab import OPEN_IMPORT_TAB
from nichelens.dashboard.pages.datasets.summary import describe_size, format_timestamp, render_thumbnail, sample_dataset
from nichelens.data.core.dataset import Dataset
from nichelens.data.core.group_colours import get_column_colours
from nichelens.data.core.manifest import Manifest
from nichelens.data.editing.trash import list_trash, move_to_trash, restore_from_trash
from nichelens.data.library import Library
from nichelens.data.runtime.errors import format_choices
from nichelens.data.runtime.formatting import format_count
from nichelens.data.runtime.hashing import compute_digest
from nichelens.models.jobs.job import Job
from nichelens.models.jobs.queue import list_jobs
from nichelens.models.jobs.records import JobStatus
from nichelens.models.maintenance.dataset_usage import validate_not_in_use
from nichelens.models.maintenance.retention import purge_dataset

MODEL_BADGES = {"denoise": "Denoised", "locate": "Mapped by REMAP"}  # by task name
THUMBNAIL_SIZE_PX = 290, 160
CARDS_PER_PAGE = 23  # with the card that adds a dataset, they fill rows of three, four or six
WELCOME_STEPS = (  # icon, title, text
    ("folder2-open", "Import", "Select the instrument's output or an .h5ad file, and review it before it is stored."),
    (
        "stars",
        "Denoise and map",
        "resolVI removes misassigned transcripts. REMAP maps dissociated cells onto a spatial reference.",
    ),
    (
        "grid-3x3-gap",
        "Explore and compare",
        "View cell types, niches and genes in space, and test conditions across replicates.",
    ),
)


def render_library_tab(context: RequestContext) -> Node:
    active_jobs = [(job, status) for job, status in list_jobs(context.library) if status.is_active]
    datasets = context.library.list_datasets()  # after the jobs, so an import that ends in between is still displayed
    refresh = AutoRefresh() if active_jobs else None
    import_cards = [_render_import_card(job, status) for job, status in active_jobs if job.request.kind == "import"]
    if not datasets and not import_cards:
        return [_render_welcome(), _render_trash(context.library), refresh]
    busy_dataset_ids = {job.request.dataset_id for job, _ in active_jobs if job.request.kind == "task"}
    attaching_ids = {job.request.dataset_id for job, _ in active_jobs if job.request.kind == "attach"}
    datasets = _add_paging_controls(context, datasets)
    dataset_cards = [
        Container(
            render_when_ready(
                context,
                partial(_render_dataset_card, dataset, dataset.id in busy_dataset_ids, dataset.id in attaching_ids),
            ),
            id=f"card-{dataset.id}",
        )
        for dataset in datasets
    ]
    add_card = html.Button(
        [build_icon("plus-lg"), "Add a dataset"], className="add-card", **get_link_attributes(changes=OPEN_IMPORT_TAB)
    )
    cards = Container([*dataset_cards, *import_cards, add_card], css_class="cards", id="cards")
    return [cards, _render_trash(context.library), refresh]


def _add_paging_controls(context: RequestContext, datasets: list[Dataset]) -> list[Dataset]:
    """Return the datasets to show. More than fit on a page get a search and pages, with the newest first."""
    if len(datasets) <= CARDS_PER_PAGE:
        return datasets
    text = context.controls.add_text_input("find", "Find a dataset", placeholder="Name or description").strip()
    matches = [
        dataset
        for dataset in reversed(datasets)
        if text.casefold() in f"{dataset.name} {dataset.manifest.description}".casefold()
    ]
    choices = {
        str(start): f"{start + 1:,} to {min(start + CARDS_PER_PAGE, len(matches)):,} of {len(matches):,}"
        for start in range(0, len(matches), CARDS_PER_PAGE)
    }
    choices = choices or {"0": "No match"}
    start = int(context.controls.add_select("from", "Datasets, newest first", choices, allow_radio=False))
    return matches[start : start + CARDS_PER_PAGE]


def _render_welcome() -> Node:
    steps = [html.Div([build_icon(icon), html.H3(title), html.P(text)]) for icon, title, text in WELCOME_STEPS]
    children: Node = [
        html.H2("Welcome to Nichelens"),
        html.P("The library is empty. Start by importing your data."),
        Button("Add a dataset", icon="plus-lg", variant="primary", changes=OPEN_IMPORT_TAB),
        html.Div(steps, className="welcome-steps"),
        html.P(["If you have no data yet, ", html.Code("nichelens demo"), " adds a simulated atlas."]),
    ]
    return Container(children, css_class="empty-state welcome")


def _render_dataset_card(dataset: Dataset, has_active_job: bool, is_attaching: bool) -> Node:
    query = {"dataset": dataset.id}
    description = dataset.manifest.description or dataset.manifest.source_format
    thumbnail = _render_thumbnail_cached(dataset.library.directory, dataset.id, _compute_thumbnail_key(dataset))
    buttons = [
        Button("Explore", variant="primary", page="explore", changes=query),
        Button("Train", page="train", changes=query | {"tab": "denoise" if dataset.is_spatial else "locate"}),
        Button("Details", changes=query | {"tab": "details"}),
    ]
    children: Node = [
        Container(thumbnail, attributes=get_link_attributes(page="explore", changes=query)),
        html.H2(dataset.name, title=dataset.name),
        html.Div(describe_size(dataset)),
        html.P(description, title=description),
        _render_badges(dataset, has_active_job, is_attaching),
        Container(buttons, tag="Footer", css_class="inline"),
    ]
    return Container(children, tag="Article", css_class="dataset-card")


def _render_badges(dataset: Dataset, has_active_job: bool, is_attaching: bool) -> Node:
    task_names = {result.task for result in dataset.list_current_results()}
    n_analyses = len(task_names - MODEL_BADGES.keys())
    badges = [
        Badge("Spatial" if dataset.is_spatial else "Dissociated"),
        Badge("Simulated", "warning") if dataset.manifest.is_simulated else None,
        None if dataset.is_counts else Badge("Not counts", "warning"),
        *(Badge(text, "model") for task_name, text in MODEL_BADGES.items() if task_name in task_names),
        Badge(format_count(n_analyses, "analysis", "analyses")) if n_analyses else None,
        Badge("Computing", "good") if has_active_job else None,
        Badge("Preparing images", "good") if is_attaching else None,
    ]
    return Inline(badges)


def _compute_thumbnail_key(dataset: Dataset) -> str:
    """Return a digest of everything that the dataset's thumbnail depends on."""
    label_fingerprint = dataset.get_labels().fingerprint if dataset.label_column else None
    layout_fingerprint = dataset.layout().fingerprint if dataset.layout_kinds else None
    return compute_digest(
        label_fingerprint,
        get_column_colours(dataset) if dataset.label_column else None,
        layout_fingerprint,
        dataset.filter_fingerprint,
        dataset.sections.fingerprint,
        dataset.manifest.orientations,
    )


@lru_cache(maxsize=256)
def _render_thumbnail_cached(library_directory: Path, dataset_id: str, thumbnail_key: str) -> Node:
    """Render a dataset's thumbnail. `thumbnail_key` is only part of the cache key."""
    return render_thumbnail(sample_dataset(Library(library_directory).dataset(dataset_id)), *THUMBNAIL_SIZE_PX)


def _render_import_card(job: Job, status: JobStatus) -> Node:
    children: Node = [
        html.H2(job.request.title),
        render_job_progress(f"import-{job.key}", status),
        Button("Cancel", action="cancel-job", argument=job.key),
    ]
    return Container(children, css_class="empty-state", attributes={"role": "status"})


def _render_trash(library: Library) -> Node:
    rows = [_render_trash_row(entry.manifest, entry.deleted_at) for entry in list_trash(library)]
    card = Card("trash", "Trash", Container(rows, tag="Ul", css_class="file-list")) if rows else None
    return Container(card, id="trash")


def _render_trash_row(manifest: Manifest, deleted_at: str) -> Node:
    question = f"Permanently delete {manifest.name} and all its results? This cannot be undone."
    cells: Node = [
        html.Span(manifest.name, className="file-name"),
        html.Small(
            f"{format_count(manifest.n_cells, 'cell')} · deleted {format_timestamp(deleted_at)}", className="muted"
        ),
        Button("Restore", icon="arrow-counterclockwise", action="restore-dataset", argument=manifest.id),
        Button("Delete permanently", variant="danger", action="purge-dataset", argument=manifest.id, confirm=question),
    ]
    return Container(cells, tag="Li")


@register_action("delete-dataset")
def delete_dataset(context: RequestContext, dataset_id: str) -> ActionResponse:
    dataset = context.library.dataset(dataset_id)
    validate_not_in_use(dataset)
    move_to_trash(dataset)
    message = f"{dataset.name} is in the trash, at the bottom of this page."
    return ActionResponse(message, redirect=UrlState("datasets", {}))


@register_action("restore-dataset")
def restore_dataset(context: RequestContext, dataset_id: str) -> ActionResponse:
    dataset, *references = restore_from_trash(context.library, dataset_id)
    suffix = f" and its reference {format_choices(reference.name for reference in references)}" if references else ""
    return ActionResponse(f"Restored {dataset.name} with its results{suffix}.")


@register_action("purge-dataset")
def delete_dataset_permanently(context: RequestContext, dataset_id: str) -> ActionResponse:
    purge_dataset(context.library, dataset_id)
    return ActionResponse("The dataset was deleted permanently.")
