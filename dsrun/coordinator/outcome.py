"""Why a service ended."""

from __future__ import annotations

import signal
import socket
from collections.abc import Sequence
from dataclasses import dataclass

from dsrun.errors import DsrunError
from dsrun.process.spawning import Report


@dataclass(frozen=True)
class Outcome:
    """An exit status (0 on request, 1 on failure, 128 + N on signal N) and its reason in words."""

    status: int
    reason: str

    def exit_status(self) -> int:
        """The status, or for a failure a DsrunError."""
        if self.status == 1:
            raise DsrunError(self.reason)
        return self.status


def signalled(number: int, who: str) -> Outcome:
    return Outcome(128 + number, f"{who} got {_signal_name(number)}")


def crashed(
    report: Report, who: str, last_lines: Sequence[str], frozen_s: float | None = None
) -> Outcome:
    code = report.returncode
    how = f"was killed by {_signal_name(-code)}" if code < 0 else f"exited with status {code}"
    if frozen_s:
        how = f"was frozen for {frozen_s:g} s, and was ended"
    reason = f"The {report.role} of {who} (pid {report.pid} on {socket.gethostname()}) {how}."
    if code == -signal.SIGKILL and not frozen_s:
        reason += " If nobody killed it, the host or the job probably ran out of memory."
    if last_lines:
        reason += " Its rank's last log lines:" + "".join(f"\n  {line}" for line in last_lines)
    return Outcome(1, reason)


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
