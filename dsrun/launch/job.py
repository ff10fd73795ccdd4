"""Runs a job of ranks from its start to its orderly end.

A *rank* is one of the job's numbered processes. The ranks run under *watchdogs*, each of which ends
its whole tree of processes once it is *released*, or once this process dies.

`Launch` does the waiting for every kind of job. The two simple kinds are here too: any command on
every rank (`dsrun -np N COMMAND`), and more workers for a running service (`dsrun join`).
"""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Sequence

from dsrun import logs
from dsrun.errors import DsrunError
from dsrun.launch.layout import LaunchPlan, announce, lay_out, lay_out_workers
from dsrun.launch.output import Output, Record
from dsrun.launch.ranks import JobKind, Ranks
from dsrun.launch.spec import LaunchSpec
from dsrun.logs import LOGGER
from dsrun.net.messages import Message, launch
from dsrun.process.signals import STOP_SIGNALS, SignalPipe, exit_status

# Time for a trainer to save a checkpoint, or for an agent to stop its servers.
GRACE_S = 10.0
# A released watchdog is done within ten seconds.
WATCHDOG_S = 12.0
# Signals within this time of the first count as the same one. Programs such as make and timeout
# pass on a signal that the whole process group has just had.
_REPEAT_S = 0.2


class Launch:
    """A running launch. All waits go through it, so output and signals are always handled."""

    def __init__(self, ranks: Ranks | None, signals: SignalPipe) -> None:
        """`ranks` is None for a launch that starts them later, or never. An empty job stands in."""
        self.ranks = ranks or Ranks(
            JobKind.COMMAND, LaunchPlan([], 0, {}, ""), Output(LaunchSpec())
        )
        self.first_signal: int | None = None
        self._signals = signals
        self._has_second_signal = False
        self._repeats_until = 0.0

    def wait(self, done: Callable[[], object], timeout_s: float | None = None) -> bool:
        """Handle output and signals until `done()` is true, and return whether it was in time."""
        deadline = None if timeout_s is None else time.monotonic() + timeout_s
        while not done():
            if deadline is not None and time.monotonic() >= deadline:
                return False
            self.ranks.pump(self._signals, deadline)
            self._take_signals()
        return True

    def wait_unless_hurried(self, done: Callable[[], object], timeout_s: float = GRACE_S) -> None:
        """Wait as `wait` does, but only until a second signal comes."""
        self.wait(lambda: done() or self._has_second_signal, timeout_s)

    def is_over(self) -> bool:
        """Whether a signal has come, the job has failed, or it has finished."""
        return bool(self.first_signal or self.ranks.failure or self.ranks.finished)

    def wait_for_start(self, timeout_s: float) -> None:
        """Wait until all ranks run or the job is over. Raises DsrunError after `timeout_s`."""
        if not self.wait(lambda: self.ranks.all_started or self.is_over(), timeout_s):
            raise DsrunError(
                f"Start-up took more than {timeout_s:g} s; see --verbose, or raise "
                f"--start-timeout. So far {self.ranks.describe_start()}"
            )

    def end_ranks(self, grace_s: float = GRACE_S) -> None:
        """End the ranks: by SIGTERM, then by the watchdogs' SIGKILL, each with a bounded wait."""
        self.ranks.ask_to_stop()
        self.wait_unless_hurried(lambda: not self.ranks.worth_waiting_for, grace_s)
        self.ranks.release()
        self.wait(lambda: not self.ranks.running, WATCHDOG_S)

    def _take_signals(self) -> None:
        """Note the first stop signal, and whether the user has sent a second to hurry things up."""
        for number in self._signals.take():
            if self.first_signal is None:
                self.first_signal = number
                self._repeats_until = time.monotonic() + _REPEAT_S
                LOGGER.info("stopping on %s", signal.Signals(number).name)
            elif time.monotonic() > self._repeats_until:
                self._has_second_signal = True


def run_on_every_rank(spec: LaunchSpec, command: Sequence[str]) -> int:
    """Run a command on every rank. Returns 0, or the status of the first rank that fails, which
    ends the others.
    """
    layout = lay_out(spec, command)
    announce(spec, layout)
    if spec.dry_run:
        return 0
    output = Output(spec)
    with contextlib.closing(SignalPipe(*STOP_SIGNALS)) as signals:
        ranks = Ranks(JobKind.COMMAND, layout, output)
        job = Launch(ranks, signals)
        try:
            job.wait_for_start(spec.start_timeout_s)
            job.wait(lambda: job.is_over() or output.reader_left)
            failure, stop_signal = ranks.failure, job.first_signal
        finally:
            job.end_ranks()
    if stop_signal:
        return 128 + stop_signal
    if failure:
        LOGGER.error("%s", failure.message)
        return exit_status(failure.returncode)
    # If the output's reader has gone, as in `dsrun ... | head`, exit as SIGPIPE would have it.
    return 128 + signal.SIGPIPE if output.reader_left else 0


def run_joiners(spec: LaunchSpec, rank_command: Sequence[str], timeout_s: float) -> int:
    """Run more workers for a service that is up, and return the launcher's exit status.

    `timeout_s` is the service's: a worker that leaves waits that long for its readers.
    """
    layout = lay_out_workers(spec, rank_command, timeout_s)
    announce(spec, layout)
    if spec.dry_run:
        return 0
    logs.stop_blocking()
    has_joined, has_shown_error = threading.Event(), threading.Event()

    def take_report(rank: int, report: Message) -> None:
        if isinstance(report, launch.Joined):
            has_joined.set()

    def should_show(rank: int, record: Record) -> bool:
        """Show every log record, and note whether a rank has explained its own failure."""
        if record.get("event") == "failed":
            has_shown_error.set()
        return True

    with contextlib.closing(SignalPipe(*STOP_SIGNALS)) as signals:
        ranks = Ranks(JobKind.JOINERS, layout, Output(spec, should_show))
        ranks.on_report.append(take_report)
        job = Launch(ranks, signals)
        try:
            job.wait_for_start(spec.start_timeout_s)
            job.wait(lambda: job.is_over() or has_joined.is_set())
            if has_joined.is_set() and ranks.all_started:
                # Up to here any rank's failure is fatal. From here on, the others go on without it.
                ranks.mark_ready()
                job.wait(job.is_over)
            failure, stop_signal = ranks.failure, job.first_signal
            if stop_signal:
                LOGGER.info("workers leave once trainers have their data; signal again to end now")
            # A rank that was killed or lost has a negative code, and can't have said why.
            elif failure and (failure.returncode < 0 or not has_shown_error.is_set()):
                LOGGER.error("%s", failure.message)
        finally:
            job.end_ranks(timeout_s + GRACE_S)
    if stop_signal:
        return 128 + stop_signal
    return 1 if failure else 0
