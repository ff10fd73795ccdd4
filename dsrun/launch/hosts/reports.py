"""What the preflight check found on a host, and what is wrong with it."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from dsrun.errors import DsrunError
from dsrun.launch.hosts import host_probe
from dsrun.launch.mpi.installation import Mpi

_SSH_FAILED = 255


@dataclass(frozen=True)
class HostReport:
    """One host's preflight result. `login` is empty for the launcher's own host."""

    name: str
    login: Sequence[str] = ()
    answer: Mapping[str, Any] = field(default_factory=dict)
    problem: str = ""

    @property
    def reached(self) -> Mapping[str, Sequence[str]]:
        """For each of the launcher's addresses that works: this host's interface and network."""
        return self.answer.get("reached") or {}


def read_answer(report: HostReport, status: int, output: bytes, errors: bytes) -> HostReport:
    # A login script may print things of its own.
    _, marker, answer = output.decode(errors="replace").rpartition(host_probe.MARKER)
    if marker and not status:
        document = json.loads(answer.splitlines()[0])
        return replace(report, answer=document, problem=document.get("problem", ""))
    lines = (errors or output).decode(errors="replace").strip().splitlines()
    said = lines[-1].strip() if lines else f"it ended with status {status} and no message"
    if status == _SSH_FAILED and report.login and report.login[0] == "ssh":
        said = f"{said.rstrip('.')}. `ssh {report.name} true` must work without a prompt."
    return replace(report, problem=said)


def compare(
    host_reports: Sequence[HostReport], mpi: Mpi | None, *, tensorflow: bool
) -> list[HostReport]:
    """The reports, with every difference from the launcher's own host as a problem."""
    own = {**host_probe.versions(), "mpi": str(mpi)}
    titles = {"dsrun": "dsrun", "tensorflow": "TensorFlow" * tensorflow, "mpi": "MPI" * bool(mpi)}

    def problem(report: HostReport) -> str:
        if report.problem or not report.answer:
            return report.problem
        for key, title in titles.items():
            if title and (found := report.answer.get(key, "")) != own[key]:
                return (
                    f"its {title} is {found or 'missing'}, and the launcher's is "
                    f"{own[key] or 'missing'}. Install the same on every host, or use --sync."
                )
        if tensorflow and own["tensorflow"] and not report.answer["closes_ports"]:
            return (
                f"its kernel ({report.answer['kernel']}) does not let dsrun close TensorFlow's "
                "ports to other hosts. That takes Linux 4.6 or later, or CAP_NET_RAW."
            )
        return ""

    return [replace(report, problem=problem(report)) for report in host_reports]


def refuse(problems: Mapping[str, str], hosts: int) -> None:
    """Raises DsrunError if any of so many hosts has a problem."""
    if lines := [f"  {name}: {problem}" for name, problem in problems.items()]:
        raise DsrunError("\n".join([f"Can't use {len(lines)} of {hosts} hosts:", *lines]))


def meeting_address(host_reports: Sequence[HostReport]) -> str | None:
    """The launcher's first address that every other host can reach."""
    others = [report for report in host_reports if report.login]
    common = (a for a in others[0].reached if all(a in other.reached for other in others))
    return next(common, None)


def describe_no_meeting(host_reports: Sequence[HostReport]) -> str:
    cut_off = [report.name for report in host_reports if report.login and not report.reached]
    if cut_off:
        return f"{', '.join(cut_off)} can't connect back to this host over IPv4, as MPI must"
    return "this host has no address that all the others can reach, which MPI needs"
