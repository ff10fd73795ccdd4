"""Opens an epoch with the coordinator, and starts its job on the dispatcher."""

from __future__ import annotations

import dataclasses
import threading
from typing import Any, Protocol, TypeVar

from dsrun.engine.rpc import Dispatcher
from dsrun.engine.transfer import Transfer
from dsrun.plan.program import Program
from dsrun.protocol.config import TfDataServiceConfig
from dsrun.protocol.connection import Connection


class _Closable(Protocol):
    def close(self) -> None: ...


_C = TypeVar("_C", bound=_Closable)


@dataclasses.dataclass(frozen=True)
class Source:
    """A stream that the coordinator knows as `member`."""

    config: TfDataServiceConfig
    member: str
    program: Program
    transfer: Transfer


class Job:
    """One rank's hold on one epoch. Any thread may close it, which ends the others' waits."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._lock = threading.Lock()
        self._owned: list[_Closable] = []
        self.closed = threading.Event()

    def own(self, resource: _C) -> _C:
        with self._lock:
            self._owned.append(resource)
            if self.closed.is_set():
                resource.close()
        return resource

    def open(self) -> None:
        """Waits for the run's other ranks."""
        config, transfer = self._source.config, self._source.transfer
        self.coordinator = self.own(Connection(config))
        epoch = self.coordinator.call(
            "open_sweep" if transfer.cached else "open_epoch",
            member=self._source.member,
            wait_s=config.timeout,
        )
        self.key: str = epoch["epoch"]
        self.number: int = epoch["number"]
        self.reader: int = epoch["reader"]
        self.dispatcher_address: str = epoch["dispatcher"]["address"]
        self._dispatcher = self.own(Dispatcher.of(epoch["dispatcher"], config.timeout))
        graph = self._source.program.for_epoch(self.key, self.number, epoch["seeds"])
        self._dispatcher.register(self.key, graph, transfer.metadata())
        self._client = self._dispatcher.start(self.key, cached=transfer.cached)
        self.coordinator.call("hold", epoch=self.key, client=self._client)

    def news(self, *ended: int) -> dict[str, Any]:
        """Report workers read to their end, and learn of new ones. Raises where one was lost."""
        return self.coordinator.call("refresh", epoch=self.key, rank=self.reader, ended=ended)

    def tasks(self) -> tuple[dict[str, int], bool]:
        """See `Dispatcher.tasks`. Asking also keeps the job alive."""
        return self._dispatcher.tasks(self._client)

    def close(self) -> None:
        with self._lock:
            self.closed.set()
            for resource in self._owned:
                resource.close()
