"""A tf.data.Dataset whose elements come from Python objects that read the service."""

from __future__ import annotations

import atexit
import itertools
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from dsrun.engine import stages, tensors
from dsrun.engine.graph import Function, Library, Node, const, emit, make, signature
from dsrun.engine.private import OwnedIterator, TensorProto, register_callback
from dsrun.engine.transfer import Transfer

_OPEN, _NEXT, _CLOSE = "dsrun_open", "dsrun_next", "dsrun_close"
# TensorFlow can cancel an iterator only between two calls, so no call waits longer than this.
_TICK_S = 0.1


class Reader(Protocol):
    """One pass over a feed."""

    def poll(self, timeout_s: float) -> list[np.ndarray] | None:
        """The next element, or None if it is not there yet. Raises StopIteration at the end."""

    def close(self) -> None: ...


class Feed(Protocol):
    transfer: Transfer

    def open(self) -> Reader: ...

    def share_evenly(self) -> int: ...


class _Passes:
    """What the callbacks of all datasets in this process share."""

    def __init__(self) -> None:
        self.feeds: weakref.WeakValueDictionary[int, Feed] = weakref.WeakValueDictionary()
        self.errors: dict[int, Exception] = {}  # The last of each feed, as it was raised.
        self.numbers = itertools.count()
        self._open: dict[int, tuple[int, Reader, list[np.ndarray]]] = {}
        self._failed: set[int] = set()
        self._running: set[int] = set()
        self._exiting = False

    def open(self, feed_id: np.ndarray) -> np.int64:
        feed, number = self.feeds[int(feed_id)], next(self.numbers)
        self._open[number] = int(feed_id), feed.open(), _filler(feed.transfer)
        return np.int64(number)

    def next(self, number: np.ndarray) -> list[Any]:
        """Whether the pass goes on, whether an element follows, and that element."""
        feed_id, reader, filler = self._open[int(number)]
        if self._exiting or int(number) in self._failed:
            return [False, False, *filler]
        self._running.add(threading.get_ident())
        try:
            arrays = reader.poll(_TICK_S)
        except StopIteration:
            return [False, False, *filler]
        except Exception as error:
            self._failed.add(int(number))  # Raising again would make ignore_errors() spin.
            self.errors[feed_id] = error
            if isinstance(error, tf.errors.InvalidArgumentError):
                raise ValueError(error.message) from None  # Which TensorFlow turns back into it.
            raise
        finally:
            self._running.discard(threading.get_ident())
        return [True, False, *filler] if arrays is None else [True, True, *arrays]

    def close(self, number: np.ndarray) -> np.int64:
        self._failed.discard(int(number))
        self._open.pop(int(number))[1].close()
        return np.int64(0)

    def exit(self) -> None:
        """Let prefetch threads run dry: one that calls Python during its shutdown aborts it."""
        self._exiting = True
        readers = [reader for _, reader, _ in self._open.copy().values()]
        for reader in readers:
            reader.close()
        deadline = time.monotonic() + 2.0
        while readers and time.monotonic() < deadline:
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
register_callback(_NEXT, _passes.next)
register_callback(_CLOSE, _passes.close)
atexit.register(_passes.exit)


def _elements(feed_id: int, transfer: Transfer) -> Node:
    def calling(token: str) -> Function:
        return Function(
            [tf.int64], [tf.int64], lambda x: [stages.callback(token, [(x, tf.int64)], [tf.int64])]
        )

    # A generator is the one dataset that tells when its iterator is dropped.
    numbers = make(
        "GeneratorDataset",
        const(feed_id),
        init_func=calling(_OPEN),
        next_func=Function([tf.int64], [tf.int64], lambda number: [number]),
        finalize_func=calling(_CLOSE),
        Tinit_func_args=[tf.int64],
        Tnext_func_args=[],
        Tfinalize_func_args=[],
        **signature([stages.INDEX]),
    )
    types = [tf.bool, tf.bool, *transfer.carriers]

    def poll(number: Node) -> list[Node]:
        answer = stages.callback(_NEXT, [(number, tf.int64)], types)
        return [answer[index] for index in range(len(types))]

    answers = stages.mapped(numbers, [tf.TensorSpec(None, dtype) for dtype in types], poll)
    carried = stages.where_first(stages.while_first(answers))
    return stages.mapped(carried, transfer.specs, lambda *parts: transfer.restoring(parts))


class _Iterator(OwnedIterator):
    """Raises a reader's error itself, not the tf.errors.UnknownError that carries its text."""

    def __init__(self, dataset: ServiceDataset) -> None:
        super().__init__(dataset)
        self._feed_id = dataset.feed_id

    def __next__(self) -> Any:
        try:
            return super().__next__()
        except tf.errors.OpError:
            error = _passes.errors.pop(self._feed_id, None)
            if error is None:
                raise
        raise error


class ServiceDataset(tf.data.Dataset):
    def __init__(
        self,
        feed: Feed,
        element_spec: Any,
        with_tail: Callable[[Node], Node],
        library: Library,
        cardinality: int,
    ) -> None:
        self.feed, self.feed_id = feed, next(_passes.numbers)
        _passes.feeds[self.feed_id] = feed
        weakref.finalize(self, _passes.errors.pop, self.feed_id, None)
        graph = emit(with_tail(_elements(self.feed_id, feed.transfer)), library)
        with tf.device("CPU"):
            variant = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
        dataset = tf.data.experimental.from_variant(variant, element_spec)
        if cardinality != tf.data.UNKNOWN_CARDINALITY:
            dataset = dataset.apply(tf.data.experimental.assert_cardinality(cardinality))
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
        return _Iterator(self) if tf.executing_eagerly() else super().__iter__()
