"""The coordinator's list of a service's agents, and of the servers that they have started.

An *agent* is the process that runs one rank's servers: a worker, and on some ranks TensorFlow's
dispatcher. A *group* is the workers of one dispatcher. An *extra* agent is one that the service
does not wait for at its start. An *incarnation* is the id of one run of a server, and a *successor*
is a coordinator that has taken over from a lost one.

Normally the first rank of each group runs its dispatcher. In two cases an agent with the negative
rank `-1 - group` runs only the dispatcher instead: where a platform such as Kubernetes starts each
server by its role (`by_role`), and where the trainers run the dispatchers in their own processes.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable
from dataclasses import dataclass

from dsrun.config.service_config import TfDataServiceConfig
from dsrun.config.service_options import rank_numbers
from dsrun.coordinator.appointment import FIRST, Appointment
from dsrun.coordinator.sessions import Changes
from dsrun.errors import ConfigError
from dsrun.net import network
from dsrun.net.calls import ServiceEndedError
from dsrun.net.messages import extend
from dsrun.net.messages.agents import DISPATCHER, Locality, Register, ServerDown, ServerUp
from dsrun.net.messages.status import DispatcherInfo, ServerInfo, WorkerInfo

Clock = Callable[[], float]

# Extra workers that have gone stay in the status for a while, so that a person can see why.
DEPARTED_SHOWN, DEPARTED_SHOWN_S = 8, 600.0


@dataclass
class AgentInfo:
    """A registered agent. `group` is the index of its worker's dispatcher."""

    rank: int
    group: int
    about: Register
    seen_as: str  # Its address, as the coordinator sees it.
    reached: str  # The coordinator's address that it connected to.
    is_extra: bool  # It may come and go, whatever state the service is in.
    heard_at: float
    runs_dispatcher: bool
    is_loaded: bool = False  # It has imported the framework, so that it can start servers.
    worker_address: str | None = None  # The address that its worker has, or is about to have.


def _may_serve(worker: WorkerInfo) -> bool:
    return worker.state in ("up", "restarting")


class Registry:
    """Numbers the agents, divides them into groups, and knows the state of each server."""

    def __init__(
        self,
        config: TfDataServiceConfig,
        clock: Clock,
        *,
        by_role: bool,
        has_tensorflow: bool,
        appointment: Appointment = FIRST,
        most_workers: int | None = None,
    ) -> None:
        """With `by_role`, a platform starts each server, and may replace workers.

        `most_workers` is the largest size of an elastic service.
        """
        self.config, self.clock = config, clock
        self.has_tensorflow = has_tensorflow
        self.version = 0  # Grows with each change to a server.
        self.changed = Changes()
        self.closing: str | None = None  # Why the service ends, once it does.
        self.agents: dict[int, AgentInfo] = {}
        self.dispatchers: dict[int, DispatcherInfo] = {}  # By group.
        self.workers: dict[int, WorkerInfo] = {}  # By rank.
        self._groups = config.dispatchers
        self._group_size = config.workers_per_dispatcher
        self._size = self._groups * self._group_size  # How many workers the service starts with.
        self._by_role = by_role
        self.appointment = appointment
        # The ranks that the launcher may give out. Those of `dsrun join` come after them.
        self.launched = range(max(self._size, 0 if by_role else rank_numbers(most_workers)))
        # Under a successor: the rank that runs each group's dispatcher.
        self._dispatching = {self._group_of(appointment.rank): appointment.rank}
        self._by_trainers = config.dispatcher_side == "training"
        self._have_all_registered = appointment.is_successor
        self._usable: dict[int, dict[int, WorkerInfo]] = {}  # A cache for `usable`, by group.
        # When each extra worker left, by rank, oldest first.
        self._departed_at: dict[int, float] = {}

    def check_open(self) -> None:
        """Raise ServiceEndedError if the service has begun to stop."""
        if self.closing:
            raise ServiceEndedError(self.closing)

    def _note_change(self) -> None:
        self.version += 1
        self._usable.clear()
        self.changed.fire()

    def add(self, about: Register, seen_as: str, reached: str) -> AgentInfo:
        """Register an agent, and decide its group and whether it runs a dispatcher.

        An agent with no rank gets the lowest free one. A rank beyond those that the service starts
        with goes to the group that has the fewest such ranks.
        """
        rank = about.rank
        if rank is None:
            # A platform's workers reuse the ranks of those that have gone. Elsewhere, ranks that
            # the launcher may give out, or that the status still shows, are avoided.
            taken = self.agents if self._by_role else {*self.launched, *self.workers}
            rank = next(r for r in itertools.count() if r not in taken and r not in self.agents)
        else:
            self._check_free(rank)
        if rank < self._size or rank == self.appointment.rank:
            group = self._group_of(rank)
        else:
            counts = collections.Counter(a.group for r, a in self.agents.items() if r >= self._size)
            group = min(range(self._groups), key=counts.__getitem__)
        if self.appointment.is_successor:
            # A successor waits for no worker but its own.
            is_extra = rank >= 0 and rank != self.appointment.rank
        else:
            is_extra = rank >= (0 if self._by_role else self._size)
        dispatches = self.has_tensorflow and self._is_to_dispatch(rank, group)
        self._departed_at.pop(rank, None)
        self.agents[rank] = AgentInfo(
            rank, group, about, seen_as, reached, is_extra, self.clock(), dispatches
        )
        return self.agents[rank]

    def _group_of(self, rank: int) -> int:
        """The group of a rank that the service starts with, or of an agent with a negative rank."""
        return -1 - rank if rank < 0 else rank // self._group_size % self._groups

    def _is_to_dispatch(self, rank: int, group: int) -> bool:
        """Whether a rank is to run its group's dispatcher.

        Under a successor, the first of the launcher's ranks to register does, and this records it.
        """
        if self._by_role or self._by_trainers:
            return rank < 0
        if self.appointment.is_successor:
            return rank in self.launched and rank == self._dispatching.setdefault(group, rank)
        return rank == group * self._group_size

    def _check_free(self, rank: int) -> None:
        """Raise ConfigError if a rank is taken, or is not one of this service's."""
        if rank in self.agents:
            first = self.agents[rank].about
            if rank < 0:
                raise ConfigError(
                    f"Dispatcher {-1 - rank} of this service is already running (pid {first.pid} "
                    f"on {first.host}). Give each training run a service of its own."
                )
            raise ConfigError(
                f"This service already has a rank {rank} (pid {first.pid} on {first.host}). "
                "Give each job a config path of its own."
            )
        lowest = -self._groups if self._by_trainers else 0
        if not (self._by_role or lowest <= rank < len(self.launched)):
            raise ConfigError(f"Rank {rank} is outside this service, which has {self._size} ranks.")

    def remove(self, agent: AgentInfo, state: str) -> None:
        """Drop an agent. Its servers stay in the status, in this `state`."""
        del self.agents[agent.rank]
        self.set_state(agent.rank, state)
        if agent.runs_dispatcher and agent.group in self.dispatchers:
            self.dispatchers[agent.group].state = state
        if agent.rank >= self._size and agent.rank in self.workers:
            self._departed_at[agent.rank] = self.clock()
            self.forget_departed()

    def forget_departed(self) -> None:
        """Drop departed extra workers from the status, once they are too old or too many."""
        for rank, since in list(self._departed_at.items()):
            if len(self._departed_at) <= DEPARTED_SHOWN and self.clock() - since < DEPARTED_SHOWN_S:
                break
            del self._departed_at[rank]
            self.workers.pop(rank, None)
            self._note_change()

    def set_state(self, rank: int, state: str) -> None:
        """Set the state of a rank's worker, if it has one."""
        if rank in self.workers:
            self.workers[rank].state = state
            self._note_change()

    def is_in_trainer(self, agent: AgentInfo) -> bool:
        """Whether an agent runs a dispatcher inside a trainer's process."""
        return self._by_trainers and agent.rank < 0

    def disband(self, agent: AgentInfo) -> None:
        """Drop the agent of a trainer's dispatcher that has gone, and the workers of its group.

        Those workers end too, and their agents wait for the next trainer's dispatcher.
        """
        del self.agents[agent.rank]
        self.dispatchers.pop(agent.group, None)
        for rank in self.group(agent.group):
            del self.workers[rank]
        self._note_change()

    def is_complete(self, group: int) -> bool:
        """Whether the dispatcher is up, and the worker of each rank that the group still has."""
        ranks = [rank for rank, agent in self.agents.items() if rank >= 0 and agent.group == group]
        return bool(ranks) and group in self.dispatchers and self.workers.keys() >= set(ranks)

    def locality_of(self, agent: AgentInfo) -> Locality | None:
        """The address that an agent should advertise, and its share of its machine's cores.

        The share is the agent's index among the ranks on its machine, and their number. An extra
        agent has none. The result is None until all ranks have registered, except where a platform
        starts them.
        """
        self._have_all_registered = self._have_all_registered or (
            len(self.agents) >= self._size and all(r in self.agents for r in range(self._size))
        )
        if not (self._by_role or self._have_all_registered):
            return None
        # An address that is known to work between two of the service's hosts is the best guess.
        hosts, tried = agent.about.hosts, [agent.seen_as]
        if network.is_loopback(agent.seen_as):
            # The agent is on the coordinator's host, so it tries the addresses that others have
            # reached.
            tried = list(dict.fromkeys(other.reached for other in self.agents.values()))
        advertised = next((h for h in tried if h in hosts and not network.is_loopback(h)), hosts[0])
        peers = sorted(
            rank
            for rank, other in self.agents.items()
            if other.about.machine == agent.about.machine and rank >= 0 and not other.is_extra
        )
        share = (peers.index(agent.rank), len(peers)) if agent.rank in peers else None
        return Locality(hosts[0] if self._by_role else advertised, share)

    def server_up(self, agent: AgentInfo, up: ServerUp) -> None:
        """Record that an agent's worker or dispatcher has begun to serve."""
        former = self._server(agent, up.role)
        facts = ServerInfo(
            address=up.address,
            host=agent.about.host,
            pid=up.pid,
            agent_pid=agent.about.pid,
            restarts=up.restarts,
            failure=former.failure if former else None,
            route=up.route,
            incarnation=up.incarnation,
        )
        if up.role == DISPATCHER:
            facts.address = f"grpc://{up.address}"
            self.dispatchers[agent.group] = extend(facts, DispatcherInfo, index=agent.group)
        else:
            if former and former.incarnation == up.incarnation:
                facts.state = former.state  # It may be leaving.
            self.workers[agent.rank] = extend(
                facts, WorkerInfo, rank=agent.rank, dispatcher=agent.group
            )
        self._note_change()

    def server_down(self, agent: AgentInfo, down: ServerDown) -> None:
        """Record that an agent's worker or dispatcher has ended, for good or to be restarted."""
        if server := self._server(agent, down.role):
            server.state = "failed" if down.final else "restarting"
            server.failure, server.restarts = down.failure, down.restarts
            self._note_change()
        if down.final and down.role != DISPATCHER:
            agent.worker_address = None

    def _server(self, agent: AgentInfo, role: str) -> ServerInfo | None:
        if role == DISPATCHER:
            return self.dispatchers.get(agent.group)
        return self.workers.get(agent.rank)

    def group(self, group: int) -> dict[int, WorkerInfo]:
        """A group's workers, by rank, in whatever state."""
        return {rank: worker for rank, worker in self.workers.items() if worker.dispatcher == group}

    def incarnation_of(self, rank: int) -> str:
        """The incarnation of a rank's worker, or "" if it has none."""
        return self.workers[rank].incarnation if rank in self.workers else ""

    def find(self, incarnation: str) -> WorkerInfo | None:
        return next((w for w in self.workers.values() if w.incarnation == incarnation), None)

    def running_at(self, address: str) -> WorkerInfo | None:
        """The worker at this address, if one is up or leaving there."""
        workers = self.workers.values()
        return next((w for w in workers if w.is_running and w.address == address), None)

    def usable(self, group: int) -> dict[int, WorkerInfo]:
        """A group's workers that are up or restarting, by rank.

        A group that has lost all of its own borrows those of the other groups.
        """
        if group not in self._usable:
            workers = self.group(group)
            # A group that is only starting must not borrow. A successor does not know the lost
            # workers, so it takes an empty group to have had some.
            has_had_any = workers or (self.appointment.is_successor and not self._by_trainers)
            if has_had_any and not any(map(_may_serve, workers.values())):
                workers = self.workers
            self._usable[group] = {r: w for r, w in sorted(workers.items()) if _may_serve(w)}
        return self._usable[group]

    def serving(self, group: int) -> list[WorkerInfo]:
        """The workers that can take a group's work now."""
        return [worker for worker in self.usable(group).values() if worker.state == "up"]

    def leaving(self) -> list[WorkerInfo]:
        return [worker for worker in self.workers.values() if worker.state == "leaving"]

    def last_failure_of_all(self) -> str | None:
        """Why a worker failed, if none is left that could serve again. Otherwise None."""
        workers = self.workers.values()
        if any(_may_serve(worker) or worker.state == "leaving" for worker in workers):
            return None
        # One is yet to start.
        if any(rank >= 0 and rank not in self.workers for rank in self.agents):
            return None
        return next((worker.failure for worker in workers if worker.state == "failed"), None)

    def summary(self) -> str:
        """How many workers are in each state, for a message."""
        counts = collections.Counter(worker.state for worker in self.workers.values())
        listed = ", ".join(f"{counts[state]} {state}" for state in sorted(counts, reverse=True))
        return f"workers: {listed or 'none'}."

    def missing_ranks(self) -> list[int]:
        """The ranks that the service's start still waits for.

        Those are the ranks without a worker. Where trainers run the dispatchers, no worker can
        start before a trainer comes, so a rank only has to have imported its framework.
        """
        awaited = [self.appointment.rank] if self.appointment.is_successor else range(self._size)
        if self._by_trainers:
            loaded = {rank for rank, agent in self.agents.items() if agent.is_loaded}
            return [rank for rank in awaited if rank not in loaded]
        return [rank for rank in awaited if rank not in self.workers]

    def describe_missing(self) -> str:
        """Name the first few ranks that the start still waits for, for a message."""
        parts = [
            f"rank {rank} on {self.agents[rank].about.host} has not started its worker"
            if rank in self.agents
            else f"rank {rank} has not been heard from"
            for rank in self.missing_ranks()
        ]
        return "; ".join(parts[:5]) + (f"; and {len(parts) - 5} more" if len(parts) > 5 else "")
