"""A tf.data.Dataset whose elements come from Python objects that read the service."""

from __future__ import annotations

import atexit
import contextlib
import itertools
import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from dsrun.engine import interrupts, stages, tensors
from dsrun.engine.graph import Library, Node, const, emit, make, signature
from dsrun.engine.private import (
    OwnedIterator,
    TensorProto,
    is_plainly_eager,
    quick_next,
    register_callback,
    register_raw_callback,
)
from dsrun.errors import DsrunError

log = logging.getLogger("dsrun")

_OPEN, _NEXT, _NOTHING = "dsrun_open", "dsrun_next", "dsrun_nothing"
# TensorFlow can cancel an iterator only between two calls, so no call waits longer than this.
_TICK_S = 0.1
_SWEEP_INTERVAL_S = 0.25
_YES, _NO = np.array(True), np.array(False)


class Reader(Protocol):
    """One pass over a feed."""

    def poll(self, timeout_s: float) -> Sequence[np.ndarray] | None:
        """The next arrays, or None if they are not there yet. Raises StopIteration at the end."""

    def close(self) -> None: ...


class Transfer(Protocol):
    """How a reader's arrays become elements."""

    @property
    def carriers(self) -> list[tf.DType]: ...

    def receiving(self, carried: Node, finish: Callable[[Node], Node], /) -> Node: ...


class Feed(Protocol):
    """One that has a `meter` is told how long the training loop waits."""

    @property
    def transfer(self) -> Transfer: ...

    def open(self) -> Reader: ...

    def share_evenly(self) -> int: ...


class _Passes:
    """What the callbacks of all datasets in this process share.

    A pass is known by a scalar that its iterator holds. TensorFlow adopts that array rather than
    copy it, so the array's end tells that the iterator was dropped. TensorFlow's own way to tell,
    a generator dataset, changes the malloc settings of the whole process for the worse.
    """

    def __init__(self) -> None:
        self.feeds: weakref.WeakValueDictionary[int, Feed] = weakref.WeakValueDictionary()
        self.errors: dict[int, BaseException] = {}  # The last of each feed, as it was raised.
        self.numbers = itertools.count()
        self._open: dict[int, tuple[Reader, list[np.ndarray]]] = {}
        self._dropped: list[int] = []
        self._running: set[int] = set()
        self._exiting = threading.Event()
        self._sweeper: threading.Thread | None = None

    def open(self, feed_id: np.ndarray) -> np.ndarray:
        self._close_dropped()
        feed, number = self.feeds[int(feed_id)], next(self.numbers)
        if not self._exiting.is_set():
            with self._noting_errors(feed_id):
                self._open[number] = feed.open(), _filler(feed.transfer)
        if self._sweeper is None:
            self._sweeper = threading.Thread(target=self._sweep, name="dsrun-sweep", daemon=True)
            self._sweeper.start()
        held = tensors.aligned_copy(np.array(number, np.int64))
        weakref.finalize(held, self._dropped.append, number)
        return held

    def next(self, number: np.ndarray, feed_id: np.ndarray) -> list[Any]:
        """Whether the pass goes on, whether an element follows, and that element."""
        found = self._open.get(int(number))
        if found is None:  # It has failed, or Python is exiting.
            return [_NO, _NO, *_filler(self.feeds[int(feed_id)].transfer)]
        reader, filler = found
        self._running.add(threading.get_ident())
        try:
            arrays = reader.poll(_TICK_S)
            if interrupts.is_waiting():
                raise InterruptedError("This epoch was ended by Ctrl-C.")
        except StopIteration:
            return [_NO, _NO, *filler]
        except BaseException:
            self._close(int(number))  # Raising again would make ignore_errors() spin.
            with self._noting_errors(feed_id):
                raise
        finally:
            self._running.discard(threading.get_ident())
        return [_YES, _NO, *filler] if arrays is None else [_YES, _YES, *arrays]

    @contextlib.contextmanager
    def _noting_errors(self, feed_id: np.ndarray) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt as error:
            self.errors[int(feed_id)] = error
            raise
        except (DsrunError, tf.errors.OpError) as error:
            self.errors[int(feed_id)] = error
            # An ignore_errors() in the trainer would otherwise cut the epoch short in silence.
            log.error("This epoch ends early: %s", error)
            if isinstance(error, tf.errors.InvalidArgumentError):
                raise ValueError(error.message) from None  # Which TensorFlow turns back into it.
            raise

    def _close(self, number: int) -> None:
        if found := self._open.pop(number, None):
            found[0].close()

    def _close_dropped(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._close(self._dropped.pop())

    def _sweep(self) -> None:
        while not self._exiting.wait(_SWEEP_INTERVAL_S):
            if self._open:
                # TensorFlow lets go of adopted arrays only when it next calls into Python.
                with tf.device("CPU"):
                    tf.raw_ops.PyFunc(input=[], token=_NOTHING, Tout=[])
                self._close_dropped()

    def exit(self) -> None:
        """Let prefetch threads run dry: one that calls Python during its shutdown aborts it."""
        self._exiting.set()
        if self._sweeper:
            self._sweeper.join(2.0)
        numbers = list(self._open.copy())
        for number in numbers:
            self._close(number)
        deadline = time.monotonic() + 2.0
        while numbers and time.monotonic() < deadline:
            time.sleep(_TICK_S / 4)
            if not self._running:
                break


def _filler(transfer: Transfer) -> list[np.ndarray]:
    """Stands in for an element in an answer that has none."""
    empty = tensors.boxed(TensorProto().SerializeToString())
    return [
        empty if dtype == tf.string else np.zeros(0, dtype.as_numpy_dtype)
        for dtype in transfer.carriers
    ]


_passes = _Passes()
register_callback(_OPEN, _passes.open)
register_raw_callback(_NEXT, _passes.next)
register_callback(_NOTHING, lambda: None)
atexit.register(_passes.exit)


def _arrivals(feed_id: int, transfer: Transfer) -> Node:
    feed = [(const(feed_id), tf.int64)]

    def start(_: Node, feed_id: Node) -> list[Node]:
        number = stages.callback(_OPEN, [(feed_id, tf.int64)], [tf.int64])
        once = make(
            "TensorDataset", number, Toutput_types=[tf.int64], output_shapes=[stages.INDEX.shape]
        )
        return [make("RepeatDataset", once, const(-1), **signature([stages.INDEX]))]

    numbers = stages.with_function(
        "FlatMapDataset", "f", stages.counting(1), [tf.variant], start, feed
    ).with_attrs(**signature([stages.INDEX]))
    types = [tf.bool, tf.bool, *transfer.carriers]

    def poll(*arguments: Node) -> list[Node]:
        answer = stages.callback(_NEXT, [(node, tf.int64) for node in arguments], types)
        return [answer[index] for index in range(len(types))]

    answers = stages.mapped(numbers, [tf.TensorSpec(None, dtype) for dtype in types], poll, feed)
    return stages.where_first(stages.while_first(answers))


def _claiming(dataset: Node, cardinality: int) -> Node:
    """The same elements, with a cardinality. The reader checks the count.

    assert_cardinality would fail again and again after an error, and ignore_errors() would spin.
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


class _Iterator(OwnedIterator):
    """Raises a reader's error itself, not the tf.errors.UnknownError that carries its text."""

    def __init__(self, dataset: ServiceDataset) -> None:
        super().__init__(dataset)
        self._feed_id = dataset.feed_id
        self._quick_next = quick_next(self)
        self._meter = getattr(dataset.feed, "meter", None)

    def __next__(self) -> Any:
        start = time.monotonic()
        try:
            if self._quick_next and is_plainly_eager():
                return self._quick_next()
            return super().__next__()
        except tf.errors.OutOfRangeError:
            raise StopIteration from None
        except tf.errors.OpError:
            error = _passes.errors.pop(self._feed_id, None)
            if error is None:
                raise
        finally:
            if self._meter:
                self._meter.blocked_s += time.monotonic() - start
        raise error


class ServiceDataset(tf.data.Dataset):
    def __init__(
        self,
        feed: Feed,
        element_spec: Any,
        with_tail: Callable[[Node], Node] | None,
        library: Library,
        cardinality: int,
        *,
        ahead: bool = True,
    ) -> None:
        """Without `ahead`, the feed is asked only for what the dataset's reader asks for."""
        self.feed, self.feed_id = feed, next(_passes.numbers)
        _passes.feeds[self.feed_id] = feed
        interrupts.watch()
        weakref.finalize(self, _passes.errors.pop, self.feed_id, None)

        def finish(node: Node) -> Node:
            node = node if with_tail else _claiming(node, cardinality)
            # In the main thread, TensorFlow would make its own error of a KeyboardInterrupt.
            return stages.prefetched(node, 2) if ahead else node

        elements = feed.transfer.receiving(_arrivals(self.feed_id, feed.transfer), finish)
        graph = emit(
            _claiming(with_tail(elements), cardinality) if with_tail else elements, library
        )
        with tf.device("CPU"):
            variant = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
        dataset = tf.data.experimental.from_variant(variant, element_spec)
        options = tf.data.Options()
        # Each rank's stream is already its own, so a tf.distribute strategy must not shard it.
        options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
        self._built = dataset.with_options(options)
        super().__init__(tf.data.experimental.to_variant(self._built))

    @property
    def element_spec(self) -> Any:
        return self._built.element_spec

    def _inputs(self) -> list[tf.data.Dataset]:
        return [self._built]

    def __iter__(self) -> Any:
        interrupts.watch()
        return _Iterator(self) if tf.executing_eagerly() else super().__iter__()
