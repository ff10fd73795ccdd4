"""Who belongs to a service: its agents, and the servers that they have started."""

from __future__ import annotations

import collections
from dataclasses import dataclass
from typing import Any

from dsrun.errors import ConfigError
from dsrun.protocol.spawning import DISPATCHER


@dataclass(frozen=True)
class Member:
    """An agent. `group` is the index of its worker's dispatcher."""

    rank: int
    group: int
    host: str
    pid: int


class Roster:
    def __init__(self, dispatchers: int, workers_per_dispatcher: int) -> None:
        self._groups = dispatchers
        self._group_size = workers_per_dispatcher
        self._size = dispatchers * workers_per_dispatcher
        self._members: dict[int, Member] = {}
        self._dispatchers: dict[int, dict[str, Any]] = {}
        self._workers: dict[int, dict[str, Any]] = {}

    def add(self, rank: int | None, host: str, pid: int) -> Member:
        """Enrol a rank. None is an extra worker, which goes to the group with the fewest."""
        if rank is None:
            extras = [member for member in self._members.values() if member.rank >= self._size]
            counts = collections.Counter(member.group for member in extras)
            rank, group = self._size + len(extras), min(range(self._groups), key=counts.__getitem__)
        elif not 0 <= rank < self._size:
            raise ConfigError(f"Rank {rank} is outside this service, which has {self._size} ranks.")
        elif rank in self._members:
            first = self._members[rank]
            raise ConfigError(
                f"This service already has a rank {rank} (pid {first.pid} on {first.host}). "
                "Give each job a config path of its own."
            )
        else:
            group = rank // self._group_size
        self._members[rank] = Member(rank, group, host, pid)
        return self._members[rank]

    def member(self, rank: int) -> Member:
        return self._members[rank]

    def runs_dispatcher(self, member: Member) -> bool:
        return member.rank == member.group * self._group_size

    def server_up(self, member: Member, role: str, address: str, pid: int) -> None:
        entry = {"host": member.host, "pid": pid, "state": "up", "restarts": 0}
        if role == DISPATCHER:
            self._dispatchers[member.group] = {"address": f"grpc://{address}", **entry}
        else:
            place = {"rank": member.rank, "dispatcher": member.group}
            self._workers[member.rank] = {**place, "address": address, **entry}

    def dispatcher_address(self, group: int) -> str | None:
        return self._dispatchers.get(group, {}).get("address")

    def missing_ranks(self) -> list[int]:
        """The ranks that have no worker yet."""
        return [rank for rank in range(self._size) if rank not in self._workers]

    def describe_missing(self) -> str:
        parts = [
            f"rank {rank} on {self._members[rank].host} has not started its worker"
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
