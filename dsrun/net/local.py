"""Passes messages and file descriptors between one user's processes on one host."""

from __future__ import annotations

import contextlib
import os
import select
import socket
import struct
import threading
from collections.abc import Sequence
from typing import TypeVar

from dsrun.net import messages, network
from dsrun.net.inheritance import closed_on_fork
from dsrun.net.messages import Message

_M = TypeVar("_M", bound=Message)
_LENGTH = struct.Struct("I")
_CREDENTIALS = struct.Struct("iII")  # struct ucred: pid, uid and gid.
_MOST_DESCRIPTORS = 8


class LocalChannel(contextlib.AbstractContextManager["LocalChannel"]):
    """Carries typed messages over a Unix socket. Any thread may send, and one receives.

    Every failure is an OSError, and a ClosedError if the other side has gone.
    """

    def __init__(self, sock: socket.socket | int) -> None:
        self._socket = closed_on_fork(socket.socket(fileno=sock) if isinstance(sock, int) else sock)
        self._socket.settimeout(None)
        self._socket.set_inheritable(False)
        self._sending = threading.Lock()

    @staticmethod
    def pair() -> tuple[LocalChannel, LocalChannel]:
        first, second = socket.socketpair()
        return LocalChannel(first), LocalChannel(second)

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: Message, descriptors: Sequence[int] = ()) -> None:
        """Sends a message, and copies of these file descriptors with it."""
        body = messages.encode(message)
        data = _LENGTH.pack(len(body)) + body
        rights = struct.pack(f"{len(descriptors)}i", *descriptors)
        attached = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)] if descriptors else []
        with self._sending, network.as_closed():
            sent = self._socket.sendmsg([data], attached, socket.MSG_NOSIGNAL)
            if sent < len(data):
                self._socket.sendall(data[sent:], socket.MSG_NOSIGNAL)

    def receive(self, *kinds: type[_M]) -> _M:
        return self.receive_with_descriptors(*kinds)[0]

    def receive_with_descriptors(self, *kinds: type[_M]) -> tuple[_M, list[int]]:
        """The next message, which must be of these kinds, and the descriptors that came with it.

        The descriptors are missing if this process has reached its limit of open files.
        """
        with network.as_closed():
            start, descriptors, *_ = socket.recv_fds(self._socket, _LENGTH.size, _MOST_DESCRIPTORS)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        (length,) = _LENGTH.unpack(start + self._read(_LENGTH.size - len(start)))
        return messages.one_of(messages.parse(self._read(length)), *kinds), descriptors

    def _read(self, size: int) -> bytes:
        data = b""
        with network.as_closed():
            while len(data) < size:
                if not (more := self._socket.recv(size - len(data))):
                    raise network.ClosedError("it closed the connection")
                data += more
        return data

    def readable(self, timeout_s: float) -> bool:
        """Whether a message has begun to arrive, or the connection has ended."""
        return network.is_ready(self._socket, select.POLLIN, timeout_s)

    def writable(self, timeout_s: float) -> bool:
        """Whether a small message can be sent without waiting for the other side."""
        return network.is_ready(self._socket, select.POLLOUT, timeout_s)

    def shutdown(self) -> None:
        """End the connection for both sides, and so other threads' waits."""
        network.shut_down(self._socket)

    def close(self) -> None:
        """Closes this process's descriptor.

        The connection lasts while another process has a copy.
        """
        self._socket.close()

    __del__ = close

    def __exit__(self, *_: object) -> None:
        self.close()


def listen(name: str) -> socket.socket:
    """Listens on a name in Linux's abstract namespace, so that a killed process leaves no file."""
    listener = closed_on_fork(socket.socket(socket.AF_UNIX))
    listener.settimeout(None)
    listener.bind(f"\0{name}")
    listener.listen(socket.SOMAXCONN)
    return listener


def accept(listener: socket.socket) -> LocalChannel | None:
    """Accepts the next connection. If it is another user's, this closes it and returns None."""
    sock = listener.accept()[0]
    if _is_own_user(sock):
        return LocalChannel(sock)
    sock.close()
    return None


def connect(name: str) -> LocalChannel:
    """Connects to the listener of this name.

    Raises OSError if that is missing or another user's.
    """
    sock = socket.socket(socket.AF_UNIX)
    channel = LocalChannel(sock)
    sock.connect(f"\0{name}")
    if not _is_own_user(sock):
        raise ConnectionRefusedError(f"another user has the socket {name}")
    return channel


def _is_own_user(sock: socket.socket) -> bool:
    """Whether the peer runs as this user.

    An abstract address has no permissions, so both the listener and its client check this.
    """
    answer = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(answer)[1] == os.geteuid()
