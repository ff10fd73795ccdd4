"""Finds out which Unix user has made a TCP connection, from the kernel's table of sockets.

TensorFlow's own readers can't prove that they hold the service's key, so they are admitted by their
user. A *caller* is the client's end of a connection that a server has accepted.

Only the kernel of the caller's host knows its user. So a process on another host that holds the key
runs a *witness*: a thread that looks callers up whenever the coordinator, which manages the
service, asks about them. A witness lasts as long as its process and the service do.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import ipaddress
import itertools
import os
import pwd
import select
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from dsrun.errors import DsrunError
from dsrun.net import network
from dsrun.net.messages import Call, Reply
from dsrun.net.messages.access import AwaitInquiries, Caller, User

_TABLES = Path("/proc/net/tcp"), Path("/proc/net/tcp6")
_ESTABLISHED = "01"
_HANGING_UP = "04", "05"  # FIN_WAIT1 and 2. In any other state, the target has no open connection.
_MOST_TABLE_READS = 3  # A read can miss a row while other sockets come and go.
# A connection from any other loopback address is a proxy's, as one from 127.0.0.6 is Istio's.
_LOCAL_SOURCES = network.LOOPBACK, "::1"

_Address = tuple[str, int]
# A witness waits this long for questions, and then sends its host's addresses again.
_INQUIRY_WAIT_S = 5.0
_RECONNECT_S = 0.25
_running: dict[object, object] = {}  # By name, a token for each witness in this process.


def this_user() -> User:
    return User(network.identity(), os.geteuid())


def user_name() -> str:
    """This user's login name, by which it is likeliest to be known on other hosts too."""
    return _name_of(os.geteuid())


@functools.cache
def _name_of(uid: int) -> str:
    with contextlib.suppress(KeyError):
        return pwd.getpwuid(uid).pw_name
    return str(uid)


class ThisHost:
    """The `Host` that this process runs on."""

    is_here = True

    def addresses(self) -> list[str]:
        return network.all_hosts()

    def users_of(self, asked: Sequence[Caller]) -> list[User | None]:
        return users_of(asked)


def of(sock: Any) -> Caller:
    """Describes the caller of an accepted connection. Raises OSError once that has reset it."""
    source, target = (
        (network.plain_host(end[0]), end[1]) for end in (sock.getpeername(), sock.getsockname())
    )
    return Caller(source, target, None, source[0] == target[0] or network.is_own(source[0]))


def has_left(sock: socket.socket) -> bool:
    """Whether the caller has hung up, in which case it must not be let in.

    What it has sent can still be read, and `identify` may have found another user at its port.
    """
    return network.is_ready(sock, select.POLLRDHUP, 0)


def may_be_local(caller: Caller) -> bool:
    """Whether the caller's address allows that it is a process on this host, and no proxy."""
    if network.is_loopback(caller.host):
        return caller.host in _LOCAL_SOURCES
    return caller.is_own_address


def identify(callers: Sequence[Caller]) -> None:
    """Fill in the `user` of those that are on this host."""
    local = list(filter(may_be_local, callers))
    for caller, user in zip(local, users_of(local)):
        caller.user = user


def users_of(callers: Sequence[Caller]) -> list[User | None]:
    """The user behind each caller, or None where this host has no such connection.

    Where the kernel shows no sockets, every caller is taken for this user.
    """
    if callers and not can_tell_users():
        return [this_user()] * len(callers)
    uids, here = uids_of(callers), network.identity()
    return [None if uid is None else User(here, uid) for uid in uids]


@functools.cache
def can_tell_users() -> bool:
    """Whether the table of sockets names a trial connection's user. Some sandboxes show none."""
    with (
        socket.create_server((network.LOOPBACK, 0)) as listener,
        socket.create_connection(listener.getsockname()) as trial,
    ):
        return uids_of([Caller(trial.getsockname(), trial.getpeername())]) == [os.geteuid()]


def _own_rows() -> Iterator[str]:
    """Yields the lines of this host's tables of IPv4 and IPv6 sockets."""
    for path in _TABLES:
        with contextlib.suppress(OSError), path.open() as rows:
            yield from rows


def uids_of(
    callers: Sequence[Caller], rows: Callable[[], Iterable[str]] = _own_rows
) -> list[int | None]:
    """The uid that owns each caller's socket, or None. `rows` reads a host's tables of sockets."""
    uids: list[int | None] = [None] * len(callers)
    for _ in range(_MOST_TABLE_READS):
        if missing := [index for index, uid in enumerate(uids) if uid is None]:
            table = _parse_table(rows(), {callers[index].source[1] for index in missing})
            for index in missing:
                uids[index] = _owner_of(table[callers[index].source], callers[index].target)
    return uids


def _owner_of(by_target: dict[_Address, int | None], target: _Address) -> int | None:
    """Picks the owner of the connection to `target`, among those from one source address.

    Behind a Kubernetes Service, the caller knows the target by another address, so the table lacks
    `target`. The owner is then known only if all connections from that source have the same one.
    """
    found = {by_target[target]} if target in by_target else set(by_target.values())
    return found.pop() if len(found) == 1 else None


def _parse_table(
    rows: Iterable[str], ports: set[int]
) -> dict[_Address, dict[_Address, int | None]]:
    """The owners of the connections from these ports, by source and then by target.

    A socket that is hanging up shows as root's, so its owner is given as None.
    """
    wanted = {f"{port:04X}" for port in ports}
    table: dict[_Address, dict[_Address, int | None]] = collections.defaultdict(dict)
    # Fields 1, 2, 3 and 7 are the local address, the remote address, the state and the uid.
    for row in map(str.split, rows):
        if row[1][-4:] in wanted and row[3] in (_ESTABLISHED, *_HANGING_UP):
            uid = int(row[7]) if row[3] == _ESTABLISHED else None
            table[_parse_address(row[1])][_parse_address(row[2])] = uid
    return table


def _parse_address(text: str) -> _Address:
    """Decodes an address as /proc/net/tcp writes it, such as 0100007F:1F90."""
    digits, _, port = text.partition(":")
    words = [int(digits[start : start + 8], 16) for start in range(0, len(digits), 8)]
    host = ipaddress.ip_address(struct.pack(f"={len(words)}I", *words))
    return network.plain_host(str(host)), int(port, 16)


class _Session(Protocol):
    """A connection to the coordinator."""

    source: tuple[str, int]  # The address and the port of this end.

    def call(self, request: Call[Reply]) -> Reply: ...
    def close(self) -> None: ...


class Host(Protocol):
    """A host whose connections a witness can look up. It `is_here` if this process runs on it."""

    is_here: bool

    def addresses(self) -> list[str]: ...
    def users_of(self, asked: Sequence[Caller]) -> list[User | None]: ...


os.register_at_fork(after_in_child=_running.clear)


def start_witness(
    name: object, host: Host, connect: Callable[[], _Session], timeout_s: float
) -> None:
    """Starts a witness for `host`, and returns once the coordinator knows of it.

    It does nothing if one of this `name` is running. A witness that loses its session tries to
    `connect` again for `timeout_s`.
    """
    if _running.setdefault(name, token := object()) is not token:
        return
    try:
        session = connect()
        # With this the coordinator can tell which host is behind a NAT's address.
        source = session.source if host.is_here else None
        asked = session.call(AwaitInquiries(host.addresses(), source, {}, 0))
    except BaseException:
        del _running[name]
        raise

    def answer(asked: dict[int, list[Caller]]) -> None:
        """Answers the coordinator's inquiries until the session ends, and then starts over.

        `asked` has the callers of each inquiry, by the inquiry's number.
        """
        with contextlib.closing(session), contextlib.suppress(DsrunError, OSError):
            while True:
                users = iter(host.users_of([*itertools.chain(*asked.values())]) if asked else ())
                answers = {number: [next(users) for _ in some] for number, some in asked.items()}
                asked = session.call(
                    AwaitInquiries(host.addresses(), source, answers, _INQUIRY_WAIT_S)
                )
        _running.pop(name, None)
        deadline = time.monotonic() + timeout_s
        while time.monotonic() < deadline:  # The service may be started again.
            time.sleep(_RECONNECT_S)
            with contextlib.suppress(DsrunError, OSError):
                return start_witness(name, host, connect, timeout_s)

    threading.Thread(target=answer, args=[asked], name="dsrun-witness", daemon=True).start()
