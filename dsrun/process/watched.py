"""The launcher's handle on a process that runs under a watchdog."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from dsrun.net.inheritance import closed_on_fork


class WatchedProcess:
    """A process that can't outlive the launcher, and whose descendants can't outlive it."""

    def __init__(self, argv: Sequence[str], environ: Mapping[str, str], **popen_options: Any):
        far_end, near_end = os.pipe()
        self._lifeline = closed_on_fork(os.fdopen(near_end, "wb", buffering=0))
        os.set_inheritable(far_end, True)
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "dsrun.process.watchdog", str(far_end), *argv],
                env=environ,
                close_fds=False,
                **popen_options,
            )
        finally:
            os.close(far_end)
        self._outputs = [pipe for pipe in (self.process.stdout, self.process.stderr) if pipe]
        self.pipes = {pipe.fileno() for pipe in self._outputs}

    @property
    def running(self) -> bool:
        return self.process.poll() is None

    def send_signal(self, number: int) -> None:
        """Has the watchdog pass a signal on to the command."""
        if not self._lifeline.closed:
            with contextlib.suppress(BrokenPipeError):
                self._lifeline.write(bytes([number]))

    def write(self, data: bytes) -> None:
        """Writes to the command's standard input, if that is a pipe."""
        if pipe := self.process.stdin:
            with contextlib.suppress(BrokenPipeError):
                while data:
                    data = data[os.write(pipe.fileno(), data) :]

    def release(self) -> None:
        """Have the watchdog end the whole process tree, which takes it ten seconds at most."""
        self._lifeline.close()

    def close(self) -> None:
        for pipe in filter(None, (self._lifeline, self.process.stdin, *self._outputs)):
            pipe.close()
