"""The one port through which other hosts reach a dispatcher or a worker, if they are admitted.

TensorFlow's servers take connections from loopback alone, and gRPC is relayed to them. A trainer's
channel is handed to the worker as a descriptor, so that no data passes through this process.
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

from dsrun.bounded import BoundedDict
from dsrun.errors import DsrunError
from dsrun.net import network, routes
from dsrun.net.inheritance import closed_on_fork
from dsrun.net.messages.status import Route
from dsrun.process import threads

_log = logging.getLogger(__name__)

_FIRST_BYTE_S = 10.0
_MOST_SILENT = 256
_CHUNK_BYTES = 1 << 20
_MOST_UNCHECKED_EACH = 64  # Connections of one host that wait for the coordinator's word.
_MOST_UNCHECKED_HOSTS = 256
_HOSTS_REMEMBERED = 10_000
_REFUSALS_LOGGED = 100


class Gateway:
    """Accepts a server's connections, and routes each by its first byte."""

    def __init__(
        self,
        listener: socket.socket,
        admits: Callable[[str], bool],
        on_error: Callable[[Exception], object],
        *,
        to_worker: Callable[[socket.socket], None] | None = None,
        to_coordinator: Callable[[socket.socket], None] | None = None,
    ) -> None:
        """`admits` may be slow. It runs in a thread of its own, and holds up no admitted host."""
        self.port: int = listener.getsockname()[1]
        self.name = secrets.token_hex(routes.NAME_BYTES // 2)
        self.inner_port = 0  # Set once TensorFlow's server is up.
        self._listener = closed_on_fork(listener)
        self._admits = admits
        self._to_worker, self._to_coordinator = to_worker, to_coordinator
        self._admitted: BoundedDict[str, bool] = BoundedDict(_HOSTS_REMEMBERED)
        self._refused: set[str] = set()
        self._silent: dict[socket.socket, tuple[float, str]] = {}  # Oldest first.
        self._unchecked: dict[str, list[tuple[socket.socket, bytes]]] = {}
        self._to_check = threading.Condition()
        self._selector = selectors.DefaultSelector()
        self._closed = False
        self._relayed = threading.Event()
        threads.start("gateway", self._run, on_error)
        threads.start("admission", self._check_hosts, on_error)

    def route(self, hosts: list[str]) -> Route:
        return Route(hosts, self.name, network.identity(), self.inner_port)

    def has_relayed(self) -> bool:
        """Whether any gRPC traffic has passed since the last call."""
        relayed = self._relayed.is_set()
        self._relayed.clear()
        return relayed

    def close(self) -> None:
        with self._to_check:
            self._closed = True
            self._to_check.notify()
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
        client.settimeout(None)  # The program may have set a default.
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
        with client, contextlib.suppress(OSError):
            request = client.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if request == routes.COORDINATOR:
                if self._to_coordinator:
                    self._to_coordinator(client.dup())  # Which asks for the key by itself.
            elif host in self._admitted:
                self._dispatch(client, request)
            elif request:
                self._queue_for_check(host, client, request)

    def _queue_for_check(self, host: str, client: socket.socket, request: bytes) -> None:
        with self._to_check:
            if host in self._unchecked or len(self._unchecked) < _MOST_UNCHECKED_HOSTS:
                waiting = self._unchecked.setdefault(host, [])
                if len(waiting) < _MOST_UNCHECKED_EACH:
                    waiting.append((client.dup(), request))
                    self._to_check.notify()

    def _check_hosts(self) -> None:
        """One question settles all of a host's waiting connections, so a flood costs few."""
        while True:
            with self._to_check:
                self._to_check.wait_for(lambda: self._unchecked or self._closed)
                if not self._unchecked:
                    return
                host = next(iter(self._unchecked))
                waiting = self._unchecked.pop(host)
            is_admitted = not self._closed and self._lets_in(host)
            for client, request in waiting:
                with client, contextlib.suppress(OSError):
                    if is_admitted:
                        self._dispatch(client, request)

    def _lets_in(self, host: str) -> bool:
        try:
            is_admitted = host in self._admitted or self._admits(host)
        except DsrunError:  # The agent notices a lost coordinator by itself.
            return False
        if is_admitted:
            self._admitted[host] = True
        elif host not in self._refused and len(self._refused) < _REFUSALS_LOGGED:
            self._refused.add(host)
            _log.warning(
                "Refused %s: no process there has proved the key, and --allow does not cover it.",
                host,
            )
        return is_admitted

    def _dispatch(self, client: socket.socket, request: bytes) -> None:
        if request == routes.GRPC and self.inner_port:
            threading.Thread(target=self._relay, args=(client.dup(),), daemon=True).start()
        elif request == routes.PROBE:
            client.recv(1)
            client.send(self.name.encode(), socket.MSG_DONTWAIT)
        elif request == routes.CHANNEL and self._to_worker:
            client.recv(1)
            self._to_worker(client)

    def _relay(self, client: socket.socket) -> None:
        with client, contextlib.suppress(OSError):
            client.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            with socket.create_connection((network.LOOPBACK, self.inner_port), None) as server:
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
