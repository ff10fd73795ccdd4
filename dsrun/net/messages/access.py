"""Who may reach a service's servers without proving the key."""

from typing import Optional

from msgspec import Struct

from dsrun.net.messages import Call


class User(Struct, frozen=True):
    """A Unix user on the host whose loopback interface has the identity `network`."""

    network: str
    uid: int


class Caller(Struct):
    """A TCP connection. It has a `user` if that is known to be on the host that accepted it."""

    source: tuple[str, int]
    target: tuple[str, int]
    user: Optional[User] = None

    @property
    def host(self) -> str:
        return self.source[0]

    @property
    def label(self) -> str:
        return f"user {self.user.uid} at {self.host}" if self.user else self.host


class Introduce(Call[None]):
    """Who holds the key. A trainer on another host adds that host's addresses."""

    user: User
    hosts: list[str]


class AdmitHosts(Call[None]):
    """Vouches for the workers of the caller's strategy."""

    hosts: list[str]


class JudgeCallers(Call[list[str]]):
    """Asks why a gateway must refuse each caller. The reason is empty for one that may enter."""

    callers: list[Caller]
