"""Who may use a connection that can't prove the key, as TensorFlow's own and a scraper's can't."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Optional

from dsrun.bounded import BoundedDict
from dsrun.coordinator.sessions import Peer
from dsrun.net import callers, network
from dsrun.net.messages import Handler
from dsrun.net.messages.access import Caller, Greeted, Introduce, JudgeCallers, User

_log = logging.getLogger(__name__)

# Asks a host for the users of connections. None where no process there holds the key.
Inquire = Callable[[str, Sequence[Caller]], Awaitable[Optional[list[list[User]]]]]

_REMEMBERED = 1 << 16
OTHER_USER = "that user has not proved the key"
OTHER_HOST = "no running process there holds the key, and --allow does not cover it"
NOT_ALLOWED = "--allow does not cover it"
FORWARDED = "a proxy, such as a service mesh's sidecar, forwards anyone from there"
PLAIN_TEXT = "with --encrypt, only the hosts of --allow may connect in plain text"


class Admissions:
    """It admits the users who have proved the key on their host, and the hosts of --allow."""

    def __init__(
        self, allow: Iterable[str], inquire: Inquire, *, keyed: bool, encrypted: bool = False
    ) -> None:
        self._allow, self._inquire = tuple(allow), inquire
        self._keyed, self._encrypted = keyed, encrypted
        self._owner = callers.this_user()
        self._users: BoundedDict[User, bool] = BoundedDict(_REMEMBERED)
        self._has_told_of_plain_text = False

    def handlers(self) -> list[Handler]:
        return [
            Introduce.handled_by(self._introduce),
            JudgeCallers.handled_by(self._judge_for_gateway),
        ]

    def _introduce(self, peer: Peer, holder: Introduce) -> Greeted:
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
        """Like `judge`, for a connection to the coordinator's own process."""
        if callers.may_be_local(caller) and not network.covers(self._allow, caller.host):
            await asyncio.to_thread(callers.identify, [caller])
        return (await self.judge([caller]))[0]

    async def judge(self, waiting: Sequence[Caller]) -> list[str]:
        """Why each must be refused, or "". They all come from one address."""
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
        if network.is_loopback(host):
            return FORWARDED
        if self._encrypted:
            return PLAIN_TEXT
        return "" if self._keyed else NOT_ALLOWED

    def _is_known(self, user: User) -> bool:
        return user == self._owner or (self._keyed and user in self._users)
