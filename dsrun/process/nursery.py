"""`python -m dsrun.process.nursery FD`: imports TensorFlow once for all of a host's ranks.

FD listens for agents, and each gets a spawner that is forked from this process. So the ranks share
the import's seconds and its memory. An agent that is refused, or finds nobody, starts its own.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import json
import os
import select
import signal
import socket
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from dsrun.net import network
from dsrun.process import spawner
from dsrun.process.spawning import die_with_parent

# These have had their effect by the end of the import.
_READ_AT_IMPORT = (
    "PYTHON",
    "LD_",
    "TF_",
    "OMP_",
    "MKL_",
    "OPENBLAS_",
    "MALLOC_",
    "KERAS_",
    "GRPC_",
)
_HANDOVER_S = 10.0


class _Nursery:
    def __init__(self, listener: socket.socket, environ: Mapping[str, str]) -> None:
        self._listener = listener
        self._settings = _settings(environ)
        self._lines: dict[socket.socket, int] = {}  # Each agent's, with its spawner's pid.
        self._child_ended, self._wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def run(self) -> NoReturn:
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._wake)
        while True:
            watched: list[Any] = [self._listener, self._child_ended, *self._lines]
            ready = select.select(watched, [], [])[0][0]
            if ready is self._listener:
                self._admit(self._listener.accept()[0])
            elif ready in self._lines:  # Its agent has ended, which a frozen spawner would miss.
                with ready, contextlib.suppress(ProcessLookupError):
                    os.killpg(self._lines.pop(ready), signal.SIGKILL)
            else:
                os.read(self._child_ended, 4096)
                self._reap()

    def _admit(self, line: socket.socket) -> None:
        pipes: list[int] = []
        with contextlib.suppress(OSError, ValueError):
            if network.is_own_user(line):
                line.settimeout(_HANDOVER_S)
                pipes = socket.recv_fds(line, 1, 2)[1]
                with line.makefile("rb") as rest:
                    wish = json.loads(rest.readline())
                if (_settings(wish["environ"]), wish["folder"]) == (self._settings, os.getcwd()):
                    self._lines[line] = os.fork() or self._become_spawner(line, pipes, wish)
                    line.sendall(b"%d\n" % self._lines[line])
        for pipe in pipes:
            os.close(pipe)
        if line not in self._lines:
            line.close()

    def _become_spawner(self, line: socket.socket, pipes: list[int], wish: Any) -> NoReturn:
        try:
            os.setsid()
            signal.set_wakeup_fd(-1)
            for inherited in (line, self._listener, *self._lines):
                inherited.close()
            for target, pipe in enumerate([pipes[0], pipes[1], pipes[1]]):
                os.dup2(pipe, target)
            for descriptor in (*pipes, self._child_ended, self._wake):
                os.close(descriptor)
            os.environ.update(wish["environ"])
            os.sched_setaffinity(0, wish["cores"])
            spawner.serve(wish["marker"])
        finally:
            os._exit(1)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                for line in [line for line, pid in self._lines.items() if pid == ended[0]]:
                    del self._lines[line]
                    with line, contextlib.suppress(OSError):
                        line.sendall(b"%d\n" % os.waitstatus_to_exitcode(ended[1]))


def _settings(environ: Mapping[str, str]) -> dict[str, str]:
    settings = {name: value for name, value in environ.items() if name.startswith(_READ_AT_IMPORT)}
    # mpiexec adds its own folder, which TensorFlow has no use for.
    folders = filter(None, settings.get("LD_LIBRARY_PATH", "").split(":"))
    others = [folder for folder in folders if not any(Path(folder).glob("libmpi.so*"))]
    return {**settings, "LD_LIBRARY_PATH": ":".join(others)}


def main(descriptor: int) -> NoReturn:
    die_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    nursery = _Nursery(socket.socket(fileno=descriptor), os.environ)
    gc.disable()  # The import makes a million objects that all stay.
    importlib.import_module("dsrun.frameworks.tensorflow.stock.servers")
    gc.freeze()  # Or each server's collector would copy the pages that they all share.
    gc.enable()
    nursery.run()


if __name__ == "__main__":
    main(int(sys.argv[1]))
