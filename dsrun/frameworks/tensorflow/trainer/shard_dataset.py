"""Gives the records of from_shards as tensors, and as a tf.data.Dataset.

A *shard* is one part of the user's data, such as a file, for which the user's `read_shard` builds a
dataset on a CPU host (see shard_runner). Each element of that, a *record*, arrives as the NumPy
values of its tensors. A *pass* is one iterator's reading of all shards.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dsrun.errors import PipelineError
from dsrun.frameworks.tensorflow.graph import tensors
from dsrun.frameworks.tensorflow.graph.transfer import Transfer
from dsrun.frameworks.tensorflow.private import TensorProto
from dsrun.frameworks.tensorflow.trainer import keras_epochs
from dsrun.frameworks.tensorflow.trainer.common.dataset import FeedDataset

Converter = Callable[[str, Any], Callable[[Any], Any]]


class RecordStructure:
    """How a shard's elements are put together from their plain tensors."""

    def __init__(self, spec: Any) -> None:
        self.parts: list[tf.TensorSpec] = tf.nest.flatten(spec, expand_composites=True)
        self.spec = spec
        self._is_plain = all(isinstance(leaf, tf.TensorSpec) for leaf in tf.nest.flatten(spec))

    def pack(self, parts: Sequence[Any]) -> Any:
        """Put flat tensors into the structure of the spec."""
        return tf.nest.pack_sequence_as(self.spec, parts, expand_composites=not self._is_plain)

    def element(self, values: Sequence[Any]) -> Any:
        """The element, of eager tensors, that a record's NumPy values stand for."""
        with tf.device("CPU"):
            return self.pack([tf.constant(v, part.dtype) for v, part in zip(values, self.parts)])


def dataset_of(open_pass: Callable[[Converter], Any], spec: Any) -> tf.data.Dataset:
    """A dataset with elements of `spec`, each of whose iterators reads one pass over the shards.

    `open_pass` begins a pass, and returns its Reader (see common/passes.py). Its argument is a
    function that takes a shard's name and element spec, and returns the function that converts that
    shard's records.
    """
    structure = RecordStructure(spec)
    feed = _ShardFeed(open_pass, structure)
    # Nothing may read ahead, because a saved state would count those records as consumed.
    flat = FeedDataset(feed, feed.transfer.specs, reads_ahead=False)
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    options.experimental_optimization.map_parallelization = False
    keras_epochs.install()
    pack = tf.autograph.experimental.do_not_convert(lambda *parts: structure.pack(parts))
    return flat.map(pack).with_options(options)


class _ShardFeed:
    """Opens a pass over the shards for each iterator of the dataset."""

    def __init__(self, open_pass: Callable[[Converter], Any], structure: RecordStructure) -> None:
        self.transfer = Transfer(tuple(structure.parts))
        self._open_pass, self._spec = open_pass, structure.spec
        self._carriers = [_carrier(part.dtype) for part in self.transfer.specs]

    def open(self) -> Any:
        return self._open_pass(self._converter)

    def _converter(self, shard: str, spec: Any) -> Callable[[Any], list[np.ndarray]]:
        """A function that turns a shard's records into the arrays that the graph takes."""
        if spec is not None:  # A shard that could not be opened has none.
            _check_spec(shard, spec, self._spec)
        return lambda values: [carry(value) for carry, value in zip(self._carriers, values)]


def _check_spec(shard: str, spec: Any, first: Any) -> None:
    """Raise unless a shard's elements fit the spec of the first shard."""
    try:
        tf.nest.assert_same_structure(first, spec, check_types=False)
        pairs = zip(tf.nest.flatten(spec), tf.nest.flatten(first))
        fits = all(own.is_subtype_of(other) for own, other in pairs)
    except (TypeError, ValueError):
        fits = False
    if not fits:
        raise PipelineError(
            f"{shard} has elements of {spec}, and the first shard of {first}. A tf.data.Dataset "
            "has one element_spec, so make read_shard give all shards the same."
        )


def _carrier(dtype: tf.DType) -> Callable[[Any], np.ndarray]:
    """A function that turns a value of this type into an array that a callback can return.

    Plain numbers go as they are. Anything else goes as a serialized tensor, which the graph parses.
    """
    if tensors.is_plain(dtype):
        return np.asarray
    if dtype == tf.string:
        return _carried_strings
    return lambda value: tensors.boxed(tf.make_tensor_proto(value, dtype).SerializeToString())


def _carried_strings(value: Any) -> np.ndarray:
    """Strings as a serialized TensorProto, several times quicker than by make_tensor_proto."""
    array = np.asarray(value, object)
    shape = {"dim": [{"size": size} for size in array.shape]}
    proto = TensorProto(dtype="DT_STRING", tensor_shape=shape, string_val=array.flat)
    return tensors.boxed(proto.SerializeToString())
