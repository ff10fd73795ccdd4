"""The records of from_shards as tensors, and as a tf.data.Dataset."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dsrun.frameworks.tensorflow.graph import tensors
from dsrun.frameworks.tensorflow.graph.transfer import Transfer
from dsrun.frameworks.tensorflow.private import TensorProto
from dsrun.frameworks.tensorflow.shards.records import Records, RecordStructure
from dsrun.frameworks.tensorflow.trainer import keras_epochs
from dsrun.frameworks.tensorflow.trainer.dataset import FeedDataset


class ElementIterator:
    """Iterates one pass. A generator would look, after an error, like an epoch that has ended."""

    def __init__(self, records: Records) -> None:
        self._records = records

    def __iter__(self) -> ElementIterator:
        return self

    def __next__(self) -> Any:
        found = self._records.poll(float("inf"))
        assert found
        structure, values = found
        with tf.device("CPU"):
            return structure.pack(
                [tf.constant(v, part.dtype) for v, part in zip(values, structure.parts)]
            )


def dataset_of(open_pass: Callable[[], Records], spec: Any) -> tf.data.Dataset:
    structure, unknown = RecordStructure(spec), tf.data.UNKNOWN_CARDINALITY
    feed = _ShardFeed(open_pass, structure)
    # Nothing may read ahead, because the state would count that as consumed.
    flat = FeedDataset(feed, feed.transfer.specs, None, {}, unknown, ahead=False)
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    options.experimental_optimization.map_parallelization = False
    keras_epochs.install()
    pack = tf.autograph.experimental.do_not_convert(lambda *parts: structure.pack(parts))
    return flat.map(pack).with_options(options)


class _ShardFeed:
    """Opens a pass over the shards for each iterator of the dataset."""

    def __init__(self, open_pass: Callable[[], Records], structure: RecordStructure) -> None:
        self.transfer = Transfer(tuple(structure.parts))
        self._open_pass = open_pass

    def open(self) -> _RecordReader:
        return _RecordReader(self._open_pass(), self.transfer.specs)

    def share_evenly(self) -> int:
        return tf.data.UNKNOWN_CARDINALITY


class _RecordReader:
    """Gives one pass's records as the arrays that the dataset's graph takes."""

    def __init__(self, records: Records, parts: Sequence[tf.TensorSpec]) -> None:
        self._records = records
        self._carriers = [_carrier(part.dtype) for part in parts]

    def poll(self, timeout_s: float) -> list[np.ndarray] | None:
        found = self._records.poll(timeout_s)
        if found is None:
            return None
        return [carry(value) for carry, value in zip(self._carriers, found[1])]

    def close(self) -> None:
        self._records.close()


def _carrier(dtype: tf.DType) -> Callable[[Any], np.ndarray]:
    if tensors.is_plain(dtype):
        return np.asarray
    if dtype == tf.string:
        return _carried_strings
    return lambda value: tensors.boxed(tf.make_tensor_proto(value, dtype).SerializeToString())


def _carried_strings(value: Any) -> np.ndarray:
    """Several times quicker than make_tensor_proto."""
    array = np.asarray(value, object)
    shape = {"dim": [{"size": size} for size in array.shape]}
    proto = TensorProto(dtype="DT_STRING", tensor_shape=shape, string_val=array.flat)
    return tensors.boxed(proto.SerializeToString())
