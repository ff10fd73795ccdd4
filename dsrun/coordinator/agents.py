"""The coordinator's dealings with its agents: enrolment, orders, news of servers, and silence."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable
from typing import Any, Protocol

from dsrun.config.workdir import Record
from dsrun.coordinator.changes import Changes
from dsrun.coordinator.departures import Departures
from dsrun.coordinator.outcome import Outcome
from dsrun.coordinator.registry import Arrival, Member, Roster
from dsrun.coordinator.sessions import Handler, Peer
from dsrun.coordinator.streams.epochs import Answer, Epochs
from dsrun.errors import ServiceUnavailableError
from dsrun.process.spawning import DISPATCHER, WORKER

_CTRL_C = 130


class Service(Protocol):
    """The coordinator."""

    state: str
    outcome: Outcome | None
    roster: Roster
    epochs: Epochs
    departures: Departures
    changes: Changes
    record: Record

    def stop(self, outcome: Outcome) -> None: ...

    def note_progress(self, *, alters_orders: bool = True) -> None: ...


@dataclasses.dataclass
class _Line:
    member: Member
    peers: set[Peer]
    beat: dict[str, Any] = dataclasses.field(default_factory=dict)
    missed: int = 0  # Looks since its last beat.
    cause: str = "ended without a word: it was killed, or it crashed"


class Agents:
    def __init__(self, service: Service, on_relayed: Callable[[], None]) -> None:
        """`on_relayed` is called while one of TensorFlow's own readers takes data from a worker."""
        self._service = service
        self._roster = service.roster
        self._on_relayed = on_relayed
        self._lines: dict[int, _Line] = {}

    def __len__(self) -> int:
        return len(self._lines)

    def handlers(self) -> dict[str, Handler]:
        names = "register orders loaded worker_starts server_up server_down leave stop"
        return {f"agent.{name}": getattr(self, f"_{name}") for name in names.split()}

    def members(self) -> list[Member]:
        return [line.member for line in self._lines.values()]

    def beats(self) -> dict[int, dict[str, Any]]:
        """What each agent said last."""
        return {rank: line.beat for rank, line in self._lines.items()}

    def look(self, every_s: float, most_s: float) -> None:
        """Drop the agents that have been silent. Counting looks forgives a pause of this host."""
        for rank, line in self._lines.items():
            line.missed += 1
            # The others share this process, or a trainer's, which may pause.
            if line.missed * every_s > most_s and (rank > 0 or line.member.may_leave):
                line.cause = f"was silent for {most_s:g} s: its host is down, cut off or frozen"
                for peer in line.peers:
                    peer.close()

    def _line(self, rank: int) -> _Line:
        if rank not in self._lines:
            raise ServiceUnavailableError(f"The service has gone on without rank {rank}.")
        return self._lines[rank]

    async def _register(self, peer: Peer, rank: int | None, **about: Any) -> Answer:
        if rank is None:
            self._roster.check_open()
        member = self._roster.add(rank, Arrival(**about, seen_as=peer.host, reached=peer.reached))
        self._lines[member.rank] = _Line(member, {peer})
        peer.on_close(lambda: self._left(member))
        if not member.may_leave and self._roster.placement(member):  # The others waited for it.
            self._service.changes.fire()
        ports = self._service.record.ports
        return {
            "rank": member.rank,
            "group": member.group,
            "runs_dispatcher": self._roster.runs_dispatcher(member),
            "ports": {
                DISPATCHER: ports.get(f"{DISPATCHER} {member.group}"),
                WORKER: ports.get(f"{WORKER} {member.rank}"),
            },
        }

    async def _orders(
        self, peer: Peer, rank: int, known: dict[str, Any], beat: Any = None, wait_s: float = 0.0
    ) -> Answer:
        """All that an agent must act on, as soon as it differs from what the agent knows."""
        line, service = self._line(rank), self._service
        member, placement = line.member, known.get("placement")
        line.peers.add(peer)
        line.beat, line.missed, self._roster.heard_at[rank] = beat or {}, 0, time.monotonic()
        if line.beat.get("relayed"):
            self._on_relayed()

        def orders() -> dict[str, Any]:
            outcome = service.outcome or service.departures.permission(member)
            return {
                "placement": placement or self._roster.placement(member),
                "dispatcher": self._roster.dispatcher(member.group),
                "stop": outcome and dataclasses.asdict(outcome),
            }

        await service.changes.until(lambda: orders() != known, wait_s)
        return orders()

    async def _worker_starts(self, peer: Peer, rank: int, address: str) -> Answer:
        self._service.epochs.worker_gone(self._roster.life_of(rank))
        self._roster.worker_starts(rank, address)
        return {}

    async def _loaded(self, peer: Peer, rank: int) -> Answer:
        self._roster.loaded(rank)
        self._service.note_progress(alters_orders=False)
        return {}

    async def _server_up(self, peer: Peer, rank: int, **server: Any) -> Answer:
        self._roster.server_up(self._line(rank).member, **server)
        self._service.note_progress(alters_orders=server["role"] == DISPATCHER)
        return {}

    async def _server_down(self, peer: Peer, rank: int, role: str, **news: Any) -> Answer:
        entry = self._roster.server_down(self._line(rank).member, role, **news)
        if entry and role == WORKER:
            self._service.epochs.worker_gone(entry["life"])
            if news["final"]:
                self._service.departures.retire(entry["dispatcher"], entry["address"])
        self._service.note_progress()
        return {}

    def _is_dispensable(self, member: Member) -> bool:
        return member.may_leave or (member.rank > 0 and self._service.state == "ready")

    async def _leave(self, peer: Peer, rank: int) -> Answer:
        member = self._line(rank).member
        if granted := self._is_dispensable(member):
            self._service.departures.begin(member)
        return {"granted": granted}

    async def _stop(self, peer: Peer, rank: int, status: int, reason: str) -> Answer:
        line = self._lines.get(rank)
        if line and peer in line.peers and self._is_dispensable(line.member) and status != _CTRL_C:
            line.cause = "has ended"
        elif self._service.state != "ready" or (line and peer in line.peers):
            self._service.stop(Outcome(status, reason))
        return {"fatal": self._service.outcome is not None}

    def _left(self, member: Member) -> None:
        service, cause = self._service, self._lines.pop(member.rank).cause
        if self._roster.is_trainers(member):
            for rank in self._roster.workers(member.group):
                service.epochs.worker_gone(self._roster.life_of(rank))
            self._roster.disband(member)
        elif self._is_dispensable(member) and not service.outcome:
            service.departures.complete(member, cause)
        else:
            who = f"Rank {member.rank} (pid {member.arrival.pid} on {member.arrival.host})"
            service.stop(Outcome(1, f"{who} {cause}."))
        service.note_progress()
