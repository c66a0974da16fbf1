"""A thread-safe LRU cache that is limited by the total size of its values."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future


class MemoryCache[T]:
    """Evicts the least recently used values once their sizes sum to more than `capacity`. The newest one stays.

    `get_size` defaults to 1 for each value.
    """

    def __init__(self, capacity: int, get_size: Callable[[T], int] = lambda value: 1) -> None:
        self._capacity, self._get_size, self._total_size = capacity, get_size, 0
        self._entries: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()
        self._pending: dict[Hashable, Future[T]] = {}
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def get_or_create(self, key: Hashable, create: Callable[[], T]) -> T:
        """Return the value of `key`. Of several threads that miss it, one calls `create`, and the others wait."""
        future = Future[T]()
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                return self._entries[key][0]
            pending = self._pending.setdefault(key, future)
        if pending is not future:
            return pending.result()
        try:
            value = create()
            self._insert(key, value)
        except BaseException as error:
            future.set_exception(error)
            raise
        finally:
            with self._lock:
                del self._pending[key]
        future.set_result(value)
        return value

    def _insert(self, key: Hashable, value: T) -> None:
        size = self._get_size(value)
        with self._lock:
            self._entries[key] = value, size
            self._total_size += size
            while self._total_size > self._capacity and len(self._entries) > 1:
                self._total_size -= self._entries.popitem(last=False)[1][1]
