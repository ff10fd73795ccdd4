"""Asks every host at once whether it can take part, before anything is started on it.

`check_hosts` runs the *probe*, the script `host_probe`, on each host. The probe reports the host's
versions, and tries to connect back to each address of this host, the launcher's. `compare` finds
where the answers differ from this host's. A *login* is the argument list, with ssh or srun, that
starts a shell on a host.
"""

from __future__ import annotations

import contextlib
import inspect
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from dsrun import __version__
from dsrun.errors import DsrunError
from dsrun.launch.hosts import host_probe, remote_shell
from dsrun.launch.mpi.installation import Mpi
from dsrun.launch.spec import LaunchSpec
from dsrun.net import network

_AT_ONCE = 64  # The most hosts that are probed at one time.
# A link's speed is measured after a warm-up. The last is how long a silent probe is waited for.
_WARM_UP_S, _MEASURED_S, _PATIENCE_S = 0.1, 0.3, 2.0
_SSH_FAILED = 255  # ssh's exit status for its own errors.


def check_hosts(
    spec: LaunchSpec,
    names: Sequence[str],
    environ: Mapping[str, str],
    *,
    probe_here: bool = False,
    measures_links: bool = False,
) -> list[HostReport]:
    """Probe the hosts within --start-timeout, and return a report for each name.

    This host is probed only with `probe_here`, and a dry run contacts nobody.
    """
    deadline = time.monotonic() + spec.start_timeout_s
    late = f"no answer in {spec.start_timeout_s:g} s. Check the host, or raise --start-timeout."
    host_reports = {name: HostReport(name, problem=late) for name in names}
    turns = threading.Semaphore(_AT_ONCE)
    processes: list[subprocess.Popen[bytes]] = []

    def visit(name: str) -> None:
        """Probe one host, and replace its "no answer" report if that is still in time."""
        with turns:
            here = remote_shell.is_this_host(name)
            report = HostReport(name, () if here else remote_shell.login_command(spec, name))
            if not spec.dry_run and (probe_here or not here) and time.monotonic() < deadline:
                asked = json.dumps(question | {"measures_link": measures_links and not here})
                report = _ask(report, spec, environ, asked, processes)
            if time.monotonic() < deadline:
                host_reports[name] = report

    with _answering_calls(spec, measures_links) as call:
        question = {"dsrun": __version__, "interfaces": spec.interfaces, **call}
        # These are daemon threads, since a name lookup can't be interrupted.
        threads = [threading.Thread(target=visit, args=(name,), daemon=True) for name in names]
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join(min(max(deadline - time.monotonic(), 0), threading.TIMEOUT_MAX))
            return [host_reports[name] for name in names]
        finally:
            # This keeps the threads that still wait for their turn from starting a probe.
            deadline = 0
            for process in processes:
                if process.poll() is None:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGTERM)


def _ask(
    report: HostReport,
    spec: LaunchSpec,
    environ: Mapping[str, str],
    question: str,
    processes: list[subprocess.Popen[bytes]],
) -> HostReport:
    """Run the probe on one host, and return the report with its answer. Its process is added to
    `processes`.
    """
    argv = report.login or ("/bin/sh", "-s")
    variables = {name: environ[name] for name in remote_shell.forwarded(argv, environ, spec)}
    probe = [sys.executable, "-c", inspect.getsource(host_probe), question]
    try:
        process = subprocess.Popen(
            argv,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=remote_shell.login_environment(environ),
            start_new_session=True,  # With no terminal, nothing can prompt.
        )
    except OSError as error:
        return replace(report, problem=f"can't run {argv[0]} ({error.strerror}). Install it here.")
    processes.append(process)
    output, errors = process.communicate(remote_shell.script(os.getcwd(), variables, probe))
    return read_answer(report, process.returncode, output, errors)


@contextlib.contextmanager
def _answering_calls(spec: LaunchSpec, measures_links: bool) -> Iterator[dict[str, object]]:
    """Listen for the probes' calls, and give the addresses, port and token that they need.

    MPI's daemons have to call the launcher, and this lets each host try which address works.
    """
    own = [address for _, address in network.own_addresses(spec.interfaces)]
    # Open MPI is built without IPv6 by default.
    addresses = [address for address in own if ":" not in address]
    token, turn = secrets.token_hex(8), threading.Lock()

    def answer() -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=greet, args=(listener.accept()[0],), daemon=True).start()

    def greet(caller: socket.socket) -> None:
        with caller, contextlib.suppress(OSError):
            caller.settimeout(_PATIENCE_S)
            caller.sendall(token.encode())
            # A probe sends a byte to ask for a measurement. They take turns, since they share this
            # host's link.
            if measures_links and caller.recv(1):
                with turn:
                    _measure_link(caller)

    with network.listen(addresses, None) as listener:
        listener.settimeout(None)
        threading.Thread(target=answer, daemon=True).start()
        try:
            yield {"addresses": addresses, "port": listener.getsockname()[1], "token": token}
        finally:
            listener.shutdown(socket.SHUT_RDWR)


def _measure_link(caller: socket.socket) -> None:
    """Count the bytes that a probe sends for a moment, and tell it the speed."""
    caller.sendall(b"!")
    room = bytearray(1 << 20)
    # Only the second round's count is used.
    for seconds in _WARM_UP_S, _MEASURED_S:
        start, arrived = time.monotonic(), 0
        while (took_s := time.monotonic() - start) < seconds:
            arrived += caller.recv_into(room)
    caller.sendall(f"{8 * arrived / took_s / 1e6:,.0f} Mbit/s".encode())
    while caller.recv_into(room) and time.monotonic() < start + _PATIENCE_S:
        pass  # Closing with bytes unread would discard the answer.


@dataclass(frozen=True)
class HostReport:
    """What the check of one host has found.

    `login` is empty for the launcher's own host. `answer` is the probe's, and is empty if none ran.
    `problem` says why the host can't be used, and is empty if it can.
    """

    name: str
    login: Sequence[str] = ()
    answer: Mapping[str, Any] = field(default_factory=dict)
    problem: str = ""

    @property
    def reached(self) -> Mapping[str, Sequence[str]]:
        """For each of the launcher's addresses that works: this host's interface and network."""
        return self.answer.get("reached") or {}


def read_answer(report: HostReport, status: int, output: bytes, errors: bytes) -> HostReport:
    """The report with the probe's answer filled in, or with the reason why there is none."""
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
    """Return the reports, with a problem for each host whose versions differ from this host's.

    dsrun's version must always match, MPI's if `mpi` is given, and TensorFlow's if `tensorflow` is
    true. In that last case, the host's kernel must also be able to close TensorFlow's ports.
    """
    own = {**host_probe.versions(), "mpi": str(mpi)}
    titles = {"dsrun": "dsrun"}  # What must match: its key in an answer, and its name.
    if tensorflow:
        titles["tensorflow"] = "TensorFlow"
    if mpi:
        titles["mpi"] = "MPI"

    def problem(report: HostReport) -> str:
        if report.problem or not report.answer:
            return report.problem
        for key, title in titles.items():
            if (found := report.answer.get(key, "")) != own[key]:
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
    """Raise a DsrunError that lists each host's problem, if there are any. `hosts` is the number
    checked.
    """
    if lines := [f"  {name}: {problem}" for name, problem in problems.items()]:
        raise DsrunError("\n".join([f"Can't use {len(lines)} of {hosts} hosts:", *lines]))


def meeting_address(host_reports: Sequence[HostReport]) -> str | None:
    """The launcher's first address that every other host can reach, or None if there is none.

    At least one of the reports must be another host's.
    """
    others = [report for report in host_reports if report.login]
    common = (a for a in others[0].reached if all(a in other.reached for other in others))
    return next(common, None)


def describe_no_meeting(host_reports: Sequence[HostReport]) -> str:
    """Say why there is no `meeting_address`."""
    cut_off = [report.name for report in host_reports if report.login and not report.reached]
    if cut_off:
        return f"{', '.join(cut_off)} can't connect back to this host over IPv4, as MPI must"
    return "this host has no address that all the others can reach, which MPI needs"
