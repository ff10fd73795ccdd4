"""`python -m dsrun.process.spawner MARKER`: imports TensorFlow once, and forks a rank's servers.

The import takes seconds and a fork takes milliseconds, and the servers share its memory. This
process never runs an operation, because TensorFlow's thread pools would not survive a fork.
It ends, with its servers, when its standard input closes.
"""

from __future__ import annotations

import gc
import importlib
import os
import select
import signal
import sys
import traceback
from typing import NoReturn

from dsrun.errors import DsrunError
from dsrun.frameworks.tensorflow.stock import loopback
from dsrun.process.spawning import Report, Request, die_with_parent

_STDIN, _STDOUT = 0, 1
# A handshake that began before the port was confined can complete up to a minute later.
_SWEEP_PAUSES_S = (0.1, 1, 2, 4, 8, 16, 32, 8)


class _Spawner:
    def __init__(self, marker: str) -> None:
        self._marker = marker
        self._roles: dict[int, str] = {}
        self._lifeline, self._lifeline_hold = os.pipe()
        self._child_ended, self._wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def run(self) -> None:
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._wake)
        self._report(Report("loaded"))
        pending = b""
        while True:
            readable = select.select([_STDIN, self._child_ended], [], [])[0]
            if self._child_ended in readable:
                os.read(self._child_ended, 4096)
                self._reap()
            if _STDIN in readable:
                data = os.read(_STDIN, 65536)
                if not data:
                    break
                *lines, pending = (pending + data).split(b"\n")
                for line in lines:
                    self._obey(Request.decode(line))
        for pid in list(self._roles):
            self._end(pid)

    def _end(self, pid: int) -> None:
        # The servers keep nothing that a graceful stop would save, and that waits for trainers.
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        del self._roles[pid]

    def _reap(self) -> None:
        for pid in list(self._roles):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                returncode = os.waitstatus_to_exitcode(status)
                self._report(Report("exit", self._roles.pop(pid), pid, returncode=returncode))

    def _obey(self, order: Request | str) -> None:
        if isinstance(order, Request):
            self._fork(order)
        else:
            for pid in [pid for pid, role in self._roles.items() if role == order]:
                self._end(pid)

    def _fork(self, request: Request) -> None:
        pid = os.fork()
        if pid:
            self._roles[pid] = request.role
            return
        try:
            self._leave_spawner()
            self._report(Report("forked", request.role, os.getpid()))
            self._serve(request)
        except DsrunError as error:
            os.write(_STDOUT, f"{error}\n".encode())
        except BaseException:
            traceback.print_exc()
        finally:
            _exit(1)

    def _leave_spawner(self) -> None:
        die_with_parent()
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        null = os.open(os.devnull, os.O_RDONLY)
        os.dup2(null, _STDIN)
        for descriptor in (null, self._lifeline_hold, self._child_ended, self._wake):
            os.close(descriptor)
        # Otherwise every fork would draw the same "random" numbers.
        importlib.import_module("numpy.random").seed()

    def _serve(self, request: Request) -> NoReturn:
        from dsrun.frameworks.tensorflow.stock import servers

        _server, port = servers.start(request)
        if port:
            loopback.confine(port)
            loopback.drop_outsiders(port)
        self._report(Report("up", request.role, os.getpid(), port))
        for pause_s in _SWEEP_PAUSES_S:
            if select.select([self._lifeline], [], [], pause_s)[0]:
                break
            loopback.drop_outsiders(port)
        os.read(self._lifeline, 1)
        _exit(0)

    def _report(self, report: Report) -> None:
        os.write(_STDOUT, report.encode(self._marker))


def _exit(status: int) -> NoReturn:
    # TensorFlow's servers can crash or hang in the interpreter's own exit. Output is unbuffered.
    os._exit(status)


def serve(marker: str) -> NoReturn:
    _Spawner(marker).run()
    _exit(0)


def main(marker: str) -> NoReturn:
    die_with_parent()
    hang_up = select.poll()
    hang_up.register(_STDIN, select.POLLHUP)
    if hang_up.poll(0):  # The agent ended before this process was tied to it.
        _exit(0)
    # Slurm signals every process of a step. It is for the agent to answer Ctrl-C.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        importlib.import_module("dsrun.frameworks.tensorflow.stock.servers")
    except ImportError as error:
        sys.exit(f"{sys.executable} can't import TensorFlow ({error}). Install it there.")
    gc.freeze()  # Or each server's collector would copy the pages that they all share.
    serve(marker)


if __name__ == "__main__":
    main(sys.argv[1])
