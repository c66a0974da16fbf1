"""Limit the number of concurrent requests, so that no user can occupy every server thread."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import flask

from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.parallel import N_THREADS

CONNECTION_CHECK_INTERVAL_S = 0.2


@dataclass(frozen=True)
class RequestLimits:
    """The limits of one kind of request. An open request is running or waiting, and blocks a thread either way."""

    max_running: int
    max_running_per_user: int
    max_open: int
    max_open_per_user: int


# A browser opens six connections, and a class may share one account. `max_running` bounds the memory of the process.
PAGE_LIMITS = RequestLimits(max_running=8, max_running_per_user=4, max_open=96, max_open_per_user=32)
TILE_LIMITS = RequestLimits(
    max_running=N_THREADS + 2, max_running_per_user=N_THREADS + 1, max_open=160, max_open_per_user=128
)
SERVER_THREADS = PAGE_LIMITS.max_open + TILE_LIMITS.max_open  # so that tiles never take the threads of pages


class ClientDisconnectedError(NichelensError):
    """The browser closed the connection, so nobody will read the response."""


class RequestLimiter:
    """A semaphore with a total limit and a limit for each user. Waiting users are served round-robin."""

    def __init__(self, limits: RequestLimits = PAGE_LIMITS) -> None:
        self._limits, self._lock = limits, threading.Lock()
        self._open_counts, self._running_counts = Counter[str](), Counter[str]()
        self._queues: dict[str, deque[threading.Event]] = {}  # the user who has waited longest is first

    @contextmanager
    def acquire_slot(self, user_name: str, check_connection: Callable[[], None]) -> Iterator[None]:
        """Wait for a free slot and hold it for the block. Too many open requests give HTTP 429."""
        limits, slot_event = self._limits, threading.Event()
        with self._lock:
            if self._open_counts[user_name] >= limits.max_open_per_user:
                flask.abort(429, f"You have {limits.max_open_per_user} requests open. Wait for them, then try again.")
            if self._open_counts.total() >= limits.max_open:
                flask.abort(429, "The server is busy. Try again in a moment.")
            self._open_counts[user_name] += 1
            self._queues.setdefault(user_name, deque()).append(slot_event)
            self._grant_slot()
        try:
            while not slot_event.wait(CONNECTION_CHECK_INTERVAL_S):
                check_connection()
            check_connection()
            yield
        finally:
            with self._lock:
                self._open_counts[user_name] -= 1
                if slot_event.is_set():
                    self._running_counts[user_name] -= 1
                    self._grant_slot()
                else:
                    self._queues[user_name].remove(slot_event)
                    if not self._queues[user_name]:
                        del self._queues[user_name]

    def _grant_slot(self) -> None:
        """Wake one request of the first user who may run another, and move that user to the end."""
        limits, counts = self._limits, self._running_counts
        user_name = next((name for name in self._queues if counts[name] < limits.max_running_per_user), None)
        if user_name is not None and counts.total() < limits.max_running:
            queue = self._queues.pop(user_name)
            counts[user_name] += 1
            queue.popleft().set()
            if queue:
                self._queues[user_name] = queue


def create_connection_check() -> Callable[..., None]:
    """Return a function that raises ClientDisconnectedError if the current request's client has disconnected.

    Any thread may call it. It ignores its arguments, so it can serve as a progress listener.
    """
    is_disconnected = flask.request.environ.get("waitress.client_disconnected") if flask.has_request_context() else None

    def check_connection(*_: object) -> None:
        if is_disconnected and is_disconnected():
            raise ClientDisconnectedError("The browser closed the connection.")

    return check_connection


def install_request_limiter(server: flask.Flask) -> None:
    """Apply a `RequestLimiter` to the POST requests of authenticated users, which render pages and run actions."""
    limiter = RequestLimiter()

    @server.before_request
    def acquire_request_slot() -> None:
        if flask.request.method == "POST" and "user" in flask.g:
            flask.g.request_slot = ExitStack()
            flask.g.request_slot.enter_context(limiter.acquire_slot(flask.g.user.name, create_connection_check()))

    @server.teardown_request
    def release_request_slot(_: BaseException | None) -> None:
        if "request_slot" in flask.g:
            flask.g.pop("request_slot").close()
