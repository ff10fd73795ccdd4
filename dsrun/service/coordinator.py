"""The one place that knows a service: who is in it, whether it is ready, and why it ended."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import logging
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dsrun import logs
from dsrun.errors import DsrunError, ServiceUnavailableError
from dsrun.protocol import handoff
from dsrun.protocol.config import TfDataServiceConfig
from dsrun.service.epochs import Epochs
from dsrun.service.outcome import Outcome
from dsrun.service.roster import Member, Roster
from dsrun.service.sessions import Handler, Peer, Sessions

_log = logging.getLogger(__name__)

_AGENTS_LEAVE_S = 5.0


class Coordinator:
    """Make it, and call it, in one event loop. The caller has claimed `path`."""

    def __init__(self, config: TfDataServiceConfig, path: Path) -> None:
        self._config = config
        self._path = path
        self._roster = Roster(config.dispatchers, config.workers_per_dispatcher)
        self._state = "starting"
        self._started = time.monotonic()
        self._present: set[int] = set()
        self._changed = asyncio.Event()
        self._outcome: Outcome | None = None

    async def run(self, listener: socket.socket) -> Outcome:
        """Serve until the service has stopped and its agents have left."""
        handlers: dict[str, Handler] = {
            **Epochs(members=self.status, timeout_s=self._config.timeout).handlers(),
            "status": self._status,
            "shutdown": self._shutdown,
            "agent.register": self._register,
            "agent.orders": self._orders,
            "agent.server_up": self._server_up,
            "agent.stop": self._agent_stop,
        }
        await Sessions(self._config.key, handlers).serve(listener, until=self._life())
        assert self._outcome
        return self._outcome

    def status(self) -> dict[str, Any]:
        identity = {"state": self._state, "service_id": self._config.service_id}
        return {**identity, **self._roster.servers()}

    def stop(self, outcome: Outcome) -> None:
        """Begin to stop. The first reason is kept: later ones are its consequences."""
        if self._outcome:
            return
        self._outcome, self._state = outcome, "stopping"
        # Before any rank exits, since mpiexec may then kill this one.
        handoff.withdraw(self._path, self._config.service_id)
        if outcome.status != 1:
            event = logs.event("stopping", status=outcome.status)
            _log.info("stopping: %s", outcome.reason, extra=event)
        self._notify()

    async def _life(self) -> None:
        timeout_s = self._config.timeout
        if not await self._until(lambda: self._state != "starting", timeout_s):
            late = (
                f"The service was not ready in {timeout_s:g} s: {self._roster.describe_missing()}."
            )
            self.stop(Outcome(1, f"{late} Raise --timeout, or look for the cause with --verbose."))
        await self._until(lambda: self._state == "stopping", None)
        await self._until(lambda: not self._present, _AGENTS_LEAVE_S)

    async def _status(self, peer: Peer) -> dict[str, Any]:
        return self.status()

    async def _shutdown(self, peer: Peer) -> dict[str, Any]:
        self.stop(Outcome(0, "asked to stop"))
        return {}

    async def _register(self, peer: Peer, rank: int | None, host: str, pid: int) -> dict[str, Any]:
        if rank is None and self._outcome:
            raise ServiceUnavailableError(f"The service {self._config.service_id} is stopping.")
        member = self._roster.add(rank, host, pid)
        self._present.add(member.rank)
        peer.on_close(lambda: self._agent_left(member))
        return {"rank": member.rank, "runs_dispatcher": self._roster.runs_dispatcher(member)}

    async def _orders(
        self, peer: Peer, rank: int, known: dict[str, Any], wait_s: float = 0.0
    ) -> dict[str, Any]:
        """All that an agent must act on, as soon as it differs from what the agent knows."""
        group = self._roster.member(rank).group

        def orders() -> dict[str, Any]:
            stop = dataclasses.asdict(self._outcome) if self._outcome else None
            return {"dispatcher": self._roster.dispatcher_address(group), "stop": stop}

        await self._until(lambda: orders() != known, wait_s)
        return orders()

    async def _server_up(
        self, peer: Peer, rank: int, role: str, address: str, pid: int
    ) -> dict[str, Any]:
        self._roster.server_up(self._roster.member(rank), role, address, pid)
        if self._state == "starting" and not self._roster.missing_ranks():
            self._become_ready()
        self._notify()
        return {}

    async def _agent_stop(self, peer: Peer, status: int, reason: str) -> dict[str, Any]:
        self.stop(Outcome(status, reason))
        return {}

    def _agent_left(self, member: Member) -> None:
        self._present.discard(member.rank)
        # Trainers would wait for its worker for ever, so the service can't go on without it.
        who = f"Rank {member.rank} (pid {member.pid} on {member.host})"
        self.stop(Outcome(1, f"{who} ended without a word: it was killed, or it crashed."))
        self._notify()

    def _become_ready(self) -> None:
        servers = self._roster.servers()
        addresses = [dispatcher["address"] for dispatcher in servers["dispatchers"]]
        config = dataclasses.replace(self._config, dispatcher_addresses=addresses)
        try:
            handoff.publish(self._path, config)
        except DsrunError as error:
            self.stop(Outcome(1, str(error)))
            return
        self._state = "ready"
        count = len(servers["workers"])
        _log.info(
            "ready in %.1f s: %s, %s, config %s",
            time.monotonic() - self._started,
            " ".join(addresses),
            "1 worker" if count == 1 else f"{count} workers",
            self._path,
            extra=logs.event(
                "ready",
                service_id=config.service_id,
                addresses=addresses,
                workers=[worker["address"] for worker in servers["workers"]],
                config=str(self._path),
            ),
        )

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _until(self, condition: Callable[[], bool], timeout_s: float | None) -> bool:
        async def wait() -> None:
            while not condition():
                await self._changed.wait()

        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(wait(), timeout_s)
        return condition()
