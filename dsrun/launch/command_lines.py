"""Builds the command lines of the processes that start ranks. Nothing is started here.

A *rank* is one of a job's numbered processes. A *relay* runs one rank and reports its output and
exit status. A *host supervisor* runs all of one host's relays. A *shim* is what mpiexec starts for
a service. It hands its rank over to the host supervisor, so that the rank can outlive MPI's job.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from dsrun.launch.mpi.installation import OPEN_MPI, Mpi
from dsrun.launch.mpi.shim import SUPERVISOR_VARIABLE
from dsrun.launch.spec import LaunchSpec

# These variables keep MPI off the network. The service uses MPI for one broadcast, which on one
# host needs none. Left alone, MPI's transports listen on every interface, and Open MPI spends a
# second probing them.
ONE_HOST_TRANSPORTS = {
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "^tcp,ofi,uct,openib,usnic",
    "UCX_TLS": "self,sm",
    "FI_TCP_IFACE": "lo",
    "FI_SOCKETS_IFACE": "lo",
}


RELAY, SHIM = "dsrun.launch.node.relay", "dsrun.launch.mpi.shim"


@dataclass(frozen=True, eq=False)
class Start:
    """One process for the launcher to start.

    It is a relay if it has a `rank`, a host supervisor if it has a `group` of ranks, and otherwise
    an mpiexec. `variables` are added to the job's environment.
    """

    argv: tuple[str, ...]
    rank: int | None = None
    variables: Mapping[str, str] = field(default_factory=dict)
    group: range | None = None
    hides_environment: bool = False  # It gets only the variables that MPI itself needs.

    @property
    def is_mpiexec(self) -> bool:
        return self.rank is None and self.group is None


def relayed(python: str, command: Sequence[str], via: str = RELAY) -> tuple[str, ...]:
    """The argument list that runs `command` as a rank, behind the relay or the MPI shim."""
    # The command travels as one JSON word, because mpiexec would act on ":" and on some of its own
    # options wherever they stand.
    return (python, "-m", via, json.dumps(list(command)))


def host_supervisor(
    python: str, ranks: range, command: Sequence[str] = (), *, is_service: bool = True
) -> tuple[str, ...]:
    """The argument list of a host supervisor that runs `command` as each of the `ranks`.

    Without a `command`, it waits for MPI's shims, each of which brings a rank and its command.
    """
    kind = "service" if is_service else "command"
    without_mpi = (str(ranks[0]), str(len(ranks)), json.dumps(list(command))) if command else ()
    return (python, "-m", "dsrun.launch.node.host_supervisor", kind, *without_mpi)


def supervisor_variables(job_id: str, ranks: range) -> dict[str, str]:
    """The variable that names the socket where a host's shims find their supervisor.

    The name includes the first rank, since two names in -H can lead to one machine.
    """
    return {SUPERVISOR_VARIABLE: f"dsrun-{job_id}-{ranks[0]}"}


def through_mpi(
    spec: LaunchSpec,
    mpi: Mpi,
    python: str,
    command: Sequence[str],
    for_hosts: Sequence[str] = (),
    *,
    via: str = RELAY,
) -> Start:
    """The mpiexec that runs `command` on every rank. `for_hosts` are its options for a job on
    several hosts.
    """
    if mpi.flavour == OPEN_MPI:
        # Open MPI refuses root and more ranks than cores, and would pin each worker to one core.
        options = ["--allow-run-as-root", "--oversubscribe", "--tag-output"]
        options += spec.binding_args or ["--bind-to", "none"]
        # A shim needs no -x, since its rank gets the variables from the host supervisor.
        for name in spec.variables if via == RELAY else ():
            options += ["-x", name]
    else:
        # MPICH's mpiexec passes the whole environment on, and so needs no -x. The pattern makes it
        # tag each line with its rank as Open MPI does.
        options = ["-prepend-pattern", "[1,%r]<stdout>:"]
        options += spec.binding_args or ["-bind-to", "none"]
    size = ["-n", str(spec.num_proc)]
    options += [*for_hosts, *spec.mpi_args]
    return Start((mpi.mpiexec, *options, *size, *relayed(python, command, via)))


def without_mpi(spec: LaunchSpec, job_id: str, python: str, command: Sequence[str]) -> list[Start]:
    """A relay for each rank, all on this host."""
    shared = {"DSRUN_SIZE": str(spec.num_proc), "DSRUN_JOB_ID": job_id}
    return [
        Start(relayed(python, command), rank, {"DSRUN_RANK": str(rank), **shared})
        for rank in range(spec.num_proc)
    ]
