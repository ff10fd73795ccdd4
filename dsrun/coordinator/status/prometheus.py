"""Serves the figures of `dsrun status` to Prometheus. Imported only for --metrics-port."""

from __future__ import annotations

import asyncio
import contextlib
import http.client
import io
import socket
import time
from collections.abc import Awaitable, Callable, Sequence
from http import HTTPStatus
from typing import Any

from prometheus_client.exposition import choose_encoder

from dsrun.coordinator.listening import Acceptor
from dsrun.coordinator.sessions import Check
from dsrun.coordinator.status.metric_families import Snapshot
from dsrun.net import callers, network
from dsrun.net.messages.status import Report
from dsrun.net.refusals import Refusals

_EXCHANGE_S = 10.0
_MOST_OPEN = 64
_FRESH_S = 1.0  # The figures change no faster, and so eager scrapers cost no more than one.
_TEXT = "text/plain; charset=utf-8"


class Metrics:
    """An HTTP server in the coordinator's loop, so that a stalled scraper holds only a socket."""

    def __init__(
        self, report: Callable[[], Report], allow: Sequence[str], check: Check, refusals: Refusals
    ) -> None:
        """It serves the networks of `allow`, and whoever `check` finds nothing against."""
        self._report = report
        self._allow, self._check, self._refusals = allow, check, refusals
        self._open: list[asyncio.StreamWriter] = []  # Oldest first.
        self._pages: dict[str, tuple[float, asyncio.Future[bytes]]] = {}

    async def serve(self, listener: socket.socket, until: Awaitable[object]) -> None:
        try:
            async with Acceptor(self._session).accepting(listener):
                await until
        finally:
            for writer in self._open:
                writer.transport.abort()

    async def _session(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._open.append(writer)
        for oldest in self._open[:-_MOST_OPEN]:
            oldest.transport.abort()
        left = OSError, EOFError, asyncio.TimeoutError, asyncio.CancelledError
        try:
            with contextlib.suppress(*left, asyncio.LimitOverrunError, http.client.HTTPException):
                await asyncio.wait_for(self._exchange(reader, writer), _EXCHANGE_S)
        finally:
            self._open.remove(writer)
            if writer.transport.get_write_buffer_size() or not writer.is_closing():
                writer.transport.abort()

    async def _lets_in(self, writer: asyncio.StreamWriter) -> bool:
        caller = callers.of(writer.get_extra_info("socket"))
        if network.covers(self._allow, caller.host) or not await self._check(caller):
            return True
        self._refusals.note(
            f"{caller.label} at --metrics-port", "--metrics-allow does not cover it"
        )
        return False

    async def _exchange(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if not await self._lets_in(writer):
            return
        request, _, rest = (await reader.readuntil(b"\r\n\r\n")).partition(b"\r\n")
        method, path, *_ = [*request.split(), b"", b""]
        if method not in (b"GET", b"HEAD"):
            status, kind, body = HTTPStatus.METHOD_NOT_ALLOWED, _TEXT, b"Use GET.\n"
        elif path.partition(b"?")[0] not in (b"/", b"/metrics"):
            status, kind, body = HTTPStatus.NOT_FOUND, _TEXT, b"See /metrics.\n"
        else:
            accept = http.client.parse_headers(io.BytesIO(rest)).get("Accept", "")
            status, (kind, body) = HTTPStatus.OK, await self._page(str(accept))
        head = f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: {kind}\r\n"
        writer.write(f"{head}Content-Length: {len(body)}\r\nConnection: close\r\n\r\n".encode())
        writer.write(body * (method != b"HEAD"))
        writer.close()
        await writer.wait_closed()

    async def _page(self, accept: str) -> tuple[str, bytes]:
        encode: Callable[[Any], bytes]
        (encode, kind), now = choose_encoder(accept), time.monotonic()
        self._pages = {k: v for k, v in self._pages.items() if now - v[0] < _FRESH_S}
        if kind not in self._pages:  # In a thread: claims are answered while it is written.
            loop = asyncio.get_running_loop()
            self._pages[kind] = now, loop.run_in_executor(None, encode, Snapshot(self._report()))
        return kind, await asyncio.shield(self._pages[kind][1])
