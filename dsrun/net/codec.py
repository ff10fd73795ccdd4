"""Data as it crosses a channel: a layout and buffers. Large arrays are never copied.

Arrays travel as their bytes. Any other object is a pickle followed by its large arrays. The
pickle's digest is in the signed message, and the arrays are only ever read as numbers.
"""

from __future__ import annotations

import hashlib
import io
import itertools
import pickle
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import cloudpickle
import numpy as np

from dsrun.net import class_ids, compression
from dsrun.net.arrays import aligned_bytes
from dsrun.net.channel import SMALL_BYTES, Channel, parts_of
from dsrun.net.messages import ProtocolError
from dsrun.net.messages.data import Layout

# A framework adds how to pickle its own types here. A reducer may return NotImplemented.
REDUCERS: dict[type, Callable[[Any], Any]] = {}


class Encoded(NamedTuple):
    """Send the layout in a message, and the buffers after it."""

    layout: Layout
    buffers: list[Any]

    @property
    def size_bytes(self) -> int:
        return sum(self.layout.lengths)


class Codec(Protocol):
    """How a loader's requests and answers cross a channel."""

    def encode(self, value: Any) -> Encoded: ...
    def decode(self, encoded: Encoded) -> Any: ...


def read(channel: Channel, layout: Layout) -> Encoded:
    """The buffers that follow the message with this layout, as they arrive."""
    sizes = channel.sizes
    if max(sizes, default=0) < SMALL_BYTES:
        block = np.empty(sum(sizes), np.uint8)
        channel.read_into(block)
        buffers = [block[end - size : end] for end, size in zip(itertools.accumulate(sizes), sizes)]
    else:
        buffers = [aligned_bytes(size) for size in sizes]
        for buffer in buffers:
            channel.read_into(buffer)
    return Encoded(layout, buffers)


def encode_arrays(arrays: Sequence[np.ndarray]) -> Encoded:
    """An array of strings gives two buffers: their lengths, and their content."""
    buffers = []
    for array in arrays:
        if array.dtype == object:
            strings = array.reshape(-1).tolist()
            buffers.append(np.fromiter(map(len, strings), np.int64, len(strings)).view(np.uint8))
            buffers.append(np.frombuffer(b"".join(strings), np.uint8))
        else:
            buffers.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
    return Encoded(Layout(list(map(len, buffers)), [array.shape for array in arrays]), buffers)


def decode_arrays(encoded: Encoded, dtypes: Sequence[Any]) -> list[np.ndarray]:
    remaining = iter(map(compression.expanded, encoded.buffers, encoded.layout.lengths))
    arrays = []
    for dtype, shape in zip(dtypes, encoded.layout.shapes):
        if np.dtype(dtype) == object:
            ends = np.cumsum(next(remaining).view(np.int64)).tolist()
            content = next(remaining).tobytes()
            array = np.empty(len(ends), object)
            array[:] = [content[start:end] for start, end in zip([0, *ends], ends)]
        else:
            array = next(remaining).view(dtype)
        arrays.append(array.reshape(shape))
    return arrays


class Gathered(bytearray):
    """Stands in a pickle for one buffer, which is sent from several `parts` and arrives whole."""

    parts: list[np.ndarray]


class Frozen:
    """A value that was encoded earlier than the message around it. It arrives as that value."""

    def __init__(self, encoded: Encoded, is_copied: bool) -> None:
        """Unless it `is_copied`, its large arrays must stay as they are until it has been sent."""
        self.size_bytes = encoded.size_bytes
        self._data, *apart = encoded.buffers
        self._apart = [Gathered() for _ in apart]
        for gathered, buffer in zip(self._apart, apart):
            gathered.parts = list(map(np.array if is_copied else np.asarray, parts_of(buffer)))

    def __reduce__(self) -> Any:
        return _load, (self._data, *map(pickle.PickleBuffer, self._apart))


class ObjectCodec:
    """Any Python object. Code that both sides have goes by its name, and other code by value."""

    def encode(self, value: Any) -> Encoded:
        file = io.BytesIO()
        apart: list[Any] = []

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            raw = buffer.raw()
            if isinstance(raw.obj, Gathered):
                apart.append(raw.obj.parts)
                return False
            if raw.nbytes < SMALL_BYTES:
                return True
            apart.append(raw)
            return False

        _DataPickler(file, protocol=5, buffer_callback=stays_inside).dump(value)
        buffers = [file.getvalue(), *apart]
        lengths = [sum(part.nbytes for part in parts_of(buffer)) for buffer in buffers]
        return Encoded(Layout(lengths, digest=hashlib.sha256(buffers[0]).hexdigest()), buffers)

    def decode(self, encoded: Encoded) -> Any:
        """Raises ProtocolError unless the pickle is the one that was signed."""
        data, *apart = encoded.buffers
        if hashlib.sha256(data).hexdigest() != encoded.layout.digest:
            raise ProtocolError("a pickle does not match its signature")
        return _load(data, *apart)


def dumps(value: Any) -> bytes:
    """As one piece, for pickle.loads."""
    _DataPickler(file := io.BytesIO(), protocol=5).dump(value)
    return file.getvalue()


def _load(data: Any, *apart: Any) -> Any:
    return pickle.loads(data, buffers=apart)


class _DataPickler(cloudpickle.Pickler):
    """Applies REDUCERS, and names the user's code, which cloudpickle would send by value."""

    def reducer_override(self, obj: Any) -> Any:
        if (kind := type(obj)) in REDUCERS:
            return REDUCERS[kind](obj)
        if not (kind is types.FunctionType or issubclass(kind, type)):
            return NotImplemented
        if class_ids.named_like(obj) is obj:
            return NotImplemented
        if kind is not types.FunctionType and class_ids.is_shared(obj):
            return class_ids.find, (class_ids.origin(obj), obj.__qualname__)
        return super().reducer_override(obj)


def _reduce_array(array: np.ndarray) -> Any:
    """It arrives writeable, as it does from torch's workers."""
    return NotImplemented if array.flags.writeable else array.copy("K").__reduce_ex__(5)


REDUCERS[np.ndarray] = _reduce_array
