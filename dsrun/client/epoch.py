"""One rank's pass over one epoch."""

from __future__ import annotations

import contextlib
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
from dsrun.errors import DsrunError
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
        dispatcher = self._own(Dispatcher(epoch["dispatcher"], timeout_s))
        dispatcher.register(self._key, graph_for(self._key, self._number, epoch["seeds"]))
        client = dispatcher.start(self._key)
        self._coordinator.call("hold", epoch=self._key, client=client)
        self._begun.set()
        if self._share.window is not None:
            self._spawn(self._keep_step)
        known: set[int] = set()
        while not self._closed.is_set():
            new = {i: address for i, address in dispatcher.tasks(client).items() if i not in known}
            known |= new.keys()
            self._inbox.add_tasks(len(new))
            for task_id, address in new.items():
                self._spawn(
                    self._read, self._own(Task(task_id, address, self._transfer, timeout_s))
                )
            self._closed.wait(_REFRESH_S)

    def _read(self, task: Task) -> None:
        while self._inbox.reserve():
            element = task.next()
            self._inbox.deliver(element)
            if element is None:
                return

    def _keep_step(self) -> None:
        while news := self._inbox.progress():
            received, ended, seen = news
            answer = self._coordinator.call(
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
        with contextlib.suppress(DsrunError):  # The data is complete, whoever stopped the service.
            if dropped := self._coordinator.call("epoch_report", epoch=self._key)["dropped"]:
                log.warning(
                    "Epoch %d: drop_remainder dropped %d example(s), from each worker's last batch.",
                    self._number,
                    dropped,
                )
        self.close()

    def close(self) -> None:
        self._inbox.close()
        with self._lock:
            self._closed.set()
            for resource in self._opened:
                resource.close()
        self._begun.set()
