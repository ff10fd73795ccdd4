"""The trainers that use a service, whether or not they are reading at the moment."""

from __future__ import annotations

import dataclasses
import time
from typing import Any

from dsrun.protocol.config import TfDataServiceConfig
from dsrun.service import dispatching
from dsrun.service.roster import Roster
from dsrun.service.sessions import Handler, Peer


@dataclasses.dataclass(eq=False)
class Trainer:
    """One dataset or loader of one rank. `meter` holds its totals; see client.presence.Meter."""

    group: int
    about: dict[str, Any]
    meter: dict[str, float] = dataclasses.field(default_factory=dict)
    clients: list[int] = dataclasses.field(default_factory=list)  # Of TensorFlow's dispatcher.


class Trainers:
    def __init__(self, roster: Roster, config: TfDataServiceConfig, *, lasting: bool) -> None:
        """`lasting`: the service can be started again, so trainers should wait for it."""
        self.present: dict[Peer, Trainer] = {}
        self._roster = roster
        self._config = config
        self._lasting = lasting
        self._holders: set[Peer] = set()
        self._ready_at = 0.0
        self._used_at: float | None = None

    def handlers(self) -> dict[str, Handler]:
        return {"trainer.hello": self._hello, "trainer.beat": self._beat}

    def begin(self) -> None:
        """The service is ready."""
        self._ready_at = time.monotonic()

    def note_use(self) -> None:
        self._used_at = time.monotonic()

    def hold(self, peer: Peer) -> None:
        """Count a session as a trainer's, for as long as it lasts."""
        if peer not in self._holders:
            self._holders.add(peer)
            peer.on_close(lambda: self._holders.discard(peer))
            peer.on_close(self.note_use)

    def are_gone(self, for_s: float) -> bool:
        """The first trainer has to start up, so it gets the service's timeout at least."""
        if self._used_at is None:
            for_s = max(for_s, self._config.timeout)
        since = max(self._ready_at, self._used_at or 0.0)
        return not self._holders and time.monotonic() - since >= for_s

    async def _hello(self, peer: Peer, group: int, **about: Any) -> dict[str, Any]:
        self._roster.check_open()
        self.hold(peer)
        self.present[peer] = Trainer(group, about)
        peer.on_close(lambda: self._leave(self.present.pop(peer)))
        return {"lasting": self._lasting, "service_id": self._config.service_id}

    def _leave(self, trainer: Trainer) -> None:
        dispatching.release_soon(self._roster.dispatcher(trainer.group), trainer.clients)

    async def _beat(
        self, peer: Peer, meter: dict[str, float], version: int | None, clients: list[int]
    ) -> Any:
        self._roster.check_open()
        trainer = self.present[peer]
        trainer.meter, trainer.clients = meter, clients
        if version == self._roster.version:
            return {}
        return {
            "version": self._roster.version,
            "workers": list(self._roster.serving(trainer.group).values()),
            "summary": self._roster.summary(),
        }
