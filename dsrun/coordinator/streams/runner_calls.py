"""Answers the calls of workers, and of the tf.data graphs that run in their runner processes.

A *part* is one worker's share of an epoch, and a *task* is a runner's name for it: "epoch/part", or
the epoch's key alone where TensorFlow's own (*stock*) worker runs it. A *job* is all epochs of one
stream, and an *incarnation* is the id of one run of a worker.

Every part runs the same input up to a *gate*, which lets only its own positions through, in ranges
called *splits*. At a *join*, parts pool their last few examples, so that only one batch is short. A
part is *draining* if its worker is leaving, and *watched* if it announces each example after a
crash. `net.messages.workers` says what each call means.
"""

from __future__ import annotations

import logging

import msgspec

from dsrun import logs
from dsrun.coordinator.registry import Registry
from dsrun.coordinator.sessions import Peer
from dsrun.coordinator.streams.epoch import Epoch, Part
from dsrun.coordinator.streams.epochs import Epochs
from dsrun.net.messages import Handler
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

# TensorFlow's worker can be asked for an element before the coordinator has heard that it is up.
# Its call waits this long for that report.
_REPORTED_S = 5.0


class RunnerCalls:
    """Hands out splits, and decides what the death of a runner means for its job."""

    def __init__(self, epochs: Epochs, registry: Registry) -> None:
        self._epochs = epochs
        self._registry = registry
        # These two are by a worker's incarnation, for as long as its session lasts.
        self.windows: dict[str, RateWindow] = {}  # The recent history of its totals.
        self.heartbeats: dict[str, WorkerHeartbeat] = {}  # Its latest.

    def handlers(self) -> list[Handler]:
        return [
            BeginTask.handled_by(self._begin),
            EnterGate.handled_by(self._enter_gate),
            ClaimSplit.handled_by(self._claim_split),
            HasWork.handled_by(self._has_work),
            GiveToJoin.handled_by(self._give_to_join),
            LeaveJoin.handled_by(self._leave_join),
            TakeFromJoin.handled_by(self._take_from_join),
            NoteLoss.handled_by(self._note_loss),
            NoteSuspect.handled_by(self._note_suspect),
            FailTask.handled_by(self._fail_epoch),
            RunnerEnded.handled_by(self._runner_ended),
            WorkerHeartbeat.handled_by(self._heartbeat),
        ]

    def _find(self, task: str, incarnation: str) -> tuple[Epoch, Part] | tuple[None, None]:
        """The epoch and the part that a task names.

        Both are None if the epoch is closed or has failed, or the part is no longer this worker's.
        """
        key, _, number = task.partition("/")
        if (epoch := self._epochs.open.get(key)) and not epoch.failure:
            candidates = [epoch.parts.get(int(number))] if number else epoch.parts.values()
            for part in candidates:
                if part and part.runs_on(incarnation) and not part.loss:
                    return epoch, part
        return None, None

    def _is_current(self, task: str, incarnation: str) -> bool:
        """Whether a worker should still be running this task."""
        return self._find(task, incarnation) != (None, None)

    async def _add_if_missing(self, task: str, incarnation: str) -> None:
        """Add a part for a task of TensorFlow's own worker, if the epoch has none for it.

        TensorFlow's dispatcher gives its jobs to every worker, without asking the coordinator.
        """
        registry = self._registry
        if task in self._epochs.open and not self._is_current(task, incarnation):
            await registry.changed.until(lambda: bool(registry.find(incarnation)), _REPORTED_S)
            worker, epoch = registry.find(incarnation), self._epochs.open.get(task)
            if worker and epoch and not (epoch.failure or self._is_current(task, incarnation)):
                epoch.add_part(worker)

    def _begin(self, peer: Peer, call: BeginTask) -> Begun | None:
        epoch, part = self._find(call.task, call.incarnation)
        return epoch.begin(part, self._registry.clock()) if epoch and part else None

    async def _enter_gate(self, peer: Peer, call: EnterGate) -> Deal | None:
        await self._add_if_missing(call.task, call.incarnation)
        epoch, part = self._find(call.task, call.incarnation)
        return epoch.enter_gate(part, call) if epoch and part else None

    def _claim_split(self, peer: Peer, call: ClaimSplit) -> tuple[int, int] | None:
        """Give a task its next range of positions, or None if it should take no more."""
        epoch, part = self._find(call.task, call.incarnation)
        if not (epoch and part) or part.is_draining or call.gate not in epoch.allocators:
            return None
        allocator = epoch.allocators[call.gate]
        return allocator.claim(part.number, self._registry.clock(), will_cache=call.keeps)

    async def _has_work(self, peer: Peer, call: HasWork) -> bool:
        await self._add_if_missing(call.task, call.incarnation)
        epoch, part = self._find(call.task, call.incarnation)
        return bool(epoch and part and epoch.has_work_for(part))

    def _give_to_join(self, peer: Peer, call: GiveToJoin) -> None:
        """Take a piece of the examples that a task has left over for a last batch."""
        epoch, part = self._find(call.task, call.incarnation)
        if epoch and part:
            epoch.joins[call.join].give(part.number, call.piece)

    def _leave_join(self, peer: Peer, call: LeaveJoin) -> None:
        """Pool a task's leftover examples with the others', and set aside those it gets back."""
        epoch, part = self._find(call.task, call.incarnation)
        if epoch and part:
            live = [number for number, other in epoch.parts.items() if other.is_live]
            if epoch.joins[call.join].leave(part.number, call, live):
                part.has_traded = True

    def _take_from_join(self, peer: Peer, call: TakeFromJoin) -> bytes:
        """Give a task the next piece of the examples set aside for it, or b"" at the end."""
        epoch, part = self._find(call.task, call.incarnation)
        return epoch.joins[call.join].take(part.number) if epoch and part else b""

    def _note_loss(self, peer: Peer, call: NoteLoss) -> None:
        """Record that a task leaves out the rest of a source, such as a file, that has changed."""
        epoch, part = self._find(call.task, call.incarnation)
        if epoch:
            epoch.note_loss(part, call.cause)

    def _note_suspect(self, peer: Peer, call: NoteSuspect) -> None:
        """Remember which example a watched task is at, in case its runner dies of it."""
        _, part = self._find(call.task, call.incarnation)
        if part:
            part.last_note = call

    def _fail_epoch(self, peer: Peer, call: FailTask) -> None:
        if epoch := self._epochs.open.get(call.task.partition("/")[0]):
            epoch.fail(f"This epoch failed on {self._label(call.incarnation)}: {call.reason}")

    def _runner_ended(self, peer: Peer, ended: RunnerEnded) -> None:
        """Log a runner's death. Each of its epochs either fails, or goes on without its parts."""
        is_stock = ended.job == STOCK_JOB
        if is_stock:
            epochs = [epoch for epoch in self._epochs.open.values() if epoch.stream.by_tensorflow]
        else:
            epochs = list(self._epochs.runs.get(ended.job, {}).values())
        who = "TensorFlow's own worker" if is_stock else "The runner of a pipeline"
        who += f" on {self._label(ended.incarnation)}"
        now = self._registry.clock()
        causes = {epoch: epoch.fatal_cause(ended, now) for epoch in epochs}
        if not self._registry.closing:
            is_fatal = any(cause is not None for cause in causes.values())
            then = "Its job fails" if is_fatal else "Another takes its place"
            event = logs.event("runner_ended", fatal=is_fatal)
            _log.warning("%s %s. %s.", who, ended.cause, then, extra=event)
        for epoch, cause in causes.items():
            if cause is None:
                epoch.runner_gone(ended.incarnation, now)
            else:
                epoch.fail(
                    f"{who} {cause}. Run the pipeline locally to find the cause.{ended.last_words}"
                )

    def _label(self, incarnation: str) -> str:
        """A worker's name for messages."""
        worker = self._registry.find(incarnation)
        return worker.label if worker else "a worker"

    def _heartbeat(self, peer: Peer, heartbeat: WorkerHeartbeat) -> Ended:
        """Record a worker's figures, and tell it which of its jobs and tasks have ended."""
        incarnation = heartbeat.incarnation
        if incarnation not in self.windows:
            self.windows[incarnation] = RateWindow()
            peer.on_close(lambda: self.windows.pop(incarnation, None))
            peer.on_close(lambda: self.heartbeats.pop(incarnation, None))
        self.heartbeats[incarnation] = heartbeat
        totals = msgspec.structs.asdict(heartbeat.totals)
        self.windows[incarnation].add(self._registry.clock(), totals)
        return Ended(
            [job for job in heartbeat.jobs if job not in self._epochs.runs],
            [task for task in heartbeat.tasks if not self._is_current(task, incarnation)],
        )
