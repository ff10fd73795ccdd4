"""Saves where a trainer stands in a stream, and makes the stream go on from a saved state.

A *stream* is one pipeline as the service delivers it, and a *pass* is one iterator's reading of one
epoch. A *rank* is one process of the training job. A *state* (client.streams.state) names the epoch
and what this rank has taken of it. For an *ordered* stream, which has the local order, that is a
count. For an unordered one it is also a *receipt*, with the ids of the examples. A running stream
can't be moved to another place, so loading a state starts a new stream there, behind the same
dataset.

With other numbers of ranks or workers a pipeline may be planned differently, and a state's
positions mean something only in the plan that counted them (its *layout*). So a stream with the
former plan runs the rest of the state's epoch, and one with the present plan runs all later epochs.
The two may differ in their *transfer*, the form in which elements arrive as arrays.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import logging
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from msgspec.structs import replace

from dsrun.client.states import whole
from dsrun.client.streams import state as states
from dsrun.client.streams.state import Layout, State
from dsrun.errors import ConfigError, PipelineError
from dsrun.frameworks.tensorflow import private
from dsrun.frameworks.tensorflow.graph import eager, stages, tensors
from dsrun.frameworks.tensorflow.graph.nodes import (
    AttrValue,
    Node,
    const,
    emit,
    make,
    signature,
    types_of,
)
from dsrun.frameworks.tensorflow.graph.stages import Decoding, arrivals
from dsrun.frameworks.tensorflow.graph.transfer import Transfer
from dsrun.frameworks.tensorflow.trainer.common.passes import PASSES, Reader
from dsrun.frameworks.tensorflow.trainer.ordered.shuffles import Shuffles
from dsrun.frameworks.tensorflow.trainer.ordered.stream import GraphDecoding, OrderedStream
from dsrun.frameworks.tensorflow.trainer.unordered import UnorderedStream
from dsrun.net import ids
from dsrun.net.arrays import FLAT, flattened
from dsrun.net.messages.trainers import Meter

log = logging.getLogger("dsrun")

_ROWS_IN_A_PACK = 64  # Where `_in_form` has to stack elements, it takes so many at a time.

_END = 1 << 62  # Added to an ElementCounter once its dataset has reported its end.
_numbers = itertools.count()


@dataclasses.dataclass(frozen=True)
class StartedStream:
    """A stream, and the state that it starts from."""

    stream: OrderedStream | UnorderedStream
    start: State
    why_only_between_epochs: str  # Empty if a state can also be saved within an epoch.
    assumption: str = ""  # What must be true for a resumed epoch to be right, if anything.
    shuffles: Shuffles | None = None  # Of an ordered stream.


@dataclasses.dataclass
class _LatestPass:
    """The pass that was opened last, which is the one that a state describes."""

    started: StartedStream
    start: State
    reader: Any  # A Reader that also has its epoch's `number`, and a `receipt` of what it gave.
    is_direct: bool  # Nothing prefetches between the dataset and the program.


class ResumableStream:
    """Opens the passes of a dataset from send_to_data_service, and keeps their state.

    It is that dataset's *feed*: the Python object that its elements come from.
    """

    def __init__(
        self,
        first: StartedStream,
        start_stream: Callable[[State, Layout | None], StartedStream],
        *,
        lockstep: bool,
        why_no_state: str,
    ) -> None:
        """Begin with the `first` stream.

        Args:
            start_stream: Starts another stream from a state. It is planned to have the given
                layout, or else as the first was.
            lockstep: The ranks that share the stream take equally many elements.
            why_no_state: Why there is no state even between epochs. Empty if there is one.
        """
        self.transfer, self.counter = first.stream.transfer, ElementCounter()
        self.passes = 0  # How many have been opened.
        self.is_next_direct = False  # The program itself iterates the next pass, with no prefetch.
        self.has_rival_iterator = False  # An older pass has been read since the latest was opened.
        self._start_stream, self._lockstep = start_stream, lockstep
        self._why_no_state = why_no_state
        self._identity, self._layout = first.start.identity, first.start.layout
        self._lock = threading.RLock()
        self._own = first  # The stream as this program's ranks and workers have it planned.
        # The stream for the rest of a loaded state's epoch, if that state has another layout.
        self._for_loaded_epoch: StartedStream | None = None
        self._first_start = first.start  # Of the first pass, or the first since a state was loaded.
        self._latest: _LatestPass | None = None  # None again once a state is loaded.
        self._is_loaded = self._is_even = self._has_warned_of_read_ahead = False

    @property
    def _upcoming(self) -> StartedStream:
        """The stream that the next pass reads."""
        return self._for_loaded_epoch or self._own

    @property
    def meter(self) -> Meter:
        return self._upcoming.stream.meter

    def share_evenly(self) -> int:
        """From now on, give this rank the same number of elements in every epoch, and return it.

        Otherwise the ranks that share an unordered stream take its elements first come, first
        served. The result is a cardinality of tf.data's, so it is negative if the number is unknown
        or infinite. The setting also holds for the streams that a loaded state starts later.
        """
        self._is_even = True
        if self._for_loaded_epoch:
            self._for_loaded_epoch.stream.share_evenly()
        return self._own.stream.share_evenly()

    def open(self) -> Reader:
        """Begin the next pass, which states describe from here on."""
        with self._lock:
            started, self._for_loaded_epoch = self._upcoming, None
            start = self._start_after(self._latest) if self._latest else self._first_start
            if start.has_ended:
                start = start.at_start_of(start.epoch + 1)
            # The dataset knows only this feed, so the stream's errors must be kept under this one
            # for the dataset's iterator to raise them.
            PASSES.adopt(started.stream, self)
            # An ordered stream's shuffles get the seeds that they would have locally, where a
            # shuffle draws new ones each time that it is started. So the seeds depend on how far
            # each pass is read, and on the `unread` iterators, which were made and never read. A
            # loaded state has its own count of draws, to which earlier iterators add nothing.
            unread = self.transfer.take_unread() if isinstance(self.transfer, GraphDecoding) else 0
            if started.shuffles:
                # `before` counts the epoch's elements that the ranks of earlier jobs have taken.
                read = functools.partial(_elements_read, self.counter, start.before + start.taken)
                started.shuffles.begin_pass(0 if self.loaded else unread, read)
                # The state records the epoch, and how often each shuffle has drawn before it.
                start = replace(start, draws=[start.epoch, *started.shuffles.counts])
            reader = started.stream.open()
            self.counter.reset()
            self._latest = _LatestPass(started, start, reader, self.is_next_direct)
            self.passes += 1
            self.is_next_direct = self.has_rival_iterator = False
            return _in_form(reader, started.stream.transfer, self.transfer)

    def _start_after(self, latest: _LatestPass) -> State:
        """The state at the start of the epoch after the `latest` pass.

        If that pass's reader was never given an epoch by the service, the same epoch is still next.
        """
        number = getattr(latest.reader, "number", None)
        return self._own.start.at_start_of(latest.start.epoch if number is None else number + 1)

    @property
    def loaded(self) -> State | None:
        """The loaded state, until a pass has taken it up."""
        return self._first_start if self._is_loaded and self._latest is None else None

    @property
    def first_length(self) -> int:
        """How many elements the next pass has, or a negative cardinality of tf.data's."""
        return self._upcoming.stream.first_length

    def state(self, consumed: int | None, *, may_end: bool = True) -> State:
        """Where this rank stands in the latest pass.

        Args:
            consumed: How many of the epoch's elements the program has used. None stands for all
                that have left the dataset.
            may_end: If False, an epoch that has been read to its end stays the current one. A
                checkpoint of an iterator needs that: one that was saved at its end must be restored
                at its end, and not in the next epoch.
        """
        if self._why_no_state:
            raise PipelineError(f"This stream has no state, because {self._why_no_state}.")
        with self._lock:
            latest = self._latest
            start = latest.start if latest else self._first_start
            count, has_ended = self.counter.read() if latest else (0, False)
            if consumed is not None:
                count, has_ended = _consumed_since(start, consumed, count), False
            if latest is None:
                return start
            if self.has_rival_iterator:
                raise PipelineError(
                    "This stream has no state while two of its iterators are in use. Send the "
                    "pipeline a second time for the other reader."
                )
            has_ended = has_ended and may_end
            if count and not has_ended:
                self._check_within_epoch(latest, is_told=consumed is not None)
            number = latest.reader.number
            receipt = latest.reader.receipt(count) if count or has_ended else start.receipt
            return replace(
                start,
                seeds=list(latest.started.stream.seeds),
                epoch=start.epoch if number is None else number,
                taken=start.taken + count,
                # A receipt has stamps by which changed input is noticed. Their times are left out,
                # since the state may be resumed on copies of the files.
                receipt=ids.undated(receipt),
                has_ended=has_ended,
            )

    def state_of_next_pass(self) -> State:
        """Where the next pass will start, for an iterator that has not read anything yet."""
        with self._lock:
            latest = self._latest
            if latest is None or self._why_no_state:
                return self.state(None)
            state = replace(self._start_after(latest), seeds=list(latest.started.stream.seeds))
            shuffles = self._own.shuffles
            return replace(state, draws=[state.epoch, *shuffles.at_next_pass()] if shuffles else [])

    def _check_within_epoch(self, latest: _LatestPass, *, is_told: bool) -> None:
        """Refuse a state within an epoch if there is none, and warn if its count may be too high.

        `is_told` means that the program has said how many elements it has consumed.
        """
        if why := latest.started.why_only_between_epochs:
            raise PipelineError(f"This stream has a state only between epochs, because {why}.")
        if not (is_told or latest.is_direct or self._has_warned_of_read_ahead):
            self._has_warned_of_read_ahead = True
            log.warning(
                "This state counts all that has left the service's dataset, including what later "
                "stages or a DataLoader have read ahead. To be exact, save "
                "state_dict(consumed=n) with the number of its elements that were trained on."
            )

    def load(self, saved: Any) -> None:
        """Check what a program has saved, and make the next pass go on from there."""
        if why := states.why_missing(saved):
            log.warning("The data starts afresh. No state was saved: %s", why)
            return
        if self._why_no_state:
            raise PipelineError(f"This stream can't take a state, because {self._why_no_state}.")
        self.start_from(states.load(saved, self._identity, lockstep=self._lockstep))

    def start_from(self, state: State) -> None:
        """Replace the streams, so that the next pass starts at `state`.

        If the state is within an epoch that was counted in another layout, this starts two streams:
        one for the rest of that epoch, and one for the later epochs.
        """
        # The state's epoch is taken up again if it is under way. So is one that this rank has
        # ended, if the layout is the same, since other ranks may still be in it and need this one's
        # receipt.
        needs_epoch = state.is_under_way or (state.has_ended and state.layout == self._layout)
        for_loaded_epoch, start = None, state
        if not needs_epoch:
            start = replace(state.at_start_of(state.epoch_to_read), layout=self._layout)
        elif not state.layout.has_positions_of(self._layout):
            for_loaded_epoch = self._start_stream(state, state.layout)
            start = replace(state.at_start_of(state.epoch + 1), layout=self._layout)
        own = self._start_stream(start, None)
        upcoming = for_loaded_epoch or own
        if state.is_under_way and upcoming.assumption:
            log.warning("The resumed epoch is right only if %s.", upcoming.assumption)
        with self._lock:
            self._own, self._for_loaded_epoch, self._latest = own, for_loaded_epoch, None
            self._first_start, self._is_loaded = upcoming.start, True
            if self._is_even:
                self.share_evenly()

    def note_end(self) -> None:
        """Note that the program has read a pass to its end, and warn if a resumed one was empty."""
        latest = self._latest
        # One of the two iterators is finished, so a state is clear again. Whichever it was, the
        # next epoch follows the latest pass.
        if self.has_rival_iterator:
            self.has_rival_iterator = False
        elif latest and latest.start.is_under_way and not self.counter.read()[0]:
            log.warning(
                "The resumed pass is empty: its state was saved after the last element of epoch "
                "%d. The next pass is the next epoch. To start with that, save after the loop.",
                latest.start.epoch,
            )


def _elements_read(counter: ElementCounter, before: int) -> float:
    """How many elements of the latest epoch the program has read. Infinity stands for its end."""
    given, has_ended = counter.read()
    return math.inf if has_ended else before + given


def _consumed_since(start: State, consumed: Any, given: int) -> int:
    """Check a program's count of an epoch's elements, and return how many came after `start`.

    `given` is how many have left the dataset since `start`.
    """
    count = whole("consumed", consumed.numpy() if tf.is_tensor(consumed) else consumed)
    if count < start.taken:
        raise ConfigError(
            f"consumed={count} lies before the state that this epoch was resumed from. It counts "
            f"from the epoch's start, so add the {start.taken} elements of that state."
        )
    if count > start.taken + given:
        raise ConfigError(
            f"consumed={count}, and this rank has read only {start.taken + given} elements of the "
            "epoch. Count the elements of the dataset that send_to_data_service returned."
        )
    return count - start.taken


def _in_form(reader: Reader, own: Decoding, wanted: Decoding) -> Reader:
    """A reader that gives the elements of `reader` as the arrays that `wanted` decodes.

    The dataset's graph was built for one plan's way to send elements, and a loaded state's plan may
    have another, its `own`. Then the elements are decoded and encoded again.
    """
    if _form(own) == _form(wanted):
        return reader
    opened = _OpenedFeed(reader, own)
    elements = arrivals(const(PASSES.number_of(opened)), own)
    # If `wanted` is no Transfer, the dataset was built for an ordered stream. It then expects no
    # elements from its reader, but a serialized graph, whose dataset it reads. So it is given the
    # graph of `elements`, once. `boxed` wraps those bytes in a scalar array.
    if not isinstance(wanted, Transfer):
        return _ConvertingReader(
            opened, iter([[tensors.boxed(emit(elements, {}).SerializeToString())]])
        )
    # Otherwise this process does what a worker would. `sending` encodes each element for the trip,
    # and the results are then packed in the form that `wanted` expects. `as_it_is` keeps TensorFlow
    # from rewriting or tuning this graph.
    rows = wanted.sending(elements)
    is_stacked = _form(wanted) == "stacked"
    graph = emit(eager.as_it_is(stages.batched(rows, _ROWS_IN_A_PACK) if is_stacked else rows), {})
    iterator = eager.ArrayIterator(eager.build(graph.SerializeToString()), types_of(wanted.rows))
    arrays: Iterator[Sequence[np.ndarray]] = iter(iterator.next, None)
    if wanted.packing == FLAT:
        arrays = (flattened([element]).arrays for element in arrays)
    return _ConvertingReader(opened, arrays)


def _form(transfer: Decoding) -> str | None:
    """How a transfer's arrays hold elements.

    The result is "" for one element at a time, "stacked" for several on a first axis, FLAT for
    several whose values are joined end to end, and None for a graph that gives the elements.
    """
    if not isinstance(transfer, Transfer):
        return None
    return transfer.packing if transfer.packing in ("", FLAT) else "stacked"


@dataclasses.dataclass(eq=False)
class _OpenedFeed:
    """A feed whose only pass is open already, so that a graph can read from that."""

    reader: Reader
    transfer: Decoding

    def open(self) -> Reader:
        return self.reader


class _ConvertingReader:
    """Gives the `arrays` that a graph makes of the opened feed's elements."""

    def __init__(self, opened: _OpenedFeed, arrays: Iterator[Sequence[np.ndarray]]) -> None:
        self._opened, self._arrays = opened, arrays

    def poll(self, timeout_s: float) -> Sequence[np.ndarray] | None:
        """The next arrays. Raises StopIteration at the end, as every Reader does.

        Other readers return None after `timeout_s`. This one ignores it, and waits until the graph
        gives something. If the feed has failed, its own error is raised in place of TensorFlow's.
        """
        try:
            return next(self._arrays)
        except tf.errors.OpError as error:
            raise PASSES.errors.pop(PASSES.number_of(self._opened), error) from None

    def close(self) -> None:
        self._opened.reader.close()


class ElementCounter:
    """Counts the elements that leave a dataset, and notes when the dataset has ended.

    A reader in Python can't do that, since it sees what is prefetched and not what is taken. So
    stages of the graph add to a variable. They find the variable by its name, because one that they
    captured would be copied with the dataset.
    """

    def __init__(self) -> None:
        self._name = f"dsrun_element_count_{next(_numbers)}"
        self._device = private.local_cpu()
        with private.eager_mode(), tf.device(self._device):
            self._handle = tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=[], shared_name=self._name)
        self.reset()

    def reset(self) -> None:
        with private.eager_mode(), tf.device(self._device):
            tf.raw_ops.AssignVariableOp(resource=self._handle, value=tf.constant(0, tf.int64))

    def read(self) -> tuple[int, bool]:
        """The count, and whether the end has been read too."""
        with private.eager_mode(), tf.device(self._device):
            value = int(tf.raw_ops.ReadVariableOp(resource=self._handle, dtype=tf.int64))
        return value % _END, value >= _END

    def counting(self, dataset: Node) -> Node:
        """Add stages that count each element and note the end. The cardinality stays the same."""
        # If a tensor's number of dimensions is unknown, a concatenation declares it a scalar. So
        # the map comes last, and declares the right shapes again.
        marked, specs = self.noting_the_end(dataset), dataset.specs
        return stages.mapped(marked, specs, lambda *parts: self._adding(1, dataset, *parts))

    def noting_the_end(self, dataset: Node) -> Node:
        """Append an empty dataset, the reading of which notes the end."""
        specs = dataset.specs
        once = stages.counting(1)
        mark = stages.mapped(once, once.specs, lambda zero: self._adding(_END, once, zero))
        # The zip reads `mark`, which adds _END, and then ends, since its second input is empty.
        nothing = stages.zipped(mark, stages.counting(0))
        nothing = stages.mapped(nothing, specs, lambda *_: [stages.zero(s.dtype) for s in specs])
        return make("ConcatenateDataset", dataset, nothing, **signature(specs))

    def counting_rows(self, batches: tf.data.Dataset) -> tf.data.Dataset:
        """Add a map that counts the rows of each batch, whose first tensor must be dense."""

        @tf.autograph.experimental.do_not_convert
        def count(*parts: Any) -> Any:
            self._add(tf.shape(tf.nest.flatten(parts)[0], tf.int64)[0])
            return parts if type(batches.element_spec) is tuple else parts[0]

        return batches.map(count)

    def with_the_end(self, batches: tf.data.Dataset) -> tf.data.Dataset:
        """As `noting_the_end`, for a tf.data.Dataset in place of a graph's node."""
        plain = tf.autograph.experimental.do_not_convert
        mark = tf.data.Dataset.from_tensors(np.int64(_END)).map(plain(lambda n: self._add(n)))
        nothing = tf.data.Dataset.zip(mark, batches.take(0)).map(plain(lambda _, batch: batch))
        return batches.concatenate(nothing)

    def _add(self, amount: tf.Tensor) -> tf.Tensor:
        """Add to the count, within a function that TensorFlow traces."""
        handle = tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=[], shared_name=self._name)
        tf.raw_ops.AssignAddVariableOp(resource=handle, value=amount)
        return amount

    def _adding(self, amount: int, dataset: Node, first: Node, *rest: Node) -> list[Node]:
        """The body of a map over `dataset` that adds to the count, and passes the element on."""
        handle = make(
            "VarHandleOp", shared_name=self._name, dtype=tf.int64, shape=AttrValue(shape={})
        )
        added = make("AssignAddVariableOp", handle, const(amount), dtype=tf.int64)
        return [stages.after(added, first, dataset.specs[0].dtype), *rest]
