"""Runs a command so that neither it nor its descendants outlive the launcher.

The *launcher* is the `dsrun` command. It starts other commands as a WatchedProcess, which puts this
module's program, the *watchdog*, between the two:

    python -m dsrun.process.watchdog FD[:SECONDS[:input]] COMMAND...

FD is the *lifeline*, a pipe from the launcher. Each byte on it is the number of a signal to pass
on. When it closes, as it does even after `kill -9` of the launcher, the watchdog ends the command
and all its descendants, even those that have detached themselves. With SECONDS, it also ends them
after that long without a byte, since a network link that goes down closes nothing. With `input`,
bytes that have the TEXT bit are ASCII for the command's standard input.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

import psutil

from dsrun.net.inheritance import closed_on_fork
from dsrun.process.signals import HEARTBEAT_S, STOP_SIGNALS, SignalPipe, exit_status

TEXT = 0x80
_CHILD_GRACE_S = 4.0
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_POLL_S = 0.02


def watch(
    lifeline: int, argv: Sequence[str], silence_s: float = math.inf, has_input: bool = False
) -> int:
    """Runs a command until it ends, or the `lifeline` pipe closes or falls silent.

    It then ends the command's descendants too, and returns its exit status.
    """
    os.set_inheritable(lifeline, False)
    signals = SignalPipe(*STOP_SIGNALS)
    try:
        tree = ProcessTree(argv, stdin=subprocess.PIPE if has_input else None, bufsize=0)
    except OSError as error:
        message, status = explain_start_failure(argv[0], error)
        sys.stderr.write(message)
        return status
    # The command stays in the launcher's process group, where it can use the terminal. The
    # watchdog leaves it, so that it survives a kill of the whole group.
    if os.getpgrp() != os.getpid():
        os.setpgid(0, 0)

    # Silence is counted in waits that time out, and not by the clock, which runs on while a
    # scheduler suspends the whole job.
    silent_s = 0.0
    while tree.reap() and tree.child.returncode is None:
        readable = select.select([lifeline, signals.fileno()], [], [], HEARTBEAT_S)[0]
        signals.take()
        if lifeline in readable:
            data = os.read(lifeline, select.PIPE_BUF)
            silent_s = 0.0 if data else math.inf
            _pass_on(data, tree)
        elif not readable:
            silent_s += HEARTBEAT_S
        if silent_s >= silence_s:
            _let_child_end(tree, signals)
            break
    return exit_status(tree.end())


def _pass_on(data: bytes, tree: ProcessTree) -> None:
    """Passes the launcher's bytes on: those with the TEXT bit as input, and others as signals."""
    if pipe := tree.child.stdin:
        with contextlib.suppress(BrokenPipeError):
            pipe.write(bytes(byte ^ TEXT for byte in data if byte & TEXT))
        # The input is closed only if the lifeline was. After mere silence it stays open, so the
        # command can tell a launcher that has ended from a link that is down.
        if not data:
            pipe.close()
    for number in data:
        if not number & TEXT:
            tree.signal_child(number)


def _let_child_end(tree: ProcessTree, signals: SignalPipe) -> None:
    """Sends SIGTERM to the command alone, and waits a few seconds for it to end.

    Its descendants are left to it for now, since it knows in which order they should stop.
    """
    tree.signal_child(signal.SIGTERM)
    deadline = time.monotonic() + _CHILD_GRACE_S
    while tree.reap() and tree.child.returncode is None:
        left_s = deadline - time.monotonic()
        if left_s <= 0:
            return
        select.select([signals], [], [], left_s)
        signals.take()


class ProcessTree:
    """A command and its descendants. The calling process must have no other children or threads."""

    def __init__(self, argv: Sequence[str], **popen_options: Any) -> None:
        prctl = ctypes.CDLL(None).prctl
        # Orphans then come to this process instead of init, so a double fork can't hide them.
        prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
        self.child = subprocess.Popen(
            argv,
            # MPICH hands its ranks an open socket, and shells hand on descriptors like <(...).
            close_fds=False,
            # The command gets SIGTERM if this process dies.
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGTERM)),
            **popen_options,
        )

    def reap(self) -> bool:
        """Collects the children that have ended, and returns whether any is still running.

        If the command itself has ended, this sets `child.returncode`.
        """
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if pid == self.child.pid:
                self.child.returncode = os.waitstatus_to_exitcode(status)

    def child_is_frozen(self) -> bool:
        """Whether the child has been stopped by a signal."""
        flags = os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT
        found = os.waitid(os.P_PID, self.child.pid, flags)
        return found is not None and found.si_code == os.CLD_STOPPED

    def signal_child(self, number: int) -> None:
        if self.child.returncode is None:
            with contextlib.suppress(PermissionError):
                os.kill(self.child.pid, number)

    def end(self, grace_s: float = 3.0) -> int:
        """Ends the command and all its descendants, and returns the command's return code.

        They get SIGTERM, and SIGKILL after `grace_s`. It stops waiting after twice that time.
        """
        self._signal_all(signal.SIGTERM)
        kill_at = time.monotonic() + grace_s
        # A process stuck in a dead network file system survives even SIGKILL.
        while self.reap() and time.monotonic() < kill_at + grace_s:
            if time.monotonic() >= kill_at:
                self._signal_all(signal.SIGKILL)
            time.sleep(_POLL_S)
        return -signal.SIGKILL if self.child.returncode is None else self.child.returncode

    def _signal_all(self, number: int) -> None:
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)


def explain_start_failure(program: str, error: OSError) -> tuple[str, int]:
    """The message and the status, as a shell has it, for a program that can't be run."""
    status = 127 if isinstance(error, FileNotFoundError) else 126
    return f"dsrun: can't run {program}: {error.strerror}; check the file and its #! line\n", status


class WatchedProcess:
    """A process that can't outlive the launcher, and whose descendants can't outlive it."""

    def __init__(self, argv: Sequence[str], environ: Mapping[str, str], **popen_options: Any):
        far_end, near_end = os.pipe()
        self._lifeline = closed_on_fork(os.fdopen(near_end, "wb", buffering=0))
        os.set_inheritable(far_end, True)
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "dsrun.process.watchdog", str(far_end), *argv],
                env=environ,
                close_fds=False,
                **popen_options,
            )
        finally:
            os.close(far_end)
        self._outputs = [pipe for pipe in (self.process.stdout, self.process.stderr) if pipe]
        # The descriptors of the command's output, where that is piped.
        self.pipes = {pipe.fileno() for pipe in self._outputs}

    @property
    def running(self) -> bool:
        return self.process.poll() is None

    def send_signal(self, number: int) -> None:
        """Has the watchdog pass a signal on to the command."""
        if not self._lifeline.closed:
            with contextlib.suppress(BrokenPipeError):
                self._lifeline.write(bytes([number]))

    def write(self, data: bytes) -> None:
        """Writes to the command's standard input, if that is a pipe."""
        if pipe := self.process.stdin:
            with contextlib.suppress(BrokenPipeError):
                while data:
                    data = data[os.write(pipe.fileno(), data) :]

    def release(self) -> None:
        """Have the watchdog end the whole process tree, which takes it ten seconds at most."""
        self._lifeline.close()

    def close(self) -> None:
        for pipe in filter(None, (self._lifeline, self.process.stdin, *self._outputs)):
            pipe.close()


if __name__ == "__main__":
    descriptor, seconds, has_input, *_ = f"{sys.argv[1]}::".split(":")
    sys.exit(watch(int(descriptor), sys.argv[2:], float(seconds or "inf"), bool(has_input)))
