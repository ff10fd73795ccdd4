"""Carries a loader's requests to one runner, and its answers to the scheduler."""

from __future__ import annotations

import contextlib
import functools
import os
import queue
import sys
import time
from collections.abc import Callable
from typing import Any

from dsrun.client.connection import WorkerConnection
from dsrun.client.loaders.scheduler import Scheduler
from dsrun.client.loaders.splits import Pin, Runner, Split
from dsrun.client.session import TrainerSession
from dsrun.errors import PipelineError, ServiceUnavailableError
from dsrun.net import codec, failures
from dsrun.net.channel import Channel
from dsrun.net.codec import Encoded
from dsrun.net.messages import Message, ProtocolError
from dsrun.net.messages.data import (
    Failure,
    LoadTask,
    MakeSplit,
    OpenLoader,
    Progress,
    Ready,
    ReleasePin,
    RunnerStarted,
    SplitMade,
)
from dsrun.net.payload import TaskPayload
from dsrun.process import threads

THREAD_NAME = "link"


class RunnerLink:
    """One thread receives and one sends, so a frozen worker holds up nobody else."""

    def __init__(
        self,
        session: TrainerSession,
        payload: TaskPayload,
        decode: Callable[[Encoded], Any],
        scheduler: Scheduler,
        runner: Runner,
    ) -> None:
        self._session, self._payload, self._decode = session, payload, decode
        self._scheduler, self._runner = scheduler, runner
        previous = runner.previous.name if runner.previous else ""
        self._opening = OpenLoader(payload.template, runner.name, previous)
        rebuild = functools.partial(
            failures.rebuild, what="Setting up the loader", where=runner.where
        )
        self._connection = WorkerConnection(runner.worker, rebuild)
        self._outbox: queue.SimpleQueue[tuple[Message, list[Any]] | None] = queue.SimpleQueue()
        # Any other error, such as MemoryError, fails the loader: it must not wait for ever.
        threads.start(THREAD_NAME, self._run, scheduler.fail)

    def ask(self, split: Split) -> None:
        pin = split.pin.number if split.pin else -1
        layout, buffers = split.request
        self._outbox.put((MakeSplit(layout, pin, split.is_suspect), buffers))

    def release(self, pin: Pin) -> None:
        self._outbox.put((ReleasePin(pin.number), []))

    def close(self) -> None:
        self._outbox.put(None)
        self._connection.close()

    def _run(self) -> None:
        try:
            channel = self._load()
            threads.start("requests", lambda: self._send(channel), self._scheduler.fail)
            while True:
                self._receive(channel)
        except PipelineError:  # Which is also an OSError where the user's code raised one.
            raise
        except (OSError, ServiceUnavailableError) as error:
            if not self._connection.is_closed:
                self._scheduler.on_lost(self._runner, str(error))
                self._session.hurry()
        finally:
            self.close()

    def _load(self) -> Channel:
        connection = self._connection
        channel = connection.open(self._session.config, self._opening)
        started = connection.expect(channel, RunnerStarted)
        self._scheduler.on_started(self._runner, started.previous_returncode)
        channel.send(_load_task(), [self._payload.data])
        connection.expect(channel, Ready)
        self._scheduler.on_ready(self._runner)
        return channel

    def _send(self, channel: Channel) -> None:
        with contextlib.suppress(OSError):  # The receiver notices too, after the last answer.
            while request := self._outbox.get():
                channel.send(*request)

    def _receive(self, channel: Channel) -> None:
        message, runner = channel.receive(SplitMade, Progress, Failure), self._runner
        if isinstance(message, Progress):
            self._scheduler.on_progress(runner, message.position if message.watched else None)
        elif isinstance(message, Failure):
            failure = message
            self._scheduler.on_answer(
                runner,
                error=lambda s: failures.rebuild(failure, s.name(failure.position), runner.where),
            )
        elif isinstance(message, SplitMade):
            self._scheduler.on_progress(runner, None)
            self._take(channel, message)

    def _take(self, channel: Channel, message: SplitMade) -> None:
        start, meter, runner = time.perf_counter(), self._session.meter, self._runner
        encoded = codec.read(channel, message.layout)
        receiving_s = time.perf_counter() - start
        meter.bytes += encoded.size_bytes
        meter.receiving_s += receiving_s
        try:
            value = self._decode(encoded)
        except ProtocolError:
            raise
        except Exception as error:
            problem = PipelineError(f"The trainer can't take what {runner.where} made: {error!r}")
            problem.__cause__ = error
            self._scheduler.on_answer(runner, error=lambda _: problem)
        else:
            self._scheduler.on_answer(runner, value, took_s=message.making_s + receiving_s)


def _load_task() -> LoadTask:
    try:
        return LoadTask(os.getcwd(), os.path.abspath(sys.path[0]))
    except FileNotFoundError:
        return LoadTask(".", ".")
