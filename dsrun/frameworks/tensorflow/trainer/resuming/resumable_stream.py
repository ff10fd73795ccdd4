"""A stream whose place can be saved. A loaded state replaces it with one that starts there.

With other numbers of ranks or workers a pipeline may be planned differently. A state's positions
belong to the former plan, so that runs the rest of the state's epoch, and `adapted` reads it
through the dataset that was built for the other plan.

`ElementCounter` counts the elements that leave a dataset, since a reader in Python sees only what
is prefetched.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import logging
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import tensorflow as tf
from msgspec.structs import replace

from dsrun.client.loaders.state import whole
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
from dsrun.frameworks.tensorflow.trainer.ordered.stream import AsGraph
from dsrun.net import ids
from dsrun.net.arrays import FLAT, flattened
from dsrun.net.messages.trainers import Meter, Seeds

log = logging.getLogger("dsrun")

_PACK = 64

_END = 1 << 62  # Added once the dataset's reader has been told that no element is left.
_numbers = itertools.count()


class Stream(Protocol):
    """An ordered or an unordered one. Its readers have a `number` and a `receipt`."""

    meter: Meter

    @property
    def transfer(self) -> Decoding: ...
    @property
    def seeds(self) -> Seeds: ...
    @property
    def first_length(self) -> int: ...

    def open(self) -> Any: ...
    def share_evenly(self) -> int: ...


@dataclasses.dataclass(frozen=True)
class StartedStream:
    """A stream, and the state that it starts from."""

    stream: Stream
    start: State
    why_not: str  # No state can say where one of its epochs stands.
    doubt: str
    shuffles: Shuffles | None = None


@dataclasses.dataclass
class _Pass:
    """The latest one, which a state describes."""

    sent: StartedStream
    start: State
    reader: Any
    is_direct: bool  # Nothing prefetches between the dataset and the program.


class ResumableFeed:
    """`send` makes a stream that starts from a state, with a layout or else that of the first."""

    def __init__(
        self,
        first: StartedStream,
        send: Callable[[State, Layout | None], StartedStream],
        *,
        lockstep: bool,
        never: str,
    ) -> None:
        """`never` says why there is no state between epochs either, if that is so."""
        self.transfer, self.tally = first.stream.transfer, ElementCounter()
        self.passes = 0
        self.is_next_direct = False
        self.is_overtaken = False  # An older pass has been read since the latest was opened.
        self._send, self._lockstep, self._never = send, lockstep, never
        self._identity, self._layout = first.start.identity, first.start.layout
        self._lock = threading.RLock()
        self._sent = first
        self._borrowed: StartedStream | None = None  # For the rest of a loaded state's epoch.
        self._next = first.start
        self._latest: _Pass | None = None
        self._is_loaded = self._is_even = self._has_warned = False

    @property
    def meter(self) -> Meter:
        return (self._borrowed or self._sent).stream.meter

    def share_evenly(self) -> int:
        self._is_even = True
        if self._borrowed:
            self._borrowed.stream.share_evenly()
        return self._sent.stream.share_evenly()

    def open(self) -> Reader:
        with self._lock:
            sent, self._borrowed = self._borrowed or self._sent, None
            start = self._next if self._latest is None else self._after(self._latest)
            if start.has_ended:
                start = start.at_start_of(start.epoch + 1)
            PASSES.adopt(sent.stream, self)
            unread = self.transfer.take_unread() if isinstance(self.transfer, AsGraph) else 0
            if sent.shuffles:
                read = functools.partial(_read_of, self.tally, start.before + start.taken)
                sent.shuffles.begin_pass(0 if self.loaded else unread, read)
                start = replace(start, draws=[start.epoch, *sent.shuffles.counts])
            reader = sent.stream.open()
            self.tally.reset()
            self._latest = _Pass(sent, start, reader, self.is_next_direct)
            self.passes, self.is_next_direct = self.passes + 1, False
            self.is_overtaken = False
            return adapted(reader, sent.stream.transfer, self.transfer)

    def _after(self, latest: _Pass) -> State:
        number = getattr(latest.reader, "number", None)
        return self._sent.start.at_start_of(latest.start.epoch if number is None else number + 1)

    @property
    def loaded(self) -> State | None:
        """The loaded state, until a pass has taken it up."""
        return self._next if self._is_loaded and self._latest is None else None

    @property
    def first_length(self) -> int:
        """Of that pass."""
        return (self._borrowed or self._sent).stream.first_length

    def state(self, consumed: int | None, *, may_end: bool = True) -> State:
        """Unless it `may_end`, an epoch that has been read to its end stays the current one."""
        if self._never:
            raise PipelineError(f"This stream has no state, because {self._never}.")
        with self._lock:
            latest, (given, has_ended) = self._latest, self.tally.read()
            start = latest.start if latest else self._next
            count = given if latest else 0
            if consumed is not None:
                count, has_ended = _since(start, consumed, count), False
            if latest is None:
                return start
            if self.is_overtaken:
                raise PipelineError(
                    "This stream has no state while two of its iterators are in use. Send the "
                    "pipeline a second time for the other reader."
                )
            has_ended &= may_end
            if count and not has_ended:
                self._check_countable(latest, is_told=consumed is not None)
            number = latest.reader.number
            receipt = latest.reader.receipt(count) if count or has_ended else start.receipt
            return replace(
                start,
                seeds=list(latest.sent.stream.seeds),
                epoch=start.epoch if number is None else number,
                taken=start.taken + count,
                receipt=ids.undated(receipt),
                has_ended=has_ended,
            )

    def state_of_next_pass(self) -> State:
        with self._lock:
            latest = self._latest
            if latest is None or self._never:
                return self.state(None)
            state = replace(self._after(latest), seeds=list(latest.sent.stream.seeds))
            shuffles = self._sent.shuffles
            return replace(state, draws=[state.epoch, *shuffles.at_next_pass()] if shuffles else [])

    def _check_countable(self, latest: _Pass, *, is_told: bool) -> None:
        if latest.sent.why_not:
            raise PipelineError(
                f"This stream has a state only between epochs, because {latest.sent.why_not}."
            )
        if not (is_told or latest.is_direct or self._has_warned):
            self._has_warned = True
            log.warning(
                "This state counts all that has left the service's dataset, including what later "
                "stages or a DataLoader have read ahead. To be exact, save "
                "state_dict(consumed=n) with the number of its elements that were trained on."
            )

    def load(self, saved: Any) -> None:
        if why := states.why_missing(saved):
            log.warning("The data starts afresh. No state was saved: %s", why)
            return
        if self._never:
            raise PipelineError(f"This stream can't take a state, because {self._never}.")
        self.start_from(states.load(saved, self._identity, lockstep=self._lockstep))

    def start_from(self, state: State) -> None:
        # Other ranks may still be in an epoch that this one has ended, and need its receipt.
        is_bound = state.is_under_way or (state.has_ended and state.layout == self._layout)
        borrowed, start = None, state
        if not is_bound:
            state = start = replace(
                state.at_start_of(state.epoch + state.has_ended), layout=self._layout
            )
        elif not state.layout.has_positions_of(self._layout):
            borrowed = self._send(state, state.layout)
            start = replace(state.at_start_of(state.epoch + 1), layout=self._layout)
        sent = self._send(start, None)
        if state.is_under_way and (doubt := (borrowed or sent).doubt):
            log.warning("The resumed epoch is right only if %s.", doubt)
        with self._lock:
            self._sent, self._borrowed, self._latest = sent, borrowed, None
            self._next, self._is_loaded = (borrowed or sent).start, True
            if self._is_even:
                self.share_evenly()

    def note_end(self) -> None:
        """The program has read a pass to its end."""
        latest = self._latest
        if self.is_overtaken:  # Whichever epoch has ended, the next one follows the latest.
            self.is_overtaken = False
        elif latest and latest.start.is_under_way and not self.tally.read()[0]:
            log.warning(
                "The resumed pass is empty: its state was saved after the last element of epoch "
                "%d. The next pass is the next epoch. To start with that, save after the loop.",
                latest.start.epoch,
            )


def _read_of(tally: ElementCounter, before: int) -> float:
    """How many elements of the latest epoch the program has read. Infinity stands for its end."""
    given, has_ended = tally.read()
    return math.inf if has_ended else before + given


def _since(start: State, consumed: Any, given: int) -> int:
    """How many of the consumed elements came after the start."""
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


def adapted(reader: Reader, own: Decoding, wanted: Decoding) -> Reader:
    """A reader whose arrays are in the `wanted` form."""
    if _form(own) == _form(wanted):
        return reader
    opened = _Opened(reader, own)
    elements = arrivals(const(PASSES.number_of(opened)), own)
    if not isinstance(wanted, Transfer):
        return _Adapter(opened, iter([[tensors.boxed(emit(elements, {}).SerializeToString())]]))
    rows = wanted.sending(elements)
    is_stacked = _form(wanted) == "stacked"
    graph = emit(eager.as_it_is(stages.batched(rows, _PACK) if is_stacked else rows), {})
    iterator = eager.ArrayIterator(eager.build(graph.SerializeToString()), types_of(wanted.rows))
    arrays: Iterator[Sequence[np.ndarray]] = iter(iterator.next, None)
    if wanted.packing == FLAT:
        arrays = (flattened([element]).arrays for element in arrays)
    return _Adapter(opened, arrays)


def _form(transfer: Decoding) -> str | None:
    if not isinstance(transfer, Transfer):
        return None
    return transfer.packing if transfer.packing in ("", FLAT) else "stacked"


class _Opened:
    """A feed with one pass, which is open already."""

    def __init__(self, reader: Reader, transfer: Decoding) -> None:
        self.reader, self.transfer = reader, transfer

    def open(self) -> Reader:
        return self.reader


class _Adapter:
    """Gives the arrays that a graph on top of the opened feed makes."""

    def __init__(self, opened: _Opened, arrays: Iterator[Sequence[np.ndarray]]) -> None:
        self._opened, self._arrays = opened, arrays

    def poll(self, timeout_s: float) -> Sequence[np.ndarray] | None:
        try:
            return next(self._arrays)
        except tf.errors.OpError as error:
            raise PASSES.errors.pop(PASSES.number_of(self._opened), error) from None

    def close(self) -> None:
        self._opened.reader.close()


class ElementCounter:
    """A variable that functions find by name. A captured one would be copied with its dataset."""

    def __init__(self) -> None:
        self._name = f"dsrun_tally_{next(_numbers)}"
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
        """The same elements, with the same cardinality."""
        # The map comes last, since a concatenation takes an unknown rank for that of a scalar.
        marked, specs = self.noting_the_end(dataset), dataset.specs
        return stages.mapped(marked, specs, lambda *parts: self._adding(1, dataset, *parts))

    def noting_the_end(self, dataset: Node) -> Node:
        specs = dataset.specs
        once = stages.counting(1)
        mark = stages.mapped(once, once.specs, lambda zero: self._adding(_END, once, zero))
        nothing = stages.zipped(mark, stages.counting(0))
        nothing = stages.mapped(nothing, specs, lambda *_: [stages.zero(s.dtype) for s in specs])
        return make("ConcatenateDataset", dataset, nothing, **signature(specs))

    def counting_rows(self, batches: tf.data.Dataset) -> tf.data.Dataset:
        """For batches of elements that have not been counted, and whose first part is dense."""

        @tf.autograph.experimental.do_not_convert
        def count(*parts: Any) -> Any:
            self._add(tf.shape(tf.nest.flatten(parts)[0], tf.int64)[0])
            return parts if type(batches.element_spec) is tuple else parts[0]

        return batches.map(count)

    def with_the_end(self, batches: tf.data.Dataset) -> tf.data.Dataset:
        """As `noting_the_end`, for a dataset of the user's."""
        plain = tf.autograph.experimental.do_not_convert
        mark = tf.data.Dataset.from_tensors(np.int64(_END)).map(plain(lambda n: self._add(n)))
        nothing = tf.data.Dataset.zip(mark, batches.take(0)).map(plain(lambda _, batch: batch))
        return batches.concatenate(nothing)

    def _add(self, amount: tf.Tensor) -> tf.Tensor:
        handle = tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=[], shared_name=self._name)
        tf.raw_ops.AssignAddVariableOp(resource=handle, value=amount)
        return amount

    def _adding(self, amount: int, dataset: Node, first: Node, *rest: Node) -> list[Node]:
        handle = make(
            "VarHandleOp", shared_name=self._name, dtype=tf.int64, shape=AttrValue(shape={})
        )
        added = make("AssignAddVariableOp", handle, const(amount), dtype=tf.int64)
        return [stages.after(added, first, dataset.specs[0].dtype), *rest]
