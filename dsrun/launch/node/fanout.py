"""Stands in for MPI on one host: `python -m dsrun.launch.node.fanout FIRST COUNT JSON_COMMAND`.

All of a host's ranks share one connection, because sshd turns away more than ten at a time.
"""

from __future__ import annotations

import os
import select
import subprocess
import sys

from dsrun.launch.node import frames
from dsrun.process.signals import STOP_RANKS, STOP_SIGNALS, SignalPipe, exit_status


def fan_out(first: int, count: int, command: str) -> int:
    signals = SignalPipe(STOP_RANKS, *STOP_SIGNALS)
    relays = [
        subprocess.Popen(
            [sys.executable, "-m", "dsrun.launch.node.relay", command, frames.tag(rank)],
            env={**os.environ, "DSRUN_RANK": str(rank)},
            stdin=subprocess.DEVNULL if rank else None,
        )
        for rank in range(first, first + count)
    ]
    while None in (codes := [relay.poll() for relay in relays]) and not any(codes):
        select.select([signals], [], [])
        if signals.take():
            for relay in relays:
                relay.send_signal(STOP_RANKS)
    return exit_status(next(filter(None, codes), 0))


if __name__ == "__main__":
    sys.exit(fan_out(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]))
