"""The coordinator's server: accepts connections, has clients prove the key, and runs their calls.

The *key* is the service's shared secret. A *session* is one connection whose client has proved it,
and all of its messages are signed. Handlers see a session as a `Peer`, and tie to it whatever must
end when the client does. A *long poll* is a call whose handler waits for something to change. All
of this runs in one asyncio event loop.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import errno
import hmac
import inspect
import logging
import math
import resource
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from typing import Any

from dsrun.errors import DsrunError
from dsrun.net import authentication, callers, calls, messages, network
from dsrun.net.authentication import GREETING, RefusedError, ServerHandshake, Signer
from dsrun.net.inheritance import closed_on_fork
from dsrun.net.messages import Answer, Handler, ProtocolError
from dsrun.net.messages.access import Caller
from dsrun.net.refusals import NO_PROOF, Refusals, is_stranger

_log = logging.getLogger(__name__)

_HANDSHAKE_S = 10.0
_MOST_HANDSHAKES_PER_HOST = 256
_RETRY_S = 0.1  # The pause after a failure to accept.
_WARNING_S = 60.0  # How long such a failure stays in the status.

# Says why a caller must be refused, or "".
Check = Callable[[Caller], Awaitable[str]]


class _NotAllowedError(RefusedError):
    """A caller has passed the handshake, but the `Check` refuses it for this reason."""


class Peer:
    """One authenticated session. A handler that still waits when it ends is cancelled."""

    def __init__(self, host: str, reached: str, close: Callable[[], None], port: int = 0) -> None:
        self.close = close
        self.host, self.port = host, port
        self.reached = reached  # The coordinator's address that it connected to.
        self._callbacks: list[Callable[[], object]] = []

    def on_close(self, callback: Callable[[], object]) -> None:
        """Have a function called when the session ends."""
        self._callbacks.append(callback)

    def closed(self) -> None:
        """Run the callbacks of `on_close`, in order. The session has ended."""
        while self._callbacks:
            try:
                self._callbacks.pop(0)()
            except Exception:
                _log.exception("Clearing up after a client failed.")


@dataclasses.dataclass(eq=False)
class _Connection:
    """A client's connection. `raw` stays the plain writer once TLS has replaced `writer`."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    raw: asyncio.StreamWriter
    signer: Signer | None = None  # Set from the end of the handshake until the session ends.

    async def start_tls(self, key: bytes) -> None:
        """Switch the connection to TLS, with a certificate derived from the service's key."""
        from dsrun.net import tls

        loop, self.reader = asyncio.get_running_loop(), asyncio.StreamReader()
        protocol = asyncio.StreamReaderProtocol(self.reader)
        context = tls.context(key, is_server=True)
        transport = await loop.start_tls(self.raw.transport, protocol, context, server_side=True)
        if transport is None:
            raise ConnectionResetError
        protocol.connection_made(transport)
        self.writer = asyncio.StreamWriter(transport, protocol, self.reader, loop)

    def close(self) -> None:
        self.writer.close()
        # Closing only the TLS writer would wait for the client to answer.
        self.raw.close()


class Sessions:
    """Serves every client's session, one call at a time for each."""

    def __init__(
        self,
        key: bytes,
        handlers: Iterable[Handler],
        check: Check | None = None,
        timeout_s: float = 60.0,
        refusals: Refusals | None = None,
    ) -> None:
        """`check` decides who gets in where the service has no key.

        `timeout_s` is how long a client's host may be unreachable before its session ends.
        `refusals` logs and counts the clients that are turned away.
        """
        self.acceptor = Acceptor(self._session)
        self._check, self._refusals = check, refusals or Refusals()
        self._timeout_s = timeout_s
        self._handshaking: dict[str, list[_Connection]] = {}
        self._key = key
        self._handlers = {kind.__name__: (kind, handler) for kind, handler in handlers}
        self._open: dict[_Connection, asyncio.Task[Any]] = {}
        # Left in each session at the end, as the answer to whatever its client asks next.
        self.farewell: DsrunError | None = None

    async def serve(self, listener: socket.socket, until: Awaitable[object]) -> None:
        """Answer clients on `listener`, and at the end close it and every session."""
        try:
            async with self.acceptor.accepting(listener):
                await until
        finally:
            for connection in self._open:
                if self.farewell and connection.signer:
                    connection.writer.write(
                        connection.signer.pack(calls.error_answer(self.farewell))
                    )
                connection.close()
            if self._open:
                await asyncio.wait(self._open.values(), timeout=1.0)

    def drop_all(self) -> None:
        """Break off every session without a farewell."""
        for connection in self._open:
            connection.raw.transport.abort()

    async def _session(self, client: socket.socket) -> None:
        """Serve one client from its handshake until it leaves, and then clear up after it."""
        reader, writer = await asyncio.open_connection(sock=client)
        task, connection = asyncio.current_task(), _Connection(reader, writer, writer)
        assert task
        self._open[connection] = task
        ends = [writer.get_extra_info(end) or ("0.0.0.0", 0) for end in ("peername", "sockname")]
        host, reached = (network.plain_host(end[0]) for end in ends)
        peer = Peer(host, reached, writer.transport.abort, ends[0][1])
        call: asyncio.Task[None] | None = None
        try:
            # This turns on TCP's keep-alive. So a trainer that pauses keeps its session, and one
            # whose host is gone loses it.
            network.tune(writer.get_extra_info("socket"), self._timeout_s)
            with self._limiting_handshakes(peer.host, connection):
                signer = await asyncio.wait_for(self._handshake(connection), _HANDSHAKE_S)
                connection.signer = signer
            while True:
                # Reading on while a call runs is what notices a client that dies in a long poll.
                header = await connection.reader.readexactly(authentication.HEADER.size)
                body = await connection.reader.readexactly(authentication.body_length(header))
                request = signer.unpack(header, body)
                if call and not call.done():
                    raise ProtocolError("it sent a request before the last was answered")
                await connection.writer.drain()
                call = asyncio.create_task(self._answer(peer, request, signer, connection.writer))
        except OSError as error:
            if is_stranger(error):  # It was refused, or broke the protocol.
                is_explained = connection.signer or isinstance(error, _NotAllowedError)
                self._refusals.note(host, str(error) if is_explained else NO_PROOF)
        except (EOFError, asyncio.TimeoutError, asyncio.CancelledError):
            pass  # The client left, or the coordinator is ending.
        finally:
            connection.close()
            connection.signer = None
            if call and not call.done():
                call.cancel()
                await asyncio.wait([call])
            peer.closed()
            del self._open[connection]

    @contextlib.contextmanager
    def _limiting_handshakes(self, host: str, connection: _Connection) -> Iterator[None]:
        """Limit each host's unfinished handshakes, by closing its oldest."""
        waiting = self._handshaking.setdefault(host, [])
        waiting.append(connection)
        for oldest in waiting[:-_MOST_HANDSHAKES_PER_HOST]:
            oldest.raw.close()
        try:
            yield
        finally:
            waiting.remove(connection)
            if not waiting:
                del self._handshaking[host]

    async def _handshake(self, connection: _Connection) -> Signer:
        """Have the client prove the key, and return what signs the session's messages.

        Raises RefusedError or ProtocolError for a client that must stay out.
        """
        try:
            await _expect_greeting(connection)
        except ProtocolError:
            # The greeting has this side's version, which tells another version of dsrun what is
            # wrong.
            connection.writer.write(GREETING)
            raise
        # The client sends a token that is derived from the key, and a hash of its host's identity.
        token, host = [
            await connection.reader.readexactly(authentication.TOKEN_BYTES) for _ in range(2)
        ]
        key, here = self._key, authentication.host_token()
        # A client on another host is told to use TLS. It must show the token first, or a stranger
        # would get the certificate, and could test guesses at the key with it. Without TLS, the key
        # is combined with this host's identity, so that the proof is valid only on this host.
        if host != here and hmac.compare_digest(token, authentication.tls_token(key)):
            connection.writer.write(authentication.START_TLS)
            await connection.start_tls(key)
            await _expect_greeting(connection)
        else:
            key = here + key
        handshake = ServerHandshake(key)
        connection.writer.write(handshake.challenge)
        rest = await connection.reader.readexactly(handshake.RESPONSE_BYTES - len(GREETING))
        try:
            signer = handshake.check(GREETING + rest)
            sock = connection.raw.get_extra_info("socket")
            if self._check and (reason := await self._check(callers.of(sock))):
                raise _NotAllowedError(reason)
        except RefusedError:
            connection.writer.write(handshake.REFUSAL)
            raise
        connection.writer.write(signer.proof())
        return signer

    async def _answer(
        self, peer: Peer, request: Any, signer: Signer, writer: asyncio.StreamWriter
    ) -> None:
        """Run a request's handler, and send its reply or its error to the client."""
        try:
            packed = signer.pack(Answer(await self.handle(peer, request)))
        except DsrunError as error:
            packed = signer.pack(calls.error_answer(error))
        except Exception as error:
            name = messages.tag_of(request)
            _log.debug("The request %s failed.", name, exc_info=True)
            failure = DsrunError(f"The service could not answer {name}: {error!r:.500}")
            packed = signer.pack(calls.error_answer(failure))
        writer.write(packed)

    async def handle(self, peer: Peer, request: Any) -> object:
        """Run the handler of a request, which is given as JSON values, and return its reply."""
        name = messages.tag_of(request)
        if name not in self._handlers:
            raise DsrunError(
                f"The service knows no request {name!r}. Use one version of dsrun throughout."
            )
        kind, handler = self._handlers[name]
        reply = handler(peer, messages.convert(request, kind))
        return await reply if inspect.isawaitable(reply) else reply


async def _expect_greeting(connection: _Connection) -> None:
    if await connection.reader.readexactly(len(GREETING)) != GREETING:
        raise ProtocolError("it is not dsrun")


class Acceptor:
    """Gives each connection to `serve`, in a task of its own.

    At the limit of open files, asyncio's own server logs thousands of tracebacks a second. This
    one warns once, and leaves new connections queued until there is room.
    """

    def __init__(self, serve: Callable[[socket.socket], Awaitable[None]]) -> None:
        self._serve = serve
        self._tasks: set[asyncio.Task[None]] = set()
        self._trouble, self._trouble_at = "", -_WARNING_S

    @property
    def warning(self) -> str | None:
        """Why connections can't be accepted, while that lasts and for a minute after."""
        return self._trouble if time.monotonic() - self._trouble_at < _WARNING_S else None

    @contextlib.asynccontextmanager
    async def accepting(self, listener: socket.socket) -> AsyncIterator[None]:
        """Accept connections for as long as the block lasts, and then close the listener."""
        closed_on_fork(listener).setblocking(False)
        task = asyncio.create_task(self._accept(listener))
        try:
            yield
        finally:
            task.cancel()
            await asyncio.wait([task])
            listener.close()

    def adopt(self, client: socket.socket) -> None:
        """Serve a connection, which another listener may have accepted."""
        self._tasks.add(task := asyncio.create_task(self._serve_quietly(closed_on_fork(client))))
        task.add_done_callback(self._tasks.discard)

    async def _serve_quietly(self, client: socket.socket) -> None:
        with contextlib.suppress(OSError):  # The client has left.
            await self._serve(client)

    async def _accept(self, listener: socket.socket) -> None:
        """Accept connections for ever, and try again after a failure such as too many files."""
        while True:
            try:
                self.adopt((await asyncio.get_running_loop().sock_accept(listener))[0])
                await asyncio.sleep(0)  # A flood of connections must not starve the sessions.
            except ConnectionError:
                pass
            except OSError as error:
                self._note_trouble(error)
                await asyncio.sleep(_RETRY_S)

    def _note_trouble(self, error: OSError) -> None:
        """Keep the text of a failure to accept, and log it unless there was one just before."""
        is_new = not self.warning
        self._trouble = f"The coordinator can't accept connections: {error.strerror}."
        if error.errno == errno.EMFILE:
            limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
            self._trouble += f" Its limit is {limit}: raise `ulimit -Hn`, or drop unused datasets."
        self._trouble_at = time.monotonic()
        if is_new:
            _log.warning("%s", self._trouble)


class Changes:
    """A condition variable for the event loop: `fire` makes all waiters check their conditions."""

    def __init__(self) -> None:
        self._waiters: set[asyncio.Future[None]] = set()

    def fire(self) -> None:
        waiters, self._waiters = self._waiters, set()
        for waiter in waiters:
            waiter.set_result(None)

    async def until(self, condition: Callable[[], bool], timeout_s: float | None) -> bool:
        """Check the condition after each change. Returns whether it came true in time."""
        loop = asyncio.get_running_loop()
        deadline = math.inf if timeout_s is None else loop.time() + timeout_s
        while not condition():
            if loop.time() >= deadline:
                return False
            self._waiters.add(waiter := loop.create_future())
            try:
                # The limit of an hour keeps the timeout finite where there is no deadline.
                await asyncio.wait([waiter], timeout=min(deadline - loop.time(), 3600))
            finally:
                self._waiters.discard(waiter)
        return True
