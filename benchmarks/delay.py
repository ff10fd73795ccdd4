"""A link with latency between two test hosts, for kernels that have no netem.

`python -m benchmarks.delay SECONDS FD FD` carries packets between two tunnel devices.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import fcntl
import os
import select
import struct
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

_TUNSETIFF, _IFF_TUN_NO_PI = 0x400454CA, 0x1001
_MTU = 65000  # Few packets, so that carrying them takes little of the cores.


@contextlib.contextmanager
def round_trip(one: Any, other: Any, seconds: float) -> Iterator[None]:
    """Route all between two hosts of tests.cluster through a tunnel that holds each packet back."""
    with contextlib.ExitStack() as stack:
        ends = []
        for host, peer in (one, other), (other, one):
            # A device belongs to the namespace in which its descriptor was opened.
            with open("/proc/self/ns/net") as own, open(f"/proc/{host.pid}/ns/net") as theirs:
                _enter(theirs.fileno())
                try:
                    ends.append(end := os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK))
                finally:
                    _enter(own.fileno())
            stack.callback(os.close, end)
            fcntl.ioctl(end, _TUNSETIFF, struct.pack("16sH22x", b"far", _IFF_TUN_NO_PI))
            host.admin("ip", "link", "set", "far", "mtu", _MTU, "txqueuelen", 10_000, "up")
            host.admin("ip", "route", "add", peer.address, "dev", "far", "src", host.address)
        argv = [sys.executable, "-m", "benchmarks.delay", *map(str, [seconds / 2, *ends])]
        carrier = stack.enter_context(subprocess.Popen(argv, pass_fds=ends))
        stack.callback(carrier.kill)
        yield


def _enter(namespace: int) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(namespace, 0):
        raise OSError(ctypes.get_errno(), "Can't enter a network namespace.")


def _carry(delay_s: float, one: int, other: int) -> None:
    held: collections.deque[tuple[float, int, bytes]] = collections.deque()
    while True:
        wait_s = max(0.0, held[0][0] - time.monotonic()) if held else None
        for source in select.select([one, other], [], [], wait_s)[0]:
            with contextlib.suppress(BlockingIOError):
                while True:
                    packet = os.read(source, _MTU)
                    held.append((time.monotonic() + delay_s, one + other - source, packet))
        while held and held[0][0] <= time.monotonic():
            os.write(*held.popleft()[1:])


if __name__ == "__main__":
    _carry(float(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
