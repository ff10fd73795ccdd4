"""How to get to a dispatcher or a worker from this host.

Each server stands behind a gateway on one port. A client's first byte says what it wants.
"""

from __future__ import annotations

import contextlib
import socket
import time
from collections.abc import Iterator

from dsrun.bounded import BoundedDict
from dsrun.errors import ServiceUnavailableError
from dsrun.net import authentication, network, splicing
from dsrun.net.authentication import Signer
from dsrun.net.calls import Service
from dsrun.net.inheritance import closed_on_fork
from dsrun.net.messages.status import ServerInfo

GRPC = b"P"  # HTTP/2 begins with "PRI".
CHANNEL = b"L"  # A trainer's channel, after the proof of the key.
TUNNEL = b"G"  # gRPC, after the proof of the key.
TLS = b"T"  # A token and a TLS handshake follow, and inside that CHANNEL or TUNNEL.
# The first half of the gateway's name follows. The gateway answers with the second, so that no
# other listener is taken for it.
PROBE = b"?"
COORDINATOR = authentication.GREETING[:1]
HALF_NAME_BYTES = 16

_PROBE_S = 10.0

_gateway_hosts: BoundedDict[str, str] = BoundedDict(
    10_000
)  # The host that each gateway answered on.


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

    if (host := _gateway_hosts.get(route.gateway)) is None:
        try:
            host, _ = network.first_that_works(hosts, probe)
        except (OSError, UnicodeError) as error:
            raise ServiceUnavailableError(
                f"{socket.gethostname()} can't reach {server.label}, on port {port} of "
                f"{', '.join(hosts)}: {network.describe(error, timeout_s)}. Open the firewall "
                "(--port fixes the ports), or choose the network with --network-interface."
            ) from None
    _gateway_hosts[route.gateway] = host
    return host, port


def open_channel(server: ServerInfo, service: Service) -> tuple[socket.socket, Signer]:
    """A connection to a worker, on which both ends have proved the key."""
    with _authenticated(server, service, CHANNEL) as (sock, stream, signer):
        signer.encrypts, signer.has_plain_batches = stream is not sock, server.route.plain_batches
        authentication.await_proof(sock, signer, time.monotonic() + service.timeout)
        return closed_on_fork(sock.dup()), signer


def carry(client: socket.socket, server: ServerInfo, service: Service) -> None:
    """Join a gRPC client to TensorFlow's server, until either ends."""
    with _authenticated(server, service, TUNNEL) as (_, stream, signer):
        authentication.await_proof(stream, signer, time.monotonic() + service.timeout)
        join(stream, client)


def join(stream: network.Stream, plain: socket.socket) -> None:
    """Copy both ways, until either side ends. Raises ChangedError."""
    if isinstance(stream, socket.socket):
        return splicing.join(stream, plain)
    from dsrun.net import tls

    assert isinstance(stream, tls.TlsStream)
    tls.pump(stream, plain)


@contextlib.contextmanager
def _authenticated(
    server: ServerInfo, service: Service, request: bytes
) -> Iterator[tuple[socket.socket, network.Stream, Signer]]:
    """This side has proved the key, in TLS if the server is on another host."""
    timeout_s, key = service.timeout, service.key
    with closed_on_fork(socket.create_connection(find(server, timeout_s), timeout_s)) as sock:
        network.tune(sock, timeout_s)
        stream: network.Stream = sock
        deadline = time.monotonic() + timeout_s
        if not is_here(server):
            from dsrun.net.tls import TlsStream  # A service on one host never needs its 15 MB.

            sock.sendall(TLS + authentication.tls_token(key), socket.MSG_NOSIGNAL)
            stream = TlsStream(sock, key, deadline, is_server=False)
        stream.sendall(request, socket.MSG_NOSIGNAL)
        greeting = authentication.greet(stream, deadline)
        yield sock, stream, authentication.prove(stream, greeting, key_for(key, request), deadline)


def key_for(key: bytes, request: bytes) -> bytes:
    """So that nobody can pass a client of the coordinator on to a gateway, or the reverse."""
    return request + key
