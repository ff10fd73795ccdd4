"""The records of from_shards as tensors, and as a tf.data.Dataset."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dsrun.engine import keras_epochs, tensors
from dsrun.engine.source import ServiceDataset
from dsrun.engine.transfer import Transfer
from dsrun.loaders.records import Records


def element(spec: Any, values: Sequence[Any]) -> Any:
    with tf.device("CPU"):
        parts = [tf.constant(value, part.dtype) for value, part in zip(values, _parts(spec))]
        return tf.nest.pack_sequence_as(spec, parts, expand_composites=True)


def dataset_of(open_pass: Callable[[], Records], spec: Any) -> Any:
    feed, unknown = _Feed(open_pass, spec), tf.data.UNKNOWN_CARDINALITY
    flat = ServiceDataset(feed, feed.transfer.specs, lambda node: node, {}, unknown, ahead=False)
    keras_epochs.install()
    options = tf.data.Options()  # The state would count what TensorFlow had read ahead.
    options.experimental_optimization.inject_prefetch = False
    options.experimental_optimization.map_parallelization = False
    pack = tf.autograph.experimental.do_not_convert(
        lambda *parts: tf.nest.pack_sequence_as(spec, parts, expand_composites=True)
    )
    return flat.map(pack).with_options(options)


def _parts(spec: Any) -> list[tf.TensorSpec]:
    return tf.nest.flatten(spec, expand_composites=True)


class _Feed:
    def __init__(self, open_pass: Callable[[], Records], spec: Any) -> None:
        self.transfer = Transfer(tuple(_parts(spec)))
        self._open_pass, self._spec = open_pass, spec

    def open(self) -> _Reader:
        return _Reader(self._open_pass(), self._spec)

    def share_evenly(self) -> int:
        return tf.data.UNKNOWN_CARDINALITY


class _Reader:
    def __init__(self, records: Records, spec: Any) -> None:
        self._records = records
        self._dtypes = [part.dtype for part in _parts(spec)]

    def poll(self, timeout_s: float) -> list[np.ndarray] | None:
        found = self._records.poll(timeout_s)
        if found is None:
            return None
        return [_carried(value, dtype) for value, dtype in zip(found[1], self._dtypes)]

    def close(self) -> None:
        self._records.close()


def _carried(value: Any, dtype: tf.DType) -> np.ndarray:
    if tensors.is_plain(dtype):
        return np.asarray(value)
    return tensors.boxed(tf.make_tensor_proto(np.array(value, object), dtype).SerializeToString())
