"""Tells whether a source that is read again has changed since its first reading.

A *stamp* is the checksum that is noted when a source, such as a file, is first read. A *dated*
stamp also holds the time of that reading. The second reading may be on another host, with its own
copy of the file. Copies have the same stamp, but other inode numbers and times, so those are not
compared between hosts. Instead each host checks whether its own copy is newer than the first
reading.
"""

from __future__ import annotations

import os
import time
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from dsrun.errors import PipelineError
from dsrun.net import ids

_END_BYTES = 4096  # So much of a file's start, and of its end, goes into its checksum.
_MOST_FILES = 16
# A dated stamp has 63 bits: 32 for the checksum, and 31 for the time in ticks of 10 ms. That time
# wraps around, so it is read correctly for 124 days.
_TICK_NS, _TICKS = 10**7, 1 << 31


def of_file(path: bytes) -> int:
    """A checksum of a file's size and its two ends. For a URL it is the size alone.

    It is 0 for anything that is not a readable, regular file.
    """
    try:
        if b"://" in path:
            return int(tf.io.gfile.stat(path).length)
        if not os.path.isfile(path):  # Opening a pipe would wait for its writer.
            return 0
        with open(path, "rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            ends = [
                os.pread(file.fileno(), _END_BYTES, at) for at in (0, max(0, size - _END_BYTES))
            ]
    except (OSError, ValueError, tf.errors.OpError):
        return 0
    return of_values([np.int64(size), *ends])


def of_files(paths: Iterable[bytes]) -> int:
    return of_values(map(of_file, paths))


def of_values(values: Iterable[Any]) -> int:
    """One checksum of several arrays, numbers or byte strings."""
    total = 0
    for value in values:
        array = np.asarray(value, object if isinstance(value, bytes) else None)
        data = b"\0".join(array.flat) if array.dtype == object else array.tobytes()
        total = zlib.crc32(data, total)
    return total


def files_among(tensors: Iterable[Any], folder: bytes) -> list[bytes]:
    """The first few strings in these arrays, as paths. Relative ones start from `folder`."""
    names = [name for each in tensors for name in np.array(each, object).flat[:_MOST_FILES]]
    return [name if b"://" in name else os.path.join(folder, name) for name in names[:_MOST_FILES]]


def changed_at_ns(path: bytes) -> int:
    """When the file was last written, or when its path last came to lead to it.

    The latter covers a symbolic link that was replaced, and a folder that was moved, anywhere along
    the path. The result is 0 if there is no such file.
    """
    try:
        if b"://" in path:
            return int(tf.io.gfile.stat(path).mtime_nsec)
        name = Path(os.fsdecode(path)).absolute()
        steps = [(step.is_symlink(), step.lstat()) for step in (name, *name.parents)]
        # A new entry in a folder sets its ctime and its mtime, and a move of the folder only its
        # ctime. So a later ctime shows a move.
        moves = [s.st_ctime_ns for is_link, s in steps if is_link or s.st_ctime_ns > s.st_mtime_ns]
        return max([name.stat().st_ctime_ns, *moves]) if name.is_file() else 0
    except (OSError, ValueError, tf.errors.OpError):
        return 0


def dated(stamp: int) -> int:
    """The stamp, with the present time in its upper bits. A time of 0 is kept to mean "undated"."""
    return stamp | (time.time_ns() // _TICK_NS % _TICKS or 1) << ids.STAMP_BITS


def has_changed(earlier: int, stamp: int, paths: Iterable[bytes]) -> bool:
    """Whether the files at `paths`, whose stamp is now `stamp`, have changed since `earlier`.

    `earlier` is the stamp of the first reading. If that is dated, a file that has been written
    since then counts as changed, even if its checksum is the same.
    """
    tick, checksum = divmod(earlier, 1 << ids.STAMP_BITS)
    now = time.time_ns() // _TICK_NS
    # The stamp has only the low bits of its time. Take the time with those bits that is nearest to
    # now. It may lie in the future, since hosts' clocks differ.
    read_at = now - (now - tick + _TICKS // 2) % _TICKS + _TICKS // 2
    return checksum != stamp or (
        bool(tick) and any(changed_at_ns(path) // _TICK_NS > read_at for path in paths)
    )


def error_about(changed: bytes) -> PipelineError:
    """The error for a file that has changed while it was being read."""
    return PipelineError(
        f"{os.fsdecode(changed)} has changed since its reading began, so going on after a fault "
        "would lose some records and repeat others. Change files only between epochs."
    )
