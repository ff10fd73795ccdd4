"""The runner of one loader on one worker. It makes splits in the order of the requests."""

from __future__ import annotations

import contextlib
import gc
import logging
import logging.handlers
import mmap
import os
import socket
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from dsrun.net import blobs, codec, failures, payload
from dsrun.net.channel import Channel, UnsignedError
from dsrun.net.codec import Codec
from dsrun.net.local import LocalChannel
from dsrun.net.messages import Message
from dsrun.net.messages.data import (
    BlobContent,
    BlobsMapped,
    FileContent,
    LoadFailed,
    LoadTask,
    Logged,
    MakeSplit,
    NeedBlob,
    NeedFile,
    OpenPin,
    Progress,
    Ready,
    ReleasePin,
    SplitMade,
)
from dsrun.net.payload import WHOLE, LoaderTask
from dsrun.worker import blob_store
from dsrun.worker.runner import WorkerLink

_PROGRESS_S = 1.0
_LONGEST_LOGGED = 20_000


# Makes a task from a payload's data and buffers, the service's key, and a way to fetch its files.
Unpack = Callable[
    [memoryview, Sequence[memoryview], bytes, Callable[[int], bytearray]], tuple[LoaderTask, Codec]
]


def main(control: LocalChannel, to_coordinator: LocalChannel) -> None:
    serve(WorkerLink(control, to_coordinator), lambda channel: payload.unpack)


def serve(worker: WorkerLink, unpack_for: Callable[[Channel], Unpack]) -> None:
    if isinstance(channel := next(worker.orders(), None), Channel):
        try:
            _LoaderRunner(channel, worker, unpack_for(channel)).serve()
        except UnsignedError:
            worker.refuse_unsigned()
        except OSError:  # The trainer has gone.
            pass


class _LoaderRunner:
    """Answers each request with the split's data, or with the error of the user's code.

    It has several tasks where a pass has begun, on a changed dataset, before the last one ended.
    """

    def __init__(self, channel: Channel, worker: WorkerLink, unpack: Unpack) -> None:
        self._channel, self._worker, self._unpack = channel, worker, unpack
        self._sending = threading.RLock()  # The user's threads may log.
        self._tasks: dict[int, tuple[LoaderTask, Codec]] = {}
        self._position = WHOLE
        self._is_watched = False
        self._reported_at = 0.0

    def serve(self) -> None:
        logging.root.addHandler(_LogForwarder(self))
        while True:
            request = self._channel.receive(MakeSplit, LoadTask, OpenPin, ReleasePin)
            if isinstance(request, MakeSplit):
                self._make(request)
            elif isinstance(request, OpenPin):
                self._open(request)
            elif isinstance(request, ReleasePin):
                for number in self._tasks:
                    self._tasks[number][0].release(request.pin)
            elif isinstance(request, LoadTask) and not self._load(request):
                return

    def send(self, message: Message, buffers: Sequence[Any] = ()) -> None:
        with self._sending:
            self._channel.send(message, buffers)

    def _load(self, request: LoadTask) -> bool:
        if self._tasks:
            self._tasks = {n: task for n, task in self._tasks.items() if n in request.keep}
            gc.collect()  # What they hold open may not be opened twice, as with LMDB.
        data, manifest = memoryview(self._channel.read_code(request.proof)), request.manifest
        maps = [memoryview(self._blob(n, *blob)) for n, blob in enumerate(manifest.blobs)]
        buffers = [maps[blob][offset : offset + size] for blob, offset, size in manifest.buffers]
        data = data or buffers.pop()
        if maps:
            self.send(BlobsMapped())
        try:
            key = self._worker.setup.config.key
            self._tasks[request.task] = self._unpack(data, buffers, key, self._fetch)
        except BaseException as error:
            self.send(LoadFailed(failures.describe(error)))
            return False
        self.send(Ready())
        return True

    def _blob(self, number: int, name: str, size: int) -> mmap.mmap:
        def fill(memory: mmap.mmap) -> bool:
            self.send(NeedBlob(number))
            proof = self._channel.receive(BlobContent).proof
            self._channel.read_into(memory)
            if blobs.proof_of([memory]) != proof:
                raise UnsignedError
            if not (is_true := blobs.name_of([memory]) == name):
                logging.getLogger("dsrun").warning(
                    "An array of the dataset has changed since this loader's pass began. Workers "
                    "on %s see the change, and others may not.",
                    socket.gethostname(),
                )
            return is_true

        return blob_store.mapped(self._worker.setup.config.service_id, name, size, fill)

    def _fetch(self, number: int) -> bytearray:
        self.send(NeedFile(number))
        self._channel.receive(FileContent)
        content = bytearray(self._channel.sizes[0])
        self._channel.read_into(content)
        return content

    def _open(self, request: OpenPin) -> None:
        task, objects = self._tasks[request.task]
        task.open(objects.decode(codec.read(self._channel, request.layout)))

    def _make(self, request: MakeSplit) -> None:
        task, objects = self._tasks[request.task]
        arguments = codec.read(self._channel, request.layout)
        self._reported_at = start = time.perf_counter()
        self._is_watched = request.watched
        try:
            self._at(WHOLE)
            value, count = task.make(objects.decode(arguments), request.pin, self._at)
            self._at(WHOLE)
            made = objects.encode(value)
        except BaseException as error:  # sys.exit() in a sample is that sample's error too.
            self.send(failures.describe(error, self._position))
            return
        made_at = time.perf_counter()
        self.send(SplitMade(made.layout, made_at - start), made.buffers)
        self._worker.count(count, made.size_bytes, made_at - start, time.perf_counter() - made_at)

    def _at(self, position: int) -> None:
        """A killed process can't say where it was, so in a watched split it says so beforehand.

        In any other it reports once a second, which tells a long split from a stuck one.
        """
        self._position = position
        if self._is_watched or time.perf_counter() - self._reported_at > _PROGRESS_S:
            self._reported_at = time.perf_counter()
            self.send(Progress(position, self._is_watched))


class _LogForwarder(logging.handlers.QueueHandler):
    """Gives records to the trainer's handlers, which a forked worker would have inherited."""

    def __init__(self, runner: _LoaderRunner) -> None:
        logging.Handler.__init__(self)
        self._runner, self._pid = runner, os.getpid()

    def enqueue(self, record: logging.LogRecord) -> None:
        plain = {
            name: value[:_LONGEST_LOGGED] if isinstance(value, str) else value
            for name, value in vars(record).items()
            if type(value) in (str, int, float) and name != "message"
        }
        if os.getpid() == self._pid:
            with contextlib.suppress(OSError):  # The trainer has gone.
                self._runner.send(Logged(plain))
