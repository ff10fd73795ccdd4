"""The coordinator's record of who reads what: runs and their epochs.

A member lasts as long as the session that announced it, and a rank reads an epoch as long as the
session that opened it. So a trainer that dies needs no clean-up, and one that pauses loses nothing.
None of this is stored. After a restart of the service, the trainers say where they were.
"""

from __future__ import annotations

import collections
import logging
import secrets
import time
from collections.abc import Callable
from typing import Any

from dsrun import logs
from dsrun.coordinator import dispatchers
from dsrun.coordinator.changes import Changes
from dsrun.coordinator.registry import Roster
from dsrun.coordinator.sessions import Handler, Peer
from dsrun.coordinator.streams.epoch import Epoch
from dsrun.coordinator.streams.rendezvous import Lobby, Member, Run
from dsrun.errors import ConfigError, ServiceUnavailableError
from dsrun.net import losses

_log = logging.getLogger(__name__)

Answer = dict[str, Any]

_LOSSES_KEPT = 100


class Epochs:
    def __init__(self, roster: Roster, on_progress: Callable[[], None]) -> None:
        """`on_progress` is called when a worker may no longer be needed."""
        self.open: dict[str, Epoch] = {}
        self.losses: collections.deque[dict[str, Any]] = collections.deque(maxlen=_LOSSES_KEPT)
        self.losses_total = 0
        self._roster = roster
        self._on_progress = on_progress
        self._lobby = Lobby()
        self._lobby_changed = Changes()
        self._members: dict[str, Member] = {}

    def handlers(self) -> dict[str, Handler]:
        return {name: getattr(self, name) for name in ("open_epoch", "hold", "refresh", "step")}

    def excuse(self, life: str) -> None:
        for epoch in self.open.values():
            epoch.excuse(life)

    def need(self, life: str) -> bool:
        return any(epoch.needs(life) for epoch in self.open.values())

    def worker_gone(self, life: str) -> None:
        for epoch in self.open.values():
            epoch.worker_gone(life)

    def has_job(self, job: str) -> bool:
        return any(member.job == job for member in self._members.values())

    def announce(self, peer: Peer, member: Member) -> Answer:
        token = secrets.token_hex(8)
        self._members[token] = member
        self._lobby.add(member)
        self._lobby_changed.fire()

        def withdraw() -> None:
            self._lobby.remove(self._members.pop(token))
            self.review(member.run)

        peer.on_close(withdraw)
        return {"member": token}

    async def open_epoch(
        self, peer: Peer, member: str, number: int | None, wait_s: float
    ) -> Answer:
        """Start a member's next epoch, once all the ranks of its run have been announced.

        With a `number`, go on with an epoch that it had open before the service was restarted.
        """
        reader = self._members.get(member)
        if reader is None:
            raise ServiceUnavailableError(
                "The service no longer knows this dataset. Call send_to_data_service again."
            )
        reader.waiting = True
        try:
            if not await self._lobby_changed.until(lambda: self._lobby.gather(reader), wait_s):
                raise self._lobby.absence(reader, wait_s)
        finally:
            reader.waiting = False
            self._lobby_changed.fire()
        assert reader.run is not None
        if number is not None and number not in reader.reopening:
            raise ServiceUnavailableError("The service has closed this epoch. Start a new one.")
        number = reader.next_epoch if number is None else number
        epoch = reader.run.epochs.get(number) or self.begin(reader.run, reader, number)
        reader.next_epoch = max(reader.next_epoch, number + 1)
        reader.reopening.discard(number)
        return self.admit(peer, epoch, reader.rank)

    def admit(self, peer: Peer, epoch: Epoch, reader: int) -> Answer:
        epoch.readers.add(reader)
        self.review(epoch.run)

        def leave() -> None:
            epoch.readers.discard(reader)
            self.review(epoch.run)

        peer.on_close(leave)
        return {
            "epoch": epoch.key,
            "number": epoch.number,
            "reader": reader,
            "run": epoch.run.id,
            "seeds": epoch.run.seeds,
            "dispatcher": self._roster.dispatcher(epoch.first.dispatcher),
        }

    def begin(self, run: Run, reader: Member, number: int) -> Epoch:
        epoch = Epoch(f"dsrun-{secrets.token_hex(12)}", run, number, reader, self._report)
        self.open[epoch.key] = run.epochs[number] = epoch
        pasts = [m.past.get(str(number)) for m in run.members if m.next_epoch > number]
        if pasts:
            _resume(epoch, pasts)
        epoch.staff(self._roster.serving(reader.dispatcher))
        return epoch

    def _report(self, loss: dict[str, Any]) -> None:
        self.losses.append(loss)
        self.losses_total += 1
        if not self._roster.closing:
            _log.warning("%s", losses.describe(loss), extra=logs.event("loss", loss=dict(loss)))

    def review(self, run: Run | None) -> None:
        """Close the run's epochs that no rank reads, and that none has yet to reach."""
        for epoch in list(run.epochs.values()) if run else []:
            epoch.count_steps()
            epoch.changed.fire()
            if not epoch.readers and not any(map(epoch.is_expected, epoch.run.members)):
                del self.open[epoch.key], epoch.run.epochs[epoch.number]
                dispatcher = self._roster.dispatcher(epoch.first.dispatcher)
                dispatchers.release_soon(dispatcher, epoch.clients)
        self._on_progress()

    def _find(self, key: str) -> Epoch:
        self._roster.check_open()
        if key not in self.open:
            raise ServiceUnavailableError("The service has closed this epoch. Start a new one.")
        return self.open[key]

    async def hold(self, peer: Peer, epoch: str, client: int) -> Answer:
        """Take over a claim on a job of TensorFlow's dispatcher, and end it with the epoch."""
        self._find(epoch).clients.append(client)
        return {}

    async def refresh(
        self,
        peer: Peer,
        epoch: str,
        rank: int,
        version: int | None,
        settled: list[tuple[int, str, int, bool]],
        failing: list[int],
    ) -> Answer:
        """Note the parts that a rank is done with, and name those that it should be reading.

        `failing` are workers that it can't reach. It learns how long they have been silent.
        """
        state = self._find(epoch)
        for number, life, count, ended in settled:
            if state.parts[number].runs_on(life):
                state.settle(rank, state.parts[number], count, ended=ended)
        state.staff(self._roster.serving(state.first.dispatcher))
        if settled:
            self._on_progress()
        now = time.monotonic()
        answer: Answer = {"complete": state.complete, "dropped": state.dropped}
        answer["silent_s"] = [now - self._roster.heard_at.get(worker, 0.0) for worker in failing]
        if version == state.version:
            return answer
        offered = [
            part
            for part in state.parts
            if part.worker and not part.loss and (not part.ended or rank in part.readers)
        ]
        for part in offered:
            part.readers.add(rank)
        parts = [[part.number, part.worker] for part in offered if rank not in part.counts]
        return {**answer, "version": state.version, "parts": parts, "losses": state.losses}

    async def step(
        self,
        peer: Peer,
        epoch: str,
        rank: int,
        received: int,
        ended: bool,
        seen: int,
        wait_s: float,
    ) -> Answer:
        """Note a lockstep rank's progress, and wait until all ranks are past step `seen`."""
        state = self._find(epoch)
        if state.run.members[rank].next_epoch > state.number + 1:
            raise ConfigError(
                "With round_robin=True a rank reads one epoch at a time, and this iterator was "
                "replaced by a newer one. Read from that one, or send the dataset a second time."
            )
        before = state.steps, state.last_step
        state.received[rank] = received
        if ended:
            known = state.last_step
            state.last_step = received if known is None else min(known, received)
        state.count_steps()
        if before != (state.steps, state.last_step):
            state.changed.fire()
        moved = await state.changed.until(
            lambda: state.steps > seen or state.steps == state.last_step, wait_s
        )
        for member in state.run.members:
            if not moved and member.gone and state.is_expected(member):
                raise ServiceUnavailableError(
                    f"Rank {member.rank} ended, or dropped this dataset, without reading it, so "
                    "the ranks can't stay in step. Read it on every rank."
                )
        return {"steps": state.steps, "final": state.steps == state.last_step}


def _resume(epoch: Epoch, pasts: list[dict[str, Any] | None]) -> None:
    """Go on beyond every position that any rank's elements can have come from."""
    epoch.note_loss()
    # Without gates, or without a rank's word, there is no telling what has been delivered.
    epoch.complete = None in pasts or not (epoch.first.divided or epoch.first.endless)
    for past in filter(None, pasts):
        for gate, mark in past["marks"].items():
            epoch.floors[int(gate)] = max(mark, epoch.floors.get(int(gate), mark))
        if past["last_step"] is not None:
            epoch.last_step = past["last_step"]
