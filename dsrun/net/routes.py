"""How to get to a dispatcher or a worker from this host.

Each server stands behind a door on one port. The first byte that a client sends says what it wants.
"""

from __future__ import annotations

import dataclasses
import socket
import time
from collections.abc import Mapping
from typing import Any

from dsrun.errors import ServiceUnavailableError
from dsrun.net import authentication, network

GRPC = b"P"  # HTTP/2 begins with "PRI".
LANE = b"L"
PROBE = b"?"  # The door answers with its name, so that no other listener is taken for it.
COORDINATOR = authentication.GREETING[:1]
NAME_BYTES = 16

_PROBE_S = 10.0


@dataclasses.dataclass(frozen=True)
class Route:
    server: str  # host:port for gRPC.
    door: tuple[str, int]
    label: str


_found: dict[str, str] = {}  # The host that each door answered on.


def label(server: Mapping[str, Any]) -> str:
    """How messages name an entry of the status document."""
    role = f"worker {server['rank']}" if "rank" in server else "the dispatcher"
    return f"{role} on {server['host']} ({server['address']})"


def find(server: Mapping[str, Any], timeout_s: float) -> Route:
    """`server` is an entry of the status document."""
    way, (advertised, port) = server["route"], network.parted(server["address"])
    if way["network"] == network.identity():
        inner = network.joined(network.LOOPBACK, way["inner_port"])
        return Route(inner, (network.LOOPBACK, port), label(server))
    hosts = list(dict.fromkeys([advertised, *way["hosts"]]))
    timeout_s = min(timeout_s, _PROBE_S)

    def probe(host: str) -> None:
        deadline = time.monotonic() + timeout_s
        with socket.create_connection((host, port), timeout_s) as door:
            door.sendall(PROBE)
            if network.receive(door, NAME_BYTES, deadline) != way["door"].encode():
                raise ConnectionError("another program answers there")

    if way["door"] not in _found:
        try:
            _found[way["door"]], _ = network.first_that_works(hosts, probe)
        except (OSError, UnicodeError) as error:
            raise ServiceUnavailableError(
                f"{socket.gethostname()} can't reach {label(server)}, on port {port} of "
                f"{', '.join(hosts)}: {network.describe(error, timeout_s)}. Open the firewall "
                "(--port fixes the ports), or choose the network with --network-interface."
            ) from None
    host = _found[way["door"]]
    return Route(network.joined(host, port), (host, port), label(server))
