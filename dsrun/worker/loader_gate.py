"""Passes a Python loader's connection from the worker to a process of its own.

In the worker, a sample that crashes would cost a restart, torch could abort beside TensorFlow, and
all loaders would share one interpreter lock and one set of random generators.
"""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import socket
import subprocess
import sys
import threading

from dsrun.net import channel
from dsrun.worker.counters import COUNTERS

KIND = b"L"

_FRAMEWORKS = ("torch", "tensorflow")
_TICK_S = 1.0
_DEFAULTS = {
    "PYTHONHASHSEED": "0",  # The order of a set of strings is then the same on every worker.
    # Otherwise each batch's memory goes back to the kernel, and is faulted in again for the next.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}
# Sums come out differently with another number of threads, and thread pools don't survive a fork.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


class LoaderGate:
    def __init__(self, key: bytes) -> None:
        self._key = key
        self._lock = threading.Lock()
        self._servers: dict[str, socket.socket] = {}

    def __call__(self, sock: socket.socket) -> None:
        proved = channel.accept(sock, self._key)
        hello = proved.receive()
        framework = hello["framework"]
        if framework not in _FRAMEWORKS:
            return
        data = pickle.dumps((proved.signer, self._key, hello))
        with self._lock:
            if framework not in self._servers:
                self._servers[framework], theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
                threading.Thread(target=self._keep, args=(framework, theirs), daemon=True).start()
            server = self._servers[framework]
        socket.send_fds(server, [data], [sock.fileno()])

    def _keep(self, framework: str, theirs: socket.socket) -> None:
        """Runs as long as the fork server, which the kernel kills when this thread ends."""
        argv = [
            sys.executable,
            "-u",
            "-m",
            "dsrun.process.fork_server",
            framework,
            str(os.getpid()),
        ]
        ours = self._servers[framework]
        try:
            with theirs:
                environ = {**_DEFAULTS, **os.environ, **_ONE_THREAD}
                process = subprocess.Popen(argv, stdin=theirs.fileno(), env=environ)
            with contextlib.suppress(ConnectionError):
                _count(ours, process)
            process.kill()
            process.wait()
        finally:
            with self._lock:
                del self._servers[framework]
            ours.close()


def _count(server: socket.socket, process: subprocess.Popen[bytes]) -> None:
    server.settimeout(_TICK_S)  # A sample's own subprocess may hold the other end open for ever.
    while process.poll() is None:
        with contextlib.suppress(socket.timeout):
            if not (data := server.recv(4096)):
                return
            COUNTERS.add(**json.loads(data))
