"""A rank's place in a run, which it keeps through a restart of the service.

The coordinator stores nothing about runs. Each element comes with the positions that its worker had
been given by then, so the ranks together know what a new coordinator must not hand out again.
"""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Mapping
from typing import Any

from dsrun.client.session import Presence
from dsrun.config.service_config import TfDataServiceConfig
from dsrun.errors import DsrunError, ServiceUnavailableError
from dsrun.net.calls import Connection

_CLOSED_EPOCHS_KEPT = 8  # For ranks that are behind this one.


@dataclasses.dataclass
class Past:
    """What this rank knows of one epoch."""

    open: bool = True
    marks: dict[str, list[int]] = dataclasses.field(default_factory=dict)
    last_step: int | None = None


class Membership:
    def __init__(
        self, config: TfDataServiceConfig, about: Mapping[str, Any], fields: Mapping[str, Any]
    ) -> None:
        """`fields` are those of the coordinator's "announce"."""
        self.lock = threading.RLock()
        self.suspensions: set[Callable[[], None]] = set()  # Each stops one epoch's reading.
        self._fields = dict(fields)
        self._past: dict[int, Past] = {}
        self._coordinator: str | None = None
        self.presence = Presence(config, fields["dispatcher"], about, self._announce)

    def _announce(self, session: Connection, coordinator: str) -> None:
        if coordinator == self._coordinator and self._fields["size"] > 1:
            raise DsrunError(
                "This rank was cut off from the service, and the other ranks have gone on without "
                "it. Send the dataset again on every rank."
            )
        with self.lock:
            for suspend in list(self.suspensions):
                suspend()
            past = {number: dataclasses.asdict(past) for number, past in self._past.items()}
            if self._fields["cached"]:  # A sweep's stream starts again.
                self._fields.update(next_epoch=0, run_id="")
                past = {}
            self.token: str = session.call("announce", **self._fields, past=past)["member"]
        self._coordinator = coordinator

    def opened(self, epoch: Mapping[str, Any]) -> Past:
        """Note the coordinator's answer to "open_epoch". The caller holds the lock."""
        following = max(self._fields.get("next_epoch", 0), epoch["number"] + 1)
        self._fields.update(run_id=epoch["run"], seeds=epoch["seeds"], next_epoch=following)
        closed = [number for number, past in self._past.items() if not past.open]
        for number in closed[:-_CLOSED_EPOCHS_KEPT]:
            del self._past[number]
        return self._past.setdefault(epoch["number"], Past())

    def await_return(
        self, error: ServiceUnavailableError, sessions: int, is_cancelled: Callable[[], bool]
    ) -> None:
        """Wait for a session after number `sessions`. If that one still lives, raise `error`."""
        self.presence.catch_up(is_cancelled)
        if self.presence.sessions == sessions:
            raise error
