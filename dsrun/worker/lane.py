"""Takes trainers' connections over from a worker's door, so no data passes through its agent."""

from __future__ import annotations

import contextlib
import socket
import threading
from collections.abc import Callable, Mapping

from dsrun.net import network

Handlers = Mapping[bytes, Callable[[socket.socket], None]]


def serve(name: str, handlers: Handlers, timeout_s: float) -> None:
    """Give each connection to the handler that its first byte names, in a thread of its own."""
    from_door = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    from_door.bind(f"\0{name}")

    def accept() -> None:
        while True:
            for descriptor in socket.recv_fds(from_door, 1, 1)[1]:
                threading.Thread(target=handle, args=(descriptor,), daemon=True).start()

    def handle(descriptor: int) -> None:
        with contextlib.suppress(OSError), socket.socket(fileno=descriptor) as peer:
            peer.set_inheritable(False)
            network.tune(peer, timeout_s)
            peer.settimeout(timeout_s)
            handler = handlers.get(peer.recv(1))
            peer.settimeout(None)
            if handler:
                handler(peer)

    threading.Thread(target=accept, name="dsrun-lane", daemon=True).start()
