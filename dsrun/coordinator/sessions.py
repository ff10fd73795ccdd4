"""The coordinator's end of a connection: admits clients that hold the key, and runs their calls."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import logging
import socket
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any

from dsrun.coordinator.listening import Acceptor
from dsrun.errors import DsrunError
from dsrun.net import authentication, calls, messages, network
from dsrun.net.authentication import RefusedError, ServerHandshake, Signer
from dsrun.net.messages import Answer, Handler, ProtocolError

_log = logging.getLogger(__name__)

_HANDSHAKE_S = 10.0
_MOST_HANDSHAKES_PER_HOST = 256


class Peer:
    """One authenticated session. A handler that still waits when it ends is cancelled."""

    def __init__(self, host: str, reached: str, close: Callable[[], None]) -> None:
        self.close = close
        self.host = host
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


class Sessions:
    """Serves every client's session, one call at a time for each."""

    def __init__(
        self,
        key: bytes,
        handlers: Iterable[Handler],
        welcome: Callable[[str], bool] = lambda host: True,
        timeout_s: float = 60.0,
    ) -> None:
        """`welcome` is told of each host that proves the key, and may still refuse it."""
        self.acceptor = Acceptor(self._session)
        self._welcome = welcome
        self._timeout_s = timeout_s
        self._strangers: dict[str, list[asyncio.StreamWriter]] = {}
        self._key = key
        self._handlers = {kind.__name__: (kind, handler) for kind, handler in handlers}
        self._open: dict[asyncio.StreamWriter, asyncio.Task[Any]] = {}
        self._signers: dict[asyncio.StreamWriter, Signer] = {}
        # Left in each session at the end, as the answer to whatever its client asks next.
        self.farewell: DsrunError | None = None

    async def serve(self, listener: socket.socket, until: Awaitable[object]) -> None:
        """Answer clients on `listener`, and at the end close it and every session."""
        try:
            async with self.acceptor.accepting(listener):
                await until
        finally:
            for writer in self._open:
                if self.farewell and (signer := self._signers.get(writer)):
                    writer.write(signer.pack(calls.error_answer(self.farewell)))
                writer.close()
            if self._open:
                await asyncio.wait(self._open.values(), timeout=1.0)

    def drop_all(self) -> None:
        for writer in self._open:
            writer.transport.abort()

    async def _session(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.current_task()
        assert task
        self._open[writer] = task
        ends = (writer.get_extra_info(end) or ("0.0.0.0",) for end in ("peername", "sockname"))
        host, reached = (network.plain(end[0]) for end in ends)
        peer = Peer(host, reached, writer.transport.abort)
        call: asyncio.Task[None] | None = None
        try:
            # A trainer that pauses keeps its session, and one whose host is gone loses it.
            network.tune(writer.get_extra_info("socket"), self._timeout_s)
            with self._as_stranger(peer.host, writer):
                signer = await asyncio.wait_for(self._handshake(peer, reader, writer), _HANDSHAKE_S)
            self._signers[writer] = signer
            while True:
                # Reading on while a call runs is what notices a client that dies in a long poll.
                header = await reader.readexactly(authentication.HEADER.size)
                body = await reader.readexactly(authentication.body_length(header))
                request = signer.unpack(header, body)
                if call and not call.done():
                    raise ProtocolError("it sent a request before the last was answered")
                await writer.drain()
                call = asyncio.create_task(self._answer(peer, request, signer, writer))
        except ProtocolError as error:
            _log.debug("Dropped a client at %s: %s.", peer.host, error)
        except (OSError, EOFError, asyncio.TimeoutError, asyncio.CancelledError):
            pass  # The client left, or the coordinator is ending.
        finally:
            writer.close()
            self._signers.pop(writer, None)
            if call and not call.done():
                call.cancel()
                await asyncio.wait([call])
            peer.closed()
            del self._open[writer]

    @contextlib.contextmanager
    def _as_stranger(self, host: str, writer: asyncio.StreamWriter) -> Iterator[None]:
        """Limit each host's unfinished handshakes, by closing its oldest."""
        waiting = self._strangers.setdefault(host, [])
        waiting.append(writer)
        for oldest in waiting[:-_MOST_HANDSHAKES_PER_HOST]:
            oldest.close()
        try:
            yield
        finally:
            waiting.remove(writer)
            if not waiting:
                del self._strangers[host]

    async def _handshake(
        self, peer: Peer, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> Signer:
        handshake = ServerHandshake(self._key)
        writer.write(handshake.challenge)
        try:
            signer = handshake.check(await reader.readexactly(handshake.RESPONSE_BYTES))
            if not self._welcome(peer.host):
                raise RefusedError("--allow does not cover it")
        except RefusedError:
            writer.write(handshake.REFUSAL)
            raise
        writer.write(signer.proof())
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
