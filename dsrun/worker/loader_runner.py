"""The runner of one loader on one worker. It makes splits in the order of the requests."""

from __future__ import annotations

import contextlib
import os
import sys
import time

from dsrun.net import codec, failures, payload
from dsrun.net.channel import Channel
from dsrun.net.codec import ObjectCodec
from dsrun.net.local import LocalChannel
from dsrun.net.messages.data import LoadTask, MakeSplit, Progress, Ready, ReleasePin, SplitMade
from dsrun.net.payload import WHOLE, LoaderTask
from dsrun.worker.runner import WorkerLink

_PROGRESS_S = 1.0


def main(control: LocalChannel, to_coordinator: LocalChannel) -> None:
    worker = WorkerLink(control, to_coordinator)
    if isinstance(channel := next(worker.orders(), None), Channel):
        with contextlib.suppress(OSError):  # The trainer has gone.
            _serve(channel, worker)


def _serve(channel: Channel, worker: WorkerLink) -> None:
    folders = channel.receive(LoadTask)
    data = channel.read(channel.sizes[0])
    with contextlib.suppress(OSError):  # Relative paths then mean what they do in the trainer.
        os.chdir(folders.folder)
    sys.path.append(folders.script_folder)  # An import inside a function does not travel.
    try:
        task, classes = payload.unpack(data, worker.setup.config.key)
    except BaseException as error:
        channel.send(failures.describe(error))
        return
    del data
    channel.send(Ready())
    maker = _SplitMaker(channel, task, ObjectCodec(classes), worker)
    while True:
        request = channel.receive(MakeSplit, ReleasePin)
        if isinstance(request, MakeSplit):
            maker.answer(request)
        elif isinstance(request, ReleasePin):
            task.release(request.pin)


class _SplitMaker:
    """Answers each request with the split's data, or with the error of the user's code."""

    def __init__(
        self, channel: Channel, task: LoaderTask, objects: ObjectCodec, worker: WorkerLink
    ) -> None:
        self._channel, self._task, self._objects, self._worker = channel, task, objects, worker
        self._position = WHOLE
        self._is_watched = False
        self._reported_at = 0.0

    def answer(self, request: MakeSplit) -> None:
        arguments = codec.read(self._channel, request.layout)
        self._reported_at = start = time.perf_counter()
        self._is_watched = request.watched
        try:
            self._at(WHOLE)
            value, count = self._task.make(self._objects.decode(arguments), request.pin, self._at)
            self._at(WHOLE)
            made = self._objects.encode(value)
        except BaseException as error:  # sys.exit() in a sample is that sample's error too.
            self._channel.send(failures.describe(error, self._position))
            return
        made_at = time.perf_counter()
        self._channel.send(SplitMade(made.layout, made_at - start), made.buffers)
        self._worker.count(count, made.size_bytes, made_at - start, time.perf_counter() - made_at)

    def _at(self, position: int) -> None:
        """A killed process can't say where it was, so in a watched split it says so beforehand.

        In any other it reports once a second, which tells a long split from a stuck one.
        """
        self._position = position
        if self._is_watched or time.perf_counter() - self._reported_at > _PROGRESS_S:
            self._reported_at = time.perf_counter()
            self._channel.send(Progress(position, self._is_watched))
