"""Process 1 of a test host: `python boot.py JSON`, run as root in new namespaces.

Every mount here is private to the host. The host ends, with all its processes, when standard
input closes.
"""

import json
import os
import signal
import socket
import stat
import subprocess
import sys
from pathlib import Path


def mount(*args):
    subprocess.run(["mount", "--no-mtab", *map(str, args)], check=True)


def cover(folder, mode="755"):
    mount("-t", "tmpfs", "-o", f"mode={mode}", "tmpfs", folder)


def show_to_everyone(folders):
    """Give the host its own /tmp, and open the way to `folders` only, such as a Python in /root."""
    parked = {folder: Path(f"/run/parked/{number}") for number, folder in enumerate(folders)}
    for folder, place in parked.items():
        place.mkdir(parents=True)
        mount("--bind", folder, place)
    cover("/tmp", "1777")
    for folder, place in parked.items():
        for parent in reversed(folder.parents):
            parent.mkdir(exist_ok=True)
            if not parent.stat().st_mode & stat.S_IXOTH:
                cover(parent)
        folder.mkdir(exist_ok=True)
        mount("--bind", place, folder)


def overlay(folder, addition):
    upper, work = Path(f"/run/upper{folder}"), Path(f"/run/work{folder}")
    upper.mkdir(parents=True)
    work.mkdir(parents=True)
    layers = f"lowerdir={addition}{folder}:{folder},upperdir={upper},workdir={work}"
    mount("-t", "overlay", "-o", layers, "overlay", folder)


def boot(name, folders, addition, user, uid, home):
    os.umask(0o022)
    socket.sethostname(name)
    cover("/run")
    cover("/dev/shm", "1777")
    mount("-t", "sysfs", "sysfs", "/sys")  # Or it would list the machine's interfaces.
    overlay("/usr", addition)
    overlay("/etc", addition)
    show_to_everyone(sorted(map(Path, folders)))
    Path("/run/sshd").mkdir()
    Path("/run/hostname").write_text(name)  # For pipelines that say where they ran.
    accounts = {"passwd": f"*:{uid}:{uid}::{home}:/bin/bash", "group": f"*:{uid}:"}
    for file, fields in accounts.items():
        with open(f"/etc/{file}", "a") as entries:
            entries.write(f"{user}:{fields}\n")
    # No DNS: a name that is not in /etc/hosts does not resolve.
    Path("/etc/nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Collects orphans, as init does.
    print("up", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    boot(**json.loads(sys.argv[1]))
