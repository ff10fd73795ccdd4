"""Accepts connections in the coordinator's event loop."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import logging
import resource
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable

from dsrun.net.inheritance import closed_on_fork

_log = logging.getLogger(__name__)

_RETRY_S = 0.1
_WARNING_S = 60.0

Serve = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]


class Acceptor:
    """Gives each connection to `serve`, in a task of its own.

    At the limit of open files, asyncio's own server logs thousands of tracebacks a second. This
    one warns once, and leaves new connections queued until there is room.
    """

    def __init__(self, serve: Serve) -> None:
        self._serve = serve
        self._tasks: set[asyncio.Task[None]] = set()
        self._trouble, self._trouble_at = "", -_WARNING_S

    @property
    def warning(self) -> str | None:
        """For the status, while connections can't be accepted and for a minute after."""
        return self._trouble if time.monotonic() - self._trouble_at < _WARNING_S else None

    @contextlib.asynccontextmanager
    async def accepting(self, listener: socket.socket) -> AsyncIterator[None]:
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
        self._tasks.add(task := asyncio.create_task(self._open(closed_on_fork(client))))
        task.add_done_callback(self._tasks.discard)

    async def _open(self, client: socket.socket) -> None:
        with contextlib.suppress(OSError):  # The client has left.
            await self._serve(*await asyncio.open_connection(sock=client))

    async def _accept(self, listener: socket.socket) -> None:
        while True:
            try:
                self.adopt((await asyncio.get_running_loop().sock_accept(listener))[0])
                await asyncio.sleep(0)  # A flood of connections must not starve the sessions.
            except ConnectionError:
                pass
            except OSError as error:
                self._note(error)
                await asyncio.sleep(_RETRY_S)

    def _note(self, error: OSError) -> None:
        is_new = not self.warning
        self._trouble = f"The coordinator can't accept connections: {error.strerror}."
        if error.errno == errno.EMFILE:
            limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
            self._trouble += f" Its limit is {limit}: raise `ulimit -Hn`, or drop unused datasets."
        self._trouble_at = time.monotonic()
        if is_new:
            _log.warning("%s", self._trouble)
