"""What a survey found on a host, and what is wrong with it."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from dsrun.launch.hosts import host_probe
from dsrun.launch.mpi.installation import Mpi

_SSH_FAILED = 255


@dataclass(frozen=True)
class Finding:
    """`login` is empty for the launcher's own host. `answer` is the probe's."""

    name: str
    login: Sequence[str] = ()
    answer: Mapping[str, Any] = field(default_factory=dict)
    problem: str = ""

    @property
    def reached(self) -> Mapping[str, Sequence[str]]:
        """For each of the launcher's addresses that works: this host's interface and network."""
        return self.answer.get("reached") or {}


def read_answer(finding: Finding, status: int, output: bytes, errors: bytes) -> Finding:
    # A login script may print things of its own.
    _, marker, answer = output.decode(errors="replace").rpartition(host_probe.MARKER)
    if marker and not status:
        document = json.loads(answer.splitlines()[0])
        return replace(finding, answer=document, problem=document.get("problem", ""))
    lines = (errors or output).decode(errors="replace").strip().splitlines()
    said = lines[-1].strip() if lines else f"it ended with status {status} and no message"
    if status == _SSH_FAILED and finding.login and finding.login[0] == "ssh":
        said = f"{said.rstrip('.')}. `ssh {finding.name} true` must work without a prompt."
    return replace(finding, problem=said)


def compare(findings: Sequence[Finding], mpi: Mpi | None, *, tensorflow: bool) -> list[Finding]:
    """The findings, with every difference from the launcher's own host as a problem."""
    own = {**host_probe.versions(), "mpi": str(mpi)}
    titles = {"dsrun": "dsrun", "tensorflow": "TensorFlow" * tensorflow, "mpi": "MPI" * bool(mpi)}

    def problem(finding: Finding) -> str:
        if finding.problem or not finding.answer:
            return finding.problem
        for key, title in titles.items():
            if title and (found := finding.answer.get(key, "")) != own[key]:
                return (
                    f"its {title} is {found or 'missing'}, and the launcher's is "
                    f"{own[key] or 'missing'}. Install the same on every host."
                )
        return ""

    return [replace(finding, problem=problem(finding)) for finding in findings]


def meeting_address(findings: Sequence[Finding]) -> str | None:
    """The launcher's first address that every other host can reach."""
    others = [finding for finding in findings if finding.login]
    common = (a for a in others[0].reached if all(a in other.reached for other in others))
    return next(common, None)


def describe_no_meeting(findings: Sequence[Finding]) -> str:
    cut_off = [finding.name for finding in findings if finding.login and not finding.reached]
    if cut_off:
        return f"{', '.join(cut_off)} can't connect back to this host over IPv4, as MPI must"
    return "this host has no address that all the others can reach, which MPI needs"
