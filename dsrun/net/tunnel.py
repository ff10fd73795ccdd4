"""Takes the service's own gRPC to its servers, in connections that prove the key.

TensorFlow's servers can't encrypt or prove anything. A worker would run the graphs of whoever has
taken a lost dispatcher's port, and a dispatcher would give its graphs to whoever has a lost
worker's. So each is given a port on loopback instead.
"""

from __future__ import annotations

import abc
import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable

from dsrun.errors import DsrunError
from dsrun.net import callers, network, routes
from dsrun.net.calls import Service
from dsrun.net.inheritance import closed_on_fork
from dsrun.net.messages.status import ServerInfo
from dsrun.net.refusals import CHANGED, INNER_PORT, ChangedError, Refusals

_RETRY_S = 0.01


class _LoopbackPort(abc.ABC):
    """Listens at `address` on loopback, and relays this user's connections to a server."""

    def __init__(self, service: Service, refusals: Refusals | None) -> None:
        self._service, self._refusals = service, refusals or Refusals()
        self._is_closed = False
        self._listener = closed_on_fork(network.listen([network.LOOPBACK], None))
        self._listener.settimeout(None)
        self.address = network.joined(*self._listener.getsockname())
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        self._is_closed = True
        network.shut_down(self._listener)

    def _accept(self) -> None:
        with self._listener:
            while not self._is_closed:
                try:
                    self._admit(self._listener.accept()[0])
                except OSError:
                    time.sleep(_RETRY_S)  # Out of descriptors, perhaps.

    def _admit(self, client: socket.socket) -> None:
        """Starts a relay for a client, if it is this user's and is still connected."""
        with client, contextlib.suppress(OSError, RuntimeError):  # Or no thread can start.
            callers.identify([caller := callers.of(client)])
            if caller.user != callers.this_user():
                self._refusals.note(caller.label, INNER_PORT)
            elif not callers.has_left(client):
                threading.Thread(target=self._relay, args=[client.dup()], daemon=True).start()

    def _relay(self, client: socket.socket) -> None:
        with client, contextlib.suppress(OSError, DsrunError):
            server = self._server_for(client)
            try:
                routes.carry(client, server, self._service)
            except ChangedError:
                self._refusals.note(f"data from {server.label}", CHANGED)

    @abc.abstractmethod
    def _server_for(self, client: socket.socket) -> ServerInfo:
        """The server that this client is to be relayed to."""


class Tunnel(_LoopbackPort):
    """A port on loopback, at `address`, through which gRPC reaches one server."""

    def __init__(
        self, server: ServerInfo, service: Service, refusals: Refusals | None = None
    ) -> None:
        self.server = server
        super().__init__(service, refusals)

    def _server_for(self, client: socket.socket) -> ServerInfo:
        return self.server


class Proxy(_LoopbackPort):
    """An HTTP proxy for gRPC, which reaches the servers that `find` knows by their addresses.

    A dispatcher must know each worker by the address that it gives out to readers.
    """

    def __init__(
        self, find: Callable[[str], ServerInfo | None], service: Service, refusals: Refusals
    ) -> None:
        self._find = find
        super().__init__(service, refusals)

    def _server_for(self, client: socket.socket) -> ServerInfo:
        """Reads and answers the client's CONNECT request, and returns the server that it names."""
        client.settimeout(self._service.timeout)
        with client.makefile(encoding="latin-1") as request:  # gRPC then waits for the answer.
            address = request.readline().removeprefix("CONNECT ").partition(" ")[0]
            while request.readline().strip():
                pass
        if not (server := self._find(address)):
            raise ConnectionRefusedError(address)
        client.sendall(b"HTTP/1.0 200 OK\r\n\r\n", socket.MSG_NOSIGNAL)
        return server


def use_proxy(address: str) -> None:
    """Sends all of this process's gRPC calls through a Proxy, whatever its `no_proxy` says."""
    # To an older gRPC, an empty list of exceptions matches every host.
    os.environ.update(grpc_proxy=f"http://{address}", no_grpc_proxy="none.invalid")
