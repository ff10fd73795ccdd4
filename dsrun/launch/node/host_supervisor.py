"""Runs one host's ranks of a service. The arguments are [FIRST COUNT JSON_COMMAND].

With no arguments, it runs a rank for each of MPI's shims that calls. It has the launcher's own
connection to the host, so no rank depends on MPI's job, on another rank or on another host.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence

import psutil

from dsrun.launch.mpi import shim
from dsrun.launch.mpi.shim import RankSetup
from dsrun.launch.node import frames
from dsrun.net.network import is_own_user
from dsrun.process.signals import STOP_RANKS, STOP_SIGNALS, SignalPipe
from dsrun.process.spawning import NURSERY_VARIABLE, server_environment

_HANDOVER_S = 10.0


class HostSupervisor:
    def __init__(self) -> None:
        self._signals = SignalPipe(STOP_RANKS, *STOP_SIGNALS)
        self._relays: dict[int, subprocess.Popen[bytes]] = {}
        self._listeners: list[socket.socket] = []
        self._nursery_name = f"dsrun-nursery-{secrets.token_hex(8)}"
        self._nursery = _start_nursery(self._nursery_name)

    def start(self, setup: RankSetup, descriptors: Sequence[int] = ()) -> None:
        relay = [sys.executable, "-m", "dsrun.launch.node.relay", setup.command]
        renumbered = {shim.PMI_VARIABLE: str(descriptors[0])} if descriptors else {}
        self._relays[setup.rank] = subprocess.Popen(
            [*relay, frames.tag(setup.rank), "heartbeat"],
            env={**setup.environ, **renumbered, NURSERY_VARIABLE: self._nursery_name},
            cwd=setup.folder,
            stdin=subprocess.DEVNULL,
            pass_fds=descriptors,
            preexec_fn=lambda: os.sched_setaffinity(0, setup.cores),
        )

    def listen(self) -> None:
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(shim.supervisor_address())
        listener.listen(socket.SOMAXCONN)
        self._listeners.append(listener)

    def run(self) -> None:
        """Until the last rank has ended, which on a host that is cut off is the only sign."""
        while self._relays or self._listeners:
            listeners = {listener.fileno(): listener for listener in self._listeners}
            readable = select.select([self._signals.fileno(), *listeners], [], [])[0]
            for descriptor in listeners.keys() & readable:
                self._admit(listeners[descriptor])
            if self._signals.take():
                self._stop()
            self._collect()
        self._nursery.kill()
        self._nursery.wait()

    def _admit(self, listener: socket.socket) -> None:
        with listener.accept()[0] as line:
            if not is_own_user(line):
                return
            line.settimeout(_HANDOVER_S)
            try:
                setup, descriptors = shim.receive(line)
            except (OSError, ValueError):
                return  # It was killed as it spoke, which mpiexec reports.
        self.start(setup, descriptors)
        for descriptor in descriptors:
            os.close(descriptor)

    def _stop(self) -> None:
        self._listeners.clear()
        for relay in self._relays.values():
            relay.send_signal(STOP_RANKS)
        # A frozen process would have to wait for the watchdog's SIGKILL.
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.send_signal(signal.SIGCONT)

    def _collect(self) -> None:
        for rank, relay in list(self._relays.items()):
            if relay.poll() is not None:
                del self._relays[rank]
                if relay.returncode:
                    frames.send(frames.tag(rank), "gone", b"%d" % relay.returncode)
                if not self._relays:
                    self._listeners.clear()


def _start_nursery(name: str) -> subprocess.Popen[bytes]:
    """It loads TensorFlow while MPI starts. Where that fails, each rank tries and says why."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"\0{name}")
        listener.listen(socket.SOMAXCONN)
        return subprocess.Popen(
            [sys.executable, "-u", "-m", "dsrun.process.nursery", str(listener.fileno())],
            env=server_environment(os.environ),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
        )


def main(arguments: Sequence[str]) -> None:
    supervisor = HostSupervisor()
    if arguments:
        first, count, command = arguments
        for rank in range(int(first), int(first) + int(count)):
            supervisor.start(shim.setup_here(rank, command, DSRUN_RANK=str(rank)))
    else:
        supervisor.listen()
    supervisor.run()


if __name__ == "__main__":
    main(sys.argv[1:])
