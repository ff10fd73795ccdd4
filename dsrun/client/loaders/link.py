"""Carries a loader's requests to one runner, and its answers to the scheduler."""

from __future__ import annotations

import collections
import contextlib
import functools
import logging
import queue
import time
from collections.abc import Callable

from dsrun.client.connection import WorkerConnection
from dsrun.client.loaders.providers import RunnerProvider, setup_error
from dsrun.client.loaders.scheduler import Scheduler
from dsrun.client.loaders.splits import Answer, Chain, Runner, Split
from dsrun.errors import PipelineError, ServiceUnavailableError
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
    OpenPin,
    Progress,
    Ready,
    ReleasePin,
    SplitMade,
)
from dsrun.process import threads

THREAD_NAME = "link"


class RunnerLink:
    """One thread receives and one sends, so a frozen worker holds up nobody else."""

    def __init__(self, provider: RunnerProvider, scheduler: Scheduler, runner: Runner) -> None:
        self._provider, self._scheduler, self._runner = provider, scheduler, runner
        rebuild = functools.partial(setup_error, where=runner.where)
        self._connection = WorkerConnection(runner.worker, rebuild)
        self._outbox: queue.SimpleQueue[Callable[[Channel], None] | None] = queue.SimpleQueue()
        self._asked: collections.deque[Split] = collections.deque()
        self._receiver: Receiver | None = None
        # Any other error, such as MemoryError, fails the loader: it must not wait for ever.
        threads.start(THREAD_NAME, self._run, scheduler.fail)

    def ask(self, split: Split) -> None:
        chain, opening = split.chain, None
        if chain and chain.opening and chain.last_asked != self._runner.name:
            chain.last_asked, opening = (
                self._runner.name,
                self._provider.codec.encode(chain.opening()),
            )
        self._asked.append(split)
        self._outbox.put(functools.partial(self._send_split, split, opening))

    def release(self, chain: Chain) -> None:
        self._outbox.put(lambda channel: channel.send(ReleasePin(chain.number)))

    def close(self) -> None:
        self._outbox.put(None)
        self._connection.close()

    def _run(self) -> None:
        runner, service = self._runner, self._provider.service
        try:
            channel, started = self._provider.open(runner, self._connection)
            self._receiver = Receiver(channel, service.buffers, runner.worker.rank)
            self._scheduler.on_started(runner, started.previous_returncode, started.last_words)
            self._provider.load(runner, channel)
            threads.start("requests", lambda: self._send(channel), self._scheduler.fail)
            if runner.has_loaded:
                self._scheduler.on_ready(runner)
            while True:
                self._receive(channel)
        except PipelineError:  # Which is also an OSError where the user's code raised one.
            raise
        except (OSError, ServiceUnavailableError) as error:
            if not (self._connection.is_closed or self._provider.is_closed):
                self._scheduler.on_lost(runner, str(error))
                service.hurry()
        finally:
            self.close()
            self._receiver = None  # Its blocks must not wait for the garbage collector.

    def _send(self, channel: Channel) -> None:
        with contextlib.suppress(OSError):  # The receiver notices too, after the last answer.
            while send := self._outbox.get():
                send(channel)
                del send

    def _send_split(self, split: Split, opening: Encoded | None, channel: Channel) -> None:
        if opening:
            channel.send(OpenPin(opening.layout), opening.buffers)
        (layout, buffers), chain = split.request, split.chain.number if split.chain else -1
        if receiver := self._receiver:
            request = MakeSplit(layout, chain, split.is_suspect, receiver.link.s_per_byte)
            # Where the answer has a place of its own, shared memory would only be a detour.
            channel.send(
                request, buffers, [] if _place_of(split) else receiver.offers(len(self._asked))
            )

    def _receive(self, channel: Channel) -> None:
        message = channel.receive(SplitMade, Progress, Failure, Logged, Ready, LoadFailed)
        runner = self._runner
        if isinstance(message, SplitMade):
            self._scheduler.on_progress(runner, None)
            runner.is_worn |= message.is_worn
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
        start, meter, runner = time.perf_counter(), self._provider.service.meter, self._runner
        assert self._receiver
        encoded = self._receiver.read(message.layout, _place_of(split))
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


def _place_of(split: Split) -> Allocate | None:
    """Within a divided batch, or in pinned memory."""
    return split.allocate or getattr(split.prepare, "allocate", None)
