"""Who belongs to a service: its agents, and the servers that they have started."""

from __future__ import annotations

import collections
import itertools
from dataclasses import dataclass
from typing import Any

from dsrun.config.service_config import TfDataServiceConfig
from dsrun.coordinator.changes import Changes
from dsrun.errors import ConfigError, ServiceUnavailableError
from dsrun.net import network
from dsrun.process.spawning import DISPATCHER


def dispatcher_only(group: int) -> int:
    """The rank of an agent that runs a group's dispatcher and no worker. It is negative."""
    return -1 - group


@dataclass(frozen=True)
class Arrival:
    """What is known of an agent when it registers."""

    host: str
    pid: int
    hosts: list[str]  # What it may advertise, likeliest first.
    machine: str  # Equal for agents that share their cores.
    seen_as: str  # The two ends of its connection to the coordinator.
    reached: str


@dataclass(frozen=True)
class Member:
    """An agent. `group` is the index of its worker's dispatcher."""

    rank: int
    group: int
    arrival: Arrival
    may_leave: bool


def _may_serve(worker: dict[str, Any]) -> bool:
    return worker["state"] in ("up", "restarting")


class Roster:
    def __init__(self, config: TfDataServiceConfig, *, by_role: bool) -> None:
        """`by_role`: a platform starts the dispatcher and each worker, and may replace workers."""
        self._groups = config.dispatchers
        self._group_size = config.workers_per_dispatcher
        self._size = self._groups * self._group_size
        self._by_role = by_role
        self._by_trainers = config.dispatcher_side == "training"
        self.version = 0  # Changes with the servers.
        self.changed = Changes()
        self.closing: str | None = None  # Why the service ends, once it does.
        self.heard_at: dict[int, float] = {}
        self._have_gathered = False
        self._serving: dict[int, dict[int, dict[str, Any]]] = {}
        self._loaded: set[int] = set()
        self._members: dict[int, Member] = {}
        self._addresses: dict[int, str] = {}
        self._dispatchers: dict[int, dict[str, Any]] = {}
        self._workers: dict[int, dict[str, Any]] = {}

    def check_open(self) -> None:
        if self.closing:
            raise ServiceUnavailableError(self.closing.rstrip(".") + ".")

    def _touch(self) -> None:
        self.version += 1
        self._serving.clear()
        self.changed.fire()

    def add(self, rank: int | None, arrival: Arrival) -> Member:
        """Enrol a rank. None is an extra worker, which goes to the group with the fewest."""
        if rank is None:
            taken = self._members if self._by_role else {*range(self._size), *self._workers}
            rank = next(r for r in itertools.count() if r not in taken and r not in self._members)
        elif rank in self._members:
            first = self._members[rank].arrival
            if rank < 0:
                raise ConfigError(
                    f"Dispatcher {-1 - rank} of this service is already running (pid {first.pid} "
                    f"on {first.host}). Give each training run a service of its own."
                )
            raise ConfigError(
                f"This service already has a rank {rank} (pid {first.pid} on {first.host}). "
                "Give each job a config path of its own."
            )
        elif not (self._by_role or -self._groups * self._by_trainers <= rank < self._size):
            raise ConfigError(f"Rank {rank} is outside this service, which has {self._size} ranks.")
        if rank < self._size:
            group = -1 - rank if rank < 0 else rank // self._group_size
        else:
            counts = collections.Counter(
                m.group for r, m in self._members.items() if r >= self._size
            )
            group = min(range(self._groups), key=counts.__getitem__)
        may_leave = rank >= (0 if self._by_role else self._size)
        self._members[rank] = Member(rank, group, arrival, may_leave)
        return self._members[rank]

    def remove(self, member: Member, state: str) -> None:
        del self._members[member.rank]
        self._addresses.pop(member.rank, None)
        self.set_state(member.rank, state)
        if self.runs_dispatcher(member) and member.group in self._dispatchers:
            self._dispatchers[member.group]["state"] = state

    def set_state(self, rank: int, state: str) -> None:
        if rank in self._workers:
            self._workers[rank]["state"] = state
            self._touch()

    def runs_dispatcher(self, member: Member) -> bool:
        if self._by_role or self._by_trainers:
            return member.rank < 0
        return member.rank == member.group * self._group_size

    def is_trainers(self, member: Member) -> bool:
        return self._by_trainers and member.rank < 0

    def disband(self, member: Member) -> None:
        """A trainer's dispatcher is gone. Its workers end too, and wait for the next one."""
        del self._members[member.rank]
        self._dispatchers.pop(member.group, None)
        for rank in self.workers(member.group):
            del self._workers[rank]
        self._touch()

    def is_complete(self, group: int) -> bool:
        ranks = range(group * self._group_size, (group + 1) * self._group_size)
        return group in self._dispatchers and all(rank in self._workers for rank in ranks)

    def loaded(self, rank: int) -> None:
        """An agent has imported TensorFlow."""
        self._loaded.add(rank)

    def placement(self, member: Member) -> dict[str, Any] | None:
        """What an agent advertises, and its place on its machine. None until all have arrived."""
        self._have_gathered = self._have_gathered or (
            len(self._members) >= self._size and all(r in self._members for r in range(self._size))
        )
        if not (self._by_role or self._have_gathered):
            return None
        # An address that is known to work between two of the service's hosts is the best guess.
        arrival, hosts = member.arrival, member.arrival.hosts
        tried = [arrival.seen_as]
        if network.is_loopback(arrival.seen_as):
            tried = list(dict.fromkeys(other.arrival.reached for other in self._members.values()))
        advertised = next((h for h in tried if h in hosts and not network.is_loopback(h)), hosts[0])
        peers = sorted(
            rank
            for rank, other in self._members.items()
            if other.arrival.machine == arrival.machine and rank >= 0 and not other.may_leave
        )
        share = [peers.index(member.rank), len(peers)] if member.rank in peers else None
        return {"advertise": hosts[0] if self._by_role else advertised, "share": share}

    def worker_starts(self, rank: int, address: str) -> None:
        self._addresses[rank] = address
        self.set_state(rank, "restarting")

    def server_up(self, member: Member, role: str, address: str, **facts: Any) -> None:
        """A worker's `life` changes with each start, and a dispatcher's when it starts afresh."""
        if role == DISPATCHER:
            table, key = self._dispatchers, member.group
            place = {"index": key, "address": f"grpc://{address}"}
        else:
            table, key = self._workers, member.rank
            place = {"rank": key, "dispatcher": member.group, "address": address}
        failure = table.get(key, {}).get("failure")
        table[key] = {**place, "host": member.arrival.host, "state": "up", "failure": failure}
        table[key].update(facts, agent_pid=member.arrival.pid)
        self._touch()

    def server_down(
        self, member: Member, role: str, failure: str, restarts: int, final: bool
    ) -> dict[str, Any] | None:
        entry = self.dispatcher(member.group) if role == DISPATCHER else self.worker(member.rank)
        if entry:
            entry.update(state="failed" if final else "restarting", failure=failure)
            entry.update(restarts=restarts)
            self._touch()
        if final and role != DISPATCHER:
            self._addresses.pop(member.rank, None)
        return entry

    def dispatcher(self, group: int) -> dict[str, Any] | None:
        return self._dispatchers.get(group)

    def worker(self, rank: int) -> dict[str, Any] | None:
        return self._workers.get(rank)

    def workers(self, group: int) -> dict[int, dict[str, Any]]:
        return {r: entry for r, entry in self._workers.items() if entry["dispatcher"] == group}

    def life_of(self, rank: int) -> str:
        return self._workers[rank]["life"] if rank in self._workers else ""

    def living(self, life: str) -> dict[str, Any] | None:
        return next((entry for entry in self._workers.values() if entry["life"] == life), None)

    def serving(self, group: int) -> dict[int, dict[str, Any]]:
        """The workers that are up. A group that has lost all of its own borrows the others'."""
        if group not in self._serving:
            workers = self.workers(group)
            if workers and not any(map(_may_serve, workers.values())):
                workers = self._workers
            self._serving[group] = {r: w for r, w in sorted(workers.items()) if w["state"] == "up"}
        return self._serving[group]

    def last_failure_of_all(self) -> str | None:
        """What became of a worker, once none is left that could serve again."""
        workers = list(self._workers.values())
        awaited = any(rank >= 0 and rank not in self._workers for rank in self._members)
        if awaited or any(_may_serve(w) or w["state"] == "leaving" for w in workers):
            return None
        return next((w["failure"] for w in workers if w["state"] == "failed"), None)

    def summary(self) -> str:
        counts = collections.Counter(entry["state"] for entry in self._workers.values())
        listed = ", ".join(f"{counts[state]} {state}" for state in sorted(counts, reverse=True))
        return f"workers: {listed or 'none'}."

    def is_advertised(self, address: str) -> bool:
        """Whether a present agent's worker has this address, or is about to."""
        return address in self._addresses.values()

    def missing_ranks(self) -> list[int]:
        """The ranks that have no worker yet, or are not yet waiting for a trainer's dispatcher."""
        ready = self._loaded if self._by_trainers else self._workers
        return [rank for rank in range(self._size) if rank not in ready]

    def describe_missing(self) -> str:
        parts = [
            f"rank {rank} on {self._members[rank].arrival.host} has not started its worker"
            if rank in self._members
            else f"rank {rank} has not been heard from"
            for rank in self.missing_ranks()
        ]
        return "; ".join(parts[:5]) + (f"; and {len(parts) - 5} more" if len(parts) > 5 else "")

    def servers(self) -> dict[str, list[dict[str, Any]]]:
        """The servers' part of the status document."""
        return {
            "dispatchers": [dict(entry) for _, entry in sorted(self._dispatchers.items())],
            "workers": [dict(entry) for _, entry in sorted(self._workers.items())],
        }
