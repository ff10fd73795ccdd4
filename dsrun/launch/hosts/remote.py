"""What mpiexec has in place of ssh: `python -m dsrun.launch.hosts.remote HOST WORDS...`.

The launcher uses it too, to start its own processes on other hosts. It logs in with ssh or srun,
and runs the words there with the launcher's folder and environment. The launcher says how to reach
each host in the *plan*, which is the value of an environment variable.

The words run under a *watchdog*, which reads the connection as its *lifeline*, and ends them when
that closes. So nothing there outlives this process, whatever MPI does. Each byte on the lifeline is
a signal to pass on or, if it has the TEXT bit, a character of the launcher's *orders*, which the
command gets on its standard input.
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
# The launcher puts this before HOST. It says that the words are an exact argument list, and not the
# shell text that MPI would give to ssh.
EXACT = "--exact"
# Names the file in which `only_for_mpi` has left the whole environment.
_ASIDE_VARIABLE = "DSRUN_VARIABLES_ASIDE"
_FOR_MPI = re.compile(
    r"PATH|HOME|USER|TMPDIR|LANG|PYTHON[A-Z]*"
    r"|(LC|LD|HYDRA|MPIEXEC|MPIR|MPICH|I_MPI|HWLOC|FI|UCX|DSRUN(?!_KEY))_.*"
)

_left_aside: list[MemoryFile] = []  # Keeps those files open for as long as the launcher runs.


@dataclass(frozen=True)
class RemoteHost:
    """How to reach a host. `login` is the argument list that starts a shell there.

    `forwarded` names the variables to copy from here, and `variables` are set for that host alone.
    """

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

    This is for MPICH's mpiexec (Hydra), which sends its whole environment to every host in plain
    text. The launcher calls it, and keeps the full environment in a file in its memory. `run` reads
    that through /proc, for ssh and the host.
    """
    _left_aside.append(file := MemoryFile(0))
    with open(path := f"/proc/{os.getpid()}/fd/{file.descriptor}", "w") as aside:
        json.dump(dict(environ), aside)
    return {k: v for k, v in environ.items() if _FOR_MPI.fullmatch(k)} | {_ASIDE_VARIABLE: path}


def run(words: Sequence[str]) -> int:
    """Run a command on a host, pass on signals, heartbeats and orders, and return its exit status.

    `words` are this program's arguments: perhaps an option, then the host, then the command.
    """
    if path := os.environ.pop(_ASIDE_VARIABLE, None):
        with open(path) as aside:
            os.environ.update(json.load(aside) | os.environ)
    plan = json.loads(zlib.decompress(base64.b64decode(os.environ.pop(PLAN_VARIABLE))))
    # MPICH's mpiexec may add -x, which is an option of ssh's.
    name, *command = words[1:] if words[0] in (EXACT, "-x") else words
    route = RemoteHost(**plan["hosts"][name])
    if words[0] != EXACT:
        command = _from_mpi(command, plan["prefix"])
    variables = {key: os.environ[key] for key in route.forwarded if key in os.environ}
    # Only a service has a limit on silence, and so needs heartbeats.
    heartbeats = plan["silence_s"] < math.inf
    # Orders are for the process that the launcher itself starts to run a service's ranks.
    has_orders = heartbeats and words[0] == EXACT
    # This tells the watchdog that its lifeline is descriptor 3, how much silence to allow, and
    # whether to pass text on to the command.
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
    # STOP_RANKS is the signal with which the launcher asks a job to stop.
    signal.signal(STOP_RANKS, lambda *_: send(bytes([STOP_RANKS])))
    # Heartbeats come from here and not the launcher, which Ctrl-Z or a full terminal can hold up.
    ended = SignalPipe()  # It becomes readable on SIGCHLD, when the connection ends.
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
    """The argument list for the words that MPI would have given to ssh.

    Open MPI's words are a shell script, in which its folder `prefix` still has to be quoted.
    MPICH's are a plain command, and it has no `prefix`.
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
