"""Lets the coordinator's long polls wait for a change."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable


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
                await asyncio.wait([waiter], timeout=min(deadline - loop.time(), 3600))
            finally:
                self._waiters.discard(waiter)
        return True
