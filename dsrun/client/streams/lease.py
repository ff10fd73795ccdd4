"""Opens an epoch with the coordinator, and holds it."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Mapping
from typing import Any, Protocol, TypeVar

from dsrun.client.session import Presence
from dsrun.client.streams.membership import Membership, Past
from dsrun.errors import ServiceUnavailableError
from dsrun.frameworks.tensorflow.graph.transfer import Transfer
from dsrun.frameworks.tensorflow.plan.program import Program
from dsrun.net.calls import Connection


class _Closable(Protocol):
    def close(self) -> None: ...


_C = TypeVar("_C", bound=_Closable)


@dataclasses.dataclass(frozen=True)
class Source:
    """A stream that the coordinator knows. It lasts as long as this object does."""

    membership: Membership
    program: Program
    transfer: Transfer

    @property
    def presence(self) -> Presence:
        return self.membership.presence


class Job:
    """One rank's hold on one epoch of one coordinator. Closing it ends other threads' waits."""

    def __init__(self, source: Source, past: Past | None = None) -> None:
        self.source = source
        self.past = past or Past()
        self.closed = threading.Event()
        self._lock = threading.Lock()
        self._owned: list[_Closable] = []

    def own(self, resource: _C) -> _C:
        with self._lock:
            self._owned.append(resource)
            if self.closed.is_set():
                resource.close()
        return resource

    def open(self, number: int | None = None, *, sweep: bool = False) -> None:
        """The next epoch, or the one that a restart broke off. Waits for the run's other ranks."""
        membership, config = self.source.membership, self.source.presence.config
        self.coordinator = self.own(Connection(config))
        epoch = self.coordinator.call(
            "open_sweep" if sweep else "open_epoch",
            member=membership.token,
            number=number,
            wait_s=config.timeout,
        )
        with membership.lock:
            if self.closed.is_set():
                raise ServiceUnavailableError("This epoch was closed.")
            self.past = membership.opened(epoch)
        self.key: str = epoch["epoch"]
        self.number: int = epoch["number"]
        self.reader: int = epoch["reader"]
        self.dispatcher: dict[str, Any] = epoch["dispatcher"]
        self.graph = self.source.program.for_epoch(self.key, self.number, epoch["seeds"])

    def refresh(self, **news: Any) -> dict[str, Any]:
        """See the coordinator's handler."""
        news = {"version": None, "settled": [], "failing": [], **news}
        return self.coordinator.call("refresh", epoch=self.key, rank=self.reader, **news)

    def note_marks(self, marks: Mapping[str, list[int]]) -> None:
        with self.source.membership.lock:
            for gate, mark in marks.items():
                self.past.marks[gate] = max(mark, self.past.marks.get(gate, mark))

    def close(self) -> None:
        with self._lock:
            self.closed.set()
            for resource in self._owned:
                resource.close()
