"""What a runner keeps for a pipeline's cache(), on an unordered stream. See plan.keeping.

Elements are kept in blocks, with the ids that they would have in pass 0. They count only once the
pass that made them has reached its end, which shows that nothing more comes of their positions.
"""

from __future__ import annotations

import dataclasses
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from dsrun.frameworks.tensorflow.runner.labeller import Labeller
from dsrun.net import ids
from dsrun.net.ids import IdSet
from dsrun.worker.cache_room import OVERHEAD_BYTES, CacheRoom

Splits = Sequence[tuple[int, int]]


@dataclasses.dataclass(eq=False)
class _Block:
    """`labels` are the `ranges`, each grown over the ids after it that gave no element."""

    columns: Sequence[tf.Tensor]
    costs: np.ndarray  # Of each row, in bytes.
    ranges: np.ndarray
    labels: np.ndarray

    def rows(self, are_wanted: np.ndarray) -> _Block:
        if are_wanted.all():
            return self
        rows = np.flatnonzero(are_wanted)
        with tf.device("CPU"):
            columns = [tf.gather(column, rows) for column in self.columns]
        return _Block(columns, self.costs[rows], self.ranges[rows], self.labels[rows])


class ElementCache:
    """One cache of one job. `held` has the positions of which it has all elements."""

    def __init__(self, name: str, width: int, room: CacheRoom) -> None:
        self.name, self.width, self.room = name, width, room
        self.lock = threading.RLock()
        self.held = IdSet(width)
        self.blocks: list[_Block] = []
        self.ends: dict[int, int] = {}  # Each gate has no position from this one on.
        self.is_full = False

    def admitted(self, block: _Block) -> _Block:
        """It takes up room for as long as it lives."""
        size_bytes = int(block.costs.sum()) + OVERHEAD_BYTES
        self.room.take(self.name, size_bytes)
        weakref.finalize(block, self.room.take, self.name, -size_bytes).atexit = False
        return block

    def only(self, blocks: list[_Block], wanted: IdSet) -> list[_Block]:
        """Empties the list, so that each block's room is free for what is left of it."""
        kept = []
        while blocks:
            block = blocks.pop()
            if (are_wanted := wanted.covers(block.ranges)).any():
                kept.append(block if are_wanted.all() else self.admitted(block.rows(are_wanted)))
        return kept[::-1]


class CachePass:
    """One part's pass over a cache: first what it holds of the part's splits, and then the rest."""

    def __init__(
        self, cache: ElementCache, labeller: Labeller, number: int, splits: Mapping[int, Splits]
    ) -> None:
        """`splits` are by gate."""
        self.cache, self._labeller, self._number = cache, labeller, number
        self._new: list[_Block] = []
        self._passed: list[np.ndarray] = []
        self._is_refused = False
        self._owned = owned = IdSet(cache.width, [self._ranges(g, s) for g, s in splits.items()])
        with cache.lock:
            # A pass that has been delivered in part does not show all that is this worker's.
            if cache.is_full and owned and not labeller.done and cache.held - owned:
                cache.held, cache.is_full = cache.held & owned, False
                cache.blocks = cache.only(cache.blocks, owned)
            self._served, self._blocks = cache.held & owned, cache.blocks.copy()
        self.hits = self._hits()

    def _ranges(self, gate: int, splits: Splits | np.ndarray) -> np.ndarray:
        starts, stops = np.array(splits, np.int64).reshape(-1, 2).T
        return ids.children(ids.pass_id(gate, 0, self.cache.width), 1, starts, stops)

    def _hits(self) -> Iterator[tuple[Sequence[tf.Tensor], list[np.ndarray]]]:
        """Columns, and their labels and token."""
        labeller, number, blocks = self._labeller, self._number, self._blocks[::-1]
        self._blocks = []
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
        del outer

    def missing(self, gate: int) -> Splits:
        """What is left of the part's splits for the gate to let through."""
        runs = (self._owned - self._served).whole_children(
            ids.pass_id(gate, 0, self.cache.width), 1
        )
        return [split for split in runs.splits if self.may_exist(gate, split[0])]

    def may_exist(self, gate: int, position: int) -> bool:
        return position < self.cache.ends.get(gate, ids.BEYOND + 1)

    @property
    def has_room(self) -> bool:
        return not (self._is_refused or self.cache.is_full)

    def note_passed(self, gate: int, positions: np.ndarray) -> None:
        if self.has_room:
            ranges = self._ranges(gate, np.stack([positions, positions + 1], axis=1))
            self._passed.append(IdSet(self.cache.width, [ranges]).ranges)

    def keep(self, labels: np.ndarray, sizes: np.ndarray, columns: Sequence[tf.Tensor]) -> None:
        cache = self.cache
        cache.room.count(cache.name, misses=len(labels))
        if self._passed:
            ranges = ids.in_pass(ids.ranges_of(labels, cache.width), -self._number)
            block = _Block(columns, sizes + 4 * ranges.itemsize, ranges, ranges)
            with cache.lock:
                costs = np.cumsum(block.costs) + OVERHEAD_BYTES
                fit = (costs <= cache.room.free_bytes) & self.has_room
                if fit.any():
                    self._new.append(cache.admitted(block.rows(fit)))
                if not fit.all():
                    self._is_refused = True
                    rest = IdSet(cache.width, self._passed) - IdSet(cache.width, [ranges[~fit]])
                    self._passed = [rest.ranges]

    def seal(self, ends: Mapping[int, int]) -> None:
        """All that the gates have let through has come out. `ends` is what the pass has learnt."""
        cache, done = self.cache, self._labeller.done
        with cache.lock:
            cache.ends |= {gate: min(end, cache.ends.get(gate, end)) for gate, end in ends.items()}
            passed = IdSet(cache.width, self._passed)
            left_out = IdSet(cache.width, [ids.in_pass(passed.ranges, self._number)]) & done
            passed -= IdSet(cache.width, [ids.in_pass(left_out.ranges, -self._number)])
            whole = passed - ids.positions_of(ids.positions_of(passed) - passed) - cache.held
            cache.held |= whole
            new = cache.only(self._new, whole)
            _grow_labels(new, whole)
            cache.blocks += new
            cache.is_full |= self._is_refused
            self._passed = []
        cache.room.count(cache.name)


def _grow_labels(blocks: Sequence[_Block], whole: IdSet) -> None:
    """Or the ranks' sets of ids would have a gap for each example that a filter has dropped."""
    if blocks:
        starts = np.sort(np.concatenate([whole.ranges[:, 1], *(b.ranges[:, 0] for b in blocks)]))
        for block in blocks:
            stops = starts[np.searchsorted(starts, block.ranges[:, 1])]
            block.labels = np.stack([block.ranges[:, 0], stops], axis=1)
