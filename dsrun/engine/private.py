"""Every private TensorFlow name that dsrun uses. tests/engine covers each on both end releases."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.core.framework import function_pb2, tensor_pb2
from tensorflow.core.protobuf import service_config_pb2 as service_config_pb2
from tensorflow.python.data.ops import iterator_ops
from tensorflow.python.framework import errors_impl, op_def_registry
from tensorflow.python.ops import script_ops

FunctionDef = function_pb2.FunctionDef
TensorProto = tensor_pb2.TensorProto
OwnedIterator = iterator_ops.OwnedIterator
error_class = errors_impl.exception_type_from_error_code

_callbacks: dict[str, Callable[..., Any]] = {}


def register_callback(token: str, callback: Callable[..., Any]) -> None:
    """Make `callback` what a PyFunc node with this token runs in this process."""
    _callbacks[token] = callback  # TensorFlow's registry holds only weak references.
    script_ops._py_funcs._funcs[token] = callback


def port_of(server: Any) -> int:
    """The port that a dispatcher or a worker listens on."""
    return int(server._address.rpartition(":")[2])


def op_definition(op: str) -> Any:
    """The OpDef of a registered operation, or None."""
    return op_def_registry.get(op)


def serialized_graph(dataset: tf.data.Dataset) -> bytes:
    """The dataset as a GraphDef. It is empty where the graph exceeds protobuf's limit."""
    graph = dataset._as_serialized_graph(
        strip_device_assignment=True,
        external_state_policy=tf.data.experimental.ExternalStatePolicy.IGNORE,
    )
    return graph.numpy()


def inputs_of(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    return list(dataset._inputs())


def embedded_tensors(dataset: tf.data.Dataset) -> Iterator[tf.Tensor]:
    """The values that one stage holds: its slices, and what its functions capture."""
    yield from tf.nest.flatten(getattr(dataset, "_tensors", []))
    for function in dataset._functions():
        yield from function.function.captured_inputs


def drawn_seeds(probe: tf.data.Dataset) -> tuple[int, int]:
    """The seeds of a shuffle, which TensorFlow reveals only in an iterator's checkpoint."""
    iterator = iter(probe)
    state = tf.raw_ops.SerializeIterator(resource_handle=iterator._iterator_resource)
    found = {}
    for entry in TensorProto.FromString(tf.io.serialize_tensor(state).numpy()).variant_val:
        name = entry.metadata.rpartition(b"@@")[2]
        if name in (b"seed", b"seed2"):
            packed = tf.io.parse_tensor(entry.tensors[0].SerializeToString(), tf.variant)
            (value,) = tf.raw_ops.UncompressElement(
                compressed=packed, output_types=[tf.int64], output_shapes=[[]]
            )
            found[name] = int(value)
    return found[b"seed"], found[b"seed2"]
