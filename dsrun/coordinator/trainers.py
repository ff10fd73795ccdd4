"""Answers the calls that any trainer makes, whether or not it is reading at the moment.

`Trainers` keeps their sessions and figures, `Groups` serves those inside `tf_data_service()`, and
`RankNotes` lets the ranks of a loader compare themselves. A *session*, or `Peer`, is one client's
connection. A *group* is the workers of one of TensorFlow's dispatchers.

A trainer's `Meter` has two totals of waiting. `waited_s` is the time in which dsrun's reader had no
element. `blocked_s` is the training loop's time in `next()`, which is known only where the loop
calls dsrun's iterator itself.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable

import msgspec

from dsrun.bounded import BoundedDict
from dsrun.config.service_config import TfDataServiceConfig
from dsrun.coordinator import dispatchers
from dsrun.coordinator.registry import Registry
from dsrun.coordinator.sessions import Changes, Peer
from dsrun.errors import ConfigError
from dsrun.net.messages import Handler, extend
from dsrun.net.messages.agents import dispatcher_only
from dsrun.net.messages.status import TrainerInfo, TrainerStats
from dsrun.net.messages.trainers import (
    NO_TENSORFLOW,
    AwaitGuests,
    CompareRanks,
    Comparison,
    GroupState,
    Meter,
    OpenSession,
    TrainerHeartbeat,
    UseGroup,
    Welcome,
    WorkerUpdate,
)
from dsrun.process.rates import RateWindow

_LOADERS_REMEMBERED = 10_000
_NO_RATES = "epoch", "by_service", "note"  # The fields of a Meter that are not running totals.
_FED = 0.05  # A trainer that waits for less than this share of its time counts as fed.


@dataclasses.dataclass(eq=False)
class Trainer:
    """One dataset or loader of one rank, with the history of its totals."""

    id: int
    info: TrainerInfo
    meter: Meter = dataclasses.field(default_factory=Meter)
    # The ids under which TensorFlow's dispatcher knows this trainer's readers.
    stock_clients: list[int] = dataclasses.field(default_factory=list)
    fed_per_s: float | None = None  # The highest rate at which it has read without waiting.
    _window: RateWindow = dataclasses.field(default_factory=RateWindow)

    def note(self, meter: Meter, now: float) -> None:
        """Record the totals of a heartbeat."""
        if meter.elements and not self.meter.elements:
            # The wait for the first element says nothing about the pace.
            self._window = RateWindow()
        self.meter = meter
        self._window.add(now, msgspec.structs.asdict(meter) | dict.fromkeys(_NO_RATES, 0))
        rates = self._window.rates(now)
        if rates and rates["elements"] and rates["waited_s"] < _FED:
            self.fed_per_s = max(self.fed_per_s or 0.0, round(rates["elements"], 3))

    def stats(self, now: float) -> TrainerStats:
        """This trainer's entry in `dsrun status`: its state, its rates and how much it waits.

        It is "silent" if its heartbeats have stopped, and "starting" if it has begun to read but
        has no rates yet. It is "reading" if it takes elements or waits for them, and otherwise
        "idle".
        """
        meter, rates = self.meter, self._window.rates(now)
        totals = {"epoch": meter.epoch, "elements": meter.elements, "fed_per_s": self.fed_per_s}
        stats = extend(self.info, TrainerStats, id=self.id, state="idle", **totals)
        stats.bytes, stats.waiting_s = meter.bytes, round(meter.blocked_s or meter.waited_s, 3)
        # A loader may make some elements in forks of the trainer. `by_service` counts those that
        # the service has made instead, and `note` says why forks were used or nothing was checked.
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
        # These three are shares of the time. `waiting` is all of the wait for data. `starved` is
        # the part of that in which no data had arrived, and the rest goes into taking data that is
        # there. `receiving` is spent on messages that are arriving, summed over the workers.
        stats.waiting = round(waiting, 3)
        stats.starved = round(min(waiting, rates["waited_s"]), 3)
        stats.receiving = round(rates["receiving_s"], 3)
        stats.state = "reading" if rates["elements"] or waiting >= _FED else "idle"
        return stats


class Trainers:
    """Answers trainers' heartbeats, and knows how long the service has been without a trainer."""

    def __init__(self, registry: Registry, config: TfDataServiceConfig, *, lasting: bool) -> None:
        """If the service is `lasting`, it can be started again, so trainers should wait for it."""
        self._present: dict[Peer, Trainer] = {}
        self._registry = registry
        self._config = config
        self._lasting = lasting
        self._connected: set[Peer] = set()  # The sessions that keep the service from being idle.
        self._ids = itertools.count()
        self._ready_at = 0.0
        self._used_at: float | None = None

    def handlers(self) -> list[Handler]:
        return [OpenSession.handled_by(self._open), TrainerHeartbeat.handled_by(self._heartbeat)]

    def stats(self, now: float) -> list[TrainerStats]:
        entries = [trainer.stats(now) for trainer in self._present.values()]
        return sorted(entries, key=lambda entry: (entry.job, entry.rank, entry.id))

    def note_ready(self) -> None:
        """Start the clock of --idle-timeout, now that the service is ready."""
        self._ready_at = self._registry.clock()

    def note_use(self) -> None:
        """Restart the clock of --idle-timeout."""
        self._used_at = self._registry.clock()

    def hold(self, peer: Peer) -> None:
        """Count a session as a trainer's, for as long as it lasts."""
        if peer not in self._connected:
            self._connected.add(peer)
            peer.on_close(lambda: self._connected.discard(peer))
            peer.on_close(self.note_use)

    def are_gone(self, for_s: float) -> bool:
        """Whether the service has had no trainer for so long.

        The first trainer has to start up, so it gets the service's timeout at least.
        """
        if self._used_at is None:
            for_s = max(for_s, self._config.timeout)
        since = max(self._ready_at, self._used_at or 0.0)
        return not self._connected and self._registry.clock() - since >= for_s

    def _open(self, peer: Peer, opening: OpenSession) -> Welcome:
        """List a session as a trainer's until it ends."""
        self._registry.check_open()
        self.hold(peer)
        self._present[peer] = Trainer(next(self._ids), opening.trainer)
        peer.on_close(lambda: self._leave(self._present.pop(peer)))
        return Welcome(self._config.service_id, self._lasting)

    def _leave(self, trainer: Trainer) -> None:
        """Release what a trainer that has gone held in TensorFlow's dispatcher."""
        dispatchers.release_soon(self._registry, trainer.info.dispatcher, trainer.stock_clients)

    def _heartbeat(self, peer: Peer, heartbeat: TrainerHeartbeat) -> WorkerUpdate | None:
        """Record a trainer's totals, and tell it its workers if those have changed."""
        registry, trainer = self._registry, self._present[peer]
        registry.check_open()
        trainer.stock_clients = heartbeat.stock_clients
        trainer.note(heartbeat.meter, registry.clock())
        if heartbeat.version == registry.version:
            return None
        workers = [*registry.usable(trainer.info.dispatcher).values(), *registry.leaving()]
        if workers:
            return WorkerUpdate(registry.version, workers, registry.summary())
        # This answer has no version, so the trainer asks in full again. `is_loading` can change
        # while the registry's version does not.
        is_loading = not all(agent.is_loaded for agent in registry.agents.values())
        return WorkerUpdate(None, [], registry.summary(), is_loading)


class Groups:
    """Answers the trainers that are inside `tf_data_service()`.

    A *guest* uses a dispatcher that another trainer runs, so that trainer must outlast it.
    """

    def __init__(self, registry: Registry, hold: Callable[[Peer], None]) -> None:
        """`hold` counts a session as a trainer's, so that the service does not end as idle."""
        self._hold = hold
        self._registry = registry
        self._guests: dict[Peer, int] = {}  # With the index of their dispatcher.

    def handlers(self) -> list[Handler]:
        return [UseGroup.handled_by(self._use), AwaitGuests.handled_by(self._await_guests)]

    async def _use(self, peer: Peer, use: UseGroup) -> GroupState:
        """Wait until a group's dispatcher and workers are up, and note a caller that is a guest."""
        registry = self._registry
        if not registry.has_tensorflow:
            raise ConfigError(NO_TENSORFLOW)
        self._hold(peer)
        if use.guest and peer not in self._guests:
            self._guests[peer] = use.index
            peer.on_close(lambda: self._guests.pop(peer))
            peer.on_close(registry.changed.fire)
        complete = await registry.changed.until(lambda: registry.is_complete(use.index), use.wait_s)
        # The agent that runs the group's dispatcher inside a trainer, if there is one.
        host = registry.agents.get(dispatcher_only(use.index))
        is_loading = host is not None and not host.is_loaded
        return GroupState(complete, registry.dispatchers.get(use.index), is_loading)

    async def _await_guests(self, peer: Peer, wait: AwaitGuests) -> int:
        """Wait for a dispatcher's guests to leave, and return how many are still there."""
        await self._registry.changed.until(
            lambda: wait.index not in self._guests.values(), wait.wait_s
        )
        return list(self._guests.values()).count(wait.index)


class RankNotes:
    """Keeps what each rank of a loader says of itself, so that each can compare with the others.

    A note has the rank's epoch, and a checksum of its order or of its first batches. It lasts as
    long as its session. Loaders are known by a description, so a rank with two loaders that are
    alike has two notes under it.
    """

    def __init__(self) -> None:
        self._notes: dict[str, dict[Peer, CompareRanks]] = {}
        # For each loader, up to two of the ranks that have read it, even if they have left since.
        # Two are enough to tell any rank that it is not the only one.
        self._readers: BoundedDict[str, set[int]] = BoundedDict(_LOADERS_REMEMBERED)
        self._changes = Changes()

    def handlers(self) -> list[Handler]:
        return [CompareRanks.handled_by(self._compare)]

    async def _compare(self, peer: Peer, note: CompareRanks) -> Comparison:
        """Store a rank's note, and wait a while for other ranks' checksums to compare with."""
        notes = self._notes.setdefault(note.loader, {})
        if peer not in notes:
            peer.on_close(lambda: self._forget(note.loader, peer))
        notes[peer] = note
        if note.epoch is not None and len(readers := self._readers.get(note.loader, set())) < 2:
            self._readers[note.loader] = readers | {note.rank}
        self._changes.fire()
        await self._changes.until(
            lambda: self._comparison_for(note).is_same is not None, note.wait_s
        )
        return self._comparison_for(note)

    def _forget(self, loader: str, peer: Peer) -> None:
        del self._notes[loader][peer]
        if not self._notes[loader]:
            del self._notes[loader]

    def _comparison_for(self, note: CompareRanks) -> Comparison:
        """Compare a rank's note with those of the loader's other ranks.

        `has_company` says that another rank has begun to read, and `other_epoch` names one that is
        in another epoch. `is_same` is True if any other rank has this rank's checksum, even if a
        third one differs. It is False if none has it and one differs, and None until that is known.

        Where each rank has several loaders that are alike, the matching checksum may be yet to
        come. So a checksum counts as different only once another rank has given as many as this
        rank has.
        """
        by_rank: dict[int, list[CompareRanks]] = {}
        for each in self._notes[note.loader].values():
            by_rank.setdefault(each.rank, []).append(each)
        own = sum(each.checksum is not None for each in by_rank.pop(note.rank))
        found = Comparison(has_company=bool(self._readers.get(note.loader, set()) - {note.rank}))
        for rank, notes in by_rank.items():
            epochs = [each.epoch for each in notes if each.epoch is not None]
            if epochs and note.epoch not in epochs:
                found.other_epoch = rank, epochs[-1]
            checksums = [each.checksum for each in notes if each.checksum is not None]
            if note.checksum in checksums:
                found.is_same = True
            elif found.is_same is None and len(checksums) >= own > 0:
                found.is_same = False
        return found
