"""Decides when one process under `dsrun advise` measures its loaders, and writes its reports.

It runs in each process of the user's command. A *loop* is the training loop around one loader. From
the end of the first step, all loops are *watched* (timed) for some seconds. Then the loop that has
waited most has a *trial*, which times its steps while batches are ready. Last, each loader is
*examined*: is the service able to load it? The reports are files in a folder that the launcher, the
`dsrun advise` process, reads.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import psutil

from dsrun.config.offload_options import WATCH_FOLDER_VARIABLE, WATCH_SECONDS_VARIABLE
from dsrun.net.messages import Message, advice
from dsrun.net.messages.advice import LoopTimes, Trainer
from dsrun.process import threads

_REPORT_S = 0.5
_LEAST_PATIENCE_S = 15.0
_CGROUP = Path("/sys/fs/cgroup")


class Watched(Protocol):
    """What a session needs of a loop."""

    times: LoopTimes
    is_tried: bool

    def examine(self) -> None: ...


class Session:
    """One process's progress through the watch, the trial and the examination."""

    def __init__(self) -> None:
        self.folder = Path(os.environ.get(WATCH_FOLDER_VARIABLE, os.devnull))
        self.seconds = float(os.environ.get(WATCH_SECONDS_VARIABLE, 0))
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        """Starts afresh. A forked child does so too, since it reports for itself."""
        self.is_watching = False
        self.waited_s = 0.0  # For all loaders together.
        self.before_exit: list[Callable[[], object]] = []
        self._loops: list[Watched] = []
        self._report = Trainer([])
        self._began: _Usage | None = None  # As it was when the watch began.
        self._reporters: dict[str, Callable[[], Message]] = {}

    def add(self, loop: Watched) -> None:
        self._loops.append(loop)
        self._report.loops.append(loop.times)
        self.keep_reporting("trainer", self._current_report)

    def keep_reporting(self, name: str, report: Callable[[], Message]) -> None:
        """Has the result of `report` written under this name regularly, and at the exit."""
        if not self._reporters:
            threads.start("reports", self._keep_writing, lambda _: None)
            atexit.register(self._at_exit, os.getpid())
        self._reporters[name] = report

    def claim(self, key: str) -> bool:
        """Takes a piece of work for this process. Returns False if another rank has taken it."""
        with contextlib.suppress(OSError):
            (self.folder / f"{key}{advice.CLAIM}").touch(exist_ok=False)
            return True
        return False

    def write(self, name: str, report: Message) -> None:
        with contextlib.suppress(OSError):  # The launcher has gone.
            advice.write(self.folder / f"{os.getpid()}-{name}", report)

    def write_all(self) -> None:
        for name, report in list(self._reporters.items()):
            self.write(name, report())

    def note_step(self) -> None:
        """Called after each step of any loop. It begins the watch, and ends it when time is up."""
        if not self._began:
            self._began, self.is_watching = _Usage(), True
        elif self.is_watching and time.monotonic() > self._began.at + self.seconds:
            self._current_report()
            self.is_watching = False

    def is_turn_of(self, loop: Watched) -> bool:
        """Whether `loop` is to have its trial now, as the one that has waited most.

        Once that trial is over or overdue, this finishes the session.
        """
        if self.is_watching or not self._began or self._report.is_done:
            return False
        chosen = max(self._loops, key=lambda each: each.times.lost_s)
        patience_s = max(self.seconds / 2, _LEAST_PATIENCE_S)
        if chosen is loop:
            patience_s *= 2
        if chosen.is_tried or time.monotonic() > self._began.at + self.seconds + patience_s:
            self._finish()
        return chosen is loop and not self._report.is_done

    def _finish(self) -> None:
        """Starts the examinations, and reports that the measuring is done.

        The launcher then interrupts the program, so the traceback of that is hidden.
        """
        for loop in self._loops:
            if loop.times.steps:
                with contextlib.suppress(OSError, RuntimeError):  # Python may refuse at its exit.
                    loop.examine()
        self._report.is_done = True
        show = sys.excepthook

        def show_unless_stopped(kind: type[BaseException], *error: Any) -> None:
            if kind is not KeyboardInterrupt:
                show(kind, *error)

        sys.excepthook = show_unless_stopped

    def _current_report(self) -> Trainer:
        """The report on this process's loops, brought up to date if the watch is still on."""
        if self._began and self.is_watching:
            self._began.describe_since(self._report)
        return self._report

    def _keep_writing(self) -> None:
        while True:
            time.sleep(_REPORT_S)
            self.write_all()

    def _at_exit(self, pid: int) -> None:
        """Writes the last reports. A program that ends early is judged by what has been seen."""
        if pid == os.getpid():
            if self._loops and not self._report.is_done:
                self._current_report()
                self.is_watching = False
                self._finish()
            for action in self.before_exit:
                action()
            self.write_all()


class _Usage:
    """A reading of this process's cores: their number, their idle time, and its own use of them."""

    def __init__(self) -> None:
        cores, each = os.sched_getaffinity(0), psutil.cpu_times(percpu=True)
        self.at, self.cores, self.own_s = time.monotonic(), float(len(cores)), time.process_time()
        self.idle_s = sum(one.idle + one.iowait for n, one in enumerate(each) if n in cores)
        with contextlib.suppress(OSError, ValueError):  # A container may have a quota.
            quota, period = map(int, (_CGROUP / "cpu.max").read_text().split())
            used_s = int((_CGROUP / "cpu.stat").read_text().split()[1]) / 1e6
            if quota / period < self.cores:
                self.cores, self.idle_s = quota / period, quota / period * self.at - used_s

    def describe_since(self, report: Trainer) -> None:
        """Enters in `report` how the cores were used between this reading and now."""
        now = _Usage()
        report.watched_s, report.cores = now.at - self.at, now.cores
        report.idle_cores = (now.idle_s - self.idle_s) / report.watched_s
        report.own_cpu_s = now.own_s - self.own_s


SESSION = Session()
