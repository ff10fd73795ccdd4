"""The cross-trainer cache, by which several trainers share the elements of one endless stream.

Each element is made once, and every trainer reads through the cached ones at its own pace. A
*place* is an element's number in the stream.
"""

from __future__ import annotations

import threading
from collections.abc import Callable

from dsrun.net.arrays import Batch

_OVERHEAD_BYTES = 512  # What Python spends on an element, however small it is.
_PRUNE_EVERY = 1024


class CrossTrainerCache:
    """Keeps a stream's newest elements, up to `size_bytes`, and each trainer's place in them."""

    def __init__(self, make: Callable[[], Batch | None], size_bytes: int) -> None:
        """`make` gives the stream's next element, or None at its end."""
        self._make = make
        self._most_bytes = size_bytes
        self._making = threading.Lock()
        self._lock = threading.Lock()
        self._batches: dict[int, tuple[Batch, int]] = {}  # Each element and its size, by its place.
        # The cache has the places from `_first` up to, but not including, `_end`.
        self._first = self._end = self._size_bytes = 0
        self._places: dict[str, int] = {}

    def next(self, trainer_id: str) -> Batch | None:
        """The trainer's next element, which is made if need be. None at the stream's end.

        The fastest trainer has new elements made, which push the oldest out. A trainer that has
        fallen behind those skips ahead to the oldest that is left.
        """
        while not (batch := self._take(trainer_id)):
            with self._making:
                if batch := self._take(trainer_id):  # Another trainer has just made it.
                    break
                if not (batch := self._make()):
                    return None
                self._add(batch)
        return batch

    def _take(self, trainer_id: str) -> Batch | None:
        """The trainer's next element from the cache, or None if that has yet to be made."""
        with self._lock:
            place = max(self._places.get(trainer_id, 0), self._first)
            if place == self._end:
                return None
            self._places[trainer_id] = place + 1
            return self._batches[place][0]

    def _add(self, batch: Batch) -> None:
        """Appends an element, and drops the oldest ones to make room for it."""
        size_bytes = batch.size_bytes + _OVERHEAD_BYTES
        with self._lock:
            while self._batches and self._size_bytes + size_bytes > self._most_bytes:
                self._size_bytes -= self._batches.pop(self._first)[1]
                self._first += 1
            self._batches[self._end] = batch, size_bytes
            self._size_bytes += size_bytes
            self._end += 1
            # Trainers that have fallen behind are forgotten, since an unknown trainer starts at the
            # oldest element too.
            if self._end % _PRUNE_EVERY == 0:
                places = self._places.items()
                self._places = {trainer: at for trainer, at in places if at > self._first}
