"""What mpiexec starts for a service: `python -m dsrun.launch.mpi.shim JSON_COMMAND`.

When a host is lost, every MPI ends all that it has started. So a shim only hands what MPI gave it
to the host supervisor, which runs the rank. It keeps MPI's job alive until the ranks have met.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from dsrun.net.network import is_own_user
from dsrun.process.signals import STOP_RANKS, SignalPipe

SUPERVISOR_VARIABLE = "DSRUN_HOST_SUPERVISOR"
# MPICH hands each rank an open socket, and names it here.
PMI_VARIABLE = "PMI_FD"
_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "PMI_ID")
_RETRY_S = 0.02


@dataclass(frozen=True)
class RankSetup:
    """How one rank is to run."""

    rank: int
    command: str
    environ: dict[str, str]
    folder: str
    cores: list[int]


def setup_here(rank: int, command: str, **variables: str) -> RankSetup:
    environ = {**os.environ, **variables}
    return RankSetup(rank, command, environ, os.getcwd(), sorted(os.sched_getaffinity(0)))


def supervisor_address() -> str:
    """Abstract, so that a killed host supervisor leaves no file."""
    return "\0" + os.environ[SUPERVISOR_VARIABLE]


def receive(line: socket.socket) -> tuple[RankSetup, list[int]]:
    """A MPI shim's setup, and the descriptors that go with it."""
    descriptors = socket.recv_fds(line, 1, 1)[1]
    with line.makefile("rb") as rest:
        return RankSetup(**json.load(rest)), descriptors


@contextlib.contextmanager
def exit_without_mpi() -> Iterator[None]:
    """Around a rank. MPICH takes leave of mpiexec only at exit, and complains if that has ended."""
    try:
        yield
    except SystemExit as end:
        if not ({SUPERVISOR_VARIABLE, PMI_VARIABLE} <= os.environ.keys() and type(end.code) is int):
            raise
        sys.stdout.flush()
        os._exit(end.code)


def run_shim(command: str) -> None:
    signals = SignalPipe(STOP_RANKS)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    rank = next(int(os.environ[name]) for name in _RANK_VARIABLES if name in os.environ)
    descriptors = [int(os.environ[PMI_VARIABLE])] if PMI_VARIABLE in os.environ else []
    with _call_supervisor() as line:
        socket.send_fds(line, [b" "], descriptors)
        line.sendall(json.dumps(asdict(setup_here(rank, command))).encode())
    while not signals.take():
        select.select([signals], [], [])


def _call_supervisor() -> socket.socket:
    # It comes over another connection, and may be later. --start-timeout bounds this wait.
    while True:
        line = socket.socket(socket.AF_UNIX)
        with contextlib.suppress(ConnectionRefusedError):
            line.connect(supervisor_address())
            if is_own_user(line):
                return line
        line.close()
        time.sleep(_RETRY_S)


if __name__ == "__main__":
    run_shim(sys.argv[1])
