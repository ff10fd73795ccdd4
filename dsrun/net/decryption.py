"""The processes that decrypt for a trainer: `python -m dsrun.net.decryption DESCRIPTOR`.

The ssl module gives up the interpreter lock for every 16 KiB. In a trainer that runs Python, each
of those would wait 5 ms to get it back.
"""

from __future__ import annotations

import collections
import contextlib
import os
import socket
import subprocess
import sys
import threading
import time

from dsrun import logs
from dsrun.net import tls
from dsrun.net.local import LocalChannel
from dsrun.net.messages import Message
from dsrun.net.refusals import Refusals

_CORES_EACH, _MOST_HELPERS = 4, 4


class _Pump(Message):
    """Comes with a connection to the server `label`, and with the plain end that it is to feed."""

    key: bytes
    timeout_s: float
    label: str


class _Helpers:
    """They take connections in turn, and end with this process."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._running: collections.deque[LocalChannel] = collections.deque()

    def give(self, order: _Pump, *descriptors: int) -> None:
        most = min(max(len(os.sched_getaffinity(0)) // _CORES_EACH, 1), _MOST_HELPERS)
        with self._lock:
            self._running = collections.deque(h for h in self._running if not h.readable(0))
            helper = _start() if len(self._running) < most else self._running.popleft()
            self._running.append(helper)
        helper.send(order, descriptors)


def _start() -> LocalChannel:
    own, theirs = LocalChannel.pair()
    with theirs:
        subprocess.run(
            [sys.executable, "-m", __name__, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            cwd="/",
            pass_fds=[theirs.fileno()],
            start_new_session=True,  # Ctrl-C is for the trainer to handle.
        )
    return own


_helpers, _refusals = _Helpers(), Refusals()
os.register_at_fork(after_in_child=_helpers.reset)


def in_helper(sock: socket.socket, key: bytes, timeout_s: float, label: str) -> socket.socket:
    """Takes a connection over, and returns its plain end."""
    own, theirs = tls.plain_pair()
    with sock, theirs:
        _helpers.give(_Pump(key, timeout_s, label), sock.fileno(), theirs.fileno())
    return own


def in_thread(sock: socket.socket, key: bytes, timeout_s: float, label: str) -> socket.socket:
    """The same, for little traffic."""
    own, theirs = tls.plain_pair()
    order = _Pump(key, timeout_s, label)
    threading.Thread(target=_serve, args=(order, sock, theirs), daemon=True).start()
    return own


def _serve(order: _Pump, sock: socket.socket, plain: socket.socket) -> None:
    with sock, plain, contextlib.suppress(OSError):
        sock.settimeout(order.timeout_s)
        stream = tls.TlsStream(sock, order.key, time.monotonic() + order.timeout_s, is_server=False)
        if tls.pump(stream, plain):
            _refusals.note(f"data from {order.label}", tls.CHANGED)


def _main(descriptor: int) -> None:
    if os.fork():  # A program that waits for all of its children must not wait for this one.
        os._exit(0)
    logs.configure()
    trainer = LocalChannel(descriptor)
    with contextlib.suppress(OSError):
        while True:
            order, descriptors = trainer.receive_with_descriptors(_Pump)
            if len(ends := [socket.socket(fileno=each) for each in descriptors]) == 2:
                threading.Thread(target=_serve, args=(order, *ends), daemon=True).start()
    os._exit(0)


if __name__ == "__main__":
    _main(int(sys.argv[1]))
