"""How connections get to a dispatcher or a worker: directly, relayed, or through a tunnel.

Those are a service's *servers*. Each stands behind a *gateway*, one port that checks callers and
passes them on. A client's first byte says what it wants there. This module has the client's side of
that, and the functions that relay one connection to another, in the kernel where they can.

A trainer opens a *channel* to a worker, on which both ends prove that they hold the service's key.
TensorFlow's servers speak gRPC, and can't encrypt or prove anything. A worker would run the graphs
of whoever has taken a lost dispatcher's port, and a dispatcher would give its graphs to whoever has
a lost worker's. So each of them is given a port on loopback to call instead, a Tunnel or a Proxy,
which carries its gRPC to the other's gateway in a connection that proves the key.
"""

from __future__ import annotations

import abc
import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator

from dsrun.bounded import BoundedDict
from dsrun.errors import DsrunError, ServiceUnavailableError
from dsrun.net import authentication, callers, network
from dsrun.net.authentication import Signer
from dsrun.net.calls import Service
from dsrun.net.inheritance import closed_on_fork
from dsrun.net.messages.status import ServerInfo
from dsrun.net.refusals import CHANGED, INNER_PORT, ChangedError, Refusals

# These are the first bytes that a gateway knows.
GRPC = b"P"  # Plain gRPC, since HTTP/2 begins with "PRI".
CHANNEL = b"L"  # A trainer's channel, after the proof of the key.
TUNNEL = b"G"  # gRPC, after the proof of the key.
TLS = b"T"  # A token and a TLS handshake follow, and inside that CHANNEL or TUNNEL.
# A probe tests an address. The first half of the gateway's random name follows, and the gateway
# answers with the second, so that no other listener is taken for it.
PROBE = b"?"
# A client is looking for a coordinator that has moved to this gateway's process.
COORDINATOR = authentication.GREETING[:1]
HALF_NAME_BYTES = 16

_PROBE_S = 10.0

# By its name, the host that each gateway has answered on.
_gateway_hosts: BoundedDict[str, str] = BoundedDict(10_000)
_CHUNK_BYTES = 1 << 20
_RETRY_S = 0.01


def is_here(server: ServerInfo) -> bool:
    """Whether the server runs on this host."""
    return server.route.network == network.identity()


def find(server: ServerInfo, timeout_s: float) -> tuple[str, int]:
    """The address at which this host reaches the server's gateway.

    The first call probes the server's addresses. Raises ServiceUnavailableError if none answers.
    """
    route, (advertised, port) = server.route, network.parse_address(server.address)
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
        # TLS, which is used between hosts, ends with the handshake, since its state could not
        # follow the socket to another process. From here on the channel encrypts its own messages.
        signer.encrypts, signer.has_plain_batches = stream is not sock, server.route.plain_batches
        authentication.await_proof(sock, signer, time.monotonic() + service.timeout)
        return closed_on_fork(sock.dup()), signer  # `_authenticated` closes the original.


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
        return splice(stream, plain)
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

    So nobody can pass a client of the coordinator on to a gateway, or the reverse.
    """
    return request + key


def splice(
    first: socket.socket, second: socket.socket, on_data: Callable[[], None] = lambda: None
) -> None:
    """Copies both ways until either side ends, and then ends both. `on_data` is told of traffic."""
    for side in first, second:
        side.settimeout(None)  # The program may have set a default.
        side.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        side.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    forward = threading.Thread(target=_copy, args=(first, second, on_data), daemon=True)
    forward.start()
    _copy(second, first, on_data)
    forward.join()


def _copy(source: socket.socket, target: socket.socket, on_data: Callable[[], None]) -> None:
    """Copies one way until the source ends, and then ends both connections."""
    with contextlib.suppress(OSError):  # Whatever has failed, both peers see the connection end.
        if hasattr(os, "splice"):  # From Python 3.10 on. It spares the copies in user space.
            _splice(source.fileno(), target.fileno(), on_data)
        else:
            while data := source.recv(_CHUNK_BYTES):
                on_data()
                target.sendall(data)
    for side in source, target:
        network.shut_down(side)


def _splice(source: int, target: int, on_data: Callable[[], None]) -> None:
    """Moves data between two sockets through a pipe, until the source ends."""
    outlet, inlet = os.pipe()
    try:
        while count := os.splice(source, inlet, _CHUNK_BYTES):
            on_data()
            while count:
                count -= os.splice(outlet, target, count)
    finally:
        os.close(outlet)
        os.close(inlet)


class _LoopbackPort(abc.ABC):
    """Listens at `address` on loopback, and relays this user's connections to a server."""

    def __init__(self, service: Service, refusals: Refusals | None) -> None:
        self._service, self._refusals = service, refusals or Refusals()
        self._is_closed = False
        self._listener = closed_on_fork(network.listen([network.LOOPBACK], None))
        self._listener.settimeout(None)
        self.address = network.format_address(*self._listener.getsockname())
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
        """Relays one client until it ends. After a failure, the client only sees a hang-up."""
        with client, contextlib.suppress(OSError, DsrunError):
            server = self._server_for(client)
            try:
                carry(client, server, self._service)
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

    A dispatcher can't use a Tunnel for each worker. It gives its workers' addresses out to readers,
    so it must know them by their real ones.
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
    # The exception is a host that can't exist, since to an older gRPC an empty list matches all.
    os.environ.update(grpc_proxy=f"http://{address}", no_grpc_proxy="none.invalid")
