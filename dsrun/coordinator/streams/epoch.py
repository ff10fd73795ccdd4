"""One epoch of one run: its readers, its parts, and what became of each.

A part is one runner's pass over the epoch's graph. One that has not begun can move to another
worker. One whose runner goes away is lost with the positions that it was given: they are never
handed out again, because nobody knows which of them have reached a trainer.
"""

from __future__ import annotations

import collections
import copy
import dataclasses
import itertools
import time
from collections.abc import Callable, Collection, Sequence

from dsrun.bounded import BoundedDict
from dsrun.coordinator.changes import Changes
from dsrun.coordinator.streams.joins import Join
from dsrun.coordinator.streams.rendezvous import Member, Run
from dsrun.coordinator.streams.split_allocator import SplitAllocator
from dsrun.net.messages.status import Loss, WorkerInfo
from dsrun.net.messages.trainers import FinishedPart, Marks, StreamSpec

# A trainer notices a worker's end before the coordinator does. For this long it gets no new part.
_BARRED_S = 3.0
_LOSSES_KEPT = 1000


@dataclasses.dataclass(eq=False)
class Part:
    """One worker's share of an epoch."""

    number: int
    worker: WorkerInfo | None  # None while it waits for one.
    begun: bool = False
    ended: bool = False  # It has given its last element.
    is_draining: bool = False  # Its worker is leaving, and takes no new work.
    loss: Loss | None = None
    readers: set[int] = dataclasses.field(default_factory=set)
    counts: dict[int, int] = dataclasses.field(default_factory=dict)  # Of readers that are done.

    @property
    def is_live(self) -> bool:
        return not (self.ended or self.loss)

    def runs_on(self, incarnation: str) -> bool:
        return self.worker is not None and self.worker.incarnation == incarnation


class Epoch:
    """Assigns an epoch's parts to workers, and accounts for what each gave or lost."""

    def __init__(
        self, key: str, run: Run, number: int, stream: StreamSpec, report: Callable[[Loss], None]
    ) -> None:
        """`stream` is any rank's: they agree on all that is read from it. `report` gets losses."""
        self.key, self.run, self.number, self.stream = key, run, number, stream
        self.readers: set[int] = set()
        self.stock_clients: list[int] = []  # Of TensorFlow's dispatcher.
        self.parts: dict[int, Part] = {}
        self.allocators: dict[int, SplitAllocator] = {}  # By gate.
        self.joins: dict[int, Join] = collections.defaultdict(Join)
        self.floors: Marks = {}
        self.losses: BoundedDict[int, Loss] = BoundedDict(_LOSSES_KEPT)  # By their number.
        self.failure: str | None = None  # Every reader gets it as a PipelineError.
        self.version = 0  # Changes with the parts and the losses.
        self.complete = False  # No part is live, and none will follow.
        self.received: dict[int, int] = {}
        self.steps = 0  # How many elements every rank that still takes part has received.
        self.last_step: int | None = None
        self.changed = Changes()
        self._report = report
        self._part_numbers, self._loss_numbers = itertools.count(), itertools.count()
        self._exhausted = False  # A part has found that no position is left.
        self._damaged = False
        self._barred_until: dict[str, float] = {}  # For each incarnation that has had a part.
        self._ranks: set[int] = set()  # Of the workers that have had a part.
        # Elements that came from parts that are no longer listed. None if a reader never said.
        self._forgotten_count: int | None = 0

    def is_expected(self, member: Member) -> bool:
        if member.gone:  # One that never read may yet be replaced.
            return not member.next_epoch and not self.run.is_deserted
        return member.next_epoch <= self.number or self.number in member.reopening

    def count_steps(self) -> None:
        counts = [
            self.received.get(rank, 0)
            for rank, member in enumerate(self.run.members)
            if self.is_expected(member)
            or (rank in self.readers and member.next_epoch == self.number + 1)
        ]
        self.steps = min(counts + ([] if self.last_step is None else [self.last_step]), default=0)

    def dealt_to(self) -> list[int]:
        """The parts that are sure to run a pass that begins now."""
        return [
            number for number, part in self.parts.items() if part.is_live and not part.is_draining
        ]

    def has_work_for(self, part: Part) -> bool:
        owed = any(allocator.is_owed_by(part.number) for allocator in self.allocators.values())
        return not part.loss and (owed or not part.is_draining)

    def drain(self, incarnation: str) -> None:
        """Give a leaving worker no new work, unless nobody else would do it."""
        if any(not self.parts[number].runs_on(incarnation) for number in self.dealt_to()):
            for part in self.parts.values():
                part.is_draining |= part.runs_on(incarnation)

    def _is_being_read(self, part: Part) -> bool:
        return bool((part.readers & self.readers) - part.counts.keys())

    def _may_hold(self, part: Part) -> bool:
        """Whether it may have elements that no rank has received."""
        return not part.loss and (not part.ended or self._is_being_read(part))

    def needs(self, incarnation: str) -> bool:
        return any(p.runs_on(incarnation) and self._may_hold(p) for p in self.parts.values())

    def assign_parts(self, workers: Sequence[WorkerInfo], now: float) -> None:
        """Give a part to each of these workers that should have one."""
        if self.complete or self.failure:
            return
        stream, parts = self.stream, self.parts.values()
        if self._exhausted and stream.endless and self._damaged and not self.dealt_to():
            # The one part that ran this endless stream is lost, so the stream starts again.
            self.allocators, self.floors, self._barred_until = {}, {}, {}
            self.joins.clear()
            self._exhausted = self._damaged = False
        busy = {part.worker.incarnation for part in parts if part.worker and not part.loss}
        able = [w for w in workers if self._barred_until.get(w.incarnation, 0) <= now]
        free = [
            w for w in able if not (w.incarnation in busy and w.incarnation in self._barred_until)
        ]
        for part in parts:
            if part.worker is None and able:
                self._assign(part, free.pop() if free else able[part.number % len(able)])
        copies_end = not (stream.divided or stream.endless)  # A second copy would repeat elements.
        if self._ranks and not any(part.is_live for part in parts):
            if self._exhausted and any(join.holds_examples for join in self.joins.values()):
                # The part that a pool awaited has left or is lost. A new one finds no other work.
                if able:
                    self.add_part(able[0])
                return
            self.complete = self._exhausted or copies_end
        if not (self.complete or (self._exhausted and stream.divided)):
            for worker in free:
                if not (copies_end and worker.rank in self._ranks):
                    self.add_part(worker)

    def add_part(self, worker: WorkerInfo) -> None:
        part = Part(next(self._part_numbers), None)
        self.parts[part.number] = part
        self._assign(part, worker)

    def _assign(self, part: Part, worker: WorkerInfo) -> None:
        part.worker, self._barred_until[worker.incarnation] = copy.copy(worker), 0.0
        self._ranks.add(worker.rank)
        self.version += 1

    def finish_reading(self, reader: int, finished: FinishedPart, now: float) -> None:
        part = self.parts.get(finished.part)
        if part is None or not part.runs_on(finished.incarnation):
            return
        part.counts[reader] = finished.count
        if finished.ended:
            self._exhausted |= not (part.is_draining or part.loss)
            part.ended = True
        elif not part.loss:
            self._barred_until[finished.incarnation] = now + _BARRED_S
            self._lose(part)
        if part.loss and part.readers <= part.counts.keys():
            held = self._held_by(part)
            part.loss.elements = None if held is None else held - sum(part.counts.values())
        self._count_the_rest()
        self.version += 1

    def runner_gone(self, incarnation: str) -> None:
        for part in self.parts.values():
            if part.runs_on(incarnation) and self._may_hold(part):
                self._lose(part)

    def _lose(self, part: Part) -> None:
        if part.begun or self.stream.by_tensorflow:
            part.loss = self.note_loss(part)
        else:
            part.worker, part.is_draining, part.readers, part.counts = None, False, set(), {}
            self.version += 1

    def note_loss(self, part: Part | None) -> Loss:
        loss = Loss(self.number, round(time.time(), 3))
        if part and (worker := part.worker):
            loss.part = part.number
            loss.worker, loss.host, loss.address = worker.rank, worker.host, worker.address
        self.losses[next(self._loss_numbers)] = loss
        self._damaged = True
        self.version += 1
        self._report(loss)
        return loss

    def fail(self, reason: str) -> None:
        self.failure = self.failure or reason
        self.changed.fire()

    def forget_finished(self, incarnations: Collection[str]) -> None:
        """Drop the parts that are lost, or whose workers are not among these, once they are read.

        An endless epoch would otherwise grow with every worker that comes and goes.
        """
        for number, part in list(self.parts.items()):
            is_absent = part.worker and part.worker.incarnation not in incarnations
            is_over = part.loss or (part.ended and is_absent)
            if is_over and (self.stream.by_tensorflow or not self._is_being_read(part)):
                del self.parts[number]
                if self._forgotten_count is not None and part.readers <= part.counts.keys():
                    self._forgotten_count += sum(part.counts.values())
                else:
                    self._forgotten_count = None
        self._barred_until = {k: v for k, v in self._barred_until.items() if k in incarnations}
        for allocator in self.allocators.values():
            allocator.keep_only(self.parts)

    def forget_reader(self, reader: int) -> None:
        """For a sweep, which any number of trainers may read in its time."""
        for part in self.parts.values():
            part.readers.discard(reader)
            part.counts.pop(reader, None)

    def _held_by(self, part: Part) -> int | None:
        """How many elements a part was to give, where each unit of the one gate makes one."""
        if len(self.allocators) != 1 or self.floors or self.stream.total < 0:
            return None
        (allocator,) = self.allocators.values()
        return allocator.units_of(part.number) if allocator.units == self.stream.total else None

    def _count_the_rest(self) -> None:
        """Once all is over, a known length tells what one loss of unknown size has cost."""
        unknown = [loss for loss in self.losses.values() if loss.elements is None]
        is_countable = self.stream.total >= 0 and not self.floors and 0 in self.losses
        if (
            len(unknown) != 1
            or self._forgotten_count is None
            or not (is_countable and self._exhausted)
        ):
            return
        parts = self.parts.values()
        if all(not part.is_live and part.readers <= part.counts.keys() for part in parts):
            arrived = self._forgotten_count + sum(sum(part.counts.values()) for part in parts)
            known = sum(loss.elements or 0 for loss in self.losses.values())
            unknown[0].elements = self.stream.total - arrived - known
