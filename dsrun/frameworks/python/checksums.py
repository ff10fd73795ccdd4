"""A running checksum of any records, by which a second reading is compared with the first.

It runs in trainers and in runners alike. Saved states hold its results, so they must stay the same,
bit for bit.
"""

from __future__ import annotations

import pickle
import sys
import types
import zlib
from typing import Any

import numpy as np

_SAMPLED_VALUES = 1024


def add(total: int, record: Any) -> int:
    """Returns the checksum `total`, extended by one more record.

    The sum does not depend on where values lie in memory, but it does depend on the order of a
    dict's or a set's items. Large arrays are sampled.
    """
    file = _ChecksumFile(total)
    pickler = _ValuePickler(file, protocol=5)
    pickler.fast = True  # No memo, so it does not matter which parts are the same object.
    try:
        pickler.dump(record)
    except Exception:  # It contains itself, or what can't be pickled. Only its place counts then.
        return zlib.crc32(b"?", total)
    return file.total


class _ChecksumFile:
    """A file that keeps only the checksum of what is written to it."""

    def __init__(self, total: int) -> None:
        self.total = total

    def write(self, data: Any) -> None:
        self.total = zlib.crc32(data, self.total)


class _ValuePickler(pickle.Pickler):
    """Writes a record's values as bytes to sum up. They are never unpickled.

    Classes and functions count by their names, and arrays and tensors by their shapes and a sample.
    """

    def reducer_override(self, obj: Any) -> Any:
        """Replaces a class or function by its name, and an array by its shape and a sample.

        The replacements are built with `list` and `str`, so those two are pickled as usual, or this
        would never end. Setting the stride's lowest bit makes the stride odd, and never zero.
        """
        if obj is list or obj is str:
            return NotImplemented
        if isinstance(obj, (type, types.FunctionType)):
            return str, (obj.__name__,)
        torch = sys.modules.get("torch")
        if torch and isinstance(obj, torch.Tensor):
            return list, (_tensor_sample(obj.detach().as_subclass(torch.Tensor), torch),)
        if isinstance(obj, np.ndarray) and not obj.dtype.hasobject:
            return list, ([obj.shape, obj.flat[:: obj.size // _SAMPLED_VALUES | 1].tobytes()],)
        return NotImplemented


def _tensor_sample(tensor: Any, torch: Any) -> list[Any]:
    """A tensor's shape and the bytes of evenly spaced values. Empty unless it is a dense one."""
    if tensor.is_nested or tensor.is_quantized or tensor.layout != torch.strided:
        return []
    sample = tensor.reshape(-1)[:: tensor.numel() // _SAMPLED_VALUES | 1].resolve_conj()
    flat = torch.empty(len(sample), dtype=sample.dtype).copy_(sample)
    return [tuple(tensor.shape), flat.view(torch.uint8).numpy().tobytes()]
