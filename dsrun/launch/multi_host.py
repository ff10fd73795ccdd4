"""The processes to start, and their environment, for a job on several hosts."""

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
from pathlib import Path

from dsrun.launch import command_lines
from dsrun.launch.command_lines import Start
from dsrun.launch.hosts import host_probe, remote, remote_shell
from dsrun.launch.hosts.reports import HostReport
from dsrun.launch.hosts.sites import HERE, MpiNetwork, Site, interface_variables
from dsrun.launch.mpi.installation import OPEN_MPI, Mpi
from dsrun.launch.spec import LaunchSpec

_REMOTE = ("-m", "dsrun.launch.hosts.remote")
# For the service's one broadcast. TCP works wherever the service itself does.
_TCP_TRANSPORTS = {
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "^ofi,uct,openib,usnic",
    "UCX_TLS": "self,sm,tcp",
}


def through_mpi(
    spec: LaunchSpec,
    mpi: Mpi,
    command: Sequence[str],
    environ: Mapping[str, str],
    sites: Sequence[Site],
    meeting: MpiNetwork | None,
    silence_s: float,
) -> tuple[list[Start], dict[str, str]]:
    """`meeting` is None in a dry run. The user's own variables win over those made here.

    Only a service has a finite `silence_s`. Its ranks run under a host supervisor on each host.
    """
    workers = silence_s < math.inf
    rdma = {site.label: site.report.answer.get("rdma") for site in sites}
    rdma[HERE] = host_probe.has_rdma()
    own: dict[str, dict[str, str]] = {}
    for label, interface in meeting.interfaces.items() if meeting else ():
        variables = interface_variables(interface, keep_rdma=bool(rdma[label]) and not workers)
        own[label] = {name: value for name, value in variables.items() if name not in environ}
    supervisors = []
    for site in sites if workers else ():
        variables = command_lines.supervisor_variables(environ["DSRUN_JOB_ID"], site.ranks)
        own.setdefault(site.label, {}).update(variables)
        supervisors.append(_on(site, command_lines.host_supervisor(sys.executable, site.ranks)))
    environ = {**(_TCP_TRANSPORTS if workers else {}), **environ}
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
        names = "HYDRA_LAUNCHER_EXTRA_ARGS", "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS"  # And Intel's.
        settings, prefix = dict.fromkeys(names, " ".join(_REMOTE)), ""
    plan = {remote.PLAN_VARIABLE: remote.encode_plan(routes, os.getcwd(), silence_s, prefix)}
    via = command_lines.SHIM if workers else command_lines.RELAY
    start = command_lines.through_mpi(spec, mpi, sys.executable, command, options, via=via)
    # Hydra sends its whole environment to every host in plain text, even with -genvnone.
    start = dataclasses.replace(start, is_discreet=workers and mpi.flavour != OPEN_MPI)
    return [start, *supervisors], {**environ, **own.get(HERE, {}), **settings, **plan}


def _open_mpi(
    spec: LaunchSpec, mpi: Mpi, slots: str, meeting: MpiNetwork | None, environ: Mapping[str, str]
) -> tuple[list[str], dict[str, str]]:
    python, settings = sys.executable, {}
    if shlex.quote(python) != python:  # The agent's setting is split at spaces.
        folder, python = os.path.split(python)
        settings["PATH"] = os.pathsep.join([folder, *os.get_exec_path(environ)])
    flag, plm = ("--mca", "rsh") if mpi.is_open_mpi_4 else ("--prtemca", "ssh")
    runtime = {
        # Also under Slurm, whose own components would pass the agent by.
        "plm": plm,
        "ras": "^slurm",
        f"plm_{plm}_agent": " ".join([python, *_REMOTE]),
        # Only the launcher knows the way to each host.
        f"plm_{plm}_no_tree_spawn": "1",
    }
    # A daemon that detached would be taken for a leftover, and ended.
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
    """For a host that is added to a running service."""
    site = Site(report, report.name if report.login else HERE, range(rank, rank + 1))
    plan = remote.encode_plan(_routes(spec, environ, [site], {}), os.getcwd(), silence_s)
    return _on(site, argv), {**environ, remote.PLAN_VARIABLE: plan}


def _on(site: Site, argv: Sequence[str]) -> Start:
    way = () if site.label == HERE else (sys.executable, *_REMOTE, remote.EXACT, site.label)
    return Start((*way, *argv), group=site.ranks)


def _routes(
    spec: LaunchSpec,
    environ: Mapping[str, str],
    sites: Sequence[Site],
    own: Mapping[str, Mapping[str, str]],
) -> dict[str, remote.RemoteHost]:
    return {
        site.label: remote.RemoteHost(
            site.report.login,
            remote_shell.forwarded(site.report.login, environ, spec),
            own.get(site.label, {}),
        )
        for site in sites
        if site.label != HERE
    }
