"""The command after `--`. It runs once, on the launcher's own terminal or pipes."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from dsrun.config.offload_options import STARTUP_VARIABLE, OffloadOptions
from dsrun.config.placement import without_launcher_variables
from dsrun.config.service_config import CONFIG_VARIABLE
from dsrun.launch.job import WATCHDOG_S, Launch
from dsrun.process.signals import exit_status
from dsrun.process.templates import HASH_SEED
from dsrun.process.watched import WatchedProcess

_OFFLOAD_FOLDER = Path(__file__).with_name("offload_site")


def added_variables(config: Path, offload: OffloadOptions | None) -> dict[str, str]:
    """For the command's environment, from which every process that it starts inherits them."""
    variables = {CONFIG_VARIABLE: str(config)}
    if not os.environ.get("PYTHONHASHSEED"):
        variables["PYTHONHASHSEED"] = HASH_SEED
    if offload:
        variables |= at_startup("offload") | offload.variables()
    return variables


def at_startup(purpose: str) -> dict[str, str]:
    """Variables with which each Python process runs `offload_site.sitecustomize`."""
    folders = str(_OFFLOAD_FOLDER), os.environ.get("PYTHONPATH")
    return {STARTUP_VARIABLE: purpose, "PYTHONPATH": os.pathsep.join(filter(None, folders))}


class Command:
    """The user's running command, under a watchdog."""

    def __init__(self, argv: Sequence[str], variables: Mapping[str, str], job: Launch) -> None:
        self._job = job
        # Under mpirun it would take itself for rank 0 of the service's job, and wait for peers.
        environ = {**without_launcher_variables(os.environ), **variables}
        self._watched = WatchedProcess(argv, environ)

    @property
    def status(self) -> int | None:
        return None if self._watched.running else exit_status(self._watched.process.returncode)

    def end(self, number: int) -> None:
        """Pass a signal on, and give the command time to act on it."""
        # A second Ctrl-C would interrupt the very clean-up that the first one started.
        if not (number in (signal.SIGINT, signal.SIGQUIT) and _in_foreground()):
            self._watched.send_signal(number)
        self._job.wait_unless_hurried(lambda: not self._watched.running)

    def await_end(self) -> int:
        """Its exit status, or that of the signal which has ended the launch first."""
        self._job.wait(lambda: self._job.first_signal or self.status is not None)
        if (status := self.status) is not None:
            return status
        self.end(number := self._job.first_signal or signal.SIGTERM)
        return 128 + number

    def interrupt(self) -> None:
        """As a terminal does on Ctrl-C: in each of its processes that is in this one's group."""
        with contextlib.suppress(psutil.Error):
            for process in psutil.Process(self._watched.process.pid).children(recursive=True):
                with contextlib.suppress(OSError):
                    if os.getpgid(process.pid) == os.getpgrp():
                        os.kill(process.pid, signal.SIGINT)

    def close(self) -> None:
        self._watched.release()
        self._job.wait(lambda: not self._watched.running, WATCHDOG_S)


def _in_foreground() -> bool:
    """Whether the terminal sends Ctrl-C to this process group, and so to the command too."""
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
