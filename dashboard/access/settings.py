"""The configuration of a server."""

import ipaddress
import re
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from urllib.parse import urlsplit

from nichelens.dashboard.access.access_token import generate_token
from nichelens.dashboard.access.accounts import AccountStore
from nichelens.data.library import Library
from nichelens.data.runtime.errors import NichelensError


@dataclass(frozen=True)
class ServerSettings:
    """The validated configuration of one server. Every valid configuration requires a login or the token.

    Attributes
    ----------
    library
        The library to serve.
    permitted_directories
        The only directories from which the browser may import files, apart from uploads.
    prefix
        The URL path of the dashboard. It begins and ends with a slash.
    host
        The address to listen on.
    urls
        The public URLs, if users reach the server by a host name or through a reverse proxy.
    user_header
        The header in which the reverse proxy sends the name of the user that it authenticated.
    proxy
        The IP address of the reverse proxy. User and forwarding headers from other addresses are ignored.
    token
        The secret that admits a request while no login is required.
    is_read_only
        Whether `library` is the temporary overlay of a read-only library. Every user is then a viewer.
    """

    library: Library
    permitted_directories: tuple[Path, ...] = ()
    prefix: str = "/"
    host: str = "127.0.0.1"
    urls: tuple[str, ...] = ()
    user_header: str | None = None
    proxy: str = "127.0.0.1"
    token: str = field(default_factory=generate_token, repr=False)
    is_read_only: bool = False

    def __post_init__(self) -> None:
        if not self.token:
            raise NichelensError("The server's token must not be empty.")
        if not re.fullmatch(r"/([\w~-][\w.~-]*/)*", self.prefix, re.ASCII):
            raise NichelensError(f"--prefix {self.prefix!r} must be a plain URL path, such as /nichelens/.")
        for url in self.urls:
            if urlsplit(url).scheme not in ("http", "https") or not urlsplit(url).hostname:
                raise NichelensError(
                    f"--url {url!r} must be an absolute URL, such as https://lab.example.org/nichelens/."
                )
        if not is_ip_address(self.proxy):
            raise NichelensError(f"--proxy {self.proxy!r} must be an IP address.")
        if self.is_shared and not self.user_header and not self.accounts.is_enabled:
            raise NichelensError(
                "Other machines could reach this server, so it needs a login. Create an account first "
                "(nichelens account add NAME --role editor), or let a reverse proxy authenticate users (--user-header)."
            )

    @property
    def accounts(self) -> AccountStore:
        return AccountStore(self.library)

    @property
    def is_shared(self) -> bool:
        """Whether other machines can reach the server, directly or through a reverse proxy."""
        return bool(self.urls or self.user_header) or not is_loopback(self.host)

    @property
    def requires_login(self) -> bool:
        return self.is_shared or self.accounts.is_enabled


def is_ip_address(host: str) -> bool:
    try:
        return bool(ipaddress.ip_address(host))
    except ValueError:
        return False


@lru_cache(maxsize=64)  # every request calls it several times, and a pan sends dozens of requests
def is_loopback(host: str) -> bool:
    return host == "localhost" or (is_ip_address(host) and ipaddress.ip_address(host).is_loopback)
