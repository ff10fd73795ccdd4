"""The identities of a tf.data epoch's examples, and sets of them.

Trainers record which examples they have received, so that a lost worker's can be made again exactly
once. A *gate* is the place in a pipeline where its elements are divided among the workers, and a
*pass* is one round of a repeated input through a gate.

An *id* is a row of `width` *digits*, which are 64-bit numbers. The first holds the gate and the
pass, and the second the position at that gate. Then comes an index for each step that turns one
element into several. In `list_files(...).interleave(TFRecordDataset)`, record 7 of file 3 has the
id (gate and pass, 3, 7). An element covers the range from its id to the next one, and so all that
it may still turn into, its *children*: file 3 covers (..., 3, 0) up to (..., 4, 0). A digit's
*place* is its index in the id.

A *key* is the bytes of one id, which sort as the ids do. *Ranges* are an array with a start key and
a stop key in each row, and a *label* is the bytes of the ranges that one element holds. A *receipt*
is an encoded set of ids, with a *stamp* (a checksum) of each file that was only partly delivered.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from dsrun.net.messages.trainers import Receipt

BEYOND = 1 << 62  # No position or index gets that far.
STAMP_BITS = 32  # A stamp's low bits are its checksum. Higher bits may say when it was made.
_PASS_BITS = 40  # The pass is in these low bits of the first digit, and the gate is above them.
_DIGIT = np.dtype(">i8")  # Big-endian, so that the bytes sort as the numbers do.


def pass_id(gate: int, number: int, width: int) -> list[int]:
    """The first id of pass `number` through a gate."""
    return [gate << _PASS_BITS | number] + [0] * (width - 1)


def children(parent: Sequence[int], place: int, starts: Any, stops: Any) -> np.ndarray:
    """The ranges of the parent's children whose digit at `place` runs from `starts` to `stops`."""
    digits = np.empty((np.size(starts), 2, len(parent)), _DIGIT)
    digits[:] = parent
    digits[:, 0, place], digits[:, 1, place] = starts, stops
    return _keys(digits)


def rest_of(parent: Sequence[int], place: int, start: int) -> np.ndarray:
    """The range of the parent's children from `start` on."""
    digits = np.array([[parent, parent]], _DIGIT)
    digits[0, 0, place] = start
    digits[0, 1, place - 1] += 1
    return _keys(digits)


def in_pass(ranges: np.ndarray, passes: int) -> np.ndarray:
    """The same ranges, so many passes later."""
    digits = _digits(ranges)
    digits[..., 0] += passes
    return _keys(digits)


def positions_of(some: IdSet) -> IdSet:
    """Widens a set to whole positions at the gate, as from some records to their whole files."""
    digits = _digits(some.ranges)
    # A range that stops within a position is extended to that position's end.
    digits[:, 1, 1] += digits[:, 1, 2:].any(axis=-1)
    digits[..., 2:] = 0
    return IdSet(some.width, [_keys(digits)])


def first_id(label: bytes, width: int) -> list[int]:
    """The digits of the id that a label begins with."""
    return np.frombuffer(label, _DIGIT, width).tolist()


def labels_of(ranges: np.ndarray) -> np.ndarray:
    """A label for each range, as an array of bytes objects."""
    return np.ascontiguousarray(ranges).view(f"V{2 * ranges.itemsize}")[:, 0].astype(object)


def ranges_of(labels: np.ndarray | bytes, width: int) -> np.ndarray:
    """The ranges in some labels, given as bytes, or as an array of bytes objects or of uint8."""
    if isinstance(labels, np.ndarray):
        labels = b"".join(labels.flat) if labels.dtype == object else labels.tobytes()
    return np.frombuffer(labels, f"S{8 * width}").reshape(-1, 2)


def _keys(digits: np.ndarray) -> np.ndarray:
    """Turns ids, whose digits are on the last axis, into keys."""
    return np.ascontiguousarray(digits, _DIGIT).view(f"S{8 * digits.shape[-1]}")[..., 0]


def _digits(keys: np.ndarray) -> np.ndarray:
    """Turns keys into ids, with their digits on a new last axis."""
    return np.ascontiguousarray(keys)[..., np.newaxis].view(_DIGIT).astype(np.int64)


class IdSet:
    """An immutable set of ids, held as sorted ranges that don't touch.

    Its length is the number of ranges, and not of ids.
    """

    def __init__(self, width: int, some_ranges: Iterable[np.ndarray] = ()) -> None:
        """Makes the union of these arrays of ranges, which may overlap and be in any order."""
        self.width = width
        ranges = np.concatenate([np.empty((0, 2), f"S{8 * width}"), *some_ranges])
        ranges = ranges[ranges[:, 0] < ranges[:, 1]]
        # Merging the ranges that already follow each other leaves less to sort.
        starts, stops = _merge_neighbours(ranges[:, 0], ranges[:, 1], np.not_equal)
        # Starts and stops can be sorted apart: the union has a gap wherever a start lies beyond the
        # stop that precedes it in that order.
        starts, stops = (np.sort(edges, kind="stable") for edges in (starts, stops))
        self.ranges = np.stack(_merge_neighbours(starts, stops, np.greater), axis=1)

    @classmethod
    def decode(cls, width: int, *encoded: bytes) -> IdSet:
        """The union of sets that `encode` has turned into bytes."""
        columns = (np.frombuffer(zlib.decompress(data), np.uint8) for data in encoded if data)
        steps = (np.ascontiguousarray(c.reshape(8 * width, -1).T).view(_DIGIT) for c in columns)
        return cls(width, [_keys(np.cumsum(each, axis=0)).reshape(-1, 2) for each in steps])

    def encode(self) -> bytes:
        """The set as compressed bytes.

        It stores the differences between successive starts and stops, whose bytes are mostly zero.
        Those are transposed, so that the zeros lie together.
        """
        if not self:
            return b""
        steps = np.diff(_digits(self.ranges.reshape(-1)), axis=0, prepend=0).astype(_DIGIT)
        return zlib.compress(steps.view(np.uint8).T.tobytes(), 3)

    def __len__(self) -> int:
        return len(self.ranges)

    def __or__(self, other: IdSet) -> IdSet:
        return IdSet(self.width, [self.ranges, other.ranges]) if other else self

    def __sub__(self, other: IdSet) -> IdSet:
        """The difference, as the complement of all that is outside this set or in the other."""
        if not (self and other):
            return self
        outside = IdSet(self.width, [self._gaps(), other.ranges])
        return IdSet(self.width, [outside._gaps()])

    def __and__(self, other: IdSet) -> IdSet:
        return self - IdSet(self.width, [other._gaps()])

    def _gaps(self) -> np.ndarray:
        """The ranges of all ids that are not in the set."""
        least, most = _keys(np.array([[0] * self.width, [2**63 - 1] * self.width]))[:, np.newaxis]
        return np.concatenate([least, self.ranges.reshape(-1), most]).reshape(-1, 2)

    def covers(self, ranges: np.ndarray) -> np.ndarray:
        """For each range, whether all of it is in the set."""
        if not self:
            return np.zeros(len(ranges), bool)
        index = np.searchsorted(self.ranges[:, 0], ranges[:, 0], side="right") - 1
        return (index >= 0) & (ranges[:, 1] <= self.ranges[index, 1])

    def touches(self, ranges: np.ndarray) -> bool:
        """Whether the set has any id of the first of these ranges."""
        index = np.searchsorted(self.ranges[:, 1], ranges[:1, 0], side="right")[0]
        return bool((self.ranges[index : index + 1, 0] < ranges[:1, 1]).any())

    def first_missing(self, gate: int, number: int = 0) -> tuple[int, int]:
        """The pass and the position of a gate's first id outside the set, from pass `number` on."""
        key = _keys(np.array([pass_id(gate, number, self.width)]))
        edges = self.ranges.reshape(-1)
        index = int(np.searchsorted(edges, key, side="right")[0])
        # Edges alternate between starts and stops. An odd index means that the key lies in a range,
        # whose stop is then the first missing id.
        first, position, *_ = _digits(edges[index : index + 1] if index % 2 else key)[0].tolist()
        return first - (gate << _PASS_BITS), position

    def whole_children(self, parent: Sequence[int], place: int) -> Runs:
        """The indices of those of the parent's children that are wholly in the set.

        `place` is the digit that numbers the children, such as that of the records in a file.
        """
        if not self:
            return NO_RUNS
        scope, edges = rest_of(parent, place, 0), self.ranges.reshape(-1)
        first, stop = np.searchsorted(edges, scope[0], side="right")
        digits = _digits(self.ranges[first // 2 : (stop + 1) // 2])
        # Each of the ranges near the parent becomes a run. An edge that is not inside the parent
        # lies before its first child or beyond its last. A start in the middle of a child `is_cut`,
        # and that child does not count.
        is_inside = (digits[..., :place] == parent[:place]).all(axis=-1)
        is_cut = digits[:, 0, place + 1 :].any(axis=-1)
        starts = np.where(is_inside[:, 0], digits[:, 0, place] + is_cut, 0)
        stops = np.where(is_inside[:, 1], digits[:, 1, place], BEYOND)
        # A range that starts exactly where the parent ends has none of its children.
        is_touching = self.ranges[first // 2 : (stop + 1) // 2, 0] < scope[0, 1:]
        is_kept = (starts < stops) & is_touching
        return Runs(starts[is_kept], stops[is_kept])


def _merge_neighbours(
    starts: np.ndarray, stops: np.ndarray, is_apart: np.ufunc
) -> list[np.ndarray]:
    """Merges neighbouring ranges, except where `is_apart(start, previous stop)` holds."""
    if not len(starts):
        return [starts, stops]
    apart = is_apart(starts[1:], stops[:-1])
    return [starts[np.append(True, apart)], stops[np.append(apart, True)]]


class Runs:
    """A set of whole numbers: sorted runs of them, and then all from `end` on.

    A run is the numbers from a start up to, but not including, a stop. A last run that stops at
    BEYOND is endless, and its start becomes `end`. Without one, `end` is BEYOND.
    """

    def __init__(self, starts: np.ndarray, stops: np.ndarray) -> None:
        has_end = bool(len(stops)) and stops[-1] >= BEYOND
        self.end = int(starts[-1]) if has_end else BEYOND
        self._starts, self._stops = (starts[:-1], stops[:-1]) if has_end else (starts, stops)
        # How many numbers the runs before each run hold.
        self._before = np.append(0, np.cumsum(self._stops - self._starts))
        # How many numbers the runs hold, without the endless one.
        self.size = int(self._before[-1])
        self.last_stop = int(self._stops[-1]) if len(self._stops) else 0

    @property
    def splits(self) -> list[tuple[int, int]]:
        """The start and the stop of each run, without the endless one."""
        return list(zip(self._starts.tolist(), self._stops.tolist()))

    def covers(self, numbers: np.ndarray) -> np.ndarray:
        """For each number, whether it is in the set."""
        begun, ended = (np.searchsorted(e, numbers, "right") for e in (self._starts, self._stops))
        return (begun > ended) | (numbers >= self.end)

    def first_free(self, number: int) -> int:
        """The first number from this one on that is in none of the runs. `end` is not regarded."""
        index = int(np.searchsorted(self._starts, number, "right")) - 1
        return max(number, int(self._stops[index])) if index >= 0 else number

    def nth_free(self, indices: np.ndarray) -> np.ndarray:
        """For each index n, the nth of the numbers that are in none of the runs."""
        free_before = self._starts - self._before[:-1]
        return indices + self._before[np.searchsorted(free_before, indices, "right")]


NO_RUNS = Runs(np.zeros(0, np.int64), np.zeros(0, np.int64))


def undated(receipt: Receipt) -> Receipt:
    """The receipt with no times in its stamps, since a saved state may resume on copied files."""
    stamps = {key: stamp % (1 << STAMP_BITS) for key, stamp in receipt.stamps.items()}
    return Receipt(receipt.ids, stamps)


def united(width: int, receipts: Sequence[Receipt]) -> tuple[IdSet, dict[str, int]]:
    """Merges receipts into one set of ids and one dict of stamps."""
    stamps = {key: stamp for receipt in receipts for key, stamp in receipt.stamps.items()}
    return IdSet.decode(width, *(receipt.ids for receipt in receipts)), stamps
