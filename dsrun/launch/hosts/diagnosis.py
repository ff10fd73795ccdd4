"""`dsrun doctor`: the checks of a launch, with nothing started."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from dsrun.launch.hosts import reports
from dsrun.launch.hosts.preflight import survey
from dsrun.launch.hosts.reports import Finding
from dsrun.launch.layout import rank_environment
from dsrun.launch.mpi.installation import NoMpiError, find_mpi
from dsrun.launch.spec import LaunchSpec


def examine(spec: LaunchSpec) -> list[Finding]:
    """A finding for every host that was named, or else for this one."""
    environ = rank_environment(spec)
    mpi = None
    with contextlib.suppress(*([] if spec.needs_mpi else [NoMpiError])):
        mpi = find_mpi(environ)
    names = [host.name for host in spec.hosts] or ["localhost"]
    found = reports.compare(survey(spec, names, environ, probe_here=True), mpi, tensorflow=True)
    well = [finding for finding in found if finding.login and not finding.problem]
    apart = bool(mpi and well and not reports.meeting_address(well))
    cut_off = [finding for finding in well if not finding.reached] or well

    def problem(finding: Finding) -> str:
        if not finding.problem and not finding.answer["tensorflow"]:
            return "it has no TensorFlow. Run `pip install tensorflow`."
        if apart and finding in cut_off:
            return f"{reports.describe_no_meeting(well)}. Check firewalls and routes."
        return finding.problem

    return [replace(finding, problem=problem(finding)) for finding in found]
