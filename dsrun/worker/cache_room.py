"""Counts the memory that a runner spends on a pipeline's cache() steps, and their hits."""

from __future__ import annotations

import threading
from collections.abc import Callable

from dsrun.net.messages.status import CacheUse

OVERHEAD_BYTES = 256  # What is spent on an entry, however small it is.


class CacheRoom:
    """The memory budget that a runner's caches share. Any thread may use it.

    Nothing makes way for newer data, since the oldest is due next.
    """

    def __init__(self, size_bytes: int, on_change: Callable[[], None]) -> None:
        self.size_bytes = self.free_bytes = size_bytes
        self._on_change = on_change
        self._lock = threading.RLock()  # The garbage collector may give room back.
        self._uses: dict[str, CacheUse] = {}

    def take(self, name: str, size_bytes: int) -> None:
        """Charges memory to the cache `name`, even beyond the budget.

        A negative size gives it back.
        """
        with self._lock:
            self.free_bytes -= size_bytes
            self._uses.setdefault(name, CacheUse(name)).size_bytes += size_bytes

    def count(self, name: str, *, hits: int = 0, misses: int = 0) -> None:
        """Adds to the numbers of elements that the cache `name` had, and lacked."""
        with self._lock:
            use = self._uses.setdefault(name, CacheUse(name))
            use.hits, use.misses = use.hits + hits, use.misses + misses
        self._on_change()

    def uses(self) -> list[CacheUse]:
        """Each cache's figures, for the status."""
        return list(self._uses.copy().values())
