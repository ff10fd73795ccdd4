"""Whether a server is frozen, and whether and when one that has failed is started again."""

from __future__ import annotations

import time

_LONGEST_DELAY_S = 10.0
_STEADY_S = 10.0  # After this long, a failure is no longer part of a crash loop.
_FORGIVEN_S = 600.0  # And after this long, earlier failures no longer count against the limit.


def cpu_ns(pid: int) -> int | None:
    """The exact CPU time of all of a process's threads, or None if it is gone."""
    try:
        return time.clock_gettime_ns((~pid << 3) | 2)  # What clock_getcpuclockid() gives.
    except OSError:
        return None


class Pulse:
    """A server has threads that wake every second, however slow its pipelines are.

    So one that uses no CPU time at all is frozen. Looks are counted, not seconds, because after a
    pause of the whole host every server would seem frozen.
    """

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._cpu_ns: int | None = -1
        self._looks = 0

    def still_for(self) -> int:
        """Take a look, and say in how many in a row nothing has moved."""
        before, self._cpu_ns = self._cpu_ns, cpu_ns(self.pid)
        self._looks = self._looks + 1 if before == self._cpu_ns else 0
        return self._looks


class Restarts:
    def __init__(self, most: int) -> None:
        self.count = 0
        self._most = most
        self._counted = self._in_a_row = 0

    def delay_s(self, lived_s: float) -> float | None:
        """How long to wait before the next start, or None to give up."""
        if lived_s > _FORGIVEN_S:
            self._counted = 0
        if lived_s > _STEADY_S:
            self._in_a_row = 0
        if self._counted >= self._most:
            return None
        self.count += 1
        self._counted += 1
        self._in_a_row += 1
        doublings = min(self._in_a_row - 2, 16)
        return 0.0 if doublings < 0 else min(0.25 * 2**doublings, _LONGEST_DELAY_S)
