"""Teaches dsrun's codec to send torch's tensors without a copy. Importing it registers that.

The codec pickles a batch, and sends large buffers beside the pickle. A *runner*, the process that
makes a batch, reduces each tensor to such a buffer, and the trainer rebuilds the tensor on the
memory that it was received in. A buffer's *form* is the type and shape of its numbers, which helps
to compress it.

Several runners may each make some rows of one batch. This module also tells the module `pieces`,
which joins those rows, how to handle tensors.
"""

from __future__ import annotations

import dataclasses
import pickle
from typing import Any

import numpy as np
import torch

from dsrun.client.loaders import pieces
from dsrun.frameworks.python.inheritance.memory import is_plain
from dsrun.net import codec
from dsrun.net.channel import SMALL_BYTES
from dsrun.net.messages.data import Form

_COMPRESSIBLE = {
    getattr(torch, name): name
    for name in ("float16", "float32", "float64", "int16", "int32", "int64")
}


@dataclasses.dataclass(eq=False)
class Stack:
    """Contiguous tensors of one shape and type, which arrive as `torch.stack(tensors)`."""

    tensors: list[torch.Tensor]


def is_flat(tensor: torch.Tensor) -> bool:
    """Whether a tensor's memory holds exactly its values, in their order."""
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def _reduce_stack(stack: Stack) -> Any:
    """Pickles a Stack as one tensor, whose bytes are gathered from the parts as they are sent."""
    tensors = stack.tensors
    # Unlike numpy(), DLPack leaves the dataset free to resize a tensor that it keeps.
    parts = [np.from_dlpack(_bytes_of(tensor)) for tensor in tensors]
    # A tensor on the meta device has the stacked batch's layout, and takes no memory.
    like = torch.empty(len(tensors), *tensors[0].shape, dtype=tensors[0].dtype, device="meta")
    return _reduction(codec.Gathered(parts, _form_of(like)), like)


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    """Pickles an ordinary CPU tensor as its own memory, and leaves any other to torch.

    torch's own way copies the whole storage three times, however small a part is in view.
    """
    if not is_plain(tensor):
        return NotImplemented
    if not is_flat(tensor):
        tensor = tensor.clone()  # Unlike contiguous(), this keeps a layout such as channels_last.
    raw = _bytes_of(tensor).numpy()
    form = _form_of(tensor) if len(raw) >= SMALL_BYTES else None
    return _reduction(raw.view(form.dtype).reshape(form.shape) if form else raw, tensor)


def _form_of(tensor: torch.Tensor) -> Form | None:
    """The tensor's type and its shape in memory order, or None if its type is never compressed."""
    axes = sorted(zip(tensor.stride(), tensor.shape), reverse=True)
    dtype = _COMPRESSIBLE.get(tensor.dtype)
    return Form(dtype, tuple(length for _, length in axes)) if dtype else None


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """A view of a dense tensor's memory as a row of bytes."""
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)


def _reduction(raw: Any, like: torch.Tensor) -> Any:
    """What pickle needs to rebuild, on the bytes `raw`, a tensor with the layout of `like`."""
    dtype = str(like.dtype).removeprefix("torch.")
    return _rebuild_tensor, (pickle.PickleBuffer(raw), dtype, tuple(like.shape), like.stride())


def _rebuild_tensor(
    raw: Any, dtype: str, shape: tuple[int, ...], stride: tuple[int, ...]
) -> torch.Tensor:
    """Makes a tensor on received bytes. A small one gets a copy of them."""
    if len(raw) == 0:
        return torch.empty_strided(shape, stride, dtype=getattr(torch, dtype), device="cpu")
    kind, base = getattr(torch, dtype), getattr(raw, "base", None)
    # If the bytes were received in a pinned tensor, that tensor's storage is used. torch then keeps
    # the memory from being reused during a copy to the device.
    flat = base.view(kind) if isinstance(base, torch.Tensor) else torch.frombuffer(raw, dtype=kind)
    # detach() hides that this is a view, on which torch forbids some operations.
    return (flat.clone() if len(raw) < SMALL_BYTES else flat).as_strided(shape, stride).detach()


def _address_and_strides(tensor: torch.Tensor) -> tuple[int, tuple[int, ...]]:
    """Where a tensor begins in memory, and its strides in bytes.

    It raises for any but an ordinary CPU tensor, so that the batch is made again in one piece.
    """
    if not is_plain(tensor):
        raise pieces.UnlikePiecesError
    return tensor.data_ptr(), tuple(step * tensor.element_size() for step in tensor.stride())


def _with_rows(tensor: torch.Tensor, memory: np.ndarray, rows: int) -> torch.Tensor:
    """A tensor on `memory` that is laid out like this one, but has so many rows."""
    dtype = str(tensor.dtype).removeprefix("torch.")
    return _rebuild_tensor(memory, dtype, (rows, *tensor.shape[1:]), tensor.stride())


pieces.ARRAY_KINDS[torch.Tensor] = pieces.ArrayKind(_address_and_strides, torch.cat, _with_rows)
codec.REDUCERS.update({Stack: _reduce_stack, torch.Tensor: _reduce_tensor})
