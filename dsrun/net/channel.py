"""A trainer's connection to a worker, over which the data travels.

Both sides prove the key as they do to the coordinator. Each message is a signed JSON header, which
raw buffers may follow. Those are not signed, so they can go from memory to memory without a copy.
"""

from __future__ import annotations

import contextlib
import os
import select
import socket
import time
from collections.abc import Mapping, Sequence
from typing import Any

from dsrun.config.service_config import TfDataServiceConfig
from dsrun.net import authentication, network, routes
from dsrun.net.calls import introduce

_HANDSHAKE_S = 30.0
_JOINED_BYTES = 32 * 1024  # Below this, a copy is cheaper than another system call.


class Channel:
    """One thread may send while another receives. Every failure is an OSError."""

    def __init__(self, sock: socket.socket, signer: authentication.Signer) -> None:
        sock.settimeout(None)  # A pipeline may be slow. Whoever learns of a fault calls close().
        self._socket = sock
        self.signer = signer  # With the socket, all that another process needs to take over.
        self._pid = os.getpid()
        self._poll = select.poll()
        self._poll.register(sock, select.POLLIN)
        self.is_local = sock.getsockname()[0] == sock.getpeername()[0]

    def send(self, message: Mapping[str, Any], buffers: Sequence[Any] = ()) -> None:
        """The receiver finds the buffers' lengths under "sizes"."""
        views = [parts_of(buffer) for buffer in buffers]
        sizes = [sum(view.nbytes for view in group) for group in views]
        header = self.signer.pack({**message, "sizes": sizes})
        parts: list[Any] = [header, *(view for group in views for view in group if view.nbytes)]
        if sum(sizes) < _JOINED_BYTES:
            parts = [b"".join(parts)]
        for part in parts[:-1]:
            self._socket.sendall(part, socket.MSG_NOSIGNAL | socket.MSG_MORE)
        self._socket.sendall(parts[-1], socket.MSG_NOSIGNAL)

    def receive(self) -> dict[str, Any]:
        try:
            header = self.read(authentication.HEADER.size)
            return self.signer.unpack(header, self.read(authentication.body_length(header)))
        except authentication.ProtocolError as error:
            raise ConnectionError(str(error)) from None

    def read(self, size: int) -> bytes:
        data = self._socket.recv(size, socket.MSG_WAITALL) if size else b""
        if len(data) < size:
            rest = bytearray(size - len(data))
            self.read_into(rest)
            data += rest
        return data

    def read_into(self, buffer: Any) -> None:
        missing = memoryview(buffer)
        missing = missing.cast("B") if missing.nbytes else memoryview(b"")
        while missing:
            count = self._socket.recv_into(missing, 0, socket.MSG_WAITALL)
            if not count:
                raise ConnectionResetError("it closed the connection")
            missing = missing[count:]

    def readable(self, timeout_s: float = 0.0) -> bool:
        """Whether a message has begun to arrive, or the connection has ended."""
        return bool(self._poll.poll(timeout_s * 1000))

    def close(self) -> None:
        """Also ends other threads' waits. The descriptor is freed with this object."""
        if os.getpid() == self._pid:  # A forked child must not end its parent's connection.
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def __del__(self) -> None:
        self._socket.close()


def parts_of(buffer: Any) -> list[memoryview]:
    """A buffer is contiguous, or a list of contiguous parts that arrive as one."""
    return [memoryview(part) for part in (buffer if isinstance(buffer, list) else [buffer])]


def connect(worker: Mapping[str, Any], config: TfDataServiceConfig, kind: bytes) -> Channel:
    """`worker` is an entry of the status document, and `kind` one byte that names a handler."""
    sock = socket.create_connection(routes.find(worker, config.timeout).door, config.timeout)
    try:
        network.tune(sock, config.timeout)
        sock.sendall(routes.LANE + kind, socket.MSG_NOSIGNAL)
        return Channel(sock, introduce(sock, config.key, time.monotonic() + config.timeout))
    except BaseException as error:
        sock.close()
        if isinstance(error, authentication.ProtocolError):
            raise ConnectionError(str(error)) from None
        raise


def accept(sock: socket.socket, key: bytes) -> Channel:
    """The worker's side of `connect`, once the kind has been read."""
    deadline, nonce = time.monotonic() + _HANDSHAKE_S, os.urandom(authentication.NONCE_BYTES)
    sock.sendall(authentication.GREETING + nonce, socket.MSG_NOSIGNAL)
    greeting, theirs, proof = (
        network.receive(sock, size, deadline)
        for size in (
            len(authentication.GREETING),
            authentication.NONCE_BYTES,
            authentication.PROOF_BYTES,
        )
    )
    signer = authentication.Signer(key, nonce, theirs, server=True)
    try:
        signer.check_proof(proof if greeting == authentication.GREETING else b"")
    except authentication.ProtocolError as error:
        raise ConnectionRefusedError(str(error)) from None
    sock.sendall(signer.proof(), socket.MSG_NOSIGNAL)
    return Channel(sock, signer)
