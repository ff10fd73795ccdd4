"""Makes Keras read whole epochs of a dataset from the service.

Keras counts the steps of the first epoch of a dataset of unknown length, and cuts every later epoch
off at that count. A rank's share, and the number of short batches, differ from epoch to epoch, so
data would be lost in silence. Keras has no setting for this, hence one wrapped method for each of
its major versions. They change nothing for other datasets.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

import tensorflow as tf

from dsrun.frameworks.tensorflow.private import inputs_of
from dsrun.frameworks.tensorflow.trainer.dataset import ServiceDataset

_SAME_LENGTH = ("_PrefetchDataset", "_MapDataset", "_ParallelMapDataset", "_OptionsDataset")


def install() -> None:
    _install_in_keras_3()
    for package in "keras", "tf_keras":
        _install_in_keras_2(sys.modules.get(f"{package}.src.engine.data_adapter"))


def _install_in_keras_2(module: Any) -> None:
    original = getattr(getattr(module, "DataHandler", None), "steps", None)
    if original is None or hasattr(original, "__wrapped__"):
        return

    @functools.wraps(original)
    def steps(self: Any) -> Any:
        dataset: Any = getattr(self._adapter, "_dataset", None)
        is_counted = isinstance(dataset, tf.data.Dataset) and self._steps_per_epoch is None
        if is_counted and dataset.cardinality() < 0 and _reads_service(dataset):
            self._inferred_steps = None
        return original(self)

    module.DataHandler.steps = steps


def _install_in_keras_3() -> None:
    module = sys.modules.get("keras.src.trainers.epoch_iterator")
    original = getattr(getattr(module, "EpochIterator", None), "_enumerate_iterator", None)
    if module is None or original is None or hasattr(original, "__wrapped__"):
        return

    @functools.wraps(original)
    def enumerate_iterator(self: Any) -> Any:
        dataset = getattr(self.data_adapter, "_dataset", None)
        if isinstance(dataset, tf.data.Dataset) and _reads_service(dataset):
            self._num_batches = self.data_adapter.num_batches or _even_share(dataset)
        return original(self)

    module.EpochIterator._enumerate_iterator = enumerate_iterator


def _reads_service(dataset: tf.data.Dataset) -> bool:
    stages = [dataset]
    while stages and not isinstance(stages[-1], ServiceDataset):
        stages += inputs_of(stages.pop())
    return bool(stages)


def _even_share(dataset: tf.data.Dataset) -> int | None:
    """This rank's number of steps, where the stream's length is known and can be divided."""
    while type(dataset).__name__ in _SAME_LENGTH:
        (dataset,) = inputs_of(dataset)
    if not isinstance(dataset, ServiceDataset):
        return None
    steps = dataset.feed.share_evenly()
    return steps if steps > 0 else None
