"""Registers one rank's tf.data stream with the coordinator, and again after each restart.

The *coordinator* is the part of the service that divides an epoch among the workers. To *announce*
a stream is to register it there. A *run* is the ranks that share a stream. In an *ordered* stream
each rank schedules its own work, and the ranks only need the same seeds. A *sweep* is an endless
stream that several trainers read by name, with `trainer_id`.

The coordinator stores nothing on disk, so each rank keeps a *history* of its recent epochs. That
has the ids of the examples that it has received, or else *marks*: how far the workers had got in
the input. So the ranks together know what a new coordinator must not hand out again. A loaded state
is announced in the same way.

The coordinator counts a rank as reading an epoch for as long as the connection lasts on which it
opened that epoch. A *lease* owns that connection.
"""

from __future__ import annotations

import copy
import dataclasses
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from dsrun.client.session import TrainerSession
from dsrun.client.target import Target
from dsrun.config import moves
from dsrun.errors import DsrunError, ServiceUnavailableError
from dsrun.net.calls import Connection
from dsrun.net.messages.data import ConstantValue, Failure, StartTask
from dsrun.net.messages.trainers import (
    AgreeOnSeeds,
    Announce,
    EpochHistory,
    Marks,
    OpenedEpoch,
    OpenEpoch,
    OpenSweep,
    Seeds,
    StreamSpec,
)

_CLOSED_EPOCHS_KEPT = 8  # Their histories serve ranks that are behind this one.


class Membership:
    """Announces a stream to each coordinator in turn, with the history of its recent epochs."""

    def __init__(self, target: Target, name: str, stream: StreamSpec) -> None:
        """`name` is for `dsrun status`."""
        self.lock = threading.RLock()
        self.suspensions: set[Callable[[], None]] = set()  # Each stops one epoch's reading.
        self._stream = copy.deepcopy(stream)
        self.rank = stream.rank
        self._service_id: str | None = None
        # A lone rank's ordered stream is never announced. One that `has_partners` is, since other
        # processes of its launch give the same rank, and must get the same seeds.
        self._needs_others = not stream.is_ordered or stream.size > 1 or stream.has_partners
        self.session = TrainerSession(target, name, self._announce)

    @property
    def seeds(self) -> Seeds:
        """The seeds of the pipeline's shuffles. Once the run has formed, they are the run's."""
        return self._stream.seeds

    @property
    def is_shared(self) -> bool:
        return self._stream.size > 1

    def _announce(self, connection: Connection, service_id: str) -> None:
        """Stop all reading, and register the stream on a new connection. The session calls it.

        The coordinator answers with a `token`, which names the stream in later calls. A rank can't
        return to the same coordinator's run, which has counted it as gone, so that raises.
        """
        stream = self._stream
        if not self._needs_others:
            return
        if service_id == self._service_id and stream.size > 1:
            raise DsrunError(
                "This rank was cut off from the service, and the other ranks have gone on without "
                "it. Send the dataset again on every rank."
            )
        with self.lock:
            for suspend in list(self.suspensions):
                suspend()
            if stream.is_sweep:  # Its stream starts again.
                stream.next_epoch, stream.run_id, stream.history = 0, "", {}
            self.token = connection.call(Announce(stream))
        self._service_id = service_id

    def agree_on_seeds(self) -> Seeds:
        """Wait for the other ranks of an ordered stream, and return the seeds that all will use.

        After that the ranks need nothing of each other, and the stream is not announced again.
        """
        while self._needs_others:
            config, connections = self.session.config, self.session.connections
            try:
                with Connection(config) as connection:
                    self._stream.seeds = connection.call(AgreeOnSeeds(self.token, config.timeout))
                self._needs_others = False
            except ServiceUnavailableError as error:
                self.await_return(error, connections, lambda: False)
        return self._stream.seeds

    def opened(self, epoch: OpenedEpoch) -> EpochHistory:
        """Note an epoch that the coordinator has opened, and return its history.

        The caller holds the lock, and keeps that history up to date.
        """
        stream = self._stream
        stream.run_id, stream.seeds = epoch.run, epoch.seeds
        stream.next_epoch = max(stream.next_epoch, epoch.number + 1)
        closed = [number for number, history in stream.history.items() if not history.open]
        for number in closed[:-_CLOSED_EPOCHS_KEPT]:
            del stream.history[number]
        return stream.history.setdefault(epoch.number, EpochHistory())

    def await_return(
        self, error: ServiceUnavailableError, connections: int, is_cancelled: Callable[[], bool]
    ) -> None:
        """Wait until the service answers again, after a call has failed with `error`.

        `connections` is the session's count from before that call. If it has not reconnected since,
        no restart explains the error, which is raised.
        """
        self.session.catch_up(is_cancelled)
        if self.session.connections == connections:
            raise error


class _Closable(Protocol):
    """What a lease closes when it ends."""

    def close(self) -> None: ...


_C = TypeVar("_C", bound=_Closable)


@dataclasses.dataclass(frozen=True)
class AnnouncedStream:
    """A stream that the coordinator knows, and what the workers need in order to run it."""

    membership: Membership
    graph_for: Callable[[str, int, Seeds], bytes]  # Takes an epoch's key, number and seeds.
    task: StartTask  # The request that starts a worker on an epoch, less the task's name.
    constants: Mapping[str, tuple[ConstantValue, bytes]]  # The graph's large ones, by digest.
    dtypes: Sequence[Any]  # NumPy's, of the arrays that arrive.
    rebuild_error: Callable[[Failure, str], Exception]  # From a failure and its worker's label.
    gates: int = 0  # At how many places the pipeline's input is divided among the workers.
    whole: int = 0  # How many of a message's first arrays belong to all of its elements together.

    @property
    def session(self) -> TrainerSession:
        return self.membership.session


class EpochLease:
    """One rank's hold on one epoch of one coordinator.

    It owns the connections for that epoch, so closing it ends other threads' waits on them.
    """

    def __init__(self, source: AnnouncedStream, history: EpochHistory | None = None) -> None:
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
        """Record how far a worker has got in the input, so that no restart repeats that.

        There is a mark for each gate, which is a place where the input is divided among the
        workers.
        """
        with self.source.membership.lock:
            for gate, mark in marks.items():
                self.history.marks[gate] = max(mark, self.history.marks.get(gate, mark))

    def close(self) -> None:
        with self._lock:
            self.closed.set()
            for resource in self._owned:
                resource.close()
