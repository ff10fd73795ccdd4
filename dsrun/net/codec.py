"""Data as it crosses a channel: a layout and buffers. Large arrays are never copied.

Arrays travel as their bytes. Any other object is a pickle followed by its large arrays. The
pickle's digest is in the signed message, and the arrays are only ever read as numbers.
"""

from __future__ import annotations

import functools
import hashlib
import io
import itertools
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import cloudpickle
import numpy as np

from dsrun.net import compression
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

    @property
    def classes(self) -> Sequence[Any]: ...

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
        return _thawed, (self._data, *map(pickle.PickleBuffer, self._apart))


class ObjectCodec:
    """`classes` are those that both sides have. The user's own can't be found by name."""

    def __init__(self, classes: Sequence[type]) -> None:
        self.classes = classes
        self._numbers = {id(cls): number for number, cls in enumerate(classes)}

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

        pickler = _DataPickler(file, protocol=5, buffer_callback=stays_inside)
        pickler.numbers = self._numbers
        pickler.dump(value)
        buffers = [file.getvalue(), *apart]
        lengths = [sum(part.nbytes for part in parts_of(buffer)) for buffer in buffers]
        return Encoded(Layout(lengths, digest=hashlib.sha256(buffers[0]).hexdigest()), buffers)

    def decode(self, encoded: Encoded) -> Any:
        """Raises ProtocolError unless the pickle is the one that was signed."""
        data, *apart = encoded.buffers
        if hashlib.sha256(data).hexdigest() != encoded.layout.digest:
            raise ProtocolError("a pickle does not match its signature")
        return _load(self.classes, data, *apart)


def _load(classes: Sequence[type], data: Any, *apart: Any) -> Any:
    unpickler = _DataUnpickler(io.BytesIO(data), buffers=apart)
    unpickler.classes = classes
    return unpickler.load()


class _DataPickler(cloudpickle.Pickler):
    """Writes the classes that both sides have as their numbers, and applies REDUCERS."""

    numbers: dict[int, int]

    def reducer_override(self, obj: Any) -> Any:
        if id(obj) in self.numbers:
            return _shared_class, (self.numbers[id(obj)],)
        if type(obj) in REDUCERS and (reduced := REDUCERS[type(obj)](obj)) is not NotImplemented:
            return reduced
        return super().reducer_override(obj)


class _DataUnpickler(pickle.Unpickler):
    """Turns those numbers back into this side's classes."""

    classes: Sequence[type]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if found is _thawed:
            return functools.partial(_load, self.classes)
        return self.classes.__getitem__ if found is _shared_class else found


def _shared_class(number: int) -> type:
    raise pickle.UnpicklingError(f"only an ObjectCodec knows class {number}")


def _thawed(*_: Any) -> Any:
    raise pickle.UnpicklingError("only an ObjectCodec can read a frozen value")
