"""Reads the seeds that an unseeded shuffle picked, which only an iterator's checkpoint reveals."""

from __future__ import annotations

import tensorflow as tf

from dsrun.frameworks.tensorflow.graph.nodes import Node, emit, signature
from dsrun.frameworks.tensorflow.private import TensorProto

# A serialized variant is a length and a message. Behind this tag it reads as `variant_val`.
_VARIANT_FIELD = b"\x7a"


def drawn_seeds(dataset: Node) -> tuple[int, int]:
    """`dataset` must hold exactly one shuffle."""
    with tf.device("CPU"):
        variant = tf.raw_ops.DatasetFromGraph(graph_def=emit(dataset, {}).SerializeToString())
        iterator = tf.raw_ops.AnonymousIteratorV3(**signature(dataset.specs))
        tf.raw_ops.MakeIterator(dataset=variant, iterator=iterator)
        for state in tf.unstack(tf.raw_ops.SerializeIterator(resource_handle=iterator)):
            content = TensorProto.FromString(tf.io.serialize_tensor(state).numpy()).tensor_content
            (entry,) = TensorProto.FromString(_VARIANT_FIELD + content).variant_val
            names = entry.metadata.split(b"@@")[1:]
            if b"seed2" in names:
                values = tf.raw_ops.UncompressElement(
                    compressed=tf.io.parse_tensor(entry.tensors[0].SerializeToString(), tf.variant),
                    **signature([tf.TensorSpec([], tf.int64)] * len(names)),
                )
                return int(values[names.index(b"seed")]), int(values[names.index(b"seed2")])
    raise AssertionError("This TensorFlow release keeps no seeds in its checkpoints.")
