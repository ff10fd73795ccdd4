"""Answers the agents, and deals with those that leave the service or are lost to it.

An *agent* is the process that runs one rank's servers: a worker, and on some ranks TensorFlow's
dispatcher. It registers, reports on those servers, and polls for its *orders*: the address to
advertise, its dispatcher, whether to stop, and questions about who has connected from its host. A
*group* is the workers of one dispatcher. An agent with a negative rank runs only a dispatcher, and
an *extra* agent is one that the service does not wait for at its start.

An *incarnation* is the id of one run of a worker, between two restarts. To *drain* a worker is to
give it no new work, while trainers read what it holds. A *retired* address is that of a worker
which has gone, and which TensorFlow's dispatcher must be kept from waiting for.
"""

from __future__ import annotations

import dataclasses
import logging
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from dsrun import logs
from dsrun.coordinator.registry import AgentInfo
from dsrun.coordinator.sessions import Peer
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

if TYPE_CHECKING:
    from dsrun.coordinator.service_state import Coordinator

_log = logging.getLogger(__name__)

_CTRL_C = 130  # The exit status after Ctrl-C, which stops the service whichever rank gets it.


@dataclasses.dataclass
class _AgentSession:
    """An agent's connections, and what it last said over them."""

    agent: AgentInfo
    peers: set[Peer]
    heartbeat: AgentHeartbeat = dataclasses.field(default_factory=AgentHeartbeat)
    silent_s: float = 0.0
    # What the log will say of it if its session ends.
    cause: str = "ended without a word: it was killed, or it crashed"


class Agents:
    """Answers the agents' calls.

    An agent is in the service for as long as the session lasts in which it registered.
    """

    def __init__(self, service: Coordinator, on_relayed: Callable[[], None]) -> None:
        """`on_relayed` is called while one of TensorFlow's own readers takes data from a worker."""
        self._service = service
        self._registry = service.registry
        self._on_relayed = on_relayed
        self._sessions: dict[int, _AgentSession] = {}
        self.refused = 0  # How many connections all agents have turned away so far.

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
            AskToLeave.handled_by(self._ask_to_leave),
            AgentStopping.handled_by(self._stopping),
        ]

    def heartbeats(self) -> dict[int, AgentHeartbeat]:
        """The latest heartbeat of each agent, by rank."""
        return {rank: session.heartbeat for rank, session in self._sessions.items()}

    def drop_silent(self, elapsed_s: float, most_s: float) -> None:
        """End the sessions of agents that have been silent for more than `most_s`.

        `elapsed_s` is the time since the last call in which the coordinator could hear them.
        """
        for session in list(self._sessions.values()):
            session.silent_s += elapsed_s
            # An agent inside this process, or inside a trainer's, which may pause, is never
            # dropped.
            if session.silent_s > most_s and self._has_own_process(session.agent):
                session.cause = f"was silent for {most_s:g} s: its host is down, cut off or frozen"
                for peer in session.peers:
                    peer.close()

    def _session(self, rank: int) -> _AgentSession:
        if rank not in self._sessions:
            raise ServiceUnavailableError(f"The service has gone on without rank {rank}.")
        return self._sessions[rank]

    def _register(self, peer: Peer, about: Register) -> Registration:
        """Add an agent, and tell it its rank, its group and the ports to try first."""
        registry, stored = self._registry, self._service.record.ports
        # A worker that joins by itself is turned away once the service stops.
        if about.rank is None:
            registry.check_open()
        agent = registry.add(about, peer.host, peer.reached)
        self._sessions[agent.rank] = _AgentSession(agent, {peer})
        peer.on_close(lambda: self._session_ended(agent))
        # No agent learns its address until all ranks have registered. This was the last, so the
        # others' polls are woken.
        if not agent.is_extra and registry.locality_of(agent):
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
        """Serve an agent's long poll: take its heartbeat, and wait until its orders change."""
        session, service, registry = self._session(poll.rank), self._service, self._registry
        agent = session.agent
        session.peers.add(peer)
        self.refused += poll.heartbeat.refused - session.heartbeat.refused
        service.inquiries.note_answers(agent.rank, poll.answers)
        session.heartbeat, session.silent_s, agent.heard_at = poll.heartbeat, 0.0, registry.clock()
        if poll.heartbeat.relayed:
            self._on_relayed()

        def orders() -> Orders:
            return Orders(
                poll.known.locality or registry.locality_of(agent),
                registry.dispatchers.get(agent.group),
                service.outcome or service.departures.stop_order(agent),
                service.inquiries.questions_for(agent.rank),
            )

        await service.changes.until(lambda: orders() != poll.known, poll.wait_s)
        return orders()

    def _loaded(self, peer: Peer, loaded: Loaded) -> None:
        self._session(loaded.rank).agent.is_loaded = True
        self._service.note_progress(alters_orders=False)

    def _worker_starting(self, peer: Peer, starting: WorkerStarting) -> None:
        """Give up what a rank's former worker held, since a new one is about to start."""
        self._session(starting.rank).agent.worker_address = starting.address
        self._service.retired.discard(starting.address)
        self._service.epochs.worker_gone(self._registry.incarnation_of(starting.rank))
        self._registry.set_state(starting.rank, "restarting")

    def _server_up(self, peer: Peer, up: ServerUp) -> None:
        """Record that a server is up. Only a dispatcher is part of other agents' orders."""
        self._registry.server_up(self._session(up.rank).agent, up)
        self._service.note_progress(alters_orders=up.role == DISPATCHER)

    def _server_down(self, peer: Peer, down: ServerDown) -> None:
        """Record that a worker or a dispatcher has ended, and give up what a worker held."""
        self._registry.server_down(self._session(down.rank).agent, down)
        if down.role == WORKER and (worker := self._registry.workers.get(down.rank)):
            self._service.epochs.worker_gone(worker.incarnation)
            if down.final:
                self._service.retired.add(worker.address, worker.dispatcher)
        self._service.note_progress()

    def _has_own_process(self, agent: AgentInfo) -> bool:
        """Whether an agent runs neither in the coordinator's process nor in a trainer's."""
        return agent.is_extra or (agent.rank >= 0 and agent.rank != self._registry.appointment.rank)

    def _is_dispensable(self, agent: AgentInfo) -> bool:
        """Whether the service can go on without this agent.

        It can do without an extra one at any time. Once it is ready, it can do without any that has
        a process of its own.
        """
        return agent.is_extra or (self._has_own_process(agent) and self._service.state == "ready")

    def _ask_to_leave(self, peer: Peer, request: AskToLeave) -> bool:
        """Begin to drain an agent's worker if the service can do without it, and say whether so."""
        agent = self._session(request.rank).agent
        if granted := self._is_dispensable(agent):
            self._service.departures.begin(agent, is_patient=request.is_patient)
        return granted

    def _stopping(self, peer: Peer, stopping: AgentStopping) -> bool:
        """Stop the service if it can't do without an agent that ends. Returns whether it stops.

        An agent that fails before it has registered stops only a service that is not ready yet.
        """
        session = None if stopping.rank is None else self._sessions.get(stopping.rank)
        # A second process that claims a rank must not end a service that is running.
        session = session if session and peer in session.peers else None
        if session and self._is_dispensable(session.agent) and stopping.outcome.status != _CTRL_C:
            session.cause = "has ended"
        elif session or self._service.state != "ready":
            self._service.stop(stopping.outcome)
        return self._service.outcome is not None

    def _session_ended(self, agent: AgentInfo) -> None:
        """Deal with an agent that has gone: go on without its servers, or stop the service."""
        service, cause = self._service, self._sessions.pop(agent.rank).cause
        if self._registry.is_in_trainer(agent):
            for worker in self._registry.group(agent.group).values():
                service.epochs.worker_gone(worker.incarnation)
            self._registry.disband(agent)
        elif self._is_dispensable(agent) and not service.outcome:
            service.departures.complete(agent, cause)
            # The next worker of this rank must get another port. At the same address, TensorFlow's
            # dispatcher would give it no task in the jobs that are running.
            if agent.is_extra:
                service.record.ports.pop(f"{WORKER} {agent.rank}", None)
        else:
            who = f"Rank {agent.rank} (pid {agent.about.pid} on {agent.about.host})"
            service.stop(Outcome(1, f"{who} {cause}."))
        service.note_progress()


class Departures:
    """Drains the workers that ask to leave, and settles what any departed worker held."""

    def __init__(self, service: Coordinator) -> None:
        self._service = service
        self._registry, self._epochs = service.registry, service.epochs
        self._deadlines: dict[int, float] = {}  # By the rank of each worker that is leaving.

    def begin(self, agent: AgentInfo, *, is_patient: bool = False) -> None:
        """Give a worker no new work.

        Trainers have the service's timeout to read what it holds, or any time if it `is_patient`.
        """
        self._registry.set_state(agent.rank, "leaving")
        self._epochs.drain(self._registry.incarnation_of(agent.rank))
        timeout_s = math.inf if is_patient else self._registry.config.timeout
        self._deadlines[agent.rank] = self._registry.clock() + timeout_s
        self.wake_leaving()

    def wake_leaving(self) -> None:
        """Wake the polls of leaving agents, which may now be allowed to stop."""
        if self._deadlines:
            self._service.changes.fire()

    def stop_order(self, agent: AgentInfo) -> Outcome | None:
        """A leaving agent's order to stop, once its worker is not needed or its time is up."""
        deadline = self._deadlines.get(agent.rank)
        if deadline is None:
            return None
        incarnation = self._registry.incarnation_of(agent.rank)
        heartbeat = self._service.runners.heartbeats.get(incarnation)
        # A worker is needed while it holds a tf.data stream's elements, or runs a Python loader.
        needed = self._epochs.needs_worker(incarnation) or (heartbeat and heartbeat.loaders)
        waits = needed and self._registry.clock() < deadline
        return None if waits else Outcome(0, "left the service")

    def complete(self, agent: AgentInfo, cause: str) -> None:
        """Remove an agent that has gone, whether or not it had asked to leave, and log that.

        Its worker has "left" if it had asked to and held no more elements. Otherwise it is "lost",
        unless it had "failed" before.
        """
        asked = self._deadlines.pop(agent.rank, None) is not None
        incarnation = self._registry.incarnation_of(agent.rank)
        worker = self._registry.workers.get(agent.rank)
        state = "left" if asked and not self._epochs.needs_worker(incarnation) else "lost"
        if worker and worker.state == "failed":
            state = "failed"  # Its agent has said why.
        elif worker and state == "left":
            _log.info("%s left", worker.label)
        elif worker:
            worker.failure = f"Its agent {cause}."
            message = "%s was lost: its agent %s. The service goes on without it."
            _log.warning(message, worker.label, cause, extra=logs.event("lost", worker=agent.rank))
        self._epochs.worker_gone(incarnation)
        self._registry.remove(agent, state)
        # A worker that died as it started may be known to the dispatcher, and not yet to the
        # registry.
        if address := agent.worker_address or (worker and worker.address):
            self._service.retired.add(address, agent.group)
