"""A loader's runner, on a worker or in a fork of the trainer. It makes splits as they are asked."""

from __future__ import annotations

import contextlib
import logging
import logging.handlers
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from dsrun.net import bundles, codec, failures
from dsrun.net.channel import ENDINGS, Channel
from dsrun.net.codec import Codec
from dsrun.net.compression import Compressor
from dsrun.net.messages import Message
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
from dsrun.net.payload import WHOLE, Arrival, LoaderTask
from dsrun.worker.copied_pages import CopiedPages
from dsrun.worker.runner import WorkerLink
from dsrun.worker.waits import Waits

_PROGRESS_S = 1.0
_LONGEST_LOGGED = 20_000


class LoaderRunner:
    """Answers each request with the split's data, or with the error of the user's code."""

    def __init__(
        self,
        channel: Channel,
        objects: Codec,
        worker: WorkerLink | None,
        compression: str | None = "auto",
    ) -> None:
        """Without a `worker` it is a fork of the trainer, and has the trainer's log handlers."""
        self._channel, self._codec, self._worker = channel, objects, worker
        self._compressor = Compressor(compression, is_local=channel.is_local)
        self._sending = threading.RLock()  # The user's threads may log.
        self._position = WHOLE
        self._is_watched = False
        self._reported_at = 0.0
        self._waits: Waits | None = None
        self._copies: CopiedPages | None = None
        if worker:
            logging.root.addHandler(_LogForwarder(self))

    def start_and_serve(self, get_task: Callable[[], tuple[LoaderTask, Arrival]]) -> None:
        with contextlib.suppress(*ENDINGS):
            try:
                task, arrival = get_task()
                task.start(arrival)
            except BaseException as error:
                return self.send(LoadFailed(failures.describe(error)))
            if self._worker:
                self._waits = Waits(self._worker.setup.options.max_runners)
            self._copies = CopiedPages()
            self.send(Ready())
            self.serve(task)

    def serve(self, task: LoaderTask) -> None:
        """Until the channel ends, which raises one of ENDINGS."""
        with contextlib.closing(task):
            while True:
                request = self._channel.receive(MakeSplit, OpenPin, ReleasePin)
                if isinstance(request, MakeSplit):
                    self._answer(task, request)
                elif isinstance(request, OpenPin):
                    task.open(self._codec.decode(codec.read(self._channel, request.layout)))
                elif isinstance(request, ReleasePin):
                    task.release(request.pin)

    def send(self, message: Message, buffers: Sequence[Any] = ()) -> None:
        with self._sending:
            self._channel.send(message, buffers)

    def _answer(self, task: LoaderTask, request: MakeSplit) -> None:
        arguments = codec.read(self._channel, request.layout)
        self._reported_at = start = time.perf_counter()
        self._is_watched = request.watched
        busy_s = self._waits.busy_s() if self._waits else 0.0
        try:
            self._note_position(WHOLE)
            value, count, failure = self._make(task, self._codec.decode(arguments), request.pin)
            made = self._codec.encode(value)
        except BaseException as error:  # sys.exit() in a sample is that sample's error too.
            return self.send(failures.describe(error, self._position))
        finally:
            with contextlib.suppress(Exception):  # A runner is killed, with no flush at its end.
                sys.stdout.flush()
        made_at = time.perf_counter()
        self._compressor.link_s_per_byte = request.link_s_per_byte
        room = self._waits.room(made_at - start, busy_s) if self._waits else None
        is_in_series = request.pin >= 0  # A new runner would have to catch up with that.
        is_worn = bool(self._copies and not is_in_series and self._copies.are_too_many())
        answer = SplitMade(made.layout, made_at - start, failure, count, room, is_worn)
        self.send(answer, self._compressor.apply(*made))
        if self._worker:
            sending_s = time.perf_counter() - made_at
            self._worker.count(count, made.size_bytes, made_at - start, sending_s)

    def _make(self, task: LoaderTask, request: Any, pin: int) -> tuple[Any, int, Failure | None]:
        """A value, its number of elements, and the first failure in it."""
        if type(request) is bundles.BundleRequest:
            bundle, failure = bundles.make_bundle(task, request, pin, self._note_position)
            return bundle, len(bundle.entries), failure
        value, count = task.make(request, pin, self._note_position)
        self._note_position(WHOLE)
        return value, count, task.check(value)

    def _note_position(self, position: int) -> None:
        """A killed process can't say where it was, so in a watched split it says so beforehand.

        In any other it reports once a second, which tells a long split from a stuck one.
        """
        self._position = position
        if self._is_watched or time.perf_counter() - self._reported_at > _PROGRESS_S:
            self._reported_at = time.perf_counter()
            self.send(Progress(position, self._is_watched))


class _LogForwarder(logging.handlers.QueueHandler):
    """Gives records to the trainer's handlers, which a forked worker would have inherited."""

    def __init__(self, runner: LoaderRunner) -> None:
        logging.Handler.__init__(self)
        self._runner, self._pid = runner, os.getpid()

    def enqueue(self, record: logging.LogRecord) -> None:
        plain = {
            name: value[:_LONGEST_LOGGED] if isinstance(value, str) else value
            for name, value in vars(record).items()
            if type(value) in (str, int, float) and name != "message"
        }
        if os.getpid() == self._pid:
            with contextlib.suppress(*ENDINGS):  # The trainer has gone.
                self._runner.send(Logged(plain))
