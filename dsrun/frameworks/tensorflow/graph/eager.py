"""Runs a dataset graph in this process, without a tf.data.Dataset object around it.

It reads the graph's elements as arrays, and the seeds that an unseeded shuffle picked, which only
an iterator's checkpoint reveals.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from dsrun.frameworks.tensorflow import private
from dsrun.frameworks.tensorflow.graph.nodes import AttrValue, Node, emit, make, signature
from dsrun.frameworks.tensorflow.private import TensorProto

_raw = tf.raw_ops

# A serialized variant is a length and a message. Behind this tag it reads as `variant_val`.
_VARIANT_FIELD = b"\x7a"


def _plain_options() -> bytes:
    """Serialized dataset options that turn off autotuning and all graph rewrites.

    The tuner's thread and the rewrites would cost more than a short iterator's work.
    """
    options = private.DatasetOptions(deterministic=True, autotune_options={"enabled": False})
    rewrites = options.optimization_options
    for field in rewrites.DESCRIPTOR.fields:
        setattr(rewrites, field.name, False)
    return options.SerializeToString()


_PLAIN = _plain_options()


def as_it_is(dataset: Node) -> Node:
    """The dataset, which TensorFlow will neither rewrite nor tune."""
    options = AttrValue(s=_PLAIN)
    return make("OptionsDataset", dataset, serialized_options=options, **signature(dataset.specs))


def build(graph: bytes) -> tf.Tensor:
    """The dataset of a serialized graph, as a variant tensor on this process's CPU."""
    with tf.device(private.local_cpu()):
        return _raw.DatasetFromGraph(graph_def=graph)


class ArrayIterator:
    """One pass over a dataset. Its end is no error, which TensorFlow would log."""

    def __init__(self, dataset: tf.Tensor, types: Sequence[tf.DType]) -> None:
        self._declared = signature([tf.TensorSpec(None, dtype) for dtype in types])
        self._device = private.local_cpu()
        with tf.device(self._device):
            self._iterator = _raw.AnonymousIteratorV3(**self._declared)
            _raw.MakeIterator(dataset=dataset, iterator=self._iterator)

    def next(self) -> list[np.ndarray] | None:
        """The next element's components, or None at the end."""
        with tf.device(self._device):
            found = _raw.IteratorGetNextAsOptional(iterator=self._iterator, **self._declared)
            if not _raw.OptionalHasValue(optional=found):
                return None
            values = _raw.OptionalGetValue(optional=found, **self._declared)
            return list(map(private.as_array, values))


def drawn_seeds(dataset: Node) -> tuple[int, int]:
    """The two seeds that TensorFlow picked for the dataset's only shuffle."""
    with tf.device("CPU"):
        variant = _raw.DatasetFromGraph(graph_def=emit(dataset, {}).SerializeToString())
        iterator = _raw.AnonymousIteratorV3(**signature(dataset.specs))
        _raw.MakeIterator(dataset=variant, iterator=iterator)
        for state in tf.unstack(_raw.SerializeIterator(resource_handle=iterator)):
            content = TensorProto.FromString(tf.io.serialize_tensor(state).numpy()).tensor_content
            (entry,) = TensorProto.FromString(_VARIANT_FIELD + content).variant_val
            names = entry.metadata.split(b"@@")[1:]
            if b"seed2" in names:
                values = _raw.UncompressElement(
                    compressed=tf.io.parse_tensor(entry.tensors[0].SerializeToString(), tf.variant),
                    **signature([tf.TensorSpec([], tf.int64)] * len(names)),
                )
                return int(values[names.index(b"seed")]), int(values[names.index(b"seed2")])
    raise AssertionError("This TensorFlow release keeps no seeds in its checkpoints.")
