"""Makes the labels that one task's graph asks for, and leaves out what has been delivered.

A *task* is one worker's share of an epoch. Labels let the trainers (*ranks*) record which examples
they have received, so that after a fault exactly the others are made again.

Each example has an *id* of `width` digits: its pass over the input, its position at the *gate* (the
filter that divides the data among the workers), and an index for each step that turns one element
into several. A *place* is the index of a digit, so the position is at place 1. In
`list_files(...).interleave(TFRecordDataset)`, record 3 of file 7 has the digits (pass, 7, 3). A
*label* travels with an element, and holds the ranges of its examples' ids (see net.ids).

An *inner dataset* is what a flat_map or an interleave makes of one input, such as a file's records.
A *stamp* is a checksum of such an input, which shows whether it is still the same when the rest of
it is read after a fault. The *head* is all that comes before the gate, which every worker runs.

`Tracker` finds the ids that will never give an element, without which a rank's set of ids would be
full of gaps. Ids are handed out in blocks, and each element holds its block's *token*: an array
that TensorFlow keeps without copying it. Once that is freed, every id of the block that has not
come out of the pipeline was dropped by a filter, an ignored error or a remainder, or lies past the
end of its file. That costs nothing for each element, and needs no knowledge of the operations in
between.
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

# A freed token is acted on only so many elements later. An error frees its batch's tokens while
# earlier elements are still on their way out. The error must come out before those ids count as
# dropped, or a state that is saved just before the error would leave them out on a resume.
_LAG_ELEMENTS = 16
# A search for dropped ids waits for at least so many new labels, or else for so long.
_FEWEST_LABELS, _LONGEST_WAIT_S = 1024, 1.0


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
        """The positions that a gate must leave out of pass `number`, since the ranks have them."""
        done = self.done.whole_children(ids.pass_id(gate, number, self._width), 1)
        # With other files in the head, a gap among the delivered positions may stand for an example
        # that the ranks have. So all is left out up to the last delivered position, unless the
        # pass's end is known (`done.end` is then less than BEYOND).
        if self._has_head_changed and done.end == BEYOND:
            return Runs(np.array([0]), np.array([done.last_stop]))
        return done

    def at_gate(self, gate: int, number: int, start: int, mask: np.ndarray) -> list[np.ndarray]:
        """The labels and the token for a gate's mask, which begins at position `start` of a pass.

        There is a label for each flag of the mask. Those of other workers' positions are empty.
        """
        positions, labels = start + np.flatnonzero(mask), np.full(len(mask), b"", object)
        ranges = ids.children(ids.pass_id(gate, number, self._width), 1, positions, positions + 1)
        labels[mask] = ids.labels_of(ranges)
        return [labels, self.tracker.token(3, IdSet(self._width, [ranges]).ranges)]

    def end_pass(self, gate: int, number: int, position: int) -> None:
        """Note that pass `number` through a gate has no position from this one on.

        It makes a token for those ids and drops it at once, so they are reported as dropped.
        """
        self.tracker.token(2, ids.rest_of(ids.pass_id(gate, number, self._width), 1, position))

    def open_inner_dataset(self, label: bytes, settings: np.ndarray, *seen: Any) -> list[Any]:
        """Tell the graph how to read the inner dataset of the input with this label.

        Returns how many elements to skip, how many to take, and a token for all of the input's ids.
        `settings` has the place of the elements' index in an id, whether delivered elements may be
        skipped, and how many of the tensors `seen` hold names of files. The input's stamp is made
        of those files and of the other tensors. If that has changed, nothing is taken.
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
        # The sizes are 16, 32 and so on up to 1024, and `start` follows all the earlier blocks.
        size = _FIRST_BLOCK << doublings
        start = first + size - _FIRST_BLOCK + size * (call - doublings)
        parent, indices = ids.first_id(label, self._width), np.arange(start, start + size)
        is_wanted = ~self.done.whole_children(parent, place).covers(indices)
        labels = ids.labels_of(ids.children(parent, place, indices, indices + 1))
        token = self.tracker.token(2 * place + 1, ids.children(parent, place, start, start + size))
        return [is_wanted, labels, token]

    def label_rows(self, label: bytes, settings: np.ndarray, count: Any, *seen: Any) -> list[Any]:
        """For the `count` rows of an element that is unbatched: which are wanted, and their labels.

        `settings` has the `place` for `_ranges_of_rows`, and whether the element gets a stamp, made
        of its count and of the tensors `seen`. If that stamp has changed, no row is wanted.
        """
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
        # The last row's range reaches to the end of the element's, so that the ranks have no gap.
        ranges[-1:, 1] = own[:, 1]
        return ranges

    def _may_go_on(self, label: bytes, stamp: int | None, paths: Sequence[bytes]) -> bool:
        """Whether the input with this label may be read, leaving out what was delivered of it.

        An input of which nothing has been delivered always may. One that was delivered in part may
        only if neither it nor the head's files have changed, since its ids would otherwise mean
        other examples. `stamp` is None for an input that is not checked, and `paths` are its files.
        """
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
        """Note a source's stamp under `key`, and return whether it agrees with any earlier one.

        If it does not, this reports a loss, with the text that `cause` gives.
        """
        self._new_stamps[key] = checksums.dated(stamp)
        if checksums.has_changed(self._stamps.get(key, stamp), stamp, paths):
            self._on_loss(cause())
            return False
        return True

    def note_made(self, batch: Batch, packing: str) -> Batch | None:
        """Record that a batch has come out of the pipeline, and return it as it is to be sent.

        The batch's last array has the labels. `packing` says how small elements were put together
        (see net.arrays):

        - With TIMED or FLAT, each row has a label of its own, and the batch is sent as it is.
        - With none, the batch is one element, whose label is sent as an array of bytes.
        - With PLANNED, the graph has stacked the rows under one label. Each row then gets its own,
          since the batch may be split. Rows that have been delivered are left out, and None means
          that none is left.
        """
        *arrays, labels = batch.arrays
        if packing in (TIMED, FLAT):
            self.tracker.note_made(labels, batch.count)
            return batch
        label = labels.item()
        self.tracker.note_made(whole := np.frombuffer(label, np.uint8), batch.count)
        if not packing:
            return Batch([*arrays, whole])
        ranges = self._ranges_of_rows(label, self._tracing.rows_place, batch.count)
        arrays.append(np.ascontiguousarray(ranges).view(np.uint8))
        if (is_done := self.done.covers(ranges)).any():
            arrays = [array[~is_done] for array in arrays]
        return Batch(arrays, len(arrays[-1])) if len(arrays[-1]) else None

    def take_receipt(self, *, is_last: bool = False) -> Receipt | None:
        """The dropped ids and new stamps since the last call, or None if there are none.

        They are returned only once, so the caller must send them to a rank. `is_last` says that the
        pipeline has ended.
        """
        dropped = self.tracker.dropped(is_last=is_last)
        new = dict(self._new_stamps.popitem() for _ in range(len(self._new_stamps)))
        return Receipt(dropped, new) if dropped or new else None


def describe(label: bytes, width: int) -> str:
    """Say in words which example a label begins with, as in "element 3 of input 7"."""
    ranges = ids.ranges_of(label, width)
    start, stop = (ids.first_id(label[at:], width) for at in (0, 8 * width))
    # The digits after this place are zero in both ends of the range, and so are not in use.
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

    Any thread may make tokens. Only one thread at a time may call `note_made` and `dropped`.
    """

    def __init__(self, done: IdSet) -> None:
        """`done` has ids that other tasks have dealt with."""
        self._done, self._width = done, done.width
        self._lock = threading.Lock()
        self._numbers = itertools.count()
        self._blocks: dict[int, _IdBlock] = {}  # By the number of their token.
        # The tokens that have been freed.
        self._freed: collections.deque[int] = collections.deque()
        # Freed tokens that wait for _LAG_ELEMENTS: the value of `_made` that each awaits, and its
        # number.
        self._due: collections.deque[tuple[int, int]] = collections.deque()
        # The ids of `_blocks` that have come out, been given away, or been found dropped.
        self._gone = IdSet(done.width)
        # To be added to `_gone`.
        self._labels: collections.deque[np.ndarray | bytes] = collections.deque()
        # The number of elements that have come out, and their labels' size since the last search.
        self._made = self._unjudged_bytes = 0
        self._judged_at = time.monotonic()

    @property
    def has_made(self) -> bool:
        return self._made > 0

    def token(self, depth: int, ranges: np.ndarray) -> np.ndarray:
        """Begin a block of ids, and return the array that its elements must hold.

        `depth` orders the blocks that lie within each other. A block of all indices at some place,
        such as all records of a file, has depth 2 * place. A block of some of them has one more. So
        the positions of one mask at a gate, which are at place 1, have depth 3.
        """
        number = next(self._numbers)
        self._blocks[number] = _IdBlock(depth, ranges)
        # TensorFlow keeps an aligned array itself, and would copy any other.
        token = aligned_copy(np.array(number, np.int64))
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
            # This depth makes the block an inner one of all others, also of those adopted earlier.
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
        # A search takes time in proportion to these sets, so it waits for as many new labels. A
        # label of one range has two ids, of 8 bytes for each digit.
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
