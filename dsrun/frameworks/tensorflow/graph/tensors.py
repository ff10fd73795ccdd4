"""Tensors that pass through Python on their way into a graph.

Numbers pass as arrays. Strings and variants (ragged and sparse values) pass as serialized tensors,
which the graph parses: NumPy can't hold a variant, and would box every string.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from dsrun.frameworks.tensorflow.graph.nodes import Node, make

Conversion = Callable[[Node, tf.DType], Node]


def is_plain(dtype: tf.DType) -> bool:
    """Whether it is a type of numbers or booleans, which NumPy holds as they are."""
    return dtype.is_floating or dtype.is_integer or dtype.is_complex or dtype.is_bool


def is_seen(dtype: tf.DType) -> bool:
    """Whether a tensor of this type can be passed to a Python callback as an argument."""
    return dtype == tf.string or (is_plain(dtype) and dtype != tf.bfloat16)


def carrier(dtype: tf.DType) -> tf.DType:
    """The type that a Python callback returns for a tensor of this type."""
    return dtype if is_plain(dtype) else tf.string


def serialized(tensor: Node, dtype: tf.DType) -> Node:
    """A node that turns the tensor into a scalar string."""
    if dtype.is_quantized:
        tensor, dtype = make("Bitcast", tensor, T=dtype, type=_bits(dtype)), _bits(dtype)
    return make("SerializeTensor", tensor, T=dtype)


def parsed(carried: Node, dtype: tf.DType) -> Node:
    """The reverse of `serialized`."""
    if dtype.is_quantized:
        return make("Bitcast", parsed(carried, _bits(dtype)), T=_bits(dtype), type=dtype)
    return make("ParseTensor", carried, out_type=dtype)


def _bits(quantized: tf.DType) -> tf.DType:
    """The integer type with the same bits, since TensorFlow can't serialize quantized types."""
    return tf.as_dtype(quantized.name.removeprefix("q"))


def restored(carried: Node, dtype: tf.DType) -> Node:
    """Turns what a callback has returned, as the `carrier` type, into a tensor of `dtype`."""
    return carried if is_plain(dtype) else make("ParseTensor", carried, out_type=dtype)


def boxed(data: bytes) -> np.ndarray:
    """Bytes as a scalar array of objects. NumPy's string type would cut off trailing zeros."""
    return np.array(data, dtype=object)
