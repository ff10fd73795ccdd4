"""Asks the agents and the witnesses on a host who has made connections from there."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Union

from dsrun.coordinator.changes import Changes
from dsrun.coordinator.registry import Registry
from dsrun.coordinator.sessions import Peer
from dsrun.net import network
from dsrun.net.messages import Handler
from dsrun.net.messages.access import AwaitInquiries, Caller, User

_ANSWER_S = 3.0

_Asked = Union[int, Peer]  # An agent's rank, or a witness.


@dataclasses.dataclass
class _Inquiry:
    """The callers as each of those who have yet to answer knows them, and the users so far."""

    unanswered: dict[_Asked, list[Caller]]
    users: list[list[User]]
    done: asyncio.Event = dataclasses.field(default_factory=asyncio.Event)


class Inquiries:
    """A question travels with an agent's orders or a witness's poll, its answer with the next."""

    def __init__(self, registry: Registry, changes: Changes) -> None:
        self._registry, self._changes = registry, changes
        self._numbers = itertools.count()
        self._open: dict[int, _Inquiry] = {}
        # The addresses that each speaks for: as the service sees them, and as their host does.
        self._witnesses: dict[Peer, dict[str, str]] = {}

    def handlers(self) -> list[Handler]:
        return [AwaitInquiries.handled_by(self._await_inquiries)]

    async def users_of(self, host: str, waiting: Sequence[Caller]) -> list[list[User]] | None:
        """Each caller's user, as each host with that address tells. None if there is no such."""
        agents = sorted(self._registry.agents.values(), key=lambda agent: agent.heard_at)
        ranks = {a.about.network: a.rank for a in agents if host in a.about.addresses}
        asked: dict[_Asked, list[Caller]] = {rank: list(waiting) for rank in ranks.values()}
        for peer, hosts in self._witnesses.items():
            if host in hosts:
                asked[peer] = [Caller((hosts[host], c.source[1]), c.target) for c in waiting]
        if not asked:
            return None
        number = next(self._numbers)
        inquiry = self._open[number] = _Inquiry(asked, [[] for _ in waiting])
        self._changes.fire()
        try:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(inquiry.done.wait(), _ANSWER_S)
            return inquiry.users
        finally:
            del self._open[number]

    def questions_for(self, asked: _Asked) -> dict[int, list[Caller]]:
        return {
            n: one.unanswered[asked] for n, one in self._open.items() if asked in one.unanswered
        }

    def take(self, asked: _Asked, answers: Mapping[int, list[User | None]]) -> None:
        for number in self.questions_for(asked).keys() & answers.keys():
            inquiry = self._open[number]
            del inquiry.unanswered[asked]
            for users, user in zip(inquiry.users, answers[number]):
                users += filter(None, [user])
            if all(inquiry.users) or not inquiry.unanswered:
                inquiry.done.set()

    async def _await_inquiries(self, peer: Peer, poll: AwaitInquiries) -> dict[int, list[Caller]]:
        if peer not in self._witnesses:
            peer.on_close(lambda: self._witnesses.pop(peer, None))
        self._witnesses[peer] = hosts = {host: host for host in map(network.plain, poll.hosts)}
        # Behind NAT that keeps ports, those tell its connections from its neighbours'.
        if poll.source and poll.source[1] == peer.port:
            hosts[peer.host] = network.plain(poll.source[0])
        self.take(peer, poll.answers)
        await self._changes.until(lambda: bool(self.questions_for(peer)), poll.wait_s)
        return self.questions_for(peer)
