"""The connection over which data travels between a trainer and a worker, or that worker's runner.

A *worker* is one of the service's servers, and a *runner* is its process that runs the user's code.

Each message is signed, and raw buffers may follow it. A buffer that holds code is covered by a
digest in the message. Other buffers are not signed, so that data can go from memory to memory. On
one host a buffer need not pass the socket: the receiver *offers* a block of shared memory, and the
sender writes into that. Between hosts everything is encrypted, except that --no-encrypt exempts the
buffers that the worker's side sends.
"""

from __future__ import annotations

import select
import socket
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, TypeVar

import msgspec

from dsrun.net import authentication, blobs, messages, network, routes, shared_memory
from dsrun.net.authentication import Signer
from dsrun.net.calls import Service
from dsrun.net.inheritance import closed_on_fork
from dsrun.net.messages import Message
from dsrun.net.messages.status import WorkerInfo
from dsrun.net.refusals import CHANGED, ChangedError, Refusals
from dsrun.net.shared_memory import Offer

_M = TypeVar("_M", bound=Message)
SMALL_BYTES = 32 * 1024  # Below this, a copy is cheaper than another system call.
# The errors that mean that a channel is over, by the peer's doing. Any other is this process's own.
ENDINGS = network.ClosedError, messages.ProtocolError

# This is called with a description of some data and the reason for refusing it. It logs them,
# except in a worker's processes, which replace it with a report to the agent that supervises them.
on_refusal: Callable[[str, str], object] = Refusals().note


class _Envelope(msgspec.Struct, array_like=True):
    """A message as it travels, with the `sizes` of its buffers.

    `offers` are blocks of the sender's memory for later answers. `placed` names the buffers that
    were written into such a block, and so do not follow on the socket.
    """

    message: Any
    sizes: list[Annotated[int, msgspec.Meta(ge=0)]]
    offers: list[Offer] = []
    placed: dict[int, Offer] = {}


class Channel:
    """Sends and receives typed messages, each with the buffers that follow it.

    One thread may send while another receives. It raises ClosedError if the peer has gone, and
    ProtocolError if what arrives is wrong.
    """

    def __init__(self, sock: socket.socket, signer: Signer, is_local: bool = False) -> None:
        sock.settimeout(None)  # A pipeline may be slow. Whoever learns of a fault calls close().
        # These two are all that another process needs to take the channel over.
        self.socket, self.signer = closed_on_fork(sock), signer
        self.sizes: list[int] = []  # Of the buffers that follow the last message received.
        self.placed: dict[int, Offer] = {}  # Those of them that lie in this side's memory already.
        self._offers: list[Offer] = []  # Blocks of the other side's memory that may be filled.
        self._can_share = True  # It turns False once a write into an offered block has failed.
        with network.as_closed():
            # The caller gives `is_local` for a Unix socket, which has no address. A TCP connection
            # is local if it is unencrypted and both of its ends have the same address.
            self.peer = "" if is_local else sock.getpeername()[0]
            self.is_local = is_local or (not signer.encrypts and sock.getsockname()[0] == self.peer)
        self._encryptor = self._decryptor = None
        if signer.encrypts:
            from dsrun.net import encryption  # Most trainers on one host never need it.

            self._encryptor = encryption.Encryptor(signer.session_key)
            self._decryptor = encryption.Decryptor(signer.session_key)
        self._poll = select.poll()
        self._poll.register(sock, select.POLLIN)

    def send(
        self, message: Message, buffers: Sequence[Any] = (), offers: Sequence[Offer] = ()
    ) -> None:
        """Sends a message and its buffers. `offers` are blocks for the buffers of the answers."""
        views = [parts_of(buffer) for buffer in buffers]
        sizes = [sum(view.nbytes for view in group) for group in views]
        placed = self._write_into_offers(views, sizes) if self._offers else {}
        envelope = [message, sizes, offers, placed] if offers or placed else [message, sizes]
        header = self.signer.pack(envelope)
        rest = [view for index, group in enumerate(views) if index not in placed for view in group]
        rest = [view.cast("B") for view in rest if view.nbytes]
        with network.as_closed():
            for piece, flags in self._pieces(memoryview(header), rest):
                self.socket.sendall(piece, socket.MSG_NOSIGNAL | flags)

    def _pieces(self, packed: memoryview, buffers: list[memoryview]) -> Iterator[tuple[Any, int]]:
        """Yields the bytes to write for a signed message and its buffers, each with socket flags.

        What is encrypted comes first, and then what goes in `plain` text. MSG_MORE tells the kernel
        that more follows, so that it fills its packets.
        """
        plain: list[Any] = [packed, *buffers]
        if self._encryptor:
            plain = buffers if self.signer.has_plain_batches and self.signer.is_server else []
            size = authentication.HEADER.size
            sections = [packed[:size]], [packed[size:]], [] if plain else buffers
            for piece in self._encryptor.pieces(sections):
                yield piece, socket.MSG_MORE if plain else 0
        if plain and sum(map(len, buffers)) < SMALL_BYTES:
            plain = [b"".join(plain)]
        for number, part in enumerate(plain, 1):
            yield part, socket.MSG_MORE if number < len(plain) else 0

    def _write_into_offers(
        self, views: list[list[memoryview]], sizes: list[int]
    ) -> dict[int, Offer]:
        """Writes the buffers that fit into offered blocks, and returns those blocks by buffer."""
        placed = {}
        for index, size in enumerate(sizes):
            # A small buffer that the user keeps must not hold a large block.
            offer = next((each for each in self._offers if size <= each.size < 4 * size), None)
            if offer and self._can_share:
                try:
                    shared_memory.write_into_offer(offer, views[index])
                except OSError:
                    self._can_share = False
                else:
                    self._offers.remove(offer)
                    placed[index] = offer
        return placed

    def receive(self, *kinds: type[_M]) -> _M:
        """Waits for the next message, which must be of these kinds.

        The caller reads its buffers.
        """
        if self._decryptor:
            self._decryptor.begin_message(self._read_from_socket)
        header = self._read_section(authentication.HEADER.size)
        body = self._read_section(authentication.body_length(header))
        envelope = messages.convert(self.signer.unpack(header, body), _Envelope)
        self.sizes, self.placed = envelope.sizes, envelope.placed
        self._offers += envelope.offers
        # The buffers are encrypted too, unless they come from the server under --no-encrypt. `left`
        # is the number of bytes that the decryptor is still to read.
        if self._decryptor and (self.signer.is_server or not self.signer.has_plain_batches):
            self._decryptor.left = sum(self.sizes)
        return messages.one_of(envelope.message, *kinds)

    def read_code(self, proof: str) -> bytes:
        """Reads the message's one buffer, and raises ProtocolError unless its digest is `proof`."""
        code = self.read(sum(self.sizes))
        check_signed(blobs.proof_of([code]), proof)
        return code

    def _read_section(self, size: int) -> bytes:
        """Reads a message's header or its body, each of which is encrypted by itself."""
        if self._decryptor:
            self._decryptor.left = size
        return self.read(size)

    def read(self, size: int) -> bytes:
        """The next `size` bytes of the current message's buffers."""
        data = b""
        if size and not self._decryptor:
            with network.as_closed():
                data = self.socket.recv(size, socket.MSG_WAITALL)
        if len(data) < size:
            rest = bytearray(size - len(data))
            self.read_into(rest)
            data += rest
        return data

    def read_into(self, buffer: Any) -> None:
        """Fills `buffer` with the next bytes of the current message's buffers."""
        view = memoryview(buffer)
        view = view.cast("B") if view.nbytes else memoryview(b"")
        if not (self._decryptor and self._decryptor.left):
            return self._read_from_socket(view)
        try:
            self._decryptor.read_into(view, self._read_from_socket)
        except ChangedError:
            on_refusal(f"data from {network.plain_host(self.peer)}", CHANGED)
            raise

    def _read_from_socket(self, missing: memoryview) -> None:
        """Fills `missing` with the socket's next bytes, as they are."""
        with network.as_closed():
            while missing:
                if not (count := self.socket.recv_into(missing, 0, socket.MSG_WAITALL)):
                    raise network.ClosedError("it closed the connection")
                missing = missing[count:]

    def readable(self, timeout_s: float = 0.0) -> bool:
        """Whether a message has begun to arrive, or the connection has ended."""
        return bool(self._poll.poll(timeout_s * 1000))

    def close(self) -> None:
        """Ends the connection, and so other threads' waits.

        The descriptor is freed with this object.
        """
        network.shut_down(self.socket)

    def __del__(self) -> None:
        self.socket.close()


def check_signed(digest: str, signed: str) -> None:
    """Raises ProtocolError unless some code has the digest that its message was signed with."""
    if digest != signed:
        on_refusal("a graph or a pickle", why := "it does not match its signature")
        raise messages.ProtocolError(why)


def parts_of(buffer: Any) -> list[memoryview]:
    """Views of a buffer's parts. A buffer is contiguous, or a list of parts that arrive as one."""
    return [memoryview(part) for part in (buffer if isinstance(buffer, list) else [buffer])]


def connect(worker: WorkerInfo, service: Service) -> Channel:
    """Opens a channel to a worker, on which both ends have proved the key."""
    return Channel(*routes.open_channel(worker, service))


def accept(sock: socket.socket, signer: Signer) -> Channel:
    """The worker's side of `connect`, for a trainer whose proof of the key has been checked.

    The gateway, which is the port in front of the worker, has done that. The worker sends the
    server's proof itself, which tells the trainer that the worker is there.
    """
    channel = Channel(sock, signer)
    with network.as_closed():
        sock.sendall(signer.proof(), socket.MSG_NOSIGNAL)
    return channel
