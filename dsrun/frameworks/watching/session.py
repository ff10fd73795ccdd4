"""One process's watch: when it begins and ends, and the reports that the launcher reads."""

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
    """A loop."""

    times: LoopTimes
    is_tried: bool

    def examine(self) -> None: ...


class Session:
    """It watches from the first step's end. Then one loop has its trial, and all are examined."""

    def __init__(self) -> None:
        self.folder = Path(os.environ.get(WATCH_FOLDER_VARIABLE, os.devnull))
        self.seconds = float(os.environ.get(WATCH_SECONDS_VARIABLE, 0))
        self._forget()
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self.is_watching, self.waited_s = False, 0.0
        self.before_exit: list[Callable[[], object]] = []
        self._loops: list[Watched] = []
        self._report = Trainer([])
        self._began: _Usage | None = None
        self._sources: dict[str, Callable[[], Message]] = {}

    def add(self, loop: Watched) -> None:
        self._loops.append(loop)
        self._report.loops.append(loop.times)
        self.keep_reporting("trainer", self._as_now)

    def keep_reporting(self, name: str, report: Callable[[], Message]) -> None:
        if not self._sources:
            threads.start("reports", self._keep_writing, lambda _: None)
            atexit.register(self._exit, os.getpid())
        self._sources[name] = report

    def claim(self, key: str) -> bool:
        """Whether this process is the first of the ranks to ask."""
        with contextlib.suppress(OSError):
            (self.folder / f"{key}{advice.CLAIM}").touch(exist_ok=False)
            return True
        return False

    def write(self, name: str, report: Message) -> None:
        with contextlib.suppress(OSError):  # The launcher has gone.
            advice.write(self.folder / f"{os.getpid()}-{name}", report)

    def write_all(self) -> None:
        for name, report in list(self._sources.items()):
            self.write(name, report())

    def note_step(self) -> None:
        if not self._began:
            self._began, self.is_watching = _Usage(), True
        elif self.is_watching and time.monotonic() > self._began.at + self.seconds:
            self._as_now()
            self.is_watching = False

    def is_turn_of(self, loop: Watched) -> bool:
        """Whether it is to have its trial now. That is for the loop that has waited most."""
        if self.is_watching or not self._began or self._report.is_done:
            return False
        chosen = max(self._loops, key=lambda each: each.times.lost_s)
        patience_s = max(self.seconds / 2, _LEAST_PATIENCE_S) * (1 + (chosen is loop))
        if chosen.is_tried or time.monotonic() > self._began.at + self.seconds + patience_s:
            self._finish()
        return chosen is loop and not self._report.is_done

    def _finish(self) -> None:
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

    def _as_now(self) -> Trainer:
        if self._began and self.is_watching:
            self._began.describe_since(self._report)
        return self._report

    def _keep_writing(self) -> None:
        while True:
            time.sleep(_REPORT_S)
            self.write_all()

    def _exit(self, pid: int) -> None:
        """A program that ends early is judged by what has been seen."""
        if pid == os.getpid():
            if self._loops and not self._report.is_done:
                self._as_now()
                self.is_watching = False
                self._finish()
            for action in self.before_exit:
                action()
            self.write_all()


class _Usage:
    """The use of this process's cores so far."""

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
        now = _Usage()
        report.watched_s, report.cores = now.at - self.at, now.cores
        report.idle_cores = (now.idle_s - self.idle_s) / report.watched_s
        report.own_cpu_s = now.own_s - self.own_s


SESSION = Session()
