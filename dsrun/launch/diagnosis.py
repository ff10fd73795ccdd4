"""`dsrun doctor`: checks the hosts as a launch would, and starts nothing on them."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from dsrun.launch.elastic import discovery
from dsrun.launch.hosts import preflight
from dsrun.launch.hosts.preflight import HostReport, check_hosts
from dsrun.launch.layout import rank_environment
from dsrun.launch.mpi.installation import NoMpiError, find_mpi
from dsrun.launch.spec import LaunchSpec
from dsrun.launch.sync.copies import Copies
from dsrun.net import inner_port


def examine(spec: LaunchSpec) -> list[HostReport]:
    """A report for every host that was named, or else for this one, with its problem if it has one.

    Under --sync it checks only that each host could take a copy of this Python and project.
    """
    environ = rank_environment(spec)
    mpi = None
    # A missing MPI is an error only if the options ask for one.
    with contextlib.suppress(*([] if spec.needs_mpi else [NoMpiError])):
        mpi = find_mpi(environ)
    hosts = discovery.run_script(spec) if spec.discovery_script else spec.hosts
    names = [host.name for host in hosts] or ["localhost"]
    if spec.sync:
        with contextlib.closing(Copies(spec)) as copies:
            problems = copies.check(names)
        return [HostReport(name, problem=problems.get(name, "")) for name in names]
    found = preflight.compare(
        check_hosts(spec, names, environ, probe_here=True, measures_links=True),
        mpi,
        tensorflow=True,
    )
    # Only other hosts than this one have a `login`. MPI needs one address of this host that all of
    # them can reach. If there is none, the blame goes to the hosts that reach no address at all, or
    # else to all of them.
    usable = [report for report in found if report.login and not report.problem]
    has_no_meeting = bool(mpi and usable and not preflight.meeting_address(usable))
    cut_off = [report for report in usable if not report.reached] or usable

    def problem(report: HostReport) -> str:
        if has_no_meeting and report in cut_off:
            return f"{preflight.describe_no_meeting(usable)}. Check firewalls and routes."
        # A launch only warns of a kernel that can't keep other users off TensorFlow's ports.
        if not report.problem and report.answer.get("guards_ports") is False:
            return f"its kernel ({report.answer['kernel']}) {inner_port.UNGUARDED}."
        return report.problem

    return [replace(report, problem=problem(report)) for report in found]
