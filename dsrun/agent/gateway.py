"""The one port through which other hosts reach a TensorFlow server, if they are admitted.

The server itself takes connections from loopback alone. gRPC is relayed to it. A trainer's
channel is handed over whole, so that its data doesn't pass through this process.
"""

from __future__ import annotations

import contextlib
import logging
import os
import secrets
import selectors
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from dsrun.errors import DsrunError
from dsrun.net import network, routes

_log = logging.getLogger(__name__)

_FIRST_BYTE_S = 10.0
_MOST_SILENT = 256
_CHUNK_BYTES = 1 << 20
_REFUSALS_LOGGED = 100


class Door:
    def __init__(
        self,
        listener: socket.socket,
        admits: Callable[[str], bool],
        to_coordinator: Callable[[socket.socket], None] | None = None,
    ) -> None:
        self.port: int = listener.getsockname()[1]
        self.name = secrets.token_hex(routes.NAME_BYTES // 2)
        self.lane = f"dsrun-lane-{secrets.token_hex(8)}"  # Where a worker takes connections over.
        self.inner_port = 0  # Set once the server is up.
        self._listener = listener
        self._admits = admits
        self._to_coordinator = to_coordinator
        self._admitted: set[str] = set()
        self._refused: set[str] = set()
        self._silent: dict[socket.socket, tuple[float, str]] = {}  # Oldest first.
        self._selector = selectors.DefaultSelector()
        self._closed = False
        self._relayed = threading.Event()
        threading.Thread(target=self._run, name="dsrun-door", daemon=True).start()

    def route(self, hosts: list[str]) -> dict[str, Any]:
        """What `routes.find` needs to know of this door."""
        inside = {"network": network.identity(), "inner_port": self.inner_port}
        return {"hosts": hosts, "door": self.name, **inside}

    def has_relayed(self) -> bool:
        """Whether any gRPC traffic has passed since the last call."""
        relayed = self._relayed.is_set()
        self._relayed.clear()
        return relayed

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)

    def _run(self) -> None:
        self._listener.setblocking(False)
        self._selector.register(self._listener, selectors.EVENT_READ)
        with self._listener, self._selector:
            while not self._closed:
                for key, _ in self._selector.select(1.0 if self._silent else None):
                    if isinstance(key.fileobj, socket.socket) and key.fileobj in self._silent:
                        self._greet(key.fileobj)
                    else:
                        self._accept()
                self._drop_silent(_MOST_SILENT)
            self._drop_silent(0)

    def _accept(self) -> None:
        try:
            client, address = self._listener.accept()
        except OSError:
            time.sleep(0.01)  # Out of descriptors, perhaps; the listener stays readable then.
            return
        self._silent[client] = time.monotonic() + _FIRST_BYTE_S, network.plain(address[0])
        self._selector.register(client, selectors.EVENT_READ)

    def _drop_silent(self, most: int) -> None:
        for client, (deadline, _) in list(self._silent.items()):
            if len(self._silent) <= most and time.monotonic() < deadline:
                break
            self._release(client)
            client.close()

    def _release(self, client: socket.socket) -> str:
        self._selector.unregister(client)
        return self._silent.pop(client)[1]

    def _greet(self, client: socket.socket) -> None:
        host = self._release(client)
        with client, contextlib.suppress(OSError, DsrunError):
            wish = client.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if wish == routes.COORDINATOR and self._to_coordinator:
                self._to_coordinator(client.dup())  # Which asks for the key by itself.
            elif not wish or not self._lets_in(host):
                return
            elif wish == routes.GRPC and self.inner_port:
                threading.Thread(target=self._relay, args=(client.dup(),), daemon=True).start()
            elif wish == routes.PROBE:
                client.recv(1)
                client.send(self.name.encode(), socket.MSG_DONTWAIT)
            elif wish == routes.LANE:
                client.recv(1)
                with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as lane:
                    lane.settimeout(1.0)
                    lane.connect(f"\0{self.lane}")
                    socket.send_fds(lane, [wish], [client.fileno()])

    def _lets_in(self, host: str) -> bool:
        if host in self._admitted or self._admits(host):
            self._admitted.add(host)
            return True
        if host not in self._refused and len(self._refused) < _REFUSALS_LOGGED:
            self._refused.add(host)
            _log.warning(
                "Refused %s: no process there has proved the key, and --allow does not cover it.",
                host,
            )
        return False

    def _relay(self, client: socket.socket) -> None:
        with client, contextlib.suppress(OSError):
            client.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            with socket.create_connection((network.LOOPBACK, self.inner_port)) as server:
                server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                requests = threading.Thread(target=self._pump, args=(client, server), daemon=True)
                requests.start()
                self._pump(server, client)
                requests.join()

    def _pump(self, source: socket.socket, target: socket.socket) -> None:
        """Copy until either side ends, and then end both."""
        with contextlib.suppress(OSError):
            if hasattr(os, "splice"):  # From Python 3.10 on. It spares the copies in user space.
                self._splice(source.fileno(), target.fileno())
            else:
                while data := source.recv(_CHUNK_BYTES):
                    self._relayed.set()
                    target.sendall(data)
        for side in source, target:
            with contextlib.suppress(OSError):
                side.shutdown(socket.SHUT_RDWR)

    def _splice(self, source: int, target: int) -> None:
        outlet, inlet = os.pipe()
        try:
            while count := os.splice(source, inlet, _CHUNK_BYTES):
                self._relayed.set()
                while count:
                    count -= os.splice(outlet, target, count)
        finally:
            os.close(outlet)
            os.close(inlet)
