"""Tracks which examples of an epoch one rank has received, and which of those it has consumed.

That lets a lost worker's examples be made again exactly once, and lets a saved state resume. It is
done for tf.data streams that are *exact*, where each element arrives with a *label*: the ranges of
the ids of the examples in it. An id counts positions at a *gate*, which is a place where the
pipeline's input is divided among the workers.

A *receipt* is a set of ids, encoded for the coordinator or for a saved state. A *stamp* is a
checksum of a source, such as a file, of which only some examples have been delivered. It shows
whether the source has changed when the rest is read. A *pack* is the elements that the trainer
takes at once.
"""

from __future__ import annotations

import collections
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dsrun.errors import ConfigError
from dsrun.net import ids
from dsrun.net.ids import IdSet
from dsrun.net.messages.trainers import Marks, Receipt

# A program that prefetches may save a state for fewer elements than it has taken. So the log keeps
# the labels of at least so many taken elements plus so many packs, and of at least so many
# examples. What other ranks have not settled leaves gaps in this one's state, so a stream that
# ranks share keeps fewer examples.
_ELEMENTS_KEPT = 64
_PACKS_KEPT = 8
_OWN_EXAMPLES_KEPT, _SHARED_EXAMPLES_KEPT = 65536, 4096


class _Entry(NamedTuple):
    """The labels of the `elements` that came in one message.

    `stop` is how many elements had arrived in all, including these.
    """

    labels: np.ndarray
    elements: int
    stop: int


class DeliveryLog:
    """A log of recent labels, in the order in which they are taken, and a set of all older ones.

    The ids in that set are *settled*: every state that can still be saved counts them as consumed.
    The set also has what filters have dropped and what other ranks have settled, so it is a few
    long ranges, with gaps for what the workers' buffers hold.
    """

    def __init__(self, width: int, gates: int, start: Receipt, *, is_shared: bool) -> None:
        """`width` is how many numbers make an id, and `gates` how many gates the pipeline has.

        `start` is what a loaded state had consumed. If the stream `is_shared`, other ranks read
        from it too.
        """
        self.lock = threading.Lock()
        self._width, self._gates, self._is_shared = width, gates, is_shared
        self._settled, self._stamps = ids.united(width, [start])
        self._to_settle: list[bytes] = []  # Encoded sets that belong to the settled one.
        self._log: collections.deque[_Entry] = collections.deque()
        # Counts of elements. The forgotten ones have left the log for the settled set.
        self._received = self._taken = self._largest_pack = self._forgotten = 0

    def note(self, labels: np.ndarray, count: int) -> None:
        """Log the labels of `count` elements that have arrived.

        The caller holds the lock, so that the log has the order of the prefetch buffer.
        """
        self._received += count
        # Small arrays share one block of memory with their elements, which the log must not keep.
        own = labels if labels.dtype == object else labels.copy()
        self._log.append(_Entry(own, count, self._received))

    def note_taken(self, count: int) -> None:
        """Count elements that the trainer has taken from the prefetch buffer."""
        self._taken += count
        self._largest_pack = max(self._largest_pack, count)

    def note_dropped(self, dropped: Receipt) -> None:
        """Record examples that the pipeline has dropped, which will never arrive."""
        with self.lock:
            self._to_settle.append(dropped.ids)
            self._stamps |= dropped.stamps

    def note_settled(self, by_others: Sequence[Receipt]) -> None:
        """Record what other ranks have consumed for good."""
        with self.lock:
            self._to_settle += [receipt.ids for receipt in by_others]

    def settle(self) -> tuple[Receipt | None, Marks]:
        """Move old labels from the log to the settled set.

        Returns two things. The first is that set, if it has grown and other ranks need it. The
        second is each gate's first position that is not settled, and is empty if there was nothing
        to settle.
        """
        with self.lock:
            old = self._pop_old()
            if not (old or self._to_settle):
                return None, {}
            before = self._settled
            self._add_to_settled(old)
            settled = self._settled
        has_grown = self._is_shared and not np.array_equal(before.ranges, settled.ranges)
        lows = {gate: settled.first_missing(gate) for gate in range(self._gates)}
        return (Receipt(settled.encode()) if has_grown else None), lows

    def _pop_old(self) -> list[np.ndarray]:
        """Remove and return the labels that were taken so long ago that every state has them."""
        limit = self._taken - _ELEMENTS_KEPT - _PACKS_KEPT * self._largest_pack
        wanted = _SHARED_EXAMPLES_KEPT if self._is_shared else _OWN_EXAMPLES_KEPT
        kept = 0
        for entry in reversed(self._log):
            if entry.stop <= limit and wanted <= 0:
                break
            kept += 1
            if entry.stop <= self._taken:
                # A range is two ids of `width` 8-byte numbers, and counts as one example.
                wanted -= _size_bytes(entry.labels) // (16 * self._width)
        old = [self._log.popleft() for _ in range(len(self._log) - kept)]
        self._forgotten = old[-1].stop if old else self._forgotten
        return [entry.labels for entry in old]

    def _add_to_settled(self, labels: Sequence[np.ndarray]) -> None:
        """Add these labels to the settled set, and the sets that were waiting for that."""
        self._settled = self._settled_plus(labels) | IdSet.decode(self._width, *self._to_settle)
        self._to_settle, self._stamps = [], self._open_stamps(self._settled)

    def _settled_plus(self, labels: Sequence[np.ndarray]) -> IdSet:
        """A new set with the settled ids and those of these labels."""
        ranges = [ids.ranges_of(each, self._width) for each in labels]
        return IdSet(self._width, [self._settled.ranges, *ranges])

    def _open_stamps(self, done: IdSet) -> dict[str, int]:
        """The stamps that are still needed: those of sources which `done` does not wholly cover."""
        # A stamp's key is the label of its source, in hex. The empty key has no label, and stays.
        keys = [key for key in self._stamps if key]
        is_done = done.covers(ids.ranges_of(bytes.fromhex("".join(keys)), self._width))
        closed = {key for key, is_closed in zip(keys, is_done) if is_closed}
        return {key: stamp for key, stamp in self._stamps.items() if key not in closed}

    def receipt(self, count: int | None = None) -> Receipt:
        """A receipt for all that is settled, and for the first `count` elements.

        By default those are all that have arrived. Raises ConfigError if the log no longer reaches
        back as far as `count`.
        """
        with self.lock:
            count = self._received if count is None else count
            if count < self._forgotten:
                raise ConfigError(
                    f"consumed lies {self._taken - count:,} elements behind what has been read, "
                    f"and dsrun remembers only the last {self._taken - self._forgotten:,}. Save "
                    "the state sooner, or prefetch less."
                )
            self._add_to_settled([])
            # Of an entry that reaches past `count`, only the labels before that are used.
            labels = [
                labels if stop <= count else labels[: count - stop]
                for labels, size, stop in self._log
                if stop - size < count
            ]
            done = self._settled_plus(labels)
            return Receipt(done.encode(), self._open_stamps(done))


def _size_bytes(labels: np.ndarray) -> int:
    return sum(map(len, labels.flat)) if labels.dtype == object else labels.nbytes
