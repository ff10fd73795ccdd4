"""Workers that leave a running service."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from typing import Any

from dsrun.protocol import routes
from dsrun.service import dispatching
from dsrun.service.epochs import Epochs
from dsrun.service.outcome import Outcome
from dsrun.service.roster import Member, Roster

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
        self._retiring: set[asyncio.Task[None]] = set()

    def begin(self, member: Member) -> None:
        """Give a worker no new work. Trainers have the service's timeout to read what it holds."""
        loop = asyncio.get_running_loop()
        self._roster.set_state(member.rank, "leaving")
        self._epochs.excuse(member.rank)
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
        waits = self._epochs.need(member.rank) and asyncio.get_running_loop().time() < deadline
        return None if waits else Outcome(0, "left the service")

    def complete(self, member: Member) -> None:
        """The agent is gone, with leave or without."""
        asked = self._deadlines.pop(member.rank, None) is not None
        state = "left" if asked and not self._epochs.need(member.rank) else "lost"
        self._epochs.worker_gone(member.rank)
        self._roster.remove(member, state)
        if worker := self._roster.worker(member.rank):
            if state == "left":
                _log.info("%s left", routes.label(worker))
            else:
                _log.warning("%s was lost; epochs that it had a part of fail", routes.label(worker))
            self._retiring.add(task := asyncio.create_task(self._retire(worker)))
            task.add_done_callback(self._retiring.discard)

    async def _retire(self, worker: dict[str, Any]) -> None:
        """The dispatcher gives it a task in every new job, until another takes its address."""
        group, address = worker["dispatcher"], worker["address"]
        dispatcher = self._roster.dispatcher(group)
        while dispatcher and not self._roster.is_advertised(address):
            await asyncio.to_thread(dispatching.retire, dispatcher, address, self._timeout_s)
            await asyncio.sleep(_RETIRE_EVERY_S)
