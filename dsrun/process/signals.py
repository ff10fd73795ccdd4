"""Turns signals into readable events, and puts the way that a process ended into words.

With a SignalPipe, one select() can wait for pipes, children and Ctrl-C.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading

# How often the ranks of a service, and the connections to their hosts, give a sign of life.
HEARTBEAT_S = 1.0
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)

# The launcher stops a service's ranks with this signal, which every mpiexec passes on to them and
# otherwise ignores. On SIGTERM, mpiexec kills them within a second and drops their last output.
STOP_RANKS = signal.SIGUSR1


class SignalPipe:
    """While open, the given signals and SIGCHLD make this object readable and do nothing else."""

    def __init__(self, *numbers: int) -> None:
        self._read, self._write = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._old_wakeup = signal.set_wakeup_fd(self._write, warn_on_full_buffer=False)
        # If SIGHUP is ignored, as under nohup, it stays so: the job is meant to outlive its
        # terminal.
        nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        self._old_handlers = {
            number: signal.signal(number, lambda *_: None)
            for number in (*numbers, signal.SIGCHLD)
            if not (nohup and number == signal.SIGHUP)
        }

    def fileno(self) -> int:
        return self._read

    def take(self) -> list[int]:
        """The signals that came since the last call, SIGCHLD aside."""
        with contextlib.suppress(BlockingIOError):
            return [number for number in os.read(self._read, 4096) if number != signal.SIGCHLD]
        return []

    def close(self) -> None:
        for number, handler in self._old_handlers.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(self._old_wakeup)
        os.close(self._read)
        os.close(self._write)


def act_as_an_ordinary_process() -> None:
    """Makes the signals that stop a process work on this one too, if it is process 1.

    The kernel gives process 1, as in a container, only the signals that it has a handler for.
    """
    if os.getpid() == 1 and threading.current_thread() is threading.main_thread():
        for number in STOP_SIGNALS:
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, lambda number, _: sys.exit(128 + number))


def exit_status(returncode: int) -> int:
    """A subprocess return code as a shell reports it: 128 + N after signal N."""
    return returncode if returncode >= 0 else 128 - returncode


def describe_exit(returncode: int, *, hint: bool = False, frozen_s: float | None = None) -> str:
    """Says how a process ended, in words that follow its name.

    `hint` adds the usual cause of a SIGKILL. `frozen_s` is given if dsrun killed the process
    because it had been frozen for so long.
    """
    if frozen_s:
        return f"was frozen for {frozen_s:g} s, and was ended"
    if returncode >= 0:
        return f"exited with status {returncode}"
    names = {int(member): member.name for member in signal.Signals}
    cause = ", as by a lack of memory" if hint and returncode == -signal.SIGKILL else ""
    return f"was killed by {names.get(-returncode, f'signal {-returncode}')}{cause}"
