"""The choice of what the Agreement tab compares with, and the actions that add and remove tables of spots."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dash import Dash, html

from nichelens.dashboard.access.settings import ServerSettings
from nichelens.dashboard.components.blocks import build_icon
from nichelens.dashboard.components.spatial_controls import get_selected_labels
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Button, Container, FileUpload, Inline, UrlUpdate
from nichelens.dashboard.framework.file_uploads import decode_upload, register_upload_action
from nichelens.dashboard.framework.registry import ActionResponse, register_action
from nichelens.dashboard.framework.url_state import FIRST_REFERENCE_PARAMETER
from nichelens.data.core.dataset import LayoutKind
from nichelens.data.editing.references import find_reference_ids
from nichelens.data.runtime.formatting import format_count
from nichelens.data.spot_tables import (
    PROPORTION_COLUMNS_KEY,
    list_deconvolved_spots,
    list_spot_tables,
    set_spot_table_removed,
    store_spot_table,
)
from nichelens.models.analysis.spatial.agreement import MIN_SHARED_TYPES, match_names

UPLOAD_ID = "spot-upload"
MIN_RELATED_FRACTION = 0.5  # of the shorter list of cell types, which two datasets of one tissue have in common


@dataclass(frozen=True)
class Reference:
    """A choice of what to compare with: its title, and the options of `Agreement` that select it.

    Only one that `is_related` is opened without the user's choice. An uploaded table `is_removable`.
    """

    title: str
    dataset_id: str | None = None
    layout_kind: LayoutKind | None = None
    spot_table_fingerprint: str | None = None
    is_related: bool = True
    is_removable: bool = False


def add_reference_controls(context: RequestContext, references: dict[str, Reference]) -> Reference | None:
    """Add a choice among `references`, and buttons for spot tables. Return None if no reference is chosen."""
    controls, accepts_any = context.controls, context.url_state.get_flag(FIRST_REFERENCE_PARAMETER)
    default = next((key for key, reference in references.items() if reference.is_related or accepts_any), "")
    titles = ({} if default else {"": "Choose"}) | {key: reference.title for key, reference in references.items()}
    key = controls.add_select("with", "Compare with", titles, default, allow_radio=False) if references else ""
    reference = references.get(key)
    button = html.Button([build_icon("upload"), html.Span("Add spot proportions")], className="btn btn-sm btn-quiet")
    remove_button = Button(
        "", icon="trash", tooltip="Remove this table", action="remove-spots", argument={"table": key, "removed": True}
    )
    buttons = [FileUpload(button, id=UPLOAD_ID), remove_button if reference and reference.is_removable else None]
    controls.add_element(Container(Inline(buttons), css_class="control"))
    return reference


def pin_reference(context: RequestContext) -> UrlUpdate:
    """Write the reference into the URL, so that a dataset which is added later does not change what a pin shows."""
    controls = context.controls
    return UrlUpdate({} if "with" in controls.unmatched_values else {"with": controls.values["with"]})


def list_references(context: RequestContext) -> dict[str, Reference]:
    """Return the dataset's other layout, the spot tables and the datasets with matching cell types, by URL value."""
    dataset, labels = context.dataset, get_selected_labels(context)
    type_names = labels.names if labels else ()
    references = {"layout": Reference("Its other positions")} if len(dataset.layout_kinds) > 1 else {}
    for table in list_spot_tables(dataset):
        if not table.is_removed or table.fingerprint == context.url_state.get_text("with"):
            title = f"{table.name} (removed)" if table.is_removed else table.name
            references[table.fingerprint] = Reference(
                title, spot_table_fingerprint=table.fingerprint, is_removable=not table.is_removed
            )
    candidates = context.library.list_datasets()
    for spots in list_deconvolved_spots(candidates):
        is_related = _is_same_tissue(type_names, tuple(spots.result.info[PROPORTION_COLUMNS_KEY]))
        references[spots.fingerprint] = Reference(
            f"{spots.name}, proportions", spot_table_fingerprint=spots.fingerprint, is_related=is_related
        )
    fits = dataset.list_current_results(lambda provides: provides.is_model)
    fit_reference_ids = {dataset_id for fit in fits for dataset_id in find_reference_ids(dataset, fit.key)}
    for candidate in candidates:
        other_names = candidate.get_labels().names if candidate.label_column and candidate.id != dataset.id else ()
        if len(match_names(type_names, other_names)) >= MIN_SHARED_TYPES:
            is_related = candidate.id in fit_reference_ids or _is_same_tissue(type_names, other_names)
            for kind in candidate.layout_kinds:
                title = candidate.name + (", predicted" if kind == "predicted" else "")
                references[f"{candidate.id}-{kind}"] = Reference(title, candidate.id, kind, is_related=is_related)
    return references


def _is_same_tissue(type_names: Sequence[str], other_names: Sequence[str]) -> bool:
    """Return whether most cell types are shared. Numbered clusters have the same names in any two datasets."""
    shared_names = match_names(tuple(type_names), tuple(other_names))
    named_count = sum(not name.casefold().removeprefix("cluster").strip(" _").isdigit() for name in shared_names)
    return named_count > MIN_RELATED_FRACTION * min(len(type_names), len(other_names))


@register_action("add-spots")
def add_spot_table(context: RequestContext, upload: dict[str, str]) -> ActionResponse:
    """Store an uploaded file, whose `contents` is a base64 data URL, and select it as the reference."""
    spot_table = store_spot_table(context.dataset, decode_upload(upload), upload["name"])
    message = f"Added {format_count(len(spot_table.table), 'spot')}."
    return ActionResponse(message, {"with": spot_table.fingerprint})


@register_action("remove-spots")
def remove_spot_table(context: RequestContext, request: dict[str, Any]) -> ActionResponse:
    """Remove the spot table `request["table"]` from the choices, or restore it if `request["removed"]` is false."""
    dataset = context.library.dataset(request.get("dataset", context.dataset.id))
    spot_table = set_spot_table_removed(dataset, request["table"], is_removed=request["removed"])
    if not request["removed"]:
        return ActionResponse(f"Restored {spot_table.name}.")
    undo_request = request | {"dataset": dataset.id, "removed": False}
    return ActionResponse(f"Removed {spot_table.name}.", {"with": None}, undo=("remove-spots", undo_request))


def register_callbacks(app: Dash, settings: ServerSettings) -> None:
    register_upload_action(app, UPLOAD_ID, "add-spots")
