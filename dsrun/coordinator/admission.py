"""Decides who may use a connection that can't prove the service's key.

TensorFlow's own gRPC clients and Prometheus can't. Such a *caller* gets in if the operating-system
user who made the connection has proved the key before. To learn that user, the coordinator asks the
caller's host: its agent, or a *witness*, which is a thread in any process there that holds the key.
A *gateway* is the port of an agent through which callers reach its worker or dispatcher.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Optional, Union

from dsrun.bounded import BoundedDict
from dsrun.coordinator.registry import Registry
from dsrun.coordinator.sessions import Changes, Peer
from dsrun.net import callers, network
from dsrun.net.messages import Handler
from dsrun.net.messages.access import AwaitInquiries, Caller, Greeted, Introduce, JudgeCallers, User

_log = logging.getLogger(__name__)

# Asks a host for the users of connections. None where no process there holds the key.
Inquire = Callable[[str, Sequence[Caller]], Awaitable[Optional[list[list[User]]]]]
_Asked = Union[int, Peer]  # An agent's rank, or a witness.

_ANSWER_S = 3.0
_USERS_REMEMBERED = 1 << 16

# The reasons for a refusal.
OTHER_USER = "that user has not proved the key"
OTHER_HOST = "no running process there holds the key, and --allow does not cover it"
NOT_ALLOWED = "--allow does not cover it"
FORWARDED = "a proxy, such as a service mesh's sidecar, forwards anyone from there"
PLAIN_TEXT = "with --encrypt, only the hosts of --allow may connect in plain text"


class Admissions:
    """Admits the users who have proved the key on their host, and the hosts of --allow."""

    def __init__(
        self, allow: Iterable[str], inquire: Inquire, *, keyed: bool, encrypted: bool = False
    ) -> None:
        self._allow, self._inquire = tuple(allow), inquire
        self._keyed, self._encrypted = keyed, encrypted
        self._owner = callers.this_user()
        self._users: BoundedDict[User, bool] = BoundedDict(_USERS_REMEMBERED)
        self._has_told_of_plain_text = False

    def handlers(self) -> list[Handler]:
        return [
            Introduce.handled_by(self._introduce),
            JudgeCallers.handled_by(self._judge_for_gateway),
        ]

    def _introduce(self, peer: Peer, holder: Introduce) -> Greeted:
        """Remember a user who has just proved the key, and say whether it should be a witness."""
        self._users[holder.user] = True
        is_elsewhere = holder.user.network != self._owner.network
        return Greeted(callers.user_name(), is_elsewhere and self._keyed and not self._encrypted)

    async def _judge_for_gateway(self, peer: Peer, request: JudgeCallers) -> list[str]:
        """Why each of a gateway's callers is refused, or "" for one that may enter.

        Where there is a key, a gateway asks only about TensorFlow's own gRPC.
        """
        reasons = await self.judge(request.callers)
        admitted = (caller for caller, reason in zip(request.callers, reasons) if not reason)
        far = next((caller for caller in admitted if not callers.may_be_local(caller)), None)
        if far and self._keyed and not self._has_told_of_plain_text:
            self._has_told_of_plain_text = True
            _log.warning(
                "A program on %s reads with TensorFlow's own gRPC, so its graphs and data cross "
                "the network in plain text. send_to_data_service encrypts them.",
                far.host,
            )
        return reasons

    async def check(self, caller: Caller) -> str:
        """Why a caller of the coordinator's own process must be refused, or "" if it may enter."""
        if callers.may_be_local(caller) and not network.covers(self._allow, caller.host):
            await asyncio.to_thread(callers.identify, [caller])
        return (await self.judge([caller]))[0]

    async def judge(self, waiting: Sequence[Caller]) -> list[str]:
        """Why each caller must be refused, or "" if it may enter. All come from one address."""
        if not waiting or network.covers(self._allow, host := waiting[0].host):
            return [""] * len(waiting)
        if any(map(callers.may_be_local, waiting)):
            users = [[caller.user] if caller.user else [] for caller in waiting]
        elif reason := self._reason_against(host):
            return [reason] * len(waiting)
        elif (found := await self._inquire(host, waiting)) is not None:
            users = found
        else:
            return [OTHER_HOST] * len(waiting)
        return ["" if any(map(self._is_known, some)) else OTHER_USER for some in users]

    def _reason_against(self, host: str) -> str:
        """Why nobody from this address may enter, or "" if that depends on the user."""
        if network.is_loopback(host):
            return FORWARDED
        if self._encrypted:
            return PLAIN_TEXT
        return "" if self._keyed else NOT_ALLOWED

    def _is_known(self, user: User) -> bool:
        return user == self._owner or (self._keyed and user in self._users)


@dataclasses.dataclass
class _Inquiry:
    """An open question about some callers: who has yet to answer, and the users named so far."""

    unanswered: dict[_Asked, list[Caller]]
    users: list[list[User]]
    done: asyncio.Event = dataclasses.field(default_factory=asyncio.Event)


class Inquiries:
    """Asks the agents and the witnesses on a host which users have made connections from there.

    A question travels with an agent's orders or a witness's poll, its answer with the next.
    """

    def __init__(self, registry: Registry, changes: Changes) -> None:
        self._registry, self._changes = registry, changes
        self._numbers = itertools.count()
        self._open: dict[int, _Inquiry] = {}
        # The addresses that each speaks for: as the service sees them, and as their host does.
        self._witnesses: dict[Peer, dict[str, str]] = {}

    def handlers(self) -> list[Handler]:
        return [AwaitInquiries.handled_by(self._await_inquiries)]

    async def users_of(self, host: str, waiting: Sequence[Caller]) -> list[list[User]] | None:
        """Ask all who speak for an address about these callers, and return the users named for
        each.

        Several hosts may have that address. The result is None if there is nobody to ask.
        """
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
        """The callers that an agent or a witness has yet to answer for, by the inquiry's number."""
        return {
            n: one.unanswered[asked] for n, one in self._open.items() if asked in one.unanswered
        }

    def note_answers(self, asked: _Asked, answers: Mapping[int, list[User | None]]) -> None:
        """Record answers, and end each inquiry that has a user for every caller, or all its
        answers.
        """
        for number in self.questions_for(asked).keys() & answers.keys():
            inquiry = self._open[number]
            del inquiry.unanswered[asked]
            for users, user in zip(inquiry.users, answers[number]):
                if user:
                    users.append(user)
            if all(inquiry.users) or not inquiry.unanswered:
                inquiry.done.set()

    async def _await_inquiries(self, peer: Peer, poll: AwaitInquiries) -> dict[int, list[Caller]]:
        """Serve a witness's long poll: take its answers, and wait until there are new questions."""
        if peer not in self._witnesses:
            peer.on_close(lambda: self._witnesses.pop(peer, None))
        self._witnesses[peer] = hosts = {host: host for host in map(network.plain_host, poll.hosts)}
        # If NAT has kept the witness's source port, the witness also speaks for the address that
        # the service sees. Ports then tell its host's connections from those of other hosts.
        if poll.source and poll.source[1] == peer.port:
            hosts[peer.host] = network.plain_host(poll.source[0])
        self.note_answers(peer, poll.answers)
        await self._changes.until(lambda: bool(self.questions_for(peer)), poll.wait_s)
        return self.questions_for(peer)
