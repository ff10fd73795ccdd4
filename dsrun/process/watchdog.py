"""The watchdog: `python -m dsrun.process.watchdog FD[:SECONDS] COMMAND...` runs a command.

FD is a pipe from the launcher. Each byte on it is a signal to pass on. When it closes, as it
does even after `kill -9` of the launcher, the command and all its descendants are ended. With
SECONDS, so they are after that long without a byte: a link that goes down closes nothing.
"""

from __future__ import annotations

import math
import os
import select
import signal
import sys
import time
from collections.abc import Sequence

from dsrun.process.signals import HEARTBEAT_S, STOP_SIGNALS, SignalPipe, exit_status
from dsrun.process.tree import ProcessTree, explain_start_failure

_CHILD_GRACE_S = 4.0


def watch(lifeline: int, argv: Sequence[str], silence_s: float = math.inf) -> int:
    os.set_inheritable(lifeline, False)
    signals = SignalPipe(*STOP_SIGNALS)
    try:
        tree = ProcessTree(argv)
    except OSError as error:
        message, status = explain_start_failure(argv[0], error)
        sys.stderr.write(message)
        return status
    # The command stays in the launcher's process group, where it can use the terminal. The
    # watchdog leaves it, so that it survives a kill of the whole group.
    if os.getpgrp() != os.getpid():
        os.setpgid(0, 0)

    # Not by the clock, which runs on while a scheduler suspends the whole job.
    silent_s = 0.0
    while tree.reap() and tree.child.returncode is None:
        readable = select.select([lifeline, signals.fileno()], [], [], HEARTBEAT_S)[0]
        signals.take()
        if lifeline in readable:
            numbers = os.read(lifeline, 64)
            silent_s = 0.0 if numbers else math.inf
            for number in numbers:
                tree.signal_child(number)
        elif not readable:
            silent_s += HEARTBEAT_S
        if silent_s >= silence_s:
            _let_child_end(tree, signals)
            break
    return exit_status(tree.end())


def _let_child_end(tree: ProcessTree, signals: SignalPipe) -> None:
    """Ask the child alone at first: it knows in which order its own children should stop."""
    tree.signal_child(signal.SIGTERM)
    deadline = time.monotonic() + _CHILD_GRACE_S
    while tree.reap() and tree.child.returncode is None:
        left_s = deadline - time.monotonic()
        if left_s <= 0:
            return
        select.select([signals], [], [], left_s)
        signals.take()


if __name__ == "__main__":
    descriptor, _, seconds = sys.argv[1].partition(":")
    sys.exit(watch(int(descriptor), sys.argv[2:], float(seconds or "inf")))
