"""Shuts other hosts out of a TensorFlow server that runs in this process.

For kernels on which net.inner_port can't guard it. Its sockets are tied to the loopback device once
they exist, which needs no root.
"""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Callable

import psutil

from dsrun.errors import DsrunError
from dsrun.net.network import is_loopback


def confine(port: int) -> None:
    """Let this process's listeners on `port` take connections from the loopback device alone."""
    listeners = [
        found.fd
        for found in psutil.Process().net_connections("tcp")
        if found.status == psutil.CONN_LISTEN and found.laddr.port == port
    ]
    if not listeners:
        raise DsrunError(f"Can't find the socket of port {port} to close it to other hosts.")
    for descriptor in listeners:
        try:
            with _copy_of(descriptor) as listener:
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
        except OSError as error:
            raise DsrunError(
                f"Can't close port {port} to other hosts: {error.strerror}. dsrun needs Linux 5.7 "
                "or later for that, or else the CAP_NET_RAW capability."
            ) from None


def drop_outsiders(port: int, is_inside: Callable[[str], bool] = is_loopback) -> None:
    """End the connections that other hosts made to `port` before it was confined."""
    for found in psutil.Process().net_connections("tcp"):
        if found.raddr and found.laddr.port == port and not is_inside(found.raddr.ip):
            with contextlib.suppress(OSError), _copy_of(found.fd) as connection:
                # gRPC may have closed the descriptor since, and reused its number.
                if connection.getpeername()[1] == found.raddr.port:
                    connection.shutdown(socket.SHUT_RDWR)


def _copy_of(descriptor: int) -> socket.socket:
    return socket.fromfd(descriptor, socket.AF_INET6, socket.SOCK_STREAM)
