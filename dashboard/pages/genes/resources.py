"""The Resources tab, which manages gene sets and ligand-receptor tables, and the control that selects one."""

from dataclasses import replace
from typing import Any

import dash_bootstrap_components as dbc
from dash import Dash, Input, State, dcc, html

from nichelens.dashboard.access.settings import ServerSettings
from nichelens.dashboard.components.blocks import build_icon
from nichelens.dashboard.framework.cards import Card
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Badge, Button, Container, EmptyState, FileUpload, Node, Row, Stack
from nichelens.dashboard.framework.file_uploads import decode_upload
from nichelens.dashboard.framework.registry import ActionResponse, register_action
from nichelens.data.core.gene_matching import infer_species
from nichelens.data.resources.download import PUBLISHED_RESOURCES, download_resource
from nichelens.data.resources.parsing import read_resource
from nichelens.data.resources.store import KIND_NAMES, Resource, ResourceKind, ResourceStore, compute_gene_coverage
from nichelens.data.resources.subsets import ALL_ROWS, SubsetRequiredError, TableSubsets
from nichelens.data.runtime.formatting import format_count

UPLOAD_ID = "resource-upload"
FILE_STORE_ID = "resource-file"  # holds the last file in the browser, to send it again with a subset
SUBSET_FORM_ID, SUBSET_PROMPT_ID = "resource-subset-form", "resource-subset-prompt"
SUBSET_SELECT_ID, SUBSET_BUTTON_ID = "resource-subset", "resource-subset-add"
# The contents are cleared, so that a corrected file of the same name can be sent again.
SEND_FILE_JS = f"""(contents, name) => {{
    if (!contents) return;
    dash_clientside.set_props("{FILE_STORE_ID}", {{ data: {{ name, contents }} }});
    dash_clientside.set_props("{SUBSET_FORM_ID}", {{ hidden: true }});
    nichelens.runAction("add-resource", {{ name, contents }});
    dash_clientside.set_props("{UPLOAD_ID}", {{ contents: null }});
}}"""
SEND_SUBSET_JS = """(clicks, file, subset) => {
    if (clicks && file) nichelens.runAction("add-resource", { ...file, subset });
}"""
FORMAT_DESCRIPTIONS = {
    "Gene sets": "A GMT file, or a table (CSV, TSV or .xlsx) with the columns “gene set” and “gene”.",
    "Ligand-receptor pairs": "A table with the columns “ligand” and “receptor”. Join subunits by _ or +.",
}
CONTROL_LABELS: dict[ResourceKind, str] = {"gene_sets": "Gene sets", "pairs": "Ligand-receptor table"}


def register_callbacks(app: Dash, settings: ServerSettings) -> None:
    app.clientside_callback(SEND_FILE_JS, Input(UPLOAD_ID, "contents"), State(UPLOAD_ID, "filename"))
    states = State(FILE_STORE_ID, "data"), State(SUBSET_SELECT_ID, "value")
    app.clientside_callback(SEND_SUBSET_JS, Input(SUBSET_BUTTON_ID, "n_clicks"), *states)


def select_resource(context: RequestContext, kind: ResourceKind) -> str | None:
    """Add a control for the resources of `kind`, and return the selected id.

    The default resource is returned as None, so that the page and the command line have the same cache key.
    """
    store = ResourceStore(context.library)
    names = {resource.id: resource.name for resource in store.list_resources(kind)}
    default_id = store.resolve_resource(kind, context.dataset).id
    selected_id = context.controls.add_select(f"{kind}_from", CONTROL_LABELS[kind], names, default_id)
    return None if selected_id == default_id else selected_id


def render_missing_resource(context: RequestContext, kind: ResourceKind) -> EmptyState | None:
    """Return an empty state with download buttons if the library has no resource of `kind` for the dataset."""
    if ResourceStore(context.library).list_default_candidates(kind, context.dataset):
        return None
    buttons = [
        Button(
            f"Fetch {published.name}", icon="cloud-download", variant="primary", action="fetch-resource", argument=key
        )
        for key, published in PUBLISHED_RESOURCES.items()
        if published.kind == kind and published.species == _get_published_species(context)
    ]
    buttons.append(Button("Add your own file", changes={"tab": "resources"}))
    text = "Fetch a collection from its publisher, or add your own. It is stored in the library for all datasets."
    return EmptyState(f"No {KIND_NAMES[kind]} yet", text, buttons, icon="collection")


def render_resources_tab(context: RequestContext) -> Node:
    for heading, description in FORMAT_DESCRIPTIONS.items():
        context.controls.add_heading(heading)
        context.controls.add_element(html.P(description, className="muted"))
    resources = ResourceStore(context.library).list_resources()
    items = [_render_stored_resource(context, resource) for resource in resources]
    placeholder = html.P("There are no resources yet.", className="muted")
    stored_list = Container(items or placeholder, css_class="padded stack", id="resource-list")
    stored_card = Card("stored", "In the library", stored_list)
    return Row([Stack([stored_card, _render_upload_card()]), _render_published_card(resources)])


def _get_published_species(context: RequestContext) -> str:
    """Return the species, of those with published collections, that is closest to the dataset's."""
    return "mouse" if infer_species(context.dataset.genes) in ("mouse", "rat") else "human"


def _render_list_item(title: str, detail: str, *trailing_elements: Node) -> Container:
    text = Container([html.Strong(title), Container(detail, css_class="muted small")], css_class="flex-grow-1")
    return Container([text, *trailing_elements], css_class="d-flex align-items-center gap-2")


def _render_stored_resource(context: RequestContext, resource: Resource) -> Container:
    n_matched_genes = compute_gene_coverage(resource, context.dataset).n_case_insensitive
    coverage = f"matches {n_matched_genes:,} of this dataset's {format_count(context.dataset.n_genes, 'gene')}"
    detail = " · ".join(filter(None, [resource.description, coverage, resource.source]))
    badge = Badge("For the demo", "warning") if resource.is_simulated else None
    remove_button = Button(
        "",
        icon="trash",
        tooltip=f"Remove {resource.name}",
        action="remove-resource",
        argument=resource.id,
        confirm=f"Remove {resource.name} from the library? Results that were computed from it are not removed.",
    )
    return _render_list_item(resource.name, detail, badge, remove_button)


def _render_published_card(stored_resources: list[Resource]) -> Card:
    stored_names = {resource.name for resource in stored_resources}
    items = [
        _render_list_item(
            published.name,
            f"{KIND_NAMES[published.kind].capitalize()} · {published.attribution}",
            Badge("In the library", "good")
            if published.name in stored_names
            else Button("Fetch", icon="cloud-download", tooltip=published.url, action="fetch-resource", argument=key),
        )
        for key, published in PUBLISHED_RESOURCES.items()
    ]
    caption = "Fetch makes the server download one file from its publisher. Nothing about your data is sent."
    return Card("published", "Published collections", Container(items, css_class="padded stack"), caption=caption)


def _render_upload_card() -> Card:
    browse_button = html.Button("Choose a file", className="btn btn-sm btn-quiet")
    drop_zone = html.Div(
        [build_icon("upload"), html.P("Drop a file here"), browse_button],
        className="empty-state",
        style={"minHeight": 130},
    )
    body = Container([FileUpload(drop_zone, id=UPLOAD_ID), _render_subset_form()], css_class="padded stack")
    return Card("upload", "Add your own", body)


def _render_subset_form() -> Container:
    """Render a hidden form, which `_build_subset_form_props` fills when a file with several subsets is uploaded."""
    label = html.Label(
        [html.Span(id=SUBSET_PROMPT_ID), dbc.Select(id=SUBSET_SELECT_ID, size="sm")], className="control"
    )
    button = html.Button("Add this subset", id=SUBSET_BUTTON_ID, type="button", className="btn btn-sm btn-primary mt-2")
    return Container([label, button, dcc.Store(id=FILE_STORE_ID)], id=SUBSET_FORM_ID, hidden=True)


def _build_subset_form_props(file_name: str, subsets: TableSubsets, selected: str | None) -> dict[str, dict[str, Any]]:
    """Return the component properties that show the subset form with the subsets of a file."""
    labels = {name: f"{name} ({format_count(count, 'row')})" for name, count in subsets.row_counts.items()}
    options = [{"value": name, "label": label} for name, label in (labels | {ALL_ROWS: "All rows, pooled"}).items()]
    return {
        SUBSET_FORM_ID: {"hidden": False},
        SUBSET_PROMPT_ID: {"children": f"Subsets of {file_name}, by {' and '.join(subsets.columns)}"},
        SUBSET_SELECT_ID: {"options": options, "value": selected or options[0]["value"]},
    }


def _build_added_response(resource: Resource, *notes: str) -> ActionResponse:
    """Confirm that `resource` was added, and select it."""
    message = " ".join([f"Added {resource.name}: {resource.description}.", *notes])
    return ActionResponse(message, changes={f"{resource.kind}_from": resource.id})


@register_action("add-resource")
def add_resource(context: RequestContext, upload: dict[str, str]) -> ActionResponse:
    """Add an `upload`, which has a file's `name`, its `contents` as a data URL, and optionally a `subset`."""
    file_name, content = upload["name"], decode_upload(upload)
    try:
        parsed = read_resource(content, file_name, subset=upload.get("subset"), species=_get_published_species(context))
    except SubsetRequiredError as error:
        message = f"{file_name} contains several resources or species. Choose under “Add your own” which one to add."
        return ActionResponse(message, props=_build_subset_form_props(file_name, error.subsets, None))
    response = _build_added_response(parsed.add_as_user_file(ResourceStore(context.library), file_name), *parsed.notes)
    if parsed.subsets:
        return replace(response, props=_build_subset_form_props(file_name, parsed.subsets, parsed.subset))
    return response


@register_action("fetch-resource")
def fetch_resource(context: RequestContext, key: str) -> ActionResponse:
    return _build_added_response(download_resource(ResourceStore(context.library), key))


@register_action("remove-resource")
def remove_resource(context: RequestContext, resource_id: str) -> ActionResponse:
    store = ResourceStore(context.library)
    resource = store.get_resource(resource_id)
    store.remove_resource(resource)
    return ActionResponse(f"Removed {resource.name}.")
