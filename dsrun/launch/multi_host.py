"""Builds the processes to start, and their environment, for a job on several hosts.

It gives each host its *ranks*, which are the job's numbered processes, and keeps MPI on a network
that all hosts reach. A host's `HostReport` comes from an earlier check, and its `login` is empty
for the launcher's own host. A *host supervisor* is the process that runs one host's ranks.

Other hosts are reached through the program `hosts.remote`, which mpiexec is given in place of ssh.
That finds the way to each host in an environment variable. A host that hears nothing from the
launcher for `silence_s` ends its processes. Hydra is the mpiexec of MPICH and Intel MPI.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import os
import re
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from dsrun.launch import command_lines
from dsrun.launch.command_lines import Start
from dsrun.launch.host_list import Host
from dsrun.launch.hosts import host_probe, remote, remote_shell
from dsrun.launch.hosts.preflight import HostReport
from dsrun.launch.mpi.installation import OPEN_MPI, Mpi
from dsrun.launch.spec import LaunchSpec

_REMOTE = ("-m", "dsrun.launch.hosts.remote")
# These variables keep MPI to TCP and shared memory. A service uses MPI for only one broadcast, and
# TCP works wherever the service itself does.
_TCP_TRANSPORTS = {
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "^ofi,uct,openib,usnic",
    "UCX_TLS": "self,sm,tcp",
}
HERE = "localhost"  # The label of the launcher's own host.
_SAFE_LABEL = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]*|[0-9.]+")


@dataclass(frozen=True)
class Site:
    """A host with its ranks and its report. `label` is what mpiexec calls it."""

    report: HostReport
    label: str
    ranks: range


@dataclass(frozen=True)
class MpiNetwork:
    """The network that MPI is to use.

    `address` is the launcher's, `networks` are the CIDRs from which the hosts reach it, and
    `interfaces` names each host's interface for that, by the host's label.
    """

    address: str
    networks: Sequence[str]
    interfaces: Mapping[str, str]


def assign(
    hosts: Sequence[Host], host_reports: Sequence[HostReport], here_first: bool
) -> list[Site]:
    """Give the hosts consecutive ranks, and labels that mpiexec accepts. All names of this host
    become one site.

    With `here_first`, this host gets the first ranks wherever it stands in the list.
    """
    counts: dict[str, int] = {}
    first: dict[str, HostReport] = {}
    for number, (host, report) in enumerate(zip(hosts, host_reports)):
        label = host.name if report.login else HERE
        # mpiexec splits a name at a colon, and may cut it at a dot or an @.
        if not _SAFE_LABEL.fullmatch(label):
            label = f"host{number}-{re.sub('[^A-Za-z0-9]+', '-', label).strip('-')[:40]}"
        counts[label] = counts.get(label, 0) + host.slots
        first.setdefault(label, report)
    sites, rank = [], 0
    for label in sorted(counts, key=lambda label: here_first and label != HERE):
        sites.append(Site(first[label], label, range(rank, rank + counts[label])))
        rank += counts[label]
    return sites


def meet_at(address: str, sites: Sequence[Site]) -> MpiNetwork:
    """The networks and interfaces by which the sites reach the launcher's `address`."""
    # Each way is an interface's name and its network.
    ways: dict[str, Sequence[str]] = {HERE: host_probe.interface_of(address)}
    ways |= {site.label: site.report.reached[address] for site in sites if site.label != HERE}
    networks = list(dict.fromkeys(way[1] for way in ways.values()))
    return MpiNetwork(address, networks, {label: way[0] for label, way in ways.items()})


def interface_variables(interface: str, *, keep_rdma: bool) -> dict[str, str]:
    """The variables that keep MPICH's two network layers, libfabric and UCX, to one interface.

    They take names only, so each host needs its own. With `keep_rdma` UCX is left alone, since
    naming an interface would keep it off InfiniBand.
    """
    tcp = {"FI_TCP_IFACE": interface, "FI_SOCKETS_IFACE": interface}
    return tcp if keep_rdma else {**tcp, "UCX_NET_DEVICES": interface}


def through_mpi(
    spec: LaunchSpec,
    mpi: Mpi,
    command: Sequence[str],
    environ: Mapping[str, str],
    sites: Sequence[Site],
    meeting: MpiNetwork | None,
    silence_s: float,
) -> tuple[list[Start], dict[str, str]]:
    """The mpiexec for these sites, with a service's host supervisors, and their environment.

    `meeting` is None in a dry run. The user's own variables win over the choices of network made
    here. Only a service has a finite `silence_s`, and only its ranks run under host supervisors.
    """
    is_service = silence_s < math.inf
    rdma = {site.label: site.report.answer.get("rdma") for site in sites}
    rdma[HERE] = host_probe.has_rdma()
    # The variables that differ from host to host, by label.
    own: dict[str, dict[str, str]] = {}
    for label, interface in meeting.interfaces.items() if meeting else ():
        variables = interface_variables(interface, keep_rdma=bool(rdma[label]) and not is_service)
        own[label] = {name: value for name, value in variables.items() if name not in environ}
    supervisors = []
    for site in sites if is_service else ():
        variables = command_lines.supervisor_variables(environ["DSRUN_JOB_ID"], site.ranks)
        own.setdefault(site.label, {}).update(variables)
        supervisors.append(_on(site, command_lines.host_supervisor(sys.executable, site.ranks)))
    environ = {**(_TCP_TRANSPORTS if is_service else {}), **environ}
    # Intel's wheel has its network drivers here, and finds them only by this variable.
    if any((drivers := Path(mpi.mpiexec).parents[1] / "lib" / "libfabric").glob("*-fi.so")):
        environ.setdefault("FI_PROVIDER_PATH", str(drivers))
    routes = _routes(spec, environ, sites, own)
    slots = ",".join(f"{site.label}:{len(site.ranks)}" for site in sites)
    if mpi.flavour == OPEN_MPI:
        options, settings = _open_mpi(spec, mpi, slots, meeting, environ)
        prefix = str(Path(mpi.mpiexec).parents[1])
    else:
        # With -genvnone, ranks have their own host's environment, and so its interface's name.
        options = ["-hosts", slots, "-rmk", "user", "-genvnone"]
        options += ["-launcher", "ssh", "-launcher-exec", sys.executable]
        options += ["-localhost", meeting.address] if meeting else []
        # Hydra's launcher is this Python, and these variables give it the arguments that make it
        # `hosts.remote`. The second is Intel MPI's name for the first.
        names = "HYDRA_LAUNCHER_EXTRA_ARGS", "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS"
        settings, prefix = dict.fromkeys(names, " ".join(_REMOTE)), ""
    plan = {remote.PLAN_VARIABLE: remote.encode_plan(routes, os.getcwd(), silence_s, prefix)}
    via = command_lines.SHIM if is_service else command_lines.RELAY
    start = command_lines.through_mpi(spec, mpi, sys.executable, command, options, via=via)
    # Hydra sends its whole environment to every host in plain text, even with -genvnone.
    start = dataclasses.replace(start, hides_environment=is_service and mpi.flavour != OPEN_MPI)
    return [start, *supervisors], {**environ, **own.get(HERE, {}), **settings, **plan}


def _open_mpi(
    spec: LaunchSpec, mpi: Mpi, slots: str, meeting: MpiNetwork | None, environ: Mapping[str, str]
) -> tuple[list[str], dict[str, str]]:
    """Open MPI's options and variables for reaching the hosts through `hosts.remote`.

    They also keep it to the network of `meeting`, unless the user has chosen one. `slots` lists the
    hosts, as in "a:4,b:2". Open MPI calls its replacement for ssh the *agent*.
    """
    python, settings = sys.executable, {}
    # Open MPI splits the agent's setting at spaces, so such a Python has to be found through PATH.
    if shlex.quote(python) != python:
        folder, python = os.path.split(python)
        settings["PATH"] = os.pathsep.join([folder, *os.get_exec_path(environ)])
    flag, plm = ("--mca", "rsh") if mpi.is_open_mpi_4 else ("--prtemca", "ssh")
    runtime = {
        # Use the agent under Slurm too, where Open MPI would otherwise launch with srun and take
        # the hosts from the allocation.
        "plm": plm,
        "ras": "^slurm",
        f"plm_{plm}_agent": " ".join([python, *_REMOTE]),
        # Daemons must not start each other, since only the launcher knows the way to each host.
        f"plm_{plm}_no_tree_spawn": "1",
    }
    # A daemon of Open MPI's that detached would be taken for a leftover by dsrun, and ended.
    options = ["-H", slots, "--leave-session-attached"]
    options += [word for name, value in runtime.items() for word in (flag, name, value)]
    # Open MPI refuses a second setting for the same thing, and an include beside an exclude.
    given = " ".join([*environ, *spec.mpi_args, *_lines_of_settings_files(mpi)])
    if meeting:
        networks = ",".join(meeting.networks)
        if not re.search(r"(oob_tcp|prte)_if_(in|ex)clude", given):
            options += [flag, "oob_tcp_if_include", networks]
        if not re.search(r"btl_tcp_if_(in|ex)clude", given):
            options += ["--mca", "btl_tcp_if_include", networks]
    return options, settings


def _lines_of_settings_files(mpi: Mpi) -> Iterator[str]:
    """The lines of Open MPI's settings files, without their comments."""
    folders = [Path(mpi.mpiexec).parents[1] / "etc", Path("/etc/openmpi")]
    paths = [folder / "openmpi-mca-params.conf" for folder in folders]
    for path in (*paths, Path(os.path.expanduser("~/.openmpi/mca-params.conf"))):
        with contextlib.suppress(OSError):
            lines = path.read_text(errors="replace").splitlines()
            yield from (line.partition("#")[0] for line in lines)


def without_mpi(
    spec: LaunchSpec,
    command: Sequence[str],
    environ: Mapping[str, str],
    sites: Sequence[Site],
    silence_s: float,
) -> tuple[list[Start], dict[str, str]]:
    """A host supervisor for each site, which starts that site's ranks itself, and their
    environment.
    """
    environ = {**environ, "DSRUN_SIZE": str(spec.num_proc)}
    argv = functools.partial(command_lines.host_supervisor, is_service=silence_s < math.inf)
    starts = [_on(site, argv(sys.executable, site.ranks, command)) for site in sites]
    plan = remote.encode_plan(_routes(spec, environ, sites, {}), os.getcwd(), silence_s)
    return starts, {**environ, remote.PLAN_VARIABLE: plan}


def on_one_host(
    spec: LaunchSpec,
    report: HostReport,
    rank: int,
    argv: Sequence[str],
    environ: Mapping[str, str],
    silence_s: float,
) -> tuple[Start, dict[str, str]]:
    """The process and the environment that run `argv` on a host which is added to a running
    service.
    """
    site = Site(report, report.name if report.login else HERE, range(rank, rank + 1))
    plan = remote.encode_plan(_routes(spec, environ, [site], {}), os.getcwd(), silence_s)
    return _on(site, argv), {**environ, remote.PLAN_VARIABLE: plan}


def _on(site: Site, argv: Sequence[str]) -> Start:
    """The process that runs `argv` on a site, which may be this host."""
    way = () if site.label == HERE else (sys.executable, *_REMOTE, remote.EXACT, site.label)
    return Start((*way, *argv), group=site.ranks)


def _routes(
    spec: LaunchSpec,
    environ: Mapping[str, str],
    sites: Sequence[Site],
    own: Mapping[str, Mapping[str, str]],
) -> dict[str, remote.RemoteHost]:
    """How to reach each other host, by its label. `own` has the variables that differ from host to
    host.
    """
    return {
        site.label: remote.RemoteHost(
            site.report.login,
            remote_shell.forwarded(site.report.login, environ, spec),
            own.get(site.label, {}),
        )
        for site in sites
        if site.label != HERE
    }
