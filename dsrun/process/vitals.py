"""Tells whether a process is alive or frozen, and whether and when to start a failed one again."""

from __future__ import annotations

import time

import psutil

FREEZE_CHECK_S = 0.5
_LEAST_CHECKS = 5  # However short the timeout, a process is not frozen before so many checks.
_LONGEST_DELAY_S = 10.0
_STEADY_S = 10.0  # After this long, a failure is no longer part of a crash loop.
_FORGET_FAILURES_S = 600.0  # And after this long, earlier ones no longer count against the limit.


def cpu_ns(pid: int) -> int | None:
    """The exact CPU time of all of a process's threads, or None if it is gone."""
    try:
        return time.clock_gettime_ns((~pid << 3) | 2)  # What clock_getcpuclockid() gives.
    except OSError:
        return None


def _status(pid: int) -> str:
    try:
        return psutil.Process(pid).status()
    except psutil.NoSuchProcess:
        return psutil.STATUS_DEAD
    except OSError:  # Out of descriptors, perhaps, and the clock needs none.
        return psutil.STATUS_DEAD if cpu_ns(pid) is None else psutil.STATUS_RUNNING


def is_running(pid: int) -> bool:
    return _status(pid) not in (psutil.STATUS_DEAD, psutil.STATUS_ZOMBIE)


def is_stopped(pid: int) -> bool:
    """Whether a signal or a debugger has stopped the process."""
    return _status(pid) in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)


def await_end(pid: int, timeout_s: float) -> None:
    """Waits for a process that is not this one's child to end, for at most `timeout_s`."""
    deadline = time.monotonic() + timeout_s
    while is_running(pid) and time.monotonic() < deadline:
        time.sleep(timeout_s / 5)


class FreezeDetector:
    """Tells when a process has used no CPU time at all for half of the service's timeout.

    It counts checks and not seconds. Otherwise every process would seem frozen after the whole
    host had been paused.
    """

    def __init__(self, pid: int, timeout_s: float) -> None:
        self.limit_s = max(timeout_s / 2, _LEAST_CHECKS * FREEZE_CHECK_S)
        self._pid = pid
        self._cpu_ns: int | None = -1  # Unlike any reading, so the first check is never idle.
        self._idle_checks = 0

    def is_frozen(self) -> bool:
        """Does one check, and says whether the limit is reached. Call it every FREEZE_CHECK_S."""
        before, self._cpu_ns = self._cpu_ns, cpu_ns(self._pid)
        self._idle_checks = self._idle_checks + 1 if before == self._cpu_ns else 0
        return self._idle_checks * FREEZE_CHECK_S >= self.limit_s


class Restarts:
    """Counts one server's restarts, and spaces them out. With no `most`, it never gives up."""

    def __init__(self, most: int | None) -> None:
        self.count = 0  # All restarts so far.
        self._most = most
        # These count the restarts that are held against `most`, and those of the present crash
        # loop.
        self._counted = self._in_a_row = 0

    def delay_s(self, lived_s: float) -> float | None:
        """Counts the failure of a server that ran for `lived_s`.

        Returns how long to wait before the next start, or None to give up. The first of a series of
        quick failures has no delay, the second has 0.25 s, and each further one doubles that.
        """
        if lived_s > _FORGET_FAILURES_S:
            self._counted = 0
        if lived_s > _STEADY_S:
            self._in_a_row = 0
        if self._most is not None and self._counted >= self._most:
            return None
        self.count += 1
        self._counted += 1
        self._in_a_row += 1
        doublings = min(self._in_a_row - 2, 16)
        return 0.0 if doublings < 0 else min(0.25 * 2**doublings, _LONGEST_DELAY_S)
