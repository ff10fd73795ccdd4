"""Tells when a runner holds copies of so much of its image that a new runner is the better one.

Reading a Python object changes its reference count, so the kernel copies its page. In time each
runner would hold all of a list of file names. Such copies add to its private memory but not to its
resident memory, which tells them from a cache that its successor would have to fill again.
"""

from __future__ import annotations

import contextlib
import time

import psutil

_LEAST_COPIED_BYTES = 24 << 20
_MOST_GROWTH = 0.1  # Of the copies.
_LOOK_S, _WORK_PER_LOOK = 0.5, 100


class CopiedPages:
    """Counts from its first look, by when a runner has set itself up."""

    def __init__(self) -> None:
        self._due = time.monotonic() + _LOOK_S
        self._first: tuple[int, int] | None = None

    def are_too_many(self) -> bool:
        if (start := time.monotonic()) < self._due:
            return False
        copied = grown = 0
        before_s = time.thread_time()  # On a busy host, the clock would put the next look far off.
        with contextlib.suppress(OSError, psutil.Error):
            used = psutil.Process().memory_full_info()
            now = used.uss, used.rss - used.shared
            self._first = self._first or now
            grown = now[1] - self._first[1]
            copied = now[0] - self._first[0] - grown
        self._due = start + max(_LOOK_S, _WORK_PER_LOOK * (time.thread_time() - before_s))
        return copied > _LEAST_COPIED_BYTES and grown < _MOST_GROWTH * copied
