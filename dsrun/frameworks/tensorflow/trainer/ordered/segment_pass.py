"""What the two kinds of pass over a segment, in maps.py and lanes.py, have in common.

A *segment* is a run of a pipeline's costly steps, which workers apply to inputs that the trainer
makes. It is *lossy* if the pipeline ignores its errors further on. A *pass* goes through the inputs
once. A *split* is one request to a worker: for all that comes of some inputs, or for a part of a
*lane*, which is what comes of one input such as a file.

`SegmentPass` asks for the splits, and `SplitReader` gives out their answers in order. In between
they are held by a `Window`. A `Pace` sizes the next split by the time and the bytes of earlier
ones, in *units*, which are inputs, or a lane's elements. The *run* is the running graph of the
trainer that reads the results.
"""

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
from dsrun.frameworks.tensorflow.trainer.ordered.program import SegmentSetup
from dsrun.net.arrays import Batch, joined
from dsrun.net.messages.data import Failure
from dsrun.net.messages.segments import Ask, Made
from dsrun.process import threads

AHEAD_BYTES = 256 << 20  # What one pass may have asked for, and not yet given to its reader.
# A split should take at most 0.1 s and 8 MiB. Each segment replaces the limit of units.
SPLIT_LIMITS = SplitLimits(0.1, 8 << 20, 1)
# At least so many splits should fit a worker's cache. It keeps only whole splits, so larger ones
# would leave much of it empty.
_SPLITS_IN_A_CACHE = 16
_EXIT_WAIT_S = 2.0
_MOST_SPLITS = 100_000  # The most that a CacheMap remembers.
_REFUSALS = 64  # After so many answers in a row were not kept, the caches are taken to be full.

Place = tuple[int, int]  # A split's first input, and its offset in that input's lane.
# With this for its offset, a Place is the key under which a lane's number of inputs is kept.
LANE = -1

Item = Union[Batch, Exception]

_input_threads: weakref.WeakKeyDictionary[threading.Thread, weakref.ref[SegmentPass]]
_input_threads = weakref.WeakKeyDictionary()


class CacheMap:
    """Remembers how a cached segment's splits were cut, and which worker keeps each answer.

    Later passes then ask that worker for the same split. For a segment that is not cached it
    remembers nothing.
    """

    def __init__(self, *, is_cached: bool) -> None:
        self._refusals = 0 if is_cached else _REFUSALS
        self._counts: dict[Place, int] = {}
        self.ranks: dict[Place, int] = {}  # The worker that keeps each answer.

    def count(self, place: Place, usual: int) -> int:
        """The size of the split at this place: the one that it had before, or else `usual`.

        A new size is remembered, unless this map or the workers' caches are full.
        """
        if self._refusals < _REFUSALS and len(self._counts) < _MOST_SPLITS:
            return self._counts.setdefault(place, usual)
        return self._counts.get(place, usual)

    def is_known(self, place: Place) -> bool:
        return place in self._counts

    def note(self, place: Place, rank: int, *, is_kept: bool) -> None:
        """Note which worker has answered a split, and whether it keeps that answer."""
        if is_kept:
            self.ranks[place], self._refusals = rank, 0
        elif self.is_known(place):
            self.ranks.pop(place, None)
            self._refusals += 1


class SkeletonRun(Protocol):
    """What a pass needs of the run of the trainer's graph that it belongs to. See stream.Run."""

    paces: list[Pace]
    cache_maps: list[CacheMap]
    failure: Exception | None

    @property
    def pool(self) -> RunnerPool: ...

    def ask_for(self, setup: SegmentSetup, key: int) -> Ask: ...
    def inputs_of(self, setup: SegmentSetup) -> tf.Tensor: ...
    def fail(self, error: Exception) -> None: ...
    def note_changes(self, setup: SegmentSetup, made: Made) -> None: ...
    def error_for_graph(self, setup: SegmentSetup, error: Exception) -> ElementError: ...
    def cause_of(self, error: tf.errors.OpError) -> Exception: ...


class SegmentPass:
    """A thread that reads a segment's inputs, and asks workers for what comes of them.

    `key` seeds the pass's random draws. `changed` guards its state, and is notified of each change.
    """

    def __init__(self, run: SkeletonRun, setup: SegmentSetup, key: int) -> None:
        self.run, self.setup, self.key = run, setup, key
        self.pace = run.paces[setup.number]
        # A resumed pass starts anywhere, so no other will have its splits.
        is_resumed = setup.first_position > 0
        self.cache_map = CacheMap(is_cached=False) if is_resumed else run.cache_maps[setup.number]
        self.changed = threading.Condition()
        self.is_closed = False
        self._inputs: eager.ArrayIterator | None = None
        self._rest: Batch | None = None  # Inputs that have been read, and not yet put into a split.
        # The place of each split that its worker was asked to keep.
        self.places: weakref.WeakKeyDictionary[Split, Place] = weakref.WeakKeyDictionary()

    def start(self, unread: int) -> None:
        """Start the thread that reads the inputs.

        It first makes and drops `unread` iterators over them. The local pipeline would have made
        those too, and each advances the seeds of the shuffles among the inputs.
        """
        self.input_thread = threads.start("feeder", lambda: self._read_inputs(unread), self._fail)
        _input_threads[self.input_thread] = weakref.ref(self)

    def _read_inputs(self, unread: int) -> None:
        try:
            types = self.setup.segment.input_transfer.carriers
            for _ in range(unread + 1):
                self._inputs = eager.ArrayIterator(self.run.inputs_of(self.setup), types)
            self._ask_for_splits()
        finally:
            self._inputs = None

    def _ask_for_splits(self) -> None:
        """Keep reading inputs and asking for splits, until none is left or the pass is closed."""
        raise NotImplementedError

    def _fail(self, error: Exception) -> None:
        if not self.is_closed:
            self.run.fail(error)

    def next_inputs(self, most: int) -> tuple[Batch | None, Exception | None]:
        """Up to `most` further inputs, and the error that follows them. At the end, neither.

        Only a lossy segment's inputs go on after an error.
        """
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
            if not self.setup.segment.lossy:
                self._inputs = None
            return joined(rows) if rows else None, self.run.cause_of(error)
        return joined(rows) if rows else None, None

    def ask(self, window: Window, ask: Ask, inputs: Batch, position: int) -> Split:
        """Ask for a split, whose first input is at `position` among the segment's inputs.

        If workers cache the segment, the request goes to the worker that has the answer, or else
        says that the answer should be kept.
        """
        # Only a lane's splits form a chain, which one runner answers.
        is_lane = window.chain is not None
        units, pace = ask.count or inputs.count, self.pace
        input_bytes = 0 if is_lane else inputs.size_bytes
        place = position, ask.offset
        cached_at, ask.keeps = self.cache_map.ranks.get(place), self.cache_map.is_known(place)

        def note(answer: tuple[Made, list[np.ndarray]]) -> Any:
            """Tell the pace how long an answer took, and how large it is."""
            made, size_bytes = answer[0], max(input_bytes, Batch(answer[1]).size_bytes)
            count = sum(item if isinstance(item, int) else 1 for item in made.items)
            if made.making_s:  # An answer from a cache has no time, and says nothing of the pace.
                done = count if is_lane else units
                most = SPLIT_LIMITS.size_bytes
                most = min(most, made.cache_bytes // _SPLITS_IN_A_CACHE or most)
                pace.limits = pace.limits._replace(size_bytes=most)
                pace.note(done, made.making_s, size_bytes, made.width)
            return answer

        span = f" to {position + units - 1}" if units > 1 and not is_lane else ""
        text = f"Input {position}{span} of this pipeline's {self.setup.segment.name}"

        def name(_: int) -> str:
            """What messages call this split.

            A lane's chain keeps this function, so it must not refer to the chain or the pass.
            """
            return text

        request = ask, inputs.arrays
        is_typical = not is_lane and cached_at is None and pace.is_typical(units)
        split = window.ask(
            request, name, units=units, prepare=note, is_typical=is_typical, cached_at=cached_at
        )
        if ask.keeps:
            self.places[split] = place
        return split

    def close(self) -> None:
        with self.changed:
            self.is_closed = True
            self.changed.notify_all()


class SplitReader:
    """Gives a reader the elements and the errors of some splits, one split after the other."""

    def __init__(self, owner: SegmentPass) -> None:
        self._run, self._setup = owner.run, owner.setup
        self._cache_map, self._places = owner.cache_map, owner.places
        self._items: collections.deque[Item] = collections.deque()
        self._error: Exception | None = None
        self._is_over = False

    def _next_items(self, timeout_s: float) -> Sequence[Item] | None:
        """What follows, or None if that is not there yet. Raises StopIteration at the end."""
        raise NotImplementedError

    def poll(self, timeout_s: float) -> Sequence[np.ndarray] | None:
        """The next arrays, or None if they are not there yet. Errors are raised in their place."""
        run, setup = self._run, self._setup
        # The program has caught the last error and reads on. But a segment that is not lossy may
        # have dropped other elements along with the failed one, so the run fails.
        if self._error:
            run.fail(self._error)
            self._is_over = True
        if self._is_over:
            raise StopIteration
        try:
            if not (self._items or run.failure):
                self._items.extend(self._next_items(timeout_s) or ())
        except DsrunError as error:
            run.fail(error)
        if run.failure:
            self._is_over = True
            raise run.error_for_graph(setup, run.failure)
        item = self._items.popleft() if self._items else None
        if isinstance(item, Exception):
            self._error = None if setup.segment.lossy else item
            raise run.error_for_graph(setup, item)
        if item and setup.is_last:  # Only the segments at the end count toward the rank's elements.
            run.pool.meter.elements += item.count
        return item.arrays if item else None

    def _take(self, window: Window) -> tuple[Made, list[Item]]:
        """Take the window's first split, which is finished, and return its answer and its items.

        The answer lists errors and counts of elements. Each count stands for the next group of
        arrays, which has one array for each of an element's components.
        """
        made, arrays = window.take(split := window.first)
        # The segment's Python code has changed its own state on the worker.
        if made.changes:
            self._run.note_changes(self._setup, made)
        if place := self._places.pop(split, None):
            self._cache_map.note(place, split.worker, is_kept=made.is_kept)
        width, items, rest = len(self._setup.segment.transfer.specs), [], iter(arrays)
        for item in made.items:
            items.append(
                worker_error(item.code, f"On {split.where}: {item.summary}")
                if isinstance(item, Failure)
                else Batch([next(rest) for _ in range(width)], item)
            )
        return made, items


@atexit.register
def _await_input_threads() -> None:
    """Close all passes at Python's exit, and wait for their threads.

    A thread that returns from TensorFlow while Python shuts down aborts the process.
    """
    running, deadline = dict(_input_threads), time.monotonic() + _EXIT_WAIT_S
    for reference in running.values():
        if owner := reference():
            owner.close()
    for thread in running:
        thread.join(max(0.0, deadline - time.monotonic()))
