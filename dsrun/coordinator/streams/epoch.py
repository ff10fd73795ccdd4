"""One epoch of one run: its readers, its parts, and what became of each.

A part is one worker's run of the epoch's graph. One that has not begun can move to another worker.
One whose worker goes away is lost with the positions that it was given: they are never handed out
again, because nobody knows which of them have reached a trainer.
"""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Mapping
from typing import Any

from dsrun.coordinator.changes import Changes
from dsrun.coordinator.streams.rendezvous import Member, Run
from dsrun.coordinator.streams.split_allocator import Ledger

Entry = dict[str, Any]  # A worker, as in the status document.

# A trainer notices a worker's end before the coordinator does. For this long it gets no new part.
_BARRED_S = 3.0


@dataclasses.dataclass(eq=False)
class Part:
    number: int
    worker: Entry | None  # None while it waits for one.
    begun: bool = False
    ended: bool = False  # It has given its last element.
    excused: bool = False  # Its worker is leaving, and takes no new work.
    loss: dict[str, Any] | None = None
    readers: set[int] = dataclasses.field(default_factory=set)
    counts: dict[int, int] = dataclasses.field(default_factory=dict)  # Of readers that are done.

    @property
    def is_live(self) -> bool:
        return not (self.ended or self.loss)

    def runs_on(self, life: str) -> bool:
        return self.worker is not None and self.worker["life"] == life


@dataclasses.dataclass(eq=False)
class Epoch:
    key: str
    run: Run
    number: int
    first: Member  # All ranks agree on what is read from it: the group and the kind of stream.
    report: Callable[[dict[str, Any]], None]  # Is told of each loss.
    readers: set[int] = dataclasses.field(default_factory=set)
    clients: list[int] = dataclasses.field(default_factory=list)  # Of TensorFlow's dispatcher.
    parts: list[Part] = dataclasses.field(default_factory=list)
    ledgers: dict[int, Ledger] = dataclasses.field(default_factory=dict)
    floors: dict[int, list[int]] = dataclasses.field(default_factory=dict)
    losses: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    version: int = 0  # Changes with the parts and the losses.
    complete: bool = False  # No part is live, and none will follow.
    dropped: int = 0
    received: dict[int, int] = dataclasses.field(default_factory=dict)
    steps: int = 0  # How many elements every rank that still takes part has received.
    last_step: int | None = None
    changed: Changes = dataclasses.field(default_factory=Changes)
    _exhausted: bool = False  # A part has found that no position is left.
    _damaged: bool = False
    _lives: dict[str, float] = dataclasses.field(default_factory=dict)  # When each may get a part.
    _ranks: set[int] = dataclasses.field(default_factory=set)

    def is_expected(self, member: Member) -> bool:
        if member.gone:  # One that never read may yet be replaced.
            return not member.next_epoch and not all(other.gone for other in self.run.members)
        return member.next_epoch <= self.number or self.number in member.reopening

    def count_steps(self) -> None:
        counts = [
            self.received.get(member.rank, 0)
            for member in self.run.members
            if self.is_expected(member)
            or (member.rank in self.readers and member.next_epoch == self.number + 1)
        ]
        self.steps = min(counts + ([] if self.last_step is None else [self.last_step]), default=0)

    def dealt_to(self) -> list[int]:
        """The parts that are sure to run a pass that begins now."""
        return [part.number for part in self.parts if part.is_live and not part.excused]

    def has_work_for(self, part: Part) -> bool:
        owed = any(ledger.is_owed_by(part.number) for ledger in self.ledgers.values())
        return not part.loss and (owed or not part.excused)

    def excuse(self, life: str) -> None:
        """Give a leaving worker no new work, unless nobody else would do it."""
        if any(not self.parts[number].runs_on(life) for number in self.dealt_to()):
            for part in self.parts:
                part.excused |= part.runs_on(life)

    def _may_hold(self, part: Part) -> bool:
        """Whether it may have elements that no rank has received."""
        unsettled = (part.readers & self.readers) - part.counts.keys()
        return not part.loss and (not part.ended or bool(unsettled))

    def needs(self, life: str) -> bool:
        return any(part.runs_on(life) and self._may_hold(part) for part in self.parts)

    def staff(self, workers: Mapping[int, Entry]) -> None:
        """Give parts to those of the workers that are up which should have one."""
        if self.complete:
            return
        now, first = time.monotonic(), self.first
        if self._exhausted and first.endless and self._damaged and not self.dealt_to():
            # The one part that ran this endless stream is lost, so the stream starts again.
            self.ledgers, self.floors, self._lives = {}, {}, {}
            self._exhausted = self._damaged = False
        busy = {part.worker["life"] for part in self.parts if part.worker and not part.loss}
        able = [w for w in workers.values() if self._lives.get(w["life"], 0) <= now]
        free = [w for w in able if w["life"] not in busy or w["life"] not in self._lives]
        for part in self.parts:
            if part.worker is None and able:
                self._assign(part, free.pop() if free else able[part.number % len(able)])
        copies_end = not (first.divided or first.endless)  # A second copy would repeat elements.
        if self.parts and not any(part.is_live for part in self.parts):
            self.complete = self._exhausted or copies_end
        for worker in free if not (self.complete or (self._exhausted and first.divided)) else ():
            if not (copies_end and worker["rank"] in self._ranks):
                self.add_part(worker)

    def add_part(self, worker: Entry) -> Part:
        self.parts.append(part := Part(len(self.parts), None))
        self._assign(part, worker)
        return part

    def _assign(self, part: Part, worker: Entry) -> None:
        part.worker, self._lives[worker["life"]] = dict(worker), 0.0
        self._ranks.add(worker["rank"])
        self.version += 1

    def settle(self, rank: int, part: Part, count: int, *, ended: bool) -> None:
        """A rank is done with a part: it has seen its end, or else its connection has broken."""
        part.counts[rank] = count
        if ended:
            self._exhausted |= not (part.excused or part.loss)
            part.ended = True
        elif part.worker and not part.loss:
            self._lives[part.worker["life"]] = time.monotonic() + _BARRED_S
            self._lose(part)
        if part.loss and part.readers <= part.counts.keys():
            held = self._held_by(part)
            part.loss["elements"] = None if held is None else held - sum(part.counts.values())
        self._count_the_rest()
        self.version += 1

    def worker_gone(self, life: str) -> None:
        for part in self.parts:
            if part.runs_on(life) and self._may_hold(part):
                self._lose(part)

    def _lose(self, part: Part) -> None:
        assert part.worker
        if part.begun or self.first.by_tensorflow:
            worker = part.worker
            where = {"worker": worker["rank"], "host": worker["host"], "address": worker["address"]}
            part.loss = self.note_loss(part=part.number, **where)
        else:
            part.worker, part.excused, part.readers, part.counts = None, False, set(), {}
            self.version += 1

    def note_loss(self, **where: Any) -> dict[str, Any]:
        nobody = dict.fromkeys(["part", "worker", "host", "address", "elements"])
        loss = {**nobody, **where, "epoch": self.number, "time": round(time.time(), 3)}
        self.losses.append(loss)
        self._damaged = True
        self.version += 1
        self.report(loss)
        return loss

    def _held_by(self, part: Part) -> int | None:
        """How many elements a part was to give, where each unit of the one gate makes one."""
        if len(self.ledgers) != 1 or self.floors or self.first.total < 0:
            return None
        (ledger,) = self.ledgers.values()
        return ledger.units_of(part.number) if ledger.units == self.first.total else None

    def _count_the_rest(self) -> None:
        """Once all is over, a known length tells what one loss of unknown size has cost."""
        unknown = [loss for loss in self.losses if loss["elements"] is None]
        if len(unknown) != 1 or self.first.total < 0 or self.floors or not self._exhausted:
            return
        if all(not part.is_live and part.readers <= part.counts.keys() for part in self.parts):
            arrived = sum(sum(part.counts.values()) for part in self.parts)
            known = sum(loss["elements"] or 0 for loss in self.losses)
            unknown[0]["elements"] = self.first.total - arrived - known
