"""Reads a graph's elements as arrays, in this process's eager context."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from dsrun.frameworks.tensorflow import private
from dsrun.frameworks.tensorflow.graph.nodes import AttrValue, Node, make, signature

_raw = tf.raw_ops


def _plain_options() -> bytes:
    """A tuner's thread and a graph's rewrites would cost more than a short iterator's work."""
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
        with tf.device(self._device):
            found = _raw.IteratorGetNextAsOptional(iterator=self._iterator, **self._declared)
            if not _raw.OptionalHasValue(optional=found):
                return None
            return list(
                map(private.as_array, _raw.OptionalGetValue(optional=found, **self._declared))
            )
