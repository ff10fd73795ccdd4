"""What the coordinator tells trainers that are inside tf_data_service()."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

from dsrun.coordinator.changes import Changes
from dsrun.coordinator.registry import Roster
from dsrun.coordinator.sessions import Handler, Peer


class Groups:
    def __init__(self, roster: Roster, changes: Changes, hold: Callable[[Peer], None]) -> None:
        self._hold = hold
        self._roster = roster
        self._changes = changes
        self._guests: dict[int, set[Peer]] = collections.defaultdict(set)

    def handlers(self) -> dict[str, Handler]:
        return {"group.use": self._use, "group.guests": self._await_guests}

    async def _use(self, peer: Peer, index: int, guest: bool, wait_s: float) -> dict[str, Any]:
        """Wait for a dispatcher and its workers. A guest uses one that another process runs."""
        self._hold(peer)
        if guest and peer not in self._guests[index]:
            self._guests[index].add(peer)
            peer.on_close(lambda: self._guests[index].discard(peer))
            peer.on_close(self._changes.fire)
        return {
            "complete": await self._changes.until(lambda: self._roster.is_complete(index), wait_s),
            "dispatcher": self._roster.dispatcher(index),
        }

    async def _await_guests(self, peer: Peer, index: int, wait_s: float) -> dict[str, Any]:
        await self._changes.until(lambda: not self._guests[index], wait_s)
        return {"guests": len(self._guests[index])}
