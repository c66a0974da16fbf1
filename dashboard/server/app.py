"""Create the Dash application. One callback renders the page that the URL names, and one route runs actions."""

import logging
import re
import sqlite3
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import diskcache
import multiprocess
from dash import ALL, ClientsideFunction, Dash, DiskcacheManager, Input, Output, dcc, html

from nichelens.dashboard.access.rate_limits import install_request_limiter
from nichelens.dashboard.access.settings import ServerSettings
from nichelens.dashboard.components.inputs import GENE_SUGGESTIONS_ID
from nichelens.dashboard.framework.registry import load_pages
from nichelens.dashboard.server.login import add_login_routes
from nichelens.dashboard.server.security import get_current_user, install_security_checks
from nichelens.dashboard.server.tiles import add_tile_route
from nichelens.dashboard.shell.handlers import handle_action_request, handle_render_request
from nichelens.dashboard.shell.layout import ROOT_ID
from nichelens.data.store.filesystem import make_directory

log = logging.getLogger(__name__)

VENDOR_STYLESHEETS = ("bootstrap", "bootstrap-icons")
# The stores through which the browser calls the render callback and the Train page's background callback.
STORE_IDS = ("request", "response", "launch", "launched")
# The functions in assets/app.js, each with the Dash input that triggers it.
CLIENTSIDE_HANDLERS = {
    "handleResponse": Input("response", "data"),
    "handleSettingChange": Input({"type": "setting", "name": ALL}, "value"),
}
POLYFILL_SCRIPT = re.compile(r'<script src="[^"]*/deps/polyfill@[^"]*"></script>')


class DashWithoutPolyfill(Dash):
    """Omits the polyfill for old browsers. It replaces native string functions even in new ones, which slows plotly."""

    def interpolate_index(self, *args: Any, **kwargs: Any) -> str:
        return POLYFILL_SCRIPT.sub("", super().interpolate_index(*args, **kwargs))


def create_app(settings: ServerSettings) -> Dash:
    """Return the application with all its pages, routes and security checks. Its `server` is the WSGI application."""
    prefix = settings.prefix
    app = DashWithoutPolyfill(
        __name__,
        title="Nichelens",
        update_title=None,
        assets_folder=str(files("nichelens.assets")),
        assets_path_ignore=["vendor"],
        # As external stylesheets they load first, so the project's styles override them.
        external_stylesheets=[f"{prefix}assets/vendor/{name}.min.css" for name in VENDOR_STYLESHEETS],
        url_base_pathname=prefix,
        suppress_callback_exceptions=True,
        background_callback_manager=_create_background_manager(settings.library.paths.cache),
        compress=True,
        enable_mcp=False,
    )
    app.server.config.update(COMPRESS_ALGORITHM=["gzip"], COMPRESS_LEVEL=1)
    favicon_link = f'<link rel="icon" href="{prefix}assets/logo.svg">'
    app.index_string = app.index_string.replace("<html>", '<html lang="en">').replace("{%favicon%}", favicon_link)
    stores = [dcc.Store(store_id) for store_id in STORE_IDS]
    app.layout = html.Div([html.Div(id=ROOT_ID), *stores, html.Datalist(id=GENE_SUGGESTIONS_ID)])
    _register_callbacks(app, settings)
    _register_routes(app, settings)
    install_security_checks(app.server, settings)
    install_request_limiter(app.server)  # after the security checks, which authenticate the user
    return app


def _register_callbacks(app: Dash, settings: ServerSettings) -> None:
    for function_name, trigger in CLIENTSIDE_HANDLERS.items():
        app.clientside_callback(ClientsideFunction("nichelens", function_name), trigger)
    app.callback(Output("response", "data"), Input("request", "data"), prevent_initial_call=True)(
        lambda request: handle_render_request(settings, get_current_user(), request)
    )


def _register_routes(app: Dash, settings: ServerSettings) -> None:
    app.server.add_url_rule(
        f"{settings.prefix}_action/<name>",
        "action",
        lambda name: handle_action_request(settings, get_current_user(), name),
        methods=["POST"],
    )
    app.server.add_url_rule(f"{settings.prefix}healthz", "healthz", lambda: "ok")
    add_login_routes(app.server, settings)
    add_tile_route(app.server, settings)
    for page in load_pages().values():
        if page.register_routes:
            page.register_routes(app, settings)


def _create_background_manager(cache_directory: Path) -> DiskcacheManager:
    multiprocess.set_start_method("spawn", force=True)  # forking a multi-threaded server can deadlock
    make_directory(cache_directory)
    # The default Disk class would unpickle what it reads, and the default WAL journal fails on network file systems.
    open_cache = partial(diskcache.Cache, disk=diskcache.JSONDisk, sqlite_journal_mode="truncate")
    try:
        return DiskcacheManager(open_cache(cache_directory))
    except sqlite3.Error as error:  # a full disk or a corrupt cache must not prevent the server from starting
        log.warning(
            "Using a temporary cache, as %s cannot be opened (%s). It is safe to delete.", cache_directory, error
        )
        return DiskcacheManager(open_cache())
