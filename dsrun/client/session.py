"""A trainer's standing session with the coordinator: one for each dataset or loader.

It tells the service that a trainer exists, learns which workers are up, and notices when the
service is gone. Where the service can come back on its work directory, it reconnects.
"""

from __future__ import annotations

import dataclasses
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from dsrun.config.service_config import TfDataServiceConfig, reread
from dsrun.errors import DsrunError, ServiceUnavailableError
from dsrun.net.calls import Connection

log = logging.getLogger("dsrun")

_BEAT_S = 1.0
_RETRY_S = 0.25
_CONNECT_S = 5.0
_TICK_S = 0.05
# A trainer that was stopped wakes with old clocks. It hears from the service within this time.
_SECOND_LOOK_S = 0.25


@dataclasses.dataclass
class Meter:
    """A trainer's totals. One thread writes each field."""

    epoch: int = 0
    elements: int = 0
    bytes: int = 0
    waited_s: float = 0.0  # For an element that had not arrived.
    blocked_s: float = (
        0.0  # Within next(), where the training loop calls that on dsrun's own iterator.
    )
    receiving_s: float = 0.0  # Between the first and the last byte of messages, over all workers.


class Presence:
    def __init__(
        self,
        config: TfDataServiceConfig,
        group: int,
        about: Mapping[str, Any],
        greet: Callable[[Connection, str], None] = lambda session, service_id: None,
    ) -> None:
        """`about` has the job, rank and size for `dsrun status`. `greet` runs on each session."""
        self.config = config
        self.meter = Meter()
        self.clients: set[int] = set()  # Of the dispatcher, to be released if this process dies.
        self.sessions = 0  # How many it has had.
        self._hello = {"group": group, "host": socket.gethostname(), "pid": os.getpid(), **about}
        self._greet = greet
        self._wake = threading.Event()
        self._closed = False
        self._news: dict[str, Any] = {"version": None, "workers": []}
        self._heard_at = time.monotonic()
        self._asked_at = 0.0  # When the last beat that was answered began.
        self._failure: DsrunError | None = None
        self._empty_since: float | None = None
        self._overdue_since: float | None = None
        self._session: Connection | None = None
        try:
            self._connect(None)
            self._beat()
        except BaseException:
            self.close()
            raise
        threading.Thread(target=self._run, name="dsrun-presence", daemon=True).start()

    def workers(self) -> list[dict[str, Any]]:
        """The workers that were up at the last news, as entries of the status document."""
        return self._news["workers"]

    def hurry(self) -> None:
        """Ask for news now."""
        self._wake.set()

    def catch_up(self, is_cancelled: Callable[[], bool] = lambda: False) -> None:
        """Wait until the service answers anew. Raises where `check` does."""
        start = time.monotonic()
        self.hurry()
        while self._asked_at < start and not is_cancelled():
            self.check()
            time.sleep(_TICK_S / 5)

    def check(self) -> None:
        """Raise where waiting for data has become pointless."""
        now, limit_s = time.monotonic(), self.config.timeout
        failure, empty_since = self._failure, self._empty_since
        if failure and not (self._is_lasting and isinstance(failure, ServiceUnavailableError)):
            raise self._gone(failure)
        if now - self._heard_at < max(limit_s - 2 * _SECOND_LOOK_S, 2 * _BEAT_S):
            self._overdue_since = None
        elif self._overdue_since is None:
            self._overdue_since = now
        elif now - self._overdue_since > _SECOND_LOOK_S:
            raise self._gone(failure)
        if empty_since and not failure and self._heard_at - empty_since > limit_s - 2 * _BEAT_S:
            raise ServiceUnavailableError(
                f"The dsrun service {self.config.service_id} has had no worker up for "
                f"{now - empty_since:.0f} s; {self._news['summary']} See `dsrun status`."
            )

    def _gone(self, failure: DsrunError | None) -> DsrunError:
        silent_s = time.monotonic() - self._heard_at
        session = self._session
        if failure is None and session:
            failure = session.unavailable(f"no reply in {silent_s:.0f} s")
        kind = type(failure) if failure else ServiceUnavailableError
        return kind(f"{failure} Last known state, {silent_s:.0f} s ago: {self._news['summary']}")

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        if session := self._session:
            session.close()

    def _connect(self, connect_timeout_s: float | None) -> None:
        self._session = session = Connection(self.config, connect_timeout_s)
        welcome = session.call("trainer.hello", **self._hello)
        self._is_lasting: bool = welcome["lasting"]
        self._greet(session, welcome["service_id"])
        self._news = {**self._news, "version": None}
        self.sessions += 1

    def _beat(self) -> None:
        assert self._session
        start, meter = time.monotonic(), vars(self.meter).copy()
        known = {"version": self._news["version"], "clients": list(self.clients.copy())}
        news = self._session.call("trainer.beat", meter=meter, **known)
        self._news, self._heard_at = {**self._news, **news}, time.monotonic()
        self._empty_since = None if self.workers() else self._empty_since or self._heard_at
        self._failure, self._asked_at = None, start

    def _run(self) -> None:
        while not self._closed:
            is_hopeful = time.monotonic() - self._heard_at < self.config.timeout
            is_eager = is_hopeful and (self._failure or self._empty_since)
            self._wake.wait(_RETRY_S if is_eager else _BEAT_S)
            self._wake.clear()
            was_gone = self._failure is not None
            try:
                if was_gone and not self._closed:
                    self.config, self._empty_since = reread(self.config), None
                    self._connect(min(_CONNECT_S, self.config.timeout))
                self._beat()
            except DsrunError as error:
                # The first says why the service ended. Later ones only find it absent.
                if not (was_gone and isinstance(error, ServiceUnavailableError)):
                    self._failure = error
                if self._session:
                    self._session.close()
                if not (self._is_lasting and isinstance(error, ServiceUnavailableError)):
                    return
            else:
                if was_gone:
                    log.warning("The dsrun service %s is back.", self.config.service_id)
        self.close()
