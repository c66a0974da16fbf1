"""The route from which the browser loads the tiles of maps."""

import re

import flask

from nichelens.dashboard.access.rate_limits import TILE_LIMITS, RequestLimiter, create_connection_check
from nichelens.dashboard.access.settings import ServerSettings
from nichelens.dashboard.framework.page_wording import reword_for_page
from nichelens.dashboard.maps.tiles import InvalidTileError, TileAddress, UnknownTileKeyError, ViewTileAddress, get_tile
from nichelens.dashboard.server.security import get_current_user
from nichelens.data.runtime.errors import NichelensError

ADDRESS_PATTERN = re.compile("N/N/N/N|N/N/N,N/N,N".replace("N", "(-?[0-9]{1,10})"))
CACHE_CONTROL = "private, max-age=604800, immutable"


def add_tile_route(server: flask.Flask, settings: ServerSettings) -> None:
    """Serve tiles. HTTP 410 asks the browser to render the page again, and 409 reports a damaged attachment."""
    limiter = RequestLimiter(TILE_LIMITS)

    def send_tile(key: str, address: str) -> flask.Response:
        if not (match := ADDRESS_PATTERN.fullmatch(address)):
            flask.abort(404, "The address of a tile is its pixel ratio, level, column and row.")
        numbers = [int(group) for group in match.groups() if group]
        try:
            tile = get_tile(
                key,
                TileAddress(*numbers) if len(numbers) == len(TileAddress._fields) else ViewTileAddress(*numbers),
                lambda: limiter.acquire_slot(get_current_user().name, create_connection_check()),
            )
        except UnknownTileKeyError as error:
            flask.abort(410, str(error))
        except InvalidTileError as error:
            flask.abort(404, str(error))
        except NichelensError as error:
            flask.abort(409, reword_for_page(str(error), {}))
        return flask.Response(tile.content, headers={"Cache-Control": CACHE_CONTROL}, content_type=tile.media_type)

    server.add_url_rule(f"{settings.prefix}_tiles/<key>/<path:address>", "tiles", send_tile)
