"""Converts a tf.data pipeline's elements to torch's tensors, without a copy where it can.

It imports TensorFlow, so it is itself imported only once a ServiceDataset is made.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
import torch

from dsrun.errors import PipelineError
from dsrun.frameworks.pytorch.trainer import element_relay
from dsrun.frameworks.tensorflow.private import serialized_graph

_FLOATS = {"bfloat16", "float16", "float32", "float64", "complex64", "complex128"}
_SHARES_MEMORY = {*_FLOATS, "int8", "int16", "int32", "int64", "uint8"}
# Older releases of torch have no such types, and newer ones have few operations for them.
_WIDENED = {"uint16": np.int32, "uint32": np.int64}
_KNOWN = {*_SHARES_MEMORY, *_WIDENED, "uint64", "bool", "string"}
_SPECS = (tf.TensorSpec, tf.RaggedTensorSpec, tf.SparseTensorSpec)


def check_convertible(dataset: Any) -> None:
    """Raises PipelineError unless this is a tf.data.Dataset whose elements torch can hold."""
    if not isinstance(dataset, tf.data.Dataset):
        raise PipelineError(
            f"ServiceDataset takes a tf.data.Dataset, not a {type(dataset).__name__}."
        )
    for spec in tf.nest.flatten(dataset.element_spec):
        is_none = spec.value_type.__name__ == "NoneTensor"
        if not is_none and not (isinstance(spec, _SPECS) and spec.dtype.name in _KNOWN):
            raise PipelineError(
                f"torch has no type for {spec}. Turn it into a tensor of numbers or strings with "
                "map() at the end of the pipeline."
            )


def elements(dataset: tf.data.Dataset, *, is_read_ahead: bool = False) -> Iterator[Any]:
    """Yields one epoch of a dataset that was sent to the service, converted.

    `is_read_ahead` tells the dataset that these go to a DataLoader's worker, so that it does not
    know how many the training loop has consumed.
    """
    cached, iterator = _has_cache(dataset), iter(dataset)
    if is_read_ahead:
        # iter() has just marked this pass as read by the training loop itself. That is taken back.
        dataset.feed.is_next_direct = False
    for element in iterator:
        yield tf.nest.map_structure(_copied if cached else converted, element)


def _has_cache(dataset: tf.data.Dataset) -> bool:
    """Whether the trainer's part of the pipeline has a cache(), whose elements must be copied.

    A cache hands out the same memory again, and torch code works in place.
    """
    graph = tf.compat.v1.GraphDef.FromString(serialized_graph(dataset))
    return any(node.op.startswith("CacheDataset") for node in graph.node)


def _copied(value: Any) -> Any:
    return copy.deepcopy(converted(value))


def converted(value: Any) -> Any:
    """Converts one tensor. A ragged one becomes a list of rows, and strings become bytes."""
    if value is None:
        return None
    if isinstance(value, tf.RaggedTensor):
        lengths = np.diff(value.row_splits.numpy()).tolist()
        return element_relay.split_rows(converted(value.values), lengths)
    if isinstance(value, tf.SparseTensor):
        indices, values = _dense(value.indices).T, _dense(value.values)
        shape = value.dense_shape.numpy().tolist()
        if value.dtype == tf.string:
            return indices, values, shape
        # Unchecked, an index outside the shape would crash the trainer.
        return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)
    return _dense(value)


def _dense(tensor: tf.Tensor) -> Any:
    """Converts a dense tensor, sharing its memory where torch has the same type.

    Strings become bytes, or nested lists of bytes. Unsigned types that torch may lack become signed
    ones, and a uint64 that does not fit raises PipelineError.
    """
    name = tensor.dtype.name
    if name in _SHARES_MEMORY:
        if 0 in tensor.shape:  # It has no memory to share.
            return torch.empty(tuple(tensor.shape), dtype=getattr(torch, name))
        return torch.from_dlpack(tf.experimental.dlpack.to_dlpack(tensor))
    if name == "string":
        strings = tensor.numpy()
        return strings if isinstance(strings, bytes) else strings.tolist()
    # Bools are copied too: releases of the two frameworks differ on their DLPack type.
    array = np.array(tensor, _WIDENED.get(name))
    if name == "uint64" and not hasattr(torch, name):
        if (array >> np.uint64(63)).any():
            raise PipelineError(
                f"torch {torch.__version__} has no uint64, and {array.max()} does not fit int64. "
                "Apply tf.bitcast(value, tf.int64) in the pipeline, or use torch 2.3 or later."
            )
        array = array.view(np.int64)
    return torch.from_numpy(array)
