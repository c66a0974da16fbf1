"""Handlers for the two kinds of request that the browser's scripts send: render a page, and run an action."""

import logging
from dataclasses import replace
from typing import Any

import flask
from dash import html

from nichelens.dashboard.access.accounts import User
from nichelens.dashboard.access.settings import ServerSettings
from nichelens.dashboard.components.builder import build_components
from nichelens.dashboard.framework.component_diff import diff_components
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Container, EmptyState
from nichelens.dashboard.framework.filter_state import complete_filter_of_link
from nichelens.dashboard.framework.integration_state import complete_opened_link
from nichelens.dashboard.framework.page_wording import reword_for_page
from nichelens.dashboard.framework.registry import ACTIONS, ActionResponse
from nichelens.dashboard.framework.render_output import RenderOutput
from nichelens.dashboard.framework.screen import Screen
from nichelens.dashboard.framework.url_state import UrlState
from nichelens.dashboard.shell import actions, clicks, downloads  # noqa: F401  (registers their actions)
from nichelens.dashboard.shell.hover import invalidate_hovered_maps
from nichelens.dashboard.shell.layout import ROOT_ID, render_page
from nichelens.dashboard.shell.routing import get_page, has_dataset
from nichelens.data.runtime.errors import NichelensError, format_error

# The reported screen is clipped to these ranges, which bound the size of a map's raster.
WIDTH_RANGE_PX = 600, 3840
HEIGHT_RANGE_PX = 400, 2160
PIXEL_RATIO_RANGE = 1, 2

log = logging.getLogger(__name__)


def handle_render_request(settings: ServerSettings, user: User, request: dict[str, Any]) -> dict[str, Any]:
    """Render the requested URL, and return what `applyRenderResponse` in assets/app.js reads."""
    context = _parse_request(settings, user, request)
    try:
        if not request["digests"] and has_dataset(context):  # the first request of a browser tab
            opened_url_state = complete_opened_link(context.url_state, context.dataset)
            context = context.derive_context(url_state=complete_filter_of_link(opened_url_state, context.dataset))
        output = render_page(context)
        root = build_components(output.root, output.context)
    except Exception as error:
        log.exception("Could not render %s", context.url_state)
        output = _render_error_page(context, error)
        root = build_components(output.root, context)
    invalidate_hovered_maps(user)
    page = get_page(context)
    url_state = output.get_browser_url_state() if has_dataset(output.context) else output.url_state
    diff = diff_components(request["digests"], root)
    return {
        "serial": request["serial"],
        "url": str(replace(url_state, page=page.name)),
        "title": f"{page.title} · Nichelens",
        "updates": diff.updates,
        "digests": diff.digests,
        "values": output.control_values,
        "poll": output.needs_polling,
        "persistent": url_state.list_persistent_parameters(),
    }


def handle_action_request(settings: ServerSettings, user: User, name: str) -> tuple[dict[str, Any], int]:
    """Run an action with the JSON body of the current Flask request. Return the response body and its HTTP status."""
    if name not in ACTIONS:
        flask.abort(404)
    request = flask.request.get_json()
    context = _parse_request(settings, user, request)
    try:
        response = ACTIONS[name].handler(context, request.get("argument")) or ActionResponse()
    except NichelensError as error:
        return {"error": reword_for_page(str(error), context.controls.labels)}, 200
    except Exception as error:
        log.exception("Could not run the action %s", name)
        return {"error": format_error(error)}, 500
    return response.to_json(), 200


def _render_error_page(context: RequestContext, error: Exception) -> RenderOutput:
    home_link = html.A("Back to the datasets", href=context.settings.prefix)
    empty_state = EmptyState("This page could not be rendered", format_error(error), home_link)
    return RenderOutput(context, Container(empty_state, id=ROOT_ID))


def _parse_request(settings: ServerSettings, user: User, request: dict[str, Any]) -> RequestContext:
    try:
        screen_fields = request["screen"]
        screen = Screen(
            width=_clip_to_range(int(screen_fields["width"]), WIDTH_RANGE_PX),
            height=_clip_to_range(int(screen_fields["height"]), HEIGHT_RANGE_PX),
            pixel_ratio=_clip_to_range(float(screen_fields["pixelRatio"]), PIXEL_RATIO_RANGE),
            theme="dark" if screen_fields["theme"] == "dark" else "light",
        )
        url_state, fields = UrlState.from_url(str(request["url"])), dict(request.get("fields", {}))
    except KeyError, TypeError, ValueError, OverflowError:
        flask.abort(400, "The server cannot read this request. Reload the page.")
    return RequestContext(settings, url_state, screen, fields, user)


def _clip_to_range[T: float](value: T, limits: tuple[T, T]) -> T:
    """NaN becomes the lower limit."""
    return min(max(limits[0], value), limits[1])
