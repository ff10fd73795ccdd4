"""The exact stream: a loader asks for splits, and takes each of them once, in its own order."""

from __future__ import annotations

import atexit
import contextlib
import functools
import itertools
import logging
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from dsrun.client.loaders import link
from dsrun.client.loaders.link import RunnerLink
from dsrun.client.loaders.scheduler import TICK_S, Scheduler
from dsrun.client.loaders.splits import Pin, Split
from dsrun.client.session import TrainerSession
from dsrun.client.target import ALONE, Target
from dsrun.config.placement import Placement
from dsrun.errors import ConfigError, PipelineError
from dsrun.net.payload import WHOLE, TaskPayload
from dsrun.process import threads

log = logging.getLogger("dsrun")

_EXIT_WAIT_S = 1.0
_COMPLAIN_S = 60.0

_schedulers: weakref.WeakSet[Scheduler] = weakref.WeakSet()


class LateError(PipelineError, RuntimeError):
    """torch's loader raises RuntimeError at its timeout."""


class SplitStream:
    """One loader's use of the service. Its runners last as long as this object does."""

    def __init__(
        self,
        target: Target,
        payload: TaskPayload,
        name: str | None = None,
        lanes: int = 0,
        session: TrainerSession | None = None,
    ) -> None:
        """With `lanes`, it has that many runners, and each pin's splits go to its lane's."""
        self._session = session = session or TrainerSession(target, name or target.place.job_id)
        self.meter = session.meter
        self._setup = target, payload.template, lanes
        self._latest = latest = [payload]  # The links must not keep this object alive.
        connect = functools.partial(RunnerLink, session, lambda: latest[0])
        among = target.place if target.config.dispatchers == 1 else ALONE
        places = [Placement(among.rank * lanes + n, among.size * lanes, "") for n in range(lanes)]
        self._schedulers = schedulers = [
            Scheduler(place, target.config.timeout, connect, most_workers=1 if lanes else None)
            for place in places or [among]
        ]
        self._numbers = itertools.count()
        self._pid = os.getpid()
        self._waited_s = 0.0
        _tick(schedulers, session)
        drive = functools.partial(_drive, schedulers, session)
        threads.start("loader", drive, functools.partial(_fail, schedulers))
        _schedulers.update(schedulers)
        self.close = weakref.finalize(self, _stop, schedulers)

    @staticmethod
    def reusing(
        stream: SplitStream | None,
        target: Target,
        payload: TaskPayload,
        name: str | None = None,
        lanes: int = 0,
    ) -> SplitStream:
        """`stream` with a new payload, if its runners can take that. They keep their imports."""
        if not (stream and stream.is_usable and stream._setup == (target, payload.template, lanes)):
            return SplitStream(target, payload, name, lanes)
        stream._latest[0] = payload
        return stream

    @property
    def payload(self) -> TaskPayload:
        return self._latest[0]

    @property
    def is_usable(self) -> bool:
        """False after a failure, and in a forked process, which has none of the threads."""
        return self._pid == os.getpid() and not any(s.is_stopping for s in self._schedulers)

    @property
    def workers(self) -> int:
        return max(1, len(self._schedulers[0].chosen))

    @property
    def idle_workers(self) -> int:
        """How many workers are left over once each lane of each rank has one."""
        target, _, lanes = self._setup
        ranks = target.place.size if target.config.dispatchers == 1 else 1
        return max(0, len(self._session.serving()) - ranks * lanes)

    def pin(self, lane: int = 0, opening: Callable[[], Any] | None = None) -> Pin:
        return Pin(next(self._numbers), lane=lane, opening=opening)

    def let_move(
        self, pin: Pin, payload: TaskPayload, name: Callable[[int], str], request: Callable[[], Any]
    ) -> None:
        """Allow a pin's series to go to a new worker, which reading it again must not disturb.

        `request` is called in any thread. It asks for nothing from a place that no split still to
        be made lies before, or gives None if the series has to stay.
        """
        numbers, own = self._numbers, weakref.ref(pin)

        def warm_up() -> Split | None:
            if (asked := request()) is None:
                return None
            return Split(
                next(numbers), payload.codec.encode(asked), name, own(), payload, is_typical=False
            )

        pin.warm_up = warm_up

    def release_everywhere(self, pin: Pin) -> None:
        """For a pin that no split has, and that stands for something which any runner may hold."""
        self._schedulers[pin.lane].released.append(pin)

    def ask(
        self,
        payload: TaskPayload,
        request: Any,
        name: Callable[[int], str],
        pin: Pin | None = None,
        prepare: Callable[[Any], Any] | None = None,
        on_made: Callable[[Any], None] | None = None,
        is_typical: bool = True,
        home: int | None = None,
    ) -> Split:
        self._check_process()
        encoded = payload.codec.encode(request)
        split = Split(
            next(self._numbers), encoded, name, pin, payload, prepare, on_made, is_typical, home
        )
        scheduler = self._scheduler_of(split)
        scheduler.submit(split)
        # Arrays are sent without a copy, and the program may change them once iter() returns.
        while payload.blobs.is_at_risk and not split.is_done:
            self._wait_a_tick(scheduler, lambda: not payload.blobs.is_at_risk, TICK_S)
        return split

    def wait_loaded(self) -> None:
        """Until a runner has taken the task. Raises PipelineError if it can't."""
        scheduler = self._schedulers[0]
        while not scheduler.has_loaded:
            self._wait_a_tick(scheduler, lambda: scheduler.has_loaded, TICK_S)

    def wait(self, split: Split, timeout_s: float) -> bool:
        """Whether the split can be taken."""
        self._check_process()
        deadline = time.monotonic() + timeout_s
        while not split.is_done:
            start = time.monotonic()
            if start >= deadline:
                return False
            self._wait_a_tick(self._scheduler_of(split), lambda: split.is_done, deadline - start)
            self._count_wait(split, time.monotonic() - start)
        self._waited_s = 0.0
        return True

    def insist(self, split: Split, timeout_s: float) -> None:
        """Wait as torch's loader does, where a `timeout_s` of 0 means no limit."""
        if not self.wait(split, timeout_s or math.inf):
            raise LateError(
                f"{split.name(WHOLE)} has not come from {self._whereabouts(split)} within the "
                f"timeout of {timeout_s} s."
            )

    @contextlib.contextmanager
    def in_next(self) -> Iterator[None]:
        """Around the training loop's call for an element."""
        start = time.monotonic()
        try:
            yield
            self.meter.elements += 1
        finally:
            self.meter.blocked_s += time.monotonic() - start

    def _wait_a_tick(self, scheduler: Scheduler, until: Callable[[], bool], most_s: float) -> None:
        with scheduler.changed:
            if scheduler.changed.wait_for(until, min(TICK_S, most_s)):
                return
        try:
            for each in self._schedulers:
                each.check()
            self._session.check()
        except Exception as error:
            _fail(self._schedulers, error)
            raise

    def _scheduler_of(self, split: Split) -> Scheduler:
        return self._schedulers[split.pin.lane if split.pin else 0]

    def _whereabouts(self, split: Split) -> str:
        return self._scheduler_of(split).whereabouts(split)

    def _count_wait(self, split: Split, waited_s: float) -> None:
        self.meter.waited_s += waited_s
        self._scheduler_of(split).note_waiting()
        before, self._waited_s = self._waited_s, self._waited_s + waited_s
        if before // _COMPLAIN_S < self._waited_s // _COMPLAIN_S:
            what, where = split.name(WHOLE), self._whereabouts(split)
            log.warning("%s has taken %.0f s so far, on %s.", what, self._waited_s, where)

    def _check_process(self) -> None:
        if os.getpid() != self._pid:
            raise ConfigError(
                "This iterator belongs to the process that made it. Call iter() on the loader in "
                "this process."
            )


def _tick(schedulers: list[Scheduler], session: TrainerSession) -> None:
    for scheduler in schedulers:
        scheduler.tick(session.workers())


def _drive(schedulers: list[Scheduler], session: TrainerSession) -> None:
    with contextlib.ExitStack() as stack:
        stack.callback(session.close)
        for scheduler in schedulers:
            stack.callback(scheduler.close)
        while not any(scheduler.is_stopping for scheduler in schedulers):
            _tick(schedulers, session)
            time.sleep(TICK_S)


def _fail(schedulers: list[Scheduler], error: Exception) -> None:
    for scheduler in schedulers:
        scheduler.fail(error)


def _stop(schedulers: list[Scheduler]) -> None:
    """Takes no lock, because the garbage collector may call it in any thread."""
    for scheduler in schedulers:
        scheduler.is_stopping = True


@atexit.register
def _await_links() -> None:
    """A thread that returns from torch or TensorFlow while Python shuts down aborts the process.

    A stream that was dropped a moment ago still has its threads, like one that is open.
    """
    _stop(list(_schedulers))
    deadline = time.monotonic() + _EXIT_WAIT_S
    for thread in threading.enumerate():
        if thread.name == f"dsrun-{link.THREAD_NAME}":
            thread.join(max(0.0, deadline - time.monotonic()))
