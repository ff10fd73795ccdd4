"""Encodes arrays and Python objects for a channel (a connection between a trainer and a worker).

A value becomes a *layout* and some buffers. The layout goes in a signed message, and says how to
read the buffers, which follow that message unsigned.

Arrays travel as their bytes. Any other object is a pickle followed by its large arrays, which are
not copied into it. The pickle's digest is in the layout, and the arrays are only ever read as
numbers.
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
from dsrun.net.channel import SMALL_BYTES, Channel
from dsrun.net.messages import ProtocolError
from dsrun.net.messages.data import Form, Layout

# A framework adds how to pickle its own types here. A reducer may return NotImplemented.
REDUCERS: dict[type, Callable[[Any], Any]] = {}


class Encoded(NamedTuple):
    """An encoded value. Send the layout in a message, and the buffers after it."""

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
    """Receives and decompresses the buffers that follow the message with this layout."""
    sizes = channel.sizes
    # Small buffers are read in one call, and share one allocation.
    if max(sizes, default=0) < SMALL_BYTES:
        block = np.empty(sum(sizes), np.uint8)
        channel.read_into(block)
        buffers = [block[end - size : end] for end, size in zip(itertools.accumulate(sizes), sizes)]
    else:
        buffers = [aligned_bytes(size) for size in sizes]
        for buffer in buffers:
            channel.read_into(buffer)
    for number, length in enumerate(layout.lengths):
        # A buffer that is shorter than the layout says has been compressed.
        if len(buffers[number]) < length:
            buffers[number] = compression.expand(buffers[number], aligned_bytes(length))
    return Encoded(layout, buffers)


def form_of(array: np.ndarray) -> Form | None:
    """The array's type and shape, as a hint for compression.

    Returns None for an array that is too small to compress, or whose type no coding makes use of.
    The codings need floats or integers of 2, 4 or 8 bytes, in this machine's byte order.
    """
    is_wide = array.dtype.kind in "fiu" and array.itemsize in (2, 4, 8) and array.dtype.isnative
    return Form(array.dtype.str, array.shape) if is_wide and array.nbytes >= SMALL_BYTES else None


def encode_arrays(arrays: Sequence[np.ndarray]) -> Encoded:
    """Encodes arrays as their bytes. One of strings gives two buffers: lengths, and content."""
    buffers: list[Any] = []
    forms = {}
    for array in arrays:
        if array.dtype == object:
            strings = array.reshape(-1).tolist()
            buffers.append(np.fromiter(map(len, strings), np.int64, len(strings)).view(np.uint8))
            buffers.append(np.frombuffer(b"".join(strings), np.uint8))
        else:
            if form := form_of(array):
                forms[len(buffers)] = form
            buffers.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
    shapes = [array.shape for array in arrays]
    return Encoded(Layout(list(map(len, buffers)), shapes, forms=forms), buffers)


def decode_arrays(encoded: Encoded, dtypes: Sequence[Any]) -> list[np.ndarray]:
    """The reverse of `encode_arrays`. Arrays of numbers are views of the buffers."""
    remaining = iter(encoded.buffers)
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
    """Stands in a pickle for one buffer, which is sent from several `parts` and arrives whole.

    It is an empty bytearray only so that pickle.PickleBuffer accepts it.
    """

    def __init__(self, parts: Sequence[Any], form: Form | None) -> None:
        self.parts, self.form = list(parts), form

    @property
    def size_bytes(self) -> int:
        return sum(part.nbytes for part in self.parts)


def pickled(value: Any) -> tuple[bytes, list[Gathered]]:
    """Pickles a value, and returns the pickle and the large buffers that it leaves out."""
    file = io.BytesIO()
    apart: list[Gathered] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        """Tells pickle whether to keep a buffer inside, and collects the others in `apart`."""
        raw = buffer.raw()
        if isinstance(raw.obj, Gathered):
            apart.append(raw.obj)
        elif raw.nbytes >= SMALL_BYTES:
            form = form_of(raw.obj) if isinstance(raw.obj, np.ndarray) else None
            apart.append(Gathered([raw], form))
        else:
            return True
        return False

    _DataPickler(file, protocol=5, buffer_callback=stays_inside).dump(value)
    return file.getvalue(), apart


class Frozen:
    """A value that is pickled at once, and sent later inside another. It arrives as that value.

    So it can be sent as it is now, even if the user's code goes on to change it.
    """

    def __init__(self, value: Any, is_copied: bool) -> None:
        """Pickles the value, and copies its large arrays if `is_copied` is set.

        Otherwise those arrays must stay as they are until the value has been sent.
        """
        self._data, self._apart = pickled(value)
        self.size_bytes = len(self._data) + sum(each.size_bytes for each in self._apart)
        for each in self._apart if is_copied else ():
            each.parts = list(map(np.array, each.parts))

    def __reduce__(self) -> Any:
        return _load, (self._data, *map(pickle.PickleBuffer, self._apart))


class ObjectCodec:
    """Encodes any Python object.

    Code that both sides have goes by name, and other code by value.
    """

    def encode(self, value: Any) -> Encoded:
        data, apart = pickled(value)
        lengths = [len(data), *(each.size_bytes for each in apart)]
        forms = {number: each.form for number, each in enumerate(apart, 1) if each.form}
        layout = Layout(lengths, digest=hashlib.sha256(data).hexdigest(), forms=forms)
        return Encoded(layout, [data, *(each.parts for each in apart)])

    def decode(self, encoded: Encoded) -> Any:
        """Unpickles a value. Raises ProtocolError unless the pickle is the one that was signed."""
        data, *apart = encoded.buffers
        if hashlib.sha256(data).hexdigest() != encoded.layout.digest:
            raise ProtocolError("a pickle does not match its signature")
        return _load(data, *apart)


def dumps(value: Any) -> bytes:
    """Pickles a value as ObjectCodec does, but in one piece, which pickle.loads can read."""
    _DataPickler(file := io.BytesIO(), protocol=5).dump(value)
    return file.getvalue()


def _load(data: Any, *apart: Any) -> Any:
    return pickle.loads(data, buffers=apart)


class _DataPickler(cloudpickle.Pickler):
    """Applies REDUCERS, and names the user's code, which cloudpickle would send by value."""

    def reducer_override(self, obj: Any) -> Any:
        """Chooses how to pickle one object. NotImplemented leaves that to the ordinary pickle.

        A function or a class that its module has under its name goes by that name. Another class
        goes by its id if the trainer has it (see `class_ids`). All other code goes by value.
        """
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
    """Pickles a read-only array as a copy, so that it arrives writeable.

    That is how such an array arrives from the workers of torch's own DataLoader.
    """
    return NotImplemented if array.flags.writeable else array.copy("K").__reduce_ex__(5)


REDUCERS[np.ndarray] = _reduce_array
