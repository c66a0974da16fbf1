"""The table of groups, in which they are chosen, coloured and named."""

import json
from functools import lru_cache
from typing import Any

import dash_bootstrap_components as dbc
import numpy as np
import pandas as pd
from dash import html

from nichelens.dashboard.components.blocks import build_icon
from nichelens.dashboard.components.plotted_groups import MAX_UNPAGED_GROUPS, PlottedGroups, add_plotted_groups_control
from nichelens.dashboard.framework.cards import Card, TableDownload, TableSpec
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Button, Container, FormGroup, Node, TextField
from nichelens.dashboard.pages.annotate.actions import GroupsRequest, SplitRequest, get_name_field
from nichelens.dashboard.pages.annotate.view import GroupsKey, GroupView
from nichelens.data.core.groups import MISSING_GROUP_NAME, Groups
from nichelens.data.editing.history import list_history
from nichelens.data.editing.labelling import compute_group_fingerprint, list_overlapping_groups
from nichelens.data.runtime.formatting import format_count
from nichelens.models.tasks.common.spill_over_task import can_flag_spill_over

HEADERS = {"label": "Name", "n_cells": "Cells", "colour": "Colour", "markers": "Top markers"}


def add_listing_controls(context: RequestContext, groups: Groups) -> PlottedGroups:
    """Return the groups to list and plot. Many groups get a search by name, and are divided into pages."""
    if len(groups) <= MAX_UNPAGED_GROUPS:
        return PlottedGroups(np.arange(len(groups)))
    text = context.controls.add_text_input("find", "Find a group").strip().casefold()
    codes = np.flatnonzero([text in name.casefold() for name in groups.names])
    page = add_plotted_groups_control(context, groups.sizes[codes], noun="matches" if text else "groups")
    note = f"The search matches {len(codes):,} of {format_count(len(groups), 'group')}." if text else ""
    return PlottedGroups(codes[page.indices], page.note or note)


def get_group_fingerprints(groups: Groups, names: list[str]) -> dict[str, str]:
    """Return the `compute_group_fingerprint` of each of `names`."""
    key = GroupsKey(groups.fingerprint, groups)
    return dict(zip(names, _compute_fingerprints(key, tuple(names)), strict=True))


@lru_cache(maxsize=16)
def _compute_fingerprints(key: GroupsKey, names: tuple[str, ...]) -> list[str]:
    return [compute_group_fingerprint(key.groups, name) for name in names]


def render_group_table(
    context: RequestContext, view: GroupView, listed: PlottedGroups, chosen_names: list[str], height: int
) -> Node:
    """Return the table of the `listed` groups. Enter in a name stores all names, except those of a proposed split."""
    groups, codes = view.groups, listed.indices.tolist()
    markers = [[context.dataset.gene_display_names[index] for index in indices] for indices in view.rank_markers()]
    fingerprints = get_group_fingerprints(groups, [groups.names[code] for code in codes])
    rows = [
        _render_row(context, view, code, fingerprint, markers[code], name in chosen_names)
        for code, (name, fingerprint) in zip(codes, fingerprints.items(), strict=True)
    ]
    header = html.Div([html.Span(), html.Span(), *(html.Span(HEADERS[key]) for key in ("label", "n_cells", "markers"))])
    table = pd.DataFrame({"label": groups.names, "n_cells": groups.sizes})
    table = table.assign(colour=table["label"].map(view.colours), markers=list(map(", ".join, markers)))
    style = {"style": {"height": f"{height}px"}}
    card = Card(
        "groups",
        f"{view.title}: {format_count(len(groups), 'group')}",
        Container([header, *rows], id="group-rows", css_class="group-table", attributes=style),
        tools=[
            _render_save_button(view, fingerprints),
            None if view.split else _render_undo_button(context),
            _render_test_button(context, view),
            TableDownload(TableSpec("groups", f"Groups of {view.title}", table, headers=HEADERS)),
        ],
        caption=listed.note or None,
        hint="Equal names merge groups."
        + (" Markers are not checked for spill-over." if view.layer and can_flag_spill_over(context.dataset) else ""),
    )
    return card if view.split else FormGroup(card)


def _render_save_button(view: GroupView, fingerprints: dict[str, str]) -> Button:
    if view.split is None:
        request = GroupsRequest(column=view.column, fingerprints=fingerprints)
        return Button("Save names", variant="primary", action="rename-groups", argument=request)
    parents = list_overlapping_groups(view.column_groups, view.groups.codes >= 0)
    split_request = SplitRequest(
        column=view.column,
        fingerprints=get_group_fingerprints(view.column_groups, parents),
        parts=view.groups.fingerprint,
    )
    return Button("Merge into the labels", variant="primary", action="apply-split", argument=split_request)


def _render_undo_button(context: RequestContext) -> Button | None:
    entries = list_history(context.dataset)
    entry = next((entry for entry in entries if not entry.is_reverted and entry.reverted_edit_id is None), None)
    if entry is None:
        return None
    return Button(
        "",
        icon="arrow-counterclockwise",
        tooltip=f"Undo: {entry.summary}",
        id="undo-latest",
        action="undo-edit",
        argument={"dataset": context.dataset.id, "edit": entry.id},
    )


def _render_test_button(context: RequestContext, view: GroupView) -> Button | None:
    """Return a link to the full marker test of the displayed groups, if they are a column."""
    if view.layer is None or view.split:
        return None
    changes = {"tab": "markers", "column": view.column, "results": context.results.list_pinned_keys() or None}
    tooltip = "Test all genes, with fold changes and spill-over flags"
    return Button("All markers", variant="link", tooltip=tooltip, page="genes", changes=changes)


def _render_row(
    context: RequestContext, view: GroupView, code: int, fingerprint: str, markers: list[str], is_chosen: bool
) -> Container:
    name, can_edit = view.groups.names[code], context.user.can_edit
    # assets/annotate.js handles the `data-` attributes.
    toggle: dict[str, Any] = {"data-choose-group": name, "aria-label": f"Choose {name}", "aria-pressed": is_chosen}
    icon = build_icon("check-square-fill" if is_chosen else "square")
    colour_input = dbc.Input(
        type="color",
        value=view.colours[name],
        disabled=not can_edit or view.split is not None or name == MISSING_GROUP_NAME,
    )
    colour_request: dict[str, Any] = {"data-colour-request": json.dumps({"column": view.column, "group": name})}
    cells: list[Node] = [
        html.Button(icon, type="button", **toggle),
        html.Label([html.Span(f"Colour of {name}", className="visually-hidden"), colour_input], **colour_request),
        TextField(get_name_field(fingerprint), f"Name of {name}", name) if can_edit else html.Span(name, title=name),
        html.Span(f"{view.groups.sizes[code]:,}"),
        Container([Button(gene, variant="link", changes={"gene": gene}) for gene in markers], css_class="gene-links"),
    ]
    return Container(cells, id=f"group-{fingerprint}", css_class="chosen" if is_chosen else None)
