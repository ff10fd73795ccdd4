"""The trainers that use a service, whether or not they are reading at the moment."""

from __future__ import annotations

import dataclasses
import time
from typing import Any

from dsrun.service.roster import Roster
from dsrun.service.sessions import Handler, Peer


@dataclasses.dataclass(eq=False)
class Trainer:
    """One dataset or loader of one rank. `meter` holds its totals; see client.presence.Meter."""

    group: int
    about: dict[str, Any]
    meter: dict[str, float] = dataclasses.field(default_factory=dict)


class Trainers:
    def __init__(self, roster: Roster, *, lasting: bool) -> None:
        """`lasting`: the service can be started again, so trainers should wait for it."""
        self._roster = roster
        self._lasting = lasting
        self.present: dict[Peer, Trainer] = {}
        self.last_left_at: float | None = None

    def handlers(self) -> dict[str, Handler]:
        return {"trainer.hello": self._hello, "trainer.beat": self._beat}

    async def _hello(self, peer: Peer, group: int, **about: Any) -> dict[str, Any]:
        self.present[peer] = Trainer(group, about)
        peer.on_close(lambda: self._leave(peer))
        return {"lasting": self._lasting}

    def _leave(self, peer: Peer) -> None:
        del self.present[peer]
        self.last_left_at = time.monotonic()

    async def _beat(self, peer: Peer, meter: dict[str, float], version: int | None) -> Any:
        trainer = self.present[peer]
        trainer.meter = meter
        if version == self._roster.version:
            return {}
        return {
            "version": self._roster.version,
            "workers": list(self._roster.serving(trainer.group).values()),
            "summary": self._roster.summary(),
        }
