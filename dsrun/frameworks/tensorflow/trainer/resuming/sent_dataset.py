"""The dataset that send_to_data_service returns, and how checkpoints save it and its iterators."""

from __future__ import annotations

import functools
import json
import logging
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from dsrun.client.streams import state as states
from dsrun.errors import PipelineError
from dsrun.frameworks.tensorflow import private
from dsrun.frameworks.tensorflow.graph.nodes import Library, Node
from dsrun.frameworks.tensorflow.trainer.common.dataset import FeedDataset, FeedIterator
from dsrun.frameworks.tensorflow.trainer.ordered.stream import AsGraph
from dsrun.frameworks.tensorflow.trainer.resuming.resumable_stream import ResumableFeed
from dsrun.net.arrays import PLANNED, TIMED

log = logging.getLogger("dsrun")

_KEY = "_STATE"


class _SentIterator(FeedIterator):
    """In a checkpoint it has the state of its pass."""

    def __init__(self, dataset: SentDataset) -> None:
        super().__init__(dataset)
        self._feed = dataset.feed
        self._note_start()

    def _note_start(self) -> None:
        self._pass, self._feed.is_next_direct = self._feed.passes + 1, True
        self._is_fresh = True

    def __next__(self) -> Any:
        element, feed = super().__next__(), self._feed
        if self._is_fresh:  # Another iterator may have opened its pass before this one.
            self._pass, self._is_fresh = max(self._pass, feed.passes), False
        feed.is_overtaken |= feed.passes > self._pass
        return element

    def _note_end(self) -> None:
        self._feed.note_end()

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        feed = self._feed
        if feed.passes > self._pass or not tf.executing_eagerly():
            raise PipelineError(
                "A checkpoint can hold only the newest iterator of a dataset from dsrun, and only "
                "outside of tf.function."
            )
        is_begun = feed.passes == self._pass
        state = feed.state(None, may_end=False) if is_begun else feed.state_of_next_pass()
        return {_KEY: tf.constant(json.dumps(states.dump(state)))}

    def _restore_from_tensors(self, restored_tensors: dict[str, tf.Tensor]) -> None:
        self._feed.load(json.loads(restored_tensors[_KEY].numpy()))
        private.restart(self, self._owner.to_iterate)
        self._note_start()


class _SavedState(tf.train.experimental.PythonState):
    """Stands for a dataset in a checkpoint."""

    def __init__(self, feed: ResumableFeed) -> None:
        self._feed = feed

    def serialize(self) -> str:
        return json.dumps(state_if_any(self._feed, None))

    def deserialize(self, string_value: str) -> None:
        self._feed.load(json.loads(string_value))


def state_if_any(feed: ResumableFeed, consumed: int | None) -> dict[str, Any]:
    """For a checkpoint, whose other contents must be saved in any case."""
    try:
        return states.dump(feed.state(consumed))
    except PipelineError as error:
        log.warning("This checkpoint won't resume the data. %s", error)
        return states.stand_in(str(error))


class SentDataset(FeedDataset):
    """Reads a pipeline from the service. Each iterator is one epoch."""

    feed: ResumableFeed
    iterator_type = _SentIterator

    def __init__(
        self,
        feed: ResumableFeed,
        element_spec: Any,
        with_tail: Callable[[Node], Node] | None,
        library: Library,
        cardinality: int,
        *,
        counts: bool = True,
    ) -> None:
        """One that never `counts` leaves that to the batches that are made of it."""
        is_ordered = isinstance(feed.transfer, AsGraph)
        stages: dict[str, Any] = (
            {"ahead": False} if is_ordered else {"on_packs": feed.tally.noting_the_end}
        )
        if counts:
            stages = {"tuned": True} if with_tail else {"last": feed.tally.counting}
        super().__init__(feed, element_spec, with_tail, library, cardinality, **stages)
        self._saved = _SavedState(feed)
        self._has_plain_rows = not with_tail and _has_plain_rows(feed, element_spec)
        self._cardinality = cardinality
        _guard_other_iterators()

    def batch(self, *arguments: Any, **named: Any) -> tf.data.Dataset:
        """Counting each small row would take as long as all else that is done for it."""
        if not (self._has_plain_rows and tf.executing_eagerly()):
            return super().batch(*arguments, **named)
        rows = SentDataset(self.feed, self.element_spec, None, {}, self._cardinality, counts=False)
        batches, tally = tf.data.Dataset.batch(rows, *arguments, **named), self.feed.tally
        if isinstance(self.feed.transfer, AsGraph):  # It has no packs, so batches are read ahead.
            return tally.with_the_end(tally.counting_rows(batches.prefetch(2)))
        return tally.counting_rows(batches)

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """Where this rank stands in the latest epoch, as JSON values.

        Args:
            consumed: For readers that prefetch: the state after the epoch's first so many
                elements, those before a resume included. By default, after all that were read.

        Raises:
            PipelineError: This stream can't be resumed here. `dsrun.explain` tells beforehand.
        """
        return states.dump(self.feed.state(consumed))

    def load_state_dict(self, state: Any) -> None:
        """Make the next iterator go on from this rank's state, or from a list of all ranks' states.

        Raises:
            ConfigError: The state is damaged, or from another pipeline, other files or ranks.
        """
        self.feed.load(state)

    def _trackable_children(self, save_type: Any = "checkpoint", **named: Any) -> dict[str, Any]:
        own = {"dsrun_state": self._saved} if save_type == "checkpoint" else {}
        return {**super()._trackable_children(save_type, **named), **own}

    def _lookup_dependency(self, name: str, *arguments: Any) -> Any:
        return (
            self._saved if name == "dsrun_state" else super()._lookup_dependency(name, *arguments)
        )


def _has_plain_rows(feed: ResumableFeed, element_spec: Any) -> bool:
    """Rows that travel in packs, and that no batch can fail on."""
    is_packed = getattr(feed.transfer, "packing", "") in (TIMED, PLANNED)
    return (is_packed or getattr(feed.transfer, "has_small_rows", False)) and all(
        isinstance(spec, tf.TensorSpec) and spec.shape.is_fully_defined()
        for spec in tf.nest.flatten(element_spec)
    )


@functools.cache
def _guard_other_iterators() -> None:
    """Under a lenient external-state policy they would be saved, and resume with other data."""

    def check(dataset: tf.data.Dataset) -> None:
        if any(isinstance(stage, FeedDataset) for stage in private.stages_of(dataset)):
            raise PipelineError(
                "A checkpoint can't hold an iterator over further stages after dsrun's dataset, "
                "such as with_options or prefetch. Save the dataset that send_to_data_service "
                "returned, as in tf.train.Checkpoint(data=dataset), or its own iterator."
            )

    private.before_iterators_are_saved(check)
