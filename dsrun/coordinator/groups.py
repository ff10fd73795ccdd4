"""What the coordinator tells trainers that are inside tf_data_service()."""

from __future__ import annotations

from collections.abc import Callable

from dsrun.coordinator.registry import Registry
from dsrun.coordinator.sessions import Peer
from dsrun.errors import ConfigError
from dsrun.net.messages import Handler
from dsrun.net.messages.agents import dispatcher_only
from dsrun.net.messages.trainers import NO_TENSORFLOW, AwaitGuests, GroupState, UseGroup


class Groups:
    """Knows which trainers use a dispatcher that another trainer runs, which must outlast them."""

    def __init__(self, registry: Registry, hold: Callable[[Peer], None]) -> None:
        self._hold = hold
        self._registry = registry
        self._guests: dict[Peer, int] = {}  # With the index of their dispatcher.

    def handlers(self) -> list[Handler]:
        return [UseGroup.handled_by(self._use), AwaitGuests.handled_by(self._await_guests)]

    async def _use(self, peer: Peer, use: UseGroup) -> GroupState:
        registry = self._registry
        if not registry.has_tensorflow:
            raise ConfigError(NO_TENSORFLOW)
        self._hold(peer)
        if use.guest and peer not in self._guests:
            self._guests[peer] = use.index
            peer.on_close(lambda: self._guests.pop(peer))
            peer.on_close(registry.changed.fire)
        complete = await registry.changed.until(lambda: registry.is_complete(use.index), use.wait_s)
        host = registry.agents.get(dispatcher_only(use.index))
        is_loading = host is not None and not host.is_loaded
        return GroupState(complete, registry.dispatchers.get(use.index), is_loading)

    async def _await_guests(self, peer: Peer, wait: AwaitGuests) -> int:
        await self._registry.changed.until(
            lambda: wait.index not in self._guests.values(), wait.wait_s
        )
        return list(self._guests.values()).count(wait.index)
