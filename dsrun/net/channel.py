"""A connection between a trainer and a worker or its runner, over which the data travels.

Each message is signed, and raw buffers may follow it. Those are signed only if they are code, so
that data can go from memory to memory. On one host it need not pass the socket: see shared_memory.
"""

from __future__ import annotations

import contextlib
import select
import socket
from collections.abc import Sequence
from typing import Annotated, Any, TypeVar

import msgspec

from dsrun.net import authentication, blobs, messages, routes, shared_memory
from dsrun.net.authentication import Signer
from dsrun.net.calls import Service
from dsrun.net.inheritance import closed_on_fork
from dsrun.net.messages import Message
from dsrun.net.messages.status import WorkerInfo
from dsrun.net.shared_memory import Offer

_M = TypeVar("_M", bound=Message)
SMALL_BYTES = 32 * 1024  # Below this, a copy is cheaper than another system call.


class _Envelope(msgspec.Struct, array_like=True):
    message: Any
    sizes: list[Annotated[int, msgspec.Meta(ge=0)]]
    offers: list[Offer] = []
    placed: dict[int, Offer] = {}


class UnsignedError(messages.ProtocolError):
    """A graph, a pickle or a part of one is not what its message was signed with."""


class Channel:
    """One thread may send while another receives. Every failure is an OSError."""

    def __init__(self, sock: socket.socket, signer: Signer, is_local: bool = False) -> None:
        sock.settimeout(None)  # A pipeline may be slow. Whoever learns of a fault calls close().
        # These two are all that another process needs to take the channel over.
        self.socket, self.signer = closed_on_fork(sock), signer
        self.sizes: list[int] = []  # Of the buffers that follow the last message received.
        self.placed: dict[int, Offer] = {}  # Those of them that lie in this side's memory already.
        self._offers: list[Offer] = []  # The other side's.
        self._can_share = True
        is_decrypted = sock.family == socket.AF_UNIX  # It then leads to another host.
        self.is_local = is_local or (
            not is_decrypted and sock.getsockname()[0] == sock.getpeername()[0]
        )
        self._poll = select.poll()
        self._poll.register(sock, select.POLLIN)

    def send(
        self, message: Message, buffers: Sequence[Any] = (), offers: Sequence[Offer] = ()
    ) -> None:
        """`offers` are for the buffers of the answers."""
        views = [parts_of(buffer) for buffer in buffers]
        sizes = [sum(view.nbytes for view in group) for group in views]
        placed = self._place(views, sizes) if self._offers else {}
        header = self.signer.pack([message, sizes, *([offers, placed] if offers or placed else [])])
        rest = [view for index, group in enumerate(views) if index not in placed for view in group]
        parts: list[Any] = [header, *(view for view in rest if view.nbytes)]
        if sum(view.nbytes for view in rest) < SMALL_BYTES:
            parts = [b"".join(parts)]
        for part in parts[:-1]:
            self.socket.sendall(part, socket.MSG_NOSIGNAL | socket.MSG_MORE)
        self.socket.sendall(parts[-1], socket.MSG_NOSIGNAL)

    def _place(self, views: list[list[memoryview]], sizes: list[int]) -> dict[int, Offer]:
        placed = {}
        for index, size in enumerate(sizes):
            # A small buffer that the user keeps must not hold a large block.
            offer = next((each for each in self._offers if size <= each.size < 4 * size), None)
            if offer and self._can_share:
                try:
                    shared_memory.write(offer, views[index])
                except OSError:
                    self._can_share = False
                else:
                    self._offers.remove(offer)
                    placed[index] = offer
        return placed

    def receive(self, *kinds: type[_M]) -> _M:
        """The next message. The caller then reads its buffers."""
        header = self.read(authentication.HEADER.size)
        body = self.read(authentication.body_length(header))
        envelope = messages.convert(self.signer.unpack(header, body), _Envelope)
        self.sizes, self.placed = envelope.sizes, envelope.placed
        self._offers += envelope.offers
        return messages.one_of(envelope.message, *kinds)

    def read_code(self, proof: str) -> bytes:
        """The message's one buffer, if it has the digest that the message was signed with."""
        if blobs.proof_of([code := self.read(sum(self.sizes))]) != proof:
            raise UnsignedError
        return code

    def read(self, size: int) -> bytes:
        data = self.socket.recv(size, socket.MSG_WAITALL) if size else b""
        if len(data) < size:
            rest = bytearray(size - len(data))
            self.read_into(rest)
            data += rest
        return data

    def read_into(self, buffer: Any) -> None:
        missing = memoryview(buffer)
        missing = missing.cast("B") if missing.nbytes else memoryview(b"")
        while missing:
            count = self.socket.recv_into(missing, 0, socket.MSG_WAITALL)
            if not count:
                raise ConnectionResetError("it closed the connection")
            missing = missing[count:]

    def readable(self, timeout_s: float = 0.0) -> bool:
        """Whether a message has begun to arrive, or the connection has ended."""
        return bool(self._poll.poll(timeout_s * 1000))

    def close(self) -> None:
        """Also ends other threads' waits. The descriptor is freed with this object."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def __del__(self) -> None:
        self.socket.close()


def parts_of(buffer: Any) -> list[memoryview]:
    """A buffer is contiguous, or a list of contiguous parts that arrive as one."""
    return [memoryview(part) for part in (buffer if isinstance(buffer, list) else [buffer])]


def connect(worker: WorkerInfo, service: Service) -> Channel:
    return Channel(*routes.enter(worker, service, routes.CHANNEL))


def accept(sock: socket.socket, signer: Signer) -> Channel:
    """The worker's side of `connect`, whose gateway has checked the trainer's proof.

    The worker gives its own, which tells the trainer that it is there.
    """
    channel = Channel(sock, signer)
    sock.sendall(signer.proof(), socket.MSG_NOSIGNAL)
    return channel
