"""A tf.data.Dataset whose elements come from a Python object that reads the service.

That object is the dataset's *feed* (see passes.py). For each iterator it opens a *reader*, which
gives one *pass* over the data as NumPy arrays. The feed's `transfer` says how the dataset's graph
turns those into elements. Small elements arrive in *packs* of many, which the graph takes apart. A
`Node` is an operation of that graph, which is built without tracing any Python function.
"""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from dsrun.errors import PipelineError
from dsrun.frameworks.tensorflow.graph import stages
from dsrun.frameworks.tensorflow.graph.nodes import Library, Node, const, emit, make, signature
from dsrun.frameworks.tensorflow.graph.stages import arrivals
from dsrun.frameworks.tensorflow.private import OwnedIterator, is_plainly_eager, quick_next
from dsrun.frameworks.tensorflow.trainer.common import passes
from dsrun.frameworks.tensorflow.trainer.common.passes import PASSES, Feed

_MISCOUNT = "dataset was expected to contain"  # From the error of assert_cardinality.


class _CardinalityError(tf.errors.FailedPreconditionError, PipelineError):
    """A wrong assert_cardinality, for callers that catch TensorFlow's error or dsrun's."""


class Tail(NamedTuple):
    """The end of a pipeline, which the trainer runs on what the workers deliver."""

    apply: Callable[[Node], Node]
    library: Library  # The functions that its stages call.


def _with_cardinality(dataset: Node, cardinality: int) -> Node:
    """The same elements, in a dataset that reports this cardinality.

    It is built like `zip(dataset.concatenate(nothing.repeat()), range(cardinality))`. TensorFlow
    takes the first input for endless, and so reports the length of the second. Nothing here checks
    the count, since the reader does.

    assert_cardinality won't do: it would fail again and again after an error, and ignore_errors()
    would spin.
    """
    if cardinality == tf.data.UNKNOWN_CARDINALITY:
        return dataset
    declared = signature(dataset.specs)
    # TensorFlow takes a repeat of unknown length for endless, even where it is empty.
    nothing = make("TakeDataset", dataset, const(0), **declared)
    nothing = stages.filtered(nothing, lambda *_: [const(False, tf.bool)])
    nothing = make("RepeatDataset", nothing, const(-1), **declared)
    endless = make("ConcatenateDataset", dataset, nothing, **declared)
    steps = stages.counting(abs(cardinality))
    if cardinality == tf.data.INFINITE_CARDINALITY:
        steps = make("RepeatDataset", steps, const(-1), **signature(steps.specs))
    # Unlike take, zip reads its first input to the end, where the reader reports what is left over.
    numbered = stages.zipped(endless, steps)
    return stages.mapped(numbered, dataset.specs, lambda *parts: parts[:-1])


def _without_autotuning(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Turn autotuning off, since on a busy host its thread can miss that its iterator is dropped.

    The drop then waits for the thread's next round, which is up to a minute away. The option is not
    set on a FeedDataset itself, since it would spread to the stages that a user adds.
    """
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)


class FeedIterator(OwnedIterator):
    """The eager iterator of a FeedDataset.

    It raises a reader's error itself, and not the tf.errors.UnknownError that carries its text. If
    the feed has a `meter`, that gets the time for which the program has waited.
    """

    def __init__(self, dataset: FeedDataset) -> None:
        super().__init__(dataset.to_iterate)
        self._owner = dataset  # This keeps the feed alive, which the graph knows only by number.
        self._feed_id = dataset.feed_id
        self._quick_next = quick_next(self)
        self._meter = getattr(dataset.feed, "meter", None)

    def __next__(self) -> Any:
        start = time.monotonic()
        try:
            if self._quick_next and is_plainly_eager():
                return self._quick_next()
            return super().__next__()
        except (tf.errors.OutOfRangeError, StopIteration):
            self._note_end()
            raise StopIteration from None
        except tf.errors.OpError as raised:
            # If the reader has failed, its own exception was kept under the feed's number.
            error = PASSES.errors.pop(self._feed_id, raised)
            if isinstance(error, tf.errors.FailedPreconditionError) and _MISCOUNT in error.message:
                error = _CardinalityError(None, None, error.message)
            if error is raised:
                raise
        finally:
            if self._meter:
                self._meter.blocked_s += time.monotonic() - start
        raise error

    def _note_end(self) -> None:
        """Called when the program has read the pass to its end. Subclasses may override it."""


class FeedDataset(tf.data.Dataset):
    """The dataset that trainers get. Each of its iterators opens one pass over a feed."""

    iterator_type: Callable[[Any], FeedIterator] = FeedIterator

    def __init__(
        self,
        feed: Feed,
        element_spec: Any,
        cardinality: int = tf.data.UNKNOWN_CARDINALITY,
        tail: Tail | None = None,
        *,
        reads_ahead: bool = True,
        autotunes: bool = False,
        on_packs: Callable[[Node], Node] = lambda node: node,
        on_elements: Callable[[Node], Node] = lambda node: node,
    ) -> None:
        """Build the graph that reads the feed.

        Args:
            reads_ahead: If False, no prefetch is added, so the feed gives only what is asked for.
            autotunes: Leaves TensorFlow's autotuning on, which the stages of a tail may need.
            on_packs: Adds stages that change no element, before packs are taken apart.
            on_elements: Adds such stages at the very end.
        """
        self.feed, self.feed_id = feed, PASSES.number_of(feed)
        passes.watch_for_interrupts()
        weakref.finalize(self, PASSES.errors.pop, self.feed_id, None)

        depth = getattr(feed.transfer, "depth", 2)  # How much to prefetch.

        def finish(node: Node) -> Node:
            node = node if tail else _with_cardinality(node, cardinality)
            # In the main thread, TensorFlow would make its own error of a KeyboardInterrupt.
            return on_packs(stages.prefetched(node, depth) if reads_ahead else node)

        elements = arrivals(const(self.feed_id), feed.transfer, finish)
        elements = _with_cardinality(tail.apply(elements), cardinality) if tail else elements
        graph = emit(on_elements(elements), tail.library if tail else {})
        with tf.device("CPU"):
            variant = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
        dataset = tf.data.experimental.from_variant(variant, element_spec)
        if cardinality == tf.data.UNKNOWN_CARDINALITY != int(dataset.cardinality()):
            # TensorFlow has guessed a cardinality from the tail, such as n for repeat().take(n). A
            # filter that passes everything makes it unknown again.
            dataset = dataset.filter(tf.autograph.experimental.do_not_convert(lambda *_: True))
        options = tf.data.Options()
        # Each rank's stream is already its own, so a tf.distribute strategy must not shard it.
        options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
        self._built = dataset.with_options(options)
        self.to_iterate = self._built if autotunes else _without_autotuning(self._built)
        super().__init__(tf.data.experimental.to_variant(self._built))

    @property
    def element_spec(self) -> Any:
        return self._built.element_spec

    def _inputs(self) -> list[tf.data.Dataset]:
        return [self._built]

    def __iter__(self) -> Any:
        passes.watch_for_interrupts()
        return self.iterator_type(self) if tf.executing_eagerly() else super().__iter__()
