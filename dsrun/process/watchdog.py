"""The watchdog: `python -m dsrun.process.watchdog FD[:SECONDS[:input]] COMMAND...` runs a command.

FD is a pipe from the launcher. Each byte on it is a signal to pass on. When it closes, as it
does even after `kill -9` of the launcher, the command and all its descendants are ended. With
SECONDS, so they are after that long without a byte: a link that goes down closes nothing. With
`input`, bytes that have the TEXT bit are ASCII for the command's standard input.
"""

from __future__ import annotations

import contextlib
import math
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Sequence

from dsrun.process.signals import HEARTBEAT_S, STOP_SIGNALS, SignalPipe, exit_status
from dsrun.process.tree import ProcessTree, explain_start_failure

TEXT = 0x80
_CHILD_GRACE_S = 4.0


def watch(
    lifeline: int, argv: Sequence[str], silence_s: float = math.inf, has_input: bool = False
) -> int:
    """Runs a command until it ends, or the `lifeline` pipe closes or falls silent.

    It then ends the command's descendants too, and returns its exit status.
    """
    os.set_inheritable(lifeline, False)
    signals = SignalPipe(*STOP_SIGNALS)
    try:
        tree = ProcessTree(argv, stdin=subprocess.PIPE if has_input else None, bufsize=0)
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
            data = os.read(lifeline, select.PIPE_BUF)
            silent_s = 0.0 if data else math.inf
            _pass_on(data, tree)
        elif not readable:
            silent_s += HEARTBEAT_S
        if silent_s >= silence_s:
            _let_child_end(tree, signals)
            break
    return exit_status(tree.end())


def _pass_on(data: bytes, tree: ProcessTree) -> None:
    """Passes the launcher's bytes on: those with the TEXT bit as input, and others as signals."""
    if pipe := tree.child.stdin:
        with contextlib.suppress(BrokenPipeError):
            pipe.write(bytes(byte ^ TEXT for byte in data if byte & TEXT))
        if not data:  # After mere silence it stays open, by which the command tells the two apart.
            pipe.close()
    for number in data:
        if not number & TEXT:
            tree.signal_child(number)


def _let_child_end(tree: ProcessTree, signals: SignalPipe) -> None:
    """Sends SIGTERM to the child alone, and waits.

    It knows in which order its children should stop.
    """
    tree.signal_child(signal.SIGTERM)
    deadline = time.monotonic() + _CHILD_GRACE_S
    while tree.reap() and tree.child.returncode is None:
        left_s = deadline - time.monotonic()
        if left_s <= 0:
            return
        select.select([signals], [], [], left_s)
        signals.take()


if __name__ == "__main__":
    descriptor, seconds, has_input, *_ = f"{sys.argv[1]}::".split(":")
    sys.exit(watch(int(descriptor), sys.argv[2:], float(seconds or "inf"), bool(has_input)))
