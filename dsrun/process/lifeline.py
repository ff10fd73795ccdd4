"""A lifeline: a pipe by which the kernel kills a process group when its owner says so, or dies.

That works on a process that is frozen, stuck or in the middle of an import. Unlike a parent's
death signal, it needs no kinship, so a forked process can outlive its fork server.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import signal

from dsrun.net import network
from dsrun.net.inheritance import closed_on_fork


class Lifeline:
    """The owner's end of a lifeline. The other process gets `far_end`, and calls `hold` on it."""

    def __init__(self) -> None:
        far, near = os.pipe()
        # The far end stays open here too, so that a cut reaches what a dead process left running.
        self._far = closed_on_fork(os.fdopen(far, "rb", buffering=0))
        self._near = closed_on_fork(os.fdopen(near, "wb", buffering=0))
        self.far_end = far

    def cut(self) -> None:
        """Kills the process group that holds the other end."""
        with contextlib.suppress(OSError, ValueError):  # It has been cut before.
            self._near.write(b"\0")
        self._near.close()

    def __del__(self) -> None:
        self._near.close()
        self._far.close()


def hold(descriptor: int) -> None:
    """Tie the calling process, which must lead its process group, to a lifeline."""
    os.set_inheritable(descriptor, False)
    fcntl.fcntl(descriptor, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_ASYNC)
    # It may have been cut before the kernel knew whom to kill.
    if network.is_ready(descriptor, select.POLLIN, 0):
        os.killpg(os.getpid(), signal.SIGKILL)
