"""Reads a user's dataset as a graph, and keeps that graph small enough to send.

`read_graph` refuses a dataset that no worker could run. The graph is sent anew for each epoch, so
`extract_constants` takes its large constants out. Those travel once, and workers keep them.
"""

from __future__ import annotations

import dataclasses
import weakref

import tensorflow as tf

from dsrun.errors import PipelineError
from dsrun.frameworks.tensorflow import private
from dsrun.frameworks.tensorflow.graph import stages, tensors
from dsrun.frameworks.tensorflow.graph.nodes import Library, Node, const, parse, rewrite
from dsrun.frameworks.tensorflow.graph.transfer import check_no_datasets
from dsrun.frameworks.tensorflow.plan.common.operations import (
    Kind,
    is_a,
    is_dataset,
    kind_of,
    sources_of,
)
from dsrun.frameworks.tensorflow.runner.common import graph_resources
from dsrun.net.messages.data import ConstantValue

GRAPH_LIMIT_BYTES = 2**31 - 1  # Protobuf's.

_LARGE_BYTES = 16 * 1024
# The results of `large`, for as long as each node lives.
_known: weakref.WeakKeyDictionary[Node, Constant | None] = weakref.WeakKeyDictionary()


def read_graph(dataset: tf.data.Dataset) -> tuple[Node, Library]:
    """The dataset's last node and its graph functions. Raises PipelineError if it can't be sent."""
    if not isinstance(dataset, tf.data.Dataset):
        raise PipelineError(f"Expected a tf.data.Dataset, not a {type(dataset).__name__}.")
    if not tf.executing_eagerly():
        raise PipelineError(
            "dsrun can't look at a dataset inside a tf.function or a graph. Call it eagerly, and "
            "pass the dataset that it returns to the function."
        )
    check_no_datasets(dataset.element_spec, "The elements of this dataset")
    size = _embedded_bytes(dataset)
    try:
        serialized = private.serialized_graph(dataset) if size <= GRAPH_LIMIT_BYTES else b""
    except tf.errors.OpError as error:
        raise PipelineError(
            f"TensorFlow can't serialize this pipeline: {_cause(error)} "
            "Apply the operation that it names after send_to_data_service."
        ) from error
    if not serialized:
        raise PipelineError(
            f"This pipeline holds {size / 1e9:.2f} GB ({size:,} bytes) of in-memory data, and a "
            "TensorFlow graph can't exceed 2 GB. Write the data to files that the workers can "
            "read, for example with dataset.save(path), and load it from there."
        )
    root, library = parse(serialized)
    for node in (node for function in library.values() for node in function.node_def):
        # tf.py_function pins its node to a host, with no device. When TensorFlow serializes the
        # graph it strips the host, and what is left is a device name that it refuses to load.
        if node.device.startswith("/device::"):
            node.device = ""
    return _with_sound_shapes(root), library


def _with_sound_shapes(root: Node) -> Node:
    """Marks shapes as unknown where TensorFlow has declared wrong ones.

    It declares scalars for a concatenate of datasets whose ranks are unknown or unequal. The
    operations after that inherit the mistake, up to one such as map, whose shapes come from its
    function.
    """
    unsound: set[Node] = set()

    def change(node: Node) -> Node:
        if not is_dataset(node) or {"f", "reduce_func"} & node.attrs.keys():
            return node
        sources = sources_of(node) if kind_of(node.op) is not Kind.SOURCE else []
        is_unsound = any(source in unsound for source in sources)
        if is_a(node, "Concatenate") and all("output_shapes" in s.attrs for s in sources):
            ranks = [[spec.shape.rank for spec in source.specs] for source in sources]
            is_unsound |= ranks[0] != ranks[1] or None in ranks[0]
        if is_unsound:
            node = node.with_attrs(output_shapes=[tf.TensorShape(None)] * len(node.specs))
            unsound.add(node)
        return node

    return rewrite(root, change)


def _cause(error: tf.errors.OpError) -> str:
    """TensorFlow's message as a sentence, without the names of its nodes."""
    return error.message.rpartition("}} ")[2].partition(" [Op:")[0].rstrip(". ") + "."


def _embedded_bytes(dataset: tf.data.Dataset) -> int:
    """The size of the in-memory data that the dataset's graph would hold."""
    size = 0
    for stage in private.stages_of(dataset):
        for tensor in private.embedded_tensors(stage):
            if tensor.dtype == tf.string:
                size += int(tf.reduce_sum(tf.cast(tf.strings.length(tensor), tf.int64)))
            elif tensor.dtype not in (tf.variant, tf.resource):
                size += tensor.shape.num_elements() * tensor.dtype.size
    return size


@dataclasses.dataclass(frozen=True)
class Constant:
    """A large constant that travels apart from its graph.

    `content` is the numbers' own bytes, or for other types a serialized tensor.
    """

    name: str  # A digest of its content, type and shape.
    type: int  # TensorFlow's number for its dtype.
    shape: list[int]
    content: bytes = dataclasses.field(repr=False)

    @property
    def value(self) -> ConstantValue:
        """The message that describes it to a worker, and is followed by its content."""
        return ConstantValue(self.type, self.shape, len(self.content))


def extract_constants(root: Node) -> tuple[Node, dict[str, Constant]]:
    """Replaces each large constant by a Python callback that fetches it, by name, on the worker.

    Returns the new graph, and those constants by their names.
    """
    stored = {}

    def change(node: Node) -> Node:
        if not (constant := large(node)):
            return node
        stored[constant.name] = constant
        dtype = tf.as_dtype(constant.type)
        fetched = stages.callback(
            graph_resources.CONSTANT,
            [(const(constant.name, tf.string), tf.string)],
            [tensors.carrier(dtype)],
        )
        return tensors.restored(fetched, dtype)

    return rewrite(root, change), stored


def large(node: Node) -> Constant | None:
    """The node as a Constant if it is a large one, or else None. The result is cached."""
    if node.op == "Const" and node not in _known:
        _known[node] = _if_large(node)
    return _known.get(node)


def _if_large(node: Node) -> Constant | None:
    """Copies and digests a Const node's value, if that has at least _LARGE_BYTES."""
    tensor = node.attrs["value"].tensor
    if tensors.is_plain(tf.as_dtype(tensor.dtype)):
        content = tensor.tensor_content  # Empty where one value stands for all.
    else:
        content = tensor.SerializeToString(deterministic=True)
    if len(content) < _LARGE_BYTES:
        return None
    shape = [axis.size for axis in tensor.tensor_shape.dim]
    name = graph_resources.constant_name(content, tensor.dtype, shape)
    return Constant(name, tensor.dtype, shape, content)
