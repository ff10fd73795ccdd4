"""Gives a fork its own offset in each file that is open for reading.

Forks share one otherwise, so that one's seek moves what another reads.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import stat


def of_open_files() -> dict[int, int]:
    """The offset in each read-only file, by descriptor. Call it before the fork."""
    found = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # It has just been closed.
            if _is_read_only_file(descriptor):
                found[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
    return found


def make_own(offsets: dict[int, int]) -> None:
    """After the fork, reopens each of those files, under the same descriptor and at its offset."""
    for descriptor, offset in offsets.items():
        with contextlib.suppress(OSError):  # It stays shared, as in any fork.
            if _is_read_only_file(descriptor):
                own = os.open(f"/proc/self/fd/{descriptor}", fcntl.fcntl(descriptor, fcntl.F_GETFL))
                os.lseek(own, offset, os.SEEK_SET)
                os.dup2(own, descriptor, os.get_inheritable(descriptor))
                os.close(own)


def _is_read_only_file(descriptor: int) -> bool:
    is_read_only = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
    return is_read_only and stat.S_ISREG(os.fstat(descriptor).st_mode)
