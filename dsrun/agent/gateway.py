"""The one port through which a dispatcher or a worker is reached.

gRPC is relayed to TensorFlow's server. A trainer's channel is handed to the worker as a descriptor,
so that no data passes through this process.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import hmac
import secrets
import selectors
import socket
import threading
import time
from collections.abc import Callable, Iterator

from dsrun.agent.screening import Judge, Screening
from dsrun.net import authentication, callers, inner_port, network, routes, splicing
from dsrun.net.authentication import NO_KEY, ServerHandshake, Signer
from dsrun.net.inheritance import closed_on_fork
from dsrun.net.messages import ProtocolError
from dsrun.net.messages.access import Caller
from dsrun.net.messages.status import Route
from dsrun.net.refusals import CHANGED, NO_PROOF, ChangedError, Refusals, is_stranger
from dsrun.process import threads
from dsrun.worker.orders import Up

_FIRST_BYTE_S = 10.0
_HANDSHAKE_S = 30.0
_MOST_SILENT = _MOST_UNPROVED = 256


@dataclasses.dataclass(frozen=True)
class Access:
    """What a gateway goes by. `judge` is for connections that can't prove the key."""

    key: bytes = dataclasses.field(repr=False)
    judge: Judge
    refusals: Refusals
    plain_batches: bool = False
    timeout_s: float = 60.0


class Gateway:
    """Accepts a server's connections, and routes each by its first byte."""

    def __init__(
        self,
        listener: socket.socket,
        access: Access,
        on_error: Callable[[Exception], object],
        *,
        to_worker: Callable[[socket.socket, Signer], None] | None = None,
        to_coordinator: Callable[[socket.socket], None] | None = None,
    ) -> None:
        self.port: int = listener.getsockname()[1]
        self.name = secrets.token_hex(routes.HALF_NAME_BYTES)
        self.server = Up(0)  # TensorFlow's, once it is up.
        self._listener = closed_on_fork(listener)
        self._access, self._refuse = access, access.refusals.note
        self._to_worker, self._to_coordinator = to_worker, to_coordinator
        self._screening = Screening(access.judge, access.refusals, on_error)
        self._silent: dict[socket.socket, float] = {}  # Oldest first, as are the next.
        self._unproved: dict[socket.socket, str] = {}
        self._lock = threading.Lock()
        self._selector = selectors.DefaultSelector()
        self._closed = False
        self._relayed = threading.Event()
        threads.start("gateway", self._run, on_error)

    def route(self, hosts: list[str]) -> Route:
        here = network.identity()
        return Route(hosts, self.name, here, self.server.port, self._access.plain_batches)

    def has_relayed(self) -> bool:
        """Whether any gRPC traffic has passed since the last call."""
        relayed = self._relayed.is_set()
        self._relayed.clear()
        return relayed

    def close(self) -> None:
        self._closed = True
        self._screening.close()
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
            client, _ = self._listener.accept()
        except OSError:
            time.sleep(0.01)  # Out of descriptors, perhaps; the listener stays readable then.
            return
        client.settimeout(None)  # The program may have set a default.
        self._silent[client] = time.monotonic() + _FIRST_BYTE_S
        self._selector.register(client, selectors.EVENT_READ)

    def _drop_silent(self, most: int) -> None:
        for client, deadline in list(self._silent.items()):
            if len(self._silent) <= most and time.monotonic() < deadline:
                break
            self._release(client)
            client.close()

    def _release(self, client: socket.socket) -> None:
        self._selector.unregister(client)
        del self._silent[client]

    def _greet(self, client: socket.socket) -> None:
        self._release(client)
        with client, contextlib.suppress(OSError):
            request = client.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
            caller = callers.of(client)
            answer = functools.partial(_in_thread, functools.partial(self._answer, caller))
            if request == routes.COORDINATOR and self._to_coordinator:
                self._to_coordinator(client.dup())  # Which asks for the key by itself.
            elif request == routes.GRPC:
                self._screening.screen(
                    client.dup(), caller, functools.partial(_in_thread, self._relay)
                )
            elif request in (routes.CHANNEL, routes.TUNNEL, routes.TLS, routes.PROBE):
                if self._access.key == NO_KEY:
                    self._screening.screen(client.dup(), caller, answer)
                else:
                    answer(client.dup())
            elif request and request != routes.COORDINATOR:  # That may only have moved.
                self._refuse(caller.host, NO_PROOF)

    def _answer(self, caller: Caller, client: socket.socket) -> None:
        deadline, access = time.monotonic() + _HANDSHAKE_S, self._access
        with client, contextlib.suppress(OSError):
            network.tune(client, access.timeout_s)
            request = client.recv(1)
            if request == routes.PROBE:
                self._answer_probe(client, caller, deadline)
            elif request != routes.TLS and caller.host != network.LOOPBACK:
                self._refuse(caller.host, "it does not encrypt")
            else:
                stream: network.Stream = client
                with self._proving(client, caller):
                    if request == routes.TLS:
                        stream = self._start_tls(client, deadline)
                        request = network.receive(stream, 1, deadline)
                    signer = self._check_key(stream, request, deadline)
                client.settimeout(None)
                if request == routes.TUNNEL:
                    self._end_tunnel(stream, signer, caller)
                elif self._to_worker:
                    signer.encrypts = stream is not client
                    signer.has_plain_batches = access.plain_batches
                    self._to_worker(client, signer)

    @contextlib.contextmanager
    def _proving(self, client: socket.socket, caller: Caller) -> Iterator[None]:
        """Limit the unfinished handshakes, at the cost of the host that has the most."""
        with self._lock:
            self._unproved[client] = caller.host
            if len(self._unproved) > _MOST_UNPROVED:
                ((busiest, _),) = collections.Counter(self._unproved.values()).most_common(1)
                oldest = next(sock for sock, host in self._unproved.items() if host == busiest)
                del self._unproved[oldest]
                with contextlib.suppress(OSError):
                    oldest.shutdown(socket.SHUT_RDWR)
        try:
            yield
        except OSError as error:
            if is_stranger(error):
                self._refuse(caller.host, NO_PROOF)
            raise
        finally:
            with self._lock:
                self._unproved.pop(client, None)

    def _answer_probe(self, client: socket.socket, caller: Caller, deadline: float) -> None:
        name, half = self.name.encode(), routes.HALF_NAME_BYTES
        with self._proving(client, caller):
            if not hmac.compare_digest(network.receive(client, half, deadline), name[:half]):
                raise ProtocolError("it looks for another gateway")
        client.sendall(name[half:], socket.MSG_NOSIGNAL)

    def _start_tls(self, client: socket.socket, deadline: float) -> network.Stream:
        from dsrun.net.tls import TlsStream

        token = network.receive(client, authentication.TOKEN_BYTES, deadline)
        if not hmac.compare_digest(token, authentication.tls_token(self._access.key)):
            raise ProtocolError("it has another key")
        return TlsStream(client, self._access.key, deadline, is_server=True)

    def _check_key(self, client: network.Stream, request: bytes, deadline: float) -> Signer:
        if request not in (routes.CHANNEL, routes.TUNNEL):
            raise ProtocolError("it is not dsrun")
        handshake = ServerHandshake(routes.key_for(self._access.key, request))
        client.sendall(handshake.challenge, socket.MSG_NOSIGNAL)
        return handshake.check(network.receive(client, handshake.RESPONSE_BYTES, deadline))

    def _end_tunnel(self, stream: network.Stream, signer: Signer, caller: Caller) -> None:
        stream.sendall(signer.proof(), socket.MSG_NOSIGNAL)
        with _connect(self.server) as server:
            try:
                routes.join(stream, server)
            except ChangedError:
                self._refuse(f"data from {caller.host}", CHANGED)

    def _relay(self, client: socket.socket) -> None:
        with client, contextlib.suppress(OSError), _connect(self.server) as server:
            splicing.join(client, server, self._relayed.set)


def _connect(server: Up) -> socket.socket:
    if server.is_guarded:
        return inner_port.connect(server.port)
    return socket.create_connection((network.LOOPBACK, server.port), None)


def _in_thread(target: Callable[[socket.socket], None], client: socket.socket) -> None:
    if not threads.serve("caller", functools.partial(target, client)):
        client.close()
