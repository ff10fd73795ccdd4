"""The coordinator's record of one epoch: who reads it, and which worker makes which part of it.

- A *part* is one worker's share of the epoch: one runner process's run of the tf.data graph.
- A `Run` is the trainer ranks that share the stream, and a *member* is one of them.
- A *reader* is a trainer rank that has the epoch open, and reads from all parts.
- An *incarnation* is the id of one run of a worker, between two restarts.
- A *gate* is the place in the graph where a part keeps only its own positions of the input. An
  *allocator* hands those out. A *pass* is one round of a repeated input.
- A *join* is a place where parts pool their last few examples, so that only one batch is short.
- A *receipt* is a rank's record of the examples that it has received.
- A *sweep* is an endless stream that any number of trainers read by name.

A part that has not begun can move to another worker. If the stream is *exact*, which means that its
examples are tracked, a part whose runner goes away gets a *replacement*, which takes over its
positions and leaves out what the ranks have received. Otherwise those positions are lost, because
nobody knows which of them have reached a trainer. An exact epoch can also *start over*: all parts
are dropped, and new ones divide what the ranks have not received. `policies` has the rules for each
kind of stream.
"""

from __future__ import annotations

import collections
import copy
import dataclasses
import itertools
import time
from collections.abc import Callable, Collection, Sequence

from dsrun.bounded import BoundedDict
from dsrun.coordinator.sessions import Changes
from dsrun.coordinator.streams import policies
from dsrun.coordinator.streams.joins import Join
from dsrun.coordinator.streams.rendezvous import Member, Run
from dsrun.coordinator.streams.split_allocator import CachedSplits, SplitAllocator
from dsrun.net.messages.status import Loss, WorkerInfo
from dsrun.net.messages.trainers import EpochHistory, FinishedPart, Marks, Receipt, StreamSpec
from dsrun.net.messages.workers import Begun, Deal, EnterGate, NoteSuspect, RunnerEnded

# A trainer notices a worker's end before the coordinator does. So a worker to which a trainer has
# lost its connection gets no new part for this long.
_BARRED_S = 3.0
# How long a replacement waits for a lost worker to return, before a running part makes way for it.
_PREEMPT_AFTER_S = 5.0
# A newcomer that has had no work for this long gets a share of the files that others have open.
_SHARE_AFTER_S = 3.0
_LOSSES_KEPT = 1000


@dataclasses.dataclass(eq=False)
class Part:
    """One worker's share of an epoch."""

    number: int
    worker: WorkerInfo | None = None  # None while it waits for one.
    begun: bool = False  # Its runner has started on it.
    ended: bool = False  # It has given its last element.
    is_draining: bool = False  # Its worker is leaving, and takes no new work.
    loss: Loss | None = None  # Set once it is gone with data that will not be made again.
    readers: set[int] = dataclasses.field(default_factory=set)  # Readers that were told of it.
    finished: set[int] = dataclasses.field(default_factory=set)  # Readers that are done with it.
    replaces_since: float | None = None  # When it last took over another part's positions.
    has_traded: bool = False  # It has given examples to a join, or taken some from one.
    is_watched: bool = False  # It announces each example, so that a fatal one can be named.
    last_note: NoteSuspect | None = None  # Its last such announcement.

    @property
    def is_live(self) -> bool:
        """Whether it has more elements to give."""
        return not (self.ended or self.loss)

    @property
    def is_waiting_replacement(self) -> bool:
        """Whether it replaces a lost part, and has no worker yet."""
        return self.worker is None and self.replaces_since is not None

    def runs_on(self, incarnation: str) -> bool:
        return self.worker is not None and self.worker.incarnation == incarnation


class Receipts:
    """Collects each rank's receipt, so that new parts can leave out what has been delivered.

    The coordinator only passes receipts on, and never decodes one.
    """

    def __init__(self) -> None:
        # The number of the latest request for receipts. Readers see it in each poll, and send
        # theirs when it has grown.
        self.asked = 0
        self.received: dict[int, Receipt] = {}  # Each rank's latest, which holds its earlier ones.
        # What had been delivered when the epoch was resumed or started over. Its positions count
        # only the other examples. It is None until the ranks' receipts for such a start are in.
        self.base: list[Receipt] | None = None
        self._answered: dict[int, int] = {}  # The latest request that each rank has answered.
        # The receipts of `exchange`, by the rank that has yet to see them and then by their sender.
        self._unseen: dict[int, dict[int, Receipt]] = {}

    def note(self, reader: int, receipt: Receipt, asked: int) -> None:
        """Store a reader's answer to the request with the number `asked`."""
        self.received[reader], self._answered[reader] = receipt, asked

    def are_in(self, readers: Collection[int]) -> bool:
        """Whether all of these readers have answered the latest request."""
        return all(self._answered.get(reader, 0) >= self.asked for reader in readers)

    def exchange(self, reader: int, settled: Receipt | None, readers: set[int]) -> list[Receipt]:
        """Queue a reader's `settled` receipt for the others, and return what is queued for it.

        That receipt lists the examples that the reader consumed so long ago that every state it can
        still save counts them. A rank saves its state as ranges of example ids, with a gap wherever
        another rank got the example. Adding the others' settled examples closes those gaps, and so
        keeps the state small.

        Each rank sends only to the first rank, whose own receipt then includes theirs and goes to
        all. So the cost is linear in the number of ranks.
        """
        if settled:
            first = min(readers | {reader})
            recipients = readers - {reader} if reader == first else {first}
            for other in recipients:
                self._unseen.setdefault(other, {})[reader] = settled
        return list(self._unseen.pop(reader, {}).values())


class Epoch:
    """Assigns an epoch's parts to workers, and makes up for those that go away."""

    def __init__(
        self, key: str, run: Run, number: int, stream: StreamSpec, report: Callable[[Loss], None]
    ) -> None:
        """`key` names the epoch in calls, and `report` is called with each loss of data.

        `stream` may be any rank's, since the ranks agree on all of its fields that are used here.
        """
        self.key, self.run, self.number, self.stream = key, run, number, stream
        self.readers: set[int] = set()
        # The ids of TensorFlow's own readers at its dispatcher, to be released when the epoch
        # closes.
        self.stock_clients: list[int] = []
        self.parts: dict[int, Part] = {}
        self.allocators: dict[int, SplitAllocator] = {}  # By gate.
        self.joins: dict[int, Join] = collections.defaultdict(Join)
        self.receipts = Receipts()
        self.losses: BoundedDict[int, Loss] = BoundedDict(_LOSSES_KEPT)  # By their number.
        self.failure: str | None = None  # Every reader gets it as a PipelineError.
        self.version = 0  # Changes with the parts and the losses.
        self.complete = False  # No part is live, and none will follow.
        # These three keep the ranks in step, where they ask for that.
        self.received: dict[int, int] = {}  # How many elements each rank has.
        self.steps = 0  # How many elements every rank that still takes part has received.
        self.last_step: int | None = None  # The epoch's length, once a rank has reached its end.
        # Wakes the ranks that wait for a step, when the counts above change or the epoch fails.
        self.changed = Changes()
        self._report = report
        self._sharing, self._recovery = policies.sharing_for(stream), policies.recovery_for(stream)
        # For each gate, the pass and the position up to which the input was given out before a
        # resume.
        self._floors: Marks = {}
        self._part_numbers, self._loss_numbers = itertools.count(), itertools.count()
        self._is_exhausted = False  # A part has found that no position is left.
        self._has_lost_data = False
        # When each incarnation may get a part again. `_assign` makes an entry too, with the time 0,
        # so the keys also say which incarnations have had a part since the stream last began anew.
        self._barred_until: dict[str, float] = {}
        self._ranks: set[int] = set()  # The ranks of the workers that have had a part.
        # The ranks of the workers that were there when the positions were last divided.
        self._sharers: set[int] = set()
        self._newcomers_idle_since: float | None = None

    # The ranks that read.

    def is_expected(self, member: Member) -> bool:
        """Whether a rank of the run may still come to open this epoch.

        A member's `next_epoch` is the number of the epoch that it will open next, so it is 0 if the
        member has never read. `reopening` has the epochs that it had open when the service was
        restarted, and has yet to go on with. It is `gone` once its session has ended, and the run
        `is_deserted` once all members are.
        """
        # A member that left without ever reading may be replaced by its process's next stream.
        if member.gone:
            return not member.next_epoch and not self.run.is_deserted
        return member.next_epoch <= self.number or self.number in member.reopening

    def count_steps(self) -> None:
        """Update `steps` to the count of the slowest rank that reads this epoch, or is about to."""
        counts = [
            self.received.get(rank, 0)
            for rank, member in enumerate(self.run.members)
            if self.is_expected(member)
            # A rank that has gone on to a later epoch no longer holds this one back.
            or (rank in self.readers and member.next_epoch == self.number + 1)
        ]
        if self.last_step is not None:
            counts.append(self.last_step)
        self.steps = min(counts, default=0)

    def parts_to_read(self, reader: int) -> dict[int, WorkerInfo]:
        """The worker of each part that a reader should be reading. The reader then counts as told.

        A part that has ended is listed only for readers that knew of it, and may have more to
        fetch.
        """
        workers = {}
        for part in self.parts.values():
            if part.worker and not part.loss and (not part.ended or reader in part.readers):
                part.readers.add(reader)
                if reader not in part.finished:
                    workers[part.number] = part.worker
        return workers

    def finish_reading(self, reader: int, finished: FinishedPart, now: float) -> None:
        """Record that a reader has seen a part's end, or else has lost its connection to it."""
        part = self.parts.get(finished.part)
        if part is None or not part.runs_on(finished.incarnation):
            return
        part.finished.add(reader)
        if finished.ended:
            # Those two kinds end early. Any other part ends only when no position is left.
            if not (part.is_draining or part.loss):
                self._is_exhausted = True
            part.ended = True
        elif not part.loss:
            self._barred_until[finished.incarnation] = now + _BARRED_S
            self._lose(part, now)
        self.version += 1

    def forget_reader(self, reader: int) -> None:
        """Drop a reader that has left from all parts.

        Any number of trainers come and go during a sweep, so the sets would otherwise grow without
        limit.
        """
        for part in self.parts.values():
            part.readers.discard(reader)
            part.finished.discard(reader)

    def save_for_late_ranks(self) -> None:
        """Keep the progress of an epoch that closes, so that a rank far behind can `resume` it."""
        if not self._recovery.serves_late_ranks:
            return
        for rank, member in enumerate(self.run.members):
            if member.next_epoch > self.number:
                received = self.receipts.received.get(rank)
                # False says that this rank no longer has the epoch open.
                history = EpochHistory(False, self._floors, received, self.last_step)
                member.stream.history[self.number] = history

    def resume(self, histories: dict[int, EpochHistory | None]) -> None:
        """Continue an epoch that ranks have read from before, given what each remembers of it.

        An exact epoch goes on with the examples that no rank has received. Any other goes on after
        the furthest position that may have reached a rank, and reports a loss. If a rank's history
        is None, or the workers don't divide the stream and it is finite, the epoch is complete at
        once.
        """
        is_known = None not in histories.values()
        if not (is_known and self._recovery.replaces_parts):
            self.note_loss(None)
        self.complete = not (is_known and self._sharing.can_resume)
        for rank, history in histories.items():
            if history is None:
                continue
            if history.received:
                self.receipts.note(rank, history.received, 0)
            for gate, mark in history.marks.items():
                self._floors[gate] = max(mark, self._floors.get(gate, mark))
            if history.last_step is not None:
                self.last_step = history.last_step

    # Giving parts to workers.

    def assign_parts(self, workers: Sequence[WorkerInfo], now: float) -> None:
        """Give a part to each of these workers that should have one, or find the epoch complete."""
        if self.complete or self.failure:
            return
        self._replace_watched_parts(now)
        if self.receipts.base is None:  # The epoch starts, or starts over.
            if not self.receipts.are_in(self.readers):
                return
            self.receipts.base = list(self.receipts.received.values())
        self._restart_if_all_is_lost()
        able = [w for w in workers if self._barred_until.get(w.incarnation, 0) <= now]
        reserved = self._place_replacements(able, now)
        if self.receipts.base is None:  # Making way for a replacement has started the epoch over.
            return
        free = self._without_parts([w for w in able if w.incarnation not in reserved])
        self._place_moved_parts(free, able)
        if self._ranks and not any(part.is_live for part in self.parts.values()):
            if self._is_exhausted and any(join.holds_examples for join in self.joins.values()):
                # The part that a join was waiting for has left or is lost. A new part finds no
                # positions, and only delivers the examples in the join.
                if able:
                    self.add_part(able[0])
                return
            self.complete = self._sharing.is_complete(is_exhausted=self._is_exhausted)
        if not self.complete:
            self._add_parts(free)

    def _replace_watched_parts(self, now: float) -> None:
        """Replace the watched parts with plain ones, once no runner has crashed for a while.

        Parts that begin soon after a crash announce each example, which makes them slow.
        """
        if now > self._recovery.watch_until:
            for part in [p for p in self.parts.values() if p.is_watched and p.is_live]:
                self._lose(part, now)

    def _restart_if_all_is_lost(self) -> None:
        """Start an endless stream anew if it has run dry after a loss of data.

        It has run dry if a part has found no position left, and no part is active. That happens if
        one part had all of the work and is lost, since the others have ended by then. Which part
        was lost is not checked: any loss since the last such restart counts. An exact stream is
        never restarted, because its lost parts are replaced.
        """
        is_broken = self._is_exhausted and self._has_lost_data
        if is_broken and self._recovery.restarts_after_loss and not self._active_parts():
            self.allocators, self._floors, self._barred_until = {}, {}, {}
            self.joins.clear()
            self._is_exhausted = self._has_lost_data = False

    def _place_replacements(self, able: Sequence[WorkerInfo], now: float) -> set[str]:
        """Give waiting replacements to idle workers, once all ranks have sent their receipts.

        Returns the incarnations that have got one, or are reserved for one. A worker runs one
        replacement at a time, so its memory does not grow with each worker that is lost.
        """
        live = {p.worker.incarnation: p for p in self.parts.values() if p.worker and p.is_live}
        idle = [worker for worker in able if worker.incarnation not in live]
        waiting = [part for part in self.parts.values() if part.is_waiting_replacement]
        if waiting and self.receipts.are_in(self.readers):
            for replacement, worker in zip(waiting, idle):
                self._assign(replacement, worker)
            if self._recovery.preempts_parts:
                running = [live[w.incarnation] for w in able if w.incarnation in live]
                self._preempt(running, waiting[len(idle) :], now)
        return {worker.incarnation for worker in idle[: len(waiting)]}

    def _preempt(self, running: list[Part], waiting: list[Part], now: float) -> None:
        """Merge a running part into each replacement that has waited long, to free its worker.

        In an endless stream no worker comes free by itself. The replacement then has the positions
        of both.
        """
        for replacement, part in zip(waiting, [part for part in running if part.begun]):
            is_overdue = now - (replacement.replaces_since or 0) > _PREEMPT_AFTER_S
            # An earlier merge may have started the epoch over, which drops all parts.
            if is_overdue and replacement.number in self.parts:
                self._replace(part, replacement, now)

    def _without_parts(self, workers: Sequence[WorkerInfo]) -> list[WorkerInfo]:
        """The workers that have no part in this epoch, and so may be given one.

        A part that has ended still counts as its worker's, but a lost one does not.
        """
        busy = {p.worker.incarnation for p in self.parts.values() if p.worker and not p.loss}
        # `_restart_if_all_is_lost` keeps the ended parts, but their workers must get new ones. It
        # empties `_barred_until`, so this leaves only workers that have had a part since then.
        busy &= self._barred_until.keys()
        return [worker for worker in workers if worker.incarnation not in busy]

    def _place_moved_parts(self, free: list[WorkerInfo], able: Sequence[WorkerInfo]) -> None:
        """Find a worker for each part that lost its own before it began.

        It takes workers out of `free`. When there are no more, busy ones get a second part.
        """
        for part in self.parts.values():
            if part.worker is None and not part.is_waiting_replacement and able:
                self._assign(part, free.pop() if free else able[part.number % len(able)])

    def _add_parts(self, free: Sequence[WorkerInfo]) -> None:
        """Give a new part to each free worker for which there is work."""
        for worker in free:
            has_had_part = worker.rank in self._ranks
            if self._sharing.wants_part(is_exhausted=self._is_exhausted, has_had_part=has_had_part):
                self.add_part(worker)

    def add_part(self, worker: WorkerInfo) -> None:
        self._assign(self._new_part(), worker)

    def _new_part(self) -> Part:
        part = Part(next(self._part_numbers))
        self.parts[part.number] = part
        return part

    def _assign(self, part: Part, worker: WorkerInfo) -> None:
        part.worker = copy.copy(worker)
        self._barred_until[worker.incarnation] = 0.0
        self._ranks.add(worker.rank)
        self.version += 1

    def share_open_files(
        self, workers: Sequence[WorkerInfo], now: float, *, is_starved: bool
    ) -> None:
        """Start the epoch over if workers stand idle because they came after all files were taken.

        That reads each open file again up to its place, so it is done only for a rank that
        `is_starved`, which means that it has waited for data.
        """
        self._sharers = self._sharers or set(self._ranks)
        working = {p.worker.rank for p in self.parts.values() if p.worker and p.is_live}
        newcomers = {worker.rank for worker in workers} - working - self._sharers
        # A worker has several files open, as under `interleave`, so there are some to share.
        has_spare_files = any(each.open_files > len(working) for each in self.allocators.values())
        would_help = self._is_exhausted and newcomers and working and has_spare_files
        if not (would_help and self._recovery.replaces_parts):
            self._newcomers_idle_since = None
        elif self._newcomers_idle_since is None:
            self._newcomers_idle_since = now
        elif is_starved and now - self._newcomers_idle_since > _SHARE_AFTER_S:
            self._sharers |= {worker.rank for worker in workers}
            self.receipts.asked += 1
            self.version += 1
            self._start_over()

    # What runners ask for their parts.

    def begin(self, part: Part, now: float) -> Begun:
        """Mark a part as begun, and tell its runner where to start and what to leave out.

        `firsts` has, for each gate, the pass and the position before which the part will be given
        nothing, so that its runner can skip ahead. `pools` has, for each join that holds examples,
        the oldest pass that those belong to. The runner must not skip that pass, since those
        examples have yet to be delivered.
        """
        part.begun, part.is_watched = True, now < self._recovery.watch_until
        firsts = {gate: each.first_of(part.number) for gate, each in self.allocators.items()}
        return Begun(
            base=self.receipts.base or [],
            # Only a replacement has positions of which some examples may have been delivered.
            received=[] if part.replaces_since is None else list(self.receipts.received.values()),
            firsts=self._floors | firsts,
            pools={n: join.oldest_pass for n, join in self.joins.items() if join.holds_examples},
            is_watched=part.is_watched,
        )

    def enter_gate(self, part: Part, call: EnterGate) -> Deal | None:
        """Start a part's pass through a gate, and tell it its first positions.

        The first part to come creates the gate's allocator.

        The result is None for a draining part that would be the first to begin a later pass. Such a
        part has no more work.
        """
        if call.gate not in self.allocators:
            self.allocators[call.gate] = SplitAllocator(
                call.sizes, self._floors.get(call.gate), is_exact=self._recovery.replaces_parts
            )
            # A cache follows this gate. The run remembers over all epochs which worker has cached
            # which positions, so that each pass can give a worker the same ones again.
            if call.is_cached:
                cached = self.run.cached_splits.setdefault(call.gate, CachedSplits())
                self.allocators[call.gate].follow_cache(cached, self._worker_rank_of)
        # If this part is the first in the pass, the pass's first positions are dealt to these.
        available = self._active_parts() or [part.number]
        return self.allocators[call.gate].enter(
            part.number, call, available, is_draining=part.is_draining
        )

    def _active_parts(self) -> list[int]:
        """The numbers of the parts that are sure to run a pass that begins now."""
        return [
            number
            for number, part in self.parts.items()
            if part.is_live and not (part.is_draining or part.is_waiting_replacement)
        ]

    def _worker_rank_of(self, part: int) -> int | None:
        worker = self.parts[part].worker
        return worker.rank if worker else None

    def has_work_for(self, part: Part) -> bool:
        """Whether a part should start another pass. A draining one does only what it was given."""
        owed = any(allocator.is_owed_by(part.number) for allocator in self.allocators.values())
        return not part.loss and (owed or not part.is_draining)

    # Workers that leave, and runners that die.

    def drain(self, incarnation: str) -> None:
        """Give a leaving worker no new work, unless no other worker has an active part."""
        if any(not self.parts[number].runs_on(incarnation) for number in self._active_parts()):
            for part in self.parts.values():
                if part.runs_on(incarnation):
                    part.is_draining = True

    def undelivered_parts(self, incarnation: str) -> list[Part]:
        """A worker's parts that may still have elements which no rank has received."""
        parts = [p for p in self.parts.values() if p.runs_on(incarnation) and not p.loss]
        return [part for part in parts if not part.ended or self._is_being_read(part)]

    def _is_being_read(self, part: Part) -> bool:
        """Whether a reader that is still here knows of the part, and has not seen its end."""
        return bool((part.readers & self.readers) - part.finished)

    def runner_gone(self, incarnation: str, now: float) -> None:
        """Give up the parts of a worker whose runner has gone."""
        for part in self.undelivered_parts(incarnation):
            self._lose(part, now)

    def fatal_cause(self, ended: RunnerEnded, now: float) -> str | None:
        """How a runner died, if that shows that the epoch can't go on. None if it can."""
        return self._recovery.fatal_cause(ended, self.undelivered_parts(ended.incarnation), now)

    def _lose(self, part: Part, now: float) -> None:
        """Take a part from its worker: it moves, is replaced, or counts as a loss of data."""
        if part.number not in self.parts:  # The epoch has just started over.
            return
        if self._recovery.can_move(part):
            part.worker, part.is_draining, part.readers, part.finished = None, False, set(), set()
            self.version += 1
        elif self._recovery.replaces_parts:
            self._replace(part, self._new_part(), now)
        else:
            part.loss = self.note_loss(part)

    def _replace(self, part: Part, replacement: Part, now: float) -> None:
        """Drop a part, give its positions to another, and ask the ranks what they have received."""
        del self.parts[part.number]
        replacement.replaces_since, self.complete = now, False
        self.receipts.asked += 1
        self.version += 1
        for allocator in self.allocators.values():
            allocator.transfer(part.number, replacement.number)
        # It has exchanged examples at a join, so its positions no longer tell which ones it held.
        if part.has_traded:
            self._start_over()

    def _start_over(self) -> None:
        """Drop all parts, so that new ones divide what the ranks have not received."""
        for record in self.parts, self.allocators, self.joins, self._ranks:
            record.clear()
        self.receipts.base, self._is_exhausted = None, False

    def note_loss(self, part: Part | None, cause: str | None = None) -> Loss:
        """Record and report that data is lost: a part's, or with None, the epoch's at a resume."""
        loss = Loss(self.number, round(time.time(), 3), cause=cause)
        if part and (worker := part.worker):
            loss.part = part.number
            loss.worker, loss.host, loss.address = worker.rank, worker.host, worker.address
        self.losses[next(self._loss_numbers)] = loss
        self._has_lost_data = True
        self.version += 1
        self._report(loss)
        return loss

    def fail(self, reason: str) -> None:
        """Make the epoch fail for every reader. The first reason is kept."""
        self.failure = self.failure or reason
        self.changed.fire()

    def forget_finished(self, incarnations: Collection[str]) -> None:
        """Drop the parts that are over, unless a reader is known to be still reading them.

        A part is over if it is lost, or has ended and its worker is not among these `incarnations`.
        An endless epoch would otherwise grow with every worker that comes and goes.

        `readers_report` says that readers report each part that they have finished. TensorFlow's
        own reader does not, so its parts are dropped as soon as they are over.
        """
        for number, part in list(self.parts.items()):
            is_absent = part.worker and part.worker.incarnation not in incarnations
            is_over = part.loss or (part.ended and is_absent)
            if is_over and not (self._recovery.readers_report and self._is_being_read(part)):
                del self.parts[number]
        self._barred_until = {k: v for k, v in self._barred_until.items() if k in incarnations}
        for allocator in self.allocators.values():
            allocator.keep_only(self.parts)
