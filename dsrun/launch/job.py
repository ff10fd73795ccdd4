"""Waiting on a job, and taking it down in order."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable

from dsrun.errors import DsrunError
from dsrun.launch.layout import LaunchPlan
from dsrun.launch.output import Output
from dsrun.launch.rank_group import RankGroup
from dsrun.launch.spec import LaunchSpec
from dsrun.logs import LOGGER
from dsrun.process.signals import SignalPipe

# Time for a trainer to save a checkpoint, or for an agent to stop its servers.
GRACE_S = 10.0
# A released watchdog is done within ten seconds.
WATCHDOG_S = 12.0
# make and timeout pass on a signal that the whole process group has just had. That is still one.
_REPEAT_S = 0.2


class Launch:
    """A running launch. All waits go through it, so output and signals are always handled."""

    def __init__(self, ranks: RankGroup | None, signals: SignalPipe) -> None:
        """Without `ranks`, it has none so far."""
        self.ranks = ranks or RankGroup(LaunchPlan([], 0, {}, ""), Output(LaunchSpec()))
        self.first_signal: int | None = None
        self._signals = signals
        self._impatient = False
        self._repeats_until = 0.0

    def wait(self, done: Callable[[], object], timeout_s: float | None = None) -> bool:
        """Return whether `done()` came true in time."""
        deadline = None if timeout_s is None else time.monotonic() + timeout_s
        while not done():
            if deadline is not None and time.monotonic() >= deadline:
                return False
            self.ranks.pump(self._signals, deadline)
            self._take_signals()
        return True

    def wait_unless_hurried(self, done: Callable[[], object], timeout_s: float = GRACE_S) -> None:
        """A wait that a second signal cuts short."""
        self.wait(lambda: done() or self._impatient, timeout_s)

    def is_over(self) -> bool:
        return bool(self.first_signal or self.ranks.failure or self.ranks.finished)

    def wait_for_start(self, timeout_s: float) -> None:
        if not self.wait(lambda: self.ranks.all_started or self.is_over(), timeout_s):
            raise DsrunError(
                f"Start-up took more than {timeout_s:g} s; see --verbose, or raise "
                f"--start-timeout. So far {self.ranks.describe_start()}"
            )

    def end_ranks(self, grace_s: float = GRACE_S) -> None:
        """SIGTERM, then the watchdogs' SIGKILL, each with a bounded wait."""
        self.ranks.ask_to_stop()
        self.wait_unless_hurried(lambda: not self.ranks.worth_waiting_for, grace_s)
        self.ranks.release()
        self.wait(lambda: not self.ranks.running, WATCHDOG_S)

    def _take_signals(self) -> None:
        for number in self._signals.take():
            if self.first_signal is None:
                self.first_signal = number
                self._repeats_until = time.monotonic() + _REPEAT_S
                LOGGER.info("stopping on %s", signal.Signals(number).name)
            elif time.monotonic() > self._repeats_until:
                self._impatient = True
