"""Brings the ranks of a training run together, for each pipeline that they share."""

from __future__ import annotations

import dataclasses
import secrets
from typing import Any

from dsrun.errors import ConfigError, DsrunError, PipelineError, ServiceUnavailableError


@dataclasses.dataclass(eq=False)
class Member:
    """One call of send_to_data_service on one rank."""

    rank: int
    size: int
    dispatcher: int
    job: str  # Tells launches apart. Empty where the ranks were started by hand.
    pipeline: str  # A fingerprint that leaves out seeds and shard indices.
    shards: list[int]
    lockstep: bool
    seeds: list[Any]
    origin: list[Any]  # Host, parent process, process, and how often it sent this pipeline before.
    divided: bool = True
    endless: bool = False
    total: int = -1  # Elements in an epoch, over all ranks. Negative where unknown.
    by_tensorflow: bool = False  # Its workers are read by TensorFlow's own reader.
    # Where it was before the service was restarted; see client.membership.
    run_id: str = ""
    next_epoch: int = 0
    past: dict[str, Any] = dataclasses.field(default_factory=dict)
    run: Run | None = None
    waiting: bool = False
    gone: bool = False
    error: DsrunError | None = None

    def __post_init__(self) -> None:
        self.reopening = {int(number) for number, past in self.past.items() if past["open"]}

    def matches(self, other: Member) -> bool:
        if self.run_id and other.run_id and self.run_id != other.run_id:
            return False
        mine = self.job, self.pipeline, self.size, self.dispatcher
        return mine == (other.job, other.pipeline, other.size, other.dispatcher)


@dataclasses.dataclass(eq=False)
class Run:
    members: list[Member]  # By rank.
    seeds: list[Any]
    id: str = dataclasses.field(default_factory=lambda: secrets.token_hex(8))
    epochs: dict[int, Any] = dataclasses.field(default_factory=dict)


class Lobby:
    """Members whose run has not formed. A run forms when one of its members starts to read."""

    def __init__(self) -> None:
        self._members: list[Member] = []
        self._vacancies: list[Member] = []

    def add(self, member: Member) -> None:
        for former in self._vacancies:
            same_rank = former.rank == member.rank and former.origin[:3] == member.origin[:3]
            if same_rank and former.matches(member) and former.run:
                self._vacancies.remove(former)
                former.run.members[member.rank], member.run = member, former.run
                return
        self._members.append(member)

    def remove(self, member: Member) -> None:
        member.gone = True
        if member in self._members:
            self._members.remove(member)
        elif member.run and not member.next_epoch:
            # It was picked, and then dropped unread: the same process may be about to send it anew.
            self._vacancies.append(member)
        self._vacancies = [
            former
            for former in self._vacancies
            if former.run and not all(other.gone for other in former.run.members)
        ]

    def gather(self, member: Member) -> bool:
        """Form the member's run if all of its ranks are here. Raises where they never can be."""
        if member.run is None and member.error is None:
            chosen = self._choose(member)
            if len(chosen) == member.size:
                self._form([chosen[rank] for rank in range(member.size)])
            elif member.job:
                self._fail_if_stuck(member, set(chosen))
        if member.error is not None:
            raise member.error
        return member.run is not None

    def _choose(self, member: Member) -> dict[int, Member]:
        def closeness(other: Member) -> tuple[bool, ...]:
            host, parent, process, sent = (a == b for a, b in zip(member.origin, other.origin))
            return (
                other.run_id == member.run_id,
                host and process,
                host and parent,
                sent,
                other.waiting,
            )

        candidates = sorted(filter(member.matches, self._members), key=closeness)
        return {**{other.rank: other for other in candidates}, member.rank: member}

    def _form(self, members: list[Member]) -> None:
        error = _disagreement(members)
        first = next((member for member in members if member.run_id), members[0])
        run = None if error else Run(members, first.seeds)
        for member in members:
            self._members.remove(member)
            member.run, member.error = run, error

    def _others(self, member: Member, present: set[int]) -> list[Member]:
        """Ranks of what looks like the same launch, that sent something else."""
        return [m for m in self._members if m.job == member.job and m.rank not in present]

    def _fail_if_stuck(self, member: Member, present: set[int]) -> None:
        """Where each missing rank waits for a run of its own, no time-out is needed to tell."""
        stuck = [
            other
            for other in self._others(member, present)
            if other.waiting and len(self._choose(other)) < other.size
        ]
        if present | {other.rank for other in stuck} >= set(range(member.size)):
            error = _mismatch(member, stuck)
            for failed in [member, *stuck]:
                failed.error = error

    def absence(self, member: Member, waited_s: float) -> DsrunError:
        """Why the member's run has not formed."""
        present = set(self._choose(member))
        missing = ", ".join(str(rank) for rank in range(member.size) if rank not in present)
        message = (
            f"Rank {member.rank} of {member.size} waited {waited_s:g} s for rank {missing} to send "
            "the same pipeline with reuse_dataset=True. "
        )
        others = self._others(member, present)
        if others and (mismatch := _mismatch(member, others)):
            for other in others:  # They would time out a moment later, and find nobody to name.
                if other.waiting and len(self._choose(other)) < other.size:
                    other.error = mismatch
            return type(mismatch)(message + str(mismatch))
        return ServiceUnavailableError(
            message + "Make that call on every rank, or give ranks more time with --timeout."
        )


def _mismatch(member: Member, others: list[Member]) -> DsrunError | None:
    for other in others:
        if other.pipeline == member.pipeline and other.size != member.size:
            return ConfigError(
                f"The ranks disagree on size: rank {member.rank} says {member.size} and rank "
                f"{other.rank} says {other.size}. Pass the same size on every rank."
            )
    for other in others:
        if other.size == member.size:
            return PipelineError(
                f"Ranks {member.rank} and {other.rank} sent different pipelines or options. Ranks "
                "that share a stream must all send the whole dataset: don't shard it by rank, or "
                "leave out reuse_dataset=True."
            )
    return None


def _disagreement(members: list[Member]) -> DsrunError | None:
    if any(member.shards != members[0].shards for member in members):
        return PipelineError(
            "This pipeline is sharded by rank with shard(), and reuse_dataset=True would divide it "
            "again, so most of the data would be lost. Remove shard(), or reuse_dataset=True."
        )
    if any(member.lockstep != members[0].lockstep for member in members):
        return ConfigError("The ranks disagree on round_robin. Pass the same value on every rank.")
    return None
