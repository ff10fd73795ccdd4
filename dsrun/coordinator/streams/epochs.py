"""Answers the trainers that read tf.data streams: opens their epochs, and closes them again.

A *run* is the ranks of a training job that share one stream, and a *member* is one of those ranks.
A *reader* is a rank that has an epoch open, and a *part* is one worker's share of an epoch. Ranks
are in *lockstep* (round_robin=True) if all must take the same number of elements, step by step. A
*sweep* is an endless stream that workers compute once, and that any number of trainers read by
name, as the trials of a hyperparameter sweep do. An *incarnation* is the id of one run of a worker,
between two restarts.

A member lasts as long as the session (the connection) that announced it, and a rank reads an epoch
as long as the session that opened it. So a trainer that dies needs no clean-up, and one that pauses
loses nothing. None of this is stored. After a restart of the service, the trainers say where they
were.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
import logging
import math
import secrets
from collections.abc import Callable

import msgspec

from dsrun import logs
from dsrun.coordinator import dispatchers
from dsrun.coordinator.registry import Clock, Registry
from dsrun.coordinator.sessions import Changes, Peer
from dsrun.coordinator.streams.epoch import Epoch
from dsrun.coordinator.streams.rendezvous import Member, Rendezvous, Run
from dsrun.errors import ConfigError, PipelineError, ServiceUnavailableError
from dsrun.net.messages import Handler
from dsrun.net.messages.status import Loss
from dsrun.net.messages.trainers import (
    AgreedSteps,
    AgreeOnSeeds,
    Announce,
    Assignments,
    AwaitStep,
    HoldStockJob,
    OpenedEpoch,
    OpenEpoch,
    OpenSweep,
    PollAssignments,
    Seeds,
    StreamSpec,
)

_log = logging.getLogger(__name__)

_LOSSES_SHOWN = 100
# So many of a run's latest epochs stay open on the workers, for a rank that is behind or never
# reads.
_EPOCHS_KEPT = 3
# The trials of a sweep often follow one another, so a stream outlives its last trainer.
IDLE_LIFETIME_S = 600.0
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
        """Give a leaving worker no new work in any epoch."""
        for epoch in self.open.values():
            epoch.drain(incarnation)

    def needs_worker(self, incarnation: str) -> bool:
        """Whether a worker may still hold elements that no trainer has received."""
        return any(epoch.undelivered_parts(incarnation) for epoch in self.open.values())

    def worker_gone(self, incarnation: str) -> None:
        """Give up a worker's parts in all epochs."""
        for epoch in self.open.values():
            epoch.runner_gone(incarnation, self._registry.clock())

    def forget_finished(self) -> None:
        """Free what the epochs remember of parts that are over and of workers that have gone."""
        workers = self._registry.workers.values()
        present = {worker.incarnation for worker in workers if worker.is_running}
        for epoch in self.open.values():
            epoch.forget_finished(present)

    def has_job(self, job: str) -> bool:
        """Whether a rank of this job has announced a stream."""
        return any(member.stream.job == job for member in self._members.values())

    def announce(self, peer: Peer, stream: StreamSpec) -> str:
        """Register a rank's stream until its session ends. Returns the token that names it."""
        token = secrets.token_hex(8)
        self._members[token] = member = Member(stream)
        self._rendezvous.add(member)
        self._members_changed.fire()

        def withdraw() -> None:
            self._rendezvous.remove(self._members.pop(token))
            if member.run:
                self.close_unread(member.run)

        peer.on_close(withdraw)
        return token

    async def _await_run(self, token: str, wait_s: float) -> tuple[Member, Run]:
        """Wait until all ranks that share a member's stream have been announced."""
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
        """Wait for the other ranks of an ordered stream, and return the seeds that all will use.

        Such a stream's ranks schedule their own work, and open no epochs here.
        """
        member, run = await self._await_run(call.stream, call.wait_s)
        member.next_epoch = 1  # It counts as a rank that has read, so none takes its place.
        return run.seeds

    async def _open_epoch(self, peer: Peer, opening: OpenEpoch) -> OpenedEpoch:
        """Let a rank into its next epoch, or one that it resumes. The first one begins it."""
        member, run = await self._await_run(opening.stream, opening.wait_s)
        number = opening.number
        if number is not None and number not in member.reopening:
            raise ServiceUnavailableError(_CLOSED)
        number = member.next_epoch if number is None else number
        epoch = self.runs.get(run.id, {}).get(number) or self.begin(run, member.stream, number)
        member.next_epoch = max(member.next_epoch, number + 1)
        member.reopening.discard(number)
        return self.admit(peer, epoch, member.stream.rank)

    def admit(self, peer: Peer, epoch: Epoch, reader: int) -> OpenedEpoch:
        """Count a reader as reading an epoch until its session ends."""
        epoch.readers.add(reader)
        self.close_unread(epoch.run)

        def leave() -> None:
            epoch.readers.discard(reader)
            self.close_unread(epoch.run)

        peer.on_close(leave)
        dispatcher = self._registry.dispatchers.get(epoch.stream.dispatcher)
        return OpenedEpoch(
            epoch.key, epoch.number, reader, epoch.run.id, epoch.run.seeds, dispatcher
        )

    def begin(self, run: Run, stream: StreamSpec, number: int) -> Epoch:
        """Create an epoch and give out its parts. It resumes if a rank has read it before."""
        epoch = Epoch(f"dsrun-{secrets.token_hex(12)}", run, number, stream, self._report)
        self.open[epoch.key] = self.runs.setdefault(run.id, {})[number] = epoch
        if ahead := [member.stream for member in run.members if member.next_epoch > number]:
            epoch.resume({stream.rank: stream.history.get(number) for stream in ahead})
        epoch.assign_parts(self._registry.serving(stream.dispatcher), self._registry.clock())
        return epoch

    def _report(self, loss: Loss) -> None:
        """Put a loss of data in the status and the log."""
        self.losses.append(loss)
        self.losses_total += 1
        if not self._registry.closing:
            event = logs.event("loss", loss=msgspec.to_builtins(loss))
            _log.warning("%s", loss.describe(), extra=event)

    def close_unread(self, run: Run) -> None:
        """Close the run's epochs that no rank reads, unless a rank is still expected to come.

        An epoch that is expected but too old is closed too, and its progress is saved for that
        rank. Call it whenever a rank comes or goes: it also counts the steps of ranks in lockstep
        again.
        """
        epochs = self.runs.get(run.id, {})
        oldest_kept = max(member.next_epoch for member in run.members) - _EPOCHS_KEPT
        for epoch in list(epochs.values()):
            epoch.count_steps()
            epoch.changed.fire()
            is_expected = not epoch.readers and any(map(epoch.is_expected, run.members))
            if not epoch.readers and (not is_expected or epoch.number < oldest_kept):
                if is_expected:
                    epoch.save_for_late_ranks()
                del self.open[epoch.key], epochs[epoch.number]
                group = epoch.stream.dispatcher
                dispatchers.release_soon(self._registry, group, epoch.stock_clients)
        if not epochs and run.is_deserted:
            self.runs.pop(run.id, None)
        self._on_progress()

    def _find(self, key: str) -> Epoch:
        """The open epoch with this key. Raises if it is closed or failed, or the service ends."""
        self._registry.check_open()
        if key not in self.open:
            raise ServiceUnavailableError(_CLOSED)
        if failure := self.open[key].failure:
            raise PipelineError(failure)
        return self.open[key]

    def _hold_stock_job(self, peer: Peer, hold: HoldStockJob) -> None:
        """Note a client of TensorFlow's own dispatcher, to be released when the epoch closes."""
        self._find(hold.epoch).stock_clients.append(hold.client)

    def _assignments(self, peer: Peer, poll: PollAssignments) -> Assignments:
        """Take in a reader's report of its progress, and tell it which parts to read."""
        epoch, now, reader = self._find(poll.epoch), self._registry.clock(), poll.reader
        for finished in poll.finished:
            epoch.finish_reading(reader, finished, now)
        # The examples that the reader has received, which a lost part's replacement leaves out.
        if poll.received:
            epoch.receipts.note(reader, poll.received, poll.asked)
        # The positions before these are consumed for good, and will never have to be made again.
        for gate in poll.lows.keys() & epoch.allocators.keys():
            epoch.allocators[gate].settle(poll.lows[gate])
        workers = self._registry.serving(epoch.stream.dispatcher)
        epoch.share_open_files(workers, now, is_starved=poll.has_waited)
        epoch.assign_parts(workers, now)
        if poll.finished:
            self._on_progress()
        # For each worker that the reader can't reach, it is told how long that worker's agent has
        # been silent. That tells a fault of the network from a worker that is gone.
        agents = [self._registry.agents.get(rank) for rank in poll.unreachable]
        silent_s = [now - agent.heard_at if agent else math.inf for agent in agents]
        answer = Assignments(epoch.version, epoch.complete, silent_s, asked=epoch.receipts.asked)
        answer.settled = epoch.receipts.exchange(reader, poll.settled, epoch.readers)
        if poll.version != epoch.version:
            answer.parts, answer.losses = epoch.parts_to_read(reader), dict(epoch.losses)
        return answer

    async def _await_step(self, peer: Peer, step: AwaitStep) -> AgreedSteps:
        """Record how many elements a lockstep rank has, and wait for the slowest to advance.

        The epoch's length is the least count among the ranks that have reached their end. If the
        wait runs out because a rank has left without reading, it raises.
        """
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

        def has_answer() -> bool:
            return epoch.steps > step.seen or epoch.steps == epoch.last_step or bool(epoch.failure)

        moved = await epoch.changed.until(has_answer, step.wait_s)
        if epoch.failure:
            raise PipelineError(epoch.failure)
        for rank, member in enumerate(epoch.run.members):
            if not moved and member.gone and epoch.is_expected(member):
                raise ServiceUnavailableError(
                    f"Rank {rank} ended, or dropped this dataset, without reading it, so "
                    "the ranks can't stay in step. Read it on every rank."
                )
        return AgreedSteps(epoch.steps, epoch.steps == epoch.last_step)


@dataclasses.dataclass
class _Sweep:
    """One named stream."""

    holder: Member  # A made-up rank that never reads, for which the one epoch stays open.
    epoch: Epoch
    trainers: int = 0
    left_at: float = 0.0  # When a trainer last left it.


class Sweeps:
    """Keeps the sweeps.

    It receives the announcements of all streams, and passes those that are not sweeps to `Epochs`.
    """

    def __init__(self, epochs: Epochs, clock: Clock) -> None:
        self._epochs = epochs
        self._clock = clock
        self._sweeps: dict[str, _Sweep] = {}
        self._reader_numbers = itertools.count()

    def handlers(self) -> list[Handler]:
        return [Announce.handled_by(self._announce), OpenSweep.handled_by(self._open)]

    def _announce(self, peer: Peer, announcement: Announce) -> str:
        """Register a trainer's stream, and return the name that it has in later calls."""
        stream = announcement.stream
        name, is_sweep = stream.name, stream.is_sweep
        self.end_idle()
        # One job name can't be both a sweep's and an ordinary stream's.
        if name and (self._epochs.has_job(stream.job) if is_sweep else name in self._sweeps):
            raise ConfigError(
                f"The job {name!r} is already read {'without' if is_sweep else 'with'} trainer_id. "
                "All of a job's trainers must use the cross-trainer cache, or none: pass "
                "trainer_id alike, or choose another job_name."
            )
        if not (is_sweep and name):
            return self._epochs.announce(peer, stream)
        sweep = self._find_or_start(name, stream)
        sweep.trainers += 1
        peer.on_close(lambda: self._leave(sweep))
        return name

    def _find_or_start(self, name: str, stream: StreamSpec) -> _Sweep:
        """The sweep of this name, started if it is new. Raises if it runs another stream."""
        member = Member(stream)
        if name not in self._sweeps:
            run = member.run = Run([member], stream.seeds)
            self._sweeps[name] = _Sweep(member, self._epochs.begin(run, stream, 0))
        sweep = self._sweeps[name]
        running = sweep.holder.stream
        if stream.compress != running.compress:
            raise ConfigError(
                f"The job {name!r} runs {'with' if running.compress else 'without'} compression. "
                "Pass the same compression for all of its trainers, or choose another job_name."
            )
        if not member.matches(sweep.holder) or stream.shards != running.shards:
            raise PipelineError(
                f"The job {name!r} runs another pipeline, or has other options. Its trainers must "
                "all send the same one. Choose another job_name for this one."
            )
        return sweep

    def _leave(self, sweep: _Sweep) -> None:
        sweep.trainers -= 1
        sweep.left_at = self._clock()

    def end_idle(self) -> None:
        """End the sweeps that have had no trainer for IDLE_LIFETIME_S.

        One that has failed ends at once, so that its name is free for the mended pipeline.
        """
        for name, sweep in list(self._sweeps.items()):
            is_stale = sweep.epoch.failure or self._clock() - sweep.left_at >= IDLE_LIFETIME_S
            if is_stale and not sweep.trainers:
                del self._sweeps[name]
                sweep.holder.gone = True
                self._epochs.close_unread(sweep.epoch.run)

    def _open(self, peer: Peer, opening: OpenSweep) -> OpenedEpoch:
        """Let a trainer into a sweep's one epoch, as a new reader."""
        if opening.stream not in self._sweeps:
            raise ServiceUnavailableError(
                f"The job {opening.stream!r} has ended. Send the dataset again."
            )
        epoch, reader = self._sweeps[opening.stream].epoch, next(self._reader_numbers)
        peer.on_close(lambda: epoch.forget_reader(reader))
        return self._epochs.admit(peer, epoch, reader)
