"""Checksums by which a source that is read again is compared with its first reading."""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

_END_BYTES = 4096
_MOST_FILES = 16


def of_file(path: bytes) -> int:
    """Its size and its two ends, or a URL's size. The time of a change differs among copies."""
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


def files_among(tensors: Iterable[Any], folder: bytes) -> list[bytes]:
    """The first few strings, as paths."""
    names = [name for each in tensors for name in np.array(each, object).flat[:_MOST_FILES]]
    return [name if b"://" in name else os.path.join(folder, name) for name in names[:_MOST_FILES]]


def of_values(values: Iterable[Any]) -> int:
    total = 0
    for value in values:
        array = np.asarray(value, object if isinstance(value, bytes) else None)
        data = b"\0".join(array.flat) if array.dtype == object else array.tobytes()
        total = zlib.crc32(data, total)
    return total
