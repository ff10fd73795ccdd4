"""Tells whether a runner's samples mostly wait, so that more runners could share its core."""

from __future__ import annotations

import contextlib
import math
import time

import psutil

from dsrun.net.messages.data import Room
from dsrun.process import limits

_MOST_RUNNERS = 128
_LEAST_WAIT_S = 0.002
_MEMORY_EVERY_S = 5.0


class Waits:
    """For the thread that makes the samples."""

    def __init__(self, most_runners: int | None) -> None:
        self._most = most_runners or _MOST_RUNNERS
        self._more, self._looked_at = 0, -math.inf

    def busy_s(self) -> float:
        """The time so far on a core, or in the queue for one."""
        queued_ns = 0
        with contextlib.suppress(OSError), open("/proc/thread-self/schedstat", "rb", 0) as counts:
            queued_ns = int(counts.read().split()[1])
        return time.process_time() + queued_ns / 1e9

    def room(self, took_s: float, busy_before_s: float) -> Room | None:
        """After a split. None unless a second runner could be of use."""
        if took_s < _LEAST_WAIT_S or self._most == 1:
            return None
        if (runners := int(took_s / max(self.busy_s() - busy_before_s, 1e-6))) < 2:
            return None
        if time.monotonic() - self._looked_at > _MEMORY_EVERY_S:
            self._looked_at = time.monotonic()
            with contextlib.suppress(OSError, psutil.Error):
                own_bytes = max(psutil.Process().memory_full_info().uss, 1 << 20)
                self._more = math.floor(limits.spare_bytes() / own_bytes)
        return Room(min(runners, self._most), self._more)
