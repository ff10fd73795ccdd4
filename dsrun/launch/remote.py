"""What mpiexec has in place of ssh: `python -m dsrun.launch.remote HOST WORDS...`.

It runs the words on that host under a keeper, with the launcher's folder and environment. The
keeper's lifeline is the connection, so nothing there outlives this process, whatever MPI does.
"""

from __future__ import annotations

import base64
import contextlib
import json
import os
import pwd
import shlex
import signal
import subprocess
import sys
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

from dsrun.launch import login
from dsrun.launch.signals import STOP_RANKS, exit_status

PLAN_VARIABLE = "DSRUN_REMOTE_PLAN"


@dataclass(frozen=True)
class Route:
    """`travelling` names variables to copy, and `variables` are this host's alone."""

    login: Sequence[str]
    travelling: Sequence[str]
    variables: Mapping[str, str]


def encode_plan(routes: Mapping[str, Route], folder: str, prefix: str = "") -> str:
    """`prefix` is Open MPI's folder, which it writes into a shell script without quotes."""
    hosts = {name: asdict(route) for name, route in routes.items()}
    document = json.dumps({"hosts": hosts, "folder": folder, "prefix": prefix})
    # A variable holds 128 KiB at most, and the hosts' entries are nearly the same.
    return base64.b64encode(zlib.compress(document.encode())).decode()


def run(words: Sequence[str]) -> int:
    plan = json.loads(zlib.decompress(base64.b64decode(os.environ.pop(PLAN_VARIABLE))))
    name, *command = words[1:] if words[0] == "-x" else words  # Hydra may add that.
    route = Route(**plan["hosts"][name])
    if prefix := plan["prefix"]:
        command = _shell(" ".join(command).replace(prefix, shlex.quote(prefix)))
    else:
        command = [word.strip('"') for word in command]  # Hydra quotes some paths, but not all.
    variables = {key: os.environ[key] for key in route.travelling if key in os.environ}
    keeper = [sys.executable, "-m", "dsrun.launch.keeper", "3", *command]
    script = login.script(plan["folder"], {**variables, **route.variables}, keeper)

    environ = {**os.environ, **login.NO_PROMPTS}
    connection = subprocess.Popen(route.login, stdin=subprocess.PIPE, env=environ)
    assert connection.stdin
    lifeline = connection.stdin

    def send(data: bytes) -> None:
        with contextlib.suppress(BrokenPipeError):
            lifeline.write(data)
            lifeline.flush()

    send(script)
    signal.signal(STOP_RANKS, lambda *_: send(bytes([STOP_RANKS])))
    return exit_status(connection.wait())


def _shell(text: str) -> list[str]:
    if "setenv " in text:  # Open MPI writes for the user's login shell.
        with contextlib.suppress(KeyError):
            if (shell := pwd.getpwuid(os.getuid()).pw_shell).endswith("csh"):
                return [shell, "-f", "-c", text]
    return ["/bin/sh", "-c", text]


if __name__ == "__main__":
    sys.exit(run(sys.argv[1:]))
