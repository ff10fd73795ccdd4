"""Helpers for sockets: this host's addresses, listening, connecting, and noticing a peer's end."""

from __future__ import annotations

import contextlib
import errno
import ipaddress
import os
import queue
import select
import socket
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar

import psutil

from dsrun.errors import ConfigError

INTERFACE_VARIABLE = "DSRUN_NETWORK_INTERFACE"
LOOPBACK = "127.0.0.1"

# Interfaces whose names begin like this lead to a host's own containers and virtual machines.
LOCAL_BRIDGES = ("docker", "br-", "virbr", "veth", "cni", "flannel", "lxc", "podman")
_PORT_RANGE = 1000  # `listen` tries a preferred port only if it is among so many from the first.
_STAGGER_S = 0.25  # `first_that_works` waits this long before it starts the next attempt.
_OWN_FAILURES = errno.EFAULT, errno.ENOMEM, errno.ENOBUFS, errno.ETOOMANYREFS
_T = TypeVar("_T")
_R = TypeVar("_R")


class ClosedError(ConnectionError):
    """The other side has gone. Unlike any other OSError, it is no failure of this process."""


class as_closed:
    """A context for calls on a connected socket, which raises their errors as ClosedError.

    Timeouts and this process's own failures, such as a lack of memory, stay as they are.
    """

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, OSError) and error.errno not in (None, *_OWN_FAILURES):
            raise ClosedError(*error.args) from None


class Stream(Protocol):
    """A connected socket, or TLS over one."""

    def settimeout(self, value: float | None, /) -> None: ...
    def recv(self, size: int, /) -> bytes: ...
    def sendall(self, data: bytes, flags: int, /) -> None: ...


def plain_host(host: str) -> str:
    """An IP address in its usual form. A listener for both families shows ::ffff:a.b.c.d."""
    address = ipaddress.ip_address(host.partition("%")[0])
    return str(getattr(address, "ipv4_mapped", None) or address)


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(plain_host(host)).is_loopback


def covers(networks: Iterable[str], host: str) -> bool:
    """Whether the address lies in any of these networks, which are given as CIDRs."""
    address = ipaddress.ip_address(plain_host(host))
    return any(address in ipaddress.ip_network(text, strict=False) for text in networks)


def format_address(host: str, port: int) -> str:
    """The text "host:port", with brackets round an IPv6 address."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def parse_address(address: str) -> tuple[str, int]:
    """Parses "host:port", with or without a leading "grpc://"."""
    host, _, port = address.removeprefix("grpc://").rpartition(":")
    return host.strip("[]"), int(port)


def identity() -> str:
    """A name for this host, which processes share exactly if they share a loopback interface."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{os.stat('/proc/self/ns/net').st_ino}"


def all_addresses() -> list[tuple[str, str]]:
    """Lists the (interface, address) pairs of all interfaces that are up, except link-local ones.

    Those that other hosts are likeliest to reach come first. Loopback comes last, and local bridges
    before it. Among the rest, IPv4 comes first, and then an interface with a default route.
    """
    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    found = [
        (name, plain_host(entry.address))
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6) and name.partition(":")[0] in up
    ]
    routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:]]
    default = {route[0] for route in routes if route[1] == "00000000"}

    def order(pair: tuple[str, str]) -> tuple[bool, ...]:
        name, host = pair
        return is_loopback(host), name.startswith(LOCAL_BRIDGES), ":" in host, name not in default

    return sorted((p for p in found if not ipaddress.ip_address(p[1]).is_link_local), key=order)


def all_hosts() -> list[str]:
    """The addresses of `all_addresses`, without their interfaces."""
    return [host for _, host in all_addresses()]


def is_own(host: str) -> bool:
    """Whether the address is one of this host's.

    Comparing a connection's two ends is not enough: a local connection to an interface's secondary
    address comes from its primary one.
    """
    with contextlib.suppress(OSError):  # Out of descriptors, perhaps.
        return host in all_hosts()
    return False


def own_addresses(selectors: Sequence[str]) -> list[tuple[str, str]]:
    """The interfaces and addresses that this host advertises to its peers.

    They are those that `selectors`, or else DSRUN_NETWORK_INTERFACE, give by name or as a CIDR. By
    default they are all but loopback, or loopback if there is no other.
    """
    selectors = selectors or os.environ.get(INTERFACE_VARIABLE, "").replace(",", " ").split()
    found = all_addresses()
    if not selectors:
        return [pair for pair in found if not is_loopback(pair[1])] or [("lo", LOOPBACK)]
    chosen = [pair for selector in selectors for pair in found if _selects(selector, *pair)]
    if not chosen:
        raise ConfigError(
            f"--network-interface {','.join(selectors)} matches nothing on {socket.gethostname()}, "
            f"which has {', '.join(f'{name} ({host})' for name, host in found)}. "
            "A CIDR selects a network whatever each host calls its interface."
        )
    return list(dict.fromkeys(chosen))


def _selects(selector: str, name: str, host: str) -> bool:
    """Whether a selector, which is a CIDR or an interface's name, matches this interface."""
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(selector, strict=False)
    return selector == name


def source_toward(address: tuple[str, int]) -> str:
    """The address that this host's connections to a peer come from. No packet is sent."""
    family, _, _, _, target = socket.getaddrinfo(*address, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)
        return plain_host(probe.getsockname()[0])


def listen(
    hosts: Sequence[str], port: int | None, *, exactly: bool = False, preferred: int | None = None
) -> socket.socket:
    """Listens on the first free port from `port` on, or on any free port if `port` is None.

    `hosts` are the addresses that will be advertised. If they are all loopback addresses, it
    listens on loopback alone, and otherwise on every interface. With `exactly`, no later port is
    tried. `preferred` is tried first, unless there is a `port` and it is not within _PORT_RANGE
    above that.
    """
    if preferred and (not port or port <= preferred < port + _PORT_RANGE):
        with contextlib.suppress(ConfigError):
            return listen(hosts, preferred, exactly=True)
    is_private = all(map(is_loopback, hosts))
    has_both_families = not is_private and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if has_both_families else socket.AF_INET
    for number in [port or 0] if exactly or not port else range(port, 65536):
        try:
            address = (LOOPBACK if is_private else "", number)
            return socket.create_server(
                address, family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=has_both_families
            )
        except OSError as error:
            cause = os.strerror(error.errno or 0).lower()
            if error.errno != errno.EADDRINUSE:
                break
    raise ConfigError(
        f"Can't listen on port {number} of {socket.gethostname()}: {cause}. "
        "Free that port, or choose another."
    )


def tune(sock: socket.socket, timeout_s: float) -> None:
    """Makes a TCP connection send at once, and fail within about `timeout_s` of its peer's end.

    This uses keepalive probes: the first after a fifth of that time, and four in all. The peer's
    kernel answers them, so a process that only pauses keeps its connections.
    """
    step_s = min(max(1, int(timeout_s / 5)), 3600)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, step_s)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, step_s)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 4)


def is_ready(file: Any, event: int, timeout_s: float | None) -> bool:
    """Waits for a poll event or a hang-up on a socket or descriptor, and says whether one came."""
    poll = select.poll()
    poll.register(file, event)
    return bool(poll.poll(None if timeout_s is None else timeout_s * 1000))


def shut_down(sock: socket.socket, how: int = socket.SHUT_RDWR) -> None:
    """Ends a connection, if it is still open, and so wakes the threads that wait on it."""
    with contextlib.suppress(OSError):
        sock.shutdown(how)


def first_that_works(
    candidates: Sequence[_T],
    attempt: Callable[[_T], _R],
    discard: Callable[[_R], object] = lambda _: None,
) -> tuple[_T, _R]:
    """Attempts the candidates in order, and returns the first that succeeds with its result.

    A silent one does not hold up the next, which starts a moment later. Results that come too late
    go to `discard`. `attempt` must give up by itself. Where all fail, this raises the error of the
    last to do so.
    """
    if len(candidates) == 1:
        return candidates[0], attempt(candidates[0])
    outcomes: queue.SimpleQueue[tuple[_T, _R] | Exception] = queue.SimpleQueue()
    first_success = threading.Lock()

    def run(candidate: _T) -> None:
        try:
            result = attempt(candidate)
        except Exception as error:
            outcomes.put(error)
        else:
            if first_success.acquire(blocking=False):
                outcomes.put((candidate, result))
            else:
                discard(result)

    untried, failed = list(reversed(candidates)), 0
    while True:
        if untried:
            threading.Thread(target=run, args=(untried.pop(),), daemon=True).start()
        with contextlib.suppress(queue.Empty):
            outcome = outcomes.get(timeout=_STAGGER_S if untried else None)
            if not isinstance(outcome, Exception):
                return outcome
            failed += 1
            if failed == len(candidates):
                raise outcome


def receive(sock: Stream, count: int, deadline: float) -> bytes:
    """Reads exactly `count` bytes. Raises socket.timeout at the `deadline` (monotonic time)."""
    data = bytearray()
    while len(data) < count:
        sock.settimeout(max(deadline - time.monotonic(), 0.001))
        piece = sock.recv(count - len(data))
        if not piece:
            raise ClosedError("it closed the connection")
        data += piece
    return bytes(data)


def describe(error: Exception, timeout_s: float) -> str:
    """A connection's error as a phrase for a user's message."""
    if isinstance(error, socket.timeout):
        return f"no reply in {timeout_s:g} s"
    return (getattr(error, "strerror", None) or "").lower() or str(error)
