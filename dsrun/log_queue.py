"""Writes a service's output from a thread, so that a reader who pauses can't stop the service.

Whoever writes waits while the queue is full and its reader is taking some. Once the reader has
taken nothing for a second, further lines are dropped, and counted.
"""

from __future__ import annotations

import collections
import os
import select
import threading
import time
from collections.abc import Callable

_MOST_BYTES = 4 << 20
_STALLED_S = 1.0
_PIECE_BYTES = 4096  # A slow reader shows progress with each of these.


def write_all(descriptor: int, data: bytes) -> None:
    """Writes all of the data to a descriptor, and waits if that is full."""
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:  # Whoever shares the terminal can make it non-blocking.
            select.select([], [descriptor], [])


class LogQueue:
    """Lines on their way to standard output and standard error, in their order."""

    def __init__(self, describe_gap: Callable[[int], bytes]) -> None:
        """`describe_gap` gives the line that stands for so many dropped ones."""
        self._describe_gap = describe_gap
        self._changed = threading.Condition()
        self._queued: collections.deque[tuple[int, bytes]] = collections.deque()
        self._size_bytes = self._dropped_lines = 0
        self._progress_at = time.monotonic()
        threading.Thread(target=self._run, name="dsrun-log", daemon=True).start()

    def put(self, descriptor: int, data: bytes) -> None:
        """Queues whole lines for a descriptor, or drops them if the reader has stalled."""
        with self._changed:
            if not self._queued:
                self._progress_at = time.monotonic()
            if self._dropped_lines or not self._wait(lambda: self._size_bytes < _MOST_BYTES):
                self._dropped_lines += data.count(b"\n")
            elif data:
                self._append(descriptor, data)

    def drain(self, *, patiently: bool) -> None:
        """Wait until all is written. Unless `patiently`, only while the reader is taking some."""
        with self._changed:
            while not self._wait(lambda: not self._queued) and patiently:
                self._changed.wait(_STALLED_S)

    def _append(self, descriptor: int, data: bytes) -> None:
        self._queued.append((descriptor, data))
        self._size_bytes += len(data)
        self._changed.notify_all()

    def _wait(self, condition: Callable[[], bool]) -> bool:
        """Waits for the condition while the reader makes progress. False if that has stalled."""
        while not condition():
            left_s = self._progress_at + _STALLED_S - time.monotonic()
            if left_s <= 0:
                return False
            self._changed.wait(left_s)
        return True

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queued)
                descriptor, data = self._queued[0]
            try:
                for start in range(0, len(data), _PIECE_BYTES):
                    write_all(descriptor, data[start : start + _PIECE_BYTES])
                    self._progress_at = time.monotonic()
            except OSError:
                pass  # The reader has left, and a service goes on without one.
            with self._changed:
                self._size_bytes -= len(self._queued.popleft()[1])
                if self._dropped_lines and self._size_bytes < _MOST_BYTES // 2:
                    self._append(2, self._describe_gap(self._dropped_lines))
                    self._dropped_lines = 0
                self._changed.notify_all()
