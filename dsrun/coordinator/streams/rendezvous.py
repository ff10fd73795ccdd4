"""Brings together the ranks of a training job that share a pipeline, and explains why that fails.

Each rank announces its stream, and so becomes a *member*. Once there is a matching member for every
rank, they form a *run*. Runs are *partners* if they come from one launch in which several processes
give the same rank, as under model parallelism. Partners must get the same elements, which only an
*ordered* stream, whose order is fixed by its seeds, can give.

A stream's `job` is the user's job_name or the id of its launch, and is empty if it has neither. Its
`origin` is its host, its parent process, its process, and how many times that process has sent this
pipeline. It has a `run_id` if it was in a run before the service was restarted, and `resumes`
describes the saved state that it starts from.
"""

from __future__ import annotations

import dataclasses
import secrets

from dsrun.coordinator.streams.split_allocator import CachedSplits
from dsrun.errors import ConfigError, DsrunError, PipelineError, ServiceUnavailableError
from dsrun.net.messages.trainers import Seeds, StreamSpec


class Member:
    """One rank's stream, and its place in its run."""

    def __init__(self, stream: StreamSpec) -> None:
        self.stream = stream
        self.next_epoch = stream.next_epoch
        # The epochs that it had open when the service was restarted, and has yet to go on with.
        self.reopening = {number for number, history in stream.history.items() if history.open}
        self.run: Run | None = None
        self.waiting = False  # It wants to read, and waits for its run to form.
        self.gone = False  # Its session has ended.
        self.error: DsrunError | None = None  # Why its run can't form.

    def matches(self, member: Member) -> bool:
        """Whether the two could be ranks of one run."""
        own, other = self.stream, member.stream
        if own.run_id and other.run_id and own.run_id != other.run_id:
            return False
        mine = own.job, own.pipeline, own.size, own.dispatcher, own.resumes
        return mine == (other.job, other.pipeline, other.size, other.dispatcher, other.resumes)


@dataclasses.dataclass(eq=False)
class Run:
    """The ranks that share one stream. To a worker it is one job, with one runner."""

    members: list[Member]  # By rank.
    seeds: Seeds
    id: str = dataclasses.field(default_factory=lambda: secrets.token_hex(8))
    # Which worker has cached which positions of the input, for each place where that is divided.
    cached_splits: dict[int, CachedSplits] = dataclasses.field(default_factory=dict)

    @property
    def is_deserted(self) -> bool:
        """Whether all of its ranks have left."""
        return all(member.gone for member in self.members)


class Rendezvous:
    """Keeps the members that have no run yet. A run forms when one of them starts to read."""

    def __init__(self) -> None:
        self._members: list[Member] = []
        self._vacancies: list[Member] = []  # Members that have left a run without reading.
        self._with_partners: list[Run] = []  # The runs that have partners, or may get some.

    def add(self, member: Member) -> None:
        """Let a member wait for a run, or take the place that its process has left in one."""
        own = member.stream
        for former in self._vacancies:
            is_same_process = former.stream.origin[:3] == own.origin[:3]
            is_same_rank = is_same_process and former.stream.rank == own.rank
            if is_same_rank and former.matches(member) and former.run:
                self._vacancies.remove(former)
                former.run.members[own.rank], member.run = member, former.run
                return
        self._members.append(member)

    def remove(self, member: Member) -> None:
        """Mark a member as gone, and forget the runs that nobody is left in."""
        member.gone = True
        if member in self._members:
            self._members.remove(member)
        elif member.run and not member.next_epoch:
            # It was picked, and then dropped unread: the same process may be about to send it anew.
            self._vacancies.append(member)
        self._with_partners = [run for run in self._with_partners if not run.is_deserted]
        self._vacancies = [
            former for former in self._vacancies if former.run and not former.run.is_deserted
        ]

    def gather(self, member: Member) -> bool:
        """Form the member's run if all of its ranks are here, and return whether it has one.

        Raises if the run can never form.
        """
        if member.run is None and member.error is None:
            chosen = self._choose(member)
            if len(chosen) == member.stream.size:
                self._form([chosen[rank] for rank in range(member.stream.size)])
            # Only within a known launch is it certain that no other rank will come.
            elif member.stream.job:
                self._fail_if_stuck(member, set(chosen))
        if member.error is not None:
            raise member.error
        return member.run is not None

    def _choose(self, member: Member) -> dict[int, Member]:
        """The best member to share a run with this one, for each rank that has any.

        Several jobs may send the same pipeline at once, so the one with the closest origin wins.
        """

        def closeness(other: Member) -> tuple[bool, ...]:
            same_host, same_parent, same_process, same_call = (
                a == b for a, b in zip(member.stream.origin, other.stream.origin)
            )
            return (
                other.stream.run_id == member.stream.run_id,
                same_host and same_process,
                same_host and same_parent,
                same_call,
                other.waiting,
            )

        # The closest come last, and so overwrite the others in the dict.
        candidates = sorted(filter(member.matches, self._members), key=closeness)
        return {**{other.stream.rank: other for other in candidates}, member.stream.rank: member}

    def _form(self, members: list[Member]) -> None:
        """Make a run of these members, or give each of them the error that prevents it."""
        error = _disagreement(members)
        # After a restart, the seeds must be those of a rank that was in the run before.
        first = next((member for member in members if member.stream.run_id), members[0])
        partners = self._partners_of(members[0])
        if partners and not first.stream.is_ordered:
            error = error or ConfigError(
                "Two processes of this launch give the same rank, and only an ordered stream can "
                "give them the same elements. Pass ordered=True with the default processing_mode, "
                "or give groups that have nothing to do with each other their own job_name."
            )
        run = None if error else Run(members, partners.seeds if partners else first.stream.seeds)
        if run and first.stream.has_partners:
            self._with_partners.append(run)
        for member in members:
            self._members.remove(member)
            member.run, member.error = run, error

    def _partners_of(self, first: Member) -> Run | None:
        """A run whose ranks made the same call in other processes of the same launch."""
        if not first.stream.has_partners:
            return None
        *process, call = first.stream.origin
        for run in self._with_partners:
            *other_process, other_call = run.members[0].stream.origin
            if first.matches(run.members[0]) and process != other_process and call == other_call:
                return run
        return None

    def _in_missing_ranks(self, member: Member, present: set[int]) -> list[Member]:
        """The members of the same launch that have a missing rank, but sent something else."""
        same_job = [other for other in self._members if other.stream.job == member.stream.job]
        return [other for other in same_job if other.stream.rank not in present]

    def _is_stuck(self, member: Member) -> bool:
        """Whether a member waits to read, and a rank of its run is missing."""
        return member.waiting and len(self._choose(member)) < member.stream.size

    def _fail_if_stuck(self, member: Member, present: set[int]) -> None:
        """Fail the members at once if each missing rank is itself waiting for another run.

        None of those runs can then form, so there is no point in waiting for the timeout.
        """
        stuck = list(filter(self._is_stuck, self._in_missing_ranks(member, present)))
        if present | {other.stream.rank for other in stuck} >= set(range(member.stream.size)):
            error = _mismatch(member, stuck)
            for failed in [member, *stuck]:
                failed.error = error

    def explain_absence(self, member: Member, waited_s: float) -> DsrunError:
        """The error for a member whose run has not formed in time.

        If missing ranks have sent something else and are waiting too, they are given the same
        explanation.
        """
        present = set(self._choose(member))
        absent = [str(rank) for rank in range(member.stream.size) if rank not in present]
        missing = ", ".join(absent[:20]) + (", ..." if len(absent) > 20 else "")
        message = (
            f"Rank {member.stream.rank} of {member.stream.size} waited {waited_s:g} s for rank "
            f"{missing} to send the same pipeline with reuse_dataset=True. "
        )
        others = self._in_missing_ranks(member, present)
        if others and (mismatch := _mismatch(member, others)):
            for other in others:  # They would time out a moment later, and find nobody to name.
                if self._is_stuck(other):
                    other.error = mismatch
            return type(mismatch)(message + str(mismatch))
        return ServiceUnavailableError(
            message + "Make that call on every rank, or give ranks more time with --timeout."
        )


def _mismatch(member: Member, others: list[Member]) -> DsrunError | None:
    """The error that says how another's stream differs from the member's, if any does."""
    own, streams = member.stream, [other.stream for other in others]
    for other in streams:
        if other.pipeline == own.pipeline and other.size != own.size:
            return ConfigError(
                f"The ranks disagree on size: rank {own.rank} says {own.size} and rank "
                f"{other.rank} says {other.size}. Pass the same size on every rank."
            )
    for other in streams:
        if other.pipeline == own.pipeline and other.resumes != own.resumes:
            return ConfigError(
                f"Rank {own.rank} resumes {own.resumes or 'nothing'}, and rank {other.rank} "
                f"{other.resumes or 'nothing'}. Give load_state_dict the list of all ranks' states "
                "on every rank."
            )
    for other in streams:
        if other.size == own.size:
            return PipelineError(
                f"Ranks {own.rank} and {other.rank} sent different pipelines or options. Ranks "
                "that share a stream must all send the whole dataset: don't shard it by rank, or "
                "leave out reuse_dataset=True."
            )
    return None


def _disagreement(members: list[Member]) -> DsrunError | None:
    """The error for ranks that sent the same pipeline with conflicting settings, if they did."""
    if any(member.stream.shards != members[0].stream.shards for member in members):
        return PipelineError(
            "This pipeline is sharded by rank with shard(), and reuse_dataset=True would divide it "
            "again, so most of the data would be lost. Remove shard(), or reuse_dataset=True."
        )
    if any(member.stream.lockstep != members[0].stream.lockstep for member in members):
        return ConfigError("The ranks disagree on round_robin. Pass the same value on every rank.")
    if len({member.stream.is_ordered for member in members}) > 1:
        return ConfigError(
            "Only some of the ranks' streams are ordered. Pass the same `ordered` on every rank, "
            "and set seeds on all or on none."
        )
    if any(member.stream.cycles != members[0].stream.cycles for member in members):
        return PipelineError(
            "The ranks' pipelines have other orders, because interleave's cycle_length differs. By "
            "default it is the host's number of cores, so set it."
        )
    return None
