"""How to get to a dispatcher or a worker from this host.

Each server stands behind a gateway on one port. A client's first byte says what it wants.
"""

from __future__ import annotations

import dataclasses
import socket
import time

from dsrun.bounded import BoundedDict
from dsrun.errors import ServiceUnavailableError
from dsrun.net import authentication, network
from dsrun.net.messages.status import ServerInfo

GRPC = b"P"  # HTTP/2 begins with "PRI".
CHANNEL = b"L"
PROBE = b"?"  # The gateway answers with its name, so that no other listener is taken for it.
COORDINATOR = authentication.GREETING[:1]
NAME_BYTES = 16

_PROBE_S = 10.0


@dataclasses.dataclass(frozen=True)
class Endpoints:
    """Where this host reaches a server: `grpc` is a host:port for TensorFlow's calls."""

    grpc: str
    gateway: tuple[str, int]


_found: BoundedDict[str, str] = BoundedDict(10_000)  # The host that each gateway answered on.


def find(server: ServerInfo, timeout_s: float) -> Endpoints:
    route, (advertised, port) = server.route, network.parted(server.address)
    if route.network == network.identity():
        inner = network.joined(network.LOOPBACK, route.inner_port)
        return Endpoints(inner, (network.LOOPBACK, port))
    hosts = list(dict.fromkeys([advertised, *route.hosts]))
    timeout_s = min(timeout_s, _PROBE_S)

    def probe(host: str) -> None:
        deadline = time.monotonic() + timeout_s
        with socket.create_connection((host, port), timeout_s) as gateway:
            gateway.sendall(PROBE)
            if network.receive(gateway, NAME_BYTES, deadline) != route.gateway.encode():
                raise ConnectionError("another program answers there")

    if (host := _found.get(route.gateway)) is None:
        try:
            host, _ = network.first_that_works(hosts, probe)
        except (OSError, UnicodeError) as error:
            raise ServiceUnavailableError(
                f"{socket.gethostname()} can't reach {server.label}, on port {port} of "
                f"{', '.join(hosts)}: {network.describe(error, timeout_s)}. Open the firewall "
                "(--port fixes the ports), or choose the network with --network-interface."
            ) from None
    _found[route.gateway] = host
    return Endpoints(network.joined(host, port), (host, port))
