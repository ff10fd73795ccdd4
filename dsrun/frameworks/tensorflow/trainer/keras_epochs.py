"""Makes Keras read whole epochs of a dataset from the service, and the rest of a resumed one.

Keras counts the steps of the first epoch of a dataset of unknown length, and cuts every later epoch
off at that count. A rank's share, and the number of short batches, differ from epoch to epoch, so
data would be lost in silence. Keras has no setting for this, so the private method that starts an
epoch is wrapped. That changes nothing for other datasets.

A *feed* is the Python object behind one of dsrun's datasets. A *state* is a saved place in the
data. Once one has been loaded into a feed, the next iterator takes it up, and goes on from there.
"""

from __future__ import annotations

import functools
import logging
import sys
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from msgspec.structs import replace

from dsrun.frameworks.imports import when_imported
from dsrun.frameworks.tensorflow import private
from dsrun.frameworks.tensorflow.trainer.common.dataset import FeedDataset
from dsrun.frameworks.tensorflow.trainer.resuming.resumable_stream import ResumableStream
from dsrun.frameworks.tensorflow.trainer.resuming.sent_dataset import SentDataset

log = logging.getLogger("dsrun")


def install() -> None:
    """Patch Keras once it is imported, or at once if it has been."""
    for package in "keras", "tf_keras":
        when_imported(package, functools.partial(_patch, package))


@functools.cache
def _patch(package: str) -> None:
    """Wrap whichever method starts an epoch in this release of Keras."""
    iterator, tf_iterator = "trainers.epoch_iterator", "backend.tensorflow.trainer"
    _keep_states_through_looks(package)
    # Try the method of Keras 3.7 and later, then that of the earlier Keras 3, then that of Keras 2.
    if _run_before(package, iterator, "EpochIterator._enumerate_iterator", _reset_in_keras_3):
        return
    if _run_before(
        package, iterator, "EpochIterator.enumerate_epoch", _reset_in_keras_3
    ):  # Before 3.7.
        _run_before(package, tf_iterator, "TFEpochIterator.enumerate_epoch", _reset_in_keras_3)
    elif not _run_before(package, "engine.data_adapter", "DataHandler.steps", _reset_in_keras_2):
        _warn_of_unknown_keras(package)


def _keep_states_through_looks(package: str) -> None:
    """Keep a loaded state from being used up when Keras builds a model.

    To build it, Keras makes an iterator, looks at the first batch, and drops the iterator.
    """
    model = getattr(sys.modules[package], "Model", None)
    for method in "_symbolic_build", "_maybe_symbolic_build":
        if hasattr(model, method):
            setattr(model, method, _rewinding(getattr(model, method)))


def _rewinding(original: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a model's method, so that a loaded state that it has used up is loaded again."""

    @functools.wraps(original)
    def wrapper(self: Any, iterator: Any = None, *arguments: Any, **named: Any) -> Any:
        adapter = getattr(iterator, "data_adapter", None)
        dataset = None if adapter is None else _service_dataset_of(adapter)
        loaded = [(feed, feed.loaded) for feed in _resumable_feeds(dataset)]
        result = original(self, iterator, *arguments, **named)
        for feed, state in loaded:
            if state and not feed.loaded:
                feed.start_from(state)
        return result

    return wrapper


def _resumable_feeds(dataset: tf.data.Dataset | None) -> list[ResumableStream]:
    """The feeds of all results of send_to_data_service that this dataset is made from."""
    stages = private.stages_of(dataset) if dataset is not None else ()
    return [stage.feed for stage in stages if isinstance(stage, SentDataset)]


def _steps_left(dataset: tf.data.Dataset, steps: int | None) -> int | None:
    """How many steps the next epoch has: `steps`, unless it resumes an epoch. None is unknown.

    What is left of a resumed epoch is known only if nothing but maps, prefetches and options
    follows dsrun's dataset. Keras can't run an epoch that has no step left, so such a state is
    moved on to the next epoch.
    """
    source = private.before_one_to_one_stages(dataset)
    for feed in _resumable_feeds(dataset):
        if (state := feed.loaded) and state.is_under_way:
            length = feed.first_length  # Negative if it is unknown or infinite.
            if length:
                return length if length > 0 and isinstance(source, SentDataset) else None
            feed.start_from(replace(state, has_ended=True))
    return steps


def _run_before(package: str, module: str, method: str, reset: Callable[[Any], bool]) -> bool:
    """Have `reset` run before a method of Keras's, and return whether that method exists.

    `method` is given as "Class.name". `reset` gets the instance, and returns whether that has the
    attributes which it expects. If it has not, the user is warned.
    """
    class_name, name = method.split(".")
    owner = getattr(sys.modules.get(f"{package}.src.{module}"), class_name, None)
    if (original := getattr(owner, name, None)) is None:
        return False

    @functools.wraps(original)
    def wrapper(self: Any, *arguments: Any, **named: Any) -> Any:
        if not reset(self):
            _warn_of_unknown_keras(package)
        return original(self, *arguments, **named)

    setattr(owner, name, wrapper)
    return True


@functools.cache
def _warn_of_unknown_keras(package: str) -> None:
    log.warning(
        "dsrun does not know the internals of %s %s, which may cut later epochs off at the length "
        "of the first. Upgrade dsrun, or call fit() once for each epoch.",
        package,
        getattr(sys.modules[package], "__version__", "(unknown version)"),
    )


def _reset_in_keras_3(iterator: Any) -> bool:
    """Replace the number of steps that an EpochIterator remembers from the last epoch."""
    if not {"data_adapter", "_num_batches"} <= vars(iterator).keys():
        return False
    if (dataset := _service_dataset_of(iterator.data_adapter)) is not None:
        steps = iterator.data_adapter.num_batches or _even_share(dataset)
        iterator._num_batches = _steps_left(dataset, steps)
    return True


def _reset_in_keras_2(handler: Any) -> bool:
    """Replace the number of steps that a DataHandler remembers from the last epoch."""
    if not {"_adapter", "_steps_per_epoch", "_inferred_steps"} <= vars(handler).keys():
        return False
    dataset = _service_dataset_of(handler._adapter)
    if dataset is not None and handler._steps_per_epoch is None:
        steps = int(dataset.cardinality())
        handler._inferred_steps = _steps_left(dataset, steps if steps >= 0 else None)
    return True


def _service_dataset_of(adapter: Any) -> tf.data.Dataset | None:
    """The dataset that one of Keras's data adapters holds, if any of its stages is dsrun's."""
    for value in map(private.undistributed, vars(adapter).values()):
        if isinstance(value, tf.data.Dataset) and any(
            isinstance(stage, FeedDataset) for stage in private.stages_of(value)
        ):
            return value
    return None


def _even_share(dataset: tf.data.Dataset) -> int | None:
    """Give this rank equally many elements in each epoch, and return that number if it is known.

    Ranks that share a stream otherwise take its elements first come, first served. The result is
    None too if more than maps, prefetches and options follows dsrun's dataset.
    """
    source = private.before_one_to_one_stages(dataset)
    steps = source.feed.share_evenly() if isinstance(source, SentDataset) else 0
    return steps if steps > 0 else None
