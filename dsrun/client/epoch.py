"""One rank's pass over one epoch."""

from __future__ import annotations

import dataclasses
import logging
import math
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from dsrun.client.inbox import Element, Inbox
from dsrun.client.task import Task
from dsrun.engine.rpc import Dispatcher
from dsrun.engine.transfer import Transfer
from dsrun.protocol.config import TfDataServiceConfig
from dsrun.protocol.connection import Connection

log = logging.getLogger("dsrun")

_REFRESH_S = 1.0  # How soon a worker that joins is read, and a dead service is noticed.
_Closable = TypeVar("_Closable", Connection, Dispatcher, Task)


@dataclasses.dataclass(frozen=True)
class Share:
    """How much of an epoch one rank takes."""

    rank: int
    quota: float = math.inf
    window: int | None = None  # Where ranks must agree on each step: how far one may run ahead.
    left_over: int = 0  # Known in advance; one rank reports it for all.


class EpochReader:
    def __init__(
        self,
        config: TfDataServiceConfig,
        member: str,
        graph_for: Callable[[str, int, Any], bytes],
        transfer: Transfer,
        share: Share,
    ) -> None:
        self._config = config
        self._transfer = transfer
        self._share = share
        self._inbox = Inbox(share.quota, share.window)
        self._lock = threading.Lock()
        self._opened: list[Connection | Dispatcher | Task] = []
        self._closed = threading.Event()
        self._begun = threading.Event()
        self._refreshing = threading.Lock()
        self._dropped = 0
        self._finished = False
        self._warn_at = time.monotonic() + config.timeout
        self._spawn(self._run, member, graph_for)

    def _spawn(self, target: Callable[..., None], *arguments: Any) -> None:
        def guarded() -> None:
            try:
                target(*arguments)
            except Exception as error:
                self._inbox.fail(error)
                self._begun.set()

        threading.Thread(target=guarded, name="dsrun-reader", daemon=True).start()

    def _own(self, resource: _Closable) -> _Closable:
        with self._lock:
            self._opened.append(resource)
            if self._closed.is_set():
                resource.close()
        return resource

    def _run(self, member: str, graph_for: Callable[[str, int, Any], bytes]) -> None:
        timeout_s = self._config.timeout
        self._coordinator = self._own(Connection(self._config))
        epoch = self._coordinator.call("open_epoch", member=member, wait_s=timeout_s)
        self._key, self._number = epoch["epoch"], epoch["number"]
        self._dispatcher = self._own(Dispatcher.of(epoch["dispatcher"], timeout_s))
        self._dispatcher.register(self._key, graph_for(self._key, self._number, epoch["seeds"]))
        self._client = self._dispatcher.start(self._key)
        self._coordinator.call("hold", epoch=self._key, client=self._client)
        self._refresh()
        self._begun.set()
        if self._share.window is not None:
            self._spawn(self._keep_step)
        while not self._closed.wait(_REFRESH_S):
            self._refresh()

    def _refresh(self, *ended: int) -> None:
        """Start to read workers that are new to this rank. Raises where one was lost."""
        with self._refreshing:  # Or the epoch could seem over while a new worker is being added.
            news = self._coordinator.call(
                "refresh", epoch=self._key, rank=self._share.rank, ended=ended
            )
            self._dropped = news["dropped"]
            # Asking also tells the dispatcher that this rank is alive.
            tasks = self._dispatcher.tasks(self._client) if news["workers"] or not ended else {}
            self._inbox.add_tasks(len(news["workers"]))
        for worker in news["workers"]:
            self._spawn(self._read, worker, tasks.get(worker["address"]))

    def _read(self, worker: dict[str, Any], task_id: int | None) -> None:
        task = None  # A worker that joins after all the others have finished gets none.
        if task_id is not None:
            task = self._own(Task(task_id, worker, self._transfer, self._config.timeout))
        while self._inbox.reserve():
            element = task.next() if task else None
            if element is None:
                # A worker also ends an epoch that the coordinator has closed; then this raises.
                self._refresh(worker["rank"])
                return self._inbox.deliver(None)
            self._inbox.deliver(element)

    def _keep_step(self) -> None:
        polls = self._own(Connection(self._config))
        while news := self._inbox.progress():
            received, ended, seen = news
            answer = polls.call(
                "step",
                epoch=self._key,
                rank=self._share.rank,
                received=received,
                ended=ended,
                seen=seen,
                wait_s=self._config.timeout,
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
            self._warn_at = math.inf
        elif self._warn_at == math.inf:
            self._warn_at = time.monotonic() + self._config.timeout
        elif time.monotonic() > self._warn_at:
            self._warn_at = math.inf
            log.warning(
                "Rank %d has had no data for %g s. The pipeline is slow or filters everything out, "
                "or another rank of a round_robin run is behind.",
                self._share.rank,
                self._config.timeout,
            )
        return element

    def _finish(self) -> None:
        if self._finished or self._closed.is_set():
            return
        self._finished = True
        if left_over := self._inbox.left_over or self._share.left_over:
            log.warning(
                "Epoch %d: %d element(s) left over, so that all ranks take the same number.",
                self._number,
                left_over,
            )
        if self._dropped:
            log.warning(
                "Epoch %d: drop_remainder dropped %d example(s), from each worker's last batch.",
                self._number,
                self._dropped,
            )
        self.close()

    def close(self) -> None:
        self._inbox.close()
        with self._lock:
            self._closed.set()
            for resource in self._opened:
                resource.close()
        self._begun.set()
