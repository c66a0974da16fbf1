"""The `nichelens serve` and `nichelens demo` commands, which run the web server."""

import errno
import gc
import logging
import os
import sys
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlencode, urlsplit

import click
from platformdirs import user_cache_path

from nichelens.dashboard.access.access_token import TOKEN_PARAMETER, pop_token
from nichelens.dashboard.access.rate_limits import SERVER_THREADS
from nichelens.dashboard.access.settings import ServerSettings, is_loopback
from nichelens.dashboard.commands.terminal import pass_library
from nichelens.dashboard.server.browser_launch import open_in_browser
from nichelens.dashboard.server.maintenance import start_maintenance
from nichelens.data.library import Library
from nichelens.data.maintenance.overlay import open_overlay
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.store.permissions import get_umask

MAX_CONNECTIONS = 500  # each browser keeps six open
MAX_OPEN_FILES = 10_240  # the most that every version of macOS grants

add_port_option = click.option(
    "--port", type=click.IntRange(0, 65535), default=8050, show_default=True, help="The port. 0 selects a free one."
)
add_browser_option = click.option(
    "--browser/--no-browser", "open_browser", default=True, help="Open the dashboard in a browser."
)


@click.command("serve")
@click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    help="The address to listen on. Any address other than loopback requires a login.",
)
@add_port_option
@add_browser_option
@click.option(
    "--allow",
    "permitted_directories",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    multiple=True,
    help="A directory from which editors may import files. May be repeated. "
    "[default: your home and the working directory; none on a server with a login]",
)
@click.option(
    "--url",
    "urls",
    metavar="URL",
    multiple=True,
    help="The public URL, such as https://lab.example.org/nichelens/. Requires a login. May be repeated.",
)
@click.option("--prefix", metavar="PATH", help="The URL path to serve under. [default: the path of --url, else /]")
@click.option("--user-header", metavar="NAME", help="The header in which a reverse proxy sends the signed-in user.")
@click.option(
    "--proxy",
    metavar="IP",
    default="127.0.0.1",
    show_default=True,
    help="The reverse proxy's address. User and forwarding headers from other addresses are ignored.",
)
@pass_library
def serve_dashboard(
    library: Library,
    host: str,
    port: int,
    open_browser: bool,
    permitted_directories: tuple[Path, ...],
    urls: tuple[str, ...],
    prefix: str | None,
    user_header: str | None,
    proxy: str,
) -> None:
    """Run the dashboard.

    A server without accounts prints a URL with a random token, and it admits anyone who has that token. Set
    NICHELENS_TOKEN to use a fixed token.
    """
    url_path = (prefix or (urlsplit(urls[0]).path if urls else "")).strip("/")
    settings = ServerSettings(
        library,
        permitted_directories=permitted_directories,
        prefix=f"/{url_path}/" if url_path else "/",
        host=host,
        urls=urls,
        user_header=user_header,
        proxy=proxy,
        token=pop_token(),
    )
    if not library.is_read_only:
        run_server(settings, port, open_browser)
        return
    click.echo(f"{library.directory} is read-only. Selections and new results are kept until the server stops.")
    with open_overlay(library, user_cache_path("nichelens") / "overlays") as overlay:
        run_server(replace(settings, library=overlay, is_read_only=True), port, open_browser)


@click.command("demo")
@add_port_option
@add_browser_option
@pass_library
def serve_demo(library: Library, port: int, open_browser: bool) -> None:
    """Run the dashboard on a simulated atlas, while the models train on it."""
    from nichelens.dashboard.pages.present.tour import add_tour
    from nichelens.models.demo import start_demo

    settings = ServerSettings(library, token=pop_token())  # first, so that no job inherits the token
    click.echo("Preparing the simulated atlas.")
    spatial_dataset = start_demo(library)
    add_tour(spatial_dataset)
    run_server(settings, port, open_browser, spatial_dataset.name)


def run_server(settings: ServerSettings, port: int, open_browser: bool, dataset_name: str | None = None) -> None:
    """Serve the dashboard until the process is interrupted. The browser opens `dataset_name` in Explore."""
    from nichelens.dashboard.maps.warm_up import warm_up_rasterizer

    if not settings.permitted_directories and not settings.requires_login:
        settings = replace(settings, permitted_directories=tuple(dict.fromkeys((Path.home().resolve(), Path.cwd()))))
    os.umask(get_umask(settings.library.directory))
    _raise_open_file_limit()
    start_maintenance(settings.library)
    host = "127.0.0.1" if settings.host == "localhost" else settings.host
    server = _create_wsgi_server(settings, host, port)
    root_url = f"http://{_format_url_host(host)}:{getattr(server, 'effective_port', port)}{settings.prefix}"
    query = {} if settings.requires_login else {TOKEN_PARAMETER: settings.token}
    entry_url = f"{root_url}?{urlencode(query)}".removesuffix("?")
    click.echo(
        f"Nichelens is at {entry_url} with the library {settings.library.directory}. "
        "Ctrl+C stops the server, but not its jobs."
    )
    if not is_loopback(host) and not any(url.startswith("https:") for url in settings.urls):
        click.echo("Passwords and data cross the network unencrypted. Use a reverse proxy with HTTPS.", err=True)
    if open_browser and not settings.is_shared:
        start_url = f"{root_url}explore?{urlencode({'dataset': dataset_name} | query)}" if dataset_name else entry_url
        threading.Thread(target=open_in_browser, args=[start_url], daemon=True).start()
    threading.Thread(target=warm_up_rasterizer, args=[settings.library], name="warm-up", daemon=True).start()
    server.run()


def _raise_open_file_limit() -> None:
    """Each connection and each memory-mapped array holds a descriptor, and the default limit of macOS is 256."""
    if sys.platform != "win32":
        import resource

        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        if soft_limit < MAX_OPEN_FILES:
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, MAX_OPEN_FILES), hard_limit))


def _create_wsgi_server(settings: ServerSettings, host: str, port: int) -> Any:
    # Start-up creates only permanent objects, so collecting garbage during it, or among them later, wastes time.
    gc.disable()
    # Imported here so that the other commands start without loading Dash.
    import waitress

    from nichelens.dashboard.server.app import create_app
    from nichelens.dashboard.server.security import MAX_BODY_BYTES

    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # it warns whenever two requests arrive together
    try:
        flask_app = create_app(settings).server
    finally:
        gc.freeze()
        gc.enable()
    try:
        return waitress.create_server(
            flask_app,
            host=host,
            port=port,
            threads=SERVER_THREADS,
            channel_request_lookahead=1,  # lets waitress detect a disconnected client
            connection_limit=MAX_CONNECTIONS,
            asyncore_use_poll=True,
            max_request_body_size=MAX_BODY_BYTES,
            clear_untrusted_proxy_headers=False,  # the app itself accepts them only from `settings.proxy`
            ident="Nichelens",
        )
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise NichelensError(f"Port {port} is in use. Choose another with --port.") from error
        raise NichelensError(f"Cannot listen on {host}, port {port}: {error}") from error


def _format_url_host(host: str) -> str:
    """Return the host part of a URL that reaches a server listening on `host` from the same machine."""
    return {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(host, f"[{host}]" if ":" in host else host)
