"""Asks a host's agent who has made connections from there. Only its kernel knows."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Optional

from dsrun.coordinator.changes import Changes
from dsrun.coordinator.registry import AgentInfo, Registry
from dsrun.net.messages.access import Caller, User

_ANSWER_S = 3.0

_Users = list[Optional[User]]


class Inquiries:
    """A question travels with an agent's orders, and its answer with the next poll."""

    def __init__(self, registry: Registry, changes: Changes) -> None:
        self._registry, self._changes = registry, changes
        self._numbers = itertools.count()
        self._open: dict[int, dict[int, tuple[list[Caller], asyncio.Future[_Users]]]] = {}

    async def users_of(self, host: str, waiting: Sequence[Caller]) -> list[list[User]] | None:
        """Each caller's user, as each host with that address tells. None if there is no such."""
        agents = self._registry.agents.values()
        there = [agent for agent in agents if host in agent.about.addresses]
        if not there:
            return None
        latest = {a.about.network: a for a in sorted(there, key=lambda agent: agent.heard_at)}
        answers = await asyncio.gather(*(self._ask(each, waiting) for each in latest.values()))
        return [[user for user in users if user] for users in zip(*answers)]

    async def _ask(self, agent: AgentInfo, waiting: Sequence[Caller]) -> _Users:
        own, number = self._open.setdefault(agent.rank, {}), next(self._numbers)
        own[number] = list(waiting), (answer := asyncio.get_running_loop().create_future())
        self._changes.fire()
        try:
            with contextlib.suppress(asyncio.TimeoutError):
                return await asyncio.wait_for(answer, _ANSWER_S)
            return [None] * len(waiting)
        finally:
            del own[number]
            if not own:
                del self._open[agent.rank]

    def questions_for(self, rank: int) -> dict[int, list[Caller]]:
        own = self._open.get(rank, {})
        return {number: asked for number, (asked, answer) in own.items() if not answer.done()}

    def take(self, rank: int, answers: Mapping[int, _Users]) -> None:
        for number in self.questions_for(rank).keys() & answers.keys():
            self._open[rank][number][1].set_result(answers[number])
