"""For --sync: brings each host's copy of this Python and project up to date, with rsync.

`Copies` looks after all hosts of a launch, each of which becomes ready in its own time. `HostCopy`
checks and updates one. A copy consists of *trees*, such as Python with its packages or the project,
each in its own folder of a *cache* on the host. A tree is marked *whole* there once it has been
copied completely. A *login* is the argument list that starts a shell on a host.
"""

from __future__ import annotations

import concurrent.futures
import functools
import json
import os
import platform
import re
import shlex
import shutil
import site
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import IO

from dsrun import logs
from dsrun.config.service_config import OWN_FOLDER_VARIABLE
from dsrun.errors import DsrunError
from dsrun.launch.hosts import remote_shell
from dsrun.launch.hosts.preflight import HostReport, read_answer
from dsrun.launch.spec import LaunchSpec
from dsrun.launch.sync import enter
from dsrun.launch.sync.contents import Contents, Tree, gather, own_glibc
from dsrun.logs import LOGGER
from dsrun.process import threads

_CHECKED_AT_ONCE = 64
_COPIED_AT_ONCE = 4  # They share this host's link, and the first should be ready soon.
_PROGRESS_S = 5.0
_PARTLY, _VANISHED = 23, 24  # rsync's statuses: some files failed, or vanished meanwhile.
# A disk must have this many times the room that a copy needs, and each file is taken to waste so
# many bytes, which is half a block.
_SPARE_SHARE, _BLOCK_BYTES = 1.05, 2048
_SILENCE_S = 300  # rsync gives up after this long without any data.
# This script prints a host's facts as NAME=VALUE. TREES is replaced by the trees' names, and the
# value for each is "whole" or else the kilobytes that are there already. The cache is named after
# its host, since a home folder may be shared.
_INSPECTION = """
say() { printf '\\ndsrun-sync:%s=%s\\n' "$1" "$2"; }
cache="${XDG_CACHE_HOME:-$HOME/.cache}/dsrun/sync/$(uname -n)"
(umask 077 && mkdir -p "$cache") && cd "$cache" || exit 1
say cache "$(pwd -P)"
say machine "$(uname -sm)"
say libc "$(getconf GNU_LIBC_VERSION 2>/dev/null)"
say rsync "$(command -v rsync)"
say free "$(df -Pk . | tail -n 1)"
if command -v unshare >/dev/null; then
    unshare -Urm true 2>/dev/null || unshare -m true 2>/dev/null
else
    test "$(cat /proc/sys/user/max_user_namespaces)" -gt 0
fi && say namespaces yes
for tree in TREES; do
    say "$tree" "$(test -e "$tree.whole" && echo whole || du -sk "$tree" 2>/dev/null)"
done
"""


class Copies:
    """The copies on all hosts. It puts the login of each host that is ready into `spec.logins`."""

    def __init__(self, spec: LaunchSpec) -> None:
        if not shutil.which("rsync"):
            raise DsrunError("--sync needs rsync on this host too. Install it.")
        self._spec, self._contents = spec, gather(spec.sync_paths)
        self._sizes = TreeSizes(self._contents)
        # The hosts that have passed their check and await their copy. This host needs none, and has
        # None.
        self._checked: dict[str, HostCopy | None] = {}
        self._updates: dict[str, Future[None]] = {}
        self._copying: set[HostCopy] = set()
        self._turns, self._closed = threading.Semaphore(_COPIED_AT_ONCE), threading.Event()
        threads.start("sync-progress", self._tell_progress)

    def check(self, names: Sequence[str]) -> dict[str, str]:
        """Check the hosts, and return what is wrong with each that can't have a copy. Nothing is
        copied.
        """
        with concurrent.futures.ThreadPoolExecutor(_CHECKED_AT_ONCE) as pool:
            problems = dict(zip(names, pool.map(self._problem_of, names)))
        return {name: problem for name, problem in problems.items() if problem}

    def update(self, name: str) -> Future[None]:
        """Begin to copy to a host, unless that is under way or done. The future fails with a
        DsrunError.
        """
        earlier = self._updates.get(name)
        if not earlier or (earlier.done() and earlier.exception()):
            self._updates[name] = update = Future[None]()
            work = functools.partial(self._update, name)
            threads.start("sync", lambda: update.set_result(work()), update.set_exception)
        return self._updates[name]

    def as_ready(self, names: Sequence[str]) -> Iterator[tuple[str, str]]:
        """Copy to the hosts, and yield each name as it is done, with "" or the reason why it has no
        copy.
        """
        updates = {self.update(name): name for name in names}
        for update in concurrent.futures.as_completed(updates):
            yield updates[update], str(update.exception() or "")

    def close(self) -> None:
        self._closed.set()
        for copy in self._copying.copy():
            copy.stop()

    def _problem_of(self, name: str) -> str:
        """Check one host, and return what is wrong with it, or ""."""
        copy = None
        if not remote_shell.is_this_host(name):
            try:
                (copy := HostCopy(self._spec, name, self._contents, self._sizes)).check()
            except DsrunError as error:
                return str(error)
        self._checked[name] = copy
        return ""

    def _update(self, name: str) -> None:
        """Copy to one host when its turn comes, after checking it unless that was just done."""
        if name not in self._checked and (problem := self._problem_of(name)):
            raise DsrunError(problem)
        if not (copy := self._checked.pop(name)):
            return
        with self._turns:
            start = time.monotonic()
            self._copying.add(copy)
            try:
                if self._closed.is_set():
                    copy.stop()
                copy.update()
            finally:
                self._copying.remove(copy)
        self._spec.logins[name] = copy.login
        LOGGER.info(
            "%s has its copy: %s MB in %.1f s",
            name,
            f"{copy.sent_bytes / 1e6:,.1f}",
            time.monotonic() - start,
            extra=logs.event("synced", synced=name, bytes=copy.sent_bytes),
        )

    def _tell_progress(self) -> None:
        while not self._closed.wait(_PROGRESS_S):
            if copying := sorted(self._copying.copy(), key=lambda copy: copy.name):
                LOGGER.info("copying to %s", "; ".join(map(_progress_of, copying)))


def _progress_of(copy: HostCopy) -> str:
    has_more = copy.expected_bytes > copy.sent_bytes
    whole = f" of {copy.expected_bytes / 1e6:,.0f}" if has_more else ""
    return f"{copy.name}: {copy.sent_bytes / 1e6:,.0f}{whole} MB"


class HostCopy:
    """One host's copy.

    Call `check`, then `update`. From then on, `login` leads to a shell that sees the copy.
    """

    def __init__(self, spec: LaunchSpec, name: str, contents: Contents, sizes: TreeSizes) -> None:
        self.name, self.expected_bytes = name, 0
        self._contents, self._sizes, self._timeout_s = contents, sizes, spec.start_timeout_s
        self._login = remote_shell.login_command(spec, name)
        self._facts: dict[str, str] = {}  # What `_INSPECTION` has printed.
        self._sent: dict[str, int] = {}  # Bytes, by the tree's name.
        self._running: list[subprocess.Popen[bytes]] = []
        self._is_stopped = False

    @property
    def sent_bytes(self) -> int:
        return sum(self._sent.copy().values())

    def check(self) -> None:
        """Check that the host can hold and run the copy. Raises DsrunError with what is wrong."""
        names = " ".join(tree.name for tree in self._contents.trees)
        output = self._run_script(_INSPECTION.replace("TREES", names))
        self._facts = facts = dict(re.findall(r"^dsrun-sync:(\w+)=(.*)$", output, re.MULTILINE))
        own = f"{platform.system()} {platform.machine()}"
        libc = re.fullmatch(r"glibc 2\.(\d+).*", facts["libc"])
        if facts["machine"] != own:
            raise DsrunError(f"it is {facts['machine']}, and can't run programs for {own}.")
        # A glibc as new as this host's always does. Only for an older one are the binaries
        # searched.
        if not libc or int(libc[1]) < own_glibc():
            least = self._contents.least_glibc()
            if not libc or int(libc[1]) < least:
                raise DsrunError(
                    f"it has {facts['libc'] or 'no glibc'}, and this Python and its packages need "
                    f"glibc 2.{least}. Launch from an environment that was made on such a host."
                )
        if not facts["rsync"]:
            raise DsrunError("it has no rsync. Install that there.")
        if "namespaces" not in facts:
            raise DsrunError(
                "it does not let you make a mount namespace (`unshare -Urm true` fails), which "
                "--sync needs for the program's paths. Have unprivileged user namespaces allowed "
                "there, or install the same environment and leave --sync out."
            )
        self._check_disk()

    def _check_disk(self) -> None:
        """Work out how much there is to copy, and raise if the host has no room for that."""
        for tree in self._contents.trees:
            if (state := self._facts[tree.name]) != "whole":
                there = 1024 * int((state.split() or ["0"])[0])
                self.expected_bytes += max(0, self._sizes.of(tree) - there)
        # In df's line, the free kilobytes come just before the percentage.
        match = re.search(r"(\d+)\s+\S*%", self._facts["free"])
        if match and _SPARE_SHARE * self.expected_bytes > (free := 1024 * int(match[1])):
            raise DsrunError(
                f"{self._facts['cache']} has {free / 1e6:,.0f} MB free, and the copy needs "
                f"{self.expected_bytes / 1e6:,.0f} MB. Make room, or set XDG_CACHE_HOME in that "
                "host's login."
            )

    def update(self) -> None:
        """Copy every tree, and mark the new ones as whole on the host. Raises DsrunError."""
        errors: list[Exception] = []
        copying = [functools.partial(self._copy, tree) for tree in self._contents.trees]
        for first in range(0, len(copying), 4):  # sshd refuses too many logins at once.
            for thread in [
                threads.start("sync", one, errors.append) for one in copying[first : first + 4]
            ]:
                thread.join()
        if errors:
            raise DsrunError(str(errors[0]))
        if new := [tree for tree in self._contents.trees if self._facts[tree.name] != "whole"]:
            marks = [f"{self._facts['cache']}/{tree.name}.whole" for tree in new]
            self._run_script(shlex.join(["touch", *marks]))

    def stop(self) -> None:
        self._is_stopped = True
        for process in self._running:
            process.terminate()

    @property
    def login(self) -> tuple[str, ...]:
        """The argument list that starts a shell on the host, in which the copy lies at this host's
        paths.

        It runs the script `enter` with the copied Python, which mounts the copies and starts the
        shell.
        """
        contents, cache = self._contents, self._facts["cache"]

        def copy_of(path: str) -> str:
            return f"{cache}/{contents.tree_of(path).name}{path}"

        # Folders are always mounted. The system's libraries are passed apart, since they are
        # mounted only where the host lacks them.
        files = {name for path in contents.libraries for name in (path, os.path.realpath(path))}
        roots = [root for tree in contents.trees for root in tree.roots]
        copies = {root: copy_of(root) for root in roots if root not in files}
        libraries = {p: copy_of(os.path.realpath(p)) for p in contents.libraries if p in roots}
        environ = {OWN_FOLDER_VARIABLE: enter.PRIVATE_FOLDER, "PYTHONUSERBASE": site.getuserbase()}
        environ |= {name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ}
        plan = enter.Plan(cache, copies, libraries, contents.links, environ)
        # Until the mounts are there, the copied Python must be told where its libraries are.
        folders = dict.fromkeys(os.path.dirname(copy_of(path)) for path in contents.libraries)
        python, script = (copy_of(os.path.realpath(p)) for p in (sys.executable, enter.__file__))
        words = ["env", f"LD_LIBRARY_PATH={':'.join(folders)}", python, "-I", "-S", "-B", script]
        return remote_shell.running(self._login, [*words, json.dumps(plan).encode().hex()])

    def _run_script(self, script: str) -> str:
        """Run a shell script on the host, and return its output. Raises DsrunError."""
        try:
            done = subprocess.run(
                self._login,
                input=os.fsencode(f"{{\n{script}\n}}\n"),
                capture_output=True,
                env=remote_shell.login_environment(os.environ),
                start_new_session=True,  # With no terminal, nothing can prompt.
                timeout=self._timeout_s,
            )
        except subprocess.TimeoutExpired:
            raise DsrunError(
                f"no answer in {self._timeout_s:g} s. Check the host, or raise --start-timeout."
            ) from None
        except OSError as error:
            raise DsrunError(
                f"can't run {self._login[0]} ({error.strerror}). Install it here."
            ) from None
        if done.returncode:
            report = HostReport(self.name, self._login)
            raise DsrunError(read_answer(report, done.returncode, done.stdout, done.stderr).problem)
        return os.fsdecode(done.stdout)

    def _copy(self, tree: Tree) -> None:
        """Run rsync for one tree, and count the bytes that it sends."""
        # rsync appends a host's name and its remote command to this shell. But the login names the
        # host already. So the target's host is given as "DSRUN_SYNC=1", which `env` takes for a
        # variable before it runs the command.
        shell = remote_shell.running(self._login, ["env"])
        options = ["--rsh", " ".join("'{}'".format(word.replace("'", "''")) for word in shell)]
        options += ["--info=progress2", f"--timeout={_SILENCE_S}", "--delete-excluded"]
        if tree.is_edited:
            # This compares the files' times to the nanosecond.
            options.append("--modify-window=-1")
        target = f"DSRUN_SYNC=1:{self._facts['cache']}/{tree.name}/"
        with tempfile.TemporaryFile() as errors:
            process = _rsync(self._contents, tree, [*options, target], errors)
            self._running.append(process)
            if self._is_stopped:
                process.terminate()
            assert process.stdout
            with process:
                while text := os.read(process.stdout.fileno(), 1 << 16):
                    # A progress line begins with the bytes so far and a percentage. The last one
                    # counts.
                    for count in re.findall(rb"([\d,.]+) +\d+%", text)[-1:]:
                        self._sent[tree.name] = int(re.sub(rb"\D", b"", count))
            errors.seek(0)
            said = errors.readline().decode(errors="replace").strip()
        # Files that the user may not read, or that vanish during the copy, are no reason to fail.
        if process.returncode == _PARTLY and "Permission denied" in said:
            LOGGER.warning("%s lacks a part of %s: %s", self.name, tree.title, said)
        elif process.returncode not in (0, _VANISHED):
            raise DsrunError(f"copying {tree.title} has failed: {said}")


class TreeSizes:
    """What each tree takes on a disk. It is counted once for all hosts, and only if one asks."""

    def __init__(self, contents: Contents) -> None:
        self._contents, self._lock = contents, threading.Lock()
        self._known: dict[str, int] = {}

    def of(self, tree: Tree) -> int:
        """The bytes that a tree takes on a disk, by a dry run of rsync into an empty folder."""
        with self._lock, tempfile.TemporaryDirectory() as empty:
            if tree.name not in self._known:
                process = _rsync(
                    self._contents, tree, ["--dry-run", "--stats", empty], subprocess.DEVNULL
                )
                with process:
                    assert process.stdout
                    text = re.sub("[,.]", "", os.fsdecode(process.stdout.read()))
                counts = dict(re.findall(r"(Number of files|Total file size): (\d+)", text))
                files, size = (
                    int(counts.get(n, 0)) for n in ("Number of files", "Total file size")
                )
                self._known[tree.name] = size + files * _BLOCK_BYTES
            return self._known[tree.name]


def _rsync(
    contents: Contents, tree: Tree, options: Sequence[str], errors: IO[bytes] | int
) -> subprocess.Popen[bytes]:
    """Start an rsync of one tree, which leaves out what the other trees hold.

    The last of the `options` is the target.
    """
    others = [root for other in contents.trees if other is not tree for root in other.roots]
    # `made` are the mount points and links that the host may have made inside this tree's copy,
    # with their parents. Deleting one would take a mounted copy away from a running service.
    made = {str(one) for path in [*others, *contents.links] for one in (path, *Path(path).parents)}
    # In rsync's rules, "P" protects a path on the host from deletion, and "-" leaves it out. The
    # host's own bytecode is kept, but "p" lets it go with a folder that is deleted.
    rules = [
        "Pp __pycache__/",
        "Pp __pycache__/*",
        *(f"P {_literal(path)}" for path in sorted(made)),
    ]
    inner = [
        path for path in others if any(Path(root) in Path(path).parents for root in tree.roots)
    ]
    rules += [f"- {_literal(path)}" for path in [*tree.left_out, *inner]]
    argv = ["rsync", "-rlptRs", "--chmod=Du+rwx", "--from0", "--filter=merge -", *options[:-1]]
    with tempfile.TemporaryFile() as filters:
        filters.write(b"".join(os.fsencode(rule) + b"\0" for rule in rules))
        filters.seek(0)
        return subprocess.Popen(
            [*argv, *tree.roots, options[-1]],
            stdin=filters,
            stdout=subprocess.PIPE,
            stderr=errors,
            env=remote_shell.login_environment(os.environ),
            start_new_session=True,
        )


def _literal(path: str) -> str:
    """An rsync pattern that matches just this path.

    rsync reads a backslash as an escape only in a pattern that has a wildcard.
    """
    return re.sub(r"([*?[\\])", r"\\\1", path) if re.search(r"[*?[]", path) else path
