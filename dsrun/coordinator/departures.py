"""Workers that leave a running service, or are lost to it."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable

from dsrun import logs
from dsrun.coordinator import dispatchers
from dsrun.coordinator.outcome import Outcome
from dsrun.coordinator.registry import Member, Roster
from dsrun.coordinator.streams.epochs import Epochs
from dsrun.net import routes

_log = logging.getLogger(__name__)

_RETIRE_EVERY_S = 1.0


class Departures:
    def __init__(
        self, roster: Roster, epochs: Epochs, timeout_s: float, on_change: Callable[[], None]
    ) -> None:
        self._roster = roster
        self._epochs = epochs
        self._timeout_s = timeout_s
        self._on_change = on_change
        self._deadlines: dict[int, float] = {}
        self._retiring: dict[str, asyncio.Task[None]] = {}

    def begin(self, member: Member) -> None:
        """Give a worker no new work. Trainers have the service's timeout to read what it holds."""
        loop = asyncio.get_running_loop()
        self._roster.set_state(member.rank, "leaving")
        self._epochs.excuse(self._roster.life_of(member.rank))
        self._deadlines[member.rank] = loop.time() + self._timeout_s
        loop.call_later(self._timeout_s + 0.01, self.review)
        self.review()

    def review(self) -> None:
        if self._deadlines:
            self._on_change()

    def permission(self, member: Member) -> Outcome | None:
        """The order to stop, once a leaving worker may."""
        deadline = self._deadlines.get(member.rank)
        if deadline is None:
            return None
        needed = self._epochs.need(self._roster.life_of(member.rank))
        waits = needed and asyncio.get_running_loop().time() < deadline
        return None if waits else Outcome(0, "left the service")

    def complete(self, member: Member, cause: str) -> None:
        """The agent is gone, with leave or without."""
        asked = self._deadlines.pop(member.rank, None) is not None
        life, worker = self._roster.life_of(member.rank), self._roster.worker(member.rank)
        state = "left" if asked and not self._epochs.need(life) else "lost"
        if worker and worker["state"] == "failed":
            state = "failed"  # Its agent has said why.
        elif worker and state == "left":
            _log.info("%s left", routes.label(worker))
        elif worker:
            worker["failure"] = f"Its agent {cause}."
            message = "%s was lost: its agent %s. The service goes on without it."
            event = logs.event("lost", worker=member.rank)
            _log.warning(message, routes.label(worker), cause, extra=event)
        self._epochs.worker_gone(life)
        self._roster.remove(member, state)
        if worker:
            self.retire(worker["dispatcher"], worker["address"])

    def retire(self, group: int, address: str) -> None:
        """The dispatcher gives it a task in every new job, until another takes its address."""

        async def keep_answering() -> None:
            while not self._roster.is_advertised(address):
                dispatcher = self._roster.dispatcher(group)
                if not dispatcher or dispatcher["state"] in ("failed", "lost"):
                    break
                if dispatcher["state"] == "up":
                    await asyncio.to_thread(dispatchers.retire, dispatcher, address)
                await asyncio.sleep(_RETIRE_EVERY_S)
            del self._retiring[address]

        if address not in self._retiring:
            self._retiring[address] = asyncio.create_task(keep_answering())
