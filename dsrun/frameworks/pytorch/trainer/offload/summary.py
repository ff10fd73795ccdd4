"""Saves the figures of this process's loaders, for the summary that `--offload` prints at the end.

`dsrun compute --offload`, the launcher, names a folder for them in an environment variable. They go
into a file there, since the service may be gone by then.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import socket
import time
from pathlib import Path

from dsrun.config.offload_options import SUMMARIES_VARIABLE
from dsrun.net import messages
from dsrun.net.messages.launch import LoaderSummary
from dsrun.net.messages.trainers import Meter
from dsrun.process import threads

# The file is also written this often, since a process that is killed writes nothing at its end.
_EVERY_S = 2.0

_loaders: list[tuple[str, Meter]] = []
os.register_at_fork(after_in_child=_loaders.clear)


def add(name: str, meter: Meter) -> None:
    """Includes a loader's counters in the summary, if the launcher has asked for one."""
    if os.environ.get(SUMMARIES_VARIABLE):
        if not _loaders:
            threads.start("summary", _keep_writing)
        _loaders.append((name, meter))
        write()


@atexit.register
def write() -> None:
    """Replaces this process's file with the current figures."""
    if not (_loaders and (folder := os.environ.get(SUMMARIES_VARIABLE))):
        return
    summaries = [
        LoaderSummary(name, meter.elements, meter.by_service or 0, meter.blocked_s, meter.note)
        for name, meter in _loaders.copy()
    ]
    path = Path(folder, f"{socket.gethostname()}-{os.getpid()}.json")
    with contextlib.suppress(OSError):  # Training goes on without it.
        path.parent.mkdir(0o700, exist_ok=True)
        draft = path.with_suffix(f".{time.monotonic_ns()}")
        draft.write_bytes(messages.encode(summaries))
        draft.replace(path)


def _keep_writing() -> None:
    while True:
        time.sleep(_EVERY_S)
        write()
