"""The one queue in which everything that an agent waits for arrives, signals included.

An *agent* runs the servers of one of the service's processes. Its main thread takes these items
from the queue: orders from the coordinator or the launcher, functions that other threads want it to
call, those threads' errors, and signals.
"""

from __future__ import annotations

import contextlib
import logging
import os
import queue
import signal
import threading
from typing import Any

from dsrun.errors import DsrunError
from dsrun.net.messages.launch import Leave

_log = logging.getLogger(__name__)

_PARENT_CHECK_S = 1.0


class EventQueue:
    """An agent's queue. Within its `with` block in the main thread, stop signals arrive here too.

    With `follow_parent`, the end of the parent process arrives as SIGHUP: once MPI is finalised,
    nothing else ends the ranks of an mpiexec that was killed.
    """

    def __init__(self, *, follow_parent: bool = False) -> None:
        self._items: queue.SimpleQueue[object] = queue.SimpleQueue()  # Safe in signal handlers.
        self._parent = os.getppid() if follow_parent else None
        self._previous: dict[signal.Signals, Any] = {}

    def put(self, item: object) -> None:
        self._items.put(item)

    @property
    def is_empty(self) -> bool:
        return self._items.empty()

    def pass_on_requests(self, other: EventQueue) -> None:
        """Move the waiting signals and orders to leave to the `other` queue, and keep the rest."""
        for item in [self._items.get() for _ in range(self._items.qsize())]:
            (other if isinstance(item, (signal.Signals, Leave)) else self).put(item)

    def fail(self, error: Exception) -> None:
        """Queue the error of a background thread, which then stops the agent."""
        if not isinstance(error, DsrunError):
            _log.debug("A thread failed.", exc_info=error)
            error = DsrunError(f"The thread {threading.current_thread().name} failed: {error!r}")
        self.put(error)

    def get(self) -> object:
        """Wait for the next item."""
        while self._parent in (None, os.getppid()):
            with contextlib.suppress(queue.Empty):
                return self._items.get(timeout=_PARENT_CHECK_S)
        # The parent's end is reported only once, since a second signal would cut an orderly leave
        # short.
        self._parent = None
        return signal.SIGHUP

    def __enter__(self) -> EventQueue:
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGINT, signal.SIGTERM]
            # Under nohup, SIGHUP is ignored and must stay so.
            if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
                numbers.append(signal.SIGHUP)
            for number in numbers:
                self._previous[number] = signal.signal(number, self._on_signal)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _on_signal(self, number: int, _frame: object) -> None:
        self.put(signal.Signals(number))
