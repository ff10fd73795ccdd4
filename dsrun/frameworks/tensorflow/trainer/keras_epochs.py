"""Makes Keras read whole epochs of a dataset from the service.

Keras counts the steps of the first epoch of a dataset of unknown length, and cuts every later epoch
off at that count. A rank's share, and the number of short batches, differ from epoch to epoch, so
data would be lost in silence. Keras has no setting for this, so the private method that starts an
epoch is wrapped. That changes nothing for other datasets.
"""

from __future__ import annotations

import functools
import logging
import sys
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from dsrun.frameworks.imports import when_imported
from dsrun.frameworks.tensorflow import private
from dsrun.frameworks.tensorflow.trainer.dataset import FeedDataset

log = logging.getLogger("dsrun")


def install() -> None:
    for package in "keras", "tf_keras":
        when_imported(package, functools.partial(_patch, package))


@functools.cache
def _patch(package: str) -> None:
    iterator, tf_iterator = "trainers.epoch_iterator", "backend.tensorflow.trainer"
    if _wrap(package, iterator, "EpochIterator._enumerate_iterator", _reset_in_keras_3):
        return
    if _wrap(package, iterator, "EpochIterator.enumerate_epoch", _reset_in_keras_3):  # Before 3.7.
        _wrap(package, tf_iterator, "TFEpochIterator.enumerate_epoch", _reset_in_keras_3)
    elif not _wrap(package, "engine.data_adapter", "DataHandler.steps", _reset_in_keras_2):
        _warn(package)


def _wrap(package: str, module: str, method: str, reset: Callable[[Any], bool]) -> bool:
    """Have `reset` run before a method, if that exists. It returns whether it could do its work."""
    class_name, name = method.split(".")
    owner = getattr(sys.modules.get(f"{package}.src.{module}"), class_name, None)
    if (original := getattr(owner, name, None)) is None:
        return False

    @functools.wraps(original)
    def wrapper(self: Any, *arguments: Any, **named: Any) -> Any:
        if not reset(self):
            _warn(package)
        return original(self, *arguments, **named)

    setattr(owner, name, wrapper)
    return True


@functools.cache
def _warn(package: str) -> None:
    log.warning(
        "dsrun does not know the internals of %s %s, which may cut later epochs off at the length "
        "of the first. Upgrade dsrun, or call fit() once for each epoch.",
        package,
        getattr(sys.modules[package], "__version__", "(unknown version)"),
    )


def _reset_in_keras_3(iterator: Any) -> bool:
    if not {"data_adapter", "_num_batches"} <= vars(iterator).keys():
        return False
    if (dataset := _service_dataset_of(iterator.data_adapter)) is not None:
        iterator._num_batches = iterator.data_adapter.num_batches or _even_share(dataset)
    return True


def _reset_in_keras_2(handler: Any) -> bool:
    if not {"_adapter", "_steps_per_epoch", "_inferred_steps"} <= vars(handler).keys():
        return False
    dataset = _service_dataset_of(handler._adapter)
    if dataset is not None and handler._steps_per_epoch is None and dataset.cardinality() < 0:
        handler._inferred_steps = None
    return True


def _service_dataset_of(adapter: Any) -> tf.data.Dataset | None:
    """The dataset that one of Keras's data adapters holds, if any of its stages is dsrun's."""
    for value in vars(adapter).values():
        if isinstance(value, tf.data.Dataset) and any(
            isinstance(stage, FeedDataset) for stage in private.stages_of(value)
        ):
            return value
    return None


def _even_share(dataset: tf.data.Dataset) -> int | None:
    """This rank's number of steps, where the stream's length is known and can be divided."""
    source = private.before_one_to_one_stages(dataset)
    steps = source.feed.share_evenly() if isinstance(source, FeedDataset) else 0
    return steps if steps > 0 else None
