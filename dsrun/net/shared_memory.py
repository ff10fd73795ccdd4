"""Memory that a receiver offers to a sender on the same host, who writes a buffer straight into it.

It lies in a memfd, so the size of /dev/shm does not matter, and a killed process leaves no file.
The sender finds it through /proc, which lets only the same user in.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence

import msgspec

NAME_PREFIX = "dsrun-"


class Offer(msgspec.Struct, array_like=True, frozen=True):
    """`size` bytes of the memfd `name`, which the process `pid` has open as `descriptor`."""

    pid: int
    descriptor: int
    name: str
    offset: int
    size: int


def write(offer: Offer, parts: Sequence[memoryview]) -> None:
    """Raises OSError where this process can't, as in another container or as another user."""
    with contextlib.ExitStack() as stack:
        # By now the number may stand for any other file, which must not even be opened.
        handle = os.open(f"/proc/{offer.pid}/fd/{offer.descriptor}", os.O_PATH)
        stack.callback(os.close, handle)
        path = f"/proc/self/fd/{handle}"
        if os.readlink(path) != f"/memfd:{NAME_PREFIX}{offer.name} (deleted)":
            raise FileNotFoundError(path)
        stack.callback(os.close, file := os.open(path, os.O_WRONLY))
        offset = offer.offset
        for part in parts:
            rest = part.cast("B") if part.nbytes else b""
            while rest:
                count = os.pwrite(file, rest, offset)
                rest, offset = rest[count:], offset + count
