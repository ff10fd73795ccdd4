"""Finds a runner that leaks, in time to replace it before its host runs out of memory.

A leak is growth that goes on while the runner delivers. One that fills a buffer, catches up or
makes one large batch is left alone, since its successor would need the same again.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterable

import psutil

_LOOKS = 4  # A runner leaks if it was larger at each of so many measurements.
_LOOKS_AHEAD = 3
_LEAST_LEAK_BYTES = 32 << 20


class Growth:
    """Follows one runner's own memory. It is measured only if the runner `has_delivered` since."""

    def __init__(self, pid: int) -> None:
        self.has_delivered = False
        self.size_bytes = 0
        self._pid, self._first = pid, 0
        self._sizes: collections.deque[int] = collections.deque(maxlen=_LOOKS)

    def look(self) -> None:
        """Measures the runner's memory, if it has delivered elements since the last time."""
        if self.has_delivered:
            with contextlib.suppress(psutil.Error):
                used = psutil.Process(self._pid).memory_info()
                self.note(used.rss - used.shared)

    def note(self, size_bytes: int) -> None:
        """Records one measurement."""
        self.has_delivered = False
        self.size_bytes = size_bytes
        self._first = self._first or size_bytes
        self._sizes.append(size_bytes)

    @property
    def leaked_bytes(self) -> int:
        """Its growth since the first measurement, if each of the latest was larger. Otherwise 0."""
        sizes = list(self._sizes)
        is_steady = len(sizes) == _LOOKS and sizes == sorted(set(sizes))
        return self.size_bytes - self._first if is_steady else 0


class LeakWatch:
    """Follows the host's spare memory, and picks a leaking runner before that is used up."""

    def __init__(self) -> None:
        self._spare_bytes: float | None = None

    def worst(self, growths: Iterable[Growth], spare_bytes: float) -> Growth | None:
        """The runner that has leaked most, if memory would run out within a few more calls."""
        before, self._spare_bytes = self._spare_bytes or spare_bytes, spare_bytes
        if spare_bytes > _LOOKS_AHEAD * max(before - spare_bytes, 0):
            return None
        leaking = [growth for growth in growths if growth.leaked_bytes >= _LEAST_LEAK_BYTES]
        return max(leaking, key=lambda growth: growth.leaked_bytes, default=None)
