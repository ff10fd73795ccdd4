"""Requests and pieces on a channel: a pickle, then its large arrays, which are not copied.

The pickle's digest is in the channel's signed header. The arrays are only ever read as numbers.
"""

from __future__ import annotations

import dataclasses
import hashlib
import io
import pickle
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from dsrun.net.aligned import aligned_bytes
from dsrun.net.channel import Channel, parts_of

_APART_BYTES = 32 * 1024  # Below this, a copy is cheaper than a system call on each side.


class Parcel(NamedTuple):
    digest: str
    buffers: list[Any]

    @property
    def size_bytes(self) -> int:
        return sum(part.nbytes for buffer in self.buffers for part in parts_of(buffer))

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


@dataclasses.dataclass(eq=False)
class Stack:
    """Plain, flat tensors of one shape and type. They arrive as `torch.stack(tensors)`."""

    tensors: list[Any]


class _Parts(bytearray):
    """Stands in the pickle for the one buffer that `parts` are on arrival."""

    parts: list[np.ndarray]


class Packer:
    """`classes` are those that both sides have. The user's own can't be found by name."""

    def __init__(self, classes: Sequence[type]) -> None:
        self._classes = classes
        self._numbers = {id(cls): number for number, cls in enumerate(classes)}

    def pack(self, value: Any) -> Parcel:
        file = io.BytesIO()
        apart: list[Any] = []

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            raw = buffer.raw()
            if isinstance(raw.obj, _Parts):
                apart.append(raw.obj.parts)
                return False
            if raw.nbytes < _APART_BYTES:
                return True
            apart.append(raw)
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
        if type(obj) is Stack:
            return _reduce_stack(obj.tensors)
        if type(obj) is getattr(sys.modules.get("torch"), "Tensor", None) and is_plain(obj):
            return _reduce_tensor(obj)
        return super().reducer_override(obj)


class _Unpickler(pickle.Unpickler):
    classes: Sequence[type]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.classes.__getitem__ if found is _shared_class else found


def _shared_class(number: int) -> type:
    raise pickle.UnpicklingError(f"only a Packer knows class {number}")


def is_plain(tensor: Any) -> bool:
    special = tensor.is_quantized or tensor.is_nested or tensor.requires_grad or vars(tensor)
    return tensor.is_cpu and tensor.layout == sys.modules["torch"].strided and not special


def is_flat(tensor: Any) -> bool:
    """Whether its memory is its values, in their order."""
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def _reduce_stack(tensors: list[Any]) -> Any:
    torch, raw = sys.modules["torch"], _Parts()
    # Unlike numpy(), this leaves the dataset free to resize a tensor that it keeps.
    raw.parts = [np.from_dlpack(_bytes_of(tensor)) for tensor in tensors]
    like = torch.empty(len(tensors), *tensors[0].shape, dtype=tensors[0].dtype, device="meta")
    return _reduction(raw, like)


def _reduce_tensor(tensor: Any) -> Any:
    """torch's own way copies the whole storage three times, however small a part is in view."""
    if not is_flat(tensor):
        tensor = tensor.clone()  # Unlike contiguous(), this keeps a layout such as channels_last.
    return _reduction(_bytes_of(tensor).numpy(), tensor)


def _bytes_of(tensor: Any) -> Any:
    return tensor.as_strided([tensor.numel()], [1]).view(sys.modules["torch"].uint8)


def _reduction(raw: Any, like: Any) -> Any:
    dtype = str(like.dtype).removeprefix("torch.")
    return _tensor, (pickle.PickleBuffer(raw), dtype, tuple(like.shape), like.stride())


def _tensor(raw: Any, dtype: str, shape: tuple[int, ...], stride: tuple[int, ...]) -> Any:
    import torch

    if len(raw) == 0:
        return torch.empty_strided(shape, stride, dtype=getattr(torch, dtype), device="cpu")
    flat = torch.frombuffer(raw, dtype=getattr(torch, dtype))
    # detach() hides that this is a view, on which torch forbids some operations.
    return (flat.clone() if len(raw) < _APART_BYTES else flat).as_strided(shape, stride).detach()
