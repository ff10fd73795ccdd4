"""The trainers that use a service, whether or not they are reading at the moment."""

from __future__ import annotations

import dataclasses
import itertools
import time
from typing import Any

from dsrun.config.service_config import TfDataServiceConfig
from dsrun.coordinator import dispatchers
from dsrun.coordinator.registry import Roster
from dsrun.coordinator.sessions import Handler, Peer
from dsrun.coordinator.status.rates import Window

_FED = 0.05  # It waits for a smaller share of its time.


@dataclasses.dataclass(eq=False)
class Trainer:
    """One dataset or loader of one rank. `meter` holds its totals; see client.presence.Meter."""

    id: int
    group: int
    about: dict[str, Any]
    meter: dict[str, float] = dataclasses.field(default_factory=dict)
    clients: list[int] = dataclasses.field(default_factory=list)  # Of TensorFlow's dispatcher.
    fed_per_s: float | None = None  # The highest rate at which it has read without waiting.
    _window: Window = dataclasses.field(default_factory=Window)

    def note(self, meter: dict[str, float], now: float) -> None:
        if meter["elements"] and not self.meter.get("elements"):
            self._window = Window()  # The wait for the first says nothing about the pace.
        self.meter = meter
        self._window.add(now, {name: total for name, total in meter.items() if name != "epoch"})
        rates = self._window.rates(now)
        if rates and rates["elements"] and rates["waited_s"] < _FED:
            self.fed_per_s = max(self.fed_per_s or 0.0, round(rates["elements"], 3))

    def figures(self, now: float) -> dict[str, Any]:
        """Its entry in the status document."""
        entry: dict[str, Any] = {"id": self.id, "dispatcher": self.group, **self.about}
        entry |= {name: self.meter.get(name, 0) for name in ("epoch", "elements")}
        entry["fed_per_s"] = self.fed_per_s
        rates = self._window.rates(now)
        if rates is None or not entry["elements"]:
            unknown = "elements_per_s", "bytes_per_s", "waiting", "starved", "receiving"
            state = (
                "starting" if (rates or self.meter).get("waited_s") or entry["elements"] else "idle"
            )
            state = "silent" if self._window.is_stale(now) else state
            return {**entry, "state": state, **dict.fromkeys(unknown), "waiting_is_exact": False}
        # Where dsrun does not see the loop's next(), all that it knows is that its reader waits.
        is_exact = rates["blocked_s"] > 0 and rates["elements"] > 0
        waiting = min(1.0, rates["blocked_s" if is_exact else "waited_s"])
        figures = {
            "elements_per_s": rates["elements"],
            "bytes_per_s": rates["bytes"],
            "waiting": waiting,
            "starved": min(waiting, rates["waited_s"]),
            "receiving": rates["receiving_s"],
        }
        entry |= {name: round(value, 3) for name, value in figures.items()}
        state = "reading" if rates["elements"] or waiting >= _FED else "idle"
        return {**entry, "state": state, "waiting_is_exact": is_exact}


class Trainers:
    def __init__(self, roster: Roster, config: TfDataServiceConfig, *, lasting: bool) -> None:
        """`lasting`: the service can be started again, so trainers should wait for it."""
        self.present: dict[Peer, Trainer] = {}
        self._roster = roster
        self._config = config
        self._lasting = lasting
        self._holders: set[Peer] = set()
        self._ids = itertools.count()
        self._ready_at = 0.0
        self._used_at: float | None = None

    def handlers(self) -> dict[str, Handler]:
        return {"trainer.hello": self._hello, "trainer.beat": self._beat}

    def figures(self, now: float) -> list[dict[str, Any]]:
        entries = [trainer.figures(now) for trainer in self.present.values()]
        return sorted(entries, key=lambda entry: (entry["job"], entry["rank"], entry["id"]))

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
        self.present[peer] = Trainer(next(self._ids), group, about)
        peer.on_close(lambda: self._leave(self.present.pop(peer)))
        return {"lasting": self._lasting, "service_id": self._config.service_id}

    def _leave(self, trainer: Trainer) -> None:
        dispatchers.release_soon(self._roster.dispatcher(trainer.group), trainer.clients)

    async def _beat(
        self, peer: Peer, meter: dict[str, float], version: int | None, clients: list[int]
    ) -> Any:
        self._roster.check_open()
        trainer = self.present[peer]
        trainer.clients = clients
        trainer.note(meter, time.monotonic())
        if version == self._roster.version:
            return {}
        return {
            "version": self._roster.version,
            "workers": list(self._roster.serving(trainer.group).values()),
            "summary": self._roster.summary(),
        }
