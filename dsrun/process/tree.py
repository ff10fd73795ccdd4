"""Runs a child process, and can end all that descends from it, even what has detached itself."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import subprocess
import time
from collections.abc import Sequence
from typing import Any

import psutil

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_POLL_S = 0.02


class ProcessTree:
    """A command and its descendants. The calling process must have no other children or threads."""

    def __init__(self, argv: Sequence[str], **popen_options: Any) -> None:
        prctl = ctypes.CDLL(None).prctl
        # Orphans then come to this process instead of init, so a double fork can't hide them.
        prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
        self.child = subprocess.Popen(
            argv,
            # MPICH hands its ranks an open socket, and shells hand on descriptors like <(...).
            close_fds=False,
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGTERM)),
            **popen_options,
        )

    def reap(self) -> bool:
        """Collect the dead, which sets `child.returncode`. Return whether anyone still lives."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if pid == self.child.pid:
                self.child.returncode = os.waitstatus_to_exitcode(status)

    def child_is_frozen(self) -> bool:
        """Whether the child has been stopped by a signal."""
        flags = os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT
        found = os.waitid(os.P_PID, self.child.pid, flags)
        return found is not None and found.si_code == os.CLD_STOPPED

    def signal_child(self, number: int) -> None:
        if self.child.returncode is None:
            with contextlib.suppress(PermissionError):
                os.kill(self.child.pid, number)

    def end(self, grace_s: float = 3.0) -> int:
        """End everyone: SIGTERM, SIGKILL, a bounded wait. Return the child's return code."""
        self._signal_all(signal.SIGTERM)
        kill_at = time.monotonic() + grace_s
        # A process stuck in a dead network file system survives even SIGKILL.
        while self.reap() and time.monotonic() < kill_at + grace_s:
            if time.monotonic() >= kill_at:
                self._signal_all(signal.SIGKILL)
            time.sleep(_POLL_S)
        return -signal.SIGKILL if self.child.returncode is None else self.child.returncode

    def _signal_all(self, number: int) -> None:
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)


def explain_start_failure(program: str, error: OSError) -> tuple[str, int]:
    """The message and the status, as a shell has it, for a program that can't be run."""
    status = 127 if isinstance(error, FileNotFoundError) else 126
    return f"dsrun: can't run {program}: {error.strerror}; check the file and its #! line\n", status
