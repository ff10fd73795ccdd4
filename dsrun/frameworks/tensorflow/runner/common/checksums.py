"""Tells whether a source that is read again has changed since its first reading.

A *stamp* is the checksum that is noted when a source, such as a file, is first read. A *dated*
stamp also holds the time of that reading. All copies of a file have the same stamp. Their
identities and times differ, so those are not compared: each host looks whether its own copy is
newer than the reading.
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

_END_BYTES = 4096
_MOST_FILES = 16
_TICK_NS, _TICKS = 10**7, 1 << 31  # A dated stamp has 63 bits, and its date lasts for 124 days.


def of_file(path: bytes) -> int:
    """A checksum of a file's size and its two ends, or a URL's size. A missing file has 0."""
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
    """The first few strings in these arrays, as paths that start from `folder`."""
    names = [name for each in tensors for name in np.array(each, object).flat[:_MOST_FILES]]
    return [name if b"://" in name else os.path.join(folder, name) for name in names[:_MOST_FILES]]


def changed_at_ns(path: bytes) -> int:
    """When the file was last written, or when its name began to stand for it."""
    try:
        if b"://" in path:
            return int(tf.io.gfile.stat(path).mtime_nsec)
        name = Path(os.fsdecode(path)).absolute()
        steps = [(step.is_symlink(), step.lstat()) for step in (name, *name.parents)]
        # A new entry sets both times of a folder, and a move of the folder only one.
        moves = [s.st_ctime_ns for is_link, s in steps if is_link or s.st_ctime_ns > s.st_mtime_ns]
        return max([name.stat().st_ctime_ns, *moves]) if name.is_file() else 0
    except (OSError, ValueError, tf.errors.OpError):
        return 0


def dated(stamp: int) -> int:
    """The stamp, with the present time in its upper bits."""
    return stamp | (time.time_ns() // _TICK_NS % _TICKS or 1) << ids.STAMP_BITS


def has_changed(earlier: int, stamp: int, paths: Iterable[bytes]) -> bool:
    """Whether the files with this `stamp` are not those that had the `earlier`, maybe dated one."""
    tick, checksum = divmod(earlier, 1 << ids.STAMP_BITS)
    now = time.time_ns() // _TICK_NS
    read_at = now - (now - tick + _TICKS // 2) % _TICKS + _TICKS // 2  # Hosts' clocks differ.
    return checksum != stamp or (
        bool(tick) and any(changed_at_ns(path) // _TICK_NS > read_at for path in paths)
    )


def error_about(changed: bytes) -> PipelineError:
    """The error for a file that has changed while it was being read."""
    return PipelineError(
        f"{os.fsdecode(changed)} has changed since its reading began, so going on after a fault "
        "would lose some records and repeat others. Change files only between epochs."
    )
