"""Replaces a pipeline's cache() on an unordered stream, in the memory of each worker's runner.

A *task* is one worker's share of an epoch, and a *pass* is one reading of the cache's input, of
which a repeat makes several. A *gate* before the cache is a filter that lets through the positions
that the task owns. The coordinator gives those out in ranges (*splits*). In each pass, a task first
serves what the cache has of its splits (the *hits*), and then lets the rest through the gate.

Each example has an *id*, made of its pass, its position, and its index among what comes of that
position, such as a file's records. An element's *label* holds the ranges of its examples' ids. A
*token* is an array that travels with a block of elements, whose release shows that they have left
the pipeline (see labeller.py).

Elements are kept in blocks, with the ids that they would have in pass 0. They are served only once
the pass that made them has reached its end (`seal`), which shows that nothing more comes of their
positions. The graph's side is `cached` in plan.unordered.worker_stages.
"""

from __future__ import annotations

import dataclasses
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from dsrun.frameworks.tensorflow.runner.unordered.labeller import Labeller
from dsrun.net import ids
from dsrun.net.ids import IdSet
from dsrun.net.messages.data import CacheSpec
from dsrun.net.messages.workers import Deal, GateSizes
from dsrun.worker.runner import OVERHEAD_BYTES, CacheRoom

Splits = Sequence[tuple[int, int]]


@dataclasses.dataclass(eq=False)
class _Block:
    """Some cached elements, with one row for each in every column."""

    columns: Sequence[tf.Tensor]
    costs: np.ndarray  # Of each row, in bytes.
    ranges: np.ndarray  # Of each row's ids.
    labels: np.ndarray  # The ranges, each grown over the ids after it that gave no element.

    def rows(self, are_wanted: np.ndarray) -> _Block:
        """A block of only the rows that the mask selects."""
        if are_wanted.all():
            return self
        rows = np.flatnonzero(are_wanted)
        with tf.device("CPU"):
            columns = [tf.gather(column, rows) for column in self.columns]
        return _Block(columns, self.costs[rows], self.ranges[rows], self.labels[rows])


class ElementCache:
    """The elements that a runner keeps for one cache() of one pipeline, over all epochs.

    `width` is the number of digits in an id, and `room` is the runner's memory budget for caches.
    """

    def __init__(self, name: str, width: int, room: CacheRoom) -> None:
        self.name, self.width, self.room = name, width, room
        self.lock = threading.RLock()
        self.held = IdSet(width)  # The positions of which it has all elements.
        self.blocks: list[_Block] = []
        self.ends: dict[int, int] = {}  # By gate: a position from which on it has no input.
        self.is_full = False  # A pass has had more elements than there was room for.

    def admitted(self, block: _Block) -> _Block:
        """Charge a block to the runner's room for as long as the block lives, and return it."""
        size_bytes = int(block.costs.sum()) + OVERHEAD_BYTES
        self.room.take(self.name, size_bytes)
        weakref.finalize(block, self.room.take, self.name, -size_bytes).atexit = False
        return block

    def only(self, blocks: list[_Block], wanted: IdSet) -> list[_Block]:
        """Cut blocks down to the rows whose ids are `wanted`, and return those that keep any.

        It empties the given list as it goes, so that each old block is freed, and gives its room
        back, before the next is copied.
        """
        kept = []
        while blocks:
            block = blocks.pop()
            if (are_wanted := wanted.covers(block.ranges)).any():
                kept.append(block if are_wanted.all() else self.admitted(block.rows(are_wanted)))
        return kept[::-1]


class CachePass:
    """One task's pass over a cache: first what that holds of the task's splits, then the rest."""

    def __init__(
        self, cache: ElementCache, labeller: Labeller, number: int, splits: Mapping[int, Splits]
    ) -> None:
        """Begin pass `number`, in which the task owns these `splits` at each gate."""
        self.cache, self._labeller, self._number = cache, labeller, number
        self._new: list[_Block] = []  # The blocks that this pass has made, until `seal`.
        # The ids that the gates let through and that may be kept.
        self._passed: list[np.ndarray] = []
        self._ran_out_of_room = False
        self._owned = owned = IdSet(cache.width, [self._ranges(g, s) for g, s in splits.items()])
        with cache.lock:
            # A full cache drops the positions that the task no longer owns, to make room for its
            # own. It does not if some of the epoch was delivered before this task began, since the
            # splits then don't show all that is this worker's.
            if cache.is_full and owned and not labeller.done and cache.held - owned:
                cache.held, cache.is_full = cache.held & owned, False
                cache.blocks = cache.only(cache.blocks, owned)
            self._served, self._blocks = cache.held & owned, cache.blocks.copy()
        self.hits = self._blocks_to_serve()

    def _ranges(self, gate: int, splits: Splits | np.ndarray) -> np.ndarray:
        """The ranges of ids that some splits at a gate have in pass 0."""
        starts, stops = np.array(splits, np.int64).reshape(-1, 2).T
        return ids.children(ids.pass_id(gate, 0, self.cache.width), 1, starts, stops)

    def _blocks_to_serve(self) -> Iterator[tuple[Sequence[tf.Tensor], list[np.ndarray]]]:
        """Give the cached blocks that this pass serves, each as columns and [labels, token].

        Rows that the trainers have received already are left out.
        """
        labeller, number, blocks = self._labeller, self._number, self._blocks[::-1]
        self._blocks = []
        # This token stands for all ids of the served positions, and has the depth of a whole input.
        # Each block's own token lies within it, at depth 3 (see Tracker.token).
        outer = labeller.tracker.token(2, ids.in_pass(self._served.ranges, number))
        while blocks:
            ranges = blocks[-1].ranges
            is_done = labeller.done.covers(ids.in_pass(ranges, number))
            if (are_wanted := self._served.covers(ranges) & ~is_done).any():
                block = blocks[-1].rows(are_wanted)
                labels = ids.in_pass(block.labels, number)
                self.cache.room.count(self.cache.name, hits=len(labels))
                yield block.columns, [ids.labels_of(labels), labeller.tracker.token(3, labels)]
            blocks.pop()
        del outer  # Its ids that no block has given out then count as dropped.

    def missing(self, gate: int) -> Splits:
        """What is left of the task's splits for the gate to let through."""
        runs = (self._owned - self._served).whole_children(
            ids.pass_id(gate, 0, self.cache.width), 1
        )
        return [split for split in runs.splits if self.may_exist(gate, split[0])]

    def may_exist(self, gate: int, position: int) -> bool:
        """Whether the gate may have this position, as far as earlier passes have shown."""
        return position < self.cache.ends.get(gate, ids.BEYOND + 1)

    @property
    def has_room(self) -> bool:
        return not (self._ran_out_of_room or self.cache.is_full)

    def note_passed(self, gate: int, positions: np.ndarray) -> None:
        """Note that a gate has let these positions through, so their elements may be kept."""
        if self.has_room:
            ranges = self._ranges(gate, np.stack([positions, positions + 1], axis=1))
            self._passed.append(IdSet(self.cache.width, [ranges]).ranges)

    def keep(self, labels: np.ndarray, sizes: np.ndarray, columns: Sequence[tf.Tensor]) -> None:
        """Keep a block of new elements, as far as there is room. `sizes` are in bytes."""
        cache = self.cache
        cache.room.count(cache.name, misses=len(labels))
        # Nothing is kept unless `note_passed` has found room.
        if self._passed:
            ranges = ids.in_pass(ids.ranges_of(labels, cache.width), -self._number)
            # Each row also costs its four keys: two in `ranges`, and two in `labels`.
            block = _Block(columns, sizes + 4 * ranges.itemsize, ranges, ranges)
            with cache.lock:
                costs = np.cumsum(block.costs) + OVERHEAD_BYTES
                fit = (costs <= cache.room.free_bytes) & self.has_room
                if fit.any():
                    self._new.append(cache.admitted(block.rows(fit)))
                if not fit.all():
                    self._ran_out_of_room = True
                    rest = IdSet(cache.width, self._passed) - IdSet(cache.width, [ranges[~fit]])
                    self._passed = [rest.ranges]

    def seal(self, ends: Mapping[int, int]) -> None:
        """Add the new elements to the cache, once all that the gates let through has come out.

        Only positions whose elements are all there are added. `ends` has the end of each gate that
        this pass has reached.
        """
        cache, done = self.cache, self._labeller.done
        with cache.lock:
            cache.ends |= {gate: min(end, cache.ends.get(gate, end)) for gate, end in ends.items()}
            passed = IdSet(cache.width, self._passed)
            # Examples that had been delivered before were not made in this pass, so the cache lacks
            # them.
            left_out = IdSet(cache.width, [ids.in_pass(passed.ranges, self._number)]) & done
            passed -= IdSet(cache.width, [ids.in_pass(left_out.ranges, -self._number)])
            # Leave out each position of which some ids are missing, and those that are held
            # already.
            whole = passed - ids.positions_of(ids.positions_of(passed) - passed) - cache.held
            cache.held |= whole
            new = cache.only(self._new, whole)
            _grow_labels(new, whole)
            cache.blocks += new
            cache.is_full |= self._ran_out_of_room
            self._passed = []
        cache.room.count(cache.name)


def _grow_labels(blocks: Sequence[_Block], whole: IdSet) -> None:
    """Grow each row's label over the ids after it that gave no element.

    Trainers keep the ids that they have received as ranges. Those would otherwise have a gap for
    each example that a filter before the cache has dropped. A label grows up to the start of the
    next row, or to the end of its range in `whole`.
    """
    if blocks:
        starts = np.sort(np.concatenate([whole.ranges[:, 1], *(b.ranges[:, 0] for b in blocks)]))
        for block in blocks:
            stops = starts[np.searchsorted(starts, block.ranges[:, 1])]
            block.labels = np.stack([block.ranges[:, 0], stops], axis=1)


class GateDeal(NamedTuple):
    """The share of a pass that the coordinator has given a task at one gate."""

    deal: Deal | None  # None if the task has ended.
    # Whether the deal's numbers are the gate's real positions. In a resumed epoch they are not,
    # since they count only the positions that had not been delivered.
    are_positions: bool

    @property
    def known_splits(self) -> Splits:
        """The ranges of positions that the task owns from the start."""
        return self.deal.splits if self.deal and self.are_positions else []


class TaskCaches:
    """One task's passes over all of its pipeline's caches, which are known by their index."""

    def __init__(
        self,
        caches: Sequence[tuple[CacheSpec, ElementCache]],
        labeller: Labeller | None,
        first_passes: Mapping[int, int],
        enter_gate: Callable[[int, int, GateSizes], GateDeal],
    ) -> None:
        """`first_passes` has each gate's first pass. `enter_gate` gets the task's share of one."""
        # By gate: the index of the cache that follows it.
        self.behind = {gate: index for index, (spec, _) in enumerate(caches) for gate in spec.gates}
        self.passes: dict[int, CachePass] = {}  # By cache: the pass that the graph is reading.
        # The columns of the blocks that have been announced and not yet fetched, by cache and call.
        # There may be several, since TensorFlow may ask for blocks ahead.
        self.hits: dict[tuple[int, int], Sequence[Any]] = {}
        self._caches, self._labeller, self._enter_gate = caches, labeller, enter_gate
        self._next_passes = [first_passes[min(spec.gates)] for spec, _ in caches]
        self._entering = threading.Lock()
        self._entered: dict[int, tuple[int, CachePass, dict[int, GateDeal]]] = {}

    def enter(self, index: int, number: int) -> tuple[CachePass, dict[int, GateDeal]]:
        """Enter all of a cache's gates for pass `number`, unless that has been done.

        Returns the pass, and the task's share at each gate. The stage that reads the hits, or any
        of those gates, may be the first to get here.
        """
        with self._entering:
            if self._entered.get(index, (-1,))[0] != number:
                spec, cache = self._caches[index]
                deals = {g: self._enter_gate(g, number, sizes) for g, sizes in spec.gates.items()}
                splits = {gate: dealt.known_splits for gate, dealt in deals.items()}
                assert self._labeller
                cached = CachePass(cache, self._labeller, number, splits)
                self._entered[index] = number, cached, deals
            return self._entered[index][1:]

    def may_miss(self, index: int) -> bool:
        """Whether the pipeline before a cache has to run, in an epoch that has only one pass.

        It need not if the cache has all of the task's splits, and no position is left to be
        claimed. The gates are then never reached, so the end of their pass is noted here.
        """
        cached, deals = self.enter(index, 0)
        for gate, (deal, are_positions) in deals.items():
            if not (deal and are_positions):
                return True
            if cached.missing(gate) or cached.may_exist(gate, deal.free):
                return True
        assert self._labeller
        for gate in deals:
            self._labeller.end_pass(gate, 0, cached.cache.ends[gate])
        return False

    def next_hits(self, index: int, call: int) -> list[np.ndarray] | None:
        """The labels and the token of a cache's next block, or None. Call 0 begins a pass.

        The block's columns are left in `hits`.
        """
        if not call:
            self.passes[index] = self.enter(index, self._next_passes[index])[0]
            self._next_passes[index] += 1
        if not (block := next(self.passes[index].hits, None)):
            return None
        self.hits[index, call] = block[0]
        return block[1]

    def seal(self, index: int, reached: Mapping[int, int]) -> None:
        """Add the new elements of a cache's current pass to that cache.

        `reached` has each gate's position, where the pass has found that gate's end.
        """
        gates = self._caches[index][0].gates.keys() & reached.keys()
        self.passes[index].seal({gate: reached[gate] for gate in gates})
