"""The actions of the Annotate page. Each edit is one entry of the dataset's history."""

from typing import TypedDict

import numpy as np

from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.edit_actions import edit_action
from nichelens.dashboard.framework.registry import ActionResponse, register_action
from nichelens.dashboard.framework.result_service import ResultNotReadyError
from nichelens.dashboard.framework.url_state import UNPIN_RESULTS
from nichelens.dashboard.pages.annotate.view import END_SPLIT, GroupView, add_view_controls
from nichelens.dashboard.pages.explore.variables import COLUMN_PREFIX
from nichelens.dashboard.shell.actions import STALE_PAGE_MESSAGE
from nichelens.data.core.group_colours import get_chosen_colours
from nichelens.data.core.marker_lists import parse_marker_list
from nichelens.data.editing import labelling
from nichelens.data.editing.colours import choose_colours
from nichelens.data.editing.transactions import ReviewCallback
from nichelens.data.runtime.errors import NichelensError

MERGED_NAME_FIELD, DESTINATION_FIELD, NEW_GROUP_FIELD = "merged-name", "destination", "new-group"
COPY_NAME_FIELD, MARKER_LIST_FIELD = "copy-name", "marker-list"


class GroupsRequest(TypedDict):
    """Groups of a column as the page showed them. Their fingerprints, by name, detect a concurrent edit."""

    column: str
    fingerprints: dict[str, str]


class SplitRequest(GroupsRequest):
    """The groups that are split, and the fingerprint of the parts that the page showed."""

    parts: str


def get_name_field(group_fingerprint: str) -> str:
    """Return the name of the field that holds a group's name. Typed text thus stays with the group's cells."""
    return f"name-{group_fingerprint}"


def add_chosen_control(context: RequestContext, view: GroupView) -> list[str]:
    """Return the names of the chosen groups, which the boxes of the table also set."""
    return context.controls.add_multiselect("chosen", "Chosen groups", view.groups.names, placeholder="Tick the table")


def get_active_mask(context: RequestContext, view: GroupView, chosen_names: list[str]) -> np.ndarray | None:
    """Return the mask of the cells that are in the chosen groups and in the selection, or None without either."""
    mask = context.dataset.get_selection(context.selection).mask if context.selection else None
    if not chosen_names:
        return mask
    is_chosen = np.array([*(name in chosen_names for name in view.groups.names), False])[view.groups.codes]
    return is_chosen if mask is None else is_chosen & mask


@edit_action("rename-groups")
def rename_groups(context: RequestContext, request: GroupsRequest, review: ReviewCallback) -> ActionResponse:
    """Rename each group whose field has another name. An empty field leaves its group unchanged."""
    new_names = {
        name: text
        for name, fingerprint in request["fingerprints"].items()
        if (text := _read_field(context, get_name_field(fingerprint))).strip() and text != name
    }
    return _rename_groups(context, request, new_names, review)


@edit_action("merge-groups")
def merge_groups(context: RequestContext, request: GroupsRequest, review: ReviewCallback) -> ActionResponse:
    """Give all groups of `request` the typed name, by default that of the first."""
    name = _read_field(context, MERGED_NAME_FIELD).strip() or next(iter(request["fingerprints"]), "")
    return _rename_groups(context, request, dict.fromkeys(request["fingerprints"], name), review)


@register_action("start-split", changes_library=False)
def start_split(context: RequestContext, method: str) -> ActionResponse:
    """Propose a split of the active cells. A split by gene starts with the gene on the maps."""
    focus = context.dataset.create_selection(_require_active_mask(context)).fingerprint
    changes = {"focus": focus, "split-by": method, "split-gene": context.url_state.get_text("gene")}
    return ActionResponse(changes=END_SPLIT | changes | dict.fromkeys(("chosen", "selection", "gene")))


@edit_action("apply-split")
def apply_split(context: RequestContext, request: SplitRequest, review: ReviewCallback) -> ActionResponse:
    """Store the parts of the proposed split under the names in their fields."""
    split = _get_view(context).split
    if split is None or split.parts.fingerprint != request["parts"]:
        raise NichelensError(f"Nothing was changed. {STALE_PAGE_MESSAGE}")
    typed_names = {
        name: _read_field(context, get_name_field(labelling.compute_group_fingerprint(split.parts, name))).strip()
        for name in split.parts.names
    }
    _, column = labelling.split_groups(
        context.dataset,
        request["column"],
        split.rename_parts({name: text for name, text in typed_names.items() if text}),
        origin=split.origin,
        methods=split.methods,
        expected_fingerprints=request["fingerprints"],
        review=review,
    )
    return _show_column(column)


@edit_action("reassign-cells")
def reassign_cells(context: RequestContext, column: str, review: ReviewCallback) -> ActionResponse:
    """Move the active cells to the typed group, else to the one that is selected in the form."""
    label = _read_field(context, NEW_GROUP_FIELD).strip() or _read_field(context, DESTINATION_FIELD)
    if not label.strip():
        raise NichelensError("Choose the group to move the cells to, or type the name of a new one.")
    mask = _require_active_mask(context)
    _, column = labelling.reassign_cells(context.dataset, column, label, mask, review=review)
    return _show_column(column, NEW_GROUP_FIELD)


@edit_action("choose-colour")
def choose_colour(context: RequestContext, request: dict[str, str], review: ReviewCallback) -> None:
    """Give the `group` of a `column` the `colour`."""
    choose_colours(context.dataset, request["column"], {request["group"]: request["colour"]}, review=review)


@edit_action("reset-colours")
def reset_colours(context: RequestContext, column: str, review: ReviewCallback) -> None:
    choose_colours(context.dataset, column, dict.fromkeys(get_chosen_colours(context.dataset, column)), review=review)


@edit_action("use-as-cell-types")
def use_as_cell_types(context: RequestContext, column: str, review: ReviewCallback) -> ActionResponse:
    return _show_column(labelling.use_as_cell_types(context.dataset, column, review=review).roles.label or column)


@edit_action("copy-labels")
def copy_labels(context: RequestContext, column: str, review: ReviewCallback) -> ActionResponse:
    name = labelling.validate_name(_read_field(context, COPY_NAME_FIELD), "column")
    labelling.copy_labels(context.dataset, column, name, review=review)
    return _show_column(name, COPY_NAME_FIELD)


@register_action("plot-markers", changes_library=False)
def plot_markers(context: RequestContext, _: None) -> ActionResponse:
    """Write the typed marker list into the URL, so that links and pins have it."""
    text = _read_field(context, MARKER_LIST_FIELD).rstrip()
    parse_marker_list(text, context.dataset.gene_lookup)  # raises if the list is too long
    return ActionResponse(changes={"markers": text or None})


def _rename_groups(
    context: RequestContext, request: GroupsRequest, new_names: dict[str, str], review: ReviewCallback
) -> ActionResponse:
    _, column = labelling.rename_groups(
        context.dataset, request["column"], new_names, expected_fingerprints=request["fingerprints"], review=review
    )
    return _show_column(column)


def _show_column(column: str, *cleared_fields: str) -> ActionResponse:
    changes = {**END_SPLIT, **UNPIN_RESULTS, "labels": COLUMN_PREFIX + column, "chosen": None, "selection": None}
    return ActionResponse(changes=changes, cleared_fields=cleared_fields)


def _read_field(context: RequestContext, name: str) -> str:
    return str(context.fields.get(name) or "")


def _get_view(context: RequestContext) -> GroupView:
    try:
        return add_view_controls(context)
    except ResultNotReadyError:
        raise NichelensError("The clusters are still being computed. Try again when the page shows them.") from None


def _require_active_mask(context: RequestContext) -> np.ndarray:
    view = _get_view(context)
    mask = get_active_mask(context, view, add_chosen_control(context, view))
    if mask is None or not mask.any():
        raise NichelensError("No cell is chosen. Tick groups in the table, or draw a lasso on a map.")
    return mask
