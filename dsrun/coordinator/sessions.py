"""The coordinator's end of the wire: admits clients that hold the key, and runs their calls."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import socket
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any

from dsrun.errors import DsrunError
from dsrun.net import authentication, network

_log = logging.getLogger(__name__)

Handler = Callable[..., Awaitable[dict[str, Any]]]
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

    def _closed(self) -> None:
        for callback in self._callbacks:
            try:
                callback()
            except Exception:
                _log.exception("Clearing up after a client failed.")


class Sessions:
    def __init__(
        self,
        key: bytes,
        handlers: Mapping[str, Handler],
        welcome: Callable[[str], bool] = lambda host: True,
        timeout_s: float = 60.0,
    ) -> None:
        """`welcome` is told of each host that proves the key, and may still refuse it."""
        self._welcome = welcome
        self._timeout_s = timeout_s
        self._strangers: dict[str, list[asyncio.StreamWriter]] = {}
        self._key = key
        self._handlers = handlers
        self._open: dict[asyncio.StreamWriter, asyncio.Task[Any]] = {}

    async def serve(self, listener: socket.socket, until: Awaitable[object]) -> None:
        """Answer clients on `listener`, and at the end close it and every session."""
        server = await asyncio.start_server(self._session, sock=listener, backlog=socket.SOMAXCONN)
        try:
            await until
        finally:
            server.close()
            for writer in self._open:
                writer.close()
            if self._open:
                await asyncio.wait(self._open.values(), timeout=1.0)

    async def adopt(self, client: socket.socket) -> None:
        """Answer a client that another listener accepted."""
        await self._session(*await asyncio.open_connection(sock=client))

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
            while True:
                # Reading on while a call runs is what notices a client that dies in a long poll.
                header = await reader.readexactly(authentication.HEADER.size)
                request = signer.unpack(
                    header, await reader.readexactly(authentication.body_length(header))
                )
                if call and not call.done():
                    raise authentication.ProtocolError(
                        "it sent a request before the last was answered"
                    )
                await writer.drain()
                call = asyncio.create_task(self._answer(peer, request, signer, writer))
        except authentication.ProtocolError as error:
            _log.debug("Dropped a client at %s: %s.", peer.host, error)
        except (OSError, EOFError, asyncio.TimeoutError, asyncio.CancelledError):
            pass  # The client left, or the coordinator is ending.
        finally:
            writer.close()
            if call and not call.done():
                call.cancel()
                await asyncio.wait([call])
            peer._closed()
            del self._open[writer]

    @contextlib.contextmanager
    def _as_stranger(self, host: str, writer: asyncio.StreamWriter) -> Iterator[None]:
        """A host that opens connections and stalls loses its oldest, and can't use up ours."""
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
    ) -> authentication.Signer:
        nonce = os.urandom(authentication.NONCE_BYTES)
        writer.write(authentication.GREETING + nonce)
        if await reader.readexactly(len(authentication.GREETING)) != authentication.GREETING:
            raise authentication.ProtocolError("it is not dsrun")
        answer = await reader.readexactly(authentication.NONCE_BYTES + authentication.PROOF_BYTES)
        signer = authentication.Signer(
            self._key, nonce, answer[: authentication.NONCE_BYTES], server=True
        )
        try:
            signer.check_proof(answer[authentication.NONCE_BYTES :])
            if not self._welcome(peer.host):
                raise authentication.ProtocolError("--allow does not cover it")
        except authentication.ProtocolError:
            # No proof for a stranger, only a wrong one, from which it learns that keys differ.
            writer.write(bytes(authentication.PROOF_BYTES))
            raise
        writer.write(signer.proof())
        return signer

    async def _answer(
        self,
        peer: Peer,
        request: dict[str, Any],
        signer: authentication.Signer,
        writer: asyncio.StreamWriter,
    ) -> None:
        method = str(request.get("method"))
        try:
            if method not in self._handlers:
                raise DsrunError(
                    f"The service knows no request {method!r}. Use one version of dsrun throughout."
                )
            result = await self._handlers[method](peer, **request.get("params", {}))
            reply = signer.pack({"result": result})
        except DsrunError as error:
            reply = signer.pack(authentication.error_reply(error))
        except Exception as error:
            _log.debug("The request %r failed.", method, exc_info=True)
            failure = DsrunError(f"The service could not answer {method!r}: {error!r:.500}")
            reply = signer.pack(authentication.error_reply(failure))
        writer.write(reply)
