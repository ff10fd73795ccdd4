"""Makes the labels that one task's graph asks for, and leaves out what has been delivered.

Each example has an *id*: its pass, its position at the *gate* (the filter that divides the data
among the workers), and an index for each step that turns one element into several. Each of those
numbers is a *place* of the id. A *label* travels with an element, and holds the ids of its
examples. An *inner dataset* is what a flat_map or an interleave makes of one input, such as a
file's records. A *stamp* is a checksum of such an input, which shows whether it is still the same
when a part of it is read after a fault.

`Tracker` finds the ids that will never give an element, without which a set of ids would be all
gaps. Ids are handed out in blocks, and each element holds its block's *token*: an array that
TensorFlow has adopted. Once that is freed, every id of the block that has not come out of the
pipeline was dropped by a filter, an ignored error or a remainder, or lies past the end of its file.
That costs nothing for each element, and needs no knowledge of the operations in between.
"""

from __future__ import annotations

import collections
import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dsrun.frameworks.tensorflow.runner.common import checksums
from dsrun.net import ids
from dsrun.net.arrays import FLAT, TIMED, Batch, aligned_copy
from dsrun.net.ids import BEYOND, IdSet, Runs
from dsrun.net.messages.data import Tracing
from dsrun.net.messages.trainers import Receipt
from dsrun.net.messages.workers import Begun

# An inner dataset's blocks double in size, since many of those datasets are short.
_FIRST_BLOCK, _DOUBLINGS = 16, 6
_TAKE_ALL = -1  # As the count of Dataset.take.
_HEAD = ""  # The key of the stamp for the files that every worker reads.

# An error frees its batch's tokens while earlier elements are still on their way out. It must get
# here before their ids count as dropped, or a state saved just before it would lack them.
_LAG_ELEMENTS = 16
_FEWEST_LABELS, _LONGEST_WAIT_S = 1024, 1.0  # Between two searches for dropped ids.


class Labeller:
    """Labels one task's elements, and tells its graph which ones have been delivered already.

    `done` has the ids that the ranks have, and `base` those that they had when the epoch was
    opened. `on_loss` is told the cause if examples are lost because their source has changed.
    """

    def __init__(self, tracing: Tracing, begun: Begun, on_loss: Callable[[str], object]) -> None:
        self._tracing, self._width, self._on_loss = tracing, tracing.width, on_loss
        self.base = ids.united(tracing.width, begun.base)[0]
        self.done, self._stamps = ids.united(tracing.width, [*begun.base, *begun.received])
        self.tracker = Tracker(self.done)
        self._new_stamps: dict[str, int] = {}
        self._has_head_changed = False
        if files := list(map(os.fsencode, tracing.head_files)):
            stamp, cause = checksums.of_files(files), "a file that has changed"
            self._has_head_changed = not self._is_as_before(_HEAD, stamp, files, lambda: cause)

    def done_in(self, gate: int, number: int) -> Runs:
        """The positions to leave out of a pass."""
        done = self.done.whole_children(ids.pass_id(gate, number, self._width), 1)
        if self._has_head_changed and done.end == BEYOND:  # The gaps now mean other examples.
            return Runs(np.array([0]), np.array([done.last_stop]))
        return done

    def at_gate(self, gate: int, number: int, start: int, mask: np.ndarray) -> list[np.ndarray]:
        """The labels and the token for a mask."""
        positions, labels = start + np.flatnonzero(mask), np.full(len(mask), b"", object)
        ranges = ids.children(ids.pass_id(gate, number, self._width), 1, positions, positions + 1)
        labels[mask] = ids.labels_of(ranges)
        return [labels, self.tracker.token(3, IdSet(self._width, [ranges]).ranges)]

    def end_pass(self, gate: int, number: int, position: int) -> None:
        """Note that pass `number` through a gate has no position from this one on."""
        self.tracker.token(2, ids.rest_of(ids.pass_id(gate, number, self._width), 1, position))

    def open_inner_dataset(self, label: bytes, settings: np.ndarray, *seen: Any) -> list[Any]:
        """For the input with this label: how many elements to skip, how many to take, and a token.

        `seen` are values for the input's stamp, of which the first few hold the names of files.
        """
        place, may_skip, files = settings.tolist()
        scope = ids.ranges_of(label, self._width)
        done = self.done.whole_children(ids.first_id(label, self._width), place)
        first = done.first_free(0) if may_skip else 0
        count = _TAKE_ALL if done.end == BEYOND else max(0, done.end - first)
        paths = checksums.files_among(seen[:files], os.fsencode(self._tracing.folder))
        values = [*map(checksums.of_file, paths), *seen[files:]]
        if not self._may_go_on(label, checksums.of_values(values) if seen else None, paths):
            count = 0
        return [np.int64(first), np.int64(count), self.tracker.token(2 * place, scope)]

    def inner_block(self, call: int, label: bytes, place: int, first: int) -> list[np.ndarray]:
        """For an inner dataset's next elements: which are wanted, their labels, and a token.

        `call` counts the blocks of this dataset, whose reading began at index `first`.
        """
        doublings = min(call, _DOUBLINGS)
        size = _FIRST_BLOCK << doublings
        start = first + size - _FIRST_BLOCK + size * (call - doublings)
        parent, indices = ids.first_id(label, self._width), np.arange(start, start + size)
        is_wanted = ~self.done.whole_children(parent, place).covers(indices)
        labels = ids.labels_of(ids.children(parent, place, indices, indices + 1))
        token = self.tracker.token(2 * place + 1, ids.children(parent, place, start, start + size))
        return [is_wanted, labels, token]

    def label_rows(self, label: bytes, settings: np.ndarray, count: Any, *seen: Any) -> list[Any]:
        """For the rows of an element that is unbatched: which are wanted, and their labels."""
        place, is_stamped = settings.tolist()
        ranges = self._ranges_of_rows(label, place, int(count))
        is_wanted = ~self.done.covers(ranges)
        stamp = checksums.of_values([np.int64(count), *seen]) if is_stamped else None
        if place and not self._may_go_on(label, stamp, []):
            is_wanted[:] = False
        return [is_wanted, ids.labels_of(ranges)]

    def _ranges_of_rows(self, label: bytes, place: int, count: int) -> np.ndarray:
        """The range of ids of each of an element's rows, whose index goes into `place`.

        Where that is 0, the element is a batch whose label has a range for each row.
        """
        own = ids.ranges_of(label, self._width)
        if not place:
            if len(own) != count:
                raise ValueError(f"A batch of {len(own)} examples has turned into {count} rows.")
            return own
        indices = np.arange(count)
        ranges = ids.children(ids.first_id(label, self._width), place, indices, indices + 1)
        ranges[-1:, 1] = own[:, 1]
        return ranges

    def _may_go_on(self, label: bytes, stamp: int | None, paths: Sequence[bytes]) -> bool:
        """Whether what is left of an input can be told from what has been delivered of it."""
        if stamp is None and not self._has_head_changed:
            return True
        is_begun = self.done.touches(ids.ranges_of(label, self._width))
        if stamp is None:
            return not is_begun
        if not is_begun:
            self._new_stamps[label.hex()] = checksums.dated(stamp)
            return True

        def cause() -> str:
            if paths:
                return f"{paths[0].decode(errors='replace')}, which has changed"
            return f"{describe(label, self._width)}, which came out differently the second time"

        return not self._has_head_changed and self._is_as_before(label.hex(), stamp, paths, cause)

    def _is_as_before(
        self, key: str, stamp: int, paths: Sequence[bytes], cause: Callable[[], str]
    ) -> bool:
        """Note a source's stamp, and compare it with the earlier one. A change is a loss."""
        self._new_stamps[key] = checksums.dated(stamp)
        if checksums.has_changed(self._stamps.get(key, stamp), stamp, paths):
            self._on_loss(cause())
            return False
        return True

    def note_made(self, batch: Batch, packing: str) -> Batch | None:
        """Record that a batch has come out of the pipeline, and return it as it is sent.

        Its last array has the labels, which travel as bytes unless each row has a string. Rows that
        have been delivered are left out, and None means that none is left.
        """
        *arrays, labels = batch.arrays
        if packing in (TIMED, FLAT):
            self.tracker.note_made(labels, batch.count)
            return batch
        label = labels.item()
        self.tracker.note_made(whole := np.frombuffer(label, np.uint8), batch.count)
        if not packing:
            return Batch([*arrays, whole])
        ranges = self._ranges_of_rows(
            label, self._tracing.rows_place, batch.count
        )  # A pack can be split.
        arrays.append(np.ascontiguousarray(ranges).view(np.uint8))
        if (is_done := self.done.covers(ranges)).any():
            arrays = [array[~is_done] for array in arrays]
        return Batch(arrays, len(arrays[-1])) if len(arrays[-1]) else None

    def take_receipt(self, *, is_last: bool = False) -> Receipt | None:
        """The dropped ids and new stamps since the last call, which some rank must be sent."""
        dropped = self.tracker.dropped(is_last=is_last)
        new = dict(self._new_stamps.popitem() for _ in range(len(self._new_stamps)))
        return Receipt(dropped, new) if dropped or new else None


def describe(label: bytes, width: int) -> str:
    """Say in words which example a label begins with, as in "element 3 of input 7"."""
    ranges = ids.ranges_of(label, width)
    start, stop = (ids.first_id(label[at:], width) for at in (0, 8 * width))
    last = max(place for place in range(width) if start[place] or start[place] != stop[place])
    steps = [f"element {index} of " for index in reversed(start[2 : last + 1])]
    example = f"{''.join(steps)}input {start[1]}"
    return f"a batch from {example}" if len(ranges) > 1 else example


class _IdBlock(NamedTuple):
    """The ids that one token stands for. A block within another has a greater `depth`."""

    depth: int
    ranges: np.ndarray


class Tracker:
    """Finds the ids that the pipeline has dropped, from the tokens that TensorFlow frees.

    Any thread may make tokens. One at a time notes the elements made, and asks for what was
    dropped.
    """

    def __init__(self, done: IdSet) -> None:
        """`done` has ids that other tasks have dealt with."""
        self._done, self._width = done, done.width
        self._lock = threading.Lock()
        self._numbers = itertools.count()
        self._blocks: dict[int, _IdBlock] = {}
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
        """Begin a block of ids, and return the array that its elements must hold.

        The scope of a whole input has depth 2 * place, and a block of its elements one more.
        """
        number = next(self._numbers)
        self._blocks[number] = _IdBlock(depth, ranges)
        token = aligned_copy(np.array(number, np.int64))  # Only an aligned one is adopted.
        weakref.finalize(token, self._freed.append, number).atexit = False
        return token

    def give_away(self, label: bytes) -> None:
        """Note that an example has gone to the pool from which workers fill their last batches."""
        self._labels.append(label)

    def adopt(self, labels: np.ndarray) -> np.ndarray:
        """A token for examples from that pool, some of which this task may have put there."""
        adopted = IdSet(self._width, [ids.ranges_of(labels, self._width)])
        with self._lock:
            self._gone = self._all_gone() - adopted
            return self.token(ids.BEYOND + next(self._numbers), adopted.ranges)

    def note_made(self, labels: np.ndarray, count: int) -> None:
        """Note that `count` elements with these labels have come out of the pipeline."""
        self._labels.append(labels)
        self._made += count
        self._unjudged_bytes += (
            sum(map(len, labels.flat)) if labels.dtype == object else labels.size
        )
        while self._freed:
            self._due.append((self._made + _LAG_ELEMENTS, self._freed.popleft()))

    def dropped(self, *, is_last: bool = False) -> bytes:
        """The encoded ids that were found dropped since the last call.

        Finding them takes time, so most calls return nothing and leave it to a later one.
        """
        enough = max(_FEWEST_LABELS, len(self._gone), len(self._blocks), len(self._done))
        is_worth_it = self._unjudged_bytes >= 16 * self._width * enough
        if not (is_last or is_worth_it or time.monotonic() - self._judged_at > _LONGEST_WAIT_S):
            return b""
        ripe = [self._freed.popleft() for _ in range(len(self._freed))] if is_last else []
        while self._due and (is_last or self._due[0][0] <= self._made):
            ripe.append(self._due.popleft()[1])
        with self._lock:
            found = self._dropped_among([self._blocks.pop(number) for number in ripe])
        self._unjudged_bytes, self._judged_at = 0, time.monotonic()
        return found.encode()

    def _dropped_among(self, ripe: list[_IdBlock]) -> IdSet:
        """The ids of these freed blocks that have not come out, and that no inner block holds."""
        gone, found, width = self._all_gone(), IdSet(self._width), self._width
        held = list(self._blocks.copy().values())
        for depth in {block.depth for block in ripe}:
            within = IdSet(width, [block.ranges for block in held if block.depth > depth])
            found |= IdSet(width, [b.ranges for b in ripe if b.depth == depth]) - gone - within
        self._gone = (gone | found) & IdSet(width, [block.ranges for block in held])
        return found - self._done

    def _all_gone(self) -> IdSet:
        """The ids that have been made, given away or dropped. It uses up the noted labels."""
        labels = [self._labels.popleft() for _ in range(len(self._labels))]
        ranges = [ids.ranges_of(each, self._width) for each in labels]
        return IdSet(self._width, [self._gone.ranges, *ranges])
