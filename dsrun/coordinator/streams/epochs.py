"""The coordinator's record of who reads what: runs and their epochs.

A member lasts as long as the session that announced it, and a rank reads an epoch as long as the
session that opened it. So a trainer that dies needs no clean-up, and one that pauses loses nothing.
None of this is stored. After a restart of the service, the trainers say where they were.
"""

from __future__ import annotations

import collections
import logging
import math
import secrets
from collections.abc import Callable

import msgspec

from dsrun import logs
from dsrun.coordinator import dispatchers
from dsrun.coordinator.changes import Changes
from dsrun.coordinator.registry import Registry
from dsrun.coordinator.sessions import Peer
from dsrun.coordinator.streams.epoch import Epoch
from dsrun.coordinator.streams.rendezvous import Member, Rendezvous, Run
from dsrun.errors import ConfigError, PipelineError, ServiceUnavailableError
from dsrun.net.messages import Handler
from dsrun.net.messages.status import Loss
from dsrun.net.messages.trainers import (
    AgreedSteps,
    AgreeOnSeeds,
    Assignments,
    AwaitStep,
    EpochHistory,
    HoldStockJob,
    OpenedEpoch,
    OpenEpoch,
    PollAssignments,
    Seeds,
    StreamSpec,
)

_log = logging.getLogger(__name__)

_LOSSES_SHOWN = 100
_EPOCHS_KEPT = 3  # Open on the workers, for a rank that is behind or never reads.
_CLOSED = "The service has closed this epoch. Start a new one."


class Epochs:
    """Opens and closes epochs, and answers their readers."""

    def __init__(self, registry: Registry, on_progress: Callable[[], None]) -> None:
        """`on_progress` is called when a worker may no longer be needed."""
        self.open: dict[str, Epoch] = {}
        self.runs: dict[str, dict[int, Epoch]] = {}  # The open epochs of each run that still lives.
        self.losses: collections.deque[Loss] = collections.deque(maxlen=_LOSSES_SHOWN)
        self.losses_total = 0
        self._registry = registry
        self._on_progress = on_progress
        self._rendezvous = Rendezvous()
        self._members_changed = Changes()
        self._members: dict[str, Member] = {}

    def handlers(self) -> list[Handler]:
        return [
            AgreeOnSeeds.handled_by(self._agree_on_seeds),
            OpenEpoch.handled_by(self._open_epoch),
            HoldStockJob.handled_by(self._hold_stock_job),
            PollAssignments.handled_by(self._assignments),
            AwaitStep.handled_by(self._await_step),
        ]

    def drain(self, incarnation: str) -> None:
        for epoch in self.open.values():
            epoch.drain(incarnation)

    def need(self, incarnation: str) -> bool:
        return any(epoch.needs(incarnation) for epoch in self.open.values())

    def worker_gone(self, incarnation: str) -> None:
        for epoch in self.open.values():
            epoch.runner_gone(incarnation, self._registry.clock())

    def forget_finished(self) -> None:
        workers = self._registry.workers.values()
        present = {worker.incarnation for worker in workers if worker.is_running}
        for epoch in self.open.values():
            epoch.forget_finished(present)

    def has_job(self, job: str) -> bool:
        return any(member.stream.job == job for member in self._members.values())

    def announce(self, peer: Peer, stream: StreamSpec) -> str:
        token = secrets.token_hex(8)
        self._members[token] = member = Member(stream)
        self._rendezvous.add(member)
        self._members_changed.fire()

        def withdraw() -> None:
            self._rendezvous.remove(self._members.pop(token))
            if member.run:
                self.review(member.run)

        peer.on_close(withdraw)
        return token

    async def _gathered(self, token: str, wait_s: float) -> tuple[Member, Run]:
        member, rendezvous = self._members.get(token), self._rendezvous
        if member is None:
            raise ServiceUnavailableError(
                "The service no longer knows this dataset. Call send_to_data_service again."
            )
        member.waiting = True
        try:
            changes = self._members_changed
            if not await changes.until(lambda: rendezvous.gather(member), wait_s):
                raise rendezvous.explain_absence(member, wait_s)
        finally:
            member.waiting = False
            self._members_changed.fire()
        assert member.run is not None
        return member, member.run

    async def _agree_on_seeds(self, peer: Peer, call: AgreeOnSeeds) -> Seeds:
        member, run = await self._gathered(call.stream, call.wait_s)
        member.next_epoch = 1
        return run.seeds

    async def _open_epoch(self, peer: Peer, opening: OpenEpoch) -> OpenedEpoch:
        (member, run), number = await self._gathered(opening.stream, opening.wait_s), opening.number
        if number is not None and number not in member.reopening:
            raise ServiceUnavailableError(_CLOSED)
        number = member.next_epoch if number is None else number
        epoch = self.runs.get(run.id, {}).get(number) or self.begin(run, member.stream, number)
        member.next_epoch = max(member.next_epoch, number + 1)
        member.reopening.discard(number)
        return self.admit(peer, epoch, member.stream.rank)

    def admit(self, peer: Peer, epoch: Epoch, reader: int) -> OpenedEpoch:
        epoch.readers.add(reader)
        self.review(epoch.run)

        def leave() -> None:
            epoch.readers.discard(reader)
            self.review(epoch.run)

        peer.on_close(leave)
        dispatcher = self._registry.dispatchers.get(epoch.stream.dispatcher)
        return OpenedEpoch(
            epoch.key, epoch.number, reader, epoch.run.id, epoch.run.seeds, dispatcher
        )

    def begin(self, run: Run, stream: StreamSpec, number: int) -> Epoch:
        epoch = Epoch(f"dsrun-{secrets.token_hex(12)}", run, number, stream, self._report)
        self.open[epoch.key] = self.runs.setdefault(run.id, {})[number] = epoch
        if ahead := [member.stream for member in run.members if member.next_epoch > number]:
            _resume(epoch, {stream.rank: stream.history.get(number) for stream in ahead})
        epoch.assign_parts(self._registry.serving(stream.dispatcher), self._registry.clock())
        return epoch

    def _report(self, loss: Loss) -> None:
        self.losses.append(loss)
        self.losses_total += 1
        if not self._registry.closing:
            event = logs.event("loss", loss=msgspec.to_builtins(loss))
            _log.warning("%s", loss.describe(), extra=event)

    def review(self, run: Run) -> None:
        """Close the run's epochs that no rank reads, unless one is about to reach them."""
        epochs = self.runs.get(run.id, {})
        oldest_kept = max(member.next_epoch for member in run.members) - _EPOCHS_KEPT
        for epoch in list(epochs.values()):
            epoch.count_steps()
            epoch.changed.fire()
            is_expected = not epoch.readers and any(map(epoch.is_expected, run.members))
            if not epoch.readers and (not is_expected or epoch.number < oldest_kept):
                if is_expected:
                    _note_for_later(epoch)
                del self.open[epoch.key], epochs[epoch.number]
                group = epoch.stream.dispatcher
                dispatchers.release_soon(self._registry, group, epoch.stock_clients)
        if not epochs and run.is_deserted:
            self.runs.pop(run.id, None)
        self._on_progress()

    def _find(self, key: str) -> Epoch:
        self._registry.check_open()
        if key not in self.open:
            raise ServiceUnavailableError(_CLOSED)
        if failure := self.open[key].failure:
            raise PipelineError(failure)
        return self.open[key]

    def _hold_stock_job(self, peer: Peer, hold: HoldStockJob) -> None:
        self._find(hold.epoch).stock_clients.append(hold.client)

    def _assignments(self, peer: Peer, poll: PollAssignments) -> Assignments:
        epoch, now, reader = self._find(poll.epoch), self._registry.clock(), poll.reader
        for finished in poll.finished:
            epoch.finish_reading(reader, finished, now)
        if poll.received:
            epoch.receipts.note(reader, poll.received, poll.asked)
        for gate in poll.lows.keys() & epoch.allocators.keys():
            epoch.allocators[gate].settle(poll.lows[gate])
        workers = self._registry.serving(epoch.stream.dispatcher)
        epoch.share_open_files(workers, now, is_starved=poll.has_waited)
        epoch.assign_parts(workers, now)
        if poll.finished:
            self._on_progress()
        agents = [self._registry.agents.get(rank) for rank in poll.unreachable]
        silent_s = [now - agent.heard_at if agent else math.inf for agent in agents]
        answer = Assignments(epoch.version, epoch.complete, silent_s, asked=epoch.receipts.asked)
        answer.settled = epoch.receipts.exchange(reader, poll.settled, epoch.readers)
        if poll.version != epoch.version:
            answer.parts, answer.losses = {}, dict(epoch.losses)
            for part in epoch.parts.values():
                if part.worker and not part.loss and (not part.ended or reader in part.readers):
                    part.readers.add(reader)
                    if reader not in part.finished:
                        answer.parts[part.number] = part.worker
        return answer

    async def _await_step(self, peer: Peer, step: AwaitStep) -> AgreedSteps:
        epoch = self._find(step.epoch)
        if epoch.run.members[step.rank].next_epoch > epoch.number + 1:
            raise ConfigError(
                "With round_robin=True a rank reads one epoch at a time, and this iterator was "
                "replaced by a newer one. Read from that one, or send the dataset a second time."
            )
        before = epoch.steps, epoch.last_step
        epoch.received[step.rank] = step.received
        if step.ended and (epoch.last_step is None or step.received < epoch.last_step):
            epoch.last_step = step.received
        epoch.count_steps()
        if before != (epoch.steps, epoch.last_step):
            epoch.changed.fire()
        moved = await epoch.changed.until(
            lambda: (
                epoch.steps > step.seen or epoch.steps == epoch.last_step or bool(epoch.failure)
            ),
            step.wait_s,
        )
        if epoch.failure:
            raise PipelineError(epoch.failure)
        for rank, member in enumerate(epoch.run.members):
            if not moved and member.gone and epoch.is_expected(member):
                raise ServiceUnavailableError(
                    f"Rank {rank} ended, or dropped this dataset, without reading it, so "
                    "the ranks can't stay in step. Read it on every rank."
                )
        return AgreedSteps(epoch.steps, epoch.steps == epoch.last_step)


def _note_for_later(epoch: Epoch) -> None:
    """So that a rank which is far behind can resume it, as after a restart of the service."""
    if epoch.stream.is_exact or epoch.stream.endless:
        for rank, member in enumerate(epoch.run.members):
            if member.next_epoch > epoch.number:
                received = epoch.receipts.received.get(rank)
                history = EpochHistory(False, epoch.floors, received, epoch.last_step)
                member.stream.history[epoch.number] = history


def _resume(epoch: Epoch, histories: dict[int, EpochHistory | None]) -> None:
    """Go on with what no rank has received, or else beyond all that may have reached one."""
    stream, is_known = epoch.stream, None not in histories.values()
    if not (stream.is_exact and is_known):
        epoch.note_loss(None)
    # Without gates, or without every rank's history, what has been delivered is not known.
    epoch.complete = not (is_known and (stream.divided or stream.endless))
    for rank, history in histories.items():
        if history is None:
            continue
        if history.received:
            epoch.receipts.note(rank, history.received, 0)
        for gate, mark in history.marks.items():
            epoch.floors[gate] = max(mark, epoch.floors.get(gate, mark))
        if history.last_step is not None:
            epoch.last_step = history.last_step
