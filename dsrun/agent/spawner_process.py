"""Gets an agent its spawner: from the host's nursery where there is one, or else a new process."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading

import psutil

from dsrun.net import network
from dsrun.process.spawning import NURSERY_VARIABLE, server_environment


class SpawnerProcess:
    def __init__(self, marker: str, stdin: int, stdout: int) -> None:
        """Takes over the two descriptors."""
        self.pid = 0
        self._marker = marker
        self._pipes = [stdin, stdout]
        self._line = socket.socket(socket.AF_UNIX)
        self._lock = threading.Lock()
        self._is_killed = False

    def run(self) -> int:
        """Start it, and return its return code. It dies with the calling thread."""
        with self._line, self._line.makefile("rb") as answers:
            with contextlib.suppress(KeyError, OSError, ValueError):
                self._ask_nursery(os.environ[NURSERY_VARIABLE])
                self.pid = int(answers.readline())
            with self._lock:
                own = None if self.pid or self._is_killed else self._start()
            for pipe in self._pipes:
                os.close(pipe)
            if own:
                return own.wait()
            with contextlib.suppress(OSError, ValueError):
                return int(answers.readline())
        with contextlib.suppress(psutil.Error):  # The nursery has ended, and can't say how.
            if self.pid:
                psutil.Process(self.pid).wait()
        return -signal.SIGKILL

    def _ask_nursery(self, name: str) -> None:
        self._line.connect(f"\0{name}")
        if not network.is_own_user(self._line):
            raise PermissionError
        wish = {
            "marker": self._marker,
            "environ": server_environment(os.environ),
            "folder": os.getcwd(),
            "cores": sorted(os.sched_getaffinity(0)),
        }
        socket.send_fds(self._line, [b" "], self._pipes)
        self._line.sendall(json.dumps(wish).encode() + b"\n")

    def _start(self) -> subprocess.Popen[bytes]:
        process = subprocess.Popen(
            [sys.executable, "-u", "-m", "dsrun.process.spawner", self._marker],
            stdin=self._pipes[0],
            stdout=self._pipes[1],
            stderr=subprocess.STDOUT,
            env=server_environment(os.environ),
            # A signal to the job's process group must reach the agent alone, or a server's
            # death could be taken for the cause of the stop.
            start_new_session=True,
        )
        self.pid = process.pid
        return process

    def kill(self) -> None:
        """End it, with whatever is left of its process group."""
        with self._lock:
            self._is_killed = True
            with contextlib.suppress(OSError):
                if self.pid:
                    os.killpg(self.pid, signal.SIGKILL)
                else:
                    self._line.shutdown(socket.SHUT_RDWR)
