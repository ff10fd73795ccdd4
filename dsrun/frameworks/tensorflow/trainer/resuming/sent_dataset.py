"""The dataset that send_to_data_service returns, and how checkpoints save it and its iterators.

The dataset's *feed* is the Python object that its elements come from. It also keeps the *state*,
which is this trainer's place in the data. For that, stages of the dataset count the elements that
leave it. A *pass* is one iterator's reading of one epoch, and the feed numbers its passes from 1.

An *ordered* stream has the local order. On an unordered one, small elements (*rows*) arrive stacked
in *packs*. A *tail* is the end of a pipeline that has to run in the trainer.
"""

from __future__ import annotations

import functools
import json
import logging
from typing import Any

import tensorflow as tf

from dsrun.client.streams import state as states
from dsrun.errors import PipelineError
from dsrun.frameworks.tensorflow import private
from dsrun.frameworks.tensorflow.trainer.common.dataset import FeedDataset, FeedIterator, Tail
from dsrun.frameworks.tensorflow.trainer.ordered.stream import GraphDecoding
from dsrun.frameworks.tensorflow.trainer.resuming.resumable_stream import ResumableStream
from dsrun.net.arrays import PLANNED, TIMED

log = logging.getLogger("dsrun")

# The names under which checkpoints hold the state of an iterator, and that of a dataset.
_KEY, _CHILD = "_STATE", "dsrun_state"


class _SentIterator(FeedIterator):
    """An iterator that tf.train.Checkpoint can hold: it is saved as the state of its pass."""

    def __init__(self, dataset: SentDataset) -> None:
        super().__init__(dataset)
        self._feed = dataset.feed
        self._await_next_pass()

    def _await_next_pass(self) -> None:
        """Expect to read the feed's next pass, which opens only when an element is asked for.

        That pass is *direct*: the program itself iterates it, with no prefetch in between.
        """
        self._pass_number, self._feed.is_next_direct = self._feed.passes + 1, True
        self._is_unread = True

    def __next__(self) -> Any:
        element, feed = super().__next__(), self._feed
        if self._is_unread:  # Another iterator may have opened its pass before this one.
            self._pass_number, self._is_unread = max(self._pass_number, feed.passes), False
        # A newer iterator has begun, so two are in use, and the feed's count of elements is of
        # both.
        if feed.passes > self._pass_number:
            feed.has_rival_iterator = True
        return element

    def _note_end(self) -> None:
        self._feed.note_end()

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        """What tf.train.Checkpoint saves of this iterator."""
        feed = self._feed
        # Only the feed's latest pass has a state.
        if feed.passes > self._pass_number or not tf.executing_eagerly():
            raise PipelineError(
                "A checkpoint can hold only the newest iterator of a dataset from dsrun, and only "
                "outside of tf.function."
            )
        is_begun = feed.passes == self._pass_number
        # An iterator that was saved at its end must be restored at its end, and not in the next
        # epoch.
        state = feed.state(None, may_end=False) if is_begun else feed.state_of_next_pass()
        return {_KEY: tf.constant(json.dumps(states.dump(state)))}

    def _restore_from_tensors(self, restored_tensors: dict[str, tf.Tensor]) -> None:
        """Load a checkpoint's state, and start this same iterator again from there."""
        self._feed.load(json.loads(restored_tensors[_KEY].numpy()))
        private.restart(self, self._owner.to_iterate)
        self._await_next_pass()


class _SavedState(tf.train.experimental.PythonState):
    """Stands for a dataset in a checkpoint."""

    def __init__(self, feed: ResumableStream) -> None:
        self._feed = feed

    def serialize(self) -> str:
        return json.dumps(state_if_any(self._feed, None))

    def deserialize(self, string_value: str) -> None:
        self._feed.load(json.loads(string_value))


class SentDataset(FeedDataset):
    """Reads a pipeline from the service. Each iterator is one epoch."""

    feed: ResumableStream
    iterator_type = _SentIterator

    def __init__(
        self,
        feed: ResumableStream,
        element_spec: Any,
        cardinality: int,
        tail: Tail | None = None,
        *,
        counts_elements: bool = True,
    ) -> None:
        """Build the dataset, with the stages that count its elements for the state.

        `counts_elements` is False for the copy that `batch` reads, since that method counts the
        rows of whole batches. For an ordered stream it also does the prefetching and notes the end.
        """
        build = functools.partial(super().__init__, feed, element_spec, cardinality, tail)
        if tail:  # Such a stream has no state, so nothing is counted.
            build(autotunes=True)
        elif counts_elements:
            build(on_elements=feed.counter.counting)
        elif isinstance(feed.transfer, GraphDecoding):  # It is an ordered stream.
            build(reads_ahead=False)
        else:
            build(on_packs=feed.counter.noting_the_end)
        self._saved = _SavedState(feed)
        self._has_plain_rows = not tail and _has_plain_rows(feed, element_spec)
        self._cardinality = cardinality
        _guard_other_iterators()

    def batch(self, *arguments: Any, **named: Any) -> tf.data.Dataset:
        """As tf.data's `batch`, but small rows are counted for the state a batch at a time.

        Counting each row would take as long as all else that is done for it.
        """
        if not (self._has_plain_rows and tf.executing_eagerly()):
            return super().batch(*arguments, **named)
        rows = SentDataset(self.feed, self.element_spec, self._cardinality, counts_elements=False)
        batches, counter = tf.data.Dataset.batch(rows, *arguments, **named), self.feed.counter
        if isinstance(self.feed.transfer, GraphDecoding):
            # An ordered stream has no packs that could be prefetched, so its batches are.
            return counter.with_the_end(counter.counting_rows(batches.prefetch(2)))
        return counter.counting_rows(batches)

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
        """Have tf.train.Checkpoint save the state along with this dataset."""
        own = {_CHILD: self._saved} if save_type == "checkpoint" else {}
        return {**super()._trackable_children(save_type, **named), **own}

    def _lookup_dependency(self, name: str, *arguments: Any) -> Any:
        """Have tf.train.Checkpoint find what restores the state."""
        return self._saved if name == _CHILD else super()._lookup_dependency(name, *arguments)


def _has_plain_rows(feed: ResumableStream, element_spec: Any) -> bool:
    """Whether the elements are small, and are dense tensors of fixed shape, which always batch."""
    is_packed = getattr(feed.transfer, "packing", "") in (TIMED, PLANNED)
    return (is_packed or getattr(feed.transfer, "has_small_rows", False)) and all(
        isinstance(spec, tf.TensorSpec) and spec.shape.is_fully_defined()
        for spec in tf.nest.flatten(element_spec)
    )


def state_if_any(feed: ResumableStream, consumed: int | None) -> dict[str, Any]:
    """The feed's state as JSON values, or with a warning a placeholder if it has none.

    This is for a checkpoint, whose other contents must be saved in any case.
    """
    try:
        return states.dump(feed.state(consumed))
    except PipelineError as error:
        log.warning("This checkpoint won't resume the data. %s", error)
        return states.stand_in(str(error))


@functools.cache
def _guard_other_iterators() -> None:
    """Make checkpoints refuse TensorFlow's own iterators over a dataset of dsrun's.

    Under a lenient external-state policy they would be saved, and resume with other data.
    """

    def check(dataset: tf.data.Dataset) -> None:
        if any(isinstance(stage, FeedDataset) for stage in private.stages_of(dataset)):
            raise PipelineError(
                "A checkpoint can't hold an iterator over further stages after dsrun's dataset, "
                "such as with_options or prefetch. Save the dataset that send_to_data_service "
                "returned, as in tf.train.Checkpoint(data=dataset), or its own iterator."
            )

    private.before_iterators_are_saved(check)
