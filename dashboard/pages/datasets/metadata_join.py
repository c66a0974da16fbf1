"""Preview and apply the join of a metadata table to a stored dataset."""

from functools import lru_cache
from pathlib import Path

import pandas as pd
from dash import html

from nichelens.dashboard.framework.cards import Card
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.edit_actions import edit_action
from nichelens.dashboard.framework.elements import Button, Container, Inline, Node, Notice
from nichelens.dashboard.framework.registry import ActionResponse
from nichelens.dashboard.pages.datasets.transfers import JOIN_TARGET, list_readable_directories
from nichelens.data.core.dataset import Dataset
from nichelens.data.editing.joining import JoinPlan, plan_join, propose_join, read_join_table
from nichelens.data.editing.transactions import ReviewCallback, commit_edit
from nichelens.data.readers.common.files import check_path_permitted, translate_parse_errors
from nichelens.data.readers.common.raw_dataset import WARNING_PREFIX, strip_warning_prefix
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.formatting import format_count
from nichelens.models.maintenance.retention import release_uploads

JOIN_HELP = "Add columns from a table with one row per cell or per section, without a new import."


def render_join_card(context: RequestContext, dataset: Dataset) -> Card:
    """Render what joining the table in the URL would add, with a button that applies it."""
    cancel_button = Button("Cancel", changes={JOIN_TARGET: None})
    title = f"Join {_get_table_path(context).name}"
    try:
        plan = _plan_requested_join(context, dataset)
    except NichelensError as error:
        return Card(
            "join", title, Container(Notice(str(error), variant="bad"), css_class="padded"), tools=[cancel_button]
        )
    lines: list[Node] = [
        html.Div(
            f"The table matches {plan.n_matched:,} of {format_count(dataset.n_cells, 'cell')} by "
            f"{format_choices(plan.key_columns)}. It adds the columns {format_choices(plan.columns)}."
        ),
        *(
            Notice(strip_warning_prefix(note), variant="warning" if note.startswith(WARNING_PREFIX) else "info")
            for note in plan.notes
        ),
    ]
    join_button = Button(
        "Replace and add" if plan.replaced_columns else "Add the columns",
        variant="primary",
        action="join-metadata",
        argument=dataset.id,
    )
    return Card("join", title, Container([*lines, Inline([join_button, cancel_button])], css_class="padded stack"))


def _get_table_path(context: RequestContext) -> Path:
    return Path(context.url_state.get_text(JOIN_TARGET) or "")


def _plan_requested_join(context: RequestContext, dataset: Dataset) -> JoinPlan:
    context.require_editor()
    path = _get_table_path(context)
    check_path_permitted(path, list_readable_directories(context.settings))
    with translate_parse_errors(path.name, "a table"):
        mtime_ns = path.stat().st_mtime_ns
    return plan_join(dataset, _read_table_cached(path, mtime_ns))


@lru_cache(maxsize=1)
def _read_table_cached(path: Path, mtime_ns: int) -> pd.DataFrame:
    """Read the table. `mtime_ns` is only part of the cache key."""
    return read_join_table(path)


@edit_action("join-metadata")
def join_metadata(context: RequestContext, dataset_id: str, review: ReviewCallback) -> ActionResponse:
    dataset = context.library.dataset(dataset_id)
    plan, path = _plan_requested_join(context, dataset), _get_table_path(context)
    commit_edit(dataset, lambda latest: propose_join(latest, plan, path, replace=True), review)
    _read_table_cached.cache_clear()
    release_uploads(dataset, [path])
    return ActionResponse(
        f"Added {format_choices(plan.columns)}. You can assign roles in the side bar.", changes={JOIN_TARGET: None}
    )
