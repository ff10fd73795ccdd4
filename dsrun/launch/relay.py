"""What mpiexec really starts: `python -m dsrun.launch.relay JSON_COMMAND [TAG]` runs one rank.

Each mpiexec has its own way to mix output, merge exit statuses and treat a failed rank. The relay
reports all three in frames and exits with 0, so that the launcher alone decides.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
from collections.abc import Sequence

from dsrun.launch import frames
from dsrun.launch.family import Family, explain_start_failure
from dsrun.launch.signals import STOP_RANKS, STOP_SIGNALS, SignalPipe

_MAX_PIPE_BYTES = 1 << 20


def relay(argv: Sequence[str]) -> None:
    signals = SignalPipe(STOP_RANKS, *STOP_SIGNALS)
    _send("start")
    try:
        # mpiexec ends a job with SIGKILL to each relay's process group. In a session of its own
        # the rank gets SIGTERM from the relay's death instead, and can remove its files.
        family = Family(
            argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True
        )
    except OSError as error:
        message, status = explain_start_failure(argv[0], error)
        _send("stderr", os.fsencode(message))
        _send("exit", b"%d" % status)
        return

    assert family.child.stdout and family.child.stderr
    pipes = {family.child.stdout.fileno(): "stdout", family.child.stderr.fileno(): "stderr"}
    while family.reap() and family.child.returncode is None:
        readable = select.select([signals.fileno(), *pipes], [], [])[0]
        if signals.take():
            family.signal_child(signal.SIGTERM)
        _forward(pipes, readable)
    # Told before the rank's leftovers are ended, or ranks that fail because of it would be first.
    _drain(pipes)
    _send("exit", b"%d" % family.child.wait())
    family.end()
    _drain(pipes)


def _drain(pipes: dict[int, str]) -> None:
    # Bounded by what a pipe can hold, since a leftover process may go on writing for ever.
    for _ in range(_MAX_PIPE_BYTES // frames.MAX_PAYLOAD_BYTES):
        readable = select.select(list(pipes), [], [], 0)[0]
        if not readable:
            return
        _forward(pipes, readable)


def _forward(pipes: dict[int, str], readable: Sequence[int]) -> None:
    for pipe in pipes.keys() & readable:
        if data := os.read(pipe, frames.MAX_PAYLOAD_BYTES):
            _send(pipes[pipe], data)
        else:
            del pipes[pipe]


def _send(kind: str, payload: bytes = b"") -> None:
    # Where no mpiexec tags the output, the relay is given its tag.
    data = "".join(sys.argv[2:]).encode() + frames.encode(kind, payload)
    # Once the launcher is dead nobody reads, and the rank must still be seen to its end.
    with contextlib.suppress(OSError):
        while data:
            data = data[os.write(sys.stdout.fileno(), data) :]


if __name__ == "__main__":
    relay(json.loads(sys.argv[1]))
