"""The coordinator's answers to workers, and to the graphs in their runners."""

from __future__ import annotations

import logging

import msgspec

from dsrun import logs
from dsrun.coordinator.registry import Registry
from dsrun.coordinator.sessions import Peer
from dsrun.coordinator.streams.epoch import Epoch, Part
from dsrun.coordinator.streams.epochs import Epochs
from dsrun.coordinator.streams.homes import Homes
from dsrun.coordinator.streams.split_allocator import SplitAllocator
from dsrun.net.messages import Handler
from dsrun.net.messages.status import CacheUse
from dsrun.net.messages.workers import (
    STOCK_JOB,
    BeginTask,
    Begun,
    ClaimSplit,
    Deal,
    Ended,
    EnterGate,
    FailTask,
    GiveToJoin,
    HasWork,
    LeaveJoin,
    NoteLoss,
    NoteSuspect,
    RunnerEnded,
    TakeFromJoin,
    WorkerHeartbeat,
)
from dsrun.process.rates import RateWindow

_log = logging.getLogger(__name__)

# TensorFlow's worker can be asked for an element before its agent has reported it up.
_REPORTED_S = 5.0


class RunnerCalls:
    """Hands out splits, and decides what the death of a runner means for its job."""

    def __init__(self, epochs: Epochs, registry: Registry) -> None:
        self._epochs = epochs
        self._registry = registry
        self.windows: dict[str, RateWindow] = {}  # Each worker's totals, by its incarnation.
        self.caches: dict[str, list[CacheUse]] = {}  # Likewise.
        self.loaders: dict[str, int] = {}

    def handlers(self) -> list[Handler]:
        return [
            BeginTask.handled_by(self._begin),
            EnterGate.handled_by(self._enter),
            ClaimSplit.handled_by(self._claim),
            HasWork.handled_by(self._has_work),
            GiveToJoin.handled_by(self._give),
            LeaveJoin.handled_by(self._leave),
            TakeFromJoin.handled_by(self._take),
            NoteLoss.handled_by(self._note_loss),
            NoteSuspect.handled_by(self._note_suspect),
            FailTask.handled_by(self._fail),
            RunnerEnded.handled_by(self._runner_ended),
            WorkerHeartbeat.handled_by(self._heartbeat),
        ]

    def _find(self, task: str, incarnation: str) -> tuple[Epoch, Part] | None:
        """None where the epoch is closed or has failed, or the part is no longer this worker's."""
        key, _, number = task.partition("/")
        if (epoch := self._epochs.open.get(key)) and not epoch.failure:
            for part in [epoch.parts.get(int(number))] if number else epoch.parts.values():
                if part and part.runs_on(incarnation) and not part.loss:
                    return epoch, part
        return None

    async def _find_or_add(self, task: str, incarnation: str) -> tuple[Epoch, Part] | None:
        """The dispatcher gives its jobs to every worker, without asking the coordinator."""
        registry = self._registry
        if task in self._epochs.open and not self._find(task, incarnation):
            await registry.changed.until(lambda: bool(registry.find(incarnation)), _REPORTED_S)
            worker, epoch = registry.find(incarnation), self._epochs.open.get(task)
            if worker and epoch and not (epoch.failure or self._find(task, incarnation)):
                epoch.add_part(worker)
        return self._find(task, incarnation)

    def _begin(self, peer: Peer, call: BeginTask) -> Begun | None:
        found = self._find(call.task, call.incarnation)
        return found[0].begin(found[1], self._registry.clock()) if found else None

    async def _enter(self, peer: Peer, call: EnterGate) -> Deal | None:
        if not (found := await self._find_or_add(call.task, call.incarnation)):
            return None
        epoch, part = found
        if call.gate not in epoch.allocators:
            epoch.allocators[call.gate] = SplitAllocator(
                call.sizes, epoch.floors.get(call.gate), is_exact=epoch.stream.is_exact
            )
            if call.is_cached:
                homes = epoch.run.homes.setdefault(call.gate, Homes())
                epoch.allocators[call.gate].send_home(homes, epoch.rank_of)
        available = epoch.dealt_to() or [part.number]
        return epoch.allocators[call.gate].enter(
            part.number, call, available, is_draining=part.is_draining
        )

    def _claim(self, peer: Peer, call: ClaimSplit) -> tuple[int, int] | None:
        found = self._find(call.task, call.incarnation)
        if not found or found[1].is_draining or call.gate not in found[0].allocators:
            return None
        return (
            found[0]
            .allocators[call.gate]
            .claim(found[1].number, self._registry.clock(), keeps=call.keeps)
        )

    async def _has_work(self, peer: Peer, call: HasWork) -> bool:
        found = await self._find_or_add(call.task, call.incarnation)
        return bool(found and found[0].has_work_for(found[1]))

    def _give(self, peer: Peer, call: GiveToJoin) -> None:
        if found := self._find(call.task, call.incarnation):
            found[0].joins[call.join].give(found[1].number, call.piece)

    def _leave(self, peer: Peer, call: LeaveJoin) -> None:
        if found := self._find(call.task, call.incarnation):
            live = [number for number, part in found[0].parts.items() if part.is_live]
            found[1].has_traded |= found[0].joins[call.join].leave(found[1].number, call, live)

    def _take(self, peer: Peer, call: TakeFromJoin) -> bytes:
        found = self._find(call.task, call.incarnation)
        return found[0].joins[call.join].take(found[1].number) if found else b""

    def _note_loss(self, peer: Peer, call: NoteLoss) -> None:
        if found := self._find(call.task, call.incarnation):
            found[0].note_loss(found[1], call.cause)

    def _note_suspect(self, peer: Peer, call: NoteSuspect) -> None:
        if found := self._find(call.task, call.incarnation):
            found[1].last_note = call

    def _fail(self, peer: Peer, call: FailTask) -> None:
        if epoch := self._epochs.open.get(call.task.partition("/")[0]):
            epoch.fail(f"This epoch failed on {self._label(call.incarnation)}: {call.reason}")

    def _runner_ended(self, peer: Peer, ended: RunnerEnded) -> None:
        is_stock = ended.job == STOCK_JOB
        if is_stock:
            epochs = [epoch for epoch in self._epochs.open.values() if epoch.stream.by_tensorflow]
        else:
            epochs = list(self._epochs.runs.get(ended.job, {}).values())
        who = "TensorFlow's own worker" if is_stock else "The runner of a pipeline"
        what = f"{who} on {self._label(ended.incarnation)} {ended.cause}"
        now = self._registry.clock()
        blames = {epoch: epoch.blame(ended, now) for epoch in epochs}
        if not self._registry.closing:
            is_fatal = any(blame is not None for blame in blames.values())
            then = "Its job fails" if is_fatal else "Another takes its place"
            _log.warning("%s. %s.", what, then, extra=logs.event("runner_ended", fatal=is_fatal))
        for epoch, blame in blames.items():
            if blame is None:
                epoch.runner_gone(ended.incarnation, now)
            else:
                epoch.fail(
                    f"{what}{blame}. Run the pipeline locally to find the cause.{ended.last_words}"
                )

    def _label(self, incarnation: str) -> str:
        worker = self._registry.find(incarnation)
        return worker.label if worker else "a worker"

    def _heartbeat(self, peer: Peer, heartbeat: WorkerHeartbeat) -> Ended:
        incarnation = heartbeat.incarnation
        if incarnation not in self.windows:
            self.windows[incarnation] = RateWindow()
            peer.on_close(lambda: self.windows.pop(incarnation, None))
            peer.on_close(lambda: self.caches.pop(incarnation, None))
            peer.on_close(lambda: self.loaders.pop(incarnation, None))
        self.caches[incarnation], self.loaders[incarnation] = heartbeat.caches, heartbeat.loaders
        totals = msgspec.structs.asdict(heartbeat.totals)
        self.windows[incarnation].add(self._registry.clock(), totals)
        return Ended(
            [job for job in heartbeat.jobs if job not in self._epochs.runs],
            [task for task in heartbeat.tasks if not self._find(task, incarnation)],
        )
