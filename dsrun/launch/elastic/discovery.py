"""--host-discovery-script: runs the user's script again and again, and reads the hosts it prints.

The script says which hosts the service may use at present, one on each line, as in "a:4". The
number is the host's *slots*: how many of the service's processes (*ranks*) it may run.
"""

from __future__ import annotations

import contextlib
import math
import os
import signal
import subprocess
import tempfile
import threading
import time
from dataclasses import replace

from dsrun import logs
from dsrun.errors import ConfigError, DsrunError
from dsrun.launch import host_list
from dsrun.launch.host_list import Host
from dsrun.launch.hosts import preflight
from dsrun.launch.hosts.preflight import check_hosts
from dsrun.launch.layout import rank_environment
from dsrun.launch.spec import LaunchSpec
from dsrun.logs import LOGGER
from dsrun.process import threads
from dsrun.process.signals import describe_exit

_EVERY_S = 1.0
_SAID_BYTES = 500  # How much of the end of a failed script's stderr is read for its last line.


def run_script(spec: LaunchSpec, running: list[int] | None = None) -> tuple[Host, ...]:
    """Run the discovery script once, for up to --start-timeout, and return its hosts, which may be
    none.

    While it runs, the list `running` holds its process group, so that another thread can kill it.
    """
    assert spec.discovery_script
    what = f"The discovery script {spec.discovery_script}"
    # The output goes to files, since a process that the script leaves running could hold a pipe
    # open.
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        try:
            process = subprocess.Popen(
                [spec.discovery_script],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                start_new_session=True,
            )
        except OSError as error:
            raise ConfigError(
                f"{what} can't be run: {error.strerror}. Check that it is executable, and its #! "
                "line and line ends."
            ) from None
        if running is not None:
            running[:] = [process.pid]
        try:
            deadline = time.monotonic() + spec.start_timeout_s
            while not _has_ended(process):
                printed = sum(os.fstat(file.fileno()).st_size for file in (output, errors))
                if printed > host_list.MAX_BYTES:
                    raise ConfigError(f"{what} prints far too much for a list of hosts.")
                if time.monotonic() > deadline:
                    raise ConfigError(
                        f"{what} took more than {spec.start_timeout_s:g} s (--start-timeout)."
                    )
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            if running:
                running.clear()
        if process.returncode:
            errors.seek(max(0, errors.seek(0, os.SEEK_END) - _SAID_BYTES))
            said = errors.read().decode(errors="replace").strip().splitlines()[-1:]
            raise ConfigError(
                ": ".join([f"{what} {describe_exit(process.returncode)}", *said]).rstrip(".") + "."
            )
        output.seek(0)
        hosts = host_list.parse_lines(output.read(host_list.MAX_BYTES), what, spec.slots_per_host)
    # As in Horovod, a host that is listed twice gains no slots. Its last entry counts.
    return tuple({host.name: host for host in hosts}.values())


def _has_ended(process: subprocess.Popen[bytes]) -> bool:
    """Wait a moment for the process, and return whether it has ended."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(0.05)
    return process.returncode is not None


def first_hosts(spec: LaunchSpec, multiple: int) -> LaunchSpec:
    """Wait until the script lists working hosts with slots for --min-np, and return the spec with
    those.

    The ranks must divide evenly among the dispatchers, of which there are `multiple`. The command
    line has checked that for -np. If the hosts have fewer slots than -np, the number of ranks is
    the largest multiple that fits.
    """
    deadline, environ = time.monotonic() + spec.start_timeout_s, rank_environment(spec)
    least = math.ceil(spec.least / multiple) * multiple
    while True:
        listed = run_script(spec)
        found = check_hosts(spec, [host.name for host in listed], environ)
        # A host whose dsrun or TensorFlow differs from this host's gets a `problem`. None says that
        # MPI's version is not compared.
        found = preflight.compare(found, None, tensorflow=True)
        hosts = tuple(host for host, report in zip(listed, found) if not report.problem)
        if (slots := sum(host.slots for host in hosts)) >= least:
            ranks = min(spec.num_proc, slots // multiple * multiple)
            return replace(spec, hosts=hosts, num_proc=ranks, min_np=spec.least)
        if spec.dry_run or time.monotonic() + _EVERY_S > deadline:
            problems = [f"  {report.name}: {report.problem}" for report in found if report.problem]
            short = (
                f"The discovery script has listed only {slots} usable slot(s) in "
                f"{spec.start_timeout_s:g} s, and {least} are needed. Add hosts, lower --min-np, "
                "or raise --start-timeout."
            )
            raise DsrunError("\n".join([short, *problems]))
        time.sleep(_EVERY_S)


class Discovery:
    """Runs the script each second in a thread. `hosts` is its latest valid list that was not empty.

    Without a script, `hosts` are always those of the spec.
    """

    def __init__(self, spec: LaunchSpec) -> None:
        self.hosts = spec.hosts
        self._spec = spec
        self._closed = threading.Event()
        self._running: list[int] = []
        self._trouble = ""
        if spec.discovery_script:
            threads.start("discovery", self._run)

    def _run(self) -> None:
        while not self._closed.is_set():
            try:
                if not (hosts := run_script(self._spec, self._running)):
                    raise ConfigError(
                        f"The discovery script {self._spec.discovery_script} lists no host."
                    )
            except (ConfigError, OSError) as error:
                self._note(str(error))
            else:
                self._note("")
                self.hosts = hosts
            self._closed.wait(_EVERY_S)

    def _note(self, trouble: str) -> None:
        """Log when the script begins to fail, and when it works again, which an empty `trouble`
        means.

        Only the first of a series of failures is logged, even if their texts differ, since a
        script's own words may change each time.
        """
        if trouble and not (self._trouble or self._closed.is_set()):
            LOGGER.warning(
                "%s The hosts stay as they are.", trouble, extra=logs.event("discovery_failed")
            )
        elif self._trouble and not trouble:
            LOGGER.info("the discovery script works again")
        self._trouble = trouble

    def close(self) -> None:
        self._closed.set()
        for group in self._running[:]:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(group, signal.SIGKILL)
