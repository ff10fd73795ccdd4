"""Finds the ids that will never give an element, without which a set of ids would be all gaps.

Ids are handed out in blocks, and each element holds its block's *token*: an array that TensorFlow
has adopted. Once that is freed, every id of the block that has not come out of the pipeline was
dropped by a filter, an ignored error or a remainder, or lies past the end of its file. That costs
nothing for each element, and needs no knowledge of the operations in between.
"""

from __future__ import annotations

import collections
import itertools
import threading
import time
import weakref
from typing import NamedTuple

import numpy as np

from dsrun.net import ids
from dsrun.net.arrays import aligned_copy
from dsrun.net.ids import IdSet

# An error frees its batch's tokens while earlier elements are still on their way out. It must get
# here before their ids count as dropped, or a state saved just before it would lack them.
_LAG_ELEMENTS = 16
_FEWEST_LABELS, _LONGEST_WAIT_S = 1024, 1.0  # Between two verdicts.


class _Block(NamedTuple):
    """One that lies within another has a greater `depth`."""

    depth: int
    ranges: np.ndarray


class Tracker:
    """Any thread may make tokens. One at a time notes the elements made, and takes the verdicts."""

    def __init__(self, done: IdSet) -> None:
        """`done` has ids that other parts have dealt with."""
        self._done, self._width = done, done.width
        self._lock = threading.Lock()
        self._numbers = itertools.count()
        self._blocks: dict[int, _Block] = {}
        self._freed: collections.deque[int] = collections.deque()
        self._due: collections.deque[tuple[int, int]] = collections.deque()  # When, and which.
        self._gone = IdSet(done.width)  # Of those in `_blocks`: made, given away, or dropped.
        self._labels: collections.deque[np.ndarray | bytes] = collections.deque()  # Also gone.
        self._made = self._unjudged_bytes = 0
        self._judged_at = time.monotonic()

    @property
    def has_made(self) -> bool:
        return self._made > 0

    def token(self, depth: int, ranges: np.ndarray) -> np.ndarray:
        number = next(self._numbers)
        self._blocks[number] = _Block(depth, ranges)
        token = aligned_copy(np.array(number, np.int64))  # Only an aligned one is adopted.
        weakref.finalize(token, self._freed.append, number).atexit = False
        return token

    def give_away(self, label: bytes) -> None:
        self._labels.append(label)

    def adopt(self, labels: np.ndarray) -> np.ndarray:
        """A token for examples from a join's pool, some of which this part may have given it."""
        adopted = IdSet(self._width, [ids.ranges_of(labels, self._width)])
        with self._lock:
            self._gone = self._all_gone() - adopted
            return self.token(ids.BEYOND + next(self._numbers), adopted.ranges)

    def note_made(self, labels: np.ndarray, count: int) -> None:
        self._labels.append(labels)
        self._made += count
        self._unjudged_bytes += (
            sum(map(len, labels.flat)) if labels.dtype == object else labels.size
        )
        while self._freed:
            self._due.append((self._made + _LAG_ELEMENTS, self._freed.popleft()))

    def dropped(self, *, is_last: bool = False) -> bytes:
        """The ids found since the last call. Finding them takes time, so that is done in bulk."""
        enough = max(_FEWEST_LABELS, len(self._gone), len(self._blocks), len(self._done))
        is_worth_it = self._unjudged_bytes >= 16 * self._width * enough
        if not (is_last or is_worth_it or time.monotonic() - self._judged_at > _LONGEST_WAIT_S):
            return b""
        ripe = [self._freed.popleft() for _ in range(len(self._freed) * is_last)]
        while self._due and (is_last or self._due[0][0] <= self._made):
            ripe.append(self._due.popleft()[1])
        with self._lock:
            found = self._judge([self._blocks.pop(number) for number in ripe])
        self._unjudged_bytes, self._judged_at = 0, time.monotonic()
        return found.encode()

    def _judge(self, ripe: list[_Block]) -> IdSet:
        gone, found, width = self._all_gone(), IdSet(self._width), self._width
        held = list(self._blocks.copy().values())
        for depth in {block.depth for block in ripe}:
            within = IdSet(width, [block.ranges for block in held if block.depth > depth])
            found |= IdSet(width, [b.ranges for b in ripe if b.depth == depth]) - gone - within
        self._gone = (gone | found) & IdSet(width, [block.ranges for block in held])
        return found - self._done

    def _all_gone(self) -> IdSet:
        labels = [self._labels.popleft() for _ in range(len(self._labels))]
        ranges = [ids.ranges_of(each, self._width) for each in labels]
        return IdSet(self._width, [self._gone.ranges, *ranges])
