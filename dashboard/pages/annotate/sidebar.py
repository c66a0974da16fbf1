"""The forms of the sidebar: for the chosen groups and cells, for the marker list, and for the whole column."""

import numpy as np
from dash import html

from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import (
    Button,
    Container,
    FormGroup,
    Inline,
    Node,
    Notice,
    SelectField,
    TextField,
)
from nichelens.dashboard.pages.annotate import actions
from nichelens.dashboard.pages.annotate.group_table import get_group_fingerprints
from nichelens.dashboard.pages.annotate.view import GroupView
from nichelens.dashboard.pages.datasets.details_tab import ColumnRequest
from nichelens.dashboard.pages.explore.variables import COLUMN_PREFIX
from nichelens.data.core.group_colours import get_chosen_colours
from nichelens.data.core.marker_lists import Marker, parse_marker_list
from nichelens.data.editing.relabelling import find_target_column
from nichelens.data.runtime.formatting import format_count

MARKER_PLACEHOLDER = "T cell: CD3E, CD3D\nB cell: MS4A1\nor cells from a spreadsheet"


def add_cell_forms(context: RequestContext, view: GroupView, chosen_names: list[str], mask: np.ndarray | None) -> None:
    """Add the forms that split, merge or move the cells in `mask`, which are the chosen and selected ones."""
    forms: list[Node] = [html.P("Tick groups or draw a lasso to split, merge or move cells.", className="muted small")]
    if mask is not None:
        subject = format_count(int(mask.sum()), "cell")
        scope = " of the chosen groups in the selection" if chosen_names and context.selection else ""
        forms = [html.P(f"{subject}{scope}", className="small mb-1"), _render_split_buttons(view)]
        if context.selection:
            forms.append(_render_move_form(view))
        elif len(chosen_names) > 1:
            forms.append(_render_merge_form(view, chosen_names))
    context.controls.add_element(Container(forms, id="cell-forms"))


def _render_split_buttons(view: GroupView) -> Container:
    buttons = [Button("Split", tooltip="By another column", action="start-split", argument="column")]
    if view.layer:
        buttons = [
            Button("Sub-cluster", variant="primary", action="start-split", argument="subclusters"),
            Button("Split", tooltip="By a gene threshold or by another column", action="start-split", argument="gene"),
        ]
    return Container(Inline(buttons), css_class="mb-2")


def _render_merge_form(view: GroupView, chosen_names: list[str]) -> FormGroup:
    request = actions.GroupsRequest(column=view.column, fingerprints=get_group_fingerprints(view.groups, chosen_names))
    name_field = TextField(actions.MERGED_NAME_FIELD, "Merge into", placeholder=chosen_names[0])
    return FormGroup([name_field, Button("Merge", action="merge-groups", argument=request)])


def _render_move_form(view: GroupView) -> FormGroup:
    destinations = {" ": "A new group"} | {name: name for name in view.groups.names}
    return FormGroup(
        [
            SelectField(actions.DESTINATION_FIELD, "Move them to", " ", choices=destinations),
            TextField(actions.NEW_GROUP_FIELD, "Name of the new group"),
            Button("Move", action="reassign-cells", argument=view.column),
        ]
    )


def add_marker_form(context: RequestContext) -> tuple[Marker, ...]:
    """Add the field for the user's marker list, and return the measured genes of the list that the URL holds."""
    text = context.url_state.get_text("markers") or ""
    field = TextField(
        actions.MARKER_LIST_FIELD, "Your marker genes", text, placeholder=MARKER_PLACEHOLDER, line_count=3
    )
    clear_button = Button("Show top markers", variant="link", changes={"markers": None}) if text else None
    form = FormGroup([field, Inline([Button("Plot", action="plot-markers"), clear_button])])
    marker_list = parse_marker_list(text, context.dataset.gene_lookup)
    warning = marker_list.describe_unknown_names(context.dataset.gene_lookup)
    notice = Container(Notice(warning, variant="warning"), css_class="small mb-2") if warning else None
    context.controls.add_element(Container([form, notice], id="marker-form"))
    return marker_list.markers


def render_column_buttons(context: RequestContext, column: str) -> Container:
    """Return the button that makes `column` the cell types, and a link to its edited copy if it has one."""
    dataset, nodes = context.dataset, list[Node]()
    if (target := find_target_column(dataset, column)) != column and target in dataset.columns:
        link = Button(target, variant="link", changes={"labels": COLUMN_PREFIX + target, "chosen": None})
        nodes.append(Container(["Edits go to its copy ", link], css_class="muted small text-truncate"))
    if column != dataset.roles.label:
        nodes.append(Button("Use as cell types", icon="check2-circle", action="use-as-cell-types", argument=column))
    return Container(nodes, id="column-buttons", css_class="wide-buttons mb-2")


def add_column_forms(context: RequestContext, column: str) -> None:
    """Add the forms that copy `column`, reset its colours and delete it, and the link to label transfer."""
    dataset, controls = context.dataset, context.controls
    buttons = []
    if get_chosen_colours(dataset, column):
        buttons.append(Button("Reset colours", action="reset-colours", argument=column))
    if dataset.is_editable(column):
        request = ColumnRequest(dataset=dataset.id, column=column, fingerprint=dataset.get_column(column).fingerprint)
        buttons.append(Button("Delete column", variant="danger", action="delete-column", argument=request))
    copy_form = FormGroup(
        [
            TextField(actions.COPY_NAME_FIELD, "Name of the copy"),
            Button("Copy", action="copy-labels", argument=column),
        ]
    )
    fold = Container([html.Summary("Copy to a new column"), copy_form], tag="Details", css_class="fold")
    transfer_button = Button(
        "Transfer labels from a reference", variant="link", page="train", changes={"tab": "annotate"}
    )
    controls.add_heading("This column")
    controls.add_element(
        Container([Inline(buttons), fold, transfer_button if dataset.has_expression else None], id="column-forms")
    )
