"""A worker's handle on one runner, and what the end of a job's runner means for that job."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import os
import select
import signal
import socket
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future

import msgspec

from dsrun.net.channel import Channel
from dsrun.net.messages import Answer, Message
from dsrun.net.messages.data import OpenProfile, Profiled
from dsrun.net.messages.forks import Exited, Fork, Preload
from dsrun.net.messages.status import CacheUse
from dsrun.net.messages.workers import TASK_CALLS, CacheReport, TaskCall, Totals
from dsrun.process import templates, threads
from dsrun.process.forking import Child
from dsrun.process.last_lines import LastLines
from dsrun.process.signals import describe_exit
from dsrun.process.vitals import FreezeDetector, is_stopped
from dsrun.worker.leaks import Growth
from dsrun.worker.orders import Handoff, Refused, Setup, Up

_OUTSIDE_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP)
_LAST_LINES = 10
_PIPE_BYTES = 1 << 16
_MOST_DEATHS, _FORGIVEN_S = 3, 600.0


@dataclasses.dataclass(frozen=True)
class RunnerKind:
    """The fork server that a runner comes from, the function that it runs, and its name in top.

    The name is followed by its worker's pid, since its parent is a fork server.
    """

    template: str
    entry: str
    name: str = "runner"
    preload: Preload | None = None
    tidies_up: bool = False  # At its job's end, so it is not killed at once.
    image: str = ""  # The address of the one that it is, or else that it comes from.

    @property
    def is_image(self) -> bool:
        return self.entry == IMAGE_ENTRY


_TENSORFLOW = "dsrun.frameworks.tensorflow"
STREAM = RunnerKind(
    templates.TENSORFLOW, f"{_TENSORFLOW}.runner.unordered.tasks:main", tidies_up=True
)
FILE_CHECK = RunnerKind(templates.TENSORFLOW, f"{_TENSORFLOW}.runner.file_check:main")
STOCK = RunnerKind(templates.TENSORFLOW, f"{_TENSORFLOW}.stock.servers:run_worker", "stock")
IMPORT_CHECK = RunnerKind(templates.PLAIN, "dsrun.worker.runner:check_imports")
SEGMENTS = RunnerKind(
    templates.TENSORFLOW, f"{_TENSORFLOW}.runner.ordered.segments:main", tidies_up=True
)
IMAGE_ENTRY = "dsrun.worker.image:main"


class RunnerProcess:
    """Forks a runner, gives it trainers' channels, and passes its calls and reports on."""

    def __init__(
        self,
        kind: RunnerKind,
        setup: Setup,
        forward: Callable[[RunnerProcess, TaskCall[object]], Answer],
        on_report: Callable[[Message], None],
    ) -> None:
        """Raises ForkError or OSError: ConnectionError if its image has gone."""
        context = msgspec.structs.replace(setup.context, preload=kind.preload)
        request = Fork(kind.entry, f"{kind.name}:{os.getpid()}", context)
        image, (outlet, inlet) = "" if kind.is_image else kind.image, os.pipe()
        os.set_blocking(outlet, False)
        self._outlet, self._printing = os.fdopen(outlet, "rb", buffering=0), threading.Lock()
        with os.fdopen(inlet, "wb", buffering=0):
            # The agent must see what TensorFlow's worker prints at its start before that is up.
            self._child = Child(kind.template, request, 1 if kind is STOCK else inlet, 2, image)
        self.output = LastLines(_LAST_LINES)
        self.growth = Growth(self._child.pid)
        self.is_image = kind.is_image
        self.pid = self._child.pid
        self._tidies_up = kind.tidies_up
        self.tasks: set[str] = set()  # That it has asked the coordinator about, and still holds.
        self.caches: list[CacheUse] = []
        self._profiles: list[Future[Profiled]] = []
        self.is_dismissed = False
        self._control, self._calls = self._child.channels
        self._forward, self._on_report = forward, on_report
        self._detector = FreezeDetector(self.pid, setup.config.timeout)
        self._frozen_s: float | None = None
        self._lock = threading.Lock()
        self._channels: set[Channel] = set()
        self._has_hung_up = False
        self.send(msgspec.structs.replace(setup, image=kind.image))
        try:
            threads.start("runner-output", self._follow_output)
            threads.start("runner-calls", self._pass_calls, self._give_up)
            threads.start("runner-reports", self._pass_reports, self._give_up)
        except OSError:
            self._child.kill()
            raise

    def send(self, order: Message, *descriptors: int) -> None:
        with contextlib.suppress(OSError):  # Its end is noticed by itself.
            self._control.send(order, descriptors)

    def try_send(self, order: Message) -> bool:
        """Send, unless that would mean waiting for a runner that has stopped reading."""
        if is_possible := self._control.writable(0):
            self.send(order)
        return is_possible

    def profile(self, order: OpenProfile) -> Future[Profiled]:
        self._profiles.append(answer := Future[Profiled]())
        if not self.try_send(order):
            answer.set_result(Profiled([]))
            self._profiles.remove(answer)
        return answer

    def serve(self, channel: Channel) -> None:
        """Give it a trainer's channel, and return when that has ended.

        This process keeps its copy open, so that the trainer learns of the runner's death only
        from `hang_up`, once the cause is on record.
        """
        with self._lock:
            if self._has_hung_up:
                return
            self._channels.add(channel)
        self.send(Handoff(channel.signer), channel.socket.fileno())
        poll = select.poll()
        poll.register(channel.socket, select.POLLRDHUP)
        poll.poll()
        with self._lock:
            self._channels.remove(channel)

    def hang_up(self) -> None:
        with self._lock:
            self._has_hung_up = True
            for channel in self._channels:
                # Closing it with requests unread would discard answers that are under way.
                with contextlib.suppress(OSError):
                    channel.socket.shutdown(socket.SHUT_WR)

    def dismiss(self) -> None:
        """Its job has ended. It is killed, because it may be deep in a sample that never ends."""
        self.is_dismissed = True
        self._control.shutdown()
        if self._tidies_up:
            self._child.kill_soon()
        else:
            self._child.kill()

    def end_for_leaking(self) -> None:
        print(
            f"A runner (pid {self.pid}) keeps growing, now to {self.growth.size_bytes >> 20:,} MB, "
            "and its host is running out of memory. It is replaced."
        )
        self._child.kill()

    def end_if_frozen(self) -> None:
        """Call once every FREEZE_CHECK_S. A runner may rightly use no CPU, while it waits."""
        if self._detector.is_frozen() and is_stopped(self.pid):
            self._frozen_s = self._detector.limit_s
            self._child.kill()

    def wait(self) -> Exited:
        exited = self._child.wait()
        self._control.shutdown()
        self._calls.shutdown()
        self.flush_output()
        return exited

    def flush_output(self) -> None:
        """Passes on all that it has printed so far, with a last line that has no end."""
        self._pass_output(b"\n")

    def describe_end(self, exited: Exited) -> str:
        return describe_exit(exited.returncode, hint=True, frozen_s=self._frozen_s)

    def _give_up(self, error: Exception) -> None:
        print(f"A runner (pid {self.pid}) is ended, since its worker can't follow it: {error!r}")
        self._child.kill()

    def _follow_output(self) -> None:
        poll = select.poll()
        poll.register(self._outlet, select.POLLIN)
        while poll.poll()[0][1] & select.POLLIN:
            self._pass_output()
        self.flush_output()
        with self._printing:
            self._outlet.close()

    def _pass_output(self, ending: bytes = b"") -> None:
        with self._printing:
            if not self._outlet.closed:
                lines = self.output.feed((self._outlet.read(_PIPE_BYTES) or b"") + ending)
                sys.stdout.buffer.writelines(f"{line}\n".encode() for line in lines)

    def _pass_calls(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                call = self._calls.receive(*TASK_CALLS)
                assert isinstance(call, TaskCall)
                self._calls.send(self._forward(self, call))

    def _pass_reports(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                report = self._control.receive(Totals, CacheReport, Profiled, Up, Refused)
                if isinstance(report, CacheReport):
                    self.caches = report.caches
                elif isinstance(report, Profiled):
                    self._profiles.pop(0).set_result(report)
                else:
                    self.growth.has_delivered |= isinstance(report, Totals) and report.elements > 0
                    self._on_report(report)
        while self._profiles:
            self._profiles.pop().set_result(Profiled([]))


def is_from_outside(returncode: int) -> bool:
    return -returncode in _OUTSIDE_SIGNALS


class DeathCount:
    """Decides whether a job goes on after one of its runners on this worker has died.

    A runner that crashed or exited did so through the job's own code. One that was killed may have
    been a bystander, as when the host ran out of memory, unless that keeps happening.
    """

    def __init__(self) -> None:
        self._times: collections.deque[float] = collections.deque(maxlen=_MOST_DEATHS)

    def is_fatal(self, returncode: int, now: float, *, is_shared: bool = False) -> bool:
        """Where the runner `is_shared` by several jobs, one crash does not show whose it was."""
        self._times.append(now)
        is_repeated = len(self._times) == _MOST_DEATHS and now - self._times[0] < _FORGIVEN_S
        return is_repeated or not (is_shared or is_from_outside(returncode))
