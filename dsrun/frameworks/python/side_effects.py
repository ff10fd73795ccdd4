"""Keeps a probe from changing what the real pass will read. It runs in the probe's fork."""

from __future__ import annotations

import contextlib
import faulthandler
import fcntl
import logging
import os
import resource
import stat
import sys
import time
from typing import Any

from dsrun.client.loaders.probes import TAKES_FROM_ITS_SOURCE, WRITES_SHARED_MEMORY
from dsrun.frameworks.python import connections
from dsrun.frameworks.python.inheritance import mappings
from dsrun.net.payload import LoaderTask

_CLOCK_TICK_S = 0.01  # Of files' times.


def prevent(task: LoaderTask, own_descriptors: list[int]) -> None:
    """Silences this process, and ends it where it would write shared memory or take a sample."""
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with open(os.devnull, "r+b", 0) as null:
        for descriptor in set(map(int, os.listdir("/proc/self/fd"))).difference(own_descriptors):
            with contextlib.suppress(OSError):  # The listing's own.
                if descriptor in (1, 2) or _leads_outside(descriptor):
                    os.dup2(null.fileno(), descriptor)
    setattr(logging.Logger, "callHandlers", lambda *_: None)  # noqa: B010
    private, check = mappings.make_shared_memory_private(), task.check

    def check_for_writes(made: Any) -> Any:
        if private and mappings.has_been_written(private):
            os._exit(WRITES_SHARED_MEMORY)  # Between samples, it holds no shared lock.
        return check(made)

    vars(task)["check"] = check_for_writes
    sys.addaudithook(_FileGuard())
    if task.may_read_a_queue:
        connections.guard()


def _leads_outside(descriptor: int) -> bool:
    """Whether it is a log, a pipe or a connection. The process's lifeline does not count."""
    mode, flags = os.fstat(descriptor).st_mode, fcntl.fcntl(descriptor, fcntl.F_GETFL)
    is_stream = stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)
    return (is_stream or flags & os.O_ACCMODE == os.O_WRONLY) and not flags & os.O_ASYNC


class _FileGuard:
    """Ends the process before it moves or removes a file that was there, or rewrites one that it
    has read.
    """

    def __init__(self) -> None:
        self._started_at = time.time() - _CLOCK_TICK_S
        self._read: set[str] = set()
        self._made: set[str] = set()

    def __call__(self, event: str, arguments: tuple[Any, ...]) -> None:
        names_a_file = event in ("open", "os.rename", "os.remove") and type(arguments[0]) is not int
        if names_a_file and self._takes(
            event, os.path.abspath(os.fsdecode(arguments[0])), arguments
        ):
            os._exit(TAKES_FROM_ITS_SOURCE)

    def _takes(self, event: str, path: str, arguments: tuple[Any, ...]) -> bool:
        is_old = path not in self._made and os.path.isfile(path)
        if event != "open":  # A program that it has started may have made the file.
            is_old = is_old and os.path.getctime(path) < self._started_at
        if event == "os.rename":
            target = os.path.abspath(os.fsdecode(arguments[1]))
            self._made.add(target)
            return is_old or (target in self._read and not target.endswith(".pyc"))
        if event == "os.remove":
            return is_old and not path.endswith(".lock")
        if arguments[2] & os.O_ACCMODE == os.O_RDONLY:
            self._read.update([path] * is_old)
            return False
        self._made.update([path] * (not is_old))
        return is_old and path in self._read and bool(arguments[2] & os.O_TRUNC)
