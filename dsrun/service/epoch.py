"""One epoch of one run: its readers, its workers, and how far each has come."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from dsrun.service.changes import Changes
from dsrun.service.ledger import Ledger
from dsrun.service.runs import Member, Run


@dataclasses.dataclass(eq=False)
class Epoch:
    key: str
    run: Run
    number: int
    group: int
    # For each worker that takes part, the ranks that are still reading it.
    workers: dict[int, set[int]]
    readers: set[int] = dataclasses.field(default_factory=set)
    clients: list[int] = dataclasses.field(default_factory=list)
    ledgers: dict[int, Ledger] = dataclasses.field(default_factory=dict)
    emptied: set[int] = dataclasses.field(default_factory=set)  # Workers that gave their last.
    excused: set[int] = dataclasses.field(default_factory=set)  # Workers that take no new work.
    loss: str | None = None
    dropped: int = 0
    received: dict[int, int] = dataclasses.field(default_factory=dict)
    last_step: int | None = None
    changed: Changes = dataclasses.field(default_factory=Changes)

    def is_expected(self, member: Member) -> bool:
        if member.gone:  # One that never read may yet be replaced.
            return not member.next_epoch and not all(other.gone for other in self.run.members)
        return member.next_epoch <= self.number

    def steps(self) -> int:
        """How many elements every rank that still takes part has received."""
        counts = [
            self.received.get(member.rank, 0)
            for member in self.run.members
            if self.is_expected(member)
            or (member.rank in self.readers and member.next_epoch == self.number + 1)
        ]
        return min(counts + ([] if self.last_step is None else [self.last_step]), default=0)

    def dealt_to(self) -> list[int]:
        """The workers that are sure to run a pass that begins now."""
        return [worker for worker in self.workers if worker not in self.excused]

    def excuse(self, worker: int) -> None:
        """Give a leaving worker no new work, unless nobody else would do it."""
        if worker in self.workers and self.workers.keys() - self.excused - {worker}:
            self.excused.add(worker)

    def has_work_for(self, worker: int) -> bool:
        owed = any(ledger.is_owed_by(worker) for ledger in self.ledgers.values())
        return owed or worker not in self.excused

    def note_ends(self, rank: int, workers: Iterable[int]) -> None:
        for worker in workers:
            self.workers[worker].discard(rank)
            self.emptied.add(worker)

    def needs(self, worker: int) -> bool:
        """Whether the worker may hold elements that no rank has received."""
        if worker not in self.workers:
            return False
        return worker not in self.emptied or bool(self.workers[worker] & self.readers)
