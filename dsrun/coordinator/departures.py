"""Workers that leave a running service, or are lost to it."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Mapping

from dsrun import logs
from dsrun.coordinator.dispatchers import RetiredWorkers
from dsrun.coordinator.registry import AgentInfo, Registry
from dsrun.coordinator.streams.epochs import Epochs
from dsrun.net.messages.agents import Outcome

_log = logging.getLogger(__name__)


class Departures:
    """Drains the workers that ask to leave, and settles what any departed worker held."""

    def __init__(
        self,
        registry: Registry,
        epochs: Epochs,
        retired: RetiredWorkers,
        loaders: Mapping[str, int],
        timeout_s: float,
        on_change: Callable[[], None],
    ) -> None:
        """`loaders` says how many have a runner on each incarnation."""
        self._loaders = loaders
        self._registry = registry
        self._epochs = epochs
        self._retired = retired
        self._timeout_s = timeout_s
        self._on_change = on_change
        self._deadlines: dict[int, float] = {}

    def begin(self, agent: AgentInfo, *, is_patient: bool = False) -> None:
        """Give a worker no new work. Trainers have the service's timeout to read what it holds."""
        self._registry.set_state(agent.rank, "leaving")
        self._epochs.drain(self._registry.incarnation_of(agent.rank))
        self._deadlines[agent.rank] = (
            math.inf if is_patient else self._registry.clock() + self._timeout_s
        )
        self.review()

    def review(self) -> None:
        """Wake the polls of leaving agents, which may now be allowed to stop."""
        if self._deadlines:
            self._on_change()

    def permission(self, agent: AgentInfo) -> Outcome | None:
        """The order to stop, once a leaving worker may."""
        deadline = self._deadlines.get(agent.rank)
        if deadline is None:
            return None
        incarnation = self._registry.incarnation_of(agent.rank)
        needed = self._epochs.need(incarnation) or self._loaders.get(incarnation)
        waits = needed and self._registry.clock() < deadline
        return None if waits else Outcome(0, "left the service")

    def complete(self, agent: AgentInfo, cause: str) -> None:
        """The agent is gone, whether or not it had asked to leave."""
        asked = self._deadlines.pop(agent.rank, None) is not None
        incarnation = self._registry.incarnation_of(agent.rank)
        worker = self._registry.workers.get(agent.rank)
        state = "left" if asked and not self._epochs.need(incarnation) else "lost"
        if worker and worker.state == "failed":
            state = "failed"  # Its agent has said why.
        elif worker and state == "left":
            _log.info("%s left", worker.label)
        elif worker:
            worker.failure = f"Its agent {cause}."
            message = "%s was lost: its agent %s. The service goes on without it."
            _log.warning(message, worker.label, cause, extra=logs.event("lost", worker=agent.rank))
        self._epochs.worker_gone(incarnation)
        self._registry.remove(agent, state)
        # One that died as it started may have registered with the dispatcher, and not yet here.
        if address := agent.worker_address or (worker and worker.address):
            self._retired.add(address, agent.group)
