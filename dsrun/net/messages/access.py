"""The messages that decide who may reach a service's servers without proving the key.

TensorFlow's own readers can't prove it, so they are admitted by their Unix user. A *witness* is a
process that holds the key, and tells the coordinator who owns a connection from its host.
"""

from typing import Optional

from msgspec import Struct

from dsrun.net.messages import Call


class User(Struct, frozen=True):
    """A Unix user on the host whose loopback interface has the identity `network`."""

    network: str
    uid: int


class Caller(Struct):
    """A TCP connection that a server has accepted.

    Its `user` is set if that is on the same host.
    """

    source: tuple[str, int]
    target: tuple[str, int]
    user: Optional[User] = None
    is_own_address: bool = False  # It comes from one of the accepting host's.

    @property
    def host(self) -> str:
        return self.source[0]

    @property
    def label(self) -> str:
        return f"user {self.user.uid} at {self.host}" if self.user else self.host


class Greeted(Struct):
    """The name of the service's user, and whether the caller is to vouch for its host's users."""

    owner: str
    wants_witness: bool


class Introduce(Call[Greeted]):
    """A client's first call, which tells the coordinator which user holds the key."""

    user: User


class AwaitInquiries(Call[dict[int, list[Caller]]]):
    """Gives a witness's answers, and asks which further connections from `hosts` to look up.

    `source` is the address of its own connection, as it sees that, if it is on one of those hosts.
    """

    hosts: list[str]
    source: Optional[tuple[str, int]]
    answers: dict[int, list[Optional[User]]]
    wait_s: float


class JudgeCallers(Call[list[str]]):
    """Asks why a gateway must refuse each caller. The reason is empty for one that may enter."""

    callers: list[Caller]
