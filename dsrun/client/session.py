"""A trainer's standing session with the coordinator: one for each dataset or loader.

The coordinator is the part of the service that knows all workers. A thread sends it a heartbeat
each second, with the trainer's totals, and gets the list of workers back.

A service that is gone can return in two ways. One with a work directory is *lasting*: it can be
started again. And where the coordinator's host is lost, the coordinator may *move*: another rank
takes over, and writes its address to the service's config file.
"""

from __future__ import annotations

import copy
import logging
import os
import socket
import threading
import time
from collections.abc import Callable

from dsrun.client.target import Target
from dsrun.config import moves
from dsrun.config.service_config import reread
from dsrun.errors import DsrunError, ServiceUnavailableError
from dsrun.net.buffers import BufferPool
from dsrun.net.calls import Connection, ServiceEndedError
from dsrun.net.messages.status import TrainerInfo, WorkerInfo
from dsrun.net.messages.trainers import Meter, OpenSession, TrainerHeartbeat, WorkerUpdate
from dsrun.process import threads

log = logging.getLogger("dsrun")

_HEARTBEAT_S = 1.0
_RETRY_S = 0.25
_CONNECT_S = 3.0
# A missing config file shows that the service has ended only after this long, since a coordinator
# that has moved may be about to write it.
_FILE_GRACE_S = 3.0
_POLL_S = 0.01
# After a trainer was suspended, the last reply looks old. A new one gets this long to arrive.
_GRACE_S = 0.25


class TrainerSession:
    """Keeps a trainer in touch with the service.

    It tells the service that the trainer exists, learns which workers it may use, and notices when
    the service is gone. Where that can come back, or its coordinator can move, it reconnects.
    """

    def __init__(
        self,
        target: Target,
        job: str,
        on_connect: Callable[[Connection, str], None] = lambda connection, service_id: None,
        meter: Meter | None = None,
        waits: bool = True,
    ) -> None:
        """Connect, and start the heartbeats.

        `job` is the trainer's name in `dsrun status`. `on_connect` gets each new connection and the
        service's id. If it `waits`, a coordinator that is moving to another host is awaited.
        """
        self.config = target.config
        self.meter = meter or Meter()
        self.buffers = BufferPool()
        # The ids under which TensorFlow's own readers in this process are known to its dispatcher.
        # The coordinator releases them if this trainer dies.
        self.stock_clients: set[int] = set()
        self.connections = 0  # How many it has opened, so that callers can notice a new one.
        self._info = TrainerInfo(
            dispatcher=target.group,
            job=job,
            rank=target.place.rank,
            size=target.place.size,
            host=socket.gethostname(),
            pid=os.getpid(),
        )
        self._on_connect = on_connect
        self._wake = threading.Event()
        self._closed = self._is_lasting = self._has_ended = False
        self._update = WorkerUpdate()
        self._heard_at = time.monotonic()
        self._asked_at = 0.0  # When the last heartbeat that was answered began.
        self._failure: DsrunError | None = None
        self._empty_since: float | None = None  # Since when no worker has been up.
        self._overdue_since: float | None = None
        self._connection: Connection | None = None
        try:
            self._open(moves.connect(self.config, waits=waits))
            self._send_heartbeat()
        except BaseException:
            self.close()
            raise
        threads.start("session", self._run, self._fail_for_good)

    def workers(self) -> list[WorkerInfo]:
        """The workers that were up, restarting or leaving at the last heartbeat."""
        return self._update.workers

    def serving(self) -> list[WorkerInfo]:
        """The workers that were up at the last heartbeat."""
        return [worker for worker in self._update.workers if worker.state == "up"]

    @property
    def is_sound(self) -> bool:
        """False once the service has ended, or has been gone for its timeout."""
        try:
            self.check()
        except DsrunError:
            return False
        return not self._closed

    def hurry(self) -> None:
        """Send the next heartbeat now."""
        self._wake.set()

    def catch_up(self, is_cancelled: Callable[[], bool] = lambda: False) -> None:
        """Wait until a heartbeat that was sent after this call is answered, or it is cancelled.

        It raises where `check` does.
        """
        start = time.monotonic()
        self.hurry()
        while self._asked_at < start and not is_cancelled():
            self.check()
            time.sleep(_POLL_S)

    def check(self) -> None:
        """Raise if it is pointless to wait for data.

        That is when the service has ended, or has been silent or without workers for its timeout.
        """
        now, limit_s = time.monotonic(), self.config.timeout
        failure, empty_since = self._failure, self._empty_since
        if failure and not self._may_return(failure):
            raise self._error_for_absence(failure)
        # Silence is noticed shortly before the timeout, and raised only if it still lasts _GRACE_S
        # later. It is never suspected before two heartbeats are missing.
        if now - self._heard_at < max(limit_s - 2 * _GRACE_S, 2 * _HEARTBEAT_S):
            self._overdue_since = None
        elif self._overdue_since is None:
            self._overdue_since = now
        elif now - self._overdue_since > _GRACE_S:
            raise self._error_for_absence(failure)
        # Heartbeats show the start and the end of that time up to one interval late each.
        is_long_empty = empty_since and self._heard_at - empty_since > limit_s - 2 * _HEARTBEAT_S
        if empty_since and is_long_empty and not failure:
            raise ServiceUnavailableError(
                f"The dsrun service {self.config.service_id} has had no worker up for "
                f"{now - empty_since:.0f} s; {self._update.summary} See `dsrun status`."
            )

    def _may_return(self, failure: DsrunError) -> bool:
        """Whether the service may come back after this failure, by a restart or a move."""
        may_move = self.config.may_move and not self._has_ended
        return (self._is_lasting or may_move) and isinstance(failure, ServiceUnavailableError)

    def _error_for_absence(self, failure: DsrunError | None) -> DsrunError:
        """The error for a service that has failed or is silent, with its last known state."""
        silent_s = time.monotonic() - self._heard_at
        if failure is None and (connection := self._connection):
            failure = connection.unavailable(f"no reply in {silent_s:.0f} s")
        # Any other kind of error than an absence keeps its class.
        is_absent = not failure or isinstance(failure, ServiceUnavailableError)
        kind = type(failure) if failure and not is_absent else ServiceUnavailableError
        return kind(f"{failure} Last known state, {silent_s:.0f} s ago: {self._update.summary}")

    def close(self) -> None:
        self._closed = True
        # In a forked child, the event's lock may be held for ever by a thread that is not there.
        if self._info.pid == os.getpid():
            self._wake.set()
        if connection := self._connection:
            connection.close()

    def _fail_for_good(self, error: Exception) -> None:
        """End the session after an unexpected error in its thread."""
        self._failure = DsrunError(f"The session with the dsrun service failed: {error!r}.")
        self.close()

    def _open(self, connection: Connection) -> None:
        """Introduce this trainer on a new connection."""
        self._connection = connection
        welcome = connection.call(OpenSession(self._info))
        self._is_lasting, self._service_id = welcome.lasting, welcome.service_id
        self._has_ended = False
        self._on_connect(connection, welcome.service_id)
        self._update.version = None  # So that the next heartbeat gets the whole list of workers.
        self.connections += 1

    def _send_heartbeat(self) -> None:
        """Send the trainer's totals, and take in any change to the list of workers."""
        assert self._connection
        start, clients = time.monotonic(), list(self.stock_clients.copy())
        heartbeat = TrainerHeartbeat(copy.copy(self.meter), self._update.version, clients)
        # While the reply is overdue, this looks for a new coordinator, and ends the wait if it
        # finds one.
        look = moves.move_detector(self.config, self._connection, self._service_id)
        if update := self._connection.call(heartbeat, look):
            self._update = update
            moves.note_workers(self.config, update.workers)
        self._heard_at = time.monotonic()
        # The time in which the service's ranks import their framework does not count as empty.
        is_empty = not (self.serving() or self._update.is_loading)
        self._empty_since = (self._empty_since or self._heard_at) if is_empty else None
        self._failure, self._asked_at = None, start

    def _run(self) -> None:
        """Send heartbeats until it is closed, and reconnect while the service may return."""
        while not self._closed:
            is_recent = time.monotonic() - self._heard_at < self.config.timeout
            # While the service or all of its workers are missing, it asks more often, up to the
            # timeout.
            is_urgent = is_recent and (self._failure or self._empty_since)
            self._wake.wait(_RETRY_S if is_urgent else _HEARTBEAT_S)
            self._wake.clear()
            was_gone = self._failure is not None
            try:
                if was_gone and not self._closed:
                    self.config, self._empty_since = reread(self.config), None
                    self._open(moves.find(self.config, min(_CONNECT_S, self.config.timeout)))
                self._send_heartbeat()
            except DsrunError as error:
                self._note_failure(error, was_gone=was_gone)
                if not self._may_return(error):
                    return
            else:
                if was_gone:
                    log.warning("The dsrun service %s is back.", self.config.service_id)
        self.close()

    def _note_failure(self, error: DsrunError, *, was_gone: bool) -> None:
        """Record a failed heartbeat and whether the service has ended, and drop the connection."""
        # The first error says why the service ended. Later ones only find it absent.
        if not (was_gone and isinstance(error, ServiceUnavailableError)):
            self._failure = error
        is_long_gone = was_gone and time.monotonic() - self._heard_at > _FILE_GRACE_S
        if isinstance(error, ServiceEndedError) or (is_long_gone and moves.has_ended(self.config)):
            self._has_ended = True
        if self._connection:
            self._connection.close()
