"""Clears up in TensorFlow's dispatchers after trainers and workers that have gone.

Those dispatchers serve the programs that use TensorFlow's own reader, one for each *group* of
workers. A dispatcher knows each such reader as a *client*, and gives each worker a *task* in each
job. It keeps its state in a *journal* on disk, and gets a new *incarnation* id when it starts
without that. Calls to a dispatcher block, so threads run them.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from dsrun.coordinator.registry import Registry
from dsrun.errors import DsrunError
from dsrun.net.messages.status import DispatcherInfo

if TYPE_CHECKING:
    from dsrun.net.tensorflow_rpc import DispatcherClient

_log = logging.getLogger(__name__)

# The timeout of a call. It is short because the coordinator waits for these threads when it ends,
# and the dispatcher may be frozen.
_MOST_S = 3.0
MOST_RETIRED = 1000


def _connect(registry: Registry, dispatcher: DispatcherInfo) -> DispatcherClient:
    from dsrun.net.tensorflow_rpc import DispatcherClient  # Most services never need gRPC's 20 MB.

    return DispatcherClient.of(dispatcher, registry.config, _MOST_S)


def release_soon(registry: Registry, group: int, clients: list[int]) -> None:
    """Have a group's dispatcher release these clients in the background, to end their jobs."""
    if (dispatcher := registry.dispatchers.get(group)) and clients:
        asyncio.get_running_loop().run_in_executor(None, _release, registry, dispatcher, clients)


def _release(registry: Registry, dispatcher: DispatcherInfo, clients: Iterable[int]) -> None:
    # A dispatcher that is gone holds nothing.
    with contextlib.suppress(DsrunError), _connect(registry, dispatcher) as calls:
        for client in clients:
            calls.release(client)


class RetiredWorkers:
    """The addresses of workers that have gone, on whose behalf the coordinator finishes tasks.

    A dispatcher never forgets a worker. It gives each a task in every new job, and TensorFlow's own
    readers wait for all of those tasks. Since a new job gives a task to all workers alike, it is
    enough to ask about one retired worker to learn whether the others have any. So a check usually
    costs one call, however many there are.
    """

    def __init__(self, registry: Registry) -> None:
        self.groups: dict[str, int] = {}  # The group of each address, oldest first.
        self.warning: str | None = None
        self._registry = registry
        self._unsettled: set[str] = set()  # These may have open tasks.
        self._incarnations: dict[int, str] = {}  # Of the dispatchers that know these addresses.

    def add(self, address: str, group: int) -> None:
        """Record that the worker at an address has gone, unless another has taken the address."""
        dispatcher = self._registry.dispatchers.get(group)
        is_taken = any(a.worker_address == address for a in self._registry.agents.values())
        if is_taken or not dispatcher:
            return
        self._forget_if_restarted(dispatcher)
        self.groups[address] = group
        self._unsettled.add(address)
        if len(self.groups) > MOST_RETIRED:
            self.discard(next(iter(self.groups)))
            if not self.warning:
                self.warning = (
                    f"Workers at more than {MOST_RETIRED} addresses have left, and TensorFlow's "
                    "own readers (distribute, dsrun.dds, parameter servers) may wait for them. If "
                    "you use those, start the service afresh, and with --port to reuse addresses."
                )
                _log.warning("%s", self.warning)

    def discard(self, address: str) -> None:
        """Forget an address, as when another worker is about to take it."""
        self.groups.pop(address, None)
        self._unsettled.discard(address)

    def _forget_if_restarted(self, dispatcher: DispatcherInfo) -> None:
        """Forget a group's addresses if its dispatcher has started without its journal.

        It then knows none of the former workers.
        """
        if self._incarnations.get(dispatcher.index) != dispatcher.incarnation:
            self._incarnations[dispatcher.index] = dispatcher.incarnation
            for address in self._addresses(dispatcher.index):
                self.discard(address)

    def _addresses(self, group: int) -> list[str]:
        return [address for address, own in self.groups.items() if own == group]

    async def finish_tasks(self) -> None:
        """Tell each dispatcher that the open tasks of its retired workers are done."""
        for dispatcher in list(self._registry.dispatchers.values()):
            self._forget_if_restarted(dispatcher)
            if dispatcher.state == "up" and (addresses := self._addresses(dispatcher.index)):
                with contextlib.suppress(DsrunError):  # The next round tries again.
                    await asyncio.to_thread(self._finish, dispatcher, addresses)

    def _finish(self, dispatcher: DispatcherInfo, addresses: Sequence[str]) -> None:
        """Finish the tasks of the first address, and of those others that may have any.

        If the first had a task, a job has begun, and all others have one too.
        """
        with _connect(self._registry, dispatcher) as calls:
            if calls.complete_tasks_of(addresses[0]):
                self._unsettled.update(addresses[1:])
            self._unsettled.discard(addresses[0])
            for address in addresses[1:]:
                if address in self._unsettled and address in self.groups:
                    calls.complete_tasks_of(address)
                self._unsettled.discard(address)
