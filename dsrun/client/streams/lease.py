"""Opens an epoch of a stream at the coordinator, and keeps it open for one rank.

The coordinator counts a rank as reading for as long as the connection lasts on which it opened the
epoch. A *lease* owns that connection.
"""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from dsrun.client.session import TrainerSession
from dsrun.client.streams.membership import Membership
from dsrun.config import moves
from dsrun.errors import ServiceUnavailableError
from dsrun.net.messages.data import ConstantValue, Failure, StartTask
from dsrun.net.messages.trainers import EpochHistory, Marks, OpenEpoch, OpenSweep, Seeds


class _Closable(Protocol):
    """What a lease closes when it ends."""

    def close(self) -> None: ...


_C = TypeVar("_C", bound=_Closable)


@dataclasses.dataclass(frozen=True)
class Source:
    """A stream that the coordinator knows, and what its runners need. It ends with this object."""

    membership: Membership
    graph_for: Callable[[str, int, Seeds], bytes]  # From an epoch's key, number and seeds.
    task: StartTask  # The request that starts a worker on an epoch, less the task's name.
    constants: Mapping[str, tuple[ConstantValue, bytes]]  # The graph's large ones, by digest.
    dtypes: Sequence[Any]  # NumPy's, of the arrays that arrive.
    rebuild_error: Callable[[Failure, str], Exception]  # From a failure and its worker's label.
    gates: int = 0  # At how many places the pipeline's input is divided among the workers.
    whole: int = 0  # As in a Batch.

    @property
    def session(self) -> TrainerSession:
        return self.membership.session


class EpochLease:
    """One rank's hold on one epoch of one coordinator. Closing it ends other threads' waits."""

    def __init__(self, source: Source, history: EpochHistory | None = None) -> None:
        self.source = source
        self.history = history or EpochHistory()
        self.closed = threading.Event()
        self._lock = threading.Lock()
        self._owned: list[_Closable] = []
        self._has_opened = False

    @property
    def is_open(self) -> bool:
        return self._has_opened and not self.closed.is_set()

    def own(self, resource: _C) -> _C:
        """Have a resource closed with this lease, at once if that is closed already. Returns it."""
        with self._lock:
            self._owned.append(resource)
            if self.closed.is_set():
                resource.close()
        return resource

    def open(self, number: int | None = None) -> None:
        """Open the next epoch, or that of this `number` which was broken off, and make its graph.

        It waits for the other ranks that share the stream.
        """
        membership, config = self.source.membership, self.source.session.config
        self.coordinator = self.own(moves.connect(config, waits=False))
        if self.source.task.trainer_id:
            epoch = self.coordinator.call(OpenSweep(membership.token))
        else:
            epoch = self.coordinator.call(OpenEpoch(membership.token, number, config.timeout))
        with membership.lock:
            if self.closed.is_set():
                raise ServiceUnavailableError("This epoch was closed.")
            self.history = membership.opened(epoch)
            self.epoch, self._has_opened = epoch, True
        self.graph = self.source.graph_for(epoch.key, epoch.number, epoch.seeds)

    def note_marks(self, marks: Marks) -> None:
        """Record how far a runner has got in the input, so that no restart repeats that."""
        with self.source.membership.lock:
            for gate, mark in marks.items():
                self.history.marks[gate] = max(mark, self.history.marks.get(gate, mark))

    def close(self) -> None:
        with self._lock:
            self.closed.set()
            for resource in self._owned:
                resource.close()
