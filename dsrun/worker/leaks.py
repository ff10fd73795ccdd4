"""Finds a runner that leaks, in time to replace it before its host runs out of memory.

A leak is growth that goes on while the runner delivers. One that fills a buffer, catches up or
makes one large batch is left alone, since its successor would need the same again.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil

from dsrun.process import cpu_quota

_LOOKS = 4  # At each of which it was larger.
_RESERVE = 0.04  # Of the memory.
_LOOKS_AHEAD = 3
_LEAST_BYTES = 32 << 20
# The files of control groups of version 2 and 1: the limit, the use, and its counts' prefix.
_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


class Growth:
    """One runner's own memory, at the looks before which it `has_delivered`."""

    def __init__(self, pid: int) -> None:
        self.has_delivered = False
        self.size_bytes = 0
        self._pid, self._first = pid, 0
        self._sizes: collections.deque[int] = collections.deque(maxlen=_LOOKS)

    def look(self) -> None:
        if self.has_delivered:
            with contextlib.suppress(psutil.Error):
                used = psutil.Process(self._pid).memory_info()
                self.note(used.rss - used.shared)

    def note(self, size_bytes: int) -> None:
        self.has_delivered, self.size_bytes, self._first = (
            False,
            size_bytes,
            self._first or size_bytes,
        )
        self._sizes.append(size_bytes)

    @property
    def leaked_bytes(self) -> int:
        sizes = list(self._sizes)
        is_steady = len(sizes) == _LOOKS and sizes == sorted(set(sizes))
        return self.size_bytes - self._first if is_steady else 0


class LeakWatch:
    """Looks at the memory that is left, at regular times."""

    def __init__(self) -> None:
        self._spare_bytes: float | None = None

    def worst(self, growths: Iterable[Growth], spare_bytes: float) -> Growth | None:
        """The one to replace, if the memory would otherwise be used up within a few looks."""
        before, self._spare_bytes = self._spare_bytes or spare_bytes, spare_bytes
        if spare_bytes > _LOOKS_AHEAD * max(before - spare_bytes, 0):
            return None
        leaking = [growth for growth in growths if growth.leaked_bytes >= _LEAST_BYTES]
        return max(leaking, key=lambda growth: growth.leaked_bytes, default=None)


def spare_bytes(proc: Path = Path("/proc/self")) -> float:
    """What is left above a reserve, on the host and under the limits of control groups."""
    host = psutil.virtual_memory()
    rooms = [(host.available, host.total), *_rooms_of_groups(proc)]
    return min(free - _RESERVE * total for free, total in rooms)


def _rooms_of_groups(proc: Path) -> Iterator[tuple[int, int]]:
    for controller, (limit, use, prefix) in _FILES.items():
        for folder in cpu_quota.group_folders(controller, proc):
            # Without a limit, the file is missing or says "max".
            with contextlib.suppress(OSError, ValueError, KeyError):
                most, used = (int((folder / name).read_text()) for name in (limit, use))
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                cached = sum(int(counts[f"{prefix}{age}_file"]) for age in ("active", "inactive"))
                yield most - used + cached, most
