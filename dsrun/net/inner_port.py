"""Keeps everyone but the gateway off the port of a TensorFlow server.

The *gateway* is the server's public port, which checks each caller and then relays to the server's
own, inner port.

TensorFlow's servers listen on every interface, run any graph that they are sent, and have no
setting against that. But they share their port (SO_REUSEPORT) with sockets of the same user. So a
*decoy*, a listener that serves nobody, takes the port first. It has a filter that gives the server
only the connections that come from loopback and from that very port, which no other user can bind.
This takes Linux 4.6, and no root.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import secrets
import select
import socket
import struct

from dsrun.net import network

_ATTACH_REUSEPORT_CBPF = 51
_LOAD_BYTE, _LOAD_HALF, _JUMP_IF_EQUAL, _RETURN = 0x30, 0x28, 0x15, 0x06
_IP_HEADER = -0x100000  # SKF_NET_OFF, the offset at which a filter finds a packet's IP header.
_DECOY, _SERVER = 0, 1  # The filter names a socket by the order in which they began to listen.
_TRIAL_S = 5.0

UNGUARDED = (
    "does not let dsrun keep other users off its ports. That takes Linux 4.6 or later, "
    "and a /proc/net/tcp that shows who owns a socket"
)


def open_decoy() -> socket.socket:
    """Listens on a free port, for a server to share. Raises OSError where the kernel can't."""
    decoy = _wildcard_socket()
    try:
        decoy.bind(("", 0))  # Before it allows sharing, so that the port is a free one.
        decoy.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        decoy.listen()
        _attach_filter(decoy, decoy.getsockname()[1])
    except OSError:
        decoy.close()
        raise
    return decoy


def _wildcard_socket() -> socket.socket:
    """A socket of the family that gRPC listens with, since only such sockets share its port.

    gRPC takes IPv6 if it can bind ::1.
    """
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return socket.socket()
    sock = socket.socket(socket.AF_INET6)
    sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    return sock


def _attach_filter(decoy: socket.socket, port: int) -> None:
    """Has the kernel give the server what comes from `port` on loopback, and the decoy the rest."""
    # Classic BPF. Each row has the operation, the rows to skip if true and if false, and a value.
    steps = [
        (_LOAD_BYTE, 0, 0, _IP_HEADER),
        (_JUMP_IF_EQUAL, 0, 5, 0x45),  # IPv4, with no options.
        (_LOAD_BYTE, 0, 0, _IP_HEADER + 12),
        (_JUMP_IF_EQUAL, 0, 3, 127),  # The source address.
        (_LOAD_HALF, 0, 0, _IP_HEADER + 20),
        (_JUMP_IF_EQUAL, 0, 1, port),  # The source port.
        (_RETURN, 0, 0, _SERVER),
        (_RETURN, 0, 0, _DECOY),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBi", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    decoy.setsockopt(socket.SOL_SOCKET, _ATTACH_REUSEPORT_CBPF, program)


def connect(port: int) -> socket.socket:
    """Connects to the server behind a decoy, from the one port that the filter lets through.

    A server that has just ended leaves its port to anyone, but this does not reach another user who
    takes it. If that user listens on every address, the bind here fails. To listen on a single
    address, they would have to guess the random one that this connects to.
    """
    sock = socket.socket()
    try:
        sock.settimeout(None)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        sock.bind((_some_loopback_address(), port))
        sock.connect((_some_loopback_address(), port))
    except OSError:
        sock.close()
        raise
    return sock


def _some_loopback_address() -> str:
    """A random address in 127.0.0.0/8, which another user can't guess."""
    return ".".join(["127", *(str(1 + secrets.randbelow(254)) for _ in range(3))])


def catches_others(decoy: socket.socket) -> bool:
    """Whether 16 ordinary connections all go to the decoy. Without the filter, about half would."""
    address = network.LOOPBACK, decoy.getsockname()[1]
    for _ in range(16):
        with socket.create_connection(address, _TRIAL_S):
            if not network.is_ready(decoy, select.POLLIN, _TRIAL_S):
                return False
            decoy.accept()[0].close()
    return True


@functools.cache
def can_guard() -> bool:
    """Whether a decoy works on this kernel, as a trial with a stand-in server shows."""
    with contextlib.suppress(OSError), open_decoy() as decoy, _wildcard_socket() as server:
        server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        server.bind(("", port := decoy.getsockname()[1]))
        server.listen()
        with connect(port):
            return network.is_ready(server, select.POLLIN, _TRIAL_S) and catches_others(decoy)
    return False
