"""What mpiexec has in place of ssh: `python -m dsrun.launch.hosts.remote HOST WORDS...`.

It runs the words on that host under a watchdog, with the launcher's folder and environment. The
watchdog's lifeline is the connection, so nothing there outlives this process, whatever MPI does.
"""

from __future__ import annotations

import base64
import contextlib
import json
import math
import os
import pwd
import re
import select
import shlex
import signal
import subprocess
import sys
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

from dsrun.launch.hosts import remote_shell
from dsrun.net.shared_memory import MemoryFile
from dsrun.process.signals import HEARTBEAT_S, STOP_RANKS, SignalPipe, exit_status
from dsrun.process.watchdog import TEXT

PLAN_VARIABLE = "DSRUN_REMOTE_PLAN"
# Before HOST, for words that are the launcher's own argument list and no script of MPI's.
EXACT = "--exact"
_ASIDE_VARIABLE = "DSRUN_VARIABLES_ASIDE"
_FOR_MPI = re.compile(
    r"PATH|HOME|USER|TMPDIR|LANG|PYTHON[A-Z]*"
    r"|(LC|LD|HYDRA|MPIEXEC|MPIR|MPICH|I_MPI|HWLOC|FI|UCX|DSRUN(?!_KEY))_.*"
)

_left_aside: list[MemoryFile] = []


@dataclass(frozen=True)
class RemoteHost:
    """How to reach a host. `forwarded` names variables to copy, and `variables` are its own."""

    login: Sequence[str]
    forwarded: Sequence[str]
    variables: Mapping[str, str]


def encode_plan(
    routes: Mapping[str, RemoteHost], folder: str, silence_s: float, prefix: str = ""
) -> str:
    """Pack what `run` needs into the value of one environment variable.

    `prefix` is Open MPI's folder, which it writes into a shell script without quotes. A host that
    hears nothing from here for `silence_s` ends its processes.
    """
    hosts = {name: asdict(route) for name, route in routes.items()}
    document = json.dumps(
        {"hosts": hosts, "folder": folder, "silence_s": silence_s, "prefix": prefix}
    )
    # A variable holds 128 KiB at most, and the hosts' entries are nearly the same.
    return base64.b64encode(zlib.compress(document.encode())).decode()


def only_for_mpi(environ: Mapping[str, str]) -> dict[str, str]:
    """The environment, less every variable that MPI does not need.

    The others are left in this process's memory, where `run` finds them for ssh and the host.
    """
    _left_aside.append(file := MemoryFile(0))
    with open(path := f"/proc/{os.getpid()}/fd/{file.descriptor}", "w") as aside:
        json.dump(dict(environ), aside)
    return {k: v for k, v in environ.items() if _FOR_MPI.fullmatch(k)} | {_ASIDE_VARIABLE: path}


def run(words: Sequence[str]) -> int:
    """Run a command on a host, pass on signals, heartbeats and orders, and return its exit
    status.
    """
    if path := os.environ.pop(_ASIDE_VARIABLE, None):
        with open(path) as aside:
            os.environ.update(json.load(aside) | os.environ)
    plan = json.loads(zlib.decompress(base64.b64decode(os.environ.pop(PLAN_VARIABLE))))
    name, *command = words[1:] if words[0] in (EXACT, "-x") else words  # Hydra may add -x.
    route = RemoteHost(**plan["hosts"][name])
    if words[0] != EXACT:
        command = _from_mpi(command, plan["prefix"])
    variables = {key: os.environ[key] for key in route.forwarded if key in os.environ}
    heartbeats = plan["silence_s"] < math.inf
    has_orders = heartbeats and words[0] == EXACT  # A service's host supervisor gets them.
    tie = f"3:{plan['silence_s']}:input" if has_orders else f"3:{plan['silence_s']}"
    watchdog = [sys.executable, "-m", "dsrun.process.watchdog", tie, *command]
    script = remote_shell.script(plan["folder"], {**variables, **route.variables}, watchdog)

    environ = remote_shell.login_environment(os.environ)
    argv = remote_shell.without_own_heartbeats(route.login) if heartbeats else route.login
    connection = subprocess.Popen(argv, stdin=subprocess.PIPE, env=environ)
    assert connection.stdin
    lifeline = connection.stdin

    def send(data: bytes) -> None:
        # Unbuffered, since a signal can come in the middle of a heartbeat.
        with contextlib.suppress(BrokenPipeError):
            while data:
                data = data[os.write(lifeline.fileno(), data) :]

    send(script)
    signal.signal(STOP_RANKS, lambda *_: send(bytes([STOP_RANKS])))
    # Heartbeats come from here and not the launcher, which Ctrl-Z or a full terminal can hold up.
    ended = SignalPipe()
    orders = [sys.stdin.fileno()] if has_orders else []
    while heartbeats and connection.poll() is None:
        send(b"\0")  # Signal 0, which serves as a heartbeat.
        if set(orders) & set(select.select([ended.fileno(), *orders], [], [], HEARTBEAT_S)[0]):
            text = os.read(orders[0], 1 << 16)
            send(bytes(byte | TEXT for byte in text))
            if not text:
                orders.clear()
        ended.take()
    return exit_status(connection.wait())


def _from_mpi(words: Sequence[str], prefix: str) -> list[str]:
    """The argument list for the words that MPI would have given to ssh. Only Open MPI has a
    `prefix`.
    """
    if prefix:
        return _shell(" ".join(words).replace(prefix, shlex.quote(prefix)))
    return [word.strip('"') for word in words]  # Hydra quotes some paths, but not all.


def _shell(text: str) -> list[str]:
    """The argument list that runs Open MPI's script, in the kind of shell that it is written
    for.
    """
    if "setenv " in text:  # Open MPI writes for the user's login shell.
        with contextlib.suppress(KeyError):
            if (shell := pwd.getpwuid(os.getuid()).pw_shell).endswith("csh"):
                return [shell, "-f", "-c", text]
    return ["/bin/sh", "-c", text]


if __name__ == "__main__":
    sys.exit(run(sys.argv[1:]))
