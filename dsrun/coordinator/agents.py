"""The coordinator's answers to agents: registration, orders, server reports, and silence."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Protocol

from dsrun.config.service_options import ServiceOptions
from dsrun.config.workdir import Record
from dsrun.coordinator.changes import Changes
from dsrun.coordinator.departures import Departures
from dsrun.coordinator.dispatchers import RetiredWorkers
from dsrun.coordinator.inquiries import Inquiries
from dsrun.coordinator.registry import AgentInfo, Registry
from dsrun.coordinator.sessions import Peer
from dsrun.coordinator.streams.epochs import Epochs
from dsrun.errors import ServiceUnavailableError
from dsrun.net.messages import Handler
from dsrun.net.messages.agents import (
    DISPATCHER,
    WORKER,
    AgentHeartbeat,
    AgentStopping,
    AskToLeave,
    FindWorker,
    Loaded,
    Orders,
    Outcome,
    PollOrders,
    Register,
    Registration,
    ServerDown,
    ServerUp,
    WorkerStarting,
)

_CTRL_C = 130


class ServiceState(Protocol):
    """What the agents' handlers need of the coordinator."""

    state: str
    options: ServiceOptions
    outcome: Outcome | None
    registry: Registry
    epochs: Epochs
    departures: Departures
    retired: RetiredWorkers
    changes: Changes
    record: Record
    inquiries: Inquiries

    def stop(self, outcome: Outcome) -> None: ...
    def note_progress(self, *, alters_orders: bool = True) -> None: ...


@dataclasses.dataclass
class _AgentSession:
    """An agent's connections, and what it last said over them."""

    agent: AgentInfo
    peers: set[Peer]
    heartbeat: AgentHeartbeat = dataclasses.field(default_factory=AgentHeartbeat)
    silent_s: float = 0.0
    cause: str = "ended without a word: it was killed, or it crashed"


class Agents:
    """An agent is in the service for as long as the session lasts in which it registered."""

    def __init__(self, service: ServiceState, on_relayed: Callable[[], None]) -> None:
        """`on_relayed` is called while one of TensorFlow's own readers takes data from a worker."""
        self._service = service
        self._registry = service.registry
        self._on_relayed = on_relayed
        self._sessions: dict[int, _AgentSession] = {}
        self.refused = 0  # Connections, by all agents so far.

    def __len__(self) -> int:
        return len(self._sessions)

    def handlers(self) -> list[Handler]:
        return [
            Register.handled_by(self._register),
            PollOrders.handled_by(self._orders),
            Loaded.handled_by(self._loaded),
            WorkerStarting.handled_by(self._worker_starting),
            ServerUp.handled_by(self._server_up),
            ServerDown.handled_by(self._server_down),
            FindWorker.handled_by(lambda peer, asked: self._registry.running_at(asked.address)),
            AskToLeave.handled_by(self._leave),
            AgentStopping.handled_by(self._stopping),
        ]

    def heartbeats(self) -> dict[int, AgentHeartbeat]:
        """Each agent's latest, by rank."""
        return {rank: session.heartbeat for rank, session in self._sessions.items()}

    def drop_silent(self, elapsed_s: float, most_s: float) -> None:
        """`elapsed_s` is the time since the last call in which the coordinator could hear them."""
        for session in list(self._sessions.values()):
            session.silent_s += elapsed_s
            # The others share this process, or a trainer's, which may pause.
            if session.silent_s > most_s and self._is_apart(session.agent):
                session.cause = f"was silent for {most_s:g} s: its host is down, cut off or frozen"
                for peer in session.peers:
                    peer.close()

    def _session(self, rank: int) -> _AgentSession:
        if rank not in self._sessions:
            raise ServiceUnavailableError(f"The service has gone on without rank {rank}.")
        return self._sessions[rank]

    def _register(self, peer: Peer, about: Register) -> Registration:
        registry, stored = self._registry, self._service.record.ports
        if about.rank is None:
            registry.check_open()
        agent = registry.add(about, peer.host, peer.reached)
        self._sessions[agent.rank] = _AgentSession(agent, {peer})
        peer.on_close(lambda: self._left(agent))
        if not agent.is_extra and registry.locality_of(agent):  # The others waited for it.
            self._service.changes.fire()
        ports = {
            DISPATCHER: stored.get(f"{DISPATCHER} {agent.group}"),
            WORKER: stored.get(f"{WORKER} {agent.rank}"),
        }
        return Registration(
            agent.rank,
            agent.group,
            registry.has_tensorflow,
            agent.runs_dispatcher,
            ports,
            registry.config.service_id,
            self._service.options.no_encrypt,
        )

    async def _orders(self, peer: Peer, poll: PollOrders) -> Orders:
        session, service, registry = self._session(poll.rank), self._service, self._registry
        agent = session.agent
        session.peers.add(peer)
        self.refused += poll.heartbeat.refused - session.heartbeat.refused
        service.inquiries.take(agent.rank, poll.answers)
        session.heartbeat, session.silent_s, agent.heard_at = poll.heartbeat, 0.0, registry.clock()
        if poll.heartbeat.relayed:
            self._on_relayed()

        def orders() -> Orders:
            return Orders(
                poll.known.locality or registry.locality_of(agent),
                registry.dispatchers.get(agent.group),
                service.outcome or service.departures.permission(agent),
                service.inquiries.questions_for(agent.rank),
            )

        await service.changes.until(lambda: orders() != poll.known, poll.wait_s)
        return orders()

    def _loaded(self, peer: Peer, loaded: Loaded) -> None:
        self._session(loaded.rank).agent.is_loaded = True
        self._service.note_progress(alters_orders=False)

    def _worker_starting(self, peer: Peer, starting: WorkerStarting) -> None:
        self._session(starting.rank).agent.worker_address = starting.address
        self._service.retired.discard(starting.address)
        self._service.epochs.worker_gone(self._registry.incarnation_of(starting.rank))
        self._registry.set_state(starting.rank, "restarting")

    def _server_up(self, peer: Peer, up: ServerUp) -> None:
        self._registry.server_up(self._session(up.rank).agent, up)
        self._service.note_progress(alters_orders=up.role == DISPATCHER)

    def _server_down(self, peer: Peer, down: ServerDown) -> None:
        self._registry.server_down(self._session(down.rank).agent, down)
        if down.role == WORKER and (worker := self._registry.workers.get(down.rank)):
            self._service.epochs.worker_gone(worker.incarnation)
            if down.final:
                self._service.retired.add(worker.address, worker.dispatcher)
        self._service.note_progress()

    def _is_apart(self, agent: AgentInfo) -> bool:
        return agent.is_extra or (agent.rank >= 0 and agent.rank != self._registry.term.rank)

    def _is_dispensable(self, agent: AgentInfo) -> bool:
        return agent.is_extra or (self._is_apart(agent) and self._service.state == "ready")

    def _leave(self, peer: Peer, request: AskToLeave) -> bool:
        agent = self._session(request.rank).agent
        if granted := self._is_dispensable(agent):
            self._service.departures.begin(agent, is_patient=request.is_patient)
        return granted

    def _stopping(self, peer: Peer, stopping: AgentStopping) -> bool:
        session = None if stopping.rank is None else self._sessions.get(stopping.rank)
        # A second process that claims a rank must not end a service that is running.
        session = session if session and peer in session.peers else None
        if session and self._is_dispensable(session.agent) and stopping.outcome.status != _CTRL_C:
            session.cause = "has ended"
        elif session or self._service.state != "ready":
            self._service.stop(stopping.outcome)
        return self._service.outcome is not None

    def _left(self, agent: AgentInfo) -> None:
        service, cause = self._service, self._sessions.pop(agent.rank).cause
        if self._registry.is_in_trainer(agent):
            for worker in self._registry.group(agent.group).values():
                service.epochs.worker_gone(worker.incarnation)
            self._registry.disband(agent)
        elif self._is_dispensable(agent) and not service.outcome:
            service.departures.complete(agent, cause)
            if agent.is_extra:  # At its address, a successor would get no task in running jobs.
                service.record.ports.pop(f"{WORKER} {agent.rank}", None)
        else:
            who = f"Rank {agent.rank} (pid {agent.about.pid} on {agent.about.host})"
            service.stop(Outcome(1, f"{who} {cause}."))
        service.note_progress()
