"""The exact stream: a loader asks for splits, and takes each of them once, in its own order."""

from __future__ import annotations

import atexit
import contextlib
import functools
import itertools
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from dsrun.client.loaders import link
from dsrun.client.loaders.link import RunnerLink
from dsrun.client.loaders.scheduler import TICK_S, Scheduler
from dsrun.client.loaders.splits import Pin, Split
from dsrun.client.session import TrainerSession
from dsrun.client.target import ALONE, Target
from dsrun.errors import ConfigError
from dsrun.net.codec import ObjectCodec
from dsrun.net.payload import WHOLE, TaskPayload
from dsrun.process import threads

log = logging.getLogger("dsrun")

_EXIT_WAIT_S = 1.0
_COMPLAIN_S = 60.0

_schedulers: weakref.WeakSet[Scheduler] = weakref.WeakSet()


class SplitStream:
    """One loader's use of the service. Its runners last as long as this object does."""

    def __init__(
        self,
        target: Target,
        payload: TaskPayload,
        prepare: Callable[[Any], Any] = lambda value: value,
    ) -> None:
        """`prepare` is applied to each split as it arrives, outside the trainer's thread."""
        self._session = session = TrainerSession(target, target.place.job_id)
        self.payload, self.meter = payload, session.meter
        self._codec = codec = ObjectCodec(payload.classes)
        connect = functools.partial(
            RunnerLink, session, payload, lambda e: prepare(codec.decode(e))
        )
        among = target.place if target.config.dispatchers == 1 else ALONE
        self._scheduler = scheduler = Scheduler(among, target.config.timeout, connect)
        self._numbers = itertools.count()
        self._pid = os.getpid()
        self._waited_s = 0.0
        scheduler.tick(session.workers())
        threads.start("loader", functools.partial(_drive, scheduler, session), scheduler.fail)
        _schedulers.add(scheduler)
        weakref.finalize(self, _stop, scheduler)

    @property
    def is_usable(self) -> bool:
        """False after a failure, and in a forked process, which has none of the threads."""
        return self._pid == os.getpid() and not self._scheduler.is_stopping

    @property
    def workers(self) -> int:
        return max(1, len(self._scheduler.chosen))

    def pin(self) -> Pin:
        return Pin(next(self._numbers))

    def ask(self, request: Any, name: Callable[[int], str], pin: Pin | None = None) -> Split:
        self._check_process()
        split = Split(next(self._numbers), self._codec.encode(request), name, pin)
        self._scheduler.submit(split)
        return split

    def wait(self, split: Split, timeout_s: float) -> bool:
        """Whether the split can be taken."""
        self._check_process()
        scheduler, deadline = self._scheduler, time.monotonic() + timeout_s
        while not split.is_done:
            start = time.monotonic()
            if start >= deadline:
                return False
            with scheduler.changed:
                scheduler.changed.wait_for(lambda: split.is_done, min(TICK_S, deadline - start))
            self._count_wait(split, time.monotonic() - start)
            if not split.is_done:
                try:
                    scheduler.check()
                    self._session.check()
                except Exception as error:
                    scheduler.fail(error)
                    raise
        self._waited_s = 0.0
        return True

    def whereabouts(self, split: Split) -> str:
        return self._scheduler.whereabouts(split)

    def _count_wait(self, split: Split, waited_s: float) -> None:
        self.meter.waited_s += waited_s
        before, self._waited_s = self._waited_s, self._waited_s + waited_s
        if before // _COMPLAIN_S < self._waited_s // _COMPLAIN_S:
            what, where = split.name(WHOLE), self.whereabouts(split)
            log.warning("%s has taken %.0f s so far, on %s.", what, self._waited_s, where)

    def _check_process(self) -> None:
        if os.getpid() != self._pid:
            raise ConfigError(
                "This iterator belongs to the process that made it. Call iter() on the loader in "
                "this process."
            )


def _drive(scheduler: Scheduler, session: TrainerSession) -> None:
    with contextlib.closing(session), contextlib.closing(scheduler):
        while not scheduler.is_stopping:
            scheduler.tick(session.workers())
            time.sleep(TICK_S)


def _stop(scheduler: Scheduler) -> None:
    """Takes no lock, because the garbage collector may call it in any thread."""
    scheduler.is_stopping = True


@atexit.register
def _await_links() -> None:
    """A thread that returns from torch or TensorFlow while Python shuts down aborts the process.

    A stream that was dropped a moment ago still has its threads, like one that is open.
    """
    for scheduler in list(_schedulers):
        _stop(scheduler)
    deadline = time.monotonic() + _EXIT_WAIT_S
    for thread in threading.enumerate():
        if thread.name == f"dsrun-{link.THREAD_NAME}":
            thread.join(max(0.0, deadline - time.monotonic()))
