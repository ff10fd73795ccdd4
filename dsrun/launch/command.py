"""The user's command after `--`: its environment, its process, and the summary of its loaders.

The *launcher* is the `dsrun` process. It runs the command once, on its own terminal or pipes, under
a *watchdog*: a process that ends the command's whole tree when the launcher releases it or dies.

With `--offload`, the command's torch loaders have their work done by the service. Its processes
leave a summary of each loader in a folder, and the launcher logs those at the end, where the
program's own log level can't hide them.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import signal
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import msgspec
import psutil

from dsrun.config.offload_options import STARTUP_VARIABLE, SUMMARIES_VARIABLE, OffloadOptions
from dsrun.config.placement import without_launcher_variables
from dsrun.config.service_config import CONFIG_VARIABLE, TfDataServiceConfig
from dsrun.launch.job import WATCHDOG_S, Launch
from dsrun.logs import LOGGER, event
from dsrun.net import messages
from dsrun.net.messages.launch import LoaderSummary
from dsrun.net.messages.status import describe_loader
from dsrun.process.signals import STOP_SIGNALS, SignalPipe, exit_status
from dsrun.process.templates import HASH_SEED
from dsrun.process.watchdog import WatchedProcess

_OFFLOAD_FOLDER = Path(__file__).with_name("offload_site")
# Loaders of one name share a line from this one on, since a program may make one for each
# evaluation.
_MOST_ALIKE = 4


def added_variables(config: Path, offload: OffloadOptions | None) -> dict[str, str]:
    """The variables that dsrun adds to the command's environment, and so to every process that it
    starts.
    """
    variables = {CONFIG_VARIABLE: str(config)}
    # With the service's seed, hash() and the order of sets are the same in the trainer as there.
    if not os.environ.get("PYTHONHASHSEED"):
        variables["PYTHONHASHSEED"] = HASH_SEED
    if offload:
        variables |= at_startup("offload") | offload.variables()
    return variables


def at_startup(purpose: str) -> dict[str, str]:
    """Variables with which each Python process runs `offload_site.sitecustomize`.

    `purpose` is "offload" or "advise", and says what that module is to turn on.
    """
    folders = str(_OFFLOAD_FOLDER), os.environ.get("PYTHONPATH")
    return {STARTUP_VARIABLE: purpose, "PYTHONPATH": os.pathsep.join(filter(None, folders))}


class Command:
    """The user's running command, under a watchdog."""

    def __init__(self, argv: Sequence[str], variables: Mapping[str, str], job: Launch) -> None:
        self._job = job
        # With mpirun's variables, the command would take itself for rank 0 of the service's job,
        # and wait for its peers.
        environ = {**without_launcher_variables(os.environ), **variables}
        self._watched = WatchedProcess(argv, environ)

    @property
    def status(self) -> int | None:
        """The exit status, or None while it runs."""
        return None if self._watched.running else exit_status(self._watched.process.returncode)

    def end(self, number: int) -> None:
        """Pass a signal on, and give the command time to act on it."""
        # In the foreground, the terminal has sent these two signals to the command already. A
        # second Ctrl-C would interrupt the very clean-up that the first one started.
        if not (number in (signal.SIGINT, signal.SIGQUIT) and _in_foreground()):
            self._watched.send_signal(number)
        self._job.wait_unless_hurried(lambda: not self._watched.running)

    def await_end(self) -> int:
        """Wait for the command's end, and return its exit status. After a signal, end it and return
        128 plus the signal.
        """
        self._job.wait(lambda: self._job.first_signal or self.status is not None)
        if (status := self.status) is not None:
            return status
        self.end(number := self._job.first_signal or signal.SIGTERM)
        return 128 + number

    def interrupt(self) -> None:
        """Send SIGINT as a terminal does on Ctrl-C: to each of the command's processes that is in
        this one's group.
        """
        with contextlib.suppress(psutil.Error):
            for process in psutil.Process(self._watched.process.pid).children(recursive=True):
                with contextlib.suppress(OSError):
                    if os.getpgid(process.pid) == os.getpgrp():
                        os.kill(process.pid, signal.SIGINT)

    def close(self) -> None:
        """End whatever is left of the command's processes."""
        self._watched.release()
        self._job.wait(lambda: not self._watched.running, WATCHDOG_S)


def _in_foreground() -> bool:
    """Whether the terminal sends Ctrl-C to this process group, and so to the command too."""
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


@contextlib.contextmanager
def running(argv: Sequence[str], variables: Mapping[str, str]) -> Iterator[tuple[Launch, Command]]:
    """Run a command without a service, and give the launch that waits for it, and the command.

    The command gets this process's whole environment. So if a launcher such as mpirun has started
    this process as a rank, the command is that rank.
    """
    with contextlib.closing(SignalPipe(*STOP_SIGNALS)) as signals:
        job = Launch(None, signals)
        with contextlib.closing(Command(argv, {**os.environ, **variables}, job)) as command:
            yield job, command


def run_offloaded(config: Path, argv: Sequence[str], options: OffloadOptions) -> int:
    """`dsrun offload`: run a command on a service that something else has started, and return its
    exit status.
    """
    # This raises at once if the config is missing or wrong.
    TfDataServiceConfig.read(config)
    is_writable = os.access(config.parent, os.W_OK)
    # Only the folder of the path matters, so "any" is a placeholder.
    folder = summaries_folder(config if is_writable else Path(tempfile.gettempdir(), "any"))
    variables = added_variables(config, options) | {SUMMARIES_VARIABLE: str(folder)}
    try:
        with running(argv, variables) as (_, command):
            status = command.await_end()
    finally:
        has_loaders = log_summaries(folder, options)
    # Under --require-offload, a command in which no loader was seen has failed.
    if options.is_required and not has_loaders:
        return status or 1
    return status


def summaries_folder(config: Path) -> Path:
    """A new path beside the config, for the loaders' summaries.

    Trainers on any host can see it, as they see the config. The first of them makes it.
    """
    return config.absolute().with_name(f".dsrun-summaries-{secrets.token_hex(8)}")


def log_summaries(folder: Path, offload: OffloadOptions | None) -> bool:
    """Log what became of each loader, and remove the folder. Returns whether any process has had a
    loader.
    """
    loaders = _merge_summaries(_read_summaries(folder))
    shutil.rmtree(folder, ignore_errors=True)
    for one in loaders:
        text = describe_loader(one.name, one.batches, one.by_service, one.waiting_s, one.note)
        say = LOGGER.info if one.by_service else LOGGER.warning
        say("%s", text, extra=event("loader", loader=msgspec.to_builtins(one)))
    if offload and not any(one.by_service for one in loaders):
        unseen = (
            " No process of the command was seen to use a torch DataLoader. If one did, it has "
            "lost dsrun's variables: pass the environment on, or call dsrun.torch.offload()."
        )
        LOGGER.warning("no loader was offloaded.%s", "" if loaders else unseen)
    return bool(loaders)


def _read_summaries(folder: Path) -> list[list[LoaderSummary]]:
    """The summaries in the folder, as a list for each process."""
    found = []
    for path in sorted(folder.glob("*.json")):
        with contextlib.suppress(OSError):  # ProtocolError is one.
            found.append(messages.convert(messages.parse(path.read_bytes()), list[LoaderSummary]))
    return found


def _merge_summaries(processes: list[list[LoaderSummary]]) -> list[LoaderSummary]:
    """Add up each loader's summaries over all processes.

    A program's processes make the same loaders in the same order, so the nth loader of a name is
    taken for the same in each. They are shown as "name", "name #2", "name #3" and "name #4+".
    """
    groups: dict[tuple[str, int], LoaderSummary] = {}
    for loaders in processes:
        seen: dict[str, int] = {}
        for one in loaders:
            seen[one.name] = number = min(seen.get(one.name, 0) + 1, _MOST_ALIKE)
            name = one.name if number == 1 else f"{one.name} #{number}"
            if number == _MOST_ALIKE:
                name += "+"
            total = groups.setdefault((one.name, number), LoaderSummary(name, 0, 0, 0.0, ""))
            total.batches += one.batches
            total.by_service += one.by_service
            total.waiting_s += one.waiting_s
            total.note = total.note or one.note
    return list(groups.values())
