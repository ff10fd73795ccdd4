"""One pass over one segment: what its two kinds have in common."""

from __future__ import annotations

import atexit
import collections
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Any, Protocol, Union

import numpy as np
import tensorflow as tf

from dsrun.client.loaders.pace import Pace, SplitLimits
from dsrun.client.loaders.runner_pool import RunnerPool
from dsrun.client.loaders.splits import Split
from dsrun.client.loaders.window import Window
from dsrun.errors import DsrunError
from dsrun.frameworks.tensorflow.graph import eager
from dsrun.frameworks.tensorflow.private import worker_error
from dsrun.frameworks.tensorflow.trainer.common.passes import ElementError
from dsrun.frameworks.tensorflow.trainer.ordered.homes import Place, SplitHomes
from dsrun.frameworks.tensorflow.trainer.ordered.program import Stage
from dsrun.net.arrays import Batch, joined
from dsrun.net.messages.data import Failure
from dsrun.net.messages.segments import Ask, Made
from dsrun.process import threads

AHEAD_BYTES = 256 << 20  # What one pass may have asked for, and not yet given to its reader.
SPLIT_LIMITS = SplitLimits(0.1, 8 << 20, 1)  # Each segment has its own limit of units.
_SPLITS_IN_A_CACHE = 16  # It keeps whole splits, so larger ones would leave much of it empty.
_EXIT_WAIT_S = 2.0

Item = Union[Batch, Exception]

_feeders: weakref.WeakKeyDictionary[threading.Thread, weakref.ref[SegmentPass]]
_feeders = weakref.WeakKeyDictionary()


class Epoch(Protocol):
    """What a pass needs of the epoch that it belongs to."""

    paces: list[Pace]
    homes: list[SplitHomes]
    failure: Exception | None

    @property
    def pool(self) -> RunnerPool: ...

    def ask_for(self, stage: Stage, key: int) -> Ask: ...
    def inputs_of(self, stage: Stage) -> tf.Tensor: ...
    def fail(self, error: Exception) -> None: ...
    def note_changes(self, stage: Stage, made: Made) -> None: ...
    def raised(self, stage: Stage, error: Exception) -> ElementError: ...
    def cause_of(self, error: tf.errors.OpError) -> Exception: ...


class SegmentPass:
    """A thread reads the segment's inputs, and asks workers for what comes of them."""

    def __init__(self, epoch: Epoch, stage: Stage, key: int) -> None:
        self.epoch, self.stage, self.key = epoch, stage, key
        self.pace = epoch.paces[stage.number]
        # A resumed pass starts anywhere, so no other will have its splits.
        self.homes = SplitHomes(is_cached=False) if stage.first else epoch.homes[stage.number]
        self.changed = threading.Condition()
        self.is_closed = False
        self._inputs: eager.ArrayIterator | None = None
        self._rest: Batch | None = None
        self.places: weakref.WeakKeyDictionary[Split, Place] = weakref.WeakKeyDictionary()

    def start(self, unread: int) -> None:
        """It first makes the `unread` iterators that the local pipeline would have made."""
        self.feeder = threads.start("feeder", lambda: self._run(unread), self._fail)
        _feeders[self.feeder] = weakref.ref(self)

    def _run(self, unread: int) -> None:
        try:
            types = self.stage.segment.input_transfer.carriers
            for _ in range(unread + 1):
                self._inputs = eager.ArrayIterator(self.epoch.inputs_of(self.stage), types)
            self._feed()
        finally:
            self._inputs = None

    def _feed(self) -> None:
        raise NotImplementedError

    def _fail(self, error: Exception) -> None:
        if not self.is_closed:
            self.epoch.fail(error)

    def gather(self, most: int) -> tuple[Batch | None, Exception | None]:
        """The next inputs, and the error that follows them. Neither, at their end."""
        rows: list[Batch] = []
        try:
            while self._inputs and most:
                if self._rest is None and (arrays := self._inputs.next()):
                    self._rest = Batch(arrays, len(arrays[0]))
                if self._rest is None:
                    self._inputs = None
                else:
                    first, self._rest = self._rest.split(most)
                    rows.append(first)
                    most -= first.count
        except tf.errors.OpError as error:
            if not self.stage.segment.lossy:
                self._inputs = None
            return joined(rows) if rows else None, self.epoch.cause_of(error)
        return joined(rows) if rows else None, None

    def ask(self, window: Window, ask: Ask, inputs: Batch, position: int) -> Split:
        """Asks for a split, whose first input is at `position` among the segment's inputs."""
        is_lane = window.chain is not None
        units, pace = ask.count or inputs.count, self.pace
        input_bytes = 0 if is_lane else inputs.size_bytes
        cached_at, ask.keeps = (
            self.homes.ranks.get((position, ask.offset)),
            self.homes.is_known((position, ask.offset)),
        )

        def note(answer: tuple[Made, list[np.ndarray]]) -> Any:
            made, size_bytes = answer[0], max(input_bytes, Batch(answer[1]).size_bytes)
            count = sum(item if isinstance(item, int) else 1 for item in made.items)
            if made.making_s:  # It has not come from a cache.
                done = count if is_lane else units
                most = SPLIT_LIMITS.size_bytes
                most = min(most, made.cache_bytes // _SPLITS_IN_A_CACHE or most)
                pace.limits = pace.limits._replace(size_bytes=most)
                pace.note(done, made.making_s, size_bytes, made.width)
            return answer

        span = f" to {position + units - 1}" if units > 1 and not is_lane else ""
        text = f"Input {position}{span} of this pipeline's {self.stage.segment.name}"

        def name(_: int) -> str:  # A chain keeps this, so it must not hold the chain or the pass.
            return text

        request = ask, inputs.arrays
        is_typical = not is_lane and cached_at is None and pace.is_typical(units)
        split = window.ask(
            request, name, units=units, prepare=note, is_typical=is_typical, cached_at=cached_at
        )
        if ask.keeps:
            self.places[split] = position, ask.offset
        return split

    def close(self) -> None:
        with self.changed:
            self.is_closed = True
            self.changed.notify_all()


class InOrder:
    """Gives a reader the elements and the errors of some splits, one split after the other."""

    def __init__(self, owner: SegmentPass) -> None:
        self._epoch, self._stage = owner.epoch, owner.stage
        self._homes, self._places = owner.homes, owner.places
        self._items: collections.deque[Item] = collections.deque()
        self._error: Exception | None = None
        self._is_over = False

    def _more(self, timeout_s: float) -> Sequence[Item] | None:
        """What follows, or None if that is not there yet. Raises StopIteration at the end."""
        raise NotImplementedError

    def poll(self, timeout_s: float) -> Sequence[np.ndarray] | None:
        epoch, stage = self._epoch, self._stage
        if self._error:  # The trainer has ignored it, and this segment has dropped more than that.
            epoch.fail(self._error)
            self._is_over = True
        if self._is_over:
            raise StopIteration
        try:
            if not (self._items or epoch.failure):
                self._items.extend(self._more(timeout_s) or ())
        except DsrunError as error:
            epoch.fail(error)
        if epoch.failure:
            self._is_over = True
            raise epoch.raised(stage, epoch.failure)
        item = self._items.popleft() if self._items else None
        if isinstance(item, Exception):
            self._error = None if stage.segment.lossy else item
            raise epoch.raised(stage, item)
        if item and stage.is_last:
            epoch.pool.meter.elements += item.count
        return item.arrays if item else None

    def _take(self, window: Window) -> tuple[Made, list[Item]]:
        """Takes the window's first split, which is finished, and unpacks it."""
        made, arrays = window.take(split := window.first)
        if made.changes:
            self._epoch.note_changes(self._stage, made)
        if place := self._places.pop(split, None):
            self._homes.note(place, split.worker, is_kept=made.is_kept)
        width, items, rest = len(self._stage.segment.transfer.specs), [], iter(arrays)
        for item in made.items:
            items.append(
                worker_error(item.code, f"On {split.where}: {item.summary}")
                if isinstance(item, Failure)
                else Batch([next(rest) for _ in range(width)], item)
            )
        return made, items


@atexit.register
def _await_feeders() -> None:
    """A thread that returns from TensorFlow while Python shuts down aborts the process."""
    feeders, deadline = dict(_feeders), time.monotonic() + _EXIT_WAIT_S
    for reference in feeders.values():
        if owner := reference():
            owner.close()
    for thread in feeders:
        thread.join(max(0.0, deadline - time.monotonic()))
