"""One epoch of one run: its readers, its parts, and what became of each.

A part is one runner's pass over the epoch's graph. One that has not begun can move to another
worker. If the stream is exact, a part whose runner goes away has an *heir*, which gets its
positions and leaves out what the ranks have received. Otherwise those positions are lost, because
nobody knows which of them have reached a trainer.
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
from dsrun.coordinator.streams.recovery import Receipts, Watch
from dsrun.coordinator.streams.rendezvous import Member, Run
from dsrun.coordinator.streams.split_allocator import SplitAllocator
from dsrun.net.messages.status import Loss, WorkerInfo
from dsrun.net.messages.trainers import FinishedPart, Marks, StreamSpec
from dsrun.net.messages.workers import Begun, NoteSuspect, RunnerEnded

# A trainer notices a worker's end before the coordinator does. For this long it gets no new part.
_BARRED_S = 3.0
# No worker of an endless stream comes free. If none returns by then, one gives way to the heir.
_HEIR_WAIT_S = 5.0
# A newcomer that has had no work for this long gets a share of the files that others have open.
_SHARE_AFTER_S = 3.0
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
    finished: set[int] = dataclasses.field(default_factory=set)  # Readers that are done with it.
    heir_since: float | None = None
    has_traded: bool = False  # It has given examples to a join, or taken some from one.
    is_watched: bool = False
    last_note: NoteSuspect | None = None

    @property
    def is_live(self) -> bool:
        return not (self.ended or self.loss)

    @property
    def is_waiting_heir(self) -> bool:
        return self.worker is None and self.heir_since is not None

    def runs_on(self, incarnation: str) -> bool:
        return self.worker is not None and self.worker.incarnation == incarnation


class Epoch:
    """Assigns an epoch's parts to workers, and makes up for those that go away."""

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
        self.receipts = Receipts()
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
        self._watch = Watch()
        self._part_numbers, self._loss_numbers = itertools.count(), itertools.count()
        self._exhausted = False  # A part has found that no position is left.
        self._damaged = False
        self._barred_until: dict[str, float] = {}  # For each incarnation that has had a part.
        self._ranks: set[int] = set()  # Of the workers that have had a part.
        self._sharers: set[int] = set()  # The ranks among which the positions were first divided.
        self._unshared_since: float | None = None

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
            number
            for number, part in self.parts.items()
            if part.is_live and not (part.is_draining or part.is_waiting_heir)
        ]

    def rank_of(self, part: int) -> int | None:
        worker = self.parts[part].worker
        return worker.rank if worker else None

    def has_work_for(self, part: Part) -> bool:
        owed = any(allocator.is_owed_by(part.number) for allocator in self.allocators.values())
        return not part.loss and (owed or not part.is_draining)

    def drain(self, incarnation: str) -> None:
        """Give a leaving worker no new work, unless nobody else would do it."""
        if any(not self.parts[number].runs_on(incarnation) for number in self.dealt_to()):
            for part in self.parts.values():
                part.is_draining |= part.runs_on(incarnation)

    def _is_being_read(self, part: Part) -> bool:
        return bool((part.readers & self.readers) - part.finished)

    def _may_hold(self, part: Part) -> bool:
        """Whether it may have elements that no rank has received."""
        return not part.loss and (not part.ended or self._is_being_read(part))

    def needs(self, incarnation: str) -> bool:
        return bool(self._held_by(incarnation))

    def _held_by(self, incarnation: str) -> list[Part]:
        return [p for p in self.parts.values() if p.runs_on(incarnation) and self._may_hold(p)]

    def assign_parts(self, workers: Sequence[WorkerInfo], now: float) -> None:
        """Give a part to each of these workers that should have one."""
        if self.complete or self.failure:
            return
        stream, parts, receipts = self.stream, self.parts.values(), self.receipts
        for part in [p for p in parts if p.is_watched and p.is_live and now > self._watch.until]:
            self._lose(part, now)
        if receipts.base is None:
            if not receipts.are_in(self.readers):
                return
            receipts.base = list(receipts.received.values())
        if self._exhausted and stream.endless and self._damaged and not stream.is_exact:
            self._start_again_if_lost()
        able = [w for w in workers if self._barred_until.get(w.incarnation, 0) <= now]
        kept = self._place_heirs(able, now)
        busy = {part.worker.incarnation for part in parts if part.worker and not part.loss}
        busy = (busy & self._barred_until.keys()) | kept
        free = [worker for worker in able if worker.incarnation not in busy]
        for part in parts:
            if part.worker is None and not part.is_waiting_heir and able:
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

    def share_open_files(
        self, workers: Sequence[WorkerInfo], now: float, *, is_starved: bool
    ) -> None:
        """Start over for workers that have come after all files were claimed. That reads each open
        one again up to its place, so it is done only for a rank that waits.
        """
        self._sharers = self._sharers or set(self._ranks)
        live = {part.worker.rank for part in self.parts.values() if part.worker and part.is_live}
        idle = {worker.rank for worker in workers} - live - self._sharers
        has_more = any(each.open_files > len(live) for each in self.allocators.values())
        if not (self.stream.is_exact and self._exhausted and idle and live and has_more):
            self._unshared_since = None
        elif self._unshared_since is None:
            self._unshared_since = now
        elif is_starved and now - self._unshared_since > _SHARE_AFTER_S:
            self._sharers |= {worker.rank for worker in workers}
            self.receipts.asked += 1
            self.version += 1
            self._start_over()

    def _start_again_if_lost(self) -> None:
        """For an endless stream that one part ran."""
        if not self.dealt_to():
            self.allocators, self.floors, self._barred_until = {}, {}, {}
            self.joins.clear()
            self._exhausted = self._damaged = False

    def _place_heirs(self, able: Sequence[WorkerInfo], now: float) -> set[str]:
        """Returns the workers that are kept for heirs.

        A worker runs one heir at a time, so its memory does not grow with each worker that is lost.
        """
        live = {p.worker.incarnation: p for p in self.parts.values() if p.worker and p.is_live}
        idle = [worker for worker in able if worker.incarnation not in live]
        heirs = [part for part in self.parts.values() if part.is_waiting_heir]
        if heirs and self.receipts.are_in(self.readers):
            for heir, worker in zip(heirs, idle):
                self._assign(heir, worker)
            running = (live.get(worker.incarnation) for worker in able)
            begun = [part for part in running if part and part.begun]
            for heir, part in zip(heirs[len(idle) :], begun if self.stream.endless else []):
                if now - (heir.heir_since or 0) > _HEIR_WAIT_S and heir.number in self.parts:
                    self._bequeath(part, heir, now)
        return {worker.incarnation for worker in idle[: len(heirs)]}

    def add_part(self, worker: WorkerInfo) -> None:
        self._assign(self._new_part(), worker)

    def _new_part(self) -> Part:
        part = Part(next(self._part_numbers), None)
        self.parts[part.number] = part
        return part

    def _assign(self, part: Part, worker: WorkerInfo) -> None:
        part.worker, self._barred_until[worker.incarnation] = copy.copy(worker), 0.0
        self._ranks.add(worker.rank)
        self.version += 1

    def begin(self, part: Part, now: float) -> Begun:
        part.begun, part.is_watched = True, now < self._watch.until
        firsts = {gate: each.first_of(part.number) for gate, each in self.allocators.items()}
        return Begun(
            base=self.receipts.base or [],
            received=[] if part.heir_since is None else list(self.receipts.received.values()),
            firsts=self.floors | firsts,
            pools={n: join.oldest_pass for n, join in self.joins.items() if join.holds_examples},
            is_watched=part.is_watched,
        )

    def finish_reading(self, reader: int, finished: FinishedPart, now: float) -> None:
        part = self.parts.get(finished.part)
        if part is None or not part.runs_on(finished.incarnation):
            return
        part.finished.add(reader)
        if finished.ended:
            self._exhausted |= not (part.is_draining or part.loss)
            part.ended = True
        elif not part.loss:
            self._barred_until[finished.incarnation] = now + _BARRED_S
            self._lose(part, now)
        self.version += 1

    def runner_gone(self, incarnation: str, now: float) -> None:
        for part in self._held_by(incarnation):
            self._lose(part, now)

    def blame(self, ended: RunnerEnded, now: float) -> str | None:
        """How a runner's death shows that the epoch can't go on. None if it can."""
        if not self.stream.is_exact:
            return "" if ended.is_fatal else None
        for part in self._held_by(ended.incarnation):
            is_blind = part.begun and not part.is_watched
            if why := self._watch.judge(ended, part.last_note, is_blind=is_blind, now=now):
                return f" {why}"
        return None

    def _lose(self, part: Part, now: float) -> None:
        if part.number not in self.parts:  # The epoch has just started over.
            return
        if not (part.begun or self.stream.by_tensorflow):
            part.worker, part.is_draining, part.readers, part.finished = None, False, set(), set()
            self.version += 1
        elif self.stream.is_exact:
            self._bequeath(part, self._new_part(), now)
        else:
            part.loss = self.note_loss(part)

    def _bequeath(self, part: Part, heir: Part, now: float) -> None:
        del self.parts[part.number]
        heir.heir_since, self.complete = now, False
        self.receipts.asked += 1
        self.version += 1
        for allocator in self.allocators.values():
            allocator.bequeath(part.number, heir.number)
        if part.has_traded:  # Its positions no longer tell which examples it held.
            self._start_over()

    def _start_over(self) -> None:
        """All parts stop, and new ones divide what the ranks have not received."""
        for record in self.parts, self.allocators, self.joins, self._ranks:
            record.clear()
        self.receipts.base, self._exhausted = None, False

    def note_loss(self, part: Part | None, cause: str | None = None) -> Loss:
        loss = Loss(self.number, round(time.time(), 3), cause=cause)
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
        self._barred_until = {k: v for k, v in self._barred_until.items() if k in incarnations}
        for allocator in self.allocators.values():
            allocator.keep_only(self.parts)

    def forget_reader(self, reader: int) -> None:
        """For a sweep, which any number of trainers may read in its time."""
        for part in self.parts.values():
            part.readers.discard(reader)
            part.finished.discard(reader)
