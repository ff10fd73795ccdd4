"""How a command gets onto another host: through ssh, or in a Slurm allocation through srun.

The far side only ever runs `sh -s`, and all else travels on its standard input. So no login shell
has to agree about quoting, and no variable's value shows in a command line.

A *login* is the argument list that starts that shell on a host. It ends with the two words `sh -s`.
"""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import shutil
import socket
import subprocess
from collections.abc import Mapping, Sequence

from dsrun.launch.hosts import allocation
from dsrun.launch.spec import LaunchSpec
from dsrun.net import network

# These describe a host, or a login to it, and would be wrong on another.
_OF_THE_HOST = re.compile(
    r"(SSH|SLURM|SLURMD|DBUS|XDG_SESSION)_.*|HOST(NAME)?|HOME|USER|LOGNAME|SHELL|MAIL|DISPLAY"
    r"|XAUTHORITY|XDG_RUNTIME_DIR|KRB5CCNAME|TMP|TMPDIR|TEMP|(OLD)?PWD|SHLVL|_"
)
_SHELL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_SSH_HEARTBEATS = "ServerAliveInterval=15"
# A jump host does not inherit BatchMode, and would open a window to ask for a password.
_NO_PROMPTS = {"SSH_ASKPASS_REQUIRE": "never"}
# srun takes these for its own options. It would then ignore --whole, or ask one node for the GPUs
# of the whole job.
_OF_ONE_TASK = re.compile(
    r"(SLURM|SRUN)_((CPUS|TRES)_PER_TASK|GPUS(_PER_(TASK|SOCKET))?|(NTASKS|CPUS)_PER_(GPU|TRES)"
    r"|(GPU|TRES)_BIND)(_HET_GROUP_\d+)?"
)


def is_this_host(name: str) -> bool:
    """Whether a name leads to this host. It may wait for DNS."""
    own = socket.gethostname()
    if name in ("localhost", own, own.partition(".")[0], os.environ.get("SLURMD_NODENAME")):
        return True
    # A name with a user, as in me@a, asks for a login even if it leads here.
    if "@" in name:
        return False
    try:
        found = {network.plain_host(str(entry[4][0])) for entry in socket.getaddrinfo(name, None)}
    except (OSError, UnicodeError):
        return False  # It may still be a name in ~/.ssh/config.
    mine = network.all_hosts()
    return all(address in mine or network.is_loopback(address) for address in found)


def login_command(spec: LaunchSpec, name: str) -> tuple[str, ...]:
    """The argument list that starts a shell on the host `name`."""
    # Under --sync, a host that has its copy of this Python has a login that leads into the copy.
    if name in spec.logins:
        return spec.logins[name]
    wants_ssh = spec.ssh_port or spec.ssh_identity_file
    if not wants_ssh and name in (nodes := allocation.nodes(os.environ)) and shutil.which("srun"):
        # Many clusters allow no ssh between nodes. The step must share all of its node's CPUs.
        step = ["--nodes=1", "--ntasks=1", "--ntasks-per-node=1", f"--nodelist={name}"]
        step += ["--overlap", "--whole", "--cpu-bind=none", "--mpi=none", "--export=ALL"]
        if nodes[name] is not None:
            step.append(f"--het-group={nodes[name]}")
        if (gpus := allocation.gpus_on(os.environ, name, nodes[name])) is not None:
            step.append(f"--gpus={gpus}")
        return ("srun", *step, "--unbuffered", "sh", "-s")
    options = ["-T", "-x", "-o", "BatchMode=yes", "-o", _SSH_HEARTBEATS]
    # A little short, so that ssh's own words for a silent host arrive in time.
    options += ["-o", f"ConnectTimeout={min(max(int(spec.start_timeout_s) - 1, 1), 3600)}"]
    if spec.ssh_port:
        options += ["-p", str(spec.ssh_port)]
    if spec.ssh_identity_file:
        options += ["-i", str(spec.ssh_identity_file)]
    if _would_ask_about_new_hosts(options, name):
        options += ["-o", "StrictHostKeyChecking=accept-new"]
    return ("ssh", *options, "--", name, "sh", "-s")


def running(login: Sequence[str], argv: Sequence[str]) -> tuple[str, ...]:
    """The same login, with `argv` in place of its `sh -s`.

    The words are quoted for ssh, which joins them into a shell command. srun passes them as they
    are.
    """
    return (*login[:-2], *(argv if login[0] == "srun" else map(shlex.quote, argv)))


def login_environment(environ: Mapping[str, str]) -> dict[str, str]:
    """The environment for ssh or srun itself."""
    kept = {name: value for name, value in environ.items() if not _OF_ONE_TASK.fullmatch(name)}
    return kept | _NO_PROMPTS


def without_own_heartbeats(login: Sequence[str]) -> list[str]:
    """The same login, with ssh's keep-alive check turned off, for a job with heartbeats of its own.

    With that check, ssh gives a silent host up after a minute, whatever --timeout says.
    """
    return ["ServerAliveInterval=0" if word == _SSH_HEARTBEATS else word for word in login]


def _would_ask_about_new_hosts(options: Sequence[str], name: str) -> bool:
    """Whether ssh is set to prompt for an unknown host key, as it is by default.

    Nobody could answer a prompt, so the caller then has new keys accepted. Any other setting of the
    user's stands. `ssh -G` prints the settings without connecting.
    """
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        argv = ["ssh", *options, "-G", "--", name]
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=10)
        return b"stricthostkeychecking ask" in done.stdout
    return False


def forwarded(login: Sequence[str], environ: Mapping[str, str], spec: LaunchSpec) -> list[str]:
    """The names of the variables to set on the far side."""
    # srun brings the environment itself, and knows which values each node has of its own.
    common = [] if login[0] == "srun" else filter(_SHELL_NAME.fullmatch, environ)
    return [*(name for name in common if not _OF_THE_HOST.fullmatch(name)), *spec.variables]


def script(folder: str, variables: Mapping[str, str], argv: Sequence[str]) -> bytes:
    """A shell script that runs `argv`, whose first word is a Python, in `folder` with these
    variables.

    The command gets the script's own input as descriptor 3, which ends with the connection.
    """

    def or_say(test: str, problem: str) -> str:
        return f"{test} || {{ printf '%s\\n' {shlex.quote(problem)} >&2; exit 127; }}"

    same = "It must have the same path on every host, or --sync must copy it."
    python = argv[0]
    lines = [
        or_say(f"test -x {shlex.quote(python)}", f"there is no Python at {python}. {same}"),
        or_say(f"cd {shlex.quote(folder)} 2>/dev/null", f"there is no folder {folder}. {same}"),
        # Without `command`, exporting a name that this shell holds read-only would end the script.
        *(f"command export {name}={shlex.quote(v)} 2>/dev/null" for name, v in variables.items()),
        f"exec {shlex.join(argv)} 3<&0 </dev/null",
    ]
    # In braces, so that the shell reads all of it first, and runs nothing of half a script.
    return os.fsencode("\n".join(["{", *lines, "}", ""]))
