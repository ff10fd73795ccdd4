"""The client's side of a session with the coordinator, the process that manages a service.

A client sends one typed request at a time, and gets a reply or an error. In a service that
`may_move`, another of its processes takes over from a coordinator that is lost, at a new address.

A *witness* is a thread that tells the coordinator which user owns a socket on this host (see
`callers`). The coordinator may ask a client to start one.
"""

from __future__ import annotations

import contextlib
import functools
import select
import socket
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from dsrun import errors
from dsrun.bounded import BoundedDict
from dsrun.errors import DsrunError, ServiceUnavailableError
from dsrun.net import authentication, callers, messages, network
from dsrun.net.authentication import Signer
from dsrun.net.inheritance import closed_on_fork
from dsrun.net.messages import Answer, Call, Reply
from dsrun.net.messages.access import Introduce


class ServiceEndedError(ServiceUnavailableError):
    """The coordinator itself says that the service ends, so no other will take its place."""


# These errors keep their class when the coordinator sends them, and any other arrives as a plain
# DsrunError. A subclass must come before its base.
_ERRORS_THAT_TRAVEL = (
    errors.ConfigError,
    errors.PipelineError,
    ServiceEndedError,
    ServiceUnavailableError,
)
_OVERDUE_S = 1.0  # A reply is overdue this long after the wait that its request allows.
_connections: weakref.WeakSet[Connection] = weakref.WeakSet()
# For each service's key, the address that answered last, which is tried first.
_last_answered: BoundedDict[bytes, tuple[str, int]] = BoundedDict(1000)
# For each service's key, the login name of the user who runs that service.
owners: BoundedDict[bytes, str] = BoundedDict(1000)
# A count that threads can change safely: it has an item for each open as_part_of_a_service().
_service_parts: list[None] = []


class Service(Protocol):
    """What it takes to reach a service. A TfDataServiceConfig is one."""

    @property
    def addresses(self) -> Mapping[str, Sequence[tuple[str, int]]]: ...
    @property
    def key(self) -> bytes: ...
    @property
    def timeout(self) -> float: ...
    @property
    def service_id(self) -> str: ...
    @property
    def may_move(self) -> bool: ...


class _Opened(NamedTuple):
    """An authenticated connection. `stream` is the socket itself, or TLS over it."""

    sock: socket.socket
    stream: network.Stream
    signer: Signer

    def discard(self) -> None:
        self.sock.close()


@contextlib.contextmanager
def as_part_of_a_service() -> Iterator[None]:
    """Marks this process as one of the service's own, whose connections start no witness.

    The service's hosts need none, since the agents that supervise its servers do that work there.
    """
    _service_parts.append(None)
    try:
        yield
    finally:
        _service_parts.pop()


class Connection(contextlib.AbstractContextManager["Connection"]):
    """A session with the coordinator. Threads may share it, and take turns.

    The coordinator ties state to the session, so one that breaks is never reopened in silence:
    every later call raises.
    """

    def __init__(
        self,
        service: Service,
        connect_timeout_s: float | None = None,
        elsewhere: Sequence[tuple[str, int]] = (),
    ) -> None:
        """Connects to the first address that answers, and introduces this user.

        `elsewhere` has further addresses, at which a coordinator that has moved may be.
        """
        self._service = service
        self._call_lock = threading.Lock()
        self._end_cause: str | None = None
        addresses = [address for pairs in service.addresses.values() for address in pairs]
        self._where = (
            ", ".join(network.format_address(*address) for address in addresses) or "no address"
        )
        if not addresses:
            raise self.unavailable("the config lists none")
        latest = _last_answered.get(service.key)
        # An address that the config does not list is tried only if the coordinator may have moved.
        first = [latest] if latest and (service.may_move or latest in addresses) else []
        addresses = list(dict.fromkeys([*first, *addresses, *elsewhere]))
        timeout_s = connect_timeout_s or service.timeout
        try:
            address, opened = network.first_that_works(
                addresses, lambda address: _open(address, service, timeout_s), _Opened.discard
            )
        except (OSError, UnicodeError) as error:
            raise self.unavailable(network.describe(error, timeout_s)) from error
        self._socket, self._stream, self._signer = opened
        self.address = _last_answered[service.key] = address
        self._where = network.format_address(*address)
        _connections.add(self)
        self.source: tuple[str, int] = self._socket.getsockname()[:2]
        greeted = self.call(Introduce(callers.this_user()))
        owners[service.key] = greeted.owner
        if greeted.wants_witness and not _service_parts:
            connect_again = functools.partial(Connection, service, timeout_s, elsewhere)
            callers.start_witness(
                (service.key, address), callers.ThisHost(), connect_again, service.timeout
            )

    def call(self, request: Call[Reply], meanwhile: Callable[[], None] | None = None) -> Reply:
        """Sends a request, and returns its reply.

        Raises the handler's DsrunError, or ServiceUnavailableError if the session breaks.
        `meanwhile` is called about once a second while the reply is overdue.
        """
        return reply_of(request, self.exchange(request, meanwhile))

    def exchange(self, request: Call[Reply], meanwhile: Callable[[], None] | None = None) -> Answer:
        """Like `call`, but a handler's error stays in the answer."""
        # A request with `wait_s` lets the coordinator hold its reply back for that long.
        wait_s = getattr(request, "wait_s", 0.0)
        timeout_s = self._service.timeout + wait_s
        with self._call_lock:
            if self._end_cause:
                raise self.unavailable(self._end_cause)
            packed, deadline = self._signer.pack(request), time.monotonic() + timeout_s
            try:
                self._socket.settimeout(timeout_s)
                self._stream.sendall(packed, socket.MSG_NOSIGNAL)
                while meanwhile and self._is_silent(wait_s + _OVERDUE_S, deadline):
                    meanwhile()
                header = network.receive(self._stream, authentication.HEADER.size, deadline)
                body = network.receive(self._stream, authentication.body_length(header), deadline)
                return messages.one_of(self._signer.unpack(header, body), Answer)
            except OSError as error:  # After any failure the stream is out of step.
                raise self.unavailable(self._end(network.describe(error, timeout_s))) from None
            except BaseException:
                # The reply still to come would be taken for the next call's.
                self._end("an earlier call was interrupted")
                raise
            finally:
                if self._end_cause:
                    self._socket.close()

    def _is_silent(self, for_s: float, deadline: float) -> bool:
        """Waits `for_s` for a reply, and says whether none came.

        If the deadline is nearer than that, it returns False at once, and leaves the wait to the
        read.
        """
        has_time = time.monotonic() + for_s < deadline
        return has_time and not network.is_ready(self._socket, select.POLLIN, for_s)

    def wait_closed(self, timeout_s: float) -> bool:
        """Wait for the coordinator to end the session, and say whether it did."""
        with self._call_lock, contextlib.suppress(network.ClosedError), network.as_closed():
            deadline = time.monotonic() + timeout_s
            try:
                while True:
                    network.receive(self._socket, 1, deadline)
            except socket.timeout:
                return False
        return True

    def close(self, cause: str = "this connection was closed") -> None:
        """End the session. A call that another thread is waiting in raises."""
        self._end(cause)
        # Under a running call the descriptor must stay, or its number could be reused.
        if self._call_lock.acquire(blocking=False):
            self._socket.close()
            self._call_lock.release()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _end(self, cause: str) -> str:
        """Shuts the socket down, and returns the first cause that was given for the end."""
        self._end_cause = self._end_cause or cause
        network.shut_down(self._socket)
        return self._end_cause

    def unavailable(self, cause: str) -> ServiceUnavailableError:
        """The error that tells a user that this coordinator does not answer, and why."""
        name = f"The dsrun service {self._service.service_id}".strip()
        return ServiceUnavailableError(
            f"{name} at {self._where} does not answer: {cause}. "
            "See its log, and start it again with `dsrun compute` if it has ended."
        )


def abandon(key: bytes, address: tuple[str, int] | None = None) -> None:
    """Ends this process's sessions with a coordinator that was replaced, and may never answer.

    They are those of the service with this `key`, and with an `address`, only those to that one.
    """
    for connection in _connections.copy():
        if connection._service.key == key and address in (None, connection.address):
            connection.close("its coordinator has moved")


def has_answered(service: Service) -> bool:
    """Whether this process has ever reached the service."""
    return service.key in _last_answered


def error_answer(error: DsrunError) -> Answer:
    """Turns a handler's error into the answer that `reply_of` raises it from."""
    kind = next((kind for kind in _ERRORS_THAT_TRAVEL if isinstance(error, kind)), DsrunError)
    return Answer(error=(kind.__name__, str(error)))


def reply_of(request: Call[Reply], answer: Answer) -> Reply:
    """The reply in an answer, as the type that the request names. Raises the answer's error."""
    if answer.error:
        name, text = answer.error
        raise next((kind for kind in _ERRORS_THAT_TRAVEL if kind.__name__ == name), DsrunError)(
            text
        )
    return messages.convert(answer.reply, request.reply_type())


def is_alive(service: Service, timeout_s: float) -> bool:
    """Whether this very service answers. Another one that took over its port has another key."""
    try:
        Connection(service, timeout_s).close()
    except ServiceUnavailableError:
        return False
    return True


def _open(address: tuple[str, int], service: Service, timeout_s: float) -> _Opened:
    """Connects to one address and does the handshake, in TLS if the coordinator demands that."""
    deadline, key = time.monotonic() + timeout_s, service.key
    sock = closed_on_fork(socket.create_connection(address, timeout_s))
    try:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        stream: network.Stream = sock
        greeting = authentication.greet_coordinator(sock, key, deadline)
        if greeting == authentication.START_TLS:
            from dsrun.net.tls import TlsStream

            stream = TlsStream(sock, key, deadline, is_server=False)
            greeting = authentication.greet(stream, deadline)
        else:
            # Without TLS the key is bound to this host, so nobody can relay the session to another.
            key = authentication.host_token() + key
        signer = authentication.prove(stream, greeting, key, deadline)
        authentication.await_proof(stream, signer, deadline)
        return _Opened(sock, stream, signer)
    except BaseException:
        sock.close()
        raise
