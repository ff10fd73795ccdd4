"""Starts a TensorFlow server on a port that only its gateway gets through to."""

from __future__ import annotations

import contextlib
import socket
import time
from collections.abc import Callable
from typing import Any

from dsrun.errors import DsrunError
from dsrun.frameworks.tensorflow.private import port_of
from dsrun.frameworks.tensorflow.stock import loopback
from dsrun.net import inner_port, network
from dsrun.net.local import LocalChannel
from dsrun.net.refusals import INNER_PORT
from dsrun.process import threads
from dsrun.worker.orders import Refused, Up

# A handshake that began before the port was confined can complete up to a minute later.
_SWEEP_PAUSES_S = (0.1, 1, 2, 4, 8, 16, 32, 8)
_REPORT_S = 0.2
_MOST_AT_ONCE = 256  # So a flood takes little of the server's time.


def start_guarded(start: Callable[[int], Any], parent: LocalChannel) -> Any:
    """`start` makes the server on a port. `parent` hears that it is up, and of refusals."""
    if not inner_port.can_guard():  # The agent has warned of it.
        server = start(0)
        parent.send(Up(_confined(port_of(server))))
        return server
    decoy = inner_port.open_decoy()
    server = start(port := decoy.getsockname()[1])
    if not inner_port.catches_others(decoy):
        raise DsrunError(
            "This build of TensorFlow listens in a way that dsrun can't close to other users. "
            "Install TensorFlow from PyPI or conda-forge."
        )
    parent.send(Up(port, is_guarded=True))
    threads.start("decoy", lambda: _turn_away(decoy, parent))
    return server


def _turn_away(decoy: socket.socket, parent: LocalChannel) -> None:
    while True:
        hosts: list[str] = []
        decoy.settimeout(None)
        with contextlib.suppress(OSError):
            while len(hosts) < _MOST_AT_ONCE:
                client, address = decoy.accept()
                client.close()
                hosts.append(network.plain(address[0]))
                decoy.setblocking(False)
        with contextlib.suppress(OSError):
            if hosts:
                parent.send(Refused(hosts[-1], INNER_PORT, len(hosts)))
        time.sleep(_REPORT_S)


def _confined(port: int) -> int:
    """Other hosts at least are kept out."""
    loopback.confine(port)
    loopback.drop_outsiders(port)

    def sweep() -> None:
        for pause_s in _SWEEP_PAUSES_S:
            time.sleep(pause_s)
            with contextlib.suppress(OSError):  # Out of descriptors, perhaps.
                loopback.drop_outsiders(port)

    threads.start("confine", sweep)
    return port
