"""Takes the service's own gRPC to a dispatcher, in connections that prove the key.

TensorFlow's worker can't encrypt or prove anything, and would run the graphs of whoever has taken a
lost dispatcher's port. So it is given a port on loopback instead.
"""

from __future__ import annotations

import contextlib
import socket
import threading
import time

from dsrun.errors import ServiceUnavailableError
from dsrun.net import callers, network, routes, splicing
from dsrun.net.calls import Service
from dsrun.net.inheritance import closed_on_fork
from dsrun.net.messages.status import ServerInfo
from dsrun.net.refusals import INNER_PORT, Refusals

_RETRY_S = 0.01


class Tunnel:
    """gRPC to `address` reaches the server, if this user sends it."""

    def __init__(
        self, server: ServerInfo, service: Service, refusals: Refusals | None = None
    ) -> None:
        self.server, self._service, self._refusals = server, service, refusals or Refusals()
        self._is_closed = False
        self._listener = closed_on_fork(network.listen([network.LOOPBACK], None))
        self._listener.settimeout(None)
        self.address = network.joined(*self._listener.getsockname())
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        self._is_closed = True
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with self._listener:
            while not self._is_closed:
                try:
                    self._check(self._listener.accept()[0])
                except OSError:
                    time.sleep(_RETRY_S)  # Out of descriptors, perhaps.

    def _check(self, client: socket.socket) -> None:
        with client, contextlib.suppress(OSError):
            callers.identify([caller := callers.of(client)])
            if caller.user == callers.this_user():
                threading.Thread(target=self._relay, args=[client.dup()], daemon=True).start()
            else:
                self._refusals.note(caller.label, INNER_PORT)

    def _relay(self, client: socket.socket) -> None:
        with (
            client,
            contextlib.suppress(OSError, ServiceUnavailableError),
            routes.enter(self.server, self._service, routes.TUNNEL)[0] as far,
        ):
            splicing.join(client, far)
