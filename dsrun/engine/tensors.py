"""Tensors that pass through Python on their way into a graph.

Numbers pass as arrays. Strings and variants (ragged and sparse values) pass as serialized tensors,
which the graph parses: NumPy can't hold a variant, and would box every string.
"""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from dsrun.engine.graph import Node, make
from dsrun.engine.private import TensorProto

# TensorFlow adopts an array without a copy only where it starts at a multiple of this.
_ALIGNMENT = 64


def is_plain(dtype: tf.DType) -> bool:
    return dtype.is_floating or dtype.is_integer or dtype.is_complex or dtype.is_bool


def carrier(dtype: tf.DType) -> tf.DType:
    """The type that a Python callback returns for a tensor of this type."""
    return dtype if is_plain(dtype) else tf.string


def restored(carried: Node, dtype: tf.DType) -> Node:
    return carried if is_plain(dtype) else make("ParseTensor", carried, out_type=dtype)


def boxed(data: bytes) -> np.ndarray:
    """Bytes as a scalar. NumPy's own string type would cut off trailing zero bytes."""
    return np.array(data, dtype=object)


def to_carrier(serialized: bytes, dtype: tf.DType) -> np.ndarray:
    """Workers always send a tensor's values packed, so they need no conversion."""
    if is_plain(dtype):
        proto = TensorProto.FromString(serialized)
        shape = [dim.size for dim in proto.tensor_shape.dim]
        return np.frombuffer(proto.tensor_content, dtype.as_numpy_dtype).reshape(shape)
    return boxed(serialized)


def aligned_bytes(size: int) -> np.ndarray:
    block = np.empty(size + _ALIGNMENT, np.uint8)
    start = -block.ctypes.data % _ALIGNMENT
    return block[start : start + size]


def aligned_copy(array: np.ndarray) -> np.ndarray:
    copy = aligned_bytes(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
