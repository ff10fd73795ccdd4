"""The trainers that use a service, whether or not they are reading at the moment."""

from __future__ import annotations

import dataclasses
import itertools

import msgspec

from dsrun.config.service_config import TfDataServiceConfig
from dsrun.coordinator import dispatchers
from dsrun.coordinator.registry import Registry
from dsrun.coordinator.sessions import Peer
from dsrun.net.messages import Handler, extend
from dsrun.net.messages.status import TrainerInfo, TrainerStats
from dsrun.net.messages.trainers import Meter, OpenSession, TrainerHeartbeat, Welcome, WorkerUpdate
from dsrun.process.rates import RateWindow

_NO_RATES = "epoch", "by_service", "note"
_FED = 0.05  # A trainer that waits for less than this share of its time counts as fed.


@dataclasses.dataclass(eq=False)
class Trainer:
    """One dataset or loader of one rank, with the history of its totals."""

    id: int
    info: TrainerInfo
    meter: Meter = dataclasses.field(default_factory=Meter)
    stock_clients: list[int] = dataclasses.field(default_factory=list)
    fed_per_s: float | None = None  # The highest rate at which it has read without waiting.
    _window: RateWindow = dataclasses.field(default_factory=RateWindow)

    def note(self, meter: Meter, now: float) -> None:
        if meter.elements and not self.meter.elements:
            self._window = RateWindow()  # The wait for the first says nothing about the pace.
        self.meter = meter
        self._window.add(now, msgspec.structs.asdict(meter) | dict.fromkeys(_NO_RATES, 0))
        rates = self._window.rates(now)
        if rates and rates["elements"] and rates["waited_s"] < _FED:
            self.fed_per_s = max(self.fed_per_s or 0.0, round(rates["elements"], 3))

    def stats(self, now: float) -> TrainerStats:
        meter, rates = self.meter, self._window.rates(now)
        totals = {"epoch": meter.epoch, "elements": meter.elements, "fed_per_s": self.fed_per_s}
        stats = extend(self.info, TrainerStats, id=self.id, state="idle", **totals)
        stats.bytes, stats.waiting_s = meter.bytes, round(meter.blocked_s or meter.waited_s, 3)
        stats.by_service, stats.note = meter.by_service, meter.note
        if rates is None or not meter.elements:
            if self._window.is_stale(now):
                stats.state = "silent"
            elif meter.elements or (rates["waited_s"] if rates else meter.waited_s):
                stats.state = "starting"
            return stats
        # Where dsrun does not see the loop's next(), all that it knows is that its reader waits.
        stats.waiting_is_exact = rates["blocked_s"] > 0 and rates["elements"] > 0
        waiting = min(1.0, rates["blocked_s" if stats.waiting_is_exact else "waited_s"])
        stats.elements_per_s = round(rates["elements"], 3)
        stats.bytes_per_s = round(rates["bytes"], 3)
        stats.waiting = round(waiting, 3)
        stats.starved = round(min(waiting, rates["waited_s"]), 3)
        stats.receiving = round(rates["receiving_s"], 3)
        stats.state = "reading" if rates["elements"] or waiting >= _FED else "idle"
        return stats


class Trainers:
    """Answers trainers' heartbeats, and knows how long the service has been without a trainer."""

    def __init__(self, registry: Registry, config: TfDataServiceConfig, *, lasting: bool) -> None:
        """`lasting`: the service can be started again, so trainers should wait for it."""
        self._present: dict[Peer, Trainer] = {}
        self._registry = registry
        self._config = config
        self._lasting = lasting
        self._holders: set[Peer] = set()
        self._ids = itertools.count()
        self._ready_at = 0.0
        self._used_at: float | None = None

    def handlers(self) -> list[Handler]:
        return [OpenSession.handled_by(self._open), TrainerHeartbeat.handled_by(self._heartbeat)]

    def stats(self, now: float) -> list[TrainerStats]:
        entries = [trainer.stats(now) for trainer in self._present.values()]
        return sorted(entries, key=lambda entry: (entry.job, entry.rank, entry.id))

    def note_ready(self) -> None:
        self._ready_at = self._registry.clock()

    def note_use(self) -> None:
        self._used_at = self._registry.clock()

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
        return not self._holders and self._registry.clock() - since >= for_s

    def _open(self, peer: Peer, opening: OpenSession) -> Welcome:
        self._registry.check_open()
        self.hold(peer)
        self._present[peer] = Trainer(next(self._ids), opening.trainer)
        peer.on_close(lambda: self._leave(self._present.pop(peer)))
        return Welcome(self._config.service_id, self._lasting)

    def _leave(self, trainer: Trainer) -> None:
        dispatchers.release_soon(self._registry, trainer.info.dispatcher, trainer.stock_clients)

    def _heartbeat(self, peer: Peer, heartbeat: TrainerHeartbeat) -> WorkerUpdate | None:
        registry, trainer = self._registry, self._present[peer]
        registry.check_open()
        trainer.stock_clients = heartbeat.stock_clients
        trainer.note(heartbeat.meter, registry.clock())
        if heartbeat.version == registry.version:
            return None
        workers = [*registry.usable(trainer.info.dispatcher).values(), *registry.leaving()]
        if workers:
            return WorkerUpdate(registry.version, workers, registry.summary())
        # Without a version, since that does not change as ranks come and load.
        is_loading = not all(agent.is_loaded for agent in registry.agents.values())
        return WorkerUpdate(None, [], registry.summary(), is_loading)
