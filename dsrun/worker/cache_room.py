"""The memory that a runner may spend on a pipeline's caches, and their figures for the status."""

from __future__ import annotations

import threading
from collections.abc import Callable

from dsrun.net.messages.status import CacheUse

OVERHEAD_BYTES = 256  # What is spent on an entry, however small it is.


class CacheRoom:
    """Any thread may use it. Nothing makes way for newer data, since the oldest is due next."""

    def __init__(self, size_bytes: int, on_change: Callable[[], None]) -> None:
        self.size_bytes = self.free_bytes = size_bytes
        self._on_change = on_change
        self._lock = threading.RLock()  # The garbage collector may give room back.
        self._uses: dict[str, CacheUse] = {}

    def take(self, name: str, size_bytes: int) -> None:
        """A negative size gives room back."""
        with self._lock:
            self.free_bytes -= size_bytes
            self._uses.setdefault(name, CacheUse(name)).size_bytes += size_bytes

    def count(self, name: str, *, hits: int = 0, misses: int = 0) -> None:
        """In elements."""
        with self._lock:
            use = self._uses.setdefault(name, CacheUse(name))
            use.hits, use.misses = use.hits + hits, use.misses + misses
        self._on_change()

    def uses(self) -> list[CacheUse]:
        return list(self._uses.copy().values())
