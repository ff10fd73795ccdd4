"""Requests and pieces on a channel: a pickle, then its large arrays, which are not copied.

The pickle's digest is in the channel's signed header. The arrays are only ever read as numbers.
"""

from __future__ import annotations

import hashlib
import io
import pickle
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import cloudpickle

from dsrun.engine.aligned import aligned_bytes
from dsrun.protocol.channel import Channel

_APART_BYTES = 32 * 1024  # Below this, a copy is cheaper than a system call on each side.


class Parcel(NamedTuple):
    digest: str
    buffers: list[Any]

    @property
    def size_bytes(self) -> int:
        return sum(memoryview(buffer).nbytes for buffer in self.buffers)

    def send(self, channel: Channel, message: dict[str, Any]) -> None:
        channel.send({**message, "digest": self.digest}, self.buffers)

    @staticmethod
    def receive(channel: Channel, message: dict[str, Any]) -> Parcel:
        """What follows `message`. Raises OSError unless the pickle is the one that was signed."""
        first, *others = message["sizes"]
        buffers: list[Any] = [channel.read(first)]
        if hashlib.sha256(buffers[0]).hexdigest() != message["digest"]:
            raise ConnectionError("a pickle does not match its signature")
        for size in others:
            buffers.append(aligned_bytes(size))
            channel.read_into(buffers[-1])
        return Parcel(message["digest"], buffers)


class Packer:
    """`classes` are those that both sides have. The user's own can't be found by name."""

    def __init__(self, classes: Sequence[type]) -> None:
        self._classes = classes
        self._numbers = {id(cls): number for number, cls in enumerate(classes)}

    def pack(self, value: Any) -> Parcel:
        file, apart = io.BytesIO(), []

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes < _APART_BYTES:
                return True
            apart.append(buffer.raw())
            return False

        pickler = _Pickler(file, protocol=5, buffer_callback=stays_inside)
        pickler.numbers = self._numbers
        pickler.dump(value)
        data = file.getvalue()
        return Parcel(hashlib.sha256(data).hexdigest(), [data, *apart])

    def unpack(self, parcel: Parcel) -> Any:
        unpickler = _Unpickler(io.BytesIO(parcel.buffers[0]), buffers=parcel.buffers[1:])
        unpickler.classes = self._classes
        return unpickler.load()


class _Pickler(cloudpickle.Pickler):
    numbers: dict[int, int]

    def reducer_override(self, obj: Any) -> Any:
        if id(obj) in self.numbers:
            return _shared_class, (self.numbers[id(obj)],)
        if type(obj) is getattr(sys.modules.get("torch"), "Tensor", None) and _is_plain(obj):
            return _reduce_tensor(obj)
        return super().reducer_override(obj)


class _Unpickler(pickle.Unpickler):
    classes: Sequence[type]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.classes.__getitem__ if found is _shared_class else found


def _shared_class(number: int) -> type:
    raise pickle.UnpicklingError(f"only a Packer knows class {number}")


def _is_plain(tensor: Any) -> bool:
    special = tensor.is_quantized or tensor.is_nested or tensor.requires_grad or vars(tensor)
    return tensor.is_cpu and tensor.layout == sys.modules["torch"].strided and not special


def _reduce_tensor(tensor: Any) -> Any:
    """torch's own way copies the whole storage three times, however small a part is in view."""
    torch = sys.modules["torch"]
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        tensor = tensor.clone()  # Unlike contiguous(), this keeps a layout such as channels_last.
    raw = tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy()
    dtype = str(tensor.dtype).removeprefix("torch.")
    return _tensor, (pickle.PickleBuffer(raw), dtype, tuple(tensor.shape), tensor.stride())


def _tensor(raw: Any, dtype: str, shape: tuple[int, ...], stride: tuple[int, ...]) -> Any:
    import torch

    if len(raw) == 0:
        return torch.empty_strided(shape, stride, dtype=getattr(torch, dtype), device="cpu")
    flat = torch.frombuffer(raw, dtype=getattr(torch, dtype))
    # detach() hides that this is a view, on which torch forbids some operations.
    return (flat.clone() if len(raw) < _APART_BYTES else flat).as_strided(shape, stride).detach()
