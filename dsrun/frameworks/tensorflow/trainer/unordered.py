"""One rank's side of an unordered stream, over all of its epochs.

A *rank* is one process of the training job. In an unordered stream each worker runs the whole
pipeline on its own share of the data, and elements come as they are finished. The share is picked
by *gates*, which are filters. All workers must run the part before a gate, its *head*, alike. On
most streams each element has a *label*, which says what examples it holds. A `Transfer` says how
elements travel, and a `StockTransfer` does so where TensorFlow's own workers send them.

`UnorderedProgram` turns the plan into the graphs that workers run, one for each epoch. `announce`
tells the service about the stream, and `UnorderedStream` opens its epochs. Ranks in *lockstep*
share a stream and take equally many elements of it.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import threading
import weakref
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from dsrun.client.streams.epoch_reader import EpochReader, Share
from dsrun.client.streams.membership import AnnouncedStream
from dsrun.client.streams.state import State
from dsrun.client.target import Target
from dsrun.errors import ConfigError, PipelineError
from dsrun.frameworks.tensorflow.graph import stages
from dsrun.frameworks.tensorflow.graph.nodes import (
    AttrValue,
    Node,
    const,
    emit,
    make,
    signature,
    walk,
    with_values,
)
from dsrun.frameworks.tensorflow.graph.transfer import StockTransfer, Transfer
from dsrun.frameworks.tensorflow.plan.common import function_state, paths, seeds, serialization
from dsrun.frameworks.tensorflow.plan.common.operations import is_a, named_in
from dsrun.frameworks.tensorflow.plan.common.plan import Plan
from dsrun.frameworks.tensorflow.private import DatasetOptions, worker_error
from dsrun.frameworks.tensorflow.runner.unordered import callbacks
from dsrun.frameworks.tensorflow.trainer.common.membership import ReadOptions, join
from dsrun.frameworks.tensorflow.trainer.common.passes import Reader
from dsrun.net.arrays import FLAT, TIMED, aligned_copy
from dsrun.net.messages.data import Failure, StartTask
from dsrun.net.messages.trainers import Seeds

# How many elements a rank in lockstep may be ahead of the others. More would keep more requests in
# flight, but leave more elements over at the end of an epoch.
_WIDEST_WINDOW = 4

# Finished elements that a worker holds. More would only leave work stranded at an epoch's end.
_READY_ELEMENTS = 4

# The limits of ReplayableStart. A look at a stream's start takes an element or two, and what its
# iterator prefetches. Higher limits would hide the mistake of a loop that expects new elements from
# each iterator.
_ELEMENTS_KEPT = 16
_MOST_ITERATORS = 4
_ONLY_ONCE = (
    "A dataset with trainer_id is one endless stream, and can be iterated only once, after a look "
    "at its first elements. Keep the iterator, or send the dataset again to go on from where it is."
)


class UnorderedProgram:
    """Makes each epoch's graph from a plan, with that epoch's name and seeds."""

    def __init__(self, plan: Plan, transfer: Transfer | StockTransfer) -> None:
        work = plan.work
        # The user's last prefetches are dropped, since the right one is added below.
        while is_a(work, "Prefetch"):
            work = work.inputs[0]
        work = transfer.sending(work)
        if isinstance(transfer, StockTransfer):  # Its graph must keep its large constants.
            work = stages.prefetched(work, _READY_ELEMENTS)
            self.constants: dict[str, serialization.Constant] = {}
        else:
            work, self.constants = serialization.extract_constants(_for_a_session(work, transfer))
        for options in plan.options:
            work = options.on(work, work.specs)
        self._graph = emit(work, plan.library)
        paths.anchor(self._graph, plan.setting.folder)
        function_state.unseed_random_ops(self._graph)
        in_heads = walk(*plan.heads)
        # Positions must mean the same on every worker, and after a fault. So parallel stages are
        # made deterministic if one worker runs it all, or if a head has one or calls a function.
        if plan.one_worker or any("Parallel" in n.op or any(named_in(n.attrs)) for n in in_heads):
            function_state.fix_order(self._graph)
        # A label holds a record's index among what its input turns into, so that order must repeat.
        elif plan.tracing.width:
            function_state.fix_inner_order(self._graph)

    def for_epoch(self, key: str, number: int, run_seeds: Sequence[Sequence[int]]) -> bytes:
        """The serialized graph for the epoch with this `key` and `number`."""
        values = {name: const(n) for name, n in seeds.constants_for(number, run_seeds).items()}
        return with_values(self._graph, {**values, callbacks.TASK_NODE: const(key, tf.string)})


def _for_a_session(work: Node, transfer: Transfer) -> Node:
    """Add the prefetch and the options with which a runner's session runs the pipeline."""
    # A session has no thread pool for parallel stages. Zero asks for one thread for each core.
    options = DatasetOptions(threading_options={"private_threadpool_size": 0})
    # Small elements get no prefetch, since handing each to another thread would be the main cost.
    if transfer.packing == TIMED:
        options.optimization_options.inject_prefetch = False
    else:
        work = stages.prefetched(work, _READY_ELEMENTS)
    serialized = AttrValue(s=options.SerializeToString())
    return make("OptionsDataset", work, serialized_options=serialized, **signature(work.specs))


def announce(
    target: Target,
    plan: Plan,
    program: UnorderedProgram,
    transfer: Transfer,
    reading: ReadOptions,
    loaded: State | None = None,
) -> AnnouncedStream:
    """Register an unordered stream with the service. It lasts for as long as the result does."""
    types = [spec.dtype.as_datatype_enum for spec in transfer.rows]
    constants = {digest: (one.value, one.content) for digest, one in program.constants.items()}
    task = StartTask(
        task="",  # Each epoch's reader fills it in.
        types=types,
        packing=transfer.packing,
        compression=transfer.compression,
        trainer_id=reading.trainer_id,
        constants={digest: value for digest, (value, _) in constants.items()},
        modules=plan.modules,
        tracing=plan.tracing,
    )
    dtypes = [dtype.as_numpy_dtype for dtype in transfer.carriers]
    if plan.tracing.width:  # For the labels.
        dtypes.append(object if transfer.packing in (TIMED, FLAT) else np.uint8)
    membership = join(target, plan, reading, loaded.seeds if loaded else list(plan.seeds), loaded)
    gates = max(1, len(plan.heads))
    source = AnnouncedStream(
        membership,
        program.for_epoch,
        task,
        constants,
        dtypes,
        _rebuild_error,
        gates,
        transfer.whole,
    )
    weakref.finalize(source, membership.session.close)
    return source


def _rebuild_error(failure: Failure, worker: str) -> Exception:
    """The exception that the trainer raises for a worker's failure."""
    text = f"On {worker}: {failure.summary}"
    return worker_error(failure.code, text) if failure.code else PipelineError(text)


class UnorderedStream:
    """Opens each of a stream's epochs, with this rank's share of it."""

    def __init__(
        self, source: AnnouncedStream, transfer: Transfer, reading: ReadOptions, start: State
    ) -> None:
        self.transfer = transfer
        self.meter = source.session.meter
        self._source, self._reading = source, reading
        self._resumed = start if start.is_under_way else None
        self._is_even = False
        whole = functools.partial(EpochReader, source, Share(expected=self.cardinality))
        self._replay = ReplayableStart(whole) if reading.trainer_id else None

    @property
    def seeds(self) -> Seeds:
        return self._source.membership.seeds

    @property
    def cardinality(self) -> int:
        """How many elements this rank gets of an epoch, or a negative cardinality of tf.data's."""
        reading = self._reading
        is_certain = (
            reading.place.size == 1 or reading.total < 0 or reading.lockstep or self._is_even
        )
        return reading.turns() if is_certain else tf.data.UNKNOWN_CARDINALITY

    @property
    def first_length(self) -> int:
        """The cardinality of the next pass, which is smaller if that resumes an epoch."""
        if self._resumed and self.cardinality >= 0:
            return self._reading.turns_after(self._resumed)
        return self.cardinality

    def share_evenly(self) -> int:
        """From now on, give this rank equally many elements of each epoch. Returns the cardinality.

        By default, ranks that share a stream take its elements first come, first served.
        """
        self._is_even = True
        return self.cardinality

    def open(self) -> Reader:
        """Begin the next epoch, or the rest of the one that a loaded state is in."""
        if self._replay:
            return self._replay.open()
        share = self._next_share()
        state, self._resumed = self._resumed, None
        return EpochReader(self._source, share, (state.epoch, state.receipt) if state else None)

    def _next_share(self) -> Share:
        """How much of the next pass this rank may take, and how it keeps step with the others.

        A share's `quota` is the most elements that the rank takes. With a `window`, the ranks agree
        on each step, and one may be at most so many elements ahead.
        """
        reading, place, length = self._reading, self._reading.place, self.first_length
        if reading.lockstep and reading.total == tf.data.UNKNOWN_CARDINALITY:
            workers = self._source.session.config.workers_per_dispatcher
            return Share(window=min(workers, _WIDEST_WINDOW))
        if place.size == 1 or length < 0:
            return Share(expected=length)
        # Without lockstep, a rank of a shared stream knows its length only after `share_evenly`.
        if not reading.lockstep:
            return Share(quota=length, expected=length)
        # A quota alone would not keep the ranks in step if a fault loses elements.
        share = Share(quota=length, window=math.inf, expected=length)
        if place.rank > 0:  # Rank 0 alone reports the elements that are left over.
            return share
        left_over = (reading.total - (self._resumed.before if self._resumed else 0)) % place.size
        return dataclasses.replace(share, left_over=left_over, checks_the_rest=reading.is_asserted)


class ReplayableStart:
    """Lets a program look at the start of a stream that can be read only once, as Keras does.

    A stream with a trainer_id is like that. Its first elements are kept, and each reader starts
    with those. The first reader to go past them owns the stream, and all others fail from then on.
    """

    def __init__(self, open_stream: Callable[[], Reader]) -> None:
        self._open_stream = open_stream
        self._lock = threading.Lock()
        self._stream: Reader | None = None
        self._kept: list[Sequence[np.ndarray]] = []
        self._opened = 0
        self._owner: int | None = None

    def open(self) -> Reader:
        with self._lock:
            if self._owner is not None or self._opened == _MOST_ITERATORS:
                raise ConfigError(_ONLY_ONCE)
            if self._stream is None:
                self._stream = self._open_stream()
                weakref.finalize(self, self._stream.close)
            self._opened += 1
            return _ReplayingReader(self, self._opened)

    def poll(self, reader: int, position: int, timeout_s: float) -> Sequence[np.ndarray] | None:
        """The element at `position` for the reader with this number, or None if it is late."""
        with self._lock:
            assert self._stream
            if position == _ELEMENTS_KEPT and self._owner is None:
                self._owner, self._kept = reader, []
            if self._owner == reader:
                return self._stream.poll(timeout_s)
            if self._owner is not None:
                raise ConfigError(_ONLY_ONCE)
            if position == len(self._kept):
                if (arrays := self._stream.poll(timeout_s)) is None:
                    return None
                self._kept.append(arrays)
            # Each reader gets copies, since TensorFlow may change a tensor in place.
            return [a if a.dtype == object else aligned_copy(a) for a in self._kept[position]]

    def close(self, reader: int) -> None:
        if self._stream and self._owner == reader:
            self._stream.close()


class _ReplayingReader:
    """One iterator's place in the stream."""

    def __init__(self, replay: ReplayableStart, number: int) -> None:
        self._replay, self._number, self._position = replay, number, 0

    def poll(self, timeout_s: float) -> Sequence[np.ndarray] | None:
        arrays = self._replay.poll(self._number, self._position, timeout_s)
        if arrays is not None:
            self._position += 1
        return arrays

    def close(self) -> None:
        self._replay.close(self._number)
