"""Authenticate and authorize every request, also on loopback. A route is denied unless it is allowed here."""

import socket
from functools import partial
from typing import NoReturn
from urllib.parse import quote, urlencode, urlsplit

import flask
from werkzeug.exceptions import HTTPException, RequestEntityTooLarge
from werkzeug.wrappers import Response

from nichelens.dashboard.access.access_token import (
    TOKEN_PARAMETER,
    get_submitted_token,
    has_valid_token,
    set_token_cookie,
)
from nichelens.dashboard.access.accounts import READ_ONLY_MESSAGE, User
from nichelens.dashboard.access.settings import ServerSettings, is_ip_address, is_loopback
from nichelens.dashboard.framework.registry import ACTIONS
from nichelens.dashboard.server.entry_pages import render_error_page, render_token_page
from nichelens.dashboard.server.login import authenticate_request, redirect_within_server
from nichelens.data.runtime.acting_user import ACTING_USER
from nichelens.data.runtime.errors import NichelensError, format_error

MAX_BODY_BYTES = 64 * 2**20  # for editors; larger files are uploaded in chunks
MAX_VIEWER_BODY_BYTES = 4 * 2**20  # a viewer sends no files, and parsed JSON takes many times its size
MAX_ANONYMOUS_BODY_BYTES = 2**14  # enough for the sign-in form
SECURITY_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Content-Security-Policy": (
        "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; frame-ancestors 'self'; base-uri 'none'; "
        "form-action 'self'; object-src 'none'"
    ),
}
RENDER_CALLBACK_OUTPUT = "response.data"  # identifies the only Dash callback that viewers may call

# Flask routes, without the prefix. Viewers may only GET theirs.
PUBLIC_ROUTES = ("healthz", "login", "logout")  # with token authentication, only healthz
VIEWER_ROUTES = ("", "<path:path>", "_dash-layout", "_dash-dependencies")
VIEWER_ROUTE_PREFIXES = ("assets/", "_dash-component-suites/", "_download/", "_tiles/")


def install_security_checks(server: flask.Flask, settings: ServerSettings) -> None:
    """Register the checks before every request, the headers after it, and the error handlers."""
    server.config.update(MAX_CONTENT_LENGTH=MAX_BODY_BYTES)
    # First in the list, so that it also precedes the hooks that Dash has registered.
    server.before_request_funcs.setdefault(None, []).insert(0, partial(_authorize_request, settings))
    server.after_request(partial(_add_response_headers, settings))
    for error_class in HTTPException, NichelensError, OSError:
        server.register_error_handler(error_class, _handle_error)


def get_current_user() -> User:
    """Return the authenticated user of the current request."""
    return flask.g.user


def _authorize_request(settings: ServerSettings) -> Response | None:
    """Return None to let the request proceed. Otherwise abort it, or return the response that replaces it."""
    request = flask.request
    request.max_content_length = MAX_ANONYMOUS_BODY_BYTES
    route = request.url_rule.rule.removeprefix(settings.prefix) if request.url_rule else None
    requires_token = route != "healthz" and not settings.requires_login
    if requires_token and authenticate_request(settings) is None:
        return _require_token(settings)
    _validate_host(settings)
    _validate_origin(settings)
    flask.g.sets_token_cookie = requires_token and has_valid_token(settings.token)
    if TOKEN_PARAMETER in request.args and request.method == "GET" and _accepts_html():
        # The redirect strips the token, so it cannot reach a bookmark, a link, a pin or a Referer header.
        return redirect_within_server(settings, _get_requested_path(settings))
    if route is not None and route not in PUBLIC_ROUTES:  # without a route, Flask answers 404 or redirects
        user = authenticate_request(settings) or _require_sign_in(settings)
        user = flask.g.user = User(user.name, "viewer", READ_ONLY_MESSAGE) if settings.is_read_only else user
        ACTING_USER.set(user.name)
        request.max_content_length = MAX_BODY_BYTES if user.can_edit else MAX_VIEWER_BODY_BYTES
        if not user.can_edit and not _is_allowed_for_viewers(route):
            flask.abort(403, user.denial_message)
    return None


def _add_response_headers(settings: ServerSettings, response: flask.Response) -> flask.Response:
    response.headers.update(SECURITY_HEADERS)
    # Dash serves plotly.js and other large scripts with only an ETag, so the browser may store and revalidate them.
    response.headers.setdefault("Cache-Control", "no-cache" if "ETag" in response.headers else "no-store")
    if flask.g.get("sets_token_cookie"):
        set_token_cookie(response, settings.token, settings.prefix)
    cache_control = response.cache_control
    if "user" in flask.g and not (cache_control.no_store or cache_control.private):  # a shared cache must not store it
        cache_control.public, cache_control.private = False, True
    return response


def _handle_error(error: Exception) -> tuple[str | dict[str, str | None], int]:
    """Return the error's message as an HTML page or as JSON, with its status code."""
    status_code, message = (
        (error.code, error.description) if isinstance(error, HTTPException) else (500, format_error(error))
    )
    if isinstance(error, RequestEntityTooLarge):
        message = f"This request exceeds the limit of {flask.request.max_content_length:,} bytes."
    return render_error_page(message or "") if _accepts_html() else {"error": message}, status_code or 500


def _validate_host(settings: ServerSettings) -> None:
    """Abort unless the Host header is one of the server's names. This prevents DNS rebinding."""
    host = urlsplit(f"//{flask.request.host}").hostname or ""
    server_names = [urlsplit(url).hostname for url in settings.urls] + [settings.host, socket.gethostname().lower()]
    if not (is_loopback(host) or (settings.is_shared and (host in server_names or is_ip_address(host)))):
        flask.abort(400, f"The host name {host!r} is not allowed. The server's administrator can add it with --url.")


def _validate_origin(settings: ServerSettings) -> None:
    """Abort a request that another site's script, form, frame or image sent. Following a link is allowed."""
    request = flask.request
    origin = request.headers.get("Origin")
    allowed_hosts = [request.host, *(urlsplit(url).netloc.lower() for url in settings.urls)]
    is_navigation = request.method == "GET" and request.headers.get("Sec-Fetch-Dest") == "document"
    is_cross_origin = request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site") and not is_navigation
    if is_cross_origin or (origin is not None and origin.partition("://")[2] not in allowed_hosts):
        flask.abort(403, "This request came from another site. If that is this server's public URL, add it with --url.")


def _require_sign_in(settings: ServerSettings) -> NoReturn:
    if settings.user_header:
        flask.abort(403, "The request has no user header from the reverse proxy. Open the proxy's URL instead.")
    if not _accepts_html():
        flask.abort(401, "You are not signed in. Reload the page to sign in.")
    flask.abort(flask.redirect(_get_login_url(settings)))


def _require_token(settings: ServerSettings) -> Response:
    if not _accepts_html():
        flask.abort(401, "This server needs its token. Open the URL that it printed at start-up.")
    error_message = "" if get_submitted_token() is None else "That token is not valid for this server."
    return flask.make_response(render_token_page(_get_login_url(settings), error_message), 401)


def _get_login_url(settings: ServerSettings) -> str:
    request = flask.request
    next_path = request.args.get("next", "") if request.endpoint == "login" else _get_requested_path(settings)
    return f"{settings.prefix}login?{urlencode({'next': next_path})}"


def _get_requested_path(settings: ServerSettings) -> str:
    """Return the request's path and query, relative to the prefix and without the token."""
    request = flask.request
    query = [(name, value) for name, value in request.args.items(multi=True) if name != TOKEN_PARAMETER]
    path = request.path.removeprefix(settings.prefix.removesuffix("/")).removeprefix("/")
    return f"{quote(path)}?{urlencode(query)}".removesuffix("?")


def _is_allowed_for_viewers(route: str) -> bool:
    request = flask.request
    if request.method in ("GET", "HEAD"):
        return route in VIEWER_ROUTES or route.startswith(VIEWER_ROUTE_PREFIXES)
    if route == "_action/<name>":
        action = ACTIONS.get((request.view_args or {})["name"])
        return action is not None and not action.changes_library
    body = request.get_json(silent=True) if route == "_dash-update-component" else None
    return isinstance(body, dict) and body.get("output") == RENDER_CALLBACK_OUTPUT


def _accepts_html() -> bool:
    return "text/html" in flask.request.headers.get("Accept", "")
