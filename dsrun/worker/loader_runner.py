"""The process that makes one loader's pieces on one worker, in the order of the requests."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable
from typing import Any

from dsrun.net import failures, payload
from dsrun.net.channel import Channel
from dsrun.net.objects import Packer, Parcel

Report = Callable[[dict[str, float]], None]


def serve(channel: Channel, key: bytes, report: Report) -> None:
    """Ends with an OSError when the trainer hangs up. `report` gets the worker's counts."""
    message = channel.receive()
    data = channel.read(message["sizes"][0])
    with contextlib.suppress(OSError):  # Relative paths then mean what they do in the trainer.
        os.chdir(message["folder"])
    sys.path.append(message["script_folder"])  # An import inside a function does not travel.
    try:
        started, classes = payload.unpack(data, key)
    except BaseException as error:
        channel.send({"error": failures.describe(error)})
        return
    del data
    channel.send({})
    runner = _Runner(channel, started, Packer(classes), report)
    while True:
        message = channel.receive()
        if "release" in message:
            started.release(message["release"])
        else:
            runner.answer(message)


class _Runner:
    def __init__(
        self, channel: Channel, made: payload.Task, packer: Packer, report: Report
    ) -> None:
        self._channel, self._task, self._packer, self._report = channel, made, packer, report
        self._position = payload.WHOLE
        self._is_watched = False

    def answer(self, message: dict[str, Any]) -> None:
        request, start = Parcel.receive(self._channel, message), time.perf_counter()
        self._is_watched = message["watched"]
        try:
            self._at(payload.WHOLE)
            value, count = self._task.make(self._packer.unpack(request), message["hold"], self._at)
            self._at(payload.WHOLE)
            parcel = self._packer.pack(value)
        except BaseException as error:  # sys.exit() in a sample is that sample's error too.
            self._channel.send({"error": failures.describe(error), "position": self._position})
            return
        made = time.perf_counter()
        parcel.send(self._channel, {"making_s": made - start})
        times = {"making_s": made - start, "sending_s": time.perf_counter() - made}
        self._report({"elements": count, "bytes": parcel.size_bytes, **times})

    def _at(self, position: int) -> None:
        """A process that is killed can't say where it was, so a suspect says it beforehand."""
        self._position = position
        if self._is_watched:
            self._channel.send({"at": position})
