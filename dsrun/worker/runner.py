"""What every runner does, whatever its framework: take its worker's orders, and report to it.

A *runner* is the process that runs a user's pipeline or dataset, and this code runs in it. Its
*worker* is the server that has had it forked. The worker hands it *channels*, which are trainers'
connections, and passes its calls on to the *coordinator*, which manages the service. The runner
reports the work that it has done, and the memory and the hits of its pipeline's cache() steps.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterator

from dsrun.errors import ConfigError, DsrunError
from dsrun.net import calls, channel
from dsrun.net.channel import Channel
from dsrun.net.local import LocalChannel
from dsrun.net.messages import Answer, Message, Reply
from dsrun.net.messages.data import OpenProfile, Profiled
from dsrun.net.messages.status import CacheUse
from dsrun.net.messages.workers import CacheReport, TaskCall, Totals
from dsrun.net.network import ClosedError
from dsrun.process import threads
from dsrun.worker import memory, sampling
from dsrun.worker.orders import CloseTasks, Handoff, Refused, Setup
from dsrun.worker.sampling import Tracer

_REPORT_S = 0.2
OVERHEAD_BYTES = 256  # A cache charges this much more for each entry, however small that is.


def import_modules(setup: Setup) -> None:
    """Imports the modules of --import.

    That must come after the fork, since they may start threads, or run operations.
    """
    for name in setup.options.imports:
        try:
            importlib.import_module(name)
        except Exception as error:
            raise ConfigError(
                f"--import {name} failed on {socket.gethostname()}: {error!r}. Install it there, "
                "or put it in the folder that the service starts in."
            ) from None


def report_refusals(parent: LocalChannel) -> None:
    """Has the data that this process's channels refuse reported to its `parent`.

    The reports end up at the agent that supervises the worker, which counts and logs them.
    """

    def report(who: str, why: str) -> None:
        with contextlib.suppress(ClosedError):
            parent.send(Refused(who, why))

    channel.on_refusal = report


class WorkerLink:
    """A runner's connection to its worker, and through that to the coordinator."""

    def __init__(
        self, control: LocalChannel, to_coordinator: LocalChannel, tracer: Tracer | None = None
    ) -> None:
        """Takes the worker's Setup, imports the modules of --import, and starts two threads.

        `control` carries the worker's orders and this runner's reports. A `tracer` adds a
        framework's own steps to profiles.
        """
        self._tracer = tracer
        self.control = control
        self.setup = control.receive(Setup)
        report_refusals(control)
        memory.prefer_for_oom_kill()
        self._to_coordinator = to_coordinator
        self._call_lock = threading.Lock()
        self._counting = threading.Lock()
        self._counted = threading.Event()
        self._unreported = Totals()
        self.cache_room = CacheRoom(self.setup.options.cache_bytes, self._counted.set)
        import_modules(self.setup)
        self._orders: queue.SimpleQueue[tuple[Message, list[int]] | None] = queue.SimpleQueue()
        threads.start("orders", self._receive_orders)
        threads.start("totals", self._report_totals)

    def _receive_orders(self) -> None:
        """Queues the worker's orders for `orders`, and starts a thread for each profile."""
        with contextlib.suppress(*channel.ENDINGS):  # The job has ended.
            while True:
                received = self.control.receive_with_descriptors(Handoff, CloseTasks, OpenProfile)
                if isinstance(order := received[0], OpenProfile):
                    threads.start("profile", functools.partial(self._profile, order.seconds))
                else:
                    self._orders.put(received)
        self._orders.put(None)

    def _profile(self, seconds: float) -> None:
        """Profiles this runner for so long, and sends the result to the worker."""
        try:
            answer = Profiled(sampling.profile(seconds, self._tracer))
        except Exception as error:  # As where the job runs TensorFlow's profiler itself.
            answer = Profiled([], [f"A runner on {socket.gethostname()} has no profile: {error}"])
        with contextlib.suppress(ClosedError):  # The job has ended.
            self.control.send(answer)

    def orders(self) -> Iterator[Channel | CloseTasks]:
        """Yields the trainers' channels and the other orders that come, until the job has ended."""
        for order, descriptors in iter(self._orders.get, None):
            if isinstance(order, CloseTasks):
                yield order
            elif not descriptors:
                raise DsrunError("A runner has reached its limit of open files. Raise `ulimit -n`.")
            else:
                assert isinstance(order, Handoff)
                try:
                    opened = Channel(socket.socket(fileno=descriptors[0]), order.signer)
                # The trainer has hung up already.
                except ClosedError:
                    continue
                yield opened
                del opened  # A channel's socket is closed only when nothing refers to it.

    def call(self, request: TaskCall[Reply]) -> Reply:
        """Calls the coordinator by way of the worker, and returns its reply.

        Raises the coordinator's error as a DsrunError, or ClosedError once the job has ended.
        """
        with self._call_lock:
            self._to_coordinator.send(request)
            answer = self._to_coordinator.receive(Answer)
        return calls.reply_of(request, answer)

    def count(self, elements: int, size_bytes: int, making_s: float, sending_s: float) -> None:
        """Add to the work that `dsrun status` shows."""
        with self._counting:
            totals = self._unreported
            totals.elements += elements
            totals.bytes += size_bytes
            totals.making_s += making_s
            totals.sending_s += sending_s
        if not self._counted.is_set():
            self._counted.set()

    def _report_totals(self) -> None:
        """Sends the worker what has been counted, a few times a second while there is work."""
        with contextlib.suppress(ClosedError):  # The job has ended.
            while self._counted.wait():
                self._counted.clear()
                with self._counting:
                    totals, self._unreported = self._unreported, Totals()
                self.control.send(totals)
                if caches := self.cache_room.uses():
                    self.control.send(CacheReport(caches))
                time.sleep(_REPORT_S)


def check_imports(control: LocalChannel, _: LocalChannel) -> None:
    """The entry of a runner that only imports the modules of --import, and fails if it can't."""
    import_modules(control.receive(Setup))


class CacheRoom:
    """The memory budget that a runner's caches share. Any thread may use it.

    Nothing is evicted to make way for newer data. Each epoch reads the data again from its start,
    so the oldest is what is needed next.
    """

    def __init__(self, size_bytes: int, on_change: Callable[[], None]) -> None:
        self.size_bytes = self.free_bytes = size_bytes
        self._on_change = on_change
        # It is reentrant, since the garbage collector may call `take` in a thread that holds it.
        self._lock = threading.RLock()
        self._uses: dict[str, CacheUse] = {}

    def take(self, name: str, size_bytes: int) -> None:
        """Charges memory to the cache `name`, even beyond the budget.

        A negative size gives it back.
        """
        with self._lock:
            self.free_bytes -= size_bytes
            self._uses.setdefault(name, CacheUse(name)).size_bytes += size_bytes

    def count(self, name: str, *, hits: int = 0, misses: int = 0) -> None:
        """Adds to the numbers of elements that the cache `name` had, and lacked."""
        with self._lock:
            use = self._uses.setdefault(name, CacheUse(name))
            use.hits, use.misses = use.hits + hits, use.misses + misses
        self._on_change()

    def uses(self) -> list[CacheUse]:
        """Each cache's figures, for the status."""
        return list(self._uses.copy().values())
