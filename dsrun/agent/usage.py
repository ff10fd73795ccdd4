"""Measures the CPU and memory that a rank's servers use, and how many cores their host has idle.

A *rank* is one of the service's processes, and its *servers* are a worker and perhaps a dispatcher.
A worker's *runners*, the processes that run the user's code, count as part of it. The figures go to
the coordinator with each heartbeat.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Protocol

import psutil

from dsrun.net.messages.agents import DISPATCHER, WORKER, HostUsage, ServerUsage
from dsrun.process import limits, threads
from dsrun.process.rates import RateWindow
from dsrun.worker.orders import Runners

_SAMPLE_S = 2.0
_MEMORY_EVERY_S = 5.0
# Reading a process's memory walks its page tables. So a large one is read less often, to keep the
# cost within this share of a core.
_MEMORY_SHARE_OF_A_CORE = 0.001


class ProcessTable:
    """Finds descendants. Unlike psutil's children(), it reads only the processes that are new."""

    def __init__(self) -> None:
        self._parents: dict[int, int] = {}

    def update(self) -> None:
        """Note the parent of each new process, and forget the processes that have ended."""
        known, self._parents = self._parents, {}
        for pid in psutil.pids():
            try:
                self._parents[pid] = known[pid] if pid in known else psutil.Process(pid).ppid()
            except psutil.Error:
                self._parents[pid] = 0

    def with_descendants(self, pids: Iterable[int]) -> set[int]:
        found = generation = set(pids)
        while generation:
            generation = {p for p, parent in self._parents.items() if parent in generation} - found
            found = found | generation
        return found


class ServerMeter:
    """Measures one server together with its runners and their descendants."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._window = RateWindow()
        # `_seen_s` is the processes' total CPU time at the last sample, which can fall. `_cpu_s`
        # adds up only its rises.
        self._seen_s = self._cpu_s = self._memory_due = 0.0
        self._memory_bytes: int | None = None

    def sample(self, pids: set[int], ended_cpu_s: float = 0.0) -> ServerUsage:
        """The CPU and memory use of these processes. `ended_cpu_s` is the CPU time of runners that
        have ended.
        """
        now, processes, seen_s = time.monotonic(), [], ended_cpu_s
        for pid in pids:
            with contextlib.suppress(psutil.Error):
                processes.append(process := psutil.Process(pid))
                seen_s += sum(process.cpu_times()[:4])  # With the children that it has waited for.
        # The total falls when a process leaves the tree without having been waited for.
        self._cpu_s += max(0.0, seen_s - self._seen_s)
        self._seen_s = seen_s
        self._window.add(now, {"cpu_s": self._cpu_s})
        if now >= self._memory_due:
            before_s = time.thread_time()
            self._memory_bytes = sum(map(_memory_bytes, processes))
            cost_s = time.thread_time() - before_s
            self._memory_due = now + max(_MEMORY_EVERY_S, cost_s / _MEMORY_SHARE_OF_A_CORE)
        rates = self._window.rates(now)
        return ServerUsage(
            round(rates["cpu_s"], 3) if rates else None, self._memory_bytes, round(self._cpu_s, 2)
        )


def _memory_bytes(process: psutil.Process) -> int:
    """A process's share of the memory, or 0 if it can't be read.

    Forked processes share most of their pages, and PSS counts each page once.
    """
    with contextlib.suppress(psutil.Error):
        return process.memory_full_info().pss
    with contextlib.suppress(psutil.Error):
        return process.memory_info().rss
    return 0


def _idle_s() -> float:
    """The total idle time of the cores that this process may use, including waits for I/O.

    psutil's list does not say which core an entry is for, and the cores' numbers can have gaps. So
    this reads /proc.
    """
    allowed = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    rows = [line.split(None, 6) for line in Path("/proc/stat").read_text().splitlines()]
    ticks = sum(int(row[4]) + int(row[5]) for row in rows if row[0] in allowed)
    return ticks / os.sysconf("SC_CLK_TCK")


class IdleCores:
    """Measures how many cores are idle, as far as the quotas of its control groups let this process
    use them.
    """

    def __init__(self, proc: Path = Path("/proc/self")) -> None:
        self._proc = proc
        self._window = RateWindow()
        self._idle_s = 0.0

    def sample(self, now: float, idle_s: float) -> float | None:
        """Take the total idle time so far, and return the idle cores, or None until there are
        samples enough.
        """
        quotas = limits.quotas(self._proc)
        self._idle_s = max(self._idle_s, idle_s)  # The kernel's count can step back by a tick.
        used_s = {group: quota.used_s for group, quota in quotas.items()}
        self._window.add(now, {"idle_s": self._idle_s, **used_s})
        if not (rates := self._window.rates(now)):
            return None
        # What is left of each control group's quota, in cores.
        left = [quota.cores - rates[group] for group, quota in quotas.items()]
        return round(max(0.0, min([rates["idle_s"], *left])), 2)


class Measured(Protocol):
    """What is needed of a server's process in order to measure it. `pid` is 0 until it runs."""

    pid: int
    runners: Runners


class UsageMonitor:
    """Samples a rank's servers in a thread: /proc can block, and the heartbeat must not."""

    def __init__(
        self, process_of: Callable[[str], Measured | None], on_error: Callable[[Exception], object]
    ) -> None:
        self.latest = HostUsage()
        self._process_of = process_of
        self._table, self._idle_cores = ProcessTable(), IdleCores()
        self._meters: dict[str, ServerMeter] = {}
        self._closed = threading.Event()
        threads.start("usage", self._run, on_error)

    def _run(self) -> None:
        while not self._closed.wait(_SAMPLE_S):
            try:
                self.latest = self._sample()
            except OSError:  # Out of descriptors, perhaps.
                self.latest = HostUsage()

    def _sample(self) -> HostUsage:
        self._table.update()
        servers = {}
        for role in DISPATCHER, WORKER:
            if (process := self._process_of(role)) and process.pid:
                if role not in self._meters or self._meters[role].pid != process.pid:
                    self._meters[role] = ServerMeter(process.pid)
                # Runners are forked by a fork server, so they are not among the worker's
                # descendants.
                runners = process.runners
                pids = self._table.with_descendants([process.pid, *runners.pids])
                servers[role] = self._meters[role].sample(pids, runners.ended_cpu_s)
        return HostUsage(self._idle_cores.sample(time.monotonic(), _idle_s()), servers)

    def close(self) -> None:
        self._closed.set()
