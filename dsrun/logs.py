"""dsrun's log: its records, their two formats, and a queue that writes them without blocking.

A record is shown as text for people, or as one JSON object a line for programs. It has `time` (Unix
seconds), `level`, `host`, `rank` (null outside a rank) and `message`, and may have an `event` name
with fields of its own. A service's processes, its *ranks*, send their records to the `dsrun`
command that launched them as JSON, so that it can act on events and show them in the user's format.

The *reader* is whatever takes this process's output, such as a terminal or a pager. A reader that
pauses must not stop a service, so after `stop_blocking` a thread writes the output from a queue.
Whoever logs then waits while the queue is full and the reader is taking some. Once the reader has
taken nothing for a second, further lines are dropped, and counted.
"""

from __future__ import annotations

import collections
import json
import logging
import os
import select
import socket
import sys
import threading
import time
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, TextIO

LOGGER = logging.getLogger("dsrun")
_LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")
_queue: LogQueue | None = None
_MOST_BYTES = 4 << 20  # The queue is full at this size.
_STALLED_S = 1.0
_PIECE_BYTES = 4096  # Output is written in such pieces, so that a slow reader shows progress.


def configure(
    level: int | str = "INFO",
    log_format: str = "text",
    *,
    timestamps: bool = False,
    rank: int | None = None,
    stream: TextIO | None = None,
) -> None:
    """Send dsrun's records to standard error, replacing an earlier call's set-up."""
    for handler in _own_handlers():
        LOGGER.removeHandler(handler)
    LOGGER.addHandler(_Handler(stream or sys.stderr, log_format, timestamps, rank))
    LOGGER.setLevel(level.upper() if isinstance(level, str) else level)
    LOGGER.propagate = False


def stop_blocking() -> None:
    """Sends all further output through a queue, so that a service outlasts a slow reader."""
    global _queue
    if (handlers := _own_handlers()) and not _queue:
        handler = handlers[0]

        def describe_gap(lines: int) -> bytes:
            text = f"{lines} line(s) of output were dropped, because nothing was reading them."
            return handler.rendered(make_record(text, "WARNING", handler.rank))

        _queue = LogQueue(describe_gap)


def write(descriptor: int, data: bytes) -> None:
    """Writes output in order with the log's records: through the queue, if there is one."""
    if _queue:
        _queue.put(descriptor, data)
    else:
        write_all(descriptor, data)


def drain(*, patiently: bool) -> None:
    """Waits for queued output to be written, and stops using the queue. Call it before the exit.

    Unless `patiently`, it gives up once the reader has stalled.
    """
    global _queue
    if _queue:
        _queue.drain(patiently=patiently)
        _queue = None


def set_rank(rank: int) -> None:
    """Mark this process's later records with its rank."""
    for handler in _own_handlers():
        handler.rank = rank


def event(name: str, **fields: Any) -> dict[str, Any]:
    """The `extra=` argument that makes a log call an event that programs can act on."""
    return {"dsrun_fields": {"event": name, **fields}}


def make_record(
    message: str, level: str = "INFO", rank: int | None = None, **fields: Any
) -> dict[str, Any]:
    """A record made now, on this host."""
    origin = {"time": round(time.time(), 3), "level": level, "host": socket.gethostname()}
    return {**origin, "rank": rank, "message": message, **fields}


def parse(line: str) -> dict[str, Any] | None:
    """The record that a line holds, or None for any other output, other JSON included."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    is_record = (
        isinstance(record, dict)
        and {"host", "rank"} <= record.keys()
        and isinstance(record.get("time"), (int, float))
        and isinstance(record.get("message"), str)
        and record.get("level") in _LEVELS
    )
    return record if is_record else None


def render(record: Mapping[str, Any], log_format: str = "text", *, timestamps: bool = False) -> str:
    """A record as it is shown, without a final line end."""
    if log_format == "json":
        return json.dumps(record, default=str)
    prefix = "dsrun: " if record["rank"] is None else f"[{record['rank']}] "
    if timestamps:
        moment = datetime.fromtimestamp(record["time"]).isoformat(" ", "milliseconds")
        prefix = f"{moment} {prefix}"
    label = "" if record["level"] in ("DEBUG", "INFO") else f"{record['level'].lower()}: "
    return "\n".join(prefix + line for line in (label + record["message"]).split("\n"))


class _Handler(logging.StreamHandler):
    """Shows records in the chosen format, through the queue once there is one."""

    def __init__(self, stream: TextIO, log_format: str, timestamps: bool, rank: int | None) -> None:
        super().__init__(stream)
        self.log_format = log_format
        self.timestamps = timestamps
        self.rank = rank

    def format(self, record: logging.LogRecord) -> str:
        fields = getattr(record, "dsrun_fields", {})
        made = make_record(super().format(record), record.levelname, self.rank) | fields
        return render(made, self.log_format, timestamps=self.timestamps)

    def rendered(self, record: Mapping[str, Any]) -> bytes:
        """A record that `make_record` has made, as the bytes of a line in this handler's format."""
        return _line(render(record, self.log_format, timestamps=self.timestamps))

    def emit(self, record: logging.LogRecord) -> None:
        if _queue:
            _queue.put(2, _line(self.format(record)))
        else:
            super().emit(record)


def _line(text: str) -> bytes:
    return f"{text}\n".encode(errors="backslashreplace")


def _own_handlers() -> list[_Handler]:
    return [handler for handler in LOGGER.handlers if isinstance(handler, _Handler)]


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
        """Queues whole lines for a descriptor, or drops them if the reader has stalled.

        Once lines have been dropped, all further ones are too, until the queue is half empty.
        """
        with self._changed:
            # A reader that had nothing to take has not stalled.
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
        """Writes what is queued, and adds a line about dropped ones once there is room again."""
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
