"""The bulk lane: large tensors go from a worker's memory to a trainer's over a plain socket.

TensorFlow's own transfer copies a tensor twice on each side, which caps it at about a third of
what the socket can carry. So the last stage on a worker parks large tensors here, and the element
that TensorFlow delivers holds a note instead. The note's random ticket is the only way to get them.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import secrets
import socket
import threading
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from dsrun.engine.tensors import aligned_bytes
from dsrun.protocol import routes

# Below this, the second round trip costs more than the copies.
LARGE_BYTES = 128 * 1024
_TICKET_BYTES = 16
_FOUND, _EVICTED = b"+", b"-"


class EvictedError(Exception):
    """The worker no longer has the tensors of a ticket."""


@dataclasses.dataclass
class _Shelf:
    """The parked tensors of one epoch, oldest first."""

    keep: bool  # Until the cache is full, rather than until they are fetched.
    parcels: dict[bytes, list[np.ndarray]] = dataclasses.field(default_factory=dict)
    unread: set[bytes] = dataclasses.field(default_factory=set)
    size_bytes: int = 0

    def remove(self, ticket: bytes) -> None:
        self.size_bytes -= sum(array.nbytes for array in self.parcels.pop(ticket))


class LaneServer:
    """Holds a worker's parked tensors."""

    def __init__(
        self, name: str, cache_bytes: int, handlers: Mapping[bytes, Callable[[socket.socket], None]]
    ) -> None:
        """The worker's door passes connections to the socket of that name."""
        self._handlers = handlers
        self._cache_bytes = cache_bytes
        self._lock = threading.Lock()
        self._shelves: dict[str, _Shelf] = {}
        self._from_door = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._from_door.bind(f"\0{name}")
        threading.Thread(target=self._accept, name="dsrun-lane", daemon=True).start()

    def park(
        self, epoch: str, arrays: Sequence[np.ndarray], keep: bool
    ) -> tuple[bytes, list[np.ndarray]]:
        """A note, and the arrays with empty ones in place of those that were parked."""
        large = {i: array for i, array in enumerate(arrays) if array.nbytes >= LARGE_BYTES}
        if not large:
            return b"", list(arrays)
        ticket = secrets.token_bytes(_TICKET_BYTES)
        with self._lock:
            shelf = self._shelves.setdefault(epoch, _Shelf(keep))
            shelf.parcels[ticket] = list(large.values())
            shelf.unread.add(ticket)
            shelf.size_bytes += sum(array.nbytes for array in large.values())
        shapes = [[index, array.shape] for index, array in large.items()]
        note = json.dumps({"ticket": ticket.hex(), "shapes": shapes})
        left = [np.empty(0, a.dtype) if i in large else a for i, a in enumerate(arrays)]
        return note.encode(), left

    def epochs(self) -> set[str]:
        with self._lock:
            return set(self._shelves)

    def discard(self, epochs: set[str]) -> None:
        with self._lock:
            for epoch in epochs:
                self._shelves.pop(epoch, None)

    def _fetch(self, ticket: bytes) -> list[np.ndarray]:
        with self._lock:
            shelf = next((s for s in self._shelves.values() if ticket in s.parcels), None)
            if shelf is None:
                return []
            arrays = shelf.parcels[ticket]
            if not shelf.keep:
                shelf.remove(ticket)
            elif ticket in shelf.unread:  # The fastest trainer moves the cache on.
                while shelf.size_bytes > self._cache_bytes and ticket in shelf.parcels:
                    shelf.unread.discard(oldest := next(iter(shelf.parcels)))
                    shelf.remove(oldest)
            shelf.unread.discard(ticket)
            return arrays

    def _accept(self) -> None:
        while True:
            for descriptor in socket.recv_fds(self._from_door, 1, 1)[1]:
                threading.Thread(target=self._serve, args=(descriptor,), daemon=True).start()

    def _serve(self, descriptor: int) -> None:
        with contextlib.suppress(OSError), socket.socket(fileno=descriptor) as peer:
            if handler := self._handlers.get(peer.recv(1)):
                return handler(peer)
            while ticket := peer.recv(_TICKET_BYTES, socket.MSG_WAITALL):
                self._send(peer, self._fetch(ticket))

    def _send(self, peer: socket.socket, arrays: list[np.ndarray]) -> None:
        peer.sendall(_FOUND if arrays else _EVICTED, socket.MSG_MORE if arrays else 0)
        for array in arrays:
            peer.sendall(array.reshape(-1).view(np.uint8).data)


class LaneClient:
    """Fetches what one worker parked."""

    def __init__(self, door: tuple[str, int], timeout_s: float) -> None:
        self._door = door
        self._timeout_s = timeout_s
        self._socket: socket.socket | None = None

    def collect(self, note: bytes, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The reverse of `LaneServer.park`. Raises OSError where the worker is gone."""
        parked = json.loads(note)
        if self._socket is None:
            self._socket = socket.create_connection(self._door, self._timeout_s)
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._socket.sendall(routes.LANE + b"B")
        self._socket.sendall(bytes.fromhex(parked["ticket"]))
        if self._socket.recv(1) == _EVICTED:
            raise EvictedError
        whole = list(arrays)
        for index, shape in parked["shapes"]:
            dtype = arrays[index].dtype
            block = aligned_bytes(math.prod(shape) * dtype.itemsize)
            missing = block.data
            while missing:
                count = self._socket.recv_into(missing)
                if not count:
                    raise ConnectionResetError("the connection closed in the middle of a tensor")
                missing = missing[count:]
            whole[index] = block.view(dtype).reshape(shape)
        return whole

    def close(self) -> None:
        if self._socket is not None:
            self._socket.close()
