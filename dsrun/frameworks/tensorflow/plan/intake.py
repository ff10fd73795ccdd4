"""Reads a user's dataset as a graph, and refuses one that no worker could run."""

from __future__ import annotations

import tensorflow as tf

from dsrun.errors import PipelineError
from dsrun.frameworks.tensorflow import private
from dsrun.frameworks.tensorflow.graph.nodes import Library, Node, parse, rewrite
from dsrun.frameworks.tensorflow.plan.operations import Kind, is_a, is_dataset, kind_of, sources_of

GRAPH_LIMIT_BYTES = 2**31 - 1  # Protobuf's.


def read(dataset: tf.data.Dataset) -> tuple[Node, Library]:
    if not isinstance(dataset, tf.data.Dataset):
        raise PipelineError(f"Expected a tf.data.Dataset, not a {type(dataset).__name__}.")
    if not tf.executing_eagerly():
        raise PipelineError(
            "dsrun can't look at a dataset inside a tf.function or a graph. Call it eagerly, and "
            "pass the dataset that it returns to the function."
        )
    if any(isinstance(s, tf.data.DatasetSpec) for s in tf.nest.flatten(dataset.element_spec)):
        raise PipelineError(
            "The elements of this dataset are datasets, as window() makes them, and those can't "
            "cross a network. Turn them into tensors first: flat_map(lambda w: w.batch(size))."
        )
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
        # py_function names a host but no device. TensorFlow strips the host, and rejects the rest.
        if node.device.startswith("/device::"):
            node.device = ""
    return _with_sound_shapes(root), library


def _with_sound_shapes(root: Node) -> Node:
    """TensorFlow declares a scalar where it concatenates shapes of unknown or unequal rank."""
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
    return error.message.rpartition("}} ")[2].partition(" [Op:")[0].rstrip(". ") + "."


def _embedded_bytes(dataset: tf.data.Dataset) -> int:
    size = 0
    for stage in private.stages_of(dataset):
        for tensor in private.embedded_tensors(stage):
            if tensor.dtype == tf.string:
                size += int(tf.reduce_sum(tf.cast(tf.strings.length(tensor), tf.int64)))
            elif tensor.dtype not in (tf.variant, tf.resource):
                size += tensor.shape.num_elements() * tensor.dtype.size
    return size
