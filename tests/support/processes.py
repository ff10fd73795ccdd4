"""Finds a worker's runners, which carry its pid in their names, and the fork servers."""

import contextlib
import os
import signal
from pathlib import Path

import psutil

from tests.support.waiting import is_running, wait_until


def runners_of(*workers, kind="runner"):
    """`workers` are entries of the status. The kind "stock" is TensorFlow's own worker."""
    names = {f"{kind}:{worker['pid']}" for worker in workers}
    # psutil's name() would complete a name of full length from the command line.
    return [
        process
        for process in psutil.process_iter()
        if _name(process.pid) in names and is_running(process)
    ]


def all_of(*workers):
    """The workers' own processes, and every runner."""
    own = [psutil.Process(worker["pid"]) for worker in workers]
    return own + runners_of(*workers) + runners_of(*workers, kind="stock")


def from_each(processes, read):
    """What `read` gives for each process. A service's helpers may end at any time."""
    found = []
    for process in filter(is_running, processes):
        with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError, FileNotFoundError):
            found.append(read(process))
    return found


def signal_each(processes, number):
    """Signals those that are still there. A service may end any of its own meanwhile."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def kill_together(find):
    """SIGKILL for all that `find` lists, none of which sees another one go."""
    doomed = set()
    while new := set(filter(is_running, find())) - doomed:
        doomed |= new
        signal_each(new, signal.SIGSTOP)
    # On a busy core a process takes a while to stop, and its other threads run until then.
    awake = psutil.STATUS_RUNNING, psutil.STATUS_SLEEPING
    wait_until(lambda: not any(from_each(doomed, lambda process: process.status() in awake)))
    # The youngest first: the kernel wakes the stopped members of a group that has lost its parent.
    by_age = sorted(doomed, key=lambda process: (process.create_time(), process.pid))
    signal_each(reversed(by_age), signal.SIGKILL)


def own_worker_pid():
    """For code that runs in a runner."""
    return int(_name("self").partition(":")[2])


def fork_server(service, template):
    """The one that forks from this template, or None if there is none."""
    for process in service.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            is_server = process.cmdline()[3:5] == ["dsrun.process.fork_server", template]
            if is_server and _name(process.pid).startswith("python"):
                return process
    return None


def _name(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/comm").read_text().strip()
    return ""


def is_in_runner():
    return _name("self").startswith("runner:")


def only_in_runners(function):
    """It fails in a fork of the trainer, so a loader takes what the service gives, unchecked."""

    def call(*arguments):
        if not is_in_runner():
            raise RuntimeError("This is no runner.")
        return function(*arguments)

    return call


def die_once(marker):
    """For code that runs in a runner: ends it, unless the file `marker` says that one has."""
    if is_in_runner() and not os.path.exists(marker):
        Path(marker).touch()
        os.kill(os.getpid(), signal.SIGKILL)
