"""The runners of one pass over a loader, with the threads that drive them and talk to them.

A *runner* is a process that makes *splits*, which are pieces of a loader's work. It runs on one of
the service's workers, or in a fork of the trainer. A *chain* is a series of splits that one runner
makes in order, such as those of a shard. A *stream* is all that one of torch's own DataLoader
workers would make.

A `Scheduler` decides which runner makes which split, a `RunnerProvider` starts the runners, and a
`RunnerLink` carries one runner's messages. Readers ask for splits through a `Window` on the
`RunnerPool`, and wait for them here.
"""

from __future__ import annotations

import atexit
import collections
import concurrent.futures
import contextlib
import functools
import itertools
import logging
import math
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

from dsrun.client.connection import WorkerConnection
from dsrun.client.loaders.providers import RunnerProvider, setup_error
from dsrun.client.loaders.scheduler import TICK_S, Scheduler
from dsrun.client.loaders.splits import Answer, Chain, LocalShare, Runner, Split
from dsrun.config.placement import Placement
from dsrun.errors import ConfigError, PipelineError, ServiceUnavailableError
from dsrun.net import failures
from dsrun.net.buffers import Allocate, Receiver
from dsrun.net.channel import Channel
from dsrun.net.codec import Encoded
from dsrun.net.messages import ProtocolError
from dsrun.net.messages.data import (
    Failure,
    LoadFailed,
    Logged,
    MakeSplit,
    OpenChain,
    Progress,
    Ready,
    ReleaseChain,
    SplitMade,
)
from dsrun.net.network import ClosedError
from dsrun.net.payload import WHOLE
from dsrun.process import threads

log = logging.getLogger("dsrun")

_LINK_THREAD = "link"
_EXIT_WAIT_S = 1.0
_FIRST_TICK_S = 0.01  # The time between ticks until the service's workers are known.
_COMPLAIN_S = 60.0  # The time between two warnings about one long wait.

_providers: weakref.WeakSet[RunnerProvider] = weakref.WeakSet()  # To be closed at exit.


class LateError(PipelineError, RuntimeError):
    """A batch has not come within the loader's timeout. torch raises RuntimeError for that."""


class RunnerPool:
    """One set of runners, which last as long as this object and its provider do."""

    def __init__(
        self,
        provider: RunnerProvider,
        streams: int = 0,
        local: LocalShare | None = None,
        ends_provider: bool = True,
    ) -> None:
        """Starts a thread that ticks the pool's schedulers.

        Without `streams`, the pool has one scheduler for all workers. With them, each stream has a
        scheduler with one worker, as it would have one process in torch. `local` says how many
        forks of the trainer may be used, and a stream gets at most one. `ends_provider` is False
        where several pools share the provider, so that closing this pool must not close it.
        """
        self.provider, self.meter, self._streams = provider, provider.service.meter, streams
        local, connect = local or LocalShare(), functools.partial(RunnerLink, provider)
        shares = [
            local._replace(helpers=1 if n < local.helpers else 0, stand_ins=min(1, local.stand_ins))
            for n in range(streams)
        ]
        self._schedulers = schedulers = [
            Scheduler(
                connect,
                provider.sides,
                share,
                provider.changed,
                most_workers=1 if streams else None,
                count=None if streams else provider.service.runner_count,
            )
            for share in shares or [local]
        ]
        self.numbers, self.encode = itertools.count(), provider.codec.encode
        self._pid = os.getpid()
        self._waited_s = 0.0
        self.needs: object = None  # A reference that keeps the pool's loader alive.
        _tick(schedulers, provider, streams)
        drive = functools.partial(_drive, schedulers, provider, streams)
        threads.start("loader", drive, functools.partial(_fail, schedulers))
        _providers.add(provider)
        # A pool is closed by calling this, or by being garbage-collected.
        self.close = weakref.finalize(self, _stop, schedulers, provider if ends_provider else None)

    @property
    def is_usable(self) -> bool:
        """Whether it can still make splits: not after a failure, and not in a forked process."""
        return self._pid == os.getpid() and not any(s.is_stopping for s in self._schedulers)

    @property
    def workers(self) -> int:
        """How many workers and forks a reader should size its window for."""
        return max(1, self._schedulers[0].workers_in_use)

    @property
    def runners(self) -> int:
        """How many runners it uses. They are more than `workers` where samples mostly wait."""
        return max(self.workers, len(self._schedulers[0].chosen))

    @property
    def idle_workers(self) -> int:
        """How many workers are left over once each stream of each rank has one."""
        up = [worker for worker in self.provider.service.workers() or () if worker.state == "up"]
        return max(0, len(up) - self.provider.service.place.size * self._streams)

    def new_chain(self, stream: int = 0, opening: Callable[[], Any] | None = None) -> Chain:
        """Makes a chain for this `stream`.

        `opening` gives the chain's present place, which each new runner is sent before its first
        split.
        """
        return Chain(next(self.numbers), stream=stream, opening=opening)

    def release_everywhere(self, chain: Chain) -> None:
        """Tells every runner to free what it keeps under this chain's number."""
        self._schedulers[chain.stream].released.append(chain)

    def new_split(
        self, request: Any, name: Callable[[int], str], chain: Chain | None = None, **about: Any
    ) -> Split:
        """Makes a split for a `Window` to submit.

        `name` says what is at a position in the split, for errors. `about` are further fields of
        `Split`.
        """
        self._check_process()
        split = Split(next(self.numbers), self.encode(request), name, chain, **about)
        split.scheduler = self._schedulers[chain.stream if chain else 0]
        return split

    def wait_for_any(self, splits: Sequence[Split], timeout_s: float) -> Split | None:
        """Waits until one of the splits can be taken, and returns it. None after the timeout.

        They may be those of any pool that has the same provider.
        """
        self._check_process()
        deadline = time.monotonic() + timeout_s

        def first_done() -> Split | None:
            return next((split for split in splits if split.is_done), None)

        while True:
            # The order matters. A split that was done before the check below was made from data
            # that had not changed by then.
            done = first_done()
            # If the service's answers can no longer be trusted, forks make the untaken ones again.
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
        """Waits for one of the splits, and raises LateError after the timeout. 0 means no limit."""
        if done := self.wait_for_any(splits, timeout_s or math.inf):
            return done
        where = splits[0].scheduler.whereabouts(splits[0])
        raise LateError(
            f"{splits[0].name(WHOLE)} has not come from {where} within the "
            f"timeout of {timeout_s} s."
        )

    @contextlib.contextmanager
    def in_next(self) -> Iterator[None]:
        """Meters the training loop's call for an element, for `dsrun status`."""
        start = time.monotonic()
        try:
            yield
            self.meter.elements += 1
        finally:
            self.meter.blocked_s += time.monotonic() - start

    def await_(self, result: Future[Any], timeout_s: float) -> None:
        """Waits for a future that the next split depends on, and raises its error if it has one.

        Like `insist`, it raises LateError after the timeout, of which 0 means no limit.
        """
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
        """Raises, and stops the pool, if a scheduler or the service has failed for good.

        `others` are further schedulers to check, which may be those of other pools.
        """
        try:
            for scheduler in *self._schedulers, *others:
                scheduler.check()
            self.provider.check()
        except Exception as error:
            _fail(self._schedulers, error)
            raise

    def _count_wait(self, split: Split, waited_s: float) -> None:
        """Meters a wait for a split, and warns once a minute while that goes on."""
        self.meter.waited_s += waited_s
        split.scheduler.note_waiting()
        before, self._waited_s = self._waited_s, self._waited_s + waited_s
        if before // _COMPLAIN_S < self._waited_s // _COMPLAIN_S:
            what, where = split.name(WHOLE), split.scheduler.whereabouts(split)
            log.warning("%s has taken %.0f s so far, on %s.", what, self._waited_s, where)

    def _check_process(self) -> None:
        """Raises in a forked child, which has none of the pool's threads."""
        if os.getpid() != self._pid:
            raise ConfigError(
                "This iterator belongs to the process that made it. Call iter() on the loader in "
                "this process."
            )


def _tick(schedulers: list[Scheduler], provider: RunnerProvider, streams: int) -> bool:
    """Ticks each scheduler with the present workers, and returns whether those are known.

    Each stream chooses its workers as if it were a rank of its own.
    """
    workers, among = provider.workers(), provider.service.place
    for number, scheduler in enumerate(schedulers):
        own = (
            Placement(among.rank * streams + number, among.size * streams, "") if streams else among
        )
        scheduler.place, scheduler.timeout_s = own, provider.service.timeout_s
        scheduler.tick(workers)
    return workers is not None


def _drive(schedulers: list[Scheduler], provider: RunnerProvider, streams: int) -> None:
    """Ticks the schedulers until the pool is stopped, and then closes them."""
    with contextlib.ExitStack() as stack:
        for scheduler in schedulers:
            stack.callback(scheduler.close)
        while not (provider.is_closed or any(scheduler.is_stopping for scheduler in schedulers)):
            time.sleep(TICK_S if _tick(schedulers, provider, streams) else _FIRST_TICK_S)


def _fail(schedulers: list[Scheduler], error: Exception) -> None:
    for scheduler in schedulers:
        scheduler.fail(error)


def _stop(schedulers: list[Scheduler], provider: RunnerProvider | None) -> None:
    """Asks the pool to stop. Takes no lock, since the garbage collector may call it anywhere."""
    for scheduler in schedulers:
        scheduler.is_stopping = True
    if provider:
        provider.close()


@atexit.register
def _await_links() -> None:
    """Closes all pools at exit, and briefly waits for the threads of their links.

    A thread that returns from torch or TensorFlow while Python shuts down aborts the process. A
    pool that was dropped a moment ago still has its threads, like one that is open.
    """
    for provider in list(_providers):
        provider.close()
        provider.service.close()
    deadline = time.monotonic() + _EXIT_WAIT_S
    for thread in threading.enumerate():
        if thread.name == f"dsrun-{_LINK_THREAD}":
            thread.join(max(0.0, deadline - time.monotonic()))


class RunnerLink:
    """Carries a scheduler's requests to one runner, and that runner's answers back.

    One thread receives and one sends, so a frozen worker holds up nobody else.
    """

    def __init__(self, provider: RunnerProvider, scheduler: Scheduler, runner: Runner) -> None:
        self._provider, self._scheduler, self._runner = provider, scheduler, runner
        rebuild = functools.partial(setup_error, where=runner.where)
        self._connection = WorkerConnection(runner.worker, rebuild)
        self._outbox: queue.SimpleQueue[Callable[[Channel], None] | None] = queue.SimpleQueue()
        self._asked: collections.deque[Split] = collections.deque()  # Answered in this order.
        self._receiver: Receiver | None = None
        # An error that `_run` does not handle, such as MemoryError, fails the loader. Otherwise the
        # loader would wait for ever.
        threads.start(_LINK_THREAD, self._run, scheduler.fail)

    def ask(self, split: Split) -> None:
        """Queues a split for sending, after its chain's opening if this runner has not had that."""
        chain, opening = split.chain, None
        if chain and chain.opening and chain.last_asked != self._runner.name:
            chain.last_asked, opening = (
                self._runner.name,
                self._provider.codec.encode(chain.opening()),
            )
        self._asked.append(split)
        self._outbox.put(functools.partial(self._send_split, split, opening))

    def release(self, chain: Chain) -> None:
        """Queues the message that a chain has ended."""
        self._outbox.put(lambda channel: channel.send(ReleaseChain(chain.number)))

    def close(self) -> None:
        self._outbox.put(None)
        self._connection.close()

    def _run(self) -> None:
        """Opens and sets up the runner, and then receives from it until the connection ends."""
        runner, service = self._runner, self._provider.service
        try:
            channel, started = self._provider.open(runner, self._connection)
            self._receiver = Receiver(channel, service.buffers, runner.worker.rank)
            self._scheduler.on_started(runner, started.previous_returncode, started.last_words)
            self._provider.load(runner, channel)
            threads.start("requests", lambda: self._send(channel), self._scheduler.fail)
            if runner.has_loaded:  # Otherwise the runner sends Ready by itself.
                self._scheduler.on_ready(runner)
            while True:
                self._receive(channel)
        # This fails the loader. It comes first because it is also an OSError where the user's code
        # has raised one, and would then pass for a lost connection.
        except PipelineError:
            raise
        except (OSError, ServiceUnavailableError) as error:
            if not (self._connection.is_closed or self._provider.is_closed):
                self._scheduler.on_lost(runner, str(error))
                service.hurry()
        finally:
            self.close()
            # This frees its blocks of shared memory without waiting for the garbage collector.
            self._receiver = None

    def _send(self, channel: Channel) -> None:
        """Sends what is queued, until the link is closed."""
        # The receiving thread reports a closed connection, once it has read the last answer.
        with contextlib.suppress(ClosedError):
            while send := self._outbox.get():
                send(channel)
                del send  # Otherwise its split would stay in memory during the wait.

    def _send_split(self, split: Split, opening: Encoded | None, channel: Channel) -> None:
        """Sends a split's request, after its chain's `opening` if there is one.

        If a runner was lost on the split (`is_suspect`), this one is told to announce each sample.
        The link's measured speed lets it decide whether to compress.
        """
        if opening:
            channel.send(OpenChain(opening.layout), opening.buffers)
        (layout, buffers), chain = split.request, split.chain.number if split.chain else -1
        if receiver := self._receiver:
            request = MakeSplit(layout, chain, split.is_suspect, receiver.link.s_per_byte)
            # A runner on this host is offered blocks of shared memory to write its answer into.
            # Where the answer has memory of its own to arrive in, that would only be a detour.
            offers = [] if _allocator_of(split) else receiver.offers(len(self._asked))
            channel.send(request, buffers, offers)

    def _receive(self, channel: Channel) -> None:
        """Receives one message, and tells the scheduler what it says."""
        message = channel.receive(SplitMade, Progress, Failure, Logged, Ready, LoadFailed)
        runner = self._runner
        if isinstance(message, SplitMade):
            self._scheduler.on_progress(runner, None)
            runner.needs_replacing |= message.needs_replacing
            self._scheduler.on_answer(runner, self._take(message, self._asked.popleft()))
        elif isinstance(message, Progress):
            self._scheduler.on_progress(runner, message.position if message.watched else None)
        elif isinstance(message, Failure):
            what = self._asked.popleft().name(message.position)
            error = failures.rebuild(message, what, runner.where)
            self._scheduler.on_answer(runner, Answer(error=error, failure=message))
        elif isinstance(message, Logged):
            record = logging.makeLogRecord(message.record)
            logging.getLogger(record.name).handle(record)
        elif isinstance(message, Ready):
            self._scheduler.on_ready(runner)
        elif isinstance(message, LoadFailed):
            raise setup_error(message.failure, runner.where)

    def _take(self, message: SplitMade, split: Split) -> Answer:
        """Reads and decodes a split's data, and applies the split's `prepare`, such as pinning.

        An exception from decoding or preparing becomes the split's error.
        """
        start, meter, runner = time.perf_counter(), self._provider.service.meter, self._runner
        assert self._receiver
        encoded = self._receiver.read(message.layout, _allocator_of(split))
        receiving_s = time.perf_counter() - start
        if not runner.is_local:
            meter.bytes += encoded.size_bytes
            meter.receiving_s += receiving_s
        try:
            value = self._provider.codec.decode(encoded)
            if not message.failure:
                self._provider.on_made(runner, split, value)
            value = split.prepare(value) if split.prepare else value
        except ProtocolError:
            raise
        except Exception as error:
            problem = PipelineError(f"The trainer can't take what {runner.where} made: {error!r}")
            problem.__cause__ = error
            return Answer(error=problem, failure=failures.describe(problem))
        measures = message.making_s + receiving_s, encoded.size_bytes, message.elements
        return Answer(value, None, message.failure, *measures, message.room)


def _allocator_of(split: Split) -> Allocate | None:
    """What gives the memory for a split's answer: a place in a divided batch, or pinned memory."""
    return split.allocate or getattr(split.prepare, "allocate", None)
