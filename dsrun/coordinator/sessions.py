"""The coordinator's end of a connection: admits clients that hold the key, and runs their calls."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import hmac
import inspect
import logging
import socket
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any

from dsrun.coordinator.listening import Acceptor
from dsrun.errors import DsrunError
from dsrun.net import authentication, callers, calls, messages, network
from dsrun.net.authentication import GREETING, RefusedError, ServerHandshake, Signer
from dsrun.net.messages import Answer, Handler, ProtocolError
from dsrun.net.messages.access import Caller
from dsrun.net.refusals import NO_PROOF, Refusals, is_stranger

_log = logging.getLogger(__name__)

_HANDSHAKE_S = 10.0
_MOST_HANDSHAKES_PER_HOST = 256

# Says why a caller must be refused, or "".
Check = Callable[[Caller], Awaitable[str]]


class _NotAllowedError(RefusedError):
    """The check has found this against it."""


class Peer:
    """One authenticated session. A handler that still waits when it ends is cancelled."""

    def __init__(self, host: str, reached: str, close: Callable[[], None], port: int = 0) -> None:
        self.close = close
        self.host, self.port = host, port
        self.reached = reached  # The coordinator's address that it connected to.
        self._callbacks: list[Callable[[], object]] = []

    def on_close(self, callback: Callable[[], object]) -> None:
        self._callbacks.append(callback)

    def closed(self) -> None:
        while self._callbacks:
            try:
                self._callbacks.pop(0)()
            except Exception:
                _log.exception("Clearing up after a client failed.")


@dataclasses.dataclass(eq=False)
class _Line:
    """A client's connection. `raw` stays the plain writer once TLS has replaced `writer`."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    raw: asyncio.StreamWriter
    signer: Signer | None = None

    async def start_tls(self, key: bytes) -> None:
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
        self.raw.close()  # TLS would wait for the client to answer.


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
        """`check` decides who gets in where the service has no key."""
        self.acceptor = Acceptor(self._session)
        self._check, self._refusals = check, refusals or Refusals()
        self._timeout_s = timeout_s
        self._strangers: dict[str, list[_Line]] = {}
        self._key = key
        self._handlers = {kind.__name__: (kind, handler) for kind, handler in handlers}
        self._open: dict[_Line, asyncio.Task[Any]] = {}
        # Left in each session at the end, as the answer to whatever its client asks next.
        self.farewell: DsrunError | None = None

    async def serve(self, listener: socket.socket, until: Awaitable[object]) -> None:
        """Answer clients on `listener`, and at the end close it and every session."""
        try:
            async with self.acceptor.accepting(listener):
                await until
        finally:
            for line in self._open:
                if self.farewell and line.signer:
                    line.writer.write(line.signer.pack(calls.error_answer(self.farewell)))
                line.close()
            if self._open:
                await asyncio.wait(self._open.values(), timeout=1.0)

    def drop_all(self) -> None:
        for line in self._open:
            line.raw.transport.abort()

    async def _session(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task, line = asyncio.current_task(), _Line(reader, writer, writer)
        assert task
        self._open[line] = task
        ends = [writer.get_extra_info(end) or ("0.0.0.0", 0) for end in ("peername", "sockname")]
        host, reached = (network.plain(end[0]) for end in ends)
        peer = Peer(host, reached, writer.transport.abort, ends[0][1])
        call: asyncio.Task[None] | None = None
        try:
            # A trainer that pauses keeps its session, and one whose host is gone loses it.
            network.tune(writer.get_extra_info("socket"), self._timeout_s)
            with self._as_stranger(peer.host, line):
                line.signer = signer = await asyncio.wait_for(self._handshake(line), _HANDSHAKE_S)
            while True:
                # Reading on while a call runs is what notices a client that dies in a long poll.
                header = await line.reader.readexactly(authentication.HEADER.size)
                body = await line.reader.readexactly(authentication.body_length(header))
                request = signer.unpack(header, body)
                if call and not call.done():
                    raise ProtocolError("it sent a request before the last was answered")
                await line.writer.drain()
                call = asyncio.create_task(self._answer(peer, request, signer, line.writer))
        except OSError as error:
            if is_stranger(error):
                is_explained = line.signer or isinstance(error, _NotAllowedError)
                self._refusals.note(host, str(error) if is_explained else NO_PROOF)
        except (EOFError, asyncio.TimeoutError, asyncio.CancelledError):
            pass  # The client left, or the coordinator is ending.
        finally:
            line.close()
            line.signer = None
            if call and not call.done():
                call.cancel()
                await asyncio.wait([call])
            peer.closed()
            del self._open[line]

    @contextlib.contextmanager
    def _as_stranger(self, host: str, line: _Line) -> Iterator[None]:
        """Limit each host's unfinished handshakes, by closing its oldest."""
        waiting = self._strangers.setdefault(host, [])
        waiting.append(line)
        for oldest in waiting[:-_MOST_HANDSHAKES_PER_HOST]:
            oldest.raw.close()
        try:
            yield
        finally:
            waiting.remove(line)
            if not waiting:
                del self._strangers[host]

    async def _handshake(self, line: _Line) -> Signer:
        try:
            await _expect_greeting(line)
        except ProtocolError:
            line.writer.write(GREETING)  # Which tells another version of dsrun what is wrong.
            raise
        token, host = [await line.reader.readexactly(authentication.TOKEN_BYTES) for _ in range(2)]
        key, here = self._key, authentication.host_token()
        if host != here and hmac.compare_digest(token, authentication.tls_token(key)):
            line.writer.write(authentication.START_TLS)
            await line.start_tls(key)
            await _expect_greeting(line)
        else:
            key = here + key
        handshake = ServerHandshake(key)
        line.writer.write(handshake.challenge)
        rest = await line.reader.readexactly(handshake.RESPONSE_BYTES - len(GREETING))
        try:
            signer = handshake.check(GREETING + rest)
            sock = line.raw.get_extra_info("socket")
            if self._check and (reason := await self._check(callers.of(sock))):
                raise _NotAllowedError(reason)
        except RefusedError:
            line.writer.write(handshake.REFUSAL)
            raise
        line.writer.write(signer.proof())
        return signer

    async def _answer(
        self, peer: Peer, request: Any, signer: Signer, writer: asyncio.StreamWriter
    ) -> None:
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
        """The reply to a call, which is given as JSON values."""
        name = messages.tag_of(request)
        if name not in self._handlers:
            raise DsrunError(
                f"The service knows no request {name!r}. Use one version of dsrun throughout."
            )
        kind, handler = self._handlers[name]
        reply = handler(peer, messages.convert(request, kind))
        return await reply if inspect.isawaitable(reply) else reply


async def _expect_greeting(line: _Line) -> None:
    if await line.reader.readexactly(len(GREETING)) != GREETING:
        raise ProtocolError("it is not dsrun")
