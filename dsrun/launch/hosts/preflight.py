"""Asks every host at once whether it can take part, before anything is started on it."""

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
from dataclasses import replace

from dsrun import __version__
from dsrun.launch.hosts import host_probe, remote_shell
from dsrun.launch.hosts.reports import HostReport, read_answer
from dsrun.launch.spec import LaunchSpec
from dsrun.net import network

_AT_ONCE = 64
_WARM_UP_S, _MEASURED_S, _PATIENCE_S = 0.1, 0.3, 2.0


def check_hosts(
    spec: LaunchSpec,
    names: Sequence[str],
    environ: Mapping[str, str],
    *,
    probe_here: bool = False,
    measures_links: bool = False,
) -> list[HostReport]:
    """One report for each name, within --start-timeout. A dry run contacts nobody."""
    deadline = time.monotonic() + spec.start_timeout_s
    late = f"no answer in {spec.start_timeout_s:g} s. Check the host, or raise --start-timeout."
    host_reports = {name: HostReport(name, problem=late) for name in names}
    turns = threading.Semaphore(_AT_ONCE)
    processes: list[subprocess.Popen[bytes]] = []

    def visit(name: str) -> None:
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
        # Daemons, since a name lookup can't be interrupted.
        threads = [threading.Thread(target=visit, args=(name,), daemon=True) for name in names]
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join(min(max(deadline - time.monotonic(), 0), threading.TIMEOUT_MAX))
            return [host_reports[name] for name in names]
        finally:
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
    """MPI's daemons have to call the launcher. This lets each host try which address works."""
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
    caller.sendall(b"!")
    room = bytearray(1 << 20)
    for seconds in _WARM_UP_S, _MEASURED_S:
        start, arrived = time.monotonic(), 0
        while (took_s := time.monotonic() - start) < seconds:
            arrived += caller.recv_into(room)
    caller.sendall(f"{8 * arrived / took_s / 1e6:,.0f} Mbit/s".encode())
    while caller.recv_into(room) and time.monotonic() < start + _PATIENCE_S:
        pass  # Closing with bytes unread would discard the answer.
