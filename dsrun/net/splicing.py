"""Relays one TCP connection to another, in the kernel where it can."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
from collections.abc import Callable

from dsrun.net import network

_CHUNK_BYTES = 1 << 20


def join(
    first: socket.socket, second: socket.socket, on_data: Callable[[], None] = lambda: None
) -> None:
    """Copies both ways until either side ends, and then ends both. `on_data` is told of traffic."""
    for side in first, second:
        side.settimeout(None)  # The program may have set a default.
        side.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        side.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    forward = threading.Thread(target=_copy, args=(first, second, on_data), daemon=True)
    forward.start()
    _copy(second, first, on_data)
    forward.join()


def _copy(source: socket.socket, target: socket.socket, on_data: Callable[[], None]) -> None:
    """Copies one way until the source ends, and then ends both connections."""
    with contextlib.suppress(OSError):  # Whatever has failed, both peers see the connection end.
        if hasattr(os, "splice"):  # From Python 3.10 on. It spares the copies in user space.
            _splice(source.fileno(), target.fileno(), on_data)
        else:
            while data := source.recv(_CHUNK_BYTES):
                on_data()
                target.sendall(data)
    for side in source, target:
        network.shut_down(side)


def _splice(source: int, target: int, on_data: Callable[[], None]) -> None:
    """Moves data between two sockets through a pipe, until the source ends."""
    outlet, inlet = os.pipe()
    try:
        while count := os.splice(source, inlet, _CHUNK_BYTES):
            on_data()
            while count:
                count -= os.splice(outlet, target, count)
    finally:
        os.close(outlet)
        os.close(inlet)
