"""A worker's handle on one runner, and its rules for runners that die or leak.

A *runner* is a process that runs the user's pipeline or dataset. It is forked by a *fork server*,
which has imported the modules of a *template* such as TensorFlow. An *image* holds a loader's
dataset and forks that loader's runners, and the worker handles it as a runner too.

The worker hands a runner *channels*, which are trainers' connections. It passes the runner's calls
on to the *coordinator*, which manages the service, and takes its reports and its output.
"""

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
from collections.abc import Callable, Iterable
from concurrent.futures import Future

import msgspec
import psutil

from dsrun.net import network
from dsrun.net.channel import ENDINGS, Channel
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
from dsrun.worker.orders import Handoff, Refused, Setup, Up

_OUTSIDE_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP)
_LAST_LINES = 10
_PIPE_BYTES = 1 << 16
# A job fails once its runner on one worker has died so many times within so long.
_MOST_DEATHS, _DEATHS_WITHIN_S = 3, 600.0
_LOOKS = 4  # A runner leaks if it was larger at each of so many measurements.
_LOOKS_AHEAD = 3  # A leak is acted on if memory would run out within so many more measurements.
_LEAST_LEAK_BYTES = 32 << 20


@dataclasses.dataclass(frozen=True)
class RunnerKind:
    """The fork server that a runner comes from, the function that it runs, and its name in top.

    The name is followed by its worker's pid, since its parent is a fork server.
    """

    template: str
    entry: str
    name: str = "runner"
    preload: Preload | None = None
    # It closes its files and generators at its job's end, so it is not killed at once.
    tidies_up: bool = False
    image: str = ""  # An image's own address, or that of the image that forks this runner.

    @property
    def is_image(self) -> bool:
        return self.entry == IMAGE_ENTRY


_TENSORFLOW = "dsrun.frameworks.tensorflow"
# In their order, these kinds run a worker's share of an unordered tf.data stream, check that URLs
# can be read, run TensorFlow's own worker, try --import, and run the costly steps of an ordered
# stream.
STREAM = RunnerKind(
    templates.TENSORFLOW, f"{_TENSORFLOW}.runner.unordered.tasks:main", tidies_up=True
)
FILE_CHECK = RunnerKind(templates.TENSORFLOW, f"{_TENSORFLOW}.runner.file_check:main")
STOCK = RunnerKind(templates.TENSORFLOW, f"{_TENSORFLOW}.stock_servers:run_worker", "stock")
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
        """Forks the runner. `forward` gets its calls, and `on_report` its reports.

        Raises ForkError or OSError: ConnectionError if its image has gone.
        """
        context = msgspec.structs.replace(setup.context, preload=kind.preload)
        request = Fork(kind.entry, f"{kind.name}:{os.getpid()}", context)
        image = "" if kind.is_image else kind.image
        outlet, inlet = os.pipe()
        os.set_blocking(outlet, False)
        self._outlet, self._printing = os.fdopen(outlet, "rb", buffering=0), threading.Lock()
        with os.fdopen(inlet, "wb", buffering=0):
            # The third argument is the descriptor that the runner prints to, which is normally the
            # pipe. TensorFlow's own worker prints straight to this worker's output (descriptor 1),
            # because the agent that reads that output must have its start-up lines before the
            # worker is reported as up. The 2 is the number of channels to the runner: one for
            # orders and reports, and one for its calls.
            self._child = Child(kind.template, request, 1 if kind is STOCK else inlet, 2, image)
        self.output = LastLines(_LAST_LINES)
        self.growth = Growth(self._child.pid)
        self.is_image = kind.is_image
        self.pid = self._child.pid
        self._tidies_up = kind.tidies_up
        # The shares of epochs that it has asked the coordinator about, and still holds.
        self.tasks: set[str] = set()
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
        try:
            self.send(msgspec.structs.replace(setup, image=kind.image))
            threads.start("runner-output", self._follow_output)
            threads.start("runner-calls", self._pass_calls, self._give_up)
            threads.start("runner-reports", self._pass_reports, self._give_up)
        except OSError:
            self._child.kill()
            raise

    def send(self, order: Message, *descriptors: int) -> None:
        """Sends the runner an order. If the runner has ended, nothing happens, and `wait` tells."""
        with contextlib.suppress(network.ClosedError):
            self._control.send(order, descriptors)

    def try_send(self, order: Message) -> bool:
        """Sends an order and returns True, unless the runner has stopped reading them."""
        if is_possible := self._control.writable(0):
            self.send(order)
        return is_possible

    def profile(self, order: OpenProfile) -> Future[Profiled]:
        """Asks the runner for a profile. The result is empty if it can't be asked, or dies."""
        self._profiles.append(answer := Future[Profiled]())
        if not self.try_send(order):
            answer.set_result(Profiled([]))
            self._profiles.remove(answer)
        return answer

    def serve(self, channel: Channel) -> None:
        """Gives the runner a trainer's channel, and returns when that channel has ended.

        This process keeps its copy of the socket open, so that the trainer learns of the runner's
        death only from `hang_up`, once the cause is on record.
        """
        with self._lock:
            if self._has_hung_up:
                return
            self._channels.add(channel)
        try:
            self.send(Handoff(channel.signer), channel.socket.fileno())
            network.is_ready(channel.socket, select.POLLRDHUP, timeout_s=None)
        finally:
            with self._lock:
                self._channels.remove(channel)

    def serve_once(self, channel: Channel, answer: Message | None = None) -> None:
        """Sends the trainer the `answer`, if any, serves its channel, and dismisses the runner."""
        try:
            if answer is not None:
                channel.send(answer)
            self.serve(channel)
        finally:
            self.dismiss()

    def hang_up(self) -> None:
        """Tells the trainers of a runner that has ended, by ending their channels."""
        with self._lock:
            self._has_hung_up = True
            for channel in self._channels:
                # Closing it with requests unread would discard answers that are under way.
                network.shut_down(channel.socket, socket.SHUT_WR)

    def dismiss(self) -> None:
        """Ends a runner whose job is over.

        It is killed, because it may be deep in a sample that never ends. One that tidies up gets a
        few seconds to end by itself first.
        """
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
        """Kills a runner that a signal has stopped for long. Call it every FREEZE_CHECK_S.

        A runner that merely uses no CPU is left alone, since it may rightly be waiting.
        """
        if self._detector.is_frozen() and is_stopped(self.pid):
            self._frozen_s = self._detector.limit_s
            self._child.kill()

    def wait(self) -> Exited:
        """Waits for the runner to end, passes on its last output, and returns how it ended."""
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
        """Kills the runner after an error in one of the threads that serve it."""
        print(f"A runner (pid {self.pid}) is ended, since its worker can't follow it: {error!r}")
        self._child.kill()

    def _follow_output(self) -> None:
        """Passes the runner's output on as it comes, until its pipe is closed."""
        poll = select.poll()
        poll.register(self._outlet, select.POLLIN)
        while poll.poll()[0][1] & select.POLLIN:
            self._pass_output()
        self.flush_output()
        with self._printing:
            self._outlet.close()

    def _pass_output(self, ending: bytes = b"") -> None:
        """Copies the whole lines that the runner has printed to this process's output.

        An `ending` is added to what was read, so a newline makes an unfinished line whole.
        """
        with self._printing:
            if not self._outlet.closed:
                lines = self.output.feed((self._outlet.read(_PIPE_BYTES) or b"") + ending)
                sys.stdout.buffer.writelines(f"{line}\n".encode() for line in lines)

    def _pass_calls(self) -> None:
        """Forwards the runner's calls to the coordinator, and its answers back, until it ends."""
        with contextlib.suppress(*ENDINGS):
            while True:
                call = self._calls.receive(*TASK_CALLS)
                assert isinstance(call, TaskCall)
                self._calls.send(self._forward(self, call))

    def _pass_reports(self) -> None:
        """Takes in the runner's reports until it ends."""
        with contextlib.suppress(*ENDINGS):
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
    """Whether a process was killed from elsewhere, as opposed to crashing or exiting."""
    return -returncode in _OUTSIDE_SIGNALS


class DeathCount:
    """Decides whether a job goes on after one of its runners on this worker has died.

    A runner that crashed or exited did so through the job's own code. One that was killed may have
    been a bystander, as when the host ran out of memory, unless that keeps happening.
    """

    def __init__(self) -> None:
        self._times: collections.deque[float] = collections.deque(maxlen=_MOST_DEATHS)

    def is_fatal(self, returncode: int, now: float, *, is_shared: bool = False) -> bool:
        """Counts a runner's death, and says whether the job fails with it.

        Where the runner `is_shared` by several jobs, one crash does not show whose it was.
        """
        self._times.append(now)
        is_repeated = len(self._times) == _MOST_DEATHS and now - self._times[0] < _DEATHS_WITHIN_S
        return is_repeated or not (is_shared or is_from_outside(returncode))


class Growth:
    """Follows the size of one runner's own memory.

    The owner sets `has_delivered` whenever the runner sends elements, and each measurement clears
    it. So a runner that sends nothing is not measured.
    """

    def __init__(self, pid: int) -> None:
        self.has_delivered = False
        self.size_bytes = 0
        self._pid, self._first = pid, 0
        self._sizes: collections.deque[int] = collections.deque(maxlen=_LOOKS)

    def look(self) -> None:
        """Measures the runner's memory, if it has delivered elements since the last time."""
        if self.has_delivered:
            with contextlib.suppress(psutil.Error):
                used = psutil.Process(self._pid).memory_info()
                self.note(used.rss - used.shared)

    def note(self, size_bytes: int) -> None:
        """Records one measurement."""
        self.has_delivered = False
        self.size_bytes = size_bytes
        self._first = self._first or size_bytes
        self._sizes.append(size_bytes)

    @property
    def leaked_bytes(self) -> int:
        """The growth since the first measurement, or 0 unless the last _LOOKS rose steadily."""
        sizes = list(self._sizes)
        is_steady = len(sizes) == _LOOKS and sizes == sorted(set(sizes))
        return self.size_bytes - self._first if is_steady else 0


class LeakWatch:
    """Follows the host's spare memory, and picks a leaking runner before that is used up.

    A leak is growth that goes on while the runner delivers elements. A runner that grows without
    delivering is left alone. It is filling a buffer, catching up or making one large batch, and its
    successor would need the same memory again.
    """

    def __init__(self) -> None:
        self._spare_bytes: float | None = None

    def worst(self, growths: Iterable[Growth], spare_bytes: float) -> Growth | None:
        """The runner that has leaked most, or None unless the host is about to run out of memory.

        It is about to if `spare_bytes` would be gone within _LOOKS_AHEAD more calls, at the rate at
        which it has fallen since the last one.
        """
        before, self._spare_bytes = self._spare_bytes or spare_bytes, spare_bytes
        if spare_bytes > _LOOKS_AHEAD * max(before - spare_bytes, 0):
            return None
        leaking = [growth for growth in growths if growth.leaked_bytes >= _LEAST_LEAK_BYTES]
        return max(leaking, key=lambda growth: growth.leaked_bytes, default=None)
