"""Makes the labels that one task's graph asks for, and leaves out what has been delivered."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dsrun.frameworks.tensorflow.runner import stamps
from dsrun.frameworks.tensorflow.runner.tracker import Tracker
from dsrun.net import ids
from dsrun.net.arrays import FLAT, TIMED, Batch
from dsrun.net.ids import BEYOND, IdSet, Runs
from dsrun.net.messages.data import Tracing
from dsrun.net.messages.trainers import Receipt
from dsrun.net.messages.workers import Begun

# A lane's blocks double in size, since many lanes are short.
_FIRST_BLOCK, _DOUBLINGS = 16, 6
_HEAD = ""  # The key of the stamp for the files that every worker reads.


class Labeller:
    """`done` has the ids that the ranks have, and `base` those that they had from the start."""

    def __init__(self, tracing: Tracing, begun: Begun, on_loss: Callable[[str], object]) -> None:
        self._tracing, self._width, self._on_loss = tracing, tracing.width, on_loss
        self.base = ids.united(tracing.width, begun.base)[0]
        self.done, self._stamps = ids.united(tracing.width, [*begun.base, *begun.received])
        self.tracker = Tracker(self.done)
        self._new_stamps: dict[str, int] = {}
        self._has_changed = False
        if files := list(map(os.fsencode, tracing.head_files)):
            stamp = stamps.of_values(map(stamps.of_file, files))
            self._has_changed = not self._is_as_before(
                _HEAD, stamp, files, lambda: "a file that has changed"
            )

    def done_in(self, gate: int, number: int) -> Runs:
        """The positions to leave out of a pass."""
        done = self.done.whole_children(ids.pass_id(gate, number, self._width), 1)
        if self._has_changed and done.end == BEYOND:  # The gaps now mean other examples.
            return Runs(np.array([0]), np.array([done.last_stop]))
        return done

    def at_gate(self, gate: int, number: int, start: int, mask: np.ndarray) -> list[np.ndarray]:
        """The labels and the token for a mask."""
        positions, labels = start + np.flatnonzero(mask), np.full(len(mask), b"", object)
        ranges = ids.children(ids.pass_id(gate, number, self._width), 1, positions, positions + 1)
        labels[mask] = ids.labels_of(ranges)
        return [labels, self.tracker.token(3, IdSet(self._width, [ranges]).ranges)]

    def end_pass(self, gate: int, number: int, position: int) -> None:
        """It has no position from this one on."""
        self.tracker.token(2, ids.rest_of(ids.pass_id(gate, number, self._width), 1, position))

    def open_lane(self, label: bytes, settings: np.ndarray, *seen: Any) -> list[Any]:
        """How many of an input's elements to skip, how many to take then, and the lane's token."""
        place, may_skip, files = settings.tolist()
        scope = ids.ranges_of(label, self._width)
        done = self.done.whole_children(ids.first_id(label, self._width), place)
        first = done.first_free(0) * may_skip
        count = -1 if done.end == BEYOND else max(0, done.end - first)
        paths = stamps.files_among(seen[:files], os.fsencode(self._tracing.folder))
        stamp = stamps.of_values([*map(stamps.of_file, paths), *seen[files:]]) if seen else None
        if not self._may_go_on(label, stamp, paths):
            count = 0
        return [np.int64(first), np.int64(count), self.tracker.token(2 * place, scope)]

    def lane_block(self, call: int, label: bytes, place: int, first: int) -> list[np.ndarray]:
        """The flags, the labels and the token for a lane's next elements."""
        doublings = min(call, _DOUBLINGS)
        size = _FIRST_BLOCK << doublings
        start = first + size - _FIRST_BLOCK + size * (call - doublings)
        parent, indices = ids.first_id(label, self._width), np.arange(start, start + size)
        is_wanted = ~self.done.whole_children(parent, place).covers(indices)
        labels = ids.labels_of(ids.children(parent, place, indices, indices + 1))
        token = self.tracker.token(2 * place + 1, ids.children(parent, place, start, start + size))
        return [is_wanted, labels, token]

    def label_rows(self, label: bytes, settings: np.ndarray, count: int, *seen: Any) -> list[Any]:
        """The flags and the labels for the rows of an element that is unbatched."""
        place, is_stamped = settings.tolist()
        ranges = self._rows(label, place, count)
        is_wanted = ~self.done.covers(ranges)
        stamp = stamps.of_values([np.int64(count), *seen]) if is_stamped else None
        if place and not self._may_go_on(label, stamp, []):
            is_wanted[:] = False
        return [is_wanted, ids.labels_of(ranges)]

    def _rows(self, label: bytes, place: int, count: int) -> np.ndarray:
        """Without a `place`, the label has a range for each row."""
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
        if stamp is None and not self._has_changed:
            return True
        is_begun = self.done.touches(ids.ranges_of(label, self._width))
        if stamp is None or not is_begun:
            self._new_stamps |= {} if stamp is None else {label.hex(): stamps.dated(stamp)}
            return not is_begun

        def cause() -> str:
            if paths:
                return f"{paths[0].decode(errors='replace')}, which has changed"
            return f"{describe(label, self._width)}, which came out differently the second time"

        return not self._has_changed and self._is_as_before(label.hex(), stamp, paths, cause)

    def _is_as_before(
        self, key: str, stamp: int, paths: Sequence[bytes], cause: Callable[[], str]
    ) -> bool:
        self._new_stamps[key] = stamps.dated(stamp)
        if stamps.has_changed(self._stamps.get(key, stamp), stamp, paths):
            self._on_loss(cause())
            return False
        return True

    def note_made(self, batch: Batch, packing: str) -> Batch | None:
        """Its last array has the labels, which travel as bytes unless each row has a string."""
        *arrays, labels = batch.arrays
        if packing in (TIMED, FLAT):
            self.tracker.note_made(labels, batch.count)
            return batch
        label = labels.item()
        self.tracker.note_made(whole := np.frombuffer(label, np.uint8), batch.count)
        if not packing:
            return Batch([*arrays, whole])
        ranges = self._rows(label, self._tracing.rows_place, batch.count)  # A pack can be split.
        arrays.append(np.ascontiguousarray(ranges).view(np.uint8))
        if (is_done := self.done.covers(ranges)).any():
            arrays = [array[~is_done] for array in arrays]
        return Batch(arrays, len(arrays[-1])) if len(arrays[-1]) else None

    def news(self, *, is_last: bool = False) -> Receipt | None:
        """What some rank must hear besides the labels."""
        dropped = self.tracker.dropped(is_last=is_last)
        new = dict(self._new_stamps.popitem() for _ in range(len(self._new_stamps)))
        return Receipt(dropped, new) if dropped or new else None


def describe(label: bytes, width: int) -> str:
    """Its first example, in words."""
    ranges = ids.ranges_of(label, width)
    start, stop = (ids.first_id(label[at:], width) for at in (0, 8 * width))
    last = max(place for place in range(width) if start[place] or start[place] != stop[place])
    steps = [f"element {index} of " for index in reversed(start[2 : last + 1])]
    return f"{'a batch from ' * (len(ranges) > 1)}{''.join(steps)}input {start[1]}"
