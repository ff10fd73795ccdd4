"""Datasets that one process registers with a dispatcher, and that others read by id.

This is behind dsrun.dds, and works with any tf.data service. Its *dispatcher* keeps the datasets,
and turns a reading of one into a *job*. A *task* is one worker's part of a job, and its *inlet* is
where its elements enter the trainer's buffer.

`StockReader` reads a job through the gRPC calls of TensorFlow's own ("stock") servers. TensorFlow's
own reader is not used: it waits for ever on a dead server, can't be interrupted, and reads a
restarted worker's elements a second time.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import logging
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import grpc
import numpy as np
import tensorflow as tf

from dsrun.client import ranks
from dsrun.client.connection import WorkerList
from dsrun.client.session import TrainerSession
from dsrun.client.streams.prefetch_buffer import Inlet, PrefetchBuffer
from dsrun.client.target import Target
from dsrun.config.service_config import TfDataServiceConfig
from dsrun.errors import ConfigError, DsrunError, ServiceUnavailableError
from dsrun.frameworks.tensorflow import private
from dsrun.frameworks.tensorflow.graph import stages
from dsrun.frameworks.tensorflow.graph.nodes import Node
from dsrun.frameworks.tensorflow.graph.transfer import StockTransfer
from dsrun.frameworks.tensorflow.plan.common.plan import Setting, check_no_python, is_endless
from dsrun.frameworks.tensorflow.plan.planner import make_plan
from dsrun.frameworks.tensorflow.trainer.common import arguments
from dsrun.frameworks.tensorflow.trainer.common.dataset import FeedDataset, Tail
from dsrun.frameworks.tensorflow.trainer.unordered import UnorderedProgram
from dsrun.net.arrays import Batch
from dsrun.net.messages.trainers import Meter
from dsrun.net.tensorflow_rpc import ClosedError, DispatcherClient, NoAnswerError, StockWorkerClient

log = logging.getLogger("dsrun")

_TIMEOUT_S = 60.0  # Where no config of a dsrun service gives one.

_HEARTBEAT_S = 0.5  # Between two requests for the job's tasks.
_RETRY_S = 0.05
_LONGEST_CALL_S = 5.0
_NOT_NOW = object()
# These codes may mean that the connection has failed. Any other is an error of the pipeline.
_BROKEN = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)


def register(dataset: tf.data.Dataset, service: str, compression: str | None) -> str:
    """Register a dataset with the dispatcher at `service`, and return its id.

    The graph needs nothing of dsrun, so any tf.data service can run it.
    """
    plan = make_plan(dataset, Setting(workers=1, divided=False))
    check_no_python(plan)
    for warning in plan.warnings:
        log.warning("%s", warning)
    compress = arguments.compression_of(compression) == "snappy"
    transfer = StockTransfer(tuple(plan.sent.specs), compress)
    dataset_id = f"dsrun-{secrets.token_hex(12)}"
    graph = UnorderedProgram(plan, transfer).for_epoch(dataset_id, 0, plan.seeds)
    endless = is_endless(plan, int(dataset.cardinality()))
    metadata = transfer.metadata(dataset.element_spec, endless=endless)
    with DispatcherClient(service.removeprefix("grpc://"), _TIMEOUT_S) as dispatcher:
        dispatcher.register(dataset_id, graph, metadata)
    return dataset_id


def read(
    service: str,
    dataset_id: str | bytes,
    job_name: str | None,
    config: TfDataServiceConfig | None,
    prefetch: int | None,
) -> tf.data.Dataset:
    """A dataset that reads a registered one. Readers with the same `job_name` share its elements.

    `config` is that of the service, where it is dsrun's and known.
    """
    address, timeout_s = service.removeprefix("grpc://"), config.timeout if config else _TIMEOUT_S
    value = tf.get_static_value(dataset_id) if tf.is_tensor(dataset_id) else dataset_id
    name = value.decode() if isinstance(value, bytes) else str(value)
    with DispatcherClient(address, timeout_s) as dispatcher:
        compressed, element_spec, cardinality = private.parse_metadata(dispatcher.metadata(name))
    if element_spec is None:
        raise ConfigError(
            f"The dataset {name} was registered without its element spec. Register it eagerly, "
            "with dsrun.dds.register_dataset."
        )
    transfer = StockTransfer(tuple(private.flat_specs(element_spec)), compressed)
    endless = cardinality == tf.data.INFINITE_CARDINALITY
    feed = _StockFeed(StockJob(address, name, transfer, endless, timeout_s), job_name, config)

    def with_prefetch(node: Node) -> Node:
        return node if prefetch is None else stages.prefetched(node, prefetch)

    return FeedDataset(feed, element_spec, tail=Tail(with_prefetch, {}))


@dataclasses.dataclass(frozen=True)
class StockJob:
    """A dataset that is registered with the dispatcher at `address`."""

    address: str
    dataset_id: str
    transfer: StockTransfer
    endless: bool
    timeout_s: float


class _StockFeed:
    """Opens a StockReader for each pass over the dataset, which is one repetition of its job."""

    def __init__(self, job: StockJob, name: str | None, config: TfDataServiceConfig | None) -> None:
        """With the `config` of a dsrun service, this also opens a session that reports to it."""
        self.transfer = job.transfer
        self._job = job
        self._name = name
        self._epochs = itertools.count()
        self._session: TrainerSession | None = None
        if config:
            self._session = TrainerSession(Target(config, 0, ranks.resolve(None, None)), name or "")
            self.meter = self._session.meter
            weakref.finalize(self, self._session.close)

    def open(self) -> StockReader:
        epoch = next(self._epochs)
        # Without a name, each pass is a job of its own, under a random one.
        name, repetition = (self._name, epoch) if self._name else (secrets.token_hex(12), 0)
        return StockReader(self._job, name, repetition, epoch, self._session)


class StockReader:
    """One pass over a job: asks the dispatcher for its tasks, and reads each in a thread."""

    def __init__(
        self, job: StockJob, name: str, repetition: int, epoch: int, session: TrainerSession | None
    ) -> None:
        """Readers with the same `name` and `repetition` share one stream."""
        self._job = job
        self._iteration = name, repetition
        self._session = session
        self._meter = session.meter if session else Meter()
        self._meter.epoch = self._epoch = epoch
        self._buffer = PrefetchBuffer()
        self._closed = threading.Event()
        self._wake = threading.Event()
        self._workers: WorkerList[int, tuple[Inlet, StockWorkerClient]] = WorkerList()  # By task.
        self._has_had_worker = self._has_seen_an_end = False
        self._buffer.spawn(self._run_job)

    def _run_job(self) -> None:
        """Join the job at the dispatcher, read it until this reader is closed, and leave it."""
        job = self._job
        with DispatcherClient(job.address, min(job.timeout_s / 4, _LONGEST_CALL_S)) as dispatcher:
            client = self._with_retries(lambda: dispatcher.start(job.dataset_id, *self._iteration))
            try:
                if self._session:
                    self._session.stock_clients.add(client)
                self._follow_dispatcher(
                    lambda: self._with_retries(lambda: dispatcher.tasks(client))
                )
            finally:
                self._closed.set()
                for _, worker in self._workers.connections():
                    worker.close()
                with contextlib.suppress(DsrunError):
                    dispatcher.release(client)
                if self._session:
                    self._session.stock_clients.discard(client)

    def _follow_dispatcher(self, ask: Callable[[], tuple[dict[str, int], bool]]) -> None:
        """Keep asking for the job's tasks, read the new ones, and notice the job's end.

        `ask` returns the task of each worker's address, and whether the job has finished. This
        raises if no worker has served the job for its timeout.
        """
        served_at = time.monotonic()
        while not self._closed.is_set():
            tasks, finished = ask()
            self._has_had_worker |= bool(tasks) and not finished
            self._follow_tasks({} if finished else {t: address for address, t in tasks.items()})
            for inlet, worker in self._workers.connections():
                # dsrun's service marks a lost worker's tasks as finished, while a call to that
                # worker may never return. So a call that is still pending is given up if its worker
                # does not answer.
                if finished and inlet.asked and not worker.answers(_LONGEST_CALL_S):
                    self._note_loss(worker)
                    self._buffer.close_inlet(inlet)
                    worker.close()
            if any(inlet.is_open for inlet, _ in self._workers.connections()):
                served_at = time.monotonic()
            # No task is left to read. That is the job's end, unless it has had no worker yet, or is
            # endless and has only lost its workers. In those cases it waits for one.
            elif finished or (
                self._has_had_worker and (self._has_seen_an_end or not self._job.endless)
            ):
                self._buffer.complete()
            elif time.monotonic() - served_at > self._job.timeout_s:
                raise ServiceUnavailableError(
                    f"The tf.data service at {self._job.address} has had no worker for "
                    f"{self._job.timeout_s:g} s. See `dsrun status`."
                )
            self._wake.wait(_HEARTBEAT_S)
            self._wake.clear()

    def _follow_tasks(self, listed: dict[int, str]) -> None:
        """Start a thread for each newly listed task, and drop the tasks that are over.

        A task stays until it is read to its end and the dispatcher no longer lists it.
        """

        def connect(task: int, address: str) -> tuple[Inlet, StockWorkerClient]:
            connection = self._buffer.open_inlet(), StockWorkerClient(address)
            self._buffer.spawn(self._read_task, task, *connection)
            return connection

        known = self._workers.by_key.items()
        unread = {task: worker.address for task, (inlet, worker) in known if inlet.is_open}
        self._workers.follow(unread | listed, connect, lambda connection: connection[1].close())

    def _with_retries(self, call: Callable[[], Any]) -> Any:
        """Repeat a call that gets no answer, since a dispatcher may restart from its journal."""
        deadline = time.monotonic() + 0.75 * self._job.timeout_s
        while True:
            try:
                return call()
            except NoAnswerError as error:
                if time.monotonic() > deadline or self._closed.wait(4 * _RETRY_S):
                    known = f"Last known state: {len(self._workers)} worker(s) in this job."
                    raise ServiceUnavailableError(f"{error} {known}") from None

    def _read_task(self, task: int, inlet: Inlet, worker: StockWorkerClient) -> None:
        """Put one task's elements into the buffer, until it ends or its worker is lost.

        After a restart a worker starts again from the beginning, which would repeat elements. So
        the task of a finite job ends if its connection fails after it has given any, or after the
        timeout has passed since this began. The task of an endless job is asked again and again.
        """
        job, has_given = self._job, False
        answered_at = time.monotonic()
        with contextlib.suppress(ClosedError):
            while self._buffer.reserve(inlet) is not None:
                # A call would connect again unnoticed, perhaps to a worker that has been restarted.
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
                    has_given, batch = True, Batch(job.transfer.arrays_of(element))
                    self._meter.bytes += batch.size_bytes
                    self._buffer.deliver(inlet, batch, batch.size_bytes)
        self._buffer.close_inlet(inlet)
        worker.close()
        self._wake.set()

    def _note_loss(self, worker: StockWorkerClient) -> None:
        if not self._closed.is_set():
            message = "Epoch %d lost the elements that the worker at %s held when it went away."
            log.warning(message, self._epoch, worker.address)

    def poll(self, timeout_s: float) -> Sequence[np.ndarray] | None:
        start = time.monotonic()
        try:
            batch = self._buffer.take(timeout_s)
        except StopIteration:
            self.close()
            raise
        self._meter.waited_s += time.monotonic() - start
        self._meter.elements += bool(batch)
        return batch.arrays if batch else None

    def close(self) -> None:
        self._closed.set()
        self._wake.set()
        self._buffer.close()


def _ask(worker: StockWorkerClient, task: int) -> Any:
    """Ask a worker for a task's next element. Raises the pipeline's errors.

    Returns None where the connection has failed, and _NOT_NOW where the worker should be asked
    again.
    """
    try:
        return worker.element(task)
    except grpc.RpcError as error:
        if error.code() == grpc.StatusCode.UNIMPLEMENTED and not error.details():
            return None  # Another gRPC server has the port of a worker that has gone.
        if error.code() not in _BROKEN:
            message = f"On the worker at {worker.address}: {error.details()}"
            raise private.worker_error(error.code().value[0], message) from None
        # With these texts the worker itself has answered. The task has not begun, or has just ended
        # under another rank's request.
        is_workers_word = "tf.data service" in error.details() or "not found" in error.details()
        return _NOT_NOW if is_workers_word else None
