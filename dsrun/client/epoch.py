"""One rank's pass over one epoch."""

from __future__ import annotations

import collections
import dataclasses
import logging
import math
import threading
import time
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from dsrun.client.inbox import Element, Inbox
from dsrun.client.job import Job, Source
from dsrun.client.task import Task
from dsrun.errors import PipelineError, ServiceUnavailableError
from dsrun.protocol import routes
from dsrun.protocol.connection import Connection

log = logging.getLogger("dsrun")

REFRESH_S = 1.0  # How soon a worker that joins is read, and a dead service is noticed.


@dataclasses.dataclass(frozen=True)
class Share:
    """How much of an epoch one rank takes."""

    quota: float = math.inf
    window: int | None = None  # Where ranks must agree on each step: how far one may run ahead.
    left_over: int = 0  # Known in advance; one rank reports it for all.
    expected: int = tf.data.UNKNOWN_CARDINALITY  # What the dataset says of its length.
    trainer_id: str = ""  # Its place in the cross-trainer cache.


class EpochReader:
    def __init__(self, source: Source, share: Share) -> None:
        self._source = source
        self._timeout_s = source.config.timeout
        self._share = share
        self._job = Job(source)
        self._inbox = Inbox(share.quota, share.window)
        self._begun = threading.Event()
        self._refreshing = threading.Lock()
        self._rotation: collections.deque[tuple[int, Task | None]] = collections.deque()
        self._dropped = self._taken = 0
        self._warn_at = time.monotonic() + self._timeout_s
        self._spawn(self._run)

    def _spawn(self, target: Callable[..., None], *arguments: Any) -> None:
        def guarded() -> None:
            try:
                target(*arguments)
            except Exception as error:
                self._inbox.fail(error)
                self._begun.set()

        threading.Thread(target=guarded, name="dsrun-reader", daemon=True).start()

    def _run(self) -> None:
        self._job.open()
        self._refresh()
        self._begun.set()
        if self._share.window is not None:
            self._spawn(self._keep_step)
        if self._share.trainer_id:
            self._spawn(self._read_in_turn)
        while not self._job.closed.wait(REFRESH_S):
            self._refresh()

    def _refresh(self, *ended: int) -> None:
        """Start to read workers that are new to this rank."""
        with self._refreshing:  # Or the epoch could seem over while a new worker is being added.
            news = self._job.news(*ended)
            self._dropped, workers = news["dropped"], news["workers"]
            tasks, finished = self._job.tasks() if workers or not ended else ({}, True)
            if workers or not self._share.trainer_id:
                self._inbox.add_tasks(len(workers))
            for worker in sorted(workers, key=lambda worker: worker["rank"]):
                # Only a worker that joins after all the others have finished gets no task.
                task_id = tasks.get(worker["address"])
                if task_id is None and not finished:
                    raise ServiceUnavailableError(
                        f"The dispatcher does not know {routes.label(worker)}. Try again."
                    )
                if self._share.trainer_id:
                    self._rotation.append((worker["rank"], self._task(worker, task_id)))
                else:
                    self._spawn(self._read, worker, task_id)

    def _task(self, worker: dict[str, Any], task_id: int | None) -> Task | None:
        if task_id is None:
            return None
        transfer, trainer_id = self._source.transfer, self._share.trainer_id
        return self._job.own(Task(task_id, worker, transfer, self._timeout_s, trainer_id))

    def _fetch(self, worker: int, task: Task | None) -> bool:
        """Answer a reservation. Returns whether the worker has more."""
        element = task.next() if task else None
        if element is None:
            # A worker also ends an epoch that the coordinator has closed; then this raises.
            self._refresh(worker)
            if self._share.trainer_id:
                self._check_endless()
        self._inbox.deliver(element)
        return element is not None

    def _read(self, worker: dict[str, Any], task_id: int | None) -> None:
        task = self._task(worker, task_id)
        while self._inbox.reserve() and self._fetch(worker["rank"], task):
            pass

    def _read_in_turn(self) -> None:
        """One worker after the other, so that all trainers of a sweep see the same order."""
        self._check_endless()
        while self._inbox.reserve():
            turn = self._rotation.popleft()
            if self._fetch(*turn):
                self._rotation.append(turn)

    def _check_endless(self) -> None:
        if not self._rotation:
            raise PipelineError(
                "The cross-trainer cache needs an infinite dataset, and this one has ended. "
                "End the pipeline with repeat()."
            )

    def _keep_step(self) -> None:
        polls = self._job.own(Connection(self._source.config))
        while news := self._inbox.progress():
            received, ended, seen = news
            answer = polls.call(
                "step",
                epoch=self._job.key,
                rank=self._job.reader,
                received=received,
                ended=ended,
                seen=seen,
                wait_s=self._timeout_s,
            )
            self._inbox.agree(answer["steps"], answer["final"])

    def poll(self, timeout_s: float) -> Element | None:
        # A rank with nothing to take must still open the epoch, or it would fall one behind.
        if not self._begun.wait(timeout_s):
            return None
        try:
            element = self._inbox.take(timeout_s)
        except StopIteration:
            self._finish()
            raise
        if element is not None:
            self._taken += 1
            self._warn_at = math.inf
            if 0 <= self._share.expected < self._taken:
                raise self._miscounted("more")
        elif self._warn_at == math.inf:
            self._warn_at = time.monotonic() + self._timeout_s
        elif time.monotonic() > self._warn_at:
            self._warn_at = math.inf
            log.warning(
                "No data has come for %g s. The pipeline is slow or filters everything out, a "
                "worker is frozen, or another rank of a round_robin run is behind.",
                self._timeout_s,
            )
        return element

    def _miscounted(self, found: str) -> PipelineError:
        expected = self._share.expected if self._share.expected >= 0 else "infinitely many"
        return PipelineError(
            f"By its cardinality this epoch has {expected} elements, and it gave {found}. Check "
            "the pipeline's assert_cardinality(), and that what it repeats is not empty."
        )

    def _finish(self) -> None:
        if self._job.closed.is_set():
            return
        if self._share.expected not in (tf.data.UNKNOWN_CARDINALITY, self._taken):
            raise self._miscounted(f"only {self._taken}")
        if left_over := self._inbox.left_over or self._share.left_over:
            log.warning(
                "Epoch %d: %d element(s) left over, so that all ranks take the same number.",
                self._job.number,
                left_over,
            )
        if self._dropped:
            log.warning(
                "Epoch %d: drop_remainder dropped %d example(s), from each worker's last batch.",
                self._job.number,
                self._dropped,
            )
        self.close()

    def close(self) -> None:
        self._inbox.close()
        self._job.close()
        self._begun.set()
