"""The one place that knows a service: who is in it, whether it is ready, and why it ended."""

from __future__ import annotations

import asyncio
import dataclasses
import logging
import socket
import time
from pathlib import Path
from typing import Any

from dsrun import logs
from dsrun.errors import DsrunError, ServiceUnavailableError
from dsrun.protocol import handoff, roles
from dsrun.protocol.config import TfDataServiceConfig
from dsrun.service.admission import Admissions
from dsrun.service.changes import Changes
from dsrun.service.departures import Departures
from dsrun.service.epochs import Epochs
from dsrun.service.groups import Groups
from dsrun.service.options import ServiceOptions
from dsrun.service.outcome import Outcome
from dsrun.service.roster import Arrival, Member, Roster
from dsrun.service.sessions import Handler, Peer, Sessions
from dsrun.service.sweeps import Sweeps
from dsrun.service.trainers import Trainers

_log = logging.getLogger(__name__)

_AGENTS_LEAVE_S = 5.0


class Coordinator:
    """Make it, and call it, in one event loop. The caller has claimed `path`.

    With no path, the platform starts each role and tells the trainers where the service is.
    """

    def __init__(
        self, config: TfDataServiceConfig, options: ServiceOptions, path: Path | None
    ) -> None:
        self._config = config
        self._options = options
        self._path = path
        self._roster = Roster(config, by_role=not path)
        self._admissions = Admissions(options.allow, keyed=config.key != roles.NO_KEY)
        self._state = "starting"
        self._started = time.monotonic()
        self._present: set[int] = set()
        self._changes = Changes()
        self._outcome: Outcome | None = None
        self._epochs = Epochs(self._roster, config.timeout, lambda: self._departures.review())
        self._departures: Departures = Departures(
            self._roster, self._epochs, config.timeout, self._changes.fire
        )
        handlers: dict[str, Handler] = {
            **self._epochs.handlers(),
            **Trainers(self._roster, lasting=False).handlers(),
            **Sweeps(self._epochs).handlers(),
            **Groups(self._roster, self._changes).handlers(),
            "status": self._status,
            "options": self._service_options,
            "shutdown": self._shutdown,
            "addresses": self._addresses,
            "admits": self._admits,
            "agent.register": self._register,
            "agent.orders": self._orders,
            "agent.loaded": self._loaded,
            "agent.worker_starts": self._worker_starts,
            "agent.server_up": self._server_up,
            "agent.leave": self._agent_leave,
            "agent.stop": self._agent_stop,
        }
        self._sessions = Sessions(config.key, handlers, self._admissions.proved)
        self._adopted: set[asyncio.Task[None]] = set()

    async def run(self, listener: socket.socket) -> Outcome:
        """Serve until the service has stopped and its agents have left."""
        await self._sessions.serve(listener, until=self._life())
        assert self._outcome
        return self._outcome

    def adopt(self, client: socket.socket) -> None:
        self._adopted.add(task := asyncio.create_task(self._sessions.adopt(client)))
        task.add_done_callback(self._adopted.discard)

    def status(self) -> dict[str, Any]:
        identity = {"state": self._state, "service_id": self._config.service_id}
        return {**identity, **self._roster.servers()}

    def stop(self, outcome: Outcome) -> None:
        """Begin to stop. The first reason is kept: later ones are its consequences."""
        if self._outcome:
            return
        self._outcome, self._state = outcome, "stopping"
        # Before any rank exits, since mpiexec may then kill this one.
        if self._path:
            handoff.withdraw(self._path, self._config.service_id)
        if outcome.status != 1:
            event = logs.event("stopping", status=outcome.status)
            _log.info("stopping: %s", outcome.reason, extra=event)
        self._changes.fire()

    async def _life(self) -> None:
        timeout_s = self._config.timeout if self._path else None  # A platform takes its own time.
        if not await self._changes.until(lambda: self._state != "starting", timeout_s):
            late = (
                f"The service was not ready in {timeout_s:g} s: {self._roster.describe_missing()}."
            )
            self.stop(Outcome(1, f"{late} Raise --timeout, or look for the cause with --verbose."))
        await self._changes.until(lambda: self._state == "stopping", None)
        await self._changes.until(lambda: not self._present, _AGENTS_LEAVE_S)

    async def _status(self, peer: Peer) -> dict[str, Any]:
        return self.status()

    async def _shutdown(self, peer: Peer) -> dict[str, Any]:
        self.stop(Outcome(0, "asked to stop"))
        return {}

    async def _service_options(self, peer: Peer) -> dict[str, Any]:
        return dataclasses.asdict(self._options)

    async def _addresses(self, peer: Peer, hosts: list[str]) -> dict[str, Any]:
        self._admissions.proved(*hosts)
        return {}

    async def _admits(self, peer: Peer, host: str) -> dict[str, Any]:
        return {"admitted": self._admissions.admits(host)}

    async def _register(self, peer: Peer, rank: int | None, **about: Any) -> dict[str, Any]:
        if rank is None and self._outcome:
            raise ServiceUnavailableError(f"The service {self._config.service_id} is stopping.")
        member = self._roster.add(rank, Arrival(**about, seen_as=peer.host, reached=peer.reached))
        self._present.add(member.rank)
        peer.on_close(lambda: self._agent_left(member))
        self._changes.fire()
        return {"rank": member.rank, "runs_dispatcher": self._roster.runs_dispatcher(member)}

    async def _orders(
        self, peer: Peer, rank: int, known: dict[str, Any], wait_s: float = 0.0
    ) -> dict[str, Any]:
        """All that an agent must act on, as soon as it differs from what the agent knows."""
        member, placement = self._roster.member(rank), known.get("placement")

        def orders() -> dict[str, Any]:
            outcome = self._outcome or self._departures.permission(member)
            return {
                "placement": placement or self._roster.placement(member),
                "dispatcher": self._roster.dispatcher(member.group),
                "stop": outcome and dataclasses.asdict(outcome),
            }

        await self._changes.until(lambda: orders() != known, wait_s)
        return orders()

    async def _worker_starts(self, peer: Peer, rank: int, address: str) -> dict[str, Any]:
        self._roster.worker_starts(rank, address)
        return {}

    async def _loaded(self, peer: Peer, rank: int) -> dict[str, Any]:
        self._roster.loaded(rank)
        return self._note_progress()

    async def _server_up(self, peer: Peer, rank: int, **server: Any) -> dict[str, Any]:
        self._roster.server_up(self._roster.member(rank), **server)
        return self._note_progress()

    def _note_progress(self) -> dict[str, Any]:
        if self._state == "starting" and not self._roster.missing_ranks():
            self._become_ready()
        self._changes.fire()
        return {}

    async def _agent_leave(self, peer: Peer, rank: int) -> dict[str, Any]:
        self._departures.begin(self._roster.member(rank))
        return {}

    async def _agent_stop(self, peer: Peer, status: int, reason: str) -> dict[str, Any]:
        self.stop(Outcome(status, reason))
        return {}

    def _agent_left(self, member: Member) -> None:
        self._present.discard(member.rank)
        if self._roster.is_trainers(member):
            for worker in self._roster.workers(member.group):
                self._epochs.worker_gone(worker)
            self._roster.disband(member)
        elif (
            member.may_leave or (member.rank > 0 and self._state == "ready")
        ) and not self._outcome:
            self._departures.complete(member)
        else:
            who = f"Rank {member.rank} (pid {member.arrival.pid} on {member.arrival.host})"
            self.stop(Outcome(1, f"{who} ended without a word: it was killed, or it crashed."))
        self._changes.fire()

    def _become_ready(self) -> None:
        servers = self._roster.servers()
        addresses = [dispatcher["address"] for dispatcher in servers["dispatchers"]]
        config = dataclasses.replace(self._config, dispatcher_addresses=addresses)
        try:
            if self._path:
                handoff.publish(self._path, config)
        except DsrunError as error:
            self.stop(Outcome(1, str(error)))
            return
        self._state = "ready"
        count = len(servers["workers"]) or len(self._present)
        _log.info(
            "ready in %.1f s: %s, %s%s",
            time.monotonic() - self._started,
            " ".join(addresses) or "waiting for the trainers' dispatchers",
            "1 worker" if count == 1 else f"{count} workers",
            f", config {self._path}" if self._path else "",
            extra=logs.event(
                "ready",
                service_id=config.service_id,
                addresses=addresses,
                workers=[worker["address"] for worker in servers["workers"]],
                config=str(self._path or ""),
            ),
        )
