"""Reaches a dispatcher or a worker from this host.

Each server stands behind a *gateway*, one port that checks callers and passes them on. A client's
first byte says what it wants there.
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

# By its name, the host that each gateway has answered on.
_gateway_hosts: BoundedDict[str, str] = BoundedDict(10_000)


def is_here(server: ServerInfo) -> bool:
    """Whether the server runs on this host."""
    return server.route.network == network.identity()


def find(server: ServerInfo, timeout_s: float) -> tuple[str, int]:
    """The address at which this host reaches the server's gateway.

    The first call probes the server's addresses. Raises ServiceUnavailableError if none answers.
    """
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
    """Connects to a worker, and returns the socket and its signer once both have proved the key."""
    with _authenticated(server, service, CHANNEL) as (sock, stream, signer):
        signer.encrypts, signer.has_plain_batches = stream is not sock, server.route.plain_batches
        authentication.await_proof(sock, signer, time.monotonic() + service.timeout)
        return closed_on_fork(sock.dup()), signer


def carry(client: socket.socket, server: ServerInfo, service: Service) -> None:
    """Relays a gRPC client's connection to TensorFlow's server, until either ends."""
    with _authenticated(server, service, TUNNEL) as (_, stream, signer):
        authentication.await_proof(stream, signer, time.monotonic() + service.timeout)
        join(stream, client)


def join(stream: network.Stream, plain: socket.socket) -> None:
    """Relays between a socket or TLS stream and a plain socket, until either side ends.

    Raises ChangedError if encrypted data was tampered with.
    """
    if isinstance(stream, socket.socket):
        return splicing.join(stream, plain)
    from dsrun.net import tls

    assert isinstance(stream, tls.TlsStream)
    tls.pump(stream, plain)


@contextlib.contextmanager
def _authenticated(
    server: ServerInfo, service: Service, request: bytes
) -> Iterator[tuple[socket.socket, network.Stream, Signer]]:
    """Connects to a gateway, makes the `request`, and proves the key: in TLS, if on another host.

    It yields the socket, the stream to use over it, and the signer. The caller must still await the
    server's proof.
    """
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
    """The key for a handshake with a gateway, which is bound to the kind of request.

    So that nobody can pass a client of the coordinator on to a gateway, or the reverse.
    """
    return request + key
