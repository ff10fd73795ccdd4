"""Reads one part of an epoch from its worker."""

from __future__ import annotations

import socket
import threading
import time
from collections.abc import Mapping
from typing import Any

from dsrun.client.streams.lease import Job
from dsrun.client.streams.prefetch_buffer import Inbox
from dsrun.errors import ServiceUnavailableError
from dsrun.frameworks.tensorflow.private import worker_error
from dsrun.frameworks.tensorflow.runner.tasks import TASK
from dsrun.net import channel as channels
from dsrun.net import codec, network, routes
from dsrun.net.channel import Channel

_RETRY_S = 0.1
_LINK_MEMORY_BYTES = 8 << 20

_reached: set[str] = set()  # The doors that this process has been through.


class Task:
    def __init__(
        self, job: Job, part: int, worker: Mapping[str, Any], inbox: Inbox, trainer_id: str
    ) -> None:
        """`worker` is an entry of the status document."""
        self.part, self.worker = part, worker
        self.line = inbox.open_line()
        self.failure: ServiceUnavailableError | None = None  # While it can't connect.
        self.failing_since = 0.0
        self._job = job
        self._inbox = inbox
        self._trainer_id = trainer_id
        self._channel: Channel | None = None
        self._closed = threading.Event()
        self._link_bytes = self._link_s = 0.0

    @property
    def was_ever_reached(self) -> bool:
        return self.worker["route"]["door"] in _reached

    def run(self) -> bool | None:
        """True at the part's end, False if the connection broke, and None if no more is needed.

        Raises the pipeline's own errors as they are.
        """
        while not self._closed.is_set():
            try:
                channel = self._connect()
                break
            except (OSError, ServiceUnavailableError) as error:
                # No element was under way, so trying again costs nothing.
                self.failing_since = self.failing_since or time.monotonic()
                self.failure = self._unreachable(error)
                self._closed.wait(_RETRY_S)
        else:
            return None
        self.failure = None
        _reached.add(self.worker["route"]["door"])
        try:
            return self._read(channel)
        except OSError:
            return False
        finally:
            channel.close()

    def _connect(self) -> Channel:
        source = self._job.source
        self._channel = channel = channels.connect(self.worker, source.presence.config, TASK)
        if self._closed.is_set():
            raise ConnectionAbortedError
        hello = {
            "task": f"{self._job.key}/{self.part}",
            "types": [dtype.as_datatype_enum for dtype in source.transfer.carriers],
            "packing": source.transfer.packing,
            "compression": source.transfer.compression,
            "trainer_id": self._trainer_id,
            "constants": list(source.program.constants),
        }
        channel.send(hello, [self._job.graph])
        while "wanted" in (answer := self._checked(channel.receive())):
            constant = source.program.constants[answer["wanted"]]
            channel.send({"type": constant.type, "shape": constant.shape}, [constant.content])
        return channel

    def _read(self, channel: Channel) -> bool | None:
        meter = self._job.source.presence.meter
        types = [dtype.as_numpy_dtype for dtype in self._job.source.transfer.carriers]
        while (credit := self._inbox.reserve(self.line)) is not None:
            if credit:
                channel.send({"credit": credit, "link": self._link_s / max(self._link_bytes, 1)})
            header = self._checked(channel.receive())
            if "end" in header:
                return True
            start = time.monotonic()
            buffers = codec.read_buffers(channel, header["sizes"])
            took_s, size_bytes = time.monotonic() - start, sum(header["lengths"])
            self._note_link(sum(header["sizes"]), took_s)
            meter.bytes += size_bytes
            meter.receiving_s += took_s
            if "marks" in header:  # Before the element counts as delivered.
                self._job.note_marks(header["marks"])
            self._inbox.deliver(self.line, codec.restored(header, buffers, types), size_bytes)
            del buffers
        return None

    def _note_link(self, size_bytes: int, took_s: float) -> None:
        kept = _LINK_MEMORY_BYTES / (_LINK_MEMORY_BYTES + size_bytes)
        self._link_bytes = self._link_bytes * kept + size_bytes
        self._link_s = self._link_s * kept + took_s

    def _checked(self, message: dict[str, Any]) -> dict[str, Any]:
        if "error" not in message:
            return message
        raise worker_error(
            message["error"], f"On {routes.label(self.worker)}: {message['message']}"
        )

    def _unreachable(self, error: Exception) -> ServiceUnavailableError:
        if isinstance(error, ServiceUnavailableError):
            return error
        cause = network.describe(error, self._job.source.presence.config.timeout)
        return ServiceUnavailableError(
            f"{socket.gethostname()} can't reach {routes.label(self.worker)}: {cause}. Check the "
            "firewall, and see `dsrun status`."
        )

    def close(self) -> None:
        self._closed.set()
        if channel := self._channel:
            channel.close()
