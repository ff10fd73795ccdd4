"""The messages that decide who may reach a service's servers without proving the key.

TensorFlow's own readers can't prove it, so they are admitted by their Unix user. A *gateway* is the
port in front of a server, which asks the coordinator about such callers. A *witness* is a thread in
a process that holds the key, which tells the coordinator who owns a connection from its host.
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

    `user` is set if the client runs on the server's host, and its user has been looked up.
    """

    source: tuple[str, int]
    target: tuple[str, int]
    user: Optional[User] = None
    is_own_address: bool = False  # The source is one of the accepting host's own addresses.

    @property
    def host(self) -> str:
        return self.source[0]

    @property
    def label(self) -> str:
        return f"user {self.user.uid} at {self.host}" if self.user else self.host


class Greeted(Struct):
    """The login name of the service's user, and whether the client is to be a witness."""

    owner: str
    wants_witness: bool


class Introduce(Call[Greeted]):
    """A client's first call, which tells the coordinator which user holds the key."""

    user: User


class AwaitInquiries(Call[dict[int, list[Caller]]]):
    """Gives a witness's answers, and waits up to `wait_s` for further connections to look up.

    `hosts` are the addresses of the host that it speaks for. If it runs on that host, `source` is
    its own end of this connection, which the coordinator may see under a NAT's address. The reply
    has the callers of each inquiry by its number, and the next call's `answers` have their users.
    """

    hosts: list[str]
    source: Optional[tuple[str, int]]
    answers: dict[int, list[Optional[User]]]
    wait_s: float


class JudgeCallers(Call[list[str]]):
    """Asks why a gateway must refuse each caller. The reason is empty for one that may enter."""

    callers: list[Caller]
