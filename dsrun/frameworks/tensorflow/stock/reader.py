"""Reads a job of any tf.data service, through TensorFlow's own calls.

TensorFlow's reader waits for ever on a dead server, can't be interrupted, and reads a restarted
worker's elements a second time.
"""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import grpc
import numpy as np

from dsrun.client.session import Meter, Presence
from dsrun.client.streams.prefetch_buffer import Inbox, Line
from dsrun.errors import DsrunError, ServiceUnavailableError
from dsrun.frameworks.tensorflow.private import worker_error
from dsrun.frameworks.tensorflow.stock.elements import StockTransfer
from dsrun.net import tensorflow_rpc
from dsrun.net.codec import Parcel

log = logging.getLogger("dsrun")

_HEARTBEAT_S = 0.5
_RETRY_S = 0.05
_LONGEST_CALL_S = 5.0
_NOT_NOW = object()
_BROKEN = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)


@dataclasses.dataclass(frozen=True)
class StockJob:
    address: str
    dataset_id: str
    transfer: StockTransfer
    endless: bool
    timeout_s: float


class StockReader:
    def __init__(
        self, job: StockJob, name: str, repetition: int, epoch: int, presence: Presence | None
    ) -> None:
        """Readers with the same `name` and `repetition` share one stream."""
        self._job = job
        self._iteration = name, repetition
        self._presence = presence
        self._meter = presence.meter if presence else Meter()
        self._meter.epoch = self._epoch = epoch
        self._inbox = Inbox()
        self._closed = threading.Event()
        self._wake = threading.Event()
        self._lines: dict[int, tuple[Line, tensorflow_rpc.Worker]] = {}
        self._has_seen_an_end = False
        self._inbox.spawn(self._follow)

    def _follow(self) -> None:
        job = self._job
        with tensorflow_rpc.Dispatcher(
            job.address, min(job.timeout_s / 4, _LONGEST_CALL_S)
        ) as dispatcher:
            client = self._patiently(lambda: dispatcher.start(job.dataset_id, *self._iteration))
            try:
                if self._presence:
                    self._presence.clients.add(client)
                self._keep_up(lambda: self._patiently(lambda: dispatcher.tasks(client)))
            finally:
                self._closed.set()
                for _, worker in self._lines.values():
                    worker.close()
                with contextlib.suppress(DsrunError):
                    dispatcher.release(client)
                if self._presence:
                    self._presence.clients.discard(client)

    def _keep_up(self, ask: Callable[[], tuple[dict[str, int], bool]]) -> None:
        served_at = time.monotonic()
        while not self._closed.is_set():
            tasks, finished = ask()
            for address, task in tasks.items():
                if task not in self._lines and not finished:
                    self._lines[task] = self._inbox.open_line(), tensorflow_rpc.Worker(address)
                    self._inbox.spawn(self._read, task, *self._lines[task])
            for line, worker in self._lines.values():
                # The coordinator finishes a lost worker's tasks, and a call to it may never return.
                if finished and line.asked and not worker.answers(_LONGEST_CALL_S):
                    self._note_loss(worker)
                    self._inbox.close_line(line)
                    worker.close()
            if any(line.is_open for line, _ in self._lines.values()):
                served_at = time.monotonic()
            elif finished or (self._lines and (self._has_seen_an_end or not self._job.endless)):
                self._inbox.complete()
            elif time.monotonic() - served_at > self._job.timeout_s:
                raise ServiceUnavailableError(
                    f"The tf.data service at {self._job.address} has had no worker for "
                    f"{self._job.timeout_s:g} s. See `dsrun status`."
                )
            self._wake.wait(_HEARTBEAT_S)
            self._wake.clear()

    def _patiently(self, call: Callable[[], Any]) -> Any:
        """A dispatcher may be restarted from its journal."""
        deadline = time.monotonic() + 0.75 * self._job.timeout_s
        while True:
            try:
                return call()
            except tensorflow_rpc.NoAnswerError as error:
                if time.monotonic() > deadline or self._closed.wait(4 * _RETRY_S):
                    known = f"Last known state: {len(self._lines)} worker(s) in this job."
                    raise ServiceUnavailableError(f"{error} {known}") from None

    def _read(self, task: int, line: Line, worker: tensorflow_rpc.Worker) -> None:
        """After a restart a worker starts again, which only an endless stream can take."""
        job, has_given = self._job, False
        answered_at = time.monotonic()
        with contextlib.suppress(ValueError):  # Its channel was closed.
            while self._inbox.reserve(line) is not None:
                element = None if has_given and not worker.is_connected() else _ask(worker, task)
                if element is None:
                    is_hopeless = has_given or time.monotonic() - answered_at > job.timeout_s
                    if has_given or (is_hopeless and not job.endless):
                        self._note_loss(worker)
                    if is_hopeless and not job.endless:
                        break
                    has_given = False
                    self._closed.wait(_RETRY_S)
                elif element is _NOT_NOW:
                    self._closed.wait(_RETRY_S / 5)
                elif element.end_of_sequence:
                    self._has_seen_an_end = True
                    break
                else:
                    has_given, parcel = True, Parcel(job.transfer.arrays_of(element))
                    self._meter.bytes += parcel.size_bytes
                    self._inbox.deliver(line, parcel, parcel.size_bytes)
        self._inbox.close_line(line)
        self._wake.set()

    def _note_loss(self, worker: tensorflow_rpc.Worker) -> None:
        if not self._closed.is_set():
            message = "Epoch %d lost the elements that the worker at %s held when it went away."
            log.warning(message, self._epoch, worker.address)

    def poll(self, timeout_s: float) -> Sequence[np.ndarray] | None:
        start = time.monotonic()
        try:
            parcel = self._inbox.take(timeout_s)
        except StopIteration:
            self.close()
            raise
        self._meter.waited_s += time.monotonic() - start
        self._meter.elements += bool(parcel)
        return parcel.arrays if parcel else None

    def close(self) -> None:
        self._closed.set()
        self._wake.set()
        self._inbox.close()


def _ask(worker: tensorflow_rpc.Worker, task: int) -> Any:
    """The next element, or None where the connection has failed. Raises the pipeline's errors."""
    try:
        return worker.element(task)
    except grpc.RpcError as error:
        if error.code() not in _BROKEN:
            message = f"On the worker at {worker.address}: {error.details()}"
            raise worker_error(error.code().value[0], message) from None
        # The task has not begun, or has just ended under another rank's request.
        is_workers_word = "tf.data service" in error.details() or "not found" in error.details()
        return _NOT_NOW if is_workers_word else None
