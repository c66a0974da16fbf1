"""The page header: links to the pages, the dataset picker, the theme switch and the signed-in user."""

from typing import Any

import dash_bootstrap_components as dbc
from dash import html

from nichelens.dashboard.components.blocks import build_icon
from nichelens.dashboard.components.inputs import get_setting_id, to_options
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Badge, Container, get_link_attributes
from nichelens.dashboard.framework.filter_state import encode_current_filter
from nichelens.dashboard.framework.registry import load_pages
from nichelens.dashboard.shell.routing import get_page, has_dataset, uses_dataset


def render_header(context: RequestContext) -> Container:
    current_page, prefix = get_page(context), context.settings.prefix
    filter_query = encode_current_filter(context.url_state, context.library)
    page_links = [
        html.A(
            [build_icon(page.icon), html.Span(page.title)],
            href=prefix + str(context.url_state.with_page(page.name).with_changes(filter_query)),
            id=f"link-{page.name}",
            title=page.title,
            className="active" if page is current_page else "",
            **get_link_attributes(page=page.name),
        )
        for page in load_pages().values()
    ]
    children = [
        html.Span([html.Img(src=f"{prefix}assets/logo.svg", alt=""), "Nichelens"], className="brand"),
        html.Nav(page_links),
        html.Div(_render_dataset_picker(context) if uses_dataset(context) else None, id="dataset-picker"),
        _render_icon_button("circle-half", "Switch between light and dark", {"data-theme-toggle": ""}),
        _render_account(context),
    ]
    return Container(children, tag="Header", css_class="top")


def _render_icon_button(icon: str, label: str, attributes: dict[str, Any]) -> html.Button:
    attributes = attributes | {"aria-label": label}
    return html.Button(build_icon(icon), className="btn btn-sm btn-quiet", title=label, **attributes)


def _render_dataset_picker(context: RequestContext) -> html.Label | None:
    names = {dataset.id: dataset.name for dataset in context.library.list_datasets()}
    dataset_id = context.controls.values["dataset"] = context.dataset.id if has_dataset(context) else ""
    select = dbc.Select(to_options(names), dataset_id, id=get_setting_id("dataset"), size="sm", placeholder="Choose")
    return html.Label([html.Span("Dataset", className="visually-hidden"), select]) if names else None


def _render_account(context: RequestContext) -> Container | None:
    """Return the name of a signed-in user, with a sign-out button unless a reverse proxy handles the login."""
    user, settings = context.user, context.settings
    badge = None if user.can_edit else Badge("Read-only" if settings.is_read_only else "Viewer")
    if not user.name:
        return Container(badge, id="account") if badge else None
    sign_out_button = _render_icon_button("box-arrow-right", "Sign out", {})
    children = [
        html.Span(user.name, className="muted", title=f"Signed in as {user.name} ({user.role})"),
        badge,
        None if settings.user_header else html.Form(sign_out_button, method="post", action=f"{settings.prefix}logout"),
    ]
    return Container(children, id="account")
