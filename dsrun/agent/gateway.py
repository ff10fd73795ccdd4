"""The gateway: the one port through which a dispatcher or a worker is reached.

It runs in the agent, the process that supervises that server. A connection's first byte says which
kind it is. Plain gRPC is relayed to TensorFlow's server. A *tunnel* is gRPC too, but begins with a
handshake that proves the service's secret key. A *channel* is a trainer's connection in dsrun's own
protocol. After the same handshake it is handed to the worker as a descriptor, so that no data
passes through this process. A *probe* only checks that an address leads to this gateway.

Plain gRPC can't prove the key, so it is *screened*: let in or refused by which user has made the
connection. In a service without a key, tunnels, channels and probes are screened too.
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

from dsrun.errors import DsrunError
from dsrun.net import authentication, callers, inner_port, network, routes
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
# These limits keep a flood of connections from using up the descriptors and the threads. The first
# two count the connections that have sent nothing yet, and those that are in a handshake.
_MOST_SILENT = _MOST_UNPROVED = 256
_MOST_EACH = 128  # Connections of one host that wait to be screened.
_MOST_HOSTS = 256  # Hosts that have such connections.
# Takes callers from one address. Returns for each why it must be refused, or "" to let it in.
Judge = Callable[[list[Caller]], list[str]]


@dataclasses.dataclass(frozen=True)
class Access:
    """A gateway's rules for letting connections in.

    `judge` decides on those that can't prove the key, and `refusals` logs and counts those that are
    turned away. `plain_batches` is --no-encrypt, under which batches travel in plain text.
    """

    key: bytes = dataclasses.field(repr=False)
    judge: Judge
    refusals: Refusals
    plain_batches: bool = False
    timeout_s: float = 60.0


class Gateway:
    """Accepts a server's connections, and routes each by its first byte.

    Only a worker's gateway has `to_worker`, which gets each channel with the signer of its
    messages. `to_coordinator` is given where the coordinator can be reached through this port too.
    """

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
        # A random name, by which a probe tells this gateway from any other listener.
        self.name = secrets.token_hex(routes.HALF_NAME_BYTES)
        # Where TensorFlow's server listens. The agent sets this each time that the server comes up.
        self.server = Up(0)
        self._listener = closed_on_fork(listener)
        self._access, self._refuse = access, access.refusals.note
        self._to_worker, self._to_coordinator = to_worker, to_coordinator
        self._screening = Screening(access.judge, access.refusals, on_error)
        self._silent: dict[socket.socket, float] = {}  # Deadlines for a first byte, oldest first.
        self._unproved: dict[socket.socket, str] = {}  # Hosts in a handshake, oldest first.
        self._lock = threading.Lock()
        self._selector = selectors.DefaultSelector()
        self._closed = False
        self._relayed = threading.Event()
        threads.start("gateway", self._run, on_error)

    def route(self, hosts: list[str]) -> Route:
        """What a client needs in order to reach this gateway at one of `hosts`."""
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
        """Accept connections, and route each once its first byte has come, until `close`."""
        self._listener.setblocking(False)
        self._selector.register(self._listener, selectors.EVENT_READ)
        with self._listener, self._selector:
            while not self._closed:
                for key, _ in self._selector.select(1.0 if self._silent else None):
                    if isinstance(key.fileobj, socket.socket) and key.fileobj in self._silent:
                        self._route_connection(key.fileobj)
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
        """Close the connections that have sent nothing in time, and the oldest of more than
        `most`.
        """
        for client, deadline in list(self._silent.items()):
            if len(self._silent) <= most and time.monotonic() < deadline:
                break
            self._release(client)
            client.close()

    def _release(self, client: socket.socket) -> None:
        """Stop waiting for a connection's first byte."""
        self._selector.unregister(client)
        del self._silent[client]

    def _route_connection(self, client: socket.socket) -> None:
        """Peek at a connection's first byte, and pass it to what handles that kind."""
        self._release(client)
        # The socket is closed here in every case, so each handler gets a duplicate.
        with client, contextlib.suppress(OSError):
            request = client.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
            caller = callers.of(client)
            answer = functools.partial(_in_thread, functools.partial(self._answer, caller))
            if request == routes.COORDINATOR and self._to_coordinator:
                self._to_coordinator(client.dup())  # The coordinator checks the key itself.
            elif request == routes.GRPC:
                self._screening.screen(
                    client.dup(), caller, functools.partial(_in_thread, self._relay)
                )
            elif request in (routes.CHANNEL, routes.TUNNEL, routes.TLS, routes.PROBE):
                if self._access.key == NO_KEY:
                    self._screening.screen(client.dup(), caller, answer)
                else:
                    answer(client.dup())
            # A call for the coordinator is closed without counting as a refusal, since clients look
            # for a coordinator that has moved at every worker's port.
            elif request and request != routes.COORDINATOR:
                self._refuse(caller.host, NO_PROOF)

    def _answer(self, caller: Caller, client: socket.socket) -> None:
        """Answer a probe, or check the key and then serve a tunnel or pass a channel to the worker.

        Tunnels and channels from any other address than loopback must come inside TLS.
        """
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
                    # TLS's state can't follow a descriptor to another process. So after a handshake
                    # in TLS, the two ends encrypt each message themselves.
                    signer.encrypts = stream is not client
                    signer.has_plain_batches = access.plain_batches
                    self._to_worker(client, signer)

    @contextlib.contextmanager
    def _proving(self, client: socket.socket, caller: Caller) -> Iterator[None]:
        """Count a connection as an unfinished handshake for the length of the block.

        When there are too many, the oldest one of the host that has the most is shut down, so that
        one host can't lock the others out. A handshake that shows a wrong key is noted as a
        refusal.
        """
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
        """Show a client that it has found this gateway: it sends half of the name, and gets the
        other half.
        """
        name, half = self.name.encode(), routes.HALF_NAME_BYTES
        with self._proving(client, caller):
            if not hmac.compare_digest(network.receive(client, half, deadline), name[:half]):
                raise ProtocolError("it looks for another gateway")
        client.sendall(name[half:], socket.MSG_NOSIGNAL)

    def _start_tls(self, client: socket.socket, deadline: float) -> network.Stream:
        """Begin TLS, but only with a client whose token shows that it has the same key."""
        from dsrun.net.tls import TlsStream

        token = network.receive(client, authentication.TOKEN_BYTES, deadline)
        if not hmac.compare_digest(token, authentication.tls_token(self._access.key)):
            raise ProtocolError("it has another key")
        return TlsStream(client, self._access.key, deadline, is_server=True)

    def _check_key(self, client: network.Stream, request: bytes, deadline: float) -> Signer:
        """Have the client prove that it has the key. Raises an OSError if it can't."""
        if request not in (routes.CHANNEL, routes.TUNNEL):
            raise ProtocolError("it is not dsrun")
        handshake = ServerHandshake(routes.key_for(self._access.key, request))
        client.sendall(handshake.challenge, socket.MSG_NOSIGNAL)
        return handshake.check(network.receive(client, handshake.RESPONSE_BYTES, deadline))

    def _end_tunnel(self, stream: network.Stream, signer: Signer, caller: Caller) -> None:
        """Be the far end of a tunnel: pass its bytes to and from TensorFlow's server."""
        stream.sendall(signer.proof(), socket.MSG_NOSIGNAL)
        with _connect(self.server) as server:
            try:
                routes.join(stream, server)
            except ChangedError:
                self._refuse(f"data from {caller.host}", CHANGED)

    def _relay(self, client: socket.socket) -> None:
        """Pass a plain gRPC connection's bytes to and from TensorFlow's server."""
        with client, contextlib.suppress(OSError), _connect(self.server) as server:
            routes.splice(client, server, self._relayed.set)


def _connect(server: Up) -> socket.socket:
    """Connect to TensorFlow's server on this host.

    A guarded port admits only the special connections that `inner_port` makes.
    """
    if server.is_guarded:
        return inner_port.connect(server.port)
    return socket.create_connection((network.LOOPBACK, server.port), None)


def _in_thread(target: Callable[[socket.socket], None], client: socket.socket) -> None:
    """Call `target(client)` in a new thread, or close the connection if no thread can start."""
    if not threads.serve("caller", functools.partial(target, client)):
        client.close()


@dataclasses.dataclass
class _Waiting:
    """A connection that waits to be screened, and what to call if it is let in."""

    sock: socket.socket
    caller: Caller
    let_in: Callable[[socket.socket], None]


class _Queue:
    """Connections that wait to be screened, by host, with a thread that works through them.

    Gives `settle` all of one host's connections at once, so that a flood costs few look-ups.
    """

    def __init__(
        self,
        settle: Callable[[list[_Waiting]], None],
        refusals: Refusals,
        on_error: Callable[[Exception], object],
    ) -> None:
        self._settle, self._refusals = settle, refusals
        self._by_host: dict[str, list[_Waiting]] = {}
        self._changed = threading.Condition()
        self._is_closed = False
        threads.start("screening", self._run, on_error)

    def put(self, waiting: _Waiting) -> None:
        """Queue a connection, or refuse it if too many are waiting."""
        host = waiting.caller.host
        with self._changed:
            has_room = host in self._by_host or len(self._by_host) < _MOST_HOSTS
            if has_room and len(own := self._by_host.setdefault(host, [])) < _MOST_EACH:
                own.append(waiting)
                return self._changed.notify()
        waiting.sock.close()
        self._refusals.note(host, "it opens too many connections")

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._by_host or self._is_closed)
                if not self._by_host:
                    return
                batch = self._by_host.pop(next(iter(self._by_host)))
            self._settle(batch)


class Screening:
    """Lets in or refuses the connections that prove no key, by who has made them.

    This user's own connections on this host never wait for `judge`, which may be slow.
    """

    def __init__(
        self, judge: Judge, refusals: Refusals, on_error: Callable[[Exception], object]
    ) -> None:
        self._judge, self._refusals = judge, refusals
        self._local = _Queue(self._identify, refusals, on_error)
        self._others = _Queue(self._ask, refusals, on_error)

    def screen(
        self, sock: socket.socket, caller: Caller, let_in: Callable[[socket.socket], None]
    ) -> None:
        """Take `sock` over, and later close it or pass it to `let_in`, which must not block."""
        queue = self._local if callers.may_be_local(caller) else self._others
        queue.put(_Waiting(sock, caller, let_in))

    def close(self) -> None:
        self._local.close()
        self._others.close()

    def _identify(self, batch: list[_Waiting]) -> None:
        """Let in this user's own connections, and queue the others for the judge."""
        callers.identify([waiting.caller for waiting in batch])
        owner = callers.this_user()
        for waiting in batch:
            if waiting.caller.user == owner:
                _admit(waiting)
            else:
                self._others.put(waiting)

    def _ask(self, batch: list[_Waiting]) -> None:
        """Ask the judge about one host's connections, and let in those that it allows."""
        with contextlib.suppress(DsrunError):  # The agent notices a lost coordinator by itself.
            for waiting, reason in zip(batch, self._judge([each.caller for each in batch])):
                if reason:
                    self._refusals.note(waiting.caller.label, reason)
                else:
                    _admit(waiting)
        for waiting in batch:  # Those that were let in live on as duplicates.
            waiting.sock.close()


def _admit(waiting: _Waiting) -> None:
    """Pass a duplicate of the socket to its `let_in`, and close the original.

    A caller that has hung up is not let in: the user that was found at its port may be another.
    """
    with waiting.sock, contextlib.suppress(OSError):
        if not callers.has_left(waiting.sock):
            waiting.let_in(waiting.sock.dup())
