"""The shim, which mpiexec starts for a service: `python -m dsrun.launch.mpi.shim JSON_COMMAND`.

When a host is lost, every MPI ends all that it has started, but a service should go on. So a shim
does not run its rank (one of the job's numbered processes) itself. It hands the environment and the
cores that MPI gave it to the *host supervisor*, which the launcher has started on this host apart
from MPI, and which runs the rank. The shim then stays only to keep MPI's job alive until the ranks
have found each other.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import sys
import time
from collections.abc import Iterator

from dsrun.net import local
from dsrun.net.messages import Message
from dsrun.process.signals import STOP_RANKS, SignalPipe

SUPERVISOR_VARIABLE = "DSRUN_HOST_SUPERVISOR"  # Names the host supervisor's socket.
# MPICH hands each rank an open socket, and names it here.
PMI_VARIABLE = "PMI_FD"
_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "PMI_ID")
_RETRY_S = 0.02


class RankSetup(Message):
    """How one rank is to run. `command` is its argument list, as JSON.

    Under MPICH, the descriptor of the socket to mpiexec is sent along with this message.
    """

    rank: int
    command: str
    environ: dict[str, str]
    folder: str
    cores: list[int]


def setup_here(rank: int, command: str, **variables: str) -> RankSetup:
    """A rank's setup with this process's environment, folder and cores."""
    environ = {**os.environ, **variables}
    return RankSetup(rank, command, environ, os.getcwd(), sorted(os.sched_getaffinity(0)))


@contextlib.contextmanager
def exit_without_mpi() -> Iterator[None]:
    """Let a rank that a shim has started under MPICH exit without running exit handlers.

    MPICH contacts mpiexec again at exit, and complains if that has ended.
    """
    try:
        yield
    except SystemExit as end:
        # Both variables are set only in such a rank. Any other exit takes its usual course.
        if not ({SUPERVISOR_VARIABLE, PMI_VARIABLE} <= os.environ.keys() and type(end.code) is int):
            raise
        sys.stdout.flush()
        os._exit(end.code)


def run_shim(command: str) -> None:
    """Hand this rank to the host supervisor, and stay until the launcher says stop."""
    signals = SignalPipe(STOP_RANKS)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    rank = next(int(os.environ[name]) for name in _RANK_VARIABLES if name in os.environ)
    descriptors = [int(os.environ[PMI_VARIABLE])] if PMI_VARIABLE in os.environ else []
    with _call_supervisor() as supervisor:
        supervisor.send(setup_here(rank, command), descriptors)
    while not signals.take():
        select.select([signals], [], [])


def _call_supervisor() -> local.LocalChannel:
    """Connect to the host supervisor, which may not be listening yet."""
    # This needs no timeout, since the launcher ends the job after --start-timeout.
    while True:
        with contextlib.suppress(ConnectionRefusedError):
            return local.connect(os.environ[SUPERVISOR_VARIABLE])
        time.sleep(_RETRY_S)


if __name__ == "__main__":
    run_shim(sys.argv[1])
