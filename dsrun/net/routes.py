"""How to get to a dispatcher or a worker from this host.

Each server stands behind a gateway on one port. A client's first byte says what it wants.
"""

from __future__ import annotations

import socket
import time

from dsrun.bounded import BoundedDict
from dsrun.errors import ServiceUnavailableError
from dsrun.net import authentication, network
from dsrun.net.authentication import Signer
from dsrun.net.calls import Service
from dsrun.net.inheritance import closed_on_fork
from dsrun.net.messages.status import ServerInfo

GRPC = b"P"  # HTTP/2 begins with "PRI".
CHANNEL = b"L"
TUNNEL = b"G"  # gRPC, after the proof of the key.
TLS = b"T"  # A TLS handshake follows, and inside it CHANNEL or TUNNEL.
# The first half of the gateway's name follows. The gateway answers with the second, so that no
# other listener is taken for it.
PROBE = b"?"
COORDINATOR = authentication.GREETING[:1]
HALF_NAME_BYTES = 16

_PROBE_S = 10.0

_found: BoundedDict[str, str] = BoundedDict(10_000)  # The host that each gateway answered on.


def is_here(server: ServerInfo) -> bool:
    return server.route.network == network.identity()


def find(server: ServerInfo, timeout_s: float) -> tuple[str, int]:
    """Where this host reaches the server's gateway."""
    route, (advertised, port) = server.route, network.parted(server.address)
    if is_here(server):
        return network.LOOPBACK, port
    hosts = list(dict.fromkeys([advertised, *route.hosts]))
    timeout_s, name = min(timeout_s, _PROBE_S), route.gateway.encode()

    def probe(host: str) -> None:
        deadline = time.monotonic() + timeout_s
        with socket.create_connection((host, port), timeout_s) as gateway:
            gateway.sendall(PROBE + name[:HALF_NAME_BYTES], socket.MSG_NOSIGNAL)
            if network.receive(gateway, HALF_NAME_BYTES, deadline) != name[HALF_NAME_BYTES:]:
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
    return host, port


def enter(server: ServerInfo, service: Service, request: bytes) -> tuple[socket.socket, Signer]:
    """A CHANNEL or a TUNNEL, on which both ends have proved the key."""
    timeout_s = service.timeout
    sock = closed_on_fork(socket.create_connection(find(server, timeout_s), timeout_s))
    try:
        network.tune(sock, timeout_s)
        if server.route.encrypted and not is_here(server):
            sock.sendall(TLS, socket.MSG_NOSIGNAL)
            sock = closed_on_fork(_decrypted(sock, server, service, request))
        sock.sendall(request, socket.MSG_NOSIGNAL)
        key, deadline = key_for(service.key, request), time.monotonic() + timeout_s
        return sock, authentication.client_handshake(sock, key, deadline)
    except BaseException:
        sock.close()
        raise


def key_for(key: bytes, request: bytes) -> bytes:
    """So that nobody can pass a client of the coordinator on to a gateway, or the reverse."""
    return request + key


def _decrypted(
    sock: socket.socket, server: ServerInfo, service: Service, request: bytes
) -> socket.socket:
    from dsrun.net import decryption  # Most services never need the 15 MB of TLS.

    start = decryption.in_helper if request == CHANNEL else decryption.in_thread
    return start(sock, service.key, service.timeout, server.label)
