"""Runs a dataset graph in this process, without a tf.data.Dataset object around it.

`build` and `ArrayIterator` read the graph's elements as NumPy arrays. `drawn_seeds` finds the seeds
that TensorFlow picked for a shuffle which was given none. A `Node` is one operation of a graph,
together with all that it reads (see graph.nodes).
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from dsrun.frameworks.tensorflow import private
from dsrun.frameworks.tensorflow.graph.nodes import AttrValue, Node, emit, make, signature
from dsrun.frameworks.tensorflow.private import TensorProto

_raw = tf.raw_ops

# The bytes of a serialized variant are a length and then a message. This is the protobuf tag of
# TensorProto's field `variant_val`, so with it in front those bytes parse as a TensorProto.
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
    """Adds options to the dataset that keep TensorFlow from rewriting or tuning it."""
    options = AttrValue(s=_PLAIN)
    return make("OptionsDataset", dataset, serialized_options=options, **signature(dataset.specs))


def build(graph: bytes) -> tf.Tensor:
    """The dataset of a serialized graph, as a variant tensor on this process's CPU."""
    with tf.device(private.local_cpu()):
        return _raw.DatasetFromGraph(graph_def=graph)


class ArrayIterator:
    """Reads a dataset once, and gives each element as a list of NumPy arrays.

    It asks for optional values, since a plain iterator ends with an error that TensorFlow logs.
    """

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
    """The two seeds that TensorFlow picked for the dataset's only shuffle.

    Only an iterator's checkpoint reveals them. So this makes an iterator, serializes it, and looks
    for the entry that has the keys "seed" and "seed2". An entry's metadata lists its keys, joined
    by "@@", and its tensor holds their values in compressed form.
    """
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
