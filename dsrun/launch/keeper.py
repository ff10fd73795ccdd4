"""The watchdog: `python -m dsrun.launch.keeper FD COMMAND...` runs a command for the launcher.

FD is a pipe from the launcher. Each byte on it is a signal to pass on. When it closes, as it
does even after `kill -9` of the launcher, the command and all its descendants are ended.
"""

from __future__ import annotations

import os
import select
import signal
import sys
import time
from collections.abc import Sequence

from dsrun.launch.family import Family, explain_start_failure
from dsrun.launch.signals import STOP_SIGNALS, SignalPipe, exit_status

_CHILD_GRACE_S = 4.0


def keep(lifeline: int, argv: Sequence[str]) -> int:
    os.set_inheritable(lifeline, False)
    signals = SignalPipe(*STOP_SIGNALS)
    try:
        family = Family(argv)
    except OSError as error:
        message, status = explain_start_failure(argv[0], error)
        sys.stderr.write(message)
        return status
    # The command stays in the launcher's process group, where it can use the terminal. The
    # keeper leaves it, so that it survives a kill of the whole group.
    if os.getpgrp() != os.getpid():
        os.setpgid(0, 0)

    while family.reap() and family.child.returncode is None:
        readable = select.select([lifeline, signals.fileno()], [], [])[0]
        signals.take()
        if lifeline in readable:
            numbers = os.read(lifeline, 64)
            if not numbers:
                _let_child_end(family, signals)
                break
            for number in numbers:
                family.signal_child(number)
    return exit_status(family.end())


def _let_child_end(family: Family, signals: SignalPipe) -> None:
    """Ask the child alone at first: it knows in which order its own children should stop."""
    family.signal_child(signal.SIGTERM)
    deadline = time.monotonic() + _CHILD_GRACE_S
    while family.reap() and family.child.returncode is None:
        left_s = deadline - time.monotonic()
        if left_s <= 0:
            return
        select.select([signals], [], [], left_s)
        signals.take()


if __name__ == "__main__":
    sys.exit(keep(int(sys.argv[1]), sys.argv[2:]))
