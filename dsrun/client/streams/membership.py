"""Registers one rank's stream with the coordinator, and again after each restart of the service.

A *run* is the ranks that share a stream, and the coordinator stores nothing about runs. Each
element comes with the ids of its examples, or else with the positions that its runner had been
given by then. So the ranks together know what a new coordinator must not hand out again. A loaded
state is announced in the same way.
"""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable

from dsrun.client.session import TrainerSession
from dsrun.client.target import Target
from dsrun.errors import DsrunError, ServiceUnavailableError
from dsrun.net.calls import Connection
from dsrun.net.messages.trainers import (
    AgreeOnSeeds,
    Announce,
    EpochHistory,
    OpenedEpoch,
    Seeds,
    StreamSpec,
)

_CLOSED_EPOCHS_KEPT = 8  # For ranks that are behind this one.


class Membership:
    """Announces a stream to each coordinator in turn, with the history of its recent epochs."""

    def __init__(self, target: Target, name: str, stream: StreamSpec) -> None:
        """`name` is for `dsrun status`."""
        self.lock = threading.RLock()
        self.suspensions: set[Callable[[], None]] = set()  # Each stops one epoch's reading.
        self._stream = copy.deepcopy(stream)
        self.rank = stream.rank
        self._service_id: str | None = None
        self._needs_others = not stream.is_ordered or stream.size > 1 or stream.has_partners
        self.session = TrainerSession(target, name, self._announce)

    @property
    def seeds(self) -> Seeds:
        """The run's, once that has formed."""
        return self._stream.seeds

    @property
    def is_shared(self) -> bool:
        return self._stream.size > 1

    def _announce(self, connection: Connection, service_id: str) -> None:
        """Stop all reading, and register the stream on a new connection. The session calls it."""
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
        """Wait for the other ranks of an ordered stream, which need nothing else of each other."""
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
        """Note an epoch that the coordinator has opened, and return its history, to be kept up to
        date.

        The caller holds the lock.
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
