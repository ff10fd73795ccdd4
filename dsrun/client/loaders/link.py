"""Carries a loader's requests to one runner, and its answers to the scheduler."""

from __future__ import annotations

import collections
import contextlib
import functools
import logging
import queue
import threading
import time
import weakref
from collections.abc import Callable

from dsrun.client.connection import WorkerConnection
from dsrun.client.loaders.scheduler import Scheduler
from dsrun.client.loaders.splits import Pin, Runner, Split
from dsrun.client.session import TrainerSession
from dsrun.errors import PipelineError, ServiceUnavailableError
from dsrun.net import blobs, failures
from dsrun.net.buffers import Receiver
from dsrun.net.channel import Channel
from dsrun.net.codec import Encoded
from dsrun.net.messages import ProtocolError
from dsrun.net.messages.data import (
    BlobContent,
    BlobsMapped,
    Failure,
    FileContent,
    LoadFailed,
    LoadTask,
    Logged,
    MakeSplit,
    NeedBlob,
    NeedFile,
    OpenLoader,
    OpenPin,
    Progress,
    Ready,
    ReleasePin,
    RunnerStarted,
    SplitMade,
)
from dsrun.net.payload import TaskPayload
from dsrun.process import threads

log = logging.getLogger("dsrun")

THREAD_NAME = "link"

_copied: set[str] = set()  # The paths that have been warned of.


class RunnerLink:
    """One thread receives and one sends, so a frozen worker holds up nobody else."""

    def __init__(
        self,
        session: TrainerSession,
        latest: Callable[[], TaskPayload],
        scheduler: Scheduler,
        runner: Runner,
    ) -> None:
        """The runner loads the `latest` payload at once, and any other when a split needs it."""
        self._session, self._latest = session, latest
        self._scheduler, self._runner = scheduler, runner
        previous = runner.previous.name if runner.previous else ""
        self._opening = OpenLoader(latest().template, runner.name, previous, latest().preload)
        self._setup_error = functools.partial(
            failures.rebuild, what="Setting up the loader", where=runner.where
        )
        self._connection = WorkerConnection(runner.worker, self._setup_error)
        self._outbox: queue.SimpleQueue[Callable[[Channel], None] | None] = queue.SimpleQueue()
        self._asked: collections.deque[Split] = collections.deque()
        self._pins: set[int] = set()
        # The runner drops a task once nothing in the trainer holds its payload.
        self._sent: weakref.WeakValueDictionary[int, TaskPayload] = weakref.WeakValueDictionary()
        self._loading: TaskPayload | None = None
        self._loaded = threading.Semaphore(0)
        # Any other error, such as MemoryError, fails the loader: it must not wait for ever.
        threads.start(THREAD_NAME, self._run, scheduler.fail)

    def ask(self, split: Split) -> None:
        assert split.payload
        pin, opening = split.pin, None
        if pin and pin.opening and pin.number not in self._pins:
            self._pins.add(pin.number)
            opening = split.payload.codec.encode(pin.opening())
        self._asked.append(split)
        self._outbox.put(functools.partial(self._send_split, split, split.payload, opening))

    def release(self, pin: Pin) -> None:
        self._pins.discard(pin.number)
        self._outbox.put(lambda channel: channel.send(ReleasePin(pin.number)))

    def close(self) -> None:
        self._outbox.put(None)
        self._connection.close()
        self._loaded.release()

    def _run(self) -> None:
        try:
            channel = self._connection.open(self._session.config, self._opening)
            self._receiver = Receiver(channel, self._session.buffers, self._runner.worker.rank)
            started = self._connection.expect(channel, RunnerStarted)
            self._scheduler.on_started(self._runner, started.previous_returncode)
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

    def _send(self, channel: Channel) -> None:
        with contextlib.suppress(OSError):  # The receiver notices too, after the last answer.
            self._load(channel, self._latest())
            while send := self._outbox.get():
                send(channel)
                del send

    def _load(self, channel: Channel, payload: TaskPayload) -> None:
        """Nothing else is sent meanwhile, because the runner may ask for a file."""
        if payload.number not in self._sent:
            self._loading = payload
            data, manifest = b"" if payload.is_large else payload.data, payload.blobs.manifest
            request = LoadTask(payload.number, list(self._sent), manifest, blobs.proof_of([data]))
            channel.send(request, [data])
            self._loaded.acquire()
            self._sent[payload.number], self._loading = payload, None

    def _send_split(
        self, split: Split, payload: TaskPayload, opening: Encoded | None, channel: Channel
    ) -> None:
        self._load(channel, payload)
        if opening:
            channel.send(OpenPin(payload.number, opening.layout), opening.buffers)
        (layout, buffers), pin = split.request, split.pin.number if split.pin else -1
        offers = self._receiver.offers(len(self._asked))
        channel.send(MakeSplit(payload.number, layout, pin, split.is_suspect), buffers, offers)

    def _receive(self, channel: Channel) -> None:
        message = channel.receive(
            SplitMade, Progress, Failure, Logged, Ready, LoadFailed, NeedFile, NeedBlob, BlobsMapped
        )
        runner = self._runner
        if isinstance(message, SplitMade):
            self._scheduler.on_progress(runner, None)
            self._take(message, self._asked.popleft())
        elif isinstance(message, Progress):
            self._scheduler.on_progress(runner, message.position if message.watched else None)
        elif isinstance(message, Failure):
            failure, what = message, self._asked.popleft().name(message.position)
            self._scheduler.on_answer(
                runner, error=lambda _: failures.rebuild(failure, what, runner.where)
            )
        elif isinstance(message, Logged):
            record = logging.makeLogRecord(message.record)
            logging.getLogger(record.name).handle(record)
        elif isinstance(message, Ready):
            self._loaded.release()
            self._scheduler.on_ready(runner)
        elif isinstance(message, BlobsMapped):
            if loading := self._loading:
                self._scheduler.on_delivered(loading.blobs)
        elif isinstance(message, NeedBlob):
            if loading := self._loading:  # Or this link has just been closed.
                parts = loading.blobs.content(message.number)
                channel.send(BlobContent(blobs.proof_of(parts)), [parts])
        elif isinstance(message, NeedFile):
            self._send_file(channel, message.number)
        elif isinstance(message, LoadFailed):
            raise self._setup_error(message.failure)

    def _send_file(self, channel: Channel, number: int) -> None:
        assert self._loading
        file = self._loading.files[number]
        if file.path not in _copied:
            _copied.add(file.path)
            log.warning(
                "%s is missing or differs on %s, so each loader there gets a copy in memory. Put "
                "the file on that host, or on a file system that it shares.",
                file.path,
                self._runner.where,
            )
        try:
            content = file.read()
        except OSError as error:
            raise PipelineError(f"Can't send {file.path} to a worker: {error.strerror}.") from None
        channel.send(FileContent(), [content])

    def _take(self, message: SplitMade, split: Split) -> None:
        start, meter, runner = time.perf_counter(), self._session.meter, self._runner
        encoded = self._receiver.read(message.layout, getattr(split.prepare, "allocate", None))
        receiving_s = time.perf_counter() - start
        meter.bytes += encoded.size_bytes
        meter.receiving_s += receiving_s
        assert split.payload
        try:
            value = split.payload.codec.decode(encoded)
            value = split.prepare(value) if split.prepare else value
        except ProtocolError:
            raise
        except Exception as error:
            problem = PipelineError(f"The trainer can't take what {runner.where} made: {error!r}")
            problem.__cause__ = error
            self._scheduler.on_answer(runner, error=lambda _: problem)
        else:
            self._scheduler.on_answer(runner, value, took_s=message.making_s + receiving_s)
