"""Runs one rank: `python -m dsrun.launch.node.relay JSON_COMMAND [TAG [heartbeat]]`.

A *rank* is one of a job's numbered processes. Each mpiexec has its own way to mix the ranks'
output, merge their exit statuses and treat one that fails. So the relay sends its rank's output and
status to the launcher as *frames*, which are encoded lines on standard output, and itself exits
with 0. The launcher alone then decides.

TAG goes before each frame to say whose it is, where no mpiexec adds one. With `heartbeat` the relay
also gives a sign of life each second, unless the rank has been stopped by a signal.
"""

from __future__ import annotations

import json
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Sequence

from dsrun.launch.node import frames
from dsrun.process.signals import HEARTBEAT_S, STOP_RANKS, STOP_SIGNALS, SignalPipe
from dsrun.process.watchdog import ProcessTree, explain_start_failure

_MAX_PIPE_BYTES = 1 << 20


def relay(argv: Sequence[str], *, heartbeats: bool) -> None:
    """Run a rank to its end, and send its start, output, heartbeats and exit status as frames."""
    signals = SignalPipe(STOP_RANKS, *STOP_SIGNALS)
    _send("start")
    try:
        # mpiexec ends a job with SIGKILL to each relay's process group. In a session of its own
        # the rank gets SIGTERM from the relay's death instead, and can remove its files.
        tree = ProcessTree(
            argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True
        )
    except OSError as error:
        message, status = explain_start_failure(argv[0], error)
        _send("stderr", os.fsencode(message))
        _send("exit", b"%d" % status)
        return

    assert tree.child.stdout and tree.child.stderr
    pipes = {tree.child.stdout.fileno(): "stdout", tree.child.stderr.fileno(): "stderr"}
    next_heartbeat = 0.0
    # `reap` collects the processes that have ended, and returns whether any is left.
    while tree.reap() and tree.child.returncode is None:
        if heartbeats and time.monotonic() >= next_heartbeat:
            next_heartbeat = time.monotonic() + HEARTBEAT_S
            if not tree.child_is_frozen():
                _send("heartbeat")
        wait_s = max(next_heartbeat - time.monotonic(), 0) if heartbeats else None
        readable = select.select([signals.fileno(), *pipes], [], [], wait_s)[0]
        if signals.take():
            tree.signal_child(signal.SIGTERM)
        _forward(pipes, readable)
    # Report the exit before the clean-up, or ranks that fail as a result would be reported first.
    _drain(pipes)
    _send("exit", b"%d" % tree.child.wait())
    tree.end()
    _drain(pipes)


def _drain(pipes: dict[int, str]) -> None:
    """Forward the output that is waiting in the pipes."""
    # Bounded by what a pipe can hold, since a leftover process may go on writing for ever.
    for _ in range(_MAX_PIPE_BYTES // frames.MAX_PAYLOAD_BYTES):
        readable = select.select(list(pipes), [], [], 0)[0]
        if not readable:
            return
        _forward(pipes, readable)


def _forward(pipes: dict[int, str], readable: Sequence[int]) -> None:
    """Send a frame for each pipe that is readable, and drop the pipes that have ended."""
    for pipe in pipes.keys() & readable:
        if data := os.read(pipe, frames.MAX_PAYLOAD_BYTES):
            _send(pipes[pipe], data)
        else:
            del pipes[pipe]


def _send(kind: str, payload: bytes = b"") -> None:
    # Where no mpiexec tags the output, the relay is given its tag.
    frames.send("".join(sys.argv[2:3]), kind, payload)


if __name__ == "__main__":
    relay(json.loads(sys.argv[1]), heartbeats="heartbeat" in sys.argv[3:])
