"""The exact stream: a loader asks for splits, and takes each of them once, in its own order."""

from __future__ import annotations

import atexit
import concurrent.futures
import contextlib
import functools
import itertools
import logging
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

from dsrun.client.loaders import link
from dsrun.client.loaders.link import RunnerLink
from dsrun.client.loaders.providers import RunnerProvider
from dsrun.client.loaders.scheduler import TICK_S, Scheduler
from dsrun.client.loaders.splits import Chain, LocalShare, Split
from dsrun.config.placement import Placement
from dsrun.errors import ConfigError, PipelineError
from dsrun.net.payload import WHOLE
from dsrun.process import threads

log = logging.getLogger("dsrun")

_EXIT_WAIT_S = 1.0
_FIRST_TICK_S = 0.01
_COMPLAIN_S = 60.0

_providers: weakref.WeakSet[RunnerProvider] = weakref.WeakSet()


class LateError(PipelineError, RuntimeError):
    """torch's loader raises RuntimeError at its timeout."""


class RunnerPool:
    """One set of runners, which last as long as this object and its provider do."""

    def __init__(
        self,
        provider: RunnerProvider,
        lanes: int = 0,
        local: LocalShare | None = None,
        ends_provider: bool = True,
    ) -> None:
        """With `lanes`, it has that many runners, and each chain's splits go to its lane's."""
        self.provider, self.meter, self._lanes = provider, provider.service.meter, lanes
        local, connect = local or LocalShare(), functools.partial(RunnerLink, provider)
        shares = [
            local._replace(helpers=int(lane < local.helpers), stand_ins=min(1, local.stand_ins))
            for lane in range(lanes)
        ]
        self._schedulers = schedulers = [
            Scheduler(
                connect,
                provider.sides,
                share,
                provider.changed,
                most_workers=1 if lanes else None,
                count=None if lanes else provider.service.runner_count,
            )
            for share in shares or [local]
        ]
        self.numbers, self.encode = itertools.count(), provider.codec.encode
        self._pid = os.getpid()
        self._waited_s = 0.0
        self.needs: object = None  # What must live as long as it does.
        _tick(schedulers, provider, lanes)
        drive = functools.partial(_drive, schedulers, provider, lanes)
        threads.start("loader", drive, functools.partial(_fail, schedulers))
        _providers.add(provider)
        self.close = weakref.finalize(self, _stop, schedulers, provider if ends_provider else None)

    @property
    def is_usable(self) -> bool:
        """False after a failure, and in a forked process, which has none of the threads."""
        return self._pid == os.getpid() and not any(s.is_stopping for s in self._schedulers)

    @property
    def workers(self) -> int:
        return max(1, self._schedulers[0].workers_in_use)

    @property
    def runners(self) -> int:
        """More than `workers` where samples wait."""
        return max(self.workers, len(self._schedulers[0].chosen))

    @property
    def idle_workers(self) -> int:
        """How many workers are left over once each lane of each rank has one."""
        up = [worker for worker in self.provider.service.workers() or () if worker.state == "up"]
        return max(0, len(up) - self.provider.service.place.size * self._lanes)

    def new_chain(self, lane: int = 0, opening: Callable[[], Any] | None = None) -> Chain:
        return Chain(next(self.numbers), lane=lane, opening=opening)

    def release_everywhere(self, chain: Chain) -> None:
        """For a chain that has no splits, and stands for something which any runner may hold."""
        self._schedulers[chain.lane].released.append(chain)

    def new_split(
        self, request: Any, name: Callable[[int], str], chain: Chain | None = None, **about: Any
    ) -> Split:
        """One that is still to be submitted to its scheduler. `about` are further fields of it."""
        self._check_process()
        split = Split(next(self.numbers), self.encode(request), name, chain, **about)
        split.scheduler = self._schedulers[chain.lane if chain else 0]
        return split

    def wait_for_any(self, splits: Sequence[Split], timeout_s: float) -> Split | None:
        """The first that can be taken. They may be those of any of the provider's streams."""
        self._check_process()
        deadline = time.monotonic() + timeout_s

        def first_done() -> Split | None:
            return next((split for split in splits if split.is_done), None)

        while True:
            done = first_done()  # What is recalled after this was right when it was made.
            if self.provider.is_recalled() and sum(split.scheduler.recall() for split in splits):
                continue
            if done:
                self._waited_s = 0.0
                return done
            if (start := time.monotonic()) >= deadline:
                return None
            with self.provider.changed:
                has_come = self.provider.changed.wait_for(first_done, min(TICK_S, deadline - start))
            if not has_come:
                self.check([split.scheduler for split in splits])
            self._count_wait(splits[0], time.monotonic() - start)

    def insist(self, splits: Sequence[Split], timeout_s: float) -> Split:
        """Wait as torch's loader does, where a `timeout_s` of 0 means no limit."""
        if done := self.wait_for_any(splits, timeout_s or math.inf):
            return done
        raise LateError(
            f"{splits[0].name(WHOLE)} has not come from {_whereabouts(splits[0])} within the "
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

    def await_(self, result: Future[Any], timeout_s: float) -> None:
        """Wait as `insist` does, for something that the next split depends on."""
        start, complain_at_s = time.monotonic(), _COMPLAIN_S
        while not concurrent.futures.wait([result], TICK_S).done:
            self.check()
            if (waited_s := time.monotonic() - start) > complain_at_s:
                complain_at_s += _COMPLAIN_S
                log.warning("The loader has waited %.0f s for its first samples.", waited_s)
            if timeout_s and waited_s > timeout_s:
                raise LateError(f"No batch has come within the timeout of {timeout_s} s.")
        result.result()

    def check(self, others: Sequence[Scheduler] = ()) -> None:
        """Raise where waiting has become pointless."""
        try:
            for scheduler in *self._schedulers, *others:
                scheduler.check()
            self.provider.check()
        except Exception as error:
            _fail(self._schedulers, error)
            raise

    def _count_wait(self, split: Split, waited_s: float) -> None:
        self.meter.waited_s += waited_s
        split.scheduler.note_waiting()
        before, self._waited_s = self._waited_s, self._waited_s + waited_s
        if before // _COMPLAIN_S < self._waited_s // _COMPLAIN_S:
            what, where = split.name(WHOLE), _whereabouts(split)
            log.warning("%s has taken %.0f s so far, on %s.", what, self._waited_s, where)

    def _check_process(self) -> None:
        if os.getpid() != self._pid:
            raise ConfigError(
                "This iterator belongs to the process that made it. Call iter() on the loader in "
                "this process."
            )


def _whereabouts(split: Split) -> str:
    return split.scheduler.whereabouts(split)


def _tick(schedulers: list[Scheduler], provider: RunnerProvider, lanes: int) -> bool:
    """Returns whether the workers are known."""
    workers, among = provider.workers(), provider.service.place
    for number, scheduler in enumerate(schedulers):
        lane = Placement(among.rank * lanes + number, among.size * lanes, "") if lanes else among
        scheduler.place, scheduler.timeout_s = lane, provider.service.timeout_s
        scheduler.tick(workers)
    return workers is not None


def _drive(schedulers: list[Scheduler], provider: RunnerProvider, lanes: int) -> None:
    with contextlib.ExitStack() as stack:
        for scheduler in schedulers:
            stack.callback(scheduler.close)
        while not (provider.is_closed or any(scheduler.is_stopping for scheduler in schedulers)):
            time.sleep(TICK_S if _tick(schedulers, provider, lanes) else _FIRST_TICK_S)


def _fail(schedulers: list[Scheduler], error: Exception) -> None:
    for scheduler in schedulers:
        scheduler.fail(error)


def _stop(schedulers: list[Scheduler], provider: RunnerProvider | None) -> None:
    """Takes no lock, because the garbage collector may call it in any thread."""
    for scheduler in schedulers:
        scheduler.is_stopping = True
    if provider:
        provider.close()


@atexit.register
def _await_links() -> None:
    """A thread that returns from torch or TensorFlow while Python shuts down aborts the process.

    A stream that was dropped a moment ago still has its threads, like one that is open.
    """
    for provider in list(_providers):
        provider.close()
        provider.service.close()
    deadline = time.monotonic() + _EXIT_WAIT_S
    for thread in threading.enumerate():
        if thread.name == f"dsrun-{link.THREAD_NAME}":
            thread.join(max(0.0, deadline - time.monotonic()))
